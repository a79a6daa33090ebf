//! Handshakes with peers that drop them, that pause in them, and that are of an earlier or a later release.
//!
//! The peers here spell out their bytes, so these cases also hold the format still.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::Resource;
use uct::{Address, ErrorKind, Listener, Transport};

use super::host::*;
use super::traffic::LOOPBACK;
use crate::harness::{Driven, Run, Waiter, assert_error, suites};
use crate::transport::bad_input::VERSION_AT;
use crate::transport::fixture::{Initiates, Initiator, Node, Pair};

suites! {
    #[on(TCP)] fault_handshake_test {
        dropped_handshake_is_made_again,
        send_that_was_closed_in_the_handshake_ends_when_written,
        callee_that_always_hangs_up_is_given_up,
        clients_that_pause_in_a_crowd_get_in,
    }
    fault_version_test {
        address_with_unknown_features_and_fields,
        #[on(TCP)] caller_with_unknown_features_and_fields,
        #[on(TCP)] callee_with_unknown_features_and_fields,
        version_1_address_is_named,
        #[on(TCP)] version_1_caller_is_told_our_version,
        #[on(TCP)] version_1_callee_is_named,
    }
}

const ALL_FEATURES: [u8; 4] = [0xFE, 0xFF, 0xFF, 0xFF];
/// A frame with id 5 and eight bytes.
const FRAME: &[u8] = b"\x05\x08\0\0the word";

fn field(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(body.len() as u16).to_le_bytes(), body].concat()
}

fn unknown_fields() -> Vec<u8> {
    [field(200, b"from a later release"), field(255, &[])].concat()
}

fn message(body: &[&[u8]]) -> Vec<u8> {
    let body = body.concat();
    [&b"rucx\x02\0"[..], &(8 + body.len() as u16).to_le_bytes(), &body].concat()
}

/// What a caller says first to a listener.
pub fn hello(features: [u8; 4], fields: &[u8]) -> Vec<u8> {
    message(&[&[0; 32], &features, fields])
}

/// The answer of the interface `id`, or with 0 of a listener.
pub fn welcome(id: u64, features: [u8; 4], fields: &[u8]) -> Vec<u8> {
    message(&[&id.to_le_bytes(), &features, fields])
}

fn with_deadline(socket: TcpStream) -> TcpStream {
    socket.set_read_timeout(Some(Waiter::new("bytes").time_left())).unwrap();
    socket
}

fn accept(listener: &TcpListener) -> TcpStream {
    listener.set_nonblocking(true).unwrap();
    with_deadline(().wait_for("a caller", |()| listener.accept().ok()).0)
}

#[track_caller]
fn read(mut socket: &TcpStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    socket.read_exact(&mut bytes).unwrap();
    bytes
}

/// Calls a listener that the case plays, and posts [`FRAME`].
fn call(run: &Run) -> (TcpListener, Initiator, uct::Token) {
    let (listener, mut node) = (TcpListener::bind(LOOPBACK).unwrap(), Node::new(run, false));
    let endpoint = node.interface.connect_to(listener.local_addr().unwrap(), b"introduction").unwrap();
    let mut caller = Initiator { node, endpoint };
    let token = caller.attempt(|to, endpoint, token| to.am_zcopy(endpoint, 5, &[], b"the word", Some(token))).unwrap();
    (listener, caller, token)
}

/// Takes a caller through all of the handshake but the acknowledgement.
fn answer(listener: &TcpListener, welcome: &[u8]) -> TcpStream {
    let mut socket = accept(listener);
    assert_eq!(read(&socket, 44)[..8], *b"rucx\x02\0\x2C\0");
    socket.write_all(welcome).unwrap();
    assert_eq!(read(&socket, 15), field(b'G', b"introduction"));
    socket
}

fn dropped_handshake_is_made_again(run: &Run) {
    let ((listener, mut caller, token), welcome) = (call(run), welcome(0, [0; 4], &[]));
    drop(accept(&listener));
    read(&accept(&listener), 44);
    drop(answer(&listener, &welcome));
    let mut socket = answer(&listener, &welcome);
    caller.settle();
    assert!(caller.node.log.in_progress.contains(&token), "a frame went to a connection that was not acknowledged");
    socket.write_all(b"A").unwrap();
    assert_eq!(read(&socket, FRAME.len()), FRAME);
    caller.finish(token).unwrap();
}

fn send_that_was_closed_in_the_handshake_ends_when_written(run: &Run) {
    let (listener, mut caller, token) = call(run);
    caller.node.interface.close(caller.endpoint).unwrap();
    let (mut socket, mut rest) = (answer(&listener, &welcome(0, [0; 4], &[])), Vec::new());
    caller.settle();
    assert!(caller.node.log.in_progress.contains(&token), "a send was reported with its bytes unwritten");
    socket.write_all(b"A").unwrap();
    socket.read_to_end(&mut rest).unwrap();
    assert_eq!(rest, [FRAME, b"\xFF\0\0\0"].concat());
    caller.finish(token).unwrap();
}

fn callee_that_always_hangs_up_is_given_up(run: &Run) {
    let (listener, mut caller, token) = call(&run.with("RUCX_TCP_TIMEOUT", "60m"));
    listener.set_nonblocking(true).unwrap();
    let result = caller.wait_for("the caller to give up", |caller| {
        _ = listener.accept().map(|(socket, _)| read(&with_deadline(socket), 44));
        caller.node.log.finished.remove(&token)
    });
    assert_error(result, ErrorKind::Unreachable, "hung up in the handshake");
}

/// They stand still with their handshakes begun, and take every place that the server has for those.
fn clients_that_pause_in_a_crowd_get_in(run: &Run) {
    const DESCRIPTORS: u64 = 128;
    const CLIENTS: usize = DESCRIPTORS as usize / 4 + 4;
    let server = run.role("server", |run, channel| {
        limit(Resource::Nofile, DESCRIPTORS);
        let mut server = Node::new(run, false);
        channel.send(&server.address());
        server.until("every client's message", |server| server.log.messages.len() == CLIENTS);
        assert_eq!(server.log.accepted.len(), CLIENTS + 1);
        channel.receive(&mut ());
    });
    let clients = run.role("clients", |run, channel| {
        let address = channel.receive(&mut ());
        let mut clients: Vec<_> = (0..CLIENTS).map(|_| Node::new(run, false).connect(&address)).collect();
        for client in &mut clients {
            client.attempt(|to, endpoint, _| to.am_short(endpoint, 1, 0, &[], None)).unwrap();
        }
        channel.send(b"calling");
        clients.iter_mut().for_each(|client| _ = client.call(uct::Operations::drain).unwrap());
        assert!(clients.iter().all(|client| client.node.log.ended.is_empty()));
    });
    let (mut server, mut clients) = (server.spawn(), clients.spawn());
    let address = server.receive(&mut ());
    server.stop();
    clients.send(&address);
    clients.receive(&mut ());
    clients.stop();
    server.resume();
    // This one is behind them in the queue, so it gets in only when the server has dropped some.
    let mut last = Node::new(run, false).connect(&address);
    last.call(uct::Operations::drain).unwrap();
    clients.resume();
    clients.finish(&mut ());
    server.send(b"done");
    server.finish(&mut ());
}

/// It also offers a transport that we do not have, and on TCP an address of a family that we do not know.
fn address_with_unknown_features_and_fields(run: &Run) {
    let receiver = Node::new(run, false);
    let bytes = receiver.address();
    let (header, transport, mut route) = (&bytes[..42], bytes[42], bytes[45..].to_vec());
    if run.transport == Transport::Tcp {
        route.splice(8..8, field(9, &[1; 30]));
    }
    let mut later = [header, &field(77, b"a route"), &field(transport, &route), &unknown_fields()].concat();
    let len = later.len() as u16;
    later[4..6].copy_from_slice(&len.to_le_bytes());
    later[38..42].copy_from_slice(&ALL_FEATURES);
    let address = Address::from_bytes(&later).unwrap();
    assert!(address.transports().eq([run.transport]));
    assert_eq!(address.to_bytes(), later, "what is passed on has lost something");
    Pair { sender: Node::new(run, false).connect(&later), receiver }.assert_works();
}

fn listen(run: &Run) -> (Node, Listener, TcpStream) {
    let node = Node::new(run, false);
    let listener = Listener::bind(node.interface.domain(), LOOPBACK, || {}).unwrap();
    let socket = with_deadline(TcpStream::connect(listener.local_address()).unwrap());
    (node, listener, socket)
}

fn caller_with_unknown_features_and_fields(run: &Run) {
    let (mut node, listener, mut socket) = listen(run);
    socket.write_all(&hello(ALL_FEATURES, &unknown_fields())).unwrap();
    assert_eq!(read(&socket, 20), welcome(0, [2, 0, 0, 0], &[]));
    socket.write_all(&field(b'G', b"introduction")).unwrap();
    assert_eq!(read(&socket, 1), b"A");
    socket.write_all(FRAME).unwrap();
    let request = ().wait_for("the request", |()| listener.next_request());
    assert_eq!(request.introduction(), b"introduction");
    node.interface.accept(request).unwrap();
    let message = node.wait_for("the message", |node| node.log.messages.pop_front());
    assert_eq!((message.id, &message.bytes[..]), (5, &b"the word"[..]));
}

fn callee_with_unknown_features_and_fields(run: &Run) {
    let (listener, mut caller, token) = call(run);
    let mut socket = answer(&listener, &welcome(0, ALL_FEATURES, &unknown_fields()));
    socket.write_all(&[b"A", FRAME].concat()).unwrap();
    assert_eq!(read(&socket, FRAME.len()), FRAME);
    caller.finish(token).unwrap();
    assert_eq!(caller.wait_for("the message", |caller| caller.node.log.messages.pop_front()).bytes, b"the word");
}

/// Its header was shorter than ours.
fn version_1_address_is_named(run: &Run) {
    let old = [&b"rA\x01\0\x29\0"[..], &[7; 32], &field(run.transport as u8, &[])].concat();
    assert_error(Address::from_bytes(&old), ErrorKind::InvalidAddress, "version 1, and this library reads version 2");
    assert_eq!(Node::new(run, false).address()[VERSION_AT], 2);
}

/// Such a caller sends 44 bytes, reads 13, and names the version in the fifth. Here the rest of its 44 never come.
fn version_1_caller_is_told_our_version(run: &Run) {
    for len in [5, 44] {
        let (_node, listener, mut socket) = listen(run);
        socket.write_all(&[&b"rucx\x01"[..], &[0; 39]].concat()[..len]).unwrap();
        let mut answer = Vec::new();
        socket.read_to_end(&mut answer).unwrap();
        assert!(answer.len() >= 13 && answer.starts_with(b"rucx\x02"), "{answer:?}");
        assert!(listener.next_request().is_none());
    }
}

/// Such a callee reads 44 bytes, answers with 13, and hangs up.
fn version_1_callee_is_named(run: &Run) {
    let (listener, mut caller, token) = call(run);
    let mut socket = accept(&listener);
    read(&socket, 44);
    socket.write_all(&[&b"rucx\x01"[..], &[0xFF; 8]].concat()).unwrap();
    drop(socket);
    assert_error(caller.finish(token), ErrorKind::Unreachable, "speaks version 1, and this library version 2");
}
