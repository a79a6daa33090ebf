//! An all-to-all shuffle. No receiver is told a block's size beforehand, and one is slow: it is sent far more
//! than its budget for unexpected messages, and stays within that while its senders keep the rest.

use std::sync::Barrier;
use std::time::Duration;

use ucp::{Address, Buffer, Context, Endpoint, Result, Selector, Settings, Worker};

const RANKS: usize = 4;
const BLOCKS: usize = 200;
const SLOW_RANK: usize = 0;
const BUDGET: usize = 1 << 20;
const LONGEST_BLOCK: usize = 1 << 20;

fn main() -> Result<()> {
    let context = Context::new(Settings::from_env()?.with("RUCX_UNEXPECTED_BUDGET", &BUDGET.to_string())?)?;
    let workers = (0..RANKS).map(|_| context.worker().wakeup(true).build()).collect::<Result<Vec<_>>>()?;
    let addresses: Vec<_> = workers.iter().map(|worker| worker.address()).collect();
    let (addresses, finished) = (&addresses, &Barrier::new(RANKS));
    std::thread::scope(|scope| {
        for (rank, mut worker) in workers.into_iter().enumerate() {
            scope.spawn(move || {
                if let Err(error) = shuffle(&mut worker, rank, addresses) {
                    eprintln!("rank {rank}: {error}");
                    std::process::exit(1);
                }
                finished.wait();
            });
        }
    });
    Ok(())
}

/// Most blocks are a few kilobytes, some are empty, and some are long.
fn block(from: usize, to: usize, index: usize) -> Vec<u8> {
    let seed = (from * RANKS + to) * BLOCKS + index;
    let len = if index % 50 == 49 { LONGEST_BLOCK - seed } else { index * seed * 7919 % 20_000 };
    (0..len).map(|at| ((seed + at) % 251) as u8).collect()
}

fn shuffle(worker: &mut Worker, rank: usize, addresses: &[Address]) -> Result<()> {
    let peers = addresses.iter().map(|address| worker.connect(address)).collect::<Result<Vec<Endpoint>>>()?;
    let mut sends = Vec::new();
    for index in 0..BLOCKS {
        for (to, &peer) in peers.iter().enumerate() {
            sends.push(worker.tag_send(peer, index as u64, block(rank, to, index)));
        }
    }

    let (mut bytes, mut next, mut total, mut most_held) = (Vec::new(), [0; RANKS], 0, 0);
    for count in 0..RANKS * BLOCKS {
        if rank == SLOW_RANK && count % 50 == 0 {
            // It takes in what arrives, but posts no receive.
            worker.wait_until(Some(Duration::from_millis(5)), |_| None::<()>);
        }
        most_held = most_held.max(worker.stats().unexpected_bytes);

        let request = worker.tag_recv(Selector::ANY, Buffer::growing(bytes, LONGEST_BLOCK));
        let received = worker.wait(request).into_result()?;
        let from = peers.iter().position(|&peer| Some(peer) == received.source).expect("only ranks send");
        bytes = received.buffer.into_vec().expect("it was a vector");
        assert_eq!(received.tag, next[from] as u64, "each sender's blocks come in order");
        assert!(bytes == block(from, rank, next[from]), "block {} of rank {from} differs", next[from]);
        next[from] += 1;
        total += bytes.len();
    }
    sends.into_iter().try_for_each(|send| worker.wait(send).result)?;
    // Peers may still wait to hear that their long blocks were taken.
    let flush = worker.flush_all();
    worker.wait(flush).result?;

    assert!(most_held <= BUDGET, "{most_held} bytes were held");
    let transport = worker.endpoint_info(peers[(rank + 1) % RANKS])?.transport;
    println!("{transport}: rank {rank} received {total} bytes, and held at most {most_held} unexpected");
    Ok(())
}
