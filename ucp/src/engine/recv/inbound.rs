//! Messages that began with `START`, on their way in. Which receive gets one is decided above.
//!
//! ```text
//!            .-- peer copy ------------------------.
//! Announced -+-- ClearToSend --> Frames ---------> Complete        any but Complete --> Failed
//!            '-- KeyRequest --> RemoteRead ---^----^
//! ```
//! An eager message begins at `Frames`.

use std::collections::VecDeque;
use std::time::Instant;

use foldhash::HashMap;
use ucs::{Error, Result, error};
use uct::raw::{RawOperations, Reading, Taken};

use super::arrival::{Identity, truncate};
use crate::buffer::Staged;
use crate::engine::connection::{Connections, Interfaces, Way};
use crate::engine::rendezvous::Method;
use crate::engine::rendezvous::peer_copy::{self, Pulled, SenderHistory, TailPull};
use crate::engine::rendezvous::pipeline::Inflow;
use crate::engine::rendezvous::rdma_read::{Read, Reader, Target};
use crate::engine::request::{Op, Requests};
use crate::ids::{ChannelId, InboundId, MessageNumber, RequestId};
use crate::limits::SPARE_BYTES;
use crate::spares::Spares;
use crate::table::{PerId, Table};
use crate::wire::{self, Control, Refusal, malformed};

/// The memory of a message that no credit has paid for is extended by this many times what has come of it.
const GROWTH: usize = 4;

enum Flow {
    Announced(Method),
    RemoteRead(Box<Reader>),
    Frames(Inflow, Option<TailPull>),
    /// All that will come has come, which is so many bytes.
    Complete(usize),
    Failed(Error),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    /// The unexpected queue, or a [`Message`](super::Message).
    Waiting,
    Request(RequestId),
    /// An eager active message, to be delivered when whole.
    Handler,
}

/// The other end of a message, while more is to come from there or an answer is owed.
#[derive(Clone, Copy)]
pub struct Sender {
    pub channel: ChannelId,
    pub number: MessageNumber,
    pub request: RequestId,
    /// It waits to hear of the match.
    pub awaits_match: bool,
}

/// A matched message that is to be copied from its sender's GPU to its receive's. It stays `Announced` meanwhile.
#[derive(Clone, Copy)]
pub struct GpuFetch {
    id: InboundId,
    pub channel: ChannelId,
    pub receive: RequestId,
    /// The sender's request.
    pub send: RequestId,
    pub len: usize,
}

struct Inbound {
    identity: Identity,
    sender: Option<Sender>,
    flow: Flow,
    /// The bytes so far, unless a receive has them. An active message's begin with its header.
    staged: Vec<u8>,
    /// What it counts against the budget.
    charged: usize,
    owner: Owner,
    /// If it is part of an exchange that we time: how it is fetched, and since when.
    timing: Option<(Way, Instant)>,
}

#[derive(Default)]
struct FromChannel {
    messages: HashMap<MessageNumber, InboundId>,
    history: SenderHistory,
}

pub struct Inbounds {
    table: Table<InboundId, Inbound>,
    by_channel: PerId<ChannelId, FromChannel>,
    /// Matched messages whose data is to be fetched, and piped ones that may also be pulled. Either may list one that
    /// has since ended or lost its receive.
    fetches: VecDeque<InboundId>,
    tail_pulls: VecDeque<InboundId>,
    spares: Spares<SPARE_BYTES>,
    gpu_fetches: Vec<GpuFetch>,
    /// Those whose RDMA read waits for earlier work on their receive's GPU memory.
    held: Vec<InboundId>,
    now: fn() -> Instant,
}

impl Inbounds {
    pub fn new(now: fn() -> Instant) -> Self {
        let (table, by_channel, fetches, tail_pulls, spares, gpu_fetches, held) = Default::default();
        Self { table, by_channel, fetches, tail_pulls, spares, gpu_fetches, held, now }
    }

    /// Takes up a message. One with no `method` is eager, and its bytes go behind `header`.
    pub fn insert(
        &mut self,
        identity: Identity,
        sender: Sender,
        method: Option<Method>,
        header: &[u8],
        charged: usize,
    ) -> InboundId {
        let owner = if identity.order == 0 && method.is_none() { Owner::Handler } else { Owner::Waiting };
        let flow = method.map_or_else(|| Flow::Frames(Inflow::new(identity.len), None), Flow::Announced);
        let mut staged = Vec::new();
        if owner == Owner::Handler {
            staged = self.spares.reuse(header.len() + identity.len).unwrap_or_default();
            staged.extend_from_slice(header);
        }
        let id =
            self.table.insert(Inbound { identity, sender: Some(sender), flow, staged, charged, owner, timing: None });
        self.by_channel.at(sender.channel).messages.insert(sender.number, id);
        id
    }

    /// Keeps the memory of an active message that [`feed`](Self::feed) gave, for a later one.
    #[inline(never)]
    pub fn recycle(&mut self, bytes: Vec<u8>) {
        self.spares.put(bytes);
    }

    /// `None` if the message has been given up.
    pub fn find(&mut self, channel: ChannelId, number: MessageNumber) -> Option<InboundId> {
        self.by_channel.at(channel).messages.get(&number).copied()
    }

    pub fn identity(&mut self, id: InboundId) -> &mut Identity {
        &mut self.table[id].identity
    }

    pub fn owner(&self, id: InboundId) -> Owner {
        self.table[id].owner
    }

    /// Takes a frame's data. Gives an eager active message that is now whole.
    pub fn feed(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        id: InboundId,
        offset: u32,
        data: &[u8],
    ) -> Result<Option<(Identity, Vec<u8>)>> {
        let inbound = &mut self.table[id];
        let (Flow::Frames(flow, tail), Some(sender)) = (&mut inbound.flow, inbound.sender) else {
            return Err(malformed());
        };
        self.by_channel.at(sender.channel).history.count_frame();
        let offset = flow.accept(offset, data.len())?;
        if let Owner::Request(request) = inbound.owner {
            let buffer = requests[request].buffer();
            let fits = data.len().min(buffer.len().saturating_sub(offset));
            let (offset, total) = (offset.min(buffer.len()), inbound.identity.len);
            if let Err(error) = buffer.receive_frame(offset, (&data[..fits]).into(), total) {
                self.discard(net, id, None);
                requests.finish(request, Err(error));
                return Ok(None);
            }
        } else {
            // What was paid for in credit can be reserved whole. Anything else grows only as it comes.
            let room = match inbound.charged {
                0 if inbound.staged.capacity() - inbound.staged.len() >= data.len() => Ok(()),
                0 => {
                    let more = (GROWTH * (inbound.staged.len() + data.len())).min(flow.missing().end - offset);
                    inbound.staged.try_reserve_exact(more)
                }
                _ if offset == 0 => self.spares.take(flow.missing().end).map(|room| inbound.staged = room),
                _ => inbound.staged.try_reserve_exact(flow.missing().end - offset),
            };
            room.map_err(|_| error!(Exhausted, "no memory for a message of {} bytes", inbound.identity.len))?;
            inbound.staged.extend_from_slice(data);
        }
        let missing = flow.missing();
        if missing.len() > tail.as_ref().map_or(0, TailPull::pulled) {
            return Ok(None);
        }
        if !missing.is_empty() {
            net.channels.notify(sender.channel, Control::Copied { request: sender.request, mapped: false });
        }
        if inbound.owner == Owner::Handler {
            let Inbound { identity, staged, .. } = self.remove(net, id);
            return Ok(Some((identity, staged)));
        }
        self.complete(requests, net, id, missing.end);
        Ok(None)
    }

    /// Has the transport read a frame that has begun to arrive straight to its receive's buffer. Any other is left to
    /// [`feed`](Self::feed), which also finds the faults.
    pub fn read_in_place(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        interface: &mut uct::Operations,
        channel: ChannelId,
    ) -> Option<()> {
        let endpoint = net.channels[channel].path().endpoint;
        let partial = interface.partial(endpoint)?;
        let (number, offset) = wire::split_data_word(partial.word);
        let id = self.find(channel, number)?;
        let Inbound { flow: Flow::Frames(flow, None), owner: Owner::Request(request), .. } = &mut self.table[id] else {
            return None;
        };
        let to = requests[*request].buffer().view_mut()?.part(flow.place(offset, partial.len)?, partial.len);
        flow.accept(offset, interface.read_partial(endpoint, to)).ok()?;
        let missing = flow.missing();
        missing.is_empty().then(|| self.complete(requests, net, id, missing.end))
    }

    fn complete(&mut self, requests: &mut Requests, net: &mut Connections, id: InboundId, received: usize) {
        let inbound = &mut self.table[id];
        if let Some(((way, began), sender)) = inbound.timing.take().zip(inbound.sender)
            && let Some(exchanges) = net.exchanges(sender.channel)
        {
            exchanges.on_end(way, received, began, (self.now)());
        }
        let Owner::Request(request) = inbound.owner else {
            inbound.flow = Flow::Complete(received);
            if inbound.sender.is_some_and(|sender| !sender.awaits_match) {
                self.unlink(id);
            }
            return;
        };
        let (identity, slot) = (self.remove(net, id).identity, &mut requests[request]);
        let kept = received.min(slot.buffer().len());
        slot.set_received(identity.source, identity.label, identity.order, identity.len);
        if kept < identity.len {
            truncate(slot.outcome(), kept);
        }
        requests.report(request);
    }

    fn unlink(&mut self, id: InboundId) {
        if let Some(sender) = self.table[id].sender.take() {
            self.by_channel.at(sender.channel).messages.remove(&sender.number);
        }
    }

    fn remove(&mut self, net: &mut Connections, id: InboundId) -> Inbound {
        self.unlink(id);
        let inbound = self.table.remove(id);
        net.budget.release(inbound.charged);
        inbound
    }

    /// Forgets a message whose sender has withdrawn it.
    pub fn forget(&mut self, net: &mut Connections, id: InboundId) {
        self.remove(net, id);
    }

    /// Gives up a message, and lets its sender finish: with an error if there is a `refusal`.
    pub fn discard(&mut self, net: &mut Connections, id: InboundId, refusal: Option<Refusal>) {
        let Inbound { sender, ref flow, .. } = self.table[id];
        let keeps_data = matches!(flow, Flow::Announced(_) | Flow::RemoteRead(_));
        if let Some(Sender { channel, request, .. }) = sender.filter(|sender| sender.awaits_match || keeps_data) {
            net.channels.notify(channel, Control::answer(request, refusal));
        }
        self.remove(net, id);
    }

    /// Gives a message to a receive.
    pub fn attach(&mut self, requests: &mut Requests, net: &mut Connections, id: InboundId, request: RequestId) {
        let (inbound, outcome) = (&mut self.table[id], requests[request].outcome());
        let Identity { label, source, len, .. } = inbound.identity;
        (outcome.len, outcome.tag, outcome.source) = (len, label.tag, Some(source));
        let (staged, buffer) = (std::mem::take(&mut inbound.staged), &mut outcome.buffer);
        let prepared = match &inbound.flow {
            Flow::Failed(error) => Err(error.clone()),
            _ => buffer.prepare(len).and_then(|fits| buffer.receive(0, (&staged[..fits.min(staged.len())]).into())),
        };
        self.spares.put(staged);
        if let Err(error) = prepared {
            self.discard(net, id, None);
            return requests.finish(request, Err(error));
        }
        requests[request].set_op(Op::Receiving(id));
        inbound.owner = Owner::Request(request);
        net.budget.release(std::mem::take(&mut inbound.charged));
        if let Some(sender) = &mut inbound.sender {
            requests.join_channel(request, sender.channel);
            if std::mem::take(&mut sender.awaits_match) {
                net.channels.notify(sender.channel, Control::Matched { request: sender.request });
            }
        }
        match inbound.flow {
            Flow::Announced(_) | Flow::RemoteRead(_) => self.fetches.push_back(id),
            Flow::Frames(_, Some(_)) => self.tail_pulls.push_back(id),
            Flow::Complete(received) => self.complete(requests, net, id, received),
            Flow::Frames(_, None) | Flow::Failed(_) => {}
        }
    }

    /// Takes a message from its receive, so that it can wait for another. Gives the read that is still filling the buffer.
    pub fn detach(&mut self, requests: &mut Requests, id: InboundId) -> Option<Reading> {
        let inbound = &mut self.table[id];
        let Owner::Request(request) = std::mem::replace(&mut inbound.owner, Owner::Waiting) else { return None };
        if let Flow::Frames(flow, tail) = &mut inbound.flow {
            tail.iter_mut().for_each(TailPull::restart);
            let (buffer, received) = (requests[request].buffer(), flow.missing().start);
            match (received <= buffer.len()).then(|| buffer.read_back(received)) {
                Some(Ok(bytes)) => inbound.staged = bytes,
                // What did not fit is lost; the next receive is told so.
                _ => {
                    inbound.flow = Flow::Failed(error!(Cancelled, "an earlier receive took part of this message"));
                    self.unlink(id);
                }
            }
        }
        self.interrupt(id)
    }

    /// Gives the read that is filling the buffer of a message's receive.
    pub fn interrupt(&mut self, id: InboundId) -> Option<Reading> {
        if let Flow::RemoteRead(reader) = &mut self.table[id].flow { reader.interrupt() } else { None }
    }

    /// No more of a message will come. One that waits stays in line, so that its receive learns why.
    pub fn fail(&mut self, requests: &mut Requests, net: &mut Connections, id: InboundId, error: &Error) {
        self.unlink(id);
        let inbound = &mut self.table[id];
        match inbound.owner {
            Owner::Waiting if matches!(inbound.flow, Flow::Complete(_)) => {}
            Owner::Waiting => {
                (inbound.flow, inbound.staged) = (Flow::Failed(error.clone()), Vec::new());
                net.budget.release(std::mem::take(&mut inbound.charged));
            }
            Owner::Handler => self.forget(net, id),
            Owner::Request(request) => {
                self.forget(net, id);
                requests.finish(request, Err(error.clone()));
            }
        }
    }

    /// Forgets how a channel's sender has behaved, and gives the messages that were coming on it, oldest first.
    pub fn on_channel_end(&mut self, channel: ChannelId) -> Vec<InboundId> {
        self.by_channel.at(channel).history = SenderHistory::default();
        let mut messages: Vec<_> =
            self.by_channel.at(channel).messages.iter().map(|(number, &id)| (number.0, id)).collect();
        messages.sort_unstable();
        messages.into_iter().map(|(_, id)| id).collect()
    }

    pub fn on_key(&mut self, id: InboundId, key: uct::RemoteKey) -> Result<()> {
        let Flow::RemoteRead(reader) = &mut self.table[id].flow else { return Err(malformed()) };
        self.fetches.push_back(id);
        reader.on_key(key)
    }

    pub fn on_read(&mut self, id: InboundId, value: u64) {
        if let Flow::RemoteRead(reader) = &mut self.table[id].flow {
            reader.on_read(value);
            self.fetches.push_back(id);
        }
    }

    /// How many messages are listed to be fetched or pulled.
    #[inline]
    pub fn listed(&self) -> usize {
        self.fetches.len() + self.tail_pulls.len()
    }

    #[inline]
    pub fn has_fetches(&self) -> bool {
        !self.fetches.is_empty()
    }

    pub fn next_fetch(&mut self) -> Option<InboundId> {
        self.fetches.pop_front()
    }

    /// Takes the next step towards a matched message's data. False if its sender turns out to have withdrawn it.
    pub fn fetch(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        interfaces: &mut Interfaces,
        id: InboundId,
    ) -> bool {
        let Some(Inbound { owner: Owner::Request(request), sender: Some(sender), flow, identity, timing, .. }) =
            self.table.get_mut(id)
        else {
            return true;
        };
        let (receive, channel, request, path) =
            (*request, sender.channel, sender.request, net.channels[sender.channel].path());
        if let Flow::Announced(Method::Pipeline(Some(offer))) = *flow {
            let way = net.exchanges(channel).and_then(|all| all.on_fetch(|send| requests.get(send).is_some()));
            let was_late = self.by_channel.at(channel).history.skips_pipeline();
            *timing = way.filter(|_| !was_late).map(|way| (way, (self.now)()));
            if was_late || way == Some(Way::Pull) {
                *flow = Flow::Announced(Method::PeerCopy(offer));
            }
        }
        let is_copied = matches!(flow, Flow::Announced(Method::PeerCopy(_)))
            && net.is_to_self(channel)
            && peer_copy::copy_own(requests, request, receive);
        let (interface, buffer) = (&mut interfaces[path.transport], requests[receive].buffer());
        let wanted = identity.len.min(buffer.len());
        if let (Flow::Announced(Method::Gpu), Some(_)) = (&*flow, buffer.staged().and_then(Staged::gpu)) {
            self.gpu_fetches.retain(|fetch| fetch.id != id);
            self.gpu_fetches.push(GpuFetch { id, channel, receive, send: request, len: wanted });
            return true;
        }
        if let Flow::Announced(Method::RdmaRead(loan)) = *flow {
            *flow = Flow::RemoteRead(Box::new(Reader::new(loan)));
        }
        let job = buffer.staged().filter(|_| wanted > 0 && interface.attributes().read.is_some()).cloned();
        let mut on_gpu = None;
        if let (Flow::RemoteRead(_), Some(job)) = (&*flow, &job) {
            on_gpu = job.register(interface, channel, true).map(|range| Target::Gpu(range, wanted));
            if on_gpu.is_some() && !job.begin_filling() {
                self.held.push(id);
                return true;
            }
        }
        // The offer has to be won even if nothing is left to copy.
        let to = buffer.view_mut().map(|to| to.part(0, if is_copied { 0 } else { wanted }));
        let mut tail = None;
        let taken = match flow {
            Flow::Announced(Method::PeerCopy(offer)) => peer_copy::copy(interface, path.endpoint, *offer, to),
            Flow::Announced(Method::Pipeline(offer)) => {
                tail = offer.filter(|_| to.is_some()).map(TailPull::new).inspect(|_| self.tail_pulls.push_back(id));
                Ok(Taken::Unavailable)
            }
            Flow::Announced(Method::Gpu) => Ok(Taken::Unavailable),
            Flow::RemoteRead(reader) => {
                match reader.step(interface, path.endpoint, on_gpu.or(to.map(Target::Host)), receive.token()) {
                    Read::Waiting => return true,
                    Read::NeedsKey => {
                        net.channels.notify(channel, Control::KeyRequest { request });
                        return true;
                    }
                    Read::Complete => Ok(Taken::Pulled),
                    Read::Impossible => Ok(Taken::Unavailable),
                }
            }
            _ => return true,
        };
        match taken {
            Ok(Taken::Withdrawn) => return false,
            Ok(Taken::Unavailable) => {
                job.inspect(|job| {
                    job.note_refusal(channel, error!(Unsupported, "the sender's buffer cannot be read by RDMA"))
                });
                *flow = Flow::Frames(Inflow::new(wanted), tail);
                net.channels.notify(channel, Control::ClearToSend { request, len: wanted as u64 });
            }
            Ok(taken) => {
                job.inspect(|job| job.note_rdma(wanted));
                self.complete(requests, net, id, wanted);
                // The sender can go on while we copy the next.
                net.channels.notify_now(
                    interfaces,
                    channel,
                    Control::Copied { request, mapped: taken == Taken::Mapped },
                );
            }
            Err(error) => self.fail(requests, net, id, &error),
        }
        true
    }

    /// Lists the held messages that may be read now, and counts them.
    pub fn resume_held(&mut self, requests: &mut Requests) -> usize {
        let before = self.fetches.len();
        self.held.retain(|&id| {
            let Some(&Inbound { owner: Owner::Request(receive), .. }) = self.table.get(id) else { return false };
            let waits =
                requests[receive].buffer().staged().is_some_and(|job| job.is_waiting() || job.landed().is_none());
            self.fetches.extend((!waits).then_some(id));
            waits
        });
        self.fetches.len() - before
    }

    pub fn take_gpu_fetches(&mut self) -> Vec<GpuFetch> {
        std::mem::take(&mut self.gpu_fetches)
    }

    /// Whether the message and the receive still wait for that copy.
    pub fn is_fetching(&self, fetch: GpuFetch) -> bool {
        self.table.get(fetch.id).is_some_and(|Inbound { owner, sender, flow, .. }| {
            *owner == Owner::Request(fetch.receive)
                && sender.is_some_and(|sender| (sender.channel, sender.request) == (fetch.channel, fetch.send))
                && matches!(flow, Flow::Announced(Method::Gpu))
        })
    }

    /// Such a copy has been made, or else the pipeline is to take over.
    pub fn on_gpu_fetched(&mut self, requests: &mut Requests, net: &mut Connections, fetch: GpuFetch, is_copied: bool) {
        if is_copied {
            net.channels.notify(fetch.channel, Control::Copied { request: fetch.send, mapped: true });
            self.complete(requests, net, fetch.id, fetch.len);
        } else {
            self.table[fetch.id].flow = Flow::Announced(Method::Pipeline(None));
            self.fetches.push_back(fetch.id);
        }
    }

    /// Pulls a piece of the oldest piped message, if its sender has been silent. The short wait for that counts as work.
    pub fn pull_tail(&mut self, requests: &mut Requests, net: &mut Connections, interfaces: &mut Interfaces) -> usize {
        while let Some(&id) = self.tail_pulls.front() {
            if let Some(Inbound {
                flow: Flow::Frames(flow, Some(tail)),
                owner: Owner::Request(receive),
                sender: Some(sender),
                ..
            }) = self.table.get_mut(id)
                && let Some(to) = requests[*receive].buffer().view_mut().filter(|to| to.len() >= flow.missing().end)
            {
                let (Sender { channel, request, .. }, missing) = (*sender, flow.missing());
                let (path, from) = (net.channels[channel].path(), &mut self.by_channel.at(channel).history);
                match tail.step(&mut interfaces[path.transport], path.endpoint, from, missing.clone(), to, self.now) {
                    Pulled::Partly => return 1,
                    Pulled::TheRest => {
                        net.channels.notify(channel, Control::Copied { request, mapped: false });
                        self.complete(requests, net, id, missing.end);
                        return 1;
                    }
                    Pulled::Impossible => {}
                }
            }
            self.tail_pulls.pop_front();
        }
        0
    }

    /// Gives what they count against the budget.
    pub fn check_invariants(&self, requests: &Requests, net: &Connections) -> usize {
        for (id, Inbound { sender, owner, .. }) in self.table.iter() {
            if let Some(Sender { channel, number, .. }) = sender {
                let listed = self.by_channel.get(*channel).and_then(|from| from.messages.get(number));
                assert!(net.channels.get(*channel).is_some() && listed == Some(&id), "{id:?} has lost its channel");
            }
            if let Owner::Request(request) = *owner {
                assert_eq!(requests.pending(request), Some(Op::Receiving(id)), "{id:?} has lost its receive");
                assert_eq!(
                    requests[request].channel(),
                    sender.map(|sender| sender.channel),
                    "{id:?} is on two channels"
                );
            }
        }
        self.table.iter().map(|(_, inbound)| inbound.charged).sum()
    }
}
