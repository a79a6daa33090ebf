//! Which of a link's transfers go over its rails, and how its requests keep their order meanwhile.
//!
//! A put or a get that is striped begins when the link's earlier requests have reached the target's memory, and nothing
//! follows it until it has ended. The read of a message is in no order with anything, unless its receiver abandons it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ucs::{Error, Result, error};

use super::adapter::Adapter;
use super::cost;
use super::ibv::Memory;
use super::pins::Grant;
use super::queue_pair::Remote;
use super::rails::{self, Answer, Keys, LoanKeys, RailQueues, Rails, RegionKeys, Transfer};
use super::send::{CompletionAction, SendResources};
use super::{LOAN_KEYS, Link, Verbs};
use crate::memory::Block;
use crate::transport::{Bonding, Driver, Payload, Registered};
use crate::{Rail, RailState, Status, Token, Transport};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Traffic {
    Message,
    OneSided,
}

/// What a striped transfer keeps until its end. The registrations are dropped before a span that the action may hold.
struct Kept {
    _registrations: Vec<Option<(u32, Arc<dyn Send + Sync>)>>,
    action: CompletionAction,
}

/// What a link has once either side has needed rails.
pub(super) struct Striping {
    rails: Rails<Kept>,
    /// The request of the link's own queue pair whose confirmation a put or a get has been refused for.
    awaited_request: Option<u64>,
    /// Drains that wait for a transfer, each with whether it asks for delivery.
    drains: Vec<(bool, Token)>,
    keys_sent: LoanKeys,
    keys_received: LoanKeys,
}

impl Striping {
    fn new(link: u32, queues: &RailQueues) -> Box<Self> {
        let (rails, (drains, keys_sent, keys_received)) = (Rails::new(link, queues), Default::default());
        Box::new(Self { rails, awaited_request: None, drains, keys_sent, keys_received })
    }

    pub fn is_idle(&self) -> bool {
        self.rails.is_idle()
    }

    /// Whether the link's next request or frame has to wait.
    #[inline(never)]
    pub fn is_awaited(&self) -> bool {
        self.rails.is_awaited()
    }

    pub fn borrows(&self) -> bool {
        self.rails.kept().any(|kept| kept.action.borrows())
    }

    /// Keeps a drain for later if it has to wait for a transfer, and tells whether it has.
    pub fn defers_drain(&mut self, delivered: bool, token: Token) -> bool {
        let waits = self.is_awaited() || (delivered && !self.is_idle());
        self.drains.extend(waits.then_some((delivered, token)));
        waits
    }

    /// Destroys the queue pairs, and only then ends the transfers.
    pub fn destroy(self, queues: &mut RailQueues, resources: &mut SendResources, error: &Error) {
        for (kept, has_succeeded) in self.rails.destroy(queues) {
            kept.finish(resources, if has_succeeded { Ok(()) } else { Err(error.clone()) });
        }
        self.drains.into_iter().for_each(|(_, token)| resources.report(token, Err(error.clone())));
    }
}

impl Kept {
    fn finish(self, resources: &mut SendResources, result: Result<()>) {
        drop(self._registrations);
        resources.finish(self.action, result);
    }
}

impl Verbs {
    fn striping(&mut self, number: u32) -> Option<&mut Striping> {
        Some(self.links.get(number)?.striping.get_or_insert_with(|| Striping::new(number, &self.rail_queues)))
    }

    fn width(&self, traffic: Traffic) -> usize {
        let settings = self.domain.settings();
        if traffic == Traffic::Message { *settings.message_rails() } else { *settings.rma_rails() }
    }

    fn is_long(&self, traffic: Traffic, len: usize) -> bool {
        match traffic {
            Traffic::Message => len >= cost::SHORTEST_STRIPED,
            Traffic::OneSided => cost::striping_in_order_pays(len, self.shared.adapter.port.gigabits),
        }
    }

    /// Registers a buffer with the further ports of a link's rails, if `moved` of its bytes are worth striping. The first
    /// such buffer has the rails dialled.
    #[inline]
    pub(super) fn register_for_rails(
        &mut self,
        (number, traffic): (u32, Traffic),
        local: &mut Registered,
        moved: usize,
        register: impl Fn(&Self, &Adapter) -> Option<Arc<Memory>>,
    ) {
        let width = if self.rail_queues.ports().is_empty() { 1 } else { self.width(traffic) };
        if width == 1 || !self.is_long(traffic, moved) {
            return;
        }
        let is_ready = self.links.get(number).is_some_and(|link| link.line.is_ready());
        let Some(striping) = is_ready.then(|| self.striping(number)).flatten() else { return };
        let further = Vec::from_iter(striping.rails.up(width).map(|(port, _)| port).filter(|&port| port > 0));
        for port in further {
            let memory = register(self, &self.rail_queues.ports()[port].adapter);
            local.further.resize(port, None);
            local.further[port - 1] = memory.map(|memory| (memory.lkey, memory as _));
        }
        self.dial_rail(number);
    }

    fn dial_rail(&mut self, number: u32) {
        if let Some(Link { line, striping: Some(striping), failure: None, is_closed: false, .. }) =
            self.links.get(number)
            && let Some(note) = striping.rails.dial(&self.rail_queues, &line.wire.rails)
        {
            line.wire.tell(rails::DIAL, &note);
        }
    }

    pub(super) fn on_rail_answered(&mut self, number: u32, answer: Answer) {
        if let Some(Link { striping: Some(striping), .. }) = self.links.get(number) {
            striping.rails.on_answer(&mut self.rail_queues, answer);
            self.dial_rail(number);
        }
    }

    /// The rails on which blocks could be moved now, if there are several.
    pub(super) fn ways(
        &mut self,
        (number, traffic): (u32, Traffic),
        local: &Registered,
        (first, grants): (Remote, &[Grant]),
        blocks: &[Block],
    ) -> Option<Vec<Keys>> {
        let len = blocks.iter().map(|block| block.len).sum();
        if local.further.is_empty() || !self.is_long(traffic, len) || rails::overlap(blocks, local.is_filled) {
            return None;
        }
        let (width, longest) = (self.width(traffic), blocks.iter().map(|block| block.len).max()?);
        let (rails, queues) = (&self.links.get(number)?.striping.as_ref()?.rails, &self.rail_queues);
        let keys = rails.up(width).filter_map(|(port, peer)| {
            let (lkey, rkey) = match port.checked_sub(1) {
                None => (local.lkey, first.rkey),
                Some(nth) => (local.further.get(nth)?.as_ref()?.0, Grant::find(grants, peer.adapter)?.rkey.get()),
            };
            let fits = longest <= queues.ports()[port].adapter.port.longest_message;
            let keys = Keys { port, local: local.address, lkey, remote: Remote { rkey, ..first } };
            fits.then_some(keys)
        });
        let mut ways = Vec::from_iter(keys);
        let is_striped = ways.len() > 1;
        ways.retain(|way| rails.has_room(queues, way.port, blocks.len()));
        (is_striped && !ways.is_empty()).then_some(ways)
    }

    /// Whether the requests of a link's own queue pair have all reached the target's memory. It refuses once, for as long as
    /// it takes to confirm them. Reads of messages may have come meanwhile, and could keep coming.
    pub(super) fn is_confirmed(&mut self, number: u32) -> Result<bool> {
        let Some(Link { out, striping: Some(striping), .. }) = self.links.get(number) else { return Ok(false) };
        match (out.last_unconfirmed(), striping.awaited_request.take()) {
            (None, _) => return Ok(true),
            (Some(_), Some(request)) if out.has_confirmed(request) => return Ok(false),
            (Some(_), Some(request)) => striping.awaited_request = Some(request),
            (Some(last), None) => {
                striping.awaited_request = Some(last);
                self.drain(number, false, Token::IGNORED);
            }
        }
        Err(self.resources.refuse())
    }

    /// Starts a transfer on [ways](Self::ways) that have just been found. Its action reports its end, so also a failure to
    /// post it. Gives the flag that makes the link's later requests wait for it.
    ///
    /// # Safety
    /// The devices may use the blocks until the action is carried out.
    pub(super) unsafe fn stripe(
        &mut self,
        (number, traffic): (u32, Traffic),
        local: &Registered,
        ways: &[Keys],
        blocks: &[Block],
        action: CompletionAction,
    ) -> Arc<AtomicBool> {
        let striping = self.links.get(number).and_then(|link| link.striping.as_mut()).expect("it has rails");
        let is_awaited = Arc::new(AtomicBool::new(traffic == Traffic::OneSided));
        let kept = Kept { _registrations: local.further.clone(), action };
        let transfer = Transfer { is_read: local.is_filled, is_awaited: is_awaited.clone(), kept };
        let counters = self.resources.counters_mut();
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { striping.rails.post(&mut self.rail_queues, counters, ways, blocks, transfer) } {
            self.on_failed_post(number, &error);
        }
        is_awaited
    }

    /// Acts on the completions of all rails, or of one link's.
    #[inline(never)]
    pub(super) fn poll_rails(&mut self, only: Option<u32>) {
        for (port, done) in self.rail_queues.take(only) {
            let number = done.wr_id as u32;
            let Some(Link { striping: Some(striping), .. }) = self.links.get(number) else { continue };
            match striping.rails.on_completion(&mut self.rail_queues, port, &done) {
                Ok(Some(kept)) => {
                    kept.finish(&mut self.resources, Ok(()));
                    self.resume(number);
                }
                Ok(None) => self.dial_rail(number),
                Err(error) => self.on_failed_request(number, &done, error),
            }
        }
    }

    /// Goes on with what has waited for a transfer.
    fn resume(&mut self, number: u32) {
        let Some(Link { striping: Some(striping), is_closed, .. }) = self.links.get(number) else { return };
        if striping.is_awaited() {
            return;
        }
        let (drains, is_last) = (std::mem::take(&mut striping.drains), *is_closed && striping.is_idle());
        self.resources.note_room();
        for (delivered, token) in drains {
            if self.drain(number, delivered, token) == Status::Done(()) {
                self.resources.report(token, Ok(()));
            }
        }
        if is_last {
            self.send_goodbye(number);
        }
    }

    /// The device of a further port has failed.
    #[cold]
    pub(super) fn on_port_broken(&mut self, port: usize, error: &Error) {
        for number in self.numbers.values().copied().collect::<Vec<_>>() {
            if let Some(Link { striping: Some(striping), .. }) = self.links.get(number)
                && !striping.rails.on_broken(&mut self.rail_queues, port)
            {
                self.schedule_end(number, error.clone());
            }
        }
    }
}

/// The keys to a message for further ports.
impl Verbs {
    /// Our further ports by which the peer could read a message of `len` bytes.
    pub(super) fn further_readers(&mut self, number: u32, len: usize) -> Vec<Arc<Adapter>> {
        let ports = self.rail_queues.ports();
        let link = self.links.get(number).filter(|_| !ports.is_empty() && len >= cost::SHORTEST_STRIPED);
        link.iter().flat_map(|link| link.line.wire.rails.answered()).map(|port| ports[port].adapter.clone()).collect()
    }

    /// Sends them unless the peer has them. If there is no room for that, it reads by one port.
    pub(super) fn send_loan_keys(&mut self, number: u32, keys: RegionKeys) {
        if self.striping(number).is_some_and(|striping| !striping.keys_sent.contains(&keys))
            && self.send(number, LOAN_KEYS, &[], Payload::Bytes((&keys.to_bytes()).into()), None).is_ok()
            && let Some(striping) = self.striping(number)
        {
            striping.keys_sent.add(keys);
        }
    }

    #[cold]
    pub(super) fn on_loan_keys(&mut self, number: u32, bytes: &[u8]) {
        match RegionKeys::from_bytes(bytes).zip(self.striping(number)) {
            Some((keys, striping)) => striping.keys_received.add(keys),
            None => self.schedule_end(number, error!(Protocol, "the peer sent malformed keys for a loan")),
        }
    }

    pub(super) fn loan_grants(&mut self, number: u32, lent: Remote) -> Vec<Grant> {
        self.striping(number).map_or_else(Vec::new, |striping| striping.keys_received.grants(lent).to_vec())
    }
}

/// A link of this transport never fails over: with failover, its ports are the rails of a TCP link.
impl Bonding for Verbs {
    fn set_failover(&mut self, _enabled: bool) {}

    fn fails_over(&mut self, _link: u32) -> bool {
        false
    }

    fn rails(&mut self, number: u32) -> Vec<Rail> {
        let Some(link) = self.links.get(number) else { return Vec::new() };
        let is_ready = link.line.is_ready();
        let rail = |adapter: &Adapter, state, [sent, received]: [u64; 2]| {
            let device = adapter.port.name.clone();
            Rail { transport: Transport::Verbs, device, state, sent: Some(sent), received: Some(received) }
        };
        let describe = |port| match link.striping.as_ref().filter(|_| port < self.rail_queues.ports().len()) {
            Some(striping) => striping.rails.describe(port),
            None => Some((RailState::Idle, [0; 2])),
        };
        let ([written, read], [sent, fetched]) = (describe(0).map_or([0; 2], |(_, moved)| moved), link.out.moved());
        let state = if is_ready { RailState::Up } else { RailState::Idle };
        let first = rail(&self.shared.adapter, state, [sent + written, link.received + fetched + read]);
        let further = self.rail_queues.ports().iter().enumerate().skip(1);
        let further =
            further.filter_map(|(place, port)| describe(place).map(|(state, moved)| rail(&port.adapter, state, moved)));
        std::iter::once(first).chain(further).collect()
    }
}
