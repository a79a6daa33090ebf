//! Atomic operations.

use ucp::AtomicOp::{Add, And, CompareSwap, Or, Swap, Xor};
use ucp::{Access, Atomic, Worker};

use super::fixture::{Memory, Pair, connect, finish, region, worker};
use crate::harness::{Driven, Run, suites};
use crate::transport::amo::Width::{self, W32, W64};
use crate::transport::amo::edges;

suites! {
    ucp_atomic_test {
        edge_values32 = |run| edge_values(run, W32),
        edge_values64 = |run| edge_values(run, W64),
        random_series32 = |run| random_series(run, W32),
        random_series64 = |run| random_series(run, W64),
        #[on(TCP)] random_series64_ipv6 = |run| random_series(&run.over_ipv6(), W64),
        tickets_from_threads,
        #[on(PROCESSES)] lock_across_processes,
    }
}

const OPERATIONS: [ucp::AtomicOp; 6] = [Add, And, Or, Xor, Swap, CompareSwap];

fn edge_values(run: &Run, width: Width) {
    let (mut pair, offset) = (Pair::new(run), width.offset());
    for memory in Memory::BOTH {
        let (region, key) = pair.expose(memory, &width.framed(0), Access::ATOMIC);
        for op in OPERATIONS {
            for (word, value) in edges(width).into_iter().flat_map(|word| edges(width).map(|value| (word, value))) {
                let operand = if op == CompareSwap { !value } else { value };
                let (atomic, after) = (width.atomic(op, operand, value), width.model(op, word, operand, value));
                region.write(0, &width.framed(word)).unwrap();
                let outcome = pair.call(|to, endpoint| to.atomic_fetch(endpoint, atomic, &key, offset));
                assert_eq!((outcome.result, outcome.value, width.read(&region)), (Ok(()), word, after), "{atomic:x?}");
                region.write(0, &width.framed(word)).unwrap();
                pair.call(|to, endpoint| to.atomic_post(endpoint, atomic, &key, offset)).result.unwrap();
                pair.flush().unwrap();
                assert_eq!(width.read(&region), after, "posted {atomic:x?} on {word:#x}");
            }
        }
    }
}

/// More fenced operations than any queue holds are posted at once, in each of the three forms.
fn random_series(run: &Run, width: Width) {
    let (mut pair, mut rng, offset) = (Pair::new(run), run.rng(0), width.offset());
    for memory in Memory::BOTH {
        let (mut word, mut fetches) = (width.cut(rng.u64(..)), Vec::new());
        let (region, key) = pair.expose(memory, &width.framed(word), Access::ATOMIC);
        for _ in 0..run.count(3000) {
            let (op, operand, expected) = (OPERATIONS[rng.usize(..6)], rng.u64(..), word ^ rng.u64(..2));
            let (atomic, sender) = (width.atomic(op, operand, expected), &mut pair.sender);
            match rng.u8(..3) {
                0 => fetches.push((sender.atomic_fetch(pair.endpoint, atomic, &key, offset), word)),
                1 if sender.try_atomic_post(pair.endpoint, atomic, &key, offset).is_ok() => {}
                _ => drop(sender.atomic_post(pair.endpoint, atomic, &key, offset)),
            }
            sender.fence(pair.endpoint).unwrap();
            word = width.model(op, word, operand, expected);
        }
        pair.flush().unwrap();
        assert_eq!(width.read(&region), word, "{memory:?} memory");
        for (fetch, previous) in fetches {
            assert_eq!(pair.sent(fetch).into_result().unwrap().value, previous, "{memory:?} memory");
        }
    }
    pair.assert_clean();
}

/// Four workers draw tickets from one counter: each number goes out exactly once.
fn tickets_from_threads(run: &Run) {
    let (mut target, count) = (worker(run), run.count(2000));
    for memory in Memory::BOTH {
        let region = region(target.context(), memory, &W64.framed(0), Access::ATOMIC);
        let (address, key) = (target.address().to_bytes(), region.pack_key());
        let draw = || {
            let mut worker = worker(run);
            let endpoint = connect(&mut worker, &address);
            let key = worker.unpack_key(endpoint, &key).unwrap();
            let fetches: Vec<_> =
                (0..count).map(|_| worker.atomic_fetch(endpoint, Atomic::add(1u64), &key, W64.offset())).collect();
            fetches.into_iter().map(|fetch| finish(&mut worker, fetch).into_result().unwrap().value).collect::<Vec<_>>()
        };
        let mut tickets: Vec<_> = std::thread::scope(|scope| {
            let threads = [(); 4].map(|()| scope.spawn(draw));
            target.until("the threads", |_| threads.iter().all(|thread| thread.is_finished()));
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        });
        tickets.sort_unstable();
        assert!(tickets.into_iter().eq(0..4 * count as u64), "{memory:?} memory: a ticket is missing or doubled");
    }
}

/// Processes take a lock by compare-and-swap, and add to a counter by get and put.
fn lock_across_processes(run: &Run) {
    const PROCESSES: usize = 3;
    let rounds = run.count(30);
    let role = run.role("contender", |run, parent| {
        let mut worker = super::fixture::context(run).worker().wakeup(true).build().unwrap();
        let endpoint = connect(&mut worker, &parent.receive(&mut ()));
        let [lock, counter] = [(); 2].map(|()| worker.unpack_key(endpoint, &parent.receive(&mut ())).unwrap());
        let change_lock = |worker: &mut Worker, from: u32, to| {
            let request = worker.atomic_fetch(endpoint, Atomic::compare_swap(from, to), &lock, 0);
            worker.wait(request).into_result().unwrap().value == from.into()
        };
        for _ in 0..rounds {
            worker.until("the lock", |worker| change_lock(worker, 0, 1));
            let mut count = [0; 8];
            worker.get_blocking(endpoint, &mut count, &counter, 0).unwrap();
            worker.put_blocking(endpoint, &(u64::from_ne_bytes(count) + 1).to_ne_bytes(), &counter, 0).unwrap();
            worker.fence(endpoint).unwrap();
            assert!(change_lock(&mut worker, 1, 0), "another process freed our lock");
        }
    });
    let mut target = worker(run);
    for (lock_memory, counter_memory) in
        [(Memory::Allocated, Memory::Registered), (Memory::Registered, Memory::Allocated)]
    {
        let lock = region(target.context(), lock_memory, &[0; 4], Access::ATOMIC);
        let counter = region(target.context(), counter_memory, &[0; 8], Access::all());
        let contenders = [(); PROCESSES].map(|()| role.spawn());
        for bytes in [target.address().to_bytes(), lock.pack_key(), counter.pack_key()] {
            contenders.iter().for_each(|contender| contender.send(&bytes));
        }
        contenders.into_iter().for_each(|contender| contender.finish(&mut target));
        assert_eq!(counter.atomic(0, Atomic::add(0u64)), Ok((PROCESSES * rounds) as u64));
    }
}
