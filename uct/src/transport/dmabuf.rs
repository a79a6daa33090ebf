//! Another device's memory, such as a GPU's, which its driver exports as a dmabuf.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use ucs::{Result, lock};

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
    adapter: Weak<dyn Send + Sync>,
    is_filled: bool,
    /// A refusal is kept too.
    range: Result<DmabufRange>,
}

impl DmabufCache {
    /// What `register` has given for this adapter and direction, now or earlier.
    pub(super) fn find<A: Send + Sync + 'static>(
        &self,
        adapter: &Arc<A>,
        is_filled: bool,
        register: impl FnOnce() -> Result<DmabufRange>,
    ) -> Result<DmabufRange> {
        let (adapter, mut entries): (Weak<dyn Send + Sync>, _) = (Arc::<A>::downgrade(adapter), lock(&self.0));
        entries.retain(|entry| entry.adapter.strong_count() > 0);
        let serves = |entry: &Entry| entry.adapter.ptr_eq(&adapter) && entry.is_filled == is_filled;
        let index = entries.iter().position(serves).unwrap_or_else(|| {
            entries.push(Entry { adapter, is_filled, range: register() });
            entries.len() - 1
        });
        entries[index].range.clone()
    }
}

/// A registered dmabuf from some offset on: either for our device to fill, or for peers' devices to read.
#[derive(Clone)]
pub struct DmabufRange {
    pub(super) address: u64,
    pub(super) lkey: u32,
    pub(super) rkey: u32,
    pub(super) registration: Arc<dyn Send + Sync>,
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
    fail_endpoint: Option<Box<dyn FnOnce() + Send + Sync>>,
    _range: DmabufRange,
}

impl Exposure {
    pub(super) fn new(key: Vec<u8>, range: DmabufRange, fail_endpoint: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self { key, fail_endpoint: Some(Box::new(fail_endpoint)), _range: range }
    }

    /// What to send to the peer. It unpacks like the key of a region.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// Notes that the peer will not read any more.
    pub fn settle(&mut self) {
        self.fail_endpoint = None;
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        self.fail_endpoint.take().into_iter().for_each(|fail| fail());
    }
}
