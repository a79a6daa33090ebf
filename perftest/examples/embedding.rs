//! Measures what matters to a runtime that embeds rucx: the cost of futures, of sleeping, and of many peers.
//!
//! `cargo run --release --example embedding [futures|idle|sleeping|peers]...`

use std::io::{Read, Write};
use std::pin::pin;
use std::process::{Command, Stdio};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use ucp::{Address, Buffer, Context, Endpoint, Outcome, Request, Settings, SharedWorker, WaitMode, Worker};

const TAG: u64 = 1;
/// A wait this long has stalled.
const STALL: Duration = Duration::from_secs(10);
/// The round trips that each of many peers makes, and their size.
const LOADS: [(usize, usize); 2] = [(1, 8), (80, 8192)];

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Futures,
    Idle,
    Sleeping,
    Peers,
}

#[derive(Parser)]
struct Options {
    #[arg(default_values = ["futures", "idle", "sleeping", "peers"])]
    parts: Vec<Part>,
    /// Sleeping round trips
    #[arg(long, default_value_t = 1_000_000)]
    trips: u32,
    /// Be this many peers of the worker whose address is on standard input
    #[arg(long, hide = true)]
    crowd: Option<usize>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    if let Some(count) = options.crowd {
        return crowd(count);
    }
    options.parts.iter().try_for_each(|part| match part {
        Part::Futures => futures(),
        Part::Idle => idle(),
        Part::Sleeping => sleeping(options.trips),
        Part::Peers => peers("tcp", 1000).and_then(|()| peers("shm", 256)),
    })
}

fn context(transports: &str) -> Result<Context> {
    Ok(Context::new(Settings::from_env()?.with("UCX_TLS", transports)?.with("UCX_NET_DEVICES", "lo")?)?)
}

/// Runs each side on a thread and a CPU of its own, and gives the first side's result.
fn on_two_cpus<S: Send, T: Send>(sides: [S; 2], run: impl Fn(S, bool) -> Result<T> + Sync) -> Result<T> {
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    ensure!(cpus.len() >= 2, "this needs two CPUs");
    let pinned = |side, index: usize| {
        let mut set = CpuSet::new();
        set.set(cpus[index]);
        sched_setaffinity(None, &set)?;
        run(side, index == 0)
    };
    let [first, second] = sides;
    std::thread::scope(|scope| {
        let threads = [scope.spawn(|| pinned(first, 0)), scope.spawn(|| pinned(second, 1))];
        let [first, second] = threads.map(|thread| thread.join().expect("a side panicked"));
        second.and(first)
    })
}

/// Connects two workers, and gives each one's endpoint.
fn connect(first: &mut Worker, second: &mut Worker, mode: WaitMode) -> Result<[Endpoint; 2]> {
    first.set_wait_mode(mode);
    second.set_wait_mode(mode);
    Ok([first.connect(&second.address())?, second.connect(&first.address())?])
}

fn pair(transport: &str, wakeup: bool, mode: WaitMode) -> Result<[(Worker, Endpoint); 2]> {
    let build = || anyhow::Ok(context(transport)?.worker().wakeup(wakeup).build()?);
    let (mut first, mut second) = (build()?, build()?);
    let endpoints = connect(&mut first, &mut second, mode)?;
    Ok([(first, endpoints[0]), (second, endpoints[1])])
}

#[inline(always)]
fn post(worker: &mut Worker, peer: Endpoint, sends: bool, buffer: Buffer) -> Request {
    if sends { worker.tag_send(peer, TAG, buffer) } else { worker.tag_recv(TAG, buffer) }
}

#[inline(always)]
fn buffer_of(outcome: Outcome) -> Result<Buffer> {
    outcome.result?;
    Ok(outcome.buffer)
}

fn plain_trips((worker, peer): &mut (Worker, Endpoint), first: bool, trips: u32) -> Result<()> {
    let mut buffer = Buffer::from(vec![0; 8]);
    for step in 0..2 * trips {
        let request = post(worker, *peer, (step % 2 == 0) == first, buffer);
        buffer = buffer_of(worker.wait(request))?;
    }
    Ok(())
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

/// The median, the least and the greatest.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [values[values.len() / 2], values[0], values[values.len() - 1]]
}

/// The machine's speed drifts, so the three ways take turns, and each ratio is of neighbouring runs.
fn futures() -> Result<()> {
    const TRIPS: u32 = 20_000;
    const TURNS: usize = 61;
    let build = || anyhow::Ok(context("shm")?.worker().build_shared()?);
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

/// The number on a line of a status file.
fn status(file: &str, name: &str) -> Result<f64> {
    let text = std::fs::read_to_string(file)?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
    value.with_context(|| format!("{file} has no {name}"))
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

/// Private KiB, shared KiB and descriptors.
fn footprint() -> Result<[f64; 3]> {
    let descriptors = std::fs::read_dir("/proc/self/fd")?.count() as f64;
    Ok([status("/proc/self/status", "RssAnon:")?, status("/proc/self/status", "RssShmem:")?, descriptors])
}

/// The peers live in another process, so that this one's growth is the worker's.
fn peers(transport: &str, count: usize) -> Result<()> {
    let mut worker = context(transport)?.worker().wakeup(true).build()?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--crowd", &count.to_string()]).env("UCX_TLS", transport).env("UCX_NET_DEVICES", "lo");
    let mut crowd = command.stdin(Stdio::piped()).spawn()?;
    let mut orders = crowd.stdin.take().context("no pipe")?;
    let mut address = worker.address().to_bytes();
    address.resize(uct::limits::ADDRESS, 0);
    orders.write_all(&address)?;

    println!("One worker with {count} {transport} peers; its growth per peer, without the kernel's socket buffers");
    let before = footprint()?;
    for (trips, size) in LOADS {
        orders.write_all(&[0])?;
        let mut buffer = Buffer::from(vec![0; size]);
        for _ in 0..count * trips {
            let request = worker.tag_recv(TAG, buffer);
            let received = wait_awake(&mut worker, request)?;
            let request = worker.tag_send(received.source.context("no source")?, TAG, received.buffer);
            buffer = wait_awake(&mut worker, request)?.buffer;
        }
        ensure!(worker.stats().connections == count, "{} peers are connected", worker.stats().connections);
        let after = footprint()?;
        let [private, shared, descriptors] = [0, 1, 2].map(|index| (after[index] - before[index]) / count as f64);
        print!("  after {trips} round trips of {size} B each: ");
        println!("{private:.1} KiB private, {shared:.1} KiB shared, {descriptors:.1} descriptors");
    }
    drop(orders);
    ensure!(crowd.wait()?.success(), "the peers failed");
    Ok(())
}

fn crowd(count: usize) -> Result<()> {
    let (mut orders, mut address) = (std::io::stdin(), [0; uct::limits::ADDRESS]);
    orders.read_exact(&mut address)?;
    let (context, address) = (Context::new(Settings::from_env()?)?, Address::from_bytes(&address)?);
    let join = |_| {
        let mut worker = context.worker().build()?;
        worker.connect(&address).map(|endpoint| (worker, endpoint))
    };
    let mut peers = (0..count).map(join).collect::<Result<Vec<_>, _>>()?;
    for (trips, size) in LOADS {
        orders.read_exact(&mut [0])?;
        for (worker, endpoint) in &mut peers {
            let mut buffer = Buffer::from(vec![0; size]);
            for step in 0..2 * trips {
                let request = post(worker, *endpoint, step % 2 == 0, buffer);
                buffer = wait_awake(worker, request)?.buffer;
            }
        }
    }
    // They stay connected until the last measurement has been made.
    Ok(orders.read_to_end(&mut Vec::new()).map(drop)?)
}
