//! The worker, and the guard through which its parts are reached.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use super::mutex::Mutex;
use crate::abi::*;
use crate::convert::into_handle;
use crate::state::callback::Callback;
use crate::state::endpoints::{Endpoint, Endpoints};
use crate::state::listeners::Listeners;
use crate::state::messages::ActiveMessages;
use crate::state::operations::OperationTable;
use crate::state::options::Options;
use crate::state::polling::Polls;
use crate::state::request::{ClientArea, Pool};
use crate::status::Result;

/// What a worker was created with. It never changes, so reading it needs no lock.
pub(crate) struct WorkerSettings {
    /// The minor version of the headers that the client was compiled with.
    pub api_minor: u32,
    pub client_id: u64,
    pub thread_mode: c_int,
    pub name: Name,
    /// Its events go to the client's own epoll set.
    pub has_event_set: bool,
    pub has_streams: bool,
}

#[repr(C)] // With the engine first, the short path needs one register for both.
pub(crate) struct Worker {
    parts: UnsafeCell<Parts>,
    /// Only in the multi-threaded mode. It is recursive, and held while callbacks run.
    mutex: Option<Mutex>,
    signal: ucp::Signal,
    settings: WorkerSettings,
}

/// The engine is dropped first, so that it lets go of every buffer.
#[repr(C)]
pub(crate) struct Parts {
    pub engine: ucp::Worker,
    pub operations: OperationTable,
    pub polls: Polls,
    pub requests: Pool,
    pub endpoints: Endpoints,
    pub listeners: Listeners,
    pub active_messages: ActiveMessages,
    /// A send to this worker is running its receive's callback.
    pub is_in_own_send: bool,
    /// The thread that has armed a multi-threaded worker, and may be asleep.
    sleeper: Option<libc::pthread_t>,
}

pub(crate) struct Guard<'a>(&'a Worker);

impl Worker {
    pub(crate) fn create(
        engine: ucp::Worker,
        settings: WorkerSettings,
        client_area: ClientArea,
        am_alignment: usize,
    ) -> *mut Self {
        let is_shared = settings.thread_mode == UCS_THREAD_MODE_MULTI;
        into_handle(Self {
            mutex: is_shared.then(Mutex::default),
            signal: engine.signal(),
            settings,
            parts: UnsafeCell::new(Parts {
                engine,
                operations: OperationTable::default(),
                polls: Polls::default(),
                requests: Pool::new(client_area),
                endpoints: Endpoints::default(),
                listeners: Listeners::default(),
                active_messages: ActiveMessages::new(am_alignment),
                is_in_own_send: false,
                sleeper: None,
            }),
        })
    }

    /// What the parts know the worker by.
    #[inline]
    pub(crate) fn handle(&self) -> Opaque {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    /// # Safety
    /// `handle` came from [`handle`](Self::handle), and the worker outlives the result.
    #[inline]
    pub(crate) unsafe fn from_handle<'a>(handle: Opaque) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*handle.cast() }
    }

    /// The worker outlives the endpoint, which a callback may close at any time.
    #[inline]
    pub(crate) fn of<'a>(endpoint: &Endpoint) -> &'a Self {
        // SAFETY: destroying a worker destroys its endpoints.
        unsafe { Self::from_handle(endpoint.worker_handle()) }
    }

    #[inline]
    pub(crate) fn settings(&self) -> &WorkerSettings {
        &self.settings
    }

    /// # Safety
    /// As for [`Options::read`].
    #[inline(always)]
    pub(crate) unsafe fn read_options<F>(
        &self,
        param: *const ucp_request_param_t,
        wrap: fn(F) -> Callback,
    ) -> Result<Options> {
        // SAFETY: the caller's promise.
        unsafe { Options::read(&self.settings.api_minor, param, wrap) }
    }

    /// Wakes the thread that sleeps on the worker, from any thread.
    pub(crate) fn wake(&self) {
        self.signal.raise();
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_> {
        let mut guard = Guard(self);
        if let Some(mutex) = &self.mutex {
            mutex.lock(this_thread() as usize);
            if guard.sleeper.is_some() {
                guard.wake_sleeper();
            }
        }
        guard
    }

    /// The guard of a worker that has no mutex, which therefore need not be dropped.
    #[inline]
    pub(crate) fn unlocked(&self) -> Option<ManuallyDrop<Guard<'_>>> {
        self.mutex.is_none().then(|| ManuallyDrop::new(Guard(self)))
    }
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: it has no conditions.
    unsafe { libc::pthread_self() }
}

impl<'a> Guard<'a> {
    #[inline]
    pub(crate) fn worker(&self) -> &'a Worker {
        self.0
    }

    /// Notes whether this thread has armed the worker.
    pub(crate) fn set_armed(&mut self, is_armed: bool) {
        self.sleeper = is_armed.then(this_thread);
    }

    /// Another thread's call may take what the sleeper waits for, so that has to look again.
    #[cold]
    fn wake_sleeper(&mut self) {
        if self.sleeper.take() != Some(this_thread()) {
            self.0.wake();
        }
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(mutex) = &self.0.mutex {
            mutex.unlock();
        }
    }
}

impl Deref for Guard<'_> {
    type Target = Parts;

    #[inline]
    fn deref(&self) -> &Parts {
        // SAFETY: as for `deref_mut`.
        unsafe { &*self.0.parts.get() }
    }
}

impl DerefMut for Guard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Parts {
        // SAFETY: the mutex, or the thread mode's contract, keeps other threads out. This thread makes
        // a second guard only inside a callback, when the first lends nothing.
        unsafe { &mut *self.0.parts.get() }
    }
}
