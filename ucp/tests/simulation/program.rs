//! What the workers' users do.

use std::time::{Duration, Instant};

use fastrand::Rng;
use ucp::{Atomic, Batch, Cancel, Delivery, ErrorKind, Request, Selector};

use crate::memory::{LONGEST, Loan, content};
use crate::model::{CLASSES, Channel, Fate, Kind, Meddling, Message, Receive, Window};
use crate::world::{PLAIN, Pending, QUESTION, World, region};

#[derive(Clone, Copy, Debug)]
enum Action {
    Send,
    Flood,
    Active,
    Receive,
    Claim,
    ReceiveHeld,
    DropHeld,
    Put,
    Stamp,
    Get,
    Add,
    Flush,
    Cancel,
    Deadline,
    Forget,
    Race,
    Stop,
    Close,
    Abort,
    Watch,
    Settle,
    Die,
}

/// Each action, its weight, and in how many of four seeds it occurs. Seeds that leave most of them out go
/// deeper, and leave the model fewer excuses.
const ACTIONS: [(Action, usize, u8); 22] = [
    (Action::Send, 40, 4),
    (Action::Flood, 2, 1),
    (Action::Active, 20, 3),
    (Action::Receive, 40, 4),
    (Action::Claim, 8, 2),
    (Action::ReceiveHeld, 12, 3),
    (Action::DropHeld, 3, 1),
    (Action::Put, 12, 2),
    (Action::Stamp, 6, 2),
    (Action::Get, 10, 2),
    (Action::Add, 12, 2),
    (Action::Flush, 6, 3),
    (Action::Cancel, 16, 2),
    (Action::Deadline, 10, 1),
    (Action::Forget, 10, 1),
    (Action::Race, 10, 1),
    (Action::Stop, 2, 2),
    (Action::Close, 6, 2),
    (Action::Abort, 3, 1),
    (Action::Watch, 2, 1),
    (Action::Settle, 1, 1),
    (Action::Die, 1, 1),
];

/// What a seed's run is like.
#[derive(Debug)]
pub struct Mix {
    pub transport: String,
    /// The links are bonds, whose paths `sim` cuts at random. The model has no excuse for that.
    pub fails_over: bool,
    pub threshold: &'static str,
    pub workers: usize,
    pub steps: usize,
    /// The share of steps that are progress, in percent.
    pub diligence: u8,
    pub sleeps: bool,
    /// A worker that has armed makes its calls and sleeps on, without arming again.
    pub calls_after_arming: bool,
    pub maps: bool,
    /// Every request is watched, with its number as the token.
    pub watches: bool,
    /// The transport's longest frame, about.
    frame: usize,
    actions: Vec<(Action, usize)>,
}

impl Mix {
    pub fn new(random: &mut Rng) -> Self {
        // The real rings have what `sim` lacks: offers, and mapped memory.
        let usual = if random.u8(..4) == 0 { "self" } else { "sim" };
        let transport = std::env::var("TRANSPORT").unwrap_or(usual.to_owned());
        let real = transport != "sim";
        let fails_over = random.u8(..3) == 0 || std::env::var_os("FAILOVER").is_some();
        Self {
            fails_over: fails_over && ["sim", "tcp"].contains(&transport.as_str()),
            transport,
            threshold: random.choice(["auto", "auto", "1", "300", "inf"]).unwrap(),
            workers: random.usize(2..=4),
            steps: random.usize(50..if real { 200 } else { 500 }),
            diligence: random.u8(10..70),
            sleeps: random.bool(),
            calls_after_arming: random.bool(),
            watches: random.bool(),
            maps: real && random.bool(),
            frame: if real { 16 << 10 } else { 512 },
            actions: (ACTIONS.iter().filter(|(.., seeds)| random.u8(..4) < *seeds))
                .map(|&(action, weight, _)| (action, weight))
                .collect(),
        }
    }
}

/// A claimed message, or the data of an active one.
pub struct Held {
    pub message: ucp::Message,
    pub number: usize,
    pub claim: Option<usize>,
}

/// A tag, a mask, and the channel whose peer is named.
type Pattern = (u64, u64, Option<usize>);

impl World {
    pub fn act(&mut self, worker: usize, step: usize) {
        let mut roll = self.random.usize(..self.mix.actions.iter().map(|(_, weight)| weight).sum::<usize>());
        let hit = |(_, weight): &&(Action, usize)| roll.checked_sub(*weight).map(|rest| roll = rest).is_none();
        let action = self.mix.actions.iter().find(hit).unwrap().0;
        match action {
            Action::Send | Action::Active => {
                let (channel, len) = (self.channel(worker), self.len());
                self.send(channel, len, matches!(action, Action::Active));
            }
            // Past a connection's first credit, and now and then past the receiver's budget.
            Action::Flood => {
                let (channel, longest) = (self.channel(worker), self.random.choice([8, 2000, 60_000]).unwrap());
                for _ in 0..if longest == 8 { 280 } else { 40 } {
                    let len = self.random.usize(..longest);
                    self.send(channel, len, false);
                }
            }
            Action::Receive => {
                let pattern = self.pattern(worker);
                let room = if self.random.u8(..4) == 0 { self.len() } else { self.longest_for(worker) };
                self.receive(worker, pattern, room);
            }
            Action::Claim => self.claim(worker),
            Action::ReceiveHeld => self.receive_held(worker),
            Action::DropHeld => {
                if let Some(Held { number, claim, .. }) = self.node(worker).held.pop() {
                    self.story.tell(format_args!("{worker}: drops message {number}"));
                    claim.into_iter().for_each(|claim| self.model.receives[claim].gave_up = true);
                }
            }
            Action::Put | Action::Stamp | Action::Get | Action::Add => self.one_sided(worker, action),
            Action::Flush => {
                let channel = self.channel(worker);
                let Channel { endpoint, ref window, .. } = self.model.channels[channel];
                let kind =
                    Kind::Flush { channel, puts: window.as_ref().map_or(0, |window| window.puts), closes: false };
                let request = self.worker(worker).flush(endpoint);
                self.follow(worker, request, kind, Loan::Nothing, format_args!("flush of channel {channel}"));
            }
            Action::Cancel | Action::Deadline | Action::Forget => {
                // The newest are the likeliest to be caught half way.
                let among = if self.random.bool() { 3 } else { usize::MAX };
                self.meddle(worker, action, among);
            }
            Action::Race => self.race(worker),
            Action::Stop => self.node(worker).stopped_until = step + self.random.usize(..200),
            Action::Close => {
                let channel = self.channel(worker);
                self.close(channel);
            }
            Action::Abort => {
                let channel = self.channel(worker);
                self.story.tell(format_args!("{worker}: aborts channel {channel}"));
                self.model.sever(channel);
                self.model.channels[channel].closed = true;
                let endpoint = self.model.channels[channel].endpoint;
                self.worker(worker).abort(endpoint).unwrap();
            }
            Action::Watch => {
                let channel = self.channel(worker);
                self.story.tell(format_args!("{worker}: watches channel {channel}"));
                let endpoint = self.model.channels[channel].endpoint;
                self.worker(worker).watch_endpoint(endpoint).unwrap();
            }
            Action::Settle => self.let_all_be_heard(),
            Action::Die => {
                let abruptly = self.random.bool();
                self.story.tell(format_args!("{worker}: ends, abruptly: {abruptly}"));
                self.kill(worker, abruptly);
                self.restart();
            }
        }
    }

    fn follow(&mut self, worker: usize, request: Request, kind: Kind, loan: Loan, what: std::fmt::Arguments<'_>) {
        self.operations += 1;
        let number = self.operations;
        self.story.tell(format_args!("{worker}: #{number} is a {what}"));
        if self.mix.watches {
            self.worker(worker).watch(&request, number as u64);
        }
        // Its user looks at a new request before going back to sleep.
        let node = self.node(worker);
        node.asleep &= !node.worker.is_finished(&request);
        node.pending.push(Pending { number, request, kind, loan, meddling: Meddling::default() });
    }

    /// Mostly short, and often at the edge of a frame.
    fn len(&mut self) -> usize {
        let frame = self.mix.frame;
        match self.random.u16(..1000) {
            0..400 => self.random.usize(..64),
            400..600 => self.random.usize(..512),
            600..750 => self.random.usize(frame - 80..frame + 80),
            750..990 => self.random.usize(..4 * frame),
            990..998 => self.random.usize(60_000..70_000),
            _ => self.random.usize(..LONGEST.min(200 * frame)),
        }
    }

    /// Room for what is on its way to a worker, and for most that may follow.
    fn longest_for(&self, worker: usize) -> usize {
        let coming =
            |message: &&Message| message.receive.is_none() && self.model.channels[message.channel].to == worker;
        self.model.messages.iter().filter(coming).take(4).map(|message| message.len).fold(2048, usize::max)
    }

    /// An open channel from a worker to any worker, itself and the dead included.
    fn channel(&mut self, from: usize) -> usize {
        let to = self.random.usize(..self.nodes.len());
        let open = |channel: &Channel| (channel.from, channel.to, channel.closed) == (from, to, false);
        self.model.channels.iter().rposition(open).unwrap_or_else(|| {
            let address = self.addresses[to].clone();
            let endpoint = self.worker(from).connect(&address).unwrap();
            self.story.tell(format_args!("{from}: channel {} leads to {to}", self.model.channels.len()));
            let channel = Channel {
                from,
                to,
                endpoint,
                closed: false,
                sealed: false,
                severed: self.model.unheard.contains(&[to, from]),
                last_handled: None,
                window: None,
            };
            self.model.channels.push(channel);
            self.model.channels.len() - 1
        })
    }

    pub fn close(&mut self, channel: usize) {
        let Channel { from, endpoint, ref window, ref mut closed, .. } = self.model.channels[channel];
        *closed = true;
        let kind = Kind::Flush { channel, puts: window.as_ref().map_or(0, |window| window.puts), closes: true };
        let request = self.worker(from).close(endpoint);
        self.follow(from, request, kind, Loan::Nothing, format_args!("close of channel {channel}"));
    }

    fn send(&mut self, channel: usize, len: usize, active: bool) {
        let (Channel { from, endpoint, .. }, number) = (&self.model.channels[channel], self.model.messages.len());
        let (from, endpoint, data) = (*from, *endpoint, content(number, len));
        let (tag, form) = (number as u64 * CLASSES + self.random.u64(..CLASSES), self.random.u8(..8));
        let longest = if self.random.bool() { 8 } else { 400 };
        let header = [&(number as u32).to_le_bytes(), content(number + 1, self.random.usize(..longest))].concat();
        let id = if self.random.u8(..4) == 0 { QUESTION } else { PLAIN };
        let mut message = Message {
            channel,
            tag,
            len,
            header: active.then_some(header.len()),
            synchronous: !active && form == 1,
            fate: Fate::Open,
            recalled: false,
            handled: false,
            receive: None,
        };
        if form == 0 {
            let worker = self.worker(from);
            let result = if active {
                worker.try_am_send(endpoint, id, &header, data)
            } else {
                worker.try_tag_send(endpoint, tag, data)
            };
            self.story.tell(format_args!("{from}: tries {message:?}: {:?}", result.as_ref().map_err(ucp::Error::kind)));
            message.fate = if result.is_ok() { Fate::Sent } else { Fate::Cancelled };
            if let Some(error) =
                result.err().filter(|error| !error.would_block() && error.kind() != ErrorKind::TooLarge)
            {
                assert!(self.model.is_excused(channel, &error), "failed for no reason: {error}");
            }
            return self.model.messages.push(message);
        }
        let (buffer, loan) = self.memory.source(&mut self.random, data);
        let worker = self.worker(from);
        let request = match (active, form) {
            (false, 1) => worker.tag_send_sync(endpoint, tag, buffer),
            (false, _) => worker.tag_send(endpoint, tag, buffer),
            (true, 1) => worker.am_send_with(endpoint, id, &header, buffer, Delivery::Eager),
            (true, 2) => worker.am_send_with(endpoint, id, &header, buffer, Delivery::Rendezvous),
            (true, _) => worker.am_send(endpoint, id, &header, buffer),
        };
        self.follow(from, request, Kind::Send(number), loan, format_args!("send of {number}: {message:?}"));
        self.model.messages.push(message);
    }

    fn pattern(&mut self, worker: usize) -> Pattern {
        let named = (self.random.u8(..4) == 0).then(|| self.channel(worker));
        let recent = self.model.messages.len().saturating_sub(self.random.usize(..8)) as u64;
        match self.random.u8(..8) {
            0..3 => (0, 0, named),
            3 => (
                self.model.messages.get(recent as usize).map_or(recent * CLASSES, |message| message.tag),
                u64::MAX,
                named,
            ),
            _ => (self.random.u64(..CLASSES), self.random.u64(1..CLASSES), named),
        }
    }

    fn note_receive(&mut self, worker: usize, (tag, mask, named): Pattern, room: usize) -> (usize, Selector) {
        self.model.receives.push(Receive { worker, tag, mask, named, room, gave_up: false, left_over: false });
        let selector = Selector::masked(tag, mask);
        let selector = named.map_or(selector, |channel| selector.sent_by(self.model.channels[channel].endpoint));
        (self.model.receives.len() - 1, selector)
    }

    pub fn receive(&mut self, worker: usize, pattern: Pattern, room: usize) {
        let (index, selector) = self.note_receive(worker, pattern, room);
        let (buffer, loan) = self.memory.destination(&mut self.random, room);
        let request = self.worker(worker).tag_recv(selector, buffer);
        let what = format_args!("receive ({index}) of {pattern:?} into {room} bytes");
        self.follow(worker, request, Kind::Receive(index), loan, what);
    }

    fn claim(&mut self, worker: usize) {
        let pattern = self.pattern(worker);
        let (index, selector) = self.note_receive(worker, pattern, usize::MAX);
        let seen = self.worker(worker).tag_probe(selector);
        let message = self.worker(worker).tag_claim(selector);
        assert_eq!(seen, message.as_ref().map(ucp::Message::envelope), "a probe and a claim disagree");
        let Some(message) = message else { return self.model.receives.truncate(index) };
        let number = (message.envelope().tag / CLASSES) as usize;
        self.story.tell(format_args!("{worker}: claims ({index}) message {number}"));
        self.node(worker).held.push(Held { message, number, claim: Some(index) });
    }

    pub fn receive_held(&mut self, worker: usize) {
        let Some(Held { message, number, claim }) = self.node(worker).held.pop() else { return };
        let len = message.envelope().len;
        let room = if self.random.u8(..8) == 0 { self.random.usize(..=len) } else { len };
        claim.into_iter().for_each(|claim| self.model.receives[claim].room = room);
        let (buffer, loan) = self.memory.destination(&mut self.random, room);
        let request = self.worker(worker).receive(message, buffer);
        let kind = claim.map_or(Kind::Data(number, room), Kind::Receive);
        self.follow(worker, request, kind, loan, format_args!("receive of message {number} into {room} bytes"));
    }

    fn open_window(&mut self, channel: usize) -> ucp::Result<Window> {
        let (Channel { from, endpoint, .. }, len) = (&self.model.channels[channel], 3 * self.mix.frame);
        let (from, endpoint, mapped) = (*from, *endpoint, self.mix.maps && self.random.u8(..4) == 0);
        let regions = [region(&self.context, len + 8, mapped), region(&self.context, 8, self.mix.maps)];
        let [first, second, counter] = [&regions[0], &regions[1], &self.counter].map(ucp::Region::pack_key);
        let mut unpack = |key: &[u8]| self.worker(from).unpack_key(endpoint, key);
        let (keys, counter) = ([unpack(&first)?, unpack(&second)?], unpack(&counter)?);
        Ok(Window { regions, keys, counter, shadow: vec![0; len], puts: 0, spoilt: false })
    }

    fn one_sided(&mut self, from: usize, action: Action) {
        let channel = self.channel(from);
        if self.model.channels[channel].window.is_none() {
            match self.open_window(channel) {
                Ok(window) => self.model.channels[channel].window = Some(window),
                Err(error) => return assert!(self.model.is_excused(channel, &error), "no key: {error}"),
            }
        }
        let len = self.len().min(3 * self.mix.frame);
        let node = self.nodes[from].as_mut().unwrap();
        node.asleep &= self.mix.calls_after_arming;
        let (worker, Channel { endpoint, window, .. }) = (&mut node.worker, &mut self.model.channels[channel]);
        let (endpoint, window) = (*endpoint, window.as_mut().unwrap());
        let offset = self.random.usize(..=window.shadow.len() - len);
        let (range, batched) = (offset..offset + len, self.random.u8(..4) == 0);
        let mut batch = Batch::new();
        let cut = self.random.usize(..=len);
        batch.push(cut, (offset + cut) as u64, len - cut).push(0, offset as u64, cut);
        // A failure here is the next operation's too.
        _ = worker.fence(endpoint);
        let (key, at) = (&window.keys[0], offset as u64);
        let (request, kind, loan) = match action {
            Action::Put => {
                let data = content(self.operations, len);
                window.shadow[range.clone()].copy_from_slice(data);
                window.puts += 1;
                let (buffer, loan) = self.memory.source(&mut self.random, data);
                let request = if batched {
                    worker.put_batch(endpoint, buffer, key, batch)
                } else {
                    worker.put(endpoint, buffer, key, at)
                };
                (request, Kind::Put(channel), loan)
            }
            Action::Stamp => {
                let stamp = || (self.operations as u64).to_le_bytes().to_vec();
                let first = worker.put(endpoint, stamp(), key, window.shadow.len() as u64);
                _ = worker.fence(endpoint);
                let second = worker.put(endpoint, stamp(), &window.keys[1], 0);
                window.check_stamps();
                self.follow(from, first, Kind::Put(channel), Loan::Nothing, format_args!("stamp before a fence"));
                (second, Kind::Put(channel), Loan::Nothing)
            }
            Action::Get => {
                let (buffer, loan) = self.memory.destination(&mut self.random, len);
                let request = if batched {
                    worker.get_batch(endpoint, buffer, key, batch)
                } else {
                    worker.get(endpoint, buffer, key, at)
                };
                (request, Kind::Get(channel, window.shadow[range.clone()].to_vec()), loan)
            }
            _ => {
                self.model.adds += 1;
                let post = if batched { ucp::Operations::atomic_post } else { ucp::Operations::atomic_fetch };
                let request = post(worker, endpoint, Atomic::add(1u64), &window.counter, 0);
                self.unconfirmed_adds.extend(batched.then_some((channel, false)));
                (request, Kind::Add { channel, fetches: !batched }, Loan::Nothing)
            }
        };
        self.follow(from, request, kind, loan, format_args!("{action:?} on channel {channel}, {range:?}, {batched}"));
    }

    /// Starts a long message and its receive, and meddles with either side a few turns later.
    fn race(&mut self, from: usize) {
        let (channel, len) = (self.channel(from), self.random.usize(self.mix.frame..8 * self.mix.frame));
        let sides = [from, self.model.channels[channel].to];
        if self.nodes[sides[1]].is_some() {
            self.send(channel, len, false);
            self.receive(sides[1], (self.model.messages.last().unwrap().tag, u64::MAX, None), len);
            for _ in 0..self.random.u8(..6) {
                let side = self.random.usize(..2);
                self.turn(sides[side]);
            }
            let action =
                self.random.choice([Action::Cancel, Action::Cancel, Action::Deadline, Action::Forget]).unwrap();
            let side = self.random.usize(..2);
            self.meddle(sides[side], action, 1);
        }
    }

    /// Meddles with one of a worker's `among` newest operations.
    fn meddle(&mut self, worker: usize, action: Action, among: usize) {
        let node = self.nodes[worker].as_mut().unwrap();
        let oldest = node.pending.len().saturating_sub(among);
        let Some(index) = self.random.choice(oldest..node.pending.len()) else { return };
        let Pending { number, request, kind, meddling, .. } = &mut node.pending[index];
        self.story.tell(format_args!("{worker}: {action:?} #{number}"));
        match action {
            Action::Cancel => {
                node.asleep &= self.mix.calls_after_arming;
                let verdict = node.worker.cancel(request);
                assert!(verdict == Cancel::TooLate || node.worker.is_finished(request), "{verdict:?}, and pending");
                meddling.cancelled = verdict == Cancel::Cancelled;
                if meddling.cancelled && !matches!(kind, Kind::Receive(_)) {
                    self.model.doubt(kind);
                }
                self.harvest(worker);
            }
            Action::Deadline => {
                node.asleep &= self.mix.calls_after_arming;
                let deadline = Instant::now() + Duration::from_micros(self.random.u64(..2000));
                node.worker.set_deadline(request, deadline);
                // An outcome that is there already may be an earlier deadline's.
                meddling.deadline = Some(meddling.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
                self.model.doubt(kind);
            }
            _ => {
                let pending = node.pending.remove(index);
                self.forget(&pending, false);
                if self.random.bool() {
                    self.worker(worker).release(pending.request);
                }
            }
        }
    }
}
