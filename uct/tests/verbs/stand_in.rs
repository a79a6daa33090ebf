//! What adapters demand and Soft-RoCE forgives. `scripts/ci/verbs-stand-in` runs these on all the stand-in's devices.

use std::io::{Read, Write};
use std::process::Command;

use uct::raw::RawOperations;
use uct::*;

use crate::peer::*;

/// A peer on a device, with settings such as `SL=5`.
fn on(device: &str, choices: &str) -> Peer {
    let mut settings = Settings::default().with("UCX_NET_DEVICES", &format!("lo,{device}:1")).unwrap();
    settings.set("RUCX_TCP_TIMEOUT", "2s").unwrap();
    for (name, value) in choices.split_whitespace().map(|choice| choice.split_once('=').unwrap()) {
        settings.set(&format!("UCX_IB_{name}"), value).unwrap();
    }
    Peer::new(&MemoryDomain::new(settings).unwrap(), Transport::Verbs)
}

fn tell(device: &str, what: &str) {
    let fabric = std::path::Path::new(&std::env::var_os("SYSFS_PATH").unwrap()).join("stand-in");
    assert!(Command::new(fabric).args(["--tell", device, what]).status().unwrap().success());
}

/// Has the stand-in write a line to this file for each such event.
fn record(name: &str) -> (std::fs::File, impl Fn() -> String) {
    let path = std::path::Path::new(&std::env::var_os("SYSFS_PATH").unwrap()).join(name);
    (std::fs::File::create(&path).unwrap(), move || std::fs::read_to_string(&path).unwrap())
}

/// Sends a message on a new endpoint. The callee hears of no endpoint that does not work.
fn reach(caller: &mut Peer, callee: &mut Peer) -> Result<Endpoint> {
    let endpoint = caller.interface.connect(&callee.interface.address(), &[])?;
    callee.accepted.clear();
    caller.interface.am_zcopy(endpoint, 1, &[], "hello", None)?;
    let mut outcome = None;
    until(|| {
        _ = caller.progress() + callee.progress();
        outcome = caller.ended.remove(&endpoint).map(Err).or(callee.messages.pop().map(|_| Ok(endpoint)));
        outcome.is_some()
    });
    assert_eq!(callee.accepted.len(), usize::from(matches!(outcome, Some(Ok(_)))));
    outcome.unwrap()
}

#[track_caller]
fn assert_unreachable(result: Result<Endpoint>, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == ErrorKind::Unreachable && error.cause().contains(cause), "{error}");
}

#[test]
#[ignore = "needs the stand-in"]
fn the_defaults_are_a_full_members_partition_key_and_class_106_on_roce() {
    for device in ["ib", "roce"] {
        reach(&mut on(device, ""), &mut on(device, "")).unwrap();
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn a_global_route_header_is_sent_if_either_port_requires_it() {
    for (one, other) in [("ib_grh", "ib_grh"), ("ib", "ib_grh"), ("ib_grh", "ib")] {
        reach(&mut on(one, ""), &mut on(other, "")).unwrap();
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn the_partition_service_level_and_traffic_class_can_be_chosen() {
    for (device, choices) in
        [("ib_tenant", "PKEY=0x8002 SL=5"), ("ib_tenant", "PKEY=2 SL=5"), ("roce_class", "TRAFFIC_CLASS=32")]
    {
        reach(&mut on(device, choices), &mut on(device, choices)).unwrap();
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn a_path_that_loses_every_packet_is_unreachable() {
    assert_unreachable(reach(&mut on("ib", ""), &mut on("ib_far", "")), "no packet");
}

#[test]
#[ignore = "needs the stand-in"]
fn an_ipv4_gid_with_no_route_is_refused_at_once() {
    let callee = on("roce_unrouted", "");
    assert_unreachable(on("roce", "").interface.connect(&callee.interface.address(), &[]), "no route to 192.0.2.1");
}

#[test]
#[ignore = "needs the stand-in"]
fn a_wait_for_an_ethernet_address_holds_nothing_up_and_is_not_repeated() {
    let (mut mute, mut callee, mut twin) = (on("roce_mute", ""), on("roce", ""), on("roce_mute", ""));
    // The wait lasts while the file is locked.
    let (file, waits) = record("neighbours-sought");
    file.lock().unwrap();
    let stuck = [mute.connect(&callee), mute.connect(&callee)];
    until(|| !waits().is_empty());
    reach(&mut mute, &mut twin).unwrap();
    drop(file);
    for endpoint in stuck {
        assert_unreachable(Err(mute.end_of(&mut [&mut callee], endpoint)), "finding a path");
    }
    assert_unreachable(mute.interface.connect(&callee.interface.address(), &[]), "s ago");
    assert_unreachable(reach(&mut callee, &mut mute), "s ago");
    assert_eq!(waits(), "roce_mute\n");
}

#[test]
#[ignore = "needs the stand-in"]
fn whatever_ends_a_set_up_leaves_the_peer_unreachable_and_not_failed() {
    // No probe gets through, so the set-up lasts.
    let (mut caller, callee) = (on("ib_brittle", ""), on("ib_far", ""));
    let endpoint = caller.connect(&callee);
    tell("ib_brittle", "die");
    assert_unreachable(Err(caller.end_of(&mut [], endpoint)), "device failure");
}

#[test]
#[ignore = "needs the stand-in"]
fn a_device_that_is_left_out_is_opened_only_by_name() {
    let (_file, opened) = record("opened");
    let domain = on("ib", "").interface.domain().clone();
    assert_eq!(domain.devices().unwrap().iter().filter(|device| device.transport == Transport::Verbs).count(), 1);
    assert!(opened().lines().all(|device| device == "ib"), "{}", opened());
    let open = |name| Interface::builder(&domain, Transport::Verbs).device(name).open();
    assert_eq!(open("roce:1").unwrap().attributes().devices, ["roce:1"]);
    assert_eq!(open("ib_down:1").unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
#[ignore = "needs the stand-in"]
fn an_atomic_does_not_see_a_later_put() {
    let (mut initiator, mut target) = (on("ib", ""), on("ib", ""));
    let (endpoint, region) = (reach(&mut initiator, &mut target).unwrap(), target.allocate(8));
    let key = initiator.key(endpoint, &region);
    for round in 1..=20u64 {
        // The first request of a round goes alone, and the next two share a doorbell.
        initiator.interface.put_short(endpoint, &round.to_ne_bytes(), &key, 0, None).unwrap();
        initiator.interface.atomic_fetch(endpoint, Atomic::add(1u64), &key, 0, Token(1)).unwrap();
        initiator.interface.put_short(endpoint, &[0; 8], &key, 0, Some(Token::IGNORED)).unwrap();
        assert_eq!(initiator.finish(&mut [], Token(1)).unwrap(), round.to_le_bytes());
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn a_port_that_is_down_or_renamed_takes_no_new_endpoints() {
    let (mut one, mut other) = (on("ib_flaky", ""), on("ib", ""));
    let old = reach(&mut one, &mut other).unwrap();
    tell("ib_flaky", "down");
    assert_unreachable(reach(&mut one, &mut other), "link is down");
    assert_unreachable(reach(&mut other, &mut one), "link is down");
    one.interface.am_zcopy(old, 1, &[], "held up", None).unwrap();
    tell("ib_flaky", "up");
    assert_eq!(other.drive(&mut [], |own| own.messages.pop()), b"held up");
    reach(&mut one, &mut other).unwrap();
    tell("ib_flaky", "new-lid");
    assert_unreachable(reach(&mut one, &mut other), "has changed");
}

/// Delivers more messages than one poll of the caller's completion queue takes.
fn answer_40_times(callee: &mut Peer) {
    let back = callee.accepted[0];
    for _ in 0..40 {
        callee.retry(&mut [], |own| own.am_zcopy(back, 1, &[], "in time", None)).unwrap();
    }
    if callee.interface.drain(back, Token(1)).unwrap() == Status::InProgress {
        callee.finish(&mut [], Token(1)).unwrap();
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn a_post_that_fails_ends_its_endpoint_after_what_has_arrived() {
    let (mut one, mut other) = (on("ib", ""), on("ib", ""));
    let endpoint = reach(&mut one, &mut other).unwrap();
    answer_40_times(&mut other);
    one.interface.am_short(endpoint, 1, 0, "posted", None).unwrap();
    assert_eq!(one.interface.am_short(endpoint, 1, 0, "held", Some(Token(2))), Ok(Status::InProgress));
    let refusal = one.interface.am_short(endpoint, 1, 0, "unpostable", None).unwrap_err();
    one.interface.transmit();
    assert_eq!((one.end_of(&mut [], endpoint), one.messages.len()), (refusal, 40));
    assert!(one.completed[&Token(2)].is_err());
}

#[test]
#[ignore = "needs the stand-in"]
fn a_device_that_dies_fails_its_endpoints_and_takes_no_more() {
    let (mut one, mut other) = (on("ib_doomed", ""), on("ib", ""));
    let endpoint = reach(&mut one, &mut other).unwrap();
    answer_40_times(&mut other);
    tell("ib_doomed", "die");
    // The refusal shows that the failure has been read.
    let late = other.connect(&one);
    assert_unreachable(Err(other.end_of(&mut [], late)), "ib_doomed");
    let error = one.end_of(&mut [], endpoint);
    assert!(error.kind() == ErrorKind::PeerFailed && error.cause().contains("device failure"), "{error}");
    assert_eq!(one.messages.len(), 40);
}

/// The caller is a process of its own, in which the stand-in refuses to lock more than 16 KiB for each endpoint.
#[test]
#[ignore = "needs the stand-in"]
fn ten_thousand_endpoints_lock_under_16_kib_each() {
    const COUNT: usize = 10_000;
    let mut descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    descriptors.current = descriptors.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, descriptors).unwrap();
    let settings = Settings::default().with("UCX_NET_DEVICES", "lo,ib:1").unwrap();
    let mut peer = Peer::new(&MemoryDomain::new(settings).unwrap(), Transport::Verbs);
    let limit = (COUNT * (16 << 10)).to_string();
    let Some(mut child) = child("stand_in::ten_thousand_endpoints_lock_under_16_kib_each", &limit) else {
        let mut address = Vec::new();
        std::io::stdin().read_to_end(&mut address).unwrap();
        let address = Address::from_bytes(&address).unwrap();
        let mut endpoints = Vec::new();
        while endpoints.len() < COUNT {
            let some = [(); 100].map(|()| peer.interface.connect(&address, &[]).unwrap());
            peer.drive(&mut [], |own| some.iter().all(|&one| own.interface.is_established(one)).then_some(()));
            endpoints.extend(some);
        }
        // Far more at once than the receiver has buffers.
        for (index, &endpoint) in endpoints.iter().enumerate() {
            for _ in 0..2 {
                peer.retry(&mut [], |own| own.am_short(endpoint, 1, index as u64, &[], None)).unwrap();
            }
        }
        peer.drive(&mut [], |own| (own.messages.len() == COUNT).then_some(()));
        return assert!(peer.ended.is_empty());
    };
    child.stdin.take().unwrap().write_all(&peer.interface.address().to_bytes()).unwrap();
    peer.drive(&mut [], |own| (own.messages.len() == 2 * COUNT || child.try_wait().unwrap().is_some()).then_some(()));
    let mut senders: Vec<_> =
        peer.messages.iter().map(|bytes| u64::from_le_bytes(bytes[..].try_into().unwrap())).collect();
    senders.sort_unstable();
    assert!(senders.into_iter().eq((0..2 * COUNT as u64).map(|index| index / 2)));
    for endpoint in peer.accepted.clone() {
        peer.retry(&mut [], |own| own.am_short(endpoint, 1, 0, &[], None)).unwrap();
    }
    assert!(peer.drive(&mut [], |_| child.try_wait().unwrap()).success());
}

#[test]
#[ignore = "needs the stand-in"]
fn a_flush_and_an_orderly_close_wait_for_the_slices_of_a_span() {
    const LEN: usize = 1 << 20;
    let (mut initiator, mut target) = (on("ib:1,ib_second", ""), on("ib:1,ib_second", ""));
    let (endpoint, region, source) =
        (reach(&mut initiator, &mut target).unwrap(), target.allocate(LEN), initiator.allocate(LEN));
    let (key, span) = (initiator.key(endpoint, &region), source.span(..).unwrap());
    initiator.interface.get_zcopy(endpoint, &span, &key, 0, Token(1)).unwrap();
    initiator.finish(&mut [], Token(1)).unwrap();
    initiator.drive(&mut [], |own| (own.interface.rails().list(endpoint)[1].state == RailState::Up).then_some(()));

    source.write(0, &pattern(LEN, 1)).unwrap();
    tell("ib_second", "down");
    initiator.interface.put_zcopy(endpoint, &span, &key, 0, Token(2)).unwrap();
    let flushed = initiator.interface.flush(endpoint, Token(3));
    initiator.interface.close(endpoint).unwrap();
    let has = |half: std::ops::Range<usize>| region.view().into_view().to_vec()[half.clone()] == pattern(LEN, 1)[half];
    initiator.drive(&mut [&mut target], |_| has(0..LEN / 2).then_some(()));
    tell("ib_far", "up");
    _ = initiator.progress() + target.progress();
    let is_held = !has(LEN / 2..LEN) && initiator.completed.is_empty() && target.ended.is_empty();
    tell("ib_second", "up");
    assert!(is_held && flushed == Ok(Status::InProgress));
    initiator.finish(&mut [], Token(3)).unwrap();
    assert!(has(0..LEN) && initiator.completed[&Token(2)].is_ok());
    assert_eq!(target.end_of(&mut [&mut initiator], target.accepted[0]).kind(), ErrorKind::PeerClosed);
}
