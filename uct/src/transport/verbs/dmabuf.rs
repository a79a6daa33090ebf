//! Another device's memory, such as a GPU's, which its driver exports as a dmabuf.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use ucs::{Result, error, lock};
use zerocopy::IntoBytes;

use super::Verbs;
use super::adapter::Adapter;
use super::ibv::Memory;
use super::pins::{self, Grant};
use super::queue_pair::Remote;
use super::wire::SideConnection;
use crate::Token;
use crate::memory::{Block, foreign};
use crate::transport::Registered;

/// Some bytes of a dmabuf.
pub struct Dmabuf {
    /// It is closed once the bytes are registered.
    pub descriptor: OwnedFd,
    /// Where they begin.
    pub offset: u64,
    /// How many there are.
    pub len: usize,
}

/// The registrations of one range of memory. They last until this and their [`DmabufRange`]s have been dropped.
#[derive(Default)]
pub struct DmabufCache(Mutex<Vec<Entry>>);

struct Entry {
    adapter: Weak<Adapter>,
    is_filled: bool,
    /// A refusal is kept too.
    memory: Result<Arc<Memory>>,
}

/// A registered dmabuf from some offset on: either for our device to fill, or for peers' devices to read.
#[derive(Clone)]
pub struct DmabufRange {
    memory: Arc<Memory>,
    address: u64,
}

impl DmabufRange {
    /// What is left after so many bytes.
    pub fn skip(self, bytes: u64) -> Self {
        Self { address: self.address + bytes, ..self }
    }
}

/// A peer's right to read a dmabuf. Unless it is [settled](Self::settle), its drop fails the endpoint: the
/// registration may stay, so nothing else would stop a read.
pub struct Exposure {
    key: Vec<u8>,
    wire: Option<Arc<SideConnection>>,
    adapter: Arc<Adapter>,
    _memory: Arc<Memory>,
}

impl Exposure {
    /// What to send to the peer. It unpacks like the key of a region.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// Notes that the peer will not read any more.
    pub fn settle(&mut self) {
        self.wire = None;
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        if let Some(wire) =
            self.wire.take().filter(|wire| !self.adapter.context.is_inherited() && wire.has_queue_pair())
        {
            wire.halt(error!(PeerFailed, "a send was ended while the peer's device could read its buffer"));
        }
    }
}

impl Verbs {
    pub(super) fn find_dmabuf(
        &self,
        cache: &DmabufCache,
        is_filled: bool,
        export: &dyn Fn() -> Result<Dmabuf>,
    ) -> Result<DmabufRange> {
        let (adapter, mut entries) = (&self.shared.adapter, lock(&cache.0));
        entries.retain(|entry| entry.adapter.strong_count() > 0);
        let serves = |entry: &Entry| entry.adapter.as_ptr() == Arc::as_ptr(adapter) && entry.is_filled == is_filled;
        let index = entries.iter().position(serves).unwrap_or_else(|| {
            let memory = export().and_then(|Dmabuf { descriptor, offset, len }| {
                // One bit is spare, so that the address of every byte can be split again in `open_exposure`.
                let base = pins::base(ucs::random()? >> 33, offset);
                Memory::of_dmabuf(&adapter.context, descriptor.as_fd(), offset, len, base, is_filled).map(Arc::new)
            });
            entries.push(Entry { adapter: Arc::downgrade(adapter), is_filled, memory });
            entries.len() - 1
        });
        entries[index].memory.clone().map(|memory| DmabufRange { address: memory.base, memory })
    }

    pub(super) fn open_exposure(&mut self, link: u32, from: DmabufRange, len: usize) -> Option<Exposure> {
        let (wire, adapter) = (self.links.get(link)?.line.wire.clone(), self.shared.adapter.clone());
        let grant = Grant { adapter: adapter.index, atomics: 0, rkey: from.memory.rkey.into() };
        let (token, start) = pins::split(from.address);
        let key = foreign::pack_device_key(&self.domain, token, start, len as u64, grant.as_bytes());
        Some(Exposure { key, wire: Some(wire), adapter, _memory: from.memory })
    }

    /// # Safety
    /// As for [`Rdma::read_into_dmabuf`](crate::transport::Rdma::read_into_dmabuf).
    pub(super) unsafe fn fill_dmabuf(
        &mut self,
        link: u32,
        to: DmabufRange,
        len: usize,
        from: Remote,
        token: Token,
    ) -> Result<usize> {
        let (DmabufRange { memory, address }, longest) = (to, self.shared.adapter.port.longest_message);
        let local = Registered {
            address,
            lkey: memory.lkey,
            is_filled: true,
            longest,
            registration: memory,
            further: Vec::new(),
        };
        let whole = &mut std::iter::once(Block { local: 0, remote: 0, len: len.min(longest) });
        self.admit_read(link)?;
        // SAFETY: the caller's promise.
        unsafe { self.push_blocks(link, &local, from, whole, token) }?;
        // A message is waited for, and no other read need follow.
        _ = self.ring(link);
        Ok(len.min(longest))
    }
}
