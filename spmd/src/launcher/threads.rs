//! Start-up and shutdown for ranks that are threads of one process.

use std::sync::{Condvar, Mutex, PoisonError};

use crate::error::{Error, Result};
use crate::sync::lock;

/// What the ranks of a job of threads share. A process with no launcher is a group of one.
#[derive(Debug)]
pub(crate) struct ThreadGroup {
    size: usize,
    arrivals: Mutex<Arrivals>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct Arrivals {
    addresses: Vec<(usize, Vec<u8>)>,
    finalized: usize,
    failed: Option<usize>,
}

impl ThreadGroup {
    pub fn new(size: usize) -> ThreadGroup {
        ThreadGroup { size, arrivals: Mutex::default(), changed: Condvar::new() }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The first rank to fail.
    pub fn failed(&self) -> Option<usize> {
        lock(&self.arrivals).failed
    }

    pub fn fail(&self, rank: usize) {
        lock(&self.arrivals).failed.get_or_insert(rank);
        self.changed.notify_all();
    }

    /// Publishes `mine` and returns what every rank published, in rank order.
    pub fn exchange(&self, rank: usize, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let complete = |all: &Arrivals| (all.addresses.len() == self.size).then(|| all.addresses.clone());
        let mut all = self.arrive_and_wait(|all| all.addresses.push((rank, mine.to_vec())), complete)?;
        all.sort_unstable();
        Ok(all.into_iter().map(|(_, address)| address).collect())
    }

    /// The barrier that ends the job. Each rank enters it once.
    pub fn final_barrier(&self) -> Result<()> {
        self.arrive_and_wait(|all| all.finalized += 1, |all| (all.finalized == self.size).then_some(()))
    }

    fn arrive_and_wait<T>(
        &self,
        arrive: impl FnOnce(&mut Arrivals),
        complete: impl Fn(&Arrivals) -> Option<T>,
    ) -> Result<T> {
        let mut arrivals = lock(&self.arrivals);
        arrive(&mut arrivals);
        self.changed.notify_all();
        loop {
            match (complete(&arrivals), arrivals.failed) {
                (Some(value), _) => return Ok(value),
                (None, Some(rank)) => return Err(Error::RankFailed(rank)),
                (None, None) => arrivals = self.changed.wait(arrivals).unwrap_or_else(PoisonError::into_inner),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_failure_ends_an_incomplete_exchange() {
        let group = ThreadGroup::new(3);
        group.fail(2);
        group.fail(0);
        for rank in [2, 0] {
            assert!(matches!(group.exchange(rank, &[rank as u8]), Err(Error::RankFailed(2))));
        }
        assert_eq!(group.exchange(1, &[1]).unwrap(), [[0], [1], [2]]);
    }
}
