//! Errors as C sees them, and the wall that panics stop at.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use ucp::{Error, ErrorKind};

use crate::abi::*;

/// A negative status. Its cause has been logged, since C has no room for one.
// As wide as a pointer, so that a `Result<Opaque>` is returned in two registers.
#[derive(Clone, Copy)]
pub(crate) struct Failure(isize);

impl Failure {
    #[inline]
    pub(crate) fn new(status: Status) -> Self {
        Self(status.into())
    }

    #[inline]
    pub(crate) fn status(self) -> Status {
        self.0 as Status
    }
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

#[cold]
pub(crate) fn invalid(cause: impl Display) -> Failure {
    tracing::error!("invalid parameter: {cause}");
    Failure::new(UCS_ERR_INVALID_PARAM)
}

#[cold]
pub(crate) fn unsupported(what: impl Display) -> Failure {
    tracing::warn!("rucx does not support {what}");
    Failure::new(UCS_ERR_UNSUPPORTED)
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        use ErrorKind::*;
        match error.kind() {
            // Correct programs meet these, and the status says it all.
            WouldBlock | Truncated | Cancelled | PeerClosed | PeerFailed | Rejected => tracing::debug!("{error}"),
            _ => tracing::error!("{error}"),
        }
        Self::new(match error.kind() {
            WouldBlock => UCS_ERR_NO_RESOURCE,
            InvalidArgument | InvalidSetting | InvalidKey | Misaligned | AccessDenied => UCS_ERR_INVALID_PARAM,
            InvalidAddress => UCS_ERR_INVALID_ADDR,
            OutOfBounds => UCS_ERR_OUT_OF_RANGE,
            TooLarge => UCS_ERR_EXCEEDS_LIMIT,
            Truncated => UCS_ERR_MESSAGE_TRUNCATED,
            Unsupported => UCS_ERR_UNSUPPORTED,
            Unreachable if error.errno() == Some(libc::ECONNREFUSED) => UCS_ERR_NOT_CONNECTED,
            Unreachable => UCS_ERR_UNREACHABLE,
            Rejected => UCS_ERR_REJECTED,
            PeerClosed | PeerFailed => UCS_ERR_CONNECTION_RESET,
            Cancelled => UCS_ERR_CANCELED,
            TimedOut => UCS_ERR_ENDPOINT_TIMEOUT,
            Exhausted => UCS_ERR_NO_MEMORY,
            AddressInUse => UCS_ERR_BUSY,
            _ => UCS_ERR_IO_ERROR,
        })
    }
}

#[inline]
pub(crate) fn status_of(result: ucp::Result<()>) -> Status {
    result.map_or_else(|error| Failure::from(error).status(), |()| UCS_OK)
}

/// `UCS_STATUS_PTR`.
#[inline]
pub(crate) fn status_pointer(status: Status) -> Opaque {
    ptr::without_provenance_mut(isize::from(status).cast_unsigned())
}

/// `UCS_PTR_STATUS`.
#[inline]
pub(crate) fn pointer_status(pointer: Opaque) -> Status {
    match pointer.addr().cast_signed() {
        status @ -100..=0 => status as Status,
        _ => UCS_INPROGRESS,
    }
}

/// Runs the body of an exported function. The panic hook has printed the cause of a panic.
#[inline(always)]
pub(crate) fn guarded<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Failure::new(UCS_ERR_IO_ERROR)))
}

/// [`guarded`], for a function that returns `ucs_status_t`.
#[inline(always)]
pub(crate) fn to_status(body: impl FnOnce() -> Result<()>) -> Status {
    guarded(body).map_or_else(|failure| failure.status(), |()| UCS_OK)
}

/// [`guarded`], for a function that returns `ucs_status_ptr_t`.
#[inline(always)]
pub(crate) fn to_pointer(body: impl FnOnce() -> Result<Opaque>) -> Opaque {
    guarded(body).unwrap_or_else(|failure| status_pointer(failure.status()))
}

/// [`guarded`], for a function that has no way to report a failure.
#[inline(always)]
pub(crate) fn or_default<T: Default>(body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_default()
}
