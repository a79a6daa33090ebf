//! Input past each stated limit is refused, by a process that has little memory to spare.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ucp::{Access, Address, Buffer, Delivery, ErrorKind};
use uct::raw::RawInterfaceBuilder;
use uct::{Event, Interface, MemoryDomain};

use super::host::*;
use super::traffic::*;
use crate::harness::{Driven, Run, assert_error, suites};

suites! {
    #[on(SOCKETS)] fault_limit_test {
        oversized_arguments_cost_nothing,
        message_larger_than_memory,
        #[on(TCP)] callers_past_the_limit_are_rejected,
    }
}

const SPARE: usize = 64 << 20;
/// Zeros that are never touched take no memory.
const HUGE: usize = 1 << 30;

fn oversized_arguments_cost_nothing(run: &Run) {
    let (mut sides, huge) = (Sides::new(run), vec![0; HUGE]);
    let mut interface = Interface::builder(&MemoryDomain::new(run.settings()).unwrap(), run.transport).open().unwrap();
    let (listener, region) =
        (sides.far.listen(LOOPBACK).unwrap(), sides.far.context().allocate(8, Access::all()).unwrap());
    cap_memory(SPARE);
    let (near, to, at) = (&mut sides.near, sides.forth, listener.local_address());
    for past in [false, true] {
        let bytes = |limit: usize| (&huge[..if past { HUGE } else { limit + 1 }], limit.to_string());
        let (header, limit) = bytes(ucp::limits::AM_HEADER);
        let send = near.am_send(to, 1, header, Buffer::empty());
        assert_error(alone(near, send).result, ErrorKind::TooLarge, &limit);
        let (private, limit) = bytes(ucp::limits::PRIVATE_DATA);
        assert_error(near.connect_to(at, private), ErrorKind::TooLarge, &limit);
        let (introduction, limit) = bytes(uct::limits::INTRODUCTION);
        assert_error(interface.connect(&near.address(), introduction), ErrorKind::TooLarge, &limit);
    }
    let claiming = |mut packed: Vec<u8>, len: usize| {
        packed[4..6].copy_from_slice(&(len as u16).to_le_bytes());
        packed.resize(len, 0);
        packed
    };
    let (address, key) = (uct::limits::ADDRESS, uct::limits::KEY);
    let long_address = claiming(near.address().to_bytes(), address + 1);
    assert_error(Address::from_bytes(&long_address), ErrorKind::InvalidAddress, &format!("the limit is {address}"));
    let long_key = claiming(region.pack_key(), key + 1);
    assert_error(near.unpack_key(to, &long_key), ErrorKind::InvalidKey, &format!("the limit is {key}"));
    assert_error(Address::from_bytes(&huge), ErrorKind::InvalidAddress, "rucx did not make it");
    assert_error(near.try_tag_send(to, 1, &huge), ErrorKind::TooLarge, "");
    for len in [usize::MAX, 1 << 60] {
        assert_error(near.context().allocate(len, Access::all()), ErrorKind::Exhausted, &len.to_string());
    }
    sides.assert_clean();
}

/// It fails the receive that asked for it, or for an eager active message its connection. The worker goes on.
fn message_larger_than_memory(run: &Run) {
    let sender = run.role("sender", |run, channel| {
        let mut sender = worker(run);
        let to = meet(&mut sender, &channel);
        for tag in [1, 2] {
            let send = sender.tag_send(to, tag, vec![0; HUGE]);
            alone(&mut sender, send).result.unwrap();
        }
        let eager = sender.am_send_with(to, 1, &[], vec![0; HUGE], Delivery::Eager);
        assert_error(alone(&mut sender, eager).result, ErrorKind::PeerFailed, "");
    });
    let (mut sides, mut sender) = (Sides::new(run), sender.spawn());
    cap_memory(SPARE);
    greet(&mut sides.far, &mut sender);
    let bounded = sides.far.tag_recv(1, Buffer::growing(Vec::new(), 1000));
    assert_error(sides.far_outcome(bounded).result, ErrorKind::Truncated, &HUGE.to_string());
    let unbounded = sides.far.tag_recv(2, any_size());
    assert_error(sides.far_outcome(unbounded).result, ErrorKind::Exhausted, &HUGE.to_string());
    let small = sides.far.tag_probe(2).map(|_| sides.far.tag_recv(2, vec![0; 8]));
    small.into_iter().for_each(|small| assert_error(sides.far_outcome(small).result, ErrorKind::Truncated, ""));
    let ended = sides.wait_for("the sender's connection to end", |sides| sides.far.next_ended());
    assert_error::<()>(Err(ended.1), ErrorKind::Exhausted, &HUGE.to_string());
    sender.finish(&mut sides);
    sides.assert_clean();
}

/// The listener's owner looks at none of them.
fn callers_past_the_limit_are_rejected(run: &Run) {
    const LIMIT: usize = uct::limits::WAITING_CALLERS;
    allow_descriptors(run, 2 * LIMIT + 200);
    let (domain, waiting) = (MemoryDomain::new(run.settings()).unwrap(), Arc::new(AtomicUsize::new(0)));
    let counter = waiting.clone();
    let listener = uct::Listener::bind(&domain, LOOPBACK, move || _ = counter.fetch_add(1, SeqCst)).unwrap();
    let mut client = Interface::builder(&domain, run.transport).no_devices().open().unwrap();
    cap_memory(SPARE);
    for count in (64..=LIMIT).step_by(64) {
        (0..64).for_each(|_| _ = client.connect_to(listener.local_address(), &[0; 1000]).unwrap());
        ().until("the callers to arrive", |()| waiting.load(SeqCst) == count);
    }
    let (extra, mut ended) = (client.connect_to(listener.local_address(), &[]).unwrap(), Vec::new());
    ().until("the refusal", |()| {
        client.progress(|_, event| {
            if let Event::Ended { endpoint, error } = event {
                ended.push((endpoint, error.kind()));
            }
        });
        !ended.is_empty()
    });
    assert_eq!((ended, waiting.load(SeqCst)), (vec![(extra, ErrorKind::Rejected)], LIMIT));
}
