//! What follows when a bond loses a path: what is sent again, which rails are dialled, and when it gives up.
//!
//! There is no I/O here, and the time is passed in. An `Err` is the end of the bond.

use std::time::Instant;

use ucs::{Error, Result, error};

use super::path::{Carrier, Path};
use super::rails::{Medium, RailEvent, Rails};
use super::streams::Streams;
use super::striping::Paths;
use super::terms::Terms;

/// How many stalls a callee waits for a caller whose port has refused it, as a firewall may. The network works, so a living
/// caller is back by then.
const GRACE: u32 = 2;

pub(super) struct Recovery {
    terms: Terms,
    is_caller: bool,
    rails: Rails,
    /// How many paths the bond has ever had.
    additions: usize,
    /// There has been enough traffic for further rails.
    is_wide: bool,
    /// While there is no path: when to give up, and why.
    deadline: Option<(Instant, Error)>,
    /// The peer's count at the last tick, and since when it has stood there.
    standing: (u64, Instant),
}

impl Recovery {
    pub fn new(terms: Terms, is_caller: bool, now: Instant) -> Self {
        let rails = Rails::default();
        Self { terms, is_caller, rails, additions: 0, is_wide: false, deadline: None, standing: (0, now) }
    }

    #[inline]
    pub fn rails(&self) -> &Rails {
        &self.rails
    }

    #[inline]
    pub fn rails_mut(&mut self) -> &mut Rails {
        &mut self.rails
    }

    #[inline]
    pub fn additions(&self) -> usize {
        self.additions
    }

    /// Notes a need for further rails, and tells whether it is the first.
    #[inline]
    pub fn widen(&mut self) -> bool {
        !std::mem::replace(&mut self.is_wide, true)
    }

    /// Notes a new path, and gives its rail.
    pub fn on_connected(&mut self, medium: Medium, now: Instant) -> usize {
        let rail = self.rails.find_or_add(medium);
        tracing::debug!("a bond has a new path, on {:?}", self.rails[rail].medium());
        self.rails[rail].on(RailEvent::Connected(now), self.terms.stall);
        (self.additions, self.deadline) = (self.additions + 1, None);
        rail
    }

    /// A path on `rail` has ended, and these are `left`. Without any, the bond goes on only if it `may_wait` and fails over.
    pub fn on_lost(&mut self, rail: usize, error: Error, left: &Paths, may_wait: bool, now: Instant) -> Result<()> {
        tracing::debug!("a bond has lost its path on {:?}: {error}", self.rails[rail].medium());
        if !left.has_rail(rail) {
            self.rails[rail].on(RailEvent::Failed(now), self.terms.stall);
        }
        let Terms { fails_over, timeout, .. } = self.terms;
        match (left.is_empty(), fails_over && may_wait) {
            (false, _) => {}
            (true, false) => return Err(error),
            (true, true) => {
                let error = error!(PeerFailed, "no rail has reached it for {timeout:?} (RUCX_TCP_TIMEOUT)");
                self.give_up_by(now + timeout, error);
            }
        }
        Ok(())
    }

    /// An attempt on a rail has failed. If it `was_refused`, a host has answered that the bond is not there.
    pub fn on_missed(
        &mut self,
        rail: usize,
        error: &Error,
        was_refused: bool,
        paths: &Paths,
        now: Instant,
    ) -> Result<()> {
        tracing::debug!("a bond has no path on {:?}: {error}", self.rails[rail].medium());
        // The other side may have dialled it meanwhile.
        if paths.has_rail(rail) {
            return Ok(());
        }
        self.rails[rail].on(RailEvent::Failed(now), self.terms.stall);
        if self.rails[rail].note_refusal(was_refused) && paths.is_empty() {
            let error = error!(PeerFailed, "its process ended, or it has given the connection up: {}", error.cause());
            match self.is_caller {
                true if self.rails.are_all_refused() => return Err(error),
                // A firewall may refuse on one rail while another is about to answer.
                true => self.give_up_by(now + self.terms.stall, error),
                false => self.give_up_by(now + GRACE * self.terms.stall, error),
            }
        }
        Ok(())
    }

    fn give_up_by(&mut self, time: Instant, error: Error) {
        if self.deadline.as_ref().is_none_or(|(earlier, _)| time < *earlier) {
            self.deadline = Some((time, error));
        }
    }

    pub fn check_deadline(&mut self, now: Instant) -> Result<()> {
        self.deadline.take_if(|(time, _)| *time <= now).map_or(Ok(()), |(_, error)| Err(error))
    }

    /// The rails of `sockets`, or else of devices, to dial now. A callee dials only when it has no path.
    pub fn due(&self, sockets: bool, paths: &Paths, now: Instant) -> Vec<usize> {
        let wanted = if self.is_wide { self.terms.widths[0].max(self.terms.widths[1]) } else { 1 };
        let may_dial = (self.is_caller || paths.is_empty()) && self.additions > 0;
        if may_dial { self.rails.due(sockets, wanted, self.terms.stall, now) } else { Vec::new() }
    }

    /// Notes that a rail is being dialled, and gives how.
    pub fn on_dialled(&mut self, rail: usize) -> Medium {
        self.rails[rail].on(RailEvent::Dialled, self.terms.stall);
        self.rails.medium_of(rail)
    }

    /// Queues again, for the sockets, what devices were given and the peer has not consumed for a stall. Only the owner can
    /// ask a device whether the fault is its own, and the owner may make no call. Tells whether there is a new doubt.
    pub fn doubt_devices(&mut self, paths: &mut Paths, streams: &mut Streams, now: Instant) -> bool {
        let consumed = streams.outgoing.consumed();
        let is_awaited = |path: &Path| !path.is_socket() && path.has_unconsumed(consumed);
        if self.standing.0 != consumed || !paths.iter().any(is_awaited) {
            self.standing = (consumed, now);
            return false;
        }
        if now - self.standing.1 <= self.terms.stall - self.terms.tick() {
            return false;
        }
        for path in paths.iter_mut().filter(|path| is_awaited(path)) {
            streams.send_again(path.take_given());
            if let Carrier::Device { is_in_doubt, .. } = &mut path.carrier {
                *is_in_doubt = true;
            }
        }
        paths.sort(&self.rails);
        true
    }
}
