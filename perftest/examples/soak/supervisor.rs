//! Starts the members, introduces them to each other, harms them, and watches what they use.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process};

use crate::member::{Card, Report};
use crate::{Options, SEATS, STALL};

/// The first seats are never emptied, so that a leak has time to show.
const VETERANS: usize = 2;
/// What is watched in each veteran, and how far its floor may rise.
const GAUGES: [(&str, u64); 3] = [("descriptors", 16), ("mappings", 32), ("KiB of private memory", 4096)];

/// A member's name, and what it said.
type Line = (u64, String);

struct Member {
    name: u64,
    process: Child,
    card: Option<Card>,
    heard: Instant,
    /// Its reports that it has finished a round with each of the others, and waits for no dead one.
    in_touch: u32,
    samples: Vec<[u64; 3]>,
}

impl Drop for Member {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

impl Member {
    fn start(name: u64, reports: Sender<Line>) -> Result<Self> {
        let seat = name % SEATS;
        let mut process = Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .args(["--member", &name.to_string()])
            .env("UCX_TLS", if seat % 3 == 1 { "tcp" } else { "shm,tcp" })
            // The cost model seldom chooses to send a message in fragments.
            .env("UCX_RNDV_THRESH", if seat % 5 == 2 || seat % 5 == 4 { "1M" } else { "auto" })
            .env("UCX_NET_DEVICES", "lo")
            .env("RUCX_UNEXPECTED_BUDGET", "2M")
            // Large blocks go back to the system at once, so that its figure is what is in use.
            .env("MALLOC_MMAP_THRESHOLD_", "262144")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let lines = BufReader::new(process.stdout.take().context("no pipe")?).lines();
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| reports.send((name, line))));
        Ok(Self { name, process, card: None, heard: Instant::now(), in_touch: 0, samples: Vec::new() })
    }

    fn introduce(&mut self, card: &Card) -> Result<()> {
        let line = serde_json::to_string(card)? + "\n";
        Ok(self.process.stdin.as_mut().context("no pipe")?.write_all(line.as_bytes())?)
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), signal)?)
    }

    /// Has it end by itself.
    fn dismiss(&mut self) -> Result<()> {
        drop(self.process.stdin.take());
        let since = Instant::now();
        loop {
            if let Some(status) = self.process.try_wait()? {
                ensure!(status.success(), "member {} ended with {status}", self.name);
                return Ok(());
            }
            ensure!(since.elapsed() < STALL, "member {} does not end", self.name);
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    fn sample(&mut self) -> Result<()> {
        let folder = format!("/proc/{}", self.process.id());
        let status = std::fs::read_to_string(format!("{folder}/status"))?;
        let private = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
        self.samples.push([
            std::fs::read_dir(format!("{folder}/fd"))?.count() as u64,
            std::fs::read_to_string(format!("{folder}/maps"))?.lines().count() as u64,
            private.with_context(|| format!("member {} has ended", self.name))?.parse()?,
        ]);
        Ok(())
    }

    /// Traffic makes each gauge jump, so this compares its floors: early in the run, and at the end.
    fn check_flat(&self) -> Result<()> {
        let quarter = self.samples.len().div_ceil(4);
        let (early, late) = (&self.samples[quarter..2 * quarter], &self.samples[self.samples.len() - quarter..]);
        for (index, (gauge, allowance)) in GAUGES.into_iter().enumerate() {
            let [early, late] = [early, late].map(|part| part.iter().map(|sample| sample[index]).min().unwrap_or(0));
            println!("member {}: {gauge}: {early} in the second quarter, {late} in the last", self.name);
            ensure!(late <= early + allowance, "member {} leaks: its {gauge} rose from {early} to {late}", self.name);
        }
        Ok(())
    }
}

struct Supervisor {
    members: Vec<Member>,
    reports: (Sender<Line>, Receiver<Line>),
    totals: BTreeMap<String, u64>,
}

impl Supervisor {
    fn count(&mut self, what: &str, count: u64) {
        *self.totals.entry(what.to_owned()).or_default() += count;
    }

    /// Deals with the members' reports for a while.
    fn attend(&mut self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        while let Ok((name, line)) = self.reports.1.recv_timeout(end.saturating_duration_since(Instant::now())) {
            let seat = (name % SEATS) as usize;
            // A member that was killed may have left half a line.
            if self.members[seat].name != name {
                continue;
            }
            self.members[seat].heard = Instant::now();
            match serde_json::from_str(&line)? {
                Report::Ready(card) => {
                    for other in 0..self.members.len() {
                        let Some(theirs) = self.members[other].card.clone() else { continue };
                        self.members[other].introduce(&card)?;
                        self.members[seat].introduce(&theirs)?;
                    }
                    self.members[seat].card = Some(card);
                }
                Report::Lost(peer, error) => {
                    let lives = self.members[(peer % SEATS) as usize].name == peer;
                    ensure!(!lives, "member {name} lost member {peer}, which lives: {error}");
                    self.count("operations that failed with their peer", 1);
                }
                Report::Done { counts, in_touch } => {
                    self.members[seat].in_touch += u32::from(in_touch);
                    counts.iter().for_each(|(what, count)| self.count(what, *count));
                }
                Report::Failed(why) => bail!("member {name}: {why}"),
            }
        }
        for member in &mut self.members {
            ensure!(member.process.try_wait()?.is_none(), "member {} has ended by itself", member.name);
            ensure!(member.heard.elapsed() < STALL, "member {} has said nothing for {STALL:?}", member.name);
        }
        self.members[..VETERANS].iter_mut().try_for_each(Member::sample)
    }

    fn replace(&mut self, seat: usize, by_force: bool) -> Result<()> {
        let member = &mut self.members[seat];
        if !by_force {
            member.dismiss()?;
        }
        *member = Member::start(member.name + SEATS, self.reports.0.clone())?;
        self.count(if by_force { "members killed" } else { "members that ended in good order" }, 1);
        Ok(())
    }

    fn harm(&mut self, random: &mut Rng) -> Result<()> {
        let (anyone, mortal) = (random.usize(..self.members.len()), random.usize(VETERANS..self.members.len()));
        match random.u8(..6) {
            0..3 => self.replace(mortal, true),
            3 => self.replace(mortal, false),
            _ => {
                self.members[anyone].signal(Signal::STOP)?;
                self.count("members stopped", 1);
                self.attend(Duration::from_millis(random.u64(..1000)))?;
                // It may be the one that is stopped.
                if random.bool() {
                    self.replace(mortal, true)?;
                }
                self.attend(Duration::from_millis(random.u64(..1000)))?;
                self.members[anyone].signal(Signal::CONT)
            }
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let (reports, mut random, start) = (channel(), Rng::with_seed(options.seed), Instant::now());
    let members =
        (0..options.members).map(|seat| Member::start(seat.into(), reports.0.clone())).collect::<Result<_>>()?;
    let (mut supervisor, mut minutes) = (Supervisor { members, reports, totals: BTreeMap::new() }, 0);
    while start.elapsed().as_secs() < options.seconds {
        for _ in 0..random.u8(2..10) {
            supervisor.attend(Duration::from_millis(200))?;
        }
        supervisor.harm(&mut random)?;
        if start.elapsed().as_secs() / 60 > minutes {
            minutes += 1;
            println!("minute {minutes}: {} rounds", supervisor.totals.get("rounds").unwrap_or(&0));
        }
    }
    // A stall that began late has to show too.
    supervisor.members.iter_mut().for_each(|member| member.in_touch = 0);
    let calm = Instant::now();
    while !supervisor.members.iter().all(|member| member.in_touch >= 2) {
        supervisor.attend(Duration::from_millis(200))?;
        ensure!(calm.elapsed() < STALL, "not all members are in touch with all others");
    }
    supervisor.totals.iter().for_each(|(what, count)| println!("{count:>14} {what}"));
    supervisor.members[..VETERANS].iter().try_for_each(Member::check_flat)?;
    supervisor.members.iter_mut().try_for_each(Member::dismiss)?;
    println!("passed in {} s", start.elapsed().as_secs());
    Ok(())
}
