//! The launcher's main loop: it serves PMI, passes on signals and decides when the job is over.

use std::collections::HashSet;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process, wait};

use crate::output::Forwarder;
use crate::process::{self, Group, Signals};
use crate::server::{Action, Server};
use crate::wire::MAX_LINE;
use crate::{Arguments, Failure};

/// The time between asking the ranks to end and killing them.
const GRACE: Duration = Duration::from_secs(2);

struct Rank {
    /// `None` once it has been reaped.
    pid: Option<Pid>,
    pmi: Option<UnixStream>,
    unread: Vec<u8>,
}

struct Supervisor {
    group: Group,
    server: Server,
    ranks: Vec<Rank>,
    keep_going: bool,
    /// The job's exit code, from the first failure or abort.
    code: Option<u8>,
    /// Printed after the ranks' own output, which usually tells more.
    reports: Vec<String>,
    /// Whether the user has asked for the job to end.
    interrupted: bool,
    /// Set once the job is being ended.
    kill_at: Option<Instant>,
    /// The signals with which the launcher itself has ended ranks.
    sent: HashSet<i32>,
    /// Whether another signal has ended one.
    crashed: bool,
}

/// Runs the job, and returns its exit code.
pub fn run(arguments: &Arguments) -> Result<u8, Failure> {
    let size = usize::from(arguments.ranks);
    let mut signals = Signals::catch()?;
    let group = Group::new(arguments.bind)?;
    let (mut ranks, mut pipes) = (Vec::new(), Vec::new());
    for rank in 0..size {
        let started = group.start(&arguments.command, rank, size)?;
        started.pmi.set_nonblocking(true)?;
        ranks.push(Rank { pid: Some(started.pid), pmi: Some(started.pmi), unread: Vec::new() });
        pipes.push([started.stdout, started.stderr]);
    }
    let forwarder = Forwarder::start(pipes, arguments.label)?;
    let mut job = Supervisor {
        group,
        server: Server::new(size),
        ranks,
        keep_going: arguments.keep_going,
        code: None,
        reports: Vec::new(),
        interrupted: false,
        kill_at: None,
        sent: HashSet::new(),
        crashed: false,
    };
    while job.ranks.iter().any(|rank| rank.pid.is_some()) {
        job.step(&mut signals)?;
    }
    drop(job.group);
    process::stop_catching();
    if let Err(error) = forwarder.finish() {
        job.reports.push(format!("output was lost: {error}"));
        job.code = job.code.filter(|&code| code != 0).or(Some(125));
    }
    for report in job.reports {
        let _ = writeln!(std::io::stderr(), "rucx-run: {report}");
    }
    Ok(job.code.unwrap_or(0))
}

impl Supervisor {
    fn step(&mut self, signals: &mut Signals) -> Result<(), Failure> {
        let left = self.kill_at.map(|at| at.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            // By id, since a rank may have left the group.
            for pid in self.ranks.iter().filter_map(|rank| rank.pid) {
                let _ = kill_process(pid, Signal::KILL);
            }
            self.sent.insert(Signal::KILL.as_raw());
            self.kill_at = Some(Instant::now() + GRACE);
        }
        let sockets = self.ranks.iter().enumerate();
        let (open, mut fds): (Vec<_>, Vec<_>) =
            sockets.filter_map(|(index, rank)| Some((index, PollFd::new(rank.pmi.as_ref()?, PollFlags::IN)))).unzip();
        fds.push(PollFd::new(signals, PollFlags::IN));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();

        for (&rank, _) in open.iter().zip(&ready).filter(|&(_, &ready)| ready) {
            self.serve(rank);
        }
        if ready[open.len()] {
            self.on_signal(signals.next()?);
        }
        if self.server.barrier_is_open()
            && let Some(gone) = self.ranks.iter().position(|rank| rank.pid.is_none())
        {
            self.end(1, Some(format!("rank {gone} has ended, and the others wait for it to join")));
        }
        Ok(())
    }

    fn on_signal(&mut self, signal: Signal) {
        match signal {
            Signal::CHILD => {
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                    if let Some(rank) = self.ranks.iter().position(|rank| rank.pid == Some(pid)) {
                        self.on_exit(rank, status);
                    }
                }
            }
            // A rank may have installed a handler for it, but it is no reason to stop or kill the job.
            _ if process::is_ignored(signal) => self.group.signal(signal),
            Signal::TSTP => {
                self.group.signal(signal);
                let _ = kill_process(getpid(), Signal::STOP);
            }
            Signal::INT | Signal::TERM if self.interrupted => {
                self.end(128 + signal.as_raw() as u8, None);
                self.kill_at = Some(Instant::now());
            }
            _ => {
                self.interrupted |= matches!(signal, Signal::INT | Signal::TERM);
                self.group.signal(signal);
            }
        }
    }

    fn on_exit(&mut self, rank: usize, status: WaitStatus) {
        self.ranks[rank].pid = None;
        // Its last words may still be in the socket.
        self.serve(rank);
        let (code, how) = match (status.exit_status(), status.terminating_signal()) {
            (_, Some(signal)) => (128 + signal as u8, format!("was killed by signal {signal}")),
            (Some(0), _) if self.server.is_active(rank) => (1, "exited without finishing the job".into()),
            (Some(0) | None, _) => return,
            (Some(code), _) => (code as u8, format!("exited with code {code}")),
        };
        let report = format!("rank {rank} {how}");
        // A dying rank's peers can notice, and exit with an error, before it is reaped.
        let crashed = status.terminating_signal().is_some_and(|signal| !self.sent.contains(&signal));
        if crashed && !std::mem::replace(&mut self.crashed, true) {
            self.code = Some(code);
        }
        if crashed || self.kill_at.is_none() {
            self.code.get_or_insert(code);
            self.reports.push(report);
        }
        if !self.keep_going {
            self.end(code, None);
        }
    }

    /// Begins to end the job. Only the first reason counts: the later ones are its effects.
    fn end(&mut self, code: u8, report: Option<String>) {
        if self.kill_at.is_none() {
            self.code.get_or_insert(code);
            self.reports.extend(report);
            self.kill_at = Some(Instant::now() + GRACE);
            self.sent.insert(Signal::TERM.as_raw());
            self.group.signal(Signal::TERM);
        }
    }

    fn serve(&mut self, index: usize) {
        let rank = &mut self.ranks[index];
        let Some(pmi) = &mut rank.pmi else { return };
        let mut chunk = [0; 4096];
        match pmi.read(&mut chunk) {
            Ok(count @ 1..) => rank.unread.extend(&chunk[..count]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => rank.pmi = None,
        }
        while let Some(end) = self.ranks[index].unread.iter().position(|&byte| byte == b'\n') {
            let line: Vec<_> = self.ranks[index].unread.drain(..=end).collect();
            match self.server.serve(index, &String::from_utf8_lossy(&line)) {
                Ok(Action::Nothing) => {}
                Ok(Action::Reply(reply)) => self.reply(index, &reply),
                Ok(Action::Broadcast(reply)) => (0..self.ranks.len()).for_each(|to| self.reply(to, reply)),
                Ok(Action::Abort(code)) => {
                    let report = format!("rank {index} ended the job with code {code}");
                    self.end(code, (code != 0).then_some(report));
                }
                Err(reason) => self.refuse(index, &reason),
            }
        }
        if self.ranks[index].unread.len() > MAX_LINE {
            self.refuse(index, &format!("a line is longer than {MAX_LINE} bytes"));
        }
    }

    fn reply(&mut self, rank: usize, reply: &str) {
        // Other errors mean that the rank is dead, which its exit status will tell better.
        if let Some(pmi) = &mut self.ranks[rank].pmi
            && pmi.write_all(reply.as_bytes()).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        {
            self.refuse(rank, "it does not read the answers");
        }
    }

    fn refuse(&mut self, rank: usize, reason: &str) {
        self.ranks[rank].pmi = None;
        self.ranks[rank].unread.clear();
        self.sent.insert(Signal::PIPE.as_raw());
        self.end(1, Some(format!("bad PMI request from rank {rank}: {reason}")));
    }
}
