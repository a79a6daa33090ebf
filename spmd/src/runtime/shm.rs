//! Barriers and tiny allreduces in one step, when a few ranks share a host.
//!
//! One such collective is a *round*. Each rank posts its contribution in a cache line of its own, which all the others
//! map and read. A rank posts round r + 1 only when it has read all of round r, so two lines would be enough. With
//! four, it can take the line of round r + 2 back from its readers' caches while it waits for round r.
//! A round then costs one transfer between cores, not two.
//!
//! ```text
//! per rank and team, 128 bytes apart:
//! four slots, by round | round | sequence and signature | 48 bytes of data |
//! wake-up request      | the round for which this rank wants to be woken, and the core on which it asked |
//! ```
//!
//! A store wakes nobody. So a rank that has to wait sets its wake-up request, and the last one to post sends it a
//! message.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use rustix::thread::sched_getcpu;
use ucp::{Region, RemoteKey};
use zerocopy::IntoBytes;

use super::migration::SharedRounds;
use crate::error::{Error, Result};
use crate::op::Kernel;

/// How many teams have rounds.
pub(super) const TEAMS: usize = 2;
pub(super) const MAX_BYTES: usize = 8 * WORDS;
/// Past this, everybody reading everybody costs more than rounds of messages.
const MAX_RANKS: usize = 16;
const WORDS: usize = 6;
const SLOTS: usize = 4;
/// How often a blocking call looks at the slots before it goes to serve the network.
const SPINS: usize = 200;

pub(crate) struct ShmRounds {
    rank: usize,
    /// Keeps this rank's page.
    _region: Region,
    pages: Vec<Page>,
    /// Per team, the rounds that this rank has begun and ended.
    begun: [u64; TEAMS],
    ended: [u64; TEAMS],
    /// Zero unless each rank can have a core.
    spins: usize,
    shared_rounds: SharedRounds,
}

/// Rounds count from 1.
#[derive(Clone, Copy)]
pub(super) struct Round {
    team: usize,
    number: u64,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// An earlier round may not have ended.
    Queued,
    /// This rank has posted, and has asked to be woken unless all had.
    Posted,
}

#[repr(C, align(128))]
struct Line {
    round: AtomicU64,
    digest: AtomicU64,
    words: [AtomicU64; WORDS],
}

#[repr(C)]
struct Area {
    slots: [Line; SLOTS],
    wakeup: Wakeup,
}

#[repr(C, align(128))]
struct Wakeup {
    round: AtomicU64,
    /// Relaxed throughout: it is only a hint.
    core: AtomicU64,
}

const _: () = assert!(size_of::<[Area; TEAMS]>() == 1280);

/// A rank's areas, where its key has mapped them.
struct Page {
    key: RemoteKey,
    address: usize,
}

impl Page {
    fn new(key: RemoteKey) -> Option<Page> {
        let view = key.view().ok().filter(|view| view.len() >= size_of::<[Area; TEAMS]>())?;
        let address = view.as_ptr().expose_provenance();
        address.is_multiple_of(align_of::<Area>()).then_some(Page { key, address })
    }

    #[inline(always)]
    fn areas(&self) -> &[Area; TEAMS] {
        // SAFETY: `new` checked the size and alignment of a mapping that the key keeps. It is all atomics.
        unsafe { &*std::ptr::with_exposed_provenance(self.address) }
    }
}

impl ShmRounds {
    /// Whether a job of this size, all on one host, gains by them.
    pub fn suit(size: usize) -> bool {
        (2..=MAX_RANKS).contains(&size)
    }

    /// `keys` are those of each rank's page of zeros, and `region` is this rank's. None if any is not mapped.
    pub fn new(rank: usize, region: Region, keys: Vec<RemoteKey>) -> Option<ShmRounds> {
        let pages: Vec<_> = keys.into_iter().map(Page::new).collect::<Option<_>>()?;
        let has_cores =
            pages.len() == 2 || std::thread::available_parallelism().is_ok_and(|cores| cores.get() >= pages.len());
        let spins = if has_cores { SPINS } else { 0 };
        let (begun, ended, shared_rounds) = Default::default();
        Some(ShmRounds { rank, _region: region, pages, begun, ended, spins, shared_rounds })
    }

    #[inline]
    pub(super) fn begin(&mut self, team: usize) -> Round {
        self.begun[team] += 1;
        Round { team, number: self.begun[team], stage: Stage::Queued }
    }

    /// Posts `data` once the round is due, and tells whether all ranks have posted. If not, the last of them will
    /// call `wake` for this rank.
    #[inline(always)]
    pub(super) fn poll(
        &mut self,
        round: &mut Round,
        digest: u64,
        data: &[u8],
        spin: bool,
        wake: impl FnMut(usize),
    ) -> bool {
        if round.stage == Stage::Queued {
            if self.ended[round.team] + 1 != round.number {
                return false;
            }
            self.post(*round, digest, data);
            round.stage = Stage::Posted;
            if self.is_full(*round, 0) {
                self.wake_others(*round, wake);
                return true;
            }
            if spin && self.spins != 0 && self.is_full(*round, self.spins) {
                return true;
            }
            let wakeup = &self.area(self.rank, *round).wakeup;
            wakeup.core.store(sched_getcpu() as u64, Relaxed);
            // SeqCst: pairs with the load in `wake_others`. Either the last to post sees it, or we see that post.
            wakeup.round.store(round.number, SeqCst);
        }
        self.is_full(*round, 0)
    }

    /// For the last to post: wakes those that have asked for it, and notes whether one did so on this core.
    #[inline(always)]
    fn wake_others(&mut self, round: Round, mut wake: impl FnMut(usize)) {
        let mut is_shared = false;
        for rank in self.others() {
            let wakeup = &self.area(rank, round).wakeup;
            // SeqCst: pairs with the store of a wake-up request.
            if wakeup.round.load(SeqCst) == round.number {
                is_shared |= wakeup.core.load(Relaxed) == sched_getcpu() as u64;
                wake(rank);
            }
        }
        self.shared_rounds.count(is_shared);
    }

    /// Whether this rank should now leave its core.
    #[inline]
    pub(super) fn take_migration(&mut self) -> bool {
        self.shared_rounds.take_due() && self.spins != 0
    }

    #[inline]
    fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|&rank| rank != self.rank)
    }

    #[inline(always)]
    fn area(&self, rank: usize, round: Round) -> &Area {
        &self.pages[rank].areas()[round.team]
    }

    #[inline(always)]
    fn slot(&self, rank: usize, round: Round) -> &Line {
        &self.area(rank, round).slots[round.number as usize % SLOTS]
    }

    fn size(&self) -> usize {
        self.pages.len()
    }

    #[inline(always)]
    fn post(&self, round: Round, digest: u64, data: &[u8]) {
        let slot = self.slot(self.rank, round);
        for (to, &word) in slot.words.iter().zip(&words_of(data)).take(data.len().div_ceil(8)) {
            to.store(word, Relaxed);
        }
        slot.digest.store(digest, Relaxed);
        // SeqCst: pairs with `is_full`, and makes the last to post see all posts and all earlier wake-up requests.
        slot.round.store(round.number, SeqCst);
        // Nobody reads this value: all had read round r - 2 when they posted r - 1.
        self.slot(self.rank, Round { number: round.number + 2, ..round }).digest.store(0, Relaxed);
    }

    /// The ranks that a posted round still waits for, and whether each still has its job.
    pub(super) fn missing(&self, round: Round) -> impl Iterator<Item = (usize, bool)> {
        self.others().filter(move |_| round.stage == Stage::Posted).filter_map(move |rank| {
            let has_job = self.pages[rank].key.view().is_ok();
            // Pairs with the store that revokes the region, so that a post before it is seen.
            fence(Acquire);
            // SeqCst: pairs with `post`.
            (self.slot(rank, round).round.load(SeqCst) != round.number).then_some((rank, has_job))
        })
    }

    /// Whether all the others have posted, within that many further looks.
    #[inline(always)]
    fn is_full(&self, round: Round, mut spins: usize) -> bool {
        for rank in self.others() {
            // SeqCst: pairs with `post`.
            while self.slot(rank, round).round.load(SeqCst) != round.number {
                let Some(left) = spins.checked_sub(1) else { return false };
                spins = left;
                std::hint::spin_loop();
            }
        }
        true
    }

    /// Ends a round that all have posted. `total` holds what this rank did, whose line may have left its cache.
    #[inline(always)]
    pub(super) fn finish(
        &mut self,
        round: Round,
        digest: u64,
        total: &mut [u8],
        kernel: Option<&Kernel>,
    ) -> Result<()> {
        let me = self.rank;
        // Relaxed, here and below: `is_full` has ordered the posts before these loads.
        if self.others().any(|rank| self.slot(rank, round).digest.load(Relaxed) != digest) {
            return self.check_present(round).and(Err(Error::CollectiveMismatch));
        }
        let (len, theirs) =
            (total.len(), |rank| self.slot(rank, round).words.each_ref().map(|word| word.load(Relaxed)));
        match kernel {
            None => {}
            Some(kernel) if self.size() == 2 => kernel(total, &theirs(1 - me).as_bytes()[..len], me == 1),
            Some(kernel) => {
                let fetch = |rank| if rank == me { words_of(total) } else { theirs(rank) };
                let merge = |mut low: Words, high: Words| {
                    kernel(&mut low.as_mut_bytes()[..len], &high.as_bytes()[..len], false);
                    low
                };
                let corners = 1 << self.size().ilog2();
                let words = combine(0..corners, self.size() - corners, &fetch, &merge);
                total.copy_from_slice(&words.as_bytes()[..len]);
            }
        }
        if kernel.is_some() {
            self.check_present(round)?;
        }
        self.ended[round.team] = round.number;
        Ok(())
    }

    /// The page of a rank that drops its job turns to zeros, even while it is read.
    #[inline]
    fn check_present(&self, round: Round) -> Result<()> {
        // Acquire: pairs with no store. It keeps the loads of the page before the one below.
        fence(Acquire);
        let gone = self.others().find(|&rank| self.slot(rank, round).round.load(Relaxed) != round.number);
        gone.map_or(Ok(()), |rank| Err(Error::RankFailed(rank)))
    }
}

type Words = [u64; WORDS];

#[inline(always)]
fn words_of(data: &[u8]) -> Words {
    let mut words = [0; WORDS];
    match data.try_into() {
        // The usual length, without a call of `memcpy`.
        Ok(word) => words[0] = u64::from_ne_bytes(word),
        Err(_) if data.is_empty() => {}
        Err(_) => words.as_mut_bytes()[..data.len()].copy_from_slice(data),
    }
    words
}

/// Combines in the order of the schedules: the first `pairs` corners are two neighbours each, which
/// leaves a power of two, and those are combined by doubling.
fn combine(
    Range { start, end }: Range<usize>,
    pairs: usize,
    fetch: &impl Fn(usize) -> Words,
    merge: &impl Fn(Words, Words) -> Words,
) -> Words {
    let half = |corners| combine(corners, pairs, fetch, merge);
    match end - start {
        1 if start < pairs => merge(fetch(2 * start), fetch(2 * start + 1)),
        1 => fetch(start + pairs),
        _ => merge(half(start..start.midpoint(end)), half(start.midpoint(end)..end)),
    }
}
