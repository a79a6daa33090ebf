//! Copies from GPU to GPU between processes, their mappings, and what is said when there are none.

use ucp::{ErrorKind, GpuBuffer, Traffic, Worker, raw};

use super::driver::stand_in::{self, Count};
use super::driver::{self, Allocator, CHUNK};
use super::one_sided::BOTH;
use crate::faults::host::{self, Capture};
use crate::harness::{Child, Driven, Role, Run, assert_bytes, assert_error, pattern, suites};
use crate::protocol::fixture::{bytes_of, connect, finish, from_gpu, on_gpu, worker};

suites! {
    #[on(SHM)]
    ucp_gpu_sharing_test {
        plain = |run| each_operation(run, Allocator::Plain, None, |_| {}),
        virtual_memory = |run| each_operation(run, Allocator::Virtual, None, |_| {}),
        virtual_memory_across_pid_namespaces = |run| each_operation(run, Allocator::Virtual, None, contain),
        private_virtual_memory = |run| each_operation(run, Allocator::PrivateVirtual, Some("no descriptor type"), |_| {}),
        pool = |run| each_operation(run, Allocator::Pool, Some("from a pool"), |_| {}),
        managed = |run| each_operation(run, Allocator::Managed, Some("managed"), |_| {}),
        over_tcp = |run| each_operation(&run.with("UCX_TLS", "tcp"), Allocator::Plain, Some("tcp does not map"), |_| {}),
        freed_address_comes_back,
        owner_is_killed,
    }
    #[on(SHM)]
    ucp_gpu_stand_in_test {
        handle_cannot_be_opened = |run| each_operation(run, Allocator::Plain, Some("PEER_ACCESS_UNSUPPORTED"), refuse_handles),
        devices_are_numbered_differently,
        mappings_are_cached_and_bounded,
        stopped_importer_holds_nobody_up,
    }
}

/// It spans three chunks of virtual memory.
const LEN: usize = 2 * CHUNK + 1000;

/// Goes on as the first process of a PID namespace.
fn contain(run: &Run) {
    host::unshare(run, libc::CLONE_NEWPID);
    if let Some(child) = host::fork() {
        host::reap(child, &mut ());
        std::process::exit(0);
    }
    host::follow_parent();
}

fn refuse_handles(_: &Run) {
    driver::enter_context();
    stand_in::fail("cuIpcOpenMemHandle_v2", 217);
}

fn totals(worker: &Worker) -> [Traffic; 2] {
    [worker.stats().gpu_direct, worker.stats().gpu_staged]
}

/// A peer sends, receives, puts and gets. With a reason why it is `staged`, it says so once.
fn each_operation(run: &Run, allocator: Allocator, staged: Option<&str>, prepare: fn(&Run)) {
    let transports = run.settings().get("UCX_TLS").unwrap().to_owned();
    let role = run.role("peer", |run, parent| {
        prepare(run);
        driver::enter_context();
        let mut worker = worker(&run.with("UCX_TLS", &transports).with("UCX_PROTO_INFO", "y"));
        let peer = connect(&mut worker, &parent.receive(&mut ()));
        let key = worker.unpack_key(peer, &parent.receive(&mut ())).unwrap();
        let memory = allocator.buffer(&pattern(1, LEN));
        let send = worker.tag_send(peer, 1, memory.clone());
        finish(&mut worker, send).result.unwrap();
        let receive = worker.tag_recv(2, memory.clone());
        assert_bytes(
            &bytes_of(finish(&mut worker, receive).into_result().unwrap().buffer),
            &pattern(2, LEN),
            "a receive",
        );
        let put = worker.put(peer, memory.clone(), &key, 0);
        finish(&mut worker, put).result.unwrap();
        let get = worker.get(peer, allocator.buffer(&vec![0; LEN]), &key, 0);
        assert_bytes(&bytes_of(finish(&mut worker, get).into_result().unwrap().buffer), &pattern(2, LEN), "a get");

        let (info, [direct, through_host]) = (worker.endpoint_info(peer).unwrap(), totals(&worker));
        match staged {
            None => assert_eq!((direct.bytes, through_host.bytes, &info.gpu_staged), (4 * LEN as u64, 0, &None)),
            Some(why) => assert!(through_host.bytes >= 2 * LEN as u64 && info.to_string().contains(why), "{info}"),
        }
        parent.send(b"done");
        parent.receive(&mut worker);
    });
    driver::enter_context();
    let (mut worker, output) = (worker(run), Capture::new());
    let (target, mut peer) =
        (allocator.buffer(&vec![0; LEN]), role.spawn_with(|command| _ = command.stderr(output.stream())));
    let region = worker.context().register_gpu(target, BOTH).unwrap();
    peer.send(&worker.address().to_bytes());
    peer.send(&region.pack_key());
    let receive = worker.tag_recv(1, allocator.buffer(&vec![0; LEN]));
    let outcome = finish(&mut worker, receive).into_result().unwrap();
    let send = worker.tag_send(outcome.source.unwrap(), 2, allocator.buffer(&pattern(2, LEN)));
    assert_bytes(&bytes_of(outcome.buffer), &pattern(1, LEN), "a send");
    finish(&mut worker, send).result.unwrap();
    peer.receive(&mut worker);
    peer.send(b"done");
    peer.finish(&mut worker);
    let text = output.text();
    let warnings = Vec::from_iter(text.lines().filter(|line| line.contains("for a peer on this host")));
    assert!(
        warnings.len() == usize::from(staged.is_some()) && warnings.concat().contains(staged.unwrap_or("")),
        "{text}"
    );
    assert_eq!(text.matches(&format!("rucx: GPU memory on {transports}: ")).count(), 1, "{text}");
}

/// A peer that receives messages into GPU memory, of which each is the pattern of its tag. After each it says how
/// many mappings it has made and holds, if it `counts`.
fn receiver(run: &Run, counts: bool) -> Role {
    run.role("receiver", |run, parent| {
        let mut worker = worker(&run.with("UCX_RNDV_THRESH", "0"));
        parent.send(&worker.address().to_bytes());
        loop {
            let message = worker.wait_for("a message", |worker| worker.tag_claim(ucp::Selector::ANY));
            let ucp::Envelope { tag, len, .. } = message.envelope();
            let receive = worker.receive(message, on_gpu(&vec![0; len]));
            assert_bytes(
                &bytes_of(finish(&mut worker, receive).into_result().unwrap().buffer),
                &pattern(tag, len),
                tag,
            );
            assert_eq!(totals(&worker)[1].count, 0, "it was staged");
            let counted = if counts { [Count::Imports, Count::Mapped].map(stand_in::count) } else { [0; 2] };
            parent.send(&counted.map(usize::to_le_bytes).concat());
        }
    })
}

struct Sender {
    worker: Worker,
    endpoint: ucp::Endpoint,
    peer: Child,
}

impl Sender {
    fn to(run: &Run, mut peer: Child) -> Self {
        let mut worker = worker(&run.with("UCX_RNDV_THRESH", "0"));
        Self { endpoint: connect(&mut worker, &peer.receive(&mut ())), worker, peer }
    }

    /// Gives what the receiver has counted.
    fn send(&mut self, tag: u64, memory: &GpuBuffer) -> [usize; 2] {
        memory.write(0, &pattern(tag, memory.len())).unwrap();
        let send = self.worker.tag_send(self.endpoint, tag, memory.clone());
        finish(&mut self.worker, send).result.unwrap();
        let counts = self.peer.receive(&mut self.worker);
        [0, 1].map(|nth| usize::from_le_bytes(counts.as_chunks().0[nth]))
    }
}

/// The stand-in aborts if memory is freed while it is mapped, and hands its address out again.
fn freed_address_comes_back(run: &Run) {
    let role = receiver(run, false);
    driver::enter_context();
    let mut sender = Sender::to(run, role.spawn());
    for tag in 0..10 {
        let address = Allocator::Plain.allocate(LEN);
        // SAFETY: the handle is dropped before the memory is freed.
        unsafe {
            sender.send(tag, &GpuBuffer::from_raw(address, LEN).unwrap());
            driver::free(address);
        }
        sender.send(tag + 100, &on_gpu(&[0; 100]));
    }
}

fn owner_is_killed(run: &Run) {
    let role = run.role("owner", |run, parent| {
        let mut worker = worker(run);
        let region = worker.context().register_gpu(on_gpu(&pattern(1, LEN)), BOTH).unwrap();
        parent.send(&worker.address().to_bytes());
        parent.send(&region.pack_key());
        parent.receive(&mut worker);
    });
    let (mut worker, mut owner, memory) = (worker(run), role.spawn(), on_gpu(&vec![0; LEN]));
    let peer = connect(&mut worker, &owner.receive(&mut ()));
    let key = worker.unpack_key(peer, &owner.receive(&mut ())).unwrap();
    let get = worker.get(peer, memory.clone(), &key, 0);
    finish(&mut worker, get).result.unwrap();
    assert_bytes(&from_gpu(&memory), &pattern(1, LEN), "the region");
    owner.stop();
    let requests = [
        worker.get(peer, memory.clone(), &key, 0),
        worker.put(peer, memory.clone(), &key, 0),
        worker.tag_send(peer, 1, memory.clone()),
    ];
    worker.settle();
    drop(owner);
    for request in requests {
        let outcome = finish(&mut worker, request);
        assert_error(outcome.result, ErrorKind::PeerFailed, "");
        assert_eq!(outcome.buffer.into_gpu().unwrap().address(), memory.address());
    }
    assert_eq!(worker.stats().requests, 0);
}

/// The receiver's first device is our second, and neither process touches its other one.
fn devices_are_numbered_differently(run: &Run) {
    let role = receiver(run, true);
    let mut sender = Sender::to(run, role.spawn_with(|command| _ = command.env("CUDA_VISIBLE_DEVICES", "1")));
    assert_eq!(sender.send(1, &GpuBuffer::allocate(1, LEN).unwrap()), [1, 1]);
    assert_eq!([0, 1].map(driver::has_context), [false, true]);
    let both = ucp::Buffer::parts([0, 1].map(|device| GpuBuffer::allocate(device, 1).unwrap().into()).into());
    let send = sender.worker.tag_send(sender.endpoint, 2, both);
    assert_error(finish(&mut sender.worker, send).result, ErrorKind::InvalidArgument, "two GPUs");
}

fn mappings_are_cached_and_bounded(run: &Run) {
    let role = receiver(run, true);
    let (mut sender, first) = (Sender::to(run, role.spawn()), on_gpu(&[0; 100]));
    assert_eq!([1, 2, 3].map(|tag| sender.send(tag, &first.slice(tag as usize..100).unwrap())), [[1, 1]; 3]);
    let others = Vec::from_iter((0..raw::GPU_MAPPINGS + 10).map(|_| on_gpu(&[0; 100])));
    let most = others.iter().map(|memory| sender.send(4, memory)[1]).max();
    assert_eq!(most, Some(raw::GPU_MAPPINGS));
    // The oldest has made room.
    assert_eq!(sender.send(5, &first)[0], others.len() + 2);
    drop(others);
    sender.worker.until("the memory to be freed", |_| stand_in::count(Count::Allocations) == 1);
    assert_eq!(sender.send(6, &first)[1], 1);
}

fn stopped_importer_holds_nobody_up(run: &Run) {
    let role = receiver(run, true);
    let (mut sender, memory) = (Sender::to(run, role.spawn()), on_gpu(&[0; 100]));
    sender.send(1, &memory);
    sender.peer.stop();
    drop(memory);
    assert_eq!(stand_in::count(Count::Allocations), 1, "it was freed while it was mapped");
    sender.peer.resume();
    ().until("the memory to be freed", |_| stand_in::count(Count::Allocations) == 0);
}
