//! The `tracing` subscriber of the tools and the C library.

use std::ffi::CStr;
use std::fs::File;
use std::sync::OnceLock;
use std::{env, io, mem, ptr};

use rustix::thread::{CpuSet, sched_getaffinity};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Registry, fmt, reload};

/// Set if the process's subscriber is ours.
static LEVEL: OnceLock<reload::Handle<LevelFilter, Registry>> = OnceLock::new();

/// Does nothing if the process has a subscriber. `destination` is the value of `UCX_LOG_FILE`.
pub(super) fn start(level: LevelFilter, destination: &str) {
    // A name with the time in it would otherwise make a file at each call.
    if LEVEL.get().is_some() {
        return;
    }
    let (writer, failure) = match open(destination) {
        Ok(writer) => (writer, None),
        Err(error) => (BoxMakeWriter::new(io::stderr), Some(error)),
    };
    let (filter, handle) = reload::Layer::new(level);
    let subscriber = Registry::default().with(filter).with(fmt::layer().with_ansi(false).with_writer(writer));
    if tracing::subscriber::set_global_default(subscriber).is_ok() {
        _ = LEVEL.set(handle);
        if let Some(error) = failure {
            tracing::error!("UCX_LOG_FILE={destination:?} cannot be opened, so this goes to stderr: {error}");
        }
    }
}

pub(super) fn set_level(level: LevelFilter) {
    _ = LEVEL.get().map(|handle| handle.reload(level));
}

fn open(destination: &str) -> io::Result<BoxMakeWriter> {
    Ok(match destination {
        "" | "stderr" => BoxMakeWriter::new(io::stderr),
        "stdout" => BoxMakeWriter::new(io::stdout),
        _ => {
            let path = fill(destination.strip_prefix("file:").unwrap_or(destination));
            // Appending, so that the ranks of a job can share a file.
            BoxMakeWriter::new(File::options().append(true).create(true).open(path)?)
        }
    })
}

fn fill(template: &str) -> String {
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
