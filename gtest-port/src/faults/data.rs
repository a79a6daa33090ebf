//! Very long messages, very many, and a kernel that does only a part of what it is asked.

use std::collections::VecDeque;

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use ucp::{Access, Buffer, Region, Request, Selector, Worker, limits};

use super::host::*;
use super::traffic::*;
use crate::harness::{Driven, Run, assert_bytes, pattern, suites};

suites! {
    #[on(SOCKETS)] fault_data_test {
        past_two_and_four_gibibytes,
        #[on(SHM)] cross_memory_copy_stops_short,
        #[on(TCP)] tiny_socket_buffers,
        #[on(SHM)] tiny_ring_wraps_its_counters,
        late_receiver_stays_within_its_budget,
    }
}

/// A prime, so that bytes which land a power of two away show.
const PERIOD: usize = 1_000_003;

/// Checks that a region begins with `len` bytes of the repeated `block` and has none after, and clears it.
fn take(region: &Region, block: &[u8], len: usize, what: &str) {
    let (mut found, zeros) = (vec![0; PERIOD], vec![0; PERIOD]);
    for at in (0..len).step_by(PERIOD) {
        let part = PERIOD.min(len - at);
        region.read(at, &mut found[..part]).unwrap();
        assert_bytes(&found[..part], &block[..part], format_args!("{what} of {len} bytes, at {at}"));
        region.write(at, &zeros[..part]).unwrap();
    }
    region.read(len, &mut found[..8]).unwrap();
    assert_eq!(found[..8], [0; 8], "{what} of {len} bytes went too far");
}

/// The quick sizes only keep the case itself working.
fn past_two_and_four_gibibytes(run: &Run) {
    let lens = run.size([(2 << 20) + 1, (4 << 20) + 1], [(2 << 30) + 1, (4 << 30) + 1]);
    let (mut sides, block) = (Sides::new(run), pattern(1, PERIOD));
    let [source, sink] =
        [&sides.near, &sides.far].map(|side| side.context().register(vec![0; lens[1] + 8], Access::all()).unwrap());
    (0..source.len()).step_by(PERIOD).for_each(|at| source.write(at, &block[..PERIOD.min(source.len() - at)]).unwrap());
    for len in lens {
        let (send, receive) = (
            sides.near.tag_send(sides.forth, 1, source.span(..len).unwrap()),
            sides.far.tag_recv(1, sink.span(..).unwrap()),
        );
        assert_eq!(sides.far_outcome(receive).into_result().unwrap().len, len);
        sides.finish([send]);
        take(&sink, &block, len, "a message");
    }
    let key = sides.near.unpack_key(sides.forth, &sink.pack_key()).unwrap();
    let requests =
        [sides.near.put(sides.forth, source.span(..lens[1]).unwrap(), &key, 0), sides.near.flush(sides.forth)];
    sides.finish(requests);
    take(&sink, &block, lens[1], "a put");
    let key = sides.far.unpack_key(sides.back, &source.pack_key()).unwrap();
    let get = sides.far.get(sides.back, sink.span(..lens[1]).unwrap(), &key, 0);
    sides.far_outcome(get).result.unwrap();
    take(&sink, &block, lens[1], "a get");
}

/// The kernel stops at a page that is mapped only for writing, which the processor lets its owner read.
fn cross_memory_copy_stops_short(run: &Run) {
    const LEN: usize = 8 << 20;
    let (mut sides, expected, page) = (Sides::new(run), pattern(1, LEN), rustix::param::page_size());
    for obstacle in [None, Some(0), Some(page), Some(LEN / 2), Some(LEN - page), None] {
        // SAFETY: the mapping is new, has `LEN` bytes, and stays until the process ends.
        let source = unsafe {
            let start =
                mmap_anonymous(std::ptr::null_mut(), LEN, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)
                    .unwrap();
            start.cast::<u8>().copy_from(expected.as_ptr(), LEN);
            obstacle.into_iter().for_each(|at| mprotect(start.add(at), page, MprotectFlags::WRITE).unwrap());
            Buffer::from_raw(start.cast(), LEN)
        };
        let send = sides.near.tag_send(sides.forth, 1, source);
        sides.await_arrival(1);
        let receive = sides.far.tag_recv(1, vec![0; LEN]);
        // Alone at first, so that the copy is all the receiver's.
        sides.far.settle();
        assert_eq!(sides.far.is_finished(&receive), obstacle.is_none(), "stopped at {obstacle:?}");
        assert_bytes(&bytes(sides.far_outcome(receive)), &expected, format_args!("stopped at {obstacle:?}"));
        sides.finish([send]);
    }
}

/// Nearly every write is short.
fn tiny_socket_buffers(run: &Run) {
    let peer = run.role("peer", |run, channel| {
        let mut worker = worker(run);
        let peer = meet(&mut worker, &channel);
        exercise(&mut worker, peer);
        close(&mut worker, peer);
    });
    own_network(run);
    // With larger packets than buffers, each would wait for a delayed acknowledgement.
    ip(run, "link set lo mtu 1280");
    std::fs::write("/proc/sys/net/ipv4/tcp_wmem", "4096 16384 16384").unwrap();
    introduce([peer.spawn(), peer.spawn()]);
}

/// At full size more than 2^32 bytes pass through the ring. Each batch is claimed, and received in reverse.
fn tiny_ring_wraps_its_counters(run: &Run) {
    let mut sides = Sides::new(&run.with("RUCX_SHM_RING_SIZE", "64K").with("UCX_RNDV_THRESH", "inf"));
    let (mut rng, mut passed, source) = (run.rng(0), 0, pattern(1, 100_000));
    while passed < run.size(4 << 20, (1u64 << 32) + (1 << 20)) {
        let part = |_| {
            let (start, len) = (rng.usize(..1000), rng.choice([0, 8, 57, 3000, 16_500, 99_000]).unwrap());
            &source[start..start + len]
        };
        let parts: Vec<_> = (0..20).map(part).collect();
        let sends: Vec<_> = parts.iter().map(|part| sides.near.tag_send(sides.forth, 1, part.to_vec())).collect();
        let claimed: Vec<_> =
            parts.iter().map(|_| sides.wait_for("a message", |sides| sides.far.tag_claim(1))).collect();
        for (message, part) in claimed.into_iter().zip(parts).rev() {
            let receive = sides.far.receive(message, any_size());
            assert_bytes(&bytes(sides.far_outcome(receive)), part, format_args!("after {passed} bytes"));
            passed += part.len() as u64;
        }
        sides.finish(sends);
    }
}

/// The receiver's memory is measured, and not taken from its counters.
fn late_receiver_stays_within_its_budget(run: &Run) {
    const BUDGET: usize = 4 << 20;
    let more = run.size(1000, 10_000);
    let (run, total) = (run.with("RUCX_UNEXPECTED_BUDGET", "4M"), run.size(30_000, 10_000_000));
    let sender = run.role("sender", |run, channel| {
        let (mut sender, mut window) = (worker(run), VecDeque::<Request>::new());
        let to = meet(&mut sender, &channel);
        let drain = |sender: &mut Worker, window: &mut VecDeque<_>, keep| {
            while window.len() > keep {
                alone(sender, window.pop_front().unwrap()).result.unwrap();
            }
        };
        for nth in 0..total {
            drain(&mut sender, &mut window, 63);
            window.push_back(sender.tag_send(to, 0, u64::to_le_bytes(nth).to_vec()));
        }
        drain(&mut sender, &mut window, 0);
        channel.receive(&mut sender);
        window.extend((1..=BUDGET as u64 / 1000 + more).map(|tag| sender.tag_send(to, tag, pattern(tag, 1000))));
        drain(&mut sender, &mut window, 0);
        close(&mut sender, to);
    });
    let (mut sides, mut sender) = (Sides::new(&run), sender.spawn());
    let at_start = private_resident();
    let assert_within = |announced: usize| {
        let grown = private_resident().saturating_sub(at_start);
        assert!(grown <= BUDGET + announced * 2 * limits::RECORD + (3 << 20), "memory grew by {grown} bytes");
    };
    greet(&mut sides.far, &mut sender);
    sides.until("the sender to stall", |sides| {
        let stats = sides.far.stats();
        stats.unexpected_messages - stats.unexpected_bytes / (8 + limits::RECORD) == 64
    });
    assert_within(64);
    // A search that passes over the messages indexes them, and the index keeps its size afterwards.
    sides.assert_works();
    let mut buffer = vec![0; 8];
    for nth in 0..total {
        let receive = sides.far.tag_recv(0, buffer);
        buffer = bytes(alone(&mut sides.far, receive));
        assert_eq!(buffer, u64::to_le_bytes(nth));
    }
    assert_within(64);
    sender.send(b"more");
    let last = BUDGET as u64 / 1000 + more;
    assert_eq!(receive_alone(&mut sides.far, last), pattern(last, 1000));
    assert_within(sides.far.stats().unexpected_messages - sides.far.stats().unexpected_bytes / (1000 + limits::RECORD));
    sides.assert_works();
    (1..last).for_each(|tag| assert_eq!(receive_alone(&mut sides.far, Selector::ANY), pattern(tag, 1000)));
    sender.finish(&mut sides);
}
