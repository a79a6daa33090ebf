//! Many allocated regions, under limits on descriptors, mappings and file size.

use rustix::process::Resource;
use ucp::{Access, Region, RemoteKey, Transport};

use super::host::*;
use super::stopped::Owner;
use super::traffic::*;
use crate::harness::{Driven, Run, assert_bytes, pattern, suites};
use crate::protocol::fixture::Pair;

suites! {
    #[on(SOCKETS)] fault_region_test {
        ten_thousand_fit_in_few_descriptors = |run| ten_thousand(run, Owner::Open),
        #[on(SHM)] ten_thousand_of_a_hidden_owner = |run| ten_thousand(run, Owner::Hidden),
        #[on(SHM)] their_sum_may_pass_the_limit_on_file_size,
        #[on(SHM)] a_late_write_reaches_no_later_region,
    }
}

const COUNT: u64 = 10_000;
/// Keys in one message of the channel.
const BUNCH: usize = 500;

fn mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

/// Runs `make`, which must take few descriptors and, for `vm.max_map_count`, few mappings.
#[track_caller]
fn frugally<T>(make: impl FnOnce() -> T) -> T {
    limit(Resource::Nofile, 1024);
    let before = (descriptors(), mappings());
    let made = make();
    let after = (descriptors(), mappings());
    assert!(after.0 < before.0 + 10 && after.1 < before.1 + 400, "from {before:?} to {after:?}");
    made
}

fn ten_thousand(run: &Run, owner: Owner) {
    let role = run.role("owner", |run, channel| {
        owner.prepare();
        let mut worker = worker(run);
        let regions: Vec<_> =
            frugally(|| (0..COUNT).map(|_| worker.context().allocate(16, Access::all()).unwrap()).collect());
        (0u64..).zip(&regions).for_each(|(number, region)| region.write(0, &number.to_ne_bytes()).unwrap());
        channel.send(&worker.address().to_bytes());
        for bunch in regions.chunks(BUNCH) {
            channel.send(&bunch.iter().flat_map(Region::pack_key).collect::<Vec<_>>());
        }
        channel.receive(&mut worker);
        for (number, region) in (0u64..).zip(&regions) {
            assert_eq!(contents(region), [number, !number].map(u64::to_ne_bytes).concat());
        }
    });
    let mut child = role.spawn();
    owner.prepare();
    let mut peer = worker(run);
    let to = connect(&mut peer, &child.receive(&mut ()));
    let packed: Vec<_> = (0..COUNT as usize / BUNCH).flat_map(|_| child.receive(&mut ())).collect();
    let keys = frugally(|| {
        let packed = packed.chunks(RemoteKey::packed_len(&packed).unwrap());
        let keys: Vec<_> = packed.map(|key| peer.unpack_key(to, key).unwrap()).collect();
        assert!(keys.iter().all(|key| key.view().is_ok() == (run.transport == Transport::Shm)));
        keys
    });
    let start = |(number, key): (u64, _)| {
        (peer.get(to, vec![0; 8], key, 0), peer.put(to, (!number).to_ne_bytes().to_vec(), key, 8))
    };
    let requests: Vec<_> = (0..).zip(&keys).map(start).collect();
    for (number, (get, put)) in (0u64..).zip(requests) {
        assert_eq!(bytes(alone(&mut peer, get)), number.to_ne_bytes());
        alone(&mut peer, put).result.unwrap();
    }
    let flush = peer.flush(to);
    alone(&mut peer, flush).result.unwrap();
    child.send(b"check");
    child.finish(&mut peer);
}

fn expose(pair: &mut Pair, bytes: &[u8]) -> (Region, RemoteKey) {
    let region = pair.receiver.context().allocate(bytes.len(), Access::all()).unwrap();
    region.write(0, bytes).unwrap();
    let key = pair.sender.unpack_key(pair.endpoint, &region.pack_key()).unwrap();
    (region, key)
}

/// Each file holds a few regions, and is closed with the last of them.
fn their_sum_may_pass_the_limit_on_file_size(run: &Run) {
    let mut pair = Pair::new(run);
    // The link's rings are a file too, and must be made first.
    let send = pair.sender.tag_send(pair.endpoint, 0, Vec::new());
    pair.sent(send).result.unwrap();
    pair.until("the message", |pair| pair.receiver.tag_probe(0).is_some());
    limit(Resource::Fsize, 1 << 20);
    drop(expose(&mut pair, b"opens a file"));
    let at_start = descriptors();
    let exposed: Vec<_> = (0..40).map(|seed| expose(&mut pair, &pattern(seed, 300_000))).collect();
    assert!(descriptors() > at_start + 10);
    for (seed, (_, key)) in (0..).zip(&exposed) {
        assert_bytes(&key.view().unwrap().into_view().to_vec(), &pattern(seed, 300_000), seed);
    }
    drop(exposed);
    assert_eq!(descriptors(), at_start);
}

/// A view does not notice that its region has gone.
fn a_late_write_reaches_no_later_region(run: &Run) {
    let mut pair = Pair::new(run);
    let (region, key) = expose(&mut pair, &[1; 5000]);
    let mut view = key.view().unwrap();
    drop(region);
    let later: Vec<_> = (0..10).map(|_| expose(&mut pair, &[2; 5000])).collect();
    view.copy_from((&[3; 5000]).into());
    later.iter().for_each(|(region, _)| assert_bytes(&contents(region), &[2; 5000], "a later region"));
}
