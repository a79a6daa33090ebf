//! Request memory.
//!
//! ```text
//! | Header | the client's `request_size` bytes |
//!          ^ the pointer that C holds
//! ```
//! A request comes from the worker's [`Pool`], or is *external*: a bare header in the caller's memory.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI8, Ordering};

use super::callback::Callback;
use crate::abi::*;
use crate::status::{Failure, Result, invalid, pointer_status};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    /// Nobody holds it: it is in the pool, or goes there when its operation completes.
    Pool,
    /// The client holds it, and will free it.
    Client,
    /// It lies in the client's memory.
    External,
}

#[repr(C, align(16))]
struct Header {
    /// Stored last and with `Release`, so that [`Request::status`] needs no lock.
    status: AtomicI8,
    owner: Owner,
    /// Of its operation, while that is in progress.
    token: u64,
    worker: Opaque,
    callback: Callback,
    user_data: Opaque,
    /// Written when it completes.
    info: ucp_tag_recv_info_t,
    /// While it is in the pool: the next request that is.
    next: Option<Request>,
}

/// Neither a key of the table, nor the number of a raw receive.
const NO_TOKEN: u64 = 1 << 62;
/// In a token: the rest is the number of a raw receive.
pub(crate) const RAW_RECEIVE: u64 = 1 << 63;

/// Clients add the size to aligned addresses, so it is a multiple of 16.
pub(crate) const HEADER_SIZE: usize = size_of::<Header>();
const _: () = assert!(HEADER_SIZE == 80);

/// An outcome in C's terms.
#[derive(Clone, Copy)]
pub(crate) struct Completion {
    pub status: Status,
    pub tag: u64,
    pub len: usize,
}

impl Completion {
    /// Of an operation that received nothing.
    pub(crate) fn of(status: Status) -> Self {
        Self { status, tag: 0, len: 0 }
    }
}

/// The pointer that C holds.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Request(NonNull<Header>);

impl Request {
    /// The request in a `ucs_status_ptr_t`, unless that is a status.
    #[inline]
    pub(crate) fn from_returned(returned: Opaque) -> Option<Self> {
        NonNull::new(returned.cast()).filter(|_| pointer_status(returned) == UCS_INPROGRESS).map(Self)
    }

    #[inline]
    pub(crate) fn pointer(self) -> Opaque {
        self.0.as_ptr().cast()
    }

    /// What the engine knows its raw operation by.
    #[inline]
    pub(crate) fn address(self) -> u64 {
        self.0.expose_provenance().get() as u64
    }

    /// # Safety
    /// It came from [`address`](Self::address).
    #[inline]
    pub(crate) unsafe fn from_address(address: u64) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { NonNull::new_unchecked(std::ptr::with_exposed_provenance_mut(address as usize)) })
    }

    #[inline]
    fn header(self) -> *mut Header {
        self.0.as_ptr().wrapping_sub(1)
    }

    /// Sets up the header for a new operation.
    ///
    /// # Safety
    /// The header is writable, and no operation uses it.
    #[inline]
    unsafe fn begin(self, worker: Opaque, owner: Owner, callback: Callback, user_data: Opaque) {
        let header = self.header();
        // SAFETY: the caller's promise. No field has a destructor, so none is read.
        unsafe {
            ((*header).status, (*header).owner, (*header).token) = (UCS_INPROGRESS.into(), owner, NO_TOKEN);
            ((*header).worker, (*header).callback, (*header).user_data) = (worker, callback, user_data);
        }
    }

    /// # Safety
    /// The request has begun, and its worker is locked.
    #[inline]
    pub(crate) unsafe fn callback(self) -> (Callback, Opaque) {
        // SAFETY: the caller's promise.
        unsafe { ((*self.header()).callback, (*self.header()).user_data) }
    }

    /// # Safety
    /// The request has begun, and its worker is locked.
    pub(crate) unsafe fn drop_callback(self) {
        // SAFETY: the caller's promise.
        unsafe { (*self.header()).callback = Callback::None }
    }

    /// Records the outcome. The client may reuse an external request from then on.
    ///
    /// # Safety
    /// The request is in progress, and its worker is locked.
    #[inline]
    pub(crate) unsafe fn complete(self, Completion { status, tag, len }: Completion) {
        // SAFETY: the caller's promise.
        unsafe {
            (*self.header()).info = ucp_tag_recv_info_t { sender_tag: tag, length: len };
            (*self.header()).status.store(status, Ordering::Release);
        }
    }

    /// # Safety
    /// The request has begun.
    #[inline]
    pub(crate) unsafe fn status(self) -> Status {
        // SAFETY: the caller's promise. Acquire: pairs with `complete`.
        unsafe { (*self.header()).status.load(Ordering::Acquire) }
    }

    /// The tag and length of what was received.
    ///
    /// # Safety
    /// The request has completed.
    #[inline]
    pub(crate) unsafe fn info(self) -> ucp_tag_recv_info_t {
        // SAFETY: the caller's promise.
        unsafe { (&raw const (*self.header()).info).read() }
    }

    /// # Safety
    /// The request has begun.
    #[inline]
    pub(crate) unsafe fn worker_handle(self) -> Opaque {
        // SAFETY: the caller's promise.
        unsafe { (*self.header()).worker }
    }

    /// # Safety
    /// The request has begun, and its worker is locked.
    #[inline]
    pub(crate) unsafe fn token(self) -> u64 {
        // SAFETY: the caller's promise.
        unsafe { (*self.header()).token }
    }

    /// # Safety
    /// The request has begun, and its worker is locked.
    #[inline]
    pub(crate) unsafe fn set_token(self, token: u64) {
        // SAFETY: the caller's promise.
        unsafe { (*self.header()).token = token }
    }

    /// Whether the client has given it back.
    ///
    /// # Safety
    /// The request has begun, and its worker is locked.
    #[inline]
    pub(crate) unsafe fn is_released(self) -> bool {
        // SAFETY: the caller's promise.
        unsafe { (*self.header()).owner == Owner::Pool }
    }

    /// Sends a request in progress to the pool for when it completes. False if it is not the client's to give.
    ///
    /// # Safety
    /// The request has begun, and its worker is locked.
    #[inline]
    pub(crate) unsafe fn release(self) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let owner = &mut (*self.header()).owner;
            let is_held = *owner == Owner::Client;
            if is_held {
                *owner = Owner::Pool;
            }
            is_held
        }
    }

    /// Records in an external request why its operation did not start. Open MPI ignores what a call returns.
    ///
    /// # Safety
    /// The header is writable, and no operation uses it.
    #[cold]
    pub(crate) unsafe fn complete_unstarted(self, worker: Opaque, completion: Completion) {
        // SAFETY: the caller's promise.
        unsafe {
            self.begin(worker, Owner::External, Callback::None, std::ptr::null_mut());
            self.complete(completion);
        }
    }
}

/// What the client keeps behind each header.
#[derive(Clone, Copy)]
pub(crate) struct ClientArea {
    /// Of the header and the area together.
    layout: Layout,
    init: Option<RequestHook>,
    cleanup: Option<RequestHook>,
}

impl ClientArea {
    pub(crate) fn new(size: usize, init: Option<RequestHook>, cleanup: Option<RequestHook>) -> Result<Self> {
        let layout = Layout::from_size_align(HEADER_SIZE.saturating_add(size.max(1)), 16);
        Ok(Self { layout: layout.map_err(|_| invalid(format_args!("a request size of {size}")))?, init, cleanup })
    }

    /// Makes a request and lets the client set up its part.
    #[cold]
    pub(crate) fn allocate(&self) -> Result<Request> {
        // SAFETY: the layout is not empty, and begins with a header. The hook is the client's, for this area.
        unsafe {
            let header = NonNull::new(alloc::alloc_zeroed(self.layout)).ok_or(Failure::new(UCS_ERR_NO_MEMORY))?;
            let request = Request(header.cast::<Header>().add(1));
            self.init.inspect(|init| init(request.pointer()));
            Ok(request)
        }
    }
}

/// A request that no operation has yet, and who will hold it.
#[derive(Clone, Copy)]
pub(crate) struct Vacant(Request, Owner);

impl Vacant {
    #[inline]
    pub(crate) fn address(self) -> u64 {
        self.0.address()
    }
}

/// A worker's requests. They never move, and are freed only with the pool.
pub(crate) struct Pool {
    area: ClientArea,
    all: Vec<Request>,
    free: Option<Request>,
}

impl Pool {
    pub(crate) fn new(area: ClientArea) -> Self {
        Self { area, all: Vec::new(), free: None }
    }

    pub(crate) fn area(&self) -> ClientArea {
        self.area
    }

    /// # Safety
    /// The request is new, and of this pool's area.
    pub(crate) unsafe fn add(&mut self, request: Request) {
        self.all.push(request);
        // SAFETY: the caller's promise.
        unsafe { self.put(request) };
    }

    /// The request for a new operation: the external one, or else the pool's next, if it has one.
    #[inline]
    pub(crate) fn peek(&self, external: Option<Request>) -> Option<Vacant> {
        match external {
            Some(request) => Some(Vacant(request, Owner::External)),
            None => self.free.map(|request| Vacant(request, Owner::Client)),
        }
    }

    /// Takes that request for its operation.
    ///
    /// # Safety
    /// The pool has not changed since it gave it. An external request's header is writable, and no operation uses it.
    #[inline(always)]
    pub(crate) unsafe fn begin(
        &mut self,
        worker: Opaque,
        Vacant(request, owner): Vacant,
        callback: Callback,
        user_data: Opaque,
    ) -> Request {
        // SAFETY: it heads the pool, or the caller has promised.
        unsafe {
            if owner == Owner::Client {
                self.free = (*request.header()).next;
            }
            request.begin(worker, owner, callback, user_data);
        }
        request
    }

    /// Takes a request back from the client, if the client holds it and it has completed.
    ///
    /// # Safety
    /// The request has begun on this pool's worker.
    #[inline]
    pub(crate) unsafe fn take_back_completed(&mut self, request: Request) -> bool {
        // SAFETY: the caller's promise; one that the client holds is not in the pool.
        unsafe {
            let is_due = (*request.header()).owner == Owner::Client && request.status() != UCS_INPROGRESS;
            if is_due {
                (*request.header()).owner = Owner::Pool;
                self.put(request);
            }
            is_due
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.free.is_none()
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Option<Request> {
        // SAFETY: the promise of `put`.
        self.free.inspect(|request| self.free = unsafe { (*request.header()).next })
    }

    /// # Safety
    /// The request is one of `all`, is not in the pool, and no operation uses it.
    #[inline]
    pub(crate) unsafe fn put(&mut self, request: Request) {
        // SAFETY: the caller's promise.
        unsafe { (*request.header()).next = self.free.replace(request) };
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for request in &self.all {
            // SAFETY: each came from `ClientArea::allocate`, and its worker is going.
            unsafe {
                self.area.cleanup.inspect(|cleanup| cleanup(request.pointer()));
                alloc::dealloc(request.header().cast(), self.area.layout);
            }
        }
    }
}
