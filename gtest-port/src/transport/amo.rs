//! Remote atomics: four senders, each on its own thread, work on one word of a receiver that nobody drives.

use std::collections::BTreeMap;
use std::sync::Barrier;

use uct::AtomicOp::{Add, And, CompareSwap, Or, Swap, Xor};
use uct::raw::RawOperations;
use uct::{Access, Atomic, AtomicOp, Interface, MemoryDomain, Rail, Region, RemoteKey, Served, Token, Transport};

use self::Width::{W32, W64};
use super::fixture::{Initiates, Initiator, Memory, Node, Pair, contents};
use crate::harness::{Channel, Child, Run, assert_bytes, suites};

suites! {
    uct_amo_add_xor_test {
        add32 = |run| post_series(run, W32, Add),
        add32_symmetric_rkey,
        add64 = |run| post_series(run, W64, Add),
        xor32 = |run| post_series(run, W32, Xor),
        xor64 = |run| post_series(run, W64, Xor),
    }
    uct_amo_and_or_test {
        and32 = |run| post_bits(run, W32, And, 0x0FF0_F00A),
        and64 = |run| post_bits(run, W64, And, 0x0FF0_F00A),
        or32 = |run| post_bits(run, W32, Or, 0x0FFF_F05F),
        or64 = |run| post_bits(run, W64, Or, 0x0FFF_F05F),
    }
    uct_amo_cswap_test {
        cswap32 = |run| chain(run, W32),
        cswap64 = |run| chain(run, W64),
        #[on(PROCESSES)] cswap32_across_processes = |run| chain_across_processes(run, W32),
        #[on(PROCESSES)] cswap64_across_processes = |run| chain_across_processes(run, W64),
        #[on(TCP)] cswap64_ipv6 = |run| chain(&run.over_ipv6(), W64),
    }
    uct_amo_fadd_fxor_test {
        fadd32 = |run| fetch_constant(run, W32, Add),
        fadd64 = |run| fetch_constant(run, W64, Add),
        fxor32 = |run| fetch_constant(run, W32, Xor),
        fxor64 = |run| fetch_constant(run, W64, Xor),
    }
    uct_amo_fand_for_test {
        fand32 = |run| fetch_constant(run, W32, And),
        fand64 = |run| fetch_constant(run, W64, And),
        for32 = |run| fetch_constant(run, W32, Or),
        for64 = |run| fetch_constant(run, W64, Or),
    }
    uct_amo_swap_test {
        swap32 = |run| swap(run, W32),
        swap64 = |run| swap(run, W64),
    }
    uct_amo_word_test {
        edge_values32 = |run| edge_values(run, W32),
        edge_values64 = |run| edge_values(run, W64),
        atomic_with_other_transports,
        #[on(MAPPING)] mapped_word_needs_no_target,
        #[on(MAPPING)] mapped_word_under_long_contention32 = |run| long_contention(run, W32),
        #[on(MAPPING)] mapped_word_under_long_contention64 = |run| long_contention(run, W64),
    }
}

const SENDERS: usize = 4;
const OPERATIONS: usize = 1000;
/// What lies around the word.
const CANARY: u8 = 0xA5;

/// A word's size in bytes, and arithmetic at that size.
#[derive(Clone, Copy, Debug)]
pub enum Width {
    W32 = 4,
    W64 = 8,
}

impl Width {
    pub fn cut(self, value: u64) -> u64 {
        value & (u64::MAX >> (64 - 8 * self as u32))
    }

    pub fn atomic(self, op: AtomicOp, operand: u64, expected: u64) -> Atomic {
        match self {
            W32 => Atomic::new(op, operand as u32, expected as u32),
            W64 => Atomic::new(op, operand, expected),
        }
    }

    /// What an operation should make of a word, worked out without the library.
    pub fn model(self, op: AtomicOp, word: u64, operand: u64, expected: u64) -> u64 {
        self.cut(match op {
            Add => word.wrapping_add(operand),
            And => word & operand,
            Or => word | operand,
            Xor => word ^ operand,
            CompareSwap if word != self.cut(expected) => word,
            _ => operand,
        })
    }

    /// The bytes of a region with `value` at the offset [`offset`](Self::offset), between canaries.
    pub fn framed(self, value: u64) -> Vec<u8> {
        let word = match self {
            W32 => (value as u32).to_ne_bytes().to_vec(),
            W64 => value.to_ne_bytes().to_vec(),
        };
        [&[CANARY; 16][..self.offset() as usize], &word, &[CANARY; 8]].concat()
    }

    /// A 32-bit word is placed where a 64-bit one could not be.
    pub fn offset(self) -> u64 {
        16 - self as u64
    }

    /// The word of a [`framed`](Self::framed) region, whose canaries must be intact.
    #[track_caller]
    pub fn read(self, region: &Region) -> u64 {
        let bytes = contents(region);
        let word = &bytes[self.offset() as usize..16];
        let value = match self {
            W32 => u32::from_ne_bytes(word.try_into().unwrap()).into(),
            W64 => u64::from_ne_bytes(word.try_into().unwrap()),
        };
        assert_bytes(&bytes, &self.framed(value), "around the word");
        value
    }

    /// `start`, and what the step function makes of it again and again. From an odd start the values differ.
    fn series(self, start: u64) -> impl Iterator<Item = u64> {
        std::iter::successors(Some(self.cut(start)), move |value| Some(self.cut(value.wrapping_mul(171_711_717))))
    }
}

/// Owns the word, and makes no calls: the library's thread serves it.
pub struct Receiver {
    served: Served,
    region: Region,
    memory: Memory,
    width: Width,
}

impl Receiver {
    pub fn new(run: &Run, memory: Memory, width: Width, initial: u64) -> Self {
        let interface = Node::new(run, true).interface;
        let region = memory.region(interface.domain(), &width.framed(initial), Access::ATOMIC);
        Self { served: interface.serve().unwrap(), region, memory, width }
    }

    fn address(&self) -> Vec<u8> {
        self.served.lock().address().to_bytes()
    }

    fn senders(&self, run: &Run) -> Vec<Sender> {
        (0..SENDERS).map(|_| Sender::new(run, self.width, &self.address(), &self.region.pack_key())).collect()
    }
}

struct Sender {
    to: Initiator,
    key: RemoteKey,
    width: Width,
    /// Fetches whose replies have not been collected.
    fetches: Vec<Token>,
}

impl Sender {
    fn new(run: &Run, width: Width, address: &[u8], key: &[u8]) -> Self {
        let mut to = Node::new(run, true).connect(address);
        Self { key: to.key(key), to, width, fetches: Vec::new() }
    }

    fn post(&mut self, op: AtomicOp, operand: u64) {
        let (atomic, offset) = (self.width.atomic(op, operand, 0), self.width.offset());
        // Sends with and without a token take different paths.
        let with_token = operand & 4 == 0;
        let post = |to: &mut uct::Operations, endpoint, token| {
            to.atomic_post(endpoint, atomic, &self.key, offset, with_token.then_some(token))
        };
        self.to.start(post).unwrap();
    }

    fn fetch(&mut self, op: AtomicOp, operand: u64, expected: u64) {
        let (atomic, offset) = (self.width.atomic(op, operand, expected), self.width.offset());
        let token = self.to.start(|to, endpoint, token| to.atomic_fetch(endpoint, atomic, &self.key, offset, token));
        self.fetches.push(token.unwrap());
    }

    fn replies(&mut self) -> Vec<u64> {
        self.fetches.drain(..).map(|token| self.to.finish(token).unwrap().value()).collect()
    }

    fn flush(&mut self) {
        self.to.flush().unwrap();
        let log = &self.to.node.log;
        assert!(log.in_progress.is_empty(), "a flush ended before {} earlier operations", log.in_progress.len());
        assert!(log.finished.values().all(Result::is_ok), "a posted operation failed");
    }

    /// Tries each link of the chain once, and records its old value for a win and 0 for a miss.
    fn walk_chain(&mut self, chain: &[u64]) -> Vec<u64> {
        let attempt = |link: &[u64]| {
            self.fetch(CompareSwap, link[1], link[0]);
            if self.replies() == [link[0]] { link[0] } else { 0 }
        };
        chain.windows(2).map(attempt).collect()
    }
}

/// Runs `work` on every sender at once. This thread then takes the senders back and collects the replies that they
/// left outstanding. Gives those, what `work` recorded, and the final word.
fn race(
    senders: &mut [Sender],
    region: &Region,
    work: impl Fn(usize, &mut Sender) -> Vec<u64> + Sync,
) -> (Vec<u64>, u64) {
    let (start, work) = (&Barrier::new(senders.len()), &work);
    let mut records: Vec<u64> = std::thread::scope(|scope| {
        let threads = senders.iter_mut().enumerate().map(|(index, sender)| {
            scope.spawn(move || {
                start.wait();
                work(index, sender)
            })
        });
        threads.collect::<Vec<_>>().into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    for sender in &mut *senders {
        records.extend(sender.replies());
        sender.flush();
    }
    (records, senders[0].width.read(region))
}

/// The common fixture, on each kind of memory. `check` gets the replies and the final word.
fn contend(
    run: &Run,
    (width, initial): (Width, u64),
    work: impl Fn(usize, &mut Sender) -> Vec<u64> + Sync,
    check: impl Fn(Memory, Vec<u64>, u64),
) {
    for memory in Memory::BOTH {
        let receiver = Receiver::new(run, memory, width, initial);
        let (replies, word) = race(&mut receiver.senders(run), &receiver.region, &work);
        check(memory, replies, word);
    }
}

/// Compares replies as multisets.
#[track_caller]
fn assert_replies(memory: Memory, actual: Vec<u64>, expected: impl IntoIterator<Item = u64>) {
    let mut counts = BTreeMap::<u64, (usize, usize)>::new();
    actual.into_iter().for_each(|value| counts.entry(value).or_default().0 += 1);
    expected.into_iter().for_each(|value| counts.entry(value).or_default().1 += 1);
    for (value, (actual, expected)) in counts {
        assert!(actual == expected, "{memory:?} memory: the reply {value:#x} came {actual} times, not {expected}");
    }
}

#[track_caller]
fn assert_word(memory: Memory, actual: u64, expected: u64) {
    assert!(actual == expected, "{memory:?} memory: the final word is {actual:#x}, not {expected:#x}");
}

fn initial(run: &Run, width: Width) -> u64 {
    width.cut(run.rng(0).u64(..))
}

/// The operands of one sender.
fn operands(run: &Run, width: Width, sender: usize) -> impl Iterator<Item = u64> + use<> {
    width.series(run.rng(1 + sender as u64).u64(..) | 1).take(run.count(OPERATIONS))
}

fn all_operands(run: &Run, width: Width) -> impl Iterator<Item = u64> {
    (0..SENDERS).flat_map(move |sender| operands(run, width, sender))
}

fn post_series(run: &Run, width: Width, op: AtomicOp) {
    let initial = initial(run, width);
    let expected = all_operands(run, width).fold(initial, |word, operand| width.model(op, word, operand, 0));
    let work = |index, sender: &mut Sender| {
        operands(run, width, index).for_each(|operand| sender.post(op, operand));
        Vec::new()
    };
    contend(run, (width, initial), work, |memory, _, word| assert_word(memory, word, expected));
}

/// UCX has a hint that makes one key serve every endpoint to its owner. Here every key does.
fn add32_symmetric_rkey(run: &Run) {
    for memory in Memory::BOTH {
        let receiver = Receiver::new(run, memory, W32, 0);
        let mut senders = receiver.senders(run);
        let key = senders[0].key.clone();
        let (_, word) = race(&mut senders, &receiver.region, |index, sender| {
            sender.key = key.clone();
            operands(run, W32, index).for_each(|operand| sender.post(Add, operand));
            Vec::new()
        });
        assert_word(memory, word, W32.cut(all_operands(run, W32).sum()));
    }
}

fn post_bits(run: &Run, width: Width, op: AtomicOp, expected: u64) {
    let work = |index: usize, sender: &mut Sender| {
        let bits = (1 << (2 * index)) | (1 << (16 + index));
        (0..run.count(OPERATIONS)).for_each(|_| sender.post(op, if op == And { !bits } else { bits }));
        Vec::new()
    };
    contend(run, (width, 0x0FF0_F00F), work, |memory, _, word| assert_word(memory, word, expected));
}

/// All use one operand, so the replies are the same whatever the order.
fn fetch_constant(run: &Run, width: Width, op: AtomicOp) {
    let (initial, operand, count) = (initial(run, width), run.rng(1).u64(..), run.count(OPERATIONS));
    let history = || std::iter::successors(Some(initial), |&word| Some(width.model(op, word, operand, 0)));
    let work = |_, sender: &mut Sender| {
        (0..count).for_each(|_| sender.fetch(op, operand, 0));
        Vec::new()
    };
    contend(run, (width, initial), work, |memory, replies, word| {
        assert_replies(memory, replies, history().take(SENDERS * count));
        assert_word(memory, word, history().nth(SENDERS * count).unwrap());
    });
}

fn swap(run: &Run, width: Width) {
    let initial = initial(run, width);
    let work = |index, sender: &mut Sender| {
        operands(run, width, index).for_each(|operand| sender.fetch(Swap, operand, 0));
        Vec::new()
    };
    contend(run, (width, initial), work, |memory, mut replies, word| {
        replies.push(word);
        assert_replies(memory, replies, all_operands(run, width).chain([initial]));
    });
}

fn chain_values(run: &Run, width: Width, links: usize) -> Vec<u64> {
    let known = [(W32, 0xCE17_8561), (W64, 0x07EC_4823_CE17_8561)];
    assert!(known.iter().all(|&(width, value)| width.series(1).nth(1000) == Some(value)), "the step function is wrong");
    width.series(initial(run, width) | 1).take(run.count(links) + 1).collect()
}

/// The first attempt at each link wins, and the other three lose.
fn check_chain(chain: &[u64], memory: Memory, records: Vec<u64>, word: u64) {
    let (&last, won) = chain.split_last().unwrap();
    assert_replies(memory, records, won.iter().copied().chain(std::iter::repeat_n(0, (SENDERS - 1) * won.len())));
    assert_word(memory, word, last);
}

/// Senders that race along a chain of compare-and-swaps, as often as asked, on the same connections.
pub struct Chain {
    values: Vec<u64>,
    senders: Vec<Sender>,
    receiver: Receiver,
}

impl Chain {
    pub fn new(run: &Run, receiver: Receiver, links: usize) -> Self {
        Self { values: chain_values(run, receiver.width, links), senders: receiver.senders(run), receiver }
    }

    pub fn race_and_check(&mut self) {
        let Self { values, senders, receiver: Receiver { region, memory, width, .. } } = self;
        region.write(0, &width.framed(values[0])).unwrap();
        let (records, word) = race(senders, region, |_, sender| sender.walk_chain(values));
        check_chain(values, *memory, records, word);
    }

    /// The rails of all the senders.
    pub fn rails(&mut self) -> Vec<Rail> {
        self.senders.iter_mut().flat_map(|Sender { to, .. }| to.node.interface.rails().list(to.endpoint)).collect()
    }
}

fn chain(run: &Run, width: Width) {
    for memory in Memory::BOTH {
        Chain::new(run, Receiver::new(run, memory, width, 0), OPERATIONS).race_and_check();
    }
}

fn chain_across_processes(run: &Run, width: Width) {
    let chain = chain_values(run, width, OPERATIONS);
    let role = run.role("sender", |run, parent: Channel| {
        let mut sender = Sender::new(run, width, &parent.receive(&mut ()), &parent.receive(&mut ()));
        parent.send(b"ready");
        parent.receive(&mut ());
        let records = sender.walk_chain(&chain);
        sender.flush();
        records
            .chunks(1024)
            .for_each(|part| parent.send(&part.iter().flat_map(|v| v.to_le_bytes()).collect::<Vec<_>>()));
    });
    for memory in Memory::BOTH {
        let receiver = Receiver::new(run, memory, width, chain[0]);
        let mut senders: Vec<Child> = (0..SENDERS).map(|_| role.spawn()).collect();
        for sender in &mut senders {
            sender.send(&receiver.address());
            sender.send(&receiver.region.pack_key());
            sender.receive(&mut ());
        }
        senders.iter().for_each(|sender| sender.send(b"go"));
        let mut records = Vec::new();
        for mut sender in senders {
            for _ in chain[1..].chunks(1024) {
                records.extend(sender.receive(&mut ()).as_chunks().0.iter().copied().map(u64::from_le_bytes));
            }
            sender.finish(&mut ());
        }
        check_chain(&chain, memory, records, width.read(&receiver.region));
    }
}

/// Values at which carries, signs and the upper half of a word go wrong.
pub fn edges(width: Width) -> [u64; 6] {
    [0, 1, 0x8000_0000, 0xFFFF_FFFF, 0x8000_0001_0000_0001, u64::MAX].map(|value| width.cut(value))
}

fn edge_values(run: &Run, width: Width) {
    let mut pair = Pair::new(run);
    for memory in Memory::BOTH {
        let (region, key) = pair.expose(memory, &width.framed(0), Access::ATOMIC);
        for op in [Add, And, Or, Xor, Swap, CompareSwap] {
            for (word, value) in edges(width).into_iter().flat_map(|word| edges(width).map(|value| (word, value))) {
                let operand = if op == CompareSwap { !value } else { value };
                let (atomic, after) = (width.atomic(op, operand, value), width.model(op, word, operand, value));
                region.write(0, &width.framed(word)).unwrap();
                let reply =
                    pair.call(|to, endpoint, token| to.atomic_fetch(endpoint, atomic, &key, width.offset(), token));
                assert_eq!((reply.unwrap().value(), width.read(&region)), (word, after), "{atomic:x?} on {word:#x}");
                region.write(0, &width.framed(word)).unwrap();
                pair.call(|to, endpoint, _| to.atomic_post(endpoint, atomic, &key, width.offset(), None)).unwrap();
                pair.flush().unwrap();
                assert_eq!(width.read(&region), after, "posted {atomic:x?} on {word:#x}");
            }
        }
    }
}

/// One sender on the transport under test, one on each of two others, and the owner itself.
fn atomic_with_other_transports(run: &Run) {
    let count = run.count(OPERATIONS);
    for memory in Memory::BOTH {
        let domain = MemoryDomain::new(run.settings()).unwrap();
        let region = memory.region(&domain, &W64.framed(0), Access::ATOMIC);
        let (mut targets, mut senders) = (Vec::new(), Vec::new());
        for transport in [run.transport, Transport::Shm, Transport::Tcp, Transport::InProcess] {
            let target = Interface::builder(&domain, transport).wakeup(true).open().unwrap();
            let mut there = run.clone();
            there.transport = transport;
            senders.push(Sender::new(&there, W64, &target.address().to_bytes(), &region.pack_key()));
            targets.push(target.serve().unwrap());
        }
        let (replies, word) = race(&mut senders, &region, |index, sender| {
            if index == SENDERS - 1 {
                return (0..count).map(|_| region.atomic(W64.offset() as usize, Atomic::add(1u64)).unwrap()).collect();
            }
            (0..count).for_each(|_| sender.fetch(Add, 1, 0));
            Vec::new()
        });
        assert_replies(memory, replies, 0..(SENDERS * count) as u64);
        assert_word(memory, word, (SENDERS * count) as u64);
    }
}

fn mapped_word_needs_no_target(run: &Run) {
    let mut pair = Pair::new(run);
    let (region, key) = pair.expose(Memory::Allocated, &W64.framed(40), Access::ATOMIC);
    let Initiator { node, endpoint } = &mut pair.sender;
    let status = node.interface.atomic_fetch(*endpoint, Atomic::add(2u64), &key, W64.offset(), Token(1));
    assert_eq!(status, Ok(uct::Status::Done(40)));
    assert_eq!(node.interface.flush(*endpoint, Token(2)), Ok(uct::Status::Done(())));
    assert_eq!(W64.read(&region), 42);
}

/// A thousand operations on mapped memory are often over before the next thread starts, so this runs far longer.
/// Each sender sets and clears its own low bit in every way, and adds to a count in the bits above.
fn long_contention(run: &Run, width: Width) {
    let (rounds, receiver) = (run.count(100_000) as u64, Receiver::new(run, Memory::Allocated, width, 0));
    let sender = |_| Sender::new(run, width, &receiver.address(), &receiver.region.pack_key());
    let (_, word) = race(&mut Vec::from_iter((0..SENDERS).map(sender)), &receiver.region, |index, sender| {
        let (Initiator { node, endpoint }, bit) = (&mut sender.to, 1 << index);
        let mut apply = |op, operand, expected| {
            let atomic = width.atomic(op, operand, expected);
            match node.interface.atomic_fetch(*endpoint, atomic, &sender.key, width.offset(), Token(0)) {
                Ok(uct::Status::Done(previous)) => previous,
                other => panic!("on mapped memory: {other:?}"),
            }
        };
        for _ in 0..rounds {
            for (op, operand, was) in [(Or, bit, 0), (And, !bit, bit), (Xor, bit, 0), (Xor, bit, bit)] {
                assert_eq!(apply(op, operand, 0) & bit, was, "an update was lost before {op:?}");
            }
            let mut expected = apply(Add, 1 << SENDERS, 0);
            while let seen = apply(CompareSwap, expected.wrapping_add(1 << SENDERS), expected)
                && seen != expected
            {
                expected = seen;
            }
        }
        Vec::new()
    });
    assert_word(Memory::Allocated, word, width.cut((2 * rounds * SENDERS as u64) << SENDERS));
}
