//! The parts of an engine, for the code that joins them. Each keeps its own state private.

use std::sync::Arc;
use std::time::Instant;

use ucs::Result;

use super::connection::{Budget, ChannelPath, Connections, Interfaces, Queue, Transports};
use super::gpu::{GpuPart, Others};
use super::recv::Receives;
use super::request::{Op, Requests};
use super::rma::Rma;
use super::send::Sends;
use super::stream::Streams;
use crate::ids::{ChannelId, TransportId};
use crate::inbox::WorkerInbox;
use crate::{Context, Stats};

/// Whose rules a worker follows where the Rust API and UCX's differ.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Conventions {
    #[default]
    Rust,
    /// A forced close never ends the peer's own endpoint, a graceful one does not wait long for a message's receive, and
    /// unread stream bytes are buffered at once.
    Ucx,
}

/// Calls of progress in a row that may end after one frame.
const SHORTCUTS: u32 = 7;
/// The same while messages go one way. Receives then take them with no progress, and a round costs several of those.
const ONE_WAY_SHORTCUTS: u32 = 31;

/// What a run of one frame has brought. Progress looks at its channel first, for another such.
#[derive(Clone, Copy, PartialEq)]
pub enum Likely {
    /// A tagged message for the first receive that waits.
    Expected,
    /// An active message.
    Active,
    Other,
    /// Nothing that is needed yet: the run has ended at its quota, and the user has many messages to take.
    Backlog,
}

/// Lets progress end after one frame, while requests and replies alternate.
#[derive(Default)]
pub struct Shortcut {
    likely: Option<(Likely, ChannelPath)>,
    /// How many more calls may do so, before a whole round is due.
    left: u32,
    /// The channel of the last run that filled one raw receive, and the frames that we had sent on it by then.
    sent: Option<(ChannelId, u64)>,
    /// The same was so at the run before, so that channel's messages are not answers.
    is_one_way: bool,
}

impl Shortcut {
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.left > 0
    }

    #[inline]
    pub fn likely(&self) -> Option<(Likely, ChannelPath)> {
        self.likely.filter(|_| self.is_allowed())
    }

    #[inline]
    pub fn expect(&mut self, likely: Option<(Likely, ChannelPath)>) {
        (self.likely, self.is_one_way) = (likely, false);
    }

    /// Expects another kind of frame on the same channel.
    #[inline]
    pub fn revise(&mut self, kind: Likely) {
        self.likely.iter_mut().for_each(|likely| likely.0 = kind);
    }

    /// Notes a run that has filled one raw receive, on a channel that has sent so many `frames`.
    #[inline]
    pub fn note_lone_fill(&mut self, channel: ChannelId, frames: u64) {
        self.is_one_way = self.sent.replace((channel, frames)) == Some((channel, frames));
        if self.is_one_way {
            self.left = ONE_WAY_SHORTCUTS;
        }
    }

    /// Whether the next message is likely to be in its ring before its receive is posted.
    #[inline]
    pub fn is_one_way(&self) -> bool {
        self.is_one_way && self.is_allowed()
    }

    #[inline]
    pub fn note_use(&mut self) {
        self.left -= 1;
    }

    #[inline]
    pub fn note_round(&mut self) {
        self.left = SHORTCUTS;
    }

    /// Has the next call make a whole round.
    pub fn suspend(&mut self) {
        self.left = 0;
    }
}

/// The protocols are dropped before the requests, whose buffers they may have registered.
pub struct Parts {
    pub sends: Sends,
    pub receives: Receives,
    pub rma: Rma,
    pub streams: Streams,
    pub gpu: GpuPart,
    pub requests: Requests,
    pub net: Connections,
    pub shortcut: Shortcut,
    pub inbox: Arc<WorkerInbox>,
    pub context: Context,
    pub conventions: Conventions,
}

impl Parts {
    pub fn open(
        context: &Context,
        inbox: Arc<WorkerInbox>,
        conventions: Conventions,
        now: fn() -> Instant,
    ) -> Result<(Self, Interfaces)> {
        let (transports, interfaces) = Transports::open(context, inbox.can_sleep())?;
        interfaces.iter().try_for_each(|(_, interface)| inbox.watch(interface))?;
        let settings = context.settings();
        // That threshold asks for every send to be buffered, which a budget would undo.
        let is_unbounded = !settings.is_given("RUCX_UNEXPECTED_BUDGET")
            && [true, false]
                .iter()
                .any(|&is_intra_node| settings.rendezvous_threshold_for(is_intra_node) == Some(usize::MAX));
        let budget = Budget::new(if is_unbounded { usize::MAX } else { *settings.unexpected_budget() });
        let parts = Self {
            sends: Sends::default(),
            receives: Receives::new(now)?,
            rma: Rma::new(now),
            streams: Streams::new(conventions == Conventions::Ucx),
            gpu: GpuPart::new(context, inbox.clone()),
            requests: Requests::new(inbox.clone()),
            net: Connections::new(interfaces[TransportId(0)].address().id(), transports, budget),
            shortcut: Shortcut::default(),
            inbox,
            context: context.clone(),
            conventions,
        };
        Ok((parts, interfaces))
    }

    pub fn split_gpu(&mut self) -> (&mut GpuPart, Others<'_>) {
        let Self { gpu, sends, receives, requests, net, context, .. } = self;
        (gpu, Others { sends, receives, requests, net, context })
    }

    pub fn stats(&self) -> Stats {
        let Self { requests, receives, net, .. } = self;
        let queued = net.channels.iter().flat_map(|(_, channel)| channel.queued());
        let ([gpu_staged, gpu_direct], raw) = (self.gpu.moved(), receives.raw_receives());
        Stats {
            transports: net.stats(),
            connections: net.channels.len(),
            requests: requests.all().count() + raw,
            posted_receives: requests.all().filter(|slot| slot.op() == Op::Posted).count() + raw,
            // One that was cancelled stays in line until it reaches the head.
            queued_sends: queued.filter(|&id| requests.pending(id).is_some()).count(),
            unexpected_messages: receives.unmatched().queued(),
            unexpected_bytes: net.budget.held(),
            unhandled_messages: receives.unhandled(),
            gpu_staged,
            gpu_direct,
        }
    }

    /// Whether any send, put, get or close is unfinished.
    pub fn has_outgoing(&self) -> bool {
        !self.net.channels.sending().is_empty()
            || self.net.channels.iter().any(|(id, _)| self.requests.count_on(id) > 0)
    }

    /// Panics unless what each part keeps agrees with the others.
    pub fn check_invariants(&mut self) {
        self.requests.check_invariants();
        self.net.check_invariants();
        self.sends.check_invariants(&self.requests);
        self.rma.check_invariants(&self.requests);
        let held = self.receives.check_invariants(&mut self.requests, &self.net) + self.streams.check_invariants();
        assert_eq!(held, self.net.budget.held(), "the budget is miscounted");
        for (id, channel) in self.net.channels.iter().filter(|(_, channel)| channel.is_up()) {
            let is_stale = channel.head(Queue::Ordered).is_some_and(|head| self.requests.pending(head).is_none());
            let has_turn = self.net.channels.sending().contains(&id) || channel.is_draining();
            assert!(!is_stale || has_turn, "an ended request holds up the queue of {id:?}");
        }
        let mut channels = self.requests.all().filter_map(|slot| slot.channel());
        assert!(channels.all(|id| self.net.channels.get(id).is_some()), "a channel has gone");
        if let Some((_, ChannelPath { channel, path })) = self.shortcut.likely {
            assert_eq!(self.net.channel_at(path.transport, path.endpoint), Some(channel), "the shortcut is stale");
        }
    }
}
