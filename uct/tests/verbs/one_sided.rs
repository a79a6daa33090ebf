//! Put, get and atomics: what runs on the device, and in what order.

use uct::*;

use crate::peer::*;

#[test]
#[ignore = "needs a verbs device"]
fn puts_and_gets_need_no_call_by_the_target() {
    let (mut initiator, endpoint, target) = pair();
    // The last is longer than one request on Soft-RoCE.
    for len in [0, 1, 128, 129, 8000, 8321, 100_001, (8 << 20) + 5] {
        let domain = initiator.interface.domain().clone();
        let region = target.interface.domain().register(vec![0; len + 2], Access::all()).unwrap();
        let (key, data) = (initiator.key(endpoint, &region), pattern(len, 1));
        let from = domain.register(data.clone(), Access::empty()).unwrap().span(..).unwrap();
        let to = initiator.allocate(len + 3).span(3..).unwrap();
        let before = initiator.counters();
        initiator.retry(&mut [], |own| own.put_zcopy(endpoint, &from, &key, 1, Token::IGNORED)).unwrap();
        initiator.flush(&mut [], endpoint).unwrap();
        assert!(region.view().into_view().to_vec() == [&[0], &data[..], &[0]].concat(), "a put of {len}");
        initiator.retry(&mut [], |own| own.get_zcopy(endpoint, &to, &key, 1, Token(1))).unwrap();
        initiator.finish(&mut [], Token(1)).unwrap();
        assert!(to.view().into_view().to_vec() == data, "a get of {len}");
        assert!(initiator.counters().writes - before.writes <= 2, "{len} bytes went through bounce buffers");
    }
    assert_eq!(initiator.counters().sends, 0);
}

#[test]
#[ignore = "needs a verbs device"]
fn a_get_does_not_see_a_later_put_and_a_message_sees_an_earlier_one() {
    let (mut initiator, endpoint, mut target) = pair();
    let region = target.allocate(8000);
    let key = initiator.key(endpoint, &region);
    for round in 1..=100u8 {
        initiator.interface.get_short(endpoint, &mut [0; 8000], &key, 0, Token(1)).unwrap();
        initiator.interface.put_short(endpoint, &[round; 8000], &key, 0, Some(Token::IGNORED)).unwrap();
        initiator.retry(&mut [&mut target], |own| own.am_short(endpoint, 1, 0, &[], None)).unwrap();
        target.drive(&mut [], |own| own.messages.pop());
        assert!(region.view().into_view().to_vec() == [round; 8000]);
        assert!(initiator.finish(&mut [], Token(1)).unwrap() == [round - 1; 8000]);
    }
}

#[test]
#[ignore = "needs a verbs device"]
fn the_device_does_not_overtake_an_operation_that_went_by_message() {
    let (mut initiator, endpoint, mut target) = pair();
    let region = target.allocate(1 << 16);
    let (key, to) = (initiator.key(endpoint, &region), initiator.allocate(1 << 16).span(..).unwrap());
    initiator.interface.atomic_post(endpoint, Atomic::or(0xF0u32), &key, 0, None).unwrap();
    initiator.interface.get_short(endpoint, &mut [0], &key, 0, Token(1)).unwrap();
    assert!(initiator.interface.get_zcopy(endpoint, &to, &key, 0, Token(2)).unwrap_err().would_block());
    initiator.retry(&mut [&mut target], |own| own.get_zcopy(endpoint, &to, &key, 0, Token(2))).unwrap();
    assert_eq!(initiator.finish(&mut [], Token(1)), Ok(vec![0xF0]));
    initiator.finish(&mut [], Token(2)).unwrap();
    assert_eq!(to.view().into_view().to_vec()[0], 0xF0);
    assert_eq!(initiator.counters().reads, 1);
}

#[test]
#[ignore = "needs a verbs device"]
fn add_and_compare_swap_run_on_the_device_where_only_verbs_peers_come() {
    let (mut initiator, endpoint, mut target) = pair();
    assert!(initiator.interface.attributes().capabilities.contains(Capabilities::DEVICE_ATOMIC64));
    let region = target.allocate(8);
    let key = initiator.key(endpoint, &region);
    initiator.interface.atomic_post(endpoint, Atomic::add(0x1FFu64), &key, 0, None).unwrap();
    assert_eq!(initiator.fetch(&mut [], endpoint, Atomic::add(1u64), &key), 0x1FF);
    assert_eq!(initiator.fetch(&mut [], endpoint, Atomic::compare_swap(1u64, 9), &key), 0x200);
    assert_eq!(initiator.fetch(&mut [], endpoint, Atomic::compare_swap(0x200u64, 7), &key), 0x200);
    assert_eq!((initiator.counters().atomics, initiator.counters().sends), (4, 0));

    for (atomic, before) in [(Atomic::xor(12u64), 7), (Atomic::swap(6u64), 11), (Atomic::add(1u32), 6)] {
        assert_eq!(initiator.fetch(&mut [&mut target], endpoint, atomic, &key), before);
    }
    assert_eq!((region.atomic(0, Atomic::and(5u64)), region.atomic(0, Atomic::add(0u64))), (Ok(7), Ok(5)));
    assert_eq!(initiator.counters().atomics, 4);
}

/// Whether shm comes before or after the key decides who makes the atomics; the sum must hold both ways.
#[test]
#[ignore = "needs a verbs device"]
fn verbs_and_shm_peers_and_the_owner_share_one_word() {
    const COUNT: u64 = 1500;
    for shm_is_first in [true, false] {
        let owner = domain();
        let serve = |transport| Interface::builder(&owner, transport).wakeup(true).open().unwrap().serve().unwrap();
        let (verbs, early) = (serve(Transport::Verbs), shm_is_first.then(|| serve(Transport::Shm)));
        let region = owner.allocate(8, Access::all()).unwrap();
        let key = region.pack_key();
        let shm = early.unwrap_or_else(|| serve(Transport::Shm));
        let add = |transport, target: &Served| {
            let mut peer = Peer::new(&domain(), transport);
            let endpoint = peer.interface.connect(&target.lock().address(), &[]).unwrap();
            let key = peer.interface.unpack_key(endpoint, &key).unwrap();
            let seen: Vec<_> = (0..COUNT).map(|_| peer.fetch(&mut [], endpoint, Atomic::add(1u64), &key)).collect();
            match peer.interface.device_counters() {
                Some(counters) => assert_eq!(counters.atomics, if shm_is_first { 0 } else { COUNT }),
                None => assert_eq!(key.is_mapped(), shm_is_first),
            }
            seen
        };
        let mut seen = std::thread::scope(|scope| {
            let peers = [scope.spawn(|| add(Transport::Verbs, &verbs)), scope.spawn(|| add(Transport::Shm, &shm))];
            let mut added = 0;
            while !peers.iter().all(|peer| peer.is_finished()) {
                // The second changes nothing, unless its loop of compare-and-swap is wrong.
                region.atomic(0, Atomic::add(1u64 << 32)).and(region.atomic(0, Atomic::xor(0u64))).unwrap();
                added += 1;
            }
            assert_eq!(region.atomic(0, Atomic::add(0u64)), Ok(added << 32 | (2 * COUNT)));
            peers.map(|peer| peer.join().unwrap()).concat()
        });
        seen.sort_unstable_by_key(|&value| value as u32);
        assert!(seen.into_iter().map(|value| value & 0xFFFF_FFFF).eq(0..2 * COUNT));
    }
}
