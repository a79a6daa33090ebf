//! Chooses between the device and messages for a put, get or atomic operation on verbs.
//!
//! A queue pair keeps requests and messages in one order, but the target serves a message only when it makes
//! progress. So while an operation by message is unfinished, later ones follow it the same way.

use ucs::{ErrorKind, Result};

use super::emulation::Purpose;
use super::{Core, Endpoint, Operations, Status, Token};
use crate::transport::AnyDriver;
use crate::transport::verbs::{Remote, Verbs};
use crate::{Atomic, RemoteKey, Span};

impl Core {
    /// The driver and the place for it, if the operation runs on the device.
    #[inline]
    pub(super) fn device(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        offset: u64,
        atomic: Option<Atomic>,
    ) -> Option<(&mut Verbs, Remote)> {
        if !matches!(self.driver, AnyDriver::Verbs(_)) || !self.is_settled(endpoint) {
            return None;
        }
        let AnyDriver::Verbs(verbs) = &mut self.driver else { return None };
        let remote = verbs.remote(endpoint.link, key, offset, atomic)?;
        Some((verbs, remote))
    }

    /// Gives the token to report now for a flush that the target has answered. Requests may complete later than that.
    pub(super) fn after_device(&mut self, link: u32, token: Token) -> Token {
        use crate::transport::Driver;
        match &mut self.driver {
            AnyDriver::Verbs(verbs) if token != Token::IGNORED => match verbs.drain(link, false, token) {
                Status::Done(()) => token,
                Status::InProgress => Token::IGNORED,
            },
            _ => token,
        }
    }
}

impl Operations {
    /// Reads into a span or writes from it with no copy, if the devices reach both sides.
    pub(super) fn transfer(
        &mut self,
        endpoint: Endpoint,
        span: &Span,
        (key, offset): (&RemoteKey, u64),
        is_filled: bool,
        token: Token,
    ) -> Option<Result<Status>> {
        let AnyDriver::Verbs(verbs) = &mut self.core.driver else { return None };
        let remote = verbs.remote(endpoint.link, key, offset, None).filter(|_| verbs.reaches(span, is_filled))?;
        let step = verbs.longest_message();
        if !self.core.is_settled(endpoint) {
            if span.len() <= self.core.attributes.rma.bcopy {
                return None;
            }
            // Waiting for the target to catch up costs less than copying so much.
            if self.core.connections[endpoint.index()].unflushed {
                if let Err(error) = self.core.send_flush(endpoint, Purpose::Fence, Token::IGNORED) {
                    return Some(Err(error));
                }
                self.core.connections[endpoint.index()].fences += 1;
            }
            return Some(Err(ErrorKind::WouldBlock.into()));
        }
        let span = span.clone();
        Some(self.in_steps(endpoint, span.len(), step, token, move |core, at, len, token| {
            let AnyDriver::Verbs(verbs) = &mut core.driver else { unreachable!("an interface keeps its driver") };
            let remote = Remote { address: remote.address.wrapping_add(at as u64), ..remote };
            verbs.transfer(endpoint.link, span.part(at, len)?, remote, is_filled, token).map(|()| Status::InProgress)
        }))
    }
}

impl Span {
    pub(super) fn part(&self, at: usize, len: usize) -> Result<Self> {
        self.region().span(self.offset() + at..self.offset() + at + len)
    }
}
