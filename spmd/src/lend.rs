//! Operations that lend the caller's memory to the worker, and hold on to it until they have ended.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucp::{Buffer, Operations, Request, View};
use zerocopy::IntoBytes;

use crate::error::Result;
use crate::event::Event;
use crate::membership::Membership;
use crate::op::{Kernel, Plain};
use crate::runtime::{Call, Outcome, Purpose, Runtime};
use crate::schedule::Shape;

/// Posts requests that read `source`, and waits for them.
pub(crate) fn source<R: IntoIterator<Item = Request>>(
    runtime: &Runtime,
    purpose: Purpose,
    peer: usize,
    source: View<'_>,
    post: impl FnOnce(&mut Operations, Buffer) -> R,
) -> Result<()> {
    // SAFETY: callers pass the buffer to one request, and `source` is borrowed until that has ended.
    let buffer = unsafe { Buffer::from_raw(source.as_ptr().cast_mut(), source.len()) };
    runtime.finish(runtime.post(purpose, Some(peer), |worker| post(worker, buffer))?).map(drop)
}

/// Posts a request that writes `target`, and waits for it.
pub(crate) fn target(
    runtime: &Runtime,
    purpose: Purpose,
    peer: Option<usize>,
    target: &mut [u8],
    post: impl FnOnce(&mut Operations, Buffer) -> Request,
) -> Result<Outcome> {
    // SAFETY: callers pass the buffer to one request, and `target` is borrowed until that has ended.
    let buffer = unsafe { Buffer::from_raw(target.as_mut_ptr(), target.len()) };
    runtime.finish(runtime.post(purpose, peer, |worker| [post(worker, buffer)])?)
}

/// Posts a request that reads or writes `data`, which `finish` gets back.
pub(crate) fn vector<T: Plain, R>(
    runtime: &Arc<Runtime>,
    purpose: Purpose,
    peer: Option<usize>,
    mut data: Vec<T>,
    post: impl FnOnce(&mut Operations, Buffer) -> Request,
    finish: impl FnOnce(Outcome, Vec<T>) -> Result<R> + Send + 'static,
) -> Result<Event<R>> {
    let bytes = data.as_mut_bytes();
    // SAFETY: callers pass the buffer to one request. `data` moves into the event's closure, which is neither
    // called nor dropped until that request has ended.
    let buffer = unsafe { Buffer::from_raw(bytes.as_mut_ptr(), bytes.len()) };
    let counter = runtime.post(purpose, peer, |worker| [post(worker, buffer)])?;
    Ok(Event::new(runtime, Some(counter), move |_, outcome| finish(outcome, data)))
}

pub(crate) fn run_collective(
    runtime: &Runtime,
    membership: &Arc<Membership>,
    shape: Shape,
    input: &[u8],
    output: &mut [u8],
    kernel: Option<Kernel>,
) -> Result<()> {
    // SAFETY: both borrows last until `finish` returns, which is when the counter is done.
    let call = unsafe { Call::new(membership, shape, input, output, kernel) };
    let counter = runtime.enter(|worker, state| Ok(state.start_collective(worker, call, true)))?;
    counter.map_or(Ok(()), |counter| runtime.finish(counter).map(drop))
}

pub(crate) fn start_collective<T: Plain, R>(
    runtime: &Arc<Runtime>,
    membership: &Arc<Membership>,
    shape: Shape,
    input: Vec<T>,
    mut output: Vec<T>,
    kernel: Option<Kernel>,
    finish: impl FnOnce(&Arc<Runtime>, Vec<T>) -> R + Send + 'static,
) -> Result<Event<R>> {
    // SAFETY: the vectors move into the event's closure, which is neither called nor dropped
    // until the counter is done.
    let call = unsafe { Call::new(membership, shape, input.as_bytes(), output.as_mut_bytes(), kernel) };
    let counter = runtime.enter(|worker, state| Ok(state.start_collective(worker, call, false)))?;
    Ok(Event::new(runtime, counter, move |runtime, _| {
        drop(input);
        Ok(finish(runtime, output))
    }))
}
