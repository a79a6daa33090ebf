//! What `--local` runs when no test is named.

use std::io::{Write, stdout};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

use crate::catalog::Test;
use crate::meter::{Figures, Reading};
use crate::options::Options;
use crate::output::Output;
use crate::params::{Job, Params, Sizes};
use crate::session::Session;

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];
const SECONDS: f64 = 0.7;

/// A row of the table.
struct Stop {
    title: &'static str,
    test: Test,
    size: usize,
    figure: fn(Figures) -> String,
}

const STOPS: [Stop; 4] = [
    Stop { title: "Latency, one way, 8 B", test: Test::TagLat, size: 8, figure: latency },
    Stop { title: "Message rate, 8 B", test: Test::TagBw, size: 8, figure: |f| format!("{:.2} M/s ", f.rate / 1e6) },
    Stop {
        title: "Bandwidth, 1 MiB",
        test: Test::TagBw,
        size: 1 << 20,
        figure: |f| format!("{:.0} MB/s", f.bandwidth),
    },
    Stop { title: "Fetch-and-add, 8 B", test: Test::UcpFadd, size: 8, figure: latency },
];

fn latency(figures: Figures) -> String {
    format!("{:.3} us  ", figures.latency)
}

/// The tests of a tour, row by row. They inherit the other flags, such as `-V` and `--heap`.
pub struct Tour(Vec<Job>);

impl Tour {
    pub fn new(flags: &Params) -> Result<Self> {
        let jobs =
            STOPS.iter().flat_map(|stop| TRANSPORTS.map(|transport| (stop, transport))).map(|(stop, transport)| {
                let mut params = flags.clone();
                (params.test, params.sizes) = (Some(stop.test), Sizes(vec![stop.size]));
                params.seconds = params.seconds.or(Some(SECONDS));
                let settings = [("UCX_TLS", transport), ("UCX_NET_DEVICES", "lo")];
                params.settings = settings.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
                params.check()
            });
        jobs.collect::<Result<_>>().map(Self)
    }

    pub fn run(&self, options: &Options, session: &Session) -> Result<()> {
        let bar = ProgressBar::new(self.0.len() as u64).with_finish(indicatif::ProgressFinish::AndClear);
        bar.set_style(ProgressStyle::with_template("{spinner} [{bar:32}] {pos}/{len} {msg}")?.progress_chars("=> "));
        bar.enable_steady_tick(Duration::from_millis(250));
        let mut results = Vec::new();
        for (job, transport) in self.0.iter().zip(TRANSPORTS.iter().cycle()) {
            let name = format!("{} over {transport}", job.definition.name);
            bar.set_message(name.clone());
            results.push(session.measure(job, &|_, _| Ok(())).context(name)?);
            bar.inc(1);
        }
        bar.finish_and_clear();

        let output = Output(options);
        if output.is_table() {
            return print_table(&results);
        }
        output.header(&["test", "size", "transport"].map(str::to_owned), &self.0[0])?;
        for ((job, reading), transport) in self.0.iter().zip(&results).zip(TRANSPORTS.iter().cycle()) {
            output.result(job, &[job.definition.name, &job.size.to_string(), transport].map(str::to_owned), reading)?;
        }
        Ok(())
    }
}

fn print_table(results: &[Reading]) -> Result<()> {
    let mut out = stdout().lock();
    writeln!(out, "rucx {} between two processes on this machine\n", env!("CARGO_PKG_VERSION"))?;
    writeln!(out, "{:<24}{:>16}{:>16}   Run it alone", "", "Shared memory", "TCP loopback")?;
    for (stop, row) in STOPS.iter().zip(results.chunks(TRANSPORTS.len())) {
        let figures: String = row.iter().map(|reading| format!("{:>16}", (stop.figure)(reading.overall))).collect();
        let size = if stop.size == 8 { String::new() } else { format!(" -s {}M -n 2000", stop.size >> 20) };
        writeln!(out, "{:<24}{figures}   -t {}{size}", stop.title, stop.test.definition().name)?;
    }
    writeln!(out, "\nUCX_TLS=tcp chooses TCP for a single test; -h lists all 26.")?;
    if cfg!(debug_assertions) {
        writeln!(out, "This is a debug build: add --release for true figures.")?;
    }
    Ok(())
}
