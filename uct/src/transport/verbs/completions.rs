//! What progress does with completions and with the async thread's events, and how links end.

use std::ptr::NonNull;

use ucs::{Error, ErrorKind, error};

use super::abi::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR, ibv_wc};
use super::buffers::Buffer;
use super::queue_pair::{completion_error, immediate};
use super::receive::LEAST_WINDOW;
use super::send::REQUEST;
use super::wire::ConnectionName;
use super::{AsyncEvent, GOODBYE, GRANT, LOAN_KEYS, Link, Verbs};
use crate::transport::{Frame, Notice, Notices};

/// A frame that has not been handed on.
pub(super) struct Arrival {
    link: u32,
    id: u8,
    len: usize,
    buffer: Buffer,
}

impl Verbs {
    pub(super) fn poll_dry(&mut self) {
        while self.shared.queues.poll(&mut self.completions) {}
    }

    fn named(&mut self, name: ConnectionName) -> Option<(u32, &mut Link)> {
        let number = *self.numbers.get(&name.queue_pair)?;
        Some((number, self.links.get(number).filter(|link| link.line.wire.name == name)?))
    }

    #[cold]
    pub(super) fn handle_events(&mut self, events: Vec<AsyncEvent>, notices: &mut Notices) {
        for item in events {
            match item {
                AsyncEvent::Called(line, peer, caller) => {
                    let (link, introduction) = (self.add_link(line, peer), caller.introduction);
                    notices.push_back(Notice::Accepted { link, peer: caller.id, domain: caller.domain, introduction });
                }
                AsyncEvent::Ready(name, window) => {
                    if let Some((_, link)) = self.named(name) {
                        link.out.add_credit(window.saturating_sub(LEAST_WINDOW));
                        self.resources.note_room();
                    }
                }
                AsyncEvent::Gone(name, goodbye, error) => {
                    // Its last frames came before it went.
                    self.poll_dry();
                    if let Some((number, link)) = self.named(name) {
                        link.goodbye = goodbye.or(link.goodbye);
                        self.schedule_end(number, error);
                    }
                }
                AsyncEvent::RailAnswered(name, answer) => {
                    if let Some((number, _)) = self.named(name) {
                        self.on_rail_answered(number, answer);
                    }
                }
                AsyncEvent::PortBroken(port, error) => self.on_port_broken(port, &error),
                AsyncEvent::Broken(pair, error) => {
                    // As above: what arrived before the failure is handed on.
                    self.poll_dry();
                    let affected = self.numbers.iter().filter(|(own, _)| pair.is_none_or(|pair| pair == **own));
                    for number in affected.map(|(_, number)| *number).collect::<Vec<_>>() {
                        self.schedule_end(number, error.clone());
                    }
                }
            }
        }
    }

    /// Marks a link to end once the frames that have arrived are handed on.
    #[cold]
    pub(super) fn schedule_end(&mut self, number: u32, error: Error) {
        if let Some(link) = self.links.get(number).filter(|_| !self.ending.contains(&number)) {
            link.failure.get_or_insert(error);
            self.ending.push(number);
        }
    }

    /// The link takes no more requests. It ends in a later round, which first reads all that has arrived.
    #[cold]
    pub(super) fn on_failed_post(&mut self, number: u32, error: &Error) {
        if let Some(link) = self.links.get(number).filter(|link| link.failure.is_none()) {
            link.failure = Some(error.clone());
            self.shared.inbox.post(AsyncEvent::Gone(link.line.wire.name, None, error.clone()));
        }
    }

    #[cold]
    pub(super) fn on_failed_request(&mut self, number: u32, completion: &ibv_wc, error: Error) {
        // The device knows the cause better than the side connection does. Flushed requests only follow it.
        let link = self.links.get(number).filter(|_| completion.status != IBV_WC_WR_FLUSH_ERR);
        if let Some(failure) = link.and_then(|link| link.failure.as_mut()) {
            *failure = error.clone();
        }
        self.schedule_end(number, error);
    }

    pub(super) fn read_completions(&mut self) {
        let mut completions = std::mem::take(&mut self.completions);
        completions.drain(..).for_each(|completion| self.on_completion(&completion));
        self.completions = completions;
    }

    #[inline]
    fn on_completion(&mut self, completion: &ibv_wc) {
        // SAFETY: any other id is a receive's, and each completion comes here once.
        let buffer = (completion.wr_id & REQUEST == 0).then(|| unsafe { Buffer::from_id(completion.wr_id) });
        let found = self.numbers.get(&completion.qp_num).and_then(|&number| Some((number, self.links.get(number)?)));
        let Some((number, link)) = found else { return self.used.extend(buffer) };
        if completion.status != IBV_WC_SUCCESS {
            self.used.extend(buffer);
            return self.on_failed_request(number, completion, completion_error(completion));
        }
        let Some(buffer) = buffer else {
            link.out.complete(&mut self.resources, completion.wr_id);
            if link.is_closed && link.out.is_idle() && !link.has_slices() {
                self.schedule_end(number, ErrorKind::PeerClosed.into());
            }
            return;
        };
        match immediate(completion).to_le_bytes() {
            [GRANT, count, ..] => {
                link.out.add_credit(count.into());
                self.resources.note_room();
            }
            // If both sides have closed, ours ends when its own requests have, or the peer has gone.
            _ if link.is_closed => {}
            [GOODBYE, ..] => self.schedule_end(number, ErrorKind::PeerClosed.into()),
            [id, ..] => {
                return self.arrivals.push_back(Arrival {
                    link: number,
                    id,
                    len: completion.byte_len as usize,
                    buffer,
                });
            }
        }
        self.used.push(buffer);
    }

    #[inline(never)]
    pub(super) fn next_arrival(&mut self, notices: &mut Notices) -> Option<Frame> {
        self.used.extend(self.in_use.take());
        while let Some(Arrival { link: number, id, len, mut buffer }) = self.arrivals.pop_front() {
            let Some(link) = self.links.get(number).filter(|link| link.line.lease.window().left() > 0) else {
                self.used.push(buffer);
                self.schedule_end(number, error!(Protocol, "the peer sent more than its credit allows"));
                continue;
            };
            link.line.lease.use_frame();
            link.received += len as u64;
            self.resources.count_copy(len);
            if link.line.lease.window().grant_is_due() {
                self.due.push(number);
            }
            if id == LOAN_KEYS {
                self.on_loan_keys(number, buffer.bytes(len));
                self.used.push(buffer);
                continue;
            }
            return Some(Frame { link: number, id, bytes: NonNull::from(self.in_use.insert(buffer).bytes(len)) });
        }
        self.repost();
        self.send_grants();
        while let Some(number) = self.ending.pop() {
            let Some(link) = self.links.get(number) else { continue };
            let (is_closed, mut error) = (link.is_closed, link.failure.take().unwrap_or(ErrorKind::PeerFailed.into()));
            if link.goodbye == Some(link.line.lease.window().used()) && error.kind() == ErrorKind::PeerFailed {
                error = ErrorKind::PeerClosed.into();
            }
            // The callee's frames and its goodbye may overtake its last set-up note, which another thread reads.
            let was_reached = error.kind() == ErrorKind::PeerClosed || link.line.lease.window().used() > 0;
            // Whatever else has ended the set-up, nothing was sent, so another transport may take over.
            if link.line.wire.abandon_set_up() && !was_reached {
                error = error!(Unreachable, "{}", error.cause());
            }
            if error.kind() != ErrorKind::PeerClosed {
                link.line.wire.report(&error);
            }
            self.destroy_link(number, &error, notices);
            if is_closed {
                self.links.release(number);
            } else {
                notices.push_back(Notice::Ended(number, error));
            }
        }
        None
    }

    pub(super) fn repost(&mut self) {
        if !self.used.is_empty()
            && let Err(error) = self.shared.receiver.post(&mut self.used)
        {
            self.shared.inbox.post(AsyncEvent::Broken(None, error));
        }
    }

    pub(super) fn discard_arrivals(&mut self, number: u32) {
        for _ in 0..self.arrivals.len() {
            match self.arrivals.pop_front() {
                Some(arrival) if arrival.link == number => self.used.push(arrival.buffer),
                other => self.arrivals.extend(other),
            }
        }
    }

    /// Destroys a link's queue pairs, and only then ends its operations. Its number stays taken.
    #[cold]
    pub(super) fn destroy_link(&mut self, number: u32, error: &Error, notices: &mut Notices) {
        let Some(Link { line, mut out, striping, .. }) = self.links.end(number) else { return };
        let pair = line.pair.number;
        self.numbers.remove(&pair);
        if line.has_posted_all() {
            out.on_posted(&mut self.resources);
        }
        line.pair.halt();
        // Some drivers erase a destroyed queue pair's completions, and their buffers would be lost. Others keep them.
        self.poll_dry();
        drop(line);
        self.poll_dry();
        for completion in self.completions.extract_if(.., |completion| completion.qp_num == pair) {
            if completion.wr_id & REQUEST == 0 {
                // SAFETY: as in `on_completion`, which will not see this one.
                self.used.push(unsafe { Buffer::from_id(completion.wr_id) });
            } else if completion.status == IBV_WC_SUCCESS {
                out.complete(&mut self.resources, completion.wr_id);
            }
        }
        if let Some(striping) = striping {
            striping.destroy(&mut self.rail_queues, &mut self.resources, error);
        }
        out.fail(&mut self.resources, error);
        self.discard_arrivals(number);
        for list in [&mut self.ending, &mut self.sending, &mut self.due] {
            list.retain(|&other| other != number);
        }
        self.resources.take_reports(notices);
    }
}
