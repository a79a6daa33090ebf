//! Checked traffic among several processes, while some are killed, stopped and restarted. See `docs/testing.md`.

mod member;
mod round;
mod supervisor;

use std::time::Duration;

use clap::Parser;

/// A round of traffic, or a member's report, that takes this long has stalled.
const STALL: Duration = Duration::from_secs(30);

/// Checks that no byte is wrong, that nothing stalls, and that memory and descriptors stay flat.
#[derive(Parser)]
#[command(name = "soak")]
struct Options {
    /// How long to run
    #[arg(default_value_t = 1200, value_parser = clap::value_parser!(u64).range(10..=10_000_000))]
    seconds: u64,
    /// How many processes run at a time
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(3..=16))]
    members: u8,
    /// Milliseconds between one member's rounds with another; 0 is flat out
    #[arg(long, default_value_t = 25)]
    pause: u16,
    /// Chooses the traffic and the faults, though not their timing
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Be the member with this name
    #[arg(long, hide = true)]
    member: Option<u64>,
}

/// A process's name tells its seat, and how many have had that seat before.
const SEATS: u64 = 100;

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    match options.member {
        Some(name) => member::run(&options, name),
        None => supervisor::run(&options),
    }
}
