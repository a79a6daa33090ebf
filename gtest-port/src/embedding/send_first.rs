//! Programs that send before they receive.

use ucp::limits;

use super::sides::*;
use crate::harness::{Driven, Run, assert_bytes, pattern, suites};

suites! {
    ucp_send_first_test {
        stream_is_buffered_past_its_window,
        stream_is_buffered_only_up_to_the_budget,
        #[on(REAL)] threshold_of_inf_lifts_the_default_budget,
    }
}

fn stream_is_buffered_past_its_window(run: &Run) {
    let (mut sides, data) = (Sides::new(run), pattern(1, 4 * limits::STREAM_WINDOW));
    let send = sides.near.stream_send(sides.forth, data.clone());
    sides.finish([send]);
    let read = sides.far.stream_recv_exact(sides.back, vec![0; data.len()]);
    assert_bytes(&bytes(sides.far_outcome(read)), &data, "the stream");
    sides.assert_clean();
}

fn stream_is_buffered_only_up_to_the_budget(run: &Run) {
    const BUDGET: usize = 3 << 20;
    let (mut sides, data) = (Sides::new(&run.with("RUCX_UNEXPECTED_BUDGET", "3M")), pattern(1, 3 * BUDGET));
    let send = sides.near.stream_send(sides.forth, data.clone());
    sides.until("the budget to be used", |sides| sides.far.stats().unexpected_bytes > BUDGET / 2);
    sides.settle();
    assert!(!sides.near.is_finished(&send) && sides.far.stats().unexpected_bytes <= BUDGET, "{}", sides.far.stats());
    let read = sides.far.stream_recv_exact(sides.back, vec![0; data.len()]);
    assert_bytes(&bytes(sides.far_outcome(read)), &data, "the stream");
    sides.finish([send]);
    sides.assert_clean();
}

fn threshold_of_inf_lifts_the_default_budget(run: &Run) {
    const LEN: usize = 8 << 20;
    let run = run.with("UCX_RNDV_THRESH", "inf");
    let (mut sides, count) = (Sides::new(&run), run.settings().unexpected_budget() / LEN + 2);
    let data: std::sync::Arc<[u8]> = pattern(1, LEN).into();
    for _ in 0..count {
        let send = sides.near.tag_send(sides.forth, 1, data.clone());
        sides.finish([send]);
    }
    for _ in 0..count {
        let receive = sides.far.tag_recv(1, any_size());
        assert_bytes(&bytes(sides.far_outcome(receive)), &data, "a message");
    }
    sides.assert_clean();
}
