//! Tagged and active messages that have a request, from their first frame to their end.
//!
//! ```text
//!           .-- eager, in one frame -------------------------------.
//! Queued --+-- eager, in several ----------------.                 v
//!           '-- RTS --> Announced --ClearToSend--> Frames ------> Sent
//!           |              |--Ask---------> Shared ------^
//!           |              '--KeyRequest--> RemoteRead --^
//!           '-- RTS, with a loan -------------^
//! ```
//! A send also ends in any phase after `Queued` when the receiver has copied its data, or does not want it.

mod message;
mod numbers;
pub mod whole;

use ucs::{Error, Result, error};
use uct::raw::{Offer, RawOperations};
use uct::{Capabilities, Status, Token};
use zerocopy::IntoBytes;

pub use self::message::{Awaits, Delivery, Heading};
use self::numbers::Reserved;
use super::connection::{ChannelPath, Connections, Interfaces, Path, Queue, Step, Way, cost};
use super::rendezvous::Method;
use super::rendezvous::pipeline::{Outflow, Sent, first_part};
use super::rendezvous::rdma_read::{Source, memory_of};
use super::request::{Op, Requests};
use crate::buffer::Staged;
use crate::ids::{ChannelId, MessageNumber, RequestId, SendId};
use crate::table::Table;
use crate::wire::{self, Control, Refusal, Start, malformed};
use crate::{Buffer, Context, Memory, Protocol};

enum Phase {
    Queued,
    Announced,
    RemoteRead(Source),
    /// The receiver may be copying from our GPU.
    Shared,
    Frames(Outflow),
    /// All frames have been handed to the transport.
    Sent,
}

struct SendState {
    request: RequestId,
    channel: ChannelId,
    is_am: bool,
    key: u64,
    header: Vec<u8>,
    /// `None` for a batch's notification: the request's buffer is the batch's, and is not sent.
    len: Option<usize>,
    delivery: Delivery,
    awaits: Awaits,
    phase: Phase,
    number: MessageNumber,
    /// Open until the last frame, and until then either side may finish the copying.
    offer: Option<Offer>,
}

/// What came of trying to end a send early.
#[derive(PartialEq)]
pub enum Withdrawal {
    Withdrawn,
    /// The receiver had copied the data, so it has succeeded.
    Finished,
    Refused,
}

#[derive(Default)]
pub struct Sends {
    table: Table<SendId, SendState>,
    /// Offers that their receivers are done with.
    spent: Vec<(Path, Offer)>,
    reserved: Reserved,
}

impl Sends {
    /// Makes a request a send, which its channel is to queue.
    pub fn begin(
        &mut self,
        requests: &mut Requests,
        request: RequestId,
        heading: Heading<'_>,
        delivery: Delivery,
        awaits: Awaits,
    ) {
        let len = Some(requests[request].buffer().len());
        self.insert(requests, request, heading, len, delivery, awaits);
    }

    /// [`begin`](Self::begin), for the request of a batch whose blocks have been moved.
    pub fn begin_notification(&mut self, requests: &mut Requests, request: RequestId, heading: Heading<'_>) {
        self.insert(requests, request, heading, None, Delivery::Eager, Awaits::Write);
    }

    /// Sends a synchronous message in one frame, if nothing is in the way. Otherwise it gives the buffer back.
    #[inline(always)]
    pub fn try_synchronous(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        interfaces: &mut Interfaces,
        ChannelPath { channel: id, path }: ChannelPath,
        tag: u64,
        buffer: Buffer,
    ) -> Result<RequestId, Buffer> {
        let (request, channel) = (requests.next_id(), &net.channels[id]);
        let fits = |len: usize| size_of::<Start>() + len < channel.fast_below() && channel.admits(false, len);
        let Some(data) = buffer.short().filter(|data| fits(data.len()) && !channel.leaves_to_peer(&buffer)) else {
            return Err(buffer);
        };
        let (len, number) = (data.len(), self.next_number(requests, net, id));
        let (channel, flags) = (&mut net.channels[id], Start::SYNCHRONOUS);
        let start = Start {
            key: tag.into(),
            len: (len as u64).into(),
            request: request.0.into(),
            number: number.0.into(),
            flags,
        };
        let sent = whole::send_synchronous(&mut interfaces[path.transport], path.endpoint, &start, data);
        let Ok(status) = sent else { return Err(buffer) };
        channel.spend(false, len);
        channel.counts().add_whole(len, len);
        if status == Status::Done(()) {
            return Ok(requests.begin(id, Op::AwaitingMatch(number), buffer, len));
        }
        let send = self.table.insert(SendState {
            request,
            channel: id,
            is_am: false,
            key: tag,
            header: Vec::new(),
            len: Some(len),
            delivery: Delivery::Auto,
            awaits: Awaits::Both,
            phase: Phase::Sent,
            number,
            offer: None,
        });
        Ok(requests.begin(id, Op::Send(send), buffer, len))
    }

    fn insert(
        &mut self,
        requests: &mut Requests,
        request: RequestId,
        heading: Heading<'_>,
        len: Option<usize>,
        delivery: Delivery,
        awaits: Awaits,
    ) {
        let (Heading { is_am, key, header }, channel) =
            (heading, requests[request].channel().expect("a send has a channel"));
        let (header, phase, number) = (header.to_vec(), Phase::Queued, MessageNumber::default());
        let state =
            SendState { request, channel, is_am, key, header, len, delivery, awaits, phase, number, offer: None };
        requests[request].set_op(Op::Send(self.table.insert(state)));
    }

    /// The send that the receiver's answer names. If it was cancelled, word of that is on its way.
    fn named(&mut self, requests: &Requests, channel: ChannelId, request: RequestId) -> Option<SendId> {
        let Op::Send(id) = requests.pending(request)? else { return None };
        match &mut self.table[id] {
            send if send.channel != channel || matches!(send.phase, Phase::Queued) => return None,
            SendState { phase: Phase::RemoteRead(source), .. } => source.on_answer(),
            _ => {}
        }
        Some(id)
    }

    /// Ends a send whose offer, if it has one, can no longer be taken.
    pub fn finish(&mut self, requests: &mut Requests, id: SendId, result: Result<()>) {
        // The state goes first: it may hold a registration of the buffer.
        let request = self.table.remove(id).request;
        requests.finish(request, result);
    }

    /// Moves a queued send on by one frame.
    pub fn step(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        interface: &mut uct::Operations,
        context: &Context,
        id: SendId,
    ) -> Result<Step> {
        let send = &mut self.table[id];
        let (channel, buffer) = (&mut net.channels[send.channel], requests[send.request].buffer());
        let (path, transport) = (channel.path(), &mut net.transports[channel.path().transport]);
        let flow = match &mut send.phase {
            Phase::Queued => return self.start(requests, net, interface, context, id),
            Phase::RemoteRead(source) => {
                return source
                    .expose(context, (send.channel, channel), interface, send.number, buffer)
                    .map(|()| Step::Next);
            }
            Phase::Frames(flow) => flow,
            Phase::Announced | Phase::Shared | Phase::Sent => return Ok(Step::Next),
        };
        let sent = flow.send_next(channel, interface, transport.frame(), send.number, buffer, send.request.token())?;
        let Sent::Last(status) = sent else { return Ok(Step::Again) };
        if let Some(offer) = send.offer.take() {
            interface.offers().withdraw(path.endpoint, offer);
            transport.count_sent(Protocol::Pipeline, flow.end());
        }
        Ok(self.on_last_frame(requests, id, status))
    }

    #[inline]
    fn next_number(&mut self, requests: &Requests, net: &mut Connections, channel: ChannelId) -> MessageNumber {
        let in_use = || {
            requests.on_channel(channel).into_iter().filter_map(|request| match requests[request].op() {
                Op::Send(id) => Some(self.table[id].number),
                Op::AwaitingMatch(number) => Some(number),
                _ => None,
            })
        };
        loop {
            let number = net.channels[channel].next_message_number();
            if self.reserved.admits(channel, number, in_use) {
                return number;
            }
        }
    }

    /// Whether the receiver's device may be reading a send's buffer.
    pub fn is_being_read(&self, id: SendId) -> bool {
        match &self.table[id].phase {
            Phase::RemoteRead(source) => source.is_matched(),
            phase => matches!(phase, Phase::Shared),
        }
    }

    /// The receiver asks to copy `len` bytes from our GPU. False if the send has ended.
    pub fn lend(
        &mut self,
        requests: &mut Requests,
        channel: ChannelId,
        request: RequestId,
        len: usize,
    ) -> Result<bool> {
        let Some(id) = self.named(requests, channel, request) else { return Ok(false) };
        let (send, gpu) = (&mut self.table[id], requests[request].buffer().staged().and_then(Staged::gpu));
        if !matches!(send.phase, Phase::Announced | Phase::Shared) || gpu.is_none() || Some(len) > send.len {
            return Err(malformed());
        }
        send.phase = Phase::Shared;
        Ok(true)
    }

    pub fn is_lent(&self, requests: &Requests, request: RequestId) -> bool {
        matches!(requests.pending(request), Some(Op::Send(id)) if matches!(self.table[id].phase, Phase::Shared))
    }

    /// Sends a message's first frame.
    fn start(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        interface: &mut uct::Operations,
        context: &Context,
        id: SendId,
    ) -> Result<Step> {
        let SendState { channel, is_am, .. } = self.table[id];
        if is_am && !net.channels.admit_active(channel) {
            return Ok(Step::Wait);
        }
        let number = self.next_number(requests, net, channel);
        let send = &mut self.table[id];
        let (channel, buffer, len) =
            (&mut net.channels[send.channel], requests[send.request].buffer(), send.len.unwrap_or(0));
        let (endpoint, transport, memory) =
            (channel.path().endpoint, &mut net.transports[channel.path().transport], memory_of(interface, buffer));
        let is_eager = match send.delivery {
            Delivery::Auto => !transport.table().select(memory, len).is_rendezvous(),
            delivery => delivery == Delivery::Eager,
        };
        let lacks_credit = is_eager && !send.is_am && !channel.credit().covers(cost(len));
        if lacks_credit && !channel.credit().is_denied() {
            net.channels.ask_for_credit(send.channel, len);
            return Ok(Step::Wait);
        }
        send.number = number;
        let heading = Heading { is_am: send.is_am, key: send.key, header: &send.header };
        let (key, request, number) = (send.key.into(), send.request.0.into(), send.number.0.into());
        let mut start = Start { key, len: (len as u64).into(), request, number, flags: heading.flags() };

        if !is_eager || lacks_credit {
            let protocol = transport.table().select_rendezvous(memory, len);
            let is_reachable =
                protocol != Protocol::Read && (protocol != Protocol::Pipeline || interface.attributes().pull.is_some());
            let bytes = buffer.view().filter(|_| is_reachable);
            let lent = buffer.view().filter(|_| protocol == Protocol::Read && memory == Memory::Allocated);
            let mut lent = lent.and_then(|bytes| interface.device().lend(endpoint, bytes));
            let method = Method::new(
                protocol,
                bytes.and_then(|bytes| buffer.with_span(|span| interface.offers().offer(endpoint, bytes, span))),
                lent.as_ref().map(|lent| lent.loan()),
            );
            let is_shareable = buffer.staged().and_then(Staged::gpu).is_some()
                && transport.capabilities().contains(Capabilities::MAPPED)
                && context.settings().cuda_ipc();
            let method = match buffer.staged() {
                _ if is_shareable => Method::Gpu,
                // A refusal is known before the RTS, so it costs no round trip.
                Some(job) if interface.attributes().read.is_some() => {
                    job.register(interface, send.channel, false).map_or(method, |_| Method::RdmaRead(None))
                }
                _ => method,
            };
            let method = match method {
                Method::Pipeline(Some(offer)) => {
                    match net.exchanges(send.channel).map(|exchanges| exchanges.on_send(send.request, len)) {
                        Some(Way::Pull) => Method::PeerCopy(offer),
                        _ => method,
                    }
                }
                _ => method,
            };
            start.flags |= method.flags();
            let channel = &mut net.channels[send.channel];
            let prefix = [start.as_bytes(), method.bytes(), heading.header];
            if let Err(error) = channel.send_range(interface, wire::START, &prefix, buffer, 0..0, Token::IGNORED) {
                method.offer().into_iter().for_each(|offer| _ = interface.offers().withdraw(endpoint, offer));
                lent.iter_mut().for_each(|lent| lent.settle());
                return Err(error);
            }
            if is_am {
                channel.spend(true, heading.header.len());
            } else if lacks_credit {
                net.budget.note_denied(&mut net.timers, send.request);
            }
            send.phase = lent.map_or(Phase::Announced, |lent| Phase::RemoteRead(Source::Lent(lent)));
            send.offer = method.offer();
            return Ok(Step::Next);
        }

        let (word, is_synchronous) = (send.key.to_le_bytes(), send.awaits == Awaits::Both);
        start.flags |= if is_synchronous { Start::SYNCHRONOUS } else { 0 };
        let (frame, first): (u8, &[u8]) =
            match is_synchronous || word.len() + heading.header.len() + len > transport.frame() {
                false => (heading.frame(), &word),
                true => (wire::START, start.as_bytes()),
            };
        let room = transport.frame() - first.len() - heading.header.len();
        let count = if len <= room { len } else { first_part(transport.capabilities(), room) };
        let token = if count == len { send.request.token() } else { Token::IGNORED };
        let status = channel.send_range(interface, frame, &[first, heading.header], buffer, 0..count, token)?;
        channel.spend(is_am, heading.header.len() + len);
        if count < len {
            transport.count_sent(Protocol::Fragmented, len);
            send.phase = Phase::Frames(Outflow::new(count, len));
            return Ok(Step::Again);
        }
        transport.count_whole(len + heading.header.len(), len);
        Ok(self.on_last_frame(requests, id, status))
    }

    fn on_last_frame(&mut self, requests: &mut Requests, id: SendId, status: Status) -> Step {
        self.table[id].phase = Phase::Sent;
        if status == Status::Done(()) {
            self.on_written(requests, id, Ok(()));
        }
        Step::Next
    }

    pub fn on_written(&mut self, requests: &mut Requests, id: SendId, result: Result<()>) {
        match self.table[id].awaits.after(Awaits::Write).filter(|_| result.is_ok()) {
            Some(awaits) => self.table[id].awaits = awaits,
            None => self.finish(requests, id, result),
        }
    }

    /// The receiver's budget is used up. A small grant may follow at once, and the message that asked must not ask for ever.
    pub fn on_deny(&mut self, requests: &Requests, net: &mut Connections, channel: ChannelId) {
        net.channels[channel].credit().on_deny();
        net.channels.schedule_send(channel);
        if let Some(Op::Send(id)) = net.channels[channel].head(Queue::Ordered).and_then(|head| requests.pending(head))
            && let send @ SendState { phase: Phase::Queued, is_am: false, .. } = &mut self.table[id]
        {
            send.delivery = Delivery::Rendezvous;
            net.budget.note_denied(&mut net.timers, send.request);
        }
    }

    /// The receiver asks for `len` bytes in frames, or with `None` for a key.
    pub fn on_asked(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        channel: ChannelId,
        request: RequestId,
        len: Option<usize>,
    ) -> Result<()> {
        let Some(id) = self.named(requests, channel, request) else { return Ok(()) };
        let send = &mut self.table[id];
        send.phase = match (&send.phase, len) {
            (Phase::Announced | Phase::RemoteRead(Source::Lent(_)), None) => Phase::RemoteRead(Source::KeyRequested),
            (
                Phase::Announced
                | Phase::Shared
                | Phase::RemoteRead(Source::Lent(_) | Source::Exposed(_) | Source::OnGpu(_)),
                Some(len),
            ) if Some(len) <= send.len => {
                if send.offer.is_none() {
                    net.transport_of(channel).count_sent(Protocol::Pipeline, len);
                }
                if let Some(job) = requests[request].buffer().staged()
                    && net.transport_of(channel).capabilities().contains(Capabilities::DEVICE_RMA)
                {
                    job.note_refusal(channel, error!(Unsupported, "the receiver has asked for frames"));
                }
                Phase::Frames(Outflow::new(0, len))
            }
            _ => return Err(malformed()),
        };
        send.awaits = Awaits::Write;
        net.channels[channel].enqueue(Queue::Bulk, request);
        net.channels.schedule_send(channel);
        Ok(())
    }

    /// The receiver has matched a message, or has `copied` it by that protocol.
    #[inline(always)]
    pub fn on_acknowledged(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        channel: ChannelId,
        request: RequestId,
        copied: Option<Protocol>,
    ) {
        if awaits_match(requests, channel, request) {
            return requests.succeed(request);
        }
        self.on_answered(requests, net, channel, request, copied);
    }

    #[inline(never)]
    fn on_answered(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        channel: ChannelId,
        request: RequestId,
        copied: Option<Protocol>,
    ) {
        let Some(id) = self.named(requests, channel, request) else { return };
        let send = &mut self.table[id];
        match (&send.phase, copied) {
            (Phase::Announced | Phase::Shared, _) => {
                self.finish_copied(requests, net, id, copied.unwrap_or(Protocol::Pipeline))
            }
            (Phase::RemoteRead(_), _) => {
                requests[request].buffer().staged().inspect(|job| job.note_rdma(job.len()));
                self.finish_copied(requests, net, id, Protocol::Read)
            }
            (_, Some(protocol)) if send.offer.is_some() => self.finish_copied(requests, net, id, protocol),
            _ => match send.awaits.after(Awaits::Match) {
                Some(awaits) => send.awaits = awaits,
                None => self.finish(requests, id, Ok(())),
            },
        }
    }

    pub fn on_refused(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        channel: ChannelId,
        request: RequestId,
        refusal: Refusal,
    ) {
        let id = self.named(requests, channel, request);
        if id.is_none() && !awaits_match(requests, channel, request) {
            return;
        }
        requests[request].outcome().value = refusal.code.cast_unsigned().into();
        let refused = Err(Error::new(refusal.kind, "the receiver refused the message"));
        let Some(id) = id else { return requests.finish(request, refused) };
        self.retire_offer(net, id);
        self.finish(requests, id, refused);
    }

    fn finish_copied(&mut self, requests: &mut Requests, net: &mut Connections, id: SendId, protocol: Protocol) {
        let SendState { channel, len, .. } = self.table[id];
        net.transport_of(channel).count_sent(protocol, len.unwrap_or(0));
        self.retire_offer(net, id);
        self.finish(requests, id, Ok(()));
    }

    /// Leaves an offer that the receiver is done with to be ended when the transport is free.
    fn retire_offer(&mut self, net: &mut Connections, id: SendId) {
        let send = &mut self.table[id];
        if let Some(offer) = send.offer.take() {
            self.spent.push((net.channels[send.channel].path(), offer));
            net.channels.schedule_send(send.channel);
        }
    }

    pub fn end_spent_offers(&mut self, interfaces: &mut Interfaces) {
        self.spent
            .drain(..)
            .for_each(|(path, offer)| _ = interfaces[path.transport].offers().withdraw(path.endpoint, offer));
    }

    /// Ends a send's offer. False if the receiver has taken the data.
    pub fn withdraw_offer(&mut self, net: &Connections, interfaces: &mut Interfaces, id: SendId) -> bool {
        let path = net.channels[self.table[id].channel].path();
        self.table[id]
            .offer
            .take()
            .is_none_or(|offer| interfaces[path.transport].offers().withdraw(path.endpoint, offer))
    }

    /// Ends a send with `error` if it can be as though it had never been posted, or if it `must` end.
    pub fn withdraw(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        interfaces: &mut Interfaces,
        id: SendId,
        error: Error,
        must: bool,
    ) -> Withdrawal {
        let SendState { channel, number, len, ref mut phase, .. } = self.table[id];
        let (is_reversible, has_begun) = match phase {
            Phase::Queued => (len.is_some(), false),
            Phase::Announced => (true, true),
            Phase::RemoteRead(source) => (source.withdraw(), true),
            Phase::Shared | Phase::Frames(_) => (false, true),
            Phase::Sent => (false, false),
        };
        if !is_reversible && !must {
            return Withdrawal::Refused;
        }
        if !self.withdraw_offer(net, interfaces, id) {
            self.finish_copied(requests, net, id, Protocol::Pull);
            return Withdrawal::Finished;
        }
        if has_begun {
            // A receive may wait for this message, and the caller has no reason to make progress soon.
            net.channels.notify_now(interfaces, channel, Control::Cancel { number });
        }
        self.finish(requests, id, Err(error));
        Withdrawal::Withdrawn
    }

    pub fn check_invariants(&self, requests: &Requests) {
        for (id, send) in self.table.iter() {
            assert_eq!(requests.pending(send.request), Some(Op::Send(id)), "{id:?} has lost its request");
            assert_eq!(requests[send.request].channel(), Some(send.channel), "{id:?} has lost its channel");
            assert!(send.offer.is_none() || matches!(send.phase, Phase::Announced | Phase::Frames(_)), "a stray offer");
        }
    }
}

/// Whether a receiver's answer names a synchronous send that has no state.
#[inline]
fn awaits_match(requests: &Requests, channel: ChannelId, request: RequestId) -> bool {
    matches!(requests.pending(request), Some(Op::AwaitingMatch(_))) && requests[request].channel() == Some(channel)
}
