//! `librucx-fallback.so.0`: gives the loader our libucs, libuct or libucm once it has found no other.
//!
//! `LD_LIBRARY_PATH` cannot say "last", since it comes before a program's RUNPATH and the system's libraries.
//! So this is an auditor (`man rtld-audit`), which sees each path that the loader tries. It audits no calls.
// It is loaded into every program under `with-rucx`, so it needs nothing but libc.
#![cfg_attr(panic = "abort", no_std)]
#![allow(unsafe_code)]

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};
use core::mem::MaybeUninit;

const NAMES: [&[u8]; 3] = [b"libucs.so.0", b"libuct.so.0", b"libucm.so.0"];
/// The loader's search ends with one of these, by distribution.
const LAST_FOLDERS: [&[u8]; 2] = [b"/usr/lib/", b"/usr/lib64/"];
/// The path is in one of the loader's default folders.
const LA_SER_DEFAULT: c_uint = 0x40;
const PATH_MAX: usize = 4096;

#[repr(C)]
struct DlInfo {
    file: *const c_char,
    rest: [*const c_void; 3],
}

#[link(name = "c")]
unsafe extern "C" {
    fn access(path: *const c_char, mode: c_int) -> c_int;
    fn dladdr(address: *const c_void, info: *mut DlInfo) -> c_int;
}

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}

/// The version of the auditing interface in use.
#[unsafe(no_mangle)]
pub extern "C" fn la_version(_newest: c_uint) -> c_uint {
    1
}

/// Gives the path that the loader is to try in place of `path`.
///
/// # Safety
/// `path` is a C string, and the loader's lock is held until the result has been used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn la_objsearch(path: *const c_char, _cookie: *mut usize, origin: c_uint) -> *const c_char {
    static mut OURS: [u8; PATH_MAX] = [0; PATH_MAX];
    // SAFETY: the caller's promise, which also keeps other threads from `OURS`. `dladdr` fills `info` if it succeeds.
    unsafe {
        let tried = CStr::from_ptr(path).to_bytes();
        let name = LAST_FOLDERS.iter().find_map(|folder| tried.strip_prefix(*folder));
        let Some(name) = name.filter(|name| origin == LA_SER_DEFAULT && NAMES.contains(name)) else { return path };
        let mut info = MaybeUninit::uninit();
        if access(path, 0) == 0 || dladdr(la_version as *const c_void, info.as_mut_ptr()) == 0 {
            return path;
        }
        let this = CStr::from_ptr(info.assume_init().file).to_bytes();
        let folder = this.iter().take(this.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1));
        let ours = (&raw mut OURS).cast::<u8>();
        // The last byte stays zero.
        for (index, &byte) in folder.chain(name).chain(&[0]).take(PATH_MAX - 1).enumerate() {
            ours.add(index).write(byte);
        }
        ours.cast()
    }
}
