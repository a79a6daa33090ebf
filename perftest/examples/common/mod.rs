//! What the examples that measure have in common.
#![allow(dead_code, reason = "each example uses a part")]

use anyhow::{Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use ucp::{Buffer, Context, Endpoint, Outcome, Request, Settings, WaitMode, Worker};

pub const TAG: u64 = 1;

pub fn settings(transports: &str) -> Result<Settings> {
    Ok(Settings::from_env()?.with("UCX_TLS", transports)?.with("UCX_NET_DEVICES", "lo")?)
}

/// The first two CPUs that this process may use.
pub fn two_cpus() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    ensure!(cpus.len() >= 2, "this needs two CPUs");
    Ok([cpus[0], cpus[1]])
}

/// Runs each side on a thread and a CPU of its own, and gives the first side's result.
pub fn on_two_cpus<S: Send, T: Send>(sides: [S; 2], run: impl Fn(S, bool) -> Result<T> + Sync) -> Result<T> {
    let cpus = two_cpus()?;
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
pub fn connect(first: &mut Worker, second: &mut Worker, mode: WaitMode) -> Result<[Endpoint; 2]> {
    first.set_wait_mode(mode);
    second.set_wait_mode(mode);
    Ok([first.connect(&second.address())?, second.connect(&first.address())?])
}

/// A worker, and its endpoint to the other.
pub type Side = (Worker, Endpoint);

pub fn pair(settings: &Settings, wakeup: bool, mode: WaitMode) -> Result<[Side; 2]> {
    let build = || anyhow::Ok(Context::new(settings.clone())?.worker().wakeup(wakeup).build()?);
    let (mut first, mut second) = (build()?, build()?);
    let endpoints = connect(&mut first, &mut second, mode)?;
    Ok([(first, endpoints[0]), (second, endpoints[1])])
}

#[inline(always)]
pub fn post(worker: &mut Worker, peer: Endpoint, sends: bool, buffer: Buffer) -> Request {
    if sends { worker.tag_send(peer, TAG, buffer) } else { worker.tag_recv(TAG, buffer) }
}

#[inline(always)]
pub fn buffer_of(outcome: Outcome) -> Result<Buffer> {
    outcome.result?;
    Ok(outcome.buffer)
}

/// Makes round trips of one buffer. The `first` side sends first.
pub fn round_trips((worker, peer): &mut Side, first: bool, trips: u32, mut buffer: Buffer) -> Result<()> {
    for step in 0..2 * trips {
        let request = post(worker, *peer, (step % 2 == 0) == first, buffer);
        buffer = buffer_of(worker.wait(request))?;
    }
    Ok(())
}

/// The median, the least and the greatest.
pub fn spread(values: impl IntoIterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    [values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]), values[0], values[values.len() - 1]]
}

/// The number on a line of a status file.
pub fn status(file: &str, name: &str) -> Result<f64> {
    let text = std::fs::read_to_string(file)?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
    anyhow::Context::with_context(value, || format!("{file} has no {name}"))
}
