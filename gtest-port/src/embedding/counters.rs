//! A worker's counters.

use std::io::Read;

use ucp::{Access, Atomic, Memory, Protocol, Traffic};

use super::sides::*;
use crate::harness::{Driven, Run, suites};

suites! {
    ucp_counters_test {
        messages_count_under_their_protocol,
        one_sided_and_stream_traffic,
        queue_depths,
        only_the_transport_in_use_counts,
        setting_prints_them_at_shutdown,
    }
}

fn figures(traffic: Traffic) -> (u64, usize) {
    (traffic.count, traffic.bytes as usize)
}

fn messages_count_under_their_protocol(run: &Run) {
    for len in threshold_sizes(&worker(run)) {
        let mut sides = Sides::unused(worker(&run.with("RUCX_SHM_CMA", "n")), worker(&run.with("RUCX_SHM_CMA", "n")));
        sides.far.set_am_handler(1, |far, mut message| {
            std::mem::forget(message.take_rendezvous().map(|data| far.receive(data, any_size())));
        });
        let sends = [sides.near.am_send(sides.forth, 1, &[], vec![0; len]), sides.send(1, len)];
        sides.expect(1, 1, len);
        sides.finish(sends);
        let chosen = sides.near.endpoint_info(sides.forth).unwrap().protocols.select(Memory::Ordinary, len);
        let (near, far) = (&sides.near.stats().transports[0], &sides.far.stats().transports[0]);
        assert_eq!(near.transport, run.transport);
        for &protocol in Protocol::ALL {
            let expected = if protocol == chosen { (2, 2 * len) } else { (0, 0) };
            assert_eq!(figures(near.sent(protocol)), expected, "{len} bytes, {protocol:?}");
            assert_eq!(figures(far.sent(protocol)), (0, 0));
        }
        assert_eq!([near.received, far.received].map(figures), [(0, 0), (2, 2 * len)]);
    }
}

fn one_sided_and_stream_traffic(run: &Run) {
    let mut sides = Sides::new(run);
    let context = sides.far.context();
    let regions = [context.allocate(LARGE, Access::all()), context.register(vec![0; LARGE], Access::all())];
    for region in &regions {
        let (near, to) = (&mut sides.near, sides.forth);
        let key = near.unpack_key(to, &region.as_ref().unwrap().pack_key()).unwrap();
        let requests = [
            near.put(to, vec![0; 8], &key, 0),
            near.get(to, vec![0; 5], &key, 0),
            near.atomic_post(to, Atomic::add(1u32), &key, 0),
            near.put(to, vec![0; LARGE], &key, 0),
            near.get(to, vec![0; LARGE], &key, 0),
            near.atomic_fetch(to, Atomic::add(1u64), &key, 0),
            near.stream_send(to, vec![0; 100]),
        ];
        sides.finish(requests);
    }
    let stats = &sides.near.stats().transports[0];
    let expected = [(4, 2 * (LARGE + 8)), (4, 2 * (LARGE + 5)), (4, 24), (2, 200)];
    assert_eq!([stats.puts, stats.gets, stats.atomics, stats.streamed].map(figures), expected);
}

fn queue_depths(run: &Run) {
    let mut sides = Sides::dialled(run);
    let receives = [7, 8, 9].map(|tag| sides.far.tag_recv(tag, vec![0; 8]));
    let sends = [sides.send(1, 100), sides.send(2, LARGE)];
    sides.await_arrival(2);
    let stats = sides.far.stats();
    assert_eq!([stats.connections, stats.requests, stats.posted_receives, stats.unexpected_messages], [1, 3, 3, 2]);
    assert_eq!(stats.unexpected_bytes, 100 + ucp::limits::RECORD);
    sides.expect(1, 1, 100);
    sides.expect(2, 2, LARGE);
    sides.finish(sends);
    drop(receives);

    let mut sends: Vec<_> = (0..1000).map(|_| sides.send(1, 4000)).collect();
    let queued = sides.near.stats().queued_sends;
    assert!((900..=1000).contains(&queued), "{queued} are queued");
    for send in sends.drain(900..) {
        sides.near.cancel(&send);
    }
    assert_eq!(sides.near.stats().queued_sends, queued - 100);
    (0..900).for_each(|_| sides.expect(1, 1, 4000));
    sides.finish(sends);
    sides.assert_clean();
    assert_eq!(sides.near.stats().queued_sends, 0);
}

fn only_the_transport_in_use_counts(run: &Run) {
    let mut sides =
        Sides::unused(worker(&run.with("UCX_TLS", &format!("self,shm,tcp,{}", run.transport))), worker(run));
    sides.assert_works();
    let stats = sides.near.stats();
    assert!(stats.transports.len() >= 3);
    for on in stats.transports {
        let expected = if on.transport == run.transport { [(1, 5), (1, 1)] } else { [(0, 0); 2] };
        assert_eq!([on.sent(Protocol::Short), on.received].map(figures), expected, "{}", on.transport);
    }
}

fn setting_prints_them_at_shutdown(run: &Run) {
    let printed = |setting| {
        let mut sides = Sides::unused(worker(&run.with("RUCX_STATS", setting)), worker(run));
        sides.assert_works();
        sides.settle();
        let (counters, (mut reader, writer)) = (sides.near.stats().to_string(), std::io::pipe().unwrap());
        let stderr = rustix::io::dup(std::io::stderr()).unwrap();
        rustix::stdio::dup2_stderr(writer).unwrap();
        drop(sides.near);
        rustix::stdio::dup2_stderr(stderr).unwrap();
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        (text, counters)
    };
    let (text, counters) = printed("1");
    assert!(text.ends_with(&counters) && counters.contains(&format!("{:<5} sent short", run.transport)), "{text}");
    assert_eq!(printed("0").0, "");
}
