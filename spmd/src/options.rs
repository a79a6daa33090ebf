//! Joining a job.

use std::sync::Arc;
use std::{panic, thread};

use ucp::{Role, Settings};

use crate::error::require;
use crate::runtime::{Crew, Launcher};
use crate::{Error, Job, Result};

/// Whether handlers can ever run on a thread that is not the program's.
/// [`Job::has_hidden_concurrency`] tells whether they do.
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

/// A progress thread that the program starts itself. See [`Options::defer_threads`].
#[derive(Debug)]
#[must_use = "it does nothing until it runs"]
pub struct ProgressThread {
    pub(crate) body: ucp::ProgressThread,
    pub(crate) devices: String,
}

impl ProgressThread {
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

/// Joins the job with the default [`Options`].
pub fn init() -> Result<Job> {
    Options::new().init()
}

/// How to join a job.
#[derive(Clone, Debug, Default)]
#[must_use = "options do nothing until a job is made from them"]
pub struct Options {
    pub(crate) settings: Option<Settings>,
    pub(crate) roles: Roles,
    pub(crate) defer: bool,
}

impl Options {
    /// Settings from the environment, and no progress thread.
    pub fn new() -> Options {
        Options::default()
    }

    /// Uses these settings, and ignores those of the environment.
    pub fn settings(self, settings: Settings) -> Options {
        Options { settings: Some(settings), ..self }
    }

    /// Asks for one progress thread per role.
    pub fn progress_threads(self, roles: Roles) -> Options {
        Options { roles, ..self }
    }

    /// Leaves the progress threads for the program to start, from [`Job::take_progress_threads`].
    /// All communication works before they do.
    pub fn defer_threads(self) -> Options {
        Options { defer: true, ..self }
    }

    /// Joins the job that the launcher started, and returns when every rank is ready. With no
    /// launcher, this process is a job of one rank.
    pub fn init(self) -> Result<Job> {
        Job::join(&self, Launcher::from_env()?)
    }

    /// Runs a whole job of `size` ranks on threads of this process, and gives their results in rank
    /// order. It is meant for tests.
    ///
    /// When a rank fails or panics, the others' calls fail, and the first failure is passed on.
    pub fn run_on_threads<R: Send>(self, size: usize, body: impl Fn(&Job) -> Result<R> + Sync) -> Result<Vec<R>> {
        require!(size > 0, "a job needs a rank");
        let crew = Arc::new(Crew::default());
        let run = |rank| {
            let mut job = None;
            let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| {
                let value = body(job.insert(Job::join(&self, Launcher::of_threads(crew.clone(), rank, size))?))?;
                job.take().map_or(Ok(()), Job::finish).map(|()| value)
            }));
            // Before the job is dropped, so that the cause is known ahead of its effects.
            if !matches!(outcome, Ok(Ok(_))) {
                crew.fail(rank);
            }
            outcome
        };
        let mut outcomes: Vec<_> = thread::scope(|scope| {
            let start =
                |rank| thread::Builder::new().spawn_scoped(scope, move || run(rank)).inspect_err(|_| crew.fail(rank));
            let threads: Vec<_> = (0..size).map(start).collect();
            let refused = || Ok(Err(Error::Resource("the system refused a thread")));
            threads.into_iter().map(|thread| thread.map_or_else(|_| refused(), |thread| thread.join()?)).collect()
        });
        outcomes.swap(0, crew.failed().unwrap_or(0));
        outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))).collect()
    }
}
