//! RDMA on buffers that their caller keeps.

use ucs::{Result, View, ViewMut, error};

use super::Connections;
use crate::attributes::{Attributes, Capabilities};
use crate::interface::backend::Backend;
use crate::memory::{Access, Block, Region, RemoteKey};
use crate::transport::{Dmabuf, DmabufCache, DmabufRange, Exposure, Lending, Loan, Rdma, Reading, Registered, Remote};
use crate::types::{Endpoint, Status, Token};

/// What [`read_in_place`](DeviceOperations::read_in_place) reads from.
#[derive(Clone, Debug)]
pub enum Readable {
    /// A region.
    Key(RemoteKey),
    /// A loan that has been claimed.
    Loan(Loan),
}

/// An interface's RDMA device, if it has one.
pub struct DeviceOperations<'a> {
    pub(super) connections: &'a mut Connections,
    pub(super) backend: &'a mut Backend,
    pub(super) attributes: &'a Attributes,
}

impl DeviceOperations<'_> {
    /// Where a key's region is for the peer's device, unless a request there could overtake an operation by message.
    fn region_on_device(&mut self, endpoint: Endpoint, key: &RemoteKey) -> Result<Option<Remote>> {
        let connection = self.connections.admit(endpoint)?;
        key.check_owner(connection.domain())?;
        let is_settled = connection.requests().is_settled();
        Ok(self.backend.with_rdma(|device| device.remote(endpoint.link, key, 0, None).filter(|_| is_settled)))
    }

    /// Gives a buffer's registration, if devices reach the key's region and that costs less than to copy `moved` bytes.
    /// It is that of a region around the buffer, the device's on-demand paging, or a new one.
    #[inline]
    pub fn register_for(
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

    /// Starts an RDMA read or write for each of as many blocks as there is room for. Their end comes with the token, as
    /// a [`Reply::Value`](crate::Reply::Value). Gives `None`, having taken no block, if they have to go another way.
    /// After an error none has been started, though some may have been taken.
    ///
    /// # Safety
    /// The blocks lie within the buffer, and none is [too long](Registered::longest). The buffer stays valid, and no
    /// reference covers one that is filled, until the token is reported, the endpoint is closed, the interface is
    /// dropped, or [`take_back`](Self::take_back) returns.
    pub unsafe fn move_in_place(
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

    /// Starts to fill the beginning of `to` by RDMA read, whose end comes with the token. It may overtake operations
    /// that went by message. Gives `None`, having done nothing, unless devices reach both sides.
    ///
    /// # Safety
    /// The buffer stays as for [`move_in_place`](Self::move_in_place).
    pub unsafe fn read_in_place(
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

    /// The same, into `len` bytes of a dmabuf that was registered here for being filled.
    ///
    /// # Safety
    /// The memory stays as for [`move_in_place`](Self::move_in_place).
    pub unsafe fn read_into_dmabuf(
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

    /// Finds the device's registration of some memory in its cache, or else registers what `export` gives. It is for
    /// our reads to fill, or else for peers to read. An error says why the memory has to be copied.
    pub fn register_dmabuf(
        &mut self,
        cache: &DmabufCache,
        is_filled: bool,
        export: &dyn Fn() -> Result<Dmabuf>,
    ) -> Result<DmabufRange> {
        let registered = self.backend.with_rdma(|device| Some(device.register_dmabuf(cache, is_filled, export)));
        registered.unwrap_or_else(|| Err(error!(Unsupported, "{} has no RDMA device", self.attributes.transport)))
    }

    /// Makes a key to `len` bytes of a dmabuf that was registered here for peers. `None` if the endpoint has ended.
    pub fn expose_dmabuf(&mut self, endpoint: Endpoint, from: DmabufRange, len: usize) -> Option<Exposure> {
        self.connections.find(endpoint).ok()?;
        self.backend.with_rdma(|device| device.expose_dmabuf(endpoint.link, from, len))
    }

    /// Frees the buffers of those three calls before it returns. If the device still works on one, the endpoint fails.
    pub fn take_back(&mut self, endpoint: Endpoint) {
        if self.connections.find(endpoint).is_ok() {
            self.backend.with_rdma(|device| {
                device.take_back(endpoint.link);
                Some(())
            });
        }
    }

    /// Notes that a region's keys will go only to this endpoint's peer, so that they register it with no port in vain.
    pub fn limit_key(&mut self, endpoint: Endpoint, region: &Region) {
        if self.connections.find(endpoint).is_ok() {
            self.backend.with_rdma(|device| {
                device.limit_key(endpoint.link, region);
                None::<()>
            });
        }
    }

    /// Whether the bytes lie in a region that grants reading, and that a device could [`lend`](Self::lend).
    pub fn can_lend(&mut self, bytes: View<'_>) -> bool {
        self.backend.with_rdma(|device| device.can_lend(bytes).then_some(())).is_some()
    }

    /// Lets the peer's device read such bytes, with no further call here. Bytes that are freed too soon only arrive garbled.
    pub fn lend(&mut self, endpoint: Endpoint, bytes: View<'_>) -> Option<Box<dyn Lending>> {
        self.connections.find(endpoint).ok()?;
        self.backend.with_rdma(|device| device.lend(endpoint.link, bytes))
    }

    /// Starts to claim the peer's loan. The token comes with the value for [`Loan::is_won`].
    pub fn claim(&mut self, endpoint: Endpoint, loan: &Loan, token: Token) -> Option<Reading> {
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

impl std::fmt::Debug for DeviceOperations<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("DeviceOperations")
    }
}
