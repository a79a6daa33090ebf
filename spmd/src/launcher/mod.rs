//! Whoever started the job: it introduces the ranks, and ends them.

mod environment;
mod pmi;
mod pmix;
mod threads;
mod version;

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use threads::ThreadGroup;

use crate::error::Result;
use crate::sync::lock;

/// How long an aborting rank waits for the launcher to end it. One that left at once would look to its peers like a
/// crash, and their complaints could reach the launcher before its code does.
const ABORT_GRACE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Launcher {
    rank: usize,
    size: usize,
    client: Client,
}

#[derive(Debug)]
enum Client {
    Pmi(Mutex<pmi::Client>),
    Pmix(Box<pmix::Client>),
    Threads(Arc<ThreadGroup>),
}

impl Launcher {
    /// Connects to the launcher that started this process. With none, the process is a job of one rank.
    pub fn from_env() -> Result<Launcher> {
        let variable = |name: &str| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        if variable("PMIX_RANK").is_some() && !pmi::has_socket() {
            let client = pmix::Client::connect()?;
            Ok(Launcher { rank: client.rank(), size: client.size(), client: Client::Pmix(client.into()) })
        } else if variable("PMI_FD").is_some() {
            let client = pmi::Client::connect()?;
            Ok(Launcher { rank: client.rank(), size: client.size(), client: Client::Pmi(client.into()) })
        } else {
            environment::require_single_task(variable)?;
            Ok(Launcher::of_threads(Arc::new(ThreadGroup::new(1)), 0))
        }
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
            Client::Pmix(client) => client.exchange(mine),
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
            Client::Pmix(client) if together => client.barrier().and_then(|()| client.finalize()),
            Client::Pmix(client) => client.finalize(),
            Client::Threads(group) if together => group.final_barrier(),
            Client::Threads(_) => Ok(()),
        }
    }

    /// Ends every rank.
    pub fn abort(&self, code: u8) -> ! {
        let _ = std::io::stdout().flush();
        match &self.client {
            Client::Pmi(client) => lock(client).abort(code, ABORT_GRACE),
            Client::Pmix(client) => client.abort(code, ABORT_GRACE),
            Client::Threads(_) => {}
        }
        std::process::exit(code.into())
    }
}
