//! The board's real source under the model checker. Within this program the names `std` and `ucp` stand for the
//! program itself, which supplies the checker's words and as little of a job as a board needs.

extern crate self as std;
extern crate self as ucp;
extern crate std as real_std;

#[path = "../src/runtime/board.rs"]
#[allow(dead_code)]
mod board;
#[path = "../../ucp/tests/models/words.rs"]
#[allow(dead_code)]
mod words;

use loom::sync::Notify;
pub use real_std::prelude;
use real_std::sync::Arc;
use real_std::{hint, ops, ptr, thread};

use self::board::Boards;
use self::control::Label;
use self::schedule::{Kind, Shape};
use self::team::roster::{Lane, Roster};
use self::words::AtomicU64;

/// One rank's part in allreduces, as the runtime takes a turn. Three turns reuse a slot.
fn take_turns(me: usize, team: Team, bells: &[Notify; 2]) {
    let (boards, other) = (Boards::open(&team).unwrap().unwrap(), 1 - me);
    let sum: op::Kernel = Box::new(|low, high, _| low[0] += high[0]);
    for number in 1..=3 {
        let turn =
            boards.admit(&Roster { lane: Lane::Collective, context: 0 }, Shape { kind: Kind::Allreduce, block: 1 });
        let (turn, mut data) = (turn.unwrap(), [number << (4 * me)]);
        boards.post(me, turn, Label(number), &data);
        if !boards.is_full(me, turn, 0) {
            boards.ring(me, turn);
            while !boards.is_full(me, turn, 0) {
                bells[me].wait();
            }
        } else if boards.has_rung(other, turn) {
            bells[other].notify();
        }
        boards.read(me, turn, Label(number), &mut data, Some(&sum)).unwrap();
        assert_eq!(data, [number * 0x11]);
    }
}

#[test]
fn every_turn_sums_its_own_posts_and_no_wake_up_is_lost() {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(2);
    checker.check(|| {
        let pages = [(); 2].map(|()| RemoteKey(Arc::new(Page(real_std::array::from_fn(|_| AtomicU64::default())))));
        let (team, bells) = (Team { local_size: 2, peers: pages }, Arc::new([Notify::new(), Notify::new()]));
        let (their_team, their_bells) = (team.clone(), bells.clone());
        let other = loom::thread::spawn(move || take_turns(1, their_team, &their_bells));
        take_turns(0, team, &bells);
        other.join().unwrap();
    });
}

mod sync {
    pub mod atomic {
        pub use loom::sync::atomic::{Ordering, fence};

        pub use crate::words::AtomicU64;
    }
}

#[derive(Debug)]
#[allow(dead_code)]
enum Error {
    RankFailed(usize),
    CollectiveMismatch,
}

type Result<T> = real_std::result::Result<T, Error>;

/// Room for the boards.
const fn page_size() -> usize {
    1280
}

/// The checker's words are as large as real ones, so the board's own layout fits over them.
#[repr(C, align(128))]
struct Page([AtomicU64; page_size() / 8]);

/// It is its own view.
#[derive(Clone)]
struct RemoteKey(Arc<Page>);

impl RemoteKey {
    fn view(&self) -> Result<&Self> {
        Ok(self)
    }

    fn len(&self) -> usize {
        size_of::<Page>()
    }

    fn as_ptr(&self) -> *const AtomicU64 {
        self.0.0.as_ptr()
    }
}

/// It is its own runtime.
#[derive(Clone)]
struct Team {
    local_size: usize,
    peers: [RemoteKey; 2],
}

impl Team {
    fn runtime(&self) -> &Self {
        self
    }

    fn size(&self) -> usize {
        self.local_size
    }

    fn enter<T>(&self, action: impl FnOnce((), ()) -> T) -> T {
        action((), ())
    }

    fn allreduce(&self, _: &mut [u8], _: ()) -> Result<()> {
        Ok(())
    }
}

mod segment {
    use crate::{RemoteKey, Result, Team};

    pub struct Directory;

    impl Directory {
        pub fn gather(_: &Team, _: usize) -> Result<Self> {
            Ok(Self)
        }

        pub fn key<'a>(&self, (): (), pages: &'a [RemoteKey; 2], rank: usize) -> Result<&'a RemoteKey> {
            Ok(&pages[rank])
        }
    }
}

mod op {
    pub type Kernel = Box<dyn Fn(&mut [u8], &[u8], bool)>;

    #[allow(non_upper_case_globals)]
    pub const all: () = ();
}

mod context {
    pub const WORLD: u32 = 0;
    pub const NAMED_BARRIER: u32 = 1;
}

mod control {
    #[derive(Clone, Copy)]
    pub struct Label(pub u8);

    impl Label {
        pub fn digest(self) -> u64 {
            self.0.into()
        }
    }
}

mod schedule {
    #[allow(dead_code)]
    pub enum Kind {
        Barrier,
        Allreduce,
        Other,
    }

    pub struct Shape {
        pub kind: Kind,
        pub block: usize,
    }
}

mod team {
    pub mod roster {
        #[derive(PartialEq)]
        pub enum Lane {
            Collective,
        }

        /// It is its own member.
        pub struct Roster {
            pub lane: Lane,
            pub context: u32,
        }

        impl Roster {
            pub fn me(&self) -> &Self {
                self
            }
        }
    }
}
