//! Futures, for any executor.
//!
//! A future makes progress itself for `RUCX_SPIN_TIME`. Then it leaves its waker and relies on a driver: a
//! receive thread, or the tokio driver. If there is none, a receive thread is started.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use super::threads::{Driving, receive};
use super::{SharedWorker, WorkerGuard};
use crate::operations::post;
use crate::{AmMessage, Buffer, Endpoint, Error, ErrorKind, Outcome, Request, Selector, Worker};

/// Turns of progress in one poll.
const TURNS: usize = 32;

/// The outcome of a request, as a future. It is `Send`, and dropping it drops the request, so a receive that
/// loses a `select!` loses no message.
#[must_use = "dropping a receive cancels it"]
pub struct Pending<'a> {
    worker: &'a SharedWorker,
    request: Request,
    since: Option<Instant>,
}

impl Pending<'_> {
    /// The request, to cancel it or give it a deadline.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Has it end with `TimedOut` at `deadline`, as [`set_deadline`](crate::Operations::set_deadline) does.
    pub fn deadline(self, deadline: Instant) -> Self {
        if self.request.handle().is_some() {
            self.worker.lock().set_deadline(&self.request, deadline);
        }
        self
    }
}

/// The commonest operations, each [posted](Self::post) at once.
impl SharedWorker {
    /// [`tag_send`](crate::Operations::tag_send), as a future.
    pub fn tag_send(&self, endpoint: Endpoint, tag: u64, buffer: impl Into<Buffer>) -> Pending<'_> {
        self.post(|worker| worker.tag_send(endpoint, tag, buffer))
    }

    /// [`tag_recv`](crate::Operations::tag_recv), as a future.
    pub fn tag_recv(&self, selector: impl Into<Selector>, buffer: impl Into<Buffer>) -> Pending<'_> {
        self.post(|worker| worker.tag_recv(selector, buffer))
    }

    /// [`am_send`](crate::Operations::am_send), as a future.
    pub fn am_send(&self, endpoint: Endpoint, id: u32, header: &[u8], data: impl Into<Buffer>) -> Pending<'_> {
        self.post(|worker| worker.am_send(endpoint, id, header, data))
    }

    /// [`receive_into`](crate::Operations::receive_into), as a future. Dropping it drops the message.
    pub fn receive_into(&self, message: AmMessage, buffer: impl Into<Buffer>) -> Pending<'_> {
        self.post(|worker| worker.receive_into(message, buffer))
    }

    /// [`close`](crate::Operations::close), as a future.
    pub fn close(&self, endpoint: Endpoint) -> Pending<'_> {
        self.post(|worker| worker.close(endpoint))
    }

    /// Waits until an endpoint has ended and its last message has arrived, and gives the cause. It connects if need be.
    /// If the endpoint is closed here meanwhile, that is `Cancelled`.
    pub async fn ended(&self, endpoint: Endpoint) -> Error {
        let outcome = self.post(|worker| post::await_end(worker.engine(), endpoint)).await;
        outcome.result.err().unwrap_or(ErrorKind::PeerClosed.into())
    }
}

impl SharedWorker {
    /// Posts an operation now, and gives its outcome as a future.
    ///
    /// ```no_run
    /// # async fn echo(worker: ucp::SharedWorker, peer: ucp::Endpoint) -> ucp::Result<()> {
    /// let received = worker.post(|worker| worker.tag_recv(1, vec![0; 8])).await.into_result()?;
    /// worker.post(|worker| worker.tag_send(peer, 2, received.buffer)).await.result
    /// # }
    /// ```
    #[inline]
    pub fn post(&self, post: impl FnOnce(&mut Worker) -> Request) -> Pending<'_> {
        Pending { request: post(&mut self.lock()), worker: self, since: None }
    }

    /// Gives the value of `condition`, which is called after any activity of the worker, as a future.
    /// It suits a listener's next request, a probe, or what a handler has queued.
    pub async fn until<T>(&self, mut condition: impl FnMut(&mut Worker) -> Option<T>) -> T {
        let mut since = None;
        std::future::poll_fn(|task| self.poll_until(task, &mut since, &mut condition)).await
    }

    pub(super) fn poll_until<T>(
        &self,
        task: &Context<'_>,
        since: &mut Option<Instant>,
        condition: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Poll<T> {
        match self.poll_with(task, since, condition) {
            Ok(poll) => poll,
            Err(mut guard) => {
                guard.new_watcher = Some(task.waker().clone());
                Poll::Pending
            }
        }
    }

    /// Looks, and makes progress for a while. An error means that the task should leave its waker with the guard.
    #[inline]
    pub(super) fn poll_with<T>(
        &self,
        task: &Context<'_>,
        since: &mut Option<Instant>,
        mut condition: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Result<Poll<T>, WorkerGuard<'_>> {
        let mut guard = self.enter(false);
        let spins = guard.state().tasks_driving == 0;
        for turn in 0..=if spins { TURNS } else { 0 } {
            if turn > 0 {
                guard.turn();
            }
            if let Some(value) = condition(&mut guard) {
                (*since, guard.must_wake) = (None, true);
                return Ok(Poll::Ready(value));
            }
        }
        let spin_time = guard.backoff().polling_time();
        guard.voided = true;
        if spins && (since.get_or_insert_with(Instant::now).elapsed() < spin_time || !self.find_driver(&mut guard)) {
            drop(guard);
            task.waker().wake_by_ref();
            return Ok(Poll::Pending);
        }
        Err(guard)
    }

    /// Makes sure that someone makes progress while tasks sleep.
    fn find_driver(&self, guard: &mut WorkerGuard<'_>) -> bool {
        if guard.state().resting > 0 {
            self.0.0.needed.notify_all();
        }
        if guard.state().drivers == 0 {
            let shared = self.0.0.clone();
            let started = ucs::spawn_thread("rucx-receive", move || receive(Driving::counted(shared)));
            guard.state().drivers += usize::from(started.is_ok());
        }
        guard.state().drivers > 0
    }
}

impl Future for Pending<'_> {
    type Output = Outcome;

    #[inline]
    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Outcome> {
        let Self { worker, request, since } = self.get_mut();
        if let Some(outcome) = request.take_ready() {
            return Poll::Ready(outcome);
        }
        worker.poll_with(task, since, |worker| worker.test(request)).unwrap_or_else(|mut guard| {
            guard.requests().set_waker(request, task.waker());
            Poll::Pending
        })
    }
}

impl fmt::Debug for Pending<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.request).finish()
    }
}
