//! Times iterations, and turns the times into the figures of `ucx_perftest`.

use anyhow::Result;
use hdrhistogram::Histogram;
use ucs::Ticks;

use crate::catalog::Pattern;
use crate::params::Job;

/// Iterations of fewer ticks are counted in a plain table, which is cheaper than the histogram.
const QUICK: usize = 8192;
/// Samples wait in a ring, as UCX's do. Counted at once, each would stall the loop for the clock's answer.
const RECENT: usize = 64;
pub const MEGABYTE: f64 = (1 << 20) as f64;

/// Iterations, and the time that they took.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stretch {
    pub iterations: u64,
    pub seconds: f64,
}

/// The three figures of a stretch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Figures {
    /// Microseconds.
    pub latency: f64,
    /// MB/s.
    pub bandwidth: f64,
    /// Messages a second.
    pub rate: f64,
}

/// What a thread has measured so far, or all threads together.
#[derive(Clone, Debug)]
pub struct Reading {
    pub iterations: u64,
    pub seconds: f64,
    /// Since the previous reading.
    pub average: Figures,
    pub overall: Figures,
    /// The ticks of every iteration.
    samples: Histogram<u64>,
    /// The messages of one iteration.
    legs: f64,
    /// The transport and the protocol.
    pub path: String,
}

fn figures(stretch: Stretch, legs: f64, size: usize) -> Figures {
    let rate = stretch.iterations as f64 * legs / stretch.seconds;
    if rate.is_normal() {
        Figures { latency: 1e6 / rate, bandwidth: rate * size as f64 / MEGABYTE, rate }
    } else {
        Figures::default()
    }
}

impl Reading {
    /// A percentile of the whole run, in microseconds.
    pub fn percentile(&self, rank: f64) -> f64 {
        self.samples.value_at_percentile(rank) as f64 * 1e6 / Ticks::per_second() / self.legs
    }

    /// Joins the threads' readings: latencies are averaged, and bandwidths and rates added up.
    pub fn join(readings: Vec<Self>) -> Option<Self> {
        let share = 1.0 / readings.len() as f64;
        let sum = |pick: fn(&Self) -> Figures| Figures {
            latency: readings.iter().map(|reading| pick(reading).latency * share).sum(),
            bandwidth: readings.iter().map(|reading| pick(reading).bandwidth).sum(),
            rate: readings.iter().map(|reading| pick(reading).rate).sum(),
        };
        let (average, overall) = (sum(|reading| reading.average), sum(|reading| reading.overall));
        let joined = readings.into_iter().reduce(|mut joined, reading| {
            joined.samples += reading.samples;
            joined
        });
        joined.map(|joined| Self { average, overall, ..joined })
    }
}

/// A stopwatch that may be started and stopped several times.
pub struct Meter<'a> {
    last: Ticks,
    /// When the current interval began. About a second later comes a report.
    interval_start: Ticks,
    interval_left: u64,
    iterations: u64,
    recent: [u64; RECENT],
    /// The iterations whose samples have left `recent`.
    counted: u64,
    quick: Box<[u64; QUICK]>,
    slow: Histogram<u64>,
    /// The time before the current interval.
    seconds: f64,
    reported: Stretch,
    /// The average of the last report, for a final one that has nothing newer.
    average: Figures,
    job: &'a Job,
    report: &'a dyn Fn(&Reading) -> Result<()>,
}

impl<'a> Meter<'a> {
    pub fn new(job: &'a Job, report: &'a dyn Fn(&Reading) -> Result<()>) -> Self {
        Self {
            last: Ticks::now(),
            interval_start: Ticks::now(),
            interval_left: Ticks::per_second() as u64,
            iterations: 0,
            recent: [0; RECENT],
            counted: 0,
            quick: Box::new([0; QUICK]),
            slow: Histogram::new(3).expect("three digits are within its range"),
            seconds: 0.0,
            reported: Stretch::default(),
            average: Figures::default(),
            job,
            report,
        }
    }

    #[inline]
    pub fn start(&mut self) {
        self.last = Ticks::now();
        self.interval_start = self.last;
    }

    /// Ends an iteration.
    #[inline(always)]
    pub fn tick(&mut self) -> Result<()> {
        let now = Ticks::now();
        let spent = now.since(self.last);
        self.last = now;
        self.recent[self.iterations as usize % RECENT] = spent;
        self.iterations += 1;
        if self.iterations.is_multiple_of(RECENT as u64) {
            self.count_recent();
        }
        let over;
        (self.interval_left, over) = self.interval_left.overflowing_sub(spent);
        if over { self.end_interval() } else { Ok(()) }
    }

    #[inline(never)]
    fn count_recent(&mut self) {
        let first = std::mem::replace(&mut self.counted, self.iterations);
        for &ticks in &self.recent[first as usize % RECENT..][..(self.iterations - first) as usize] {
            match self.quick.get_mut(ticks as usize) {
                Some(count) => *count += 1,
                None => self.slow += ticks,
            }
        }
    }

    #[cold]
    fn end_interval(&mut self) -> Result<()> {
        self.advance(self.last);
        self.interval_left = Ticks::per_second() as u64;
        (self.report)(&self.read())?;
        // The report is part of the elapsed time, as in UCX, but not of the next sample.
        self.last = Ticks::now();
        Ok(())
    }

    fn advance(&mut self, now: Ticks) {
        let ticks = now.since(std::mem::replace(&mut self.interval_start, now));
        self.seconds += ticks as f64 / Ticks::per_second();
    }

    pub fn stop(&mut self) {
        self.advance(Ticks::now());
    }

    /// The total, while it is stopped.
    pub fn total(&self) -> Stretch {
        Stretch { iterations: self.iterations, seconds: self.seconds }
    }

    pub fn read(&mut self) -> Reading {
        self.count_recent();
        let total = self.total();
        let before = std::mem::replace(&mut self.reported, total);
        let legs = if self.job.definition.pattern == Pattern::PingPong { 2.0 } else { 1.0 };
        if total.iterations > before.iterations {
            let iterations = total.iterations - before.iterations;
            self.average =
                figures(Stretch { iterations, seconds: total.seconds - before.seconds }, legs, self.job.size);
        }
        let mut samples = self.slow.clone();
        for (ticks, &count) in (0..).zip(self.quick.iter()).filter(|(_, count)| **count > 0) {
            samples.record_n(ticks, count).expect("the histogram grows");
        }
        let (overall, path) = (figures(total, legs, self.job.size), String::new());
        let Stretch { iterations, seconds } = total;
        Reading { iterations, seconds, average: self.average, overall, samples, legs, path }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_trip_is_two_messages_and_a_megabyte_is_binary() {
        let stretch = Stretch { iterations: 1000, seconds: 0.5 };
        assert_eq!(figures(stretch, 1.0, 1 << 20), Figures { latency: 500.0, bandwidth: 2000.0, rate: 2000.0 });
        assert_eq!(figures(stretch, 2.0, 1 << 19), Figures { latency: 250.0, bandwidth: 2000.0, rate: 4000.0 });
    }

    #[test]
    fn each_iteration_is_one_sample_wherever_a_report_falls() {
        let job = crate::plan::parse_params(["-t", "tag_bw"]).unwrap().check().unwrap();
        let mut meter = Meter::new(&job, &|_| Ok(()));
        for ticks in [1, RECENT - 2, 1, RECENT, 3, 3 * RECENT] {
            (0..ticks).for_each(|_| meter.tick().unwrap());
            let reading = meter.read();
            assert_eq!(reading.samples.len(), reading.iterations);
        }
    }

    #[test]
    fn percentiles_cover_the_whole_run() {
        let job = crate::plan::parse_params(["-t", "tag_bw"]).unwrap().check().unwrap();
        let mut meter = Meter::new(&job, &|_| Ok(()));
        meter.slow += 1_000_000;
        meter.quick[100] = 99_999;
        let reading = meter.read();
        let ticks = |rank| (reading.percentile(rank) * Ticks::per_second() / 1e6).round();
        assert_eq!(ticks(99.9), 100.0);
        assert!((1_000_000.0..1_001_000.0).contains(&ticks(100.0)));
    }
}
