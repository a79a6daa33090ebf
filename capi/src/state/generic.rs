//! Generic datatypes, which the client packs and unpacks.
//!
//! They are staged: packed whole when they are posted, and unpacked whole at completion. So their callbacks never run
//! inside the engine, and no fragment ends inside an element.

use std::mem::MaybeUninit;
use std::ptr;

use ucp::Buffer;

use super::staging;
use crate::abi::*;
use crate::convert::{from_handle, into_handle};
use crate::status::{Result, invalid};

/// Up to this many bytes, staging for the whole receive costs less than staging that grows.
const STAGED_WHOLE: usize = 16 * 1024;

pub(super) struct Generic {
    ops: ucp_generic_dt_ops_t,
    context: Opaque,
}

impl Generic {
    /// # Safety
    /// The datatype is live, for as long as the result is used.
    #[inline]
    pub(super) unsafe fn of<'a>(datatype: u64) -> Option<&'a Self> {
        // SAFETY: the caller's promise.
        handle(datatype).map(|generic| unsafe { &*generic })
    }

    /// # Safety
    /// The client has posted `count` elements of this type at `start`.
    #[inline]
    pub(super) unsafe fn start_pack(&self, start: Opaque, count: usize) -> Result<Cursor> {
        // SAFETY: the caller's promise; the table is plain pointers.
        unsafe {
            let ops = ptr::read(&self.ops);
            Ok(Cursor { state: provided(ops.start_pack, "start_pack")?(self.context, start, count), ops })
        }
    }

    /// # Safety
    /// As for [`start_pack`](Self::start_pack).
    pub(super) unsafe fn start_unpack(&self, start: Opaque, count: usize) -> Result<Cursor> {
        provided(self.ops.unpack, "unpack")?;
        // SAFETY: the caller's promise; the table is plain pointers.
        unsafe {
            let ops = ptr::read(&self.ops);
            Ok(Cursor { state: provided(ops.start_unpack, "start_unpack")?(self.context, start, count), ops })
        }
    }
}

/// One use of a generic datatype. It copies the callbacks, since the type may be destroyed first.
pub(crate) struct Cursor {
    ops: ucp_generic_dt_ops_t,
    state: Opaque,
}

/// A type that is only sent, or only received, may leave the other half of its table null.
#[inline]
fn provided<F>(callback: Option<F>, name: &str) -> Result<F> {
    callback.ok_or_else(|| invalid(format_args!("the generic datatype has no {name} callback")))
}

impl Drop for Cursor {
    fn drop(&mut self) {
        // SAFETY: `state` came from these callbacks, and this is its last use.
        self.ops.finish.inspect(|finish| unsafe { finish(self.state) });
    }
}

impl Cursor {
    #[inline]
    pub(crate) fn len(&self) -> Result<usize> {
        // SAFETY: `state` came from these callbacks.
        Ok(unsafe { provided(self.ops.packed_size, "packed_size")?(self.state) })
    }

    /// Fills `room`, which has the packed [length](Self::len).
    #[inline]
    pub(crate) fn pack_in<'a>(&self, room: &'a mut [MaybeUninit<u8>]) -> Result<&'a [u8]> {
        let (pack, mut offset) = (provided(self.ops.pack, "pack")?, 0);
        while let rest @ [_, ..] = &mut room[offset..] {
            let left = rest.len();
            // SAFETY: `state` came from `start_pack`, and the callback writes at most `left` bytes.
            let packed = unsafe { pack(self.state, offset, rest.as_mut_ptr().cast(), left) };
            if packed == 0 || packed > left {
                return Err(invalid(format_args!("a datatype packed {packed} bytes when {left} were left")));
            }
            offset += packed;
        }
        // SAFETY: the callback has filled them all.
        Ok(unsafe { std::slice::from_raw_parts(room.as_ptr().cast(), room.len()) })
    }

    /// Packs all `len` bytes into staging.
    pub(crate) fn pack(&self, len: usize) -> Result<Buffer> {
        let mut bytes = staging::take(len)?;
        self.pack_in(&mut bytes.spare_capacity_mut()[..len])?;
        // SAFETY: that has filled them.
        unsafe { bytes.set_len(len) };
        Ok(bytes.into())
    }

    /// Staging to receive in. With `growing`, it takes only as much memory as the message needs.
    pub(super) fn staging(&self, growing: bool) -> Result<Buffer> {
        let len = self.len()?;
        if growing && len > STAGED_WHOLE {
            return Ok(Buffer::growing(staging::reuse(len), len));
        }
        let mut bytes = staging::take(len)?;
        bytes.resize(len, 0);
        Ok(bytes.into())
    }

    /// Delivers the first `len` bytes of that staging, and finishes.
    pub(crate) fn unpack(self, staged: Buffer, len: usize) -> Status {
        let bytes = staged.into_vec().unwrap_or_default();
        let status = self.unpack_bytes(&bytes[..len.min(bytes.len())]);
        staging::put(bytes);
        status
    }

    pub(super) fn unpack_bytes(&self, bytes: &[u8]) -> Status {
        let unpack = self.ops.unpack.filter(|_| !bytes.is_empty());
        // SAFETY: `state` came from `start_unpack`, and the bytes are within its packed size.
        unpack.map_or(UCS_OK, |unpack| unsafe { unpack(self.state, 0, bytes.as_ptr().cast(), bytes.len()) })
    }
}

fn handle(datatype: u64) -> Option<*mut Generic> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC)
        .then(|| ptr::with_exposed_provenance_mut((datatype & !UCP_DATATYPE_CLASS_MASK) as usize))
}

pub(crate) fn create(ops: ucp_generic_dt_ops_t, context: Opaque) -> u64 {
    // The handle is aligned to 8, which leaves the class bits free.
    into_handle(Generic { ops, context }).expose_provenance() as u64 | UCP_DATATYPE_GENERIC
}

/// Frees a generic datatype. The other classes are only numbers.
///
/// # Safety
/// The datatype is live, and is not used again.
pub(crate) unsafe fn destroy(datatype: u64) {
    // SAFETY: the caller's promise.
    drop(handle(datatype).and_then(|generic| unsafe { from_handle(generic) }));
}
