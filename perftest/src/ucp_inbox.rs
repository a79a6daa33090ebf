//! The receiving side of UCP's active message tests.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use anyhow::{Error, Result, anyhow};
use ucp::{AmMessage, Operations, Request, Worker};
use ucs::lock;

use crate::buffers::Buffer;
use crate::params::Job;
use crate::ucp_tests::lend;

pub const ID: u32 = 1;

/// The header of every message.
pub fn header(job: &Job) -> Vec<u8> {
    (0..job.header_size).map(|index| (index % 251) as u8).collect()
}

/// What the handler has seen. One thread uses it; only the handler's `Send` bound asks for atomics and a lock.
#[derive(Default)]
pub struct Inbox {
    handled: AtomicU64,
    /// Whether there is anything in `unsettled`.
    busy: AtomicBool,
    unsettled: Mutex<Unsettled>,
}

#[derive(Default)]
struct Unsettled {
    /// Receives of rendezvous data, with the number of each message.
    fetches: VecDeque<(u64, Request)>,
    failure: Option<Error>,
}

impl Inbox {
    /// Sets the worker's handler. As in UCX, data that came along is copied only with `-y`, or to be validated.
    pub fn attach<const V: bool>(worker: &mut Worker, job: &Job, sink: &Buffer) -> Arc<Self> {
        let inbox = Arc::<Self>::default();
        let (shared, sink, header) = (inbox.clone(), sink.clone(), header(job));
        let (size, layout, copies) = (job.size, job.receive_layout, job.copy_messages);
        let with_care = std::convert::identity(
            #[inline(never)]
            move |shared: &Self, operations: &mut Operations, mut message: AmMessage, n| {
                let rendezvous = message.take_rendezvous();
                let len = rendezvous.as_ref().map_or(message.data().len(), |data| data.envelope().len);
                if V && (len != size || message.header() != header) {
                    shared.unsettle().failure =
                        Some(anyhow!("validation failed: message {n} has a wrong length or header"));
                }
                match rendezvous.map(|data| (data, lend::<V>(&sink, layout, n))) {
                    Some((data, Ok(buffer))) => {
                        shared.unsettle().fetches.push_back((n, operations.receive(data, buffer)))
                    }
                    Some((_, Err(error))) => shared.unsettle().failure = Some(error.into()),
                    None if (V || copies) && sink.gpu.is_some() => match lend::<V>(&sink, layout, n) {
                        Ok(buffer) => {
                            shared.unsettle().fetches.push_back((n, operations.receive_into(message, buffer)))
                        }
                        Err(error) => shared.unsettle().failure = Some(error.into()),
                    },
                    None if V || copies => sink.scatter::<V>(n, message.data().into()),
                    None => {}
                }
            },
        );
        worker.set_am_handler(ID, move |operations, message| {
            let n = shared.handled.load(Relaxed) + 1;
            shared.handled.store(n, Relaxed);
            // A rendezvous brings no data.
            if V || copies || message.data().is_empty() {
                with_care(&shared, operations, message, n);
            }
        });
        inbox
    }

    fn unsettle(&self) -> std::sync::MutexGuard<'_, Unsettled> {
        self.busy.store(true, Relaxed);
        lock(&self.unsettled)
    }

    /// Gives a result once the first `count` messages have all their data, or one has failed.
    #[inline(always)]
    pub fn has(&self, worker: &mut Worker, count: u64) -> Option<Result<()>> {
        if self.busy.load(Relaxed) {
            return self.settle(worker).map(|whole| (whole >= count).then_some(())).transpose();
        }
        (self.handled.load(Relaxed) >= count).then_some(Ok(()))
    }

    /// Counts the leading messages that are whole.
    #[inline(never)]
    fn settle(&self, worker: &mut Worker) -> Result<u64> {
        let Unsettled { fetches, failure } = &mut *lock(&self.unsettled);
        failure.take().map_or(Ok(()), Err)?;
        while let Some((n, request)) = fetches.front_mut() {
            let Some(outcome) = worker.test(request) else { return Ok(*n - 1) };
            outcome.result?;
            fetches.pop_front();
        }
        self.busy.store(false, Relaxed);
        Ok(self.handled.load(Relaxed))
    }
}
