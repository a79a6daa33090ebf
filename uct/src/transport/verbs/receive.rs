//! The shared receive queue, and the credits that keep it from running dry.
//!
//! Every frame that a peer may send has a buffer posted for it. Each link has a small window of its own,
//! and busy links share a reserve. Credit goes back once half a window has been handed on.
//!
//! That holds until the queue is full. Further links bring no buffers and share the others', so that an idle one costs
//! none. A frame that then finds no buffer is sent again by its device, with no limit.

use std::sync::{Arc, Mutex};

use ucs::{Result, error, lock};

use super::buffers::{Buffer, Chunk, FRAME};
use super::ibv::Queues;
use crate::Access;

/// The window that every link has, so a peer may use it before it has heard from us.
pub(super) const LEAST_WINDOW: u32 = 8;
const MOST_WINDOW: u32 = 64;
/// Buffers for windows beyond the least.
const RESERVE: u32 = 256;
/// Buffers per link for frames that need no credit: two grants and a goodbye.
const CONTROL: u32 = 3;
/// The buffers that a link brings.
const OWN: u32 = LEAST_WINDOW + CONTROL;
const CHUNK: u32 = 32;

pub(super) struct Receiver {
    queues: Arc<Queues>,
    capacity: u32,
    most_links: u32,
    pool: Mutex<BufferPool>,
}

struct BufferPool {
    chunks: Vec<Chunk>,
    /// Buffers that are promised to no link.
    spare: u32,
    /// What is left of the reserve.
    reserve: u32,
    /// All links, and those that have brought buffers.
    links: u32,
    backed: u32,
}

impl Receiver {
    pub fn new(queues: &Arc<Queues>, capacity: u32, most_links: u32) -> Result<Arc<Self>> {
        let pool = Mutex::new(BufferPool {
            chunks: Vec::new(),
            spare: 0,
            reserve: RESERVE.min(capacity / 4),
            links: 0,
            backed: 0,
        });
        let receiver = Self { queues: queues.clone(), capacity, most_links, pool };
        // So that too low a limit on locked memory shows when the interface is opened.
        receiver.provide(&mut lock(&receiver.pool), CHUNK)?;
        Ok(Arc::new(receiver))
    }

    /// Posts new buffers until `count` are spare.
    fn provide(&self, pool: &mut BufferPool, count: u32) -> Result<()> {
        while pool.spare < count {
            if (pool.chunks.len() as u32 + 1) * CHUNK > self.capacity {
                return Err(error!(Exhausted, "the receive queue is full, with {} buffers", self.capacity));
            }
            let (chunk, mut buffers) = Chunk::new(&self.queues.context, CHUNK as usize, Access::empty())?;
            pool.chunks.push(chunk);
            self.post(&mut buffers)?;
            pool.spare += CHUNK;
        }
        Ok(())
    }

    /// Gives buffers to the device.
    pub fn post(&self, buffers: &mut Vec<Buffer>) -> Result<()> {
        let mut elements = [super::abi::ibv_sge { addr: 0, length: 0, lkey: 0 }; CHUNK as usize];
        while !buffers.is_empty() {
            let count = buffers.len().min(elements.len());
            let last = buffers.drain(buffers.len() - count..);
            elements.iter_mut().zip(last).for_each(|(element, buffer)| *element = buffer.element(FRAME));
            // SAFETY: the handles are gone, and only a completion makes one again.
            unsafe { self.queues.post_receives(&mut elements[..count]) }?;
        }
        Ok(())
    }

    /// Changes a link's window to its share of the reserve, but to no less than `least`.
    fn resize(&self, pool: &mut BufferPool, window: u32, least: u32) -> u32 {
        let reserve = pool.reserve + window - LEAST_WINDOW;
        let mut wanted = (LEAST_WINDOW + reserve / 2).clamp(least, MOST_WINDOW);
        if wanted > window && self.provide(pool, wanted - window).is_err() {
            wanted = window + pool.spare;
        }
        (pool.spare, pool.reserve) = (pool.spare + window - wanted, reserve + LEAST_WINDOW - wanted);
        wanted
    }

    /// Sets buffers aside for a new link, if the queue and the limit on locked memory allow.
    pub fn lease(self: &Arc<Self>) -> Result<Lease> {
        let pool = &mut *lock(&self.pool);
        if pool.links == self.most_links {
            return Err(error!(Exhausted, "the completion queue has room for {} endpoints", self.most_links));
        }
        let fits = (pool.backed + 1) * OWN + RESERVE + CHUNK <= self.capacity;
        let is_backed = fits && self.provide(pool, OWN).is_ok();
        (pool.links, pool.backed) = (pool.links + 1, pool.backed + u32::from(is_backed));
        pool.spare -= OWN * u32::from(is_backed);
        // Links that may stay idle get only the first half of the reserve.
        let size =
            if is_backed && pool.reserve > RESERVE / 2 { self.resize(pool, LEAST_WINDOW, 0) } else { LEAST_WINDOW };
        Ok(Lease { receiver: self.clone(), window: Window::new(size), is_backed })
    }
}

/// Counts one link's frames against its credit.
#[derive(Clone, Copy)]
pub(super) struct Window {
    size: u32,
    /// Frames that have been handed on.
    used: u64,
    /// How many the peer may send in all, and how many before the last grant.
    limit: u64,
    earlier_limit: u64,
}

impl Window {
    fn new(size: u32) -> Self {
        Self { size, used: 0, limit: size.into(), earlier_limit: 0 }
    }

    pub fn size(&self) -> u32 {
        self.size
    }

    pub fn used(&self) -> u64 {
        self.used
    }

    pub fn left(&self) -> u32 {
        (self.limit - self.used) as u32
    }

    /// A peer that has used up the earlier limit has taken every grant but the last, so at most two wait for it.
    pub fn grant_is_due(&self) -> bool {
        self.left() <= self.size / 2 && self.used >= self.earlier_limit
    }

    fn grant(&mut self, size: u32) -> u32 {
        let grant = size - self.left();
        (self.size, self.earlier_limit, self.limit) = (size, self.limit, self.limit + u64::from(grant));
        grant
    }
}

/// A link's buffers. They stay posted after it, for later links.
pub(super) struct Lease {
    receiver: Arc<Receiver>,
    window: Window,
    is_backed: bool,
}

impl Lease {
    /// Whether it has brought buffers of its own.
    pub fn is_backed(&self) -> bool {
        self.is_backed
    }

    pub fn window(&self) -> &Window {
        &self.window
    }

    /// Counts a frame that has been handed on.
    pub fn use_frame(&mut self) {
        self.window.used += 1;
    }

    /// The further frames that the peer may send. The buffers of those used must have been posted again.
    pub fn grant(&mut self) -> u32 {
        let size = self.receiver.resize(&mut lock(&self.receiver.pool), self.window.size, self.window.left() + 1);
        self.window.grant(size)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.receiver.queues.context.is_inherited() {
            let mut pool = lock(&self.receiver.pool);
            (pool.links, pool.backed) = (pool.links - 1, pool.backed - u32::from(self.is_backed));
            pool.spare += self.window.size - LEAST_WINDOW + OWN * u32::from(self.is_backed);
            pool.reserve += self.window.size - LEAST_WINDOW;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn grants_never_stall_a_sender_or_outnumber_their_buffers(
            steps in prop::collection::vec((0..40u8, LEAST_WINDOW..=MOST_WINDOW), 0..2000),
        ) {
            let (mut window, mut credit, mut grants) = (Window::new(MOST_WINDOW), MOST_WINDOW, VecDeque::new());
            for (step, size) in steps {
                if step == 0 {
                    credit += grants.pop_front().unwrap_or(0);
                } else if credit > 0 {
                    (credit, window.used) = (credit - 1, window.used + 1);
                    if window.grant_is_due() {
                        grants.push_back(window.grant(size.max(window.left() + 1)));
                    }
                }
                prop_assert!(credit <= window.size && (grants.len() as u32) < CONTROL);
                prop_assert!(credit > 0 || !grants.is_empty());
            }
        }
    }
}
