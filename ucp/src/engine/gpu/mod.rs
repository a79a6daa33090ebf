//! GPU memory in the engine: its jobs, its flows, and their order with everything else. `docs/gpu.md` is the guide.
//!
//! Messages, streams and operations on host regions need only the jobs, through `buffer/copy.rs`. Flows are for GPU
//! regions, and for copies from GPU to GPU.
//!
//! A flow ends on the device, later than its frames arrive. So a *barrier* follows each put or get in its channel's queue,
//! and holds up the rest until the device has the data. It lets only more of its own kind pass.

mod flow;
mod flows;
mod operation;
mod pull;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Wake, Waker};

use foldhash::HashMap;
use ucs::{Error, ErrorKind, Result, error};
use uct::Capabilities;
use uct::raw::RawAddress;

use self::flows::{Flows, Leftovers};
pub use self::operation::Operation;
use super::connection::{Connections, Interfaces, Step};
use super::recv::Receives;
use super::request::{Barrier, Op, Requests};
use super::rma::Notification;
use super::send::Sends;
use crate::buffer::Staging;
use crate::ids::{ChannelId, RequestId, TransportId};
use crate::inbox::WorkerInbox;
use crate::limits::GPU_OPERATIONS;
use crate::stats::print_report;
use crate::{Buffer, Context, Traffic};

/// The parts that it uses.
pub struct Others<'a> {
    pub sends: &'a mut Sends,
    pub receives: &'a mut Receives,
    pub requests: &'a mut Requests,
    pub net: &'a mut Connections,
    pub context: &'a Context,
}

struct PerChannel {
    flows: Flows,
    /// The puts and gets that are in the channel's queue, in its order.
    queued: VecDeque<(RequestId, Operation)>,
    /// Gets from host regions whose data the device may not have yet, and puts whose source a peer may still map. Each is
    /// with its barrier.
    landing: VecDeque<[RequestId; 2]>,
}

struct Attention(Arc<WorkerInbox>);

impl Wake for Attention {
    fn wake(self: Arc<Self>) {
        self.0.call_attention();
    }
}

pub struct GpuPart {
    /// One while rounds have anything to look at here, and else zero.
    busy: usize,
    /// The next round has work that nothing will announce.
    is_due: bool,
    staging: Staging,
    channels: HashMap<ChannelId, PerChannel>,
    left: Leftovers,
    /// The last reason why a channel's bytes could not go from GPU to GPU.
    unshared: HashMap<ChannelId, Error>,
    waker: Waker,
    has_warned: bool,
    /// `UCX_PROTO_INFO` asks which way GPU memory goes, and that has not been shown.
    owes_report: bool,
}

fn sharing_on(net: &Connections, context: &Context, transport: TransportId) -> Result<()> {
    let name = net.transports[transport].stats().transport;
    if !net.transports[transport].capabilities().contains(Capabilities::MAPPED) {
        return Err(error!(Unsupported, "{name} does not map its peer's memory"));
    }
    if context.settings().cuda_ipc() { Ok(()) } else { Err(error!(Unsupported, "UCX_TLS leaves out cuda_ipc")) }
}

fn has_rdma(net: &Connections, transport: TransportId) -> bool {
    net.transports[transport].capabilities().contains(Capabilities::DEVICE_RMA)
}

/// Why a transport stages all GPU memory, if it does.
fn why_always_staged(net: &Connections, context: &Context, transport: TransportId) -> Option<Error> {
    sharing_on(net, context, transport).err().filter(|_| !has_rdma(net, transport))
}

fn is_near(others: &Others<'_>, channel: ChannelId) -> bool {
    let peer = &others.net.peers[others.net.channels[channel].peer()];
    peer.address().is_some_and(|address| address.is_on_host_of(others.context.domain()))
}

/// Succeeds if a channel's bytes may go from GPU to GPU.
fn sharing(others: &Others<'_>, channel: ChannelId) -> Result<()> {
    sharing_on(others.net, others.context, others.net.channels[channel].path().transport)
}

impl GpuPart {
    pub fn new(context: &Context, inbox: Arc<WorkerInbox>) -> Self {
        let (staging, (channels, left, unshared)) = (Staging::new(context.gpu().clone()), Default::default());
        let (waker, owes_report) = (Arc::new(Attention(inbox)).into(), *context.settings().protocol_info());
        Self { busy: 0, is_due: false, staging, channels, left, unshared, waker, has_warned: false, owes_report }
    }

    #[inline]
    pub fn busy(&self) -> usize {
        self.busy
    }

    pub fn is_due(&self) -> bool {
        self.is_due
    }

    /// Has the next round act on news that was taken outside one.
    pub fn make_due(&mut self) {
        (self.busy, self.is_due) = (1, true);
    }

    /// What has gone through pinned buffers, and what from GPU to GPU.
    pub fn moved(&self) -> [Traffic; 2] {
        self.staging.moved()
    }

    /// Makes a buffer a job of this worker, and gives what its request is to hold. See [`Staging::bind`].
    pub fn bind(
        &mut self,
        others: &Others<'_>,
        buffer: Buffer,
        blocks: Option<&mut dyn Iterator<Item = Range<usize>>>,
    ) -> Result<Buffer, (Error, Buffer)> {
        if let (true, Err(error)) = (buffer.is_on_gpu(), others.context.gpu().check_allowed()) {
            return Err((error, buffer));
        }
        if std::mem::take(&mut self.owes_report) {
            for (index, state) in others.net.transports.iter().enumerate().filter(|(_, state)| state.carries_data()) {
                let why = why_always_staged(others.net, others.context, TransportId(index));
                let way = crate::gpu::describe_way(state.stats().transport, why.as_ref());
                print_report(format_args!("rucx: GPU memory on {}: {way}\n", state.stats().transport));
            }
        }
        self.busy = 1;
        self.staging.bind(buffer, blocks)
    }

    /// Why a channel's bytes are staged, if they are.
    pub fn why_staged(&self, others: &Others<'_>, channel: ChannelId) -> Option<Error> {
        let transport = others.net.channels[channel].path().transport;
        why_always_staged(others.net, others.context, transport).or_else(|| self.unshared.get(&channel).cloned())
    }

    /// Notes that GPU memory is about to use a channel, and warns if its transport takes the long way to a near peer.
    /// Where there is RDMA, that is known of a message only when it has been refused.
    pub fn note_use(&mut self, others: &Others<'_>, interfaces: &Interfaces, id: ChannelId, is_message: bool) {
        let channel = &others.net.channels[id];
        if !self.has_warned
            && others.context.settings().cuda_ipc()
            && !(is_message && has_rdma(others.net, channel.path().transport))
            && is_near(others, id)
            && let Err(why) = sharing(others, id)
            && interfaces[channel.path().transport].attributes().transport != uct::Transport::Sim
        {
            self.warn(&why);
        }
    }

    fn warn(&mut self, why: &Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("GPU memory is staged through the host for a peer on this host: {}", why.cause());
        }
    }

    fn channel(&mut self, id: ChannelId) -> &mut PerChannel {
        self.busy = 1;
        let new = || PerChannel { flows: Flows::new(id), queued: VecDeque::new(), landing: VecDeque::new() };
        self.channels.entry(id).or_insert_with(new)
    }

    /// Keeps the operation of a request that its channel is to queue.
    pub fn begin(&mut self, channel: ChannelId, request: RequestId, operation: Operation) {
        self.channel(channel).queued.push_back((request, operation));
    }

    /// Has a barrier wait until every device has finished with a request's buffer.
    pub fn await_landing(&mut self, channel: ChannelId, request: RequestId, barrier: RequestId) {
        self.channel(channel).landing.push_back([request, barrier]);
    }

    pub fn has_begun(&self, channel: Option<ChannelId>, request: RequestId) -> bool {
        channel.and_then(|channel| self.channels.get(&channel)).is_some_and(|known| known.flows.has_begun(request))
    }

    /// Moves the put, get or barrier at the head of a channel's queue on.
    pub fn step(&mut self, others: &mut Others<'_>, channel: ChannelId, request: RequestId) -> Step {
        let PerChannel { flows, queued, landing } = self.channel(channel);
        // Those that were cancelled have left the channel's queue unseen.
        while queued.front().is_some_and(|(first, _)| others.requests.pending(*first).is_none()) {
            queued.pop_front();
        }
        let op = others.requests[request].op();
        if let Op::GpuBarrier(kind) = op {
            let next_barrier = others.net.channels[channel].queued().nth(2).and_then(|id| others.requests.pending(id));
            let is_followed = next_barrier == Some(op);
            let has_landed = || {
                (kind == Barrier::HostGet || flows.operations() == 0)
                    && landing.iter().all(|&[_, other]| other != request)
            };
            if !is_followed && !has_landed() {
                return Step::Wait;
            }
            others.requests.finish(request, Ok(()));
        } else if flows.operations() >= GPU_OPERATIONS {
            return Step::Wait;
        } else if let Some((_, operation)) = queued.pop_front() {
            flows.begin(others, request, operation, true);
            self.is_due = true;
        }
        Step::Next
    }

    /// An error is the peer's breach of the protocol.
    pub fn on_frame(&mut self, others: &mut Others<'_>, channel: ChannelId, bytes: &[u8]) -> Result<()> {
        self.channel(channel);
        self.is_due = true;
        let known = self.channels.get_mut(&channel).expect("it was just made");
        known.flows.on_frame(others, &self.staging, &mut self.left, bytes)
    }

    pub fn forget_channel(&mut self, channel: ChannelId) {
        self.channels.remove(&channel).into_iter().for_each(|mut known| known.flows.clear());
        self.unshared.remove(&channel);
        self.staging.forget_channel(channel);
        self.left.unshared.retain(|(other, _)| *other != channel);
    }

    /// Gives their buffers back to the requests whose device has finished. Tells whether that has finished anything.
    pub fn settle(&mut self, requests: &mut Requests) -> bool {
        let mut settled = Vec::new();
        let has_news = self.staging.poll(&mut settled) || !settled.is_empty();
        settled.into_iter().for_each(|(request, buffer, status)| requests.on_settled(request, buffer, status));
        has_news
    }

    /// Gives every flow a turn, and counts what that did.
    pub fn advance(&mut self, others: &mut Others<'_>, interfaces: &mut Interfaces) -> usize {
        for fetch in others.receives.inbound().take_gpu_fetches() {
            if others.receives.inbound().is_fetching(fetch) {
                self.channel(fetch.channel).flows.fetch(fetch);
            }
        }
        for (channel, why) in self.staging.take_refusals() {
            if is_near(others, channel) {
                self.warn(&why);
            }
            self.unshared.insert(channel, why);
        }
        let mut count = others.receives.inbound().resume_held(others.requests);
        self.is_due = false;
        for (&id, PerChannel { flows, landing, .. }) in self.channels.iter_mut() {
            while landing.front().is_some_and(|&[request, _]| has_landed(others.requests, request)) {
                landing.pop_front();
                others.net.channels.schedule_send(id);
            }
            if !flows.is_idle() {
                let interface = &mut interfaces[others.net.channels[id].path().transport];
                let (done, is_due) = flows.advance(others, interface, &self.waker, &mut self.left);
                (count, self.is_due) = (count + done, self.is_due || is_due);
            }
        }
        // A recall is the owner's right, and no fault of the way.
        for (channel, why) in std::mem::take(&mut self.left.unshared) {
            if why.kind() != ErrorKind::Cancelled {
                self.warn(&why);
                self.unshared.insert(channel, why);
            }
        }
        let is_idle = |known: &PerChannel| known.flows.is_idle() && known.landing.is_empty();
        self.busy = usize::from(!self.staging.is_empty() || !self.channels.values().all(is_idle));
        count
    }

    /// The batches whose blocks have been moved, with their channels.
    pub fn take_notifications(&mut self) -> Vec<(ChannelId, Notification)> {
        std::mem::take(&mut self.left.notifications)
    }

    /// A quick guess that a round has something to do here.
    pub fn is_ready(&self) -> bool {
        self.busy > 0 && (self.is_due || self.staging.is_ready())
    }

    /// True if nothing is to be done until the worker's attention is called, or a transport has news.
    pub fn arm(&self) -> bool {
        self.busy == 0 || (!self.is_due && self.staging.arm(&self.waker))
    }
}

/// Whether a put or a get has ended, or is now the send of its notification, and the device has its data.
fn has_landed(requests: &mut Requests, id: RequestId) -> bool {
    requests.get(id).is_none_or(|slot| {
        !matches!(slot.op(), Op::Rma(_) | Op::Gpu | Op::Settling)
            && slot.buffer().staged().is_none_or(|job| job.landed().is_some())
    })
}
