//! Every algorithm, over a network in memory that buffers nothing.

use std::collections::{HashMap, VecDeque};

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, RngSeed, TestRng};
use zerocopy::IntoBytes;

use super::*;
use crate::op::{self, Kernel};

struct Member {
    schedule: Schedule,
    areas: [Vec<u8>; 3],
    next: usize,
    /// Unmatched sends and receives; the flag marks a receive.
    posted: Vec<(Span, bool)>,
    /// The longest chain of messages that has reached it.
    depth: usize,
    bytes_sent: usize,
    /// The members that it has heard of, as bits.
    heard: u128,
}

impl Member {
    fn new(place: Place, shape: Shape, large: bool, input: &[u8], output: &[u8]) -> Member {
        let mut schedule = Schedule::default();
        schedule.plan(place, shape, large);
        let areas = [input.to_vec(), output.to_vec(), vec![0xcc; schedule.scratch]];
        let heard = 1 << place.united().rank;
        Member { schedule, areas, next: 0, posted: Vec::new(), depth: 0, bytes_sent: 0, heard }
    }

    /// The bytes of `span`, which no posted operation may be using in a way that conflicts.
    fn bytes(&mut self, span: Span, write: bool) -> &mut [u8] {
        assert!(!(write && span.area == Area::Input));
        for &(other, written) in self.posted.iter().filter(|(other, _)| other.area == span.area) {
            let overlap = span.start.max(other.start) < (span.start + span.len).min(other.start + other.len);
            assert!(!(overlap && (write || written)), "{span:?} races with {other:?}");
        }
        &mut self.areas[span.area as usize][span.start..][..span.len]
    }

    fn retire(&mut self, span: Span, write: bool) -> &mut [u8] {
        let key = |span: Span| (span.area, span.start, span.len);
        let at = self.posted.iter().position(|&(other, written)| (key(other), written) == (key(span), write));
        self.posted.swap_remove(at.unwrap());
        self.bytes(span, write)
    }

    fn can_step(&self) -> bool {
        let next = self.schedule.steps.get(self.next);
        next.is_some_and(|step| !matches!(step, Step::Wait) || self.posted.is_empty())
    }
}

/// Runs the members' steps in a random order, to the end.
fn simulate(members: &mut [Member], kernel: &Kernel, seed: u8) {
    let mut random = TestRng::from_seed(RngAlgorithm::XorShift, &[seed | 1; 16]);
    type Link = (VecDeque<(Span, usize, u128)>, VecDeque<Span>);
    let mut links: HashMap<(usize, usize), Link> = HashMap::new();
    loop {
        let ready: Vec<_> = (0..members.len()).filter(|&index| members[index].can_step()).collect();
        if ready.is_empty() {
            break;
        }
        let index = ready[random.next_u32() as usize % ready.len()];
        let member = &mut members[index];
        member.next += 1;
        let (from, to) = match member.schedule.steps[member.next - 1] {
            Step::Wait => continue,
            Step::Copy { from, to } => {
                let bytes = member.bytes(from, false).to_vec();
                member.bytes(to, true).copy_from_slice(&bytes);
                continue;
            }
            Step::Combine { total, other, other_is_low } => {
                let bytes = member.bytes(other, false).to_vec();
                kernel(member.bytes(total, true), &bytes, other_is_low);
                continue;
            }
            Step::Send(to, span) => {
                member.bytes(span, false);
                member.posted.push((span, false));
                member.bytes_sent += span.len;
                links.entry((index, to)).or_default().0.push_back((span, member.depth + 1, member.heard));
                (index, to)
            }
            Step::Receive(from, span) => {
                member.bytes(span, true);
                member.posted.push((span, true));
                links.entry((from, index)).or_default().1.push_back(span);
                (from, index)
            }
        };
        let (sends, receives) = links.get_mut(&(from, to)).unwrap();
        if !sends.is_empty() && !receives.is_empty() {
            let ((source, depth, heard), target) = (sends.pop_front().unwrap(), receives.pop_front().unwrap());
            let bytes = members[from].retire(source, false).to_vec();
            members[to].retire(target, true).copy_from_slice(&bytes);
            members[to].depth = members[to].depth.max(depth);
            members[to].heard |= heard;
        }
    }
    let finished = |member: &Member| member.next == member.schedule.steps.len() && member.posted.is_empty();
    assert!(members.iter().all(finished), "deadlock");
}

/// The map x -> a x + b. Composing them is associative and does not commute.
type Affine = [u32; 2];

fn compose(low: Affine, high: Affine) -> Affine {
    [low[0].wrapping_mul(high[0]), low[1].wrapping_mul(high[0]).wrapping_add(high[1])]
}

/// Block `block` of member `member`'s input.
fn data(member: usize, block: usize, count: usize) -> Vec<Affine> {
    let element = |index| [(2 * member + 3) as u32, (member * 1_000_000 + block * 1000 + index) as u32];
    (0..count).map(element).collect()
}

fn kinds(root: Root) -> [Kind; 9] {
    use Kind::*;
    [Barrier, Broadcast(root), Reduce(root), Allreduce, Scan, Gather(root), Scatter(root), Allgather, Alltoall]
}

/// Runs kind number `which` on a team with the given sides (the second is empty for an ordinary
/// team), and compares each result with its definition. `root` indexes all members.
fn check(sizes: [usize; 2], which: usize, root: usize, count: usize, large: bool, seed: u8) -> Vec<Member> {
    let sides = [Side { first: 0, size: sizes[0] }, Side { first: sizes[0], size: sizes[1] }];
    let (mut members, mut expected) = (Vec::new(), Vec::new());
    for me in 0..sizes[0] + sizes[1] {
        let side = usize::from(me >= sizes[0]);
        let (local, remote) = (sides[side], (sizes[1] != 0).then_some(sides[1 - side]));
        let place = Place { rank: me - local.first, local, remote };
        let peers = place.peers().first..place.peers().first + place.peers().size;
        let named = match root {
            _ if peers.contains(&root) => Root::Rank(root - peers.start),
            _ if root == me => Root::Here,
            _ => Root::Beside,
        };
        let kind = kinds(named)[which];
        let (mine, served) = (data(me, 0, count), peers.contains(&root));
        let collect = |block| peers.clone().flat_map(|peer| data(peer, block, count)).collect::<Vec<_>>();
        let total = |members: std::ops::Range<usize>| {
            let zip = |low: Vec<_>, high| low.into_iter().zip(high).map(|(a, b)| compose(a, b)).collect();
            members.map(|member| data(member, 0, count)).reduce(zip).unwrap()
        };
        let result = match kind {
            Kind::Broadcast(_) if served => data(root, 0, count),
            Kind::Reduce(_) if root == me => total(peers.clone()),
            Kind::Broadcast(_) | Kind::Reduce(_) => mine.clone(),
            Kind::Allreduce => total(peers.clone()),
            Kind::Scan => total(0..me + 1),
            Kind::Gather(_) if root == me => collect(0),
            Kind::Scatter(_) if served => data(root, place.rank, count),
            Kind::Barrier | Kind::Gather(_) | Kind::Scatter(_) => Vec::new(),
            Kind::Allgather | Kind::AllgatherBoth => collect(0),
            Kind::Alltoall => collect(place.rank),
        };
        let input: Vec<_> = (0..peers.len()).flat_map(|block| data(me, block, count)).collect();
        let in_place = matches!(kind, Kind::Broadcast(_) | Kind::Reduce(_) | Kind::Allreduce | Kind::Scan);
        let output = if in_place { mine } else { vec![[0; 2]; result.len()] };
        let shape = Shape { kind, block: count * 8, unit: 8 };
        members.push(Member::new(place, shape, large, input.as_bytes(), output.as_bytes()));
        expected.push(result);
    }
    simulate(&mut members, &op::kernel(compose), seed);
    let everyone = (1 << members.len()) - 1;
    for (me, (member, expected)) in members.iter().zip(expected).enumerate() {
        let case = (sizes, which, root, count, large, me);
        assert!(member.areas[1] == expected.as_bytes(), "{case:?}");
        assert!(which != 0 || member.heard == everyone, "{case:?} left the barrier early");
    }
    members
}

#[test]
fn every_small_team_is_right_at_every_root() {
    for size in 1..=9 {
        for which in 0..9 {
            for root in 0..size {
                for (count, large) in [(0, false), (0, true), (1, true), (3, false), (11, true)] {
                    check([size, 0], which, root, count, large, root as u8);
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_team_is_right(size in 1..70usize, which in 0..9usize, root: usize, count in 0..40usize, large: bool, seed: u8) {
        check([size, 0], which, root % size, count, large, seed);
    }

    #[test]
    fn any_inter_team_is_right(sizes in [1..20usize, 1..20], root: usize, count in 0..20usize, large: bool, seed: u8) {
        for which in (0..9).filter(|&which| kinds(Root::Here)[which] != Kind::Scan) {
            check(sizes, which, root % (sizes[0] + sizes[1]), count, large, seed);
        }
    }
}

#[test]
fn small_data_takes_logarithmic_time() {
    for size in [64, 100] {
        for which in 0..9 {
            for member in check([size, 0], which, 5, 1, false, 0) {
                let messages = member.schedule.steps.iter().filter(|step| matches!(step, Step::Send(..)));
                assert!(member.depth <= 8 && messages.count() <= 8, "kind {which} among {size}");
            }
        }
    }
}

#[test]
fn large_data_is_sent_a_few_times_at_most() {
    for size in [32, 45] {
        for which in 1..9 {
            let members = check([size, 0], which, 5, 256, true, 0);
            // From the gather on, a collective's data is one block for each member.
            let bytes = 256 * 8 * if which >= 5 { size } else { 1 };
            assert!(members.iter().all(|member| member.bytes_sent <= 3 * bytes), "kind {which} among {size}");
        }
    }
}

#[test]
fn a_float_sum_has_the_same_bits_with_every_algorithm_on_every_rank() {
    for size in 3..=8 {
        let mut results = Vec::new();
        let roots = (0..size).map(|root| Kind::Reduce(root.into()));
        for (kind, large) in roots.chain([Kind::Allreduce]).flat_map(|kind| [(kind, false), (kind, true)]) {
            let member = |rank| {
                let place = Place { rank, local: Side { first: 0, size }, remote: None };
                let values: Vec<f64> = (0..9).map(|index| [1e16, 1.0, -1e16][(rank + index) % 3]).collect();
                Member::new(place, Shape { kind, block: 72, unit: 8 }, large, &[], values.as_bytes())
            };
            let mut members: Vec<_> = (0..size).map(member).collect();
            simulate(&mut members, &op::kernel(op::sum::<f64>), results.len() as u8);
            for (rank, member) in members.iter().enumerate() {
                if kind == Kind::Allreduce || kind == Kind::Reduce(rank.into()) {
                    results.push(member.areas[1].clone());
                }
            }
        }
        assert!(results.iter().all(|result| *result == results[0]), "{size} ranks");
    }
}
