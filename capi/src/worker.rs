//! `ucp_worker_h`: its lock, its life, and progress.
//!
//! Callbacks call back into the library, so none may run while the state is borrowed. The state is
//! reached only through a [`Guard`], and whatever runs client code takes the guard itself by `&mut`.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_uint};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use libc::FILE;
use ucp::Address;

use crate::abi::*;
use crate::am::{ActiveMessages, Inbox};
use crate::context::Context;
use crate::convert::{from_handle, into_block, into_handle, name, packed, print_comment, string};
use crate::endpoint::Endpoints;
use crate::listener::Listener;
use crate::operation::Table;
use crate::polling::{Polls, share_the_core};
use crate::request::{self, Pool};
use crate::status::{Result, invalid, or_default, to_status};

/// MPICH 5 reads this much of an address, whatever length it was told.
const ADDRESS_ROOM: usize = 4096;

pub(crate) struct Worker {
    /// Only in the multi-threaded mode. It is recursive, and held while callbacks run.
    mutex: Option<UnsafeCell<libc::pthread_mutex_t>>,
    state: UnsafeCell<State>,
    /// Outside the state, because the engine fills it while that is borrowed.
    pub inbox: Inbox,
    pub signal: ucp::Signal,
    pub api_minor: u32,
    pub client_id: u64,
    thread_mode: c_int,
    name: Name,
}

/// The engine is dropped first, so that it lets go of every buffer.
pub(crate) struct State {
    pub engine: ucp::Worker,
    pub operations: Table,
    polls: Polls,
    pub requests: Pool,
    pub endpoints: Endpoints,
    pub listeners: Vec<*const Listener>,
    pub active_messages: ActiveMessages,
    /// The thread that has armed a multi-threaded worker, and may be asleep.
    pub sleeper: Option<libc::pthread_t>,
}

pub(crate) struct Guard<'a>(pub &'a Worker);

impl Worker {
    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_> {
        let mut guard = Guard(self);
        if let Some(mutex) = &self.mutex {
            // SAFETY: the mutex is initialised, and stays in its box.
            unsafe { libc::pthread_mutex_lock(mutex.get()) };
            if guard.sleeper.is_some() {
                guard.wake_sleeper();
            }
        }
        guard
    }

    /// The guard of a worker that has no mutex, which therefore need not be dropped.
    #[inline(always)]
    pub(crate) fn unlocked(&self) -> Option<ManuallyDrop<Guard<'_>>> {
        self.mutex.is_none().then(|| ManuallyDrop::new(Guard(self)))
    }

    /// Makes progress for a caller that polls.
    #[inline(always)]
    fn poll(&self) -> usize {
        let mut guard = self.lock();
        let count = guard.progress();
        let ended_round = guard.polls.record(count);
        drop(guard);
        if let Some(was_busy) = ended_round {
            share_the_core(was_busy);
        }
        count
    }

    /// Or each blocking call would hold a copy of the whole of progress.
    #[inline(never)]
    fn poll_by_call(&self) {
        self.poll();
    }

    /// Turns what a non-blocking call returned into the result of its blocking form.
    ///
    /// # Safety
    /// `returned` is a status, or a request of this worker that nobody else holds.
    pub(crate) unsafe fn wait(&self, returned: Opaque) -> Status {
        let Some(request) = request::Request::from_returned(returned) else { return returned.addr() as Status };
        // SAFETY: the caller's promise.
        unsafe {
            while request.status() == UCS_INPROGRESS {
                self.poll_by_call();
            }
            let status = request.status();
            request::release(request, false);
            status
        }
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(mutex) = &self.0.mutex {
            // SAFETY: `lock` locked it on this thread.
            unsafe { libc::pthread_mutex_unlock(mutex.get()) };
        }
    }
}

impl Deref for Guard<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        // SAFETY: as for `deref_mut`.
        unsafe { &*self.0.state.get() }
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        // SAFETY: the mutex, or the thread mode's contract, keeps other threads out. This thread makes
        // a second guard only inside a callback, when the first lends nothing.
        unsafe { &mut *self.0.state.get() }
    }
}

impl Guard<'_> {
    /// Lets the engine work, then tells the client what came of it.
    #[inline(always)]
    fn progress(&mut self) -> usize {
        let mut count = self.engine.progress_in_full();
        // A connection request counts as the engine's work.
        if count > 0 && !self.listeners.is_empty() {
            self.deliver_connections();
        }
        count += self.deliver_completions();
        if self.has_active_messages() {
            count += self.deliver_active_messages();
        }
        count + self.deliver_failures()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_create(
    context: &Context,
    params: *const ucp_worker_params_t,
    out: *mut *mut Worker,
) -> Status {
    // SAFETY: the C contract. The worker is in its box before the engine learns where the inbox is.
    to_status(|| unsafe {
        let thread_mode =
            get!(params.thread_mode if UCP_WORKER_PARAM_FIELD_THREAD_MODE).unwrap_or(UCS_THREAD_MODE_SINGLE);
        if !(UCS_THREAD_MODE_SINGLE..=UCS_THREAD_MODE_MULTI).contains(&thread_mode) {
            return Err(invalid(format_args!("thread mode {thread_mode}")));
        }
        let alignment = get!(params.am_alignment if UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT).unwrap_or(1);
        if !alignment.is_power_of_two() || alignment > 1 << 20 {
            return Err(invalid(format_args!("an alignment of {alignment}; it must be a power of two up to 1 MiB")));
        }
        let engine = context.engine.worker().wakeup(context.features & UCP_FEATURE_WAKEUP != 0).build()?;
        crate::wakeup::join_event_set(&engine, params)?;
        let given = get!(params.name if UCP_WORKER_PARAM_FIELD_NAME).and_then(|text| string(text));
        let worker = into_handle(Worker {
            mutex: (thread_mode == UCS_THREAD_MODE_MULTI).then(|| libc::PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP.into()),
            inbox: Inbox::default(),
            signal: engine.signal(),
            api_minor: context.api_minor,
            client_id: get!(params.client_id if UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0),
            thread_mode,
            name: name(&given.unwrap_or_else(|| format!("{:016x}", engine.address().id()).into())),
            state: UnsafeCell::new(State {
                engine,
                operations: Table::default(),
                polls: Polls::default(),
                requests: Pool::new(context.client_area),
                endpoints: Endpoints::default(),
                listeners: Vec::new(),
                active_messages: ActiveMessages::new(alignment),
                sleeper: None,
            }),
        });
        (*worker).lock().route_active_messages();
        out.write(worker);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_destroy(worker: *mut Worker) {
    // SAFETY: the C contract.
    or_default(|| drop(unsafe { from_handle(worker) }));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_progress(worker: &Worker) -> c_uint {
    #[inline(always)]
    fn by_shortcut<const SHORT: bool>(worker: &Worker) -> Option<bool> {
        let (mut guard, mut token) = (worker.unlocked()?, None);
        or_default(
            #[inline(always)]
            || {
                let is_taken = guard.engine.progress_by_shortcut::<SHORT>(&mut token)?;
                guard.polls.add_work(is_taken.into());
                if let Some(token) = token {
                    guard.deliver(token);
                }
                Some(is_taken)
            },
        )
    }

    #[inline(never)]
    extern "C" fn longer(worker: &Worker) -> c_uint {
        if by_shortcut::<false>(worker) == Some(true) { 1 } else { in_full(worker) }
    }

    #[inline(never)]
    extern "C" fn in_full(worker: &Worker) -> c_uint {
        or_default(
            #[inline(always)]
            || worker.poll() as c_uint,
        )
    }

    match by_shortcut::<true>(worker) {
        Some(true) => 1,
        Some(false) => longer(worker),
        None => in_full(worker),
    }
}

/// # Safety
/// Both pointers are writable.
unsafe fn write_address(worker: &Worker, address: *mut Opaque, len: *mut usize) -> Result<()> {
    let bytes = worker.lock().engine.address().to_bytes();
    // SAFETY: the caller's promise.
    unsafe {
        address.write(into_block(&bytes, ADDRESS_ROOM)?);
        len.write(bytes.len());
    }
    Ok(())
}

/// An address that is asked for as network-only is the full one: shared memory adds only a few bytes to it.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_query(worker: &Worker, attr: *mut ucp_worker_attr_t) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe {
        set!(attr.thread_mode if UCP_WORKER_ATTR_FIELD_THREAD_MODE => worker.thread_mode);
        set!(attr.max_am_header if UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER => worker.lock().engine.max_am_header());
        set!(attr.name if UCP_WORKER_ATTR_FIELD_NAME => worker.name);
        set!(attr.max_debug_string if UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING => request::DESCRIPTION_SIZE);
        if (*attr).field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS != 0 {
            write_address(worker, &raw mut (*attr).address, &raw mut (*attr).address_length)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_get_address(worker: &Worker, address: *mut Opaque, len: *mut usize) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe { write_address(worker, address, len) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_release_address(_worker: Opaque, address: Opaque) {
    // SAFETY: by the C contract, `write_address` made it.
    unsafe { libc::free(address) }
}

/// # Safety
/// As for [`packed`].
pub(crate) unsafe fn read_address(bytes: *const u8) -> Result<Address> {
    // SAFETY: the caller's promise.
    Ok(Address::from_bytes(unsafe { packed(bytes, Address::PREFIX, Address::packed_len) }?)?)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_address_query(address: *const u8, attr: *mut ucp_worker_address_attr_t) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe {
        set!(attr.worker_uid if UCP_WORKER_ADDRESS_ATTR_FIELD_UID => read_address(address)?.id());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_print_info(worker: &Worker, stream: *mut FILE) {
    or_default(|| {
        let worker = worker.lock();
        let text = format!("UCP worker at {:?}\n{}", worker.engine.address(), worker.engine.stats());
        // SAFETY: the C contract.
        unsafe { print_comment(stream, &text) }
    });
}
