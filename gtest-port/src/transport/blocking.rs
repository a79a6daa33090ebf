//! The one-sided calls that wait.

use uct::{Access, Atomic, ErrorKind, Event};

use super::fixture::{Memory, Node, contents};
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    uct_blocking_test {
        polling = |run| every_call(run, false),
        sleeping = |run| every_call(run, true),
        a_target_that_has_gone_is_an_error,
    }
}

fn every_call(run: &Run, sleeps: bool) {
    const LEN: usize = 200_003;
    let (target, mut interface) = (Node::new(run, true), Node::new(run, sleeps).interface);
    let domain = target.interface.domain().clone();
    let regions = Memory::BOTH.map(|memory| memory.region(&domain, &vec![0; 8 + LEN], Access::all()));
    let target = target.interface.serve().unwrap();
    let endpoint = interface.connect(&target.lock().address(), &[]).unwrap();
    let back = target.lock().connect(&interface.address(), &[]).unwrap();
    ().until("room", |()| target.lock().am_short(back, 1, 7, b"meanwhile", None).is_ok());
    for region in regions {
        let (key, data, mut got) =
            (interface.unpack_key(endpoint, &region.pack_key()).unwrap(), pattern(1, LEN), vec![0; LEN]);
        assert_error(interface.put_blocking(endpoint, &data, &key, 9), ErrorKind::OutOfBounds, "");
        interface.flush_blocking(endpoint).unwrap();
        assert!(contents(&region).iter().all(|&byte| byte == 0), "a part of a refused put has landed");
        interface.put_blocking(endpoint, &data, &key, 8).unwrap();
        interface.flush_blocking(endpoint).unwrap();
        assert_bytes(&contents(&region)[8..], &data, "the put");
        interface.get_blocking(endpoint, &mut got, &key, 8).unwrap();
        assert_bytes(&got, &data, "the get");
        assert_eq!(
            [5u64, 1].map(|value| interface.atomic_blocking(endpoint, Atomic::add(value), &key, 0)),
            [Ok(0), Ok(5)]
        );
    }
    let mut messages = 0;
    ().until("the message that came meanwhile", |()| {
        interface.progress(|_, event| messages += usize::from(matches!(event, Event::Message { id: 1, .. })));
        messages == 1
    });
}

fn a_target_that_has_gone_is_an_error(run: &Run) {
    let (target, mut interface) = (Node::new(run, false), Node::new(run, true).interface);
    let domain = target.interface.domain().clone();
    let region = Memory::Registered.region(&domain, &[0; 8], Access::all());
    let endpoint = interface.connect(&target.interface.address(), &[]).unwrap();
    let key = interface.unpack_key(endpoint, &region.pack_key()).unwrap();
    drop((region, target));
    assert!(interface.atomic_blocking(endpoint, Atomic::add(1u64), &key, 0).is_err());
}
