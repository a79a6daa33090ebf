//! [`Interface`]: progress, and sleeping.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use ucs::{Result, error};

use super::backlog::Backlog;
use super::operations::Operations;
use crate::sys;
use crate::transport::Run;
use crate::types::{Endpoint, Event};

/// One transport's attachment to a memory domain. It is `Send`, and takes no lock.
///
/// It dereferences to [`Operations`], which has everything but progress and sleeping. Dropping it
/// never blocks, and closes its endpoints in good order.
pub struct Interface {
    operations: Operations<[(); 0]>,
    /// Events that a service thread found, for the owner's next call of progress.
    backlog: Backlog,
}

impl Interface {
    pub(super) fn new(operations: Operations<[(); 0]>) -> Self {
        Self { operations, backlog: Backlog::default() }
    }

    #[inline]
    pub(super) fn parts(&mut self) -> (&mut Operations, &mut Backlog) {
        (&mut self.operations, &mut self.backlog)
    }

    /// Receives, retries stalled sends and transmits, without blocking. It gives each event to `handler`,
    /// and returns how many things it did. The work of one call is bounded, and may end with the answer to a send.
    /// While puts and gets keep arriving, it serves them for up to [`SERVING_TIME`](crate::limits::SERVING_TIME).
    #[inline(always)]
    pub fn progress(&mut self, mut handler: impl FnMut(&mut Operations, Event<'_>)) -> usize {
        let (operations, backlog) = self.parts();
        match operations.try_short_round(backlog.len(), &mut handler) {
            Some(count) => count,
            None => self.round(handler, true),
        }
    }

    #[inline]
    pub(crate) fn progress_in_full(&mut self, handler: impl FnMut(&mut Operations, Event<'_>)) -> usize {
        self.round(handler, false)
    }

    /// A whole round. An arming outlasts it if it `keeps_arming`, and otherwise ends.
    #[inline(never)]
    fn round(&mut self, mut handler: impl FnMut(&mut Operations, Event<'_>), keeps_arming: bool) -> usize {
        if self.has_arming() {
            return self.round_after_arming(handler, keeps_arming);
        }
        let (operations, backlog) = self.parts();
        let stored = if backlog.is_empty() { 0 } else { deliver_backlog(operations, backlog, &mut handler) };
        stored + operations.run(&mut handler)
    }

    #[cold]
    #[inline(never)]
    fn round_after_arming(&mut self, handler: impl FnMut(&mut Operations, Event<'_>), keeps_arming: bool) -> usize {
        if !keeps_arming {
            self.end_arming();
        }
        let arming = self.suspend_arming();
        let count = self.round(handler, false);
        self.resume_arming(arming);
        count
    }

    #[inline(always)]
    pub(crate) fn progress_in_runs<S>(
        &mut self,
        state: &mut S,
        mut reader: impl FnMut(&mut S, Endpoint, Run<'_>),
        mut handler: impl FnMut(&mut S, &mut Operations, Event<'_>),
    ) -> usize {
        let mut count = 0;
        if self.backlog.is_empty() {
            let is_quiet;
            (count, is_quiet) = self.read_runs(
                #[inline(always)]
                |endpoint, run| reader(state, endpoint, run),
            );
            if is_quiet {
                return count;
            }
        }
        count
            + self.progress_in_full(
                #[inline(always)]
                move |operations, event| handler(state, operations, event),
            )
    }

    /// Prepares to sleep. If it returns true, [`descriptor`](Self::descriptor) becomes readable as soon as
    /// progress has something to do, or a send that would block may go. If false, that is so already.
    ///
    /// That holds whatever calls come between this one and the sleep, and for what they start.
    pub fn arm(&mut self) -> Result<bool> {
        self.descriptor()?;
        let (operations, backlog) = self.parts();
        Ok(operations.arm(backlog.is_empty()))
    }

    #[inline(always)]
    pub(crate) fn is_idle(&mut self) -> bool {
        let (operations, backlog) = self.parts();
        operations.is_idle(backlog.len())
    }

    pub(crate) fn is_ready(&mut self) -> bool {
        self.has_work()
    }

    /// The descriptor to poll for reading after [`arm`](Self::arm). Never read it. It may be readable for no reason.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.wakeup_descriptor().ok_or_else(|| error!(Unsupported, "sleeping needs wakeup(true) on the builder"))
    }

    /// Arms, and sleeps until there may be something to do or the time is up.
    pub fn sleep(&mut self, timeout: Option<Duration>) -> Result<()> {
        if self.arm()? {
            sys::wait_readable([self.descriptor()?], timeout);
            self.end_arming();
        }
        Ok(())
    }
}

#[inline(never)]
fn deliver_backlog(
    operations: &mut Operations,
    backlog: &mut Backlog,
    handler: &mut dyn FnMut(&mut Operations, Event<'_>),
) -> usize {
    let count = backlog.len();
    while let Some(stored) = backlog.pop() {
        handler(operations, stored.event());
    }
    count
}

impl Deref for Interface {
    type Target = Operations;

    #[inline]
    fn deref(&self) -> &Operations {
        &self.operations
    }
}

impl DerefMut for Interface {
    #[inline]
    fn deref_mut(&mut self) -> &mut Operations {
        &mut self.operations
    }
}

impl fmt::Debug for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
