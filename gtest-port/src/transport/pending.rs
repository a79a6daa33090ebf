//! Sends that wait for room.

use std::sync::mpsc::{self, Receiver};

use uct::{Endpoint, ErrorKind, Operations, Result};

use super::fixture::{Initiates, Node, Pair, numbered};
use crate::harness::{Driven, Run, assert_bytes, assert_error, suites};

suites! {
    uct_pending_test {
        pending_sends_go_once_and_in_order,
        other_sends_wait_behind_them,
        another_endpoint_is_not_held_up,
        endpoints_share_the_progress,
        pending_send_adds_another,
        close_shows_each_the_error,
        peer_failure_shows_each_the_error,
    }
}

/// Queues numbered messages. The outcome of each comes out of the channel.
fn queue(to: &mut Operations, endpoint: Endpoint, numbers: std::ops::Range<u64>, len: usize) -> Receiver<Result<u64>> {
    let (report, outcomes) = mpsc::channel();
    for number in numbers {
        let report = report.clone();
        let send = move |to: &mut Operations| match to.am_zcopy(endpoint, 0, &[], &numbered(number, len), None) {
            Err(error) if error.would_block() => Err(error),
            result => {
                _ = report.send(result.map(|_| number));
                Ok(())
            }
        };
        to.add_pending(endpoint, send).unwrap();
    }
    outcomes
}

/// Fills the transport, and queues `more` behind that. Gives the count of all, and the outcomes.
fn overfill(pair: &mut Pair, more: u64) -> (u64, Receiver<Result<u64>>) {
    let (sent, len) = (pair.fill(), pair.filler_len());
    (sent + more, queue(&mut pair.sender.node.interface, pair.sender.endpoint, sent..sent + more, len))
}

fn pending_sends_go_once_and_in_order(run: &Run) {
    let (mut pair, more) = (Pair::new(run), run.count(1000) as u64);
    let (total, outcomes) = overfill(&mut pair, more);
    pair.receive_fillers(0..total);
    pair.assert_works();
    assert!(outcomes.try_iter().eq((total - more..total).map(Ok)));
}

fn other_sends_wait_behind_them(run: &Run) {
    let mut pair = Pair::new(run);
    let (total, _outcomes) = overfill(&mut pair, 100);
    // There is room again, and the sender has not made progress.
    pair.receiver.until("room", |node| node.log.messages.len() as u64 == total - 100);
    assert_error(pair.attempt(|to, endpoint, _| to.am_short(endpoint, 1, 0, &[], None)), ErrorKind::WouldBlock, "");
    assert_error(pair.attempt(Operations::flush), ErrorKind::WouldBlock, "");
    let last = numbered(total, pair.filler_len());
    pair.call(|to, endpoint, _| to.am_zcopy(endpoint, 0, &[], &last, None)).unwrap();
    pair.receive_fillers(0..total + 1);
}

fn another_endpoint_is_not_held_up(run: &Run) {
    let mut stuck = Pair::new(run);
    let (total, _outcomes) = overfill(&mut stuck, 2000);
    let other = Node::new(run, false);
    let (mut sender, stuck_endpoint) = (stuck.sender.node.connect(&other.address()), stuck.sender.endpoint);
    let _queued = queue(&mut sender.node.interface, sender.endpoint, 0..10, 100);
    let mut free = Pair { sender, receiver: other };
    (0..10).for_each(|number| assert_bytes(&free.receive().bytes, &numbered(number, 100), number));
    free.assert_works();
    free.sender.endpoint = stuck_endpoint;
    Pair { sender: free.sender, receiver: stuck.receiver }.receive_fillers(0..total);
}

/// A long queue on one endpoint does not keep back the short queues of others.
fn endpoints_share_the_progress(run: &Run) {
    let mut pair = Pair::new(run);
    let (len, address) = (pair.filler_len(), pair.receiver.interface.address());
    let interface = &mut pair.sender.node.interface;
    let endless = pair.sender.endpoint;
    let flood = move |to: &mut Operations| loop {
        to.am_zcopy(endless, 1, &[], &vec![0; len], None)?;
    };
    interface.add_pending(endless, flood).unwrap();
    for _ in 0..3 {
        let endpoint = interface.connect(&address, &[]).unwrap();
        queue(interface, endpoint, 0..50, len);
    }
    let mut seen = 0;
    pair.until("the short queues", |pair| {
        seen += pair.receiver.log.messages.drain(..).filter(|message| message.id == 0).count();
        seen == 150
    });
}

fn pending_send_adds_another(run: &Run) {
    let mut pair = Pair::new(run);
    let (total, _outcomes) = overfill(&mut pair, 5);
    let (endpoint, len) = (pair.sender.endpoint, pair.filler_len());
    let interface = &mut pair.sender.node.interface;
    let add = move |to: &mut Operations| {
        queue(to, endpoint, total + 5..total + 10, len);
        Ok(())
    };
    interface.add_pending(endpoint, add).unwrap();
    queue(interface, endpoint, total..total + 5, len);
    pair.receive_fillers(0..total + 10);
}

fn close_shows_each_the_error(run: &Run) {
    let mut pair = Pair::new(run);
    let (total, outcomes) = overfill(&mut pair, 10);
    pair.sender.node.interface.close(pair.sender.endpoint).unwrap();
    let kinds: Vec<_> = outcomes.try_iter().map(|outcome| outcome.map_err(|error| error.kind())).collect();
    assert_eq!(kinds, [Err(ErrorKind::Cancelled); 10]);
    pair.receive_fillers(0..total - 10);
    pair.until("the end", |pair| !pair.receiver.log.ended.is_empty());
    assert!(pair.receiver.log.messages.is_empty(), "a cancelled send arrived");
}

fn peer_failure_shows_each_the_error(run: &Run) {
    let mut pair = Pair::new(run);
    let (_, outcomes) = overfill(&mut pair, 2000);
    let back = pair.back();
    pair.receiver.interface.abort(back).unwrap();
    pair.sender.node.until("the failure", |node| !node.log.ended.is_empty());
    let outcomes: Vec<_> = outcomes.try_iter().collect();
    assert_eq!(outcomes.len(), 2000);
    assert_error(outcomes[1999].clone(), ErrorKind::PeerFailed, "");
    let refused = pair.sender.node.interface.add_pending(pair.sender.endpoint, |_| panic!("a refused send was called"));
    assert_error(refused, ErrorKind::PeerFailed, "");
}
