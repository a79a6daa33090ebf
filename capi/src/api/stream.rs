//! Byte streams.

use std::ffi::{c_uint, c_void};
use std::ptr;

use ucp::raw::RawOperations;

use crate::abi::*;
use crate::convert::into_block;
use crate::state::callback::Callback;
use crate::state::datatype::{BYTES, Data};
use crate::state::endpoints::{Endpoint, Streams};
use crate::state::operations::Kind;
use crate::state::options::{Options, immediately};
use crate::status::{Result, guarded, to_pointer};
use crate::worker::Worker;
use crate::worker::post::{finish_empty, post};

fn streams(endpoint: &Endpoint) -> Streams {
    endpoint.streams().unwrap_or_default()
}

fn unread(engine: &mut ucp::Worker, endpoint: &Endpoint) -> usize {
    engine.unread_in_stream(endpoint.id(), streams(endpoint).read)
}

#[inline(always)]
fn send(endpoint: &Endpoint, data: Data, options: &Options) -> Result<Opaque> {
    let mut worker = Worker::of(endpoint).lock();
    if let Some(bytes) = data.view().filter(|_| options.may_skip_request())
        && worker.engine.stream_in_ring(endpoint.id(), streams(endpoint).written, bytes)
    {
        return Ok(ptr::null_mut());
    }
    let buffer = data.source()?;
    post(&mut worker, options, Kind::Send, None, |engine| {
        engine.send_on_stream(endpoint.id(), streams(endpoint).written, buffer)
    })
}

/// # Safety
/// As for [`Data::new`].
unsafe fn receive(endpoint: &Endpoint, start: Opaque, count: usize, options: &Options) -> Result<Opaque> {
    let mut worker = Worker::of(endpoint).lock();
    let mut exact = options.flags & UCP_STREAM_RECV_FLAG_WAITALL != 0;
    // SAFETY: the caller's promise.
    let mut data = unsafe { options.data(start, count) };
    if count == 0 || data.element() == Some(0) {
        return finish_empty(&mut worker, options, Kind::StreamReceive);
    }
    // Only whole elements are received: those that are here, or else the next one.
    if let Some(element) = data.element_anywhere().filter(|_| !exact && options.datatype != BYTES) {
        // SAFETY: the same memory, or less of it.
        data = unsafe { options.data(start, (unread(&mut worker.engine, endpoint) / element).clamp(1, count)) };
        exact = true;
    }
    let (buffer, cursor) = data.destination(true)?;
    if options.only_immediate() && data.is_on_gpu() {
        return immediately(None);
    }
    if options.only_immediate() {
        let needed = if exact { cursor.as_ref().map_or(Ok(buffer.len()), |cursor| cursor.len())? } else { 1 };
        if unread(&mut worker.engine, endpoint) < needed {
            return immediately(None);
        }
    }
    post(&mut worker, &options.known_immediate(), Kind::StreamReceive, cursor, |engine| {
        engine.read_from_stream(endpoint.id(), streams(endpoint).read, buffer, exact)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_send_nbx(
    endpoint: &Endpoint,
    start: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> Opaque {
    // SAFETY: the C contract.
    to_pointer(|| unsafe {
        let options = Worker::of(endpoint).read_options(param, Callback::SendNbx)?;
        send(endpoint, options.data(start, count), &options)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_send_nb(
    endpoint: &Endpoint,
    start: *const c_void,
    count: usize,
    datatype: u64,
    callback: Option<SendCallback>,
    flags: c_uint,
) -> Opaque {
    let options = Options::legacy(datatype, flags, callback, Callback::Send);
    // SAFETY: the C contract.
    to_pointer(|| send(endpoint, unsafe { Data::new(start, count, datatype) }, &options))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_nbx(
    endpoint: &Endpoint,
    start: Opaque,
    count: usize,
    len: *mut usize,
    param: *const ucp_request_param_t,
) -> Opaque {
    // SAFETY: the C contract.
    to_pointer(|| unsafe {
        let mut options = Worker::of(endpoint).read_options(param, Callback::LengthNbx)?;
        if !len.is_null() {
            options.recv_info = len.cast();
        }
        receive(endpoint, start, count, &options)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_nb(
    endpoint: &Endpoint,
    start: Opaque,
    count: usize,
    datatype: u64,
    callback: Option<LengthCallback>,
    len: *mut usize,
    flags: c_uint,
) -> Opaque {
    let mut options = Options::legacy(datatype, flags, callback, Callback::Length);
    options.recv_info = len.cast();
    // SAFETY: the C contract.
    to_pointer(|| unsafe { receive(endpoint, start, count, &options) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_data_nb(endpoint: &Endpoint, len: *mut usize) -> Opaque {
    // SAFETY: the C contract; the block is new, and has room.
    to_pointer(|| unsafe {
        let mut worker = Worker::of(endpoint).lock();
        let room = unread(&mut worker.engine, endpoint);
        if room == 0 {
            return Ok(ptr::null_mut());
        }
        let block = into_block(&[], room)?;
        let read = worker.engine.try_read_from_stream(
            endpoint.id(),
            streams(endpoint).read,
            ucp::ViewMut::from_raw(block.cast(), room),
        );
        len.write(read.inspect_err(|_| libc::free(block))?);
        Ok(block)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_data_release(_endpoint: Opaque, block: Opaque) {
    // SAFETY: by the C contract, `ucp_stream_recv_data_nb` made it.
    unsafe { libc::free(block) }
}

/// An endpoint is listed for as long as it has unread bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_worker_poll(
    worker: &Worker,
    out: *mut ucp_stream_poll_ep_t,
    room: usize,
    _flags: c_uint,
) -> isize {
    let listed = guarded(|| {
        let worker = worker.lock();
        let readable =
            worker.engine.all_readable_streams().filter_map(|(id, stream)| worker.endpoints.reader(id, stream));
        Ok(readable.take(room).enumerate().fold(0, |_, (index, endpoint)| {
            // SAFETY: the C contract; a listed endpoint is live.
            unsafe {
                let user_data = (*endpoint).user_data();
                out.add(index).write(ucp_stream_poll_ep_t {
                    ep: endpoint.cast(),
                    user_data,
                    flags: 0,
                    reserved: [0; 16],
                });
            }
            index + 1
        }))
    });
    listed.map_or_else(|failure| failure.status().into(), usize::cast_signed)
}
