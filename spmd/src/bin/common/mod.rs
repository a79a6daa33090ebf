//! What the checking programs and the benchmarks share.
#![allow(dead_code, reason = "each program uses a part")]

use std::fmt::Display;
use std::process::ExitCode;

use spmd::{Job, Options};

/// Linux's limit.
const HOST_NAME: usize = 64;

/// What a program's body returns. Any error ends the job with code 1.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Joins the job, runs `body`, and finishes. `body` returns how many errors this rank counted.
pub fn main(options: Options, body: impl FnOnce(&Job) -> Result<u64>) -> ExitCode {
    let settings = spmd::Settings::from_files_and_env().inspect(spmd::Settings::log_to_stderr);
    let job = settings.map_err(spmd::Error::from).and_then(|settings| options.settings(settings).init());
    let outcome = job.and_then(|job| {
        let errors = body(&job).unwrap_or_else(|error| fail(&job, error));
        job.finish().map(|()| errors)
    });
    match outcome {
        Ok(errors) => ExitCode::from(u8::from(errors != 0)),
        Err(error) => {
            eprintln!("ERROR: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Prints a line that begins with the rank and the job's size.
pub fn say(job: &Job, text: impl Display) {
    println!("{}/{}: {text}", job.rank(), job.size());
}

/// Prints a line on rank 0 only.
pub fn announce(job: &Job, text: impl Display) {
    if job.rank() == 0 {
        println!("{text}");
    }
}

pub fn fail(job: &Job, error: impl Display) -> ! {
    eprintln!("{}/{}: ERROR: {error}", job.rank(), job.size());
    job.exit(1)
}

/// Prints `text` once and ends the job with code 1. Every rank calls it.
pub fn usage(job: &Job, text: impl Display) -> ! {
    if job.rank() == 0 {
        eprintln!("{}", text.to_string().trim_end());
    }
    let _ = job.world().barrier();
    job.exit(1)
}

pub fn arguments<A: clap::Parser>(job: &Job) -> A {
    A::try_parse().unwrap_or_else(|error| usage(job, error))
}

pub fn banner(job: &Job) -> Result {
    let build = if cfg!(debug_assertions) { "debug" } else { "release" };
    let (program, version) = (env!("CARGO_BIN_NAME"), env!("CARGO_PKG_VERSION"));
    announce(job, format_args!("{program}: {} ranks, rucx {version}, {build} build", job.size()));
    // Rank 0 prints for all. A launcher keeps no order between ranks, and a late line would land in a table.
    let mut host = rustix::system::uname().nodename().to_bytes().to_vec();
    host.resize(HOST_NAME, 0);
    let hosts = job.world().start_gather(0, host)?.wait()?;
    let processes = job.world().start_gather(0, vec![std::process::id()])?.wait()?;
    for (rank, (host, process)) in hosts.chunks(HOST_NAME).zip(processes).enumerate() {
        let host = String::from_utf8_lossy(host);
        println!("{rank}/{}: host {}, process {process}", job.size(), host.trim_end_matches('\0'));
    }
    Ok(job.world().barrier()?)
}
