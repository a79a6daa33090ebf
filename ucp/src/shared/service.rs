//! What a service awaits besides requests: active messages and clients. Each wakes only the tasks that wait for it.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Poll, Waker};

use ucs::{Result, lock};

use super::SharedWorker;
use crate::{AmMessage, ConnectionRequest, Endpoint, Listener, limits};

#[derive(Default)]
struct Wakers(Vec<Waker>);

impl Wakers {
    fn add(&mut self, waker: &Waker) {
        if !self.0.iter().any(|other| other.will_wake(waker)) {
            self.0.push(waker.clone());
        }
    }
}

#[derive(Default)]
struct Queue {
    messages: VecDeque<AmMessage>,
    wakers: Wakers,
}

/// A worker's queues, whose tasks rely on a driver.
#[derive(Default)]
pub(super) struct Queues(Vec<Weak<Mutex<Queue>>>);

impl Queues {
    pub fn are_awaited(&self) -> bool {
        self.0.iter().filter_map(Weak::upgrade).any(|queue| !lock(&queue).wakers.0.is_empty())
    }

    pub fn take_wakers(&self) -> impl Iterator<Item = Waker> {
        self.0.iter().filter_map(Weak::upgrade).flat_map(|queue| std::mem::take(&mut lock(&queue).wakers.0))
    }
}

/// The active messages with one id, in the order that they came. Dropping it drops them, and those that follow.
pub struct AmReceiver {
    worker: SharedWorker,
    queue: Arc<Mutex<Queue>>,
}

impl AmReceiver {
    /// The next message. Dropping the future loses none, and several tasks may wait at once.
    pub async fn next(&self) -> AmMessage {
        let mut since = None;
        poll_fn(|task| {
            let found = self.worker.poll_with(task, &mut since, |_| lock(&self.queue).messages.pop_front());
            // The guard keeps the handler from running meanwhile.
            found.unwrap_or_else(|_guard| {
                lock(&self.queue).wakers.add(task.waker());
                Poll::Pending
            })
        })
        .await
    }
}

impl fmt::Debug for AmReceiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AmReceiver({} waiting)", lock(&self.queue).messages.len())
    }
}

/// A [`Listener`] whose clients can be awaited. Dropping one of its futures loses no client.
pub struct SharedListener {
    worker: SharedWorker,
    listener: Listener,
    wakers: Arc<Mutex<Wakers>>,
}

impl SharedListener {
    /// Where it listens.
    pub fn local_address(&self) -> SocketAddr {
        self.listener.local_address()
    }

    /// The next client, to look at before it is [accepted](crate::Operations::accept) or
    /// [rejected](ConnectionRequest::reject).
    pub async fn next_request(&self) -> ConnectionRequest {
        poll_fn(|task| {
            // The waker goes first, so that a request that comes between the two is not missed.
            lock(&self.wakers).add(task.waker());
            self.listener.next_request().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Accepts the next client. An error concerns only that client.
    pub async fn accept(&self) -> Result<Endpoint> {
        let request = self.next_request().await;
        self.worker.lock().accept(request)
    }
}

impl fmt::Debug for SharedListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedListener({})", self.local_address())
    }
}

impl SharedWorker {
    /// Makes a queue the handler of the active messages with this id.
    ///
    /// So that no client can flood it, a worker that has no [budget](crate::Operations::set_am_budget) for kept messages
    /// gets one of [`limits::AM_BUDGET`].
    pub fn am_receiver(&self, id: u32) -> AmReceiver {
        let (receiver, mut worker) = (AmReceiver { worker: self.clone(), queue: Arc::default() }, self.lock());
        if worker.parts().receives.am_budget().is_none() {
            worker.set_am_budget(limits::AM_BUDGET);
        }
        let (queue, queues) = (Arc::downgrade(&receiver.queue), &mut worker.state().queues.0);
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(queue.clone());
        worker.set_am_handler(id, move |operations, message| {
            if let Some(queue) = queue.upgrade() {
                let Queue { messages, wakers } = &mut *lock(&queue);
                messages.push_back(message);
                // They are called once the worker's lock is free.
                operations.engine().parts_mut().0.requests.woken().append(&mut wakers.0);
            }
        });
        receiver
    }

    /// [`listen`](crate::Operations::listen), for a task.
    pub fn listen(&self, address: SocketAddr) -> Result<SharedListener> {
        let (wakers, context) = (Arc::new(Mutex::new(Wakers::default())), self.lock().context().clone());
        let waiting = wakers.clone();
        let listener = Listener::bind(&context, address, move || {
            let woken = std::mem::take(&mut *lock(&waiting));
            woken.0.into_iter().for_each(Waker::wake);
        })?;
        Ok(SharedListener { worker: self.clone(), listener, wakers })
    }
}
