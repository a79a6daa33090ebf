//! The async thread's part in sending: it writes a link's bytes when the owner makes no call, and once the link is
//! connected or its full socket has room.

use std::io;
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::net::{self, Shutdown};
use ucs::{AsyncContext, HandlerId, Interest, lock};

use super::linger::Linger;
use super::send_buffer::Consumer;
use crate::sys;
use crate::transport::send_timer::{HeldFrames, SendTimer};

pub(super) struct BackgroundWriter {
    bytes: Consumer,
    state: Mutex<State>,
    /// Tells the owner that the bytes are written, so that it reports their tokens.
    on_written: Box<dyn Fn() + Send + Sync>,
}

struct State {
    phase: Phase,
    /// The timer looks at this link.
    is_listed: bool,
    /// Waits for room in the socket.
    watcher: Option<HandlerId>,
}

enum Phase {
    Connecting,
    Open(Arc<OwnedFd>),
    /// Closed in good order, before it was connected.
    Closing(Linger),
    Closed,
}

impl BackgroundWriter {
    pub fn new(bytes: Consumer, socket: Option<Arc<OwnedFd>>, on_written: Box<dyn Fn() + Send + Sync>) -> Arc<Self> {
        let state = State { phase: socket.map_or(Phase::Connecting, Phase::Open), is_listed: false, watcher: None };
        Arc::new(Self { bytes, state: Mutex::new(state), on_written })
    }

    /// Sees to it that the buffer's bytes are written soon, whatever the owner does.
    #[cold]
    pub fn schedule(self: &Arc<Self>, timer: &mut SendTimer) {
        let mut state = lock(&self.state);
        // Until then each append comes here, and so is ordered before `connect` or after it.
        if matches!(state.phase, Phase::Open(_)) {
            self.bytes.set_watched(true);
            let is_new = !mem::replace(&mut state.is_listed, true);
            timer.start(is_new.then(|| Arc::downgrade(self) as _));
        }
    }

    /// Takes the socket whose handshake has finished.
    pub fn connect(self: &Arc<Self>, events: &AsyncContext, socket: Arc<OwnedFd>) {
        let state = &mut *lock(&self.state);
        match mem::replace(&mut state.phase, Phase::Closed) {
            Phase::Connecting => {
                state.phase = Phase::Open(socket);
                self.write(events, state);
            }
            Phase::Closing(linger) => linger.start(events, socket),
            Phase::Open(_) | Phase::Closed => shut_down(&socket),
        }
    }

    /// Ends the link in good order. `linger` is given the unwritten bytes, or `None` if all are in the kernel.
    pub fn close(&self, events: &AsyncContext, linger: impl FnOnce(Option<Vec<u8>>) -> Linger) {
        let state = &mut *lock(&self.state);
        let mut unwritten = Vec::new();
        self.bytes.consume(|bytes| {
            unwritten.extend(bytes);
            bytes.len()
        });
        match state.stop(events) {
            Phase::Open(socket) => linger(Some(unwritten).filter(|bytes| !bytes.is_empty())).start(events, socket),
            _ => state.phase = Phase::Closing(linger(Some(unwritten))),
        }
    }

    /// Ends the link by force, and tells whether all of its bytes had reached the kernel.
    pub fn abort(&self, events: &AsyncContext) -> bool {
        let Phase::Open(socket) = lock(&self.state).stop(events) else { return false };
        shut_down(&socket);
        self.bytes.consume(|_| 0).is_none_or(|left| left == 0)
    }

    /// Writes what the socket takes, and waits for room if that is not all. Tells whether the buffer is shared.
    fn write(self: &Arc<Self>, events: &AsyncContext, state: &mut State) -> bool {
        let Phase::Open(socket) = &state.phase else { return false };
        let mut written = Ok(0);
        let left = self.bytes.consume(|bytes| {
            if !bytes.is_empty() {
                written = sys::send(socket, bytes);
            }
            *written.as_ref().unwrap_or(&0)
        });
        // The owner's next read tells why.
        let is_broken = written.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock);
        if left == Some(0) && written.is_ok_and(|count| count > 0) {
            (self.on_written)();
        }
        if is_broken || left.is_none_or(|left| left == 0) {
            state.watcher.take().map(|watcher| events.remove(watcher));
        } else if state.watcher.is_none() {
            state.watcher = self.await_room(events, socket);
        }
        left.is_some()
    }

    fn await_room(self: &Arc<Self>, events: &AsyncContext, socket: &Arc<OwnedFd>) -> Option<HandlerId> {
        let writer = Arc::downgrade(self);
        let on_room = move |events: &AsyncContext, _| {
            writer.upgrade().map(|writer| writer.write(events, &mut lock(&writer.state)));
        };
        let watcher = events.add_descriptor(socket.clone(), Interest::Writable, on_room);
        if let Err(error) = &watcher {
            tracing::warn!("a connection is given up: {error}");
            shut_down(socket);
        }
        watcher.ok()
    }
}

impl HeldFrames for BackgroundWriter {
    fn send_overdue(self: Arc<Self>, events: &AsyncContext) -> bool {
        let state = &mut *lock(&self.state);
        self.bytes.set_watched(false);
        state.is_listed = self.write(events, state);
        state.is_listed
    }
}

impl State {
    /// Stops writing, and gives the phase that the link was in.
    fn stop(&mut self, events: &AsyncContext) -> Phase {
        self.watcher.take().map(|watcher| events.remove(watcher));
        mem::replace(&mut self.phase, Phase::Closed)
    }
}

/// Closing would not do: a forked child may hold the descriptor too.
fn shut_down(socket: &OwnedFd) {
    _ = net::shutdown(socket, Shutdown::Both);
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;
    use std::sync::mpsc;
    use std::time::Duration;

    use ucs::Pool;

    use super::super::send_buffer::SendBuffer;
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    /// A connecting link that holds `len` bytes, a socket for it and that socket's peer.
    fn holding(len: usize) -> (Arc<BackgroundWriter>, mpsc::Receiver<()>, Arc<OwnedFd>, UnixStream) {
        let ((mut buffer, consumer), (tell, told)) = (SendBuffer::new(), mpsc::channel());
        buffer.reserve(&mut Pool::new(len, 1).unwrap()).unwrap();
        buffer.append(len, |_| Ok(())).unwrap();
        buffer.share();
        let (near, far) = UnixStream::pair().unwrap();
        far.set_read_timeout(Some(PATIENCE)).unwrap();
        (BackgroundWriter::new(consumer, None, Box::new(move || _ = tell.send(()))), told, Arc::new(near.into()), far)
    }

    #[test]
    fn what_a_full_socket_refuses_is_written_when_it_has_room() {
        let (events, (writer, told, near, mut far)) = (AsyncContext::threaded().unwrap(), holding(4 << 20));
        writer.connect(&events, near);
        assert!(told.try_recv().is_err());
        far.read_exact(&mut vec![0; 4 << 20]).unwrap();
        told.recv_timeout(PATIENCE).unwrap();
        assert!(lock(&writer.state).watcher.is_none() && writer.abort(&events));
    }

    #[test]
    fn a_link_that_was_aborted_while_connecting_sends_nothing() {
        let (events, (writer, _, near, mut far)) = (AsyncContext::polled().unwrap(), holding(8));
        assert!(!writer.abort(&events));
        writer.connect(&events, near.clone());
        assert_eq!(far.read(&mut [0]).unwrap(), 0);
    }
}
