//! Calls that make progress until they are done, and so can borrow their buffers.

use std::time::{Duration, Instant};

use ucs::{Result, View, ViewMut};
use uct::RemoteKey;

use super::{Idle, Worker};
use crate::engine::send::Heading;
use crate::engine::{cancel, fast};
use crate::{Buffer, Endpoint, Envelope, Operations, Outcome, Request, Selector};

/// Ends a request whose buffer is borrowed, if a panic unwinds through its posting or the wait for it.
struct Borrowing<'a> {
    worker: &'a mut Worker,
    memory: View<'a>,
    request: Option<Request>,
}

impl Drop for Borrowing<'_> {
    fn drop(&mut self) {
        let (parts, interfaces) = self.worker.engine().parts_mut();
        let Some(request) = self.request.take() else { return cancel::take_back(parts, interfaces, self.memory) };
        if let Some(id) = parts.requests.unfinished(&request) {
            cancel::expire_now(parts, interfaces, id);
        }
        self.worker.release(request);
    }
}

impl Worker {
    /// Makes progress until `condition` gives a value, or `timeout` has passed.
    ///
    /// It is called after each progress, but not during a sleep; what another thread changes needs a
    /// [`Signal`](crate::Signal).
    #[inline]
    pub fn wait_until<T>(
        &mut self,
        timeout: Option<Duration>,
        mut condition: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Option<T> {
        let (mut idle, deadline) = (Idle::default(), timeout.and_then(|timeout| Instant::now().checked_add(timeout)));
        let mut busy = true;
        loop {
            if let Some(value) = condition(self) {
                return Some(value);
            }
            if !busy && self.backoff.pause(&mut idle, self.inbox.can_sleep()) {
                self.backoff.skip_polling();
                _ = self.sleep(deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())));
            }
            busy = self.progress() > 0;
            if busy {
                idle = Idle::default();
            }
            if deadline.is_some_and(|deadline| idle.is_timed() && Instant::now() >= deadline) {
                return condition(self);
            }
        }
    }

    /// Makes progress until the request has finished. To bound that, [set a deadline](Operations::set_deadline).
    #[inline]
    pub fn wait(&mut self, mut request: Request) -> Outcome {
        self.wait_for(&mut request)
    }

    #[inline]
    fn wait_for(&mut self, request: &mut Request) -> Outcome {
        loop {
            self.wait_until(None, |worker| worker.is_finished(request).then_some(()));
            if let Some(outcome) = self.test(request) {
                return outcome;
            }
        }
    }

    /// Posts an operation on borrowed memory, and waits for it.
    #[inline]
    fn borrowing(&mut self, memory: View<'_>, post: impl FnOnce(&mut Operations, Buffer) -> Request) -> Outcome {
        let mut guard = Borrowing { worker: self, memory, request: None };
        let Borrowing { worker, request, .. } = &mut guard;
        // SAFETY: the memory is borrowed for this whole call, and mutably if `post` makes it a destination. The
        // request ends before the call does, by waiting or by `Borrowing`, and its buffer does not get out.
        let buffer = unsafe { Buffer::from_raw(memory.as_ptr().cast_mut(), memory.len()) };
        let outcome = {
            let request = request.insert(post(worker, buffer));
            worker.wait_for(request)
        };
        Outcome { buffer: Buffer::empty(), ..outcome }
    }

    /// [`tag_send`](Operations::tag_send), and the wait for it.
    #[inline]
    pub fn tag_send_blocking<'a>(&mut self, endpoint: Endpoint, tag: u64, data: impl Into<View<'a>>) -> Result<()> {
        let (data, (parts, interfaces)) = (data.into(), self.engine().parts_mut());
        if fast::send_in_ring::<true>(&mut parts.net, interfaces, endpoint, Heading::tagged(tag), data) {
            return Ok(());
        }
        self.borrowing(data, |worker, buffer| {
            let request = worker.tag_send(endpoint, tag, buffer);
            // Nothing follows that it could be coalesced with.
            worker.transmit();
            request
        })
        .result
    }

    /// [`tag_recv`](Operations::tag_recv), and the wait for it.
    #[inline]
    pub fn tag_recv_blocking<'a>(
        &mut self,
        selector: impl Into<Selector>,
        to: impl Into<ViewMut<'a>>,
    ) -> Result<Envelope> {
        let Outcome { result, tag, len, source, .. } =
            self.borrowing(to.into().into_view(), |worker, buffer| worker.tag_recv(selector, buffer));
        result.map(|()| Envelope { tag, len, source: source.expect("a received message has a source") })
    }

    /// [`am_send`](Operations::am_send), and the wait for it.
    pub fn am_send_blocking<'a>(
        &mut self,
        endpoint: Endpoint,
        id: u32,
        header: &[u8],
        data: impl Into<View<'a>>,
    ) -> Result<()> {
        self.borrowing(data.into(), |worker, buffer| worker.am_send(endpoint, id, header, buffer)).result
    }

    /// [`put`](Operations::put), and the wait for it. It does not flush.
    pub fn put_blocking<'a>(
        &mut self,
        endpoint: Endpoint,
        data: impl Into<View<'a>>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<()> {
        self.borrowing(data.into(), |worker, buffer| worker.put(endpoint, buffer, key, offset)).result
    }

    /// [`get`](Operations::get), and the wait for it.
    pub fn get_blocking<'a>(
        &mut self,
        endpoint: Endpoint,
        to: impl Into<ViewMut<'a>>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<()> {
        self.borrowing(to.into().into_view(), |worker, buffer| worker.get(endpoint, buffer, key, offset)).result
    }
}
