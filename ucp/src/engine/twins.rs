//! Peers that connect to each other at once get two links, each used one way. They settle on one, since a
//! dialogue on one link shares its cache lines, or its packets with the acknowledgements.
//!
//! The worker with the lower id keeps its link, and says on it how many frames the other link has brought.
//! If that is all of them, the other worker can move over without any being overtaken.

use super::link::Link;
use super::{NONE, State};
use crate::limits::STREAM_WINDOW;
use crate::wire::Control;

/// The first frames are each reported, and then those whose number is a power of two, up to the last.
const EACH_REPORTED: u64 = 16;
const LAST_REPORTED: u64 = 4096;

#[derive(Default)]
pub(super) struct Twin {
    /// The number that the link's dialler gave it.
    pub serial: u32,
    pub dialled_here: bool,
    /// The frames that we have sent on it, but for those of one-sided operations.
    pub sent: u64,
    /// An operation has timed out on it, and may be under way though nothing counts it.
    pub is_pinned: bool,
    /// Its dialler has moved to the other link.
    pub is_given_up: bool,
    /// While true, arrivals are counted in `heard`, and take no fast path.
    pub reports: bool,
    heard: u64,
}

impl Link {
    fn is_in_service(&self) -> bool {
        self.closing.is_none() && self.in_doubt.is_none() && !self.released_here && !self.released_there
    }
}

impl State {
    /// The link that we have dialled and send on, if it is not `index` but could replace it.
    fn twin_of(&self, index: u32) -> Option<u32> {
        let link = &self.links[index as usize];
        let tx = self.peers[link.peer as usize].tx;
        let other = self.links.get(tx as usize).filter(|_| tx != NONE && tx != index)?;
        (other.twin.dialled_here && other.lane == link.lane && other.is_in_service() && link.is_in_service())
            .then_some(tx)
    }

    pub(super) fn on_accepted(&mut self, index: u32, serial: u32) {
        let reports = self.id < self.link(index).source_id && self.twin_of(index).is_some();
        self.link(index).twin = Twin { serial, reports, ..Twin::default() };
    }

    /// A frame has come on a link that reports.
    #[cold]
    pub(super) fn report_arrival(&mut self, index: u32) {
        let (kept, twin) = (self.twin_of(index), &mut self.link(index).twin);
        twin.heard += 1;
        twin.reports = kept.is_some() && twin.heard < LAST_REPORTED;
        let note = Control::Heard { serial: twin.serial.into(), frames: twin.heard };
        if let Some(kept) = kept.filter(|_| twin.heard <= EACH_REPORTED || twin.heard.is_power_of_two()) {
            self.link(kept).control.retain(|note| !matches!(note, Control::Heard { .. }));
            self.notify(kept, note);
        }
    }

    pub(super) fn on_heard(&mut self, index: u32, serial: u64, frames: u64) {
        let Some(old) = self.twin_of(index) else { return };
        let link = &mut self.links[old as usize];
        let peer = &mut self.peers[link.peer as usize];
        let is_spent = link.is_quiet() && link.queue.is_empty() && !link.unflushed && !link.twin.is_pinned;
        // Or the stream would have the windows of both.
        let is_spent = is_spent && link.stream_credit == STREAM_WINDOW;
        if is_spent && !peer.was_left && (u64::from(link.twin.serial), link.twin.sent) == (serial, frames) {
            (link.released_here, link.twin.is_given_up, peer.tx) = (true, true, index);
            // On the new link it must precede our leave, and on the old one it outlives the new.
            [index, old].into_iter().for_each(|link| self.notify(link, Control::Joined { serial }));
        }
    }

    pub(super) fn on_joined(&mut self, index: u32, serial: u64) {
        let peer = &mut self.peers[self.links[index as usize].peer as usize];
        let is_meant = |twin: &Twin| !twin.dialled_here && u64::from(twin.serial) == serial;
        let Some(&old) = peer.links.iter().find(|&&link| is_meant(&self.links[link as usize].twin)) else { return };
        peer.stream.link.take_if(|newest| *newest == old);
        let is_in_use = peer.tx == old;
        self.link(old).twin.is_given_up = true;
        // If we have sent on it since, later messages must not overtake those. It then goes with the peer's leave.
        if !is_in_use {
            self.retire(old);
        }
    }
}
