//! Memory that the user owns, reached while its owner makes no call: by cross-memory attach, or by mapping its file.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, memfd_create};
use ucp::{Access, Atomic, Batch, Buffer, Endpoint, ErrorKind, RemoteKey, Worker};

use super::traffic::*;
use crate::harness::{Child, Driven, Run, assert_bytes, assert_error, forbid_cross_memory_attach, pattern, suites};
use crate::threads::fixture::sleeper;

suites! {
    #[on(SHM)] fault_attach_test {
        a_stopped_owner_is_read_and_written,
        a_dead_owner_fails_them,
        a_put_ends_the_owners_sleep,
        a_burst_keeps_its_order_and_goes_with_the_next_message,
        long_gets_from_a_target_that_polls_try_both_ways,
        the_record_decides_and_not_the_key,
        a_regions_bytes_are_no_record,
        order_holds_across_both_ways,
        a_refusal_is_explained_and_costs_no_data,
        a_flush_answers_for_a_dropped_put,
        an_owner_may_forbid_it,
        a_file_that_shrinks_fails_the_operation,
        recalled_puts_land_on_both_sides_of_one_that_faults,
    }
    #[on(SOCKETS)] fault_file_region_test {
        only_a_sealed_file_is_mapped,
        #[on(SHM)] huge_pages_are_mapped_if_the_system_has_any,
        #[on(SHM)] bad_ranges_and_descriptors_are_refused,
    }
}

/// More than one system call takes.
const LEN: usize = 3_000_000;
/// Too long to go by message.
const ATTACHED: usize = 10_000;

fn memory_file(len: usize, flags: MemfdFlags) -> File {
    let file = File::from(memfd_create("pool", MemfdFlags::ALLOW_SEALING | flags).unwrap());
    file.set_len(len as u64).unwrap();
    file
}

/// A stopped owner of `pattern(1, LEN)`.
fn stopped_owner(run: &Run) -> (Child, Worker, Endpoint, RemoteKey) {
    let role = run.role("owner", |run, channel| {
        let owner = worker(run);
        let region = owner.context().register(pattern(1, LEN), Access::all()).unwrap();
        [owner.address().to_bytes(), region.pack_key()].iter().for_each(|bytes| channel.send(bytes));
        channel.receive(&mut ());
        assert_bytes(&region.into_vec().unwrap(), &pattern(2, LEN), "the owner's vector");
    });
    let (mut child, mut peer) = (role.spawn(), worker(run));
    let [address, key] = [(); 2].map(|()| child.receive(&mut ()));
    child.stop();
    let to = connect(&mut peer, &address);
    let key = peer.unpack_key(to, &key).unwrap();
    (child, peer, to, key)
}

fn a_stopped_owner_is_read_and_written(run: &Run) {
    let (child, mut peer, to, key) = stopped_owner(run);
    let short = peer.get_batch(to, vec![0; 8], &key, Batch::new().push(0, 0, 8).clone());
    assert_eq!(bytes(alone(&mut peer, short)), pattern(1, LEN)[..8]);
    for len in [8, 257, 70_000, LEN] {
        let get = peer.get(to, vec![0; len], &key, (LEN - len) as u64);
        assert_bytes(&bytes(alone(&mut peer, get)), &pattern(1, LEN)[LEN - len..], "a get");
    }
    let new = pattern(2, LEN);
    let mut backwards = Batch::new();
    (0..5000).rev().for_each(|block| _ = backwards.push(block * 100, block as u64 * 100, 100));
    let parts = Buffer::parts(new[500_000..600_000].chunks(7777).map(|part| part.to_vec().into()).collect());
    let requests = [
        peer.put_batch(to, new.clone(), &key, backwards),
        peer.put(to, parts, &key, 500_000),
        peer.put(to, new[601_000..].to_vec(), &key, 601_000),
    ];
    requests.into_iter().for_each(|request| alone(&mut peer, request).result.unwrap());
    peer.try_put(to, &new[600_000..601_000], &key, 600_000).unwrap();
    let flush = peer.flush(to);
    alone(&mut peer, flush).result.unwrap();
    assert_eq!(peer.endpoint_info(to).unwrap().attach_lost, None);
    child.resume();
    child.send(b"check");
    child.finish(&mut ());
}

fn a_dead_owner_fails_them(run: &Run) {
    let (child, mut peer, to, key) = stopped_owner(run);
    let get = peer.get(to, vec![0; 8], &key, 0);
    alone(&mut peer, get).result.unwrap();
    drop(child);
    let get = peer.get(to, vec![0; 8], &key, 0);
    assert!(alone(&mut peer, get).result.is_err());

    let (child, mut peer, to, key) = stopped_owner(run);
    drop(child);
    let put = peer.put_batch(to, vec![0; LEN], &key, Batch::new().push(0, 0, LEN).clone());
    let requests = [put, peer.get(to, vec![0; 8], &key, 0), peer.flush(to)];
    requests.into_iter().for_each(|request| assert!(alone(&mut peer, request).result.is_err()));
}

fn register(sides: &mut Sides, len: usize, access: Access) -> (ucp::Region, RemoteKey) {
    let region = sides.far.context().register(vec![0; len], access).unwrap();
    let key = sides.near.unpack_key(sides.forth, &region.pack_key()).unwrap();
    (region, key)
}

/// Lets the near side find the far one idle, so that it attaches at any length until that makes progress.
fn attach_all(sides: &mut Sides, key: &RemoteKey) {
    let get = sides.near.get(sides.forth, vec![0; 1], key, 0);
    alone(&mut sides.near, get).result.unwrap();
}

fn long_gets_from_a_target_that_polls_try_both_ways(run: &Run) {
    let (mut sides, len) = (Sides::new(run), 70_000);
    let (region, key) = register(&mut sides, len, Access::all());
    let attached = Vec::from_iter((0..30).map(|round| {
        region.write(0, &pattern(round, len)).unwrap();
        let get = sides.near.get(sides.forth, vec![0; len], &key, 0);
        let has_attached = sides.near.is_finished(&get);
        // The target serves it before it could be recalled.
        sides.far.settle();
        assert_bytes(&bytes(sides.near_outcome(get)), &pattern(round, len), "a get");
        has_attached
    }));
    assert!(!attached[0] && attached.contains(&true), "{attached:?}");
}

fn a_burst_keeps_its_order_and_goes_with_the_next_message(run: &Run) {
    let mut sides = Sides::new(run);
    let (region, key) = register(&mut sides, 5000, Access::all());
    attach_all(&mut sides, &key);
    let (mut expected, mut rng, Sides { near, far, forth, .. }) = (vec![0; 5000], run.rng(0), &mut sides);
    let planned: Vec<_> = (0..3000).map(|nth| (rng.usize(..4700), pattern(nth, 300), nth % 700 > 600)).collect();
    let mut outcomes = Vec::new();
    for (at, data, is_get) in &planned {
        if !is_get {
            expected[*at..][..300].copy_from_slice(data);
        }
        outcomes.push(expected[*at..][..300].to_vec());
    }
    let post = |(at, data, is_get): (usize, Vec<u8>, bool)| match is_get {
        true => near.get(*forth, data, &key, at as u64),
        false => near.put(*forth, data, &key, at as u64),
    };
    let requests: Vec<_> = planned.into_iter().map(post).collect();
    let _send = near.tag_send(*forth, 1, Vec::new());
    receive_alone(far, 1);
    assert_bytes(&contents(&region), &expected, "the region when the message arrives");
    for (mut request, expected) in requests.into_iter().zip(outcomes) {
        assert_bytes(&bytes(near.test(&mut request).expect("it has finished")), &expected, "a buffer");
    }
}

/// The owner looks at its memory, and then arms. The put comes after both, or between them.
fn a_put_ends_the_owners_sleep(run: &Run) {
    let mut sides = Sides::unused(worker(run), sleeper(run));
    sides.assert_works();
    let (region, key) = register(&mut sides, ATTACHED, Access::all());
    sides.until("the owner to arm", |sides| sides.far.arm().unwrap());
    sides.near.try_put(sides.forth, &[1; ATTACHED], &key, 0).unwrap();
    assert_eq!(contents(&region), [1; ATTACHED]);
    let mut bell = [PollFd::from_borrowed_fd(sides.far.descriptor().unwrap(), PollFlags::IN)];
    assert_eq!(poll(&mut bell, Some(&Timespec::default())), Ok(1));
    sides.until("the owner to arm again", |sides| sides.far.arm().unwrap());
    sides.far.sleep(Some(Duration::ZERO)).unwrap();
    sides.near.try_put(sides.forth, &[2; ATTACHED], &key, 0).unwrap();
    assert!(!sides.far.arm().unwrap());
}

/// The initiator's own checks pass, since it is the key that is wrong.
fn the_record_decides_and_not_the_key(run: &Run) {
    let mut sides = Sides::new(run);
    let region = sides.far.context().register(vec![7; 1000], Access::READ).unwrap();
    let mut packed = region.pack_key();
    // Its rights, and the second byte of its length.
    (packed[3], packed[35]) = (Access::all().bits(), 0xFF);
    let key = sides.near.unpack_key(sides.forth, &packed).unwrap();
    attach_all(&mut sides, &key);
    let Sides { near, forth, .. } = &mut sides;
    let [put, get] = [near.put(*forth, vec![1; 500], &key, 0), near.get(*forth, vec![0; 500], &key, 501)];
    assert_error(alone(near, put).result, ErrorKind::AccessDenied, "");
    assert_error(alone(near, get).result, ErrorKind::OutOfBounds, "of 1000 bytes");
    region.revoke();
    let get = near.get(*forth, vec![0; 500], &key, 0);
    assert_error(alone(near, get).result, ErrorKind::InvalidKey, "");
    assert_eq!(contents(&region), [7; 1000]);
}

/// The key leads to a copy of its own record, which lies in a region that any peer could have written.
fn a_regions_bytes_are_no_record(run: &Run) {
    let mut sides = Sides::new(run);
    let [region, forged] = [(); 2].map(|()| sides.far.context().allocate(4096, Access::all()).unwrap());
    let mut packed = region.pack_key();
    // The header, the field's kind and length, and the file's id come before the record's offset.
    let offset = &mut packed[50 + 3 + 8..][..8];
    let at = u64::from_le_bytes(offset.try_into().unwrap());
    let first_page = region.view().as_ptr().addr() - 4096;
    let mut record = [0; 64];
    File::open("/proc/self/mem").unwrap().read_exact_at(&mut record, first_page as u64 + at).unwrap();
    assert_eq!(record[8..16], 4096u64.to_ne_bytes(), "the record's length");
    forged.write(64, &record).unwrap();
    offset.copy_from_slice(&((forged.view().as_ptr().addr() - first_page + 64) as u64).to_le_bytes());
    assert!(!sides.near.unpack_key(sides.forth, &packed).unwrap().is_mapped());
    assert!(sides.near.unpack_key(sides.forth, &region.pack_key()).unwrap().is_mapped());
}

/// Short puts, short gets and atomics go by message, and wait for the target.
fn order_holds_across_both_ways(run: &Run) {
    let mut sides = Sides::new(run);
    let (region, key) = register(&mut sides, ATTACHED, Access::all());
    for fences in [false, true] {
        let Sides { near, forth, .. } = &mut sides;
        let first = [near.put(*forth, vec![1; ATTACHED], &key, 0), near.put(*forth, vec![2; 16], &key, 0)];
        let old = near.atomic_fetch(*forth, Atomic::swap(0u64), &key, 16);
        if fences {
            near.fence(*forth).unwrap();
        }
        let (get, last) =
            (near.get(*forth, vec![0; ATTACHED], &key, 0), near.put(*forth, vec![3; ATTACHED - 8], &key, 8));
        let flush = near.flush(*forth);
        sides.finish(first.into_iter().chain([last, flush]));
        assert_eq!(sides.near_outcome(old).value, u64::from_ne_bytes([1; 8]));
        assert_eq!(bytes(sides.near_outcome(get)), [&[2; 16][..], &[0; 8], &[1; ATTACHED - 24]].concat());
        assert_eq!(contents(&region), [&[2; 8][..], &[3; ATTACHED - 8]].concat());
    }
}

fn assert_served(sides: &mut Sides, key: &RemoteKey, cause: &str) {
    // A batch tries to attach even to a target that polls.
    let put = sides.near.put_batch(sides.forth, pattern(1, LARGE), key, Batch::new().push(0, 0, LARGE).clone());
    let get = sides.near.get(sides.forth, vec![0; LARGE], key, 0);
    sides.finish([put]);
    assert_bytes(&bytes(sides.near_outcome(get)), &pattern(1, LARGE), "the get");
    let info = sides.near.endpoint_info(sides.forth).unwrap();
    assert!(info.attach_lost.is_some() && info.to_string().contains(cause), "{info}");
}

fn a_refusal_is_explained_and_costs_no_data(run: &Run) {
    let [mut early, mut late] = [(); 2].map(|()| Sides::new(run));
    let (_region, key) = register(&mut early, LARGE, Access::all());
    forbid_cross_memory_attach();
    assert_served(&mut early, &key, "no cross-memory attach: Operation not permitted");
    let (_region, key) = register(&mut late, LARGE, Access::all());
    assert_served(&mut late, &key, "no cross-memory attach: Operation not permitted");
}

fn a_flush_answers_for_a_dropped_put(run: &Run) {
    for (is_revoked, in_parts) in [(false, false), (true, false), (true, true)] {
        let mut sides = Sides::new(run);
        let [source, target] =
            [&sides.near, &sides.far].map(|side| side.context().register(vec![0; ATTACHED], Access::all()).unwrap());
        let key = sides.near.unpack_key(sides.forth, &target.pack_key()).unwrap();
        if is_revoked {
            target.revoke();
        }
        let span = |range| source.span(range).unwrap().into();
        let buffer = if in_parts { Buffer::parts(vec![span(0..1), span(1..ATTACHED)]) } else { span(0..ATTACHED) };
        drop(sides.near.put(sides.forth, buffer, &key, 0));
        let flush = sides.near.flush(sides.forth);
        let expected = if is_revoked { Err(ErrorKind::InvalidKey) } else { Ok(()) };
        assert_eq!(sides.near_outcome(flush).result.map_err(|error| error.kind()), expected);
        source.into_vec().unwrap();
    }
}

fn an_owner_may_forbid_it(run: &Run) {
    let mut sides = Sides::unused(worker(run), worker(&run.with("RUCX_SHM_CMA", "n")));
    let (region, key) = register(&mut sides, ATTACHED, Access::all());
    let put = sides.near.put(sides.forth, vec![1; ATTACHED], &key, 0);
    alone(&mut sides.near, put).result.unwrap();
    assert_eq!(contents(&region), [0; ATTACHED]);
    sides.until("the put", |_| contents(&region) == [1; ATTACHED]);
}

fn a_file_that_shrinks_fails_the_operation(run: &Run) {
    let (mut sides, file) = (Sides::new(run), memory_file(LARGE, MemfdFlags::empty()));
    let region = sides.far.context().register_file(&file, 0, LARGE, Access::all()).unwrap();
    let key = sides.near.unpack_key(sides.forth, &region.pack_key()).unwrap();
    file.set_len(1 << 16).unwrap();
    let Sides { near, forth, .. } = &mut sides;
    for request in [near.put(*forth, vec![1; LARGE], &key, 0), near.get(*forth, vec![0; ATTACHED], &key, 1 << 16)] {
        assert_error(alone(near, request).result, ErrorKind::OutOfBounds, "has shrunk");
    }
    for offset in [1 << 16, (1 << 16) - 4] {
        let get = near.get(*forth, vec![0; 8], &key, offset);
        assert_error(alone(near, get).result, ErrorKind::OutOfBounds, "");
    }
    let get = near.get(*forth, vec![0; 1 << 16], &key, 0);
    assert_eq!(bytes(alone(near, get)), vec![1; 1 << 16]);
    // The failed call has left its mark, and that must hold nobody up.
    region.revoke();
}

fn recalled_puts_land_on_both_sides_of_one_that_faults(run: &Run) {
    let (mut sides, file) = (Sides::dialled(run), memory_file(LARGE, MemfdFlags::empty()));
    let region = sides.far.context().register_file(&file, 0, LARGE, Access::all()).unwrap();
    let key = sides.near.unpack_key(sides.forth, &region.pack_key()).unwrap();
    file.set_len(1 << 16).unwrap();
    for (value, offset) in [(1, 0), (2, 1), (3, 1 << 16), (4, 2)] {
        sides.near.try_put(sides.forth, &[value], &key, offset).unwrap();
    }
    let flush = sides.near.flush(sides.forth);
    assert_error(alone(&mut sides.near, flush).result, ErrorKind::OutOfBounds, "");
    let mut found = [0; 4];
    file.read_exact_at(&mut found, 0).unwrap();
    assert_eq!(found, [1, 2, 4, 0]);
}

/// A region at an odd offset of the file shares its bytes with the file and the peer.
fn share(run: &Run, file: File, is_mapped: bool) {
    const AT: u64 = 4104;
    let mut sides = Sides::new(run);
    let region = sides.far.context().register_file(&file, AT, LARGE, Access::all()).unwrap();
    region.write(0, &pattern(1, LARGE)).unwrap();
    let key = sides.near.unpack_key(sides.forth, &region.pack_key()).unwrap();
    assert_eq!(key.is_mapped(), is_mapped);
    let Sides { near, forth, .. } = &mut sides;
    let (get, put) = (near.get(*forth, vec![0; LARGE], &key, 0), near.put(*forth, pattern(2, LARGE), &key, 0));
    let flush = near.flush(*forth);
    assert_eq!(near.is_finished(&flush), run.transport == ucp::Transport::Shm);
    sides.finish([put, flush]);
    assert_bytes(&bytes(sides.near_outcome(get)), &pattern(1, LARGE), "the get");
    let mut found = vec![0; LARGE];
    file.read_exact_at(&mut found, AT).unwrap();
    assert_bytes(&found, &pattern(2, LARGE), "the file");

    let request = sides.far.revoke(&region);
    match sides.far_outcome(request).result {
        result if is_mapped => assert_error(result, ErrorKind::Unsupported, &format!("process {}", std::process::id())),
        result => result.unwrap(),
    }
    let get = sides.near.get(sides.forth, vec![0; 8], &key, 0);
    assert_error(sides.near_outcome(get).result, ErrorKind::InvalidKey, "");
    drop(key);
    let request = sides.far.revoke(&region);
    sides.far_outcome(request).result.unwrap();
}

fn only_a_sealed_file_is_mapped(run: &Run) {
    let [sealed, unsealed] = [(); 2].map(|()| memory_file(2 * LARGE, MemfdFlags::empty()));
    fcntl_add_seals(&sealed, SealFlags::SHRINK).unwrap();
    share(run, sealed, run.transport == ucp::Transport::Shm);
    share(run, unsealed, false);
}

/// Without one, registering must fail, since a first touch would raise SIGBUS.
fn huge_pages_are_mapped_if_the_system_has_any(run: &Run) {
    let file = memory_file(2 << 20, MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB);
    fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
    if fallocate(&file, FallocateFlags::empty(), 0, 2 << 20).is_ok() {
        return share(run, file, true);
    }
    let registered = worker(run).context().register_file(&file, 0, LARGE, Access::all());
    assert_error(registered, ErrorKind::Exhausted, "mapping the file");
}

fn bad_ranges_and_descriptors_are_refused(run: &Run) {
    let (owner, file) = (worker(run), memory_file(100, MemfdFlags::empty()));
    let register = |file: &File, offset, len| owner.context().register_file(file, offset, len, Access::all());
    for (offset, len) in [(0, 101), (100, 1), (u64::MAX, 2), (1, usize::MAX)] {
        assert_error(register(&file, offset, len), ErrorKind::OutOfBounds, "a file of 100 bytes");
    }
    assert!(register(&file, 100, 0).unwrap().is_empty());
    assert_error(register(&File::open("/dev/null").unwrap(), 0, 0), ErrorKind::InvalidArgument, "regular file");
    let read_only = register(&File::open("/proc/self/exe").unwrap(), 0, 8).unwrap_err();
    assert!(read_only.cause().contains("mapping the file"), "{read_only}");
}
