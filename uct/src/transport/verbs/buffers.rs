//! Registered buffers of the library's own, each for one frame.
//!
//! ```text
//! | local key (4), padding (60) | frame (FRAME) | local key ...
//! ```
//! A completion names a receive buffer by its address, so the key that reposts it lies just before.

use std::os::fd::AsFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use ucs::{Error, Result};

use super::abi::ibv_sge;
use super::ibv::{Context, Memory};
use crate::Access;
use crate::memory::{Mapping, create_file};

/// The longest frame: 8 KiB, and room for the headers of higher layers.
pub(super) const FRAME: usize = 8192 + 128;
const PREFIX: usize = 64;
/// Where a chunk has a word of padding, which stays zero.
pub(super) const ZEROS: u64 = 8;

/// Buffers in one registration. A shared mapping, so that a fork cannot move the pages from under the device.
pub(super) struct Chunk {
    /// Before the mapping, so that it is dropped first.
    pub memory: Memory,
    mapping: Mapping,
}

/// The sole right to one buffer of a chunk, which its holder must keep alive.
pub(super) struct Buffer(NonNull<u8>);

// SAFETY: nothing else reaches the bytes, except the device when the holder has told it to.
unsafe impl Send for Buffer {}

impl Chunk {
    pub fn new(context: &Arc<Context>, count: usize, remote: Access) -> Result<(Self, Vec<Buffer>)> {
        let len = count * (PREFIX + FRAME);
        let mapping = (create_file("rucx-verbs", len as u64)
            .and_then(|file| Mapping::part(file.as_fd(), 0, len, None)))
        .map_err(|error| Error::system("allocating verbs buffers", error))?;
        let base = mapping.start().as_ptr().expose_provenance() as u64;
        // SAFETY: the chunk keeps the mapping for longer than the registration.
        let memory = unsafe { Memory::register(context, mapping.view().into_view(), base, remote, true) }?;
        let chunk = Self { memory, mapping };
        let buffers = (0..count).map(|index| {
            // SAFETY: each prefix is aligned and, with its frame, inside the mapping.
            unsafe {
                let prefix = chunk.mapping.start().add(index * (PREFIX + FRAME));
                prefix.cast::<u32>().write(chunk.memory.lkey);
                Buffer(prefix.add(PREFIX))
            }
        });
        let buffers = buffers.collect();
        Ok((chunk, buffers))
    }
}

impl Buffer {
    /// Takes back a buffer that was posted for receiving.
    ///
    /// # Safety
    /// `id` is that of a receive's completion, and is used once.
    pub unsafe fn from_id(id: u64) -> Self {
        // SAFETY: the id is a buffer's address.
        Self(unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(id as usize)) })
    }

    /// Its first `len` bytes, for the device.
    pub fn element(&self, len: usize) -> ibv_sge {
        // SAFETY: `Chunk::new` wrote the key there.
        let lkey = unsafe { self.0.sub(PREFIX).cast::<u32>().read() };
        ibv_sge { addr: self.0.addr().get() as u64, length: len.min(FRAME) as u32, lkey }
    }

    /// Its first `len` bytes. No request may be using them.
    pub fn bytes(&mut self, len: usize) -> &mut [u8] {
        // SAFETY: the bytes are initialised, and this is the only handle to them.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_ptr(), len.min(FRAME)) }
    }

    /// The result of an atomic operation.
    pub fn word(&mut self) -> u64 {
        self.bytes(8).try_into().map_or(0, u64::from_ne_bytes)
    }
}
