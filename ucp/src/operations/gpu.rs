//! Posting operations whose buffer, or whose peer's region, is GPU memory.

use ucs::Result;
use uct::RemoteKey;

use super::post::{check_header, destination, enqueue};
use crate::engine::Engine;
use crate::engine::connection::{Queue, dial};
use crate::engine::gpu::Operation;
use crate::engine::request::{Barrier, Op};
use crate::engine::rma::{Direction, Queued, Transfer};
use crate::engine::schedule::Work;
use crate::gpu::token_of;
use crate::ids::ChannelId;
use crate::{Batch, Buffer, Endpoint, Outcome, Request};

/// Makes a request of an outcome that `store` gives at once, unless the buffer is GPU memory and takes it later.
pub fn store(engine: &mut Engine, buffer: Buffer, store: impl FnOnce(Buffer) -> Outcome) -> Request {
    let bound = if buffer.is_on_gpu() { destination(engine, buffer, Ok(())) } else { Ok(buffer) };
    match bound {
        Ok(buffer) => Request::pending(engine.call(|parts, _| parts.requests.stored(store(buffer)))),
        Err((error, buffer)) => Request::failed(error, buffer),
    }
}

/// Waits until the requests that have ended have their buffers back.
pub fn await_settling(engine: &mut Engine) {
    let (gpu, others) = engine.parts_mut().0.split_gpu();
    while others.requests.has_settling() {
        if gpu.settle(others.requests) { gpu.make_due() } else { std::thread::yield_now() }
    }
}

/// Whether a put or a get has to be posted by [`transfer`].
pub fn is_involved(buffer: &Buffer, key: &RemoteKey, batch: &Batch) -> bool {
    buffer.is_on_gpu() || batch.keys(key).any(|key| token_of(key).is_some())
}

enum Checked {
    OnGpu(Operation),
    OnHost(Transfer),
}

#[inline(never)]
pub fn transfer(
    engine: &mut Engine,
    endpoint: Endpoint,
    direction: Direction,
    buffer: Buffer,
    key: &RemoteKey,
    batch: Batch,
) -> Request {
    let is_put = direction != Direction::Get;
    let check = |engine: &mut Engine| -> Result<(ChannelId, Checked)> {
        check_header(engine, batch.header()).and(if is_put { Ok(()) } else { buffer.check_writable() })?;
        let checked = match batch.keys(key).any(|key| token_of(key).is_some()) {
            true => Checked::OnGpu(Operation::new(is_put, key, &batch, buffer.len())?),
            false => Checked::OnHost(Transfer::new(direction, key, batch.clone(), buffer.len())?),
        };
        Ok((engine.call(|parts, interfaces| dial::sending_channel(&mut parts.net, interfaces, endpoint))?, checked))
    };
    let (channel, checked) = match check(engine) {
        Ok(checked) => checked,
        Err(error) => return Request::failed(error, buffer),
    };
    let (parts, interfaces) = engine.parts_mut();
    let (gpu, others) = parts.split_gpu();
    // A get from a host region writes by the buffer's offsets.
    let mut blocks = batch.blocks(key).map(|(block, _)| block.local..block.local + block.len);
    let is_in_order = is_put || matches!(checked, Checked::OnGpu(_));
    let buffer = match gpu.bind(&others, buffer, is_in_order.then_some(&mut blocks)) {
        Ok(buffer) => buffer,
        Err((error, buffer)) => return Request::failed(error, buffer),
    };
    let (id, len) = (others.requests.next_id(), batch.bytes());
    let (work, barrier) = match checked {
        Checked::OnGpu(operation) => {
            gpu.note_use(&others, interfaces, channel, false);
            gpu.begin(channel, id, operation);
            (Work::Plain(Op::Gpu, Queue::Ordered), Some(if is_put { Barrier::Put } else { Barrier::Get }))
        }
        Checked::OnHost(transfer) => {
            (Work::Rma(Queued::Transfer(transfer), len), (!is_put).then_some(Barrier::HostGet))
        }
    };
    let request = enqueue(engine, endpoint, work, buffer);
    engine.parts_mut().0.requests[id].outcome().len = len;
    if let Some(kind) = barrier {
        engine.call(|parts, _| {
            let barrier = parts.requests.begin(channel, Op::GpuBarrier(kind), Buffer::empty(), 0);
            parts.requests.detach(barrier);
            if kind != Barrier::Get {
                parts.split_gpu().0.await_landing(channel, id, barrier);
            }
            parts.net.channels[channel].enqueue(Queue::Ordered, barrier);
            parts.net.channels.schedule_send(channel);
        });
        engine.run_deferred();
        engine.call(|_, _| {});
    }
    request
}
