//! RDMA ports as the rails of a connection with failover. `scripts/ci/rails` runs these on the stand-in for libibverbs.

use std::process::Command;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ucp::*;

const LEN: usize = 2 << 20;
const PORTS: [&str; 2] = ["ib", "ib_second"];

fn set_port(device: &str, state: &str) {
    let fabric = std::path::Path::new(&std::env::var_os("SYSFS_PATH").unwrap()).join("stand-in");
    assert!(Command::new(fabric).args(["--tell", device, state]).status().unwrap().success());
}

struct Pair {
    workers: [Worker; 2],
    endpoint: Endpoint,
    counter: Region,
    rounds: u64,
}

impl Pair {
    /// Its connection has both ports up.
    fn new(at_listener: bool) -> Self {
        let chosen =
            [("UCX_TLS", "tcp,verbs"), ("UCX_NET_DEVICES", "lo,ib:1,ib_second:1"), ("RUCX_FAILOVER_STALL", "300ms")];
        let settings = chosen.iter().fold(Settings::default(), |all, (name, value)| all.with(name, value).unwrap());
        let build = |failover| {
            Context::new(settings.clone()).unwrap().worker().failover(failover).wakeup(true).build().unwrap()
        };
        let [mut near, mut far] = [true, false].map(build);
        let endpoint = if at_listener {
            let listener = far.listen(([127, 0, 0, 1], 0).into()).unwrap();
            let endpoint = near.connect_to(listener.local_address(), &[]).unwrap();
            let request = far.wait_until(Some(Duration::from_secs(60)), |_| listener.next_request()).unwrap();
            far.accept(request).unwrap();
            endpoint
        } else {
            near.connect(&far.address()).unwrap()
        };
        let counter = far.context().register(vec![0; 8], Access::all()).unwrap();
        let mut pair = Self { workers: [near, far], endpoint, counter, rounds: 0 };
        pair.work_until(|rails| rails.iter().filter(|rail| rail.state == RailState::Up).count() == 3);
        pair
    }

    fn finish(&mut self, side: usize, mut request: Request) -> Outcome {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            if let Some(outcome) = self.workers[side].test(&mut request) {
                return outcome.into_result().unwrap();
            }
            assert!(Instant::now() < deadline, "no result in time");
            self.workers.iter_mut().for_each(|worker| _ = worker.progress());
            std::thread::yield_now();
        }
    }

    fn rails(&mut self) -> Vec<Rail> {
        self.workers[0].endpoint_info(self.endpoint).unwrap().rails
    }

    /// A long message and an addition, each of which must happen once. Gives the bytes that each rail has sent for them.
    fn round(&mut self, midway: impl FnOnce()) -> Vec<u64> {
        let before = if self.rounds == 0 { Vec::new() } else { self.rails() };
        let data = Vec::from_iter((0..LEN as u64).map(|at| (at % 251 + self.rounds) as u8));
        let [near, far] = &mut self.workers;
        let (send, receive) = (near.tag_send(self.endpoint, 1, data.clone()), far.tag_recv(1, vec![0; LEN]));
        (0..3).for_each(|_| _ = near.progress() + far.progress());
        midway();
        assert!(self.finish(1, receive).buffer.into_vec().unwrap() == data);
        _ = self.finish(0, send);
        let key = self.workers[0].unpack_key(self.endpoint, &self.counter.pack_key()).unwrap();
        let add = self.workers[0].atomic_fetch(self.endpoint, Atomic::add(1u64), &key, 0);
        assert_eq!(self.finish(0, add).value, self.rounds);
        self.rounds += 1;
        assert_eq!(self.counter.word64(0).unwrap().load(Ordering::SeqCst), self.rounds);
        self.rails()
            .iter()
            .zip(before)
            .map(|(now, then)| now.sent.unwrap().saturating_sub(then.sent.unwrap()))
            .collect()
    }

    fn work_until(&mut self, is_met: impl Fn(&[Rail]) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while self.rounds == 0 || !is_met(&self.rails()) {
            self.round(|| {});
            assert!(Instant::now() < deadline, "{:?}", self.rails());
        }
    }

    /// Works until a round uses just these rails. One round may not, since what waits a millisecond for a port goes by TCP.
    fn assert_uses(&mut self, expected: [bool; 3]) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !self.round(|| {}).iter().map(|&sent| sent > LEN as u64 / 4).eq(expected) {
            assert!(Instant::now() < deadline, "{:?}", self.rails());
        }
    }
}

#[test]
#[ignore = "needs the stand-in for libibverbs"]
fn ports_are_striped_then_fail_over_to_each_other_and_to_tcp_and_return() {
    for at_listener in [false, true] {
        let mut pair = Pair::new(at_listener);
        let names: Vec<_> = pair.rails().iter().map(|rail| format!("{} {}", rail.transport, rail.device)).collect();
        assert_eq!(names, ["verbs ib:1", "verbs ib_second:1", "tcp lo"]);
        pair.assert_uses([true, true, false]);
        pair.round(|| set_port(PORTS[0], "down"));
        pair.assert_uses([false, true, false]);
        pair.round(|| set_port(PORTS[1], "down"));
        pair.assert_uses([false, false, true]);
        pair.work_until(|rails| {
            rails.iter().map(|rail| rail.state).eq([RailState::Down, RailState::Down, RailState::Up])
        });
        PORTS.iter().for_each(|port| set_port(port, "up"));
        pair.assert_uses([true, true, false]);
        let close = pair.workers[0].close(pair.endpoint);
        _ = pair.finish(0, close);
    }
}

#[test]
#[ignore = "needs the stand-in for libibverbs"]
fn what_a_failed_port_was_given_comes_by_tcp_with_no_call() {
    let mut pair = Pair::new(false);
    pair.assert_uses([true, true, false]);
    PORTS.iter().for_each(|port| set_port(port, "down"));
    let [near, far] = &mut pair.workers;
    near.try_tag_send(pair.endpoint, 2, "lost at first").unwrap();
    let arrived = far.wait_until(Some(Duration::from_secs(60)), |far| far.tag_probe(2));
    PORTS.iter().for_each(|port| set_port(port, "up"));
    assert_eq!(arrived.unwrap().len, 13);
}
