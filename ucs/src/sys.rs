//! Small system services that more than one layer needs.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::{Error, Result};

/// A number that cannot be guessed. It is never zero, which can so stand for "nobody".
pub fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|error| Error::system("reading random numbers", error))?;
    Ok(u64::from_ne_bytes(bytes).max(1))
}

/// Waits until one of `descriptors` is readable, a signal arrives or the time is up.
pub fn wait_readable<const N: usize>(descriptors: [BorrowedFd<'_>; N], timeout: Option<Duration>) {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    _ = poll(&mut descriptors.each_ref().map(|fd| PollFd::new(fd, PollFlags::IN)), timeout.as_ref());
}

/// A descriptor that is readable from when it is rung until it is silenced.
#[derive(Debug)]
pub struct Bell(OwnedFd);

impl Bell {
    /// A silent one.
    pub fn new() -> Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        bell.map(Self).map_err(|error| Error::system("creating an event descriptor", error))
    }

    /// Makes it readable.
    pub fn ring(&self) {
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Undoes all ringing so far.
    pub fn silence(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
