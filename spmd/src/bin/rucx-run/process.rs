//! Starting, signalling and reaping the job's processes.
//!
//! The ranks share a process group of their own. Its leader is a *guard*: a copy of the launcher
//! that sleeps on a pipe, and kills the group when the pipe closes. So the ranks and their
//! children end even if the launcher is killed, and the group's id cannot be reused before then.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::{mem, ptr, thread};

use rustix::process::{self as sys, Pid, Resource, Rlimit, Signal, WaitOptions};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Failure;

/// The `argv[0]` that makes this program a guard.
pub const GUARD_NAME: &str = "rucx-run-guard";

/// The guard's whole life. It was started with every signal blocked.
pub fn guard() -> ! {
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    if sys::getpgrp() == sys::getpid() {
        let _ = sys::kill_current_process_group(Signal::KILL);
    }
    std::process::exit(1)
}

fn signal_set(signals: impl IntoIterator<Item = i32>) -> libc::sigset_t {
    // SAFETY: a `sigset_t` is plain bits, and both calls get a valid one.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

fn set_blocked(set: &libc::sigset_t) {
    // SAFETY: `set` is valid, and the old mask is not asked for.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, set, ptr::null_mut()) };
}

/// Whether the launcher was started with this signal ignored, as by `nohup`. The ranks inherit that.
pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: a `sigaction` is plain bits, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal.as_raw(), ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// The signals that the launcher acts on, as a descriptor to read.
pub struct Signals(File);

impl Signals {
    /// Must come before any thread starts, so that all inherit the mask.
    pub fn catch() -> io::Result<Signals> {
        use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
        let caught = [SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2];
        // With SIGTTIN blocked, reading the terminal from the background fails; it would stop us.
        set_blocked(&signal_set(caught.into_iter().chain([libc::SIGTTIN])));
        // SAFETY: restoring the default disposition runs no code of ours. If SIGCHLD stayed
        // ignored, as a parent can leave it, the kernel would discard the exit codes.
        unsafe { libc::signal(SIGCHLD, libc::SIG_DFL) };
        // SAFETY: the set is valid.
        match unsafe { libc::signalfd(-1, &signal_set(caught), libc::SFD_CLOEXEC) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, so nothing else owns it.
            fd => Ok(Signals(unsafe { File::from_raw_fd(fd) })),
        }
    }

    /// Takes one signal. Blocks unless the descriptor is readable.
    pub fn next(&mut self) -> io::Result<Signal> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        self.0.read_exact(&mut info)?;
        let number = i32::from_ne_bytes([info[0], info[1], info[2], info[3]]);
        Signal::from_named_raw(number).ok_or(io::ErrorKind::InvalidData.into())
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The launcher's ends of a rank that has started.
pub struct Started {
    pub pid: Pid,
    pub pmi: UnixStream,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
}

/// The job's process group. Dropping it kills and reaps every member.
pub struct Group {
    guard: Child,
    /// The CPUs to bind to; empty for no binding.
    cpus: Vec<usize>,
    open_files: Rlimit,
}

impl Group {
    pub fn new(bind: bool) -> io::Result<Group> {
        // Orphans become our children, so that we can wait until they are really gone.
        sys::set_child_subreaper(Some(sys::getpid()))?;
        // Each rank costs three descriptors. Where this fails, starting a rank reports the limit.
        let open_files = sys::getrlimit(Resource::Nofile);
        let _ = sys::setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files });
        let allowed = sched_getaffinity(None)?;
        let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| bind && allowed.is_set(cpu)).collect();

        let mut guard = Command::new(std::env::current_exe()?);
        guard.arg0(GUARD_NAME).process_group(0);
        guard.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let everything = signal_set(1..=libc::SIGRTMAX());
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            guard.pre_exec(move || {
                set_blocked(&everything);
                Ok(())
            })
        };
        Ok(Group { guard: guard.spawn()?, cpus, open_files })
    }

    fn id(&self) -> Pid {
        Pid::from_child(&self.guard)
    }

    pub fn start(&self, words: &[OsString], rank: usize, size: usize) -> Result<Started, Failure> {
        let (pmi, theirs) = UnixStream::pair()?;
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).process_group(self.id().as_raw_nonzero().get());
        command.env("PMI_FD", theirs.as_raw_fd().to_string());
        command.env("PMI_RANK", rank.to_string()).env("PMI_SIZE", size.to_string());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command.stdin(match rank {
            // The ranks' group is not the terminal's, and reading it would stop them.
            0 if io::stdin().is_terminal() => Stdio::piped(),
            0 => Stdio::inherit(),
            _ => Stdio::null(),
        });
        let cpu = (!self.cpus.is_empty()).then(|| {
            let mut set = CpuSet::new();
            set.set(self.cpus[rank % self.cpus.len()]);
            set
        });
        let (open_files, nothing) = (self.open_files, signal_set([]));
        // SAFETY: the closure only makes system calls, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || {
                // For the case that the launcher and the guard are killed together.
                sys::set_parent_process_death_signal(Some(Signal::KILL))?;
                rustix::io::fcntl_setfd(&theirs, rustix::io::FdFlags::empty())?;
                sys::setrlimit(Resource::Nofile, open_files)?;
                if let Some(cpu) = &cpu {
                    sched_setaffinity(None, cpu)?;
                }
                set_blocked(&nothing);
                Ok(())
            })
        };
        #[allow(clippy::zombie_processes, reason = "the supervisor waits for any child")]
        let mut child = command.spawn().map_err(|error| Failure {
            code: if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 },
            reason: format!("cannot start {:?} as rank {rank}: {error}", words[0]),
        })?;
        if let Some(mut stdin) = child.stdin.take() {
            thread::spawn(move || io::copy(&mut io::stdin(), &mut stdin));
        }
        Ok(Started {
            pid: Pid::from_child(&child),
            pmi,
            stdout: child.stdout.take().expect("it is piped").into(),
            stderr: child.stderr.take().expect("it is piped").into(),
        })
    }

    pub fn signal(&self, signal: Signal) {
        // It fails only when no member is left.
        let _ = sys::kill_process_group(self.id(), signal);
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        while sys::waitpgid(self.id(), WaitOptions::empty()).is_ok() {}
    }
}

/// Lets signals act on the launcher itself again, once there is no rank to pass them to.
pub fn stop_catching() {
    set_blocked(&signal_set([]));
}
