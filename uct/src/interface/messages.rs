//! Active messages, pending sends, and offers.

use ucs::{Error, Result, View, ViewMut, error};

use super::{Core, Endpoint, Offer, Operations, Status, Taken, Token};
use crate::transport::{AnyDriver, Driver, Payload, dispatch};
use crate::{Span, limits};

impl Core {
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        link: u32,
        id: u8,
        header: &[u8],
        payload: Payload<'_>,
        token: Option<Token>,
    ) -> Result<Status> {
        dispatch!(&mut self.driver, driver => driver.send(link, id, header, payload, token))
    }

    #[inline(never)]
    fn send_short(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        payload: View<'_>,
        token: Option<Token>,
    ) -> Result<Status> {
        self.send_am(endpoint, id, &header.to_le_bytes(), Payload::Bytes(payload), self.attributes.am.short, token)
    }

    #[inline(always)]
    fn send_am(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: &[u8],
        payload: Payload<'_>,
        limit: usize,
        token: Option<Token>,
    ) -> Result<Status> {
        let len = header.len().saturating_add(payload.len());
        if id >= limits::AM_IDS || len > limit {
            return Err(bad_message(id, len, limit));
        }
        self.admit(endpoint)?;
        self.send(endpoint.link, id, header, payload, token)
    }
}

#[cold]
fn bad_message(id: u8, len: usize, limit: usize) -> Error {
    if id >= limits::AM_IDS {
        return error!(InvalidArgument, "active message id {id}; ids are below {}", limits::AM_IDS);
    }
    error!(TooLarge, "an active message of {len} bytes; this form carries {limit}")
}

impl Operations {
    /// Sends eight bytes of header, little-endian, and a short payload.
    #[inline(always)]
    pub fn am_short<'a>(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        payload: impl Into<View<'a>>,
        token: Option<Token>,
    ) -> Result<Status> {
        let payload = payload.into();
        if self.core.is_open(endpoint) && self.am_in_ring::<true>(endpoint, id, header, payload) {
            return Ok(Status::Done(()));
        }
        self.core.send_short(endpoint, id, header, payload, token)
    }

    /// The quickest way to send: a ring that has room. If it says false, it has sent nothing. With `SHORT` it makes
    /// no call, and so declines more. The caller sees to it that the endpoint is open, and has no pending sends.
    #[inline(always)]
    pub(crate) fn am_in_ring<const SHORT: bool>(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        payload: View<'_>,
    ) -> bool {
        let Some(rings) = self.core.rings() else { return false };
        id < limits::AM_IDS && rings.send_word::<SHORT>(endpoint.link, id, header, payload)
    }

    /// The quickest way to receive: shows the next message of an open endpoint's ring to `take`, if it has this id.
    /// Tells whether that took it, or gives `None` if there is none. Unless it did, a round of progress should follow.
    #[inline(always)]
    pub(crate) fn take_from_ring<const SHORT: bool>(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        take: impl FnOnce(&[u8]) -> bool,
    ) -> Option<bool> {
        self.core.rings()?.take_one::<SHORT>(
            endpoint.link,
            #[inline(always)]
            |found, bytes| found == id && id < limits::AM_IDS && take(bytes),
        )
    }

    /// Sends `len` bytes that `pack` writes straight into the transport's buffer. It is called at most
    /// once, and only if there is room. If it fails, nothing is sent.
    #[inline]
    pub fn am_bcopy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        len: usize,
        mut pack: impl FnMut(&mut [u8]) -> Result<()>,
        token: Option<Token>,
    ) -> Result<Status> {
        let limit = self.core.attributes.am.bcopy;
        self.core.send_am(endpoint, id, &[], Payload::Packed(len, &mut pack), limit, token)
    }

    /// Sends a header and a payload from where they lie: to the socket, or into the peer's ring.
    /// Both are free again on return.
    #[inline(always)]
    pub fn am_zcopy<'a>(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: &[u8],
        payload: impl Into<View<'a>>,
        token: Option<Token>,
    ) -> Result<Status> {
        let limit = self.core.attributes.am.zcopy;
        self.core.send_am(endpoint, id, header, Payload::Bytes(payload.into()), limit, token)
    }

    /// Queues a send that would block. Progress calls the endpoint's pending sends in order, each until it
    /// returns anything but `WouldBlock`; until then other sends on the endpoint would block. If the endpoint
    /// ends or is closed, each is called a last time and sees the error.
    pub fn add_pending(
        &mut self,
        endpoint: Endpoint,
        send: impl FnMut(&mut Operations) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.status(endpoint)?;
        self.core.find(endpoint)?.pending.push_back(Box::new(send));
        self.core.refresh(endpoint.link);
        self.core.untried = true;
        Ok(())
    }

    /// Writes what the transport has held back. Progress does so too.
    #[inline]
    pub fn transmit(&mut self) {
        dispatch!(&mut self.core.driver, driver => driver.transmit(&mut self.core.notices));
    }

    /// Lets the peer take `bytes`, which should stay as they are until the offer is
    /// [withdrawn](Self::withdraw). If they are a span's, pass it too, so that the peer can map them.
    /// Gives `None` if the transport has no offers, or the endpoint too many.
    pub(crate) fn offer(&mut self, endpoint: Endpoint, bytes: View<'_>, span: Option<&Span>) -> Option<Offer> {
        self.core.find(endpoint).ok()?;
        match &mut self.core.driver {
            AnyDriver::Rings(rings) => rings.offer(endpoint.link, bytes, span),
            _ => None,
        }
    }

    /// Ends an offer; call it once for each. Gives false if the peer has taken the bytes already. Otherwise
    /// it never will. Either way they are free again, whatever the peer is doing.
    pub(crate) fn withdraw(&mut self, endpoint: Endpoint, offer: Offer) -> bool {
        match (self.core.find(endpoint).is_ok(), &mut self.core.driver) {
            (true, AnyDriver::Rings(rings)) => rings.withdraw(endpoint.link, &offer),
            _ => true,
        }
    }

    pub(crate) fn copy_offer(
        &mut self,
        endpoint: Endpoint,
        offer: &Offer,
        to: ViewMut<'_>,
        closes: bool,
    ) -> Result<Taken> {
        self.status(endpoint)?;
        match &mut self.core.driver {
            AnyDriver::Rings(rings) => rings.take(endpoint.link, offer, to, closes),
            _ => Ok(Taken::Unavailable),
        }
    }
}
