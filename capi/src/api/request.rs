//! Testing, cancelling and querying requests. Freeing one is in `fast`.

use std::ffi::{c_char, c_int};
use std::ptr;

use crate::abi::*;
use crate::state::request::Request;
use crate::status::{invalid, or_default, to_status};
use crate::worker::Worker;
use crate::worker::complete::cancel;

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
unsafe extern "C" fn ucp_request_is_completed(request: Request) -> c_int {
    // SAFETY: the C contract.
    (unsafe { request.status() } != UCS_INPROGRESS).into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_request_test(request: Request, info: *mut ucp_tag_recv_info_t) -> Status {
    // SAFETY: the C contract. The information does not change once the status is final.
    unsafe {
        let status = request.status();
        if status != UCS_INPROGRESS && !info.is_null() {
            info.write(request.info());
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
            length.write(request.info().length);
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
            cancel(&mut worker, request);
        }
    });
}

/// The longest text that `ucp_request_query` writes, with its NUL.
pub(super) const DESCRIPTION_SIZE: usize = 32;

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
            libc::snprintf(to, room, format, c_int::from(status));
        }
        Ok(())
    })
}
