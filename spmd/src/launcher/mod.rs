//! Whoever started the job: it introduces the ranks, and ends them.

mod pmi;
mod threads;

use std::io::Write;
use std::sync::{Arc, Mutex};

pub(crate) use threads::ThreadGroup;

use crate::error::Result;
use crate::sync::lock;

#[derive(Debug)]
pub(crate) struct Launcher {
    rank: usize,
    size: usize,
    client: Client,
}

#[derive(Debug)]
enum Client {
    Pmi(Mutex<pmi::Client>),
    Threads(Arc<ThreadGroup>),
}

impl Launcher {
    /// Connects to the launcher that started this process. With none, the process is a job of one rank.
    pub fn from_env() -> Result<Launcher> {
        Ok(match pmi::Client::from_env()? {
            Some(client) => Launcher { rank: client.rank(), size: client.size(), client: Client::Pmi(client.into()) },
            None => Launcher::of_threads(Arc::new(ThreadGroup::new(1)), 0),
        })
    }

    pub fn of_threads(group: Arc<ThreadGroup>, rank: usize) -> Launcher {
        Launcher { rank, size: group.size(), client: Client::Threads(group) }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Gives every rank's address, in rank order.
    pub fn exchange(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        match &self.client {
            Client::Pmi(client) => lock(client).exchange(mine),
            Client::Threads(group) => group.exchange(self.rank, mine),
        }
    }

    /// In a job of threads, the rank whose failure ends it. A launcher kills processes itself.
    pub fn failed(&self) -> Option<usize> {
        if let Client::Threads(group) = &self.client { group.failed() } else { None }
    }

    /// Ends this rank in good order. With `together`, first waits until no rank needs this one's connections.
    pub fn finalize(&self, together: bool) -> Result<()> {
        match &self.client {
            Client::Pmi(client) if together => {
                let mut client = lock(client);
                client.barrier().and_then(|()| client.finalize())
            }
            Client::Pmi(client) => lock(client).finalize(),
            Client::Threads(group) if together => group.final_barrier(),
            Client::Threads(_) => Ok(()),
        }
    }

    /// Ends every rank.
    pub fn abort(&self, code: u8) -> ! {
        let _ = std::io::stdout().flush();
        if let Client::Pmi(client) = &self.client {
            lock(client).abort(code);
        }
        std::process::exit(code.into())
    }
}
