//! The command line.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Parser;

use crate::params::{Params, Sizes, size};

/// Measures rucx. Start a server with no address, then a client with the server's address; or use --local.
#[derive(Parser, Debug)]
#[command(name = "rucx-perftest", version, args_override_self = true, disable_version_flag = true)]
#[command(disable_help_flag = true, after_help = "UCP tests take their transports from UCX_TLS and UCX_NET_DEVICES.")]
pub struct Options {
    /// The server's host name or IP address
    pub address: Option<String>,
    /// Start the server as a second process. Without -t, run a short tour
    #[arg(long, conflicts_with_all = ["address", "loopback"])]
    pub local: bool,
    /// Talk to itself, in one process
    #[arg(short = 'l', conflicts_with = "address")]
    pub loopback: bool,
    /// Serve the client that is on standard input, for --local
    #[arg(long, hide = true)]
    pub serve_stdin: bool,
    /// The server's port
    #[arg(short = 'p', default_value_t = 13337)]
    pub port: u16,
    /// Meet over IPv6
    #[arg(short = '6')]
    pub ipv6: bool,
    /// CPUs to run on. With --local, the server gets the first half
    #[arg(short = 'c', value_name = "CPUS", value_delimiter = ',', action = clap::ArgAction::Set)]
    pub cpus: Vec<usize>,
    /// Batch file: a name and test flags on each line. Several files give every combination
    #[arg(short = 'b', value_name = "FILE")]
    pub batches: Vec<PathBuf>,
    /// Repeat for each size from FIRST to LAST, doubling or multiplying by FACTOR
    #[arg(long, value_name = "FIRST:LAST[:FACTOR]", value_parser = sweep)]
    pub sweep: Option<Sizes>,
    #[arg(short = 'P', hide = true)]
    mpi: Option<u8>,
    #[arg(short = 'K', hide = true)]
    mad: Option<String>,
    /// Print this help; --help also describes each test
    #[arg(short = 'h', long, action = clap::ArgAction::Help)]
    help: (),
    /// Print the version
    #[arg(long, action = clap::ArgAction::Version)]
    version: (),

    /// Print only the final row
    #[arg(short = 'f', help_heading = "Output")]
    pub final_only: bool,
    /// Print CSV
    #[arg(short = 'v', help_heading = "Output")]
    pub csv: bool,
    /// Print one line of JSON for each test
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Draw a sweep's latency and bandwidth as SVG, with a line for each test of the batch files
    #[arg(long, value_name = "FILE", requires = "sweep", help_heading = "Output")]
    pub plot: Option<PathBuf>,
    /// Separate thousands in the table
    #[arg(short = 'N', help_heading = "Output")]
    pub thousands: bool,
    /// Add the transport and protocol to the table's rows
    #[arg(short = 'X', help_heading = "Output")]
    pub explain: bool,
    /// Print no errors or warnings
    #[arg(short = 'q', help_heading = "Output")]
    pub quiet: bool,

    #[command(flatten)]
    pub params: Params,
}

/// `-e` takes its value attached, which clap wants written with `=`.
pub fn spell(word: &str) -> String {
    match word.strip_prefix("-e") {
        Some(mode @ ("none" | "peer" | "failover")) => format!("-e={mode}"),
        _ => word.to_owned(),
    }
}

fn sweep(text: &str) -> Result<Sizes> {
    let (first, last, factor) = match text.split(':').map(size).collect::<Result<Vec<_>>>()?[..] {
        [first, last] => (first, last, 2),
        [first, last, factor] => (first, last, factor),
        _ => bail!("expected FIRST:LAST, such as 8:1M"),
    };
    ensure!(0 < first && first <= last && factor > 1, "expected 0 < FIRST <= LAST, and a FACTOR of 2 or more");
    let sizes = std::iter::successors(Some(first), |size| size.checked_mul(factor));
    Ok(Sizes(sizes.take_while(|&size| size <= last).collect()))
}

impl Options {
    /// Refuses ways to meet that `ucx_perftest` has and we do not.
    pub fn check(&self) -> Result<()> {
        ensure!(self.mpi.unwrap_or(0) == 0, "-P: there is no MPI start-up; give the server's address, or --local");
        ensure!(self.mad.is_none(), "-K: there is no MAD start-up; give the server's address, or --local");
        Ok(())
    }
}
