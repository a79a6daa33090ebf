//! Times collectives over a range of sizes, and checks their results.
//!
//! `scripts/coll-bench.c` in this crate runs the same loops on MPI. Keep the two in step.

mod common;

use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use common::{Result, announce};
use spmd::{Options, Team, op};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Collective {
    Barrier,
    Broadcast,
    Allreduce,
    Alltoall,
}

/// Times collectives on 64-bit integers. A figure is the slowest rank's mean time for one call.
#[derive(Parser)]
struct Arguments {
    /// The collectives to time
    #[arg(ignore_case = true, default_values = ["barrier", "broadcast", "allreduce", "alltoall"])]
    collectives: Vec<Collective>,
    /// Bytes per rank (for alltoall, per pair of ranks): multiples of 8, up to 1 GiB
    #[arg(short, long, value_delimiter = ',', value_parser = size,
          default_value = "8,64,512,4096,32768,262144,1048576")]
    sizes: Vec<usize>,
    /// Timed calls per figure, after a tenth as many to warm up [default: by size]
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..))]
    iterations: Option<u32>,
    /// Print comma-separated values
    #[arg(long)]
    csv: bool,
}

fn size(text: &str) -> Result<usize> {
    match text.trim().parse::<usize>()? {
        bytes @ 8..=0x4000_0000 if bytes.is_multiple_of(8) => Ok(bytes),
        _ => Err("not a multiple of 8 from 8 to 1073741824".into()),
    }
}

fn main() -> ExitCode {
    common::main(Options::new(), |job| {
        let arguments: Arguments = common::arguments(job);
        let print = |[name, ranks, bytes, calls, time]: [&str; 5]| match arguments.csv {
            true => announce(job, [name, ranks, bytes, calls, time].join(",")),
            false => announce(job, format_args!("{name:<10} {ranks:>5} {bytes:>10} {calls:>7} {time:>12}")),
        };
        print(["collective", "ranks", "bytes", "calls", "microseconds"]);
        for &collective in &arguments.collectives {
            let name = format!("{collective:?}").to_lowercase();
            for &bytes in if collective == Collective::Barrier { &[0] } else { &arguments.sizes[..] } {
                let by_size = ((128 << 20) / job.size() / bytes.max(8192)).max(10);
                let calls = arguments.iterations.map_or(by_size as u64, u64::from);
                let time = measure(job.world(), collective, bytes / 8, calls)
                    .map_err(|error| format!("{name} of {bytes} bytes: {error}"))?;
                print([&name, &job.size().to_string(), &bytes.to_string(), &calls.to_string(), &format!("{time:.3}")]);
            }
        }
        Ok(0)
    })
}

fn measure(team: &Team, collective: Collective, count: usize, calls: u64) -> Result<f64> {
    let blocks = if collective == Collective::Alltoall { team.size() } else { 1 };
    let (input, output) = (vec![0; count * blocks], vec![0; count * blocks]);
    let mut bench = Bench { team, collective, count, input, output };
    // Timed calls fill and check the two ends of each block; the calls around them, all of it.
    let ends = count.saturating_sub(1).max(1);
    bench.call(0, 1)?;
    (1..=calls / 10).try_for_each(|call| bench.call(call, ends))?;
    team.barrier()?;
    let began = Instant::now();
    (0..calls).try_for_each(|call| bench.call(call, ends))?;
    let mut time = [began.elapsed().as_secs_f64() * 1e6 / calls as f64];
    bench.call(calls, 1)?;
    team.allreduce(&mut time, op::max)?;
    Ok(time[0])
}

struct Bench<'a> {
    team: &'a Team,
    collective: Collective,
    /// Elements in a block.
    count: usize,
    input: Vec<u64>,
    output: Vec<u64>,
}

impl Bench<'_> {
    /// One call, which fills and checks every `stride`-th element of each block.
    fn call(&mut self, call: u64, stride: usize) -> Result {
        let Bench { team, collective, count, ref mut input, ref mut output } = *self;
        let (rank, size) = (team.rank(), team.size());
        let value = |from: usize, to: usize, index: usize| (from as u64 + 1) * (call + 1 + (to * count + index) as u64);
        let indices = (0..count).step_by(stride);
        let check = |block: &[u64], expected: &dyn Fn(usize) -> u64| -> Result {
            match indices.clone().find(|&index| block[index] != expected(index)) {
                None => Ok(()),
                Some(index) => Err(format!("element {index} is {}, not {}", block[index], expected(index)).into()),
            }
        };
        match collective {
            Collective::Barrier => Ok(team.barrier()?),
            Collective::Broadcast => {
                // The root moves on, so that no rank can run ahead of the rest.
                let root = call as usize % size;
                indices.clone().for_each(|index| output[index] = value(rank, 0, index));
                team.broadcast(root, output)?;
                check(output, &|index| value(root, 0, index))
            }
            Collective::Allreduce => {
                indices.clone().for_each(|index| output[index] = value(rank, 0, index));
                team.allreduce(output, op::sum)?;
                check(output, &|index| value(0, 0, index) * (size * (size + 1) / 2) as u64)
            }
            Collective::Alltoall => {
                for (to, block) in input.chunks_mut(count).enumerate() {
                    indices.clone().for_each(|index| block[index] = value(rank, to, index));
                }
                team.alltoall(input, output)?;
                let mut blocks = output.chunks(count).enumerate();
                blocks.try_for_each(|(from, block)| check(block, &|index| value(from, rank, index)))
            }
        }
    }
}
