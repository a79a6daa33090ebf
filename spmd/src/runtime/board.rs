//! Barriers and tiny allreduces in one step, when a few ranks share a host.
//!
//! Each rank posts its contribution in a cache line of its own, which all the others map and read.
//! A rank posts turn t + 1 only when it has read all of turn t, so two lines are enough.
//!
//! ```text
//! per rank and board, 128 bytes apart:
//! even turns | turn | sequence and signature | 48 bytes of data |
//! odd turns  | the same                                         |
//! bell       | the turn for which this rank wants to be woken   |
//! ```
//!
//! A store wakes nobody. So a rank that has to wait sets its bell, and the last one to post sends
//! it a notice.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use ucp::RemoteKey;
use zerocopy::IntoBytes;

use super::context;
use super::control::Label;
use crate::schedule::{Kind, Shape};
use crate::segment::Directory;
use crate::team::roster::{Lane, Roster};
use crate::{Error, Result, Team, op, page_size};

/// Past this, everybody reading everybody costs more than rounds of messages.
const MAX_RANKS: usize = 16;
const WORDS: usize = 6;
const LINE: usize = 128;
const BELL: usize = 2 * LINE;
const BOARD: usize = 3 * LINE;
/// The teams that have a board.
const CONTEXTS: [u32; 2] = [context::WORLD, context::NAMED_BARRIER];

pub(crate) struct Boards {
    /// Keeps this rank's page.
    _directory: Directory,
    pages: Vec<RemoteKey>,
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

impl Boards {
    /// Collective over all ranks. All get boards, or none does.
    pub fn open(team: &Team) -> Result<Option<Boards>> {
        let (runtime, size) = (team.runtime(), team.size());
        if !(2..=MAX_RANKS).contains(&size) || runtime.local_size != size {
            return Ok(None);
        }
        let directory = Directory::gather(team, page_size())?;
        let page = |rank| runtime.enter(|worker, _| directory.key(worker, &runtime.peers, rank).cloned());
        let pages = (0..size).map(page).collect::<Result<Vec<_>>>()?;
        let mut mapped = [u8::from(pages.iter().all(RemoteKey::is_mapped))];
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

    /// It fails once the rank has dropped its job.
    fn word(&self, rank: usize, turn: Turn, offset: usize) -> Result<&AtomicU64> {
        let word = self.pages[rank].view().and_then(|page| page.word64(turn.board * BOARD + offset));
        word.map_err(|_| Error::RankFailed(rank))
    }

    fn slot(&self, rank: usize, turn: Turn, word: usize) -> Result<&AtomicU64> {
        self.word(rank, turn, turn.number as usize % 2 * LINE + 8 * word)
    }

    pub(super) fn is_due(&self, turn: Turn) -> bool {
        self.ended[turn.board].load(Relaxed) + 1 == turn.number
    }

    pub(super) fn post(&self, me: usize, turn: Turn, label: Label, data: &[u8]) -> Result<()> {
        let mut words = [0u64; WORDS];
        words.as_mut_bytes()[..data.len()].copy_from_slice(data);
        let line = [self.slot(me, turn, 0)?, self.slot(me, turn, 1)?];
        for (index, &word) in words[..data.len().div_ceil(8)].iter().enumerate() {
            self.slot(me, turn, 2 + index)?.store(word, Relaxed);
        }
        line[1].store(label.digest(), Relaxed);
        // SeqCst: pairs with `has_posted`, and makes the last to post see all posts and all earlier bells.
        line[0].store(turn.number, SeqCst);
        Ok(())
    }

    pub(super) fn has_posted(&self, rank: usize, turn: Turn) -> Result<bool> {
        Ok(self.slot(rank, turn, 0)?.load(SeqCst) == turn.number)
    }

    /// Asks to be woken. The caller must then look at the posts again.
    pub(super) fn ring(&self, me: usize, turn: Turn) -> Result<()> {
        // SeqCst: pairs with `has_rung`. Either the last to post sees it, or we see that post.
        self.word(me, turn, BELL).map(|bell| bell.store(turn.number, SeqCst))
    }

    pub(super) fn has_rung(&self, rank: usize, turn: Turn) -> bool {
        self.word(rank, turn, BELL).is_ok_and(|bell| bell.load(SeqCst) == turn.number)
    }

    /// Ends a turn that all have posted. It combines in the order of the schedules: neighbours
    /// until a power of two is left, and then by doubling.
    pub(super) fn read(
        &self,
        turn: Turn,
        label: Label,
        total: &mut [u8],
        combine: impl Fn(&mut [u8], &[u8]),
    ) -> Result<()> {
        let (size, len) = (self.pages.len(), total.len());
        for rank in 0..size {
            if self.slot(rank, turn, 1)?.load(Relaxed) != label.digest() {
                return Err(Error::CollectiveMismatch);
            }
        }
        if len != 0 {
            let fetch = |rank| {
                let mut words = [0u64; WORDS];
                for (index, word) in words[..len.div_ceil(8)].iter_mut().enumerate() {
                    *word = self.slot(rank, turn, 2 + index)?.load(Relaxed);
                }
                Ok::<_, Error>(words)
            };
            let merge = |low: &mut [u64; WORDS], high: [u64; WORDS]| {
                combine(&mut low.as_mut_bytes()[..len], &high.as_bytes()[..len])
            };
            let mut count = 1 << size.ilog2();
            let (pairs, mut corners) = (size - count, [[0u64; WORDS]; MAX_RANKS]);
            for (corner, value) in corners[..count].iter_mut().enumerate() {
                *value = fetch(corner + corner.min(pairs))?;
                if corner < pairs {
                    merge(value, fetch(2 * corner + 1)?);
                }
            }
            while count > 1 {
                count /= 2;
                for corner in 0..count {
                    let high = corners[2 * corner + 1];
                    corners[corner] = corners[2 * corner];
                    merge(&mut corners[corner], high);
                }
            }
            total.copy_from_slice(&corners[0].as_bytes()[..len]);
        }
        self.ended[turn.board].store(turn.number, Relaxed);
        Ok(())
    }
}
