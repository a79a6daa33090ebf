//! The read with which a callee learns that packets get through, before either side relies on a queue pair.
//!
//! The completion queue belongs to the interface's owner, who may make no call. So the read is not signalled, and the
//! async thread watches the word into which it brings the zeros of the caller's flush target.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use ucs::{Result, lock};

use super::abi::ibv_sge;
use super::buffers::{Chunk, FRAME};
use super::ibv::Context;
use super::queue_pair::{Local, QueuePair, Remote, Request, Work};
use super::send::REQUEST;
use crate::Access;

/// The registered words of an interface's probes.
pub(super) struct Probes {
    context: Arc<Context>,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    chunks: Vec<Chunk>,
    free: Vec<ibv_sge>,
}

/// The sole right to one of those words.
pub(super) struct Probe {
    word: ibv_sge,
    probes: Arc<Probes>,
}

impl Pool {
    fn grow(&mut self, context: &Arc<Context>) -> Result<()> {
        let (chunk, buffers) = Chunk::new(context, 1, Access::empty())?;
        let first = buffers[0].element(8);
        self.free.extend((0..FRAME as u64).step_by(8).map(|offset| ibv_sge { addr: first.addr + offset, ..first }));
        self.chunks.push(chunk);
        Ok(())
    }
}

impl Probes {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        let mut pool = Pool::default();
        pool.grow(context)?;
        Ok(Arc::new(Self { context: context.clone(), pool: Mutex::new(pool) }))
    }

    pub fn take(self: &Arc<Self>) -> Result<Probe> {
        let mut pool = lock(&self.pool);
        loop {
            match pool.free.pop() {
                Some(word) => return Ok(Probe { word, probes: self.clone() }),
                None => pool.grow(&self.context)?,
            }
        }
    }
}

impl Probe {
    /// Relaxed will do for it: its partner is the device, and no other memory depends on it.
    fn word(&self) -> &AtomicU64 {
        // SAFETY: the word is aligned, lies in a chunk that `probes` keeps, and is touched only here and by the device.
        unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(self.word.addr as usize)) }
    }

    /// Posts the read, as the queue pair's request number zero.
    ///
    /// # Safety
    /// Unless it has been answered, this must be dropped after the queue pair.
    pub unsafe fn start(&self, pair: &QueuePair, zeros: Remote) -> Result<()> {
        self.word().store(u64::MAX, Ordering::Relaxed);
        let (work, local) = (Work::Read(zeros), Local::Registered(self.word));
        // SAFETY: the caller's promise.
        unsafe { pair.post(&[Request { id: REQUEST, work, local, signalled: false, fenced: false }]) }
    }

    pub fn is_answered(&self) -> bool {
        self.word().load(Ordering::Relaxed) == 0
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        if !self.probes.context.is_inherited() {
            lock(&self.probes.pool).free.push(self.word);
        }
    }
}
