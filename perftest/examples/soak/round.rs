//! A member's rounds with one peer. Each round is a burst of operations whose outcomes are all known beforehand.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use ucp::{Access, Address, Atomic, Buffer, Context, Endpoint, Region, RemoteKey, Request, Selector, Worker};

use crate::member::{Card, bytes_of};
use crate::{Options, SEATS, STALL};

/// A tag has these two flags, its sender's name, and a serial number in the low 32 bits.
pub const ECHO: u64 = 1 << 63;
pub const ACTIVE: u64 = 1 << 62;

/// A region has one window for all, and several for each seat: a dead member's puts may land after its heir's.
pub const WINDOW: usize = 300 << 10;
pub const WINDOWS: usize = 4;
const LONGEST: usize = 2 << 20;
const SHIFTS: usize = 65_521;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; LONGEST + SHIFTS];
    Rng::with_seed(0).fill(&mut bytes);
    bytes
});

pub fn content(tag: u64, len: usize) -> &'static [u8] {
    &NOISE[(tag % SHIFTS as u64) as usize..][..len]
}

pub fn sender_of(tag: u64) -> u64 {
    (tag & !(ECHO | ACTIVE)) >> 32
}

/// What a member's sessions share.
pub struct Means {
    pub counts: BTreeMap<String, u64>,
    random: Rng,
    last_tag: u64,
    window: usize,
    pause: Duration,
    /// A copy of the noise, for messages that local peers take through a mapping.
    noise: Region,
}

impl Means {
    pub fn new(context: &Context, options: &Options, name: u64) -> Result<Self> {
        let noise = context.allocate(NOISE.len(), Access::READ)?;
        noise.write(0, &NOISE)?;
        Ok(Self {
            counts: BTreeMap::new(),
            random: Rng::with_seed(options.seed.rotate_left(32) ^ name),
            last_tag: name << 32,
            window: (name % SEATS) as usize * WINDOWS + (name / SEATS) as usize % WINDOWS,
            pause: Duration::from_millis(options.pause.into()),
            noise,
        })
    }

    fn count(&mut self, what: &str, count: usize) {
        *self.counts.entry(what.to_owned()).or_default() += count as u64;
    }

    /// A new tag, and a buffer of the bytes that go with it. Each power of two is about as likely a length.
    fn source(&mut self, flags: u64, longest: usize) -> Result<(u64, Buffer)> {
        self.last_tag += 1;
        let bits = self.random.u32(..=LONGEST.ilog2());
        let (tag, len) = (self.last_tag | flags, self.random.usize(..=longest.min(1 << bits)));
        let (bytes, start) = (content(tag, len), (tag % SHIFTS as u64) as usize);
        Ok(match self.random.u8(..4) {
            0 => (tag, self.noise.span(start..start + len)?.into()),
            1 => (tag, Buffer::parts(vec![bytes[..len / 3].to_vec().into(), bytes[len / 3..].to_vec().into()])),
            _ => (tag, bytes.to_vec().into()),
        })
    }
}

enum Expected {
    Success,
    Bytes(&'static [u8]),
    Value(u64),
    /// A word whose other bits the other members flip. One that lost an update would change this bit too.
    OwnBit(u64),
}

pub struct Session {
    pub card: Card,
    pub endpoint: Endpoint,
    pub has_answered: bool,
    keys: Vec<RemoteKey>,
    own_bit: Option<bool>,
    round: Vec<(Request, Expected)>,
    /// When the round began, or the next one will.
    start: Instant,
}

impl Session {
    pub fn new(worker: &mut Worker, card: Card) -> Result<Self> {
        let endpoint = worker.connect(&Address::from_bytes(&card.address)?)?;
        let (keys, round) = Default::default();
        Ok(Self { card, endpoint, has_answered: false, keys, own_bit: None, round, start: Instant::now() })
    }

    pub fn next_round(&self) -> Option<Instant> {
        self.round.is_empty().then_some(self.start)
    }

    /// Begins a round if one is due, and checks what has finished. A [`ucp::Error`] means that the peer is lost.
    pub fn advance(&mut self, worker: &mut Worker, means: &mut Means) -> Result<()> {
        if self.round.is_empty() {
            if Instant::now() < self.start {
                return Ok(());
            }
            self.start = Instant::now();
            self.begin(worker, means)?;
        }
        for (mut request, expected) in std::mem::take(&mut self.round) {
            let Some(outcome) = worker.test(&mut request) else {
                self.round.push((request, expected));
                continue;
            };
            outcome.result?;
            match expected {
                Expected::Success => {}
                Expected::Bytes(bytes) => {
                    let is_right = outcome.len == bytes.len() && bytes_of(&outcome.buffer) == bytes;
                    ensure!(is_right, "an echo or a get of {} bytes has a wrong one", bytes.len());
                    means.count("bytes checked", bytes.len());
                    self.has_answered = true;
                }
                Expected::Value(value) => ensure!(outcome.value == value, "a word is {}, not {value}", outcome.value),
                Expected::OwnBit(bit) => {
                    let was_set = outcome.value & bit != 0;
                    ensure!(self.own_bit.replace(!was_set) != Some(!was_set), "an atomic operation was lost");
                }
            }
        }
        ensure!(self.start.elapsed() < STALL, "a round has stalled, with {} operations left", self.round.len());
        if self.round.is_empty() {
            means.count("rounds", 1);
            self.start = Instant::now() + means.pause;
        }
        Ok(())
    }

    fn begin(&mut self, worker: &mut Worker, means: &mut Means) -> Result<()> {
        let peer = self.endpoint;
        if means.random.u8(..100) == 0 {
            self.round.push((worker.close(peer), Expected::Success));
            self.endpoint = worker.connect(&Address::from_bytes(&self.card.address)?)?;
            self.keys.clear();
            means.count("closes", 1);
            return Ok(());
        }
        // Now and then a flood of short messages, which fills the rings and uses up the credit.
        let (messages, longest) =
            if means.random.u8(..50) == 0 { (500, 2000) } else { (means.random.u16(..4), LONGEST) };
        for _ in 0..messages {
            let form = means.random.u8(..8);
            let (tag, buffer) = means.source(if form < 3 { ACTIVE } else { 0 }, longest)?;
            let receive = worker.tag_recv(Selector::tag(tag | ECHO).sent_by(peer), vec![0; buffer.len()]);
            self.round.push((receive, Expected::Bytes(content(tag, buffer.len()))));
            let send = match form {
                0..3 => worker.am_send(peer, 0, &tag.to_le_bytes(), buffer),
                3 => worker.tag_send_sync(peer, tag, buffer),
                _ => worker.tag_send(peer, tag, buffer),
            };
            self.round.push((send, Expected::Success));
        }

        if self.keys.is_empty() {
            self.keys = self.card.keys.iter().map(|key| worker.unpack_key(peer, key)).collect::<Result<_, _>>()?;
        }
        let (key, word) = (&self.keys[means.random.usize(..2)], ((1 + means.window) * WINDOW) as u64);
        let (tag, buffer) = means.source(0, WINDOW - 16)?;
        let (len, at, bit) = (buffer.len(), word + means.random.u64(8..16), 1 << means.window);
        self.round.push((worker.put(peer, buffer, key, at), Expected::Success));
        self.round.push((worker.atomic_post(peer, Atomic::swap(tag), key, word), Expected::Success));
        worker.fence(peer)?;
        self.round.push((worker.get(peer, vec![0; len], key, at), Expected::Bytes(content(tag, len))));
        self.round.push((worker.atomic_fetch(peer, Atomic::add(1u64), key, word), Expected::Value(tag)));
        self.round.push((worker.atomic_fetch(peer, Atomic::xor(bit), &self.keys[0], 0), Expected::OwnBit(bit)));
        self.round.push((worker.flush(peer), Expected::Success));
        means.count("one-sided operations", 5);
        Ok(())
    }
}
