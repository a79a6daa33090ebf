//! Runs the binaries as a user would.
#![allow(dead_code, reason = "each test file uses a part")]

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

const DEADLINE: Duration = Duration::from_secs(120);

pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn fails(self, status: i32, cause: &str) -> Self {
        assert!(self.status == Some(status) && self.stderr.contains(cause), "{:?}: {}", self.status, self.stderr);
        self
    }

    pub fn json(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// A process that is killed when dropped.
pub struct Running {
    pub child: Child,
    stdout: Option<BufReader<ChildStdout>>,
}

/// Starts `program`. Leading words such as `UCX_TLS=tcp` go to its environment.
pub fn start_program(program: &str, line: &str) -> Running {
    spawn(Command::new(program), line)
}

fn spawn(mut command: Command, line: &str) -> Running {
    command.env_clear().env("UCX_NET_DEVICES", "lo").current_dir(env!("CARGO_TARGET_TMPDIR"));
    let mut words = line.split_whitespace().peekable();
    while let Some(setting) = words.next_if(|word| word.contains("UCX_")) {
        command.envs(setting.split_once('='));
    }
    let mut child =
        command.args(words).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    Running { stdout: child.stdout.take().map(BufReader::new), child }
}

pub fn start(line: &str) -> Running {
    start_program(env!("CARGO_BIN_EXE_rucx-perftest"), line)
}

pub fn run(line: &str) -> Outcome {
    start(line).finish()
}

/// Runs with at most this many MiB of address space.
pub fn run_capped(mib: usize, line: &str) -> Outcome {
    let mut shell = Command::new("/bin/sh");
    // The allocator would otherwise reserve 64 MiB for each thread.
    let script = format!("ulimit -v {} && MALLOC_ARENA_MAX=1 exec \"$0\" \"$@\"", mib << 10);
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_rucx-perftest")]);
    spawn(shell, line).finish()
}

/// Starts a server on a free port.
pub fn serve(line: &str) -> (Running, u16) {
    let mut server = start(&format!("{line} -p 0"));
    let port = server.line_with("port").trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap();
    (server, port)
}

/// Writes a file where the programs run.
pub fn write(name: &str, text: impl AsRef<[u8]>) {
    std::fs::write(PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name), text).unwrap();
}

impl Running {
    /// Reads the output up to a line that has `text`.
    pub fn line_with(&mut self, text: &'static str) -> String {
        let (mut stdout, (sender, found)) = (self.stdout.take().unwrap(), std::sync::mpsc::channel());
        std::thread::spawn(move || {
            let line = (&mut stdout).lines().map_while(Result::ok).find(|line| line.contains(text));
            _ = sender.send((stdout, line));
        });
        let (stdout, line) = found.recv_timeout(DEADLINE).unwrap();
        self.stdout = Some(stdout);
        line.unwrap()
    }

    pub fn finish(mut self) -> Outcome {
        fn collect(mut pipe: impl Read + Send + 'static) -> std::thread::JoinHandle<String> {
            std::thread::spawn(move || std::io::read_to_string(&mut pipe).unwrap())
        }
        let (stdout, stderr) = (collect(self.stdout.take().unwrap()), collect(self.child.stderr.take().unwrap()));
        let started = Instant::now();
        let status = loop {
            if let Some(status) = self.child.try_wait().unwrap() {
                break status.code();
            }
            assert!(started.elapsed() < DEADLINE, "it did not end");
            std::thread::sleep(Duration::from_millis(2));
        };
        Outcome { status, stdout: stdout.join().unwrap(), stderr: stderr.join().unwrap() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
