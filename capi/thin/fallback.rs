//! `librucx-fallback.so.0`: gives the loader our libucs, libuct or libucm once it has found no other.
//!
//! `LD_LIBRARY_PATH` cannot say "last", since it comes before a program's RUNPATH and the system's libraries.
//! So this is an auditor (`man rtld-audit`), which sees each path that the loader tries. It audits no calls.
// An auditor that used libc would get a second copy of it, which breaks valgrind.
#![cfg_attr(panic = "abort", no_std)]
#![no_builtins]
#![allow(unsafe_code)]

use core::ffi::c_uint;

/// The path is in one of the loader's default folders.
const LA_SER_DEFAULT: c_uint = 0x40;
const PATH_MAX: usize = 4096;
/// The size of each library's name, with its NUL.
const NAME_SIZE: usize = b"libucp.so.0\0".len();

/// The path of the preloaded libucp, in which each search replaces the name. The loader's lock guards both.
static mut PATH: [u8; PATH_MAX] = [0; PATH_MAX];
/// Where the name begins, or zero until libucp is loaded.
static mut NAME_AT: usize = 0;

/// The first fields of the loader's `link_map`.
#[repr(C)]
pub struct LinkMap {
    offset: usize,
    path: *const u8,
}

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

/// What follows `prefix` in a C string, if that begins with it.
///
/// # Safety
/// `text` is a C string, and `prefix` has no NUL before its end.
unsafe fn after(text: *const u8, prefix: &[u8]) -> Option<*const u8> {
    // SAFETY: the comparison stops at the first difference, so at the NUL at the latest.
    unsafe { prefix.iter().enumerate().all(|(index, &byte)| *text.add(index) == byte).then(|| text.add(prefix.len())) }
}

/// The version of the auditing interface in use.
#[unsafe(no_mangle)]
pub extern "C" fn la_version(_newest: c_uint) -> c_uint {
    1
}

/// Notes where the first libucp lies. The preloaded one comes before any that the program names.
///
/// # Safety
/// Only the loader may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn la_objopen(map: &LinkMap, _namespace: isize, _cookie: *mut usize) -> c_uint {
    let mut index = 0;
    // SAFETY: the path is a C string, and the loader's lock is held. The name and a NUL fit after `index`.
    unsafe {
        while NAME_AT == 0 && index + NAME_SIZE < PATH_MAX && *map.path.add(index) != 0 {
            (&raw mut PATH).cast::<u8>().add(index).write(*map.path.add(index));
            if after(map.path.add(index), b"/libucp.so.0\0").is_some() {
                NAME_AT = index + 1;
            }
            index += 1;
        }
    }
    0
}

/// Gives the path that the loader is to try in place of `path`.
///
/// # Safety
/// Only the loader may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn la_objsearch(path: *const u8, _cookie: *mut usize, origin: c_uint) -> *const u8 {
    // SAFETY: the path is a C string, and the loader's lock is held until the result has been used.
    unsafe {
        // The search ends with one of these folders, by distribution. The loader's cache has come before.
        let Some(name) = after(path, b"/usr/lib/").or_else(|| after(path, b"/usr/lib64/")) else { return path };
        let is_ours =
            [b"libucs.so.0\0", b"libuct.so.0\0", b"libucm.so.0\0"].iter().any(|ours| after(name, *ours).is_some());
        if origin != LA_SER_DEFAULT || NAME_AT == 0 || !is_ours {
            return path;
        }
        let ours = (&raw mut PATH).cast::<u8>();
        (0..NAME_SIZE).for_each(|index| ours.add(NAME_AT + index).write(*name.add(index)));
        ours
    }
}
