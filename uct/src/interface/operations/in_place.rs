//! RDMA on buffers that their caller keeps. [`RawOperations`](crate::raw::RawOperations) describes the calls.

use ucs::{Result, View, ViewMut, error};

use super::Operations;
use crate::attributes::Capabilities;
use crate::memory::{Access, Block, Region, RemoteKey};
use crate::transport::{Dmabuf, DmabufCache, DmabufRange, Exposure, Lending, Loan, Rdma, Reading, Registered, Remote};
use crate::types::{Endpoint, Status, Token};

/// What [`read_in_place`](crate::raw::RawOperations::read_in_place) reads from.
#[derive(Clone, Debug)]
pub enum Readable {
    /// A region.
    Key(RemoteKey),
    /// A loan that has been claimed.
    Loan(Loan),
}

impl Operations {
    /// Where a key's region is for the peer's device, unless a request there could overtake an operation by message.
    fn region_on_device(&mut self, endpoint: Endpoint, key: &RemoteKey) -> Result<Option<Remote>> {
        let connection = self.connections.admit(endpoint)?;
        key.check_owner(connection.domain())?;
        let is_settled = connection.requests().is_settled();
        Ok(self.backend.with_rdma(|device| device.remote(endpoint.link, key, 0, None).filter(|_| is_settled)))
    }

    #[inline]
    pub(crate) fn register_for(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        bytes: View<'_>,
        is_filled: bool,
        moved: usize,
    ) -> Option<Registered> {
        if !self.attributes.capabilities.contains(Capabilities::DEVICE_RMA) || bytes.is_empty() {
            return None;
        }
        self.region_on_device(endpoint, key).ok()??;
        self.backend.with_rdma(|device| device.register(endpoint.link, bytes, is_filled, moved))
    }

    /// # Safety
    /// As for [`RawOperations::move_in_place`](crate::raw::RawOperations::move_in_place).
    pub(crate) unsafe fn move_in_place(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        local: &Registered,
        blocks: &mut dyn Iterator<Item = Block>,
        token: Token,
    ) -> Result<Option<Status>> {
        let Some(region) = self.region_on_device(endpoint, key)? else { return Ok(None) };
        // SAFETY: the caller's promise.
        let start = |device: &mut dyn Rdma| unsafe {
            Some(device.move_in_place(endpoint.link, local, (region, key), blocks, token))
        };
        self.backend.with_rdma(start).transpose()
    }

    /// # Safety
    /// As for [`RawOperations::read_in_place`](crate::raw::RawOperations::read_in_place).
    pub(crate) unsafe fn read_in_place(
        &mut self,
        endpoint: Endpoint,
        to: ViewMut<'_>,
        from: &Readable,
        offset: u64,
        token: Token,
    ) -> Result<Option<Reading>> {
        let key = if let Readable::Key(key) = from { Some(key) } else { None };
        self.start_read(endpoint, to.len(), from, offset, |device, from| {
            // SAFETY: the caller's promise.
            unsafe { device.read_in_place(endpoint.link, to, (from, key), token) }
        })
    }

    /// # Safety
    /// As for [`RawOperations::read_into_dmabuf`](crate::raw::RawOperations::read_into_dmabuf).
    pub(crate) unsafe fn read_into_dmabuf(
        &mut self,
        endpoint: Endpoint,
        to: DmabufRange,
        len: usize,
        from: &Readable,
        offset: u64,
        token: Token,
    ) -> Result<Option<Reading>> {
        self.start_read(endpoint, len, from, offset, |device, from| {
            // SAFETY: the caller's promise.
            unsafe { device.read_into_dmabuf(endpoint.link, to, len, from, token) }.map(|len| Some(Reading::new(len)))
        })
    }

    fn start_read(
        &mut self,
        endpoint: Endpoint,
        len: usize,
        from: &Readable,
        offset: u64,
        start: impl FnOnce(&mut dyn Rdma, Remote) -> Result<Option<Reading>>,
    ) -> Result<Option<Reading>> {
        let owner = self.connections.admit(endpoint)?.domain();
        if let Readable::Key(key) = from {
            key.check_owner(owner)?;
            key.check(offset, len, Access::READ)?;
        }
        let started = self.backend.with_rdma(|device| {
            let from = match from {
                _ if len == 0 => return None,
                Readable::Key(key) => device.remote(endpoint.link, key, offset, None)?,
                Readable::Loan(loan) => loan.at(offset),
            };
            start(device, from).transpose()
        });
        started.transpose()
    }

    pub(crate) fn register_dmabuf(
        &mut self,
        cache: &DmabufCache,
        is_filled: bool,
        export: &dyn Fn() -> Result<Dmabuf>,
    ) -> Result<DmabufRange> {
        let registered = self.backend.with_rdma(|device| Some(device.register_dmabuf(cache, is_filled, export)));
        registered.unwrap_or_else(|| Err(error!(Unsupported, "{} has no RDMA device", self.attributes.transport)))
    }

    pub(crate) fn expose_dmabuf(&mut self, endpoint: Endpoint, from: DmabufRange, len: usize) -> Option<Exposure> {
        self.connections.find(endpoint).ok()?;
        self.backend.with_rdma(|device| device.expose_dmabuf(endpoint.link, from, len))
    }

    pub(crate) fn take_back(&mut self, endpoint: Endpoint) {
        if self.connections.find(endpoint).is_ok() {
            self.backend.with_rdma(|device| {
                device.take_back(endpoint.link);
                Some(())
            });
        }
    }

    pub(crate) fn limit_key(&mut self, endpoint: Endpoint, region: &Region) {
        if self.connections.find(endpoint).is_ok() {
            self.backend.with_rdma(|device| {
                device.limit_key(endpoint.link, region);
                None::<()>
            });
        }
    }

    pub(crate) fn can_lend(&mut self, bytes: View<'_>) -> bool {
        self.backend.with_rdma(|device| device.can_lend(bytes).then_some(())).is_some()
    }

    pub(crate) fn lend(&mut self, endpoint: Endpoint, bytes: View<'_>) -> Option<Box<dyn Lending>> {
        self.connections.find(endpoint).ok()?;
        self.backend.with_rdma(|device| device.lend(endpoint.link, bytes))
    }

    pub(crate) fn claim(&mut self, endpoint: Endpoint, loan: &Loan, token: Token) -> Option<Reading> {
        self.connections.admit(endpoint).ok()?;
        if !self.attributes.capabilities.contains(Capabilities::DEVICE_ATOMIC64)
            || !loan.word().address.is_multiple_of(8)
        {
            return None;
        }
        self.backend.with_rdma(|device| device.claim(endpoint.link, loan, token).ok())?;
        Some(Reading::new(0))
    }
}
