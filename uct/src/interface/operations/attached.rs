//! Puts and gets by cross-memory attach. [`RawOperations`](crate::raw::RawOperations) describes the calls.
//!
//! They are finished on return, so nothing later overtakes them. While an operation by message is unfinished they are
//! not used, so they overtake nothing.

use std::time::Instant;

use ucs::{Error, ErrorKind, Result, View};

use super::Operations;
use crate::interface::one_sided::Initiator;
use crate::memory::{Block, Copier, Reach, RemoteKey, Whereabouts};
use crate::transport::RequestLock;
use crate::types::Endpoint;

impl Operations {
    /// Finds the best way to a region of a link's peer, whose domain is `owner`.
    pub(super) fn reach(&mut self, link: u32, owner: u64, whereabouts: Whereabouts, token: u64) -> Reach {
        let listed = match whereabouts {
            _ if !self.connections.maps() => return Reach::Messages,
            Whereabouts::Allocated(location) => {
                return Reach::Mapping(self.domain.attach(owner, location, token, true));
            }
            Whereabouts::Listed(listed) => listed,
        };
        let attachment = self.connections.at(link).attachment();
        match self.domain.reach(owner, listed, token, !attachment.is_lost()).inspect_err(|error| attachment.note(error))
        {
            Ok(Reach::Attach(region)) if !attachment.prove(&region) => Reach::Messages,
            reach => reach.unwrap_or(Reach::Messages),
        }
    }

    #[inline]
    pub(crate) fn attaches(&mut self, endpoint: Endpoint, key: &RemoteKey) -> bool {
        key.attached().is_some() && matches!(self.copier(endpoint, key), Ok(Some(_)))
    }

    /// Gives `None` if operations on the key have to go another way now.
    pub(crate) fn copier<'a>(&'a mut self, endpoint: Endpoint, key: &'a RemoteKey) -> Result<Option<Copier<'a>>> {
        let Some(region) = key.attached().filter(|_| self.connections.maps()) else { return Ok(None) };
        let connection = self.connections.admit(endpoint)?;
        key.check_owner(connection.domain())?;
        let is_usable = connection.requests().is_settled() && !connection.attachment().is_lost();
        Ok(is_usable.then(|| Copier::new(region, connection.attachment(), &mut self.ranges)))
    }

    pub(crate) fn put_attached<'a, B: IntoIterator<Item = Block>>(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        buffers: impl Iterator<Item = (View<'a>, B)>,
    ) -> Result<bool> {
        let is_put = self.copier(endpoint, key)?.map_or(Ok(false), |copier| copier.write(buffers))?;
        if is_put && let Some(offering) = self.backend.offering() {
            offering.announce_put(endpoint.link);
        }
        Ok(is_put)
    }

    #[inline]
    pub(crate) fn is_bypassed(&mut self, endpoint: Endpoint) -> bool {
        let mut look = || self.backend.offering()?.outbound_lock(endpoint.link).map(RequestLock::is_bypassed);
        self.connections.find(endpoint).is_ok_and(|link| link.requests().is_bypassed(|| look() == Some(true)))
    }

    pub(crate) fn probe(&mut self, endpoint: Endpoint) -> Result<()> {
        let (requests, attachment) = self.connections.admit(endpoint)?.requests_and_attachment();
        if requests.is_settled() || attachment.is_lost() {
            return Ok(());
        }
        if !requests.is_fenced() {
            self.fence(endpoint)?;
        }
        Err(ErrorKind::WouldBlock.into())
    }

    pub(crate) fn prefers_attach(&mut self, endpoint: Endpoint, key: &RemoteKey) -> bool {
        key.attached().is_some_and(|region| region.may_shrink())
            || self.is_bypassed(endpoint)
            || self.connections.find(endpoint).is_ok_and(|link| link.requests().was_recalled_lately(Instant::now))
    }

    /// Looks after the requests for which a link waits, if any. With no `patience` it recalls them at once.
    /// Tells whether that should be tried again before a sleep.
    pub(super) fn watch_target(&mut self, link: u32, patience: bool) -> bool {
        let Some(endpoint) = self.connections.live(link) else { return false };
        let (requests, attachment) = self.connections.at(link).requests_and_attachment();
        requests.is_watched() && {
            let mut initiator = Initiator::new(&mut self.backend, link, requests, self.attributes.rma.bcopy);
            initiator.watch(endpoint, patience.then(Instant::now), attachment, &mut self.ranges)
        }
    }

    pub(crate) fn attach_refusal(&mut self, endpoint: Endpoint) -> Option<Error> {
        let of_keys = self.connections.find(endpoint).ok()?.attachment().refusal().cloned();
        of_keys.or_else(|| self.backend.offering()?.refusal(endpoint.link))
    }
}
