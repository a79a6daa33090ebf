//! Request memory.
//!
//! ```text
//! | Header | the client's `request_size` bytes |
//!          ^ the pointer that C holds
//! ```
//! A request comes from the worker's [`Pool`], or is *external*: a bare header in the caller's memory.

use std::alloc::{self, Layout};
use std::ffi::c_char;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicI8, Ordering};

use crate::abi::*;
use crate::status::{Failure, Result, invalid, or_default, pointer_status, to_status};
use crate::worker::Worker;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    /// Nobody holds it: it is in the pool, or goes there when its operation completes.
    Pool,
    /// The client holds it, and will free it.
    Client,
    /// It lies in the client's memory.
    External,
}

#[repr(C)]
pub(crate) struct Header {
    /// Stored last and with `Release`, so that [`Request::status`] needs no lock.
    status: AtomicI8,
    pub owner: Owner,
    /// The token of its operation, while that is in progress.
    pub operation: u64,
    worker: *const Worker,
    info: ucp_tag_recv_info_t,
    /// While it is in the pool: the next request that is.
    next: Option<Request>,
}

/// Neither a key of the table, nor the number of a receive.
const NO_TOKEN: u64 = 1 << 63;

/// Clients add the size to aligned addresses, so it is a multiple of 16.
pub(crate) const HEADER_SIZE: usize = size_of::<Header>();
const _: () = assert!(HEADER_SIZE == 48);

/// The pointer that C holds.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Request(NonNull<Header>);

impl Request {
    /// The request in a `ucs_status_ptr_t`, unless that is a status.
    #[inline(always)]
    pub(crate) fn from_returned(returned: Opaque) -> Option<Self> {
        NonNull::new(returned.cast()).filter(|_| pointer_status(returned) == UCS_INPROGRESS).map(Self)
    }

    #[inline(always)]
    pub(crate) fn pointer(self) -> Opaque {
        self.0.as_ptr().cast()
    }

    #[inline(always)]
    pub(crate) fn header(self) -> *mut Header {
        self.0.as_ptr().wrapping_sub(1)
    }

    /// Sets up the header for a new operation.
    ///
    /// # Safety
    /// The header is writable, and no operation uses it.
    #[inline(always)]
    pub(crate) unsafe fn begin(self, worker: &Worker, owner: Owner) {
        let info = ucp_tag_recv_info_t { sender_tag: 0, length: 0 };
        let header = Header { status: UCS_INPROGRESS.into(), owner, operation: NO_TOKEN, worker, info, next: None };
        // SAFETY: the caller's promise.
        unsafe { self.header().write(header) }
    }

    /// Records the outcome. The client may reuse an external request from then on.
    ///
    /// # Safety
    /// The request is in progress, and its worker is locked.
    #[inline(always)]
    pub(crate) unsafe fn complete(self, status: Status, sender_tag: u64, length: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            (*self.header()).info = ucp_tag_recv_info_t { sender_tag, length };
            (*self.header()).status.store(status, Ordering::Release);
        }
    }

    /// # Safety
    /// The request has begun.
    #[inline(always)]
    pub(crate) unsafe fn status(self) -> Status {
        // SAFETY: the caller's promise. Acquire: pairs with `complete`.
        unsafe { (*self.header()).status.load(Ordering::Acquire) }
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

/// A worker's requests. They never move, and are freed only with the pool.
pub(crate) struct Pool {
    pub area: ClientArea,
    pub all: Vec<Request>,
    free: Option<Request>,
}

impl Pool {
    pub(crate) fn new(area: ClientArea) -> Self {
        Self { area, all: Vec::new(), free: None }
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.free.is_none()
    }

    #[inline(always)]
    pub(crate) fn take(&mut self) -> Option<Request> {
        // SAFETY: the promise of `put`.
        self.free.inspect(|request| self.free = unsafe { (*request.header()).next })
    }

    /// # Safety
    /// The request is one of `all`, is not in the pool, and no operation uses it.
    #[inline(always)]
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

/// Records in an external request why its operation did not start. Open MPI ignores what a call returns.
///
/// # Safety
/// The header is writable, and no operation uses it.
#[cold]
pub(crate) unsafe fn refuse(request: Request, worker: &Worker, failure: Failure) {
    // SAFETY: the caller's promise, by which no other thread knows the request.
    unsafe {
        request.begin(worker, Owner::External);
        request.complete(failure.status(), 0, 0);
    }
}

/// Gives a request back. Its operation goes on. Doing so twice is harmless until it is reused.
///
/// # Safety
/// The request has begun, and its worker lives.
#[inline(always)]
pub(crate) unsafe fn release(request: Request, keep_callback: bool) {
    // SAFETY: the caller's promise; the lock guards all of the header but its status.
    unsafe {
        let header = request.header();
        let mut worker = (*(*header).worker).lock();
        if (*header).owner != Owner::Client {
            return;
        }
        (*header).owner = Owner::Pool;
        if request.status() != UCS_INPROGRESS {
            worker.requests.put(request);
        } else {
            worker.detach((*header).operation, keep_callback);
        }
    }
}

/// [`release`], with its commonest case in a function that needs no stack.
///
/// # Safety
/// As for `release`.
#[inline(always)]
unsafe fn free(request: Request, keep_callback: bool) {
    #[inline(never)]
    unsafe extern "C" fn in_full(request: Request, keep_callback: bool) {
        // SAFETY: the caller's promise.
        or_default(|| unsafe { release(request, keep_callback) });
    }
    // SAFETY: the caller's promise.
    unsafe {
        let header = request.header();
        match (*(*header).worker).unlocked() {
            Some(mut worker) if (*header).owner == Owner::Client && request.status() != UCS_INPROGRESS => {
                (*header).owner = Owner::Pool;
                worker.requests.put(request);
            }
            _ => in_full(request, keep_callback),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_free(request: Request) {
    // SAFETY: the C contract.
    unsafe { free(request, false) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_release(request: Request) {
    // SAFETY: the C contract.
    unsafe { free(request, true) }
}

/// C UCX has never implemented this one either; null is its way to say so.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_alloc(_worker: &Worker) -> Opaque {
    ptr::null_mut()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_check_status(request: Request) -> Status {
    // SAFETY: the C contract.
    unsafe { request.status() }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_is_completed(request: Request) -> std::ffi::c_int {
    // SAFETY: the C contract.
    (unsafe { request.status() } != UCS_INPROGRESS).into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_request_test(request: Request, info: *mut ucp_tag_recv_info_t) -> Status {
    // SAFETY: the C contract. The information does not change once the status is final.
    unsafe {
        let status = request.status();
        if status != UCS_INPROGRESS && !info.is_null() {
            info.copy_from(&raw const (*request.header()).info, 1);
        }
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_test(request: Request, info: *mut ucp_tag_recv_info_t) -> Status {
    // SAFETY: the same contract.
    unsafe { ucp_tag_recv_request_test(request, info) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_request_test(request: Request, length: *mut usize) -> Status {
    // SAFETY: the C contract. The length does not change once the status is final.
    unsafe {
        let status = request.status();
        if status != UCS_INPROGRESS {
            length.write((*request.header()).info.length);
        }
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_cancel(worker: &Worker, request: Request) {
    // SAFETY: the C contract.
    or_default(|| unsafe {
        let mut worker = worker.lock();
        if request.status() == UCS_INPROGRESS {
            worker.cancel((*request.header()).operation);
        }
    });
}

/// The longest text that `ucp_request_query` writes, with its NUL.
pub(crate) const DESCRIPTION_SIZE: usize = 32;

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_query(request: Request, attr: *mut ucp_request_attr_t) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe {
        let status = request.status();
        set!(attr.status if UCP_REQUEST_ATTR_FIELD_STATUS => status);
        set!(attr.mem_type if UCP_REQUEST_ATTR_FIELD_MEM_TYPE => UCS_MEMORY_TYPE_HOST);
        if let Some(to) = get!(attr.debug_string if UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
            let room = get!(attr.debug_string_size if UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE);
            let room = room.ok_or_else(|| invalid("a string without its size"))?;
            let format: *const c_char =
                if status == UCS_INPROGRESS { c"in progress" } else { c"completed with status %d" }.as_ptr();
            libc::snprintf(to, room, format, std::ffi::c_int::from(status));
        }
        Ok(())
    })
}
