//! Listening ports under pressure: strangers, crowds, and listeners that come and go.

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Resource;
use ucp::{Context, ErrorKind, Selector};

use super::handshakes::hello;
use super::host::*;
use super::traffic::*;
use crate::harness::{Driven, Run, pattern, suites};

suites! {
    #[on(SOCKETS)] fault_listener_test {
        #[on(TCP)] strangers_are_dropped_during_traffic,
        #[on(TCP)] crowd_of_strangers_is_bounded,
        made_and_dropped_while_clients_call,
        crowd_at_a_short_backlog = |run| crowd(run, true),
        crowd_at_a_workers_short_backlog = |run| crowd(run, false),
    }
}

fn is_dropped(mut stranger: &TcpStream) -> bool {
    stranger.set_nonblocking(true).unwrap();
    stranger.read(&mut [0; 64]).map_or_else(|error| error.kind() != std::io::ErrorKind::WouldBlock, |count| count == 0)
}

/// A greeting that a listener answers, which announces an introduction of `len` bytes.
fn greeting(len: u16) -> Vec<u8> {
    [&hello([0; 4], &[])[..], b"G", &len.to_le_bytes()].concat()
}

/// At a listener's port and at the worker's own.
fn strangers_are_dropped_during_traffic(run: &Run) {
    let echo = run.role("echo", |run, channel| {
        let mut echo = Echo::new(worker(&run.with("RUCX_TCP_TIMEOUT", "1s")), LOOPBACK);
        echo.announce(&channel);
        let ports = listening();
        assert_eq!(ports.len(), 2);
        ports.iter().for_each(|port| channel.send(port.to_string().as_bytes()));
        cap_memory(32 << 20);
        channel.receive(&mut echo);
        assert_eq!((echo.worker.stats().connections, echo.ended.len()), (1, 0));
    });
    let (mut server, mut client) = (Server::of(echo.spawn()), worker(run));
    let ports = [(); 2].map(|()| socket_address(&server.process.receive(&mut ())));
    let endpoint = server.join(&mut client, false);
    assert_echoes(&mut client, endpoint);
    let openings = [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(),
        pattern(1, 1),
        pattern(2, 5000),
        vec![0xFF; 64],
        b"rucx\x02\0\xFF\xFF".to_vec(),
        [greeting(u16::MAX), pattern(3, 1000)].concat(),
        [greeting(8000), b"half an introduction".to_vec()].concat(),
        Vec::new(),
    ];
    let arrive = |(port, opening): (_, &Vec<u8>)| {
        let mut stranger = TcpStream::connect(port).unwrap();
        stranger.write_all(opening).unwrap();
        ask(&mut client, endpoint, 3000).unwrap();
        stranger
    };
    let calls = ports.iter().flat_map(|port| openings.iter().map(move |opening| (port, opening)));
    let mut strangers: Vec<_> = calls.map(arrive).collect();
    ().until("every stranger to be dropped", |()| {
        ask(&mut client, endpoint, 40_000).unwrap();
        strangers.retain(|stranger| !is_dropped(stranger));
        std::thread::sleep(std::time::Duration::from_millis(5));
        strangers.is_empty()
    });
    assert_echoes(&mut client, endpoint);
    server.process.send(b"done");
    server.process.finish(&mut ());
}

/// There are more of them than the server has descriptors, and its timeout is far off. A client gets past them.
fn crowd_of_strangers_is_bounded(run: &Run) {
    const DESCRIPTORS: usize = 128;
    let echo = run.role("echo", |run, channel| {
        limit(Resource::Nofile, DESCRIPTORS as u64);
        let mut echo = Echo::new(worker(&run.with("RUCX_TCP_TIMEOUT", "60m")), LOOPBACK);
        let at_start = descriptors();
        echo.announce(&channel);
        cap_memory(32 << 20);
        echo.until("the case's word", |_| {
            assert!(descriptors() <= at_start + DESCRIPTORS / 4 + 1, "strangers hold too many descriptors");
            channel.try_receive().is_some()
        });
    });
    let (server, mut client) = (Server::of(echo.spawn()), worker(&run.with("RUCX_TCP_TIMEOUT", "60m")));
    let arrive = |_| {
        let mut stranger = TcpStream::connect(server.port).unwrap();
        stranger.write_all(&[greeting(8000), vec![b'G'; 7000]].concat()).unwrap();
        stranger
    };
    let strangers: Vec<_> = (0..run.size(DESCRIPTORS / 2 - 8, DESCRIPTORS + 8)).map(arrive).collect();
    let endpoint = server.join(&mut client, true);
    assert_echoes(&mut client, endpoint);
    ().until("the first stranger to be dropped", |()| is_dropped(&strangers[0]));
    server.process.send(b"done");
    server.process.finish(&mut ());
}

/// Requests are accepted, rejected at once, or rejected after their listener has gone.
fn made_and_dropped_while_clients_call(run: &Run) {
    let clients = run.role("clients", |run, channel| {
        let (mut client, port, mut rng) = (worker(run), socket_address(&channel.receive(&mut ())), run.rng(1));
        let kept = client.connect_to(port, b"kept").unwrap();
        assert_echoes(&mut client, kept);
        let (at_start, mut calls) = (descriptors(), Vec::new());
        channel.send(b"counted");
        let mut is_over = false;
        client.until("the last call to end", |client| {
            is_over |= channel.try_receive().is_some();
            if !is_over && calls.len() < 8 {
                let endpoint = client.connect_to(port, &[]).unwrap();
                calls.push((endpoint, Question::new(client, endpoint, rng.choice([8, 40_000]).unwrap())));
            }
            let leaver = rng.usize(..200);
            if leaver < calls.len() {
                client.abort(calls.swap_remove(leaver).0).unwrap();
            }
            while let Some(position) = calls.iter().position(|(_, question)| question.has_ended(client)) {
                let (endpoint, question) = calls.swap_remove(position);
                if let Err(error) = question.finish(client) {
                    let kinds = [ErrorKind::Rejected, ErrorKind::Unreachable, ErrorKind::PeerFailed];
                    assert!(kinds.contains(&error.kind()), "{error}");
                }
                client.abort(endpoint).unwrap();
                ask(client, kept, 8).unwrap();
            }
            is_over && calls.is_empty()
        });
        assert_echoes(&mut client, kept);
        client.until("the client's descriptors to return", |_| descriptors() <= at_start);
    });
    let (mut clients, (_reserved, port), mut rng) = (clients.spawn(), reserve_port(), run.rng(0));
    let mut echo = Echo::new(worker(run), LOOPBACK);
    let first = echo.worker.listen(port).unwrap();
    clients.send(port.to_string().as_bytes());
    echo.worker.accept(next_request(&first)).unwrap();
    drop(first);
    let (at_start, mut late) = (descriptors(), Vec::new());
    clients.receive(&mut echo);
    for _ in 0..run.size(100, 1000) {
        let listener = echo.worker.listen(port).unwrap();
        for _ in 0..rng.usize(..3) {
            let request = echo.wait_for("a connection request", |_| {
                // Or all clients might be waiting for these.
                late.truncate(3);
                listener.next_request()
            });
            match rng.u8(..3) {
                // Its client may have left.
                0 => _ = echo.worker.accept(request),
                1 => request.reject(),
                _ => late.insert(0, request),
            }
        }
        echo.step();
    }
    drop(late);
    clients.send(b"over");
    clients.finish(&mut echo);
    echo.until("the server's descriptors to return", |echo| {
        descriptors() <= at_start && echo.worker.stats().connections == 0
    });
}

/// The server's whole process stands still while they connect, and then its owner takes them one at a time.
fn crowd(run: &Run, at_listener: bool) {
    let count = run.size(100, 500);
    let server = run.role("server", |run, channel| {
        let mut server = worker(run);
        let listener = server.listen(LOOPBACK).unwrap();
        channel.send(&server.address().to_bytes());
        channel.send(listener.local_address().to_string().as_bytes());
        let mut heard = vec![false; count];
        for _ in 0..count {
            let accepted = at_listener.then(|| server.accept(next_request(&listener)).unwrap());
            let receive =
                server.tag_recv(accepted.map_or(Selector::ANY, |client| Selector::ANY.sent_by(client)), any_size());
            let outcome = alone(&mut server, receive);
            let tag = outcome.tag;
            assert_eq!(bytes(outcome), pattern(tag, 100));
            assert!(!std::mem::replace(&mut heard[tag as usize], true), "client {tag} was heard twice");
        }
        server.settle();
        assert!(server.tag_probe(Selector::ANY).is_none() && listener.next_request().is_none());
        channel.send(b"all heard");
    });
    allow_descriptors(run, 10 * count + 64);
    own_network(run);
    std::fs::write("/proc/sys/net/core/somaxconn", "16").unwrap();
    let (server, context) = (Server::of(server.spawn()), Context::new(run.settings()).unwrap());
    let mut clients: Vec<_> = (0..count).map(|_| context.worker().build().unwrap()).collect();
    server.process.stop();
    for (tag, client) in (0..).zip(&mut clients) {
        let endpoint = server.join(client, at_listener);
        drop(client.tag_send(endpoint, tag, pattern(tag, 100)));
    }
    server.process.resume();
    clients.until("the server to hear all", |clients| {
        let mut ended = clients.iter_mut().filter_map(|client| client.next_ended());
        assert_eq!(ended.find(|(_, error)| error.kind() != ErrorKind::PeerClosed), None);
        server.process.try_receive().is_some()
    });
    server.process.finish(&mut clients[..]);
}
