//! Finds peers whose hosts have gone silent.
//!
//! Keepalive probes cover an idle connection. For a busy one the kernel offers `TCP_USER_TIMEOUT`, but
//! that also ends a connection whose peer is alive and merely not reading, so a timer checks instead.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use ucs::{AsyncContext, HandlerId, error, lock};

use super::event::AsyncEvent;
use super::silence::Suspicion;
use crate::inbox::Inbox;
use crate::sys;
use crate::transport::links::LinkName;

type Watched = Vec<(LinkName, Weak<OwnedFd>, Suspicion)>;

pub(super) struct Watchdog {
    events: AsyncContext,
    timer: HandlerId,
    timeout: Duration,
    watched: Arc<Mutex<Watched>>,
}

impl Watchdog {
    pub fn start(events: &AsyncContext, timeout: Duration, inbox: Arc<Inbox<AsyncEvent>>) -> Self {
        let watched = Arc::new(Mutex::new(Watched::new()));
        let sockets = watched.clone();
        let period = timeout / 16;
        let timer = events.add_timer(period, move |_, _| {
            lock(&sockets).retain_mut(|(link, socket, suspicion)| {
                let Some(socket) = socket.upgrade() else { return false };
                let silent = suspicion.confirms(sys::tcp_silence(socket.as_fd()), timeout, period, Instant::now());
                if silent {
                    let error = error!(PeerFailed, "its host has not answered for {timeout:?} (RUCX_TCP_TIMEOUT)");
                    inbox.post(AsyncEvent::Failed(*link, error));
                }
                !silent
            });
        });
        Self { events: events.clone(), timer, timeout, watched }
    }

    pub fn watch(&self, link: LinkName, socket: &Arc<OwnedFd>) -> rustix::io::Result<()> {
        keep_alive(socket, self.timeout)?;
        // Left to double, the pauses would hide a silence behind a closed window, and the end of a short outage.
        sys::tcp_limit_backoff(socket.as_fd(), self.timeout / 8);
        lock(&self.watched).push((link, Arc::downgrade(socket), Suspicion::default()));
        Ok(())
    }
}

/// Has the kernel probe an idle socket, so that a silence of `timeout` shows.
pub(super) fn keep_alive(socket: &OwnedFd, timeout: Duration) -> rustix::io::Result<()> {
    let seconds = |part: u32| Duration::from_secs((timeout / part).as_secs().clamp(1, 32_767));
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, seconds(4))?;
    sockopt::set_tcp_keepintvl(socket, seconds(8))?;
    // More than fit in the timeout, so that the timer decides.
    sockopt::set_tcp_keepcnt(socket, 16)
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.events.remove(self.timer);
    }
}
