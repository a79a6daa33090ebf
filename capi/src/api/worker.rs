//! Creating, querying and destroying workers. Progress is in `fast`.

use libc::FILE;
use ucp::raw::RawWorkerBuilder;

use super::request::DESCRIPTION_SIZE;
use super::wakeup::join_event_set;
use crate::abi::*;
use crate::convert::{from_handle, into_block, name, print_comment, read_address, string};
use crate::state::context::Context;
use crate::status::{Result, invalid, or_default, to_status};
use crate::worker::{Worker, WorkerSettings};

/// MPICH 5 reads this much of an address, whatever length it was told.
const ADDRESS_ROOM: usize = 4096;

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_create(
    context: &Context,
    params: *const ucp_worker_params_t,
    out: *mut *mut Worker,
) -> Status {
    // SAFETY: the C contract.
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
        let engine = context.engine().worker().ucx_conventions().wakeup(context.has(UCP_FEATURE_WAKEUP)).build()?;
        join_event_set(&engine, params)?;
        let given = get!(params.name if UCP_WORKER_PARAM_FIELD_NAME).and_then(|text| string(text));
        let settings = WorkerSettings {
            api_minor: context.api_minor(),
            client_id: get!(params.client_id if UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0),
            thread_mode,
            has_event_set: (*params).field_mask & UCP_WORKER_PARAM_FIELD_EVENT_FD != 0,
            has_streams: context.has(UCP_FEATURE_STREAM),
            name: name(&given.unwrap_or_else(|| format!("{:016x}", engine.address().id()).into())),
        };
        out.write(Worker::create(engine, settings, context.client_area(), alignment));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_destroy(worker: *mut Worker) {
    // SAFETY: the C contract.
    or_default(|| drop(unsafe { from_handle(worker) }));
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
        set!(attr.thread_mode if UCP_WORKER_ATTR_FIELD_THREAD_MODE => worker.settings().thread_mode);
        set!(attr.max_am_header if UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER => worker.lock().engine.max_am_header());
        set!(attr.name if UCP_WORKER_ATTR_FIELD_NAME => worker.settings().name);
        set!(attr.max_debug_string if UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING => DESCRIPTION_SIZE);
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
