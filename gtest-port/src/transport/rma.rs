//! Put and get, in each form and on each kind of memory.

use uct::{Access, Atomic, Operations, RemoteKey, Result, Token, limits};

use self::Form::{Bcopy, Short, Zcopy};
use super::fixture::{Answer, Initiates, Memory, Node, Pair, contents};
use crate::harness::{Driven, Run, assert_bytes, pattern, sizes_around, suites};

suites! {
    uct_p2p_rma_test {
        put_short = |run| puts(run, Short),
        put_bcopy = |run| puts(run, Bcopy),
        put_zcopy = |run| puts(run, Zcopy),
        get_short = |run| gets(run, Short),
        get_bcopy = |run| gets(run, Bcopy),
        get_zcopy = |run| gets(run, Zcopy),
        #[on(TCP)] put_zcopy_ipv6 = |run| puts(&run.over_ipv6(), Zcopy),
        #[on(TCP)] get_zcopy_ipv6 = |run| gets(&run.over_ipv6(), Zcopy),
        empty_region,
        more_gets_than_can_be_awaited,
        get_is_not_changed_by_a_later_put,
        large_gets_both_ways_at_once,
        served_target_makes_no_calls,
        #[on(PROCESSES)] across_processes,
    }
    uct_p2p_mix_test {
        random_operations_match_a_model,
    }
}

/// The three ways to pass an operation's bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Short,
    Bcopy,
    Zcopy,
}

impl Form {
    pub const ALL: [Self; 3] = [Short, Bcopy, Zcopy];

    pub fn limit(self, limits: uct::Limits) -> usize {
        [limits.short, limits.bcopy, limits.zcopy][self as usize]
    }

    /// Starts a put. Every other length goes without a token where the form allows that.
    #[track_caller]
    pub fn put(self, via: &mut impl Initiates, bytes: &[u8], key: &RemoteKey, offset: u64) -> Result<Token> {
        let optional = |token| bytes.len().is_multiple_of(2).then_some(token);
        match self {
            Short => via.start(|to, endpoint, token| to.put_short(endpoint, bytes, key, offset, optional(token))),
            Bcopy => via.start(|to, endpoint, token| {
                let pack = |mut out: uct::ViewMut<'_>| {
                    assert_eq!((out.len(), out.copy_from(bytes.into())), (bytes.len(), bytes.len()));
                    Ok(())
                };
                to.put_bcopy(endpoint, bytes.len(), pack, key, offset, optional(token))
            }),
            Zcopy => {
                let region = via.initiator().node.span(&[b"odd", bytes].concat()).region().clone();
                let span = region.span(3..).unwrap();
                via.start(|to, endpoint, token| to.put_zcopy(endpoint, &span, key, offset, token))
            }
        }
    }

    /// Gets bytes, and waits for them.
    #[track_caller]
    pub fn get(self, via: &mut impl Initiates, len: usize, key: &RemoteKey, offset: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        let answer = match self {
            Short => via.call(|to, endpoint, token| to.get_short(endpoint, &mut bytes[..], key, offset, token))?,
            Bcopy => via.call(|to, endpoint, token| {
                to.get_bcopy(endpoint, len, |from| bytes = from.to_vec(), key, offset, token)
            })?,
            Zcopy => {
                let region = via.initiator().node.span(&vec![0xEE; len + 6]).region().clone();
                let span = region.span(3..3 + len).unwrap();
                let answer = via.call(|to, endpoint, token| to.get_zcopy(endpoint, &span, key, offset, token))?;
                let whole = contents(&region);
                assert_eq!([&whole[..3], &whole[3 + len..]], [[0xEE; 3]; 2], "a get wrote outside its span");
                bytes.copy_from_slice(&whole[3..3 + len]);
                answer
            }
        };
        Ok(if let Answer::Data(later) = answer { later } else { bytes })
    }
}

fn sizes(node: &Node, form: Form) -> Vec<usize> {
    let limits = node.interface.attributes().rma;
    let edges = [32, 64, 4096, limits.short, limits.bcopy, 2 * limits.bcopy, 5 * limits.bcopy / 2, 1 << 20];
    sizes_around(edges, form.limit(limits).min(4 << 20))
}

/// Each size in a region that it fills, and at an odd offset of a longer one: the offset and the region's length.
fn placements(len: usize) -> [(usize, usize); 2] {
    [(0, len), (13, len + 20)]
}

fn puts(run: &Run, form: Form) {
    let mut pair = Pair::new(run);
    for memory in Memory::BOTH {
        for len in sizes(&pair.receiver, form) {
            for (offset, whole) in placements(len) {
                let (mut expected, bytes) = (pattern(1, whole), pattern(2, len));
                let (region, key) = pair.expose(memory, &expected, Access::WRITE);
                let token = form.put(&mut pair, &bytes, &key, offset as u64).unwrap();
                pair.finish(token).unwrap();
                pair.flush().unwrap();
                expected[offset..offset + len].copy_from_slice(&bytes);
                assert_bytes(
                    &contents(&region),
                    &expected,
                    format_args!("{len} bytes at {offset} of {memory:?} memory"),
                );
            }
        }
    }
}

fn gets(run: &Run, form: Form) {
    let mut pair = Pair::new(run);
    for memory in Memory::BOTH {
        for len in sizes(&pair.receiver, form) {
            for (offset, whole) in placements(len) {
                let bytes = pattern(1, whole);
                let (_region, key) = pair.expose(memory, &bytes, Access::READ);
                let got = form.get(&mut pair, len, &key, offset as u64).unwrap();
                assert_bytes(&got, &bytes[offset..offset + len], format_args!("at {offset} of {memory:?} memory"));
            }
        }
    }
}

fn empty_region(run: &Run) {
    let mut pair = Pair::new(run);
    for memory in Memory::BOTH {
        let (_region, key) = pair.expose(memory, &[], Access::all());
        assert!(key.is_empty());
        for form in Form::ALL {
            form.put(&mut pair, &[], &key, 0).unwrap();
            assert_eq!(form.get(&mut pair, 0, &key, 0), Ok(Vec::new()));
        }
        pair.flush().unwrap();
    }
}

fn more_gets_than_can_be_awaited(run: &Run) {
    let (mut pair, count) = (Pair::new(run), 3 * limits::AWAITED_REPLIES);
    let bytes = pattern(1, count * 100);
    let (_region, key) = pair.expose(Memory::Registered, &bytes, Access::READ);
    let copy = pair.sender.node.span(&vec![0; bytes.len()]).region().clone();
    let start = |at: usize| {
        let span = copy.span(at..at + 100).unwrap();
        pair.start(|to, endpoint, token| to.get_zcopy(endpoint, &span, &key, at as u64, token)).unwrap()
    };
    let tokens: Vec<_> = (0..bytes.len()).step_by(100).map(start).collect();
    tokens.into_iter().for_each(|token| _ = pair.finish(token).unwrap());
    assert_bytes(&contents(&copy), &bytes, "the copy");
}

/// With no fence, and while the target has no room for the answer.
fn get_is_not_changed_by_a_later_put(run: &Run) {
    let mut pair = Pair::new(run);
    let len = pair.filler_len() / 2;
    let (_region, key) = pair.expose(Memory::Registered, &pattern(0, len), Access::all());
    let mut gets = Vec::new();
    for round in 0..run.count(300) as u64 {
        let copy = pair.sender.node.span(&vec![0; len]);
        pair.start(|to, endpoint, token| to.get_zcopy(endpoint, &copy, &key, 0, token)).unwrap();
        Zcopy.put(&mut pair, &pattern(round + 1, len), &key, 0).unwrap();
        pair.receiver.step();
        gets.push(copy);
    }
    pair.flush().unwrap();
    for (round, copy) in gets.iter().enumerate() {
        assert_bytes(&contents(copy.region()), &pattern(round as u64, len), format_args!("get {round}"));
    }
}

/// Answers fill both directions, which must not deadlock.
fn large_gets_both_ways_at_once(run: &Run) {
    let (mut pair, len) = (Pair::new(&run.with("RUCX_SHM_CMA", "n")), run.count(8 << 20));
    let back = pair.back();
    let (_far, far_key) = pair.expose(Memory::Registered, &pattern(1, len), Access::READ);
    let near = Memory::Registered.region(pair.sender.node.interface.domain(), &pattern(2, len), Access::READ);
    let near_key = pair.receiver.interface.unpack_key(back, &near.pack_key()).unwrap();
    let (here, there) = (pair.sender.node.span(&vec![0; len]), pair.receiver.span(&vec![0; len]));
    let (destination, token) = (there.clone(), Token(0));
    let get_back = move |to: &mut Operations| to.get_zcopy(back, &destination, &near_key, 0, token).map(drop);
    pair.receiver.interface.add_pending(back, get_back).unwrap();
    pair.receiver.log.in_progress.insert(token);
    pair.call(|to, endpoint, token| to.get_zcopy(endpoint, &here, &far_key, 0, token)).unwrap();
    pair.wait_for("the receiver's get", |pair| pair.receiver.log.finished.remove(&token)).unwrap();
    assert_bytes(&contents(here.region()), &pattern(1, len), "the sender's copy");
    assert_bytes(&contents(there.region()), &pattern(2, len), "the receiver's copy");
}

const WRITTEN: usize = 1 << 20;

/// Reads the first pattern from a region, and leaves the second in it.
fn read_and_overwrite(via: &mut impl Initiates, packed_key: &[u8]) {
    let key = via.key(packed_key);
    assert_bytes(&Zcopy.get(via, WRITTEN, &key, 0).unwrap(), &pattern(1, WRITTEN), "the get");
    let bytes = pattern(2, WRITTEN);
    for (form, range) in [(Short, 0..9), (Bcopy, 9..300), (Zcopy, 300..WRITTEN)] {
        form.put(via, &bytes[range.clone()], &key, range.start as u64).unwrap();
    }
    via.flush().unwrap();
}

fn served_target_makes_no_calls(run: &Run) {
    let target = Node::new(run, true);
    let mut initiator = Node::new(run, true).connect(&target.address());
    let regions = Memory::BOTH.map(|kind| kind.region(target.interface.domain(), &pattern(1, WRITTEN), Access::all()));
    let _served = target.interface.serve().unwrap();
    for region in regions {
        read_and_overwrite(&mut initiator, &region.pack_key());
        assert_bytes(&contents(&region), &pattern(2, WRITTEN), "after the flush");
    }
}

fn across_processes(run: &Run) {
    let role = run.role("initiator", |run, parent| {
        let mut initiator = Node::new(run, true).connect(&parent.receive(&mut ()));
        read_and_overwrite(&mut initiator, &parent.receive(&mut ()));
    });
    let mut target = Node::new(run, false);
    for memory in Memory::BOTH {
        let region = memory.region(target.interface.domain(), &pattern(1, WRITTEN), Access::all());
        let initiator = role.spawn();
        initiator.send(&target.address());
        initiator.send(&region.pack_key());
        initiator.finish(&mut target);
        assert_bytes(&contents(&region), &pattern(2, WRITTEN), format_args!("{memory:?} memory"));
    }
}

/// Fenced operations on two regions, with messages among them, against plain vectors.
fn random_operations_match_a_model(run: &Run) {
    const LEN: usize = 64 << 10;
    let (mut pair, mut rng) = (Pair::new(run), run.rng(0));
    let mut models = [pattern(1, LEN), pattern(2, LEN)];
    let regions = [0, 1].map(|index| pair.expose(Memory::BOTH[index], &models[index], Access::all()));
    let limits = pair.receiver.interface.attributes().rma;
    for step in 0..run.count(3000) {
        let (index, form) = (rng.usize(..2), Form::ALL[rng.usize(..3)]);
        let (model, key) = (&mut models[index], &regions[index].1);
        let bound = (1 << rng.u32(..=16)).min(form.limit(limits));
        let len = rng.usize(..=bound);
        let at = rng.usize(..=LEN - len);
        match rng.u8(..10) {
            0..4 => {
                rng.fill(&mut model[at..at + len]);
                form.put(&mut pair, &model[at..at + len], key, at as u64).unwrap();
            }
            4..6 => {
                let got = form.get(&mut pair, len, key, at as u64).unwrap();
                assert_bytes(&got, &model[at..at + len], format_args!("step {step}"));
            }
            6..9 => {
                let (word, add) = (rng.usize(..LEN / 8), rng.u64(..));
                let bytes = &mut model.as_chunks_mut().0[word];
                *bytes = u64::from_ne_bytes(*bytes).wrapping_add(add).to_ne_bytes();
                let offset = 8 * word as u64;
                pair.start(|to, endpoint, token| to.atomic_post(endpoint, Atomic::add(add), key, offset, Some(token)))
                    .unwrap();
            }
            _ => pair.assert_works(),
        }
        pair.fence();
    }
    pair.flush().unwrap();
    regions.iter().zip(&models).for_each(|((region, _), model)| assert_bytes(&contents(region), model, "at the end"));
}
