//! What two cores can do with no protocol: the bounds of the shared-memory paths.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use anyhow::Result;
use ucp::{Access, Context, Region};

use crate::common::{on_two_cpus, settings, spread};

const FRAME: usize = 16 << 10;
const RING: usize = 2 << 20;
const SIZES: [usize; 5] = [8, 8 << 10, 256 << 10, 1 << 20, 16 << 20];
const TURNS: usize = 21;

/// One side's memory, and its count of frames each way.
struct Side {
    bytes: Vec<u8>,
    /// Outbound and inbound. After a ring's frames come the counts of those written and of those read.
    rings: [Region; 2],
    counts: [u64; 2],
}

impl Side {
    /// Copies a message into the outbound ring, or out of the inbound one.
    fn pipe(&mut self, sends: bool, size: usize) -> Result<()> {
        let (ring, count) = (&self.rings[usize::from(!sends)], &mut self.counts[usize::from(!sends)]);
        let (written, read, frames) = (ring.word64(RING)?, ring.word64(RING + 128)?, (RING / FRAME) as u64);
        for piece in self.bytes[..size].chunks_mut(FRAME) {
            let place = (*count % frames) as usize * FRAME;
            *count += 1;
            // Acquire and release: each count hands a frame's bytes to the other side.
            if sends {
                // Room is asked for once in half a lap, as the real ring does.
                while *count % (frames / 2) == 1 && *count - read.load(Acquire) > frames / 2 {}
                ring.write(place, piece)?;
                written.store(*count, Release);
            } else {
                while written.load(Acquire) < *count {}
                ring.read(place, piece)?;
                read.store(*count, Release);
            }
        }
        Ok(())
    }

    /// Microseconds for one way of a ping-pong.
    fn ping_pong(&mut self, first: bool, size: usize) -> Result<f64> {
        let (started, count) = (Instant::now(), 2 * ((8 << 20) / (size + 2048)).max(1));
        (0..count).try_for_each(|step| self.pipe((step % 2 == 0) == first, size))?;
        Ok(started.elapsed().as_secs_f64() * 1e6 / count as f64)
    }
}

pub fn run() -> Result<()> {
    let context = Context::new(settings("shm")?)?;
    let allocate = |len| context.allocate(len, Access::all());
    let (there, back, largest) = (allocate(RING + 256)?, allocate(RING + 256)?, SIZES[SIZES.len() - 1]);
    let sides = [[there.clone(), back.clone()], [back, there]];
    let piped = on_two_cpus(sides, |rings, first| {
        let mut side = Side { bytes: vec![1; largest], rings, counts: [0; 2] };
        let times = |size| (0..TURNS).map(|_| side.ping_pong(first, size)).collect::<Result<Vec<_>>>();
        SIZES.into_iter().map(times).collect::<Result<Vec<_>>>()
    })?;

    println!("Bare loops, in microseconds; medians of {TURNS} turns");
    println!("  {:>9}{:>24}{:>24}", "bytes", "through a ring, one way", "a copy on one core");
    let (from, to) = (allocate(largest)?, allocate(largest)?);
    from.write(0, &vec![1; largest])?;
    for (size, times) in SIZES.into_iter().zip(piped) {
        let copies = (0..TURNS).map(|_| {
            let (started, count) = (Instant::now(), ((8 << 20) / (size + 2048)).max(1));
            (0..count).for_each(|_| _ = to.view().copy_from(from.view().into_view().part(0, size)));
            started.elapsed().as_secs_f64() * 1e6 / count as f64
        });
        println!("  {size:>9}{:>24.2}{:>24.2}", spread(times.into_iter())[0], spread(copies)[0]);
    }
    Ok(())
}
