//! Offers, by which a long message's receiver copies it by itself. [`RawOperations`](crate::raw::RawOperations)
//! describes the calls.

use ucs::{Result, View, ViewMut};

use super::Operations;
use crate::memory::Span;
use crate::transport::{Offer, Taken};
use crate::types::Endpoint;

impl Operations {
    pub(crate) fn offer(&mut self, endpoint: Endpoint, bytes: View<'_>, span: Option<&Span>) -> Option<Offer> {
        self.connections.find(endpoint).ok()?;
        self.backend.offering()?.offer(endpoint.link, bytes, span)
    }

    pub(crate) fn withdraw(&mut self, endpoint: Endpoint, offer: Offer) -> bool {
        self.connections.find(endpoint).is_err()
            || self.backend.offering().is_none_or(|offering| offering.withdraw(endpoint.link, &offer))
    }

    pub(crate) fn copy_offer(
        &mut self,
        endpoint: Endpoint,
        offer: &Offer,
        to: ViewMut<'_>,
        closes: bool,
    ) -> Result<Taken> {
        self.status(endpoint)?;
        self.backend
            .offering()
            .map_or(Ok(Taken::Unavailable), |offering| offering.take(endpoint.link, offer, to, closes))
    }
}
