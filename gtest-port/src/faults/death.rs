//! Peers that are killed, stopped, restarted, or that just leave.

use std::collections::VecDeque;
use std::fs;
use std::time::{Duration, Instant};

use ucp::{Access, Atomic, Endpoint, ErrorKind, Request, Selector, Worker};

use super::host::*;
use super::traffic::*;
use crate::harness::{Child, Driven, Run, assert_bytes, assert_error, pattern, suites};
use crate::protocol::fixture::{Memory, region};

suites! {
    #[on(PROCESSES)] fault_death_test {
        #[on(SOCKETS)] killed_pairs_leave_nothing,
        flooder_is_killed = |run| flood(run, true),
        flooder_is_stopped = |run| flood(run, false),
        restarted_peer_is_a_stranger,
        start_barrier_exit,
    }
}

fn pause(rng: &mut fastrand::Rng, most: Duration) {
    std::thread::sleep(most.mul_f64(rng.f64()));
}

/// Every other pair has its sockets in a directory, where they stay until the next start.
fn killed_pairs_leave_nothing(run: &Run) {
    const PLACES: [&str; 4] = ["/dev/shm", "/tmp", "/var/tmp", "/run"];
    const DIRECTORY: &str = "/run/sockets";
    let peer = run.role("peer", |run, channel| {
        let mut worker = worker(run);
        let peer = meet(&mut worker, &channel);
        for _ in 0..channel.receive(&mut ())[0] {
            exercise(&mut worker, peer);
        }
        close(&mut worker, peer);
    });
    own_mounts(run);
    unshare(run, libc::CLONE_NEWIPC);
    PLACES.into_iter().for_each(cover);
    std::env::set_current_dir("/tmp").unwrap();
    fs::create_dir(DIRECTORY).unwrap();
    // The survivor's complaint is expected.
    let (mut rng, complaints) = (run.rng(0), Capture::new());
    let relay = |pair: &mut [Child; 2], rounds: u8| {
        let addresses = pair.each_mut().map(|child| child.receive(&mut ()));
        for (child, address) in pair.iter().zip(addresses.iter().rev()) {
            child.send(address);
            child.send(&[rounds]);
        }
    };
    for round in 0..run.size(12, 100) {
        let directory = if round % 2 == 0 { "" } else { DIRECTORY };
        let start =
            |()| peer.spawn_with(|command| _ = command.env("RUCX_SHM_DIR", directory).stderr(complaints.stream()));
        let mut pair = [(); 2].map(start);
        if round % 4 >= 2 {
            relay(&mut pair, u8::MAX);
        }
        pause(&mut rng, Duration::from_millis(if round % 4 >= 2 { 20 } else { 4 }));
    }
    let mut last = [(); 2].map(|()| peer.spawn_with(|command| _ = command.env("RUCX_SHM_DIR", DIRECTORY)));
    relay(&mut last, 1);
    last.into_iter().for_each(|child| child.finish(&mut ()));
    fs::remove_dir(DIRECTORY).unwrap();
    PLACES.iter().for_each(|place| assert_eq!(fs::read_dir(place).unwrap().count(), 0, "{place}"));
    assert!(fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default().lines().count() <= 1);
}

/// The length of a flood's message.
fn flood_len(nth: u64) -> usize {
    if nth % 50 == 49 { LARGE } else { SIZES[nth as usize % 4] }
}

struct Flooder {
    process: Option<Child>,
    endpoint: Endpoint,
    receive: Option<Request>,
    count: u64,
}

/// A server that checks each client's messages.
struct Flooded {
    worker: Worker,
    clients: Vec<Flooder>,
}

impl Driven for Flooded {
    fn step(&mut self) -> usize {
        let mut work = self.worker.progress();
        for client in &mut self.clients {
            let Some(outcome) = client.receive.as_mut().and_then(|receive| self.worker.test(receive)) else { continue };
            client.receive = None;
            if client.process.is_none() && outcome.result.is_err() {
                assert_error(outcome.result, ErrorKind::PeerFailed, "");
                continue;
            }
            assert_bytes(&bytes(outcome), &pattern(client.count, flood_len(client.count)), client.count);
            client.receive = Some(self.worker.tag_recv(Selector::ANY.sent_by(client.endpoint), any_size()));
            (client.count, work) = (client.count + 1, work + 1);
        }
        work
    }
}

impl Flooded {
    fn add(&mut self, mut process: Child) {
        let endpoint = greet(&mut self.worker, &mut process);
        let receive = Some(self.worker.tag_recv(Selector::ANY.sent_by(endpoint), any_size()));
        self.clients.push(Flooder { process: Some(process), endpoint, receive, count: 0 });
    }

    /// Waits until each client from `first` on has got `more` further messages through.
    fn advance(&mut self, first: usize, more: u64) {
        let goals: Vec<_> = self.clients.iter().map(|client| client.count + more).collect();
        self.until("the floods to go on", |server| {
            server.clients.iter().zip(&goals).skip(first).all(|(client, &goal)| client.count >= goal)
        });
    }
}

fn flood(run: &Run, kills: bool) {
    // A small budget, or the receiver would live on what had piled up before the fault.
    let run = run.with("RUCX_UNEXPECTED_BUDGET", "1M");
    let flooder = run.role("flooder", |run, channel| {
        let (mut client, mut window) = (worker(run), VecDeque::new());
        let server = meet(&mut client, &channel);
        for nth in 0.. {
            window.push_back(client.tag_send(server, 1, pattern(nth, flood_len(nth))));
            if window.len() > 32 {
                alone(&mut client, window.pop_front().unwrap()).result.unwrap();
            }
        }
    });
    let (mut server, mut rng) = (Flooded { worker: worker(&run), clients: Vec::new() }, run.rng(0));
    (0..3).for_each(|_| server.add(flooder.spawn()));
    for _ in 0..run.size(2, 10) {
        server.advance(0, rng.u64(1..60));
        let victim = server.clients[0].endpoint;
        if !kills {
            server.clients[0].process.as_ref().unwrap().stop();
            server.advance(1, 200);
            server.add(flooder.spawn());
            server.advance(1, 100);
            assert_eq!(server.worker.next_ended(), None, "a stopped peer is not dead");
            server.clients[0].process.as_ref().unwrap().resume();
            server.advance(0, 100);
        }
        server.clients[0].process = None;
        let killed = Instant::now();
        let (ended, error) = server.wait_for("the death", |server| server.worker.next_ended());
        assert_eq!((ended, error.kind()), (victim, ErrorKind::PeerFailed));
        // No timeout is involved: those are 30 s.
        assert!(killed.elapsed() < Duration::from_secs(10), "it took {:?}", killed.elapsed());
        server.until("its last message", |server| server.clients[0].receive.is_none());
        if kills {
            server.add(flooder.spawn());
        }
        server.advance(1, 100);
        assert_eq!(server.worker.next_ended(), None, "a death is reported once");
        server.clients.remove(0);
        server.worker.abort(victim).unwrap();
    }
    server.clients.iter().for_each(|client| client.process.as_ref().unwrap().stop());
}

/// Each life has the same two ports, and regions in the same slots.
fn restarted_peer_is_a_stranger(run: &Run) {
    let life = run.role("life", |run, channel| {
        let mut echo = Echo::new(worker(run), socket_address(&channel.receive(&mut ())));
        let regions = Memory::BOTH.map(|memory| region(echo.worker.context(), memory, &[0; 8], Access::all()));
        echo.announce(&channel);
        regions.iter().for_each(|region| channel.send(&region.pack_key()));
        channel.receive(&mut echo);
        regions.iter().for_each(|region| assert_eq!(contents(region), [0; 8], "an old key reached this process"));
        let received: u64 = echo.worker.stats().transports.iter().map(|stats| stats.received.count).sum();
        assert_eq!(received, 2, "an old endpoint reached this process");
        channel.send(b"untouched");
        channel.receive(&mut echo);
    });
    let [(_first, own_port), (_second, listener_port)] = [reserve_port(), reserve_port()];
    let (mut client, mut old) = (worker(run), None);
    for _ in 0..run.size(8, 100) {
        let process = life.spawn_with(|command| _ = command.env("UCX_TCP_PORT_RANGE", own_port.port().to_string()));
        process.send(listener_port.to_string().as_bytes());
        let mut server = Server::of(process);
        let packed = [(); 2].map(|()| server.process.receive(&mut ()));
        let endpoints = [false, true].map(|at_listener| server.join(&mut client, at_listener));
        endpoints.iter().for_each(|&endpoint| ask(&mut client, endpoint, 8).unwrap());
        if let Some((address, old_endpoints, keys)) = old.take() {
            misuse(&mut client, address, old_endpoints, endpoints, keys);
        }
        let keys = packed.map(|key| client.unpack_key(endpoints[0], &key).unwrap());
        server.process.send(b"check");
        server.process.receive(&mut client);
        old = Some((server.address, endpoints, keys));
    }
}

fn misuse(client: &mut Worker, address: Vec<u8>, old: [Endpoint; 2], new: [Endpoint; 2], keys: [ucp::RemoteKey; 2]) {
    let write = |client: &mut Worker, endpoint, key| {
        let requests = [
            client.put(endpoint, vec![1; 8], key, 0),
            client.atomic_fetch(endpoint, Atomic::add(1u64), key, 0),
            client.flush(endpoint),
        ];
        let [put, add, flush] = requests.map(|request| alone(client, request).result);
        [put.and(flush), add]
    };
    for endpoint in old {
        assert_error(ask(client, endpoint, 8), ErrorKind::PeerFailed, "");
        let results = keys.iter().flat_map(|key| write(client, endpoint, key));
        results.for_each(|result| assert_error(result, ErrorKind::PeerFailed, ""));
        client.abort(endpoint).unwrap();
    }
    for (endpoint, key) in new.into_iter().flat_map(|endpoint| keys.iter().map(move |key| (endpoint, key))) {
        write(client, endpoint, key).into_iter().for_each(|result| assert_error(result, ErrorKind::InvalidKey, ""));
    }
    let anew = connect(client, &address);
    assert_error(ask(client, anew, 8), ErrorKind::Unreachable, "");
    client.abort(anew).unwrap();
}

/// Four ranks, of which each has an endpoint that it never uses. Each fills a neighbour's ring, joins a barrier,
/// closes, and exits with or without destructors. No call may fail, and no peer may seem to have crashed.
fn start_barrier_exit(run: &Run) {
    const DELAY: Duration = Duration::from_millis(2);
    let rank = run.role("rank", |run, channel| {
        let mut worker = worker(run);
        worker.set_am_handler(1, |_, _| {});
        channel.send(&worker.address().to_bytes());
        let mut rng = run.rng(u64::from_ne_bytes(channel.receive(&mut ()).try_into().unwrap()));
        let mut peers = [(); 3].map(|()| connect(&mut worker, &channel.receive(&mut ())));
        pause(&mut rng, DELAY);
        let mut sends: Vec<_> = (0..300).map(|_| worker.am_send(peers[0], 1, &[], vec![0; 4000])).collect();
        for &peer in &peers[..2] {
            pause(&mut rng, DELAY);
            sends.push(worker.tag_send(peer, 1, vec![0; 8]));
            receive_alone(&mut worker, Selector::tag(1).sent_by(peer));
        }
        pause(&mut rng, DELAY);
        rng.shuffle(&mut peers);
        for peer in peers {
            let ended = worker.status(peer).err();
            assert!(ended.as_ref().is_none_or(|error| error.kind() == ErrorKind::PeerClosed), "{ended:?}");
            close(&mut worker, peer);
        }
        sends.into_iter().for_each(|send| alone(&mut worker, send).result.unwrap());
        if rng.bool() {
            std::process::exit(0);
        }
    });
    for round in 0..run.size(8, 100) {
        let mut ranks = [(); 4].map(|()| rank.spawn());
        let addresses = ranks.each_mut().map(|rank| rank.receive(&mut ()));
        for (number, rank) in ranks.iter().enumerate() {
            rank.send(&(4 * round + number as u64).to_ne_bytes());
            (1..4).for_each(|distance| rank.send(&addresses[number ^ distance]));
        }
        ranks.into_iter().for_each(|rank| rank.finish(&mut ()));
    }
}
