//! Work whose cost must grow in proportion: ten times the work may take at most fifteen times the processor time.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use ucp::{Buffer, Cancel, Context, Request, Selector, WaitMode, Worker};

use crate::common::{TAG, buffer_of, pair, settings};
use crate::crowd::Crowd;

const LIMIT: f64 = 15.0;
/// Other load only adds to a time, so the least of several turns counts. No turn starts after `ENOUGH`.
const TURNS: usize = 7;
const ENOUGH: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(600);

/// The seconds of processor time that this process takes for `work`, on all its threads.
fn processor_time(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let now = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let before = now()?;
    work()?;
    Ok((now()? - before).as_secs_f64())
}

/// Prints a row, and tells whether it keeps the limit. `measure` takes 1 or 10, the factor of the work.
fn row(title: &str, measure: impl Fn(usize) -> Result<f64>) -> Result<bool> {
    let (mut least, started) = ([f64::INFINITY; 2], Instant::now());
    for _ in (0..TURNS).take_while(|&turn| turn == 0 || started.elapsed() < ENOUGH) {
        least = [least[0].min(measure(1)?), least[1].min(measure(10)?)];
    }
    let ([small, large], ratio) = (least.map(|seconds| seconds * 1e3), least[1] / least[0]);
    let verdict = if ratio <= LIMIT { "ok" } else { "OVER" };
    println!("{title}\n  {small:.2} ms, and {large:.2} ms for ten times the work: {ratio:.1} times, {verdict}");
    Ok(ratio <= LIMIT)
}

fn worker(transport: &str) -> Result<Worker> {
    Ok(Context::new(settings(transport)?)?.worker().build()?)
}

fn cancel_all(worker: &mut Worker, requests: Vec<Request>) -> Result<()> {
    for request in requests {
        ensure!(worker.cancel(&request) == Cancel::Cancelled, "a receive could not be cancelled");
        drop(worker.wait(request));
    }
    Ok(())
}

/// Peers die, each with a send and a receive pending, after a burst of receives that has long ended.
pub fn deaths(transport: &str) -> Result<bool> {
    row(&format!("200 {transport} peers die, after an earlier burst of 40,000 receives"), |factor| {
        let mut worker = worker(transport)?;
        let burst = (0..40_000 * factor).map(|_| worker.tag_recv(TAG + 1, Buffer::empty())).collect();
        cancel_all(&mut worker, burst)?;
        let crowd = Crowd::gather(&mut worker, transport, 200 * factor)?;
        let mut pending = Vec::new();
        for &peer in crowd.endpoints() {
            pending.push(worker.tag_send_sync(peer, TAG, Buffer::empty()));
            pending.push(worker.tag_recv(Selector::from(TAG).sent_by(peer), Buffer::empty()));
        }
        while worker.progress() > 0 {}
        processor_time(|| {
            crowd.kill()?;
            let started = Instant::now();
            for mut request in pending {
                while !worker.is_finished(&request) {
                    ensure!(started.elapsed() < PATIENCE, "the worker did not notice every death");
                    if worker.progress() == 0 {
                        // A spin would count as work.
                        std::thread::sleep(Duration::from_millis(1));
                    }
                }
                ensure!(worker.test(&mut request).is_some_and(|ended| ended.result.is_err()), "a dead peer answered");
            }
            Ok(())
        })
    })
}

/// Posted receives are cancelled in random order. They have one tag, or one each.
pub fn cancels(distinct: bool) -> Result<bool> {
    let tags = if distinct { "different tags" } else { "one tag" };
    row(&format!("Cancelling 20,000 receives of {tags} in random order"), |factor| {
        let mut worker = worker("self")?;
        let post = |index| worker.tag_recv(if distinct { index } else { TAG }, Buffer::empty());
        let mut requests: Vec<_> = (0..20_000 * factor as u64).map(post).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut requests);
        processor_time(|| cancel_all(&mut worker, requests))
    })
}

/// Receives use `masks` masks by turns. Each matches one message, anywhere among 50 times as many unexpected ones.
pub fn masks(masks: usize, receives: usize) -> Result<bool> {
    row(&format!("{receives} receives among {} messages, with {masks} masks", 50 * receives), |factor| {
        let [(mut receiver, _), (mut sender, endpoint)] = pair(&settings("shm")?, false, WaitMode::Spin)?;
        let mut tags: Vec<_> = (0..(50 * receives * factor) as u64).collect();
        for &tag in &tags {
            let mut request = sender.tag_send(endpoint, tag, Buffer::empty());
            while sender.test(&mut request).map(buffer_of).transpose()?.is_none() {
                sender.progress();
                receiver.progress();
            }
        }
        // A probe would build an index before the clock starts.
        let arrived = |worker: &mut Worker| (worker.stats().unexpected_messages == tags.len()).then_some(());
        receiver.wait_until(Some(PATIENCE), arrived).context("the messages did not arrive")?;
        fastrand::Rng::with_seed(1).shuffle(&mut tags);
        processor_time(|| {
            for (index, &tag) in tags[..receives * factor].iter().enumerate() {
                // The masks differ in bits that no tag has.
                let selector = Selector::masked(tag, !(((index % masks) as u64) << 32));
                let request = receiver.tag_recv(selector, Buffer::empty());
                ensure!(receiver.wait(request).into_result()?.tag == tag, "a receive got another message");
            }
            Ok(())
        })
    })
}
