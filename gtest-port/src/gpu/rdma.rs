//! Long messages by RDMA on GPU memory itself. These need both stand-ins, with the devices `ib`, `ib_flaky` and
//! `ib_no_dmabuf`. The GPU sees the adapter's writes only after a flush, and memory must not be freed while registered.

use std::time::Instant;

use ucp::{Access, Buffer, Cancel, ErrorKind, GpuBuffer, Protocol, Request, Worker};

use super::driver::stand_in::{self, Count};
use super::driver::{self, Allocator, CHUNK, Producer};
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};
use crate::protocol::fixture::Kind::{Allocated, Gpu, Heap};
use crate::protocol::fixture::{Pair, bytes_of, finish, from_gpu, on_gpu, sent_by, worker};

suites! {
    #[on(VERBS)]
    ucp_gpu_stand_in_rdma_test {
        each_mix_is_read_in_place,
        each_kind_of_memory,
        refusals_are_staged,
        ordering_is_honoured,
        registrations_last_as_long_as_their_memory,
        both_sides_wait_for_their_streams,
        receive_ends_only_when_the_adapter_has,
        send_that_ends_early_stops_the_read,
    }
}

const LEN: usize = 1 << 20;

fn between(run: &Run, devices: [&str; 2]) -> Pair {
    let [sender, receiver] = devices.map(|name| worker(&run.with("UCX_NET_DEVICES", &format!("lo,{name}:1"))));
    let mut pair = Pair::of(sender, receiver);
    pair.assert_works();
    pair
}

/// The bytes that went directly, and those that were staged.
fn ways(worker: &Worker) -> [usize; 2] {
    [worker.stats().gpu_direct, worker.stats().gpu_staged].map(|traffic| traffic.bytes as usize)
}

/// Checks a message, and gives the [`ways`] that it took on each side.
#[track_caller]
fn transfer(
    pair: &mut Pair,
    source: impl Into<Buffer>,
    destination: impl Into<Buffer>,
    bytes: &[u8],
) -> [[usize; 2]; 2] {
    let before = [&pair.sender, &pair.receiver].map(ways);
    let (send, receive) = (pair.sender.tag_send(pair.endpoint, 1, source), pair.receiver.tag_recv(1, destination));
    assert_bytes(&bytes_of(pair.received(receive).into_result().unwrap().buffer), bytes, "the message");
    pair.sent(send).result.unwrap();
    let after = [&pair.sender, &pair.receiver].map(ways);
    [0, 1].map(|side| [0, 1].map(|way| after[side][way] - before[side][way]))
}

#[track_caller]
fn assert_reason(pair: &mut Pair, of_sender: bool, why: &str) {
    pair.settle();
    let back = pair.back();
    let info =
        if of_sender { pair.sender.endpoint_info(pair.endpoint) } else { pair.receiver.endpoint_info(back) }.unwrap();
    assert!(info.gpu_staged.is_some() && info.to_string().contains(why), "{info}");
}

fn each_mix_is_read_in_place(run: &Run) {
    let mut pair = between(run, ["ib"; 2]);
    // The last is longer than one request.
    let mixes = [(Gpu, Heap, LEN), (Heap, Gpu, LEN), (Allocated, Gpu, LEN), (Gpu, Gpu, (8 << 20) + 4097)];
    for (from, to, len) in mixes {
        let bytes = pattern(1, len);
        let (source, destination) = (from.buffer(&pair.sender, &bytes), to.buffer(&pair.receiver, &vec![0; len]));
        let expected = [from, to].map(|kind| [if kind == Gpu { len } else { 0 }, 0]);
        assert_eq!(transfer(&mut pair, source, destination, &bytes), expected, "{from:?} to {to:?}");
    }
    assert_eq!(sent_by(&pair.sender, |protocol| protocol == Protocol::Read), 4);
    assert_eq!([Count::PinnedBytes, Count::Registered].map(stand_in::count), [0; 2]);
    let info = pair.sender.endpoint_info(pair.endpoint).unwrap();
    assert!(info.gpu_staged.is_none() && info.to_string().contains("GPU memory: RDMA"), "{info}");

    // A receive that is too short is filled, and nothing around it.
    let (bytes, room) = (pattern(2, LEN), on_gpu(&vec![0; LEN]));
    let send = pair.sender.tag_send(pair.endpoint, 1, on_gpu(&bytes));
    let receive = pair.receiver.tag_recv(1, room.slice(5000..LEN - 3).unwrap());
    assert_error(pair.received(receive).result, ErrorKind::Truncated, "");
    pair.sent(send).result.unwrap();
    assert_bytes(&from_gpu(&room), &[&[0; 5000], &bytes[..LEN - 5003], &[0; 3]].concat(), "the allocation");
    pair.assert_clean();
}

fn each_kind_of_memory(run: &Run) {
    driver::enter_context();
    let (mut pair, len) = (between(run, ["ib"; 2]), CHUNK + 1000);
    let (bytes, zeros) = (pattern(1, len), vec![0; len]);
    let mut check = |allocator: Allocator, refusal: Option<&str>| {
        let ways = transfer(&mut pair, allocator.buffer(&bytes), allocator.buffer(&zeros), &bytes);
        assert_eq!(ways, [if refusal.is_some() { [0, len] } else { [len, 0] }; 2], "{allocator:?}");
        refusal.inspect(|why| assert_reason(&mut pair, true, why));
    };
    check(Allocator::Plain, None);
    check(Allocator::Virtual, None);
    check(Allocator::Pool, Some("cuMemGetHandleForAddressRange"));
    check(Allocator::Managed, Some("managed"));

    let halves = Buffer::parts(bytes.chunks(CHUNK).map(|half| on_gpu(half).into()).collect());
    assert_eq!(transfer(&mut pair, halves, on_gpu(&zeros), &bytes), [[0, len]; 2]);
    assert_reason(&mut pair, true, "not one piece");
}

fn refusals_are_staged(run: &Run) {
    let bytes = pattern(1, LEN);
    for (of_sender, adapter, gpu, why) in [true, false]
        .into_iter()
        .flat_map(|side| [(side, "ib_no_dmabuf", 0, "with ib_no_dmabuf"), (side, "ib", 1, "GPU 1 does not export")])
    {
        let mut pair = between(run, if of_sender { [adapter, "ib"] } else { ["ib", adapter] });
        let [source, destination] =
            [of_sender, !of_sender].map(|refuses| GpuBuffer::allocate(if refuses { gpu } else { 0 }, LEN).unwrap());
        source.write(0, &bytes).unwrap();
        assert_eq!(transfer(&mut pair, source, destination, &bytes), [[0, LEN]; 2], "{why}");
        assert_reason(&mut pair, of_sender, why);
        assert_reason(&mut pair, !of_sender, if of_sender { "sender's buffer" } else { "asked for frames" });
        pair.assert_clean();
    }
}

fn ordering_is_honoured(run: &Run) {
    let (mut pair, bytes) = (between(run, ["ib"; 2]), pattern(1, LEN));
    let receive = |pair: &mut Pair| transfer(pair, bytes.clone(), on_gpu(&vec![0; LEN]), &bytes)[1];
    // The stand-in aborts on a flush that its device does not offer.
    stand_in::order_rdma(true, false);
    assert_eq!(receive(&mut pair), [LEN, 0]);
    stand_in::order_rdma(false, false);
    assert_eq!(receive(&mut pair), [0, LEN]);
    assert_reason(&mut pair, false, "neither orders nor flushes");
    assert_eq!(transfer(&mut pair, on_gpu(&bytes), vec![0; LEN], &bytes)[0], [LEN, 0]);

    stand_in::order_rdma(false, true);
    stand_in::fail("cuFlushGPUDirectRDMAWrites", 700);
    let failed = pair.receiver.tag_recv(1, on_gpu(&vec![0; LEN]));
    pair.call(|to, endpoint| to.tag_send(endpoint, 1, bytes.clone())).result.unwrap();
    assert_error(pair.received(failed).result, ErrorKind::System, "cuFlushGPUDirectRDMAWrites");
}

fn registrations_last_as_long_as_their_memory(run: &Run) {
    driver::enter_context();
    let (mut pair, bytes) = (between(run, ["ib"; 2]), pattern(1, 2 * LEN));
    let counts = || [Count::Registrations, Count::Registered].map(stand_in::count);
    let (source, destination) = (on_gpu(&bytes), on_gpu(&vec![0; 2 * LEN]));
    for at in [0, 4095, LEN] {
        let [from, to] = [(&source, at), (&destination, LEN - at)].map(|(all, at)| all.slice(at..at + LEN).unwrap());
        transfer(&mut pair, from, to, &bytes[at..at + LEN]);
        assert_eq!(counts(), [2, 2]);
    }
    assert!(driver::synchronizes_copies(source.address()) && driver::synchronizes_copies(destination.address()));
    drop((source, destination));
    assert_eq!(counts(), [2, 0]);

    // A C pointer's registration ends with its operation, and its address comes back as other memory.
    for round in 1..3 {
        let (address, bytes) = (Allocator::Plain.allocate(LEN), pattern(round, LEN));
        // SAFETY: it is freed after its operation, and the handle is not used again.
        let memory = unsafe { ucp::raw::gpu_memory_for_one_operation(address, LEN) }.unwrap();
        memory.write(0, &bytes).unwrap();
        assert_eq!(transfer(&mut pair, memory.clone(), vec![0; LEN], &bytes)[0], [LEN, 0]);
        assert_eq!(counts(), [2 + round as usize, 0]);
        // SAFETY: as above.
        unsafe { driver::free(address) };
    }

    // Within a region that grants reading, the region's registration serves.
    for (access, made, kept) in [(Access::WRITE, 2, 0), (Access::READ, 1, 1)] {
        let (whole, before) = (on_gpu(&bytes), counts()[0]);
        let region = pair.sender.context().register_gpu(whole.clone(), access).unwrap();
        for at in [3, LEN] {
            // SAFETY: `whole` outlasts the operation.
            let part = unsafe { ucp::raw::gpu_memory_for_one_operation(whole.address() + at as u64, LEN) }.unwrap();
            transfer(&mut pair, part, vec![0; LEN], &bytes[at..at + LEN]);
        }
        assert_eq!(counts(), [before + made, kept], "{access:?}");
        drop((region, whole));
        assert_eq!(counts()[1], 0);
    }
    let links = std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| entry.unwrap().path().read_link().ok());
    assert_eq!(links.filter(|link| link.to_string_lossy().contains("dmabuf")).count(), 0, "a descriptor is left");
}

/// The receive's stream is let go last, and the message lands on top of its work.
fn both_sides_wait_for_their_streams(run: &Run) {
    driver::enter_context();
    let mut pair = between(run, ["ib"; 2]);
    let [(source, first), (destination, second)] = [7, 9].map(|value| {
        let memory = on_gpu(&vec![0; LEN]);
        let producer = Producer::filling(&memory, value);
        // SAFETY: the stream is never destroyed.
        (unsafe { memory.after_stream(producer.stream) }.unwrap(), producer)
    });
    let (send, receive) =
        (pair.sender.tag_send(pair.endpoint, 1, source.clone()), pair.receiver.tag_recv(1, vec![0; LEN]));
    let _later = pair.sender.tag_send(pair.endpoint, 2, source);
    let held = pair.receiver.tag_recv(2, destination.clone());
    (0..3).for_each(|_| round_trip(&mut pair));
    assert!(!pair.receiver.is_finished(&receive));
    first.let_go();
    assert_bytes(&bytes_of(pair.received(receive).into_result().unwrap().buffer), &vec![7; LEN], "the source");
    pair.sent(send).result.unwrap();

    // A deadline ends the wait, and leaves the message.
    pair.receiver.set_deadline(&held, Instant::now());
    assert_error(pair.received(held).result, ErrorKind::TimedOut, "deadline");
    let held = pair.receiver.tag_recv(2, destination);
    (0..3).for_each(|_| round_trip(&mut pair));
    assert!(!pair.receiver.is_finished(&held));
    second.let_go();
    assert_bytes(&bytes_of(pair.received(held).into_result().unwrap().buffer), &vec![7; LEN], "the destination");
    assert_eq!(ways(&pair.receiver), [LEN, 0]);
}

fn tell(what: &str) {
    let fabric = std::path::Path::new(&std::env::var_os("SYSFS_PATH").unwrap()).join("stand-in");
    assert!(std::process::Command::new(fabric).args(["--tell", "ib_flaky", what]).status().unwrap().success());
}

/// Gives a send and a receive whose read has been posted, and cannot run until the port is told to come up.
fn stall_read(pair: &mut Pair, source: &GpuBuffer, destination: &GpuBuffer) -> (Request, Request) {
    let send = pair.sender.tag_send(pair.endpoint, 1, source.clone());
    pair.await_unexpected(1);
    let (receive, back) = (pair.receiver.tag_recv(1, destination.clone()), pair.back());
    // One marker follows the request for a key, and another follows the key.
    pair.receiver.try_tag_send(back, 2, &[]).unwrap();
    take_marker(&mut pair.sender);
    pair.sender.try_tag_send(pair.endpoint, 2, &[]).unwrap();
    pair.sender.transmit();
    // The stand-in answers a registration only after it has run the earlier requests.
    pair.sender.context().register(vec![0; 8], Access::READ).unwrap().pack_key();
    tell("down");
    take_marker(&mut pair.receiver);
    (send, receive)
}

fn take_marker(worker: &mut Worker) {
    let marker = worker.tag_recv(2, Vec::new());
    finish(worker, marker).result.unwrap();
}

fn receive_ends_only_when_the_adapter_has(run: &Run) {
    let (mut pair, bytes) = (between(run, ["ib_flaky", "ib"]), pattern(1, LEN));
    let (source, first) = (on_gpu(&bytes), on_gpu(&vec![0; LEN]));
    let (send, receive) = stall_read(&mut pair, &source, &first);
    // The second deadline shows that the first has been dealt with.
    let idle = pair.receiver.tag_recv(9, Vec::new());
    [&receive, &idle].into_iter().for_each(|each| pair.receiver.set_deadline(each, Instant::now()));
    finish(&mut pair.receiver, idle).result.unwrap_err();
    assert!(!pair.receiver.is_finished(&receive));
    tell("up");
    assert_error(pair.received(receive).result, ErrorKind::TimedOut, "deadline");

    // No later flush may bring the lost read's bytes on top of these.
    first.write(0, &vec![7; LEN]).unwrap();
    let receive = pair.receiver.tag_recv(1, on_gpu(&vec![0; LEN]));
    assert_bytes(&bytes_of(pair.received(receive).into_result().unwrap().buffer), &bytes, "the message");
    pair.sent(send).result.unwrap();
    assert_bytes(&from_gpu(&first), &vec![7; LEN], "the first buffer");
    pair.assert_clean();
}

/// The registration stays with the memory, so the read would bring what was written after the send's end.
fn send_that_ends_early_stops_the_read(run: &Run) {
    let mut pair = between(run, ["ib_flaky", "ib"]);
    let (source, destination) = (on_gpu(&vec![1; LEN]), on_gpu(&vec![0; LEN]));
    let (send, receive) = stall_read(&mut pair, &source, &destination);
    assert_eq!(pair.sender.cancel(&send), Cancel::TooLate);
    pair.sender.set_deadline(&send, Instant::now());
    assert_error(finish(&mut pair.sender, send).result, ErrorKind::TimedOut, "deadline");
    source.write(0, &vec![2; LEN]).unwrap();
    tell("up");
    assert_error(pair.received(receive).result, ErrorKind::PeerFailed, "");
    assert_bytes(&from_gpu(&destination), &vec![0; LEN], "the destination");
}

/// Sends a message each way, so that each side has acted on all that the other had said before.
fn round_trip(pair: &mut Pair) {
    pair.assert_works();
    let (back, marker) = (pair.back(), pair.sender.tag_recv(3, Vec::new()));
    drop(pair.receiver.tag_send(back, 3, Vec::new()));
    pair.sent(marker).result.unwrap();
}
