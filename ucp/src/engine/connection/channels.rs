//! All of a worker's channels, and the lists of those that need attention.

use std::ops::{Index, IndexMut};

use super::channel::Channel;
use super::credit::cost;
use super::pacing::PacingEvent;
use super::path::{Interfaces, Path};
use super::states::Usage;
use crate::ids::ChannelId;
use crate::table::{IdSet, Table};
use crate::wire::Control;

#[derive(Default)]
pub struct Channels {
    table: Table<ChannelId, Channel>,
    /// Those that have something to send, and whether any has not been tried since it got it.
    sending: IdSet<ChannelId>,
    untried: bool,
    /// Those that are closing, or that may be retired or merged once they are quiet.
    under_review: IdSet<ChannelId>,
    /// Paths to close, in good order or not.
    discarded: Vec<(Path, bool)>,
}

impl Channels {
    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub(super) fn insert(&mut self, channel: Channel) -> ChannelId {
        self.table.insert(channel)
    }

    pub(super) fn remove(&mut self, id: ChannelId) -> Channel {
        self.sending.remove(id);
        self.under_review.remove(id);
        self.table.remove(id)
    }

    #[inline]
    pub fn get(&self, id: impl Into<Option<ChannelId>>) -> Option<&Channel> {
        self.table.get(id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: impl Into<Option<ChannelId>>) -> Option<&mut Channel> {
        self.table.get_mut(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ChannelId, &Channel)> {
        self.table.iter()
    }

    pub fn schedule_send(&mut self, id: ChannelId) {
        self.untried = true;
        self.sending.insert(id);
    }

    /// Has a channel tried again in each round. Its transport wakes a sleeper when there is room.
    pub fn await_room(&mut self, id: ChannelId) {
        self.sending.insert(id);
    }

    pub fn unschedule(&mut self, id: ChannelId) {
        self.sending.remove(id);
    }

    #[inline]
    pub fn sending(&self) -> &[ChannelId] {
        self.sending.members()
    }

    /// Notes that each channel in `sending` is about to have its turn.
    pub fn begin_turns(&mut self) {
        self.untried = false;
    }

    /// Whether a channel has something to send for which no transport would wake a sleeper.
    #[inline]
    pub fn has_untried(&self) -> bool {
        self.untried && !self.sending().is_empty()
    }

    /// Queues a control frame.
    pub fn notify(&mut self, id: ChannelId, frame: Control) {
        self[id].push_control(frame);
        self.schedule_send(id);
    }

    /// [`notify`](Self::notify), and sends it now if there is room.
    #[inline]
    pub fn notify_now(&mut self, interfaces: &mut Interfaces, id: ChannelId, frame: Control) {
        if !self.try_notify(interfaces, id, frame) {
            self.notify(id, frame);
            let interface = &mut interfaces[self[id].path().transport];
            _ = self[id].send_control(interface, &mut 0);
        }
    }

    /// Sends a control frame if a ring takes it at once, and otherwise does nothing.
    #[inline]
    pub fn try_notify(&mut self, interfaces: &mut Interfaces, id: ChannelId, frame: Control) -> bool {
        let channel = &mut self[id];
        !channel.has_control() && channel.control_in_ring(&mut interfaces[channel.path().transport], frame)
    }

    pub fn ask_for_credit(&mut self, id: ChannelId, len: usize) {
        if self[id].credit().begin_asking() {
            self.notify(id, Control::Want { bytes: cost(len) as u64 });
        }
    }

    /// Whether an active message may go now. If it begins a second window, a round of progress becomes due.
    pub fn admit_active(&mut self, id: ChannelId) -> bool {
        if !self[id].pacing().has_room() {
            self[id].pacing().on(PacingEvent::WindowSent);
            self.review(id);
        }
        self[id].pacing().has_room()
    }

    /// [`admit_active`](Self::admit_active), for a send with no request. Its caller may retry without progress, so it is
    /// held to rounds only by a peer that has said `Pause` before.
    pub fn admit_immediate(&mut self, id: ChannelId) -> bool {
        if !self[id].pacing().has_room() && !self[id].pacing().was_paused() {
            self[id].pacing().on(PacingEvent::Round);
        }
        self.admit_active(id)
    }

    /// Opens the windows that waited for a round of progress, and counts them.
    pub fn note_round(&mut self) -> usize {
        let due = Vec::from_iter(self.under_review().iter().copied().filter(|&id| self[id].is_round_due()));
        due.iter().for_each(|&id| self.on_pacing(id, PacingEvent::Round));
        due.len()
    }

    pub fn on_pacing(&mut self, id: ChannelId, event: PacingEvent) {
        self[id].pacing().on(event);
        self.schedule_send(id);
    }

    /// The peer has no more use for a channel.
    pub fn on_released(&mut self, id: ChannelId, how: Usage) {
        self[id].on_peer_usage(how);
        self.review(id);
    }

    pub fn review(&mut self, id: ChannelId) {
        self.under_review.insert(id);
    }

    pub fn end_review(&mut self, id: ChannelId) {
        self.under_review.remove(id);
    }

    #[inline]
    pub fn under_review(&self) -> &[ChannelId] {
        self.under_review.members()
    }

    pub fn discard(&mut self, path: Path, orderly: bool) {
        self.discarded.push((path, orderly));
    }

    #[inline]
    pub fn discarded(&self) -> usize {
        self.discarded.len()
    }

    pub fn close_discarded(&mut self, interfaces: &mut Interfaces) {
        for (path, orderly) in self.discarded.drain(..) {
            let interface = &mut interfaces[path.transport];
            _ = if orderly { interface.close(path.endpoint) } else { interface.abort(path.endpoint) };
        }
    }

    pub(super) fn check_invariants(&self) {
        let mut listed = self.sending().iter().chain(self.under_review());
        assert!(listed.all(|&id| self.get(id).is_some()), "a channel is listed after its end");
    }
}

impl Index<ChannelId> for Channels {
    type Output = Channel;

    #[inline]
    fn index(&self, id: ChannelId) -> &Channel {
        &self.table[id]
    }
}

impl IndexMut<ChannelId> for Channels {
    #[inline]
    fn index_mut(&mut self, id: ChannelId) -> &mut Channel {
        &mut self.table[id]
    }
}
