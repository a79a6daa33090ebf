//! The memory in which generic datatypes are packed. It is the process's, since packing holds no worker's lock.

use std::sync::Mutex;

use ucp::Buffer;
use ucp::raw::Spares;

use crate::abi::*;
use crate::status::{Failure, Result};

/// Anything shorter is not worth the lock.
const SHORTEST: usize = 16 * 1024;

static SPARES: Mutex<Spares<{ 32 << 20 }>> = Mutex::new(Spares::new());

/// A vector with room for `len` bytes, and with those that it last held, if an earlier message has left one. Otherwise an
/// empty one.
pub(crate) fn reuse(len: usize) -> Vec<u8> {
    if len < SHORTEST { Vec::new() } else { ucs::lock(&SPARES).reuse_uncleared(len).unwrap_or_default() }
}

/// An empty vector with room for `len` bytes.
pub(crate) fn take(len: usize) -> Result<Vec<u8>> {
    let mut bytes = reuse(len);
    bytes.clear();
    bytes.try_reserve_exact(len).map_err(|_| Failure::new(UCS_ERR_NO_MEMORY)).map(|()| bytes)
}

pub(crate) fn put(bytes: Vec<u8>) {
    if bytes.capacity() >= SHORTEST {
        ucs::lock(&SPARES).put(bytes);
    }
}

/// Drops the buffer of an operation that has ended.
#[inline]
pub(crate) fn recycle(buffer: Buffer) {
    #[inline(never)]
    fn long(buffer: Buffer) {
        buffer.into_vec().into_iter().for_each(put);
    }
    if buffer.len() >= SHORTEST {
        long(buffer);
    }
}

/// Frees all that is kept.
pub(crate) fn clear() {
    *ucs::lock(&SPARES) = Spares::new();
}
