//! Meeting at a socket address.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use ucp::{Destination, ErrorKind, Listener, Selector, Transport, Worker, limits};

use super::sides::*;
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    ucp_listener_test {
        by_socket_address = |run| meet(run, LOOPBACK, |listener| listener.local_address().into()),
        by_host_name = |run| meet(run, LOOPBACK, |listener| (&*format!(" localhost:{}\n", listener.local_address().port())).into()),
        #[on(TCP)] over_ipv6 = |run| meet(&run.over_ipv6(), "[::1]:0".parse().unwrap(), |listener| listener.local_address().into()),
        from_a_chosen_address,
        #[on(TCP)] refusal_carries_the_systems_code,
        private_data_arrives_up_to_its_limit,
        rejection_fails_what_was_posted,
        dropped_listener_rejects_and_frees_its_port,
        bad_destinations_are_refused,
        another_worker_may_accept,
        clients_are_told_apart,
        client_that_left_before_the_accept,
        close_before_the_accept_delivers,
        sends_straight_after_connecting_keep_their_order,
        #[on(TCP)] one_forwarded_port_carries_both_ways,
        #[on(TCP)] nothing_in_common_is_a_rejection,
        #[on(TCP)] stray_bytes_make_no_request,
        #[on(TCP)] two_processes_move_to_shm,
    }
}

fn join(mut near: Worker, mut far: Worker, listener: &Listener, to: Destination) -> Sides {
    let forth = near.connect_to(to, &[]).unwrap();
    let back = far.accept(next_request(listener)).unwrap();
    Sides { near, far, forth, back }
}

fn meet(run: &Run, at: std::net::SocketAddr, name: impl Fn(&Listener) -> Destination) {
    let mut far = worker(run);
    let listener = far.listen(at).unwrap();
    let mut sides = join(worker(run), far, &listener, name(&listener));
    sides.assert_clean();
    let (client, server) =
        (sides.near.endpoint_info(sides.forth).unwrap(), sides.far.endpoint_info(sides.back).unwrap());
    assert_eq!([client.transport, server.transport], [run.transport; 2]);
    let (ours, theirs) = client.sockets.unwrap();
    assert_eq!((theirs, server.sockets), (listener.local_address(), Some((theirs, ours))));
    drop(listener);
    sides.assert_works();
}

fn from_a_chosen_address(run: &Run) {
    let (mut client, mut server) = (worker(run), worker(run));
    let listener = server.listen(LOOPBACK).unwrap();
    let from = |local: &str| Destination::Bound { local: local.parse().unwrap(), remote: listener.local_address() };
    assert_error(client.connect_to(from("[::1]:0"), &[]), ErrorKind::InvalidArgument, "families");
    let taken = client.connect_to(from(&listener.local_address().to_string()), &[]).unwrap();
    let flush = client.flush(taken);
    client.until("the failure", |client| client.is_finished(&flush));
    assert_error(client.status(taken), ErrorKind::AddressInUse, "binding");
    let mut sides = join(client, server, &listener, from("127.0.0.7:0"));
    sides.assert_works();
    assert_eq!(sides.far.endpoint_info(sides.back).unwrap().sockets.unwrap().1.ip().to_string(), "127.0.0.7");
}

fn refusal_carries_the_systems_code(run: &Run) {
    let mut client = worker(run);
    // Its port is taken by a connection, at which nothing listens.
    let other = TcpListener::bind(LOOPBACK).unwrap();
    let holder = TcpStream::connect(other.local_addr().unwrap()).unwrap();
    let endpoint = client.connect_to(holder.local_addr().unwrap(), &[]).unwrap();
    client.until("the refusal", |client| client.status(endpoint).is_err());
    let error = client.status(endpoint).unwrap_err();
    assert_eq!((error.kind(), error.errno()), (ErrorKind::Unreachable, Some(libc::ECONNREFUSED)));
}

fn private_data_arrives_up_to_its_limit(run: &Run) {
    let (mut client, mut server) = (worker(run), worker(run));
    let listener = server.listen(LOOPBACK).unwrap();
    for len in [0, 1, 100, limits::PRIVATE_DATA] {
        client.connect_to(listener.local_address(), &pattern(1, len)).unwrap();
        let request = next_request(&listener);
        assert_bytes(request.private_data(), &pattern(1, len), "the private data");
        assert!(request.peer_address().ip().is_loopback());
    }
    let too_long = client.connect_to(listener.local_address(), &[0; limits::PRIVATE_DATA + 1]);
    assert_error(too_long, ErrorKind::TooLarge, "the limit is 4096");
}

fn rejection_fails_what_was_posted(run: &Run) {
    let (mut client, mut server) = (worker(run), worker(run));
    let listener = server.listen(LOOPBACK).unwrap();
    let endpoint = client.connect_to(listener.local_address(), b"wrong password").unwrap();
    let requests = [
        (client.tag_send(endpoint, 1, vec![0; 8]), 8),
        (client.tag_send(endpoint, 1, vec![0; LARGE]), LARGE),
        (client.stream_send(endpoint, vec![0; 9]), 9),
        (client.stream_recv(endpoint, vec![0; 10]), 10),
        (client.tag_recv(Selector::ANY.sent_by(endpoint), vec![0; 11]), 11),
        (client.flush(endpoint), 0),
    ];
    let request = next_request(&listener);
    client.settle();
    assert!(requests.iter().all(|(request, _)| !client.is_finished(request)), "nobody has decided yet");
    request.reject();
    for (request, len) in requests {
        let outcome = alone(&mut client, request);
        assert_error(outcome.result, ErrorKind::Rejected, "declined");
        assert_eq!(outcome.buffer.len(), len);
    }
    assert_eq!(client.next_ended().map(|(ended, error)| (ended, error.kind())), Some((endpoint, ErrorKind::Rejected)));
    join(client, server, &listener, listener.local_address().into()).assert_clean();
}

fn dropped_listener_rejects_and_frees_its_port(run: &Run) {
    let (mut client, mut server) = (worker(run), worker(run));
    let listener = server.listen(LOOPBACK).unwrap();
    let address = listener.local_address();
    assert_error(server.listen(address), ErrorKind::AddressInUse, &address.port().to_string());
    server.settle();
    let endpoint = client.connect_to(address, &[]).unwrap();
    ().until("the request to wake the listener's worker", |()| server.progress() > 0);
    drop(listener);
    let again = server.listen(address).unwrap();
    let flush = client.flush(endpoint);
    assert_error(alone(&mut client, flush).result, ErrorKind::Rejected, "");
    join(client, server, &again, address.into()).assert_works();
}

fn bad_destinations_are_refused(run: &Run) {
    use rustix::net::{AddressFamily, SocketType, bind, getsockname, socket};
    let mut client = worker(run);
    for name in ["", "localhost", ":80", "localhost:port", "localhost:65536"] {
        assert_error(client.connect_to(name, &[]), ErrorKind::InvalidArgument, "HOST:PORT");
    }
    // Bound and not listening, so that the port refuses callers and stays ours.
    let deaf = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    bind(&deaf, &LOOPBACK).unwrap();
    let address = std::net::SocketAddr::try_from(getsockname(&deaf).unwrap()).unwrap();
    let endpoint = client.connect_to(address, &[]).unwrap();
    let send = client.tag_send(endpoint, 1, vec![0; 8]);
    assert_error(alone(&mut client, send).result, ErrorKind::Unreachable, &address.to_string());
    assert_eq!(client.stats().connections, 0);
}

fn another_worker_may_accept(run: &Run) {
    let mut owner = worker(run);
    let listener = owner.listen(LOOPBACK).unwrap();
    let acceptor = owner.context().worker().build().unwrap();
    let mut sides = join(worker(run), acceptor, &listener, listener.local_address().into());
    drop((owner, listener));
    sides.assert_clean();
}

/// Even several connections of one worker are separate peers.
fn clients_are_told_apart(run: &Run) {
    let mut sides = Sides::new(run);
    let listener = sides.far.listen(LOOPBACK).unwrap();
    let sends: Vec<_> = (0..8)
        .map(|client| {
            let endpoint = sides.near.connect_to(listener.local_address(), &[client]).unwrap();
            sides.near.tag_send(endpoint, client.into(), pattern(client.into(), 100))
        })
        .collect();
    let mut accept = |_| {
        let request = next_request(&listener);
        (request.private_data()[0], sides.far.accept(request).unwrap())
    };
    let accepted: Vec<_> = (0..8).map(&mut accept).collect();
    sides.finish(sends);
    for (client, endpoint) in accepted.into_iter().rev() {
        sides.expect(Selector::ANY.sent_by(endpoint), client.into(), 100);
    }
    sides.assert_clean();
}

fn client_that_left_before_the_accept(run: &Run) {
    for keeps_worker in [true, false] {
        let (mut client, mut server) = (worker(run), worker(run));
        let listener = server.listen(LOOPBACK).unwrap();
        let endpoint = client.connect_to(listener.local_address(), &[]).unwrap();
        let request = next_request(&listener);
        client.abort(endpoint).unwrap();
        let mut client = Some(client).filter(|_| keeps_worker);
        match server.accept(request) {
            Ok(accepted) => {
                let ended = server.wait_for("the client's end", |server| {
                    client.as_mut().map(Worker::progress);
                    server.next_ended()
                });
                assert_eq!(ended.0, accepted);
            }
            refused => assert_error(refused, ErrorKind::Unreachable, ""),
        }
        assert_eq!(server.stats().connections, 0);
    }
}

fn close_before_the_accept_delivers(run: &Run) {
    let (mut near, mut far) = (worker(run), worker(run));
    let listener = far.listen(LOOPBACK).unwrap();
    let forth = near.connect_to(listener.local_address(), &[]).unwrap();
    let requests = [near.tag_send(forth, 1, pattern(1, 100)), near.close(forth)];
    let back = far.accept(next_request(&listener)).unwrap();
    let mut sides = Sides { near, far, forth, back };
    sides.finish(requests);
    assert_eq!(sides.far_end().kind(), ErrorKind::PeerClosed);
    sides.expect(Selector::ANY.sent_by(back), 1, 100);
}

/// Both sides may use TCP as well, and their rings and thresholds are as different as can be.
fn sends_straight_after_connecting_keep_their_order(run: &Run) {
    assert_error(run.settings().with("RUCX_SHM_RING_SIZE", "1"), ErrorKind::InvalidSetting, "RUCX_SHM_RING_SIZE");
    let run = run.with("UCX_TLS", &format!("{},tcp", run.transport));
    let least = run.with("RUCX_SHM_RING_SIZE", "64K").with("UCX_RNDV_THRESH", "0");
    let most = run.with("RUCX_SHM_RING_SIZE", "64M").with("UCX_RNDV_THRESH", "inf");
    let sizes = threshold_sizes(&worker(&run));
    let send_all = |worker: &mut Worker, to| -> Vec<_> {
        (0..).zip(&sizes).map(|(tag, &len)| worker.tag_send(to, tag, pattern(tag, len))).collect()
    };
    for (client, server) in [(&run, &run), (&least, &most), (&most, &least)] {
        let (mut near, mut far) = (worker(client), worker(server));
        let listener = far.listen(LOOPBACK).unwrap();
        let forth = near.connect_to(listener.local_address(), &[]).unwrap();
        let early = send_all(&mut near, forth);
        let back = far.accept(next_request(&listener)).unwrap();
        let answers = send_all(&mut far, back);
        let mut sides = Sides { near, far, forth, back };
        for sends in [early, answers] {
            (0..).zip(&sizes).for_each(|(tag, &len)| sides.expect(Selector::ANY, tag, len));
            sides.finish(sends);
            // Only a transport that shares memory is worth the move.
            let moves = matches!(run.transport, Transport::InProcess | Transport::Shm);
            let used = sides.near.endpoint_info(sides.forth).unwrap().transport;
            assert_eq!(used, if moves { run.transport } else { Transport::Tcp });
            sides = sides.swapped();
        }
        sides.assert_clean();
    }
}

/// The forwarder takes one connection, and counts what it carries.
fn one_forwarded_port_carries_both_ways(run: &Run) {
    let (mut far, forwarder) = (worker(run), TcpListener::bind(LOOPBACK).unwrap());
    let listener = far.listen(LOOPBACK).unwrap();
    let (outside, inside) = (forwarder.local_addr().unwrap(), listener.local_address());
    let forwarding = std::thread::spawn(move || {
        let (client, server) = (forwarder.accept().unwrap().0, TcpStream::connect(inside).unwrap());
        let carry = |mut from: &TcpStream, mut to: &TcpStream| {
            to.set_nodelay(true).unwrap();
            let count = std::io::copy(&mut from, &mut to).unwrap();
            to.shutdown(Shutdown::Write).unwrap();
            count
        };
        std::thread::scope(|scope| {
            let inward = scope.spawn(|| carry(&client, &server));
            [carry(&server, &client), inward.join().unwrap()]
        })
    });
    let mut sides = join(worker(run), far, &listener, outside.into());
    for _ in 0..2 {
        let send = sides.send(1, LARGE);
        sides.expect(1, 1, LARGE);
        sides.finish([send]);
        sides = sides.swapped();
    }
    let close = sides.near.close(sides.forth);
    sides.finish([close]);
    assert_eq!(sides.far_end().kind(), ErrorKind::PeerClosed);
    sides.until("the forwarder to end", |_| forwarding.is_finished());
    assert!(forwarding.join().unwrap().iter().all(|&count| count > LARGE as u64));
}

fn nothing_in_common_is_a_rejection(run: &Run) {
    let (mut client, mut server) = (worker(run), worker(&run.with("UCX_TLS", "shm")));
    let listener = server.listen(LOOPBACK).unwrap();
    let endpoint = client.connect_to(listener.local_address(), &[]).unwrap();
    assert_error(server.accept(next_request(&listener)), ErrorKind::Unreachable, "UCX_TLS");
    let flush = client.flush(endpoint);
    assert_error(alone(&mut client, flush).result, ErrorKind::Rejected, "");
}

fn stray_bytes_make_no_request(run: &Run) {
    let mut far = worker(run);
    let listener = far.listen(LOOPBACK).unwrap();
    let _silent = TcpStream::connect(listener.local_address()).unwrap();
    let mut stray = TcpStream::connect(listener.local_address()).unwrap();
    stray.write_all(&b"GET / HTTP/1.1\r\n".repeat(20)).unwrap();
    stray.set_nonblocking(true).unwrap();
    let waits = |error: std::io::Error| error.kind() == std::io::ErrorKind::WouldBlock;
    ().until("the stray to be turned away", |()| !stray.read(&mut [0; 64]).map_or_else(waits, |count| count > 0));
    assert!(listener.next_request().is_none());
    join(worker(run), far, &listener, listener.local_address().into()).assert_works();
}

/// With the default transports.
fn two_processes_move_to_shm(run: &Run) {
    let run = run.with("UCX_TLS", "self,shm,tcp");
    let sizes = threshold_sizes(&worker(&run));
    let client = run.role("client", |run, channel| {
        let (mut client, at) = (worker(run), String::from_utf8(channel.receive(&mut ())).unwrap());
        let endpoint = client.connect_to(&*at, &[]).unwrap();
        sizes.iter().for_each(|&len| drop(client.tag_send(endpoint, 1, pattern(1, len))));
        let close = client.close(endpoint);
        alone(&mut client, close).result.unwrap();
    });
    let (mut server, client) = (worker(&run), client.spawn());
    let listener = server.listen(LOOPBACK).unwrap();
    client.send(listener.local_address().to_string().as_bytes());
    let endpoint = server.accept(next_request(&listener)).unwrap();
    assert_eq!(server.endpoint_info(endpoint).unwrap().transport, Transport::Shm);
    for &len in &sizes {
        assert_bytes(&receive_alone(&mut server, 1), &pattern(1, len), "a message");
    }
    client.finish(&mut server);
    assert_eq!(server.wait_for("the client's end", |server| server.next_ended()).1.kind(), ErrorKind::PeerClosed);
    for stats in server.stats().transports {
        assert_eq!(stats.received.count as usize, if stats.transport == Transport::Shm { sizes.len() } else { 0 });
    }
}
