//! Cliffs between neighbouring sizes, and the selected protocol against forced ones.
//!
//! All sizes and protocols take turns, so that each ratio is of runs a few milliseconds apart.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Context, Result};
use ucp::{Access, Buffer, Memory, Region, WaitMode};

use crate::common::{Side, buffer_of, on_two_cpus, pair, post, settings, spread};

const LARGEST: u32 = 26;
const TURNS: usize = 9;
const WINDOW: usize = 32;
/// The values of `UCX_RNDV_THRESH`: the selection, and the two ways to overrule it.
const WAYS: [&str; 3] = ["auto", "inf", "0"];

/// Seconds for a message of one size, in each way; and for a plain copy.
#[derive(Clone, Copy, Default)]
struct Times {
    stream: [f64; 3],
    ping_pong: [f64; 3],
    copy: f64,
}

/// One side's worker, with memory to send from and to receive into.
struct Party {
    side: Side,
    regions: [Region; 2],
    first: bool,
}

impl Party {
    /// Moves `count` messages one way.
    fn flow(&mut self, sends: bool, size: usize, count: usize) -> Result<()> {
        let ((worker, peer), mut window) = (&mut self.side, VecDeque::with_capacity(WINDOW));
        for _ in 0..count {
            let buffer = match window.len() {
                WINDOW => window.pop_front().map_or(Ok(Buffer::empty()), |request| buffer_of(worker.wait(request)))?,
                _ => self.regions[usize::from(sends)].span(..size)?.into(),
            };
            window.push_back(post(worker, *peer, sends, buffer));
        }
        window.into_iter().try_for_each(|request| buffer_of(worker.wait(request)).map(drop))
    }

    fn stream(&mut self, size: usize, count: usize) -> Result<f64> {
        let started = Instant::now();
        self.flow(self.first, size, count)?;
        self.flow(!self.first, 0, 1)?;
        Ok(started.elapsed().as_secs_f64() / count as f64)
    }

    fn ping_pong(&mut self, size: usize, trips: usize) -> Result<f64> {
        let (worker, peer) = &mut self.side;
        let mut buffers = [self.regions[0].span(..size)?, self.regions[1].span(..size)?].map(Buffer::from);
        let started = Instant::now();
        for sends in (0..2 * trips).map(|step| (step % 2 == 0) == self.first) {
            let request = post(worker, *peer, sends, std::mem::take(&mut buffers[usize::from(sends)]));
            buffers[usize::from(sends)] = buffer_of(worker.wait(request))?;
        }
        Ok(started.elapsed().as_secs_f64() / (2 * trips) as f64)
    }

    fn copy(&self, size: usize, count: usize) -> f64 {
        let from = self.regions[1].view().into_view().part(0, size);
        self.regions[0].view().copy_from(from);
        let started = Instant::now();
        (0..count).for_each(|_| _ = self.regions[0].view().copy_from(from));
        started.elapsed().as_secs_f64() / count as f64
    }
}

/// By turn and size. `fixed` is the number of bytes that take about as long as an empty message.
fn measure(sides: Vec<Side>, first: bool, heap: bool, fixed: usize) -> Result<Vec<Vec<Times>>> {
    let party = |side: Side| {
        let region = || {
            let (context, bytes) = (side.0.context(), vec![1; 1 << LARGEST]);
            if heap {
                return context.register(bytes, Access::all());
            }
            context.allocate(bytes.len(), Access::all()).and_then(|region| region.write(0, &bytes).map(|()| region))
        };
        Ok(Party { regions: [region()?, region()?], side, first })
    };
    let mut parties = sides.into_iter().map(party).collect::<Result<Vec<_>>>()?;
    let mut one_size = |turn: usize, size: usize| {
        let (mut times, count) = (Times::default(), ((16 << 20) / (size + fixed)).max(2));
        for way in (turn..turn + WAYS.len()).map(|way| way % WAYS.len()) {
            let party = &mut parties[way];
            // The way before has taken the caches.
            party.stream(size, count.div_ceil(4))?;
            times.stream[way] = party.stream(size, count)?;
            times.ping_pong[way] = party.ping_pong(size, count.div_ceil(8))?;
        }
        if first {
            times.copy = parties[0].copy(size, count.min(1000));
        }
        // The other side waits for that.
        parties[0].ping_pong(0, 1).map(|_| times)
    };
    (0..TURNS).map(|turn| (0..=LARGEST).map(|shift| one_size(turn, 1 << shift)).collect()).collect()
}

pub fn run(transport: &str, heap: bool, all: bool) -> Result<()> {
    let with_threshold =
        |way| pair(&settings(transport)?.with("UCX_RNDV_THRESH", way)?, false, WaitMode::Spin).map(Into::into);
    let (firsts, seconds): (Vec<Side>, Vec<Side>) = WAYS.into_iter().map(with_threshold).collect::<Result<_>>()?;
    let protocols = firsts[0].0.transports().next().context("no transport")?.1.clone();
    let fixed = if transport == "tcp" { 32 << 10 } else { 2 << 10 };
    let turns = on_two_cpus([firsts, seconds], |sides, first| measure(sides, first, heap, fixed))?;

    let memory = if heap { Memory::Ordinary } else { Memory::Allocated };
    println!("Tagged messages of {} memory on {transport}; medians of {TURNS} turns", memory.name());
    println!("  The bandwidth against that of half the size, and the speed against the other kind of protocol, forced");
    println!(
        "  {:>9}{:>9}{:>9}{:>9}{:>9}{:>11}  protocol",
        "bytes", "MB/s", "growth", "a copy's", "stream", "ping-pong"
    );
    let mut least = [f64::INFINITY; 3];
    for shift in 0..=LARGEST as usize {
        let median = |of: &dyn Fn(Times, Times) -> f64| {
            spread(turns.iter().map(|turn| of(turn[shift], turn[shift.max(1) - 1])))[0]
        };
        let protocol = protocols.select(memory, 1 << shift);
        let other = if protocol.is_rendezvous() { 1 } else { 2 };
        let against_other = |pick: fn(Times) -> [f64; 3]| median(&|times, _| pick(times)[other] / pick(times)[0]);
        let growth = median(&|times, half| 2.0 * half.stream[0] / times.stream[0]);
        let (stream, ping_pong) = (against_other(|times| times.stream), against_other(|times| times.ping_pong));
        least = [least[0].min(growth), least[1].min(stream), least[2].min(ping_pong)];
        if all || growth < 0.8 || stream.min(ping_pong) < 0.9 {
            let (size, copy) = (1usize << shift, median(&|times, half| 2.0 * half.copy / times.copy));
            let bandwidth = median(&|times, _| size as f64 / times.stream[0] / f64::from(1 << 20));
            println!(
                "  {size:>9}{bandwidth:>9.0}{growth:>9.2}{copy:>9.2}{stream:>9.2}{ping_pong:>11.2}  {}",
                protocol.name()
            );
        }
    }
    println!("  {:>9}{:>18.2}{:>18.2}{:>11.2}", "least", least[0], least[1], least[2]);
    Ok(())
}
