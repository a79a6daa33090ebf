//! Barriers and tiny allreduces in one step, when a few ranks share a host.
//!
//! Each rank posts its contribution in a cache line of its own, which all the others map and read.
//! A rank posts turn t + 1 only when it has read all of turn t, so two lines would be enough. With
//! four, it can take the line of turn t + 2 back from its readers' caches while it waits for turn t.
//! A turn then costs one transfer between cores, not two.
//!
//! ```text
//! per rank and board, 128 bytes apart:
//! four slots, by turn | turn | sequence and signature | 48 bytes of data |
//! bell                | the turn for which this rank wants to be woken   |
//! ```
//!
//! A store wakes nobody. So a rank that has to wait sets its bell, and the last one to post sends
//! it a notice.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use ucp::RemoteKey;
use zerocopy::IntoBytes;

use super::context;
use super::control::Label;
use crate::op::Kernel;
use crate::schedule::{Kind, Shape};
use crate::segment::Directory;
use crate::team::roster::{Lane, Roster};
use crate::{Error, Result, Team, op, page_size};

/// Past this, everybody reading everybody costs more than rounds of messages.
const MAX_RANKS: usize = 16;
const WORDS: usize = 6;
const SLOTS: usize = 4;
/// The teams that have a board.
const CONTEXTS: [u32; 2] = [context::WORLD, context::NAMED_BARRIER];

pub(crate) struct Boards {
    /// Keeps this rank's page.
    _directory: Directory,
    pages: Vec<Page>,
    /// Per board, the turns that this rank has begun and ended. The worker's lock orders the accesses.
    begun: [AtomicU64; 2],
    ended: [AtomicU64; 2],
    /// Whether each rank can have a core, so that waiting for a moment is worth it.
    pub roomy: bool,
}

/// One collective on a board. Turns count from 1.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    board: usize,
    number: u64,
    pub posted: bool,
    pub rang: bool,
}

#[repr(C, align(128))]
struct Line {
    turn: AtomicU64,
    label: AtomicU64,
    words: [AtomicU64; WORDS],
}

#[repr(C)]
struct Board {
    slots: [Line; SLOTS],
    bell: Line,
}

const _: () = assert!(size_of::<[Board; CONTEXTS.len()]>() == 1280);

/// A rank's boards, where its key has mapped them.
struct Page {
    key: RemoteKey,
    address: usize,
}

impl Page {
    fn new(key: RemoteKey) -> Option<Page> {
        let view = key.view().ok().filter(|view| view.len() >= size_of::<[Board; CONTEXTS.len()]>())?;
        let address = view.as_ptr().expose_provenance();
        address.is_multiple_of(align_of::<Board>()).then_some(Page { key, address })
    }

    #[inline(always)]
    fn boards(&self) -> &[Board; CONTEXTS.len()] {
        // SAFETY: `new` checked the size and alignment of a mapping that the key keeps. It is all atomics.
        unsafe { &*std::ptr::with_exposed_provenance(self.address) }
    }
}

impl Boards {
    /// Collective over all ranks. All get boards, or none does.
    pub fn open(team: &Team) -> Result<Option<Boards>> {
        let (runtime, size) = (team.runtime(), team.size());
        if !(2..=MAX_RANKS).contains(&size) || runtime.local_size != size {
            return Ok(None);
        }
        let directory = Directory::gather(team, page_size())?;
        let page = |rank| runtime.enter(|worker, _| directory.key(worker, &runtime.peers, rank).cloned());
        let keys = (0..size).map(page).collect::<Result<Vec<_>>>()?;
        let pages: Vec<_> = keys.into_iter().filter_map(Page::new).collect();
        let mut mapped = [u8::from(pages.len() == size)];
        team.allreduce(&mut mapped, op::all)?;
        let roomy = size == 2 || std::thread::available_parallelism().is_ok_and(|cores| cores.get() >= size);
        let (begun, ended) = Default::default();
        Ok((mapped == [1]).then_some(Boards { _directory: directory, pages, begun, ended, roomy }))
    }

    /// Takes the next turn, if the collective is one for a board.
    pub(super) fn admit(&self, roster: &Roster, shape: Shape) -> Option<Turn> {
        let fits = matches!(shape.kind, Kind::Barrier | Kind::Allreduce) && shape.block <= 8 * WORDS;
        let board = CONTEXTS.iter().position(|&context| context == roster.me().context);
        let board = board.filter(|_| fits && roster.lane == Lane::Collective)?;
        let number = self.begun[board].load(Relaxed) + 1;
        self.begun[board].store(number, Relaxed);
        Some(Turn { board, number, posted: false, rang: false })
    }

    #[inline(always)]
    fn board(&self, rank: usize, turn: Turn) -> &Board {
        &self.pages[rank].boards()[turn.board]
    }

    #[inline(always)]
    fn slot(&self, rank: usize, turn: Turn) -> &Line {
        &self.board(rank, turn).slots[turn.number as usize % SLOTS]
    }

    pub(super) fn size(&self) -> usize {
        self.pages.len()
    }

    pub(super) fn is_due(&self, turn: Turn) -> bool {
        self.ended[turn.board].load(Relaxed) + 1 == turn.number
    }

    #[inline(always)]
    pub(super) fn post(&self, me: usize, turn: Turn, label: Label, data: &[u8]) {
        let slot = self.slot(me, turn);
        for (to, &word) in slot.words.iter().zip(&words_of(data)).take(data.len().div_ceil(8)) {
            to.store(word, Relaxed);
        }
        slot.label.store(label.digest(), Relaxed);
        // SeqCst: pairs with `is_full`, and makes the last to post see all posts and all earlier bells.
        slot.turn.store(turn.number, SeqCst);
        // Nobody reads this value: all had read turn t - 2 when they posted t - 1.
        self.slot(me, Turn { number: turn.number + 2, ..turn }).label.store(0, Relaxed);
    }

    /// It fails if the rank has dropped its job without posting.
    pub(super) fn has_posted(&self, rank: usize, turn: Turn) -> Result<bool> {
        let has_job = self.pages[rank].key.view().is_ok();
        // Pairs with the store that revokes the region, so that a post before it is seen.
        fence(Acquire);
        let posted = self.slot(rank, turn).turn.load(SeqCst) == turn.number;
        if posted || has_job { Ok(posted) } else { Err(Error::RankFailed(rank)) }
    }

    /// Whether all the others have posted, within that many further looks.
    #[inline(always)]
    pub(super) fn is_full(&self, me: usize, turn: Turn, mut glances: usize) -> bool {
        for rank in (0..self.size()).filter(|&rank| rank != me) {
            while self.slot(rank, turn).turn.load(SeqCst) != turn.number {
                let Some(left) = glances.checked_sub(1) else { return false };
                glances = left;
                std::hint::spin_loop();
            }
        }
        true
    }

    /// Asks to be woken. The caller must then look at the posts again.
    pub(super) fn ring(&self, me: usize, turn: Turn) {
        // SeqCst: pairs with `has_rung`. Either the last to post sees it, or we see that post.
        self.board(me, turn).bell.turn.store(turn.number, SeqCst);
    }

    #[inline(always)]
    pub(super) fn has_rung(&self, rank: usize, turn: Turn) -> bool {
        self.board(rank, turn).bell.turn.load(SeqCst) == turn.number
    }

    /// Ends a turn that all have posted. `total` holds what this rank did, whose line may have left its cache.
    #[inline(always)]
    pub(super) fn read(
        &self,
        me: usize,
        turn: Turn,
        label: Label,
        total: &mut [u8],
        kernel: Option<&Kernel>,
    ) -> Result<()> {
        if (0..self.size()).any(|rank| rank != me && self.slot(rank, turn).label.load(Relaxed) != label.digest()) {
            return Err(Error::CollectiveMismatch);
        }
        let (len, theirs) = (total.len(), |rank| self.slot(rank, turn).words.each_ref().map(|word| word.load(Relaxed)));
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
        self.ended[turn.board].store(turn.number, Relaxed);
        Ok(())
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
