//! What arrives, sorted to where it is dealt with.

use ucs::Result;
use uct::{Event, Reply};

use super::credit::cost;
use super::link::Link;
use super::slots::Op;
use super::{NONE, State};
use crate::matching::Label;
use crate::wire::{self, Control, malformed};
use crate::{Protocol, Traffic};

impl State {
    #[inline(always)]
    fn link_of(&self, lane: usize, wire: uct::Endpoint) -> u32 {
        self.lanes.get(lane).and_then(|lane| lane.links.get(wire.index())).copied().unwrap_or(NONE)
    }

    /// Takes the whole messages at the head of a ring. Any that needs more care is left for `on_event`.
    #[inline(always)]
    pub(super) fn on_run(&mut self, lane: usize, wire: uct::Endpoint, mut run: uct::raw::Run<'_>) {
        let index = self.link_of(lane, wire);
        // Or each active message would first be tried, twice, as an awaited tagged one.
        self.posted.likely = NONE;
        let took_any = match run.first() {
            (wire::TAG, true) if self.posted.are_in_line() => self.deliver_expected::<true>(index, &mut run),
            (wire::TAG, _) => self.deliver_expected::<false>(index, &mut run),
            (wire::AM, true) => self.queue_short_messages(index, &mut run),
            (wire::AM, false) => false,
            _ => return,
        };
        if !took_any {
            self.on_mixed_run(lane, index, &mut run);
        }
    }

    #[inline(never)]
    fn on_mixed_run(&mut self, lane: usize, index: u32, run: &mut uct::raw::Run<'_>) {
        let link = self.links.get(index as usize).filter(|link| !link.twin.reports);
        let Some(&Link { source, source_id, ref credit, .. }) = link else { return };
        let (allowance, mut spent, mut received) = (credit.allowance(), 0, Traffic::default());
        run.take_while(
            #[inline(always)]
            |id, bytes| {
                let Some((&key, rest)) = bytes.split_first_chunk() else { return false };
                let (key, due) = (u64::from_le_bytes(key), spent + cost(rest.len()));
                if id == wire::TAG && due <= allowance {
                    spent = due;
                    received.add(rest.len());
                    self.on_tagged(source, Label { tag: key, source: source_id }, rest);
                    return true;
                }
                id == wire::AM && self.on_active_message(source, key, rest).map(|len| received.add(len)).is_some()
            },
        );
        self.link(index).credit.spend(spent);
        self.lanes[lane].stats.received.merge(received);
    }

    /// A tagged or active message in one frame.
    #[inline(always)]
    fn on_whole(&mut self, lane: usize, link: u32, id: u8, key: u64, rest: &[u8]) -> Result<()> {
        let Link { source, source_id, .. } = *self.link(link);
        let len = if id == wire::TAG {
            self.charge(link, rest.len())?;
            self.on_tagged(source, Label { tag: key, source: source_id }, rest);
            rest.len()
        } else {
            self.on_active_message(source, key, rest).ok_or_else(malformed)?
        };
        self.lanes[lane].stats.received.add(len);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn on_event(&mut self, lane: usize, transport: &mut uct::Operations, event: Event<'_>) {
        let (endpoint, id, bytes) = match event {
            Event::Message { endpoint, id, bytes } => (endpoint, id, bytes),
            Event::Completed { token, result: Ok(Reply::None) } => return self.on_sent(token.0),
            _ => return self.on_other_event(lane, transport, event),
        };
        // It owns nothing, and left to the unwinder it would be built on the stack.
        std::mem::forget(event);
        let link = self.link_of(lane, endpoint);
        if link == NONE {
            return;
        }
        if self.link(link).twin.reports {
            self.report_arrival(link);
        }
        let result = match (id, bytes.split_first_chunk()) {
            (wire::TAG | wire::AM, Some((key, rest))) => self.on_whole(lane, link, id, u64::from_le_bytes(*key), rest),
            _ => self.on_other_message(transport, link, id, bytes),
        };
        if let Err(violation) = result {
            self.drop_link(transport, link, violation);
        }
    }

    #[inline(never)]
    fn on_other_message(&mut self, transport: &mut uct::Operations, link: u32, id: u8, bytes: &[u8]) -> Result<()> {
        match id {
            wire::START => return self.on_start(link, bytes),
            wire::DATA => return self.on_data(link, bytes),
            wire::STREAM => return self.on_stream(link, bytes),
            wire::KEY => return self.on_key(transport, link, bytes),
            _ => {}
        }
        let note = Control::unpack(id, bytes).ok_or_else(malformed)?;
        if let Control::Welcome | Control::Moved = note {
            let sockets = transport.socket_addresses(self.link(link).wire);
            self.on_sockets(link, sockets);
        }
        match note {
            Control::Pull { id, len } => self.on_pull(link, id, len as usize)?,
            Control::Lend { id } => self.on_lend(link, id)?,
            Control::Done { id } => self.on_done(link, id, Protocol::Pipeline),
            Control::Taken { id, mapped } => {
                self.on_done(link, id, if mapped { Protocol::Mapped } else { Protocol::Pull })
            }
            Control::Cancel { id } => self.on_cancel(transport, link, id),
            Control::Grant { bytes } => self.on_grant(link, bytes as usize),
            Control::Want { bytes } => self.on_want(link, bytes as usize),
            Control::Deny => self.on_deny(link),
            Control::StreamGrant { bytes } => self.on_stream_grant(link, bytes as usize),
            Control::StreamEnd => self.on_stream_end(link),
            Control::Release { stays } => self.on_release(link, stays),
            Control::Heard { serial, frames } => self.on_heard(link, serial, frames),
            Control::Joined { serial } => self.on_joined(link, serial),
            Control::Welcome => self.on_welcome(link),
            Control::Moved => self.on_moved(link),
        }
        Ok(())
    }

    #[inline(never)]
    fn on_other_event(&mut self, lane: usize, transport: &mut uct::Operations, event: Event<'_>) {
        match event {
            Event::Completed { token, result } => self.on_completed(token.0, result),
            Event::Accepted { endpoint, peer, introduction } => match *introduction {
                [wire::VERSION, a, b, c, d] if peer != 0 => {
                    let peer = self.peer_with_id(peer);
                    let link = self.add_link(peer, lane, endpoint, true);
                    self.peers[peer as usize].stream.reopen(link);
                    self.on_accepted(link, u32::from_le_bytes([a, b, c, d]));
                }
                [wire::VERSION, ref cookie @ ..] if self.on_call_back(lane, endpoint, cookie) => {}
                // A client may have closed before its server called back.
                _ => self.discarded.push((lane, endpoint, introduction.first() == Some(&wire::VERSION))),
            },
            Event::Ended { endpoint, error } => match self.link_of(lane, endpoint) {
                NONE => {}
                link if self.awaits_call_back(link) => {}
                // After a violation the transport still has offers of buffers that are about to be freed.
                link if error.kind() != ucs::ErrorKind::PeerFailed => self.drop_link(transport, link, error),
                link => self.on_failed(link, error),
            },
            _ => {}
        }
    }

    #[cold]
    fn drop_link(&mut self, transport: &mut uct::Operations, link: u32, error: ucs::Error) {
        // The transport goes first: it withdraws the offers of buffers that are about to be freed.
        _ = transport.abort(self.link(link).wire);
        self.end_link(link, error);
    }

    /// [`on_completed`](Self::on_completed), made short for each send of a batch.
    #[inline(always)]
    fn on_sent(&mut self, id: u64) {
        match self.slots.get(id) {
            Some(slot) if matches!(slot.op, Op::Awaiting) && !slot.is_awaited() => {
                (slot.op, slot.outcome.result) = (Op::Finished, Ok(()));
                self.leave_link(id);
                self.slots.any_finished = true;
            }
            _ => self.on_completed(id, Ok(Reply::None)),
        }
    }

    /// A transport has finished something for a request, which may have timed out since.
    #[inline(never)]
    fn on_completed(&mut self, id: u64, result: Result<Reply<'_>>) {
        let Some(slot) = self.slots.get(id) else { return };
        match slot.op {
            Op::Awaiting => {
                let result = result.and_then(|reply| match reply {
                    Reply::Data(bytes) => slot.outcome.buffer.write(0, bytes.into()),
                    Reply::Value(value) => {
                        slot.outcome.value = value;
                        Ok(())
                    }
                    _ => Ok(()),
                });
                self.finish(id, result);
            }
            Op::Send(_) => self.on_written(id, result.map(drop)),
            Op::Receiving(entry) => self.on_read(entry, result.map(drop)),
            Op::Orphaned(_) => self.finish(id, Ok(())),
            Op::Transfer(_) => self.on_transferred(id, result),
            Op::Close(link) => self.on_close_step(link, result.map(drop)),
            _ => {}
        }
    }
}
