//! A wrong address, key, length, alignment, id or setting gives a typed error that names the cause, and does no harm.

use uct::ErrorKind::{
    AccessDenied, InvalidAddress, InvalidArgument, InvalidKey, InvalidSetting, Misaligned, OutOfBounds, TooLarge,
    Unreachable,
};
use uct::raw::RawAddress;
use uct::{Access, Address, Atomic, Interface, RemoteKey, Result, Transport, limits};

use super::fixture::{Initiates, Memory, Node, Pair, contents};
use super::rma::Form::{self, Bcopy, Short};
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    uct_p2p_err_test {
        am_id_out_of_range,
        am_past_its_limit,
        put_and_get_past_their_limit,
        range_outside_the_region,
        misaligned_word,
        missing_rights,
        revoked_region,
        key_of_another_peer,
        truncated_key,
        key_of_a_later_version,
        damaged_key_reaches_nothing_else,
        truncated_address,
        address_of_a_later_version,
        address_without_the_transport,
        address_with_the_wrong_token,
        closed_or_foreign_endpoint,
        introduction_past_its_limit,
        local_range_outside_the_region,
        impossible_allocation,
        unknown_device,
        bad_setting,
    }
}

/// The place of the version in an address and in a key.
pub const VERSION_AT: usize = 2;
const LEN: usize = 64;

/// The error of a one-sided operation may come from the call, from its completion or from the next flush.
fn outcome(pair: &mut Pair, started: Result<uct::Token>) -> Result<()> {
    pair.finish(started?)?;
    pair.flush()
}

fn put(pair: &mut Pair, form: Form, len: usize, key: &RemoteKey, offset: u64) -> Result<()> {
    let started = form.put(pair, &vec![0xFF; len], key, offset);
    outcome(pair, started)
}

/// The outcomes of a posted and of a fetching atomic.
fn atomics(pair: &mut Pair, atomic: Atomic, key: &RemoteKey, offset: u64) -> [Result<()>; 2] {
    let posted = pair.start(|to, endpoint, _| to.atomic_post(endpoint, atomic, key, offset, None));
    let posted = outcome(pair, posted);
    [posted, pair.call(|to, endpoint, token| to.atomic_fetch(endpoint, atomic, key, offset, token)).map(drop)]
}

/// Runs `misuse` against a region of each kind, which must be unchanged afterwards, with the endpoint working.
fn harmless(run: &Run, access: Access, misuse: impl Fn(&mut Pair, &RemoteKey)) {
    let mut pair = Pair::new(run);
    for memory in Memory::BOTH {
        let (region, key) = pair.expose(memory, &pattern(1, LEN), access);
        misuse(&mut pair, &key);
        pair.flush().unwrap();
        pair.assert_works();
        assert_bytes(&contents(&region), &pattern(1, LEN), format_args!("{memory:?} memory"));
    }
}

fn am_id_out_of_range(run: &Run) {
    let mut pair = Pair::new(run);
    for (form, id) in Form::ALL.into_iter().flat_map(|form| (limits::AM_IDS..=u8::MAX).map(move |id| (form, id))) {
        assert_error(form.send(&mut pair, id, &[0; 8], true), InvalidArgument, &format!("id {id}"));
    }
    pair.assert_works();
}

fn am_past_its_limit(run: &Run) {
    let mut pair = Pair::new(run);
    for form in Form::ALL {
        let limit = form.limit(pair.receiver.interface.attributes().am);
        assert_error(form.send(&mut pair, 0, &vec![0; limit + 1], true), TooLarge, &limit.to_string());
    }
    let huge = pair.call(|to, endpoint, _| to.am_bcopy(endpoint, 0, usize::MAX, |_| panic!("packed"), None));
    assert_error(huge, TooLarge, &usize::MAX.to_string());
    pair.assert_works();
}

fn put_and_get_past_their_limit(run: &Run) {
    let mut pair = Pair::new(run);
    let limit = pair.receiver.interface.attributes().rma.bcopy;
    let (region, key) = pair.expose(Memory::Registered, &vec![0; limit + 1], Access::all());
    for form in [Short, Bcopy] {
        assert_error(put(&mut pair, form, limit + 1, &key, 0), TooLarge, &(limit + 1).to_string());
        assert_error(form.get(&mut pair, limit + 1, &key, 0), TooLarge, &(limit + 1).to_string());
    }
    pair.assert_works();
    assert_bytes(&contents(&region), &vec![0; limit + 1], "the region");
}

/// Offsets and lengths that do not fit into a region of 64 bytes: one past the end, and wrapping.
pub const OUTSIDE: [(u64, usize); 6] = [(0, 65), (64, 1), (57, 8), (65, 0), (u64::MAX, 2), (u64::MAX - 7, 16)];

fn range_outside_the_region(run: &Run) {
    harmless(run, Access::all(), |pair, key| {
        for (form, (offset, len)) in Form::ALL.into_iter().flat_map(|form| OUTSIDE.map(|range| (form, range))) {
            assert_error(put(pair, form, len, key, offset), OutOfBounds, &format!("offset {offset}"));
            assert_error(form.get(pair, len, key, offset), OutOfBounds, &format!("offset {offset}"));
        }
        for offset in [LEN as u64, 1 << 32, u64::MAX - 7] {
            let results = [Atomic::add(1u32), Atomic::swap(1u64)].map(|atomic| atomics(pair, atomic, key, offset));
            results
                .into_iter()
                .flatten()
                .for_each(|result| assert_error(result, OutOfBounds, &format!("offset {offset}")));
        }
    });
}

fn misaligned_word(run: &Run) {
    harmless(run, Access::all(), |pair, key| {
        for atomic in [Atomic::add(1u32), Atomic::add(1u64), Atomic::compare_swap(0u64, 1)] {
            for offset in 1..atomic.size() as u64 {
                let cause = format!("offset {offset}");
                atomics(pair, atomic, key, offset)
                    .into_iter()
                    .for_each(|result| assert_error(result, Misaligned, &cause));
            }
        }
    });
}

fn missing_rights(run: &Run) {
    harmless(run, !Access::WRITE, |pair, key| {
        Form::ALL.into_iter().for_each(|form| assert_error(put(pair, form, 8, key, 0), AccessDenied, "WRITE"));
    });
    harmless(run, !Access::READ, |pair, key| {
        Form::ALL.into_iter().for_each(|form| assert_error(form.get(pair, 8, key, 0), AccessDenied, "READ"));
    });
    harmless(run, !Access::ATOMIC, |pair, key| {
        let results = atomics(pair, Atomic::add(1u64), key, 0);
        results.into_iter().for_each(|result| assert_error(result, AccessDenied, "ATOMIC"));
    });
}

/// A refusal by the target. On verbs the device refuses, and may fail the endpoint; then a new one is made.
#[track_caller]
fn assert_refused(run: &Run, pair: &mut Pair, result: Result<()>) {
    if run.transport == Transport::Verbs {
        assert!(result.is_err());
        let address = pair.receiver.interface.address();
        pair.sender.endpoint = pair.sender.node.interface.connect(&address, &[]).unwrap();
    } else {
        assert_error(result, InvalidKey, "");
    }
    // It is reported once.
    pair.flush().unwrap();
}

fn revoked_region(run: &Run) {
    let mut pair = Pair::new(run);
    for (memory, dropped) in Memory::BOTH.into_iter().flat_map(|memory| [(memory, false), (memory, true)]) {
        let (mut region, key) = pair.expose(memory, &pattern(1, LEN), Access::all());
        if dropped {
            drop(region);
            // A successor, likely in the same slot and at the same address.
            region = pair.expose(memory, &pattern(1, LEN), Access::all()).0;
        } else {
            region.revoke();
        }
        for form in Form::ALL {
            let result = put(&mut pair, form, 8, &key, 0);
            assert_refused(run, &mut pair, result);
            let result = form.get(&mut pair, 8, &key, 0).map(drop);
            assert_refused(run, &mut pair, result);
        }
        for result in atomics(&mut pair, Atomic::add(1u64), &key, 0) {
            assert_refused(run, &mut pair, result);
        }
        pair.assert_works();
        assert_bytes(&contents(&region), &pattern(1, LEN), format_args!("{memory:?} memory"));
    }
}

fn unpack(pair: &mut Pair, packed: &[u8]) -> Result<RemoteKey> {
    pair.sender.node.interface.unpack_key(pair.sender.endpoint, packed)
}

fn key_of_another_peer(run: &Run) {
    let (mut pair, mut other) = (Pair::new(run), Pair::new(run));
    for memory in Memory::BOTH {
        let (region, key) = other.expose(memory, &[0; LEN], Access::all());
        assert_error(unpack(&mut pair, &region.pack_key()), InvalidKey, "peer");
        assert_error(put(&mut pair, Short, 8, &key, 0), InvalidKey, "peer");
        assert_bytes(&contents(&region), &[0; LEN], "the other peer's region");
    }
    pair.assert_works();
}

fn truncated_key(run: &Run) {
    let mut pair = Pair::new(run);
    let packed = pair.expose(Memory::Allocated, &[0; LEN], Access::all()).0.pack_key();
    (0..packed.len()).for_each(|len| assert_error(unpack(&mut pair, &packed[..len]), InvalidKey, "short"));
    let address = pair.receiver.address();
    assert_error(unpack(&mut pair, &address), InvalidKey, "");
    pair.assert_works();
}

/// Gives the bytes a later version, and checks that the error of `read` names both.
#[track_caller]
pub fn assert_names_both_versions<T: std::fmt::Debug>(
    mut bytes: Vec<u8>,
    kind: uct::ErrorKind,
    read: impl FnOnce(&[u8]) -> Result<T>,
) {
    let ours = std::mem::replace(&mut bytes[VERSION_AT], 99);
    let error = read(&bytes).unwrap_err();
    assert_error::<T>(Err(error.clone()), kind, "99");
    assert_error::<T>(Err(error), kind, &format!(" {ours}"));
}

fn key_of_a_later_version(run: &Run) {
    let mut pair = Pair::new(run);
    let packed = pair.expose(Memory::Registered, &[0; LEN], Access::all()).0.pack_key();
    assert_names_both_versions(packed, InvalidKey, |bytes| unpack(&mut pair, bytes));
}

/// Whatever a changed byte makes a key claim, the target holds it to the region's true rights and length.
fn damaged_key_reaches_nothing_else(run: &Run) {
    let mut pair = Pair::new(run);
    for memory in Memory::BOTH {
        let (region, _) = pair.expose(memory, &pattern(1, LEN), Access::READ);
        let packed = region.pack_key();
        for (at, flip) in (0..packed.len()).flat_map(|at| [(at, 0x06), (at, 0x80)]) {
            let mut damaged = packed.clone();
            damaged[at] ^= flip;
            let Ok(key) = unpack(&mut pair, &damaged) else { continue };
            assert!(put(&mut pair, Short, 8, &key, 0).is_err(), "byte {at} of the key gave the right to write");
            assert!(Short.get(&mut pair, 8, &key, LEN as u64).is_err(), "byte {at} of the key gave more to read");
            if run.transport == Transport::Verbs {
                assert_refused(run, &mut pair, Err(InvalidKey.into()));
            }
        }
        pair.assert_works();
        assert_bytes(&contents(&region), &pattern(1, LEN), format_args!("{memory:?} memory"));
    }
}

fn truncated_address(run: &Run) {
    let bytes = Node::new(run, false).address();
    (0..bytes.len()).for_each(|len| assert_error(Address::from_bytes(&bytes[..len]), InvalidAddress, "short"));
    assert_error(Address::from_bytes(b"localhost:13337"), InvalidAddress, "");
}

fn address_of_a_later_version(run: &Run) {
    assert_names_both_versions(Node::new(run, false).address(), InvalidAddress, Address::from_bytes);
}

fn address_without_the_transport(run: &Run) {
    let mut pair = Pair::new(run);
    let address = pair.receiver.interface.address().filtered(|_| false);
    assert_error(pair.sender.node.interface.connect(&address, &[]), Unreachable, run.transport.name());
    pair.assert_works();
}

/// The token follows the id in an address. Nothing else is changed, so the attempt goes to the same interface.
fn address_with_the_wrong_token(run: &Run) {
    let mut pair = Pair::new(run);
    pair.assert_works();
    let (mut bytes, id) = (pair.receiver.address(), pair.receiver.interface.address().id().to_le_bytes());
    let token_at = bytes.windows(8).position(|window| window == id).expect("the address holds the id") + 8;
    bytes[token_at] ^= 1;
    let result = pair.sender.node.interface.connect(&Address::from_bytes(&bytes).unwrap(), &[]).and_then(|endpoint| {
        Err::<(), _>(pair.wait_for("the refusal", |pair| pair.sender.node.log.ended.remove(&endpoint)))
    });
    assert_error(result, Unreachable, "");
    pair.assert_works();
    assert_eq!(pair.receiver.log.accepted.len(), 1);
}

fn closed_or_foreign_endpoint(run: &Run) {
    let mut pair = Pair::new(run);
    let (_region, key) = pair.expose(Memory::Allocated, &[0; LEN], Access::all());
    let (closed, foreign) = (pair.sender.endpoint, pair.back());
    pair.sender.node.interface.close(closed).unwrap();
    // It likely takes the closed one's place.
    let successor = pair.sender.node.interface.connect(&pair.receiver.interface.address(), &[]).unwrap();
    for stale in [closed, foreign] {
        pair.sender.endpoint = stale;
        assert_error(Short.send(&mut pair, 0, &[0; 8], false), InvalidArgument, "endpoint");
        assert_error(put(&mut pair, Short, 8, &key, 0), InvalidArgument, "endpoint");
        assert_error(pair.flush(), InvalidArgument, "endpoint");
        assert_error(pair.sender.node.interface.close(stale), InvalidArgument, "endpoint");
    }
    pair.sender.endpoint = successor;
    pair.assert_works();
}

fn introduction_past_its_limit(run: &Run) {
    let mut pair = Pair::new(run);
    let result = pair.sender.node.interface.connect(&pair.receiver.interface.address(), &[0; limits::INTRODUCTION + 1]);
    assert_error(result, TooLarge, &limits::INTRODUCTION.to_string());
    pair.assert_works();
}

fn local_range_outside_the_region(run: &Run) {
    let node = Node::new(run, false);
    for memory in Memory::BOTH {
        let region = memory.region(node.interface.domain(), &[0; LEN], Access::all());
        for (offset, len) in OUTSIDE.map(|(offset, len)| (offset as usize, len)) {
            assert_error(region.read(offset, &mut vec![0; len]), OutOfBounds, "64 bytes");
            assert_error(region.write(offset, &vec![0; len]), OutOfBounds, "64 bytes");
            assert_error(region.span(offset..offset.saturating_add(len)), OutOfBounds, "64 bytes");
        }
        assert_error(region.word64(LEN), OutOfBounds, "");
        assert_error(region.word64(4), Misaligned, "");
    }
}

fn impossible_allocation(run: &Run) {
    let mut pair = Pair::new(run);
    for len in [usize::MAX, 1 << 61] {
        let error = pair.receiver.interface.domain().allocate(len, Access::all());
        assert_error(error, uct::ErrorKind::Exhausted, &len.to_string());
    }
    pair.assert_works();
}

fn unknown_device(run: &Run) {
    let node = Node::new(run, false);
    let opened = || Interface::builder(node.interface.domain(), run.transport).device("nonesuch0").open();
    assert_error(opened(), InvalidArgument, "nonesuch0");
    assert_error(opened(), InvalidArgument, &node.interface.attributes().devices[0]);
    assert_error("pigeon".parse::<Transport>(), InvalidArgument, "pigeon");
}

fn bad_setting(run: &Run) {
    let bad = [
        ("UCX_TLS", "cuda,pigeon"),
        ("UCX_RNDV_THRESH", "12 parsecs"),
        ("UCX_TCP_PORT_RANGE", "9000-80"),
        ("UCX_TCP_AF_PRIO", "ipx"),
        ("RUCX_SHM_RING_SIZE", "1"),
    ];
    for (name, value) in bad {
        let mut settings = run.settings();
        assert_error(settings.set(name, value), InvalidSetting, &format!("{name}={value:?}"));
        assert_eq!(settings.get(name), run.settings().get(name), "a refused value was kept");
    }
    assert_error(run.settings().set("RUCX_SHM_RING_SISE", "1M"), InvalidSetting, "RUCX_SHM_RING_SIZE");
}
