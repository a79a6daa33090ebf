//! Results as the table and the CSV of `ucx_perftest`, and as JSON.

use std::io::{Write, stdout};

use anyhow::{Error, Result};
use indicatif::HumanCount;
use serde_json::{Value, json};

use crate::catalog::{Api, Operation, Pattern};
use crate::meter::Reading;
use crate::options::Options;
use crate::params::{Job, Params};

const JSON_VERSION: u32 = 1;
const RULE: &str =
    "+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+";
/// The width and the decimals of each of a row's numbers.
const COLUMNS: [(usize, usize); 8] = [(18, 0), (10, 3), (9, 3), (9, 3), (11, 2), (10, 2), (11, 0), (11, 0)];

/// Prints the box that says what a test does.
pub fn describe(job: &Job) -> Result<()> {
    let uct = job.definition.api == Api::Uct;
    let layout =
        if uct { format!("{:?}", job.send_layout) } else { format!("{:?},{:?}", job.send_layout, job.receive_layout) };
    let memory = if job.heap { "host (heap)" } else { "host" };
    let mut lines = vec![
        format!("API:          {} layer", if uct { "transport" } else { "protocol" }),
        format!("Test:         {}", job.definition.title),
        format!("Data layout:  {}", layout.to_lowercase()),
        format!("Send memory:  {memory}"),
        format!("Recv memory:  {memory}"),
        format!("Message size: {}", job.size),
        format!("Window size:  {}", job.window),
    ];
    if !uct && job.definition.operation == Operation::Am {
        lines.push(format!("AM header size: {}", job.header_size));
    }
    let mut out = stdout().lock();
    writeln!(out, "+{:-<106}+", "")?;
    lines.iter().try_for_each(|line| writeln!(out, "| {line:<105}|"))?;
    Ok(writeln!(out, "+{:-<106}+", "")?)
}

/// The JSON of a test that ran.
pub fn json(job: &Job, names: &[String], reading: &Reading) -> Value {
    let percentiles = [("min", 0.0), ("p50", 50.0), ("p90", 90.0), ("p99", 99.0), ("p99.9", 99.9), ("max", 100.0)];
    let percentiles = percentiles.map(|(name, rank)| (name.to_owned(), reading.percentile(rank).into()));
    json!({
        "version": JSON_VERSION,
        "test": job.definition.name,
        "names": names,
        "size": job.size,
        "window": job.window,
        "threads": job.threads,
        "heap": job.heap,
        "validated": job.validate,
        "path": reading.path,
        "iterations": reading.iterations,
        "seconds": reading.seconds,
        "latency_us": reading.overall.latency,
        "bandwidth_mb_s": reading.overall.bandwidth,
        "messages_per_s": reading.overall.rate,
        "percentile": { "rank": job.rank, "latency_us": reading.percentile(job.rank) },
        "percentiles_us": Value::Object(percentiles.into_iter().collect()),
    })
}

/// Prints one record of CSV. A spreadsheet must not take a name for a formula.
fn print_csv(names: &[String], fields: impl Iterator<Item = String>) -> Result<()> {
    let text = |name: &String| if name.starts_with(['=', '+', '-', '@']) { format!("'{name}") } else { name.clone() };
    let mut writer = csv::Writer::from_writer(stdout().lock());
    writer.write_record(names.iter().map(text).chain(fields))?;
    Ok(writer.flush()?)
}

/// Prints results in the form that the options ask for.
pub struct Output<'a>(pub &'a Options);

impl Output<'_> {
    pub fn is_table(&self) -> bool {
        !self.0.csv && !self.0.json
    }

    fn is_final_only(&self) -> bool {
        self.0.final_only || self.0.sweep.is_some()
    }

    /// Prints the headings, which follow the first test.
    pub fn header(&self, columns: &[String], first: &Params) -> Result<()> {
        if self.0.json {
            return Ok(());
        }
        if self.0.csv {
            let rest = ["avg_lat", "overall_lat", "avg_bw", "overall_bw", "avg_mr", "overall_mr"].map(str::to_owned);
            let fields = ["iterations".to_owned(), format!("{:.1}_percentile_lat", first.rank)];
            return print_csv(columns, fields.into_iter().chain(rest));
        }
        let overhead = first.test.is_some_and(|test| test.definition().pattern == Pattern::Overhead);
        let time = if overhead { "overhead" } else { " latency" };
        let stage = if self.is_final_only() { " Test" } else { "Stage" };
        let rank = format!("{:.1}%ile", first.rank);
        let mut out = stdout().lock();
        writeln!(out, "+{0:-<14}+{0:-<14}+{0:-<30}+{0:-<21}+{0:-<23}+", "")?;
        writeln!(
            out,
            "|{0:14}|{0:14}|       {time} (usec)        |   bandwidth (MB/s)  |  message rate (msg/s) |",
            ""
        )?;
        writeln!(out, "{RULE}")?;
        write!(out, "|    {stage}     | # iterations |{rank:>9} | average | overall |")?;
        Ok(writeln!(out, "  average |  overall |  average  |  overall  |\n{RULE}")?)
    }

    /// Names the test whose rows follow.
    pub fn begin(&self, names: &[String]) -> Result<()> {
        if self.is_table() && !self.is_final_only() && !names.is_empty() {
            let name = names.join("/");
            writeln!(stdout(), "+{name}{}", RULE.get(1 + name.chars().count()..).unwrap_or_default())?;
        }
        Ok(())
    }

    pub fn interim(&self, job: &Job, names: &[String], thread: usize, reading: &Reading) -> Result<()> {
        // CSV has no column for the thread.
        if self.is_final_only() || self.0.json || (self.0.csv && job.threads > 1) {
            return Ok(());
        }
        self.row(job, names, &format!("[thread {thread}]"), reading, false)
    }

    pub fn result(&self, job: &Job, names: &[String], reading: &Reading) -> Result<()> {
        if self.0.json {
            return Ok(writeln!(stdout(), "{}", json(job, names, reading))?);
        }
        let label = if self.is_final_only() { names.join("/") } else { "Final:".to_owned() };
        self.row(job, names, &label, reading, job.threads > 1)
    }

    /// Gives a test that failed its line of JSON.
    pub fn failure(&self, params: &Params, names: &[String], error: &Error) -> Result<()> {
        if self.0.json {
            let error = format!("{error:#}");
            writeln!(
                stdout(),
                "{}",
                json!({ "version": JSON_VERSION, "test": params.test, "names": names, "error": error })
            )?;
        }
        Ok(())
    }

    fn row(&self, job: &Job, names: &[String], label: &str, reading: &Reading, overall_only: bool) -> Result<()> {
        let Reading { average, overall, .. } = reading;
        let partial = |value| (!overall_only).then_some(value);
        let numbers = [
            Some(reading.iterations as f64),
            partial(reading.percentile(job.rank)),
            partial(average.latency),
            Some(overall.latency),
            partial(average.bandwidth),
            Some(overall.bandwidth),
            partial(average.rate),
            Some(overall.rate),
        ];
        let cells = numbers.into_iter().zip(COLUMNS);
        if self.0.csv {
            return print_csv(
                names,
                cells.filter_map(|(number, (_, decimals))| Some(format!("{:.decimals$}", number?))),
            );
        }
        let mut row = label.to_owned();
        for (index, (number, (width, decimals))) in cells.enumerate() {
            let text = number.map(|number| self.number(number, decimals)).unwrap_or_default();
            // The label has ten places, and what the iterations leave of theirs.
            let room = if index == 0 { (9 + width).saturating_sub(label.chars().count()) } else { width };
            row += &format!(" {text:>room$}");
        }
        if self.0.explain {
            row += &format!("  {}", reading.path);
        }
        Ok(writeln!(stdout(), "{row}")?)
    }

    fn number(&self, number: f64, decimals: usize) -> String {
        let text = format!("{number:.decimals$}");
        let (whole, fraction) = text.split_at(text.find('.').unwrap_or(text.len()));
        match whole.parse() {
            Ok(whole) if self.0.thousands => format!("{}{fraction}", HumanCount(whole)),
            _ => text,
        }
    }
}
