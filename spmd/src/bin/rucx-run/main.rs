//! `rucx-run` starts the ranks of a job on this host and serves them PMI-1.

mod output;
mod process;
mod server;
mod supervisor;
#[path = "../../launcher/pmi/wire.rs"]
mod wire;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

/// Starts N copies of a program on this host, as the ranks of one job.
///
/// The exit code is that of the first rank to fail: its own, or 128 plus the signal that ended it.
#[derive(Debug, Parser)]
#[command(name = "rucx-run", version)]
struct Arguments {
    /// The number of ranks
    #[arg(short = 'n', long, default_value_t = 1, value_name = "N",
          value_parser = clap::value_parser!(u16).range(1..=4096))]
    ranks: u16,
    /// Bind rank i to the i-th CPU that the launcher may use, wrapping around
    #[arg(short, long)]
    bind: bool,
    /// Begin each line of output with the rank that wrote it
    #[arg(short, long)]
    label: bool,
    /// Let the other ranks run on when one fails
    #[arg(short, long)]
    keep_going: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Why the launcher itself gave up.
#[derive(Debug)]
struct Failure {
    code: u8,
    reason: String,
}

impl<E: Into<std::io::Error>> From<E> for Failure {
    fn from(error: E) -> Failure {
        Failure { code: 125, reason: error.into().to_string() }
    }
}

fn main() -> ExitCode {
    if std::env::args_os().next().is_some_and(|name| name == process::GUARD_NAME) {
        process::guard();
    }
    ExitCode::from(supervisor::run(&Arguments::parse()).unwrap_or_else(|failure| {
        eprintln!("rucx-run: {}", failure.reason);
        failure.code
    }))
}
