//! Registered words of the library's own, which the processor watches and a device changes.

use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use ucs::{Result, lock};

use super::abi::ibv_sge;
use super::buffers::{Chunk, FRAME};
use super::ibv::Context;
use super::queue_pair::Remote;
use crate::Access;

/// A pool that grows as it is used.
pub(super) struct Words {
    context: Arc<Context>,
    /// What peers may do to them.
    access: Access,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    chunks: Vec<Chunk>,
    /// Each with its remote key.
    free: Vec<(ibv_sge, u32)>,
}

/// The sole right to one word. It has the value that its last holder left.
pub(super) struct Word {
    element: ibv_sge,
    rkey: u32,
    words: Arc<Words>,
}

impl Words {
    pub fn new(context: &Arc<Context>, access: Access) -> Arc<Self> {
        Arc::new(Self { context: context.clone(), access, pool: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>) -> Result<Word> {
        let mut pool = lock(&self.pool);
        loop {
            if let Some((element, rkey)) = pool.free.pop() {
                return Ok(Word { element, rkey, words: self.clone() });
            }
            let (chunk, buffers) = Chunk::new(&self.context, 1, self.access)?;
            let (first, offsets) = (buffers[0].element(8), (0..FRAME as u64).step_by(8));
            pool.free.extend(offsets.map(|offset| (ibv_sge { addr: first.addr + offset, ..first }, chunk.memory.rkey)));
            pool.chunks.push(chunk);
        }
    }
}

impl Word {
    /// Relaxed will do for it: its partner is the device, and no other memory depends on it.
    pub fn value(&self) -> &AtomicU64 {
        // SAFETY: the word is aligned, lies in a chunk that `words` keeps, and is touched only here and by the device.
        unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(self.element.addr as usize)) }
    }

    pub fn element(&self) -> ibv_sge {
        self.element
    }

    pub fn remote(&self) -> Remote {
        Remote { address: self.element.addr, rkey: self.rkey }
    }
}

impl Drop for Word {
    fn drop(&mut self) {
        if !self.words.context.is_inherited() {
            lock(&self.words.pool).free.push((self.element, self.rkey));
        }
    }
}
