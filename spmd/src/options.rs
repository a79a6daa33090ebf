//! Joining a job.

use std::sync::Arc;
use std::{panic, thread};

use ucp::Settings;

use crate::error::{Error, Result, require};
use crate::job::Job;
use crate::launcher::{Launcher, ThreadGroup};
use crate::progress::Roles;

/// Joins the job with the default [`Options`].
pub fn init() -> Result<Job> {
    Options::new().init()
}

/// How to join a job.
#[derive(Clone, Debug, Default)]
#[must_use = "options do nothing until a job is made from them"]
pub struct Options {
    settings: Option<Settings>,
    roles: Roles,
    defer: bool,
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
    ///
    /// It gives [`Error::Launcher`] in one of several tasks whose launcher offers neither PMI-1 nor PMIx.
    pub fn init(self) -> Result<Job> {
        self.join(Launcher::from_env()?)
    }

    fn join(&self, launcher: Launcher) -> Result<Job> {
        Job::join(launcher, self.settings.clone().map_or_else(Settings::from_env, Ok)?, self.roles, self.defer)
    }

    /// Runs a whole job of `size` ranks on threads of this process, and gives their results in rank
    /// order. It is meant for tests.
    ///
    /// When a rank fails or panics, the others' calls fail, and the first failure is passed on.
    pub fn run_on_threads<R: Send>(self, size: usize, body: impl Fn(&Job) -> Result<R> + Sync) -> Result<Vec<R>> {
        require!(size > 0, "a job needs a rank");
        let group = Arc::new(ThreadGroup::new(size));
        let run = |rank| {
            let mut job = None;
            let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| {
                let value = body(job.insert(self.join(Launcher::of_threads(group.clone(), rank))?))?;
                job.take().map_or(Ok(()), Job::finish).map(|()| value)
            }));
            // Before the job is dropped, so that the cause is known ahead of its effects.
            if !matches!(outcome, Ok(Ok(_))) {
                group.fail(rank);
            }
            outcome
        };
        let mut outcomes: Vec<_> = thread::scope(|scope| {
            let start =
                |rank| thread::Builder::new().spawn_scoped(scope, move || run(rank)).inspect_err(|_| group.fail(rank));
            let threads: Vec<_> = (0..size).map(start).collect();
            let refused = || Ok(Err(Error::Resource("the system refused a thread")));
            threads.into_iter().map(|thread| thread.map_or_else(|_| refused(), |thread| thread.join()?)).collect()
        });
        outcomes.swap(0, group.failed().unwrap_or(0));
        outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))).collect()
    }
}
