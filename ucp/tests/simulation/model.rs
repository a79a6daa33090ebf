//! What was asked for and what came of it, and the promises that must hold between the two.

use std::collections::HashSet;
use std::time::Instant;

use ucp::{Endpoint, Error, ErrorKind, Outcome, Region, RemoteKey};

use crate::memory::{content, is_blank};

/// A tag is a message's number above two bits of class.
pub const CLASSES: u64 = 4;

/// One endpoint, from its connect to its close. Order holds within it.
pub struct Channel {
    pub from: usize,
    pub to: usize,
    pub endpoint: Endpoint,
    pub closed: bool,
    /// Its graceful close succeeded, so what it sent outlasts its worker.
    pub sealed: bool,
    /// A forced close by either side may have reached it.
    pub severed: bool,
    pub last_handled: Option<usize>,
    pub window: Option<Window>,
}

/// Memory that one channel alone writes, with a fence between its operations.
pub struct Window {
    /// The first ends with a stamp. The second holds only a stamp that is put after it, and may be mapped.
    pub regions: [Region; 2],
    pub keys: [RemoteKey; 2],
    pub counter: RemoteKey,
    /// What the first holds once all its `puts` have landed.
    pub shadow: Vec<u8>,
    pub puts: u64,
    /// A put may have been cut short.
    pub spoilt: bool,
}

impl Window {
    pub fn check_stamps(&self) {
        let stamp = |region: &Region| {
            let mut bytes = [0; 8];
            region.read(region.len() - 8, &mut bytes).map(|()| u64::from_le_bytes(bytes)).unwrap()
        };
        assert!(self.spoilt || stamp(&self.regions[0]) >= stamp(&self.regions[1]), "a put passed a fence");
    }

    fn check_flushed(&self, puts: u64) {
        if !self.spoilt && puts == self.puts {
            let memory = self.regions[0].view().into_view().part(0, self.shadow.len()).to_vec();
            assert!(memory == self.shadow, "a flush finished, and the target's memory has not changed");
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// Its send is pending, or was dropped and goes on.
    Open,
    Sent,
    Cancelled,
    /// Its send timed out or failed, so it may or may not arrive.
    Doubtful,
}

#[derive(Debug)]
pub struct Message {
    pub channel: usize,
    pub tag: u64,
    pub len: usize,
    /// The length of its header, if it is an active message.
    pub header: Option<usize>,
    pub synchronous: bool,
    pub fate: Fate,
    /// Its sender tried to take it back, or set a deadline.
    pub recalled: bool,
    pub handled: bool,
    pub receive: Option<usize>,
}

/// A receive or a claim. They are numbered in the order made.
#[derive(Debug)]
pub struct Receive {
    pub worker: usize,
    pub tag: u64,
    pub mask: u64,
    /// The channel whose peer it names.
    pub named: Option<usize>,
    pub room: usize,
    /// It was dropped or timed out, so any message that it accepts may have been put back.
    pub gave_up: bool,
    /// It was still waiting when all traffic had ended.
    pub left_over: bool,
}

/// What an operation is.
pub enum Kind {
    Send(usize),
    Receive(usize),
    /// The data of the active message with this number, into so much room.
    Data(usize, usize),
    Put(usize),
    Get(usize, Vec<u8>),
    Add {
        channel: usize,
        fetches: bool,
    },
    /// A flush or a close, after so many puts.
    Flush {
        channel: usize,
        puts: u64,
        closes: bool,
    },
}

/// What was done to an operation, and so which errors it may have.
#[derive(Clone, Copy, Default)]
pub struct Meddling {
    pub cancelled: bool,
    pub deadline: Option<Instant>,
}

#[derive(Default)]
pub struct Model {
    pub channels: Vec<Channel>,
    pub messages: Vec<Message>,
    pub receives: Vec<Receive>,
    pub dead: HashSet<usize>,
    /// Workers that have closed by force, each with the peer that may not have heard of it yet.
    pub unheard: HashSet<[usize; 2]>,
    /// Additions to the shared counter that were started, and those of them that may not have happened.
    pub adds: u64,
    doubtful_adds: u64,
    fetched: HashSet<u64>,
}

impl Model {
    /// A forced close excuses the two workers' channels so far, and those that the peer makes before it has heard.
    /// A new one of the worker that closed has no excuse.
    pub fn sever(&mut self, channel: usize) {
        let Channel { from, to, .. } = self.channels[channel];
        self.unheard.insert([from, to]);
        for channel in &mut self.channels {
            channel.severed |= [[from, to], [to, from]].contains(&[channel.from, channel.to]);
        }
    }

    /// Whether there is an excuse for a failure on a channel.
    pub fn is_broken(&self, channel: usize) -> bool {
        let Channel { from, to, severed, .. } = self.channels[channel];
        self.dead.contains(&from) || self.dead.contains(&to) || severed
    }

    pub fn is_excused(&self, channel: usize, error: &Error) -> bool {
        use ErrorKind::{Cancelled, PeerClosed, PeerFailed, TimedOut, Unreachable};
        // A close that times out ends what it waited for with its own error.
        self.is_broken(channel) && matches!(error.kind(), PeerClosed | PeerFailed | Unreachable | Cancelled | TimedOut)
    }

    pub fn accepts(&self, receive: &Receive, message: &Message) -> bool {
        let channel = &self.channels[message.channel];
        message.header.is_none()
            && channel.to == receive.worker
            && (message.tag ^ receive.tag) & receive.mask == 0
            && receive.named.is_none_or(|named| self.channels[named].to == channel.from)
    }

    pub fn channel_of(&self, kind: &Kind) -> Option<usize> {
        match *kind {
            Kind::Send(number) | Kind::Data(number, _) => Some(self.messages[number].channel),
            Kind::Receive(_) => None,
            Kind::Put(channel) | Kind::Get(channel, _) | Kind::Add { channel, .. } | Kind::Flush { channel, .. } => {
                Some(channel)
            }
        }
    }

    /// Notes that an operation may not have its whole effect.
    pub fn doubt(&mut self, kind: &Kind) {
        match *kind {
            Kind::Send(number) => self.messages[number].recalled = true,
            Kind::Receive(receive) => self.receives[receive].gave_up = true,
            Kind::Put(channel) => self.channels[channel].window.as_mut().unwrap().spoilt = true,
            Kind::Flush { channel, closes: true, .. } => self.sever(channel),
            _ => {}
        }
    }

    pub fn on_handled(&mut self, worker: usize, header: &[u8], data: Option<&[u8]>) -> usize {
        let number = u32::from_le_bytes(*header.first_chunk().unwrap()) as usize;
        let message = &mut self.messages[number];
        let channel = &mut self.channels[message.channel];
        assert_eq!((channel.to, Some(header.len())), (worker, message.header), "{message:?} went astray");
        assert!(header[4..] == *content(number + 1, header.len() - 4), "{message:?} has a wrong header");
        assert!(!std::mem::replace(&mut message.handled, true), "{message:?} was handled twice");
        assert!(channel.last_handled.replace(number) < Some(number), "{message:?} was handled out of order");
        if let Some(data) = data {
            assert!(data == content(number, message.len), "{message:?} has wrong bytes");
            message.receive = Some(usize::MAX);
        }
        number
    }

    /// Checks an operation's outcome. `bytes` is what its buffer holds.
    pub fn on_finished(&mut self, kind: &Kind, meddling: Meddling, outcome: &Outcome, bytes: &[u8]) {
        let error = outcome.result.as_ref().err();
        let timed_out = meddling.deadline.is_some_and(|deadline| deadline <= Instant::now())
            && error.is_some_and(|error| error.kind() == ErrorKind::TimedOut);
        if meddling.cancelled {
            assert_eq!(error.map(Error::kind), Some(ErrorKind::Cancelled));
        }
        let asked_for = meddling.cancelled || timed_out;
        match *kind {
            Kind::Receive(_) | Kind::Data(..) if asked_for => {}
            Kind::Receive(receive) => self.on_received(receive, outcome, bytes),
            Kind::Data(number, room) => self.on_data(number, usize::MAX, room, outcome, bytes),
            _ => {
                if let Some(error) = error.filter(|_| !asked_for) {
                    assert!(self.is_excused(self.channel_of(kind).unwrap(), error), "failed for no reason: {error}");
                }
            }
        }
        match *kind {
            Kind::Send(number) => {
                let message = &self.messages[number];
                assert!(bytes == content(number, message.len), "the source of {message:?} has changed");
                let is_wanted = || self.receives.iter().any(|receive| self.accepts(receive, message));
                assert!(error.is_some() || !message.synchronous || is_wanted(), "{message:?} finished unmatched");
                self.messages[number].fate = match error {
                    None => Fate::Sent,
                    Some(_) if meddling.cancelled => Fate::Cancelled,
                    Some(_) => Fate::Doubtful,
                };
            }
            Kind::Put(_) if error.is_some() => self.doubt(kind),
            Kind::Get(channel, ref expected) if error.is_none() => {
                let spoilt = self.is_broken(channel) || self.channels[channel].window.as_ref().unwrap().spoilt;
                assert!(spoilt || bytes == expected, "a get has wrong bytes");
            }
            Kind::Add { .. } if meddling.cancelled => self.adds -= 1,
            Kind::Add { fetches: true, .. } if error.is_none() => {
                assert!(self.fetched.insert(outcome.value), "two additions saw {}", outcome.value);
            }
            Kind::Add { .. } if error.is_some() => self.doubtful_adds += 1,
            Kind::Flush { channel, puts, closes } if error.is_none() => {
                self.channels[channel].sealed |= closes;
                self.channels[channel].window.iter().for_each(|window| window.check_flushed(puts));
            }
            _ => {}
        }
    }

    fn on_received(&mut self, index: usize, outcome: &Outcome, bytes: &[u8]) {
        let receive = &self.receives[index];
        if outcome.source.is_none() {
            let error = outcome.result.as_ref().expect_err("a message has a source");
            let closed = |channel: usize| self.channels[channel].closed && error.kind() == ErrorKind::Cancelled;
            let excused = receive.named.is_some_and(|channel| closed(channel) || self.is_excused(channel, error));
            return assert!(excused, "{receive:?} failed for no reason: {error}");
        }
        let number = (outcome.tag / CLASSES) as usize;
        let message = &self.messages[number];
        assert!(outcome.tag == message.tag && self.accepts(receive, message), "{receive:?} got {message:?}");
        self.on_data(number, index, receive.room, outcome, bytes);
    }

    fn on_data(&mut self, number: usize, receive: usize, room: usize, outcome: &Outcome, bytes: &[u8]) {
        let message = &self.messages[number];
        assert_eq!(message.receive, None, "{message:?} arrived twice");
        let kept = room.min(message.len);
        match &outcome.result {
            Err(error) if error.kind() != ErrorKind::Truncated => {
                let lost = error.kind() == ErrorKind::Cancelled && (message.recalled || self.is_clipped(message));
                assert!(lost || self.is_excused(message.channel, error), "{message:?} failed for no reason: {error}");
                // It took the message's place in line, but nothing was delivered.
                self.messages[number].fate = Fate::Doubtful;
                self.messages[number].recalled = true;
                return;
            }
            Err(_) if self.is_clipped(message) => {
                let kept = outcome.value as usize;
                assert!(bytes[..kept] == *content(number, kept), "what is left of {message:?} has wrong bytes");
            }
            result => {
                assert_eq!(result.is_ok(), kept == message.len, "{message:?} into {room} bytes gave {result:?}");
                assert!(bytes[..kept] == *content(number, kept), "{message:?} has wrong bytes");
                // A receive may have held part of another message, before that was withdrawn.
                let reused = self.receives.get(receive).is_some_and(|receive| self.may_have_waited_again(receive));
                assert!(reused || is_blank(&bytes[kept..]), "{message:?} was written past its end");
            }
        }
        assert_eq!(outcome.len, message.len);
        self.messages[number].receive = Some(receive);
    }

    /// Whether a receive that was too small may have had the message, and given it up.
    fn is_clipped(&self, message: &Message) -> bool {
        self.receives.iter().any(|other| other.gave_up && other.room < message.len && self.accepts(other, message))
    }

    /// Whether a receive may have matched a message that was withdrawn. A sender that ends withdraws its offers too.
    fn may_have_waited_again(&self, receive: &Receive) -> bool {
        let withdrawn = |message: &Message| message.recalled || self.is_broken(message.channel);
        self.messages.iter().any(|message| withdrawn(message) && self.accepts(receive, message))
    }

    /// The first message that has to arrive and has not. With `sender`, only that worker's finished sends count.
    pub fn missing(&self, sender: Option<usize>) -> Option<&Message> {
        self.messages.iter().find(|message| {
            let Channel { from, to, sealed, severed, .. } = self.channels[message.channel];
            let promised = match (message.fate, sender) {
                (Fate::Sent, _) => sender.is_none_or(|sender| sender == from && sender != to),
                (Fate::Open, None) => !message.recalled,
                _ => false,
            };
            let outlasts = sealed && !self.dead.contains(&to) && !severed;
            let arrived = message.handled || message.receive.is_some();
            promised && !arrived && (outlasts || !self.is_broken(message.channel)) && !self.is_clipped(message)
        })
    }

    /// Checks the whole history, once all traffic has ended. `uncertain` additions have no outcome to tell their fate.
    pub fn check_at_end(&self, counter: u64, uncertain: u64) {
        let range = self.adds.saturating_sub(self.doubtful_adds + uncertain)..=self.adds;
        assert!(range.contains(&counter), "the counter is {counter} after {range:?} additions");
        assert!(self.fetched.iter().all(|&value| value < counter), "an addition saw a value that never was");
        for (number, message) in self.messages.iter().enumerate() {
            let Some(index) = message.receive else { continue };
            assert_ne!(message.fate, Fate::Cancelled, "{message:?} was both cancelled and delivered");
            let Some(receive) = self.receives.get(index) else { continue };
            let steady = |receive: &Receive| !self.may_have_waited_again(receive);
            let put_back =
                |earlier: &Message| self.receives.iter().any(|other| other.gave_up && self.accepts(other, earlier));
            for earlier in self.messages[..number].iter().filter(|earlier| earlier.channel == message.channel) {
                let overtaken = earlier.receive > Some(index) && self.accepts(receive, earlier);
                assert!(!overtaken || put_back(earlier) || !steady(receive), "{message:?} overtook {earlier:?}");
            }
            for older in self.receives[..index].iter().filter(|older| older.left_over) {
                assert!(!self.accepts(older, message) || !steady(older), "{message:?} passed over {older:?}");
            }
        }
    }
}
