//! Operations that lend the caller's memory to the worker.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucp::{Buffer, Operations, Request, Selector, View};
use zerocopy::IntoBytes;

use super::{Outcome, Purpose, Runtime, Ticket};
use crate::{Event, Plain, Result};

/// What a receive matches.
pub(crate) struct Pattern {
    pub from: Option<usize>,
    pub tag: u64,
    pub mask: u64,
}

impl Runtime {
    /// Posts requests, with a tally of their own.
    pub fn post<R: IntoIterator<Item = Request>>(
        &self,
        purpose: Purpose,
        peer: Option<usize>,
        post: impl FnOnce(&mut Operations) -> R,
    ) -> Result<Ticket> {
        self.enter(|worker, state| {
            let ticket = state.tally();
            for request in post(worker) {
                state.track(worker, request, purpose, peer, Some(ticket));
            }
            Ok(ticket)
        })
    }

    /// Posts requests that read `source`, and waits for them.
    pub fn lend_source<R: IntoIterator<Item = Request>>(
        &self,
        purpose: Purpose,
        peer: usize,
        source: View<'_>,
        post: impl FnOnce(&mut Operations, Buffer) -> R,
    ) -> Result<()> {
        // SAFETY: callers pass the buffer to one request, and `source` is borrowed until that has ended.
        let buffer = unsafe { Buffer::from_raw(source.as_ptr().cast_mut(), source.len()) };
        self.finish(self.post(purpose, Some(peer), |worker| post(worker, buffer))?).map(drop)
    }

    /// Posts a request that writes `target`, and waits for it.
    pub fn lend_target(
        &self,
        purpose: Purpose,
        peer: Option<usize>,
        target: &mut [u8],
        post: impl FnOnce(&mut Operations, Buffer) -> Request,
    ) -> Result<Outcome> {
        // SAFETY: callers pass the buffer to one request, and `target` is borrowed until that has ended.
        let buffer = unsafe { Buffer::from_raw(target.as_mut_ptr(), target.len()) };
        self.finish(self.post(purpose, peer, |worker| [post(worker, buffer)])?)
    }

    pub fn send(&self, to: usize, tag: u64, data: &[u8]) -> Result<()> {
        let endpoint = self.peers.endpoints[to];
        self.lend_source(Purpose::Send, to, data.into(), |worker, buffer| [worker.tag_send(endpoint, tag, buffer)])
    }

    pub fn start_send<T: Plain>(self: &Arc<Self>, to: usize, tag: u64, mut data: Vec<T>) -> Result<Event<Vec<T>>> {
        let bytes = data.as_mut_bytes();
        // SAFETY: `data` moves into the event's closure, which is neither called nor dropped until
        // the request has ended.
        let buffer = unsafe { Buffer::from_raw(bytes.as_mut_ptr(), bytes.len()) };
        let ticket = self.post(Purpose::Send, Some(to), |worker| {
            let request = worker.tag_send(self.peers.endpoints[to], tag, buffer);
            worker.transmit();
            [request]
        })?;
        Ok(Event::new(self, Some(ticket), move |_, _| Ok(data)))
    }

    fn selector(&self, pattern: &Pattern) -> Selector {
        let selector = Selector::masked(pattern.tag, pattern.mask);
        pattern.from.map_or(selector, |rank| selector.sent_by(self.peers.endpoints[rank]))
    }

    pub fn receive(&self, pattern: Pattern, data: &mut [u8]) -> Result<Outcome> {
        self.lend_target(Purpose::Receive, pattern.from, data, |worker, buffer| {
            worker.tag_recv(self.selector(&pattern), buffer)
        })
    }

    pub fn start_receive<T: Plain, R>(
        self: &Arc<Self>,
        pattern: Pattern,
        mut data: Vec<T>,
        finish: impl FnOnce(Outcome, Vec<T>) -> Result<R> + Send + 'static,
    ) -> Result<Event<R>> {
        let bytes = data.as_mut_bytes();
        // SAFETY: as in `start_send`.
        let buffer = unsafe { Buffer::from_raw(bytes.as_mut_ptr(), bytes.len()) };
        let ticket =
            self.post(Purpose::Receive, pattern.from, |worker| [worker.tag_recv(self.selector(&pattern), buffer)])?;
        Ok(Event::new(self, Some(ticket), move |_, outcome| finish(outcome, data)))
    }
}
