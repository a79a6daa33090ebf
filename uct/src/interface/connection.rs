//! What an interface keeps for each endpoint, whatever the transport.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};

use ucs::{Error, ErrorKind, Result, error};

use super::one_sided::{Answers, Requests};
use crate::memory::Attachment;
use crate::types::{Endpoint, Token};

/// `P` is a pending send: one that is retried until it no longer would block.
pub(super) struct Connection<P> {
    /// Zero while the record is unused.
    generation: u32,
    /// Equals the generation while sends may go at once, so that one comparison admits them.
    gate: u32,
    /// Equals `domain` while mapped memory may be used at once.
    direct_domain: u64,
    /// The peer's domain, or zero if that is not known.
    domain: u64,
    failure: Option<Error>,
    pending: VecDeque<P>,
    requests: Requests,
    answers: Answers,
    attachment: Attachment,
    /// In the list of stalled connections.
    is_listed: bool,
}

impl<P> Connection<P> {
    fn new(generation: u32, domain: u64) -> Self {
        let (pending, requests, answers, attachment) = Default::default();
        Self {
            generation,
            gate: 0,
            direct_domain: 0,
            domain,
            failure: None,
            pending,
            requests,
            answers,
            attachment,
            is_listed: false,
        }
    }

    fn set_gates(&mut self, open: bool, maps: bool) {
        let open = open && self.failure.is_none();
        self.gate = if open { self.generation } else { 0 };
        self.direct_domain = if open && maps && !self.requests.is_fenced() { self.domain } else { 0 };
    }

    pub fn domain(&self) -> u64 {
        self.domain
    }

    /// Why it has ended, if it has.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// After a change to its fences, [`Connections::refresh`] must follow.
    pub fn requests(&mut self) -> &mut Requests {
        &mut self.requests
    }

    /// If one is left queued, [`Connections::refresh`] must follow.
    pub fn answers(&mut self) -> &mut Answers {
        &mut self.answers
    }

    pub fn attachment(&mut self) -> &mut Attachment {
        &mut self.attachment
    }

    /// Both, for a recall.
    pub fn requests_and_attachment(&mut self) -> (&mut Requests, &mut Attachment) {
        (&mut self.requests, &mut self.attachment)
    }
}

pub(super) struct Connections<P> {
    /// By link number.
    records: Vec<Connection<P>>,
    /// Links with answers or pending sends to retry, or a target to watch.
    stalled: Vec<u32>,
    /// A pending send has not been tried yet, so the driver knows of no reason to wake for it.
    has_untried: bool,
    /// Whether the transport maps peers' regions.
    maps: bool,
}

impl<P> Connections<P> {
    pub fn new(maps: bool) -> Self {
        Self { records: Vec::new(), stalled: Vec::new(), has_untried: false, maps }
    }

    pub fn maps(&self) -> bool {
        self.maps
    }

    /// One more than the highest link number so far.
    pub fn link_count(&self) -> u32 {
        self.records.len() as u32
    }

    pub fn add(&mut self, link: u32, domain: u64) -> Endpoint {
        // Shared by all interfaces, so that one's endpoint is refused by another. Relaxed: only a counter.
        static GENERATIONS: AtomicU32 = AtomicU32::new(0);
        let generation = GENERATIONS.fetch_add(2, Ordering::Relaxed) | 1;
        if self.records.len() <= link as usize {
            self.records.resize_with(link as usize + 1, || Connection::new(0, 0));
        }
        *self.at(link) = Connection::new(generation, domain);
        self.refresh(link);
        Endpoint { link, generation }
    }

    /// Forgets an endpoint, and tells whether it was there.
    pub fn remove(&mut self, endpoint: Endpoint) -> bool {
        let Ok(connection) = self.find(endpoint) else { return false };
        *connection = Connection::new(0, 0);
        self.stalled.retain(|&link| link != endpoint.link);
        true
    }

    /// Ends a connection with `error`, unless an earlier one has. Gives the error that holds, the tokens of its
    /// unanswered requests, and its pending sends.
    pub fn fail(&mut self, link: u32, error: Error) -> (Error, Vec<Token>, VecDeque<P>) {
        let connection = self.at(link);
        let error = connection.failure.get_or_insert(error).clone();
        connection.set_gates(false, false);
        connection.answers = Answers::default();
        connection.attachment.close_file();
        (error, connection.requests.abandon(), std::mem::take(&mut connection.pending))
    }

    #[inline]
    pub fn at(&mut self, link: u32) -> &mut Connection<P> {
        &mut self.records[link as usize]
    }

    /// The endpoint of a link that the driver has reported, unless its connection has ended.
    #[inline]
    pub fn live(&self, link: u32) -> Option<Endpoint> {
        let connection = &self.records[link as usize];
        connection.failure.is_none().then_some(Endpoint { link, generation: connection.generation })
    }

    /// The connection of an endpoint that has not been closed.
    pub fn find(&mut self, endpoint: Endpoint) -> Result<&mut Connection<P>> {
        (self.records.get_mut(endpoint.index()).filter(|connection| connection.generation == endpoint.generation))
            .ok_or_else(|| error!(InvalidArgument, "the endpoint is closed, or is another interface's"))
    }

    /// Whether the endpoint may send now.
    #[inline(always)]
    pub fn is_open(&self, endpoint: Endpoint) -> bool {
        self.records.get(endpoint.index()).is_some_and(|connection| connection.gate == endpoint.generation)
    }

    /// Whether the endpoint may use the mapped memory of `domain` now.
    #[inline]
    pub fn is_direct(&self, endpoint: Endpoint, domain: u64) -> bool {
        let is_direct = |found: &Connection<P>| found.gate == endpoint.generation && found.direct_domain == domain;
        self.records.get(endpoint.index()).is_some_and(is_direct)
    }

    /// Gives the error that ended the endpoint's connection, if one has.
    pub fn status(&mut self, endpoint: Endpoint) -> Result<()> {
        self.find(endpoint)?.failure().cloned().map_or(Ok(()), Err)
    }

    /// The connection of an endpoint that may send now.
    #[inline(always)]
    pub fn admit(&mut self, endpoint: Endpoint) -> Result<&mut Connection<P>> {
        if self.is_open(endpoint) {
            return Ok(self.at(endpoint.link));
        }
        Err(self.why_not(endpoint))
    }

    #[cold]
    fn why_not(&mut self, endpoint: Endpoint) -> Error {
        self.find(endpoint)
            .map_or_else(|error| error, |found| found.failure.clone().unwrap_or(ErrorKind::WouldBlock.into()))
    }

    /// Sets a connection's gates from its state, and lists it if it has something to retry.
    pub fn refresh(&mut self, link: u32) {
        let connection = &mut self.records[link as usize];
        connection.set_gates(connection.pending.is_empty(), self.maps);
        let is_stalled =
            connection.has_pending() || connection.answers.has_queued() || connection.requests.is_watched();
        if is_stalled && !std::mem::replace(&mut connection.is_listed, true) {
            self.stalled.push(link);
        }
    }

    /// Queues a send that has not been tried, behind the link's others.
    pub fn add_pending(&mut self, link: u32, send: P) {
        self.at(link).pending.push_back(send);
        self.refresh(link);
        self.has_untried = true;
    }

    /// Queues a send that has just found no room, before the link's others.
    pub fn add_blocked(&mut self, link: u32, send: P) {
        self.at(link).pending.push_front(send);
        self.refresh(link);
    }

    #[inline]
    pub fn has_untried(&self) -> bool {
        self.has_untried
    }

    #[inline]
    pub fn has_retries(&self) -> bool {
        self.has_untried || !self.stalled.is_empty()
    }

    /// Not zero if it [has retries](Self::has_retries), for a sum that takes one branch.
    #[inline]
    pub fn retry_count(&self) -> usize {
        self.stalled.len() + usize::from(self.has_untried)
    }

    /// The links that have something to retry.
    pub fn stalled(&self) -> &[u32] {
        &self.stalled
    }

    pub fn is_watching(&self) -> bool {
        self.stalled.iter().any(|&link| self.records[link as usize].requests.is_watched())
    }

    /// Begins to retry, and gives the count of stalled links.
    pub fn begin_retries(&mut self) -> usize {
        self.has_untried = false;
        self.stalled.len()
    }

    /// The next stalled endpoint. It stays listed until [`end_retry`](Self::end_retry), so that a panic in a pending
    /// send loses no other.
    pub fn next_stalled(&mut self) -> Option<Endpoint> {
        let link = *self.stalled.first()?;
        self.stalled.rotate_left(1);
        Some(Endpoint { link, generation: self.at(link).generation })
    }

    /// Takes an endpoint's oldest pending send, and opens the gates for it.
    pub fn next_pending(&mut self, endpoint: Endpoint) -> Option<P> {
        let maps = self.maps;
        let connection = self.find(endpoint).ok()?;
        connection.pending.pop_front().inspect(|_| connection.set_gates(true, maps))
    }

    pub fn end_retry(&mut self, link: u32) {
        self.stalled.retain(|&other| other != link);
        self.at(link).is_listed = false;
        self.refresh(link);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pending_sends_close_the_gates_to_all_but_themselves() {
        let mut connections = Connections::new(true);
        let endpoint = connections.add(3, 7);
        assert!(connections.is_direct(endpoint, 7) && !connections.is_direct(endpoint, 8));
        connections.add_pending(3, "second");
        connections.add_blocked(3, "first");
        assert!(connections.admit(endpoint).is_err_and(|error| error.would_block()));
        assert_eq!((connections.begin_retries(), connections.next_stalled()), (1, Some(endpoint)));
        assert_eq!(connections.next_pending(endpoint), Some("first"));
        assert!(connections.is_direct(endpoint, 7));
        connections.end_retry(3);
        assert!(!connections.is_open(endpoint) && connections.retry_count() == 1);
    }

    #[test]
    fn the_first_failure_holds_until_the_endpoint_is_removed() {
        let mut connections = Connections::<()>::new(false);
        let endpoint = connections.add(0, 7);
        connections.fail(0, ErrorKind::PeerFailed.into());
        assert_eq!(connections.fail(0, ErrorKind::Cancelled.into()).0.kind(), ErrorKind::PeerFailed);
        assert!(connections.live(0).is_none() && connections.remove(endpoint));
        let successor = connections.add(0, 7);
        assert!(connections.is_open(successor) && !connections.remove(endpoint));
    }
}
