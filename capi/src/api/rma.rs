//! Put, get, flush and fence.

use std::ffi::{c_uint, c_void};

use crate::abi::*;
use crate::state::callback::Callback;
use crate::state::datatype::{BYTES, Data};
use crate::state::endpoints::Endpoint;
use crate::state::gpu;
use crate::state::key::Key;
use crate::state::operations::Kind;
use crate::state::options::{Options, immediately};
use crate::status::{Result, invalid, pointer_status, to_pointer, to_status};
use crate::worker::Worker;
use crate::worker::post::{finish_empty, post};
use crate::worker::progress::blocking;

/// Where a put or a get goes. The key may be null when there are no bytes.
#[derive(Clone, Copy)]
struct Remote<'a> {
    endpoint: &'a Endpoint,
    address: u64,
    key: Option<&'a Key>,
}

impl Remote<'_> {
    /// The key and the offset, or `None` if there is nothing to move; MPI passes any address then.
    #[inline]
    fn locate(&self, data: Data) -> Result<Option<(&ucp::RemoteKey, u64)>> {
        if data.view().is_some_and(|bytes| bytes.is_empty()) {
            return Ok(None);
        }
        let key = self.key.ok_or_else(|| invalid("a null key"))?;
        Ok(Some(key.locate(self.address)))
    }

    #[cold]
    fn nothing_to_move(&self, options: &Options) -> Result<Opaque> {
        finish_empty(&mut Worker::of(self.endpoint).lock(), options, Kind::Transfer(self.endpoint.id()))
    }

    /// # Safety
    /// As for [`Data::new`].
    #[inline(always)]
    unsafe fn put(self, start: *const c_void, count: usize, options: &Options) -> Result<Opaque> {
        // SAFETY: the caller's promise.
        let (data, id) = (unsafe { options.data(start, count) }, self.endpoint.id());
        let Some((key, offset)) = self.locate(data)? else { return self.nothing_to_move(options) };
        if options.only_immediate() {
            return immediately(
                data.view().map(|bytes| Worker::of(self.endpoint).lock().engine.try_put(id, bytes, key, offset)),
            );
        }
        let buffer = data.source()?;
        post(
            &mut Worker::of(self.endpoint).lock(),
            options,
            Kind::Transfer(id),
            None,
            #[inline(always)]
            |engine| engine.put(id, buffer, key, offset),
        )
    }

    /// # Safety
    /// As for [`Data::new`].
    #[inline(always)]
    unsafe fn get(self, start: Opaque, count: usize, options: &Options) -> Result<Opaque> {
        // SAFETY: the caller's promise.
        let (data, id) = (unsafe { options.data(start, count) }, self.endpoint.id());
        let Some((key, offset)) = self.locate(data)? else { return self.nothing_to_move(options) };
        let (buffer, cursor) = data.destination(false)?;
        post(
            &mut Worker::of(self.endpoint).lock(),
            options,
            Kind::Transfer(id),
            cursor,
            #[inline(always)]
            |engine| engine.get(id, buffer, key, offset),
        )
    }
}

gpu::twice!(
    #[unsafe(no_mangle)]
    unsafe extern "C" fn ucp_put_nbx<const NO_GPU: bool>(
        endpoint: &Endpoint,
        start: *const c_void,
        count: usize,
        address: u64,
        key: Option<&Key>,
        param: *const ucp_request_param_t,
    ) -> Opaque {
        let remote = Remote { endpoint, address, key };
        // SAFETY: the C contract.
        to_pointer(|| unsafe {
            remote.put(start, count, &Worker::of(endpoint).read_options(param, Callback::SendNbx)?.on_host_if(NO_GPU))
        })
    }
);

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_put_nb(
    endpoint: &Endpoint,
    start: *const c_void,
    len: usize,
    address: u64,
    key: Option<&Key>,
    callback: Option<SendCallback>,
) -> Opaque {
    let options = Options::legacy(BYTES, 0, callback, Callback::Send);
    // SAFETY: the C contract.
    to_pointer(|| unsafe { Remote { endpoint, address, key }.put(start, len, &options) })
}

gpu::twice!(
    #[unsafe(no_mangle)]
    unsafe extern "C" fn ucp_put_nbi<const NO_GPU: bool>(
        endpoint: &Endpoint,
        start: *const c_void,
        len: usize,
        address: u64,
        key: Option<&Key>,
    ) -> Status {
        // SAFETY: the C contract.
        pointer_status(to_pointer(|| unsafe {
            Remote { endpoint, address, key }.put(start, len, &const { Options::IMPLICIT.on_host_if(NO_GPU) })
        }))
    }
);

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_put(
    endpoint: &Endpoint,
    start: *const c_void,
    len: usize,
    address: u64,
    key: Option<&Key>,
) -> Status {
    // SAFETY: the C contract.
    blocking(Worker::of(endpoint), || unsafe { Remote { endpoint, address, key }.put(start, len, &Options::PLAIN) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get_nbx(
    endpoint: &Endpoint,
    start: Opaque,
    count: usize,
    address: u64,
    key: Option<&Key>,
    param: *const ucp_request_param_t,
) -> Opaque {
    let remote = Remote { endpoint, address, key };
    // SAFETY: the C contract.
    to_pointer(|| unsafe { remote.get(start, count, &Worker::of(endpoint).read_options(param, Callback::SendNbx)?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get_nb(
    endpoint: &Endpoint,
    start: Opaque,
    len: usize,
    address: u64,
    key: Option<&Key>,
    callback: Option<SendCallback>,
) -> Opaque {
    let options = Options::legacy(BYTES, 0, callback, Callback::Send);
    // SAFETY: the C contract.
    to_pointer(|| unsafe { Remote { endpoint, address, key }.get(start, len, &options) })
}

gpu::twice!(
    #[unsafe(no_mangle)]
    unsafe extern "C" fn ucp_get_nbi<const NO_GPU: bool>(
        endpoint: &Endpoint,
        start: Opaque,
        len: usize,
        address: u64,
        key: Option<&Key>,
    ) -> Status {
        // SAFETY: the C contract.
        pointer_status(to_pointer(|| unsafe {
            Remote { endpoint, address, key }.get(start, len, &const { Options::IMPLICIT.on_host_if(NO_GPU) })
        }))
    }
);

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get(
    endpoint: &Endpoint,
    start: Opaque,
    len: usize,
    address: u64,
    key: Option<&Key>,
) -> Status {
    // SAFETY: the C contract.
    blocking(Worker::of(endpoint), || unsafe { Remote { endpoint, address, key }.get(start, len, &Options::PLAIN) })
}

fn flush(worker: &Worker, endpoint: Option<ucp::Endpoint>, options: &Options) -> Result<Opaque> {
    post(&mut worker.lock(), options, Kind::Flush(endpoint), None, |engine| match endpoint {
        Some(endpoint) => engine.flush(endpoint),
        None => engine.flush_all(),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_flush_nbx(endpoint: &Endpoint, param: *const ucp_request_param_t) -> Opaque {
    let worker = Worker::of(endpoint);
    // SAFETY: the C contract.
    to_pointer(|| flush(worker, Some(endpoint.id()), &unsafe { worker.read_options(param, Callback::SendNbx) }?))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nb(endpoint: &Endpoint, flags: c_uint, callback: Option<SendCallback>) -> Opaque {
    to_pointer(|| {
        flush(Worker::of(endpoint), Some(endpoint.id()), &Options::legacy(BYTES, flags, callback, Callback::Send))
    })
}

/// A callback may close the endpoint meanwhile, so it is not borrowed.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_flush(endpoint: *const Endpoint) -> Status {
    // SAFETY: the C contract.
    let (worker, id) = unsafe { (Worker::of(&*endpoint), (*endpoint).id()) };
    blocking(worker, || flush(worker, Some(id), &Options::PLAIN))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_flush_nbx(worker: &Worker, param: *const ucp_request_param_t) -> Opaque {
    // SAFETY: the C contract.
    to_pointer(|| flush(worker, None, &unsafe { worker.read_options(param, Callback::SendNbx) }?))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nb(worker: &Worker, flags: c_uint, callback: Option<SendCallback>) -> Opaque {
    to_pointer(|| flush(worker, None, &Options::legacy(BYTES, flags, callback, Callback::Send)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush(worker: &Worker) -> Status {
    blocking(worker, || flush(worker, None, &Options::PLAIN))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: &Worker) -> Status {
    to_status(|| {
        worker.lock().engine.fence_all();
        Ok(())
    })
}
