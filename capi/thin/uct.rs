//! `libuct.so.0`: a UCT with no components, so that a client that probes for one moves on.
//!
//! UCT's C API is inline functions over fixed layouts, which rucx does not share.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};

/// Lists no components.
///
/// # Safety
/// Both pointers must be writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_query_components(list: *mut *mut c_void, count: *mut c_uint) -> i8 {
    // SAFETY: the caller's promise.
    unsafe {
        list.write(std::ptr::null_mut());
        count.write(0);
    }
    0
}

/// Releases the empty list.
#[unsafe(no_mangle)]
pub extern "C" fn uct_release_component_list(_list: *mut c_void) {}
