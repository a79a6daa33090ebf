//! Which way a single put or get takes to memory that cross-memory attach can reach.
//!
//! To a target that polls, messages are faster: there is no system call, and both cores copy. One that does not poll has
//! them recalled, and is then reached by attach. The exception is a long get of what our own cache still holds, so
//! those are timed both ways.

use ucs::Result;
use uct::RemoteKey;
use uct::raw::RawOperations;

use crate::engine::connection::Channel;

/// A block up to this long costs so little as a message that it is not worth a look at the clock, or a probe.
pub(super) const SHORT: usize = 8192;
/// A longer get is timed.
pub(super) const LONGEST_UNTIMED: usize = 64 * 1024;

/// Whether a block of `len` bytes, or what is left of it, is to be copied by attach.
pub(super) fn should_attach(
    channel: &Channel,
    interface: &mut uct::Operations,
    key: &RemoteKey,
    is_put: bool,
    len: usize,
) -> Result<bool> {
    let endpoint = channel.path().endpoint;
    if is_put && len > SHORT {
        interface.probe(endpoint, channel.unconfirmed_puts())?;
    }
    Ok(interface.attach().attaches(endpoint, key) && interface.attach().prefers_attach(endpoint, key))
}
