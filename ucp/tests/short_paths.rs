//! What the short paths promise and no other suite can see: raw receives, and sends and frames that keep little state.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use ucp::raw::{CachedEndpoint, Filled, Finished, RawDestination, RawOperations, RawWorker, Receipt};
use ucp::{Cancel, Context, Delivery, Endpoint, ErrorKind, Protocol, Settings, Worker};

const PATIENCE: Duration = Duration::from_secs(60);

/// A sender, its endpoint, and the receiver. They have met.
fn pair() -> (Worker, Endpoint, Worker) {
    pair_with(false)
}

fn pair_with(wakeup: bool) -> (Worker, Endpoint, Worker) {
    let context = Context::new(Settings::default().with("UCX_TLS", "self").unwrap()).unwrap();
    let [mut sender, mut receiver] = [(); 2].map(|()| context.worker().wakeup(wakeup).build().unwrap());
    let endpoint = sender.connect(&receiver.address()).unwrap();
    sender.try_tag_send(endpoint, 0, b"").unwrap();
    wait(&mut receiver, &mut sender, |receiver| receiver.tag_probe(0));
    let first = receiver.tag_recv(0, Vec::new());
    receiver.wait(first).result.unwrap();
    (sender, endpoint, receiver)
}

fn wait<T>(worker: &mut Worker, other: &mut Worker, mut look: impl FnMut(&mut Worker) -> Option<T>) -> T {
    let found = worker.wait_until(Some(PATIENCE), |worker| {
        other.progress();
        worker.check_invariants();
        look(worker)
    });
    found.unwrap()
}

/// Gives the number that cancels it.
///
/// # Safety
/// `to` is not used until the receive has ended.
#[allow(unsafe_code)]
unsafe fn post_raw(receiver: &mut Worker, tag: u64, to: &mut [u8]) -> u64 {
    // SAFETY: the caller's promise.
    let to = unsafe { RawDestination::new(to.as_mut_ptr(), to.len()) };
    let Receipt::Posted(number) = receiver.receive_raw(tag, u64::MAX, to, 100 + tag) else { panic!("it has to wait") };
    number
}

#[test]
#[allow(unsafe_code)]
fn a_raw_receive_ends_once_whatever_its_message_needs() {
    let (mut sender, endpoint, mut receiver) = pair();
    for (len, room, kind) in [(8, 8, None), (9, 8, Some(ErrorKind::Truncated)), (1 << 20, 1 << 20, None)] {
        let mut to = vec![0; room];
        // SAFETY: it is read after the end.
        let number = unsafe { post_raw(&mut receiver, 1, &mut to) };
        assert_eq!(receiver.stats().posted_receives, 1);
        let _send = sender.tag_send(endpoint, 1, vec![7; len]);
        let Finished::Raw(filled, result) = wait(&mut receiver, &mut sender, |it| it.next_end()) else { panic!() };
        assert_eq!((filled, result.err().map(|error| error.kind())), (Filled { token: 101, tag: 1, len }, kind));
        assert_eq!((to, receiver.cancel_raw(number), receiver.stats().requests), (vec![7; room], false, 0));
    }
}

#[test]
#[allow(unsafe_code)]
fn a_raw_receive_whose_message_was_withdrawn_waits_again_and_can_be_cancelled() {
    let ((mut sender, endpoint, mut receiver), mut to) = (pair(), [0; 8]);
    // SAFETY: it is not used again.
    let number = unsafe { post_raw(&mut receiver, 1, &mut to) };
    let send = sender.tag_send_with(endpoint, 1, vec![7; 8].into(), Delivery::Rendezvous);
    assert_eq!(sender.cancel(&send), Cancel::Cancelled);
    sender.try_tag_send(endpoint, 2, b"").unwrap();
    wait(&mut receiver, &mut sender, |receiver| receiver.tag_probe(2));
    assert_eq!([(); 2].map(|()| receiver.cancel_raw(number)), [true, false]);
    receiver.check_invariants();
    assert!(receiver.next_end().is_none() && receiver.stats().requests == 0);
}

#[test]
fn short_sends_that_wait_for_room_or_credit_keep_their_order_and_can_be_cancelled() {
    let (mut sender, endpoint, mut receiver) = pair();
    let sends = Vec::from_iter((0..2000).map(|tag| sender.tag_send(endpoint, tag, vec![tag as u8; 8])));
    assert_eq!(sender.cancel(&sends[1500]), Cancel::Cancelled);
    for tag in (0..2000).filter(|&tag| tag != 1500) {
        let mut receive = receiver.tag_recv(ucp::Selector::masked(0, 0), vec![0; 8]);
        let outcome = wait(&mut receiver, &mut sender, |receiver| receiver.test(&mut receive));
        assert_eq!((outcome.tag, outcome.buffer.into_vec().unwrap()), (tag, vec![tag as u8; 8]));
    }
    sender.check_invariants();
    let lengths = sends.into_iter().filter_map(|send| sender.wait(send).into_result().ok().map(|outcome| outcome.len));
    assert_eq!(lengths.sum::<usize>(), 1999 * 8);
}

#[test]
fn a_short_synchronous_send_hears_of_its_refusal() {
    let (mut sender, endpoint, mut receiver) = pair();
    let mut send = sender.tag_send_sync(endpoint, 1, vec![7; 8]);
    let message = wait(&mut receiver, &mut sender, |receiver| receiver.tag_claim(1));
    receiver.refuse_with_code(message, ErrorKind::Rejected, 5);
    let outcome = wait(&mut sender, &mut receiver, |sender| sender.test(&mut send));
    assert_eq!((outcome.result.unwrap_err().kind(), outcome.value), (ErrorKind::Rejected, 5));
}

#[test]
fn the_message_behind_a_long_one_stays_in_the_ring_for_its_receive() {
    let (mut sender, endpoint, mut receiver) = pair();
    let mut receive = receiver.tag_recv(1, vec![0; 20_000]);
    let _sends = [1, 2].map(|tag| sender.tag_send_with(endpoint, tag, vec![7; 20_000].into(), Delivery::Eager));
    while receiver.test(&mut receive).is_none() {
        assert!(receiver.progress() > 0);
    }
    assert_eq!(receiver.stats().unexpected_messages, 0);
    receiver.progress();
    assert_eq!(receiver.stats().unexpected_messages, 1);
}

#[test]
fn such_a_message_is_not_left_there_past_its_deadline() {
    let (mut sender, endpoint, mut receiver) = pair_with(true);
    let [_first, mut second] = [1, 2].map(|tag| receiver.tag_recv(tag, vec![0; 20_000]));
    receiver.set_deadline(&second, Instant::now());
    // Until the alarm has rung.
    let began = Instant::now();
    while receiver.arm().unwrap() {
        assert!(began.elapsed() < PATIENCE);
        receiver.sleep(Some(PATIENCE)).unwrap();
    }
    let _sends = [1, 2].map(|tag| sender.tag_send_with(endpoint, tag, vec![7; 20_000].into(), Delivery::Eager));
    assert_eq!(wait(&mut receiver, &mut sender, |receiver| receiver.test(&mut second)).result, Ok(()));
}

/// A window of active messages opens after a round, in which its receiver's word to pause would have been read.
#[test]
fn a_sender_whose_window_is_due_reads_every_peer() {
    let ((mut talker, to_sender, mut sender), (heard, sources)) = (pair(), mpsc::channel());
    let mut target = sender.context().worker().build().unwrap();
    let (forth, back) = (sender.connect(&target.address()).unwrap(), target.connect(&sender.address()).unwrap());
    sender.set_fallback_am_handler(move |_, message| heard.send(message.id()).unwrap());
    target.try_am_send(back, 2, b"", b"").unwrap();
    sender.try_am_send(forth, 0, b"", b"").unwrap();
    (0..100).for_each(|_| _ = (sender.progress(), target.progress()));
    talker.try_am_send(to_sender, 1, b"", b"").unwrap();
    sender.progress();
    assert_eq!(Vec::from_iter(sources.try_iter()), [2, 1]);

    let _flood = Vec::from_iter((0..150).map(|_| sender.am_send(forth, 0, b"", vec![0; 8000])));
    talker.try_am_send(to_sender, 1, b"", b"").unwrap();
    target.try_am_send(back, 2, b"", b"").unwrap();
    sender.progress();
    assert_eq!(sources.try_iter().count(), 2);
}

#[test]
fn a_forced_close_leaves_no_ended_send_in_the_way_of_a_later_one() {
    let (mut sender, endpoint, _receiver) = pair();
    // They run out of credit, and so wait with no turn.
    let _sends = Vec::from_iter((0..200).map(|tag| sender.tag_send(endpoint, tag, Vec::new())));
    sender.progress();
    sender.abort(endpoint).unwrap();
    sender.check_invariants();
}

#[test]
fn a_run_of_sends_empties_its_queue_with_no_progress_once_there_is_room() {
    let (mut sender, endpoint, mut receiver) = pair();
    // Credit comes with progress alone, so these need none.
    let send = |sender: &mut Worker| {
        let request = sender.am_send(endpoint, 1, b"", Vec::new());
        sender.release(request);
        sender.stats().queued_sends
    };
    assert!((0..1000).any(|_| send(&mut sender) > 0), "the ring has not filled");
    while receiver.progress() > 0 {}
    assert!((0..16).any(|_| send(&mut sender) == 0));
}

#[test]
#[allow(unsafe_code)]
fn an_early_synchronous_message_is_answered_by_the_call_that_receives_it() {
    let (mut sender, endpoint, mut receiver) = pair();
    for len in [8, 3000] {
        let (mut send, mut to) = (sender.tag_send_sync(endpoint, 1, vec![7; len]), vec![0; len]);
        wait(&mut receiver, &mut sender, |receiver| receiver.tag_probe(1));
        drop(receiver.tag_claim(1));
        assert!((0..10).all(|_| (receiver.progress(), sender.progress(), !sender.is_finished(&send)).2));
        // SAFETY: the receive ends in the call.
        let receipt = receiver.receive_raw(1, u64::MAX, unsafe { RawDestination::new(to.as_mut_ptr(), len) }, 0);
        assert!(matches!(receipt, Receipt::Received(envelope) if envelope.len == len) && to == vec![7; len]);
        sender.wait_until(Some(PATIENCE), |sender| sender.test(&mut send)).unwrap().result.unwrap();
        receiver.check_invariants();
    }
}

#[test]
fn an_early_synchronous_message_outlasts_its_sender() {
    let (mut sender, endpoint, mut receiver) = pair();
    let _send = sender.tag_send_sync(endpoint, 1, vec![7; 8]);
    wait(&mut receiver, &mut sender, |receiver| receiver.tag_probe(1));
    drop(sender);
    receiver.wait_until(Some(PATIENCE), |receiver| (receiver.stats().connections == 0).then_some(())).unwrap();
    let receive = receiver.tag_recv(1, vec![0; 8]);
    assert_eq!(receiver.wait(receive).into_result().unwrap().buffer.into_vec().unwrap(), [7; 8]);
    receiver.check_invariants();
}

#[test]
fn a_long_active_message_takes_the_memory_of_the_last() {
    let (mut sender, endpoint, mut receiver) = pair();
    let places = [1, 2].map(|byte| {
        let _send = sender.am_send_with(endpoint, 1, b"header", vec![byte; 200_000], Delivery::Eager);
        let began = Instant::now();
        while !RawWorker::has_active_messages(&receiver) {
            assert!(sender.progress() + receiver.progress_in_full() > 0 || began.elapsed() < PATIENCE);
        }
        let message = receiver.take_active_message(None);
        assert!(message.header() == b"header" && message.data() == vec![byte; 200_000]);
        let place = message.header().as_ptr();
        drop(receiver.recycle_active_message(message));
        // It would take the place of memory that had been freed.
        (place, vec![1u8; 200_006])
    });
    assert_eq!(places[0].0, places[1].0);
}

/// Receives a message as a C program that blocks does. Gives its tag, and whether it came straight from its ring.
#[allow(unsafe_code)]
fn receive_blocking(receiver: &mut Worker, sender: &mut Worker, to: &mut [u8]) -> (u64, bool) {
    // SAFETY: the receive ends before this returns.
    let to = unsafe { RawDestination::new(to.as_mut_ptr(), to.len()) };
    if let Some(envelope) = receiver.is_behind_sender().then(|| receiver.receive_from_ring::<false>(0, 0, to)).flatten()
    {
        return (envelope.tag, true);
    }
    match receiver.receive_raw(0, 0, to, 0) {
        Receipt::Received(envelope) => (envelope.tag, false),
        _ => {
            let mut rounds = (0..100).map(|_| (sender.progress(), receiver.progress_in_full(), receiver.next_end()).2);
            let Some(Finished::Raw(filled, Ok(()))) = rounds.find_map(|end| end) else { panic!("no message has come") };
            (filled.tag, false)
        }
    }
}

#[test]
fn a_stream_of_messages_is_mostly_received_from_its_ring_in_order_and_on_credit() {
    let ((mut sender, endpoint, mut receiver), mut from_ring) = (pair(), 0);
    let before = receiver.stats().transports[0].received;
    let _sends = Vec::from_iter((0..3000).map(|tag| sender.tag_send(endpoint, tag, vec![tag as u8; 200])));
    for tag in 0..3000 {
        let mut to = [0; 200];
        let (received, is_from_ring) = receive_blocking(&mut receiver, &mut sender, &mut to);
        assert_eq!((received, to), (tag, [tag as u8; 200]));
        from_ring += usize::from(is_from_ring);
        receiver.check_invariants();
    }
    let after = receiver.stats().transports[0].received;
    assert_eq!((after.count - before.count, after.bytes - before.bytes), (3000, 600_000));
    assert!(from_ring > 1500, "only {from_ring}");
}

/// A [`pair`] whose receiver has found that messages go one way.
fn in_one_way_traffic() -> (Worker, Endpoint, Worker) {
    let (mut sender, endpoint, mut receiver) = pair();
    for _ in 0..4 {
        sender.try_tag_send(endpoint, 1, &[7; 8]).unwrap();
        receive_blocking(&mut receiver, &mut sender, &mut [0; 8]);
        if receiver.is_behind_sender() {
            break;
        }
    }
    assert!(receiver.is_behind_sender());
    (sender, endpoint, receiver)
}

/// Such a receiver whose next messages, of 8 bytes with the tags from 2 to 39, wait in its ring.
fn behind_its_sender() -> (Worker, Worker) {
    let (mut sender, endpoint, receiver) = in_one_way_traffic();
    (2..40).for_each(|tag| sender.try_tag_send(endpoint, tag, &[7; 8]).unwrap());
    (sender, receiver)
}

#[allow(unsafe_code)]
fn tag_from_ring(receiver: &mut Worker, tag: u64, room: usize) -> Option<u64> {
    let mut to = vec![0; room];
    // SAFETY: the call does not keep it.
    let to = unsafe { RawDestination::new(to.as_mut_ptr(), to.len()) };
    receiver.receive_from_ring::<true>(tag, u64::MAX, to).map(|envelope| envelope.tag)
}

#[test]
fn a_receive_takes_from_a_ring_only_what_is_its_own_and_fits() {
    let (_sender, mut receiver) = behind_its_sender();
    assert_eq!(
        [(3, 8), (2, 7), (2, 8)].map(|(tag, room)| tag_from_ring(&mut receiver, tag, room)),
        [None, None, Some(2)]
    );
    let mut older = receiver.tag_recv(3, vec![0; 8]);
    assert_eq!((receiver.is_behind_sender(), tag_from_ring(&mut receiver, 3, 8)), (false, None));
    receiver.progress();
    assert_eq!(receiver.test(&mut older).map(|outcome| outcome.tag), Some(3));
}

#[test]
fn receives_from_a_ring_leave_progress_its_turn() {
    let (_sender, mut receiver) = behind_its_sender();
    assert_eq!((2..40).map_while(|tag| tag_from_ring(&mut receiver, tag, 8)).count(), 31);
}

#[test]
fn a_cached_endpoint_sends_nothing_to_the_next_user_of_its_channel() {
    let (mut sender, endpoint, mut receiver) = pair();
    let cached = CachedEndpoint::new(endpoint);
    let send = |sender: &mut Worker| [1, 2].map(|tag| sender.tag_in_ring::<true>(&cached, tag, b"".into()));
    assert_eq!(send(&mut sender), [false, true]);
    sender.abort(endpoint).unwrap();
    wait(&mut sender, &mut receiver, |sender| (sender.stats().connections == 0).then_some(()));
    let mut next = sender.context().worker().build().unwrap();
    let other = sender.connect(&next.address()).unwrap();
    sender.try_tag_send(other, 0, b"").unwrap();
    wait(&mut next, &mut sender, |next| next.tag_probe(0));
    assert_eq!(send(&mut sender), [false; 2]);
}

#[test]
fn the_counts_of_messages_outlast_their_channel() {
    let (mut sender, endpoint, mut receiver) = pair();
    [8, 8, 500].into_iter().for_each(|len| sender.try_tag_send(endpoint, 1, &vec![0; len]).unwrap());
    wait(&mut receiver, &mut sender, |receiver| (receiver.stats().unexpected_messages == 3).then_some(()));
    let counts = |sender: &Worker, receiver: &Worker| {
        let (sent, received) = (&sender.stats().transports[0], receiver.stats().transports[0].received);
        [sent.sent(Protocol::Short), sent.sent(Protocol::Copied), received]
            .map(|traffic| (traffic.count, traffic.bytes))
    };
    assert_eq!(counts(&sender, &receiver), [(3, 16), (1, 500), (4, 516)]);
    sender.abort(endpoint).unwrap();
    wait(&mut receiver, &mut sender, |receiver| (receiver.stats().connections == 0).then_some(()));
    assert_eq!(counts(&sender, &receiver), [(3, 16), (1, 500), (4, 516)]);
}

#[test]
fn a_raw_synchronous_send_ends_with_its_match_or_its_peer() {
    let (mut sender, endpoint, mut receiver) = pair();
    let cached = CachedEndpoint::new(endpoint);
    let is_sent = [0, 1, 2].map(|tag| sender.send_sync_raw(&cached, tag, vec![7; 8].into(), 100 + tag));
    assert_eq!(is_sent, [false, true, true]);
    wait(&mut receiver, &mut sender, |receiver| receiver.tag_probe(2));
    assert!(sender.progress() == 0 && sender.next_end().is_none());
    let _receive = receiver.tag_recv(2, vec![0; 8]);
    let mut next_end = |other: &mut Worker| match wait(&mut sender, other, |sender| sender.next_end()) {
        Finished::Raw(filled, result) => (filled.token, result.is_ok()),
        Finished::Watched(_) => panic!("it has no request"),
    };
    assert_eq!(next_end(&mut receiver), (102, true));
    let mut bystander = receiver.context().worker().build().unwrap();
    drop(receiver);
    assert_eq!(next_end(&mut bystander), (101, false));
    assert_eq!(sender.stats().requests, 0);
}

#[test]
fn an_active_message_of_any_length_takes_the_shortcut() {
    let (mut sender, endpoint, mut receiver) = pair();
    sender.try_am_send(endpoint, 1, b"", &[0; 200]).unwrap();
    receiver.progress_in_full();
    let mut message = receiver.take_active_message(None);
    for (len, is_short) in [(600, false), (8, true), (100, false)] {
        let (mut spare, mut taken) = (Some(receiver.recycle_active_message(message)), None);
        sender.try_am_send(endpoint, 2, b"head", &vec![len as u8; len]).unwrap();
        assert_eq!(receiver.active_by_shortcut::<true>(&mut spare, &mut taken), Some(is_short));
        assert!(is_short || receiver.active_by_shortcut::<false>(&mut spare, &mut taken) == Some(true));
        message = taken.unwrap();
        assert_eq!((message.id(), message.header(), message.data()), (2, &b"head"[..], &vec![len as u8; len][..]));
    }
}

#[test]
fn a_receive_that_finds_its_ring_empty_keeps_no_round_from_looking() {
    let (mut sender, endpoint, mut receiver) = in_one_way_traffic();
    assert_eq!(tag_from_ring(&mut receiver, 2, 8), None);
    sender.try_tag_send(endpoint, 2, b"").unwrap();
    assert_eq!(receiver.progress_in_full(), 1);
}
