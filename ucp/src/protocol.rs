//! Which protocol carries a message of each size: a pure function of a transport's attributes.

use std::fmt;
use std::ops::RangeInclusive;

use uct::{Attributes, Cost};

use crate::limits;

/// A way to send a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// At once, in the transport's smallest frame.
    Short,
    /// At once, copied into one frame.
    Copied,
    /// At once, in several frames.
    Fragmented,
    /// Rendezvous: announced, then sent in frames when a receive has matched. While none come, the receiver
    /// copies by cross-memory attach where it can; a message that it finishes so is counted as [`Pull`](Self::Pull).
    Pipeline,
    /// Rendezvous: the receiver copies by cross-memory attach. Falls back to the pipeline.
    Pull,
    /// Rendezvous: the receiver copies through a mapping. Falls back to the two above.
    Mapped,
    /// Rendezvous: the receiver's device copies by RDMA read. Falls back to the pipeline.
    Read,
}

impl Protocol {
    /// Every protocol.
    pub const ALL: &[Self] =
        &[Self::Short, Self::Copied, Self::Fragmented, Self::Pipeline, Self::Pull, Self::Mapped, Self::Read];

    /// Whether the sender keeps the data until a receive has matched.
    #[inline]
    pub fn is_rendezvous(self) -> bool {
        !matches!(self, Self::Short | Self::Copied | Self::Fragmented)
    }

    /// The name in tables and counters.
    pub fn name(self) -> &'static str {
        match self {
            Self::Short => "short",
            Self::Copied => "copied",
            Self::Fragmented => "fragmented",
            Self::Pipeline => "rendezvous-pipeline",
            Self::Pull => "rendezvous-cma",
            Self::Mapped => "rendezvous-mapped",
            Self::Read => "rendezvous-rdma-read",
        }
    }
}

/// The kinds of send buffer that have different choices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// Contiguous, on the heap or anywhere else.
    Ordinary,
    /// A span of a region that the library allocated. On `verbs`, any bytes of a region that grants reading.
    Allocated,
    /// Several parts, or a datatype.
    Scattered,
}

impl Memory {
    /// Every kind.
    pub const ALL: &[Self] = &[Self::Ordinary, Self::Allocated, Self::Scattered];

    /// The name in tables.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ordinary => "ordinary",
            Self::Allocated => "allocated",
            Self::Scattered => "scattered",
        }
    }
}

/// Nanoseconds per byte that an eager message costs on average, because it may have to be stored and copied again.
const UNEXPECTED_COPY: f64 = 0.01;
/// Nanoseconds for what both sides keep and look up in a handshake.
const BOOKKEEPING: f64 = 1000.0;
/// The tag, or the id, that each frame begins with.
const KEY: usize = 8;

#[derive(Clone, Debug)]
struct Candidate {
    protocol: Protocol,
    sizes: RangeInclusive<usize>,
    cost: Cost,
}

fn candidates(link: &Attributes, memory: Memory, threshold: Option<usize>) -> Vec<Candidate> {
    let Cost { fixed, per_byte, .. } = link.message;
    let in_frames = per_byte + fixed / link.am.bcopy as f64;
    let handshake = 2.0 * (link.latency + fixed) + BOOKKEEPING;
    let after_handshake = |cost: Cost| Cost::new(handshake + cost.fixed, cost.per_byte);
    // The announcement takes the place of the data's frame, and only the acknowledgement is extra.
    let after_offer = |cost: Cost| Cost::new(2.0 * fixed + cost.fixed, cost.per_byte);
    // A loan needs no handshake and no registration, but two round trips of the receiver's device.
    let by_read = |cost: Cost| match memory {
        Memory::Allocated => after_offer(Cost::new(4.0 * link.latency, cost.per_byte)),
        _ => after_handshake(cost),
    };
    let longest_eager = threshold.map_or(limits::EAGER, |_| usize::MAX);
    let all = [
        (Protocol::Short, link.am.short.saturating_sub(KEY), Some(Cost::new(0.75 * fixed, per_byte + UNEXPECTED_COPY))),
        (Protocol::Copied, link.am.bcopy - KEY, Some(Cost::new(fixed, per_byte + UNEXPECTED_COPY))),
        (Protocol::Fragmented, longest_eager, Some(Cost::new(2.0 * fixed, in_frames + UNEXPECTED_COPY))),
        (Protocol::Pipeline, usize::MAX, Some(after_handshake(Cost::new(fixed, in_frames)))),
        (Protocol::Pull, usize::MAX, link.pull.filter(|_| memory != Memory::Scattered).map(after_offer)),
        (Protocol::Mapped, usize::MAX, link.mapped.filter(|_| memory == Memory::Allocated).map(after_offer)),
        (Protocol::Read, usize::MAX, link.read.filter(|_| memory != Memory::Scattered).map(by_read)),
    ];
    let limited = all.into_iter().filter_map(|(protocol, longest, cost)| {
        let sizes = match threshold {
            None => 0..=longest,
            Some(threshold) if protocol.is_rendezvous() => threshold..=longest,
            Some(threshold) => 0..=longest.min(threshold.checked_sub(1)?),
        };
        Some(Candidate { protocol, sizes, cost: cost? })
    });
    limited.collect()
}

/// The cheapest candidate for one size; among equals, the first.
fn cheapest(candidates: &[Candidate], size: usize) -> Option<&Candidate> {
    let usable = candidates.iter().filter(|candidate| candidate.sizes.contains(&size));
    usable.min_by(|one, other| one.cost.of(size).total_cmp(&other.cost.of(size)))
}

/// The cheapest candidate for every size. Costs are straight lines, so the winner can change only
/// where a range begins or ends, or two lines cross.
fn envelope(candidates: &[Candidate]) -> Vec<Candidate> {
    let mut starts = vec![0];
    for one in candidates {
        starts.extend([*one.sizes.start(), one.sizes.end().saturating_add(1)]);
        for other in candidates {
            let crossing = ((other.cost.fixed - one.cost.fixed) / (one.cost.per_byte - other.cost.per_byte)) as usize;
            starts.extend([crossing, crossing.saturating_add(1), crossing.saturating_add(2)]);
        }
    }
    // No buffer is that long, and costs there are too coarse to compare.
    starts.retain(|&start| start < 1 << 48);
    starts.sort_unstable();
    let mut rows: Vec<Candidate> = Vec::new();
    for start in starts {
        let Some(best) = cheapest(candidates, start) else { continue };
        match rows.last_mut() {
            Some(last) if last.protocol == best.protocol => continue,
            Some(last) => last.sizes = *last.sizes.start()..=start - 1,
            None => {}
        }
        rows.push(Candidate { sizes: start..=usize::MAX, ..*best });
    }
    rows
}

/// The protocol for each size of message on one transport. It prints as a table.
#[derive(Clone, Debug)]
pub struct ProtocolTable {
    /// By kind of memory.
    chosen: Vec<Vec<Candidate>>,
    /// The same, for messages that have to be announced whatever their size.
    announced: Vec<Vec<Candidate>>,
    latency: f64,
}

impl ProtocolTable {
    /// The choices for a transport, with `UCX_RNDV_THRESH` if that is set.
    pub(crate) fn new(link: &Attributes, threshold: Option<usize>) -> Self {
        let tables =
            |threshold| Memory::ALL.iter().map(|&memory| envelope(&candidates(link, memory, threshold))).collect();
        Self { chosen: tables(threshold), announced: tables(Some(0)), latency: link.latency }
    }

    fn row(rows: &[Candidate], size: usize) -> &Candidate {
        &rows[rows.partition_point(|row| *row.sizes.end() < size)]
    }

    /// The protocol for a message of `size` bytes.
    pub fn select(&self, memory: Memory, size: usize) -> Protocol {
        Self::row(&self.chosen[memory as usize], size).protocol
    }

    pub(crate) fn select_rendezvous(&self, memory: Memory, size: usize) -> Protocol {
        Self::row(&self.announced[memory as usize], size).protocol
    }

    /// The model's time for such a message, in nanoseconds.
    pub fn estimate(&self, memory: Memory, size: usize) -> f64 {
        self.latency + Self::row(&self.chosen[memory as usize], size).cost.of(size)
    }

    /// The ranges of sizes, from zero up, with the protocol of each.
    pub fn rows(&self, memory: Memory) -> impl Iterator<Item = (RangeInclusive<usize>, Protocol)> {
        self.chosen[memory as usize].iter().map(|row| (row.sizes.clone(), row.protocol))
    }

    pub(crate) fn single_frame_limits(&self) -> SingleFrameLimits {
        let [ordinary, allocated, scattered] = [Memory::Ordinary, Memory::Allocated, Memory::Scattered].map(|memory| {
            let longer =
                self.rows(memory).find(|(_, protocol)| !matches!(protocol, Protocol::Short | Protocol::Copied));
            longer.map_or(0, |(sizes, _)| *sizes.start())
        });
        SingleFrameLimits { unallocated: ordinary.min(scattered), allocated }
    }
}

/// The sizes below which messages take one frame.
#[derive(Clone, Copy, Default)]
pub(crate) struct SingleFrameLimits {
    pub unallocated: usize,
    /// It may be lower, since a peer can copy such memory by itself.
    pub allocated: usize,
}

impl fmt::Display for ProtocolTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<10} {:>18}  protocol", "buffer", "bytes")?;
        for &memory in Memory::ALL {
            for (sizes, protocol) in self.rows(memory) {
                let end = if *sizes.end() == usize::MAX { "inf".to_owned() } else { sizes.end().to_string() };
                writeln!(f, "{:<10} {:>18}  {}", memory.name(), format!("{}..{end}", sizes.start()), protocol.name())?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use uct::{Interface, MemoryDomain, Transport};

    use super::*;

    fn cost() -> impl Strategy<Value = Cost> {
        (1.0..3000.0, 0.01..2.0).prop_map(|(fixed, per_byte)| Cost::new(fixed, per_byte))
    }

    fn attributes() -> Attributes {
        let domain = MemoryDomain::new(ucs::Settings::default()).unwrap();
        Interface::builder(&domain, Transport::InProcess).open().unwrap().attributes().clone()
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(100) })]

        #[test]
        fn the_table_agrees_with_brute_force(
            (message, pull, mapped) in (cost(), proptest::option::of(cost()), proptest::option::of(cost())),
            (latency, short, frame) in (1.0..2000.0, 0..100usize, 100..9000usize),
            threshold in proptest::option::of(prop_oneof![Just(0), Just(usize::MAX), 0..10_000usize]),
        ) {
            let mut link = attributes();
            (link.message, link.pull, link.mapped, link.latency, link.am.short, link.am.bcopy) = (message, pull, mapped, latency, short, frame);
            let table = ProtocolTable::new(&link, threshold);
            for &memory in Memory::ALL {
                let candidates = candidates(&link, memory, threshold);
                for size in (0..10_000).chain((10_000..400_000).step_by(97)).chain((19..40).map(|shift| 1 << shift)) {
                    let protocol = table.select(memory, size);
                    prop_assert_eq!(Some(protocol), cheapest(&candidates, size).map(|best| best.protocol), "{} bytes", size);
                    prop_assert!(threshold.is_none_or(|threshold| protocol.is_rendezvous() == (size >= threshold)));
                    let limits = table.single_frame_limits();
                    let limit = if memory == Memory::Allocated { limits.allocated } else { limits.unallocated };
                    prop_assert!(size >= limit || (size + KEY <= frame && !protocol.is_rendezvous()));
                }
            }
        }
    }
}
