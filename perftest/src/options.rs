//! The command line, and the list of tests that it and its batch files make.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Parser;

use crate::params::{Params, Sizes, size};

const MAX_FILES: usize = 32;
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_TESTS: usize = 10_000;
/// The time for each size of a sweep that has neither `-n` nor `--seconds`.
const SWEEP_SECONDS: f64 = 0.5;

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

/// What follows the name on a line of a batch file.
#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true, disable_help_flag = true)]
struct Line {
    #[command(flatten)]
    params: Params,
}

/// One test to run.
pub struct Entry {
    /// Its name in each batch file, and its size in a sweep.
    pub names: Vec<String>,
    pub params: Params,
}

/// Every test to run.
pub struct Plan {
    /// The heading of each of an entry's names.
    pub columns: Vec<String>,
    pub entries: Vec<Entry>,
}

/// `-e` takes its value attached, which clap wants written with `=`.
pub fn spell(word: &str) -> String {
    match word.strip_prefix("-e") {
        Some(mode @ ("none" | "peer" | "failover")) => format!("-e={mode}"),
        _ => word.to_owned(),
    }
}

/// Reads test flags alone.
pub fn parse_params<'a>(words: impl IntoIterator<Item = &'a str>) -> Result<Params> {
    Line::try_parse_from(words).map(|line| line.params).map_err(|error| {
        let text = error.to_string();
        anyhow!("{}", text.lines().next().unwrap_or_default().trim_start_matches("error: "))
    })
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

/// The words of each line that has a test.
fn read_batch(path: &Path) -> Result<Vec<Vec<String>>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is longer than 1 MiB");
    let text = String::from_utf8(bytes).ok().context("it is not UTF-8 text")?;
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").split(['\n', '\r'])) {
        let words: Vec<_> = line.split_whitespace().take_while(|word| !word.starts_with('#')).map(spell).collect();
        let Some((name, flags)) = words.split_first() else { continue };
        ensure!(!name.starts_with('-'), "line {number} begins with {name}; the test's name comes first");
        ensure!(lines.len() < MAX_TESTS, "it has more than {MAX_TESTS} tests");
        parse_params(flags.iter().map(String::as_str))
            .map_err(|error| anyhow!("line {number}: {error}; a line is a name and then test flags"))?;
        lines.push(words);
    }
    ensure!(!lines.is_empty(), "it has no tests");
    Ok(lines)
}

impl Options {
    /// Refuses ways to meet that `ucx_perftest` has and we do not.
    pub fn check(&self) -> Result<()> {
        ensure!(self.mpi.unwrap_or(0) == 0, "-P: there is no MPI start-up; give the server's address, or --local");
        ensure!(self.mad.is_none(), "-K: there is no MAD start-up; give the server's address, or --local");
        Ok(())
    }

    /// Lists the tests. `words` is the command line that `self` was read from.
    pub fn plan(&self, words: &[String]) -> Result<Plan> {
        ensure!(self.batches.len() <= MAX_FILES, "{} batch files; the limit is {MAX_FILES}", self.batches.len());
        let read = |path: &PathBuf| read_batch(path).with_context(|| format!("batch file {}", path.display()));
        let files = self.batches.iter().map(read).collect::<Result<Vec<_>>>()?;
        let sizes = self.sweep.as_ref().map_or(1, |sizes| sizes.0.len());
        let count = files.iter().fold(sizes, |count, lines| count.saturating_mul(lines.len()));
        ensure!(count <= MAX_TESTS, "the batch files make {count} tests; the limit is {MAX_TESTS}");

        let mut combinations = vec![Vec::new()];
        for lines in &files {
            let extend = |outer: Vec<_>| lines.iter().map(move |line| [&outer[..], &[line]].concat());
            combinations = combinations.into_iter().flat_map(extend).collect();
        }
        let mut entries = Vec::new();
        for lines in combinations {
            let names: Vec<_> = lines.iter().map(|line| line[0].clone()).collect();
            // A later flag overrides an earlier one, so each line inherits from all before it.
            let mut params = Self::try_parse_from(words.iter().chain(lines.iter().flat_map(|line| &line[1..])))?.params;
            ensure!(
                params.test.is_some() || names.is_empty(),
                "{} has no -t, nor has the command line",
                names.join("/")
            );
            let Some(Sizes(sizes)) = &self.sweep else {
                entries.push(Entry { names, params });
                continue;
            };
            params.seconds = params.seconds.or(params.iterations.is_none().then_some(SWEEP_SECONDS));
            for &size in sizes {
                params.sizes = Sizes(vec![size]);
                entries.push(Entry { names: [&names[..], &[size.to_string()]].concat(), params: params.clone() });
            }
        }
        let files = self.batches.iter().map(|path| path.file_name().unwrap_or_default().to_string_lossy().into_owned());
        Ok(Plan { columns: files.chain(self.sweep.as_ref().map(|_| "size".to_owned())).collect(), entries })
    }
}
