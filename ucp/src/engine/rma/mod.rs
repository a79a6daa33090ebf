//! Put, get, atomics, flush and fence, when they have to queue or take several steps.

mod batch;
mod burst;
mod direct;
mod route;
#[allow(unsafe_code)]
mod transfer;

use std::time::Instant;

use ucs::{Error, Result};
use uct::limits::ATTACHED_CALL;
use uct::{Atomic, RemoteKey, Reply, Status};

pub use self::batch::Batch;
pub use self::burst::{Burst, Single};
pub use self::direct::{Direct, Issued};
use self::transfer::BLOCKS_PER_STEP;
pub use self::transfer::{Direction, Transfer};
use super::connection::{Connections, Queue, Step, Way, Ways};
use super::request::{Op, Requests};
use crate::ids::{ChannelId, RequestId, RmaId};
use crate::table::Table;

pub enum Queued {
    Transfer(Transfer),
    Single(Single),
    Atomic { atomic: Atomic, key: RemoteKey, offset: u64, fetches: bool },
}

/// A batch whose blocks have been moved. Its request is to become the send of this active message.
pub struct Notification {
    pub request: RequestId,
    pub id: u32,
    pub header: Vec<u8>,
}

pub struct Rma {
    operations: Table<RmaId, (RequestId, Queued)>,
    burst: Burst,
    /// Only a pull that finds its data in our cache is so much faster.
    long_gets: Ways<135>,
    /// The last of those that went by message and is timed, with the way that was tried, and when.
    timed_get: Option<(RequestId, Way, Instant)>,
    now: fn() -> Instant,
}

impl Rma {
    pub fn new(now: fn() -> Instant) -> Self {
        let (operations, long_gets, timed_get) = Default::default();
        Self { operations, burst: Burst::new(now), long_gets, timed_get, now }
    }

    /// Makes a request a one-sided operation, which its channel is to queue.
    pub fn begin(&mut self, requests: &mut Requests, request: RequestId, operation: Queued) {
        requests[request].set_op(Op::Rma(self.operations.insert((request, operation))));
    }

    #[inline]
    pub fn burst(&mut self) -> &mut Burst {
        &mut self.burst
    }

    /// The operation of a request, if that is a single block.
    pub fn single(&self, requests: &Requests, request: RequestId) -> Option<(RmaId, &Single)> {
        let Some(Op::Rma(id)) = requests.pending(request) else { return None };
        if let Queued::Single(single) = &self.operations[id].1 { Some((id, single)) } else { None }
    }

    pub fn has_begun(&self, id: RmaId) -> bool {
        matches!(&self.operations[id].1, Queued::Transfer(transfer) if transfer.has_begun())
    }

    /// Whether it changes the target's memory.
    pub fn writes(&self, id: RmaId) -> bool {
        match &self.operations[id].1 {
            Queued::Transfer(transfer) => transfer.direction() != Direction::Get,
            Queued::Single(single) => single.direction() != Direction::Get,
            Queued::Atomic { .. } => true,
        }
    }

    /// Whether a device may be working on its buffer.
    pub fn is_in_place(&self, id: RmaId) -> bool {
        matches!(&self.operations[id].1, Queued::Transfer(transfer) if transfer.is_in_place())
    }

    /// Ends an operation with `error`: now, or when the device has finished with its buffer.
    pub fn fail(&mut self, requests: &mut Requests, id: RmaId, error: Error) {
        match &mut self.operations[id].1 {
            Queued::Transfer(transfer) if transfer.is_in_place() => transfer.fail(error),
            _ => self.finish(requests, id, Err(error)),
        }
    }

    /// Ends an operation on whose buffer no device works any more.
    pub fn finish(&mut self, requests: &mut Requests, id: RmaId, result: Result<()>) {
        requests.finish(self.operations.remove(id).0, result);
    }

    /// Moves the operation at the head of a channel's queue on by one call of the transport.
    pub fn step(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        interface: &mut uct::Operations,
        channel: ChannelId,
        request: RequestId,
    ) -> Result<(Step, Option<Notification>)> {
        let (token, op) = (request.token(), requests[request].op());
        let (_, status) = match op {
            Op::Rma(id) => match &mut self.operations[id].1 {
                Queued::Transfer(transfer) => {
                    let channel = &mut net.channels[channel];
                    let stats = net.transports[channel.path().transport].counters();
                    let stepped = transfer.step(channel, interface, stats, requests[request].buffer(), token);
                    stepped.inspect_err(|error| transfer.direction().on_refused(channel, error))?;
                    return Ok(if transfer.is_issuing() {
                        (Step::Again, None)
                    } else {
                        (Step::Next, self.end_if_done(requests, id))
                    });
                }
                Queued::Single(_) => return Ok((self.copy_singles(requests, net, interface, channel, request)?, None)),
                &mut Queued::Atomic { atomic, ref key, offset, fetches } => {
                    let direct = Direct::at_head(net, interface, channel);
                    let issued = if fetches {
                        direct.fetch(atomic, key, offset, token)
                    } else {
                        direct.post(atomic, key, offset, Some(token))
                    };
                    issued.inspect(|_| drop(self.operations.remove(id)))?
                }
            },
            Op::Flush => Direct::at_head(net, interface, channel).flush(token)?,
            _ => Direct::at_head(net, interface, channel).fence()?,
        };
        requests[request].set_op(if op == Op::Flush {
            Op::Flushing { puts: net.channels[channel].puts() }
        } else {
            Op::Awaiting
        });
        if let Status::Done(value) = status {
            requests[request].outcome().value = value;
            requests.finish(request, Ok(()));
        }
        Ok((Step::Next, None))
    }

    /// Copies the single block at the head of a channel's queue, with those behind it that can share its system call.
    fn copy_singles(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        interface: &mut uct::Operations,
        channel: ChannelId,
        head: RequestId,
    ) -> Result<Step> {
        let ((head_id, first), channel) =
            (self.single(requests, head).expect("the head is one"), &mut net.channels[channel]);
        let (path, direction, mut group, mut bytes) = (channel.path(), first.direction(), Vec::new(), 0);
        let len = requests[head].buffer().len();
        let is_away = first.attaches(channel, interface, len)?;
        let is_timed = !is_away && first.is_timed(interface, path.endpoint, len);
        let timing = is_timed.then(|| (self.long_gets.next(len), (self.now)()));
        let room = if is_away { BLOCKS_PER_STEP } else { matches!(timing, Some((Way::Pull, _))).into() };
        for request in channel.queued().take(room) {
            let beside = self.single(requests, request).and_then(|(id, next)| Some((id, next.offset_beside(first)?)));
            let Some((id, offset)) = beside.filter(|_| bytes < ATTACHED_CALL) else { break };
            // The buffers leave their slots, to be borrowed all at once.
            let buffer = std::mem::take(requests[request].buffer());
            bytes += buffer.len();
            group.push((request, id, buffer, offset));
        }
        let buffers = group.iter_mut().map(|(_, _, buffer, offset)| (buffer, *offset));
        let copied = if room == 0 { Ok(false) } else { first.copy(interface, path.endpoint, buffers) };
        if copied == Ok(false) {
            group.into_iter().for_each(|(request, _, buffer, _)| *requests[request].buffer() = buffer);
            self.operations[head_id].1 = Queued::Transfer(first.to_transfer(len)?);
            self.timed_get = timing.map(|(way, began)| (head, way, began)).or(self.timed_get);
            return Ok(Step::Again);
        }
        match (&copied, timing) {
            (Err(error), _) => direction.on_refused(channel, error),
            (Ok(_), Some((way, began))) => self.long_gets.on_end(way, len, began, (self.now)()),
            (Ok(_), None) => {}
        }
        // The caller takes the last one out of the queue.
        (1..group.len()).for_each(|_| channel.dequeue(Queue::Ordered));
        let count = group.len();
        for (request, id, buffer, _) in group {
            if copied.is_ok() {
                direction.count(net.transports[path.transport].counters(), buffer.len());
            }
            *requests[request].buffer() = buffer;
            self.finish(requests, id, copied.clone().map(drop));
        }
        self.burst.on_copied(count);
        Ok(Step::Next)
    }

    pub fn on_reported(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        id: RmaId,
        result: Result<Reply<'_>>,
    ) -> Option<Notification> {
        let (request, Queued::Transfer(transfer)) = &mut self.operations[id] else { return None };
        let slot = &mut requests[*request];
        transfer.on_reported(&mut net.channels[slot.channel()?], slot.buffer(), result);
        self.end_if_done(requests, id)
    }

    fn end_if_done(&mut self, requests: &mut Requests, id: RmaId) -> Option<Notification> {
        let Queued::Transfer(transfer) = &self.operations[id].1 else { return None };
        let result = transfer.result()?;
        let (request, Queued::Transfer(transfer)) = self.operations.remove(id) else { return None };
        if let Some((_, way, began)) = self.timed_get.take_if(|(timed, ..)| *timed == request && result.is_ok()) {
            self.long_gets.on_end(way, transfer.len(), began, (self.now)());
        }
        let notification = transfer.into_notification().filter(|_| result.is_ok());
        if notification.is_none() {
            requests.finish(request, result);
        }
        notification.map(|(id, header)| Notification { request, id, header })
    }

    pub fn check_invariants(&self, requests: &Requests) {
        assert!(
            self.operations.iter().all(|(id, (request, _))| requests.pending(*request) == Some(Op::Rma(id))),
            "one has no request"
        );
    }
}
