//! Order and failures, with a port that holds its slices up for as long as it is down.

use super::*;

const SECOND: &str = "ib_second";

fn tell(device: &str, what: &str) {
    let fabric = std::path::Path::new(&std::env::var_os("SYSFS_PATH").unwrap()).join("stand-in");
    assert!(std::process::Command::new(fabric).args(["--tell", device, what]).status().unwrap().success());
}

/// A port that is down until the drop.
struct Outage(&'static str);

impl Outage {
    fn of(device: &'static str) -> Self {
        tell(device, "down");
        Self(device)
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        tell(self.0, "up");
    }
}

fn hosts() -> Hosts {
    Hosts::wide(["ib:1,ib_second:1"; 2].map(settings), 2)
}

impl Hosts {
    /// Lets all happen that can. The stand-in answers a command when it has dealt with the requests before it.
    fn settle(&mut self) {
        for _ in 0..10 {
            (0..10).for_each(|_| _ = self.pair.sender.progress() + self.pair.receiver.progress());
            tell("ib_far", "up");
        }
    }

    /// Whether each half of a transfer of the pattern is in the target.
    fn halves(&self) -> [bool; 2] {
        [0..LEN / 2, LEN / 2..LEN].map(|half| bytes(&self.target)[half.clone()] == pattern(LEN)[half])
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn nothing_passes_the_slices_of_a_put() {
    const WORD: u64 = LEN as u64;
    let followers: [fn(&mut Worker, Endpoint, &RemoteKey) -> Request; 6] = [
        |sender, to, _| sender.flush(to),
        |sender, to, key| sender.fence(to).map(|()| sender.put(to, vec![1], key, WORD)).unwrap(),
        |sender, to, key| sender.put(to, vec![1; LEN], key, WORD),
        |sender, to, key| sender.atomic_fetch(to, Atomic::add(1u64), key, WORD),
        |sender, to, key| sender.atomic_fetch(to, Atomic::add(1u32), key, WORD),
        |sender, to, _| sender.tag_send(to, 9, vec![1]),
    ];
    for (nth, follow) in followers.into_iter().enumerate() {
        let (mut hosts, outage) = (hosts(), Outage::of(SECOND));
        let Pair { sender, endpoint, .. } = &mut hosts.pair;
        let mut requests = [sender.put(*endpoint, pattern(LEN), &hosts.key, 0), follow(sender, *endpoint, &hosts.key)];
        hosts.settle();
        assert_eq!((hosts.halves(), bytes(&hosts.target)[LEN]), ([true, false], 0), "{nth}");
        assert!(requests.iter_mut().all(|request| hosts.pair.sender.test(request).is_none()), "{nth}");
        assert!(hosts.pair.receiver.tag_probe(9).is_none());
        drop(outage);
        requests.iter_mut().for_each(|request| hosts.pair.until(|pair| pair.sender.test(request)).result.unwrap());
        assert_eq!(hosts.halves(), [true; 2]);
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn a_notification_waits_for_every_slice() {
    let (mut hosts, outage) = (hosts(), Outage::of(SECOND));
    let (_put, told) = hosts.begin_batch();
    hosts.settle();
    assert!(told.try_recv().is_err());
    drop(outage);
    assert!(hosts.pair.until(|_| told.try_recv().ok()) == pattern(LEN));
}

#[test]
#[ignore = "needs the stand-in"]
fn slices_pass_no_earlier_put() {
    let (mut hosts, outage) = (hosts(), Outage::of("ib"));
    let Pair { sender, endpoint, .. } = &mut hosts.pair;
    sender.try_put(*endpoint, &[255], &hosts.key, LEN as u64 - 1).unwrap();
    let put = sender.put(*endpoint, pattern(LEN), &hosts.key, 0);
    hosts.settle();
    assert_eq!(hosts.halves(), [false; 2]);
    drop(outage);
    assert_eq!(hosts.rails_used(|hosts| drop(alone(&mut hosts.pair.sender, put))), 2);
    assert_eq!(hosts.halves(), [true; 2]);
}

#[test]
#[ignore = "needs the stand-in"]
fn frames_pass_the_read_of_a_message_until_it_is_abandoned() {
    let (mut hosts, outage) = (hosts(), Outage::of(SECOND));
    let (mut send, receive) = (hosts.pair.send(LEN), hosts.pair.receiver.tag_recv(1, vec![0; LEN]));
    hosts.settle();
    hosts.pair.receiver.try_tag_send(hosts.back, 9, &[]).unwrap();
    hosts.pair.until(|pair| pair.sender.tag_probe(9));
    drop(receive);
    hosts.settle();
    // It is too short to be striped. Its answer would have the sender close the memory that the slices still read.
    let mut short = hosts.pair.receiver.tag_recv(1, vec![0; 8]);
    hosts.settle();
    assert!(hosts.pair.sender.test(&mut send).is_none());
    drop(outage);
    assert_eq!(hosts.pair.until(|pair| pair.receiver.test(&mut short)).buffer.into_vec().unwrap(), pattern(8));
    hosts.pair.until(|pair| pair.sender.test(&mut send)).result.unwrap();
    hosts.message();
}

#[test]
#[ignore = "needs the stand-in"]
fn a_buffer_that_has_come_back_is_touched_by_no_rail() {
    for is_lent in [true, false] {
        let (mut hosts, outage) = (hosts(), Outage::of(SECOND));
        let (Pair { sender, receiver, endpoint }, target) = (&mut hosts.pair, hosts.target.span(..LEN).unwrap());
        let source = region(sender.context(), LEN);
        let (mut request, _receive) = match is_lent {
            true => (sender.tag_send(*endpoint, 1, source.span(..).unwrap()), Some(receiver.tag_recv(1, target))),
            false => (sender.put(*endpoint, source.span(..).unwrap(), &hosts.key, 0), None),
        };
        hosts.settle();
        assert_eq!(hosts.halves(), [true, false]);
        let Pair { sender, endpoint, .. } = &mut hosts.pair;
        if is_lent {
            sender.set_deadline(&request, Instant::now());
        } else {
            sender.abort(*endpoint).unwrap();
        }
        // The receiver makes no call, so its side stays as it is.
        assert!(
            sender
                .wait_until(Some(Duration::from_secs(60)), |sender| sender.test(&mut request))
                .unwrap()
                .result
                .is_err()
        );
        drop(outage);
        // The stand-in tries what is held up again when a later request is.
        let (mut later, outage) = (self::hosts(), Outage::of(SECOND));
        let put = later.pair.sender.put(later.pair.endpoint, pattern(LEN), &later.key, 0);
        later.settle();
        drop(outage);
        _ = alone(&mut later.pair.sender, put);
        assert_eq!(hosts.halves(), [true, false]);
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn each_port_finds_the_one_that_it_reaches() {
    // Both further ports try `ib_brittle` first. One is on another wire, which only its probe shows, and one of another kind.
    let with = |ports| settings(ports).with("UCX_MAX_RMA_RAILS", "4").unwrap();
    let mut hosts = Hosts::new(["ib:1,ib_far:1,roce:1", "ib:1,ib_brittle:1,ib_far:1,roce:1"].map(with));
    hosts.put();
    let forth = hosts.pair.endpoint;
    hosts.pair.until(|pair| (pair.sender.endpoint_info(forth).unwrap().rails[2].state == RailState::Up).then_some(()));
    assert_eq!(hosts.rails_used(Hosts::put), 3);
}

#[test]
#[ignore = "needs the stand-in"]
fn a_further_device_that_dies_fails_only_endpoints_that_have_slices_on_it() {
    let [mut idle, mut busy] = [(); 2].map(|()| Hosts::wide(["ib:1,ib_doomed:1"; 2].map(settings), 2));
    tell("ib_doomed", "down");
    let mut put = busy.pair.sender.put(busy.pair.endpoint, pattern(LEN), &busy.key, 0);
    busy.settle();
    tell("ib_doomed", "die");
    let error = busy.pair.until(|pair| pair.sender.test(&mut put)).result.unwrap_err();
    assert!(error.kind() == ErrorKind::PeerFailed && error.cause().contains("device failure"), "{error}");
    let forth = idle.pair.endpoint;
    idle.pair.until(|pair| (pair.sender.endpoint_info(forth).unwrap().rails[1].state == RailState::Down).then_some(()));
    assert_eq!(idle.rails_used(Hosts::put), 1);
}

#[test]
#[ignore = "needs the stand-in"]
fn the_fastest_port_comes_first_and_a_much_slower_one_is_no_rail() {
    let mut hosts = Hosts::new(["ib_slow:1,ib_second:1"; 2].map(settings));
    assert_eq!(Vec::from_iter(hosts.rails().concat().into_iter().map(|rail| rail.device)), ["ib_second:1"; 2]);
}
