//! Handles to operations, and their outcomes.

#[allow(unsafe_code)]
mod handle;

use std::fmt;
use std::mem::ManuallyDrop;

use ucs::{Error, Result};

pub(crate) use self::handle::{HandlePool, RequestHandle};
use crate::ids::RequestId;
use crate::{Buffer, Endpoint};

/// How an operation ended.
#[derive(Debug)]
#[non_exhaustive]
#[must_use = "the operation may have failed"]
pub struct Outcome {
    /// Success, or the cause of failure. A receive that is `Truncated` has still filled its buffer.
    pub result: Result<()>,
    /// The buffer that the operation was given.
    pub buffer: Buffer,
    /// The bytes sent, put, got or read. For a receive, the message's true length.
    pub len: usize,
    /// A received message's tag.
    pub tag: u64,
    /// A received message's sender.
    pub source: Option<Endpoint>,
    /// The previous value, for a fetching atomic operation. For a `Truncated` receive, the bytes that the buffer took:
    /// less than its length only if a smaller receive had matched the message and was dropped.
    pub value: u64,
}

impl Outcome {
    #[inline(always)]
    pub(crate) fn new(result: Result<()>, buffer: Buffer, len: usize) -> Self {
        Self { result, buffer, len, tag: 0, source: None, value: 0 }
    }

    /// The outcome itself on success. On failure the buffer is dropped.
    #[inline(always)]
    pub fn into_result(self) -> Result<Self> {
        match self.result {
            Ok(()) => Ok(self),
            Err(error) => Err(error),
        }
    }
}

/// What came of [cancelling](crate::Operations::cancel).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cancel {
    /// The operation had no effect and never will. Its outcome is ready, with the error `Cancelled`;
    /// with GPU memory, as soon as the device has finished reading that.
    Cancelled,
    /// It had ended already. Its outcome is ready.
    Finished,
    /// Data is on the move, so it goes on to its end. A [deadline](crate::Operations::set_deadline) ends it all the same.
    TooLate,
}

/// An operation, which may have finished already. Its worker gives the [`Outcome`].
///
/// Dropping or forgetting one is harmless. A dropped send, put or get goes on. A dropped receive is
/// cancelled, and a message that it had matched goes back in its place for the next receive.
#[must_use = "only the outcome tells whether the operation succeeded"]
pub struct Request(ManuallyDrop<Stage>);

const _: () = assert!(size_of::<Request>() == 24);

impl Drop for Request {
    /// Most requests have been emptied by now, which takes one comparison to see.
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn drop_stage(_: Stage) {}

        if !matches!(*self.0, Stage::Taken) {
            drop_stage(std::mem::replace(&mut self.0, Stage::Taken));
        }
    }
}

/// No variant has more than two words, so that a request is cheap to move.
#[repr(u64)]
enum Stage {
    Taken,
    Pending(RequestHandle),
    /// All of the buffer was moved as it was posted.
    Done(Buffer),
    /// So was an atomic operation on `len` bytes.
    Applied {
        len: usize,
        value: u64,
    },
    Failed(Box<(Error, Buffer)>),
}

impl Request {
    #[inline(always)]
    fn new(stage: Stage) -> Self {
        Self(ManuallyDrop::new(stage))
    }

    #[inline(always)]
    pub(crate) fn done(buffer: Buffer) -> Self {
        Self::new(Stage::Done(buffer))
    }

    #[inline(always)]
    pub(crate) fn applied(len: usize, value: u64) -> Self {
        Self::new(Stage::Applied { len, value })
    }

    #[inline(always)]
    pub(crate) fn failed(error: Error, buffer: Buffer) -> Self {
        #[cold]
        fn boxed(error: Error, buffer: Buffer) -> Box<(Error, Buffer)> {
            Box::new((error, buffer))
        }
        Self::new(Stage::Failed(boxed(error, buffer)))
    }

    #[inline(always)]
    pub(crate) fn pending(handle: RequestHandle) -> Self {
        Self::new(Stage::Pending(handle))
    }

    /// The outcome of a request that finished as it was posted, which needs no worker.
    #[inline(always)]
    pub(crate) fn take_ready(&mut self) -> Option<Outcome> {
        match std::mem::replace(&mut *self.0, Stage::Taken) {
            Stage::Done(buffer) => {
                let len = buffer.len();
                Some(Outcome::new(Ok(()), buffer, len))
            }
            Stage::Applied { len, value } => Some(Outcome { value, ..Outcome::new(Ok(()), Buffer::empty(), len) }),
            Stage::Failed(failure) => Some(Outcome::new(Err(failure.0), failure.1, 0)),
            Stage::Pending(handle) => {
                self.0 = ManuallyDrop::new(Stage::Pending(handle));
                None
            }
            Stage::Taken => None,
        }
    }

    #[inline]
    pub(crate) fn handle(&self) -> Option<&RequestHandle> {
        self.0.handle()
    }

    pub(crate) fn into_handle(mut self) -> Option<RequestHandle> {
        if let Stage::Pending(handle) = std::mem::replace(&mut *self.0, Stage::Taken) { Some(handle) } else { None }
    }

    /// Gives its handle back to the pool that issued it.
    #[inline(always)]
    pub(crate) fn redeem(&mut self, pool: &mut HandlePool) -> Option<RequestId> {
        pool.redeem(&mut *self.0, Stage::handle, Stage::Taken)
    }
}

impl Stage {
    #[inline]
    fn handle(&self) -> Option<&RequestHandle> {
        if let Self::Pending(handle) = self { Some(handle) } else { None }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.0 {
            Stage::Done(_) | Stage::Applied { .. } => f.write_str("Request(done)"),
            Stage::Failed(failure) => write!(f, "Request({})", failure.0),
            Stage::Pending(handle) => write!(f, "Request({:#x})", handle.id().0),
            Stage::Taken => f.write_str("Request(taken)"),
        }
    }
}
