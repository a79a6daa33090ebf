//! A queue pair connected to itself, through which a region's owner makes atomic operations on the device.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ucs::{Result, error};

use super::abi::IBV_WC_SUCCESS;
use super::buffers::{Buffer, Chunk};
use super::ibv::{Context, Queues};
use super::port::Port;
use super::queue_pair::{Local, QueuePair, Remote, Request, Work, completion_error};
use crate::{Access, Atomic, AtomicOp};

pub(super) struct Loopback {
    pair: QueuePair,
    queues: Arc<Queues>,
    result: Buffer,
    _chunk: Chunk,
}

impl Loopback {
    /// Fails unless the device's operands, results and words are all in the processor's byte order,
    /// which the specification leaves open.
    pub fn new(context: &Arc<Context>, port: &Port) -> Result<Self> {
        let queues = Queues::new(context, 2, 1)?;
        let pair = QueuePair::new(&queues, port, 2, 0)?;
        pair.connect(port, &port.path, pair.number, [0, 0])?;
        let (chunk, mut buffers) = Chunk::new(context, 1, Access::empty())?;
        let mut loopback = Self { pair, queues, result: buffers.remove(0), _chunk: chunk };

        const BEFORE: u64 = 0x0102_0304_0506_07FF;
        let (trial, mut buffers) = Chunk::new(context, 1, Access::ATOMIC)?;
        buffers[0].bytes(8).copy_from_slice(&BEFORE.to_ne_bytes());
        let word = Remote { address: buffers[0].element(8).addr, rkey: trial.memory.rkey };
        if loopback.run(Work::Add(word, 1))? != BEFORE || buffers[0].word() != BEFORE + 1 {
            return Err(error!(Unsupported, "their byte order is not the processor's"));
        }
        Ok(loopback)
    }

    /// The wait is bounded by the queue pair's retries.
    fn run(&mut self, work: Work) -> Result<u64> {
        let local = Local::Registered(self.result.element(8));
        // SAFETY: the buffer is read only after the completion, and outlives the queue pair.
        unsafe { self.pair.post(&[Request { id: 0, work, local, signalled: true, fenced: false }]) }?;
        let mut completions = Vec::new();
        loop {
            self.queues.poll(&mut completions);
            match completions.first() {
                Some(done) if done.status == IBV_WC_SUCCESS => return Ok(self.result.word()),
                Some(failed) => return Err(completion_error(failed)),
                None => std::thread::yield_now(),
            }
        }
    }

    /// Operations that the device lacks are loops of compare-and-swap.
    pub fn apply(&mut self, atomic: Atomic, word: Remote) -> Result<u64> {
        if let Some(work) = native(atomic, word) {
            return self.run(work);
        }
        let mut expected = 0;
        loop {
            let mut copy = AtomicU64::new(expected);
            // SAFETY: the view covers exactly the local word.
            atomic.apply(unsafe { ucs::ViewMut::from_raw(copy.as_ptr().cast(), 8) }, 0)?;
            match self.run(Work::CompareSwap { word, expected, new: *copy.get_mut() })? {
                seen if seen == expected => return Ok(seen),
                seen => expected = seen,
            }
        }
    }
}

/// The request for an operation, if devices have it.
pub(super) fn native(atomic: Atomic, word: Remote) -> Option<Work> {
    match atomic.op {
        AtomicOp::Add if atomic.wide => Some(Work::Add(word, atomic.operand)),
        AtomicOp::CompareSwap if atomic.wide => {
            Some(Work::CompareSwap { word, expected: atomic.expected, new: atomic.operand })
        }
        _ => None,
    }
}
