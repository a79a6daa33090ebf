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
