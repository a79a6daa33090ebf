//! Every rank's segment, and the places in them that operations reach.

use std::sync::OnceLock;
use std::sync::atomic::{Ordering, fence};

use ucp::{Access, Atomic, Buffer, Endpoint, ErrorKind, Operations, Region, RemoteKey, Request, View, ViewMut};

use crate::error::{Error, Result, require};
use crate::op;
use crate::runtime::{Peers, Runtime, peer_error};
use crate::team::Team;

/// The size of a page. A segment is a whole number of them.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// Every rank's segment.
pub(crate) struct SegmentTable {
    region: Region,
    entries: Vec<Entry>,
}

struct Entry {
    len: usize,
    packed: Vec<u8>,
    /// Unpacked on first use, since that connects.
    key: OnceLock<RemoteKey>,
}

impl SegmentTable {
    /// Collective. A failure on any rank is one on all.
    pub fn gather(team: &Team, len: usize) -> Result<SegmentTable> {
        let allocate = || {
            require!(
                len != 0 && len.is_multiple_of(page_size()),
                "{len} bytes on rank {} are not a whole number of pages",
                team.rank()
            );
            Ok(team.runtime().context().allocate(len, Access::all())?)
        };
        let region = allocate();
        let mut packed = region.as_ref().map_or(Vec::new(), Region::pack_key);
        let sizes = team.start_allgather(vec![[len, packed.len()]])?.wait()?;
        let region = region?;
        if let Some(rank) = sizes.iter().position(|&[_, key]| key == 0) {
            return Err(Error::BadArgument(format!(
                "rank {rank} could not make a segment of {} bytes",
                sizes[rank][0]
            )));
        }
        let longest = sizes.iter().map(|&[_, key]| key).fold(0, op::max);
        packed.resize(longest, 0);
        let keys = team.start_allgather(packed)?.wait()?;
        let entry = |(&[len, key], packed): (&[usize; 2], &[u8])| Entry {
            len,
            packed: packed[..key].to_vec(),
            key: OnceLock::new(),
        };
        Ok(SegmentTable { region, entries: sizes.iter().zip(keys.chunks(longest)).map(entry).collect() })
    }

    pub fn local(&self) -> &Region {
        &self.region
    }

    pub fn len_of(&self, rank: usize) -> Result<usize> {
        require!(rank < self.entries.len(), "rank {rank} is not in a job of {}", self.entries.len());
        Ok(self.entries[rank].len)
    }

    fn check(&self, rank: usize, offset: usize, len: usize) -> Result<()> {
        let size = self.len_of(rank)?;
        require!(
            offset <= size && len <= size - offset,
            "{len} bytes at {offset} do not lie in the segment of rank {rank}, which has {size}"
        );
        Ok(())
    }

    pub fn key(&self, worker: &mut Operations, peers: &Peers, rank: usize) -> Result<&RemoteKey> {
        let Entry { packed, key, .. } = &self.entries[rank];
        if let Some(key) = key.get() {
            return Ok(key);
        }
        let unpacked =
            worker.unpack_key(peers.endpoint(rank), packed).map_err(|error| peer_error(Some(rank), error))?;
        Ok(key.get_or_init(|| unpacked))
    }

    /// The place of `len` bytes at `offset` of a rank's segment. It takes the worker's lock only on first use.
    pub fn target(&self, runtime: &Runtime, rank: usize, offset: usize, len: usize) -> Result<Target<'_>> {
        runtime.check()?;
        self.check(rank, offset, len)?;
        let endpoint = runtime.peers().live_endpoint(rank)?;
        let key = match self.entries[rank].key.get() {
            Some(key) => key,
            None => runtime.enter(|worker, _| self.key(worker, runtime.peers(), rank))?,
        };
        Ok(Target { endpoint, key, offset })
    }

    /// The same, for a caller who holds the worker's lock and has checked the rank.
    pub fn locked_target(
        &self,
        worker: &mut Operations,
        peers: &Peers,
        rank: usize,
        offset: usize,
        len: usize,
    ) -> Result<Target<'_>> {
        self.check(rank, offset, len)?;
        Ok(Target { endpoint: peers.endpoint(rank), key: self.key(worker, peers, rank)?, offset })
    }
}

/// A place in a segment, within its bounds.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    endpoint: Endpoint,
    key: &'a RemoteKey,
    offset: usize,
}

impl<'a> Target<'a> {
    /// The whole segment, if this process maps it. Access then takes no lock.
    pub fn mapped(self) -> Option<ViewMut<'a>> {
        self.key.is_mapped().then(|| self.key.view().ok())?
    }

    pub fn write_mapped(self, bytes: View<'_>) -> bool {
        let Some(memory) = self.mapped() else { return false };
        memory.part(self.offset, bytes.len()).copy_from(bytes);
        // The put counts as finished, so even a later load must not overtake it.
        fence(Ordering::SeqCst);
        true
    }

    pub fn read_mapped(self, mut into: ViewMut<'_>) -> bool {
        let Some(memory) = self.mapped() else { return false };
        into.copy_from(memory.into_view().part(self.offset, into.len()));
        // Acquire: pairs with the fence after the put that wrote these bytes.
        fence(Ordering::Acquire);
        true
    }

    pub fn put(self, worker: &mut Operations, source: Buffer) -> Request {
        worker.put(self.endpoint, source, self.key, self.offset as u64)
    }

    pub fn get(self, worker: &mut Operations, into: Buffer) -> Request {
        worker.get(self.endpoint, into, self.key, self.offset as u64)
    }

    pub fn atomic_fetch(self, worker: &mut Operations, atomic: Atomic) -> Request {
        worker.atomic_fetch(self.endpoint, atomic, self.key, self.offset as u64)
    }

    pub fn atomic_post(self, worker: &mut Operations, atomic: Atomic) -> Request {
        worker.atomic_post(self.endpoint, atomic, self.key, self.offset as u64)
    }

    /// Tells whether the worker took the bytes.
    pub fn try_put(self, worker: &mut Operations, bytes: View<'_>) -> ucp::Result<bool> {
        match worker.try_put(self.endpoint, bytes, self.key, self.offset as u64) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TooLarge) => Ok(false),
            sent => sent.map(|()| true),
        }
    }
}
