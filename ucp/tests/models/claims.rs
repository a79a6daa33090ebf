//! Revocation: the race between an owner who takes a region back and peers who write it by cross-memory attach.

#[path = "../../../uct/src/memory/claims.rs"]
#[allow(dead_code)]
mod protocol;

use loom::cell::UnsafeCell;
use loom::sync::Mutex;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use loom::sync::atomic::{AtomicBool, AtomicU64};
use real_std::rc::Rc;

use self::protocol::{Claim, Gates, State, Writer, exclude};
use crate::check;

const TOKENS: [u64; 2] = [1 << 50, 1 << 51];

/// An owner with two regions and one gate, and what the system knows of one writer.
struct Host {
    tokens: [AtomicU64; 2],
    /// The checker reports any write here that is not ordered with the owner's.
    regions: [UnsafeCell<()>; 2],
    /// This reports one that is ordered after it.
    is_reused: [AtomicBool; 2],
    claim: [AtomicU64; 1],
    /// The lock is the kernel's on the address space.
    is_open: Mutex<bool>,
    mark: AtomicBool,
    state: Mutex<State>,
}

impl Gates for Host {
    fn close(&self, _: usize) -> bool {
        *self.is_open.lock().unwrap() = false;
        true
    }

    fn open(&self, _: usize) -> bool {
        *self.is_open.lock().unwrap() = true;
        true
    }

    fn is_marked(&self, _: usize) -> bool {
        self.mark.load(Acquire)
    }

    fn state(&self, _: Writer) -> State {
        *self.state.lock().unwrap()
    }

    fn pause(&self, _: usize) {
        loom::thread::yield_now();
    }
}

/// How far a writer gets before it stops for good.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Finishes,
    StopsBeforeItsCall,
    StopsAfterItsCall,
    IsKilledInItsCall,
}

impl Host {
    fn new() -> Rc<Self> {
        Rc::new(Self {
            tokens: TOKENS.map(AtomicU64::new),
            regions: [(); 2].map(UnsafeCell::new),
            is_reused: [false; 2].map(AtomicBool::new),
            claim: [AtomicU64::new(0)],
            is_open: Mutex::new(true),
            mark: AtomicBool::new(false),
            state: Mutex::new(State::Running),
        })
    }

    /// Tells whether the write landed. It may pause anywhere for as long as the checker likes, as a stopped one does.
    fn write(&self, region: usize, fate: Fate) -> bool {
        let Some(claim) = Claim::take(self.claim.iter(), Writer::new(1, 0), TOKENS[region]) else { return false };
        let mut has_landed = false;
        if self.tokens[region].load(Relaxed) == TOKENS[region] && fate != Fate::StopsBeforeItsCall {
            self.mark.swap(true, Relaxed);
            has_landed = *self.is_open.lock().unwrap();
            if has_landed {
                assert!(!self.is_reused[region].load(Relaxed), "a late write");
                self.regions[region].with_mut(|_| ());
                self.mark.swap(fate == Fate::IsKilledInItsCall, Release);
            }
        }
        match fate {
            Fate::Finishes => _ = claim.release(),
            Fate::IsKilledInItsCall => *self.state.lock().unwrap() = State::Gone,
            _ => *self.state.lock().unwrap() = State::Stopped,
        }
        has_landed
    }

    /// Revokes a region, and uses its memory for something else.
    fn take_back(&self, region: usize) {
        self.tokens[region].swap(0, Release);
        exclude(self.claim.iter(), TOKENS[region], self);
        self.is_reused[region].store(true, Relaxed);
        self.regions[region].with_mut(|_| ());
    }
}

/// The second revocation would open the gate again, if it took the claim to be over.
#[test]
fn no_write_lands_after_a_revocation_and_none_waits_for_a_stopped_writer() {
    for fate in [Fate::Finishes, Fate::StopsBeforeItsCall, Fate::StopsAfterItsCall, Fate::IsKilledInItsCall] {
        check(move || {
            let host = Host::new();
            let writer = host.clone();
            let writer = loom::thread::spawn(move || writer.write(0, fate));
            host.take_back(0);
            host.take_back(1);
            writer.join().unwrap();
        });
    }
}

#[test]
fn a_gate_serves_the_next_region_once_its_claim_is_over() {
    for fate in [Fate::Finishes, Fate::IsKilledInItsCall] {
        check(move || {
            let host = Host::new();
            let writer = host.clone();
            let writer = loom::thread::spawn(move || writer.write(0, fate));
            host.take_back(0);
            writer.join().unwrap();
            // One that claimed too late to be seen is closed by the first, and opened by the second.
            (0..2).for_each(|_| host.take_back(0));
            assert!(host.write(1, Fate::Finishes));
        });
    }
}
