//! Offers: the race between an owner who takes a buffer back and a peer who copies it.

#[path = "../../../uct/src/transport/ring/offers.rs"]
#[allow(dead_code)]
mod offers;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU8, Ordering};
use real_std::sync::Arc;

use self::crate_root::transport::Taken;
use self::offers::Offers;
use self::segment::Half;
use crate::check;

/// The offered buffer. The race on its byte is meant; `guard` is written only where there must be none.
struct Offered {
    byte: AtomicU8,
    guard: UnsafeCell<()>,
}

loom::lazy_static! {
    static ref OFFERED: Offered = Offered { byte: AtomicU8::new(1), guard: UnsafeCell::new(()) };
}

/// The shared memory, the owner, and a taker who is given an offer's id and whether to close it.
fn sides() -> (Half, Offers, impl FnOnce(u64, bool) -> (Taken, [u8; 1]) + Send) {
    let half = Half::default();
    let (mut taker, inbound) = (Offers::new(&half), half.clone());
    taker.pull_from(1);
    let take = move |id, closes| {
        let mut byte = [0];
        let taken = taker.take(&inbound, id, closes, |offers| Ok(offers.pull(&inbound, 0, (&mut byte).into())));
        (taken.unwrap(), byte)
    };
    let owner = Offers::new(&half);
    (half, owner, take)
}

#[test]
fn an_offer_is_either_taken_whole_or_withdrawn() {
    check(|| {
        let (half, mut owner, take) = sides();
        let first = owner.open(&half).unwrap();
        OFFERED.guard.with_mut(|_| ());
        let taker = loom::thread::spawn(move || take(first, true));
        let withdrawn = owner.withdraw(&half, first);
        if !withdrawn {
            OFFERED.guard.with_mut(|_| ());
        }
        // The buffer and the offer's word are used again at once.
        OFFERED.byte.store(2, Ordering::Relaxed);
        let second = owner.open(&half).unwrap();
        match taker.join().unwrap() {
            (Taken::Withdrawn, _) => assert!(withdrawn),
            (taken, byte) => assert_eq!((taken, byte, withdrawn), (Taken::Pulled, [1], false)),
        }
        assert!(owner.withdraw(&half, second), "a late taker has closed the next offer");
    });
}

mod segment {
    use super::Arc;
    use crate::words::AtomicU64;

    pub const OFFERS: usize = 1;

    #[derive(Clone, Default)]
    pub struct Half(Arc<[AtomicU64; 3]>);

    impl Half {
        pub fn proof(&self) -> [&AtomicU64; 2] {
            [&self.0[0], &self.0[1]]
        }

        pub fn offer(&self, _: u64) -> &AtomicU64 {
            &self.0[2]
        }
    }
}

/// What `offers` needs of its crate.
pub mod crate_root {
    const SECRET: u64 = 5;

    pub mod transport {
        pub use uct::raw::Taken;
    }

    pub mod sys {
        use super::super::{OFFERED, Ordering};

        pub fn random() -> crate::Result<u64> {
            Ok(super::SECRET)
        }

        pub fn attach_refusal(error: &real_std::io::Error) -> crate::Error {
            crate::error!(Unreachable, "{error}")
        }

        pub fn read_process(_: i32, parts: [(u64, real_ucs::ViewMut<'_>); 2]) -> real_std::io::Result<usize> {
            let [(_, mut secret), (_, mut to)] = parts;
            let byte = OFFERED.guard.with(|_| OFFERED.byte.load(Ordering::Relaxed));
            Ok(secret.copy_from((&super::SECRET.to_ne_bytes()).into()) + to.copy_from((&[byte]).into()))
        }
    }
}

#[test]
fn a_sample_that_counts_was_made_before_the_offer_ended() {
    check(|| {
        let (half, mut owner, take) = sides();
        let open = owner.open(&half).unwrap();
        let taker = loom::thread::spawn(move || take(open, false));
        assert!(owner.withdraw(&half, open), "a sample has closed the offer");
        OFFERED.byte.store(2, Ordering::Relaxed);
        assert!(matches!(taker.join().unwrap(), (Taken::Withdrawn, _) | (Taken::Pulled, [1])));
    });
}
