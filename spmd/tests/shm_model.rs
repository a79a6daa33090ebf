//! The real source of collectives in shared memory, under the model checker. Within this program the names `std` and
//! `ucp` stand for the program itself, which supplies the checker's words and as little of a job as the rounds need.

extern crate self as std;
extern crate self as ucp;
extern crate std as real_std;

#[path = "../src/runtime/shm.rs"]
#[allow(dead_code)]
mod shm;
#[path = "../../ucp/tests/models/words.rs"]
#[allow(dead_code)]
mod words;

use loom::sync::Notify;
pub use real_std::prelude;
use real_std::sync::Arc;
use real_std::{hint, ops, ptr, thread};

use self::shm::ShmRounds;
use self::words::AtomicU64;

/// One rank's part in allreduces. Three rounds reuse a slot.
fn run_rounds(me: usize, keys: [RemoteKey; 2], sleepers: &[Notify; 2]) {
    let mut rounds = ShmRounds::new(me, Region, keys.into()).unwrap();
    let sum: op::Kernel = Box::new(|low, high, _| low[0] += high[0]);
    for number in 1..=3 {
        let (mut round, mut data) = (rounds.begin(0), [number << (4 * me)]);
        while !rounds.poll(&mut round, number.into(), &data, false, |rank| sleepers[rank].notify()) {
            sleepers[me].wait();
        }
        rounds.finish(round, number.into(), &mut data, Some(&sum)).unwrap();
        assert_eq!(data, [number * 0x11]);
    }
}

#[test]
fn every_round_sums_its_own_posts_and_no_wake_up_is_lost() {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(2);
    checker.check(|| {
        let keys = [(); 2].map(|()| RemoteKey::of_zeros());
        let sleepers = Arc::new([Notify::new(), Notify::new()]);
        let (their_keys, their_sleepers) = (keys.clone(), sleepers.clone());
        let other = loom::thread::spawn(move || run_rounds(1, their_keys, &their_sleepers));
        run_rounds(0, keys, &sleepers);
        other.join().unwrap();
    });
}

#[test]
fn a_page_that_turns_to_zeros_is_a_failed_rank_and_no_result() {
    for before_the_check in [true, false] {
        loom::model(move || {
            let keys: Vec<_> = (0..3).map(|_| RemoteKey::of_zeros()).collect();
            let mut ranks: Vec<_> = (0..3).map(|rank| ShmRounds::new(rank, Region, keys.clone()).unwrap()).collect();
            let mut rounds: Vec<_> = ranks.iter_mut().map(|rank| rank.begin(0)).collect();
            let full = [2, 1, 0].map(|rank| ranks[rank].poll(&mut rounds[rank], 7, &[1], false, |_| ()));
            assert_eq!(full, [false, false, true]);
            let last = keys[2].0.clone();
            let clear = move || last.0.iter().for_each(|word| word.store(0, sync::atomic::Ordering::SeqCst));
            if before_the_check {
                clear();
            }
            let sum: op::Kernel = Box::new(move |low, high, _| {
                low[0] += high[0];
                clear();
            });
            let result = ranks[0].finish(rounds[0], 7, &mut [1], Some(&sum));
            assert!(matches!(result, Err(error::Error::RankFailed(2))), "{result:?}");
        });
    }
}

mod sync {
    pub mod atomic {
        pub use loom::sync::atomic::{Ordering, fence};

        pub use crate::words::AtomicU64;
    }
}

/// The checker's threads have no cores of their own.
mod migration {
    #[derive(Default)]
    pub struct SharedRounds(());

    impl SharedRounds {
        pub fn count(&mut self, _is_shared: bool) {}

        pub fn take_due(&mut self) -> bool {
            false
        }
    }
}

mod error {
    #[derive(Debug)]
    pub enum Error {
        CollectiveMismatch,
        RankFailed(usize),
    }

    pub type Result<T> = real_std::result::Result<T, Error>;
}

struct Region;

/// The checker's words are as large as real ones, so the real layout fits over them.
#[repr(C, align(128))]
struct Page([AtomicU64; 1280 / 8]);

/// It is its own view.
#[derive(Clone)]
struct RemoteKey(Arc<Page>);

impl RemoteKey {
    fn of_zeros() -> Self {
        Self(Arc::new(Page(real_std::array::from_fn(|_| AtomicU64::default()))))
    }

    fn view(&self) -> error::Result<&Self> {
        Ok(self)
    }

    fn len(&self) -> usize {
        size_of::<Page>()
    }

    fn as_ptr(&self) -> *const AtomicU64 {
        self.0.0.as_ptr()
    }
}

mod op {
    pub type Kernel = Box<dyn Fn(&mut [u8], &[u8], bool)>;
}
