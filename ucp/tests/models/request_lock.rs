//! Recall: the race between a target that serves requests and their initiator, who carries them out by itself.

#[path = "../../../uct/src/transport/request_lock.rs"]
#[allow(dead_code)]
mod protocol;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use real_std::cell::RefCell;
use real_std::rc::Rc;

use self::protocol::{Progress, RequestLock, Verdict};
use crate::check;

const REQUESTS: u64 = 3;

#[derive(Default)]
struct Shared {
    word: AtomicU64,
    /// The checker reports two accesses here that are not ordered.
    memory: UnsafeCell<()>,
    /// The requests that have taken effect.
    applied: RefCell<Vec<u64>>,
}

impl Shared {
    fn apply(&self, number: u64) {
        self.memory.with_mut(|_| self.applied.borrow_mut().push(number));
    }

    fn applied(&self) -> Vec<u64> {
        self.memory.with(|_| self.applied.take())
    }

    /// Tells whether the target has got past the request.
    fn serve(&self, number: u64) -> bool {
        let verdict = RequestLock(&self.word).claim(number);
        if let Verdict::Serve(before) = verdict {
            self.apply(number);
            RequestLock(&self.word).served(before, 0);
        }
        verdict != Verdict::Wait
    }
}

#[test]
fn each_request_takes_effect_once_and_before_the_frames_that_follow() {
    for most in 0..=REQUESTS {
        check(move || {
            let shared = Rc::new(Shared::default());
            let initiator = shared.clone();
            let initiator = loom::thread::spawn(move || {
                let lock = RequestLock(&initiator.word);
                let Some(before) = lock.recall() else { return };
                (before.done + 1..=most).for_each(|number| initiator.apply(number));
                lock.release(before, Progress { done: most.max(before.done), refusal: 0 });
            });
            for number in 1..=REQUESTS {
                while !shared.serve(number) {
                    loom::thread::yield_now();
                }
            }
            assert_eq!(shared.applied(), [1, 2, 3]);
            initiator.join().unwrap();
        });
    }
}

#[test]
fn no_request_begins_after_a_cancellation() {
    check(|| {
        let shared = Rc::new(Shared::default());
        let initiator = shared.clone();
        let initiator = loom::thread::spawn(move || RequestLock(&initiator.word).cancel());
        let next = 1 + u64::from(shared.serve(1));
        initiator.join().unwrap();
        assert!(!shared.serve(next));
    });
}
