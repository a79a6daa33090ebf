//! Checks non-blocking duplication of many kinds of team, from several threads at once.

#[path = "../common/mod.rs"]
mod common;
mod teams;

use std::fmt::Debug;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use clap::Parser;
use common::{Result, announce, say};
use spmd::{AnyEvent, Event, Job, Options, Root, Team, op};
use teams::Specimen;

/// Checks non-blocking duplication of teams. Four ranks or more try every kind of team.
#[derive(Parser)]
struct Arguments {
    /// How long one thread of a rank lags behind the others, in milliseconds
    #[arg(long, default_value_t = 1000, value_name = "MS")]
    sleep: u64,
    /// Print each kind of team as it is tried
    #[arg(short, long)]
    verbose: bool,
}

const THREADS: usize = 3;
const CHILDREN: usize = 3;

/// How long duplicates started in opposite orders may take before they count as deadlocked.
const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> ExitCode {
    common::main(Options::new(), |job| {
        let arguments: Arguments = common::arguments(job);
        let checker = Checker { job, lag: Duration::from_millis(arguments.sleep), errors: AtomicU64::new(0) };
        checker.opposite_orders()?;
        for generate in [teams::ordinary, teams::inter] {
            for kind in 0.. {
                let specimen = generate(job, kind)?;
                let mut more = [u8::from(specimen.is_some())];
                job.world().allreduce(&mut more, op::all)?;
                let (Some(specimen), [1]) = (specimen, more) else { break };
                if arguments.verbose && !specimen.sides[0].is_empty() {
                    announce(job, format_args!("{}: {:?}", specimen.name, specimen.sides));
                }
                checker.round(&specimen)?;
            }
        }
        let errors = checker.errors.into_inner();
        let mut total = [errors];
        job.world().reduce(0, &mut total, op::sum)?;
        announce(job, if total == [0] { " No Errors".into() } else { format!(" Found {} errors", total[0]) });
        Ok(errors)
    })
}

fn start_duplicates(team: &Team) -> spmd::Result<Vec<Event<Team>>> {
    (0..CHILDREN).map(|_| team.start_duplicate()).collect()
}

/// Starts a sum of the members' ranks, and says what it must give.
fn start_sum(team: &Team, scan: bool) -> Result<(Event<Vec<i32>>, i32)> {
    let mine = vec![team.rank() as i32];
    let (event, count) = match team.remote_size() {
        None if scan => (team.start_scan(mine, op::sum)?, team.rank() + 1),
        remote => (team.start_allreduce(mine, op::sum)?, remote.unwrap_or(team.size())),
    };
    Ok((event, (0..count as i32).sum()))
}

struct Checker<'a> {
    job: &'a Job,
    lag: Duration,
    errors: AtomicU64,
}

impl Checker<'_> {
    fn expect<T: PartialEq + Debug>(&self, team: &Team, what: &str, seen: T, expected: T) {
        if seen != expected {
            say(self.job, format_args!("ERROR: {what} is {seen:?}, not {expected:?}, on {team:?}"));
            self.errors.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// A duplicate that secretly blocks gets through the rounds, but not through this.
    fn opposite_orders(&self) -> Result {
        let mut parents = [self.job.world().duplicate()?, self.job.world().duplicate()?];
        let odd = self.job.rank() % 2 == 1;
        if odd {
            parents.reverse();
        }
        let (done, watched) = mpsc::channel::<()>();
        let mut events = thread::scope(|scope| {
            scope.spawn(move || {
                if watched.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                    common::fail(self.job, "starting a duplicate waits for other ranks");
                }
            });
            let events = parents.each_ref().map(Team::start_duplicate);
            drop(done);
            events
        });
        if odd {
            events.reverse();
        }
        events.into_iter().try_for_each(|event| self.probe(&event?.wait()?))
    }

    fn round(&self, specimen: &Specimen) -> Result {
        let mut sides = specimen.sides.clone();
        let left = !sides[1].contains(&self.job.rank());
        if !left {
            sides.reverse();
        }
        let belongs = sides[0].contains(&self.job.rank());
        self.expect(self.job.world(), &format!("membership of {}", specimen.name), specimen.team.is_some(), belongs);
        let Some(team) = &specimen.team else { return Ok(()) };

        let mut events = (0..2 * THREADS).map(|_| team.start_duplicate()).collect::<spmd::Result<Vec<_>>>()?;
        spmd::wait_all(&mut events)?;
        let mut copies = Vec::new();
        for event in events {
            let copy = event.wait()?.named(&specimen.name);
            let groups = [copy.group(), copy.remote_group().unwrap_or_default()];
            self.expect(&copy, "the membership", &groups.map(|group| group.members().to_vec()), &sides);
            copies.push(copy);
        }
        thread::scope(|scope| {
            for (index, pair) in copies.chunks(2).enumerate() {
                let work = move || self.work(index, &pair[0], &pair[1], left);
                scope.spawn(move || work().unwrap_or_else(|error| common::fail(self.job, error)));
            }
        });
        Ok(())
    }

    /// One thread's part of a round: duplicates amid other collectives, on three teams.
    fn work(&self, index: usize, parent: &Team, neighbour: &Team, left: bool) -> Result {
        if index == parent.rank() {
            thread::sleep(self.lag);
        }
        let mut duplicates = start_duplicates(parent)?;
        let on_parent = start_sum(parent, true)?;
        let child = duplicates.remove(0).wait()?;
        duplicates.extend(start_duplicates(&child)?);
        let on_child = start_sum(&child, false)?;
        let (root, holds) = match (parent.is_inter() && left, parent.rank()) {
            (true, 0) => (Root::Here, true),
            (true, _) => (Root::Beside, true),
            (false, rank) => (Root::Rank(0), rank == 0 && !parent.is_inter()),
        };
        let broadcast = parent.start_broadcast(root, vec![if holds { 199 } else { 111 }])?;
        let mut barrier = child.start_barrier()?;
        let mut values = [on_parent, on_child, (broadcast, 199), start_sum(neighbour, true)?];

        let mut all: Vec<&mut dyn AnyEvent> = vec![&mut barrier];
        all.extend(duplicates.iter_mut().map(|event| event as &mut dyn AnyEvent));
        all.extend(values.iter_mut().map(|(event, _)| event as &mut dyn AnyEvent));
        spmd::wait_all(&mut all)?;
        let names = ["the parent's sum", "the child's sum", "the broadcast", "the neighbour's sum"];
        for (what, (event, expected)) in names.into_iter().zip(values) {
            self.expect(parent, what, event.wait()?[0], expected);
        }

        // The child is gone before its own duplicates are used.
        self.probe(&child)?;
        drop(child);
        duplicates.into_iter().try_for_each(|event| self.probe(&event.wait()?))
    }

    fn probe(&self, team: &Team) -> Result {
        self.expect(team, "a duplicate's name", team.name(), "");
        let Some(remote) = team.remote_size() else {
            let mut values: [i32; 16] = std::array::from_fn(|k| k as i32);
            team.allreduce(&mut values, op::sum)?;
            for (k, value) in values.into_iter().enumerate() {
                self.expect(team, "a probe's sum", value, (k * team.size()) as i32);
            }
            return Ok(());
        };
        let me = team.rank() as i32;
        let sends = (0..remote).map(|j| team.start_send(j, 0, vec![me, j as i32]));
        let mut sends = sends.collect::<spmd::Result<Vec<_>>>()?;
        for j in 0..remote {
            let mut pair = [-1; 2];
            team.receive(j, 0, &mut pair)?;
            self.expect(team, "a probe's sender", pair[0], j as i32);
            self.expect(team, "a probe's receiver", pair[1], me);
        }
        Ok(spmd::wait_all(&mut sends)?)
    }
}
