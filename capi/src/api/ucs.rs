//! The two functions of libucs that clients reach through libucp.
//!
//! UCXX names only `libucp.so.0`, and relies on UCX's to bring libucs along. Ours brings none, since that would take
//! the place of the program's own. So it exports the two itself, and passes each call on if a libucs is loaded.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io::Write;
use std::mem::transmute;
use std::sync::OnceLock;

use crate::abi::*;
use crate::convert::string;
use crate::status_text::status_text;

/// The address of a function in the libucs that is loaded, which then stays.
fn in_libucs(name: &CStr, known: &OnceLock<usize>) -> Option<*const c_void> {
    if known.get().is_none() {
        // SAFETY: both strings are C strings, and `RTLD_NOLOAD` runs no constructor.
        let address = unsafe {
            let library = libc::dlopen(c"libucs.so.0".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            libc::dlsym(if library.is_null() { libc::RTLD_NEXT } else { library }, name.as_ptr())
        };
        if !address.is_null() {
            _ = known.set(address.expose_provenance());
        }
    }
    known.get().map(|&address| std::ptr::with_exposed_provenance(address))
}

#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(status: Status) -> *const c_char {
    static THEIRS: OnceLock<usize> = OnceLock::new();
    match in_libucs(c"ucs_status_string", &THEIRS) {
        // SAFETY: it is this same function.
        Some(theirs) => unsafe { transmute::<*const c_void, extern "C" fn(Status) -> *const c_char>(theirs)(status) },
        None => status_text(status).as_ptr(),
    }
}

type LogDispatch = unsafe extern "C" fn(*const c_char, c_uint, *const c_char, c_int, Opaque, *const c_char, ...);

/// Stable Rust cannot define a variadic function. On Linux, x86-64 and AArch64 pass variadic arguments as they pass
/// named ones, so this names eight floating-point registers and 32 more words, and passes them all on.
macro_rules! log_dispatch {
    ($($float:ident)+; $($word:ident)+) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn ucs_log_dispatch(
            file: *const c_char, line: c_uint, function: *const c_char, level: c_int, component: Opaque,
            format: *const c_char, $($float: f64,)+ $($word: usize,)+
        ) {
            static THEIRS: OnceLock<usize> = OnceLock::new();
            // SAFETY: the C contract, by which the format reads only the arguments that were given.
            unsafe {
                if let Some(theirs) = in_libucs(c"ucs_log_dispatch", &THEIRS) {
                    let theirs = transmute::<*const c_void, LogDispatch>(theirs);
                    return theirs(file, line, function, level, component, format, $($float,)+ $($word,)+);
                }
                let mut text = [0; 2048];
                libc::snprintf(text.as_mut_ptr(), text.len(), format, $($float,)+ $($word,)+);
                // The caller has checked the level against its own.
                let (file, text) = (string(file).unwrap_or_default(), CStr::from_ptr(text.as_ptr()).to_string_lossy());
                _ = writeln!(std::io::stderr(), "{file}:{line}: {text}");
            }
        }
    };
}

log_dispatch!(
    f0 f1 f2 f3 f4 f5 f6 f7;
    w0 w1 w2 w3 w4 w5 w6 w7 w8 w9 w10 w11 w12 w13 w14 w15 w16 w17 w18 w19 w20 w21 w22 w23 w24 w25 w26 w27 w28 w29 w30 w31
);
