//! Revocation against a writer in another process, which runs, is stopped, or is killed.

use std::fs::File;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Resource, Signal, kill_process};
use ucp::{Access, Batch, ErrorKind, Region, Worker};

use super::host::limit;
use super::traffic::*;
use crate::harness::{Channel, Child, Driven, Role, Run, Waiter, assert_error, suites};

suites! {
    #[on(SHM)] fault_revocation_test {
        no_byte_is_late,
        no_byte_of_a_short_put_is_late,
        no_byte_of_a_put_across_pages_is_late,
        a_stopped_writer_outlives_the_domain,
        killed_writers_leave_room_for_others,
        an_owner_with_no_descriptor_left_does_not_wait,
        a_mapped_region_is_final_once_its_writer_is_dead,
    }
}

const BLOCK: usize = 4096;
const BLOCKS: usize = 16;
const LEN: usize = BLOCK * BLOCKS;

/// For each key that it is sent, it writes ones to the whole region until it is refused for good, and answers why.
fn writer(run: &Run) -> Role {
    run.role("writer", |run, channel| write_until_refused(run, &channel, BLOCKS, BLOCK, 0))
}

/// The same, with one block that is short enough for the owner's `/proc/PID/mem`.
fn short_writer(run: &Run) -> Role {
    run.role("short writer", |run, channel| write_until_refused(run, &channel, 1, 8, 0))
}

/// The same, with the longest such block, which takes that way only after some others with the key.
fn writer_across_pages(run: &Run) -> Role {
    run.role("writer across pages", |run, channel| write_until_refused(run, &channel, 1, 2 * BLOCK, 130))
}

/// With each key, the first `unseen` puts leave the region's first byte alone.
fn write_until_refused(run: &Run, channel: &Channel, blocks: usize, len: usize, unseen: usize) {
    let (mut worker, mut batch, mut ones) = (worker(run), Batch::new(), vec![1; LEN]);
    let to = connect(&mut worker, &channel.receive(&mut ()));
    // Backwards, so that each block is a step of its own in the kernel.
    (0..blocks).rev().for_each(|block| _ = batch.push(0, (block * len) as u64, len));
    let mut shifted = Batch::new();
    shifted.push(0, 1, len);
    loop {
        let key = worker.unpack_key(to, &channel.receive(&mut ())).unwrap();
        let mut first = std::iter::repeat_n(&shifted, unseen);
        let refusal = loop {
            let put = worker.put_batch(to, ones, &key, first.next().unwrap_or(&batch).clone());
            let outcome = alone(&mut worker, put);
            ones = outcome.buffer.into_vec().unwrap();
            if outcome.result.as_ref().is_err_and(|error| error.kind() != ErrorKind::OutOfBounds) {
                break outcome.result;
            }
        };
        channel.send(format!("{:?}", refusal.unwrap_err().kind()).as_bytes());
    }
}

fn start(role: &Role, owner: &Worker) -> Child {
    let child = role.spawn();
    child.send(&owner.address().to_bytes());
    child
}

/// Returns once the writer is at work on a region of zeros. The owner makes no call.
fn lend(region: &Region, writer: &Child) {
    writer.send(&region.pack_key());
    let (mut first, mut waiter) = ([0], Waiter::new("the first write"));
    while region.read(0, &mut first).map(|()| first == [0]).unwrap() {
        // A sleep leaves the writer this core, and takes it back at any point of its work.
        std::thread::sleep(Duration::from_micros(20));
        waiter.round(1);
    }
}

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_raw(child.id() as i32).unwrap(), signal).unwrap();
}

fn no_byte_is_late(run: &Run) {
    revoke_under(run, writer(run));
}

fn no_byte_of_a_short_put_is_late(run: &Run) {
    revoke_under(run, short_writer(run));
}

fn no_byte_of_a_put_across_pages_is_late(run: &Run) {
    revoke_under(run, writer_across_pages(run));
}

/// The memory comes back by `into_vec`, or stays while a window of it is revoked.
fn revoke_under(run: &Run, role: Role) {
    let (mut owner, mut rng) = (worker(run), run.rng(0));
    let (mut child, mut bytes) = (start(&role, &owner), vec![0; LEN]);
    let (zeros, pool) = (vec![0; LEN], owner.context().allocate(LEN, Access::all()).unwrap());
    for round in 0..run.size(2000, 10_000) {
        let region = match round % 2 {
            0 => owner.context().register(std::mem::take(&mut bytes), Access::WRITE).unwrap(),
            _ => pool.window(.., Access::WRITE).unwrap(),
        };
        lend(&region, &child);
        let is_killed = rng.usize(..100) == 0;
        match rng.usize(..3) {
            _ if is_killed => signal(&child, Signal::KILL),
            0 => {}
            1 => signal(&child, Signal::STOP),
            _ => child.stop(),
        }
        if round % 2 == 0 {
            bytes = region.into_vec().unwrap();
            bytes.fill(0);
        } else {
            let mut request = owner.revoke(&region);
            owner.test(&mut request).expect("it waits for no peer").result.unwrap();
            pool.write(0, &zeros).unwrap();
        }
        if is_killed {
            child = start(&role, &owner);
        } else {
            child.resume();
            assert_eq!(child.receive(&mut ()), b"InvalidKey");
        }
        assert!(*std::hint::black_box(&bytes) == zeros && contents(&pool) == zeros, "a late write in round {round}");
    }
}

fn a_stopped_writer_outlives_the_domain(run: &Run) {
    let role = writer(run);
    for _ in 0..20 {
        let owner = worker(run);
        let (mut child, region) =
            (start(&role, &owner), owner.context().register(vec![0; LEN], Access::WRITE).unwrap());
        lend(&region, &child);
        child.stop();
        let mut bytes = region.into_vec().unwrap();
        bytes.fill(0);
        drop(owner);
        child.resume();
        // It may learn of the worker's end first.
        assert!(matches!(&child.receive(&mut ())[..], b"InvalidKey" | b"PeerClosed"));
        assert!(std::hint::black_box(&bytes).iter().all(|&byte| byte == 0), "a late write");
    }
}

/// The writer's call has failed at a page that has gone, and left its mark; so the owner has to ask whether it runs.
fn an_owner_with_no_descriptor_left_does_not_wait(run: &Run) {
    let (role, owner) = (writer(run), worker(run));
    let mut child = start(&role, &owner);
    limit(Resource::Nofile, 64);
    let file = File::from(memfd_create("pool", MemfdFlags::empty()).unwrap());
    for _ in 0..50 {
        [0, LEN as u64].into_iter().for_each(|len| file.set_len(len).unwrap());
        let region = owner.context().register_file(&file, 0, LEN, Access::WRITE).unwrap();
        lend(&region, &child);
        file.set_len(0).unwrap();
        child.stop();
        let all: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        drop((region, all));
        child.resume();
        child.receive(&mut ());
    }
}

fn a_mapped_region_is_final_once_its_writer_is_dead(run: &Run) {
    let (role, mut owner) = (writer(run), worker(run));
    let (child, region) = (start(&role, &owner), owner.context().allocate(LEN, Access::WRITE).unwrap());
    lend(&region, &child);
    child.stop();
    let request = owner.revoke(&region);
    assert_error(alone(&mut owner, request).result, ErrorKind::Unsupported, &format!("process {}", child.id()));
    drop(child);
    let request = owner.revoke(&region);
    alone(&mut owner, request).result.unwrap();
}

/// More of them than there are gates, and the region is never revoked.
fn killed_writers_leave_room_for_others(run: &Run) {
    let (role, mut owner) = (writer(run), worker(run));
    let region = owner.context().register(vec![0; LEN], Access::WRITE).unwrap();
    for _ in 0..200 {
        let child = start(&role, &owner);
        lend(&region, &child);
        drop(child);
        owner.settle();
        region.write(0, &[0]).unwrap();
    }
}
