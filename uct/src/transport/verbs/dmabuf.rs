//! Registering a dmabuf, and reading from it or into it.

use std::os::fd::AsFd;
use std::sync::Arc;

use ucs::{Result, error};
use zerocopy::IntoBytes;

use super::Verbs;
use super::ibv::Memory;
use super::pins::{self, Grant};
use super::queue_pair::Remote;
use crate::Token;
use crate::memory::{Block, foreign};
use crate::transport::{Dmabuf, DmabufCache, DmabufRange, Exposure, Registered};

impl Verbs {
    pub(super) fn find_dmabuf(
        &self,
        cache: &DmabufCache,
        is_filled: bool,
        export: &dyn Fn() -> Result<Dmabuf>,
    ) -> Result<DmabufRange> {
        let adapter = &self.shared.adapter;
        cache.find(adapter, is_filled, || {
            let Dmabuf { descriptor, offset, len } = export()?;
            // One bit is spare, so that the address of every byte can be split again in `open_exposure`.
            let address = pins::base(ucs::random()? >> 33, offset);
            let memory = Memory::of_dmabuf(&adapter.context, descriptor.as_fd(), offset, len, address, is_filled)?;
            Ok(DmabufRange { address, lkey: memory.lkey, rkey: memory.rkey, registration: Arc::new(memory) })
        })
    }

    pub(super) fn open_exposure(&mut self, link: u32, from: DmabufRange, len: usize) -> Option<Exposure> {
        let (wire, adapter) = (self.links.get(link)?.line.wire.clone(), self.shared.adapter.clone());
        let grant = Grant { adapter: adapter.index, atomics: 0, rkey: from.rkey.into() };
        let (token, start) = pins::split(from.address);
        let key = foreign::pack_device_key(&self.domain, token, start, len as u64, grant.as_bytes());
        Some(Exposure::new(key, from, move || {
            if !adapter.context.is_inherited() && wire.has_queue_pair() {
                wire.halt(error!(PeerFailed, "a send was ended while the peer's device could read its buffer"));
            }
        }))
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
        let (DmabufRange { address, lkey, registration, .. }, longest) = (to, self.shared.adapter.port.longest_message);
        let local = Registered { address, lkey, is_filled: true, longest, registration, further: Vec::new() };
        let whole = &mut std::iter::once(Block { local: 0, remote: 0, len: len.min(longest) });
        self.admit_read(link)?;
        // SAFETY: the caller's promise.
        unsafe { self.push_blocks(link, &local, from, whole, token) }?;
        // A message is waited for, and no other read need follow.
        _ = self.ring(link);
        Ok(len.min(longest))
    }
}
