//! A client or a server, from its first test to its last.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::atomic::AtomicUsize;
use std::thread::{Builder, ScopedJoinHandle};

use anyhow::{Context, Error, Result, anyhow, bail};
use ucs::{ErrorKind, Settings};

use crate::catalog::Api;
use crate::control::{Control, Failure, Interrupted, Message};
use crate::meter::Reading;
use crate::params::Job;
use crate::rounds::{Lane, Role};
use crate::{footprint, ucp_tests, uct_tests};

/// Takes a thread's reading while a test runs.
pub type Report<'a> = &'a (dyn Fn(usize, &Reading) -> Result<()> + Sync);

pub struct Session {
    pub control: Control,
    role: Role,
    settings: Settings,
    /// The server, if we started it.
    server: Option<Child>,
}

/// Whether an error only follows from a failure elsewhere.
fn is_secondary(error: &Error) -> bool {
    let kind = error.downcast_ref::<ucs::Error>().map(ucs::Error::kind);
    // A peer that stops drops its worker and its regions, and we may meet that before its word of the cause.
    let left = [ErrorKind::PeerClosed, ErrorKind::PeerFailed, ErrorKind::Unreachable, ErrorKind::InvalidKey];
    error.is::<Interrupted>() || kind.is_some_and(|kind| left.contains(&kind))
}

impl Session {
    pub fn new(control: Control, role: Role, settings: Settings) -> Self {
        Self { control, role, settings, server: None }
    }

    /// Starts a server as a second process, on `cpus` if there are any.
    pub fn local(settings: Settings, cpus: &[usize]) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--serve-stdin", "-q"]).stdin(OwnedFd::from(theirs));
        if !cpus.is_empty() {
            command.arg("-c").arg(cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(","));
        }
        let server = command.spawn().context("starting the server")?;
        // It holds a copy of the server's socket, which would hide the server's death.
        drop(command);
        Ok(Self { control: Control::over(ours.into(), "server")?, role: Role::Client, settings, server: Some(server) })
    }

    /// Runs one test as the client.
    pub fn measure(&self, job: &Job, report: Report<'_>) -> Result<Reading> {
        if self.role == Role::Client {
            self.control.send(Message::Run(Box::new(job.params.clone())))?;
        }
        Reading::join(self.conclude(self.run(job, report))?).context("no thread ran")
    }

    /// Runs the client's tests, with our own `device` if there is one. `each` hears of a test before it
    /// runs, and again if it fails.
    pub fn serve(&self, device: Option<&str>, mut each: impl FnMut(Result<&Job>)) -> Result<()> {
        loop {
            let mut params = match self.control.receive()? {
                Message::Run(params) => *params,
                Message::Goodbye => return Ok(()),
                _ => bail!("the client ended a test that it had not begun"),
            };
            params.device = device.map(str::to_owned).or(params.device);
            let outcome = params.check().and_then(|job| {
                each(Ok(&job));
                self.run(&job, &|_, _| Ok(()))
            });
            match self.conclude(outcome) {
                Err(error) if self.control.is_closed() => return Err(error),
                Err(error) => each(Err(error)),
                Ok(_) => {}
            }
        }
    }

    fn run(&self, job: &Job, report: Report<'_>) -> Result<Vec<Reading>> {
        let mut settings = self.settings.clone();
        for (name, value) in &job.settings {
            // A client chooses among the server's transports and devices, and no more.
            anyhow::ensure!(matches!(&**name, "UCX_TLS" | "UCX_NET_DEVICES"), "a test may not set {name:?}");
            settings.set(name, value)?;
        }
        footprint::check(job, self.role)?;
        let warm = AtomicUsize::new(0);
        let lane = |index| Lane { job, role: self.role, index, control: &self.control, warm: &warm, report };
        if job.definition.api == Api::Uct {
            return Ok(Vec::from_iter(uct_tests::run(settings, &lane(0))?));
        }
        let context = ucp::Context::new(settings)?;
        let run = |index| ucp_tests::run(&context, &lane(index)).inspect_err(|_| self.control.abandon());
        let mut outcomes = std::thread::scope(|scope| {
            let spawn =
                |index| Builder::new().spawn_scoped(scope, move || run(index)).inspect_err(|_| self.control.abandon());
            let others: Vec<_> = (1..job.threads).map(spawn).collect();
            let join = |thread: std::io::Result<ScopedJoinHandle<'_, _>>| {
                thread.context("starting a thread")?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            std::iter::once(run(0)).chain(others.into_iter().map(join)).collect::<Vec<_>>()
        });
        outcomes.sort_by_key(|outcome| outcome.as_ref().is_err_and(is_secondary));
        outcomes.into_iter().filter_map(Result::transpose).collect()
    }

    /// Trades outcomes with the peer, and gives the error that came first.
    fn conclude<T>(&self, outcome: Result<T>) -> Result<T> {
        let failure = |error: &Error| Failure { cause: format!("{error:#}"), secondary: is_secondary(error) };
        // If this fails so does the next line, which knows more.
        _ = self.control.send(Message::Ended(outcome.as_ref().map(drop).map_err(failure)));
        let theirs = match self.control.receive() {
            Ok(Message::Ended(Ok(()))) => return outcome,
            Ok(Message::Ended(Err(failure))) if failure.secondary && outcome.is_err() => return outcome,
            Ok(Message::Ended(Err(failure))) => {
                anyhow!("on the {}: {}", self.control.peer, failure.cause.replace(char::is_control, " "))
            }
            Ok(_) => anyhow!("the {} did not end its test", self.control.peer),
            Err(gone) => gone,
        };
        Err(outcome.err().filter(|ours| !is_secondary(ours)).unwrap_or(theirs))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let told = self.role == Role::Client && self.control.send(Message::Goodbye).is_ok();
        if let Some(server) = &mut self.server {
            if !told || std::thread::panicking() {
                _ = server.kill();
            }
            _ = server.wait();
        }
    }
}
