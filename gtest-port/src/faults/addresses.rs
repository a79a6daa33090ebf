//! Finding the peer: several addresses of which some mislead, a forwarded port, and the forms of an address.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};

use ucp::{Destination, ErrorKind, Selector, Transport};

use super::handshakes::welcome;
use super::host::*;
use super::traffic::*;
use crate::harness::{Channel, Child, Driven, Run, assert_error, suites};

suites! {
    #[on(TCP)] fault_address_test {
        bridge_dead_route_and_wrong_answer,
        forwarded_port_and_restarted_server,
        every_form_of_address_connects,
        listener_of_another_version_is_named,
    }
}

/// The default settings, which is safe only in a network of the case's own.
fn unconfined(run: &Run) -> Run {
    run.with("UCX_TLS", "all").with("UCX_NET_DEVICES", "all")
}

/// Makes this role a host of its own, and waits for the case to [`plug`] it in.
fn second_host(run: &Run, channel: &Channel, prepare: impl FnOnce()) {
    own_network(run);
    prepare();
    channel.send(b"ready");
    channel.receive(&mut ());
    configure(run, "eth0", "192.0.2.2/24");
    await_carrier("eth0");
}

fn plug(run: &Run, host: &mut Child) {
    host.receive(&mut ());
    add_cable(run, host.id());
    configure(run, "eth0", "192.0.2.1/24");
    host.send(b"plugged");
    await_carrier("eth0");
}

/// Answers one caller as a worker of this version would, or of another. Its thread ends when the caller hangs up.
fn impostor(listener: TcpListener, version: u8) -> std::thread::JoinHandle<()> {
    std::thread::spawn(move || {
        let mut caller = listener.accept().unwrap().0;
        let mut start = [0; 8];
        caller.read_exact(&mut start).unwrap();
        caller.read_exact(&mut vec![0; usize::from(u16::from_le_bytes([start[6], start[7]])) - 8]).unwrap();
        let mut answer = welcome(7, [0; 4], &[]);
        answer[4] = version;
        // Another address may have won already.
        _ = caller.write_all(&answer);
        assert_eq!(caller.read(&mut [0; 1]).unwrap_or(0), 0, "data went to the wrong peer");
    })
}

/// Both hosts have one bridge address, and a network that swallows packets. The far one's first address leads, from
/// the near one, to something else.
fn bridge_dead_route_and_wrong_answer(run: &Run) {
    const DECOY: &str = "10.9.0.2";
    let add_misleading = |run: &Run, own: u8| {
        add_stub(run, "docker0", "172.17.0.1/16");
        add_stub(run, "dead0", &format!("10.1.0.{own}/24"));
        ip(run, &format!("neighbour add 10.1.0.{} lladdr 02:00:00:00:00:01 dev dead0", 3 - own));
    };
    let run = unconfined(run);
    let far = run.role("far", |run, channel| {
        second_host(run, &channel, || {
            add_stub(run, "private0", &format!("{DECOY}/24"));
            add_misleading(run, 2);
        });
        let mut worker = worker(run);
        let decoy = listening().into_iter().find(|address| address.ip().to_string() == DECOY).unwrap();
        channel.send(decoy.to_string().as_bytes());
        let peer = meet(&mut worker, &channel);
        exercise(&mut worker, peer);
        close(&mut worker, peer);
    });
    own_network(&run);
    // With no speeds to go by, and on a subnet of ours, the decoy is tried first.
    own_mounts(&run);
    cover("/sys/class/net");
    add_stub(&run, "private0", "10.9.0.1/24");
    add_misleading(&run, 1);
    ip(&run, &format!("address add {DECOY}/32 dev lo"));
    let mut far = far.spawn();
    plug(&run, &mut far);
    let impostor = impostor(TcpListener::bind(socket_address(&far.receive(&mut ()))).unwrap(), 2);
    let mut near = worker(&run);
    let peer = connect(&mut near, &far.receive(&mut ()));
    // Connecting now, so that the far host's own connection cannot spare us the search.
    assert_eq!(near.endpoint_info(peer).unwrap().transport, Transport::Tcp);
    far.send(&near.address().to_bytes());
    exercise(&mut near, peer);
    far.finish(&mut near);
    near.until("the impostor to be tried and left", |_| impostor.is_finished());
}

fn forward(outside: TcpListener, inside: SocketAddr) {
    for client in outside.incoming() {
        let ends = [client.unwrap(), TcpStream::connect(inside).unwrap()];
        for (from, to) in [(0, 1), (1, 0)] {
            let [mut from, mut to] = [from, to].map(|end| ends[end].try_clone().unwrap());
            to.set_nodelay(true).unwrap();
            std::thread::spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
        }
    }
}

/// The server listens on its loopback, behind a forwarder. The client's firewall drops every inbound connection.
fn forwarded_port_and_restarted_server(run: &Run) {
    const INSIDE: &str = "127.0.0.1:7000";
    const OUTSIDE: &str = "192.0.2.1:8000";
    let run = unconfined(run);
    let client = run.role("client", |run, channel| {
        second_host(run, &channel, || firewall(run, "tcp flags & (syn | ack) == syn drop"));
        let mut client = worker(run);
        for _ in 0..2 {
            channel.receive(&mut ());
            let server = client.connect_to(OUTSIDE, &[]).unwrap();
            exercise(&mut client, server);
            channel.send(b"served");
            let never = client.tag_recv(Selector::ANY.sent_by(server), vec![0; 8]);
            assert_error(alone(&mut client, never).result, ErrorKind::PeerFailed, "");
        }
    });
    let server = run.role("server", |run, channel| {
        let mut server = worker(run);
        let listener = server.listen(INSIDE.parse().unwrap()).unwrap();
        channel.send(b"listening");
        let client = server.accept(next_request(&listener)).unwrap();
        exercise(&mut server, client);
        channel.send(b"served");
        channel.receive(&mut server);
    });
    own_network(&run);
    firewall(&run, "iifname eth0 tcp dport != 8000 drop");
    let mut client = client.spawn();
    plug(&run, &mut client);
    let outside = TcpListener::bind(OUTSIDE).unwrap();
    std::thread::spawn(|| forward(outside, INSIDE.parse().unwrap()));
    for _ in 0..2 {
        // The server is killed first, so it is its end of the connection that lingers on the port.
        let mut server = server.spawn();
        server.receive(&mut ());
        client.send(b"go");
        server.receive(&mut ());
        client.receive(&mut ());
    }
    client.finish(&mut ());
}

fn every_form_of_address_connects(run: &Run) {
    own_network(&run.over_ipv6());
    add_stub(run, "eth0", "fe80::1/64 nodad");
    let index = rustix::net::netdevice::name_to_index(reserve_port().0, "eth0").unwrap();
    let scoped = format!("[fe80::1%{index}]");
    let forms = [
        ("[::1]", "[::1]"),
        (&scoped, &scoped),
        (&scoped, "[fe80::1%eth0]"),
        ("[::]", "[fe80::1%eth0]"),
        ("[::]", "127.0.0.1"),
        ("[::]", "localhost"),
        ("0.0.0.0", "localhost"),
    ];
    for (at, name) in forms {
        let (mut near, mut far) = (worker(run), worker(run));
        let listener = far.listen(format!("{at}:0").parse().unwrap()).unwrap();
        let to = Destination::from(&*format!("{name}:{}", listener.local_address().port()));
        let forth = near.connect_to(to, &[]).unwrap();
        let request = near.wait_for("a connection request", |near| {
            near.status(forth).unwrap_or_else(|error| panic!("{name} did not reach {at}: {error}"));
            listener.next_request()
        });
        let back = far.accept(request).unwrap();
        Sides { near, far, forth, back }.assert_clean();
    }
}

fn listener_of_another_version_is_named(run: &Run) {
    let (listener, mut client) = (TcpListener::bind(LOOPBACK).unwrap(), worker(run));
    let endpoint = client.connect_to(listener.local_addr().unwrap(), &[]).unwrap();
    let impostor = impostor(listener, 200);
    assert_error(ask(&mut client, endpoint, 8), ErrorKind::Unreachable, "version 200, and this library version");
    client.until("the connection to be dropped", |_| impostor.is_finished());
}
