//! Which receive gets which message.

use std::time::{Duration, Instant};

use ucp::{Request, Selector, Worker};

use super::fixture::Kind::{self, Heap};
use super::fixture::{Pair, bytes_of, connect, worker};
use crate::harness::{Driven, Run, assert_bytes, pattern, suites};

suites! {
    ucp_tag_match_test {
        every_bit_of_the_tag_counts,
        masked_bits_do_not_count,
        receives_match_in_the_order_posted,
        order_holds_across_protocols_expected = |run| order_across_protocols(run, true),
        order_holds_across_protocols_unexpected = |run| order_across_protocols(run, false),
        unexpected_messages_are_taken_in_any_order,
        claimed_messages_are_received_in_reverse,
        random_traffic_matches_as_a_list_would,
        many_senders_keep_their_own_order,
        #[on(MAPPING)] probing_holds_back_short_messages = |run| probing_holds_back(run, 200, false),
        #[on(MAPPING)] probing_holds_back_those_of_several_frames = |run| probing_holds_back(run, 20_000, false),
        #[on(MAPPING)] probing_holds_back_nothing_beside_a_deadline = |run| probing_holds_back(run, 200, true),
        #[on(MAPPING)] a_long_unexpected_message_ends_the_turn,
        #[on(MAPPING)] a_long_synchronous_message_is_answered_once,
        #[on(MAPPING)] heap_messages_of_one_frame_finish_on_return,
    }
}

/// Sends a message whose content is its number.
fn send(pair: &mut Pair, tag: u64, number: u64, len: usize) -> Request {
    pair.sender.tag_send(pair.endpoint, tag, pattern(number, len))
}

#[track_caller]
fn expect(pair: &mut Pair, receive: Request, tag: u64, number: u64, len: usize) {
    let outcome = pair.received(receive).into_result().unwrap();
    assert_eq!((outcome.tag, outcome.len), (tag, len), "message {number}");
    assert_bytes(&bytes_of(outcome.buffer)[..len], &pattern(number, len), format_args!("message {number}"));
}

fn finish_sends(pair: &mut Pair, sends: impl IntoIterator<Item = Request>) {
    sends.into_iter().for_each(|send| pair.sent(send).result.unwrap());
    pair.assert_clean();
}

fn every_bit_of_the_tag_counts(run: &Run) {
    let mut pair = Pair::new(run);
    let tags: Vec<u64> = (0..64).flat_map(|bit| [1 << bit, !(1 << bit)]).chain([0, u64::MAX]).collect();
    let receives: Vec<_> = tags.iter().map(|&tag| pair.receiver.tag_recv(tag, vec![0; 8])).collect();
    let sends: Vec<_> = tags.iter().rev().map(|&tag| send(&mut pair, tag, tag, 8)).collect();
    receives.into_iter().zip(tags).for_each(|(receive, tag)| expect(&mut pair, receive, tag, tag, 8));
    finish_sends(&mut pair, sends);
}

fn masked_bits_do_not_count(run: &Run) {
    let (mut pair, mut rng) = (Pair::new(run), run.rng(0));
    for (number, early) in (0..64).flat_map(|bit| [(bit, true), (bit, false)]) {
        let (tag, mask) = (rng.u64(..), rng.u64(..) | 1 << number);
        // The first differs in one bit that counts, and the second in every bit that does not.
        let (miss, hit) = (tag ^ 1 << number, tag ^ !mask);
        let post = |pair: &mut Pair| pair.receiver.tag_recv(Selector::masked(tag, mask), vec![0; 8]);
        let receive = early.then(|| post(&mut pair));
        let sends = [send(&mut pair, miss, 0, 8), send(&mut pair, hit, 1, 8)];
        let receive = receive.unwrap_or_else(|| {
            pair.await_unexpected(hit);
            post(&mut pair)
        });
        expect(&mut pair, receive, hit, 1, 8);
        let receive = pair.receiver.tag_recv(Selector::ANY, vec![0; 8]);
        expect(&mut pair, receive, miss, 0, 8);
        finish_sends(&mut pair, sends);
    }
}

/// Exact receives, masked ones and those that name the sender, mixed. In the second round a message first passes
/// them all, which may make the worker index them.
fn receives_match_in_the_order_posted(run: &Run) {
    let (mut pair, mut rng) = (Pair::new(run), run.rng(0));
    let (back, exact) = (pair.back(), Selector::tag(0x35));
    let selectors = [exact, Selector::masked(0x30, 0xF0), Selector::masked(5, 0xF), exact.sent_by(back)];
    for passed in [false, true] {
        let receives: Vec<_> =
            (0..200).map(|_| pair.receiver.tag_recv(selectors[rng.usize(..4)], vec![0; 8])).collect();
        if passed {
            pair.assert_works();
        }
        let sends: Vec<_> = (0..200).map(|number| send(&mut pair, 0x35, number, 8)).collect();
        (0..).zip(receives).for_each(|(number, receive)| expect(&mut pair, receive, 0x35, number, 8));
        finish_sends(&mut pair, sends);
    }
}

/// The sizes of the pair's protocols in random order, with an empty message after each.
fn shuffled_sizes(run: &Run, pair: &Pair) -> Vec<usize> {
    let mut sizes = pair.sizes(Heap);
    run.rng(0).shuffle(&mut sizes);
    sizes.into_iter().flat_map(|len| [len, 0]).collect()
}

fn order_across_protocols(run: &Run, early: bool) {
    let mut pair = Pair::new(run);
    let sizes = shuffled_sizes(run, &pair);
    let post = |pair: &mut Pair| sizes.iter().map(|&len| pair.receiver.tag_recv(Selector::ANY, vec![0; len])).collect();
    let receives: Option<Vec<_>> = early.then(|| post(&mut pair));
    let sends: Vec<_> = (0..).zip(&sizes).map(|(number, &len)| send(&mut pair, number, number, len)).collect();
    let receives = receives.unwrap_or_else(|| {
        pair.await_unexpected(sizes.len() as u64 - 1);
        post(&mut pair)
    });
    (0..)
        .zip(receives)
        .for_each(|(number, receive)| expect(&mut pair, receive, number, number, sizes[number as usize]));
    finish_sends(&mut pair, sends);
}

fn unexpected_messages_are_taken_in_any_order(run: &Run) {
    let (mut pair, count) = (Pair::new(run), run.count(5000) as u64);
    let len = |number: u64| number as usize % 300;
    let sends: Vec<_> = (0..count).map(|number| send(&mut pair, number, number, len(number))).collect();
    for number in (0..count).rev() {
        let receive = pair.receiver.tag_recv(number, vec![0; 300]);
        expect(&mut pair, receive, number, number, len(number));
    }
    finish_sends(&mut pair, sends);
}

/// Through the smallest ring, and all with one tag.
fn claimed_messages_are_received_in_reverse(run: &Run) {
    let mut pair = Pair::new(&run.with("RUCX_SHM_RING_SIZE", "64K"));
    let sizes = shuffled_sizes(run, &pair);
    let start = |(number, &len)| {
        let source = Kind::ALL[number as usize % 3].buffer(&pair.sender, &pattern(number, len));
        pair.sender.tag_send(pair.endpoint, 9, source)
    };
    let sends: Vec<_> = (0u64..).zip(&sizes).map(start).collect();
    let claimed: Vec<_> = sizes.iter().map(|_| pair.wait_for("a message", |pair| pair.receiver.tag_claim(9))).collect();
    for (number, message) in claimed.into_iter().enumerate().rev() {
        assert_eq!(message.envelope().len, sizes[number]);
        let receive = pair.receiver.receive(message, vec![0; sizes[number]]);
        expect(&mut pair, receive, 9, number as u64, sizes[number]);
    }
    finish_sends(&mut pair, sends);
}

/// With one sender the result does not depend on timing: each receive, in turn, gets the first message that it
/// accepts and that no earlier receive got.
fn random_traffic_matches_as_a_list_would(run: &Run) {
    let (mut pair, mut rng) = (Pair::new(&run.with("UCX_RNDV_THRESH", "4k")), run.rng(0));
    const LONGEST: usize = 8192;
    let random_message = |number| {
        let bound = LONGEST >> rng.u32(..10);
        (number, rng.u64(..16), rng.usize(..=bound))
    };
    let messages: Vec<_> = (0..run.count(2000) as u64).map(random_message).collect();
    let (mut unsent, mut unmatched) = (messages.iter(), messages.clone());
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    while !unmatched.is_empty() || unsent.len() > 0 {
        if rng.bool()
            && let Some(&(number, tag, len)) = unsent.next()
        {
            sends.push(send(&mut pair, tag, number, len));
        }
        let (tag, mask) = (rng.u64(..16), [0, 3, 12, u64::MAX][rng.usize(..4)]);
        if rng.bool()
            && let Some(at) = unmatched.iter().position(|message| (message.1 ^ tag) & mask == 0)
        {
            receives
                .push((pair.receiver.tag_recv(Selector::masked(tag, mask), vec![0; LONGEST]), unmatched.remove(at)));
        }
        if rng.u8(..4) == 0 {
            pair.step();
        }
    }
    receives.into_iter().for_each(|(receive, (number, tag, len))| expect(&mut pair, receive, tag, number, len));
    finish_sends(&mut pair, sends);
}

fn many_senders_keep_their_own_order(run: &Run) {
    const SENDERS: usize = 8;
    let len = |number: u64| if number % 50 == 7 { 300_000 } else { number as usize % 100 };
    let (mut workers, count): (Vec<Worker>, _) = ((0..=SENDERS).map(|_| worker(run)).collect(), run.count(200) as u64);
    let (address, mut sends) = (workers[SENDERS].address().to_bytes(), Vec::new());
    for (index, sender) in workers[..SENDERS].iter_mut().enumerate() {
        let endpoint = connect(sender, &address);
        sends.extend(
            (0..count).map(|number| (index, sender.tag_send(endpoint, index as u64, pattern(number, len(number))))),
        );
    }
    let addresses: Vec<_> = workers[..SENDERS].iter().map(|sender| sender.address().to_bytes()).collect();
    let sources: Vec<_> = addresses.iter().map(|address| connect(&mut workers[SENDERS], address)).collect();
    let (mut next, mut buffer) = ([0; SENDERS], vec![0; 300_000]);
    for _ in 0..SENDERS as u64 * count {
        let mut receive = workers[SENDERS].tag_recv(Selector::ANY, buffer);
        let outcome =
            workers.wait_for("a message", |workers| workers[SENDERS].test(&mut receive)).into_result().unwrap();
        let (sender, number) = (outcome.tag as usize, &mut next[outcome.tag as usize]);
        assert_eq!(outcome.source, Some(sources[sender]));
        buffer = bytes_of(outcome.buffer);
        assert_bytes(&buffer[..outcome.len], &pattern(*number, len(*number)), format_args!("sender {sender}"));
        *number += 1;
    }
    for (index, mut send) in sends {
        workers.wait_for("a send", |workers| workers[index].test(&mut send)).result.unwrap();
    }
}

fn a_long_unexpected_message_ends_the_turn(run: &Run) {
    for len in [3000, 17_000] {
        let mut pair = Pair::new(run);
        // A new link has room for little.
        for number in 0..40 {
            let (receive, sent) = (pair.receiver.tag_recv(9, vec![0; 20_000]), send(&mut pair, 9, number, 20_000));
            expect(&mut pair, receive, 9, number, 20_000);
            finish_sends(&mut pair, [sent]);
        }
        let sends = [0, 1].map(|number| send(&mut pair, number, number, len));
        pair.receiver.progress();
        assert_eq!([0, 1].map(|tag| pair.receiver.tag_probe(tag).is_some()), [true, false], "{len} bytes");
        for number in 0..2 {
            let receive = pair.receiver.tag_recv(number, vec![0; len]);
            expect(&mut pair, receive, number, number, len);
        }
        finish_sends(&mut pair, sends);
    }
}

/// A second answer would end the next send that has the same request.
fn a_long_synchronous_message_is_answered_once(run: &Run) {
    let mut pair = Pair::new(run);
    for number in 0..30 {
        let early = (number % 3 > 0).then(|| pair.receiver.tag_recv(1, vec![0; 2000]));
        let sent = pair.sender.tag_send_sync(pair.endpoint, 1, pattern(number, 2000));
        let receive = early.unwrap_or_else(|| {
            pair.settle();
            assert!(!pair.sender.is_finished(&sent), "message {number} has no receive");
            pair.receiver.tag_recv(1, vec![0; 2000])
        });
        expect(&mut pair, receive, 1, number, 2000);
        pair.sent(sent).result.unwrap();
    }
    pair.assert_clean();
}

fn heap_messages_of_one_frame_finish_on_return(run: &Run) {
    let mut pair = Pair::new(run);
    pair.retry(|to, endpoint| to.try_tag_send(endpoint, 1, &pattern(1, 16_000))).unwrap();
    let receive = pair.receiver.tag_recv(1, vec![0; 16_000]);
    expect(&mut pair, receive, 1, 1, 16_000);
}

/// The receiver makes progress once for each message that it takes, and the sender is never behind. The answer for
/// a request that `has_deadline` could be behind any of them.
fn probing_holds_back(run: &Run, len: usize, has_deadline: bool) {
    const COUNT: u64 = 1000;
    let mut pair = Pair::new(run);
    let sends: Vec<_> = (0..COUNT).map(|number| send(&mut pair, number, number, len)).collect();
    let (back, mut longest) = (pair.back(), 0);
    let question = pair.receiver.tag_send_sync(back, 0, vec![]);
    if has_deadline {
        pair.receiver.set_deadline(&question, Instant::now() + Duration::from_secs(3600));
    }
    for number in 0..COUNT / 2 {
        pair.wait_for("the next message", |pair| pair.receiver.tag_probe(number));
        pair.step();
        let receive = pair.receiver.tag_recv(number, vec![0; len]);
        expect(&mut pair, receive, number, number, len);
        longest = longest.max(pair.receiver.stats().unexpected_messages);
    }
    assert_eq!(longest > 100, has_deadline, "{longest} messages waited");
    let answer = pair.sender.tag_recv(0, vec![]);
    assert_eq!([pair.sent(answer).result, pair.received(question).result], [Ok(()), Ok(())]);
    // A probe that looks past the backlog is not held up.
    pair.await_unexpected(COUNT - 1);
    for number in COUNT / 2..COUNT {
        let receive = pair.receiver.tag_recv(Selector::ANY, vec![0; len]);
        expect(&mut pair, receive, number, number, len);
    }
    finish_sends(&mut pair, sends);
}
