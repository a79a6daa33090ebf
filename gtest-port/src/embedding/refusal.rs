//! A receiver that refuses a message.

use ucp::{Delivery, ErrorKind};

use super::sides::*;
use crate::harness::{Driven, Run, assert_error, suites};

suites! {
    ucp_refusal_test {
        handler_refuses,
        claimed_message_is_refused,
        refusal_does_not_pass_for_a_failed_connection,
    }
}

fn handler_refuses(run: &Run) {
    let mut sides = Sides::new(run);
    sides
        .far
        .set_am_handler(1, |far, mut message| far.refuse(message.take_rendezvous().unwrap(), ErrorKind::Exhausted));
    for len in SIZES {
        let send = sides.near.am_send_with(sides.forth, 1, b"header", vec![0; len], Delivery::Rendezvous);
        let outcome = sides.near_outcome(send);
        assert_error(outcome.result, ErrorKind::Exhausted, "refused");
        assert_eq!(outcome.buffer.len(), len);
    }
    sides.assert_clean();
}

fn refuse_next(sides: &mut Sides, kind: ErrorKind) {
    let message = sides.wait_for("the message", |sides| sides.far.tag_claim(1));
    sides.far.refuse(message, kind);
}

fn claimed_message_is_refused(run: &Run) {
    let mut sides = Sides::new(run);
    for len in SIZES {
        let send = sides.near.tag_send_sync(sides.forth, 1, vec![0; len]);
        refuse_next(&mut sides, ErrorKind::TooLarge);
        assert_error(sides.near_outcome(send).result, ErrorKind::TooLarge, "refused");
    }
    let finished = sides.send(1, 8);
    sides.finish([finished]);
    refuse_next(&mut sides, ErrorKind::TooLarge);
    sides.assert_clean();
}

fn refusal_does_not_pass_for_a_failed_connection(run: &Run) {
    let mut sides = Sides::new(run);
    let send = sides.send(1, LARGE);
    refuse_next(&mut sides, ErrorKind::PeerFailed);
    assert_error(sides.near_outcome(send).result, ErrorKind::Rejected, "refused");
    sides.assert_clean();
}
