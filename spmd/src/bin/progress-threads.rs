//! Checks progress threads that the program starts itself, and that they answer for a rank that
//! computes.

mod common;

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use common::{Result, announce, say};
use spmd::{Category, FIRST_HANDLER, Handler, Job, Message, Options, Roles, Segment};

/// Checks deferred progress threads, on any number of ranks.
#[derive(Parser)]
struct Arguments {
    /// The pause after starting each thread, in milliseconds
    #[arg(long, default_value_t = 1000, value_name = "MS")]
    sleep: u64,
}

const PING: u8 = FIRST_HANDLER;
const PONG: u8 = FIRST_HANDLER + 1;
const SIGNAL: u8 = FIRST_HANDLER + 2;

/// How long a computing rank gives its receive thread.
const PATIENCE: Duration = Duration::from_secs(20);

static PONGS: AtomicU64 = AtomicU64::new(0);
static SIGNALS: AtomicU64 = AtomicU64::new(0);

fn main() -> ExitCode {
    common::main(Options::new().progress_threads(Roles::all()).defer_threads(), check)
}

fn check(job: &Job) -> Result<u64> {
    let arguments: Arguments = common::arguments(job);
    let count = |counter: &'static AtomicU64| move |_: &mut spmd::Token<'_>| _ = counter.fetch_add(1, SeqCst);
    job.register([
        Handler::request(Category::Short, 0, |token| {
            token.reply(Message::short(PONG)).expect("a request may have one reply");
        })
        .at(PING),
        Handler::reply(Category::Short, 0, count(&PONGS)).at(PONG),
        Handler::request(Category::Short, 0, count(&SIGNALS)).at(SIGNAL),
    ])?;
    common::banner(job)?;
    let segment = job.attach(spmd::page_size())?;
    job.world().barrier()?;
    (0..100).try_for_each(|round| exchange(job, &segment, round))?;
    job.world().barrier()?;

    let mut errors = 0;
    let mut expect = |holds: bool, rule: &str| {
        if !holds {
            say(job, format_args!("ERROR: {rule}"));
            errors += 1;
        }
    };
    let hidden_before = job.has_hidden_concurrency();
    let threads = job.take_progress_threads()?;
    say(job, format_args!("{} progress threads", threads.len()));
    let mut roles = Roles::empty();
    for progress in threads.into_iter().rev() {
        let (role, devices) = (progress.roles(), progress.devices().to_owned());
        if devices.is_empty() {
            return Err("a progress thread lists no device".into());
        }
        expect(!role.is_empty(), "a progress thread has no role");
        roles |= role;
        let id = thread::spawn(|| progress.run()).thread().id();
        let role = match (role.contains(Roles::RECEIVE), role.contains(Roles::SEND)) {
            (true, true) => "both",
            (true, false) => "receive",
            _ => "send",
        };
        say(job, format_args!("started {id:?}, role {role}, devices {devices}"));
        thread::sleep(Duration::from_millis(arguments.sleep));
    }
    let receives = roles.contains(Roles::RECEIVE);
    expect(receives, "a receive thread was asked for, and none was described");
    expect(spmd::HIDDEN_CONCURRENCY || !receives, "the constant denies hidden concurrency");
    expect(job.has_hidden_concurrency() == receives, "the concurrency query contradicts the roles");
    expect(job.has_hidden_concurrency() == hidden_before, "the concurrency query changed its answer");

    (100..200).try_for_each(|round| exchange(job, &segment, round))?;
    job.world().barrier()?;
    answer_while_computing(job, &segment)?;
    announce(job, "done");
    Ok(errors)
}

/// A ping, a put and a get to the next rank. The value varies, so that every lost put shows.
fn exchange(job: &Job, segment: &Segment, round: i32) -> Result {
    let next = (job.rank() + 1) % job.size();
    let before = PONGS.load(SeqCst);
    job.request(next, Message::short(PING))?;
    job.block_until(|| PONGS.load(SeqCst) == before + 1)?;

    let (sent, mut fetched) = ([job.rank() as i32 + 100 + 10_000 * round], [-1]);
    segment.put(next, 0, &sent)?;
    segment.get(next, 0, &mut fetched)?;
    if fetched != sent {
        return Err(format!("put {sent:?} on rank {next}, and got {fetched:?} back").into());
    }
    Ok(())
}

/// Each rank in turn stays out of the library for a whole exchange with its predecessor.
fn answer_while_computing(job: &Job, segment: &Segment) -> Result {
    let size = job.size();
    for target in 0..size {
        let (asker, signals) = ((target + size - 1) % size, SIGNALS.load(SeqCst));
        job.world().barrier()?;
        if size == 1 {
            let pongs = PONGS.load(SeqCst);
            job.request(0, Message::short(PING))?;
            compute_until(|| PONGS.load(SeqCst) > pongs)?;
        } else if job.rank() == target {
            job.request(asker, Message::short(SIGNAL))?;
            compute_until(|| SIGNALS.load(SeqCst) > signals)?;
        } else if job.rank() == asker {
            job.block_until(|| SIGNALS.load(SeqCst) > signals)?;
            exchange(job, segment, 200)?;
            job.request(target, Message::short(SIGNAL))?;
        }
        job.world().barrier()?;
    }
    Ok(())
}

fn compute_until(answered: impl Fn() -> bool) -> Result {
    let began = Instant::now();
    while !answered() {
        if began.elapsed() > PATIENCE {
            return Err("a ping was not answered while this rank computed".into());
        }
        std::hint::spin_loop();
    }
    Ok(())
}
