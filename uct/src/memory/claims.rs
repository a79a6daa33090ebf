//! The protocol by which an owner ends peers' writes by cross-memory attach, and never waits for a stopped peer.
//!
//! A writer takes one of the owner's shared words for each system call, and only then checks its key:
//! ```text
//! 0           22                   42                      63
//! | thread id | thread's birth      | bits of region's token | closed |
//! ```
//! Each word has a *gate*, a page of the owner's, and a *mark*. The call sets the mark, writes the gate, writes the data
//! and clears the mark. The kernel does that in order, ends at the first fault, and stops no thread midway.
//!
//! The owner clears the token, closes the gate of each claim on it, and waits only while the mark is set. So a writer
//! either sees no token, or faults at the gate, or is waited for. A gate opens again only when its claim is gone.
//!
//! A short write may instead pass a [position gate](super::position), which sets no mark: closing it waits for the call.
//!
//! `ucp/tests/models/claims.rs` checks this file, with gates that are pages.

use std::sync::atomic::{AtomicU64, Ordering, fence};

const ID: u64 = (1 << 22) - 1;
const THREAD: u64 = (1 << 42) - 1;
const CLOSED: u64 = 1 << 63;
const TAG: u64 = !(THREAD | CLOSED);

/// A thread of this host. Its *birth*, of 20 bits, tells it from a later one with the same id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Writer(u64);

impl Writer {
    /// The system's ids are from 1 up, and have 22 bits.
    pub fn new(id: u32, birth: u64) -> Self {
        Self((u64::from(id) & ID | birth << 22) & THREAD)
    }

    pub fn id(self) -> u32 {
        (self.0 & ID) as u32
    }

    pub fn birth(self) -> u64 {
        self.0 >> 22
    }
}

/// What the system says of a writer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    /// It may be in its call.
    Running,
    /// It is in no call, and may yet make one.
    Stopped,
    Gone,
}

/// The owner's gates and marks, by the index of their word.
pub trait Gates {
    /// Makes calls fault there from now on, and tells whether it could. The marks of calls that have passed are visible
    /// on return.
    fn close(&self, index: usize) -> bool;
    fn open(&self, index: usize) -> bool;
    /// A mark that is clear shows all that its call wrote. One that is set may be left from a call that failed.
    fn is_marked(&self, index: usize) -> bool;
    fn state(&self, writer: Writer) -> State;
    /// Lets a writer run. `count` pauses have gone before.
    fn pause(&self, count: usize);
}

/// The right to make one call through one gate.
pub struct Claim<'a> {
    index: usize,
    word: &'a AtomicU64,
}

impl<'a> Claim<'a> {
    /// Takes a free word, if there is one. The caller must check the region's token afterwards.
    pub fn take(words: impl Iterator<Item = &'a AtomicU64>, writer: Writer, token: u64) -> Option<Self> {
        // Acquire: pairs with the store that frees a word in `exclude`, after its gate has opened.
        let takes = |word: &AtomicU64| {
            word.compare_exchange(0, writer.0 | token & TAG, Ordering::Acquire, Ordering::Relaxed).is_ok()
        };
        let (index, word) = words.enumerate().find(|(_, word)| takes(word))?;
        // Pairs with the fence in `exclude`: the owner sees the claim, or the caller sees that the token is gone.
        fence(Ordering::SeqCst);
        Some(Self { index, word })
    }

    pub fn index(&self) -> usize {
        self.index
    }

    /// Ends the claim, and tells whether the owner has closed its gate.
    pub fn release(self) -> bool {
        // Release: pairs with the loads in `exclude`, and shows the owner what the call wrote.
        self.word.fetch_and(CLOSED, Ordering::Release) & CLOSED != 0
    }
}

/// Whether any writer holds a claim.
pub fn is_claimed<'a>(mut words: impl Iterator<Item = &'a AtomicU64>) -> bool {
    // Acquire: pairs with `Claim::release`.
    words.any(|word| word.load(Ordering::Acquire) & THREAD != 0)
}

/// Releases a claim for a writer that died with it.
pub fn release_if_gone(word: &AtomicU64, state: impl FnOnce(Writer) -> State) {
    // Relaxed: the system orders a thread's end after all that it wrote.
    let seen = word.load(Ordering::Relaxed);
    if seen & THREAD != 0 && state(Writer(seen & THREAD)) == State::Gone {
        _ = word.compare_exchange(seen, seen & CLOSED, Ordering::Relaxed, Ordering::Relaxed);
    }
}

/// Returns when no write to the region with this token can land any more. The caller has cleared the token, and lets
/// no other call of this run meanwhile.
pub fn exclude<'a>(words: impl Iterator<Item = &'a AtomicU64>, token: u64, gates: &impl Gates) {
    // Pairs with the fence in `Claim::take`.
    fence(Ordering::SeqCst);
    for (index, word) in words.enumerate() {
        // Acquire, here and below: pairs with `Claim::release`.
        let seen = word.load(Ordering::Acquire);
        let is_ours = seen & THREAD != 0 && seen & !THREAD == token & TAG;
        // If the exchange fails, that claim has ended, and a later one finds no token.
        if is_ours && word.compare_exchange(seen, seen | CLOSED, Ordering::Acquire, Ordering::Acquire).is_ok() {
            let (is_closed, writer) = (gates.close(index), Writer(seen & THREAD));
            let may_write = || match is_closed {
                true => gates.is_marked(index) && gates.state(writer) == State::Running,
                false => gates.state(writer) != State::Gone,
            };
            (0..).take_while(|_| word.load(Ordering::Acquire) != CLOSED && may_write()).for_each(|n| gates.pause(n));
        } else if seen & CLOSED != 0 {
            release_if_gone(word, |writer| gates.state(writer));
            if word.load(Ordering::Acquire) == CLOSED && gates.open(index) {
                // Release: pairs with the exchange in `Claim::take`.
                word.swap(0, Ordering::Release);
            }
        }
    }
}
