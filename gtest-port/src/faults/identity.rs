//! Who the process behind an shm link is, and how far it had come when it died.

use std::os::unix::net::UnixDatagram;

use rustix::net::{listen, sockopt};
use rustix::process::{self, Pid, PidfdFlags, PidfdGetfdFlags, Signal};
use ucp::ErrorKind;
use uct::raw::{Offer, RawOperations, Taken};

use super::host::*;
use super::traffic::*;
use crate::harness::{Driven, Run, assert_error, pattern, suites};
use crate::transport::event::{assert_wakes, fall_asleep};
use crate::transport::fixture::{Initiator, Node};

suites! {
    #[on(SHM)] fault_identity_test {
        forked_worker_does_not_pull_from_itself,
    }
    #[on(SOCKETS)] fault_early_death_test {
        before_the_handshake_is_unreachable,
        after_the_handshake_is_a_failure,
        just_after_accepting_a_client_is_a_failure,
    }
}

fn receive(socket: &UnixDatagram) -> Vec<u8> {
    let mut bytes = vec![0; 2048];
    let len = ().wait_for("a word from the other process", |()| socket.recv(&mut bytes).ok());
    bytes[..len].to_vec()
}

/// Makes the system name this process as the one behind a child's listening socket, as older gVisor does for every
/// socket. Linux names whoever called `listen` last.
fn pose_as(run: &Run, child: libc::pid_t) {
    let child = process::pidfd_open(Pid::from_raw(child).unwrap(), PidfdFlags::empty());
    let child = child.unwrap_or_else(|error| run.skip(format_args!("it needs pidfd_open: {error}")));
    let mut sockets = (3..100).filter_map(|number| process::pidfd_getfd(&child, number, PidfdGetfdFlags::empty()).ok());
    let socket = sockets.find(|socket| sockopt::socket_acceptconn(socket) == Ok(true));
    let socket = socket.unwrap_or_else(|| run.skip("it needs the right to trace a child"));
    listen(&socket, 16).unwrap();
    assert_eq!(sockopt::socket_peercred(&socket).unwrap().pid, process::getpid());
}

/// Both make the same calls after the fork, so they have their buffers and the link's memory at the same addresses.
fn forked_worker_does_not_pull_from_itself(run: &Run) {
    let (near, far) = UnixDatagram::pair().unwrap();
    [&near, &far].into_iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    let (mut buffer, mut copy) = (pattern(1, 100_000), vec![0; 100_000]);
    let (child, mut node) = (fork(), Node::new(run, false));
    // A link to itself lets the async thread take its memory before the link that matters is mapped.
    let own = node.interface.address();
    node.interface.connect(&own, &[]).unwrap();
    node.until("the link to itself", |node| node.log.accepted.pop().is_some());
    let Some(child) = child else {
        follow_parent();
        buffer.iter_mut().for_each(|byte| *byte = !*byte);
        far.send(&node.address()).unwrap();
        let (endpoint, ..) = node.wait_for("the parent", |node| node.log.accepted.pop());
        let offer = node.interface.offers().offer(endpoint, (&buffer).into(), None).unwrap();
        far.send(&offer.to_bytes()).unwrap();
        receive(&far);
        leave(i32::from(!node.interface.offers().withdraw(endpoint, offer)));
    };
    let address = receive(&near);
    pose_as(run, child);
    let Initiator { mut node, endpoint } = node.connect(&address);
    let offer = Offer::from_bytes(receive(&near).try_into().unwrap());
    let taken = node.interface.offers().take(endpoint, &offer, (&mut copy[..]).into()).unwrap();
    assert_eq!(taken, Taken::Unavailable, "its own bytes were taken: {}", copy == buffer);
    near.send(b"done").unwrap();
    reap(child, &mut ());
}

/// Connects to a server that never makes progress, kills it, and gives the endpoint's error.
fn kill_idle_server(run: &Run, lets_it_answer: bool) -> uct::Result<()> {
    let server = run.role("server", |run, channel| {
        let mut node = Node::new(run, true);
        fall_asleep(&mut node);
        channel.send(&node.address());
        assert_wakes(&node);
        channel.send(b"the async thread has a caller");
        channel.receive(&mut ());
    });
    let mut server = server.spawn();
    let address = server.receive(&mut ());
    if !lets_it_answer {
        server.stop();
    }
    let mut client = Node::new(run, false).connect(&address);
    if lets_it_answer {
        server.receive(&mut client);
    }
    drop(server);
    Err(client.wait_for("the end", |client| client.node.log.ended.remove(&client.endpoint)))
}

fn before_the_handshake_is_unreachable(run: &Run) {
    assert_error(kill_idle_server(run, false), ErrorKind::Unreachable, "");
}

fn after_the_handshake_is_a_failure(run: &Run) {
    assert_error(kill_idle_server(run, true), ErrorKind::PeerFailed, "");
}

/// On shm the server dials the client back, and is dead before the client looks.
fn just_after_accepting_a_client_is_a_failure(run: &Run) {
    let server = run.role("server", |run, channel| {
        let mut server = worker(run);
        let listener = server.listen(LOOPBACK).unwrap();
        channel.send(listener.local_address().to_string().as_bytes());
        server.accept(next_request(&listener)).unwrap();
        process::kill_process(process::getpid(), Signal::KILL).unwrap();
    });
    let mut client = worker(run);
    for _ in 0..run.size(10, 200) {
        let mut server = server.spawn();
        let endpoint = client.connect_to(socket_address(&server.receive(&mut ())), &[]).unwrap();
        assert_error(ask(&mut client, endpoint, 8), ErrorKind::PeerFailed, "");
        client.abort(endpoint).unwrap();
    }
}
