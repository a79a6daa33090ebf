//! Runs child processes, and jobs of threads, under a deadline.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

pub const DEADLINE: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Gives the command's process this disposition for each of `signals`. A later call overrides an earlier one.
#[allow(unsafe_code)]
pub fn set_disposition(command: &mut Command, signals: Vec<i32>, disposition: libc::sighandler_t) {
    assert!([libc::SIG_DFL, libc::SIG_IGN].contains(&disposition));
    // SAFETY: the closure only makes system calls, and installs no handler.
    unsafe {
        command.pre_exec(move || {
            signals.iter().for_each(|&signal| _ = libc::signal(signal, disposition));
            Ok(())
        })
    };
}

/// A command whose output is captured, whose traffic stays on loopback, and which ignores no signal.
pub fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("UCX_NET_DEVICES", "lo");
    // `nohup` and a shell's `&` leave signals ignored, and ranks would inherit that.
    set_disposition(&mut command, (1..libc::SIGRTMIN()).collect(), libc::SIG_DFL);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn launcher(ranks: usize) -> Command {
    let mut command = command(env!("CARGO_BIN_EXE_rucx-run"));
    command.args(["-n", &ranks.to_string()]);
    command
}

/// Kills the child at the deadline, unless the result has been dropped by then.
pub fn kill_at_deadline(child: &Child) -> mpsc::Sender<()> {
    let pid = Pid::from_child(child);
    let (done, watched) = mpsc::channel::<()>();
    thread::spawn(move || {
        if watched.recv_timeout(DEADLINE) == Err(mpsc::RecvTimeoutError::Timeout) {
            let _ = kill_process(pid, Signal::KILL);
        }
    });
    done
}

/// Waits for the child, and kills it at the deadline.
pub fn finish(child: Child) -> Outcome {
    let _watchdog = kill_at_deadline(&child);
    let output = child.wait_with_output().unwrap();
    Outcome {
        code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

pub fn run(command: &mut Command) -> Outcome {
    finish(command.spawn().unwrap())
}

/// Options for a job on one transport.
pub fn options(transport: &str) -> spmd::Options {
    let settings = spmd::Settings::default().with("UCX_NET_DEVICES", "lo").unwrap();
    spmd::Options::new().settings(settings.with("UCX_TLS", transport).unwrap())
}

/// Runs a job of threads under the deadline.
pub fn on_threads(
    options: spmd::Options,
    size: usize,
    body: impl Fn(&spmd::Job) -> spmd::Result<()> + Send + Sync + 'static,
) {
    let (done, watched) = mpsc::channel();
    thread::spawn(move || done.send(options.run_on_threads(size, body)));
    watched.recv_timeout(DEADLINE).expect("the job hung or panicked").unwrap();
}

/// Runs a job of each size on each transport. `sim` delays messages and has tiny queues.
pub fn everywhere(sizes: &[usize], body: impl Fn(&spmd::Job) -> spmd::Result<()> + Copy + Send + Sync + 'static) {
    for transport in ["shm", "tcp", "sim"] {
        for &size in sizes {
            println!("{size} ranks on {transport}");
            on_threads(options(transport), size, body);
        }
    }
}

/// Spins without calling the library.
pub fn compute_until(done: impl Fn() -> bool) {
    let began = std::time::Instant::now();
    while !done() {
        assert!(began.elapsed() < DEADLINE / 2, "nothing happened while this rank computed");
        thread::yield_now();
    }
}

/// Asserts that a call failed with an error whose text contains `cause`.
#[track_caller]
pub fn refused<T: std::fmt::Debug>(result: spmd::Result<T>, cause: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(cause), "{error:?} lacks {cause:?}");
}
