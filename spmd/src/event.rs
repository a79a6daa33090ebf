//! Handles on operations in flight.

use std::sync::Arc;
use std::{fmt, mem};

use crate::error::{Error, Result};
use crate::runtime::{CounterId, Outcome, Runtime};
use sealed::Awaitable;

/// Makes an operation's value. It owns the operation's buffers until then.
type Finish<T> = Box<dyn FnOnce(&Arc<Runtime>, Outcome) -> Result<T> + Send>;

enum Stage<T> {
    Pending(Arc<Runtime>, CounterId, Finish<T>),
    Done(Result<T>),
    /// Seen only by `drop`.
    Taken,
}

/// An operation that has started, and the value that it will give.
///
/// The operation advances whenever any thread of this rank waits or polls, and on a progress
/// thread. An event can move between threads. Dropping it cancels a receive; other operations run
/// to their end unobserved. The default event is the *null event*, which is already done.
#[must_use = "the operation may be unfinished, or may have failed"]
pub struct Event<T: 'static = ()>(Stage<T>);

impl<T> Event<T> {
    pub(crate) fn done(result: Result<T>) -> Event<T> {
        Event(Stage::Done(result))
    }

    /// With no counter, the operation has already succeeded.
    pub(crate) fn new(
        runtime: &Arc<Runtime>,
        counter: Option<CounterId>,
        finish: impl FnOnce(&Arc<Runtime>, Outcome) -> Result<T> + Send + 'static,
    ) -> Event<T> {
        match counter {
            Some(counter) => Event(Stage::Pending(runtime.clone(), counter, Box::new(finish))),
            None => Event::done(finish(runtime, Outcome::default())),
        }
    }

    /// Serves the network until the operation ends, and gives its value.
    pub fn wait(mut self) -> Result<T> {
        self.settle(true)?;
        match mem::replace(&mut self.0, Stage::Taken) {
            Stage::Done(result) => result,
            _ => unreachable!("it has been waited for"),
        }
    }

    /// Whether [`wait`](Self::wait) would return at once. It does not serve the network: call
    /// [`Job::poll`](crate::Job::poll) between tests.
    pub fn is_done(&mut self) -> bool {
        self.settle(false).unwrap_or(false)
    }
}

impl<T: Default> Default for Event<T> {
    fn default() -> Event<T> {
        Event::done(Ok(T::default()))
    }
}

impl<T> Drop for Event<T> {
    fn drop(&mut self) {
        if let Stage::Pending(runtime, counter, finish) = mem::replace(&mut self.0, Stage::Taken) {
            runtime.detach(counter, Box::new(finish));
        }
    }
}

impl<T> fmt::Debug for Event<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if self.pending().is_some() { "Event(pending)" } else { "Event(done)" })
    }
}

/// An [`Event`] of any type. A slice of `&mut dyn AnyEvent` mixes types in one [`wait_all`].
pub trait AnyEvent: Awaitable {}

impl<T> AnyEvent for Event<T> {}
impl<E: AnyEvent + ?Sized> AnyEvent for &mut E {}

#[allow(private_interfaces, reason = "the trait cannot be named outside the crate")]
mod sealed {
    use super::*;

    pub trait Awaitable {
        fn pending(&self) -> Option<(&Arc<Runtime>, CounterId)>;
        /// Takes the operation's result if it has ended, and tells whether it has.
        fn settle(&mut self, block: bool) -> Result<bool>;
        fn status(&self) -> Result<()>;
    }

    impl<T> Awaitable for Event<T> {
        fn pending(&self) -> Option<(&Arc<Runtime>, CounterId)> {
            match &self.0 {
                Stage::Pending(runtime, counter, _) => Some((runtime, *counter)),
                _ => None,
            }
        }

        fn settle(&mut self, block: bool) -> Result<bool> {
            let Some((runtime, counter)) = self.pending() else { return Ok(true) };
            let Some(result) = runtime.collect(counter, block)? else { return Ok(false) };
            if let Stage::Pending(runtime, _, finish) = mem::replace(&mut self.0, Stage::Taken) {
                self.0 = Stage::Done(result.and_then(|outcome| finish(&runtime, outcome)));
            }
            Ok(true)
        }

        fn status(&self) -> Result<()> {
            match &self.0 {
                Stage::Done(Err(error)) => Err(error.clone()),
                _ => Ok(()),
            }
        }
    }

    impl<E: Awaitable + ?Sized> Awaitable for &mut E {
        fn pending(&self) -> Option<(&Arc<Runtime>, CounterId)> {
            (**self).pending()
        }

        fn settle(&mut self, block: bool) -> Result<bool> {
            (**self).settle(block)
        }

        fn status(&self) -> Result<()> {
            (**self).status()
        }
    }
}

/// Waits until every event is done, and returns the first error among them. Each event keeps its
/// value, which [`Event::wait`] then gives at once.
pub fn wait_all(events: &mut [impl AnyEvent]) -> Result<()> {
    for event in &mut *events {
        event.settle(true)?;
    }
    events.iter().try_for_each(Awaitable::status)
}

/// Whether every event is done. It does not serve the network.
pub fn test_all(events: &mut [impl AnyEvent]) -> Result<bool> {
    test_some(events)?;
    Ok(events.iter().all(|event| event.pending().is_none()))
}

/// Waits until at least one pending event is done, and returns the indices of those that newly
/// are. With none pending it returns none, at once.
pub fn wait_some(events: &mut [impl AnyEvent]) -> Result<Vec<usize>> {
    let (runtimes, counters): (Vec<_>, Vec<_>) = events.iter().filter_map(Awaitable::pending).unzip();
    if let Some(runtime) = runtimes.first() {
        if !runtimes.iter().all(|other| Arc::ptr_eq(runtime, other)) {
            return Err(Error::Misuse("the events belong to different ranks"));
        }
        runtime.wait_any(&counters)?;
    }
    test_some(events)
}

/// The indices of the events that are newly done. It does not serve the network.
pub fn test_some(events: &mut [impl AnyEvent]) -> Result<Vec<usize>> {
    let mut done = Vec::new();
    for (index, event) in events.iter_mut().enumerate() {
        if event.pending().is_some() && event.settle(false)? {
            done.push(index);
        }
    }
    Ok(done)
}
