//! Measures how the cost of a message changes with its size, with what else waits, and with the number of peers.
//!
//! `cargo run --release --example scaling [PART]...`; `--help` lists the parts.

mod bare;
#[path = "../common/mod.rs"]
mod common;
mod crowd;
mod growth;
mod load;
mod sizes;

use anyhow::{Result, ensure};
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
    /// All of the parts below. Each fails if ten times the work takes over fifteen times the processor time
    Growth,
    Deaths,
    Cancels,
    #[value(name = "masks-8")]
    Masks8,
    #[value(name = "masks-9")]
    Masks9,
    #[value(name = "masks-20")]
    Masks20,
    #[value(name = "masks-100")]
    Masks100,
}

impl Part {
    /// Tells whether its rows keep their limit, if they have one.
    fn run(self, all: bool) -> Result<bool> {
        let on_each = |run: &dyn Fn(&str, usize) -> Result<()>| {
            TRANSPORTS.into_iter().try_for_each(|(transport, peers)| run(transport, peers)).map(|()| true)
        };
        match self {
            Self::Sizes => {
                on_each(&|transport, _| [false, true].into_iter().try_for_each(|heap| sizes::run(transport, heap, all)))
            }
            Self::Load => on_each(&load::run),
            Self::Peers => on_each(&|transport, peers| {
                [peers, 10 * peers].into_iter().try_for_each(|count| crowd::measure_apart(transport, count))
            }),
            Self::Bare => bare::run().map(|()| true),
            Self::Growth => {
                run_all(&[Self::Deaths, Self::Cancels, Self::Masks8, Self::Masks9, Self::Masks20, Self::Masks100], all)
            }
            Self::Deaths => Ok(growth::deaths("shm")? & growth::deaths("tcp")?),
            Self::Cancels => Ok(growth::cancels(false)? & growth::cancels(true)?),
            Self::Masks8 => growth::masks(8, 200),
            Self::Masks9 => growth::masks(9, 200),
            Self::Masks20 => growth::masks(20, 200),
            // 200 receives, so that the smaller run uses every mask too.
            Self::Masks100 => growth::masks(100, 200),
        }
    }
}

fn run_all(parts: &[Part], all: bool) -> Result<bool> {
    parts.iter().try_fold(true, |kept, part| Ok(part.run(all)? && kept))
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
    ensure!(run_all(&options.parts, options.all)?, "a cost grew more than fifteen times for ten times the work");
    Ok(())
}
