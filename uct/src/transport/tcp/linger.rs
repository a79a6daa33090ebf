//! A closed link's last bytes, which the async thread delivers before it ends the socket.
//!
//! Closing a socket with unread input resets it, which discards what it has not yet got across. So input is read
//! and dropped until the peer's host has acknowledged everything.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};
use ucs::{AsyncContext, ErrorKind, Interest, Result, lock};

use super::frame::{self, HEADER};
use crate::sys;

/// How often it checks whether its bytes have been acknowledged.
const PERIOD: Duration = Duration::from_millis(10);

/// Is told whether the bytes before the last frame have reached the kernel.
pub(super) type OnWritten = Box<dyn FnOnce(Result<()>) + Send>;

pub(super) struct Linger {
    /// Present from the start until it has left.
    socket: Option<Arc<OwnedFd>>,
    bytes: Vec<u8>,
    written: usize,
    on_written: Option<OnWritten>,
    /// How long it waits for a peer that takes nothing.
    patience: Duration,
}

impl Linger {
    /// Delivers `bytes`, and then an empty frame with the id `last`.
    pub fn new(mut bytes: Vec<u8>, last: u8, patience: Duration, on_written: Option<OnWritten>) -> Self {
        bytes.extend(frame::header(last, 0));
        Self { socket: None, bytes, written: 0, on_written, patience }
    }

    pub fn start(mut self, events: &AsyncContext, socket: Arc<OwnedFd>) {
        self.socket = Some(socket.clone());
        if self.try_to_leave() == 0 {
            return;
        }
        let (patience, linger) = (self.patience, Arc::new(Mutex::new(self)));
        // The peer's own close brings the acknowledgement, so a quick run of connections piles up no descriptors.
        let woken = linger.clone();
        let watcher = events.add_descriptor(socket, Interest::Both, move |events, id| {
            if lock(&woken).try_to_leave() == 0 {
                events.remove(id);
            }
        });
        // The handle keeps the thread running for as long as there is something to deliver.
        let (handle, watcher, mut least, mut since) = (events.clone(), watcher.ok(), usize::MAX, Instant::now());
        events.add_timer(PERIOD, move |_, id| {
            let left = lock(&linger).try_to_leave();
            if left < least {
                (least, since) = (left, Instant::now());
            }
            if left == 0 || since.elapsed() > patience {
                watcher.into_iter().chain([id]).for_each(|handler| _ = handle.remove(handler));
            }
        });
    }

    /// Writes, discards input, and ends the socket if it may. Gives the count of bytes still to deliver.
    fn try_to_leave(&mut self) -> usize {
        let Some(socket) = self.socket.take() else { return 0 };
        if self.write(&socket).is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
            return 0;
        }
        let peer_is_gone = (0..64).find_map(|_| match net::recv(&socket, &mut [0; 16 * 1024], RecvFlags::DONTWAIT) {
            Ok((1.., _)) => None,
            result => Some(result != Err(Errno::AGAIN)),
        });
        // The last frame has to be written, but its acknowledgement is not awaited.
        let left = self.bytes.len() - self.written + sys::tcp_unacknowledged(socket.as_fd()).saturating_sub(HEADER);
        if left > 0 && peer_is_gone != Some(true) {
            self.socket = Some(socket);
            return left;
        }
        _ = net::shutdown(socket, Shutdown::Write);
        0
    }

    fn write(&mut self, socket: &OwnedFd) -> io::Result<()> {
        while self.written < self.bytes.len() {
            self.written += sys::send(socket, &self.bytes[self.written..])?;
        }
        self.on_written.take().into_iter().for_each(|report| report(Ok(())));
        Ok(())
    }
}

impl Drop for Linger {
    fn drop(&mut self) {
        self.on_written.take().into_iter().for_each(|report| report(Err(ErrorKind::Cancelled.into())));
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};
    use std::sync::mpsc;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);
    /// More than a connection's buffers hold.
    const LEN: usize = 32 << 20;

    fn linger(patience: Duration) -> (TcpStream, mpsc::Receiver<Result<()>>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (near, (tell, told)) = (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), mpsc::channel());
        let linger = Linger::new(vec![0; LEN], frame::GOODBYE, patience, Some(Box::new(move |end| _ = tell.send(end))));
        linger.start(&AsyncContext::threaded().unwrap(), Arc::new(near.into()));
        (listener.accept().unwrap().0, told)
    }

    #[test]
    fn it_outlives_its_context_and_delivers_everything() {
        let ((mut far, told), mut bytes) = (linger(LONG), Vec::new());
        far.set_read_timeout(Some(LONG)).unwrap();
        far.read_to_end(&mut bytes).unwrap();
        assert_eq!(bytes[LEN..], frame::header(frame::GOODBYE, 0));
        assert_eq!(told.recv_timeout(LONG), Ok(Ok(())));
    }

    #[test]
    fn it_gives_up_on_a_peer_that_takes_nothing() {
        let (_far, told) = linger(PERIOD);
        assert_eq!(told.recv_timeout(LONG), Ok(Err(ErrorKind::Cancelled.into())));
    }
}
