//! Measures what matters to a runtime that embeds rucx: the cost of futures, and of sleeping.
//!
//! `cargo run --release --example embedding [futures|idle|sleeping]...`

mod common;

use std::pin::pin;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use clap::{Parser, ValueEnum};
use rustix::time::{ClockId, clock_gettime};
use ucp::{Buffer, Context, Endpoint, Outcome, Request, SharedWorker, WaitMode, Worker};

use self::common::{Side, buffer_of, connect, on_two_cpus, post, round_trips, settings, spread, status};

/// A wait this long has stalled.
const STALL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Futures,
    Idle,
    Sleeping,
}

#[derive(Parser)]
struct Options {
    #[arg(default_values = ["futures", "idle", "sleeping"])]
    parts: Vec<Part>,
    /// Sleeping round trips
    #[arg(long, default_value_t = 1_000_000)]
    trips: u32,
}

fn main() -> Result<()> {
    let options = Options::parse();
    options.parts.iter().try_for_each(|part| match part {
        Part::Futures => futures(),
        Part::Idle => idle(),
        Part::Sleeping => sleeping(options.trips),
    })
}

fn pair(transport: &str, wakeup: bool, mode: WaitMode) -> Result<[Side; 2]> {
    common::pair(&settings(transport)?, wakeup, mode)
}

fn plain_trips(side: &mut Side, first: bool, trips: u32) -> Result<()> {
    round_trips(side, first, trips, vec![0; 8].into())
}

async fn awaited_trips((worker, peer): &(SharedWorker, Endpoint), first: bool, trips: u32) -> Result<()> {
    let mut buffer = Buffer::from(vec![0; 8]);
    for step in 0..2 * trips {
        buffer = buffer_of(worker.post(|worker| post(worker, *peer, (step % 2 == 0) == first, buffer)).await)?;
    }
    Ok(())
}

/// An executor that spins.
fn spin_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, mut task) = (pin!(future), std::task::Context::from_waker(Waker::noop()));
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut task) {
            return value;
        }
    }
}

/// The machine's speed drifts, so the three ways take turns, and each ratio is of neighbouring runs.
fn futures() -> Result<()> {
    const TRIPS: u32 = 20_000;
    const TURNS: usize = 61;
    let build = || anyhow::Ok(Context::new(settings("shm")?)?.worker().build_shared()?);
    let (first, second) = (build()?, build()?);
    let endpoints = connect(&mut first.lock(), &mut second.lock(), WaitMode::Spin)?;
    let ([plain, plain_peer], [waking, waking_peer]) =
        (pair("shm", false, WaitMode::Spin)?, pair("shm", true, WaitMode::Spin)?);
    let sides = [(plain, waking, (first, endpoints[0])), (plain_peer, waking_peer, (second, endpoints[1]))];
    let times = on_two_cpus(sides, |(mut plain, mut waking, shared), first| {
        let mut times = [[0.0; 3]; 1 + TURNS];
        for (turn, times) in times.iter_mut().enumerate() {
            for way in (turn..turn + 3).map(|way| way % 3) {
                let started = Instant::now();
                match way {
                    0 => plain_trips(&mut plain, first, TRIPS)?,
                    1 => plain_trips(&mut waking, first, TRIPS)?,
                    _ => spin_on(awaited_trips(&shared, first, TRIPS))?,
                }
                times[way] = started.elapsed().as_secs_f64() * 1e9 / f64::from(TRIPS);
            }
        }
        Ok(times)
    })?;
    println!("A tagged round trip of 8 B on shm, spinning; medians of {TURNS} turns");
    // The first turn is the warm-up.
    let times = &times[1..];
    for (way, name) in ["plain worker", "plain worker that may sleep", "futures on a shared worker"].iter().enumerate()
    {
        let [time, ..] = spread(times.iter().map(|times| times[way]));
        let [ratio, least, most] = spread(times.iter().map(|times| times[way] / times[0]));
        println!("  {name:<28}{time:>6.0} ns, {ratio:.2} times the plain one ({least:.2} to {most:.2})");
    }
    Ok(())
}

fn idle() -> Result<()> {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    println!("A worker that sleeps for 3 s with a peer connected; the whole process");
    for transport in ["shm", "tcp"] {
        let share = on_two_cpus(pair(transport, true, WaitMode::Adaptive)?, |mut side, first| {
            plain_trips(&mut side, first, 100)?;
            let (before, started) = (cpu_time()?, Instant::now());
            side.0.wait_until(Some(Duration::from_secs(3)), |_| None::<()>);
            Ok((cpu_time()? - before).div_duration_f64(started.elapsed()))
        })?;
        println!("  {transport}: {:.3}% of a core, both workers together", 100.0 * share);
    }
    Ok(())
}

/// Waits for a request. A lost wake-up shows as a wait that lasted until its timeout.
fn wait_awake(worker: &mut Worker, mut request: Request) -> Result<Outcome> {
    let started = Instant::now();
    let outcome = worker.wait_until(Some(STALL), |worker| worker.test(&mut request));
    Ok(outcome.filter(|_| started.elapsed() < STALL).context("a wait stalled")?.into_result()?)
}

fn sleeping(trips: u32) -> Result<()> {
    let (mean, longest, sleeps) = on_two_cpus(pair("shm", true, WaitMode::Sleep)?, |(mut worker, peer), first| {
        let (mut buffer, mut longest, started) = (Buffer::from(vec![0; 8]), Duration::ZERO, Instant::now());
        for _ in 0..trips {
            let started = Instant::now();
            for sends in [first, !first] {
                let request = post(&mut worker, peer, sends, buffer);
                buffer = wait_awake(&mut worker, request)?.buffer;
            }
            longest = longest.max(started.elapsed());
        }
        Ok((started.elapsed() / trips.max(1), longest, status("/proc/thread-self/status", "voluntary_ctxt_switches:")?))
    })?;
    println!("{trips} round trips on shm, sleeping at once");
    println!("  no stall; mean {mean:.1?}, longest {longest:.1?}; the first side slept {sleeps} times");
    Ok(())
}
