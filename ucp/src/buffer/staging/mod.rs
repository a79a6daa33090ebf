//! The copies that finish later: those of GPU memory.
//!
//! A buffer with GPU memory becomes a *job* when it is posted, and its request holds a [`Staged`] in its place. That
//! reads and writes like any buffer, except that a read would block until the device has fetched the bytes, and that a
//! write lands later. So a request whose protocol has ended *settles*: it waits until its job is idle, and only then gets
//! its own buffer back.

mod in_place;
mod incoming;
mod job;
mod layout;
mod outgoing;

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use ucs::{Error, ErrorKind, Result, View, ViewMut, lock};
use uct::raw::DmabufRange;

use self::job::Job;
use self::layout::Blocks;
pub use self::layout::{Layout, revoked};
use super::{Buffer, Kind};
use crate::Traffic;
use crate::gpu::{Gpu, GpuDomain, Import, Piece, Stager};
use crate::ids::{ChannelId, JobId, RequestId};
use crate::table::{IdSet, Table};

/// The most copies that are queued at a time. A driver whose queue is full makes its caller wait.
pub const COPIES: usize = 64;

struct Entry {
    job: Job,
    stager: Option<usize>,
    /// Set when its operation has ended, with the request that settles, if it has one.
    ended: Option<Option<RequestId>>,
}

struct Jobs {
    /// Dropped first, which waits for their copies.
    stagers: Vec<Stager>,
    table: Table<JobId, Entry>,
    active: IdSet<JobId>,
    /// Something has ended that no round has seen.
    has_news: bool,
    moved: [Traffic; 2],
    /// Why messages have not gone by RDMA, since the last round.
    refusals: Vec<(ChannelId, Error)>,
    domain: Arc<GpuDomain>,
}

/// A request that has settled, with its own buffer and what the device made of its copies.
pub type Settled = (RequestId, Buffer, Result<()>);

/// A worker's jobs. Only that worker's thread takes the lock.
pub struct Staging(Arc<Mutex<Jobs>>);

/// A handle to a job, until that is [ended](Self::end).
#[derive(Clone)]
pub struct Staged {
    jobs: Arc<Mutex<Jobs>>,
    id: JobId,
    /// That of the buffer that it stands for.
    len: usize,
    /// The bytes that it moves.
    total: usize,
    /// Present if all of them are on that GPU.
    gpu: Option<Gpu>,
}

impl Staging {
    pub fn new(domain: Arc<GpuDomain>) -> Self {
        let (stagers, table, active, moved, refusals) = Default::default();
        Self(Arc::new(Mutex::new(Jobs { stagers, table, active, has_news: false, moved, refusals, domain })))
    }

    /// Makes a buffer a job, and gives what stands for it. With `blocks` only those ranges are moved, in that order.
    pub fn bind(
        &self,
        mut buffer: Buffer,
        blocks: Option<&mut dyn Iterator<Item = Range<usize>>>,
    ) -> Result<Buffer, (Error, Buffer)> {
        let (mut layout, len) = (Layout::default(), buffer.len());
        let mut order = blocks.is_some().then(Blocks::default);
        let whole = blocks.is_none().then_some(0..len);
        let laid = blocks.into_iter().flatten().chain(whole).try_for_each(|range| {
            order.iter_mut().for_each(|order| order.push(range.clone(), layout.len()));
            layout.push_range(&mut buffer, range)
        });
        match laid.and_then(|()| self.stager_of(&layout)) {
            Ok(stager) => Ok(Buffer::new(Kind::Staged(self.insert(Job::new(buffer, layout, order), stager, len)))),
            Err(error) => Err((error, buffer)),
        }
    }

    /// Makes a job of the ranges of regions that a peer has named.
    pub fn serve(&self, layout: Layout) -> Result<Staged> {
        let stager = self.stager_of(&layout)?;
        Ok(self.insert(Job::new(Buffer::empty(), layout, None), stager, 0))
    }

    fn stager_of(&self, layout: &Layout) -> Result<Option<usize>> {
        let (Some(gpu), stagers) = (layout.gpu(), &mut lock(&self.0).stagers) else { return Ok(None) };
        if let Some(index) = stagers.iter().position(|stager| stager.gpu().context == gpu.context) {
            return Ok(Some(index));
        }
        stagers.push(Stager::new(gpu)?);
        Ok(Some(stagers.len() - 1))
    }

    fn insert(&self, mut job: Job, stager: Option<usize>, len: usize) -> Staged {
        job.review_awaited();
        let (total, gpu) = (job.layout().len(), job.layout().gpu().filter(|_| job.layout().is_all_on_gpu()));
        let jobs = &mut *lock(&self.0);
        let id = jobs.table.insert(Entry { job, stager, ended: None });
        jobs.active.insert(id);
        Staged { jobs: self.0.clone(), id, len, total, gpu }
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).table.len() == 0
    }

    /// What has gone through pinned buffers, and what from GPU to GPU.
    pub fn moved(&self) -> [Traffic; 2] {
        lock(&self.0).moved
    }

    pub fn take_refusals(&self) -> Vec<(ChannelId, Error)> {
        std::mem::take(&mut lock(&self.0).refusals)
    }

    pub fn forget_channel(&self, channel: ChannelId) {
        lock(&self.0).refusals.retain(|(other, _)| *other != channel);
    }

    /// Moves every job on, and tells whether the device has finished anything.
    pub fn poll(&self, settled: &mut Vec<Settled>) -> bool {
        let jobs = &mut *lock(&self.0);
        jobs.advance();
        for id in jobs.active.members().to_vec() {
            match jobs.table[id].ended {
                Some(request) if jobs.is_over(id) => {
                    let (buffer, status) = jobs.remove(id);
                    settled.extend(request.map(|request| (request, buffer, status)));
                }
                None if !jobs.table[id].job.is_active() => jobs.active.remove(id),
                _ => {}
            }
        }
        std::mem::take(&mut jobs.has_news)
    }

    /// A quick guess that [`poll`](Self::poll) has something to do.
    pub fn is_ready(&self) -> bool {
        let jobs = &mut *lock(&self.0);
        jobs.advance();
        jobs.has_news
    }

    /// True if nothing is to be done until the waker is called.
    pub fn arm(&self, waker: &Waker) -> bool {
        let jobs = &mut *lock(&self.0);
        jobs.advance();
        let Jobs { stagers, table, active, has_news, .. } = jobs;
        // A peer answers a recall within moments, so that is polled for.
        let is_due = |Entry { job, stager, ended }: &Entry| {
            ended.is_some() && job.is_idle(stager.map(|stager| &stagers[stager]))
        };
        !*has_news
            && !active.members().iter().any(|&id| is_due(&table[id]))
            && active.members().iter().all(|&id| table[id].job.arm(waker))
            && stagers.iter_mut().all(|stager| stager.arm(waker))
    }
}

impl Jobs {
    fn advance(&mut self) {
        let Self { stagers, table, active, has_news, .. } = self;
        *has_news |= stagers.iter_mut().map(Stager::poll).sum::<usize>() > 0;
        let is_starved = active.members().iter().any(|&id| table[id].job.is_starved());
        for &id in active.members() {
            let Entry { job, stager: Some(stager), .. } = &mut table[id] else { continue };
            // A peer that does not read must not keep the pool from the others.
            *has_news |= job.review_awaited() | (is_starved && job.outgoing().unpin(&mut stagers[*stager]) > 0);
            job.advance(&mut stagers[*stager]);
        }
    }

    fn is_over(&self, id: JobId) -> bool {
        let Entry { job, stager, .. } = &self.table[id];
        job.is_idle(stager.map(|stager| &self.stagers[stager])) && !job.awaits_peer()
    }

    fn remove(&mut self, id: JobId) -> (Buffer, Result<()>) {
        self.active.remove(id);
        let Entry { job, stager, .. } = self.table.remove(id);
        self.moved.iter_mut().zip(job.moved()).filter(|(_, len)| *len > 0).for_each(|(total, len)| total.add(len));
        let status = job.status(stager.map(|stager| &self.stagers[stager]));
        (job.into_buffer(), status)
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        if !self.stagers.iter().any(|stager| stager.gpu().is_inherited()) {
            self.table.iter().for_each(|(_, entry)| entry.job.recall());
        }
    }
}

impl Staged {
    fn with<T>(&self, action: impl FnOnce(&mut Job, Option<&mut Stager>) -> T) -> T {
        let Jobs { stagers, table, active, .. } = &mut *lock(&self.jobs);
        let Entry { job, stager, .. } = &mut table[self.id];
        let result = action(job, stager.map(|stager| &mut stagers[stager]));
        if job.is_active() {
            active.insert(self.id);
        }
        result
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub(super) fn borrows(&self, memory: View<'_>) -> bool {
        self.with(|job, _| job.buffer().borrows(memory))
    }

    /// The bytes that it moves.
    pub fn total(&self) -> usize {
        self.total
    }

    /// The GPU, if all its bytes are there.
    pub fn gpu(&self) -> Option<Gpu> {
        self.gpu
    }

    pub(super) fn read_offset(&self, offset: usize, out: ViewMut<'_>) -> Result<()> {
        self.with(|job, stager| job.read_offset(stager, offset, out))
    }

    /// Fills `out` from a position on, or else would block.
    pub fn read(&self, position: usize, out: ViewMut<'_>) -> Result<()> {
        self.with(|job, stager| job.read(stager, position, out))
    }

    pub fn write(&self, position: usize, bytes: View<'_>, undoable: bool) -> Result<()> {
        self.with(|job, stager| job.write(stager, position, bytes, undoable))
    }

    pub(super) fn read_back(&self, out: ViewMut<'_>) -> Result<()> {
        self.with(|job, stager| stager.map_or(Ok(()), |stager| job.read_back(stager, out)))
    }

    /// Names its first `len` bytes for a peer on this host. It needs a [`gpu`](Self::gpu), and must not be waiting.
    pub fn share(&self, len: usize, caches: bool) -> Result<Vec<Piece>> {
        self.with(|job, stager| job.status(stager.as_deref()).and_then(|()| job.share(len, caches)))
    }

    /// Queues copies from a mapping, on the same terms: for each source its position, its address and its length.
    pub fn pull(&self, import: &Arc<Import>, sources: &[(usize, u64, usize)]) -> Result<()> {
        self.with(|job, stager| job.pull(stager.expect("GPU memory has a stager"), import, sources))
    }

    /// The registration through which an RDMA device fills the memory, or lets a peer's read it. With `None` the bytes
    /// have to be staged, and the reason has been noted.
    pub fn register(
        &self,
        interface: &mut uct::Operations,
        channel: ChannelId,
        is_filled: bool,
    ) -> Option<DmabufRange> {
        let domain = lock(&self.jobs).domain.clone();
        let registered = self.with(|job, stager| {
            job.status(stager.as_deref()).and_then(|()| job.register(interface, &domain, is_filled))
        });
        registered.map_err(|why| self.note_refusal(channel, why)).ok()
    }

    /// Notes why it is staged on a channel that has RDMA, unless it has given a reason already.
    pub fn note_refusal(&self, channel: ChannelId, why: Error) {
        if self.with(|job, _| job.note_refusal()) {
            lock(&self.jobs).refusals.push((channel, why));
        }
    }

    /// Tells whether an RDMA read into the memory may start now. Its end must come before the job's.
    pub fn begin_filling(&self) -> bool {
        self.with(|job, stager| job.begin_filling(stager.expect("GPU memory has a stager")))
    }

    /// Counts `len` bytes as moved by RDMA.
    pub fn note_rdma(&self, len: usize) {
        self.with(|job, _| job.note_rdma(len));
    }

    /// Whether the user's work has yet to end before the memory is touched.
    pub fn is_waiting(&self) -> bool {
        self.with(|job, _| job.is_waiting())
    }

    /// Whether more bytes would only pile up on the host.
    pub fn has_backlog(&self) -> bool {
        self.with(|job, _| job.has_backlog())
    }

    /// What came of its copies, once they have all ended.
    pub fn landed(&self) -> Option<Result<()>> {
        self.with(|job, stager| job.is_idle(stager.as_deref()).then(|| job.status(stager.as_deref())))
    }

    /// Ends its operation with `result`. If the job is over, this gives its buffer and what came of its copies.
    /// Otherwise [`Staging::poll`] does so later, for the request.
    pub fn end(&self, request: Option<RequestId>, result: &Result<()>) -> Option<(Buffer, Result<()>)> {
        // A truncated receive has filled its buffer.
        let has_failed = result.as_ref().is_err_and(|error| error.kind() != ErrorKind::Truncated);
        self.with(|job, stager| job.end(stager, has_failed));
        let jobs = &mut *lock(&self.jobs);
        jobs.table[self.id].ended = Some(request);
        jobs.active.insert(self.id);
        jobs.is_over(self.id).then(|| jobs.remove(self.id))
    }
}
