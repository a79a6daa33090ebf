//! The workers, who runs when, and the end of a run.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use ucp::raw::*;
use ucp::{Access, Address, AmMessage, Cancel, Context, Region, Request, Selector, Settings, Worker};
use ucs::AsyncContext;

use crate::clock;
use crate::memory::{Loan, Memory};
use crate::model::{Kind, Meddling, Model};
use crate::program::{Held, Mix};

/// The ids of active messages that the model follows, that it follows and the handler answers, and of the answers.
pub const PLAIN: u32 = 0;
pub const QUESTION: u32 = 1;
const ANSWER: u32 = 2;

/// Rounds in which nothing happens, after which nothing ever will.
const STALLED: u32 = 300;
/// How long a bond may have no path. That is 20 stalls.
const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Story {
    told: bool,
    pub lines: Vec<String>,
}

impl Story {
    pub fn tell(&mut self, line: std::fmt::Arguments<'_>) {
        if self.told {
            self.lines.push(line.to_string());
        }
    }
}

pub struct Pending {
    /// For the story.
    pub number: usize,
    pub request: Request,
    pub kind: Kind,
    pub loan: Loan,
    pub meddling: Meddling,
}

pub struct Node {
    pub worker: Worker,
    handled: Receiver<AmMessage>,
    pub pending: Vec<Pending>,
    pub held: Vec<Held>,
    /// It is armed, and gets no turn until its descriptor is readable.
    pub asleep: bool,
    /// It gets no turn before this step.
    pub stopped_until: usize,
}

pub struct World {
    pub random: Rng,
    pub mix: Mix,
    pub story: Story,
    pub model: Model,
    pub memory: Memory,
    /// A dead worker has none.
    pub nodes: Vec<Option<Node>>,
    pub addresses: Vec<Address>,
    /// Workers that take the places of those that end. They are made first, to fix the order of all ids.
    spares: Vec<Node>,
    pub counter: Region,
    /// The channels of additions that were posted or dropped, so that nothing tells whether they happened.
    pub unconfirmed_adds: Vec<(usize, bool)>,
    pub operations: usize,
    pub context: Context,
    events: AsyncContext,
}

impl Node {
    fn new(context: &Context, sleeps: bool) -> Self {
        let (mut worker, (log, handled)) = (context.worker().wakeup(sleeps).build().unwrap(), channel());
        worker.set_am_handler(ANSWER, |_, _| {});
        worker.set_fallback_am_handler(move |operations, message| {
            if message.id() == QUESTION {
                drop(operations.am_send(message.source(), ANSWER, &[], message.data().to_vec()));
            }
            log.send(message).unwrap();
        });
        Self { worker, handled, pending: Vec::new(), held: Vec::new(), asleep: false, stopped_until: 0 }
    }

    fn is_woken(&self) -> bool {
        let descriptor = self.worker.descriptor().unwrap();
        poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }
}

impl World {
    pub fn new(seed: u64, told: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let (mix, mut story) = (Mix::new(&mut random), Story { told, lines: Vec::new() });
        story.tell(format_args!("{mix:?}"));
        let chosen = [
            ("UCX_TLS", mix.transport.as_str()),
            ("UCX_NET_DEVICES", "lo"),
            ("UCX_RNDV_THRESH", mix.threshold),
            ("RUCX_UNEXPECTED_BUDGET", "1M"),
            ("RUCX_SHM_RING_SIZE", "64K"),
            ("RUCX_FAILOVER", if mix.fails_over { "y" } else { "n" }),
            ("RUCX_FAILOVER_STALL", "100ms"),
            ("RUCX_TCP_TIMEOUT", &format!("{}s", if mix.fails_over { TIMEOUT.as_secs() } else { 30 })),
            ("RUCX_SIM_SEED", &seed.to_string()),
        ];
        let settings = chosen.iter().fold(Settings::default(), |all, (name, value)| all.with(name, value).unwrap());
        let events = AsyncContext::polled().unwrap();
        let context = Context::with_async_context(settings, events.clone()).unwrap();
        let mut nodes: Vec<_> = (0..mix.workers + random.usize(..3)).map(|_| Node::new(&context, mix.sleeps)).collect();
        // Ids are random, and their order decides which of two links stays.
        nodes.sort_by_key(|node| node.worker.address().id());
        random.shuffle(&mut nodes);
        Self {
            spares: nodes.split_off(mix.workers),
            addresses: nodes.iter().map(|node| node.worker.address()).collect(),
            nodes: nodes.into_iter().map(Some).collect(),
            memory: if mix.maps { Memory::with_arena(&context) } else { Memory::default() },
            counter: region(&context, 8, mix.maps && random.bool()),
            model: Model::default(),
            unconfirmed_adds: Vec::new(),
            operations: 0,
            random,
            mix,
            story,
            context,
            events,
        }
    }

    pub fn node(&mut self, worker: usize) -> &mut Node {
        self.nodes[worker].as_mut().unwrap()
    }

    /// A worker for a call.
    pub fn worker(&mut self, worker: usize) -> &mut Worker {
        let node = self.nodes[worker].as_mut().unwrap();
        node.asleep &= self.mix.calls_after_arming;
        &mut node.worker
    }

    fn living(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&worker| self.nodes[worker].is_some()).collect()
    }

    pub fn run(&mut self) {
        for step in 0..self.mix.steps {
            let worker = self.random.usize(..self.nodes.len());
            if self.random.u8(..8) == 0 {
                let time = Duration::from_micros(self.random.u64(..500));
                // Now and then enough for a silent path to be given up while the program goes on.
                let time = if self.mix.fails_over && self.random.u8(..3) == 0 { 100 * time } else { time };
                self.pass_time(time);
            } else if self.nodes[worker].as_ref().is_none_or(|node| node.stopped_until > step) {
            } else if self.random.u8(..100) < self.mix.diligence {
                self.turn(worker);
            } else {
                self.act(worker, step);
                self.nodes[worker].iter_mut().for_each(|node| node.worker.check_invariants());
            }
        }
        self.finish();
    }

    /// Moves the clock, and does what the background thread would.
    fn pass_time(&mut self, time: Duration) -> usize {
        clock::advance(time);
        self.events.poll(Some(Duration::ZERO)).unwrap()
    }

    /// Lets a worker make progress, unless it sleeps. Counts what happened.
    pub fn turn(&mut self, worker: usize) -> usize {
        let node = self.nodes[worker].as_mut().unwrap();
        if node.asleep && !node.is_woken() {
            return 0;
        }
        node.asleep = false;
        let mut count = node.worker.progress();
        node.worker.check_invariants();
        self.story.tell(format_args!("{worker}: progress {count}"));
        for mut message in node.handled.try_iter() {
            let data = message.take_rendezvous();
            let number = self.model.on_handled(worker, message.header(), data.is_none().then(|| message.data()));
            self.story.tell(format_args!("{worker}: handles message {number}"));
            node.held.extend(data.map(|message| Held { message, number, claim: None }));
        }
        while let Some((endpoint, error)) = node.worker.next_ended() {
            let channel = self.model.channels.iter().rposition(|channel| channel.endpoint == endpoint).unwrap();
            self.story.tell(format_args!("{worker}: channel {channel} has ended: {:?}", error.kind()));
            assert!(self.model.is_excused(channel, &error), "channel {channel} ended for no reason: {error}");
        }
        count += self.harvest(worker);
        self.model
            .channels
            .iter()
            .filter_map(|channel| channel.window.as_ref())
            .for_each(|window| window.check_stamps());
        if count == 0 && self.mix.sleeps {
            let node = self.node(worker);
            node.asleep = node.worker.arm().unwrap();
        }
        count
    }

    /// Takes the outcomes that are ready.
    pub fn harvest(&mut self, worker: usize) -> usize {
        let Node { worker: operations, pending, .. } = self.nodes[worker].as_mut().unwrap();
        let (before, tokens) = (pending.len(), Vec::from_iter(std::iter::from_fn(|| operations.next_finished())));
        pending.retain_mut(|Pending { number, request, kind, loan, meddling }| {
            let (outcome, told) =
                (operations.test(request), tokens.iter().filter(|&&token| token == *number as u64).count());
            assert_eq!(told, usize::from(self.mix.watches && outcome.is_some()), "the tokens given for #{number}");
            let Some(mut outcome) = outcome else { return true };
            let (result, tag) = (outcome.result.as_ref().map_err(ucp::Error::kind), outcome.tag);
            self.story.tell(format_args!("{worker}: #{number} gives {result:?}, tag {tag}, {} bytes", outcome.len));
            let bytes = self.memory.take_back(loan, std::mem::take(&mut outcome.buffer));
            self.model.on_finished(kind, *meddling, &outcome, &bytes);
            false
        });
        before - pending.len()
    }

    /// Ends a worker. Dropped by a panic, it ends its connections as a process that was killed does.
    pub fn kill(&mut self, worker: usize, abruptly: bool) {
        let node = self.nodes[worker].take().unwrap();
        self.model.dead.insert(worker);
        for pending in &node.pending {
            self.forget(pending, true);
        }
        if abruptly {
            _ = catch_unwind(AssertUnwindSafe(move || {
                let _doomed = node;
                resume_unwind(Box::new(()))
            }));
        }
    }

    pub fn restart(&mut self) {
        if let Some(node) = self.spares.pop() {
            self.story.tell(format_args!("{}: starts", self.nodes.len()));
            self.addresses.push(node.worker.address());
            self.nodes.push(Some(node));
        }
    }

    /// Runs until nothing is under way, so that no forced close excuses a later channel.
    pub fn let_all_be_heard(&mut self) {
        self.story.tell(format_args!("all must be heard"));
        // A recovery may take several stalls, and a bond whose end was not heard of lasts until the timeout.
        let heard = Instant::now()
            + if self.mix.fails_over && !self.model.unheard.is_empty() { 2 * TIMEOUT } else { Duration::ZERO };
        self.settle(None, |world| world.unfinished().or((Instant::now() < heard).then(|| "it is too early".into())));
        self.model.unheard.clear();
    }

    /// Notes an operation whose outcome nobody will see.
    pub fn forget(&mut self, pending: &Pending, dies: bool) {
        match pending.kind {
            Kind::Add { channel, .. } => self.unconfirmed_adds.push((channel, pending.meddling.deadline.is_some())),
            Kind::Receive(_) => self.model.doubt(&pending.kind),
            Kind::Put(_) if dies => self.model.doubt(&pending.kind),
            _ => {}
        }
    }

    /// Runs all workers but `idle`, and receives all that comes, until `unmet` finds nothing wrong.
    fn settle(&mut self, idle: Option<usize>, unmet: impl Fn(&Self) -> Option<String>) {
        let mut quiet = 0;
        for _ in 0..100_000 {
            let mut count = self.pass_time(Duration::from_millis(if quiet > 4 { 20 } else { 1 }));
            // A bond's timer always runs.
            count *= usize::from(!self.mix.fails_over);
            for worker in self.living().into_iter().filter(|&worker| Some(worker) != idle) {
                count += self.turn(worker);
                while !self.node(worker).held.is_empty() {
                    self.receive_held(worker);
                }
                while self.node(worker).worker.stats().unexpected_messages > 0
                    && let Some(envelope) = self.worker(worker).tag_probe(Selector::ANY)
                {
                    self.receive(worker, (0, 0, None), envelope.len);
                }
            }
            quiet = if count == 0 { quiet + 1 } else { 0 };
            match (quiet >= 4).then(|| unmet(self)) {
                Some(None) => return,
                Some(Some(why)) => assert!(quiet < STALLED, "{why}"),
                None => {}
            }
            // The kernel's side of TCP takes real time.
            if quiet > 4 && self.mix.transport == "tcp" {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        panic!("the workers are busy for ever");
    }

    /// An operation that has to end and has not.
    fn unfinished(&self) -> Option<String> {
        let may_wait = |pending: &Pending| match pending.kind {
            Kind::Receive(receive) if pending.meddling.deadline.is_none() => {
                let named = self.model.receives[receive].named.map(|channel| &self.model.channels[channel]);
                named.is_none_or(|channel| !self.model.dead.contains(&channel.to))
            }
            _ => false,
        };
        let stuck = self.nodes.iter().flatten().flat_map(|node| &node.pending).find(|pending| !may_wait(pending));
        stuck.map(|pending| format!("#{} never ends", pending.number))
    }

    fn finish(&mut self) {
        let missing = |world: &Self, sender| world.model.missing(sender).map(|lost| format!("{lost:?} never arrives"));
        let idle = self.random.choice(self.living());
        self.story.tell(format_args!("what {idle:?} has sent must arrive with no call of its own"));
        self.settle(idle, |world| missing(world, idle));

        self.story.tell(format_args!("everything must end"));
        self.settle(None, |world| world.unfinished().or_else(|| missing(world, None)));

        self.story.tell(format_args!("everything must close"));
        for channel in 0..self.model.channels.len() {
            let from = self.model.channels[channel].from;
            if !self.model.channels[channel].closed && self.nodes[from].is_some() {
                self.close(channel);
            }
        }
        let connected = |world: &Self| {
            let stats = world.nodes.iter().flatten().map(|node| node.worker.stats());
            stats.into_iter().find(|stats| stats.connections > 0).map(|stats| format!("still connected: {stats:?}"))
        };
        self.settle(None, |world| world.unfinished().or_else(|| connected(world)));
        for worker in self.living() {
            let Node { worker: operations, pending, .. } = self.nodes[worker].as_mut().unwrap();
            for Pending { request, kind, meddling, .. } in pending {
                let Kind::Receive(receive) = *kind else { unreachable!("all else has ended") };
                assert_eq!(operations.cancel(request), Cancel::Cancelled);
                (meddling.cancelled, self.model.receives[receive].left_over) = (true, true);
            }
            self.harvest(worker);
            self.worker(worker).progress();
            let stats = self.worker(worker).stats();
            let kept = [stats.requests, stats.posted_receives, stats.unexpected_messages, stats.unexpected_bytes];
            assert_eq!(kept, [0; 4], "worker {worker} keeps something: {stats:?}");
        }
        let uncertain =
            self.unconfirmed_adds.iter().filter(|&&(channel, timed)| timed || self.model.is_broken(channel));
        self.model.check_at_end(self.counter.word64(0).unwrap().load(Ordering::Relaxed), uncertain.count() as u64);
        self.memory.check_at_end();
    }
}

impl Drop for World {
    /// Lets closed bonds end, which keep the async context and their sockets until then.
    fn drop(&mut self) {
        if self.mix.fails_over {
            (self.nodes, self.spares) = Default::default();
            (0..4).for_each(|_| _ = self.pass_time(2 * TIMEOUT));
        }
    }
}

pub fn region(context: &Context, len: usize, allocated: bool) -> Region {
    if allocated { context.allocate(len, Access::all()) } else { context.register(vec![0; len], Access::all()) }
        .unwrap()
}
