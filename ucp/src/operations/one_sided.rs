//! Posting puts, gets, atomics and fences: first straight to the transport, and else through the queue.

use ucs::{ErrorKind, Result, error};
use uct::raw::RawRegion;
use uct::{Atomic, Region, RemoteKey, Status, Token};

use super::gpu;
use super::post::{await_report, check_header, enqueue, out_of_line};
use crate::engine::connection::{Queue, fallback};
use crate::engine::request::Op;
use crate::engine::rma::{Burst, Direct, Direction, Issued, Queued, Single, Transfer};
use crate::engine::schedule::Work;
use crate::engine::{Engine, cancel};
use crate::gpu::token_of;
use crate::{Batch, Buffer, Endpoint, Request};

/// Tries an operation, with the next request's id as its token. `None` means that it has to queue.
#[inline(always)]
fn try_direct(
    engine: &mut Engine,
    endpoint: Endpoint,
    issue: impl FnOnce(Direct<'_>, Token, &mut Burst) -> Issued,
) -> Option<Issued> {
    let (parts, interfaces) = engine.parts_mut();
    let token = parts.requests.next_id().token();
    match issue(Direct::of(&mut parts.net, interfaces, endpoint)?, token, parts.rma.burst()) {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TooLarge) => None,
        issued => Some(issued),
    }
}

/// Runs an operation that is finished on return or does nothing. It connects first if need be.
#[inline(always)]
pub fn at_once(engine: &mut Engine, endpoint: Endpoint, issue: impl FnOnce(Direct<'_>) -> Issued) -> Result<()> {
    #[cold]
    fn connect(engine: &mut Engine, endpoint: Endpoint) -> Result<()> {
        engine.call(|parts, interfaces| fallback::sending_channel(&mut parts.net, interfaces, endpoint).map(drop))
    }
    #[cold]
    fn refused(engine: &mut Engine, error: ucs::Error) -> Result<()> {
        engine.call(|_, _| Err(error))
    }

    if engine.parts().0.net.peers.sending(endpoint).is_none() {
        connect(engine, endpoint)?;
    }
    let (parts, interfaces) = engine.parts_mut();
    let Some(direct) = Direct::of(&mut parts.net, interfaces, endpoint) else {
        return Err(ErrorKind::WouldBlock.into());
    };
    issue(direct).map_or_else(|error| refused(engine, error), |_| Ok(()))
}

#[inline(always)]
pub fn put(engine: &mut Engine, endpoint: Endpoint, buffer: Buffer, key: &RemoteKey, offset: u64) -> Request {
    let tried = match buffer.view() {
        Some(data) => try_direct(
            engine,
            endpoint,
            #[inline(always)]
            |direct, token, burst| direct.put(data, key, offset, Some((token, burst))),
        ),
        None => None,
    };
    moved(engine, tried, endpoint, Direction::Put, buffer, key, offset)
}

#[inline(always)]
pub fn get(engine: &mut Engine, endpoint: Endpoint, mut buffer: Buffer, key: &RemoteKey, offset: u64) -> Request {
    let tried = match buffer.view_mut() {
        Some(to) => try_direct(
            engine,
            endpoint,
            #[inline(always)]
            |direct, token, burst| direct.get(to, key, offset, token, burst),
        ),
        None => None,
    };
    moved(engine, tried, endpoint, Direction::Get, buffer, key, offset)
}

/// The request of a put or a get that has been `tried` at once.
#[inline(always)]
fn moved(
    engine: &mut Engine,
    tried: Option<Issued>,
    endpoint: Endpoint,
    direction: Direction,
    buffer: Buffer,
    key: &RemoteKey,
    offset: u64,
) -> Request {
    let len = buffer.len();
    match tried {
        Some(Ok((_, Status::Done(_)))) => return Request::done(buffer),
        Some(Ok((channel, Status::InProgress))) => return Request::pending(await_report(engine, channel, buffer, len)),
        Some(Err(error)) => match token_of(key) {
            None => return Request::failed(error, buffer),
            // The transport refuses a key to GPU memory.
            Some(_) => drop(error),
        },
        None => {}
    }
    Request::pending(out_of_line(engine, move |engine| {
        let mut buffer = buffer;
        if let Some(single) = Single::new(direction, key, offset, &mut buffer) {
            return enqueue(engine, endpoint, Work::Rma(Queued::Single(single), len), buffer);
        }
        let mut batch = Batch::new();
        batch.push(0, offset, len);
        transfer(engine, endpoint, direction, buffer, key, batch)
    }))
}

pub fn transfer(
    engine: &mut Engine,
    endpoint: Endpoint,
    direction: Direction,
    buffer: Buffer,
    key: &RemoteKey,
    batch: Batch,
) -> Request {
    if gpu::is_involved(&buffer, key, &batch) {
        return gpu::transfer(engine, endpoint, direction, buffer, key, batch);
    }
    // Found out later, it would end the request while a device still reads the region.
    let is_fillable = if direction == Direction::Get { buffer.check_writable() } else { Ok(()) };
    let has_room = check_header(engine, batch.header()).and(is_fillable);
    match Transfer::new(direction, key, batch, buffer.len()).and_then(|transfer| has_room.map(|()| transfer)) {
        Ok(transfer) => {
            let len = transfer.len();
            enqueue(engine, endpoint, Work::Rma(Queued::Transfer(transfer), len), buffer)
        }
        Err(error) => Request::failed(error, buffer),
    }
}

#[inline(always)]
pub fn atomic(
    engine: &mut Engine,
    endpoint: Endpoint,
    atomic: Atomic,
    key: &RemoteKey,
    offset: u64,
    fetches: bool,
) -> Request {
    let tried = try_direct(
        engine,
        endpoint,
        #[inline(always)]
        |direct, token, _| {
            if fetches {
                direct.fetch(atomic, key, offset, token)
            } else {
                direct.post(atomic, key, offset, Some(token))
            }
        },
    );
    match tried {
        Some(Ok((_, Status::Done(value)))) => Request::applied(atomic.size(), value),
        Some(Ok((channel, Status::InProgress))) => {
            Request::pending(await_report(engine, channel, Buffer::empty(), atomic.size()))
        }
        Some(Err(error)) => Request::failed(error, Buffer::empty()),
        None => Request::pending(out_of_line(engine, move |engine| {
            let operation = Queued::Atomic { atomic, key: key.clone(), offset, fetches };
            enqueue(engine, endpoint, Work::Rma(operation, atomic.size()), Buffer::empty())
        })),
    }
}

pub fn revoke(region: &Region) -> Request {
    region.revoke();
    match region.mapper() {
        None => Request::done(Buffer::empty()),
        Some(process) => {
            let error = error!(
                Unsupported,
                "process {process} maps the region, and can write until it drops its key; give it a window"
            );
            Request::failed(error, Buffer::empty())
        }
    }
}

pub fn fence(engine: &mut Engine, endpoint: Endpoint) -> Result<()> {
    if let Some(issued) = try_direct(engine, endpoint, |direct, _, _| direct.fence()) {
        return engine.call(|_, _| issued.map(drop));
    }
    if engine.parts_mut().0.net.peers.get(endpoint)?.sending().is_some() {
        let request = enqueue(engine, endpoint, Work::Plain(Op::Fence, Queue::Ordered), Buffer::empty());
        let parts = engine.parts_mut().0;
        parts.requests.redeem(request).into_iter().for_each(|id| cancel::abandon(parts, id));
    }
    Ok(())
}
