//! `libucs.so.0` for a machine that has none: the few symbols that UCP's clients import from it.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};

#[path = "../src/status_text.rs"]
mod status_text;

/// Describes a `ucs_status_t`.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_status_string(status: i8) -> *const c_char {
    status_text::status_text(status).as_ptr()
}

/// The name of each `ucs_thread_mode_t`.
#[unsafe(no_mangle)]
pub static mut ucs_thread_mode_names: [*const c_char; 3] =
    [c"single".as_ptr(), c"serialized".as_ptr(), c"multi".as_ptr()];

/// Mercury asks for UCX's log this way. rucx writes its own, so the handler has nothing to get.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_log_push_handler(_handler: *const c_void) {}

/// Undoes [`ucs_log_push_handler`].
#[unsafe(no_mangle)]
pub extern "C" fn ucs_log_pop_handler() {}
