//! Lending pages to a socket through a pipe, so that the kernel neither allocates nor copies.

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;

use rustix::io::{Errno, Result};
use rustix::pipe::{self, PipeFlags, SpliceFlags};
use ucs::View;

pub(super) struct PagePipe {
    reader: OwnedFd,
    writer: OwnedFd,
    capacity: usize,
    held: usize,
}

impl PagePipe {
    /// Its capacity counts against a limit for all of the user's pipes. Past that it is smaller, and takes more calls.
    pub fn new(capacity: usize) -> Result<Self> {
        let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        _ = pipe::fcntl_setpipe_size(&writer, capacity);
        Ok(Self { capacity: pipe::fcntl_getpipe_size(&writer)?, reader, writer, held: 0 })
    }

    /// The bytes that it takes, if they begin at the start of a page.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn is_empty(&self) -> bool {
        self.held == 0
    }

    /// Takes the pages of as many bytes as fit, and counts those. The peer gets what they hold when it reads them.
    pub fn fill<const N: usize>(&mut self, parts: [View<'_>; N]) -> Result<usize> {
        let parts = parts.map(|part| libc::iovec { iov_base: part.as_ptr().cast_mut().cast(), iov_len: part.len() });
        // SAFETY: at a pipe's writing end the kernel only reads the ranges. It keeps their pages alive itself.
        let len = unsafe { libc::vmsplice(self.writer.as_raw_fd(), parts.as_ptr(), N, libc::SPLICE_F_NONBLOCK) };
        let error = |_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO);
        usize::try_from(len).map_err(error).inspect(|len| self.held += len)
    }

    /// Passes pages on to a socket that does not block, and counts the bytes that it took.
    /// With `has_more` the socket may wait for a further write to fill its last packet.
    pub fn drain(&mut self, socket: BorrowedFd<'_>, has_more: bool, sigpipe: &mut BlockedSigpipe) -> Result<usize> {
        let more = if has_more { SpliceFlags::MORE } else { SpliceFlags::empty() };
        let taken = pipe::splice(&self.reader, None, socket, None, self.held, SpliceFlags::NONBLOCK | more);
        // A write that breaks midway raises it too, and gives a count.
        sigpipe.may_be_raised |= taken != Ok(self.held) && taken != Err(Errno::AGAIN);
        taken.inspect(|count| self.held -= count)
    }
}

/// Keeps SIGPIPE from this thread, since `splice` has no flag for that.
pub(super) struct BlockedSigpipe {
    was_blocked: bool,
    /// The program has one of its own waiting, with which ours would merge.
    was_pending: bool,
    may_be_raised: bool,
}

fn only_sigpipe() -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the first call initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGPIPE);
        set.assume_init()
    }
}

impl BlockedSigpipe {
    pub fn new() -> Self {
        let mut set = only_sigpipe();
        // SAFETY: the calls read and write only these sets.
        unsafe {
            libc::pthread_sigmask(libc::SIG_BLOCK, &only_sigpipe(), &mut set);
            let was_blocked = libc::sigismember(&set, libc::SIGPIPE) == 1;
            let was_pending =
                was_blocked && libc::sigpending(&mut set) == 0 && libc::sigismember(&set, libc::SIGPIPE) == 1;
            Self { was_blocked, was_pending, may_be_raised: false }
        }
    }
}

impl Drop for BlockedSigpipe {
    fn drop(&mut self) {
        // SAFETY: the calls only read the set and the time.
        unsafe {
            if self.may_be_raised && !self.was_pending {
                libc::sigtimedwait(&only_sigpipe(), ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
            }
            if !self.was_blocked {
                libc::pthread_sigmask(libc::SIG_UNBLOCK, &only_sigpipe(), ptr::null_mut());
            }
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::net::Shutdown;
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    /// Whether SIGPIPE is in one of this thread's sets, as the kernel shows them.
    pub fn has_sigpipe(set: &str) -> bool {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let bits = status.lines().find_map(|line| line.strip_prefix(set)).unwrap();
        u64::from_str_radix(bits.trim(), 16).unwrap() >> (libc::SIGPIPE - 1) & 1 == 1
    }

    /// Whether it is blocked, and whether it is pending.
    fn sigpipe() -> [bool; 2] {
        ["SigBlk:", "SigPnd:"].map(has_sigpipe)
    }

    fn lend_to_a_closed_peer() {
        let ((socket, _), mut pipe) = (UnixStream::pair().unwrap(), PagePipe::new(4096).unwrap());
        socket.shutdown(Shutdown::Write).unwrap();
        let mut guard = BlockedSigpipe::new();
        assert_eq!(pipe.fill([b"bytes".into()]), Ok(5));
        assert_eq!((pipe.drain(socket.as_fd(), false, &mut guard), sigpipe()), (Err(Errno::PIPE), [true, true]));
    }

    #[test]
    fn a_broken_socket_leaves_the_threads_signals_as_they_were() {
        lend_to_a_closed_peer();
        assert_eq!(sigpipe(), [false, false]);

        let mut programs = BlockedSigpipe::new();
        lend_to_a_closed_peer();
        assert_eq!(sigpipe(), [true, false]);

        let (reader, writer) = pipe::pipe().unwrap();
        drop(reader);
        programs.may_be_raised = rustix::io::write(writer, b"the program's own").is_err();
        lend_to_a_closed_peer();
        assert_eq!(sigpipe(), [true, true]);
    }
}
