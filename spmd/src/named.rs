//! The named split-phase barrier.

use std::sync::{Mutex, MutexGuard};

use crate::error::{Error, Result};
use crate::event::Event;
use crate::team::Team;

/// What a rank tells the [`NamedBarrier`], or expects of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BarrierId {
    /// Agrees with any id.
    Anonymous,
    /// Agrees with the same id. Every value is a name, 0 included.
    Named(u32),
    /// In a notification, fails the phase on every rank. In a wait it is anonymous.
    Mismatch,
}

/// The lowest and highest id among some ranks. With none named, the range is empty.
type Range = [u32; 2];

impl BarrierId {
    fn range(self) -> Range {
        match self {
            BarrierId::Anonymous => [u32::MAX, 0],
            BarrierId::Named(id) => [id, id],
            BarrierId::Mismatch => [0, u32::MAX],
        }
    }

    fn consensus([low, high]: Range) -> BarrierId {
        match low.cmp(&high) {
            std::cmp::Ordering::Greater => BarrierId::Anonymous,
            std::cmp::Ordering::Equal => BarrierId::Named(low),
            std::cmp::Ordering::Less => BarrierId::Mismatch,
        }
    }

    fn admits(self, waiter: BarrierId) -> bool {
        match (self, waiter) {
            (BarrierId::Mismatch, _) => false,
            (BarrierId::Named(agreed), BarrierId::Named(expected)) => agreed == expected,
            _ => true,
        }
    }
}

fn widen(low: Range, high: Range) -> Range {
    [low[0].min(high[0]), low[1].max(high[1])]
}

#[derive(Debug)]
enum Phase {
    Open(Event<Vec<Range>>),
    /// Holds the last consensus.
    Closed(BarrierId),
}

/// A barrier over the whole job that also checks that the ranks are at the same place.
///
/// A phase has two halves, with any work between them: [`notify`](Self::notify), then
/// [`wait`](Self::wait). The notifications combine into one consensus: anonymous if all are, named
/// if all the names agree, and else a mismatch. Each wait is then compared with the consensus,
/// not with the rank's own notification. The barrier does not finish puts or gets.
#[derive(Debug)]
pub struct NamedBarrier {
    team: Team,
    phase: Mutex<Phase>,
}

impl NamedBarrier {
    /// `team` must serve nothing else.
    pub(crate) fn new(team: Team) -> NamedBarrier {
        NamedBarrier { team, phase: Mutex::new(Phase::Closed(BarrierId::Anonymous)) }
    }

    fn phase(&self) -> Result<MutexGuard<'_, Phase>> {
        self.team.runtime().check()?;
        let phase = self.phase.try_lock();
        phase.map_err(|_| Error::Misuse("another thread is in the named barrier"))
    }

    /// Opens a phase, without blocking. Fails if one is open.
    pub fn notify(&self, id: BarrierId) -> Result<()> {
        let mut phase = self.phase()?;
        if matches!(*phase, Phase::Open(_)) {
            return Err(Error::Misuse("the named barrier has an open phase"));
        }
        *phase = Phase::Open(self.team.start_allreduce(vec![id.range()], widen)?);
        Ok(())
    }

    /// Waits until every rank has notified, and closes the phase.
    ///
    /// Gives [`Error::BarrierMismatch`] if the consensus is a mismatch, or names another id.
    pub fn wait(&self, id: BarrierId) -> Result<()> {
        self.close(id, true).map(drop)
    }

    /// Serves the network once. Then acts as [`wait`](Self::wait) and returns `true` if every rank
    /// has notified, and else leaves the phase open.
    pub fn try_wait(&self, id: BarrierId) -> Result<bool> {
        self.close(id, false)
    }

    fn close(&self, id: BarrierId, block: bool) -> Result<bool> {
        let mut phase = self.phase()?;
        let Phase::Open(event) = &mut *phase else {
            return Err(Error::Misuse("the named barrier has no open phase"));
        };
        if !block {
            self.team.runtime().poll()?;
            if !event.is_done() {
                return Ok(false);
            }
        }
        let event = std::mem::take(event);
        *phase = Phase::Closed(BarrierId::Mismatch);
        let consensus = BarrierId::consensus(event.wait()?[0]);
        *phase = Phase::Closed(consensus);
        if consensus.admits(id) { Ok(true) } else { Err(Error::BarrierMismatch) }
    }

    /// A whole phase: [`notify`](Self::notify), then [`wait`](Self::wait).
    pub fn pass(&self, id: BarrierId) -> Result<()> {
        self.notify(id)?;
        self.wait(id)
    }

    /// The consensus of the last phase. Fails while a phase is open.
    pub fn result(&self) -> Result<BarrierId> {
        match *self.phase()? {
            Phase::Open(_) => Err(Error::Misuse("the named barrier has an open phase")),
            Phase::Closed(consensus) => Ok(consensus),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::BarrierId::{Anonymous, Mismatch, Named};
    use super::*;

    #[test]
    fn no_id_is_special() {
        for a in [0, 1, 0xcafe_f00d, u32::MAX] {
            for (left, right, expected) in [
                (Anonymous, Anonymous, Anonymous),
                (Anonymous, Named(a), Named(a)),
                (Named(a), Named(a), Named(a)),
                (Named(a), Named(!a), Mismatch),
                (Mismatch, Named(a), Mismatch),
                (Mismatch, Anonymous, Mismatch),
            ] {
                assert_eq!(BarrierId::consensus(widen(left.range(), right.range())), expected);
                assert_eq!(BarrierId::consensus(widen(right.range(), left.range())), expected);
            }
        }
    }
}
