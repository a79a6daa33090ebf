//! The `%` letters in `UCX_LOG_FILE`.

use std::ffi::CStr;
use std::{env, mem, ptr};

use rustix::thread::{CpuSet, sched_getaffinity};

/// Replaces each letter that is known, and leaves the others.
pub(super) fn fill(template: &str) -> String {
    let mut parts = template.split('%');
    let mut path = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part.chars().next().and_then(substitute) {
            Some(text) => path.extend([&text, &part[1..]]),
            None => path.extend(["%", part]),
        }
    }
    path
}

fn substitute(letter: char) -> Option<String> {
    Some(match letter {
        'p' => std::process::id().to_string(),
        'h' => rustix::system::uname().nodename().to_string_lossy().split('.').next()?.to_owned(),
        'c' => {
            let allowed = sched_getaffinity(None).ok()?;
            format!("{:02}", (0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu))?)
        }
        't' => local_time()?,
        'u' => env::var("LOGNAME").or_else(|_| env::var("USER")).unwrap_or_default(),
        'e' => env::current_exe().ok()?.file_name()?.to_string_lossy().into_owned(),
        'i' => rustix::process::geteuid().as_raw().to_string(),
        _ => return None,
    })
}

fn local_time() -> Option<String> {
    let mut text = [0u8; 32];
    // SAFETY: a `tm` may be all zeros, each pointer is to a local, and `strftime` is told the size of `text`.
    unsafe {
        let mut parts: libc::tm = mem::zeroed();
        libc::localtime_r(&libc::time(ptr::null_mut()), &raw mut parts);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), c"%Y-%m-%d-%H-%M-%S".as_ptr(), &raw const parts);
    }
    Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into_owned())
}
