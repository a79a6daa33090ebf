//! The ways in which a long message's receiver copies it by itself: offers, and RDMA reads into memory that is no
//! region's. [`RawOperations`](crate::raw::RawOperations) describes the calls.

use std::fmt;

use ucs::{Result, View, ViewMut};

use super::Operations;
use crate::memory::{Access, RemoteKey, Span};
use crate::transport::{Offer, Registration, Taken};
use crate::types::{Endpoint, Token};

/// A device's right to write the destination of [`read_in_place`](crate::raw::RawOperations::read_in_place).
///
/// Dropping it ends that right at once. If the read has not finished, the endpoint fails.
pub struct Reading {
    len: usize,
    _registration: Registration,
}

impl Reading {
    /// How many leading bytes of the destination are being read.
    pub fn bytes(&self) -> usize {
        self.len
    }
}

impl fmt::Debug for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reading({} bytes)", self.len)
    }
}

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

    /// # Safety
    /// Until the result is dropped, the bytes must stay writable and no reference may cover them.
    pub(crate) unsafe fn read_in_place(
        &mut self,
        endpoint: Endpoint,
        to: ViewMut<'_>,
        key: &RemoteKey,
        offset: u64,
        token: Token,
    ) -> Result<Option<Reading>> {
        key.check_owner(self.connections.admit(endpoint)?.domain())?;
        key.check(offset, to.len(), Access::READ)?;
        let started = self.backend.with_rdma(|device| {
            let from = device.remote(endpoint.link, key, offset, None).filter(|_| !to.is_empty())?;
            let to = to.part(0, device.longest_message());
            let len = to.len();
            // SAFETY: the caller's promise, which lasts as long as the registration.
            let registration = unsafe { device.read_in_place(endpoint.link, to, from, token) }.transpose()?;
            Some(registration.map(|_registration| Reading { len, _registration }))
        });
        started.transpose()
    }
}
