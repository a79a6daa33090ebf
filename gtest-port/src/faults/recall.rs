//! Single puts and gets go by message, and their initiator carries them out if the target does not.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use ucp::{Access, Atomic, Batch, ErrorKind, Region, RemoteKey};

use super::traffic::*;
use crate::harness::{Driven, Run, assert_bytes, assert_error, forbid_cross_memory_attach, pattern, suites};
use crate::threads::fixture::sleeper;

suites! {
    #[on(SHM)] fault_recall_test {
        a_target_that_makes_no_call_is_not_needed,
        nor_is_one_that_is_reached_by_self = |run| a_target_that_makes_no_call_is_not_needed(&by_self(run)),
        more_than_a_ring_holds_arrives,
        a_target_that_polls_is_never_attached_to,
        a_target_that_is_always_late_is_attached_to,
        long_puts_to_a_target_that_makes_no_call_leave_room_for_messages,
        so_do_those_on_a_busy_link,
        so_do_those_on_a_large_ring = |run| so_do_those_on_a_busy_link(&run.with("RUCX_SHM_RING_SIZE", "32M")),
        a_short_put_behind_atomics_does_not_wait_for_the_target,
        a_put_lands_once_and_before_the_message_behind_it,
        a_sleeping_initiator_is_not_left_waiting,
        gets_that_a_rare_caller_has_begun_to_serve_end,
        every_one_of_many_regions_is_reached,
        an_atomic_holds_back_only_what_follows_it,
        a_flush_reports_a_refusal_whoever_met_it,
        a_put_that_is_refused_on_both_ways_fails_one_flush,
        what_attach_cannot_do_is_left_to_the_target,
        an_abort_takes_back_what_is_unserved,
        a_target_that_comes_and_goes_sees_each_put_once,
        so_does_one_that_is_reached_by_self = |run| a_target_that_comes_and_goes_sees_each_put_once(&by_self(run)),
        a_batch_may_overlap_its_target_in_this_process,
    }
}

/// Workers of one process choose `self`, and attach only if `shm` is allowed too.
fn by_self(run: &Run) -> Run {
    run.with("UCX_TLS", "self,shm")
}

fn register(sides: &mut Sides, len: usize) -> (Region, RemoteKey) {
    let region = sides.far.context().register(vec![0; len], Access::all()).unwrap();
    let key = sides.near.unpack_key(sides.forth, &region.pack_key()).unwrap();
    (region, key)
}

fn flush_alone(sides: &mut Sides) -> ucp::Result<()> {
    let flush = sides.near.flush(sides.forth);
    alone(&mut sides.near, flush).result
}

fn a_target_that_makes_no_call_is_not_needed(run: &Run) {
    for len in [1, 8, 200, 3000, 10_000, 40_000, 1 << 20] {
        let mut sides = Sides::new(run);
        let (region, key) = register(&mut sides, len);
        // The first round goes by message, and the second knows better.
        for round in 0..2 {
            drop(sides.near.put(sides.forth, pattern(round, len), &key, 0));
            let get = sides.near.get(sides.forth, vec![0; len], &key, 0);
            assert_eq!(bytes(alone(&mut sides.near, get)), pattern(round, len));
            flush_alone(&mut sides).unwrap();
            assert_eq!(contents(&region), pattern(round, len));
        }
        sides.assert_clean();
    }
}

fn a_batch_may_overlap_its_target_in_this_process(run: &Run) {
    let (mut sides, data) = (Sides::new(&by_self(run)), pattern(1, 5000));
    let region = sides.far.context().register(data.clone(), Access::all()).unwrap();
    let (key, mut batch) = (sides.near.unpack_key(sides.forth, &region.pack_key()).unwrap(), Batch::new());
    batch.push(0, 100, 4900);
    let put = sides.near.put_batch(sides.forth, region.span(..).unwrap(), &key, batch);
    sides.finish([put]);
    assert_bytes(&contents(&region)[100..], &data[..4900], "the region");
}

fn a_target_that_polls_is_never_attached_to(run: &Run) {
    let mut sides = Sides::dialled(run);
    let (region, key) = register(&mut sides, 1 << 20);
    forbid_cross_memory_attach();
    for (round, len) in [10_000, 40_000, 1 << 20].into_iter().enumerate() {
        let data = pattern(round as u64, len);
        let requests = [sides.near.put(sides.forth, data.clone(), &key, 0), sides.near.flush(sides.forth)];
        sides.finish(requests);
        assert_bytes(&contents(&region)[..len], &data, "the region");
        let get = sides.near.get(sides.forth, vec![0; len], &key, 0);
        assert_bytes(&bytes(sides.near_outcome(get)), &data, "the get");
    }
    assert_eq!(sides.near.endpoint_info(sides.forth).unwrap().attach_lost, None);
}

fn a_target_that_is_always_late_is_attached_to(run: &Run) {
    let mut sides = Sides::dialled(run);
    let (region, key) = register(&mut sides, 8);
    let first_attached = (0..10_000).position(|round| {
        sides.far.settle();
        region.write(0, &pattern(round, 8)).unwrap();
        let get = sides.near.get(sides.forth, vec![0; 8], &key, 0);
        let has_attached = sides.near.is_finished(&get);
        assert_eq!(bytes(alone(&mut sides.near, get)), pattern(round, 8));
        has_attached
    });
    assert!(first_attached > Some(1), "{first_attached:?}");
}

/// Enough rounds that it is bypassed in each, and lags in most.
fn a_short_put_behind_atomics_does_not_wait_for_the_target(run: &Run) {
    let mut sides = Sides::dialled(run);
    let (_region, key) = register(&mut sides, 8);
    for _ in 0..100 {
        let Sides { near, forth, .. } = &mut sides;
        let get = near.get(*forth, vec![0; 8], &key, 0);
        alone(near, get).result.unwrap();
        (0..2).for_each(|_| drop(near.atomic_post(*forth, Atomic::add(1u64), &key, 0)));
        let put = near.put(*forth, vec![0; 8], &key, 0);
        assert!(near.is_finished(&put));
        let flush = near.flush(*forth);
        sides.finish([put, flush]);
    }
}

fn so_do_those_on_a_busy_link(run: &Run) {
    let (mut sides, data) = (Sides::dialled(run), pattern(1, 8 << 20));
    let (region, key) = register(&mut sides, data.len());
    let requests = [sides.near.put(sides.forth, pattern(2, data.len()), &key, 0), sides.near.flush(sides.forth)];
    sides.finish(requests);
    drop(sides.near.put(sides.forth, data.clone(), &key, 0));
    flush_alone(&mut sides).unwrap();
    assert_bytes(&contents(&region), &data, "the region");
    (0..8).for_each(|tag| sides.near.try_tag_send(sides.forth, tag, &data[..6000]).unwrap());
}

fn long_puts_to_a_target_that_makes_no_call_leave_room_for_messages(run: &Run) {
    for len in [10_000, 32_000, 4 << 20] {
        let (mut sides, data) = (Sides::dialled(run), pattern(1, 4 << 20));
        let (region, key) = register(&mut sides, data.len());
        for (nth, block) in data.chunks(len).enumerate() {
            drop(sides.near.put(sides.forth, block.to_vec(), &key, (nth * len) as u64));
        }
        flush_alone(&mut sides).unwrap();
        assert_bytes(&contents(&region), &data, "the region");
        (0..4).for_each(|tag| sides.near.try_tag_send(sides.forth, tag, &data[..6000]).unwrap());
    }
}

fn more_than_a_ring_holds_arrives(run: &Run) {
    let (mut sides, data) = (Sides::new(run), pattern(1, 80_000));
    let regions = [(); 2].map(|()| register(&mut sides, data.len()));
    for (nth, word) in data.chunks(8).enumerate() {
        regions.iter().for_each(|(_, key)| drop(sides.near.put(sides.forth, word.to_vec(), key, 8 * nth as u64)));
    }
    flush_alone(&mut sides).unwrap();
    regions.iter().for_each(|(region, _)| assert_bytes(&contents(region), &data, "a region"));
    sides.assert_clean();
}

fn a_put_lands_once_and_before_the_message_behind_it(run: &Run) {
    let mut sides = Sides::new(run);
    let (region, key) = register(&mut sides, 8);
    sides.near.try_put(sides.forth, &[1; 8], &key, 0).unwrap();
    let _send = sides.send(1, 8);
    flush_alone(&mut sides).unwrap();
    assert_eq!(contents(&region), [1; 8]);
    region.write(0, &[2; 8]).unwrap();
    sides.expect(1, 1, 8);
    assert_eq!(contents(&region), [2; 8]);
}

fn a_sleeping_initiator_is_not_left_waiting(run: &Run) {
    let mut sides = Sides::unused(sleeper(run), worker(run));
    sides.assert_works();
    let (_region, key) = register(&mut sides, 8);
    // The larger count fills the ring.
    for (puts, polls) in [0, 1000].into_iter().flat_map(|puts| (1..6).map(move |polls| (puts, polls))) {
        sides.far.settle();
        let Sides { near, forth, .. } = &mut sides;
        (0..puts).for_each(|_| drop(near.put(*forth, vec![0; 8], &key, 0)));
        let mut get = near.get(*forth, vec![1; 8], &key, 0);
        for _ in 0..polls {
            // Longer than the patience, so that one of these calls is the one that recalls.
            std::thread::sleep(Duration::from_micros(20));
            near.progress();
        }
        // A sleep that nothing ends would outlast the case's deadline.
        while !near.is_finished(&get) {
            near.sleep(Some(Duration::from_secs(3600))).unwrap();
            near.progress();
        }
        assert_eq!(bytes(near.test(&mut get).unwrap()), [0; 8]);
    }
}

fn gets_that_a_rare_caller_has_begun_to_serve_end(run: &Run) {
    for len in [8, 1000, 8000] {
        let mut sides = Sides::new(&run.with("RUCX_SHM_RING_SIZE", "64k"));
        let (_region, key) = register(&mut sides, len);
        let gets: Vec<_> = (0..600).map(|_| sides.near.get(sides.forth, vec![1; len], &key, 0)).collect();
        sides.far.settle();
        gets.into_iter().for_each(|get| assert_eq!(bytes(alone(&mut sides.near, get)), vec![0; len]));
    }
}

fn every_one_of_many_regions_is_reached(run: &Run) {
    let mut sides = Sides::new(run);
    let regions: Vec<_> = (0..1100).map(|_| register(&mut sides, 1)).collect();
    for group in regions.chunks(100) {
        sides.far.settle();
        group.iter().for_each(|(_, key)| sides.near.try_put(sides.forth, &[1], key, 0).unwrap());
        flush_alone(&mut sides).unwrap();
        assert!(group.iter().all(|(region, _)| contents(region) == [1]));
    }
}

fn an_atomic_holds_back_only_what_follows_it(run: &Run) {
    let mut sides = Sides::new(run);
    let (region, key) = register(&mut sides, 8);
    let Sides { near, forth, .. } = &mut sides;
    near.try_put(*forth, &5u64.to_ne_bytes(), &key, 0).unwrap();
    let before = near.get(*forth, vec![0; 8], &key, 0);
    let (add, after) = (near.atomic_fetch(*forth, Atomic::add(1u64), &key, 0), near.get(*forth, vec![0; 8], &key, 0));
    assert_eq!(bytes(alone(near, before)), 5u64.to_ne_bytes());
    assert_eq!(sides.near_outcome(add).value, 5);
    assert_eq!(bytes(sides.near_outcome(after)), 6u64.to_ne_bytes());
    assert_eq!(region.word64(0).unwrap().load(SeqCst), 6);
}

fn a_flush_reports_a_refusal_whoever_met_it(run: &Run) {
    for is_served in [false, true] {
        let mut sides = Sides::new(run);
        let (region, key) = register(&mut sides, 8);
        region.revoke();
        sides.near.try_put(sides.forth, &[1; 8], &key, 0).unwrap();
        if is_served {
            sides.far.settle();
        }
        assert_error(flush_alone(&mut sides), ErrorKind::InvalidKey, "");
        let (_region, key) = register(&mut sides, 8);
        sides.far.settle();
        sides.near.try_put(sides.forth, &[1; 8], &key, 0).unwrap();
        let flush = sides.near.flush(sides.forth);
        sides.finish([flush]);
        assert_eq!(contents(&region), [0; 8]);
    }
}

fn a_put_that_is_refused_on_both_ways_fails_one_flush(run: &Run) {
    let mut sides = Sides::dialled(run);
    let (region, key) = register(&mut sides, 1 << 20);
    region.revoke();
    drop(sides.near.put(sides.forth, vec![1; 1 << 20], &key, 0));
    assert_error(flush_alone(&mut sides), ErrorKind::InvalidKey, "");
    flush_alone(&mut sides).unwrap();
}

fn what_attach_cannot_do_is_left_to_the_target(run: &Run) {
    let mut sides = Sides::new(run);
    let (region, key) = register(&mut sides, 8);
    forbid_cross_memory_attach();
    sides.near.try_put(sides.forth, &[1; 8], &key, 0).unwrap();
    let (flush, to) = (sides.near.flush(sides.forth), sides.forth);
    sides.near.until("the recall to fail", |near| near.endpoint_info(to).unwrap().attach_lost.is_some());
    assert_eq!(contents(&region), [0; 8]);
    sides.finish([flush]);
    assert_eq!(contents(&region), [1; 8]);
}

fn an_abort_takes_back_what_is_unserved(run: &Run) {
    for attaches in ["y", "n"] {
        let run = run.with("RUCX_SHM_CMA", attaches);
        // A connection that only the far side sends on outlives the abort.
        for (mut sides, left) in [(Sides::dialled(&run), 0), (unmerged(&run), 1)] {
            let (region, key) = register(&mut sides, 8);
            sides.near.try_put(sides.forth, &[1; 8], &key, 0).unwrap();
            let _send = sides.send(1, 8);
            sides.near.abort(sides.forth).unwrap();
            sides.until("the connection to end", |sides| sides.far.stats().connections == left);
            assert_eq!(contents(&region), [0; 8]);
            assert!(sides.far.tag_probe(1).is_none(), "a message came without the put before it");
        }
    }
}

/// Sides that keep a connection each, since neither may leave one on which it has an atomic that no flush has covered.
fn unmerged(run: &Run) -> Sides {
    let (mut sides, mut regions) = (Sides::unused(worker(run), worker(run)), Vec::new());
    for _ in 0..2 {
        let (region, key) = register(&mut sides, 8);
        drop(sides.near.atomic_post(sides.forth, Atomic::add(1u64), &key, 0));
        regions.push(region);
        sides = sides.swapped();
    }
    sides.until("the additions", |_| regions.iter().all(|region| contents(region) == 1u64.to_ne_bytes()));
    assert_eq!(sides.far.stats().connections, 2);
    sides
}

/// The target takes each put's value out of its word, so a second landing would show, and so would a missing one.
fn a_target_that_comes_and_goes_sees_each_put_once(run: &Run) {
    const WORDS: usize = 4;
    let mut sides = Sides::new(run);
    let (region, key) = register(&mut sides, 8 * WORDS);
    let Sides { mut near, mut far, forth, back } = sides;
    let (rounds, mut rng) = (run.size(2000, 50_000) as u64, run.rng(0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let far = &mut far;
            for round in 1..=rounds {
                let (mut receive, mut sums) = (far.tag_recv(1, Vec::new()), [0; WORDS]);
                let mut take = || (0..WORDS).for_each(|at| sums[at] += region.word64(8 * at).unwrap().swap(0, SeqCst));
                far.until("the round's message", |far| {
                    (0..rng.usize(..400)).for_each(|_| take());
                    far.test(&mut receive).is_some()
                });
                take();
                assert_eq!(sums, [u64::from_ne_bytes([1, 0, 0, 0, 0, 0, 0, 0]); WORDS], "in round {round}");
                drop(far.tag_send(back, 2, Vec::new()));
            }
        });
        for _ in 0..rounds {
            (0..WORDS as u64).for_each(|at| drop(near.put(forth, vec![1], &key, 8 * at)));
            let (_send, flush) = (near.tag_send(forth, 1, Vec::new()), near.flush(forth));
            alone(&mut near, flush).result.unwrap();
            receive_alone(&mut near, 2);
        }
    });
}
