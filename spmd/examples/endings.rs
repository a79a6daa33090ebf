//! The ways in which a job ends, to try a launcher with.
//!
//! `rucx-run -n 3 endings finish`, or `exit CODE`, or `drop`

use clap::Parser;

/// What the last rank does once all have added up their ranks.
#[derive(Parser)]
enum Ending {
    /// Finish, as the others do
    Finish,
    /// End the whole job with this code
    Exit { code: u8 },
    /// Drop the job unfinished
    Drop,
}

fn main() -> Result<(), String> {
    run(Ending::parse()).map_err(|error| error.to_string())
}

fn run(ending: Ending) -> spmd::Result<()> {
    let job = spmd::init()?;
    let mut sum = [job.rank()];
    job.world().allreduce(&mut sum, spmd::op::sum)?;
    println!("rank {} of {}: the ranks add up to {}", job.rank(), job.size(), sum[0]);
    job.world().barrier()?;
    match ending {
        Ending::Finish => job.finish(),
        _ if job.rank() + 1 < job.size() => job.block_until(|| false),
        Ending::Exit { code } => job.exit(code),
        Ending::Drop => Ok(()),
    }
}
