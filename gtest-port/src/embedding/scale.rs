//! One worker with many peers, which live in another process so that its memory can be measured.

use ucp::{Context, Selector, Transport, Worker};

use super::sides::*;
use crate::faults::host::{allow_descriptors, resident};
use crate::harness::{Driven, Run, assert_bytes, pattern, suites};

suites! {
    ucp_many_peers_test {
        #[on(TCP)] thousand_by_address = |run| serve(run, 1000, false),
        #[on(TCP)] thousand_at_a_listener = |run| serve(run, 1000, true),
        #[on(SHM)] hundreds_by_address = |run| serve(run, 256, false),
        #[on(SHM)] hundreds_at_a_listener = |run| serve(run, 256, true),
    }
}

/// The most that the server's resident memory may grow by for each peer, with every ring written from end to end.
fn memory_per_peer(transport: Transport) -> usize {
    if transport == Transport::Shm { 192 << 10 } else { 16 << 10 }
}

const ROUNDS: u64 = 20;
const LEN: usize = 4000;

/// All peers connect at once. In each round each asks, under its number as the tag, and gets its own bytes back.
fn serve(run: &Run, peers: usize, at_listener: bool) {
    let peers = run.count(peers).min(peers);
    let request = |peer: usize, round: u64| pattern(peer as u64 * ROUNDS + round, LEN);
    let clients = run.role("clients", |run, channel| {
        allow_descriptors(run, 8 * peers + 64);
        let (context, server) = (Context::new(run.settings()).unwrap(), channel.receive(&mut ()));
        let mut clients: Vec<_> = (0..peers).map(|_| context.worker().build().unwrap()).collect();
        let join = |client: &mut Worker| match at_listener {
            true => client.connect_to(str::from_utf8(&server).unwrap(), &[]).unwrap(),
            false => connect(client, &server),
        };
        let endpoints: Vec<_> = clients.iter_mut().map(join).collect();
        for round in 0..ROUNDS {
            let ask = |(peer, client): (usize, &mut Worker)| {
                drop(client.tag_send(endpoints[peer], peer as u64, request(peer, round)));
                client.tag_recv(peer as u64, vec![0; LEN])
            };
            let answers: Vec<_> = clients.iter_mut().enumerate().map(ask).collect();
            for (peer, mut answer) in answers.into_iter().enumerate() {
                let outcome = clients.wait_for("an answer", |clients| clients[peer].test(&mut answer));
                assert_bytes(&bytes(outcome), &request(peer, round), format_args!("peer {peer}"));
            }
        }
        channel.send(b"served");
        channel.receive(&mut ());
    });
    // A peer costs one descriptor, and for a moment a second while it moves from a listener to shm.
    allow_descriptors(run, if run.transport == Transport::Shm { 2 * peers + 64 } else { peers + 64 });
    let (mut server, mut clients) = (worker(run), clients.spawn());
    let listener = server.listen(LOOPBACK).unwrap();
    let (memory, files) = (resident(), descriptors());
    clients.send(&if at_listener { listener.local_address().to_string().into() } else { server.address().to_bytes() });
    let mut accept = |_| server.accept(next_request(&listener)).unwrap();
    let accepted: Vec<_> = (0..if at_listener { peers } else { 0 }).map(&mut accept).collect();
    for _ in 0..peers as u64 * ROUNDS {
        let receive = server.tag_recv(Selector::ANY, vec![0; LEN]);
        let asked = alone(&mut server, receive).into_result().unwrap();
        drop(server.tag_send(asked.source.unwrap(), asked.tag, asked.buffer));
    }
    clients.receive(&mut server);
    assert_eq!(server.stats().connections, peers);
    let grown = resident().saturating_sub(memory);
    // The allowance covers what does not grow with the peers: code, pools, and the first 16 rings.
    let allowance = if run.transport == Transport::Shm { 18 << 20 } else { 4 << 20 };
    assert!(grown <= peers * memory_per_peer(run.transport) + allowance, "memory grew by {grown} bytes");

    drop(clients);
    accepted.iter().for_each(|_| _ = server.wait_for("each peer's end", |server| server.next_ended()));
    server.until("the connections to go", |server| server.stats().connections == 0);
    // A worker without TCP opens a few for its first accept.
    server.until("the descriptors to return", |_| descriptors() <= files + 4);
}
