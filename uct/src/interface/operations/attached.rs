//! Puts and gets by cross-memory attach.
//!
//! They are finished on return, so nothing later overtakes them. While an operation by message is unfinished they are
//! not used, so they overtake nothing.

use std::time::Instant;

use ucs::{Error, Result, View, ViewMut};

use super::Connections;
use crate::attributes::Attributes;
use crate::interface::backend::Backend;
use crate::interface::one_sided::Initiator;
use crate::memory::{Block, Copier, MemoryDomain, Ranges, Reach, RemoteKey, Whereabouts};
use crate::transport::RequestLock;
use crate::types::Endpoint;

/// An interface's use of cross-memory attach.
pub struct AttachOperations<'a> {
    pub(super) connections: &'a mut Connections,
    pub(super) backend: &'a mut Backend,
    pub(super) attributes: &'a Attributes,
    pub(super) domain: &'a MemoryDomain,
    pub(super) ranges: &'a mut Ranges,
}

impl AttachOperations<'_> {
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

    /// Whether [`put_attached`](Self::put_attached) and [`get_attached`](Self::get_attached) would be tried now.
    #[inline]
    pub fn attaches(&mut self, endpoint: Endpoint, key: &RemoteKey) -> bool {
        key.attached().is_some() && matches!(self.copier(endpoint, key), Ok(Some(_)))
    }

    /// Gives `None` if operations on the key have to go another way now.
    fn copier<'k>(&'k mut self, endpoint: Endpoint, key: &'k RemoteKey) -> Result<Option<Copier<'k>>> {
        let Some(region) = key.attached().filter(|_| self.connections.maps()) else { return Ok(None) };
        let connection = self.connections.admit(endpoint)?;
        key.check_owner(connection.domain())?;
        let is_usable = connection.requests().is_settled() && !connection.attachment().is_lost();
        Ok(is_usable.then(|| Copier::new(region, connection.attachment(), self.ranges)))
    }

    /// Writes blocks of buffers to the key's region by cross-memory attach, many in one system call. Gives true when the
    /// target has them all. False means that they have to go by message, though some may have been written.
    pub fn put_attached<'a, B: IntoIterator<Item = Block>>(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        buffers: impl Iterator<Item = (View<'a>, B)>,
    ) -> Result<bool> {
        let (domain, copier) = (self.domain, self.copier(endpoint, key)?);
        let is_put = copier.map_or(Ok(false), |copier| domain.while_attaching(|| copier.write(buffers)))?;
        if is_put && let Some(offering) = self.backend.offering() {
            offering.announce_put(endpoint.link);
        }
        Ok(is_put)
    }

    /// The same, the other way.
    pub fn get_attached<'a, B: IntoIterator<Item = Block>>(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        buffers: impl Iterator<Item = (ViewMut<'a>, B)>,
    ) -> Result<bool> {
        let (domain, copier) = (self.domain, self.copier(endpoint, key)?);
        copier.map_or(Ok(false), |copier| domain.while_attaching(|| copier.read(buffers)))
    }

    /// Whether the peer has made no progress since requests that it left unserved were last carried out for it, or has
    /// lately been slower to answer than attach would be.
    #[inline]
    pub fn is_away(&mut self, endpoint: Endpoint) -> bool {
        let mut look = || self.backend.offering()?.outbound_lock(endpoint.link).map(RequestLock::is_bypassed);
        let requests = self.connections.find(endpoint).map(|link| link.requests());
        requests
            .is_ok_and(|requests| requests.is_lagging(Instant::now) || requests.is_bypassed(|| look() == Some(true)))
    }

    /// Whether the peer [is away](Self::is_away) or was lately recalled from, or the region is a file that may shrink.
    pub fn prefers_attach(&mut self, endpoint: Endpoint, key: &RemoteKey) -> bool {
        key.attached().is_some_and(|region| region.may_shrink())
            || self.is_away(endpoint)
            || self.connections.find(endpoint).is_ok_and(|link| link.requests().was_recalled_lately(Instant::now))
    }

    /// Looks after the requests for which a link waits, if any. With no `patience` it recalls them at once.
    /// Tells whether that should be tried again before a sleep.
    pub(super) fn watch_target(&mut self, link: u32, patience: bool) -> bool {
        let Some(endpoint) = self.connections.live(link) else { return false };
        let (requests, attachment) = self.connections.at(link).requests_and_attachment();
        requests.is_watched() && {
            let mut initiator = Initiator::new(self.backend, link, requests, self.attributes.rma.bcopy);
            initiator.watch(endpoint, patience.then(Instant::now), attachment, self.ranges)
        }
    }

    /// Why cross-memory attach to the endpoint's peer has failed, if it has.
    pub fn attach_refusal(&mut self, endpoint: Endpoint) -> Option<Error> {
        let of_keys = self.connections.find(endpoint).ok()?.attachment().refusal().cloned();
        of_keys.or_else(|| self.backend.offering()?.refusal(endpoint.link))
    }
}

impl std::fmt::Debug for AttachOperations<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("AttachOperations")
    }
}
