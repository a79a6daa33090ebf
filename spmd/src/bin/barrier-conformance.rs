//! Checks the matching rules of the named barrier, and team barriers that overlap.

mod common;

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use clap::Parser;
use common::{Result, announce, say};
use spmd::BarrierId::{self, Anonymous, Mismatch, Named};
use spmd::{Atomic, Category, Error, Event, Handler, Job, Message, Options, Segment, WaitMode};

/// Checks the named barrier and the team barrier, on any number of ranks.
#[derive(Parser)]
struct Arguments {
    /// Replace every wait by a loop of try and yield
    #[arg(short = 't')]
    use_try: bool,
    /// Extra threads per rank that only serve the network
    #[arg(short = 'p', default_value_t = 0, value_name = "COUNT",
          value_parser = clap::value_parser!(u16).range(..=256))]
    pollers: u16,
    /// Zero or less selects 1000
    #[arg(default_value_t = 0, allow_negative_numbers = true, hide_default_value = true)]
    iterations: i32,
}

const FINISH: u8 = 200;
const OVERLAPPING: usize = 8;

static FINISHED: AtomicBool = AtomicBool::new(false);

fn main() -> ExitCode {
    common::main(Options::new(), check)
}

fn check(job: &Job) -> Result<u64> {
    let Arguments { use_try, pollers, iterations } = common::arguments(job);
    let iterations = if iterations > 0 { iterations as u32 } else { 1000 };
    let segment = job.attach(spmd::page_size())?;
    let finish = Handler::request(Category::Short, 0, |_| FINISHED.store(true, Ordering::SeqCst));
    job.register([finish.at(FINISH)])?;
    common::banner(job)?;
    let mode = if use_try { "try" } else { "wait" };
    announce(job, format_args!("mode {mode}, {iterations} iterations, {pollers} pollers"));
    job.world().barrier()?;
    let threads = (usize::from(pollers) + 1) * job.local_size() + 1;
    if threads > thread::available_parallelism()?.get() {
        job.set_wait_mode(WaitMode::Yield)?;
        announce(job, format_args!("WARNING: {threads} threads outnumber the CPUs, so waits yield"));
    }

    let tester = Tester { job, segment, use_try };
    let test = || -> Result {
        tester.run(iterations)?;
        Ok(job.request(job.rank(), Message::short(FINISH))?)
    };
    if pollers == 0 {
        test()?;
    } else {
        let poll = || job.block_until(|| FINISHED.load(Ordering::SeqCst));
        thread::scope(|scope| {
            for _ in 0..pollers {
                scope.spawn(|| poll().unwrap_or_else(|error| common::fail(job, error)));
            }
            scope.spawn(|| {
                let outcome = tester.team_barrier().and_then(|()| test());
                outcome.unwrap_or_else(|error| common::fail(job, error));
            });
        });
    }
    say(job, "done");
    Ok(0)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Expect {
    /// Success, with this consensus.
    Agreed(BarrierId),
    Refused,
    Either,
}
use Expect::{Agreed, Either, Refused};

struct Tester<'a> {
    job: &'a Job,
    segment: Segment,
    use_try: bool,
}

impl Tester<'_> {
    fn run(&self, iterations: u32) -> Result {
        let size = self.job.size();
        for (part, needs) in [('B', 2), ('C', 3)] {
            if size < needs {
                announce(self.job, format_args!("WARNING: part {part} needs {needs} ranks, and is skipped"));
            }
        }
        for i in 0..iterations {
            self.iteration(i, iterations).map_err(|error| format!("iteration {i}: {error}"))?;
            if (i + 1) % (iterations / 10).max(1) == 0 {
                announce(self.job, format_args!("{}%", u64::from(i + 1) * 100 / u64::from(iterations)));
            }
        }
        Ok(())
    }

    fn iteration(&self, i: u32, iterations: u32) -> Result {
        let size = self.job.size();
        self.part_a(i)?;
        if size >= 2 {
            (0..size).try_for_each(|j| self.part_b(i, j))?;
        }
        if size >= 3 && i < (iterations / 1000).max(2) {
            for j in 0..size {
                (0..size).filter(|&k| k != j).try_for_each(|k| self.part_c(j, k))?;
            }
        }
        self.team_barrier()
    }

    /// Any number of ranks.
    fn part_a(&self, i: u32) -> Result {
        let rank = self.job.rank();
        self.both("A1, A2", if rank == 0 { Mismatch } else { Named(0) }, Refused)?;
        self.split("A3", Named(0), Named(1), Refused)?;
        self.split("A4", Anonymous, Named(0), Agreed(Anonymous))?;
        self.split("A5", Named(0), Anonymous, Agreed(Named(0)))?;

        // Each rank counts the barriers that it has entered, so that one that ends early shows.
        let (mut events, base) = (Vec::new(), u64::from(i) * OVERLAPPING as u64);
        for _ in 0..OVERLAPPING {
            self.segment.local().word64(0)?.fetch_add(1, Ordering::SeqCst);
            events.push(self.job.world().start_barrier()?);
        }
        for k in (rank..rank + OVERLAPPING).map(|k| k % OVERLAPPING) {
            self.finish(std::mem::take(&mut events[k]))?;
            let other = (rank + k + 1) % self.job.size();
            if self.segment.atomic(other, 0, Atomic::add(0u64))? <= base + k as u64 {
                return Err(format!("A6: team barrier {k} ended before rank {other} entered it").into());
            }
        }
        Ok(())
    }

    /// Rank `j` differs from the rest.
    fn part_b(&self, i: u32, j: usize) -> Result {
        const COMMON: BarrierId = Named(5_551_212);
        const NEGATIVE: BarrierId = Named(0xcafe_f00d);
        let odd = self.job.rank() == j;
        let pick = |at_j, elsewhere| if odd { at_j } else { elsewhere };
        self.both("B1, B2", pick(Anonymous, COMMON), Agreed(COMMON))?;
        self.split("B3", pick(Anonymous, COMMON), COMMON, Agreed(COMMON))?;
        self.split("B4", pick(Anonymous, COMMON), pick(Named(12345), COMMON), if odd { Refused } else { Either })?;
        self.both("B5, B6", pick(NEGATIVE, Anonymous), Agreed(NEGATIVE))?;
        self.whole("B7", Named(i), Agreed(Named(i)))?;
        self.whole("B8", Anonymous, Agreed(Anonymous))?;
        self.split("B9", Named(i), Named(i), Agreed(Named(i)))?;
        self.split("B10", Anonymous, Named(i ^ j as u32), Agreed(Anonymous))?;
        self.both("B11, B12", pick(Named(1), Named(0)), Refused)?;
        self.both("B13, B14", pick(Mismatch, Named(0)), Refused)
    }

    /// Ranks `j` and `k` differ, among anonymous ones.
    fn part_c(&self, j: usize, k: usize) -> Result {
        let (first, notified, awaited, expect) = match self.job.rank() {
            rank if rank == j => (Named(1592), Anonymous, Named(511), Refused),
            rank if rank == k => (Named(1776), Named(42), Named(42), Either),
            _ => (Anonymous, Anonymous, Anonymous, Either),
        };
        self.both("C1, C2", first, Refused)?;
        self.split("C3", notified, awaited, expect)
    }

    fn both(&self, case: &str, id: BarrierId, expect: Expect) -> Result {
        self.split(case, id, id, expect)?;
        self.whole(case, id, expect)
    }

    fn whole(&self, case: &str, id: BarrierId, expect: Expect) -> Result {
        self.judge(case, self.job.named_barrier().pass(id), expect)
    }

    fn split(&self, case: &str, notified: BarrierId, awaited: BarrierId, expect: Expect) -> Result {
        let barrier = self.job.named_barrier();
        barrier.notify(notified)?;
        let outcome = loop {
            if !self.use_try {
                break barrier.wait(awaited);
            }
            match barrier.try_wait(awaited) {
                Ok(false) => thread::yield_now(),
                outcome => break outcome.map(drop),
            }
        };
        self.judge(case, outcome, expect)
    }

    fn judge(&self, case: &str, outcome: spmd::Result<()>, expect: Expect) -> Result {
        let seen = match outcome {
            Ok(()) => Agreed(self.job.named_barrier().result()?),
            Err(Error::BarrierMismatch) => Refused,
            Err(error) => return Err(format!("{case}: {error}").into()),
        };
        if seen != expect && expect != Either {
            return Err(format!("{case}: expected {expect:?}, saw {seen:?}").into());
        }
        Ok(())
    }

    fn team_barrier(&self) -> Result {
        self.finish(self.job.world().start_barrier()?)
    }

    fn finish(&self, mut event: Event) -> Result {
        while self.use_try && !event.is_done() {
            thread::yield_now();
            self.job.poll()?;
        }
        Ok(event.wait()?)
    }
}
