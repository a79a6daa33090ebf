//! Descriptor events and timers, on mio.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, TryLockError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

use mio::unix::SourceFd;
use mio::{Events, Poll, Registry, Token, Waker};
use rustix::thread::{Pid, gettid};

use crate::fork::Origin;
use crate::{Error, Result, error, lock, spawn_thread};

const WAKER: Token = Token(0);

/// What a descriptor's handler waits for. An error or a hang-up always calls it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interest {
    /// Something new to read.
    Readable,
    /// New room to write.
    Writable,
    /// Either of those.
    Both,
    /// Only an error or a hang-up.
    HangUp,
}

/// Names a handler. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HandlerId(usize);

type Callback = Box<dyn FnMut(&AsyncContext, HandlerId) + Send>;

enum Trigger {
    Descriptor(Arc<dyn AsFd + Send + Sync>),
    Timer { due: Instant, period: Option<Duration> },
}

struct Handler {
    trigger: Trigger,
    /// Absent while it runs, so that no lock is held then.
    callback: Option<Callback>,
}

#[derive(Default)]
struct Table {
    handlers: HashMap<HandlerId, Handler>,
    timers: BTreeSet<(Instant, HandlerId)>,
    last_id: usize,
}

struct Shared {
    poll: Mutex<(Poll, Events)>,
    registry: Registry,
    waker: Waker,
    table: Mutex<Table>,
    stopped: AtomicBool,
    /// The thread that runs the handlers, if there is one.
    server: OnceLock<Pid>,
    /// A forked child shares the parent's epoll instance and must not change it. The id shows even a child of
    /// `clone`, which runs no fork handlers.
    process: (Origin, u32),
}

/// Stops the thread when the last handle goes.
struct Owner {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

/// Calls handlers when descriptors become ready and timers expire.
///
/// Handlers run one at a time, and may be added and removed from any thread and from inside a
/// handler. Readiness is edge-triggered: a handler must read or write until it would block.
/// A handler that panics is removed. Clones are handles to the same context; when the last is
/// dropped, it waits for the thread to drop the handlers and end.
///
/// ```
/// use std::time::Duration;
///
/// let context = ucs::AsyncContext::threaded()?;
/// let (ring, rung) = std::sync::mpsc::channel();
/// context.add_timer(Duration::from_millis(1), move |context, id| {
///     context.remove(id);
///     ring.send(()).unwrap();
/// });
/// rung.recv_timeout(Duration::from_secs(60)).unwrap();
/// # Ok::<(), ucs::Error>(())
/// ```
#[derive(Clone)]
pub struct AsyncContext {
    shared: Arc<Shared>,
    owner: Option<Arc<Owner>>,
}

impl AsyncContext {
    /// A context whose handlers run inside [`poll`](Self::poll).
    pub fn polled() -> Result<Self> {
        let open = || -> io::Result<Shared> {
            let poll = Poll::new()?;
            Ok(Shared {
                registry: poll.registry().try_clone()?,
                waker: Waker::new(poll.registry(), WAKER)?,
                poll: Mutex::new((poll, Events::with_capacity(64))),
                table: Mutex::default(),
                stopped: AtomicBool::new(false),
                server: OnceLock::new(),
                process: (Origin::here(), std::process::id()),
            })
        };
        let shared = open().map_err(|error| Error::system("creating an async context", error))?;
        Ok(Self { shared: Arc::new(shared), owner: None })
    }

    /// A context whose handlers run on a thread of its own, which blocks all signals.
    pub fn threaded() -> Result<Self> {
        let served = Self::polled()?;
        let shared = served.shared.clone();
        let thread = spawn_thread("rucx-async", move || {
            served.shared.server.get_or_init(gettid);
            // Acquire: pairs with the store in `Owner::drop`.
            while !served.shared.stopped.load(Ordering::Acquire) {
                if let Err(error) = served.poll(None) {
                    tracing::error!("the async thread stops: {error}");
                    break;
                }
            }
            let table = mem::take(&mut *lock(&served.shared.table));
            drop(table);
        })?;
        Ok(Self { owner: Some(Arc::new(Owner { shared: shared.clone(), thread: Some(thread) })), shared })
    }

    /// Calls `handler` whenever `descriptor` becomes ready. The context holds it open until removal.
    /// A descriptor can have one handler at a time.
    pub fn add_descriptor(
        &self,
        descriptor: Arc<dyn AsFd + Send + Sync>,
        interest: Interest,
        handler: impl FnMut(&AsyncContext, HandlerId) + Send + 'static,
    ) -> Result<HandlerId> {
        let interest = match interest {
            Interest::Readable => mio::Interest::READABLE,
            Interest::Writable => mio::Interest::WRITABLE,
            Interest::Both => mio::Interest::READABLE | mio::Interest::WRITABLE,
            // mio wants some interest, and urgent data never comes.
            Interest::HangUp => mio::Interest::PRIORITY,
        };
        let raw = descriptor.as_fd().as_raw_fd();
        let id = lock(&self.shared.table).insert(Trigger::Descriptor(descriptor), Box::new(handler));
        if let Err(error) = self.shared.registry.register(&mut SourceFd(&raw), Token(id.0), interest) {
            let unregistered = lock(&self.shared.table).handlers.remove(&id);
            drop(unregistered);
            return Err(Error::system("watching a descriptor", error));
        }
        Ok(id)
    }

    /// Calls `handler` every `period`, until it is removed. Missed periods are skipped.
    pub fn add_timer(
        &self,
        period: Duration,
        handler: impl FnMut(&AsyncContext, HandlerId) + Send + 'static,
    ) -> HandlerId {
        self.schedule(period, Some(period), Box::new(handler))
    }

    /// Calls `handler` once, after `delay`.
    pub fn after(&self, delay: Duration, handler: impl FnOnce(&AsyncContext) + Send + 'static) -> HandlerId {
        let mut handler = Some(handler);
        self.schedule(
            delay,
            None,
            Box::new(move |context, _| handler.take().into_iter().for_each(|once| once(context))),
        )
    }

    fn schedule(&self, delay: Duration, period: Option<Duration>, callback: Callback) -> HandlerId {
        let due = later(Instant::now(), delay);
        let mut table = lock(&self.shared.table);
        let id = table.insert(Trigger::Timer { due, period }, callback);
        table.timers.insert((due, id));
        if table.timers.first() == Some(&(due, id)) {
            self.shared.wake();
        }
        id
    }

    /// Removes a handler, and tells whether it was there. It does not wait for a call that has
    /// begun on another thread; no later call begins.
    pub fn remove(&self, id: HandlerId) -> bool {
        if self.is_inherited() {
            return false;
        }
        let mut table = lock(&self.shared.table);
        let Some(handler) = table.handlers.remove(&id) else { return false };
        match &handler.trigger {
            Trigger::Descriptor(descriptor) => self.shared.deregister(descriptor.as_fd().as_raw_fd()),
            Trigger::Timer { due, .. } => _ = table.timers.remove(&(*due, id)),
        }
        // What the handler owns may use this context as it drops.
        drop(table);
        true
    }

    /// Whether this process is a forked child of the one that made the context. The context does
    /// nothing there, and what was built on it must be dropped without a word to its peers.
    pub fn is_inherited(&self) -> bool {
        self.shared.is_inherited()
    }

    /// Waits up to `timeout` (`None`: until something happens), runs the handlers that are due, and
    /// counts them. Fails on a threaded context, inside a handler, and while another thread polls.
    pub fn poll(&self, timeout: Option<Duration>) -> Result<usize> {
        let busy = || error!(InvalidArgument, "the async context is being polled already");
        if self.owner.is_some() {
            return Err(busy());
        }
        let mut guard = match self.shared.poll.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return Err(busy()),
        };
        let (poll, events) = &mut *guard;
        let next_timer =
            lock(&self.shared.table).timers.first().map(|(due, _)| due.saturating_duration_since(Instant::now()));
        match poll.poll(events, timeout.into_iter().chain(next_timer).min()) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                return Err(Error::system("waiting for events", error));
            }
            _ => {}
        }
        let ready = events.iter().map(|event| HandlerId(event.token().0));
        let expired = lock(&self.shared.table).expire(Instant::now());
        Ok(ready.chain(expired).filter(|&id| self.call(id)).count())
    }

    fn call(&self, id: HandlerId) -> bool {
        let taken = lock(&self.shared.table).handlers.get_mut(&id).and_then(|handler| {
            let once = matches!(handler.trigger, Trigger::Timer { period: None, .. });
            Some((handler.callback.take()?, once))
        });
        let Some((mut callback, once)) = taken else { return false };
        if catch_unwind(AssertUnwindSafe(|| callback(self, id))).is_err() || once {
            self.remove(id);
        } else if let Some(handler) = lock(&self.shared.table).handlers.get_mut(&id) {
            handler.callback = Some(callback);
        }
        true
    }
}

/// Adds without overflow: a century stands for "never".
fn later(now: Instant, delay: Duration) -> Instant {
    now + delay.min(Duration::from_secs(100 * 365 * 86_400))
}

impl Table {
    fn insert(&mut self, trigger: Trigger, callback: Callback) -> HandlerId {
        self.last_id += 1;
        let id = HandlerId(self.last_id);
        self.handlers.insert(id, Handler { trigger, callback: Some(callback) });
        id
    }

    /// Lists the timers that are due, and schedules the periodic ones again.
    fn expire(&mut self, now: Instant) -> Vec<HandlerId> {
        let pending = self.timers.split_off(&(now, HandlerId(usize::MAX)));
        let expired: Vec<_> = mem::replace(&mut self.timers, pending).into_iter().map(|(_, id)| id).collect();
        for id in &expired {
            if let Some(Handler { trigger: Trigger::Timer { due, period: Some(period) }, .. }) =
                self.handlers.get_mut(id)
            {
                *due = later(now, *period);
                self.timers.insert((*due, *id));
            }
        }
        expired
    }
}

impl Shared {
    fn is_inherited(&self) -> bool {
        self.process.0.is_inherited() || self.process.1 != std::process::id()
    }

    fn wake(&self) {
        if let Err(error) = self.waker.wake() {
            tracing::error!("cannot wake the async context: {error}");
        }
    }

    fn deregister(&self, descriptor: RawFd) {
        if let Err(error) = self.registry.deregister(&mut SourceFd(&descriptor)) {
            tracing::debug!("descriptor {descriptor} was not being watched: {error}");
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.shared.is_inherited() {
            return mem::forget(self.thread.take());
        }
        // Release: pairs with the load in the thread's loop.
        self.shared.stopped.store(true, Ordering::Release);
        self.shared.wake();
        // A handler may hold the last handle.
        let own = gettid();
        _ = self.thread.take().filter(|_| self.shared.server.get() != Some(&own)).map(JoinHandle::join);
    }
}

impl fmt::Debug for AsyncContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncContext").field("threaded", &self.owner.is_some()).finish_non_exhaustive()
    }
}
