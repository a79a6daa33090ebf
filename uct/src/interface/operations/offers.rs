//! Offers, by which a long message's receiver copies it by itself.

use ucs::{Result, View, ViewMut};

use super::Connections;
use crate::interface::backend::Backend;
use crate::memory::Span;
use crate::transport::{Offer, Taken};
use crate::types::Endpoint;

/// An interface's offers.
pub struct OfferOperations<'a> {
    pub(super) connections: &'a mut Connections,
    pub(super) backend: &'a mut Backend,
}

impl OfferOperations<'_> {
    /// Lets the peer [`take`](Self::take) `bytes`, which should stay as they are until the offer is
    /// [withdrawn](Self::withdraw). If they are a span's, pass it too, so that the peer can map them.
    /// Gives `None` if the transport has no offers, or the endpoint too many.
    ///
    /// The taker reads through the kernel or a mapping of its own, so bytes that are freed too soon only arrive
    /// garbled.
    pub fn offer(&mut self, endpoint: Endpoint, bytes: View<'_>, span: Option<&Span>) -> Option<Offer> {
        self.connections.find(endpoint).ok()?;
        self.backend.offering()?.offer(endpoint.link, bytes, span)
    }

    /// Ends an offer; call it once for each. Gives false if the peer has taken the bytes already. Otherwise
    /// it never will. Either way they are free again, whatever the peer is doing.
    pub fn withdraw(&mut self, endpoint: Endpoint, offer: Offer) -> bool {
        self.connections.find(endpoint).is_err()
            || self.backend.offering().is_none_or(|offering| offering.withdraw(endpoint.link, &offer))
    }

    /// Fills `to` with the first bytes of what the peer offered.
    pub fn take(&mut self, endpoint: Endpoint, offer: &Offer, to: ViewMut<'_>) -> Result<Taken> {
        self.copy(endpoint, offer, to, true)
    }

    /// [`take`](Self::take), but the offer stays open, so the peer can still withdraw it.
    pub fn sample(&mut self, endpoint: Endpoint, offer: &Offer, to: ViewMut<'_>) -> Result<Taken> {
        self.copy(endpoint, offer, to, false)
    }

    fn copy(&mut self, endpoint: Endpoint, offer: &Offer, to: ViewMut<'_>, closes: bool) -> Result<Taken> {
        self.connections.status(endpoint)?;
        self.backend
            .offering()
            .map_or(Ok(Taken::Unavailable), |offering| offering.take(endpoint.link, offer, to, closes))
    }
}

impl std::fmt::Debug for OfferOperations<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("OfferOperations")
    }
}
