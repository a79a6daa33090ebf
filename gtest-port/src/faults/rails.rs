//! Several rails, and failover, between two networks of the case's own. `docs/rails.md` describes what is checked.

use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use ucp::{Access, Atomic, Batch, Delivery, ErrorKind, Rail, RailState, Region, RemoteKey, Selector, Worker};

use super::host::*;
use super::traffic::*;
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};
use crate::transport::amo::{Chain, Receiver, Width};
use crate::transport::fixture::Memory;

suites! {
    #[on(TCP)] fault_rails_test {
        fastest_device_is_chosen,
        long_transfers_are_striped = |run| long_transfers_are_striped(run, Meeting::Address),
        listener_endpoints_are_striped = |run| long_transfers_are_striped(run, Meeting::Listener),
        settings_limit_the_rails,
        one_subnet_uses_two_devices,
        tunnel_is_no_second_rail =
            |run| stacked_device_is_no_second_rail(run, "type vxlan id 1 dstport 4789 remote PEER dev rail0"),
        macvlan_is_no_second_rail = |run| stacked_device_is_no_second_rail(run, "link rail0 type macvlan"),
    }
    #[on(TCP)] fault_failover_test {
        everything_happens_once_through_cuts = |run| everything_happens_once(run, Meeting::Address, 2),
        everything_happens_once_at_a_listener = |run| everything_happens_once(run, Meeting::Listener, 2),
        everything_happens_once_on_a_single_rail = |run| everything_happens_once(run, Meeting::Listener, 1),
        cswap_chain_through_cuts,
        long_transfers_outlast_cuts_of_a_single_rail,
        rail_that_returns_is_used_again,
        finished_sends_are_replayed_with_no_call,
        client_fails_over_before_its_first_progress,
        long_outage_fails_and_keeps_little,
        stopped_peer_is_no_failed_rail_and_dead_one_fails,
        restarted_peer_gets_nothing_of_the_old_connection,
        dead_client_is_noticed,
        endpoint_keeps_off_a_connection_without_failover,
    }
}

const STALL: Duration = Duration::from_millis(300);
const LONG: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Meeting {
    Address,
    Listener,
}

fn with_failover(run: &Run) -> Run {
    run.with("RUCX_FAILOVER", "y").with("RUCX_FAILOVER_STALL", &format!("{}ms", STALL.as_millis()))
}

/// Makes two hosts, joined by a cable `railN` for each of `subnets`, and leaves this thread on the near one. `prepare` runs
/// on each, with the last byte of its first address. `build` runs on the far one, and this thread can drive what it gives,
/// since only a background thread ever dials.
fn on_far_host<T: Send>(run: &Run, subnets: &[u8], prepare: impl Fn(u8) + Sync, build: impl FnOnce() -> T + Send) -> T {
    own_network(run);
    let here = rustix::thread::gettid().as_raw_nonzero();
    let plug = |host: u8| {
        for (rail, subnet) in subnets.iter().enumerate() {
            configure(run, &format!("rail{rail}"), &format!("10.7.{subnet}.{}/24", 10 * rail as u8 + host));
        }
    };
    let settle = |host| {
        (0..subnets.len()).for_each(|rail| await_carrier(&format!("rail{rail}")));
        prepare(host);
    };
    let (tell, told) = mpsc::channel();
    std::thread::scope(|scope| {
        let far = scope.spawn(move || {
            own_network(run);
            (0..subnets.len()).for_each(|rail| {
                ip(run, &format!("link add name rail{rail} type veth peer name rail{rail} netns {here}"))
            });
            plug(2);
            tell.send(()).unwrap();
            settle(2);
            build()
        });
        told.recv().unwrap();
        plug(1);
        settle(1);
        far.join().unwrap()
    })
}

/// A worker on each of [two hosts](on_far_host).
fn unused_hosts(run: &Run, subnets: &[u8], meeting: Meeting, prepare: impl Fn(u8) + Sync) -> Sides {
    let run = &run.with("UCX_NET_DEVICES", "all");
    let (mut far, listener) = on_far_host(run, subnets, prepare, || {
        let mut far = worker(run);
        let listener = far.listen(([10, 7, subnets[0], 2], 0).into()).unwrap();
        (far, listener)
    });
    let mut near = worker(run);
    let (forth, back) = if meeting == Meeting::Listener {
        (near.connect_to(listener.local_address(), &[]).unwrap(), far.accept(next_request(&listener)).unwrap())
    } else {
        (near.connect(&far.address()).unwrap(), far.connect(&near.address()).unwrap())
    };
    Sides { near, far, forth, back }
}

/// [`unused_hosts`], after a first message.
fn hosts(run: &Run, subnets: &[u8], meeting: Meeting) -> Sides {
    let mut sides = unused_hosts(run, subnets, meeting, drop);
    let send = sides.send(0, 0);
    sides.await_arrival(0);
    sides.expect(0, 0, 0);
    sides.finish([send]);
    sides
}

fn rails(sides: &mut Sides) -> Vec<Rail> {
    sides.near.endpoint_info(sides.forth).unwrap().rails
}

fn states(sides: &mut Sides) -> Vec<RailState> {
    rails(sides).iter().map(|rail| rail.state).collect()
}

/// How many rails carry at least a twentieth of `LONG` bytes while `transfer` runs.
fn rails_used(sides: &mut Sides, transfer: impl FnOnce(&mut Sides)) -> usize {
    let counts =
        |sides: &mut Sides| Vec::from_iter(rails(sides).iter().map(|rail| rail.sent.unwrap() + rail.received.unwrap()));
    let before = counts(sides);
    transfer(sides);
    counts(sides).iter().zip(before).filter(|&(after, before)| after - before > LONG as u64 / 20).count()
}

fn send_long(sides: &mut Sides) {
    let send = sides.send(1, LONG);
    sides.expect(1, 1, LONG);
    sides.finish([send]);
}

fn send_long_back(sides: &mut Sides) {
    let (send, receive) = (sides.far.tag_send(sides.back, 2, pattern(2, LONG)), sides.near.tag_recv(2, any_size()));
    assert_bytes(&bytes(sides.near_outcome(receive)), &pattern(2, LONG), "a message from the callee");
    sides.far_outcome(send).result.unwrap();
}

/// Makes the need for `count` rails, and waits until they are up.
fn widen(sides: &mut Sides, count: usize, transfer: fn(&mut Sides)) {
    transfer(sides);
    sides
        .until("further rails", |sides| states(sides).iter().filter(|&&state| state == RailState::Up).count() == count);
    sides.assert_works();
}

fn window(sides: &mut Sides, len: usize) -> (Region, RemoteKey) {
    let region = sides.far.context().register(vec![0; len], Access::all()).unwrap();
    let key = sides.near.unpack_key(sides.forth, &region.pack_key()).unwrap();
    (region, key)
}

fn put_long(sides: &mut Sides) {
    let (region, key) = window(sides, LONG);
    let requests = [sides.near.put(sides.forth, pattern(3, LONG), &key, 0), sides.near.flush(sides.forth)];
    sides.finish(requests);
    assert_bytes(&contents(&region), &pattern(3, LONG), "a put");
}

/// Has sysfs report these speeds for the rails, in Mb/s.
fn set_speeds(run: &Run, speeds: [&str; 3]) {
    own_mounts(run);
    cover("/sys/class/net");
    for (rail, speed) in speeds.iter().enumerate() {
        std::fs::create_dir(format!("/sys/class/net/rail{rail}")).unwrap();
        std::fs::write(format!("/sys/class/net/rail{rail}/speed"), speed).unwrap();
    }
}

fn fastest_device_is_chosen(run: &Run) {
    set_speeds(run, ["1000", "100000", "1000"]);
    let mut sides = hosts(&run.with("RUCX_FAILOVER", "n"), &[0, 1, 2], Meeting::Address);
    send_long(&mut sides);
    let info = sides.near.endpoint_info(sides.forth).unwrap();
    let [rail] = &info.rails[..] else { panic!("slow devices are used too: {info}") };
    assert!(rail.device == "rail1" && rail.sent > Some(LONG as u64 / 2) && !info.fails_over, "{info}");
    assert!(info.to_string().contains("rail tcp on rail1: up, "), "{info}");
}

fn long_transfers_are_striped(run: &Run, meeting: Meeting) {
    if meeting == Meeting::Listener {
        // A client does not count virtual devices that report none.
        set_speeds(run, ["10000"; 3]);
    }
    let mut sides = hosts(run, &[0, 1, 2], meeting);
    sides.assert_works();
    assert_eq!(states(&mut sides), [RailState::Up, RailState::Idle, RailState::Idle], "short messages need one rail");
    widen(&mut sides, 2, send_long_back);
    let get = |sides: &mut Sides| {
        let region = sides.far.context().register(pattern(4, LONG), Access::READ).unwrap();
        let key = sides.near.unpack_key(sides.forth, &region.pack_key()).unwrap();
        let get = sides.near.get(sides.forth, vec![0; LONG], &key, 0);
        assert_bytes(&bytes(sides.near_outcome(get)), &pattern(4, LONG), "a get");
    };
    let batch = |sides: &mut Sides| {
        let ((region, key), mut batch, (tell, told)) = (window(sides, 2 * LONG), Batch::new(), mpsc::channel());
        sides.far.set_am_handler(1, move |_, _| tell.send(contents(&region)).unwrap());
        batch.push_strided(0, 0, 4096, LONG / 4096, 4096, 8192).notify(1, &[]);
        let put = sides.near.put_batch(sides.forth, pattern(5, LONG), &key, batch);
        let seen = sides.wait_for("the notification", |_| told.try_recv().ok());
        let blocks: Vec<u8> = seen.chunks(4096).step_by(2).flatten().copied().collect();
        assert_bytes(&blocks, &pattern(5, LONG), "what the notification finds");
        sides.finish([put]);
    };
    let transfers: [fn(&mut Sides); 5] = [send_long, send_long_back, put_long, get, batch];
    assert_eq!(transfers.map(|transfer| rails_used(&mut sides, transfer)), [2; 5]);
    let close = sides.near.close(sides.forth);
    sides.finish([close]);
}

fn settings_limit_the_rails(run: &Run) {
    let mut sides =
        hosts(&run.with("UCX_MAX_RNDV_RAILS", "3").with("UCX_MAX_RMA_RAILS", "1"), &[0, 1, 2, 3], Meeting::Address);
    widen(&mut sides, 3, send_long);
    assert_eq!([rails_used(&mut sides, send_long), rails_used(&mut sides, put_long)], [3, 1]);
}

fn one_subnet_uses_two_devices(run: &Run) {
    let mut sides = hosts(run, &[0, 0], Meeting::Address);
    widen(&mut sides, 2, send_long);
    send_long(&mut sides);
    send_long_back(&mut sides);
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let rows: Vec<Vec<_>> =
        table.lines().filter(|row| row.contains("rail")).map(|row| row.split_whitespace().collect()).collect();
    // The kernel's own counts of the bytes received and sent.
    let is_used = |row: &Vec<&str>| [row[1], row[9]].iter().all(|count| count.parse::<usize>().unwrap() > LONG / 20);
    assert!(rows.len() == 2 && rows.iter().all(is_used), "{table}");
}

/// Each host has a second device, of this `kind`, whose packets leave by the only cable.
fn stacked_device_is_no_second_rail(run: &Run, kind: &str) {
    let stack = |host: u8| {
        ip(run, &format!("link add name upper {}", kind.replace("PEER", &format!("10.7.0.{}", 3 - host))));
        configure(run, "upper", &format!("10.7.1.{host}/24"));
        own_mounts(run);
        // It shows the devices of the namespace in which it is mounted.
        assert!(Command::new("mount").args(["-t", "sysfs", "none", "/sys"]).status().unwrap().success());
    };
    // With failover the rails that are left out are listed too.
    let mut sides = unused_hosts(&with_failover(run), &[0], Meeting::Address, stack);
    (0..4).for_each(|_| send_long(&mut sides));
    let rails = Vec::from_iter(rails(&mut sides).into_iter().map(|rail| (rail.device, rail.state)));
    assert_eq!(rails, [("rail0".into(), RailState::Up), ("upper".into(), RailState::Idle)]);
}

/// Cuts a rail in one of three ways, or mends it.
fn set_cut(run: &Run, rail: usize, way: usize, is_cut: bool) {
    match (way % 3, is_cut) {
        (0, _) => ip(run, &format!("link set rail{rail} {}", if is_cut { "down" } else { "up" })),
        (1, true) => firewall(run, &format!("iifname rail{rail} drop")),
        // To refuse new connections too would look like the peer's death.
        (_, true) => firewall(
            run,
            &format!(
                "iifname rail{rail} tcp flags & syn == syn drop\niifname rail{rail} meta l4proto tcp reject with tcp reset"
            ),
        ),
        (_, false) => firewall(run, "accept"),
    }
}

/// Cuts and mends `count` rails in turn, while `round` runs again and again. That gives the rails as it leaves them.
fn through_cuts(run: &Run, cuts: usize, count: usize, mut round: impl FnMut() -> Vec<Rail>) {
    let mut felt = 0;
    for cut in 0..cuts {
        let rail = cut % count;
        std::thread::scope(|scope| {
            // Another thread cuts, so that it happens at any point of a round. With one rail no round ends before the mend.
            let cutter = scope.spawn(|| {
                set_cut(run, rail, cut, true);
                if count == 1 {
                    std::thread::sleep(3 * STALL);
                    set_cut(run, rail, cut, false);
                }
            });
            while !cutter.is_finished() {
                round();
            }
        });
        let is_down = |found: &Rail| found.device == format!("rail{rail}") && found.state == RailState::Down;
        felt += usize::from(round().iter().any(is_down));
        set_cut(run, rail, cut, false);
    }
    assert!(count == 1 || 2 * felt >= cuts, "only {felt} of {cuts} cuts were felt");
}

/// On one path the kernel gets these by reference, and so still refers to them when they are sent again.
fn long_transfers_outlast_cuts_of_a_single_rail(run: &Run) {
    let mut sides = hosts(&with_failover(run), &[0], Meeting::Address);
    through_cuts(run, run.size(3, 12), 1, || {
        [send_long, send_long_back, put_long].iter().for_each(|transfer| transfer(&mut sides));
        rails(&mut sides)
    });
}

fn cswap_chain_through_cuts(run: &Run) {
    let run = &with_failover(run).with("UCX_NET_DEVICES", "all");
    let receiver = on_far_host(run, &[0, 1], drop, || Receiver::new(run, Memory::Registered, Width::W64, 0));
    let mut chain = Chain::new(run, receiver, 200);
    chain.race_and_check();
    through_cuts(run, run.size(4, 100), 2, || {
        chain.race_and_check();
        chain.rails()
    });
}

/// Each round has a tagged message each way, an active message, stream bytes, a put, an addition and a
/// compare-and-swap. Any loss, repeat or change of order shows in the next value.
fn everything_happens_once(run: &Run, meeting: Meeting, count: usize) {
    let mut sides = hosts(&with_failover(run), &[0, 1][..count], meeting);
    let ((region, key), (tell, told), mut rng) = (window(&mut sides, 16 + LARGE), mpsc::channel(), run.rng(0));
    sides.far.set_am_handler(1, move |_, message| tell.send(message.header().to_vec()).unwrap());
    let mut rounds = 0u64;
    let mut round = |sides: &mut Sides| {
        let (Sides { near, far, forth, back }, len) = (&mut *sides, rng.usize(1..LARGE));
        let requests = [
            near.am_send(*forth, 1, &rounds.to_le_bytes(), Vec::new()),
            near.put(*forth, pattern(rounds, len), &key, 16),
            near.atomic_post(*forth, Atomic::add(1u64), &key, 8),
            near.tag_send(*forth, rounds, pattern(rounds, len)),
            near.stream_send(*forth, pattern(rounds, len / 8 + 1)),
        ];
        let swap = near.atomic_fetch(*forth, Atomic::compare_swap(rounds, rounds + 1), &key, 0);
        let (read, answer) =
            (far.stream_recv_exact(*back, vec![0; len / 8 + 1]), far.tag_send(*back, rounds, pattern(!rounds, len)));
        let receive = near.tag_recv(Selector::ANY, any_size());
        sides.expect(Selector::ANY, rounds, len);
        assert_bytes(&bytes(sides.far_outcome(read)), &pattern(rounds, len / 8 + 1), "the stream");
        assert_bytes(&bytes(sides.near_outcome(receive)), &pattern(!rounds, len), "the answer");
        assert_eq!(sides.near_outcome(swap).into_result().unwrap().value, rounds);
        sides.far_outcome(answer).result.unwrap();
        sides.finish(requests);
        assert_eq!(Vec::from_iter(told.try_iter()), [rounds.to_le_bytes()]);
        assert_bytes(&contents(&region)[16..][..len], &pattern(rounds, len), "the put");
        rounds += 1;
        assert_eq!(region.word64(8).unwrap().load(SeqCst), rounds);
    };
    through_cuts(run, run.size(6, if meeting == Meeting::Address { 100 } else { 12 }), count, || {
        round(&mut sides);
        rails(&mut sides)
    });
    sides.assert_clean();
    assert_eq!((sides.near.next_ended(), sides.far.next_ended()), (None, None));
}

fn rail_that_returns_is_used_again(run: &Run) {
    let mut sides = hosts(&with_failover(run), &[0, 1], Meeting::Address);
    widen(&mut sides, 2, send_long);
    set_cut(run, 0, 1, true);
    send_long(&mut sides);
    assert_eq!((rails_used(&mut sides, send_long), states(&mut sides)), (1, vec![RailState::Down, RailState::Up]));
    set_cut(run, 0, 1, false);
    widen(&mut sides, 2, send_long);
    assert_eq!(rails_used(&mut sides, send_long), 2);
}

fn finished_sends_are_replayed_with_no_call(run: &Run) {
    let mut sides = hosts(&with_failover(run), &[0, 1], Meeting::Address);
    set_cut(run, 0, 0, true);
    let Sides { near, far, forth, back } = &mut sides;
    near.try_tag_send(*forth, 1, "lost at first").unwrap();
    assert_eq!(receive_alone(far, 1), b"lost at first");
    // The callee's, which only the caller's thread can dial for.
    set_cut(run, 0, 0, false);
    set_cut(run, 1, 0, true);
    far.try_tag_send(*back, 2, "so is this").unwrap();
    assert_eq!(receive_alone(near, 2), b"so is this");
}

fn client_fails_over_before_its_first_progress(run: &Run) {
    let mut sides = unused_hosts(&with_failover(run), &[0, 1], Meeting::Listener, drop);
    set_cut(run, 0, 0, true);
    let Sides { far, back, .. } = &mut sides;
    // A callee lists only the rails on which it has had a path.
    far.until("the client's path on the other rail", |far| far.endpoint_info(*back).unwrap().rails.len() == 2);
    sides.assert_works();
}

fn long_outage_fails_and_keeps_little(run: &Run) {
    let mut sides = hosts(&with_failover(run).with("RUCX_TCP_TIMEOUT", "2s"), &[0, 1], Meeting::Listener);
    let (data, cut) = (vec![1; 256 << 20], Instant::now());
    firewall(run, "drop");
    let before = private_resident();
    let send = sides.near.am_send_with(sides.forth, 1, &[], data, Delivery::Eager);
    let (mut send, mut most) = (send, 0);
    let outcome = sides.near.wait_for("the send's failure", |near| {
        most = private_resident().max(most);
        near.test(&mut send)
    });
    assert_error(outcome.result, ErrorKind::PeerFailed, "RUCX_TCP_TIMEOUT");
    assert!(
        cut.elapsed() >= Duration::from_secs(2) && most - before < 3 * uct::limits::KEPT_BYTES,
        "{} bytes",
        most - before
    );
    assert_eq!(sides.far_end().kind(), ErrorKind::PeerFailed);
}

fn stopped_peer_is_no_failed_rail_and_dead_one_fails(run: &Run) {
    // Only a refusal can end a connection within the case's deadline.
    let run = with_failover(run).with("RUCX_TCP_TIMEOUT", "3600s");
    let (server, mut near) = (Server::of(Echo::role(&run).spawn()), worker(&run));
    let endpoints = [false, true].map(|at_listener| server.join(&mut near, at_listener));
    endpoints.iter().for_each(|&endpoint| assert_echoes(&mut near, endpoint));
    server.process.stop();
    let questions = endpoints.map(|endpoint| [(); 100].map(|()| Question::new(&mut near, endpoint, 60_000)));
    let (stopped, ports) = (Instant::now(), || {
        std::fs::read_dir("/proc/self/fd")
            .unwrap()
            .flatten()
            .flat_map(|entry| entry.path().read_link())
            .collect::<Vec<_>>()
    });
    let sockets = ports();
    near.until("several stalls", |_| stopped.elapsed() > 6 * STALL);
    assert_eq!(ports(), sockets, "a connection was replaced");
    server.process.resume();
    questions.into_iter().flatten().for_each(|question| question.finish(&mut near).unwrap());
    drop(server);
    for endpoint in endpoints {
        assert_error(ask(&mut near, endpoint, 8), ErrorKind::PeerFailed, "");
    }
}

fn restarted_peer_gets_nothing_of_the_old_connection(run: &Run) {
    let run = with_failover(run).with("RUCX_TCP_TIMEOUT", "3600s");
    let role = run.role("server", |run, channel| {
        // Each of them listens at the same two ports.
        let mut echo = Echo::new(worker(&run.with("UCX_TCP_PORT_RANGE", "7001")), ([127, 0, 0, 1], 7000).into());
        echo.announce(&channel);
        channel.receive(&mut echo);
    });
    own_network(&run);
    let (server, mut near) = (Server::of(role.spawn()), worker(&run));
    let endpoints = [false, true].map(|at_listener| server.join(&mut near, at_listener));
    endpoints.iter().for_each(|&endpoint| assert_echoes(&mut near, endpoint));
    // So no closed port shows the death.
    firewall(&run, "drop");
    let questions = endpoints.map(|endpoint| Question::new(&mut near, endpoint, 8));
    drop(server);
    let successor = Server::of(role.spawn());
    firewall(&run, "accept");
    for question in questions {
        assert_error(question.finish(&mut near), ErrorKind::PeerFailed, "");
    }
    let fresh = successor.join(&mut near, true);
    assert_echoes(&mut near, fresh);
}

fn dead_client_is_noticed(run: &Run) {
    let run = with_failover(run).with("RUCX_TCP_TIMEOUT", "3600s");
    let client = run.role("client", |run, channel| {
        let mut client = worker(&with_failover(run));
        let server = client.connect_to(socket_address(&channel.receive(&mut ())), &[]).unwrap();
        assert_echoes(&mut client, server);
        channel.send(&[client.endpoint_info(server).unwrap().fails_over.into()]);
        channel.receive(&mut ());
    });
    let (mut echo, mut client) = (Echo::new(worker(&run), LOOPBACK), client.spawn());
    client.send(echo.listener.local_address().to_string().as_bytes());
    assert_eq!(client.receive(&mut echo), [1]);
    drop(client);
    echo.until("the client's end", |echo| !echo.ended.is_empty());
    assert_eq!(echo.ended[0].kind(), ErrorKind::PeerFailed);
}

fn endpoint_keeps_off_a_connection_without_failover(run: &Run) {
    let build = |failover| -> Worker { worker(run).context().worker().failover(failover).build().unwrap() };
    // Which of two connections stays depends on the workers' random ids.
    for _ in 0..8 {
        let mut sides = Sides::unused(build(false), build(true));
        (0..20).for_each(|_| sides.assert_works());
        assert!(sides.far.endpoint_info(sides.back).unwrap().fails_over);
    }
}
