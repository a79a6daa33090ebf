//! What one worker has on one GPU: two streams, and a pool of pinned buffers. Nothing here waits but the drop.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use ucs::{Error, Result, ViewMut};

use super::driver::{Event, Gpu, Stream};
use super::import::Importer;
use crate::limits::GPU_STAGING;

/// The length of one pinned buffer.
pub const SLOT: usize = 512 * 1024;
const SLOTS: usize = GPU_STAGING / SLOT;

/// Each direction has a stream, so that both can run at once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    FromDevice,
    ToDevice,
}

/// A point in the work of one way. The default is always past.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SyncPoint {
    way: usize,
    number: u64,
}

/// The right to one pinned buffer.
pub struct Pinned(usize);

struct Queue {
    stream: Arc<Stream>,
    /// One for each sync point after `ended`.
    events: VecDeque<Event>,
    ended: u64,
    /// The last sync point whose end wakes the worker.
    watched: u64,
}

struct Pool(*mut u8);

// SAFETY: it owns the memory.
unsafe impl Send for Pool {}

pub struct Stager {
    gpu: Gpu,
    queues: [Queue; 2],
    spare_events: Vec<Event>,
    /// Allocated when it is first needed.
    pool: Option<Pool>,
    free: Vec<Pinned>,
    /// Those that are free once their sync points have passed.
    returning: Vec<(Pinned, SyncPoint)>,
    /// A device that has failed stays so, and copies nothing more.
    failure: Option<Error>,
    _importer: Importer,
}

impl Stager {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let queue = || {
            Stream::new(gpu).map(|stream| Queue {
                stream: stream.into(),
                events: VecDeque::new(),
                ended: 0,
                watched: 0,
            })
        };
        let (queues, (spare_events, returning)) = ([queue()?, queue()?], Default::default());
        Ok(Self {
            gpu,
            queues,
            spare_events,
            pool: None,
            free: (0..SLOTS).map(Pinned).collect(),
            returning,
            failure: None,
            _importer: Importer::new(gpu),
        })
    }

    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// `None` if all are in use.
    pub fn take_pinned(&mut self) -> Result<Option<Pinned>> {
        if self.pool.is_none() {
            self.pool = Some(Pool(self.gpu.driver.allocate_pinned(self.gpu.context, GPU_STAGING)?));
        }
        Ok(self.free.pop())
    }

    /// Frees a buffer as soon as the last copy that uses it has ended.
    pub fn give_back(&mut self, pinned: Pinned, last_use: SyncPoint) {
        if self.has_passed(last_use) { self.free.push(pinned) } else { self.returning.push((pinned, last_use)) }
    }

    pub fn bytes(&self, pinned: &Pinned) -> ViewMut<'_> {
        let Pool(start) = self.pool.as_ref().expect("a buffer was taken from it");
        // SAFETY: the buffer lies in the pool, which is reached only through views.
        unsafe { ViewMut::from_raw(start.add(pinned.0 * SLOT), SLOT) }
    }

    pub fn stream(&self, way: Way) -> &Arc<Stream> {
        &self.queues[way as usize].stream
    }

    /// A sync point that passes when all that was queued on a way has ended.
    pub fn mark(&mut self, way: Way) -> SyncPoint {
        let queue = &mut self.queues[way as usize];
        let event = self.spare_events.pop().map_or_else(|| Event::new(self.gpu), Ok);
        match event.and_then(|event| event.record(&queue.stream).map(|()| event)) {
            Ok(event) => queue.events.push_back(event),
            Err(error) => {
                // Nothing else could tell when the copies have ended.
                self.failure = self.failure.take().or(queue.stream.synchronize().err()).or(Some(error));
                return SyncPoint::default();
            }
        }
        SyncPoint { way: way as usize, number: queue.ended + queue.events.len() as u64 }
    }

    /// As of the last [`poll`](Self::poll).
    pub fn has_passed(&self, sync_point: SyncPoint) -> bool {
        self.queues[sync_point.way].ended >= sync_point.number
    }

    /// Counts the sync points that have passed since the last call.
    pub fn poll(&mut self) -> usize {
        let mut count = 0;
        for queue in &mut self.queues {
            while let Some(ended) = queue.events.front().map(Event::has_ended).filter(|ended| *ended != Ok(false)) {
                if let Err(error) = ended {
                    // Not every error has ended the copies.
                    _ = queue.stream.synchronize();
                    self.failure.get_or_insert(error);
                }
                self.spare_events.extend(queue.events.pop_front());
                (queue.ended, count) = (queue.ended + 1, count + 1);
            }
        }
        if count > 0 {
            std::mem::take(&mut self.returning)
                .into_iter()
                .for_each(|(pinned, sync_point)| self.give_back(pinned, sync_point));
        }
        count
    }

    /// Has the waker called when the copies that are under way have ended. False if that cannot be promised.
    pub fn arm(&mut self, waker: &Waker) -> bool {
        self.queues.iter_mut().all(|queue| {
            let last = queue.ended + queue.events.len() as u64;
            if queue.events.is_empty() || queue.watched == last {
                return true;
            }
            queue.stream.wake_after(waker).inspect(|()| queue.watched = last).is_ok()
        })
    }

    /// Waits for all its copies.
    pub fn drain(&self) {
        if !self.gpu.is_inherited() {
            self.queues.iter().for_each(|queue| _ = queue.stream.synchronize());
        }
    }
}

impl Drop for Stager {
    fn drop(&mut self) {
        self.drain();
        if let Some(Pool(start)) = self.pool.take().filter(|_| !self.gpu.is_inherited()) {
            // SAFETY: it is ours, and its copies have ended.
            unsafe { self.gpu.driver.free_pinned(self.gpu.context, start) }
        }
    }
}
