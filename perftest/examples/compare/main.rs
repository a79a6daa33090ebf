//! Runs `ucx_perftest` and `rucx-perftest` by turns, and writes a table, JSON and plots. `scripts/compare` runs this.

#[path = "../common/mod.rs"]
mod common;
mod contender;
#[path = "../../src/plot.rs"]
mod plot;
mod rows;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde_json::{Value, json};

use self::common::spread;
use self::plot::{Line, Point};

const JSON_VERSION: u32 = 1;

#[derive(Parser)]
#[command(name = "scripts/compare", bin_name = "scripts/compare", args_override_self = true)]
struct Options {
    /// UCX's ucx_perftest
    #[arg(long)]
    ucx: PathBuf,
    /// rucx-perftest
    #[arg(long)]
    ours: PathBuf,
    /// The folder for results.json and the plots
    #[arg(long)]
    out: PathBuf,
    /// Pairs of runs for each row
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u32).range(1..))]
    pairs: u32,
    /// Pairs of runs for each point of a plot
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    plot_pairs: u32,
    /// Only the rows and plots whose names contain this, such as tcp, rate or plot
    #[arg(long, default_value = "")]
    only: String,
}

struct Comparison {
    /// Messages a second in each run: UCX's, and ours.
    rates: [Vec<f64>; 2],
}

impl Comparison {
    fn run(options: &Options, pairs: u32, transports: &str, flags: &str) -> Result<Self> {
        let mut rates = [Vec::new(), Vec::new()];
        // The program that goes first alternates.
        for side in (0..2 * pairs as usize).map(|turn| turn.div_ceil(2) % 2) {
            rates[side].push(contender::message_rate([&options.ucx, &options.ours][side], transports, flags)?);
        }
        Ok(Self { rates })
    }

    fn rate(&self, side: usize) -> f64 {
        spread(self.rates[side].iter().copied())[0]
    }

    /// The median, the least and the greatest of the pairs' ratios.
    fn ratios(&self) -> [f64; 3] {
        spread(self.rates[1].iter().zip(&self.rates[0]).map(|(ours, theirs)| ours / theirs))
    }

    fn json(&self, name: &str, transports: &str, flags: &str) -> Value {
        let [ucx, rucx] = &self.rates;
        json!({ "name": name, "transports": transports, "flags": flags, "ratio": self.ratios()[0], "ucx": ucx, "rucx": rucx })
    }
}

/// Draws tagged latency and bandwidth on one transport, from 8 B to 8 MiB.
fn sweep(options: &Options, name: &str, transports: &str, results: &mut Vec<Value>) -> Result<()> {
    let mut panels = Vec::new();
    for test in ["tag_lat", "tag_bw"] {
        let mut lines: [Line; 2] = ["UCX", "rucx"].map(|program| (format!("{program}, {test}"), Vec::new()));
        for size in (3..=23).step_by(2).map(|shift| 1usize << shift) {
            // Each run takes some hundredths of a second.
            let count = if transports == "tcp" { (32 << 20) / (size + 16_384) } else { (128 << 20) / (size + 2048) };
            let flags = format!("-t {test} -s {size} -n {} -w {}", count + 8, count / 8 + 2);
            let comparison = Comparison::run(options, options.plot_pairs, transports, &flags)?;
            results.push(comparison.json(name, transports, &flags));
            for (side, (_, points)) in lines.iter_mut().enumerate() {
                let rate = comparison.rate(side);
                points.push(Point { size, latency: 1e6 / rate, bandwidth: rate * size as f64 / f64::from(1 << 20) });
            }
        }
        lines.reverse();
        panels.push(lines);
    }
    let (path, title) =
        (options.out.join(format!("{name}.svg")), if transports == "tcp" { "TCP loopback" } else { "shared memory" });
    plot::draw(&path, &format!("Tagged messages over {title}"), &panels[0], &panels[1])?;
    println!("\nWrote {}", path.display());
    Ok(())
}

fn main() -> Result<()> {
    let options = Options::parse();
    let is_wanted = |name: &str| name.contains(&options.only.trim().to_lowercase());
    let rows = Vec::from_iter(rows::ROWS.iter().filter(|(name, ..)| is_wanted(name)));
    let plots =
        Vec::from_iter([("plot-shm", "sm"), ("plot-tcp", "tcp")].into_iter().filter(|(name, _)| is_wanted(name)));
    ensure!(rows.len() + plots.len() > 0, "--only {:?}: no row or plot has that in its name", options.only);
    std::fs::create_dir_all(&options.out).with_context(|| format!("making {}", options.out.display()))?;

    let (mut results, path) = (Vec::new(), options.out.join("results.json"));
    // After each step, so that a later failure loses nothing.
    let save = |results: &[Value]| {
        let text = format!("{:#}\n", json!({ "version": JSON_VERSION, "results": results }));
        std::fs::write(&path, text).with_context(|| format!("writing {}", path.display()))
    };
    println!("| Row | Flags | UCX, per second | rucx, per second | Ratio | Range |\n|---|---|---|---|---|---|");
    for (name, transports, flags) in rows {
        let comparison = Comparison::run(&options, options.pairs, transports, flags)?;
        let ([ratio, least, most], [ucx, rucx]) = (comparison.ratios(), [0, 1].map(|side| comparison.rate(side)));
        println!("| {name} | `{flags}` | {ucx:.0} | {rucx:.0} | {ratio:.2} | {least:.2} to {most:.2} |");
        results.push(comparison.json(name, transports, flags));
        save(&results)?;
    }
    for (name, transports) in plots {
        sweep(&options, name, transports, &mut results)?;
        save(&results)?;
    }
    println!("\nWrote {}", path.display());
    Ok(())
}
