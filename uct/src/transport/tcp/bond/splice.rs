//! Gives a socket the pages of a long slice, through a pipe, in place of a copy.
//!
//! A bond must copy what it sends, to be able to send it again. If the kernel refers to that copy, a byte is copied no more
//! often than on a plain link. The bond leaves it as it is until the peer has consumed it, and so has no more need of it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use rustix::io::Errno;
use rustix::net::{self, SendFlags};
use ucs::{View, lock};

use crate::transport::tcp::pipe::{BlockedSigpipe, PagePipe};

/// Only a burst gains. For one frame the further calls, and a page for each fragment, cost what the copy does.
const SHORTEST: usize = 512 << 10;
/// A pipe takes a whole burst. That counts against a limit for each user, so an interface has only one.
const PIPE_BYTES: usize = 1 << 20;

pub(super) struct Splice {
    pipe: PagePipe,
    _counted: Arc<()>,
}

/// An interface's pipe. A socket keeps it only while it has not taken all that the pipe holds.
#[derive(Default)]
pub(super) struct Splicer {
    empty: Mutex<Option<Splice>>,
    /// The pipe has a clone, wherever it is.
    count: Arc<()>,
}

impl Splicer {
    fn take(&self) -> Option<Splice> {
        let mut empty = lock(&self.empty);
        if Arc::strong_count(&self.count) == 1 {
            return Some(Splice { pipe: PagePipe::new(PIPE_BYTES).ok()?, _counted: self.count.clone() });
        }
        empty.take()
    }

    /// Closes the pipe, unless a socket has it.
    pub fn shrink(&self) {
        lock(&self.empty).take();
    }

    /// Writes `head` and then `bytes` to a socket that does not block, and counts what it takes. The next call must go on
    /// from there, with the same `kept`. `None` means that nothing was taken, and that an ordinary write is to be made: the
    /// bytes are few, the pipe is not free, or a call has failed.
    pub fn send(
        &self,
        kept: &mut Option<Splice>,
        socket: BorrowedFd<'_>,
        head: &[u8],
        bytes: [&[u8]; 2],
    ) -> Option<io::Result<usize>> {
        if kept.is_none() && bytes[0].len() + bytes[1].len() < SHORTEST {
            return None;
        }
        let mut splice = kept.take().or_else(|| self.take())?;
        let sent = splice.send(socket, head, bytes);
        match sent {
            _ if splice.pipe.is_empty() => *lock(&self.empty) = Some(splice),
            Ok(_) | Err(Errno::AGAIN) => *kept = Some(splice),
            Err(_) => {}
        }
        matches!(sent, Ok(_) | Err(Errno::AGAIN)).then(|| sent.map_err(Into::into))
    }
}

impl Splice {
    fn send(&mut self, socket: BorrowedFd<'_>, head: &[u8], bytes: [&[u8]; 2]) -> Result<usize, Errno> {
        // A record whose header is refused may be given up, so until that has begun the pipe stays empty.
        if !head.is_empty() {
            return net::send(socket, head, SendFlags::NOSIGNAL | SendFlags::DONTWAIT | SendFlags::MORE);
        }
        if self.pipe.is_empty() {
            // If the bytes change, the peer gets other bytes, and drops them.
            self.pipe.fill(bytes.map(View::from))?;
        }
        self.pipe.drain(socket, false, &mut BlockedSigpipe::new())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::transport::tcp::pipe::tests::has_sigpipe;

    fn sockets() -> (UnixStream, UnixStream) {
        let (near, far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).and(far.set_nonblocking(true)).unwrap();
        (near, far)
    }

    #[test]
    fn a_full_socket_keeps_its_pipe_and_goes_on_where_it_stopped() {
        let (splicer, data) = (Splicer::default(), Vec::from_iter((0..8 << 20).map(|at| (at % 251) as u8)));
        let mut writers = [(); 2].map(|()| (sockets(), None, 0));
        let write = |((near, _), kept, at): &mut ((UnixStream, _), _, usize)| {
            let sent = splicer.send(kept, near.as_fd(), &[], [&data[*at..], &[]]);
            sent.map(|sent| sent.map(|count| *at += count).is_ok())
        };
        let ends =
            writers.each_mut().map(|writer| std::iter::repeat_with(|| write(writer)).find(|&sent| sent != Some(true)));
        assert_eq!(ends, [Some(Some(false)), Some(None)]);
        let mut arrived = Vec::new();
        while write(&mut writers[0]).is_some() {
            _ = writers[0].0.1.read_to_end(&mut arrived);
        }
        assert!(arrived.len() > data.len() - SHORTEST && data.starts_with(&arrived));
        assert_eq!(write(&mut writers[1]), Some(true), "the pipe has not come back");
    }

    #[test]
    fn a_broken_socket_leaves_the_signals_as_they_were() {
        let (near, _) = sockets();
        let write =
            |near: &UnixStream| Splicer::default().send(&mut None, near.as_fd(), &[], [&vec![0; SHORTEST], &[]]);
        assert!(write(&near).is_none() && !has_sigpipe("SigBlk:"));
        // The library's threads block all signals, so there one would stay to be seen.
        let on_thread = move || {
            assert!(write(&near).is_none() && !has_sigpipe("SigPnd:") && has_sigpipe("SigBlk:"));
            _ = rustix::io::write(&near, b"the program's own");
            assert!(write(&near).is_none() && has_sigpipe("SigPnd:"));
        };
        ucs::spawn_thread("test", on_thread).unwrap().join().unwrap();
    }
}
