//! The text of each `ucs_status_t`. `thin/ucs.rs` includes this file too.

use std::ffi::CStr;

pub(crate) fn status_text(status: i8) -> &'static CStr {
    match status {
        1 => c"Still in progress",
        0 => c"Success",
        -1 => c"No message is waiting",
        -2 => c"Out of resources for now",
        -3 => c"Input or output failed",
        -4 => c"Out of memory",
        -5 => c"Invalid parameter",
        -6 => c"The peer is unreachable",
        -7 => c"Invalid address",
        -8 => c"Not implemented",
        -9 => c"Message truncated",
        -10 => c"No progress was made",
        -11 => c"The buffer is too small",
        -12 => c"No such element",
        -13 => c"Some connections failed",
        -14 => c"No such device",
        -15 => c"Busy",
        -16 => c"Request canceled",
        -17 => c"Shared memory failed",
        -18 => c"Already exists",
        -19 => c"Out of range",
        -20 => c"Timed out",
        -21 => c"A limit was exceeded",
        -22 => c"Unsupported operation",
        -23 => c"The peer rejected the operation",
        -24 => c"The endpoint is not connected",
        -25 => c"The peer reset the connection",
        -80 => c"The endpoint timed out",
        _ => c"Unknown status",
    }
}
