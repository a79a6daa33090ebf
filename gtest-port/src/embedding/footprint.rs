//! The memory that many workers take when all send to all. They share one process, whose pages are counted.

use std::collections::HashMap;

use ucp::{Context, Endpoint, Transport, Worker};

use super::sides::*;
use crate::faults::host::{allow_descriptors, private_resident};
use crate::harness::{Driven, Run, assert_bytes, pattern, suites};

suites! {
    ucp_footprint_test {
        #[on(SHM)] all_to_all_of_one_frame = |run| all_to_all(run, 16 << 10, 20),
        #[on(SHM)] all_to_all_of_short_messages = |run| all_to_all(run, 200, 300),
        #[on(SHM)] all_to_all_of_long_messages = |run| all_to_all(run, 200_000, 2),
        #[on(TCP)] all_to_all_while_connecting = |run| all_to_all(run, 16 << 10, 3),
        #[on(SHM)] rings_follow_the_traffic = rings_follow_the_traffic,
    }
}

const WORKERS: usize = 40;
const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The bytes in memory of each connection's rings. A page counts once, however many mappings it has.
fn ring_bytes() -> impl Iterator<Item = usize> {
    let (maps, mut file) = (std::fs::read_to_string("/proc/self/smaps").unwrap(), None);
    let mut by_file = HashMap::<String, usize>::new();
    for line in maps.lines() {
        if !line.starts_with(char::is_uppercase) {
            file = line.split_whitespace().nth(4).filter(|_| line.contains("rucx-rings"));
        } else if let Some((size, inode)) = line.strip_prefix("Pss:").zip(file) {
            *by_file.entry(inode.into()).or_default() +=
                size.trim().trim_end_matches(" kB").parse::<usize>().unwrap() * KIB;
        }
    }
    by_file.into_values()
}

fn connections_with(bytes: usize) -> usize {
    ring_bytes().filter(|&resident| resident >= bytes).count()
}

struct Crowd {
    workers: Vec<Worker>,
    /// By sender and receiver.
    endpoints: Vec<Vec<Endpoint>>,
}

impl Crowd {
    fn new(run: &Run) -> Self {
        if rustix::param::page_size() != 4 * KIB {
            run.skip("its bounds are for pages of 4 KiB");
        }
        allow_descriptors(run, 3 * WORKERS * WORKERS + 64);
        let context = Context::new(run.settings()).unwrap();
        let mut workers: Vec<_> = (0..WORKERS).map(|_| context.worker().build().unwrap()).collect();
        let addresses: Vec<_> = workers.iter().map(|worker| worker.address()).collect();
        let connect = |worker: &mut Worker| addresses.iter().map(|address| worker.connect(address).unwrap()).collect();
        Self { endpoints: workers.iter_mut().map(connect).collect(), workers }
    }

    /// Sends `len` bytes between each of `pairs` at once, and checks them.
    fn exchange(&mut self, pairs: &[(usize, usize)], len: usize, seed: u64) {
        let message = pattern(seed, len);
        let Self { workers, endpoints } = self;
        let receives: Vec<_> =
            (pairs.iter()).map(|&(from, to)| workers[to].tag_recv(from as u64, vec![0; len])).collect();
        let sends: Vec<_> = pairs
            .iter()
            .map(|&(from, to)| workers[from].tag_send(endpoints[from][to], from as u64, message.clone()))
            .collect();
        for ((&(from, to), mut receive), mut send) in pairs.iter().zip(receives).zip(sends) {
            let outcome = workers.wait_for("a message", |workers| workers[to].test(&mut receive));
            assert_bytes(&bytes(outcome), &message, format_args!("from {from} to {to}"));
            workers.wait_for("a send", |workers| workers[from].test(&mut send)).result.unwrap();
        }
    }
}

fn all_to_all(run: &Run, len: usize, rounds: u64) {
    let mut crowd = Crowd::new(run);
    let others = |from| (0..WORKERS).filter(move |&to| to != from).map(move |to| (from, to));
    let before = private_resident();
    // One sends at a time, so that the test's own buffers are few.
    for round in 0..rounds {
        (0..WORKERS).for_each(|from| crowd.exchange(&others(from).collect::<Vec<_>>(), len, round));
    }
    let directions = WORKERS * (WORKERS - 1);
    if run.transport == Transport::Shm {
        // The host's 32 MiB for rings that grow, with their reply buffers.
        let grown = if len * rounds as usize > 64 * KIB { 40 * MIB } else { 0 };
        let (each, many_slots) = (if len > 4 * KIB { 26 * KIB } else { 10 * KIB }, WORKERS * 16 * 24 * KIB);
        let (used, bound) = (ring_bytes().sum(), directions * each + many_slots + grown);
        assert!((directions * 4 * KIB..=bound).contains(&used), "the rings take {used} bytes, of at most {bound}");
    } else {
        let used = private_resident().saturating_sub(before);
        // A bond has buffers of its own.
        let each = if *run.settings().failover() { 72 * KIB } else { 4 * KIB };
        assert!(used <= directions * each + WORKERS * 128 * KIB, "the workers take {used} bytes");
    }
}

/// A stream gets its whole ring, loses that in a crowd, and there gets pages from streams that have stopped.
fn rings_follow_the_traffic(run: &Run) {
    let mut crowd = Crowd::new(run);
    let stream =
        |crowd: &mut Crowd, to, messages| (0..messages).for_each(|seed| crowd.exchange(&[(0, to)], 16 * KIB, seed));
    stream(&mut crowd, 1, 20);
    assert_eq!(connections_with(2 * MIB), 1);
    (2..WORKERS).for_each(|to| stream(&mut crowd, to, 1));
    assert_eq!(connections_with(80 * KIB), 0);

    // 32 MiB among 39 connections pays for 17 rings to go from 17 KiB to 64.
    (1..WORKERS).for_each(|to| stream(&mut crowd, to, 17));
    assert_eq!(connections_with(80 * KIB), 17);
    // The last was refused. It takes two reviews to find the others idle.
    for _ in 0..3 {
        stream(&mut crowd, WORKERS - 1, 256);
        (0..256).for_each(|_| _ = crowd.workers[0].progress());
    }
    assert_eq!(connections_with(80 * KIB), 1);
}
