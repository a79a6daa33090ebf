//! The flows of one channel: what each is for, and what its end means.
//!
//! ```text
//! put:      Put, then Data or Pieces  ->       get:  Get  ->                 message:      RTS  ->
//!           <-  End                                  <-  Data or Pieces                    <-  Ask
//!                                                                                          Pieces  ->
//!                                                                                          <-  Copied
//! ```
//! If pieces cannot be mapped, a put or a get begins again as a flow of data, and a message goes by the pipeline.

use std::collections::{BTreeMap, VecDeque};
use std::task::Waker;

use ucs::{Error, ErrorKind, Result};

use super::flow::{Budget, Stage, Stepped, Turn};
use super::operation::{self, Operation};
use super::{Others, sharing};
use crate::buffer::{Staged, Staging};
use crate::engine::recv::GpuFetch;
use crate::engine::request::Op;
use crate::engine::rma::Notification;
use crate::ids::{ChannelId, RequestId};
use crate::limits::{GPU_BLOCKS, GPU_OPERATIONS};
use crate::wire::gpu::{Ending, Entry, FlowId, Frame};
use crate::wire::malformed;

/// More frames than a peer that keeps to the limits can make us owe it.
const LONGEST_OUTBOX: usize = 4 * GPU_BLOCKS;

/// A job is its request's, which may end at any time. So only a flow that has no request keeps one.
enum Purpose {
    Rma(RequestId, Operation),
    Receive(GpuFetch),
    /// The peer's put or get.
    Serve(Staged),
    /// Our message, for which the peer has asked.
    Lend(RequestId),
    /// A put of ours whose request has ended. What is queued behind it still waits for the target's word.
    Abandoned,
}

struct Flow {
    purpose: Purpose,
    len: usize,
    stage: Stage,
}

/// What flows leave for the rest of the engine.
#[derive(Default)]
pub struct Leftovers {
    pub notifications: Vec<(ChannelId, Notification)>,
    /// Why bytes have had to be staged, though the peer is on this host.
    pub unshared: Vec<(ChannelId, Error)>,
}

pub struct Flows {
    channel: ChannelId,
    flows: BTreeMap<FlowId, Flow>,
    next_number: u64,
    /// The puts and gets that are under way: the peer's, and ours.
    operations: [usize; 2],
    /// The blocks so far of the peer's next put or get.
    blocks: Vec<Entry>,
    outbox: VecDeque<Vec<u8>>,
}

impl Purpose {
    /// `None` if its request has no more use for it.
    fn job(&self, others: &mut Others<'_>) -> Option<Staged> {
        let request = match *self {
            Self::Rma(request, _) => Some(request).filter(|_| others.requests.pending(request) == Some(Op::Gpu)),
            Self::Receive(fetch) => Some(fetch.receive).filter(|_| others.receives.inbound().is_fetching(fetch)),
            Self::Serve(ref job) => return Some(job.clone()),
            Self::Lend(request) => Some(request).filter(|_| others.sends.is_lent(others.requests, request)),
            Self::Abandoned => None,
        };
        others.requests[request?].buffer().staged().cloned()
    }

    fn is_operation(&self) -> bool {
        !matches!(self, Self::Receive(_) | Self::Lend(_))
    }
}

impl Flows {
    pub fn new(channel: ChannelId) -> Self {
        let (flows, blocks, outbox) = Default::default();
        Self { channel, flows, next_number: 0, operations: [0; 2], blocks, outbox }
    }

    pub fn is_idle(&self) -> bool {
        self.flows.is_empty() && self.outbox.is_empty()
    }

    /// How many of our puts and gets are under way.
    pub fn operations(&self) -> usize {
        self.operations[1]
    }

    pub fn has_begun(&self, request: RequestId) -> bool {
        self.flows.values().any(|flow| matches!(flow.purpose, Purpose::Rma(other, _) if other == request))
    }

    fn insert(&mut self, id: FlowId, purpose: Purpose, len: usize, stage: Stage) {
        self.operations[usize::from(id.is_ours)] += usize::from(purpose.is_operation());
        self.flows.insert(id, Flow { purpose, len, stage });
    }

    fn remove(&mut self, id: FlowId) -> Option<Flow> {
        let flow = self.flows.remove(&id)?;
        self.operations[usize::from(id.is_ours)] -= usize::from(flow.purpose.is_operation());
        if let Purpose::Serve(job) = &flow.purpose {
            job.end(None, &Ok(()));
        }
        Some(flow)
    }

    /// Its channel has ended, and with that all its requests.
    pub fn clear(&mut self) {
        Vec::from_iter(self.flows.keys().copied()).into_iter().for_each(|id| drop(self.remove(id)));
    }

    fn next_id(&mut self) -> FlowId {
        self.next_number += 1;
        FlowId { number: self.next_number, is_ours: true }
    }

    /// Begins a put or a get.
    pub fn begin(&mut self, others: &mut Others<'_>, request: RequestId, operation: Operation, may_share: bool) {
        let (id, job) = (self.next_id(), others.requests[request].buffer().staged().expect("it was bound when posted"));
        let (len, shares) = (job.total(), job.gpu().is_some() && may_share && sharing(others, self.channel).is_ok());
        let mut frames = operation.blocks.chunks(Frame::entries_in(others.net.transport_of(self.channel).frame()));
        let last = frames.next_back().unwrap_or_default();
        self.outbox.extend(frames.map(|blocks| Frame::Blocks(blocks).pack(id)));
        let (frame, stage) = match operation.is_put {
            true => (Frame::Put(last), if shares { Stage::Offering } else { Stage::Sending(0) }),
            false => (Frame::Get(last, shares), Stage::Receiving(0)),
        };
        self.outbox.push_back(frame.pack(id));
        self.insert(id, Purpose::Rma(request, operation), len, stage);
    }

    /// Asks a message's sender to name its memory.
    pub fn fetch(&mut self, fetch: GpuFetch) {
        let id = self.next_id();
        self.outbox.push_back(Frame::Ask { request: fetch.send, len: fetch.len as u64 }.pack(id));
        self.insert(id, Purpose::Receive(fetch), fetch.len, Stage::Receiving(0));
    }

    /// An error is the peer's breach of the protocol.
    pub fn on_frame(
        &mut self,
        others: &mut Others<'_>,
        staging: &Staging,
        left: &mut Leftovers,
        bytes: &[u8],
    ) -> Result<()> {
        let (id, frame) = Frame::unpack(bytes).ok_or_else(malformed)?;
        let begins = matches!(frame, Frame::Blocks(_) | Frame::Put(_) | Frame::Get(..) | Frame::Ask { .. });
        if begins && (id.is_ours || self.flows.contains_key(&id)) {
            return Err(malformed());
        }
        match frame {
            Frame::Blocks(blocks) => return self.add_blocks(blocks),
            Frame::Put(blocks) => return self.serve(others, staging, id, blocks, None),
            Frame::Get(blocks, may_share) => return self.serve(others, staging, id, blocks, Some(may_share)),
            Frame::Ask { request, len } => {
                sharing(others, self.channel).map_err(|_| malformed())?;
                // If it was cancelled, word of that is on its way.
                if others.sends.lend(others.requests, self.channel, request, len as usize)? {
                    self.insert(id, Purpose::Lend(request), len as usize, Stage::Offering);
                }
                return Ok(());
            }
            Frame::End(ending) => {
                self.on_end(others, left, id, ending);
                return Ok(());
            }
            _ => {}
        }
        // What comes for a flow that has been given up is dropped.
        let Some(flow) = self.flows.get_mut(&id) else { return Ok(()) };
        let Some(job) = flow.purpose.job(others) else { return Ok(()) };
        let ending = match (frame, sharing(others, self.channel)) {
            (Frame::Data(bytes), _) if flow.purpose.is_operation() => {
                flow.stage.on_data(&job, flow.len, bytes)?.err().map(|error| Ending::Status(Err(error)))
            }
            (Frame::Pieces { .. }, Err(why)) if flow.stage.is_destination() => Some(Ending::Unshared(why)),
            (Frame::Pieces { server, pieces }, _) if job.gpu().is_some() => {
                flow.stage.on_pieces(flow.len, server, pieces).map(|()| None)?
            }
            _ => return Err(malformed()),
        };
        ending.into_iter().for_each(|ending| self.end(others, left, id, ending));
        Ok(())
    }

    fn add_blocks(&mut self, blocks: &[Entry]) -> Result<()> {
        self.blocks.extend(blocks);
        if self.blocks.len() > GPU_BLOCKS { Err(malformed()) } else { Ok(()) }
    }

    /// Takes up the peer's put, or with `may_share` its get.
    fn serve(
        &mut self,
        others: &mut Others<'_>,
        staging: &Staging,
        id: FlowId,
        last: &[Entry],
        may_share: Option<bool>,
    ) -> Result<()> {
        self.add_blocks(last)?;
        if self.operations[0] >= GPU_OPERATIONS || self.outbox.len() > LONGEST_OUTBOX {
            return Err(malformed());
        }
        let layout = operation::check(others.context.gpu(), may_share.is_none(), &std::mem::take(&mut self.blocks));
        let stage = match may_share {
            None => Stage::Receiving(0),
            Some(true) if sharing(others, self.channel).is_ok() => Stage::Offering,
            Some(_) => Stage::Sending(0),
        };
        match layout.and_then(|layout| staging.serve(layout)) {
            Ok(job) => self.insert(id, Purpose::Serve(job.clone()), job.total(), stage),
            Err(error) => self.outbox.push_back(Frame::End(Ending::Status(Err(error))).pack(id)),
        }
        Ok(())
    }

    /// The peer has ended a flow.
    fn on_end(&mut self, others: &mut Others<'_>, left: &mut Leftovers, id: FlowId, ending: Ending) {
        if let Ending::Unshared(why) = &ending {
            left.unshared.push((self.channel, why.clone()));
        }
        if let Some(Flow { purpose: Purpose::Serve(_), stage, .. }) = self.flows.get_mut(&id)
            && stage.is_destination()
        {
            // It is answered when the device has finished with what had come.
            return *stage = Stage::Landing;
        }
        if let Some(flow) = self.remove(id) {
            // Only the side that writes knows of success.
            let is_false = flow.stage.is_destination() && ending == Ending::Status(Ok(()));
            self.conclude(others, left, flow, if is_false { Ending::Status(Err(malformed())) } else { ending });
        }
    }

    /// Ends a flow from this side, and tells the peer unless that has no more to do with it.
    fn end(&mut self, others: &mut Others<'_>, left: &mut Leftovers, id: FlowId, ending: Ending) {
        let flow = self.remove(id).expect("the flow exists");
        if !id.is_ours || ending != Ending::Status(Ok(())) {
            self.outbox.push_back(Frame::End(ending.clone()).pack(id));
        }
        if let Ending::Unshared(why) = &ending {
            left.unshared.push((self.channel, why.clone()));
        }
        if let Purpose::Rma(_, Operation { is_put: true, .. }) = flow.purpose {
            self.insert(id, Purpose::Abandoned, 0, Stage::Sent);
        }
        self.conclude(others, left, flow, ending);
    }

    /// Tells a flow's request of its end.
    fn conclude(&mut self, others: &mut Others<'_>, left: &mut Leftovers, flow: Flow, ending: Ending) {
        if flow.purpose.is_operation() {
            // What is queued behind it may go now.
            others.net.channels.schedule_send(self.channel);
        }
        if flow.purpose.job(others).is_none() {
            return;
        }
        match (flow.purpose, ending) {
            (Purpose::Rma(request, operation), Ending::Unshared(_)) => self.begin(others, request, operation, false),
            (Purpose::Rma(request, Operation { is_put, blocks, notification }), Ending::Status(result)) => {
                let stats = others.net.transport_of(self.channel).counters();
                let counter = if is_put { &mut stats.puts } else { &mut stats.gets };
                blocks.iter().filter(|_| result.is_ok()).for_each(|block| counter.add(block[2].get() as usize));
                if let (true, Err(error)) = (is_put, &result) {
                    // Its request may have been dropped, as a put's may.
                    others.net.channels[self.channel].note_refused_put(error);
                }
                match notification.filter(|_| result.is_ok()) {
                    Some((id, header)) => left.notifications.push((self.channel, Notification { request, id, header })),
                    None => others.requests.finish(request, result),
                }
            }
            (Purpose::Receive(fetch), ending) => {
                let is_copied = ending == Ending::Status(Ok(()));
                others.receives.inbound().on_gpu_fetched(others.requests, others.net, fetch, is_copied);
            }
            _ => {}
        }
    }

    /// Gives each flow a turn. Gives the count of things done, and whether more is due at once.
    pub fn advance(
        &mut self,
        others: &mut Others<'_>,
        interface: &mut uct::Operations,
        waker: &Waker,
        left: &mut Leftovers,
    ) -> (usize, bool) {
        let (mut budget, mut count, begun) = (Budget::new(), 0, self.next_number);
        macro_rules! turn {
            () => {
                Turn {
                    channel: &mut others.net.channels[self.channel],
                    interface,
                    context: others.context,
                    waker,
                    outbox: &mut self.outbox,
                    budget: &mut budget,
                }
            };
        }
        let mut is_due = false;
        for id in Vec::from_iter(self.flows.keys().copied()) {
            let flow = self.flows.get_mut(&id).expect("only its own turn ends a flow");
            let stepped = match (flow.purpose.job(others), &flow.purpose) {
                (Some(job), _) => flow.stage.step(id, &job, flow.len, &mut turn!()),
                (None, Purpose::Abandoned) => Stepped::Waiting,
                (None, _) => Stepped::Ended(Ending::Status(Err(ErrorKind::Cancelled.into()))),
            };
            match stepped {
                Stepped::Waiting => continue,
                Stepped::Sent if id.is_ours => {}
                Stepped::Sent => drop(self.remove(id)),
                Stepped::Declined(why) if flow.purpose.is_operation() => {
                    left.unshared.push((self.channel, why));
                    is_due = true;
                }
                Stepped::Declined(why) => self.end(others, left, id, Ending::Unshared(why)),
                Stepped::Ended(ending) => self.end(others, left, id, ending),
            }
            count += 1;
        }
        turn!().send_outbox();
        (count + budget.frames(), is_due || budget.is_spent() || self.next_number != begun)
    }
}
