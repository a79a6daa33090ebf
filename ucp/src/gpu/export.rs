//! The owner's side of mappings: memory that other processes may map, and taking it back from them.
//!
//! There is no hook in any allocator. An export lives while something vouches for its memory, and takes that back when
//! the last holder goes, because the driver forbids freeing what another process has mapped.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use rustix::net::{self, Shutdown};
use ucs::{Interest, Result, error, lock};

use super::driver::{Extent, Gpu, Sharing};
use super::lease::{self, CHUNKS, Grant};
use crate::limits::{GPU_MAPPINGS, GPU_RECALL};

/// The live exports, by the driver's id of each of their extents.
static BY_EXTENT: Mutex<BTreeMap<u64, Weak<Export>>> = Mutex::new(BTreeMap::new());
/// What importers may ask for.
static BY_ID: Mutex<BTreeMap<u64, Arc<Lender>>> = Mutex::new(BTreeMap::new());
/// Those that `UCX_CUDA_IPC_CACHE` keeps though nothing vouches for them, the oldest first.
static CACHED: Mutex<VecDeque<Arc<Export>>> = Mutex::new(VecDeque::new());

/// Some bytes of an export, as a peer names them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Piece {
    pub id: u64,
    pub offset: u64,
    pub len: u64,
}

/// The part of an export that the lease thread uses.
struct Lender {
    gpu: Gpu,
    extents: Vec<Extent>,
    leases: Mutex<Leases>,
}

#[derive(Default)]
struct Leases {
    /// Random, and never used again after a recall.
    id: Option<u64>,
    granted: Vec<Arc<OwnedFd>>,
    /// Each with the time at which we stop waiting for it.
    recalled: Vec<(Arc<OwnedFd>, Instant)>,
}

/// Extents that lie side by side, and are mapped as one.
pub struct Export {
    lender: Arc<Lender>,
    /// What frees the memory, if that is ours to do. It is then kept for the importers, and nobody waits for them.
    allocation: Option<Arc<dyn Any + Send + Sync>>,
}

impl Export {
    /// The exports that cover a range, in order. A live one is used again if the driver's id shows the same memory.
    pub fn covering(
        gpu: Gpu,
        start: u64,
        len: usize,
        allocation: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Result<Vec<Arc<Self>>> {
        let (mut extents, mut at) = (Vec::new(), start);
        while at < start + len as u64 {
            let extent = gpu.driver.extent(gpu.context, at)?;
            if extent.sharing == Sharing::Impossible || extent.start + extent.len <= at {
                return Err(error!(
                    Unsupported,
                    "the memory is managed, from a pool, or virtual memory that was created with no descriptor type"
                ));
            }
            at = extent.start + extent.len;
            extents.push(extent);
        }
        // What is looked at is dropped after the lock, which the drop of an export takes.
        let (mut exports, mut seen, mut rest) = (Vec::<Arc<Self>>::new(), Vec::new(), &extents[..]);
        let mut live = lock(&BY_EXTENT);
        while let [first, ..] = rest {
            seen.extend(live.get(&first.id).and_then(Weak::upgrade));
            let count = match seen.last().map(|known| (known, known.common_run(rest))) {
                Some((known, count @ 1..)) => {
                    exports.push(known.clone());
                    count
                }
                _ => {
                    let joins = |extent: &&Extent| extent.sharing == Sharing::Descriptor;
                    let run = rest[..rest.iter().take(CHUNKS).take_while(joins).count().max(1)].to_vec();
                    let lender = Arc::new(Lender { gpu, extents: run, leases: Mutex::default() });
                    let export = Arc::new(Self { lender, allocation: allocation.clone() });
                    live.extend(export.lender.extents.iter().map(|extent| (extent.id, Arc::downgrade(&export))));
                    exports.push(export);
                    exports[exports.len() - 1].lender.extents.len()
                }
            };
            rest = &rest[count..];
        }
        drop(live);
        Ok(exports)
    }

    /// How many of `wanted`, from the first on, are the last of its own. One that goes on past them covers them all.
    fn common_run(&self, wanted: &[Extent]) -> usize {
        let own = Vec::from_iter(self.lender.extents.iter().skip_while(|&extent| *extent != wanted[0]));
        let count = own.len().min(wanted.len());
        if own.into_iter().zip(wanted).all(|(own, wanted)| own == wanted) { count } else { 0 }
    }

    pub fn start(&self) -> u64 {
        self.lender.extents[0].start
    }

    pub fn end(&self) -> u64 {
        self.start() + self.lender.len()
    }

    /// What an importer asks for.
    pub fn id(&self) -> Result<u64> {
        let mut leases = lock(&self.lender.leases);
        if let Some(id) = leases.id {
            return Ok(id);
        }
        let id = ucs::random()?;
        lock(&BY_ID).insert(id, self.lender.clone());
        Ok(*leases.id.insert(id))
    }

    /// Keeps it after its last use. Those that it overlaps are of memory that has been freed, and go.
    pub fn cache(self: &Arc<Self>) {
        let mut cached = lock(&CACHED);
        let is_replaced = |other: &Arc<Self>| other.start() < self.end() && self.start() < other.end();
        let (mut gone, kept): (VecDeque<_>, _) = cached.drain(..).partition(is_replaced);
        *cached = kept;
        cached.push_back(self.clone());
        if cached.len() > GPU_MAPPINGS {
            gone.extend(cached.pop_front());
        }
        drop(cached);
        // Their drop waits for importers.
        gone.retain(|other| !Arc::ptr_eq(other, self));
        if let (false, Ok(thread)) = (gone.is_empty(), lease::thread()) {
            gone.iter().filter(|other| Arc::strong_count(other) == 1).for_each(|other| other.recall());
            thread.after(GPU_RECALL, move |_| drop(gone));
        }
    }

    /// Tells its importers to unmap it, and voids what they are copying. It does not wait.
    pub fn recall(&self) {
        let Leases { id, granted, recalled } = &mut *lock(&self.lender.leases);
        id.take().into_iter().for_each(|id| drop(lock(&BY_ID).remove(&id)));
        for socket in granted.drain(..) {
            _ = net::shutdown(&socket, Shutdown::Write);
            recalled.push((socket, Instant::now() + GPU_RECALL));
        }
    }

    /// Whether each importer that was told to has unmapped it, or has had its time.
    pub fn is_returned(&self) -> bool {
        self.awaited().is_none()
    }

    fn awaited(&self) -> Option<(Arc<OwnedFd>, Instant)> {
        let recalled = &mut lock(&self.lender.leases).recalled;
        recalled.retain(|(socket, _)| !lease::has_hung_up(socket));
        recalled.iter().find(|(_, deadline)| Instant::now() < *deadline).cloned()
    }

    /// Waits until it [is returned](Self::is_returned), if somebody else frees the memory.
    pub fn await_return(&self) {
        while let Some((socket, deadline)) = self.awaited().filter(|_| self.allocation.is_none()) {
            ucs::wait_readable([socket.as_fd()], Some(deadline.saturating_duration_since(Instant::now())));
        }
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if self.lender.gpu.is_inherited() {
            return;
        }
        let mut live = lock(&BY_EXTENT);
        for extent in &self.lender.extents {
            if live.get(&extent.id).is_some_and(|export| export.strong_count() == 0) {
                live.remove(&extent.id);
            }
        }
        drop(live);
        self.recall();
        self.await_return();
        let left = std::mem::take(&mut lock(&self.lender.leases).recalled);
        for (socket, _) in left.into_iter().filter(|(socket, _)| !lease::has_hung_up(socket)) {
            let (Some(allocation), Ok(thread)) = (self.allocation.clone(), lease::thread()) else {
                tracing::warn!("a peer has not unmapped GPU memory within {GPU_RECALL:?}; freeing that is undefined");
                continue;
            };
            _ = thread.add_descriptor(socket, Interest::Readable, move |thread, id| {
                let _until_now = &allocation;
                thread.remove(id);
            });
        }
    }
}

impl Lender {
    fn len(&self) -> u64 {
        self.extents.iter().map(|extent| extent.len).sum()
    }

    fn grant(&self, id: u64, process: u64, socket: Arc<OwnedFd>) -> Result<()> {
        let mut leases = lock(&self.leases);
        if leases.id != Some(id) {
            return Ok(());
        }
        let grant = if process == lease::process_id()? {
            Grant::Local(self.len(), self.extents[0].start)
        } else {
            // SAFETY: the memory stays until its export is recalled, which takes the lock.
            let shared = unsafe { self.gpu.driver.export(self.gpu.context, &self.extents) };
            shared.map_or_else(
                |error| Grant::Refused(error.cause().to_owned()),
                |shared| Grant::Shared(self.len(), shared),
            )
        };
        if grant.send(&socket).is_ok() {
            leases.granted.retain(|other| !lease::has_hung_up(other));
            leases.granted.push(socket);
        }
        Ok(())
    }
}

/// Has the lease thread answer an importer. One that asks for what has been recalled is hung up on.
pub fn serve(socket: Arc<OwnedFd>, [id, process]: [u64; 2]) {
    if let Ok(thread) = lease::thread() {
        thread.after(std::time::Duration::ZERO, move |_| {
            let lender = lock(&BY_ID).get(&id).cloned();
            lender.into_iter().for_each(|lender| _ = lender.grant(id, process, socket.clone()));
        });
    }
}
