//! Measures how the cost of a message changes with its size, with what else waits, and with the number of peers.
//!
//! `cargo run --release --example scaling [sizes|load|peers|bare]...`

mod bare;
#[path = "../common/mod.rs"]
mod common;
mod crowd;
mod load;
mod sizes;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Each transport, with the number of peers that a large job has on it.
const TRANSPORTS: [(&str, usize); 2] = [("shm", 256), ("tcp", 1000)];

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Sizes,
    Load,
    Peers,
    Bare,
}

#[derive(Parser)]
struct Options {
    #[arg(default_values = ["sizes", "load", "peers", "bare"])]
    parts: Vec<Part>,
    /// Print every size, and not only those that stand out
    #[arg(long)]
    all: bool,
    /// Be this many peers of the worker whose address is on standard input
    #[arg(long, hide = true)]
    crowd: Option<usize>,
    /// Serve this many peers, on the transport that UCX_TLS names
    #[arg(long, hide = true)]
    serve: Option<usize>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    if let Some(count) = options.crowd {
        return crowd::be(count);
    }
    if let Some(count) = options.serve {
        return crowd::measure(&std::env::var("UCX_TLS")?, count);
    }
    for part in &options.parts {
        TRANSPORTS.into_iter().try_for_each(|(transport, peers)| match part {
            Part::Sizes => [false, true].into_iter().try_for_each(|heap| sizes::run(transport, heap, options.all)),
            Part::Bare if transport == "shm" => bare::run(),
            Part::Bare => Ok(()),
            Part::Load => load::run(transport, peers),
            Part::Peers => [peers, 10 * peers].into_iter().try_for_each(|count| crowd::measure_apart(transport, count)),
        })?;
    }
    Ok(())
}
