//! Heat flow in a square plate with one hot edge, by Jacobi iteration.
//!
//! Each rank owns a band of rows, and trades its edge rows with its neighbours while it works on
//! the inner ones. An allreduce decides when to stop. At the end rank 0 solves the whole plate
//! alone, and the two answers must agree bit for bit.
//!
//! ```text
//! cargo build --release -p rucx-spmd --bins --examples
//! target/release/rucx-run -n 4 target/release/examples/halo
//! ```

use std::ops::Range;

use spmd::{Result, Team, op};

const SIDE: usize = 64;
const TOLERANCE: f64 = 1e-2;

type Row = [f64; SIDE];

fn band(rank: usize, size: usize) -> Range<usize> {
    SIDE * rank / size..SIDE * (rank + 1) / size
}

/// Averages each point's neighbours, and returns the largest change.
fn relax(old: &[Row], new: &mut [Row], rows: impl IntoIterator<Item = usize>) -> f64 {
    let mut change = 0.0f64;
    for y in rows {
        for x in 1..SIDE - 1 {
            new[y][x] = (old[y - 1][x] + old[y + 1][x] + old[y][x - 1] + old[y][x + 1]) / 4.0;
            change = change.max((new[y][x] - old[y][x]).abs());
        }
    }
    change
}

/// Returns this rank's band and the number of steps.
fn solve(team: &Team) -> Result<(Vec<Row>, usize)> {
    let (rank, rows) = (team.rank(), band(team.rank(), team.size()).len());
    // Row 0 and the last row are the halo: a neighbour's edge, or the plate's.
    let mut old = vec![[0.0; SIDE]; rows + 2];
    let mut neighbours = Vec::new();
    match rank {
        0 => old[0] = [100.0; SIDE],
        _ => neighbours.push((rank - 1, 1, 0)),
    }
    if rank + 1 < team.size() {
        neighbours.push((rank + 1, rows, rows + 1));
    }
    let mut new = old.clone();
    let mut steps = 0;
    loop {
        let mut sends = Vec::new();
        for &(peer, edge, _) in &neighbours {
            sends.push(team.start_send(peer, 0, old[edge].to_vec())?);
        }
        let inner = relax(&old, &mut new, 2..rows);
        for &(peer, _, halo) in &neighbours {
            team.receive(peer, 0, &mut old[halo])?;
        }
        let mut change = [inner.max(relax(&old, &mut new, [1, rows]))];
        spmd::wait_all(&mut sends)?;
        team.allreduce(&mut change, op::max)?;
        std::mem::swap(&mut old, &mut new);
        steps += 1;
        if change[0] < TOLERANCE {
            return Ok((old[1..=rows].to_vec(), steps));
        }
    }
}

fn main() -> Result<()> {
    let job = spmd::init()?;
    let world = job.world();
    assert!(world.size() <= SIDE, "the plate has rows for {SIDE} ranks at most");
    let (mut plate, steps) = solve(world)?;
    if world.rank() == 0 {
        plate.resize(SIDE, [0.0; SIDE]);
        for rank in 1..world.size() {
            world.receive(rank, 1, &mut plate[band(rank, world.size())])?;
        }
        let centre = plate[SIDE / 2][SIDE / 2];
        assert!((plate, steps) == solve(job.alone())?, "one rank gets another answer");
        println!("{} ranks, {steps} steps, centre {centre:.6}: the same as on one rank", world.size());
    } else {
        world.send(0, 1, &plate)?;
    }
    job.finish()
}
