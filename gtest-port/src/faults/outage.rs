//! `RUCX_TCP_TIMEOUT`, in a network of the case's own whose firewall drops every packet.

use std::time::{Duration, Instant};

use ucp::{Delivery, ErrorKind, Request, Selector};

use super::host::*;
use super::traffic::*;
use crate::harness::{Driven, Run, assert_error, suites};

suites! {
    #[on(TCP)] fault_outage_test {
        silent_host_fails_and_busy_one_does_not,
        short_outage_loses_nothing,
        connecting_into_silence_ends,
        client_returns_before_the_server_has_given_it_up,
    }
}

fn within(run: &Run, timeout: Duration) -> Run {
    own_network(run);
    run.with("RUCX_TCP_TIMEOUT", &format!("{}s", timeout.as_secs()))
}

/// Sends more than the sockets hold, to a side that does not read.
fn fill(sides: &mut Sides) -> Request {
    sides.far.set_am_handler(1, |_, _| {});
    sides.near.am_send_with(sides.forth, 1, &[], vec![0; 64 << 20], Delivery::Eager)
}

/// Drives only the near sides, none of whose peers may be given up.
fn pass_time(pairs: &mut [Sides], time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        for sides in &mut *pairs {
            while sides.near.progress() > 0 {}
            assert_eq!(sides.near.next_ended(), None);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Three connections: one idle, one whose peer has long stopped reading, and one that sends into the silence.
fn silent_host_fails_and_busy_one_does_not(run: &Run) {
    let timeout = Duration::from_secs(run.size(1, 8));
    let run = within(run, timeout);
    let mut pairs = [Sides::new(&run), Sides::new(&run), Sides::at_listener(&run)];
    let waiting = pairs[0].near.tag_recv(Selector::ANY.sent_by(pairs[0].forth), vec![0; 8]);
    let stuck = fill(&mut pairs[1]);
    pass_time(&mut pairs, timeout * 7 / 4);
    assert!(!pairs[1].near.is_finished(&stuck), "the socket never filled");
    pairs[2].assert_works();

    firewall(&run, "drop");
    let (cut, lost) = (Instant::now(), pairs[2].send(1, LARGE));
    for (sides, request) in pairs.iter_mut().zip([waiting, stuck, lost]) {
        assert_error(alone(&mut sides.near, request).result, ErrorKind::PeerFailed, "RUCX_TCP_TIMEOUT");
    }
    // Older kernels cannot be told to keep probing a closed window, and the full size shows that.
    let is_prompt = std::fs::exists("/proc/sys/net/ipv4/tcp_rto_max_ms").unwrap();
    let allowed = if is_prompt { run.size(20 * timeout, 2 * timeout) } else { Duration::from_secs(60) };
    assert!(cut.elapsed() < allowed, "it took {:?}", cut.elapsed());
}

fn short_outage_loses_nothing(run: &Run) {
    let run = within(run, Duration::from_secs(30));
    let mut pairs = [Sides::new(&run), Sides::new(&run), Sides::at_listener(&run)];
    let stuck = fill(&mut pairs[1]);
    pairs[1].near.settle();
    firewall(&run, "drop");
    let sends: Vec<_> = (0..).zip(SIZES).map(|(tag, len)| pairs[2].send(tag, len)).collect();
    pass_time(&mut pairs, Duration::from_millis(run.size(300, 10_000)));
    pairs[2].far.settle();
    assert!(pairs[2].far.tag_probe(Selector::ANY).is_none(), "the firewall let a message through");
    firewall(&run, "accept");
    (0..).zip(SIZES).for_each(|(tag, len)| pairs[2].expect(Selector::ANY, tag, len));
    pairs[2].finish(sends);
    pairs[1].finish([stuck]);
    pairs.iter_mut().for_each(Sides::assert_clean);
}

/// The server still holds the old connection, and its endpoint, when the new one comes.
fn client_returns_before_the_server_has_given_it_up(run: &Run) {
    let impatient = within(run, Duration::from_secs(1));
    let mut sides = Sides::unused(worker(&impatient), worker(&impatient.with("RUCX_TCP_TIMEOUT", "600s")));
    sides.assert_works();
    firewall(run, "drop");
    let lost = sides.near.tag_send_sync(sides.forth, 1, vec![0; 8]);
    assert_error(alone(&mut sides.near, lost).result, ErrorKind::PeerFailed, "");
    sides.near.abort(sides.forth).unwrap();
    firewall(run, "accept");
    sides.forth = sides.near.connect(&sides.far.address()).unwrap();
    let question = sides.send(2, 8);
    sides.back = sides.await_arrival(2).source;
    sides.finish([question]);
    sides.assert_works();
}

fn connecting_into_silence_ends(run: &Run) {
    let run = within(run, Duration::from_secs(1));
    let mut sides = Sides::unused(worker(&run), worker(&run));
    firewall(&run, "drop");
    assert_error(ask(&mut sides.near, sides.forth, LARGE), ErrorKind::Unreachable, "no answer within 1s");
}
