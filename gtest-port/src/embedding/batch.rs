//! Batches of puts and gets, and the direct view of a mapped region.

use std::sync::atomic::Ordering;
use std::sync::mpsc::channel;

use ucp::{Access, Batch, Buffer, ErrorKind, Region, RemoteKey, Transport};

use super::sides::*;
use crate::harness::{Driven, Run, assert_bytes, assert_error, on, pattern, suites};

suites! {
    ucp_batch_test {
        notification_follows_the_puts,
        notification_follows_the_gets,
        empty_batch_still_notifies,
        one_bad_block_moves_nothing,
        refused_batch_sends_no_notification,
        close_waits_for_the_notification,
        prepared_once_across_regions,
        a_bad_block_of_a_later_region_moves_nothing,
        #[on(SOCKETS)] one_call_serves_what_has_arrived,
    }
    ucp_window_test {
        #[on(SOFTWARE)] revoking_one_shuts_out_only_its_writes,
        is_bounded_by_its_region_and_ends_with_it,
    }
    ucp_mapped_view_test {
        only_mapped_regions_have_a_view,
        #[on(PROCESSES)] view_outlives_its_owner,
    }
}

/// An allocated and a registered region of the far side, each with its key.
fn regions(sides: &mut Sides, data: &[u8]) -> [(Region, RemoteKey); 2] {
    let context = sides.far.context();
    [context.allocate(data.len(), Access::all()), context.register(vec![0; data.len()], Access::all())].map(|region| {
        let region = region.unwrap();
        region.write(0, data).unwrap();
        let key = sides.near.unpack_key(sides.forth, &region.pack_key()).unwrap();
        (region, key)
    })
}

/// Thousands of blocks, some empty and some of many frames, that lie in another order at each side.
fn shuffled(run: &Run) -> (Batch, Vec<u8>, Vec<u8>) {
    let (mut rng, mut end) = (run.rng(0), 0);
    let mut block = |nth| {
        let len = [0, 70_000].get(nth % 500).copied().unwrap_or_else(|| rng.usize(..700));
        end += len;
        end - len..end
    };
    let mut blocks: Vec<_> = (0..run.count(4000).max(600)).map(&mut block).collect();
    rng.shuffle(&mut blocks);
    let (mut batch, local, mut remote) = (Batch::new(), pattern(1, end), Vec::new());
    for block in blocks {
        batch.push(block.start, remote.len() as u64, block.len());
        remote.extend(&local[block]);
    }
    batch.notify(1, b"moved");
    (batch, local, remote)
}

fn notification_follows_the_puts(run: &Run) {
    let (mut sides, (batch, local, remote)) = (Sides::new(run), shuffled(run));
    for (region, key) in regions(&mut sides, &vec![0; remote.len()]) {
        let (report, seen) = channel();
        sides
            .far
            .set_am_handler(1, move |_, message| report.send((message.header().to_vec(), contents(&region))).unwrap());
        let put = sides.near.put_batch(sides.forth, local.clone(), &key, batch.clone());
        assert_bytes(&bytes(sides.near_outcome(put)), &local, "the buffer that came back");
        let (header, found) = sides.far.wait_for("the notification", |_| seen.try_recv().ok());
        assert_eq!(header, b"moved");
        assert_bytes(&found, &remote, "what the handler saw");
        sides.assert_clean();
        assert!(seen.try_recv().is_err(), "there is one notification");
    }
}

/// The owner reuses the blocks as soon as it is told.
fn notification_follows_the_gets(run: &Run) {
    let (mut sides, (batch, local, remote)) = (Sides::new(run), shuffled(run));
    for (region, key) in regions(&mut sides, &remote) {
        let reused = region.clone();
        sides.far.set_am_handler(1, move |_, _| reused.write(0, &vec![0; reused.len()]).unwrap());
        let get = sides.near.get_batch(sides.forth, vec![0; local.len()], &key, batch.clone());
        assert_bytes(&bytes(sides.near_outcome(get)), &local, "the blocks");
        sides.assert_clean();
        assert_bytes(&contents(&region), &vec![0; remote.len()], "the region after the notification");
    }
}

fn empty_batch_still_notifies(run: &Run) {
    let mut sides = Sides::new(run);
    let (notifications, mut batch) = (inbox(&mut sides.far, 1), Batch::new());
    batch.notify(1, &[]);
    for (_region, key) in regions(&mut sides, &[0; 8]) {
        let (near, to) = (&mut sides.near, sides.forth);
        let requests =
            [near.put_batch(to, vec![], &key, batch.clone()), near.get_batch(to, vec![], &key, batch.clone())];
        sides.finish(requests);
    }
    sides.assert_clean();
    assert_eq!(notifications.try_iter().count(), 4);
}

fn one_bad_block_moves_nothing(run: &Run) {
    let mut sides = Sides::new(run);
    let notifications = inbox(&mut sides.far, 1);
    for (region, key) in regions(&mut sides, &[0; 100]) {
        for (local, remote, len) in [(0, 93, 8), (43, 0, 8), (usize::MAX, 0, 2), (0, u64::MAX, 2), (1, 1, usize::MAX)] {
            let mut batch = Batch::new();
            batch.push(0, 0, 50).push(local, remote, len).notify(1, &[]);
            let (near, to) = (&mut sides.near, sides.forth);
            for request in
                [near.put_batch(to, vec![1; 50], &key, batch.clone()), near.get_batch(to, vec![1; 50], &key, batch)]
            {
                let outcome = sides.near_outcome(request);
                assert_error(outcome.result, ErrorKind::OutOfBounds, "");
                assert_eq!(outcome.buffer.into_vec().unwrap(), [1; 50]);
            }
        }
        sides.assert_clean();
        assert_eq!(contents(&region), [0; 100]);
    }
    assert_eq!(notifications.try_iter().count(), 0);
}

fn refused_batch_sends_no_notification(run: &Run) {
    let (batch, local, _) = shuffled(run);
    for (which, is_put) in [(0, true), (0, false), (1, true), (1, false)] {
        let mut sides = Sides::new(run);
        let (notifications, regions) = (inbox(&mut sides.far, 1), regions(&mut sides, &local));
        let (region, key) = &regions[which];
        region.revoke();
        let start = if is_put { ucp::Operations::put_batch } else { ucp::Operations::get_batch };
        let request = start(&mut sides.near, sides.forth, local.clone(), key, batch.clone());
        let refusal = sides.near_outcome(request).result.unwrap_err();
        // A device's refusal may fail the endpoint.
        if run.transport != Transport::Verbs {
            assert_eq!(refusal.kind(), ErrorKind::InvalidKey);
            sides.assert_clean();
        }
        assert_eq!(notifications.try_iter().count(), 0);
    }
}

fn close_waits_for_the_notification(run: &Run) {
    let (mut sides, (batch, local, remote)) = (Sides::at_listener(run), shuffled(run));
    let (notifications, regions) = (inbox(&mut sides.far, 1), regions(&mut sides, &vec![0; remote.len()]));
    regions.iter().for_each(|(_, key)| drop(sides.near.put_batch(sides.forth, local.clone(), key, batch.clone())));
    drop(sides.near.close(sides.forth));
    assert_eq!(sides.far_end().kind(), ErrorKind::PeerClosed);
    assert_eq!(notifications.try_iter().count(), 2);
    regions.iter().for_each(|(region, _)| assert_bytes(&contents(region), &remote, "the region"));
}

/// A pool for each layer on both sides, of which the far ones are reached in every way there is.
fn prepared_once_across_regions(run: &Run) {
    const BLOCK: usize = 24;
    let (mut sides, count) = (Sides::new(run), run.size(2500, 25_000));
    let layers: Vec<_> = (0..2).flat_map(|_| regions(&mut sides, &vec![0; 2 * count * BLOCK])).collect();
    let (notifications, mut batch, layer) = (inbox(&mut sides.far, 1), Batch::new(), count * BLOCK);
    for (nth, (_, key)) in layers.iter().enumerate() {
        batch.region(key).push_strided(nth * layer, BLOCK as u64, BLOCK, count, BLOCK, 2 * BLOCK as u64);
    }
    batch.notify(1, b"moved");
    let pools = |data: &[u8]| Buffer::parts(data.chunks(layer).map(|pool| pool.to_vec().into()).collect());
    for round in 0..2 {
        let data = pattern(round, layers.len() * layer);
        let put = sides.near.put_batch(sides.forth, pools(&data), &layers[0].1, batch.clone());
        sides.finish([put]);
        for ((region, _), pool) in layers.iter().zip(data.chunks(layer)) {
            let spread: Vec<_> = pool.chunks(BLOCK).flat_map(|block| [&[0; BLOCK], block].concat()).collect();
            assert_bytes(&contents(region), &spread, "a layer");
        }
        let get = sides.near.get_batch(sides.forth, pools(&vec![0; data.len()]), &layers[0].1, batch.clone());
        let parts = sides.near_outcome(get).into_result().unwrap().buffer.into_parts().unwrap();
        assert_bytes(&Vec::from_iter(parts.into_iter().flat_map(|part| part.into_vec().unwrap())), &data, "the pools");
    }
    sides.assert_clean();
    assert_eq!(notifications.try_iter().count(), 4);
}

fn a_bad_block_of_a_later_region_moves_nothing(run: &Run) {
    let mut sides = Sides::new(run);
    let ([(region, large), _], [(_region, small), _]) = (regions(&mut sides, &[0; 100]), regions(&mut sides, &[0; 10]));
    for (count, stride) in [(3, 5), (3, u64::MAX)] {
        let mut batch = Batch::new();
        batch.push(0, 0, 50).region(&small).push_strided(0, 0, 1, count, 1, stride).push(0, 0, 1);
        let put = sides.near.put_batch(sides.forth, vec![1; 50], &large, batch);
        assert_error(sides.near_outcome(put).result, ErrorKind::OutOfBounds, "of 10 bytes");
    }
    assert_eq!(contents(&region), [0; 100]);
}

/// The frames are more than a link's turn, and so few that the time cannot run out in ten calls.
fn one_call_serves_what_has_arrived(run: &Run) {
    let mut sides = Sides::new(&run.with("RUCX_SHM_CMA", "n"));
    let [_, (region, key)] = regions(&mut sides, &[0; 200]);
    let calls = (1..=10).map(|value| {
        for at in 0..200 {
            sides.near.put_blocking(sides.forth, &[value], &key, at).unwrap();
        }
        let mut calls = 0;
        sides.far.until("the puts", |_| {
            calls += usize::from(contents(&region)[0] == value);
            contents(&region) == [value; 200]
        });
        sides.assert_works();
        calls
    });
    assert_eq!(calls.min(), Some(1));
}

/// The batch has timed out, and its frames may be waiting in the ring or the socket.
fn revoking_one_shuts_out_only_its_writes(run: &Run) {
    let mut sides = Sides::new(run);
    for (pool, _) in regions(&mut sides, &[0; 3000]) {
        let windows = [(); 2].map(|()| pool.window(1000.., Access::WRITE).unwrap());
        let [late, other] =
            windows.each_ref().map(|each| sides.near.unpack_key(sides.forth, &each.pack_key()).unwrap());
        assert!(!late.is_mapped());
        let batch = Batch::new().push(0, 0, 1000).clone();
        let put = sides.near.put_batch(sides.forth, vec![1; 1000], &late, batch.clone());
        sides.near.set_deadline(&put, std::time::Instant::now());
        _ = alone(&mut sides.near, put);
        let revocation = sides.far.revoke(&windows[0]);
        sides.far_outcome(revocation).result.unwrap();
        pool.write(1000, &[0; 1000]).unwrap();

        let again = sides.near.put_batch(sides.forth, vec![1; 1000], &late, batch);
        assert_error(sides.near_outcome(again).result, ErrorKind::InvalidKey, "");
        let put = sides.near.put_batch(sides.forth, vec![2; 1000], &other, Batch::new().push(0, 1000, 1000).clone());
        sides.finish([put]);
        assert_bytes(&contents(&pool), &[[0; 1000], [0; 1000], [2; 1000]].concat(), "the pool");
    }
}

fn is_bounded_by_its_region_and_ends_with_it(run: &Run) {
    let mut sides = Sides::new(run);
    let pool = sides.far.context().register(pattern(1, 100), Access::READ | Access::ATOMIC).unwrap();
    assert_error(pool.window(50..101, Access::READ), ErrorKind::OutOfBounds, "");
    for access in [Access::WRITE, Access::ATOMIC] {
        assert_error(pool.window(.., access), ErrorKind::InvalidArgument, "may grant");
    }
    let window = pool.window(50..60, Access::READ).unwrap();
    assert_error(window.window(.., Access::READ), ErrorKind::InvalidArgument, "of a window");
    let (pool, key) = (pool.into_vec().unwrap_err(), sides.near.unpack_key(sides.forth, &window.pack_key()).unwrap());
    let [within, beyond] = [10, 11].map(|len| sides.near.get(sides.forth, vec![0; len], &key, 0));
    assert_eq!(bytes(sides.near_outcome(within)), pattern(1, 100)[50..60]);
    assert_error(sides.near_outcome(beyond).result, ErrorKind::OutOfBounds, "");
    pool.revoke();
    assert_error(pool.window(.., Access::READ), ErrorKind::InvalidKey, "");
    let get = sides.near.get(sides.forth, vec![0; 10], &key, 0);
    // A device's refusal has a kind of its own.
    assert!(sides.near_outcome(get).result.is_err());
    drop(window);
    assert_eq!(pool.into_vec().unwrap(), pattern(1, 100));
}

fn only_mapped_regions_have_a_view(run: &Run) {
    let mut sides = Sides::new(run);
    let [(region, key), (_registered, unmapped)] = regions(&mut sides, &pattern(1, 5000));
    assert_error(unmapped.view().map(drop), ErrorKind::Unsupported, "allocated");
    assert_eq!(key.is_mapped(), on::MAPPING.contains(&run.transport));
    if !key.is_mapped() {
        return assert_error(key.view().map(drop), ErrorKind::Unsupported, "on this host");
    }
    // Neither side makes progress from here on.
    assert_bytes(&key.view().unwrap().into_view().to_vec(), &pattern(1, 5000), "the view");
    key.view().unwrap().copy_from((&pattern(2, 5000)).into());
    assert_bytes(&contents(&region), &pattern(2, 5000), "the region");
    region.word64(8).unwrap().store(41, Ordering::SeqCst);
    assert_eq!(key.view().unwrap().word64(8).unwrap().fetch_add(1, Ordering::SeqCst), 41);
    assert_eq!(region.word64(8).unwrap().load(Ordering::SeqCst), 42);

    let read_only = sides.far.context().allocate(8, Access::READ).unwrap();
    let read_only_key = sides.near.unpack_key(sides.forth, &read_only.pack_key()).unwrap();
    assert_error(read_only_key.view().map(drop), ErrorKind::AccessDenied, "");
    region.revoke();
    assert_error(key.view().map(drop), ErrorKind::InvalidKey, "");
}

fn view_outlives_its_owner(run: &Run) {
    let owner = run.role("owner", |run, channel| {
        let owner = worker(run);
        let region = owner.context().allocate(LARGE, Access::all()).unwrap();
        region.write(0, &pattern(1, LARGE)).unwrap();
        [owner.address().to_bytes(), region.pack_key()].iter().for_each(|bytes| channel.send(bytes));
        channel.receive(&mut ());
    });
    let (mut user, mut owner) = (worker(run), owner.spawn());
    let endpoint = connect(&mut user, &owner.receive(&mut ()));
    let key = user.unpack_key(endpoint, &owner.receive(&mut ())).unwrap();
    let view = key.view().ok();
    assert_eq!(view.is_some(), run.transport == Transport::Shm);
    drop(owner);
    user.wait_for("the owner's end", |user| user.next_ended());
    drop(user);
    view.into_iter().for_each(|view| assert_bytes(&view.into_view().to_vec(), &pattern(1, LARGE), "the view"));
}
