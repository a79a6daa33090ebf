//! Whoever started the job: it introduces the ranks, and ends them.

use std::io::Write;
use std::sync::{Arc, Condvar, Mutex};

use super::lock;
use crate::{Error, Result, pmi};

/// What the ranks of a job of threads share. A process with no launcher has a crew of one.
#[derive(Debug, Default)]
pub(crate) struct Crew {
    roll: Mutex<Roll>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct Roll {
    addresses: Vec<(usize, Vec<u8>)>,
    departed: usize,
    failed: Option<usize>,
}

impl Crew {
    /// The first rank to fail.
    pub fn failed(&self) -> Option<usize> {
        lock(&self.roll).failed
    }

    pub fn fail(&self, rank: usize) {
        lock(&self.roll).failed.get_or_insert(rank);
        self.changed.notify_all();
    }

    /// Signs the roll, and waits until it is `complete`.
    fn meet<T>(&self, sign: impl FnOnce(&mut Roll), complete: impl Fn(&Roll) -> Option<T>) -> Result<T> {
        let mut roll = lock(&self.roll);
        sign(&mut roll);
        self.changed.notify_all();
        loop {
            match (complete(&roll), roll.failed) {
                (Some(value), _) => return Ok(value),
                (None, Some(rank)) => return Err(Error::RankFailed(rank)),
                (None, None) => roll = self.changed.wait(roll).unwrap_or_else(std::sync::PoisonError::into_inner),
            }
        }
    }
}

#[derive(Debug)]
pub(crate) struct Launcher {
    pub rank: usize,
    pub size: usize,
    link: Link,
}

#[derive(Debug)]
enum Link {
    Pmi(Mutex<pmi::Client>),
    Threads(Arc<Crew>),
}

impl Launcher {
    pub fn from_env() -> Result<Launcher> {
        Ok(match pmi::Client::from_env()? {
            Some(client) => Launcher { rank: client.rank, size: client.size, link: Link::Pmi(Mutex::new(client)) },
            None => Launcher::of_threads(Arc::default(), 0, 1),
        })
    }

    pub fn of_threads(crew: Arc<Crew>, rank: usize, size: usize) -> Launcher {
        Launcher { rank, size, link: Link::Threads(crew) }
    }

    /// Gives every rank's address, in rank order.
    pub fn exchange(&self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        match &self.link {
            Link::Pmi(client) => lock(client).exchange(&mine),
            Link::Threads(crew) => {
                let complete = |roll: &Roll| (roll.addresses.len() == self.size).then(|| roll.addresses.clone());
                let mut all = crew.meet(|roll| roll.addresses.push((self.rank, mine)), complete)?;
                all.sort_unstable();
                Ok(all.into_iter().map(|(_, address)| address).collect())
            }
        }
    }

    /// In a job of threads, the rank whose failure ends it. A launcher kills processes itself.
    pub fn failed(&self) -> Option<usize> {
        if let Link::Threads(crew) = &self.link { crew.failed() } else { None }
    }

    /// Says goodbye. With `together`, first waits until no rank needs this one's connections.
    pub fn depart(&self, together: bool) -> Result<()> {
        match &self.link {
            Link::Pmi(client) if together => {
                let mut client = lock(client);
                client.barrier().and_then(|()| client.finalize())
            }
            Link::Pmi(client) => lock(client).finalize(),
            Link::Threads(crew) if together => {
                crew.meet(|roll| roll.departed += 1, |roll| (roll.departed == self.size).then_some(()))
            }
            Link::Threads(_) => Ok(()),
        }
    }

    /// Ends every rank.
    pub fn abort(&self, code: u8) -> ! {
        let _ = std::io::stdout().flush();
        if let Link::Pmi(client) = &self.link {
            lock(client).abort(code);
        }
        std::process::exit(code.into())
    }
}
