//! The `tracing` subscriber of the tools and the C library.

use std::fs::File;
use std::io;
use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Registry, fmt, reload};

use super::log_path::fill;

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
