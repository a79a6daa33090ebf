//! Memory domains, keys, and what an interface says of itself.

use uct::raw::{RawOperations, Taken};
use uct::{Access, Address, Capabilities, Interface, RemoteKey};

use super::fixture::{Initiates, Memory, Node, Pair, contents};
use super::rma::Form::{Short, Zcopy};
use crate::harness::{Run, assert_bytes, pattern, suites};

suites! {
    uct_iface_test {
        every_operation_is_advertised,
        listed_device_opens,
        address_tells_its_length,
    }
    uct_md_test {
        allocated_region_is_zeroed_and_aligned,
        registered_vector_comes_back,
        key_describes_its_region,
        key_of_a_later_release_works,
        #[on(MAPPING)] mapped_view_is_the_owners_memory,
        regions_come_and_go,
    }
    uct_offer_test {
        #[on(MAPPING)] offer_is_taken_or_withdrawn,
    }
}

fn every_operation_is_advertised(run: &Run) {
    let node = Node::new(run, false);
    let attributes = node.interface.attributes();
    let all =
        Capabilities::AM | Capabilities::PUT | Capabilities::GET | Capabilities::ATOMIC32 | Capabilities::ATOMIC64;
    assert!(attributes.capabilities.contains(all), "{attributes:?}");
    assert_eq!(attributes.transport, run.transport);
    for limits in [attributes.am, attributes.rma] {
        assert!([16, limits.short, limits.bcopy, limits.zcopy].is_sorted(), "{limits:?}");
    }
    assert!(attributes.latency > 0.0 && attributes.message.of(1 << 20) > attributes.message.of(8));
}

fn listed_device_opens(run: &Run) {
    let domain = Node::new(run, false).interface.domain().clone();
    let devices = domain.devices().unwrap();
    assert!(!devices.is_empty());
    for device in devices {
        assert_eq!(device.transport, run.transport, "UCX_TLS names one transport");
        let interface = Interface::builder(&domain, device.transport).device(&device.name).open().unwrap();
        assert_eq!(interface.attributes().devices, [device.name]);
    }
}

fn address_tells_its_length(run: &Run) {
    let bytes = Node::new(run, false).address();
    assert_eq!(Address::packed_len(&bytes[..Address::PREFIX]), Ok(bytes.len()));
    let address = Address::from_bytes(&bytes).unwrap();
    assert_eq!(address.to_bytes(), bytes);
    assert!(address.transports().eq([run.transport]));
}

fn allocated_region_is_zeroed_and_aligned(run: &Run) {
    let node = Node::new(run, false);
    for len in [1, 4095, 4096, 4097, 1 << 20] {
        let region = node.interface.domain().allocate(len, Access::all()).unwrap();
        assert_bytes(&contents(&region), &vec![0; len], "a new region");
        assert!(region.view().as_ptr().addr().is_multiple_of(rustix::param::page_size()));
        region.write(0, &pattern(1, len)).unwrap();
    }
}

fn registered_vector_comes_back(run: &Run) {
    let mut pair = Pair::new(run);
    let (region, key) = pair.expose(Memory::Registered, b"written by ......", Access::WRITE);
    Short.put(&mut pair, b"a peer", &key, 11).unwrap();
    pair.flush().unwrap();
    let span = region.span(1..2).unwrap();
    let region = region.into_vec().expect_err("a span still uses it");
    drop(span);
    assert_eq!(region.into_vec().unwrap(), b"written by a peer");
}

fn key_describes_its_region(run: &Run) {
    let mut pair = Pair::new(run);
    let maps = pair.receiver.interface.attributes().capabilities.contains(Capabilities::MAPPED);
    for memory in Memory::BOTH {
        let (region, key) = pair.expose(memory, &[0; 100], Access::READ | Access::ATOMIC);
        assert_eq!((key.len(), key.access()), (100, Access::READ | Access::ATOMIC));
        assert_eq!(key.remote_start(), region.view().as_ptr().addr() as u64);
        assert_eq!(key.is_mapped(), maps && memory == Memory::Allocated);
        let packed = region.pack_key();
        assert_eq!(RemoteKey::packed_len(&packed[..RemoteKey::PREFIX]), Ok(packed.len()));
    }
}

/// It claims every feature, and has fields of unknown kinds before and after its own.
fn key_of_a_later_release_works(run: &Run) {
    const FIELDS_AT: usize = 50;
    let mut pair = Pair::new(run);
    for memory in Memory::BOTH {
        let (region, plain) = pair.expose(memory, &pattern(1, 100), Access::all());
        let (packed, unknown) = (region.pack_key(), [200, 2, 0, 0xFF, 0xFF]);
        let mut later = [&packed[..FIELDS_AT], &unknown, &packed[FIELDS_AT..], &unknown].concat();
        let len = later.len() as u16;
        later[4..6].copy_from_slice(&len.to_le_bytes());
        later[6..10].fill(0xFF);
        let key = pair.key(&later);
        assert_eq!(key.is_mapped(), plain.is_mapped());
        assert_bytes(&Short.get(&mut pair, 100, &key, 0).unwrap(), &pattern(1, 100), format_args!("{memory:?} memory"));
    }
}

fn mapped_view_is_the_owners_memory(run: &Run) {
    let (region, key) = Pair::new(run).expose(Memory::Allocated, &pattern(1, 5000), Access::all());
    assert_bytes(&key.view().unwrap().into_view().to_vec(), &pattern(1, 5000), "through the key");
    key.view().unwrap().copy_from((&pattern(2, 5000)).into());
    assert_bytes(&contents(&region), &pattern(2, 5000), "at the owner");
}

/// More than any cache of mappings holds, with slots used again.
fn regions_come_and_go(run: &Run) {
    let (mut pair, mut rng, mut live) = (Pair::new(run), run.rng(0), Vec::new());
    for seed in 0..run.count(700) as u64 {
        live.push((seed, pair.expose(Memory::BOTH[rng.usize(..2)], &pattern(seed, 64), Access::READ)));
        if live.len() > 20 {
            live.swap_remove(rng.usize(..20));
        }
        let (seed, (_, key)) = &live[rng.usize(..live.len())];
        assert_bytes(&Zcopy.get(&mut pair, 64, key, 0).unwrap(), &pattern(*seed, 64), seed);
    }
}

fn offer_is_taken_or_withdrawn(run: &Run) {
    let mut pair = Pair::new(run);
    pair.assert_works();
    let (endpoint, back, bytes) = (pair.sender.endpoint, pair.back(), pattern(1, 300_000));
    let (owner, taker) = (&mut pair.sender.node.interface, &mut pair.receiver.interface);
    for memory in Memory::BOTH {
        let span = memory.region(owner.domain(), &bytes, Access::empty()).span(7..).unwrap();
        let mut copy = vec![0; span.len()];
        let offer = owner.offers().offer(endpoint, span.view().into_view(), Some(&span)).unwrap();
        let taken = taker.offers().take(back, &offer, (&mut copy[..]).into()).unwrap();
        // The system may forbid cross-memory attach; then the owner still has the bytes.
        assert_eq!(owner.offers().withdraw(endpoint, offer), taken == Taken::Unavailable, "{taken:?}");
        if taken != Taken::Unavailable {
            assert_bytes(&copy, &bytes[7..], format_args!("{taken:?}"));
        }
        let offer = owner.offers().offer(endpoint, span.view().into_view(), Some(&span)).unwrap();
        assert!(owner.offers().withdraw(endpoint, offer));
        let taken = taker.offers().take(back, &offer, (&mut copy[..]).into()).unwrap();
        assert!(matches!(taken, Taken::Withdrawn | Taken::Unavailable), "{taken:?}");
    }
}
