//! A bond's rails, and when to dial which. There is no I/O here, and the time is passed in.

use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use super::super::plan::{Pairing, Way};
use super::path::Ends;
use crate::{Address, limits};

/// Lower ranks are better. Those of devices come first, then those of sockets, and then spare rails, which are used only
/// while no other is up.
const SOCKETS: u8 = 64;
pub(super) const SPARE: u8 = 128;
const UNRANKED: u8 = u8::MAX;

/// A rail that lasts this many stalls has stopped flapping.
const STEADY: u32 = 64;
/// The pause after a loss doubles so many times.
const DOUBLINGS: u32 = 6;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Medium {
    /// With the ways to dial it, if any are known.
    Sockets(Ends, Vec<Way>),
    /// One of our RDMA ports, and for the caller the addresses of the peer's in the order to try them.
    Device(usize, Vec<Address>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Condition {
    /// It has not been needed.
    Idle,
    /// With whether it is down meanwhile.
    Dialling(bool),
    Up(Instant),
    /// Since when it has been left alone.
    Down(Instant),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum RailEvent {
    Dialled,
    Connected(Instant),
    /// Its last path has ended, or an attempt has failed.
    Failed(Instant),
}

impl Condition {
    fn after(self, event: RailEvent) -> Self {
        match (self, event) {
            (Self::Idle, RailEvent::Dialled) => Self::Dialling(false),
            (Self::Down(_), RailEvent::Dialled) => Self::Dialling(true),
            (Self::Up(_), RailEvent::Connected(_)) | (_, RailEvent::Dialled) => self,
            (_, RailEvent::Connected(now)) => Self::Up(now),
            (_, RailEvent::Failed(now)) => Self::Down(now),
        }
    }
}

pub(super) struct Rail {
    medium: Medium,
    rank: u8,
    sent: u64,
    received: u64,
    condition: Condition,
    /// How often the pause before its next attempt is doubled.
    penalty: u32,
    has_been_up: bool,
    /// The last attempt found that the bond is not there.
    was_refused: bool,
}

impl Rail {
    pub fn medium(&self) -> &Medium {
        &self.medium
    }

    #[inline]
    pub fn rank(&self) -> u8 {
        self.rank
    }

    /// Takes the caller's opinion of it.
    pub fn set_rank(&mut self, rank: u8) {
        self.rank = rank;
    }

    /// The bytes of slices that it has sent, and received.
    pub fn traffic(&self) -> (u64, u64) {
        (self.sent, self.received)
    }

    #[inline]
    pub fn count_sent(&mut self, bytes: u64) {
        self.sent += bytes;
    }

    #[inline]
    pub fn count_received(&mut self, bytes: u64) {
        self.received += bytes;
    }

    pub fn condition(&self) -> Condition {
        self.condition
    }

    fn is_socket(&self) -> bool {
        matches!(self.medium, Medium::Sockets(..))
    }

    pub fn on(&mut self, event: RailEvent, stall: Duration) {
        match (self.condition, event) {
            (Condition::Up(since), RailEvent::Failed(now)) if now - since > stall * STEADY => self.penalty = 1,
            (Condition::Up(_), RailEvent::Failed(_)) => self.penalty += 1,
            // One that has worked is looked for at a steady pace, so that its return is soon seen.
            (_, RailEvent::Failed(_)) if !self.has_been_up => self.penalty += 1,
            (_, RailEvent::Connected(_)) => (self.has_been_up, self.was_refused) = (true, false),
            _ => {}
        }
        self.condition = self.condition.after(event);
    }

    /// Notes how an attempt failed, and tells whether that speaks of the peer's end.
    pub fn note_refusal(&mut self, was_refused: bool) -> bool {
        self.was_refused = was_refused;
        was_refused && self.has_been_up
    }

    fn pause(&self, stall: Duration) -> Duration {
        stall * (1 << self.penalty.saturating_sub(1).min(DOUBLINGS))
    }
}

/// The rails, and for a callee the ways back to its caller.
#[derive(Default)]
pub(super) struct Rails(Vec<Rail>, Vec<Pairing>);

impl Rails {
    pub fn iter(&self) -> impl Iterator<Item = &Rail> {
        self.0.iter()
    }

    /// The rail that a path lies on. A new one is ranked last, and past the limit it is counted with the last.
    pub fn find_or_add(&mut self, medium: Medium) -> usize {
        let is_same = |rail: &Rail| match (&rail.medium, &medium) {
            (Medium::Sockets(known, _), Medium::Sockets(ends, _)) => known == ends,
            (Medium::Device(known, _), Medium::Device(port, _)) => known == port,
            _ => false,
        };
        let known = self.0.iter().position(is_same);
        if known.is_none() && self.0.len() <= 2 * limits::RAILS {
            let (rank, condition) = (UNRANKED, Condition::Idle);
            let (has_been_up, was_refused) = (false, false);
            self.0.push(Rail { medium, rank, sent: 0, received: 0, condition, penalty: 0, has_been_up, was_refused });
        }
        known.unwrap_or(self.0.len() - 1)
    }

    /// Adds the caller's rails to the peer's sockets, the best first.
    pub fn add_pairings(&mut self, pairings: Vec<Pairing>) {
        for (place, Pairing { local, way, stripes }) in (0..).zip(pairings) {
            let rail = self.find_or_add(Medium::Sockets((local, way.remote.ip()), Vec::new()));
            self.0[rail].rank = place + if stripes { SOCKETS } else { SPARE };
            if let Medium::Sockets(_, ways) = &mut self.0[rail].medium {
                ways.retain(|known| *known != way);
                ways.truncate(1);
                ways.insert(0, way);
            }
        }
    }

    /// Notes how a callee can dial its caller. It does so only on rails where it has heard from that address, so a caller
    /// cannot send it elsewhere.
    pub fn add_ways_back(&mut self, pairings: Vec<Pairing>) {
        self.1 = pairings;
    }

    /// How to dial a rail.
    pub fn medium_of(&self, rail: usize) -> Medium {
        let mut medium = self.0[rail].medium.clone();
        if let Medium::Sockets(ends, ways) = &mut medium {
            ways.extend(
                self.1.iter().filter(|back| (back.local, back.way.remote.ip()) == *ends).map(|back| back.way.clone()),
            );
        }
        medium
    }

    /// Adds a rail for each of the caller's RDMA ports. Each tries the peer's port of the same place first.
    pub fn add_ports(&mut self, count: usize, peers: &[Address]) {
        for port in 0..count.min(limits::RAILS) {
            let order = peers.iter().cycle().skip(port).take(peers.len()).cloned().collect();
            let rail = self.find_or_add(Medium::Device(port, order));
            self.0[rail].rank = port as u8;
        }
    }

    /// Whether the peer has turned us away on every rail of sockets.
    pub fn are_all_refused(&self) -> bool {
        self.0.iter().filter(|rail| rail.is_socket()).all(|rail| rail.was_refused)
    }

    /// The rails of `sockets`, or else of devices, to dial now so that the best `wanted` of them are up.
    pub fn due(&self, sockets: bool, wanted: usize, stall: Duration, now: Instant) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.0.len()).filter(|&rail| self.0[rail].is_socket() == sockets).collect();
        order.sort_by_key(|&rail| self.0[rail].rank);
        // With no socket left there is nothing to spare, so all are tried, and often.
        let is_urgent = sockets && !order.iter().any(|&rail| matches!(self.0[rail].condition, Condition::Up(_)));
        let (mut due, mut count) = (Vec::new(), 0);
        for index in order {
            let rail = &self.0[index];
            if !is_urgent && (count >= wanted || (count > 0 && rail.rank >= SPARE)) {
                break;
            }
            let is_due = match rail.condition {
                Condition::Idle => true,
                Condition::Down(since) => now - since >= if is_urgent { stall / 16 } else { rail.pause(stall) },
                Condition::Dialling(_) | Condition::Up(_) => false,
            };
            let has_way = || match self.medium_of(index) {
                Medium::Sockets(_, ways) => !ways.is_empty(),
                Medium::Device(_, peers) => !peers.is_empty(),
            };
            due.extend((is_due && has_way()).then_some(index));
            count += usize::from(!matches!(rail.condition, Condition::Down(_) | Condition::Dialling(true)));
        }
        due
    }
}

impl Index<usize> for Rails {
    type Output = Rail;

    #[inline]
    fn index(&self, rail: usize) -> &Rail {
        &self.0[rail]
    }
}

impl IndexMut<usize> for Rails {
    #[inline]
    fn index_mut(&mut self, rail: usize) -> &mut Rail {
        &mut self.0[rail]
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    const STALL: Duration = Duration::from_secs(1);

    /// Three rails that stripe and a spare one, of which the first is up.
    fn rails(now: Instant) -> Rails {
        let pairing = |net: u8| {
            let way = SocketAddr::from(([10, 0, net, 2], 1)).into();
            Pairing { local: [10, 0, net, 1].into(), way, stripes: net < 3 }
        };
        let mut rails = Rails::default();
        rails.add_pairings((0..4).map(pairing).collect());
        rails[0].on(RailEvent::Connected(now), STALL);
        rails
    }

    #[test]
    fn every_condition_meets_every_event() {
        use Condition::*;
        let (then, now) = (Instant::now(), Instant::now() + STALL);
        let events = [RailEvent::Dialled, RailEvent::Connected(now), RailEvent::Failed(now)];
        for (condition, expected) in [
            (Idle, [Dialling(false), Up(now), Down(now)]),
            (Dialling(false), [Dialling(false), Up(now), Down(now)]),
            (Dialling(true), [Dialling(true), Up(now), Down(now)]),
            (Up(then), [Up(then), Up(then), Down(now)]),
            (Down(then), [Dialling(true), Up(now), Down(now)]),
        ] {
            assert_eq!(events.map(|event| condition.after(event)), expected, "{condition:?}");
        }
    }

    #[test]
    fn further_rails_wait_for_a_need_and_spare_ones_for_an_outage() {
        let now = Instant::now();
        let mut rails = rails(now);
        assert_eq!([1, 2, 9].map(|wanted| rails.due(true, wanted, STALL, now)), [vec![], vec![1], vec![1, 2]]);
        rails[0].on(RailEvent::Failed(now), STALL);
        assert_eq!(rails.due(true, 1, STALL, now), [1, 2, 3]);
    }

    #[test]
    fn a_rail_that_flaps_is_left_alone_for_longer_until_it_is_steady() {
        let mut now = Instant::now();
        let mut rails = rails(now);
        rails[1].on(RailEvent::Connected(now), STALL);
        let pauses = [1, 1, 1, 1, 1, 1, 1, 1, 100, 1].map(|lasts| {
            now += STALL * lasts;
            rails[0].on(RailEvent::Failed(now), STALL);
            let pause = (0..100).find(|&stalls| rails.due(true, 1, STALL, now + STALL * stalls) == [0]).unwrap();
            now += STALL * pause;
            rails[0].on(RailEvent::Connected(now), STALL);
            pause
        });
        assert_eq!(pauses, [1, 2, 4, 8, 16, 32, 64, 64, 1, 2]);
    }
}
