//! Puts, gets, batches and messages on the memory of regions.

use super::*;

/// A connected pair, and a region of the sender's.
fn with_source(access: Access) -> (Pair, Region) {
    let mut pair = Pair::new();
    pair.key(&region(pair.receiver.context(), 8));
    let source = pair.sender.context().register(pattern(LEN), access).unwrap();
    (pair, source)
}

fn alone(worker: &mut Worker, request: Request) -> Outcome {
    worker.set_deadline(&request, Instant::now() + Duration::from_secs(60));
    worker.wait(request)
}

impl Pair {
    /// Sends all of a region, until the receiver knows of the message. The sender makes no call after its post.
    fn announce(&mut self, source: &Region) -> (Request, Endpoint) {
        let send = self.sender.tag_send(self.endpoint, 1, source.span(..).unwrap());
        let found = self.receiver.wait_until(Some(Duration::from_secs(60)), |worker| worker.tag_probe(1));
        (send, found.unwrap().source)
    }

    /// Posts a receive, and waits until its device has claimed the loan. Its read has not begun.
    fn claim(&mut self, back: Endpoint) -> Request {
        let receive = self.receiver.tag_recv(1, vec![0; LEN]);
        self.receiver.try_tag_send(back, 2, &[]).unwrap();
        let marker = self.sender.tag_recv(2, Vec::new());
        alone(&mut self.sender, marker).result.unwrap();
        receive
    }
}

#[test]
#[ignore = "needs a verbs device"]
#[allow(unsafe_code)]
fn batches_and_plain_buffers_within_regions_are_not_copied() {
    let mut pair = Pair::new();
    let targets = [(); 2].map(|()| pair.receiver.context().allocate(LEN, Access::all()).unwrap());
    let (keys, to) = (targets.each_ref().map(|target| pair.key(target)), pair.endpoint);
    let (source, sink) =
        (region(pair.sender.context(), LEN), pair.sender.context().allocate(LEN, Access::empty()).unwrap());
    let halves = |region: &Region| {
        // SAFETY: the region outlasts the operations. This is what the C library makes of a buffer, with a `memh` or not.
        let raw = unsafe { Buffer::from_raw(region.view().as_ptr().add(LEN / 2), LEN / 2) };
        Buffer::parts(vec![region.span(..LEN / 2).unwrap().into(), raw])
    };
    // More blocks than a send queue holds, an empty one, and one that spans both parts.
    let mut batch = Batch::new();
    batch.push_strided(0, 1, 100, 300, 200, 300).push(LEN, 0, 0).region(&keys[1]).push(LEN / 4, 5, LEN / 2);
    let before = pair.counters()[0];
    let put = pair.sender.put_batch(to, halves(&source), &keys[0], batch.clone());
    alone(&mut pair.sender, put).result.unwrap();
    let get = pair.sender.get_batch(to, halves(&sink), &keys[0], batch);
    alone(&mut pair.sender, get).result.unwrap();

    let (data, mut expected) = (pattern(LEN), vec![0; LEN]);
    for range in (0..300).map(|nth| nth * 200..nth * 200 + 100).chain(std::iter::once(LEN / 4..LEN / 4 * 3)) {
        expected[range.clone()].copy_from_slice(&data[range]);
    }
    assert!(bytes(&sink) == expected && bytes(&targets[1])[5..][..LEN / 2] == data[LEN / 4..][..LEN / 2]);
    assert_eq!(bytes(&targets[0])[301..401], data[200..300]);
    let after = pair.counters()[0];
    assert_eq!((after.writes - before.writes, after.copied - before.copied), (302, 0));
    assert_eq!(after.registrations - before.registrations, 2);
}

#[test]
#[ignore = "needs a verbs device"]
fn a_message_from_a_region_needs_nothing_more_of_its_sender() {
    let (mut pair, source) = with_source(Access::READ);
    // The destination is registered, filled through bounce buffers, and too short.
    for (offset, len, room) in [(0, LEN, LEN), (3, 50_001, 50_001), (1, 50_000, 9)] {
        let send = pair.sender.tag_send(pair.endpoint, 1, source.span(offset..offset + len).unwrap());
        let receive = pair.receiver.tag_recv(1, vec![0; room]);
        let outcome = alone(&mut pair.receiver, receive);
        assert_eq!(outcome.result.map_err(|error| error.kind()).err(), (room < len).then_some(ErrorKind::Truncated));
        assert!(outcome.buffer.into_vec().unwrap() == pattern(LEN)[offset..][..room]);
        alone(&mut pair.sender, send).result.unwrap();
    }
    let (send, _) = pair.announce(&source);
    let parts = pair.receive(send, Buffer::parts(vec![vec![0; LEN].into()])).into_result().unwrap().buffer;
    assert!(parts.into_parts().unwrap().remove(0).into_vec().unwrap() == pattern(LEN));
}

#[test]
#[ignore = "needs a verbs device"]
fn only_a_live_region_that_grants_reading_is_lent_and_revoking_spares_its_sends() {
    for (access, is_revoked, claims) in [(Access::READ, false, 1), (Access::WRITE, false, 0), (Access::READ, true, 0)] {
        let (mut pair, source) = with_source(access);
        if is_revoked {
            source.revoke();
        }
        let (send, _) = pair.announce(&source);
        source.revoke();
        assert!(pair.receive(send, vec![0; LEN]).into_result().unwrap().buffer.into_vec().unwrap() == pattern(LEN));
        assert_eq!(pair.counters()[1].atomics, claims);
    }
}

#[test]
#[ignore = "needs a verbs device"]
fn a_lent_send_can_be_cancelled_and_its_region_freed_until_it_is_claimed() {
    let (mut pair, source) = with_source(Access::READ);
    let (send, back) = pair.announce(&source);
    // With no room left for word of the cancellation, only the failed claim keeps the receiver from reading.
    while pair.sender.try_tag_send(pair.endpoint, 3, &[]).is_ok() {}
    assert_eq!(pair.sender.cancel(&send), Cancel::Cancelled);
    drop((pair.sender.wait(send), source));
    let mut receive = pair.receiver.tag_recv(1, vec![0; LEN]);
    let other = region(pair.sender.context(), 8);
    let key = pair.receiver.unpack_key(back, &other.pack_key()).unwrap();
    // The first follows the claim, and the second any read.
    (0..2).for_each(|_| pair.receiver.get_blocking(back, &mut [0; 8], &key, 0).unwrap());
    // The next loan has the same word.
    let source = region(pair.sender.context(), LEN - 1);
    let send = pair.sender.tag_send(pair.endpoint, 1, source.span(..).unwrap());
    assert_eq!(pair.until(|pair| pair.receiver.test(&mut receive)).into_result().unwrap().len, LEN - 1);
    alone(&mut pair.sender, send).result.unwrap();

    let source = region(pair.sender.context(), LEN);
    let (send, back) = pair.announce(&source);
    drop(pair.claim(back));
    assert_eq!(pair.sender.cancel(&send), Cancel::TooLate);
    assert!(pair.receive(send, vec![0; LEN]).into_result().unwrap().buffer.into_vec().unwrap() == pattern(LEN));
}

#[test]
#[ignore = "needs a verbs device"]
fn a_lent_buffer_that_has_come_back_is_never_read() {
    for ending in ["deadline", "abort", "drop"] {
        let (mut pair, source) = with_source(Access::READ);
        let (send, back) = pair.announce(&source);
        let receive = pair.claim(back);
        let Pair { mut sender, mut receiver, endpoint } = pair;
        match ending {
            "deadline" => {
                sender.set_deadline(&send, Instant::now());
                assert_eq!(sender.wait(send).result.unwrap_err().kind(), ErrorKind::TimedOut);
                let ended = sender.wait_until(Some(Duration::from_secs(60)), |worker| worker.next_ended());
                assert_eq!(ended.unwrap().1.kind(), ErrorKind::PeerFailed);
            }
            "abort" => sender.abort(endpoint).unwrap(),
            _ => drop(sender),
        }
        source.write(0, &vec![0xFF; LEN]).unwrap();
        // A receive whose message is withdrawn waits for another.
        receiver.set_deadline(&receive, Instant::now() + Duration::from_millis(200));
        let outcome = receiver.wait(receive);
        assert!(outcome.result.is_err() && !outcome.buffer.into_vec().unwrap().contains(&0xFF), "{ending}");
    }
}
