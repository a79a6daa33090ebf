//! Puts, gets and flushes that a local target leaves in the ring, carried out by their initiator instead.
//!
//! A message is the faster way to a target that polls, and cross-memory attach the only way to one that does not. An
//! initiator cannot know which it has, so it sends, and takes back what is not served soon.

use std::iter::once;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ucs::{Result, View};
use zerocopy::{FromBytes, IntoBytes};

use super::wire::{Get, Place, refusal_code};
use crate::limits;
use crate::memory::{Attached, Attachment, Block, Copier, Ranges, RegionName, RemoteKey};
use crate::transport::Progress;
use crate::transport::frame_id::{ANSWER, FLUSH, GET, PUT, REFUSAL};

/// A target that has served nothing for this long is taken to be busy. That is the time of a few system calls.
pub(super) const PATIENCE: Duration = Duration::from_micros(5);
/// So many of the latest regions are remembered at least. A ring holds no more frames.
const REGIONS: usize = 256;
/// The bytes of answers past which no more are asked for, but for more on a ring above the smallest. Their count stays
/// within half of a ring's slots. An answer that found no room would wait for the target's progress.
pub(super) const AWAITED: usize = 16 * 1024;
/// How often in a row a sleep is put off for a target that is serving. One that is stopped must not keep us awake.
pub(super) const POSTPONEMENTS: u8 = 100;
/// How often in a row a recall is put off for a target that puts or gets itself. It may never stop to make progress.
pub(super) const EXCUSES: u8 = 16;

/// Whether the initiator waits for the target, and what it has seen of it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(in crate::interface) enum Watch {
    #[default]
    Off,
    New,
    /// When it first looked, or last found that the count of requests done had changed, and that count.
    Since(Instant, Option<u64>),
}

impl Watch {
    /// The next state, and whether to recall. `done` takes a cache line from the target, so it is called rarely.
    pub fn step(self, now: Instant, done: impl FnOnce() -> u64) -> (Self, bool) {
        match self {
            Self::Off => (self, false),
            Self::New => (Self::Since(now, None), false),
            Self::Since(then, _) if now - then < PATIENCE => (self, false),
            Self::Since(_, before) => {
                let done = Some(done());
                (Self::Since(now, done), done == before)
            }
        }
    }
}

/// The regions that a connection's requests have named, and that attach may reach.
#[derive(Default)]
pub(in crate::interface) struct Regions {
    last: Option<RegionName>,
    newer: HashMap<RegionName, Arc<Attached>>,
    older: HashMap<RegionName, Arc<Attached>>,
    /// What was last seen of their owner's own calls of attach.
    owners_calls: u64,
}

impl Regions {
    #[inline]
    pub(super) fn note(&mut self, key: &RemoteKey) {
        if let Some(region) = key.attached().filter(|_| self.last != Some(key.name())) {
            self.insert(key.name(), region);
        }
    }

    #[inline(never)]
    fn insert(&mut self, name: RegionName, region: &Arc<Attached>) {
        if self.newer.len() > REGIONS {
            self.older = std::mem::take(&mut self.newer);
        }
        self.last = Some(name);
        self.newer.entry(name).or_insert_with(|| region.clone());
    }

    /// Whether their owner is attaching to anyone, or has since this was last asked.
    pub(super) fn has_owner_attached(&mut self) -> bool {
        let region = self.last.and_then(|name| self.newer.get(&name));
        region.is_some_and(|region| region.has_owner_attached(&mut self.owners_calls))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.last.is_none()
    }
}

/// Does a target's work by cross-memory attach.
pub(in crate::interface) struct Recall<'a> {
    pub regions: &'a Regions,
    pub attachment: &'a mut Attachment,
    pub ranges: &'a mut Ranges,
}

impl Recall<'_> {
    /// Carries out request frames in order, as far as it can, and gives the answers that the target would have sent.
    pub fn carry_out(&mut self, frames: &[(u8, View<'_>)], progress: &mut Progress) -> Vec<(u8, Vec<u8>)> {
        let (mut answers, frames) = (Vec::new(), self.put_together(frames, progress));
        for &(id, frame) in frames {
            let outcome = match id {
                PUT => self.put(frame).map(|is_put| is_put.then(Vec::new)),
                GET => self.get(frame),
                FLUSH => Ok(Some(Vec::new())),
                _ => Ok(None),
            };
            let Some(outcome) = outcome.transpose() else { break };
            match (id, outcome.map_err(|error| refusal_code(error.kind()))) {
                (PUT, Err(code)) if progress.refusal == 0 => progress.refusal = code + 1,
                (PUT, _) => {}
                (FLUSH, _) => answers.push(flush_answer(progress)),
                (_, Ok(bytes)) => answers.push((ANSWER, bytes)),
                (_, Err(code)) => answers.push((REFUSAL, vec![code])),
            }
            progress.done += 1;
        }
        answers
    }

    /// Carries out the puts to one region that come first with one system call, if it can, and gives the frames left.
    fn put_together<'f>(&mut self, frames: &'f [(u8, View<'f>)], progress: &mut Progress) -> &'f [(u8, View<'f>)] {
        let region = |&(id, frame): &(u8, View<'_>)| (id == PUT).then(|| header::<Place>(frame).region);
        let Some(first) = frames.first().and_then(region) else { return frames };
        let count = frames.iter().take_while(|frame| region(frame) == Some(first)).count();
        let blocks = || frames[..count].iter().map(|&(_, frame)| block_of(frame));
        if count == 1 {
            return frames;
        }
        self.ranges.take_written();
        // What has not landed is tried again one by one, which shows why.
        _ = self.copier(first).map(|copier| copier.write(blocks()));
        let ends = blocks().scan(self.ranges.take_written(), |left, (data, _)| {
            left.checked_sub(data.len()).filter(|_| *left > 0).map(|rest| *left = rest)
        });
        let landed = ends.count();
        progress.done += landed as u64;
        &frames[landed..]
    }

    fn copier(&mut self, name: RegionName) -> Option<Copier<'_>> {
        let Regions { newer, older, .. } = self.regions;
        let region = newer.get(&name).or_else(|| older.get(&name)).filter(|_| !self.attachment.is_lost())?;
        Some(Copier::new(region, self.attachment, self.ranges))
    }

    fn put(&mut self, frame: View<'_>) -> Result<bool> {
        self.copier(header::<Place>(frame).region).map_or(Ok(false), |copier| copier.write(once(block_of(frame))))
    }

    fn get(&mut self, frame: View<'_>) -> Result<Option<Vec<u8>>> {
        let Get { place: Place { region, offset }, len } = header(frame);
        let Some(copier) = self.copier(region) else { return Ok(None) };
        // The peer can write the ring, so even our own frame is not trusted.
        let mut bytes = vec![0; limits::AWAITED_BYTES.min(len.get() as usize)];
        let whole = [Block { local: 0, remote: offset.get(), len: bytes.len() }];
        Ok(copier.read(once(((&mut bytes).into(), whole)))?.then_some(bytes))
    }
}

/// The answer to a flush, which reports the first refusal since the last.
pub(in crate::interface) fn flush_answer(progress: &mut Progress) -> (u8, Vec<u8>) {
    std::mem::take(&mut progress.refusal).checked_sub(1).map_or((ANSWER, Vec::new()), |code| (REFUSAL, vec![code]))
}

/// The data of a put's frame, and where it goes.
fn block_of(frame: View<'_>) -> (View<'_>, [Block; 1]) {
    let data = frame.part(size_of::<Place>(), usize::MAX);
    (data, [Block { local: 0, remote: header::<Place>(frame).offset.get(), len: data.len() }])
}

fn header<T: FromBytes + IntoBytes>(frame: View<'_>) -> T {
    let mut header = T::new_zeroed();
    ucs::ViewMut::from(header.as_mut_bytes()).copy_from(frame);
    header
}

#[cfg(test)]
mod tests {
    use super::Watch::{New, Off, Since};
    use super::*;

    #[test]
    fn only_a_target_that_has_stood_still_is_recalled_from() {
        let then = Instant::now();
        let [soon, late] = [PATIENCE / 2, PATIENCE].map(|wait| then + wait);
        // `None`: the count must not be read.
        let table = [
            (Off, late, None, Off, false),
            (New, then, None, Since(then, None), false),
            (Since(then, Some(3)), soon, None, Since(then, Some(3)), false),
            (Since(then, None), late, Some(3), Since(late, Some(3)), false),
            (Since(then, Some(2)), late, Some(3), Since(late, Some(3)), false),
            (Since(then, Some(3)), late, Some(3), Since(late, Some(3)), true),
        ];
        for (before, now, done, after, recalls) in table {
            assert_eq!(before.step(now, || done.unwrap()), (after, recalls), "{before:?}");
        }
    }
}
