//! A peer under SIGSTOP, for which no call may wait.

use std::time::Instant;

use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use ucp::{Access, Atomic, Batch, ErrorKind, Region, RemoteKey, Result};
use uct::{Operations, Status};

use super::host::*;
use super::traffic::*;
use crate::harness::{Child, Driven, Role, Run, Waiter, assert_bytes, assert_error, pattern, suites};
use crate::threads::fixture::sleeper;
use crate::transport::event::{assert_wakes, fall_asleep};
use crate::transport::fixture::{Initiates, Initiator, Memory, Node};
use crate::transport::rma::Form;

suites! {
    #[on(PROCESSES)] fault_stopped_test {
        no_uct_call_waits = |run| no_uct_call_waits(run, Owner::Open),
        no_ucp_call_waits = |run| no_ucp_call_waits(run, Owner::Open),
        #[on(SHM)] no_uct_call_waits_for_a_hidden_owner = |run| no_uct_call_waits(run, Owner::Hidden),
        #[on(SHM)] no_ucp_call_waits_for_a_hidden_owner = |run| no_ucp_call_waits(run, Owner::Hidden),
        #[on(SHM)] its_regions_are_mapped_at_once,
        #[on(SHM)] hidden_regions_are_mapped_later,
        #[on(SHM)] operations_on_a_late_key_keep_their_order,
        #[on(SHM)] view_waits_for_a_hidden_owner,
        #[on(SHM)] hidden_owner_dies_before_it_answers,
    }
}

/// So many that a wait of even a second for each would pass the case's deadline.
const REGIONS: usize = 100;

/// Whether peers may open the owner's descriptors through `/proc`.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Open,
    Hidden,
}

impl Owner {
    /// Both sides call it, the case once it has started the owner. Root could open anything.
    pub fn prepare(self) {
        if self == Self::Hidden {
            become_user(65_532);
            set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        }
    }

    /// Starts the role, and gives it stopped, with its address and keys.
    fn start(self, role: Role) -> (Child, Vec<u8>, Vec<Vec<u8>>) {
        let mut child = role.spawn();
        self.prepare();
        let address = child.receive(&mut ());
        let keys = (0..=REGIONS).map(|_| child.receive(&mut ())).collect();
        child.stop();
        (child, address, keys)
    }
}

/// Allocated regions of [`LARGE`] bytes that begin with their numbers, and last a registered one.
fn regions(make: impl Fn(Memory, &[u8]) -> Region) -> Vec<Region> {
    let memory = |number| if number < REGIONS { Memory::Allocated } else { Memory::Registered };
    let len = |number| if number % REGIONS == 0 { LARGE } else { 8 };
    let bytes = |number: usize| [&(number as u64).to_ne_bytes()[..], &vec![0; len(number) - 8]].concat();
    (0..=REGIONS).map(|number| make(memory(number), &bytes(number))).collect()
}

/// An owner that makes no call after it has given its keys, until it gets a word.
fn uct_owner(run: &Run, owner: Owner) -> (Child, Initiator, Vec<RemoteKey>) {
    let role = run.role("owner", |run, channel| {
        owner.prepare();
        let mut node = Node::new(run, false);
        let regions = regions(|memory, bytes| memory.region(node.interface.domain(), bytes, Access::all()));
        channel.send(&node.address());
        regions.iter().for_each(|region| channel.send(&region.pack_key()));
        channel.receive(&mut ());
        channel.receive(&mut node);
    });
    let (child, address, keys) = owner.start(role);
    let mut initiator = Node::new(run, true).connect(&address);
    let keys = keys.iter().map(|key| initiator.key(key)).collect();
    (child, initiator, keys)
}

/// The same for UCP, with a worker that can sleep. The owner's progress takes every message.
fn ucp_owner(run: &Run, owner: Owner) -> (Child, ucp::Worker, ucp::Endpoint, Vec<RemoteKey>) {
    let role = run.role("owner", |run, channel| {
        owner.prepare();
        let mut worker = worker(run);
        worker.set_am_handler(1, |_, _| {});
        let regions =
            regions(|memory, bytes| crate::protocol::fixture::region(worker.context(), memory, bytes, Access::all()));
        channel.send(&worker.address().to_bytes());
        regions.iter().for_each(|region| channel.send(&region.pack_key()));
        channel.receive(&mut ());
        channel.receive(&mut Echo::new(worker, LOOPBACK));
    });
    let (child, address, keys) = owner.start(role);
    let mut worker = sleeper(run);
    let endpoint = connect(&mut worker, &address);
    let keys = keys.iter().map(|key| worker.unpack_key(endpoint, key).unwrap()).collect();
    (child, worker, endpoint, keys)
}

#[track_caller]
fn assert_taken_or_refused<T>(result: Result<T>) {
    if let Err(error) = result {
        assert!(error.would_block(), "{error}");
    }
}

fn no_uct_call_waits(run: &Run, owner: Owner) {
    let (child, mut side, keys) = uct_owner(run, owner);
    let (span, add) = (side.node.span(&[0; 8]), Atomic::add(0u64));
    for key in &keys {
        key.is_mapped();
        let ended = [
            side.attempt(|to, endpoint, token| to.put_short(endpoint, &[0; 8], key, 0, Some(token))),
            side.attempt(|to, endpoint, _| to.put_bcopy(endpoint, 8, |_| Ok(()), key, 0, None)),
            side.attempt(|to, endpoint, token| to.put_zcopy(endpoint, &span, key, 0, token)),
            side.attempt(|to, endpoint, token| to.get_short(endpoint, &mut [0; 8], key, 0, token)),
            side.attempt(|to, endpoint, token| to.get_bcopy(endpoint, 8, |_| {}, key, 0, token)),
            side.attempt(|to, endpoint, token| to.get_zcopy(endpoint, &span, key, 0, token)),
            side.attempt(|to, endpoint, _| to.atomic_post(endpoint, add, key, 0, None)),
            side.attempt(|to, endpoint, token| to.atomic_fetch(endpoint, add, key, 0, token)),
            side.attempt(|to, endpoint, _| to.fence(endpoint).map(Status::Done)),
            side.attempt(|to, endpoint, _| to.am_short(endpoint, 1, 0, b"short", None)),
            side.attempt(|to, endpoint, token| to.am_bcopy(endpoint, 1, 8000, |_| Ok(()), Some(token))),
            side.attempt(|to, endpoint, _| to.am_zcopy(endpoint, 1, &[], &[0; 8000], None)),
            side.attempt(Operations::flush),
            side.attempt(Operations::drain),
        ];
        ended.into_iter().for_each(assert_taken_or_refused);
        let (interface, endpoint) = (&mut side.node.interface, side.endpoint);
        assert_taken_or_refused(interface.mapped_source(endpoint, key, 0, 8));
        assert_taken_or_refused(interface.flush_all());
        interface.transmit();
        interface.arm().unwrap();
        side.node.step();
    }
    child.resume();
    child.send(b"serve");
    side.flush().unwrap();
    side.until("every operation to end", |side| side.node.log.in_progress.is_empty());
    assert!(side.node.log.finished.values().all(Result::is_ok));
    child.stop();
    side.node.interface.close(side.endpoint).unwrap();
}

fn no_ucp_call_waits(run: &Run, owner: Owner) {
    let (child, mut worker, to, keys) = ucp_owner(run, owner);
    let (mut requests, add) = (Vec::new(), Atomic::add(0u64));
    let batch = || Batch::new().push(0, 0, 8).clone();
    for (number, key) in keys.iter().enumerate() {
        let len = SIZES[number % SIZES.len()];
        requests.extend([
            worker.put(to, vec![0; 8], key, 0),
            worker.get(to, vec![0; 8], key, 0),
            worker.put_batch(to, vec![0; 8], key, batch()),
            worker.get_batch(to, vec![0; 8], key, batch()),
            worker.atomic_post(to, add, key, 0),
            worker.atomic_fetch(to, add, key, 0),
            worker.tag_send(to, 1, vec![0; len]),
            worker.tag_send_sync(to, 1, vec![0; 8]),
            worker.tag_recv(1, any_size()),
            worker.tag_recv(1, any_size()),
            worker.am_send(to, 1, &[], vec![0; 8]),
            worker.stream_send(to, vec![0; 8]),
            worker.flush(to),
            worker.flush_all(),
        ]);
        assert_taken_or_refused(worker.try_put(to, &[0; 8], key, 0));
        assert_taken_or_refused(worker.try_atomic_post(to, add, key, 0));
        assert_taken_or_refused(worker.try_am_send(to, 1, &[], b"short"));
        assert_taken_or_refused(worker.try_stream_send(to, b"short"));
        worker.fence(to).unwrap();
        let [cancelled, late] = [(); 2].map(|()| worker.tag_send(to, 2, vec![0; LARGE]));
        worker.cancel(&cancelled);
        worker.set_deadline(&late, Instant::now());
        worker.endpoint_info(to).unwrap();
        worker.arm().unwrap();
        worker.progress();
    }
    child.resume();
    child.send(b"serve");
    requests.into_iter().for_each(|request| alone(&mut worker, request).result.unwrap());
    child.stop();
    let pending = [worker.tag_send(to, 1, vec![0; LARGE]), worker.close(to)];
    worker.progress();
    drop((pending, worker));
}

fn its_regions_are_mapped_at_once(run: &Run) {
    let (_child, mut side, keys) = uct_owner(run, Owner::Open);
    for (number, key) in (0u64..).zip(&keys[..REGIONS]) {
        assert!(key.is_mapped() && key.view().is_ok());
        assert_eq!(Form::Short.get(&mut side, 8, key, 0).unwrap(), number.to_ne_bytes());
    }
}

/// The owner makes no call, so only its async thread's answer can wake the sleeper.
fn hidden_regions_are_mapped_later(run: &Run) {
    let (child, mut side, keys) = uct_owner(run, Owner::Hidden);
    assert!(descriptors() < REGIONS / 2, "the owner is asked once for each key");
    let early_copy = keys[1].clone();
    assert!(!keys.iter().any(RemoteKey::is_mapped));
    let refused = side.attempt(|to, endpoint, _| to.put_short(endpoint, &[0; 8], &keys[0], 0, None));
    assert_error(refused, ErrorKind::WouldBlock, "");
    fall_asleep(&mut side.node);
    child.resume();
    assert_wakes(&side.node);
    for (number, key) in (0u64..).zip(&keys[..REGIONS]) {
        assert_eq!(Form::Short.get(&mut side, 8, key, 0).unwrap(), number.to_ne_bytes());
    }
    assert!(keys[..REGIONS].iter().all(RemoteKey::is_mapped) && early_copy.is_mapped());
    fall_asleep(&mut side.node);
}

fn operations_on_a_late_key_keep_their_order(run: &Run) {
    let (child, mut worker, to, keys) = ucp_owner(run, Owner::Hidden);
    let put = worker.put(to, pattern(1, LARGE), &keys[0], 0);
    worker.fence(to).unwrap();
    let get = worker.get(to, vec![0; LARGE], &keys[0], 0);
    let swaps = [7u64, 8, 9].map(|value| worker.atomic_fetch(to, Atomic::swap(value), &keys[5], 0));
    let mut flush = worker.flush(to);
    worker.settle();
    assert!(!worker.is_finished(&put));
    worker.until("the worker to arm", |worker| worker.arm().unwrap());
    child.resume();
    let mut waiter = Waiter::new("the flush");
    while worker.test(&mut flush).map(|outcome| outcome.result.unwrap()).is_none() {
        worker.sleep(Some(waiter.time_left())).unwrap();
        waiter.round(worker.progress());
    }
    assert_bytes(&bytes(alone(&mut worker, get)), &pattern(1, LARGE), "the get");
    assert_eq!(swaps.map(|swap| alone(&mut worker, swap).value), [5, 7, 8]);
}

fn view_waits_for_a_hidden_owner(run: &Run) {
    let (child, _side, keys) = uct_owner(run, Owner::Hidden);
    if run.size(false, true) {
        assert_error(keys[3].view().map(drop), ErrorKind::TimedOut, "has not sent its memory");
    }
    child.resume();
    assert_eq!(keys[3].view().unwrap().into_view().to_vec(), 3u64.to_ne_bytes());
}

fn hidden_owner_dies_before_it_answers(run: &Run) {
    let (child, mut worker, to, keys) = ucp_owner(run, Owner::Hidden);
    let get = worker.get(to, vec![0; 8], &keys[0], 0);
    worker.settle();
    drop(child);
    assert_error(alone(&mut worker, get).result, ErrorKind::Unreachable, "");
    assert_error(keys[0].view().map(drop), ErrorKind::Unsupported, "mapped");
}
