//! A round of progress, and arming between rounds.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use ucs::Error;

use super::{FLUSH_ALL, Operations};
use crate::attributes::Transport;
use crate::interface::one_sided::{Outcome, Target};
use crate::interface::wakeup::Arming;
use crate::limits;
use crate::transport::{Frame, Notice, frame_id};
use crate::types::{Endpoint, Event, Reply, Token};

/// A round that has served this many bytes has probably left more.
const BUSY_ROUND: usize = 16 * 1024;
/// What a frame counts besides its data, so that a full turn of short ones makes a busy round.
const FRAME_COST: usize = 1024;
/// So many rounds in a row that serve nothing show that all is served. One may have read only a part of a frame.
const IDLE_ROUNDS: usize = 3;

impl Operations {
    /// Receives, retries stalled sends and transmits. Gives the count of things done.
    #[inline(always)]
    pub(in crate::interface) fn run(&mut self, handler: &mut impl FnMut(&mut Operations, Event<'_>)) -> usize {
        let count = self.round(handler);
        if self.served == 0 { count } else { count + self.serve_the_rest(handler) }
    }

    /// Makes more rounds while puts and gets keep arriving, since the owner of a region may call rarely.
    #[inline(never)]
    fn serve_the_rest(&mut self, mut handler: &mut dyn FnMut(&mut Operations, Event<'_>)) -> usize {
        // A simulation must not depend on the clock.
        if std::mem::take(&mut self.served) < BUSY_ROUND || self.attributes.transport == Transport::Sim {
            return 0;
        }
        let (began, mut count, mut idle) = (Instant::now(), 0, 0);
        while idle < IDLE_ROUNDS && began.elapsed() < limits::SERVING_TIME {
            count += self.round(&mut handler);
            idle = if std::mem::take(&mut self.served) == 0 { idle + 1 } else { 0 };
        }
        count
    }

    #[inline(always)]
    fn round(&mut self, handler: &mut impl FnMut(&mut Operations, Event<'_>)) -> usize {
        let mut count = 0;
        self.backend.poll();
        if self.backend.has_notices() {
            count += self.deliver_notices(handler);
        }
        while let Some(frame) = self.backend.next_frame() {
            // SAFETY: the driver is next asked for frames only above.
            count += unsafe { self.deliver(frame, handler) };
        }
        if self.connections.has_retries() {
            count += self.retry_stalled();
        }
        self.backend.end_round();
        if self.backend.has_notices() {
            count += self.deliver_notices(handler);
        }
        count
    }

    /// Deals with a frame, and counts it unless it has to wait.
    ///
    /// # Safety
    /// The driver has just given it, and its turn has not been ended.
    #[inline(always)]
    pub(super) unsafe fn deliver(
        &mut self,
        Frame { link, id, bytes }: Frame,
        handler: &mut impl FnMut(&mut Operations, Event<'_>),
    ) -> usize {
        // SAFETY: the driver keeps the bytes until it is next asked for frames, or their turn is ended. The handler can
        // do neither in safe code, nor replace the driver.
        let bytes = unsafe { bytes.as_ref() };
        let Some(endpoint) = self.connections.live(link) else { return 1 };
        if id < limits::AM_IDS {
            handler(self, Event::Message { endpoint, id, bytes });
        } else if matches!(id, frame_id::ANSWER | frame_id::REFUSAL) {
            self.deliver_answer(endpoint, id, bytes, handler);
        } else {
            return self.serve(endpoint, id, bytes);
        }
        1
    }

    #[inline(never)]
    fn deliver_answer(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        bytes: &[u8],
        handler: &mut impl FnMut(&mut Operations, Event<'_>),
    ) {
        let ended = self.initiator(endpoint.link).on_answer(id, bytes);
        self.connections.refresh(endpoint.link);
        match ended {
            Ok((Token::IGNORED, _)) => {}
            Ok((token, result)) => handler(self, Event::Completed { token, result }),
            Err(violation) => self.end_connection(endpoint, violation),
        }
    }

    #[inline(never)]
    fn serve(&mut self, endpoint: Endpoint, id: u8, bytes: &[u8]) -> usize {
        let cost = FRAME_COST + if id == frame_id::GET { Target::asked_for(bytes) } else { bytes.len() };
        let answers = self.connections.at(endpoint.link).answers();
        let mut target = Target::new(&mut self.backend, endpoint.link, answers);
        match target.serve(self.domain.table(), self.attributes.rma.bcopy, id, bytes) {
            Ok(Outcome::PutBack) => return 0,
            Ok(Outcome::Passed) if answers.has_queued() => self.connections.refresh(endpoint.link),
            Ok(Outcome::Passed) => {}
            Err(error) => self.end_connection(endpoint, error),
        }
        self.served += cost;
        1
    }

    /// Fails a connection, and queues the event that follows those of its operations.
    #[cold]
    fn end_connection(&mut self, endpoint: Endpoint, error: Error) {
        self.fail(endpoint.link, error.clone());
        self.backend.notify(Notice::Failed(endpoint, error));
    }

    #[inline(never)]
    fn deliver_notices(&mut self, handler: &mut impl FnMut(&mut Operations, Event<'_>)) -> usize {
        let mut count = 0;
        while let Some(notice) = self.backend.next_notice() {
            count += usize::from(!matches!(notice, Notice::Watched(_) | Notice::Partial(_)));
            match notice {
                Notice::Watched(link) => self.connections.refresh(link),
                Notice::Partial(link) => {
                    if let Some(endpoint) = self.connections.live(link) {
                        handler(self, Event::Partial { endpoint });
                    }
                }
                Notice::Recalled(endpoint, id, bytes) => {
                    // What would block may go now, though no room has come.
                    self.backend.wakeup().add_news();
                    if self.connections.live(endpoint.link) == Some(endpoint) {
                        self.deliver_answer(endpoint, id, &bytes, handler);
                    }
                }
                Notice::Completed(Token::IGNORED, _) => {}
                Notice::Completed(FLUSH_ALL, _) => self.draining = self.draining.saturating_sub(1),
                Notice::Completed(token, result) => {
                    handler(self, Event::Completed { token, result: result.map(|()| Reply::None) })
                }
                Notice::Read(Token::IGNORED, _) | Notice::Fetched(Token::IGNORED, _) => {}
                Notice::Read(token, bytes) => {
                    handler(self, Event::Completed { token, result: Ok(Reply::Data(&bytes)) });
                    self.backend.with_rdma(|device| {
                        device.recycle(bytes);
                        None::<()>
                    });
                }
                Notice::Fetched(token, value) => {
                    handler(self, Event::Completed { token, result: Ok(Reply::Value(value)) })
                }
                Notice::Accepted { link, peer, domain, introduction } => {
                    let endpoint = self.connections.add(link, domain);
                    handler(self, Event::Accepted { endpoint, peer, introduction: &introduction });
                }
                Notice::Ended(link, _) if self.backend.is_stale(link) => {}
                Notice::Ended(link, error) => {
                    if let Some(endpoint) = self.connections.live(link) {
                        self.end_connection(endpoint, error);
                    }
                }
                Notice::Failed(endpoint, error) => {
                    if self.connections.find(endpoint).is_ok() {
                        handler(self, Event::Ended { endpoint, error });
                    }
                }
            }
        }
        count
    }

    /// Retries answers and pending sends, and counts those that went.
    #[inline(never)]
    fn retry_stalled(&mut self) -> usize {
        let mut sent = 0;
        for _ in 0..self.connections.begin_retries() {
            let Some(endpoint @ Endpoint { link, .. }) = self.connections.next_stalled() else { break };
            sent += Target::new(&mut self.backend, link, self.connections.at(link).answers()).send_queued();
            while let Some(mut send) = self.connections.next_pending(endpoint) {
                let is_blocked = send(self).is_err_and(|error| error.would_block());
                // The send may have closed its endpoint.
                if self.connections.find(endpoint).is_err() {
                    break;
                }
                if is_blocked {
                    self.connections.add_blocked(link, send);
                    break;
                }
                sent += 1;
            }
            self.attach().watch_target(link, true);
            self.connections.end_retry(link);
        }
        sent
    }

    #[inline]
    pub(in crate::interface) fn has_arming(&mut self) -> bool {
        !self.backend.wakeup().is_off()
    }

    /// Sets the arming aside, so that the calls of a round need not each renew it.
    pub(in crate::interface) fn suspend_arming(&mut self) -> Arming {
        self.backend.wakeup().replace(Arming::Off)
    }

    /// Makes a suspended arming good again.
    pub(in crate::interface) fn resume_arming(&mut self, arming: Arming) {
        self.backend.wakeup().replace(arming);
        if self.connections.has_untried() || self.connections.is_watching() {
            self.backend.wake_sleeper()
        } else {
            self.backend.keep_armed()
        }
    }

    /// Arms, unless there is something to do here or for the caller.
    pub(in crate::interface) fn arm(&mut self, mut caller_is_idle: bool) -> bool {
        // Nobody would watch a target while we sleep.
        for at in 0..self.connections.stalled().len() {
            let link = self.connections.stalled()[at];
            caller_is_idle &= !self.attach().watch_target(link, false);
        }
        self.backend.arm(caller_is_idle && !self.connections.has_untried())
    }

    #[inline]
    pub(in crate::interface) fn end_arming(&mut self) {
        self.backend.wakeup().end();
    }

    pub(in crate::interface) fn has_work(&mut self) -> bool {
        self.connections.has_untried() || self.backend.is_ready()
    }

    pub(in crate::interface) fn wakeup_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.backend.descriptor()
    }
}
