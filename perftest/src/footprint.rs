//! The most memory that one side of a test can need.
//!
//! It is a product of threads, outstanding operations and entries, each of which has only its own limit. A failed
//! allocation would abort the process, and with it the rest of a batch, so the whole amount is asked for first.

use anyhow::{Result, ensure};

use crate::buffers::Slots;
use crate::catalog::{Api, Operation, Pattern};
use crate::params::{Job, Layout};
use crate::rounds::Role;

/// A thread's stack, its worker, and its lists of entries.
const THREAD: usize = 8 << 20;
/// The library's record of one operation, with room for its table to double.
const OPERATION: usize = 512;

fn bytes(job: &Job, role: Role) -> u128 {
    let (slots, definition) = (Slots::of(job), job.definition);
    // `-V` compares two whole messages.
    let buffers = 2 * (slots.bytes() + if job.validate { job.size } else { 0 });
    let entries = |layout| if layout == Layout::Iov { 2 * job.sizes.0.len() * size_of::<ucp::Buffer>() } else { 0 };
    let header = if (definition.api, definition.operation) == (Api::Ucp, Operation::Am) { job.header_size } else { 0 };
    let (send, receive) = (OPERATION + entries(job.send_layout) + header, OPERATION + entries(job.receive_layout));
    let iteration = match role {
        _ if definition.operation == Operation::Get => receive,
        _ if definition.pattern == Pattern::PingPong => send + receive,
        Role::Both => send + receive,
        Role::Client => send,
        Role::Server => receive,
    };
    let outstanding = (job.window as u64).min(job.limit.max(job.warmup)).min(slots.round_limit());
    job.threads as u128 * ((THREAD + buffers) as u128 + u128::from(outstanding) * iteration as u128)
}

/// Fails if the system would refuse this side's memory.
pub fn check(job: &Job, role: Role) -> Result<()> {
    let (bytes, mut probe) = (bytes(job, role), Vec::<u8>::new());
    let granted = usize::try_from(bytes).is_ok_and(|bytes| probe.try_reserve_exact(bytes).is_ok());
    // The compiler may remove an allocation that nothing uses.
    std::hint::black_box(probe);
    let mib = bytes >> 20;
    ensure!(granted, "the test may need {mib} MiB of memory, which the system refuses; lower -s, -O or -T");
    Ok(())
}
