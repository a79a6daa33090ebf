//! `libucm.so.0`: the memory-event calls that Open MPI imports.
//!
//! They exist to keep a registration cache in step with `munmap`. rucx caches no registrations,
//! so it needs no events, hooks nothing, and can miss none.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

/// Announces that the caller will report these events itself.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_set_external_event(_events: c_int) {}

/// Reports an unmapped range.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_vm_munmap(_address: *mut c_void, _length: usize) {}

/// Asks whether unmapping memory is safe with the library's own hooks.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_test_events(_events: c_int) -> i8 {
    0
}

/// Asks whether unmapping memory is safe with the caller's hooks.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_test_external_events(_events: c_int) -> i8 {
    0
}
