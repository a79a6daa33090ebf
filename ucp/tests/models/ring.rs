//! Offers: the race between an owner who takes a buffer back and a peer who copies it.

#[path = "../../../uct/src/transport/ring/offers.rs"]
#[allow(dead_code)]
mod offers;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU8, Ordering};
use real_std::sync::Arc;

use self::crate_root::{Offer, Taken};
use self::offers::Offers;
use self::segment::Half;
use crate::{View, check};

/// The offered buffer. The race on its byte is meant; `guard` is written only where there must be none.
struct Offered {
    byte: AtomicU8,
    guard: UnsafeCell<()>,
}

loom::lazy_static! {
    static ref OFFERED: Offered = Offered { byte: AtomicU8::new(1), guard: UnsafeCell::new(()) };
}

fn offer(owner: &mut Rings) -> Offer {
    owner.offer(0, View::EMPTY, None).unwrap()
}

#[test]
fn an_offer_is_either_taken_whole_or_withdrawn() {
    check(|| {
        let half = Half::default();
        let (mut owner, mut taker) = (Rings::on(&half), Rings::on(&half));
        let first = offer(&mut owner);
        OFFERED.guard.with_mut(|_| ());
        let taker = loom::thread::spawn(move || {
            let mut byte = [0];
            (taker.take(0, &first, (&mut byte).into(), true).unwrap(), byte)
        });
        let withdrawn = owner.withdraw(0, &first);
        if !withdrawn {
            OFFERED.guard.with_mut(|_| ());
        }
        // The buffer and the ticket's word are used again at once.
        OFFERED.byte.store(2, Ordering::Relaxed);
        let second = offer(&mut owner);
        match taker.join().unwrap() {
            (Taken::Withdrawn, _) => assert!(withdrawn),
            (taken, byte) => assert_eq!((taken, byte, withdrawn), (Taken::Pulled, [1], false)),
        }
        assert!(owner.withdraw(0, &second), "a late taker has spent the next offer's ticket");
    });
}

/// What `offers` needs of the driver: one link, whose two directions are the same memory.
struct Rings {
    links: Links,
    domain: Domain,
}

struct Links(Link);

struct Link {
    producer: End,
    consumer: End,
    offers: Offers,
    peer_domain: u64,
}

struct End {
    memory: Half,
}

struct Domain;

struct PeerRegion {
    mapping: crate_root::Span,
    len: usize,
}

impl Rings {
    fn on(half: &Half) -> Self {
        let ([producer, consumer], mut offers) = ([(); 2].map(|()| End { memory: half.clone() }), Offers::new(half));
        offers.peer_process = Some(1);
        Self { links: Links(Link { producer, consumer, offers, peer_domain: 0 }), domain: Domain }
    }
}

impl Links {
    fn get(&mut self, _: u32) -> Option<&mut Link> {
        Some(&mut self.0)
    }
}

impl Domain {
    fn id(&self) -> u64 {
        0
    }

    fn borrow_soon(&self, _: u64, _: u64) -> Option<Arc<PeerRegion>> {
        None
    }
}

mod segment {
    use super::Arc;
    use crate::words::AtomicU64;

    pub const TICKETS: usize = 1;

    #[derive(Clone, Default)]
    pub struct Half(Arc<[AtomicU64; 3]>);

    impl Half {
        pub fn nonce(&self) -> &AtomicU64 {
            &self.0[0]
        }

        pub fn address(&self) -> &AtomicU64 {
            &self.0[1]
        }

        pub fn ticket(&self, _: u64) -> &AtomicU64 {
            &self.0[2]
        }
    }
}

/// What `offers` needs of its crate.
pub mod crate_root {
    pub use uct::raw::Taken;
    use zerocopy::little_endian::U64;

    const NONCE: u64 = 5;

    #[derive(Clone, Copy)]
    pub struct Offer {
        pub ticket: U64,
        pub address: U64,
        pub region: memory::RegionName,
        pub offset: U64,
    }

    pub mod interface {
        pub use super::{Offer, Taken};
    }

    pub mod memory {
        pub type RegionName = u64;
    }

    /// There is none, since the model copies by cross-memory attach. It is its own region.
    pub enum Span {}

    macro_rules! never_called {
        ($($name:ident -> $result:ty),+) => {$(pub fn $name(&self) -> $result { match *self {} })+};
    }

    impl Span {
        never_called!(region -> &Self, is_allocated -> bool, domain_id -> u64, name -> u64, offset -> usize);
        never_called!(view -> real_ucs::ViewMut<'_>);
    }

    pub mod sys {
        use super::super::{OFFERED, Ordering};

        pub fn random() -> crate::Result<u64> {
            Ok(super::NONCE)
        }

        pub fn read_process(_: i32, parts: [(u64, real_ucs::ViewMut<'_>); 2]) -> real_std::io::Result<usize> {
            let [(_, mut nonce), (_, mut to)] = parts;
            let byte = OFFERED.guard.with(|_| OFFERED.byte.load(Ordering::Relaxed));
            Ok(nonce.copy_from((&super::NONCE.to_ne_bytes()).into()) + to.copy_from((&[byte]).into()))
        }
    }
}

#[test]
fn a_sample_that_counts_was_made_before_the_offer_ended() {
    check(|| {
        let half = Half::default();
        let (mut owner, mut taker) = (Rings::on(&half), Rings::on(&half));
        let open = offer(&mut owner);
        let taker = loom::thread::spawn(move || {
            let mut byte = [0];
            (taker.take(0, &open, (&mut byte).into(), false).unwrap(), byte)
        });
        assert!(owner.withdraw(0, &open), "a sample has closed the offer");
        OFFERED.byte.store(2, Ordering::Relaxed);
        assert!(matches!(taker.join().unwrap(), (Taken::Withdrawn, _) | (Taken::Pulled, [1])));
    });
}
