//! The teams that are put to the test, each with the members that it must have.

use std::ops::Range;

use spmd::{Bridge, Job, Result, Team};

pub struct Specimen {
    pub name: String,
    /// `None` on ranks that sit the round out.
    pub team: Option<Team>,
    /// The left and right sides, as ranks of the job. An ordinary team has no right side.
    pub sides: [Vec<usize>; 2],
}

impl Specimen {
    fn new(name: &str, team: Option<Team>, left: impl Iterator<Item = usize>, right: Range<usize>) -> Option<Specimen> {
        Some(Specimen { name: name.into(), team, sides: [left.collect(), right.collect()] })
    }
}

/// The ordinary team of this kind, or `None` past the last kind.
pub fn ordinary(job: &Job, kind: usize) -> Result<Option<Specimen>> {
    let (world, rank, size) = (job.world(), job.rank(), job.size());
    let (half, falling) = (size / 2, (size - rank) as i64);
    Ok(match kind {
        0 => Specimen::new("the world", Some(world.clone()), 0..size, 0..0),
        1 => Specimen::new("a duplicate", Some(world.duplicate()?), 0..size, 0..0),
        2 => Specimen::new("reversed", world.split(Some(0), falling)?, (0..size).rev(), 0..0),
        3 => {
            let team = world.split((rank < half).then_some(0), falling)?;
            Specimen::new("the lower half, reversed", team, (0..half).rev(), 0..0)
        }
        4 => Specimen::new("each alone", Some(job.alone().clone()), rank..rank + 1, 0..0),
        5 if size == 1 => Specimen::new("merged halves", None, 0..0, 0..0),
        5 => {
            let team = join(world, 0, half, 99)?.map(|halves| halves.merge(rank < half)).transpose()?;
            Specimen::new("merged halves", team, (half..size).chain(0..half), 0..0)
        }
        6 => {
            let even = world.group().exclude((1..size).step_by(2))?;
            let team = (rank % 2 == 0).then(|| world.create_group(&even, 0)).transpose()?;
            Specimen::new("the even ranks, by themselves", team, (0..size).step_by(2), 0..0)
        }
        7 => Specimen::new("the upper half", world.create(&world.group().include(half..size)?)?, half..size, 0..0),
        8..=11 if size > kind - 7 => {
            let count = size - (kind - 7);
            let team = world.split(Some((rank < count).into()), rank as i64)?;
            Specimen::new(&format!("the first {count}"), team.filter(|_| rank < count), 0..count, 0..0)
        }
        _ => None,
    })
}

/// The inter-team of this kind, or `None` past the last kind.
pub fn inter(job: &Job, kind: usize) -> Result<Option<Specimen>> {
    let (world, size) = (job.world(), job.size());
    let half = size / 2;
    let (name, needs, first, boundary, tag) = match kind {
        0 => ("halves", 2, 0, half, 12345),
        1 => ("one against the rest", 2, 0, 1, 12346),
        2 => ("two against the rest", 4, 0, 2, 12347),
        3 => ("halves, duplicated", 2, 0, half, 12345),
        4 => ("halves, split", 2, 0, half, 12345),
        5 => ("halves, without rank 0", 4, 1, half, 12345),
        6 => ("halves, without their leaders", 4, 0, half, 12345),
        _ => return Ok(None),
    };
    if size < needs {
        return Ok(Specimen::new(name, None, 0..0, 0..0));
    }
    let team = match (kind, join(world, first, boundary, tag)?) {
        (3, Some(team)) => Some(team.duplicate()?),
        (4, Some(team)) => team.split(Some(0), team.rank() as i64)?,
        (6, Some(team)) => team.create(&team.group().exclude([0])?)?,
        (_, team) => team,
    };
    let dropped = usize::from(kind == 6);
    Ok(Specimen::new(name, team, first + dropped..boundary, boundary + dropped..size))
}

/// An inter-team of the ranks from `first` up to `boundary`, and those from `boundary` on.
fn join(world: &Team, first: usize, boundary: usize, tag: u16) -> Result<Option<Team>> {
    let (rank, left) = (world.rank(), world.rank() < boundary);
    let Some(side) = world.split((rank >= first).then_some(left.into()), rank as i64)? else {
        return Ok(None);
    };
    let bridge = Bridge { team: world, remote_leader: if left { boundary } else { first }, tag };
    side.create_inter(0, (side.rank() == 0).then_some(bridge)).map(Some)
}
