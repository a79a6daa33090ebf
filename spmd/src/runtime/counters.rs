//! Completion counters.
//!
//! A counter counts the unfinished parts of whatever someone may wait for: an event, a blocking
//! call, or a thread's implicit operations of one kind. A part is a request of the worker, a put
//! that awaits a flush, or a collective.

use std::any::Any;
use std::collections::HashMap;
use std::thread::{self, ThreadId};

use slab::Slab;

use crate::error::Result;

bitflags::bitflags! {
    /// Kinds of operation that have no event, for [`Job::wait_implicit`](crate::Job::wait_implicit).
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Implicit: u8 {
        /// Gets.
        const GET = 1;
        /// Puts.
        const PUT = 1 << 1;
        /// The sources of requests with [`Release::Group`].
        const MESSAGE = 1 << 2;
        /// The sources of puts with [`Release::Group`].
        const SOURCE = 1 << 3;
        /// Atomic operations.
        const ATOMIC = 1 << 4;
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CounterId(usize);

/// What a receive or an atomic operation gave.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Outcome {
    pub len: usize,
    pub source: usize,
    /// The tag, or the previous value.
    pub value: u64,
}

struct Counter {
    remaining: usize,
    /// Keeps the first error.
    result: Result<Outcome>,
    /// The buffers of a dropped event, which must outlive its parts.
    detached: Option<Box<dyn Any + Send>>,
}

#[derive(Default)]
pub(crate) struct Counters {
    counters: Slab<Counter>,
    /// Each thread's implicit counters. The empty kind stands for its open access region.
    implicit: HashMap<(ThreadId, Implicit), CounterId>,
    any_completed: bool,
}

impl Counters {
    pub fn create(&mut self) -> CounterId {
        CounterId(self.counters.insert(Counter { remaining: 0, result: Ok(Outcome::default()), detached: None }))
    }

    /// The calling thread's counter for implicit operations of one kind.
    pub fn implicit(&mut self, kind: Implicit) -> CounterId {
        self.find_implicit(Implicit::empty()).or_else(|| self.find_implicit(kind)).unwrap_or_else(|| {
            let id = self.create();
            self.implicit.insert((thread::current().id(), kind), id);
            id
        })
    }

    pub fn find_implicit(&self, kind: Implicit) -> Option<CounterId> {
        self.implicit.get(&(thread::current().id(), kind)).copied()
    }

    /// Later operations of this kind get a new counter.
    pub fn take_implicit(&mut self, kind: Implicit) -> Option<CounterId> {
        self.implicit.remove(&(thread::current().id(), kind))
    }

    pub(super) fn add_part(&mut self, id: CounterId) {
        self.counters[id.0].remaining += 1;
    }

    pub(super) fn end_part(&mut self, id: CounterId, result: Result<Outcome>) {
        let counter = &mut self.counters[id.0];
        if counter.result.is_ok() {
            counter.result = result;
        }
        counter.remaining -= 1;
        if counter.remaining == 0 {
            self.any_completed = true;
            if counter.detached.is_some() {
                self.counters.remove(id.0);
            }
        }
    }

    pub fn is_done(&self, id: CounterId) -> bool {
        self.counters[id.0].remaining == 0
    }

    /// Ends the counter and gives its result, if it is done.
    pub(super) fn take(&mut self, id: CounterId) -> Option<Result<Outcome>> {
        self.is_done(id).then(|| self.counters.remove(id.0).result)
    }

    /// Nobody will wait for the counter. Keeps `buffers` until it is done, and tells whether it is still pending.
    pub(super) fn detach(&mut self, id: CounterId, buffers: Box<dyn Any + Send>) -> bool {
        let pending = self.take(id).is_none();
        if pending {
            self.counters[id.0].detached = Some(buffers);
        }
        pending
    }

    /// Whether any has reached zero since the last call.
    pub(super) fn take_any_completed(&mut self) -> bool {
        std::mem::take(&mut self.any_completed)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::error::Error;

    #[test]
    fn a_counter_ends_with_its_last_part_and_its_first_error() {
        let mut counters = Counters::default();
        let id = counters.create();
        (0..3).for_each(|_| counters.add_part(id));
        for result in [Err(Error::RankFailed(1)), Err(Error::RankFailed(2)), Ok(Outcome::default())] {
            assert!(counters.take(id).is_none() && !counters.take_any_completed());
            counters.end_part(id, result);
        }
        assert!(counters.take_any_completed());
        assert!(matches!(counters.take(id), Some(Err(Error::RankFailed(1)))));
    }

    #[test]
    fn detached_buffers_live_until_the_last_part_ends() {
        let (mut counters, buffer) = (Counters::default(), Arc::new(()));
        let id = counters.create();
        counters.add_part(id);
        assert!(counters.detach(id, Box::new(buffer.clone())));
        assert_eq!(Arc::strong_count(&buffer), 2);
        counters.end_part(id, Ok(Outcome::default()));
        assert_eq!((Arc::strong_count(&buffer), counters.counters.len()), (1, 0));
    }

    #[test]
    fn an_access_region_takes_its_own_threads_operations() {
        let mut counters = Counters::default();
        let (puts, region) = (counters.implicit(Implicit::PUT), counters.implicit(Implicit::empty()));
        assert_eq!(counters.implicit(Implicit::PUT), region);
        let other = thread::scope(|scope| scope.spawn(|| counters.implicit(Implicit::PUT)).join().unwrap());
        assert!(other != puts && other != region);
        counters.take_implicit(Implicit::empty());
        assert_eq!(counters.implicit(Implicit::PUT), puts);
    }
}
