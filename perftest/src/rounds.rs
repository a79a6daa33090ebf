//! The measured loops, and the rounds in which one thread and its peer run them.
//!
//! ```text
//! client   Round(n) ->          | start, n iterations, stop |   Done ->
//! server               <- Ready |        n iterations       |           <- Done
//! ```
//! The server is already in its loop when the client's clock starts.

use std::hint::black_box;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use ucs::Ticks;

use crate::buffers::Buffers;
use crate::catalog::{Api, Definition, Operation, Pattern};
use crate::control::{Control, Message, Step};
use crate::meter::{MEGABYTE, Meter, Reading};
use crate::params::Job;

const WARMUP_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Sends first, and measures.
    Client,
    Server,
    /// Talks to itself.
    Both,
}

/// One kind of operation between two sides. Iterations are numbered from 1, through all rounds.
pub trait Traffic {
    const API: Api;
    /// The operation, if the type has only one, as those of plain runs do.
    const FIXED: Option<Operation>;
    /// Which loops have to be compiled.
    const MAY_PING_PONG: bool =
        !matches!(Self::FIXED, Some(Operation::Get | Operation::FetchAdd | Operation::Swap | Operation::CompareSwap));
    const MAY_RECEIVE: bool = !matches!(Self::FIXED, Some(operation) if operation.is_one_sided());

    /// Starts the operation of iteration `n`, once the window has room.
    fn send(&mut self, n: u64) -> Result<()>;
    /// Prepares for the message of iteration `n`, once the window has room.
    fn expect(&mut self, n: u64) -> Result<()>;
    /// Waits until everything up to iteration `n` has arrived.
    fn receive(&mut self, n: u64) -> Result<()>;
    /// Tells the sender of one-way messages that all up to `n` have arrived.
    fn acknowledge(&mut self, n: u64) -> Result<()>;
    /// Waits to be told so.
    fn await_acknowledgement(&mut self, n: u64) -> Result<()>;
    /// Waits until this side's operations have ended, and one-sided ones are in the target's memory.
    fn flush(&mut self) -> Result<()>;
    /// Makes one progress call, which may sleep, but not for long.
    fn progress(&mut self) -> Result<()>;
    /// The transport and the protocol.
    fn path(&mut self) -> String;
}

/// Counts the turns of one wait. A long wait looks for failures, and lets a peer on the same CPU run.
pub struct Wait<'a> {
    control: &'a Control,
    turns: u32,
    since: Option<Ticks>,
}

impl<'a> Wait<'a> {
    #[inline(always)]
    pub fn new(control: &'a Control) -> Self {
        Self { control, turns: 0, since: None }
    }

    #[inline(always)]
    pub fn turn(&mut self) -> Result<()> {
        self.turns = self.turns.wrapping_add(1);
        if self.turns.is_multiple_of(128) {
            self.since = Some(Self::look_up(self.control, self.since)?);
        }
        Ok(())
    }

    #[cold]
    fn look_up(control: &Control, since: Option<Ticks>) -> Result<Ticks> {
        let Some(since) = since else { return Ok(Ticks::now()) };
        if (Ticks::now().since(since) as f64) < 100e-6 * Ticks::per_second() {
            return Ok(since);
        }
        std::thread::yield_now();
        control.check().map(|()| Ticks::now())
    }
}

/// One thread's part in a test.
pub struct Lane<'a> {
    pub job: &'a Job,
    pub role: Role,
    pub index: usize,
    pub control: &'a Control,
    /// Counts the threads that have warmed up.
    pub warm: &'a AtomicUsize,
    /// Takes a thread's reading about once a second.
    pub report: &'a (dyn Fn(usize, &Reading) -> Result<()> + Sync),
}

fn yielding() -> Result<()> {
    std::thread::yield_now();
    Ok(())
}

impl Lane<'_> {
    fn tell(&self, step: Step) -> Result<()> {
        self.control.send(Message::Step(self.index, step))
    }

    /// Gives the peer our bytes, and gets its own.
    pub fn exchange(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        self.tell(Step::Bytes(bytes))?;
        match self.control.step(self.index, yielding)? {
            Step::Bytes(bytes) => Ok(bytes),
            step => bail!("the {} sent {step:?} in place of an address or a key", self.control.peer),
        }
    }

    /// Warms up and measures. Only the client has a reading.
    pub fn run(&self, buffers: &Buffers<'_>, mut traffic: impl Traffic) -> Result<Option<Reading>> {
        self.run_rounds(buffers, &mut traffic)
    }

    /// All but the loops is compiled once.
    fn run_rounds(&self, buffers: &Buffers<'_>, loops: &mut dyn Loops) -> Result<Option<Reading>> {
        let mut rounds = Rounds { lane: self, buffers, loops, next: 1 };
        if self.role == Role::Server { rounds.follow().map(|()| None) } else { rounds.lead().map(Some) }
    }
}

struct Rounds<'a> {
    lane: &'a Lane<'a>,
    buffers: &'a Buffers<'a>,
    loops: &'a mut dyn Loops,
    next: u64,
}

impl Rounds<'_> {
    fn lead(&mut self) -> Result<Reading> {
        let Lane { job, control, index, warm, report, .. } = *self.lane;
        let check = |_: &Reading| control.check();
        let (mut meter, mut count, started) = (Meter::new(job, &check), 1, Instant::now());
        while meter.total().iterations < job.warmup && started.elapsed() < WARMUP_TIME {
            self.round(count.min(job.warmup - meter.total().iterations), &mut meter)?;
            count = count.saturating_mul(2);
        }
        // Relaxed: it only makes the threads start together.
        warm.fetch_add(1, Ordering::Relaxed);
        while warm.load(Ordering::Relaxed) < job.threads {
            control.check().and_then(|()| yielding())?;
        }

        let path = self.loops.path();
        let report = |reading: &Reading| {
            let mut reading = reading.clone();
            reading.path.clone_from(&path);
            control.check().and_then(|()| report(index, &reading))
        };
        let (mut meter, started) = (Meter::new(job, &report), Instant::now());
        // A timed run is made of rounds of about a tenth of its time, so it ends on time if the speed changes.
        let seconds = job.seconds.unwrap_or(f64::INFINITY);
        count = if job.seconds.is_some() { 1 } else { job.limit };
        loop {
            let before = meter.total();
            self.round(count.min(job.limit - before.iterations), &mut meter)?;
            let after = meter.total();
            if after.iterations == job.limit || started.elapsed().as_secs_f64() >= seconds {
                break;
            }
            let rate = (after.iterations - before.iterations) as f64 / (after.seconds - before.seconds);
            count = ((rate * seconds / 10.0) as u64).clamp(1, count.saturating_mul(8));
        }
        if self.lane.role == Role::Client {
            // The peer stops its progress calls before our endpoint goes.
            self.lane.tell(Step::Round(0))?;
            control.step(index, yielding)?;
        }
        if let Some(n) = job.corrupt {
            ensure!(n < self.next, "--corrupt {n}: there were only {} iterations", self.next - 1);
        }
        let mut reading = meter.read();
        reading.path = self.loops.path();
        Ok(reading)
    }

    fn follow(&mut self) -> Result<()> {
        let Lane { job, control, index, .. } = *self.lane;
        let check = |_: &Reading| control.check();
        let mut meter = Meter::new(job, &check);
        loop {
            match control.step(index, yielding)? {
                Step::Round(0) => return self.lane.tell(Step::Done),
                Step::Round(count) => self.round(count, &mut meter)?,
                step => bail!("the client sent {step:?} in place of a round"),
            }
        }
    }

    /// Runs up to `count` iterations.
    fn round(&mut self, count: u64, meter: &mut Meter<'_>) -> Result<()> {
        let (lane, buffers) = (self.lane, self.buffers);
        let round = self.next..self.next.saturating_add(count.min(buffers.round_limit()));
        self.next = round.end;
        if lane.job.validate {
            buffers.prepare(round.clone())?;
        }
        match lane.role {
            Role::Client => {
                lane.tell(Step::Round(round.end - round.start))?;
                lane.control.step(lane.index, yielding)?;
                self.loops.iterate(lane, round.clone(), meter)?;
                lane.tell(Step::Done)?;
                self.loops.linger(lane, buffers)?;
            }
            Role::Server => {
                lane.tell(Step::Ready)?;
                self.loops.iterate(lane, round.clone(), meter)?;
                self.loops.linger(lane, buffers)?;
                lane.tell(Step::Done)?;
            }
            Role::Both => self.loops.iterate(lane, round.clone(), meter)?,
        }
        if lane.job.validate { buffers.verify(round) } else { Ok(()) }
    }
}

/// What is compiled for each kind of traffic.
trait Loops {
    fn iterate(&mut self, lane: &Lane<'_>, round: Range<u64>, meter: &mut Meter<'_>) -> Result<()>;
    /// Serves the peer until it is done.
    fn linger(&mut self, lane: &Lane<'_>, buffers: &Buffers<'_>) -> Result<()>;
    fn path(&mut self) -> String;
}

impl<T: Traffic> Loops for T {
    fn iterate(&mut self, lane: &Lane<'_>, round: Range<u64>, meter: &mut Meter<'_>) -> Result<()> {
        let last = round.end - 1;
        let Definition { operation, pattern, .. } = lane.job.definition;
        meter.start();
        if T::MAY_PING_PONG && pattern == Pattern::PingPong {
            if lane.role == Role::Server { pong(self, round, meter)? } else { ping(self, round, meter)? }
        } else if T::MAY_RECEIVE && !operation.is_one_sided() {
            match (lane.role, lane.job.receive_rate) {
                (Role::Client, _) => stream(self, round, meter).and_then(|()| self.await_acknowledgement(last))?,
                (Role::Both, _) => stream_to_itself(self, round, meter)?,
                (Role::Server, rate) => {
                    match rate {
                        None => drain(self, round, meter)?,
                        Some(rate) => drain_slowly(self, round, lane.job.size as f64 / MEGABYTE / rate)?,
                    }
                    self.receive(last)?;
                    self.acknowledge(last)?;
                }
            }
        } else if lane.role == Role::Server {
            respond(self, lane.job, round, meter)?;
        } else {
            stream(self, round, meter)?;
        }
        self.flush()?;
        meter.stop();
        Ok(())
    }

    fn linger(&mut self, lane: &Lane<'_>, buffers: &Buffers<'_>) -> Result<()> {
        // UCX's target polls a byte of its buffer for a last message, and so contends for that cache line.
        let polled = if T::API == Api::Uct { 0 } else { lane.job.size.saturating_sub(1) };
        let polled = buffers.sink.byte::<false>(0, polled)?;
        let (mut wait, passive) = (Wait::new(lane.control), lane.job.passive);
        let step = lane.control.step(lane.index, || {
            if !passive {
                self.progress()?;
            }
            black_box(polled.get());
            wait.turn()
        });
        step.map(drop)
    }

    fn path(&mut self) -> String {
        Traffic::path(self)
    }
}

#[inline(never)]
fn ping<T: Traffic>(traffic: &mut T, round: Range<u64>, meter: &mut Meter<'_>) -> Result<()> {
    for n in round {
        traffic.send(n)?;
        // UCX's client reads the clock while the message flies in UCT tests, and after the answer in UCP's.
        if T::API == Api::Uct {
            meter.tick()?;
        }
        traffic.expect(n)?;
        traffic.receive(n)?;
        if T::API == Api::Ucp {
            meter.tick()?;
        }
    }
    Ok(())
}

#[inline(never)]
fn pong(traffic: &mut impl Traffic, round: Range<u64>, meter: &mut Meter<'_>) -> Result<()> {
    for n in round {
        traffic.expect(n)?;
        traffic.receive(n)?;
        traffic.send(n)?;
        meter.tick()?;
    }
    Ok(())
}

#[inline(never)]
fn stream(traffic: &mut impl Traffic, round: Range<u64>, meter: &mut Meter<'_>) -> Result<()> {
    for n in round {
        traffic.send(n)?;
        meter.tick()?;
    }
    Ok(())
}

#[inline(never)]
fn drain<T: Traffic>(traffic: &mut T, round: Range<u64>, meter: &mut Meter<'_>) -> Result<()> {
    for n in round {
        traffic.expect(n)?;
        // UCX's receivers read the clock in UCP tests only.
        if T::API == Api::Ucp {
            meter.tick()?;
        }
    }
    Ok(())
}

#[inline(never)]
fn stream_to_itself(traffic: &mut impl Traffic, round: Range<u64>, meter: &mut Meter<'_>) -> Result<()> {
    for n in round.clone() {
        traffic.send(n)?;
        traffic.expect(n)?;
        meter.tick()?;
    }
    traffic.receive(round.end - 1)
}

/// UCX's target of a UCP test counts the iterations off by itself before it polls its buffer.
#[inline(never)]
fn respond<T: Traffic>(traffic: &mut T, job: &Job, round: Range<u64>, meter: &mut Meter<'_>) -> Result<()> {
    let is_put = job.definition.operation == Operation::Put;
    // Counting must neither sleep, nor keep an unlimited run's puts waiting.
    if T::API == Api::Uct || job.sleeps() || (is_put && job.limit == u64::MAX) {
        return Ok(());
    }
    for _ in round {
        if !is_put && !job.passive {
            traffic.progress()?;
        }
        meter.tick()?;
    }
    Ok(())
}

#[cold]
fn drain_slowly(traffic: &mut impl Traffic, round: Range<u64>, seconds_each: f64) -> Result<()> {
    let mut started = None;
    for (count, n) in (1u64..).zip(round) {
        traffic.expect(n)?;
        traffic.receive(n)?;
        let spent = started.get_or_insert_with(Instant::now).elapsed();
        std::thread::sleep(Duration::from_secs_f64(count as f64 * seconds_each).saturating_sub(spent));
    }
    Ok(())
}
