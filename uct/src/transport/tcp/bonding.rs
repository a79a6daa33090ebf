//! Where TCP's handshake meets bonds: dialling their sockets, and taking those of callers.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use ucs::{AsyncContext, Result, error};

use super::bond::{self, Connected, Dialler, Handle, Terms};
use super::dial::{self, Target};
use super::handshake::{Call, Caller, Purpose};
use super::plan::Way;
use super::socket;
use crate::MemoryDomain;
use crate::address::Identity;

pub(super) struct TcpDialler {
    events: AsyncContext,
    /// Only a caller makes a first connection.
    first: Option<(Target, Call)>,
    further: Call,
}

impl TcpDialler {
    pub fn of_caller(
        events: &AsyncContext,
        to: Target,
        [own, peer]: [&Identity; 2],
        introduction: &[u8],
        terms: &Terms,
    ) -> Self {
        let first = Some((to, Call::opening(own, peer, introduction, Some(terms.opening()))));
        Self { events: events.clone(), first, further: joining(own, terms.key_at(false)) }
    }

    pub fn of_callee(events: &AsyncContext, own: &Identity, terms: &Terms) -> Self {
        Self { events: events.clone(), first: None, further: joining(own, terms.key_at(true)) }
    }
}

fn joining(own: &Identity, [id, token]: [u64; 2]) -> Call {
    Call::new(own, &Identity { id, token, ..Identity::default() }, &[])
}

impl Dialler for TcpDialler {
    fn dial(&self, ways: Option<Vec<Way>>, patience: Duration, report: Box<dyn FnOnce(Result<Connected>) + Send>) {
        let further = ways.map(|ways| (Target::Ways(ways), self.further.clone()));
        let Some((to, call)) = further.or_else(|| self.first.clone()) else { return };
        let describe = |socket: Arc<OwnedFd>| {
            let (ours, theirs) = socket::addresses(&socket).ok_or_else(|| error!(PeerFailed, "it hung up at once"))?;
            socket::tune(&socket, ours, theirs);
            Ok((socket as _, (ours.ip(), theirs.ip()), theirs.into()))
        };
        dial::dial(&self.events, to, call, patience, Box::new(move |socket| report(socket.and_then(describe))));
    }
}

/// Gives a caller's socket to its bond, if it has one. Gives the caller back if the owner is to hear of it.
pub(super) fn admit(domain: &MemoryDomain, listening: SocketAddr, mut caller: Caller) -> Option<Caller> {
    let ends = |socket: &OwnedFd| {
        let (ours, theirs) = socket::addresses(socket).unwrap_or((listening, listening));
        socket::tune(socket, ours, theirs);
        (ours.ip().to_canonical(), theirs.ip().to_canonical())
    };
    match caller.purpose {
        Purpose::Plain => {}
        Purpose::Open(opening) => {
            let (terms, socket) = (Terms::accept(domain.settings(), opening), caller.socket.clone());
            caller.bond = Some(Handle::answer(domain.async_context(), terms, socket, ends(&caller.socket))?);
        }
        Purpose::Join(key) => {
            bond::join(key, caller.socket.clone(), ends(&caller.socket));
            return None;
        }
    }
    Some(caller)
}
