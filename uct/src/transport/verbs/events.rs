//! What a device reports outside its completion queues. The async thread reads it, and so does whoever waits for it.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use ucs::{Error, error, lock};

use super::AsyncEvent;
use super::abi::*;
use crate::inbox::Inbox;

/// Something that the device reports outside any completion queue.
pub(super) struct DeviceEvent {
    pub kind: u32,
    pub text: String,
    /// The queue pair that it is about, if any.
    pub queue_pair: Option<u32>,
}

/// A device, which is readable while it has an event.
pub(super) trait EventSource: AsFd {
    fn name(&self) -> &str;
    fn next_event(&self) -> Option<DeviceEvent>;
}

/// Whether a device reports that a halted queue pair takes no more receive buffers. Soft-RoCE does not.
#[derive(Clone, Copy, Default, PartialEq)]
enum DrainReports {
    #[default]
    Unknown,
    Seen,
    Missing,
}

#[derive(Default)]
struct State {
    /// Queue pairs for which `LAST_WQE_REACHED` has come.
    drained: BTreeSet<u32>,
    drain_reports: DrainReports,
    has_changed: bool,
    /// For the listeners: which queue pair has failed, if not all, and why.
    failures: Vec<(Option<u32>, Error)>,
}

/// An interface, and the place of this device among its ports.
type Listener = (Weak<Inbox<AsyncEvent>>, usize);

#[derive(Default)]
pub(super) struct Events {
    state: Mutex<State>,
    listeners: Mutex<Vec<Listener>>,
}

impl State {
    fn read(&mut self, device: &impl EventSource) {
        while let Some(DeviceEvent { kind, text, queue_pair }) = device.next_event() {
            let name = device.name();
            tracing::debug!("{name} reports: {text}");
            match kind {
                IBV_EVENT_QP_LAST_WQE_REACHED => {
                    self.drained.extend(queue_pair);
                    self.drain_reports = DrainReports::Seen;
                }
                // Queue pairs outlast a short break by their retries, and fail by themselves after a long one.
                IBV_EVENT_PORT_ERR => {
                    tracing::warn!("a port of {name} has gone down");
                    self.has_changed = true;
                }
                IBV_EVENT_PORT_ACTIVE | IBV_EVENT_LID_CHANGE | IBV_EVENT_GID_CHANGE | IBV_EVENT_PKEY_CHANGE => {
                    self.has_changed = true;
                }
                IBV_EVENT_QP_FATAL
                | IBV_EVENT_QP_REQ_ERR
                | IBV_EVENT_QP_ACCESS_ERR
                | IBV_EVENT_CQ_ERR
                | IBV_EVENT_SRQ_ERR
                | IBV_EVENT_DEVICE_FATAL => {
                    self.has_changed |= kind == IBV_EVENT_DEVICE_FATAL;
                    self.failures.push((queue_pair, error!(PeerFailed, "{name} reports: {text}")));
                }
                _ => {}
            }
        }
    }
}

impl Events {
    /// Has an interface told of failures of its port at this place.
    pub fn add_listener(&self, inbox: &Arc<Inbox<AsyncEvent>>, port: usize) {
        let mut listeners = lock(&self.listeners);
        listeners.retain(|(listener, _)| listener.strong_count() > 0);
        listeners.push((Arc::downgrade(inbox), port));
    }

    /// Reads what is there, and tells whether a port may have changed since the device was opened.
    pub fn read(&self, device: &impl EventSource) -> bool {
        let mut state = lock(&self.state);
        state.read(device);
        let has_changed = state.has_changed;
        self.report(state);
        has_changed
    }

    /// Forgets an earlier queue pair of this number.
    pub fn forget(&self, queue_pair: u32) {
        lock(&self.state).drained.remove(&queue_pair);
    }

    /// Waits until a halted queue pair has finished with the shared receive queue; destroyed sooner, it could take a
    /// buffer along. That is up to our own device alone.
    pub fn await_drained(&self, device: &impl EventSource, queue_pair: u32) {
        let mut state = lock(&self.state);
        let patience = match state.drain_reports {
            DrainReports::Unknown => Duration::from_millis(100),
            DrainReports::Seen => Duration::from_secs(1),
            DrainReports::Missing => Duration::ZERO,
        };
        let deadline = Instant::now() + patience;
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            state.read(device);
            if state.drained.remove(&queue_pair) {
                break;
            }
            if left.is_zero() {
                state.drain_reports = DrainReports::Missing;
                break;
            }
            _ = poll(&mut [PollFd::from_borrowed_fd(device.as_fd(), PollFlags::IN)], left.try_into().ok().as_ref());
        }
        self.report(state);
    }

    fn report(&self, mut state: MutexGuard<'_, State>) {
        let failures = std::mem::take(&mut state.failures);
        drop(state);
        for (queue_pair, error) in failures {
            let listeners = lock(&self.listeners).clone();
            for (inbox, port) in listeners.into_iter().filter_map(|(inbox, port)| Some((inbox.upgrade()?, port))) {
                match (port, queue_pair) {
                    (0, _) => inbox.post(AsyncEvent::Broken(queue_pair, error.clone())),
                    (_, None) => inbox.post(AsyncEvent::PortBroken(port, error.clone())),
                    // A rail's failure shows in its completions.
                    (_, Some(_)) => {}
                }
            }
        }
    }
}
