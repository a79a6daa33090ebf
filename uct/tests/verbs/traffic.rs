//! Messages: set-up, credits, batching, sleeping and closing.

use uct::*;

use crate::peer::*;

/// The RNR NAKs that Soft-RoCE or the stand-in has sent. Other devices count them elsewhere.
fn not_ready_count() -> Option<String> {
    let stand_in = std::env::var("SYSFS_PATH").map(|folder| folder + "/not-ready");
    std::fs::read_to_string(stand_in.unwrap_or("/sys/class/infiniband/rxe0/ports/1/hw_counters/send_rnr_err".into()))
        .ok()
}

#[test]
#[ignore = "needs a verbs device"]
fn messages_of_every_size_arrive_in_order_both_ways() {
    let (mut one, endpoint, mut other) = pair();
    let sizes = (0..200).chain([1023, 1024, 1025, 4096, one.interface.attributes().am.bcopy]);
    let sent: Vec<_> = sizes.map(|len| pattern(len, len)).collect();
    let back = other.drive(&mut [], |own| own.accepted.pop());
    for message in &sent {
        one.retry(&mut [&mut other], |own| own.am_zcopy(endpoint, 1, &[], message, None)).unwrap();
        other.retry(&mut [&mut one], |own| own.am_zcopy(back, 1, &[], message, Some(Token::IGNORED))).unwrap();
    }
    until(|| one.progress() + other.progress() == 0 && one.messages.len() + other.messages.len() == 2 * sent.len());
    assert!(one.messages == sent && other.messages == sent);
}

#[test]
#[ignore = "needs a verbs device"]
fn first_messages_arrive_though_their_sender_is_dropped_at_once() {
    let (mut sender, endpoint, mut receiver) = pair();
    let sent: Vec<_> = (0..8).map(|index| pattern(index * 1000, index)).collect();
    for message in &sent {
        assert_eq!(sender.interface.am_zcopy(endpoint, 1, &[], message, None), Ok(Status::Done(())));
    }
    drop(sender);
    let accepted = receiver.drive(&mut [], |own| own.accepted.pop());
    assert_eq!(receiver.end_of(&mut [], accepted).kind(), ErrorKind::PeerClosed);
    assert!(receiver.messages == sent);
}

#[test]
#[ignore = "needs a verbs device"]
fn a_send_is_done_only_once_the_device_has_it() {
    let (mut sender, endpoint, _receiver) = pair();
    if sender.interface.am_short(endpoint, 1, 0, &[], Some(Token(1))) == Ok(Status::InProgress) {
        sender.finish(&mut [], Token(1)).unwrap();
    }
    assert!(raw::RawOperations::is_established(&mut *sender.interface, endpoint));
}

#[test]
#[ignore = "needs a verbs device"]
fn requests_that_wait_for_a_doorbell_need_no_further_call() {
    let (mut sender, endpoint, mut receiver) = pair();
    receiver.drive(&mut [], |own| own.accepted.pop());
    until(|| raw::RawOperations::is_established(&mut *sender.interface, endpoint));
    for total in [3, 6] {
        let statuses = [(); 3].map(|()| sender.interface.am_short(endpoint, 1, 0, &[], Some(Token::IGNORED)));
        assert_eq!(statuses[2], Ok(Status::InProgress));
        receiver.drive(&mut [], |own| (own.messages.len() == total).then_some(()));
    }
    assert_eq!(sender.interface.drain(endpoint, Token(1)), Ok(Status::InProgress));
    sender.finish(&mut [], Token(1)).unwrap();
}

#[test]
#[ignore = "needs a verbs device"]
fn sends_that_the_async_thread_has_posted_are_done_though_the_peer_then_ends() {
    let (mut sender, endpoint, mut receiver) = pair();
    let back = receiver.drive(&mut [], |own| own.accepted.pop());
    until(|| raw::RawOperations::is_established(&mut *sender.interface, endpoint));
    sender.progress();
    sender.interface.am_short(endpoint, 1, 0, &[], None).unwrap();
    assert_eq!(sender.interface.am_short(endpoint, 1, 0, &[], Some(Token(1))), Ok(Status::InProgress));
    receiver.drive(&mut [], |own| (own.messages.len() == 2).then_some(()));
    receiver.interface.abort(back).unwrap();
    let descriptor = sender.interface.descriptor().unwrap();
    let mut watched = [rustix::event::PollFd::new(&descriptor, rustix::event::PollFlags::IN)];
    assert_eq!(rustix::event::poll(&mut watched, Some(&PATIENCE.try_into().unwrap())), Ok(1));
    assert_eq!(sender.finish(&mut [], Token(1)), Ok(Vec::new()));
}

#[test]
#[ignore = "needs a verbs device"]
fn a_receiver_that_makes_no_calls_stops_many_senders_without_rnr() {
    let before = not_ready_count();
    let (mut sender, first, mut receiver) = pair();
    let endpoints: Vec<_> = (1..24).map(|_| sender.connect(&receiver)).chain([first]).collect();
    let mut sent = 0;
    for _ in 0..4 {
        for &endpoint in &endpoints {
            // The second pass has the whole window: the drain shows that set-up is over.
            for _ in 0..2 {
                while sender.interface.am_short(endpoint, 1, 0, &[], None).is_ok() {
                    sent += 1;
                }
                if sender.interface.drain(endpoint, Token(1)) == Ok(Status::InProgress) {
                    sender.finish(&mut [], Token(1)).unwrap();
                }
            }
        }
        assert!(sent - receiver.messages.len() <= 24 * 8 + 256, "{sent} sent");
        receiver.drive(&mut [], |own| (own.messages.len() == sent).then_some(()));
        // Every endpoint gets credit again.
        for &endpoint in &endpoints {
            sender.retry(&mut [&mut receiver], |own| own.am_short(endpoint, 1, 0, &[], None)).unwrap();
            sent += 1;
        }
    }
    assert!(sent > 24 * 8 * 2);
    assert_eq!(not_ready_count(), before);
    println!("RNR NAKs so far: {before:?}");
}

/// Prints the table in docs/verbs.md.
#[test]
#[ignore = "needs a verbs device"]
fn streams_share_doorbells_and_completions() {
    const COUNT: usize = 1024;
    for (len, token) in [(8, None), (8, Some(Token::IGNORED)), (4096, None), (4096, Some(Token::IGNORED))] {
        let ((mut sender, endpoint, mut receiver), message) = (pair(), pattern(len, 0));
        receiver.drive(&mut [], |own| own.accepted.pop());
        for _ in 0..COUNT {
            sender.retry(&mut [&mut receiver], |own| own.am_zcopy(endpoint, 1, &[], &message, token)).unwrap();
        }
        receiver.drive(&mut [&mut sender], |own| (own.messages.len() == COUNT).then_some(()));
        let (sent, grants) = (sender.counters(), receiver.counters().sends);
        let each = [sent.sends, sent.doorbells, sent.signalled, grants].map(|count| count as f64 / COUNT as f64);
        println!("{len} B, token: {}: requests, doorbells, signalled, grants: {each:.2?}", token.is_some());
        assert_eq!((sent.sends, sent.inline), (COUNT as u64, if len == 8 { COUNT as u64 } else { 0 }));
        assert!(each[1] <= if token.is_some() { 0.5 } else { 1.0 } && each[2] < 0.5 && each[3] < 0.25);
    }
}

#[test]
#[ignore = "needs a verbs device"]
fn sleepers_wake_for_messages_and_for_credit() {
    fn step(peer: &mut Peer) {
        if peer.progress() == 0 && peer.interface.arm().unwrap() {
            let descriptor = peer.interface.descriptor().unwrap();
            let mut watched = [rustix::event::PollFd::new(&descriptor, rustix::event::PollFlags::IN)];
            assert_eq!(rustix::event::poll(&mut watched, Some(&PATIENCE.try_into().unwrap())), Ok(1), "no wake-up");
        }
    }
    let (mut sender, endpoint, mut receiver) = pair();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for index in 0..1000 {
                while sender.interface.am_short(endpoint, 1, index, &[], None).is_err() {
                    step(&mut sender);
                }
            }
        });
        while receiver.messages.len() < 1000 {
            step(&mut receiver);
        }
    });
    assert!(receiver.messages.iter().zip(0u64..).all(|(message, index)| message[..] == index.to_le_bytes()));
}

#[test]
#[ignore = "needs a verbs device"]
fn closed_connections_leave_no_descriptors() {
    let (mut caller, first, mut callee) = pair();
    caller.interface.abort(first).unwrap();
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let before = descriptors();
    for round in 0..60 {
        let endpoint = caller.connect(&callee);
        caller.interface.am_short(endpoint, 1, round, &[], None).unwrap();
        caller.interface.close(endpoint).unwrap();
        let closed = |own: &mut Peer| own.ended.drain().find(|(_, error)| error.kind() == ErrorKind::PeerClosed);
        let (accepted, _) = callee.drive(&mut [&mut caller], closed);
        assert_eq!(callee.messages.pop().unwrap(), round.to_le_bytes());
        callee.interface.close(accepted).unwrap();
    }
    caller.drive(&mut [&mut callee], |_| (descriptors() <= before).then_some(()));
}
