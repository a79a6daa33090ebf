//! Benchmarks of rucx, with the command line and the output of `ucx_perftest`.

mod buffers;
mod catalog;
mod control;
mod footprint;
mod meter;
mod options;
mod output;
mod params;
mod plan;
mod plot;
mod rounds;
mod session;
mod tour;
mod ucp_inbox;
mod ucp_tests;
mod uct_tests;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Write, stderr, stdin, stdout};
use std::os::fd::AsFd;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use ucs::Settings;

use crate::control::Control;
use crate::meter::Reading;
use crate::options::Options;
use crate::output::Output;
use crate::params::Job;
use crate::plan::{Entry, Plan};
use crate::plot::{Line, Point};
use crate::rounds::Role;
use crate::session::Session;
use crate::tour::Tour;

/// The exit statuses of `ucx_perftest`.
const BAD_ARGUMENTS: u8 = 129;
const FAILED: u8 = 255;
/// The most characters of a name in a plot, which keeps one for each test.
const MAX_LEGEND: usize = 200;

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().map(|word| options::spell(&word.to_string_lossy())).collect();
    let options = match Options::try_parse_from(&words) {
        Ok(options) => options,
        Err(error) => {
            _ = error.print();
            return if error.use_stderr() { BAD_ARGUMENTS.into() } else { ExitCode::SUCCESS };
        }
    };
    let outcome = match prepare(&options, &words) {
        Ok((settings, task)) => task.run(&options, settings).map_err(|error| (FAILED, error)),
        Err(error) => Err((BAD_ARGUMENTS, error)),
    };
    outcome.map_or_else(
        |(status, error)| {
            complain(&options, format_args!("{error:#}"));
            status.into()
        },
        |()| ExitCode::SUCCESS,
    )
}

fn complain(options: &Options, text: std::fmt::Arguments<'_>) {
    if !options.quiet {
        _ = writeln!(stderr(), "rucx-perftest: {text}");
    }
}

enum Task {
    Serve,
    Tour(Tour),
    Measure(Plan),
}

/// Finds every mistake that needs no peer to be found.
fn prepare(options: &Options, words: &[String]) -> Result<(Settings, Task)> {
    options.check()?;
    let settings = Settings::from_files_and_env()?;
    if !options.quiet {
        settings.log_to_stderr();
    }
    let allowed = allowed_cpus()?;
    if let Some(cpu) = options.cpus.iter().find(|cpu| !allowed.contains(cpu)) {
        anyhow::bail!("-c {cpu}: this process may use only the CPUs {allowed:?}");
    }
    if options.address.is_none() && !options.local && !options.loopback {
        return Ok((settings, Task::Serve));
    }
    if options.local && options.params.test.is_none() && options.batches.is_empty() && options.sweep.is_none() {
        return Ok((settings, Task::Tour(Tour::new(&options.params)?)));
    }
    let plan = Plan::new(options, words)?;
    if let Some(path) = &options.plot {
        // Found out now, and not after the sweep. An earlier plot stays until there is a new one.
        File::options().append(true).create(true).open(path).with_context(|| format!("--plot {}", path.display()))?;
    }
    if options.batches.is_empty() {
        plan.entries().try_for_each(|entry| entry?.params.check().map(drop))?;
    }
    Ok((settings, Task::Measure(plan)))
}

fn allowed_cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

/// Confines this thread, and those that it starts, to `cpus` if there are any.
fn bind(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    if cpus.is_empty() { Ok(()) } else { sched_setaffinity(None, &set).context("-c") }
}

/// Starts a server on the first half of `cpus`, and takes the second.
fn start_local(settings: Settings, cpus: &[usize]) -> Result<Session> {
    let session = Session::local(settings, &cpus[..cpus.len().div_ceil(2)])?;
    bind(&cpus[cpus.len() / 2..])?;
    Ok(session)
}

impl Task {
    fn run(self, options: &Options, settings: Settings) -> Result<()> {
        if let Self::Tour(tour) = self {
            let allowed = allowed_cpus()?;
            let cpus = if options.cpus.is_empty() { &allowed[..allowed.len().min(2)] } else { &options.cpus };
            return tour.run(options, &start_local(settings, cpus)?);
        }
        if options.cpus.is_empty() && allowed_cpus()?.len() > 2 {
            complain(options, format_args!("warning: no CPUs were chosen with -c, so results may vary"));
        }
        if !options.local {
            bind(&options.cpus)?;
        }
        let Self::Measure(plan) = self else { return serve(options, settings) };
        let session = match &options.address {
            Some(host) => Session::new(Control::connect(host, options.port, options.ipv6)?, Role::Client, settings),
            None if options.local => start_local(settings, &options.cpus)?,
            None => Session::new(Control::loopback(), Role::Both, settings),
        };
        measure(options, &session, &plan)
    }
}

fn serve(options: &Options, settings: Settings) -> Result<()> {
    let control = if options.serve_stdin {
        Control::over(stdin().as_fd().try_clone_to_owned()?, "client")?
    } else {
        let listener = Control::listen(options.port, options.ipv6)?;
        writeln!(stdout(), "Waiting for connection on port {}...", listener.local_addr()?.port())?;
        loop {
            let (stream, caller) = listener.accept().context("accepting a client")?;
            match Control::over_tcp(stream, "client") {
                Ok(control) => {
                    writeln!(stdout(), "Accepted connection from {caller}")?;
                    break control;
                }
                Err(error) => complain(options, format_args!("turned away {caller}: {error:#}")),
            }
        }
    };
    let mut failures = 0;
    Session::new(control, Role::Server, settings).serve(options.params.device.as_deref(), |test| match test {
        Ok(_) if options.serve_stdin => {}
        // The test matters more than its description.
        Ok(job) => _ = output::describe(job),
        Err(error) => {
            failures += 1;
            complain(options, format_args!("{error:#}"));
        }
    })?;
    ensure!(failures == 0, "{failures} of the client's tests failed");
    Ok(())
}

fn measure(options: &Options, session: &Session, plan: &Plan) -> Result<()> {
    let (output, mut failures, mut ignored) = (Output(options), 0, BTreeSet::new());
    let (first, mut lines) = (&plan.entry(0)?.params, Vec::new());
    if output.is_table() && options.address.is_none() && plan.columns().is_empty() {
        output::describe(&first.clone().check()?)?;
    }
    output.header(plan.columns(), first)?;
    for entry in plan.entries() {
        let Entry { names, params } = &entry?;
        output.begin(names)?;
        let outcome = params.clone().check().and_then(|job| {
            for flag in job.ignored().into_iter().filter(|&flag| ignored.insert(flag)) {
                complain(options, format_args!("warning: this {flag} has no effect on {}", job.definition.name));
            }
            let reading = session.measure(&job, &|thread, reading| output.interim(&job, names, thread, reading))?;
            Ok((job, reading))
        });
        match outcome {
            Ok((job, reading)) => {
                output.result(&job, names, &reading)?;
                if options.plot.is_some() {
                    add_point(&mut lines, &job, names, &reading);
                }
            }
            Err(error) => {
                output.failure(params, names, &error)?;
                if names.is_empty() || session.control.is_closed() {
                    return Err(error);
                }
                failures += 1;
                complain(options, format_args!("{}: {error:#}", names.join("/")));
            }
        }
    }
    if let Some(path) = options.plot.as_ref().filter(|_| !lines.is_empty()) {
        plot::draw(path, "rucx-perftest", &lines, &lines)?;
    }
    ensure!(failures == 0, "{failures} of {} tests failed", plan.count());
    Ok(())
}

/// Adds a result to its line. In a sweep, the last of `names` is the size.
fn add_point(lines: &mut Vec<Line>, job: &Job, names: &[String], reading: &Reading) {
    let mut name = match names {
        [] | [_] => job.definition.name.to_owned(),
        [batches @ .., _] => batches.join("/"),
    };
    if let Some((end, _)) = name.char_indices().nth(MAX_LEGEND) {
        name = format!("{}…", &name[..end]);
    }
    let point = Point { size: job.size, latency: reading.overall.latency, bandwidth: reading.overall.bandwidth };
    match lines.last_mut() {
        Some((last, points)) if *last == name && points.iter().all(|earlier| earlier.size < point.size) => {
            points.push(point)
        }
        _ => lines.push((name, vec![point])),
    }
}
