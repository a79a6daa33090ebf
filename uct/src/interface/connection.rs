//! What an interface keeps for each endpoint, whatever the transport.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};

use ucs::{Error, ErrorKind, Result, error};

use super::emulation::Awaited;
use super::{Core, Endpoint, Operations, Token};
use crate::transport::{Driver, Notice, dispatch};

/// A send that is retried until it no longer would block.
pub(super) type Pending = Box<dyn FnMut(&mut Operations) -> Result<()> + Send>;

#[derive(Default)]
pub(super) struct Connection {
    /// Zero while the record is unused.
    pub generation: u32,
    /// Equals the generation while sends may go at once, so that one comparison admits them.
    pub gate: u32,
    /// Equals `domain` while mapped memory may be used at once.
    pub direct_domain: u64,
    /// The peer's domain, or zero if that is not known.
    pub domain: u64,
    pub failure: Option<Error>,
    pub pending: VecDeque<Pending>,
    /// Requests that the target has not answered, oldest first.
    pub awaited: VecDeque<Awaited>,
    pub awaited_bytes: usize,
    /// Puts or posted atomics went by message since the last flush.
    pub unflushed: bool,
    /// Fences that wait for the target's answer.
    pub fences: u32,
    /// The first refusal that no flush has reported yet.
    pub unreported: Option<Error>,
    /// As a target: answers that found no room, and the first refusal since the peer's last flush.
    pub answers: VecDeque<(u8, Vec<u8>)>,
    pub answer_bytes: usize,
    pub refusal: Option<ErrorKind>,
    /// In the interface's `stalled` list.
    pub listed: bool,
}

impl Connection {
    pub fn set_gates(&mut self, open: bool, maps: bool) {
        let open = open && self.failure.is_none();
        self.gate = if open { self.generation } else { 0 };
        self.direct_domain = if open && maps && self.fences == 0 { self.domain } else { 0 };
    }
}

impl Core {
    pub(super) fn add_connection(&mut self, link: u32, domain: u64) -> Endpoint {
        // Shared by all interfaces, so that one's endpoint is refused by another. Relaxed: only a counter.
        static GENERATIONS: AtomicU32 = AtomicU32::new(0);
        let generation = GENERATIONS.fetch_add(2, Ordering::Relaxed) | 1;
        if self.connections.len() <= link as usize {
            self.connections.resize_with(link as usize + 1, Connection::default);
        }
        self.connections[link as usize] = Connection { generation, domain, ..Connection::default() };
        self.refresh(link);
        Endpoint { link, generation }
    }

    /// Sets a connection's gates from its state, and lists it if it has something to retry.
    pub(super) fn refresh(&mut self, link: u32) {
        let connection = &mut self.connections[link as usize];
        connection.set_gates(connection.pending.is_empty(), self.maps);
        let stalled = !connection.pending.is_empty() || !connection.answers.is_empty();
        if stalled && !std::mem::replace(&mut connection.listed, true) {
            self.stalled.push(link);
        }
    }

    /// The connection of an endpoint that has not been closed.
    pub(super) fn find(&mut self, endpoint: Endpoint) -> Result<&mut Connection> {
        (self.connections.get_mut(endpoint.index()).filter(|connection| connection.generation == endpoint.generation))
            .ok_or_else(|| error!(InvalidArgument, "the endpoint is closed, or is another interface's"))
    }

    #[inline(always)]
    pub(super) fn is_open(&self, endpoint: Endpoint) -> bool {
        self.connections.get(endpoint.index()).is_some_and(|connection| connection.gate == endpoint.generation)
    }

    /// The connection of an endpoint that may send now.
    #[inline(always)]
    pub(super) fn admit(&mut self, endpoint: Endpoint) -> Result<&mut Connection> {
        if self.is_open(endpoint) {
            return Ok(&mut self.connections[endpoint.index()]);
        }
        Err(self.why_not(endpoint))
    }

    #[cold]
    fn why_not(&mut self, endpoint: Endpoint) -> Error {
        self.find(endpoint)
            .map_or_else(|error| error, |found| found.failure.clone().unwrap_or(ErrorKind::WouldBlock.into()))
    }

    pub(super) fn complete(&mut self, token: Token, result: Result<()>) {
        self.notices.push_back(Notice::Completed(token, result));
    }

    pub(super) fn close_link(&mut self, link: u32, orderly: bool) {
        dispatch!(&mut self.driver, driver => driver.close(link, orderly, &mut self.notices));
        // The number may be used again before these would be read.
        self.notices.retain(|notice| !matches!(notice, Notice::Ended(other, _) if *other == link));
    }
}

impl Operations {
    /// Ends everything that a connection has outstanding. Its pending sends see the error.
    pub(super) fn fail(&mut self, link: u32, error: Error) {
        let connection = &mut self.core.connections[link as usize];
        let error = connection.failure.get_or_insert(error).clone();
        connection.set_gates(false, false);
        connection.answers.clear();
        let (awaited, pending) = (std::mem::take(&mut connection.awaited), std::mem::take(&mut connection.pending));
        awaited.iter().for_each(|request| self.core.complete(request.token, Err(error.clone())));
        pending.into_iter().for_each(|mut send| _ = send(self));
    }

    /// Retries answers and pending sends, and counts those that went.
    #[inline(never)]
    pub(super) fn retry_stalled(&mut self) -> usize {
        let mut sent = 0;
        self.core.untried = false;
        // One at a time, so that a panic in a pending send loses no other.
        for _ in 0..self.core.stalled.len() {
            let Some(link) = (!self.core.stalled.is_empty()).then(|| self.core.stalled.remove(0)) else { break };
            let generation = self.core.connections[link as usize].generation;
            self.core.stalled.push(link);
            sent += self.core.send_answers(link);
            while let Some(mut send) = self.core.connections[link as usize].pending.pop_front() {
                self.core.connections[link as usize].set_gates(true, self.core.maps);
                let blocked = send(self).is_err_and(|error| error.would_block());
                let connection = &mut self.core.connections[link as usize];
                if connection.generation != generation {
                    break;
                }
                if blocked {
                    connection.pending.push_front(send);
                    break;
                }
                sent += 1;
            }
            self.core.stalled.retain(|&other| other != link);
            self.core.connections[link as usize].listed = false;
            self.core.refresh(link);
        }
        sent
    }
}
