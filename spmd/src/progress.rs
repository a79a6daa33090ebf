//! Progress threads.

use ucp::Role;

use crate::error::Result;
use crate::runtime::Runtime;

/// Whether handlers can ever run on a thread that is not the program's.
/// [`Job::has_hidden_concurrency`](crate::Job::has_hidden_concurrency) tells whether they do.
pub const HIDDEN_CONCURRENCY: bool = true;

bitflags::bitflags! {
    /// What progress threads do.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Roles: u8 {
        /// Answers gets and atomics, runs handlers and advances collectives.
        const RECEIVE = 1;
        /// Advances outgoing data, and never runs a handler.
        const SEND = 1 << 1;
    }
}

/// A progress thread that the program starts itself. See [`Options::defer_threads`](crate::Options::defer_threads).
#[derive(Debug)]
#[must_use = "it does nothing until it runs"]
pub struct ProgressThread {
    body: ucp::ProgressThread,
    devices: String,
}

impl ProgressThread {
    /// One for each of `roles`.
    pub(crate) fn for_roles(runtime: &Runtime, roles: Roles) -> Vec<ProgressThread> {
        let mut devices: Vec<_> = runtime.context().devices().iter().map(|device| &device.name[..]).collect();
        devices.dedup();
        let all = [(Roles::RECEIVE, Role::Receive), (Roles::SEND, Role::Send)];
        let thread =
            |(_, role)| ProgressThread { body: runtime.worker().progress_thread(role), devices: devices.join(",") };
        all.into_iter().filter(|&(wanted, _)| roles.contains(wanted)).map(thread).collect()
    }

    pub(crate) fn spawn(self) -> Result<()> {
        Ok(self.body.spawn()?)
    }

    /// What it does.
    pub fn roles(&self) -> Roles {
        if self.body.role() == Role::Send { Roles::SEND } else { Roles::RECEIVE }
    }

    /// The devices that it serves, parted by commas.
    pub fn devices(&self) -> &str {
        &self.devices
    }

    /// Runs it on the calling thread, until the job and its teams, segments and events are dropped.
    pub fn run(self) {
        self.body.run();
    }
}
