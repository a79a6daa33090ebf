//! The version that each rank publishes before its address.

use crate::error::{Error, Result};

/// Changes whenever ranks of two builds could misunderstand each other.
pub(super) const VERSION: &str = "1";

/// Checks the version that `rank` has published.
pub(super) fn check(rank: usize, version: &str) -> Result<()> {
    if version == VERSION {
        return Ok(());
    }
    let reason = format!("rank {rank} runs version {version:?} of the runtime's protocol, and this rank {VERSION}");
    Err(Error::Launcher(reason))
}

/// What follows the version and the colon that begin the record of `rank`.
pub(super) fn strip(rank: usize, record: &[u8]) -> Result<&[u8]> {
    let mut parts = record.splitn(2, |&byte| byte == b':');
    check(rank, &String::from_utf8_lossy(parts.next().unwrap_or_default()))?;
    Ok(parts.next().unwrap_or_default())
}
