//! Put, get, atomics, flush and fence, when they have to queue or take several steps.

mod direct;
mod transfer;

use ucs::Result;
use uct::{Atomic, RemoteKey, Reply, Status};

pub use self::direct::{Direct, Issued};
pub use self::transfer::{Batch, Direction, Transfer};
use super::connection::{Connections, Step};
use super::request::{Op, Requests};
use crate::ids::{ChannelId, RequestId, RmaId};
use crate::table::Table;

pub enum Queued {
    Transfer(Transfer),
    Atomic { atomic: Atomic, key: RemoteKey, offset: u64, fetches: bool },
}

/// A batch whose blocks have been moved. Its request is to become the send of this active message.
pub struct Notification {
    pub request: RequestId,
    pub id: u32,
    pub header: Vec<u8>,
}

#[derive(Default)]
pub struct Rma(Table<RmaId, (RequestId, Queued)>);

impl Rma {
    /// Makes a request a one-sided operation, which its channel is to queue.
    pub fn begin(&mut self, requests: &mut Requests, request: RequestId, operation: Queued) {
        requests[request].set_op(Op::Rma(self.0.insert((request, operation))));
    }

    pub fn has_begun(&self, id: RmaId) -> bool {
        matches!(&self.0[id].1, Queued::Transfer(transfer) if transfer.has_begun())
    }

    pub fn finish(&mut self, requests: &mut Requests, id: RmaId, result: Result<()>) {
        requests.finish(self.0.remove(id).0, result);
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
            Op::Rma(id) => match &mut self.0[id].1 {
                Queued::Transfer(transfer) => {
                    let channel = &mut net.channels[channel];
                    let stats = net.transports[channel.path().transport].counters();
                    transfer.step(channel, interface, stats, requests[request].buffer(), token)?;
                    return Ok(if transfer.is_issuing() {
                        (Step::Again, None)
                    } else {
                        (Step::Next, self.end_if_done(requests, id))
                    });
                }
                &mut Queued::Atomic { atomic, ref key, offset, fetches } => {
                    let direct = Direct::at_head(net, interface, channel);
                    let issued = if fetches {
                        direct.fetch(atomic, key, offset, token)
                    } else {
                        direct.post(atomic, key, offset, Some(token))
                    };
                    issued.inspect(|_| drop(self.0.remove(id)))?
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

    pub fn on_reported(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        id: RmaId,
        result: Result<Reply<'_>>,
    ) -> Option<Notification> {
        let (request, Queued::Transfer(transfer)) = &mut self.0[id] else { return None };
        let slot = &mut requests[*request];
        match transfer.on_reported(&mut net.channels[slot.channel()?], slot.buffer(), result) {
            Ok(()) => return self.end_if_done(requests, id),
            // After a failure the answers no longer line up with the blocks, so it ends at once.
            failure => self.finish(requests, id, failure),
        }
        None
    }

    fn end_if_done(&mut self, requests: &mut Requests, id: RmaId) -> Option<Notification> {
        if !matches!(&self.0[id].1, Queued::Transfer(transfer) if transfer.is_done()) {
            return None;
        }
        let (request, Queued::Transfer(transfer)) = self.0.remove(id) else { return None };
        let notification = transfer.into_notification().map(|(id, header)| Notification { request, id, header });
        if notification.is_none() {
            requests.finish(request, Ok(()));
        }
        notification
    }

    pub fn check_invariants(&self, requests: &Requests) {
        assert!(
            self.0.iter().all(|(id, (request, _))| requests.pending(*request) == Some(Op::Rma(id))),
            "one has no request"
        );
    }
}
