//! Striping without failover. These need a machine with two ports.

mod stand_in;

use std::sync::mpsc;

use super::*;

fn settings(ports: &str) -> Settings {
    Settings::default().with("UCX_TLS", "verbs").unwrap().with("UCX_NET_DEVICES", &format!("lo,{ports}")).unwrap()
}

/// The settings for the first `count` ports of this machine.
fn first_ports(count: usize) -> Settings {
    let domain = uct::MemoryDomain::new(Settings::default().with("UCX_TLS", "verbs").unwrap()).unwrap();
    settings(&Vec::from_iter(domain.devices().unwrap().into_iter().map(|device| device.name))[..count].join(","))
}

fn alone(worker: &mut Worker, request: Request) -> Outcome {
    worker.set_deadline(&request, Instant::now() + Duration::from_secs(60));
    worker.wait(request).into_result().unwrap()
}

/// A pair whose receiver has a region of zeros.
struct Hosts {
    pair: Pair,
    back: Endpoint,
    target: Region,
    key: RemoteKey,
}

impl Hosts {
    fn new(settings: [Settings; 2]) -> Self {
        let [mut sender, receiver] =
            settings.map(|settings| Context::new(settings).unwrap().worker().wakeup(true).build().unwrap());
        let target = receiver.context().register(vec![0; 2 * LEN], Access::all()).unwrap();
        let endpoint = sender.connect(&receiver.address()).unwrap();
        let key = sender.unpack_key(endpoint, &target.pack_key()).unwrap();
        let mut pair = Pair { sender, receiver, endpoint };
        let send = pair.send(8);
        let back = pair.until(|pair| pair.receiver.tag_probe(1)).source;
        pair.receive(send, vec![0; 8]).result.unwrap();
        Self { pair, back, target, key }
    }

    /// Both sides have `count` rails up.
    fn wide(settings: [Settings; 2], count: usize) -> Self {
        let mut hosts = Self::new(settings);
        hosts.message();
        hosts.message_back();
        let (forth, back) = (hosts.pair.endpoint, hosts.back);
        let is_wide = |worker: &mut Worker, endpoint| {
            worker.endpoint_info(endpoint).unwrap().rails.iter().filter(|rail| rail.state == RailState::Up).count()
                == count
        };
        hosts.pair.until(|pair| (is_wide(&mut pair.sender, forth) && is_wide(&mut pair.receiver, back)).then_some(()));
        hosts
    }

    fn rails(&mut self) -> [Vec<Rail>; 2] {
        let Pair { sender, receiver, endpoint } = &mut self.pair;
        [sender.endpoint_info(*endpoint), receiver.endpoint_info(self.back)].map(|info| info.unwrap().rails)
    }

    /// The count of rails that move an eighth of `LEN` or more while `transfer` runs. Only the side that asks counts them.
    fn rails_used(&mut self, transfer: impl FnOnce(&mut Self)) -> usize {
        let counts = |hosts: &mut Self| {
            hosts.rails().concat().into_iter().map(|rail| rail.sent.unwrap() + rail.received.unwrap())
        };
        let before = counts(self);
        transfer(self);
        counts(self).zip(before).filter(|&(after, before)| after - before >= LEN as u64 / 8).count()
    }

    fn message(&mut self) {
        let send = self.pair.send(LEN);
        assert!(
            self.pair.receive(send, vec![0; LEN]).into_result().unwrap().buffer.into_vec().unwrap() == pattern(LEN)
        );
    }

    fn message_back(&mut self) {
        let mut send = self.pair.receiver.tag_send(self.back, 2, pattern(LEN));
        let mut receive = self.pair.sender.tag_recv(2, vec![0; LEN]);
        assert!(self.pair.until(|pair| pair.sender.test(&mut receive)).buffer.into_vec().unwrap() == pattern(LEN));
        self.pair.until(|pair| pair.receiver.test(&mut send)).result.unwrap();
    }

    /// Two messages from the second half of a region, for which the sender makes no call after its posts.
    fn lent_messages(&mut self) {
        let (Pair { sender, receiver, endpoint }, source) = (&mut self.pair, &self.target);
        let source = region(sender.context(), source.len());
        for send in [(); 2].map(|()| sender.tag_send(*endpoint, 1, source.span(LEN..).unwrap())).map(|send| {
            let receive = receiver.tag_recv(1, vec![0; LEN]);
            assert!(alone(receiver, receive).buffer.into_vec().unwrap() == pattern(2 * LEN)[LEN..]);
            send
        }) {
            _ = alone(sender, send);
        }
    }

    /// The target makes no call for this, nor for `get`.
    fn put(&mut self) {
        let Pair { sender, endpoint, .. } = &mut self.pair;
        self.target.write(0, &vec![0; 2 * LEN]).unwrap();
        for request in [sender.put(*endpoint, pattern(LEN), &self.key, 3), sender.flush(*endpoint)] {
            _ = alone(sender, request);
        }
        assert!(bytes(&self.target) == [&[0; 3][..], &pattern(LEN), &[0; LEN - 3]].concat());
    }

    fn get(&mut self) {
        self.target.write(0, &pattern(2 * LEN)).unwrap();
        let get = self.pair.sender.get(self.pair.endpoint, vec![0; LEN], &self.key, 5);
        assert!(alone(&mut self.pair.sender, get).buffer.into_vec().unwrap() == pattern(LEN + 5)[5..]);
    }

    /// Starts a batch of more blocks than a queue holds. The channel gets the blocks as its notification finds them.
    fn begin_batch(&mut self) -> (Request, mpsc::Receiver<Vec<u8>>) {
        let (target, mut batch, (tell, told)) = (self.target.clone(), Batch::new(), mpsc::channel());
        target.write(0, &vec![0; 2 * LEN]).unwrap();
        let blocks = move || bytes(&target).chunks(4096).step_by(2).flatten().copied().collect();
        self.pair.receiver.set_am_handler(1, move |_, _| tell.send(blocks()).unwrap());
        batch.push_strided(0, 0, 4096, LEN / 4096, 4096, 8192).notify(1, &[]);
        (self.pair.sender.put_batch(self.pair.endpoint, pattern(LEN), &self.key, batch), told)
    }

    fn batch(&mut self) {
        let (put, told) = self.begin_batch();
        assert!(self.pair.until(|_| told.try_recv().ok()) == pattern(LEN));
        _ = alone(&mut self.pair.sender, put);
    }
}

const TRANSFERS: [fn(&mut Hosts); 6] =
    [Hosts::message, Hosts::message_back, Hosts::lent_messages, Hosts::put, Hosts::get, Hosts::batch];

#[test]
#[ignore = "needs two verbs ports"]
fn long_transfers_take_as_many_rails_as_their_setting_allows() {
    for (messages, one_sided) in [(2, 2), (1, 2), (2, 1)] {
        let limits = [("UCX_MAX_RNDV_RAILS", messages), ("UCX_MAX_RMA_RAILS", one_sided)];
        let settings =
            limits.iter().fold(first_ports(2), |all, (name, limit)| all.with(name, &limit.to_string()).unwrap());
        let mut hosts =
            if messages == 2 { Hosts::wide([settings.clone(), settings], 2) } else { widened_by_a_put(settings) };
        let used = TRANSFERS.map(|transfer| hosts.rails_used(transfer));
        assert_eq!(used, [[messages; 3], [one_sided; 3]].as_flattened());
        let close = hosts.pair.sender.close(hosts.pair.endpoint);
        _ = alone(&mut hosts.pair.sender, close);
    }
}

/// The receiver makes no call once they are connected.
fn widened_by_a_put(settings: Settings) -> Hosts {
    let mut hosts = Hosts::new([settings.clone(), settings]);
    let is_up = |worker: &mut Worker, endpoint| worker.endpoint_info(endpoint).unwrap().rails[1].state == RailState::Up;
    hosts.put();
    let Pair { sender, endpoint, .. } = &mut hosts.pair;
    sender.wait_until(Some(Duration::from_secs(60)), |worker| is_up(worker, *endpoint).then_some(())).unwrap();
    hosts
}

#[test]
#[ignore = "needs two verbs ports"]
fn short_transfers_dial_no_rail_and_atomics_stay_with_the_device() {
    let mut hosts = Hosts::new([2; 2].map(first_ports));
    let Pair { sender, endpoint, .. } = &mut hosts.pair;
    for round in 0..20 {
        let put = sender.put(*endpoint, pattern(100_000), &hosts.key, 8);
        let add = sender.atomic_fetch(*endpoint, Atomic::add(1u64), &hosts.key, 0);
        assert_eq!([put, add].map(|request| alone(sender, request).value), [0, round]);
    }
    let states = hosts.rails().map(|rails| Vec::from_iter(rails.iter().map(|rail| rail.state)));
    assert_eq!(states, [[RailState::Up, RailState::Idle]; 2]);
}

#[test]
#[ignore = "needs two verbs ports"]
fn a_peer_with_one_port_costs_no_further_registration() {
    let one_rail = first_ports(2).with("UCX_MAX_RNDV_RAILS", "1").unwrap().with("UCX_MAX_RMA_RAILS", "1").unwrap();
    for narrow in [first_ports(1), one_rail] {
        let mut hosts = Hosts::new([first_ports(2), narrow]);
        hosts.put();
        let forth = hosts.pair.endpoint;
        hosts.pair.until(|pair| (pair.sender.endpoint_info(forth).unwrap().rails.len() == 1).then_some(()));
        assert_eq!(TRANSFERS.map(|transfer| hosts.rails_used(transfer)), [1; 6]);
        let before = hosts.pair.counters()[0].registrations;
        hosts.message();
        hosts.message_back();
        assert_eq!(hosts.pair.counters()[0].registrations - before, 2);
    }
}

#[test]
#[ignore = "needs two verbs ports"]
fn blocks_that_overlap_keep_to_one_rail_and_so_to_their_order() {
    let (mut hosts, mut batch) = (Hosts::wide([2; 2].map(first_ports), 2), Batch::new());
    batch.push(0, 0, LEN / 2).push(LEN / 2, 1, LEN / 2);
    let used = hosts.rails_used(|Hosts { pair: Pair { sender, endpoint, .. }, key, .. }| {
        let put = sender.put_batch(*endpoint, pattern(LEN), key, batch);
        _ = alone(sender, put);
    });
    assert!(used == 1 && bytes(&hosts.target)[1..=LEN / 2] == pattern(LEN)[LEN / 2..]);
}

#[test]
#[ignore = "needs two verbs ports"]
fn a_revoked_region_is_closed_on_every_rail() {
    let mut hosts = Hosts::wide([2; 2].map(first_ports), 2);
    hosts.target.revoke();
    let mut put = hosts.pair.sender.put(hosts.pair.endpoint, pattern(LEN), &hosts.key, 0);
    assert_eq!(hosts.pair.until(|pair| pair.sender.test(&mut put)).result.unwrap_err().kind(), ErrorKind::InvalidKey);
    assert!(bytes(&hosts.target) == vec![0; 2 * LEN]);
}
