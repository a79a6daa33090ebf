//! The cost of a short message to a worker that has much else waiting, or many idle peers.
//!
//! One thread drives both sides, so that no transfer between cores hides any of the work.

use std::time::Instant;

use anyhow::{Result, ensure};
use ucp::{Buffer, WaitMode};

use crate::common::{Side, TAG, buffer_of, on_two_cpus, pair, round_trips, settings, spread};
use crate::crowd::Crowd;

const WAITING: u64 = 100_000;
const TURNS: usize = 31;

/// Posts a receive, sends to it, and makes progress until it has ended. Gives nanoseconds for each message.
fn alone([(receiver, _), (sender, endpoint)]: &mut [Side; 2], count: u32) -> Result<f64> {
    let (mut buffer, started) = (Buffer::from(vec![0; 8]), Instant::now());
    for _ in 0..count {
        let request = receiver.tag_recv(TAG, buffer);
        while let Err(error) = sender.try_tag_send(*endpoint, TAG, &[0; 8]) {
            ensure!(error.would_block(), error);
            sender.progress();
            receiver.progress();
        }
        buffer = buffer_of(receiver.wait(request))?;
    }
    Ok(started.elapsed().as_secs_f64() * 1e9 / f64::from(count))
}

pub fn run(transport: &str, peers: usize) -> Result<()> {
    let settings = settings(transport)?;
    let mut pairs = [(); 4].map(|()| pair(&settings, false, WaitMode::Spin)).into_iter().collect::<Result<Vec<_>>>()?;
    // The measured link is the first of each worker.
    pairs.iter_mut().try_for_each(|pair| alone(pair, 1).map(drop))?;
    let other_tags = || TAG + 1..=TAG + WAITING;
    let _posted: Vec<_> = other_tags().map(|tag| pairs[1][0].0.tag_recv(tag, vec![0; 8])).collect();
    let [(receiver, _), (sender, endpoint)] = &mut pairs[2];
    for tag in other_tags() {
        let mut request = sender.tag_send(*endpoint, tag, vec![0; 8]);
        while sender.test(&mut request).map(buffer_of).transpose()?.is_none() {
            sender.progress();
            receiver.progress();
        }
    }
    receiver.wait_until(None, |worker| worker.tag_probe(TAG + WAITING));
    let _crowd = Crowd::gather(&mut pairs[3][0].0, transport, peers)?;

    let count = if transport == "tcp" { 300 } else { 20_000 };
    let turn = |_| pairs.iter_mut().map(|pair| alone(pair, count)).collect();
    let one_thread = (0..TURNS).map(turn).collect::<Result<Vec<Vec<_>>>>()?;
    let sides = pairs.iter_mut().map(|[first, second]| (first, second)).unzip::<_, _, Vec<_>, Vec<_>>();
    let two_threads = on_two_cpus(sides.into(), |mut sides, first| {
        let time = |side: &mut &mut Side| {
            let started = Instant::now();
            round_trips(side, first, count / 2, vec![0; 8].into())?;
            Ok(started.elapsed().as_secs_f64() * 1e9 / f64::from(count))
        };
        (0..TURNS).map(|_| sides.iter_mut().map(time).collect()).collect::<Result<Vec<Vec<_>>>>()
    })?;

    println!("A message of 8 B on {transport}, against a worker with nothing else; medians of {TURNS} turns");
    println!("  {:<30}{:>18}{:>18}", "", "on one thread", "in a ping-pong");
    let waiting = ["posted receives", "unexpected messages"].map(|what| format!("{WAITING} {what}"));
    for (way, name) in ["nothing else", &waiting[0], &waiting[1], &format!("{peers} idle peers")].iter().enumerate() {
        let cells = [&one_thread, &two_threads].map(|turns| {
            let [time, ..] = spread(turns.iter().map(|times| times[way]));
            let [ratio, ..] = spread(turns.iter().map(|times| times[way] / times[0]));
            format!("{time:>8.0} ns {ratio:>5.2}x")
        });
        println!("  {name:<30}{}", cells.concat());
    }
    Ok(())
}
