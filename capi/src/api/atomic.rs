//! Atomic operations.

use std::ffi::{c_uint, c_void};
use std::ptr;

use ucp::{Atomic, AtomicOp};

use crate::abi::*;
use crate::state::callback::Callback;
use crate::state::datatype::BYTES;
use crate::state::endpoints::Endpoint;
use crate::state::gpu;
use crate::state::key::Key;
use crate::state::operations::Kind;
use crate::state::options::{Options, immediately};
use crate::status::{Failure, Result, invalid, pointer_status, to_pointer, to_status, unsupported};
use crate::worker::Worker;
use crate::worker::post::post;
use crate::worker::progress::blocking;

/// An operation as C gives it. For compare-and-swap, `operand` is what to compare with, and `reply`
/// holds the new value on entry.
struct Call {
    op: AtomicOp,
    width: usize,
    operand: u64,
    /// Null if the old value is not wanted.
    reply: Opaque,
}

impl Call {
    /// # Safety
    /// `reply` is null, or has `width` bytes until the operation completes.
    #[inline(always)]
    unsafe fn post(self, endpoint: &Endpoint, address: u64, key: &Key, options: &Options) -> Result<Opaque> {
        let Self { op, width, operand, reply } = self;
        if width != 4 && width != 8 {
            return Err(invalid(format_args!("an atomic operation on {width} bytes; the choices are 4 and 8")));
        }
        let (new, expected) = match op {
            AtomicOp::CompareSwap if reply.is_null() => return Err(invalid("compare-and-swap without a reply buffer")),
            // SAFETY: the caller's promise.
            AtomicOp::CompareSwap => (unsafe { load(reply, width) }, operand),
            _ => (operand, 0),
        };
        let atomic =
            if width == 8 { Atomic::new(op, new, expected) } else { Atomic::new(op, new as u32, expected as u32) };
        let (id, (key, offset), mut worker) = (endpoint.id(), key.locate(address), Worker::of(endpoint).lock());
        if !reply.is_null() {
            let kind = Kind::Atomic(id, reply, width);
            post(
                &mut worker,
                options,
                kind,
                None,
                #[inline(always)]
                |engine| engine.atomic_fetch(id, atomic, key, offset),
            )
        } else if options.only_immediate() {
            immediately(Some(worker.engine.try_atomic_post(id, atomic, key, offset)))
        } else {
            post(
                &mut worker,
                options,
                Kind::Atomic(id, reply, 0),
                None,
                #[inline(always)]
                |engine| engine.atomic_post(id, atomic, key, offset),
            )
        }
    }
}

/// The processor reads an operand, and reads and writes a reply.
#[inline(always)]
fn refuse_gpu(word: *const c_void) -> Result<()> {
    if gpu::holds(word) { Err(unsupported("an atomic operand or reply buffer in GPU memory")) } else { Ok(()) }
}

/// # Safety
/// `word` has `width` bytes.
#[inline]
unsafe fn load(word: *const c_void, width: usize) -> u64 {
    // SAFETY: the caller's promise.
    unsafe {
        match width {
            4 => word.cast::<u32>().read_unaligned().into(),
            8 => word.cast::<u64>().read_unaligned(),
            _ => 0,
        }
    }
}

fn unknown(code: c_uint) -> Failure {
    invalid(format_args!("atomic operation number {code}"))
}

gpu::twice!(
    #[unsafe(no_mangle)]
    unsafe extern "C" fn ucp_atomic_op_nbx<const NO_GPU: bool>(
        endpoint: &Endpoint,
        code: c_uint,
        operand: *const c_void,
        count: usize,
        address: u64,
        key: &Key,
        param: *const ucp_request_param_t,
    ) -> Opaque {
        // SAFETY: the C contract.
        to_pointer(|| unsafe {
            let options = Worker::of(endpoint).read_options(param, Callback::SendNbx)?;
            let op = match code {
                UCP_ATOMIC_OP_ADD => AtomicOp::Add,
                UCP_ATOMIC_OP_SWAP => AtomicOp::Swap,
                UCP_ATOMIC_OP_CSWAP => AtomicOp::CompareSwap,
                UCP_ATOMIC_OP_AND => AtomicOp::And,
                UCP_ATOMIC_OP_OR => AtomicOp::Or,
                UCP_ATOMIC_OP_XOR => AtomicOp::Xor,
                _ => return Err(unknown(code)),
            };
            let width = options.on_host_if(true).data(operand, count).element().filter(|_| count == 1);
            let width = width.ok_or_else(|| invalid("an atomic operation takes one contiguous element"))?;
            let fetches = (*param).op_attr_mask & UCP_OP_ATTR_FIELD_REPLY_BUFFER != 0;
            let reply = if fetches { (*param).reply_buffer } else { ptr::null_mut() };
            if !NO_GPU {
                refuse_gpu(operand).and_then(|()| refuse_gpu(reply))?;
            }
            Call { op, width, operand: load(operand, width), reply }.post(endpoint, address, key, &options)
        })
    }
);

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_fetch_nb(
    endpoint: &Endpoint,
    code: c_uint,
    operand: u64,
    reply: Opaque,
    width: usize,
    address: u64,
    key: &Key,
    callback: Option<SendCallback>,
) -> Opaque {
    to_pointer(|| {
        let op = match code {
            UCP_ATOMIC_FETCH_OP_FADD => AtomicOp::Add,
            UCP_ATOMIC_FETCH_OP_SWAP => AtomicOp::Swap,
            UCP_ATOMIC_FETCH_OP_CSWAP => AtomicOp::CompareSwap,
            UCP_ATOMIC_FETCH_OP_FAND => AtomicOp::And,
            UCP_ATOMIC_FETCH_OP_FOR => AtomicOp::Or,
            UCP_ATOMIC_FETCH_OP_FXOR => AtomicOp::Xor,
            _ => return Err(unknown(code)),
        };
        let options = Options::legacy(BYTES, 0, callback, Callback::Send);
        refuse_gpu(reply)?;
        // SAFETY: the C contract.
        unsafe { Call { op, width, operand, reply }.post(endpoint, address, key, &options) }
    })
}

/// It never waits, and makes no progress. A failure that comes later is reported by the next flush.
#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_post(
    endpoint: &Endpoint,
    code: c_uint,
    operand: u64,
    width: usize,
    address: u64,
    key: &Key,
) -> Status {
    to_status(|| {
        let op = match code {
            UCP_ATOMIC_POST_OP_ADD => AtomicOp::Add,
            UCP_ATOMIC_POST_OP_AND => AtomicOp::And,
            UCP_ATOMIC_POST_OP_OR => AtomicOp::Or,
            UCP_ATOMIC_POST_OP_XOR => AtomicOp::Xor,
            _ => return Err(unknown(code)),
        };
        let call = Call { op, width, operand, reply: ptr::null_mut() };
        // SAFETY: there is no reply buffer.
        match pointer_status(unsafe { call.post(endpoint, address, key, &Options::IMPLICIT) }?) {
            UCS_OK => {}
            // Open MPI releases locks this way, and may not call again for long.
            UCS_INPROGRESS => Worker::of(endpoint).lock().engine.transmit(),
            status => return Err(Failure::new(status)),
        }
        Ok(())
    })
}

/// The blocking calls of the oldest interface, for one width.
macro_rules! blocking_calls {
    ($word:ty: $add:ident $fadd:ident $swap:ident $cswap:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $add(endpoint: &Endpoint, operand: $word, address: u64, key: &Key) -> Status {
            // SAFETY: there is no reply buffer.
            unsafe { wait_for(endpoint, AtomicOp::Add, operand, address, key, ptr::null_mut()) }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $fadd(
            endpoint: &Endpoint,
            operand: $word,
            address: u64,
            key: &Key,
            old: *mut $word,
        ) -> Status {
            // SAFETY: the C contract.
            unsafe { wait_for(endpoint, AtomicOp::Add, operand, address, key, old) }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $swap(
            endpoint: &Endpoint,
            new: $word,
            address: u64,
            key: &Key,
            old: *mut $word,
        ) -> Status {
            // SAFETY: the C contract.
            unsafe { wait_for(endpoint, AtomicOp::Swap, new, address, key, old) }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $cswap(
            endpoint: &Endpoint,
            expected: $word,
            new: $word,
            address: u64,
            key: &Key,
            old: *mut $word,
        ) -> Status {
            // SAFETY: the C contract.
            unsafe {
                // `wait_for` refuses GPU memory.
                if !gpu::holds(old.cast()) {
                    old.write(new);
                }
                wait_for(endpoint, AtomicOp::CompareSwap, expected, address, key, old)
            }
        }
    };
}

/// # Safety
/// `old` is null, or valid until this returns.
unsafe fn wait_for<W: Into<u64>>(
    endpoint: &Endpoint,
    op: AtomicOp,
    operand: W,
    address: u64,
    key: &Key,
    old: *mut W,
) -> Status {
    let call = Call { op, width: size_of::<W>(), operand: operand.into(), reply: old.cast() };
    // SAFETY: the caller's promise, and the operation is waited for.
    blocking(Worker::of(endpoint), || unsafe {
        refuse_gpu(call.reply)?;
        call.post(endpoint, address, key, &Options::PLAIN)
    })
}

blocking_calls!(u32: ucp_atomic_add32 ucp_atomic_fadd32 ucp_atomic_swap32 ucp_atomic_cswap32);
blocking_calls!(u64: ucp_atomic_add64 ucp_atomic_fadd64 ucp_atomic_swap64 ucp_atomic_cswap64);
