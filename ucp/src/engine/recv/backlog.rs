//! Holding senders back while the user works through unexpected messages.
//!
//! A user who probes, receives and makes progress by turns would get a whole run of frames for each message taken. The queue
//! would grow to its budget, and so out of the caches, where a full ring holds its sender back for nothing. So while such
//! a queue is being taken from, a channel adds no more to it than has been taken. Once that stops, all is read again.
//!
//! A long message is copied twice if it comes before its receive. So its first frame ends a channel's turn, unless a receive waits.

use crate::ids::ChannelId;
use crate::table::PerId;

/// So many unexpected messages are a backlog, if no receive waits.
pub const LEAST: usize = 32;
/// A frame of more bytes takes longer to copy than a round of progress does.
pub const LONG_FRAME: usize = 2048;
/// Beside more, each channel adds one message to a round. That lets the queue shrink, also with several senders.
const LONG: usize = 8 * LEAST;

/// Each method takes the count of the messages that have ever left the queue.
#[derive(Default)]
pub struct Backlog {
    /// That count, when each channel was last read beside a backlog.
    at_last_read: PerId<ChannelId, u64>,
    at_last_look: u64,
}

impl Backlog {
    /// How many messages a channel may add to those `queued`, or `None` if there is no limit.
    #[inline]
    pub fn quota(&mut self, channel: ChannelId, queued: usize, taken: u64) -> Option<u64> {
        self.at_last_look = taken;
        let since = taken - std::mem::replace(self.at_last_read.at(channel), taken);
        (since > 0).then_some(if queued > LONG { 1 } else { since })
    }

    /// Whether a message has been taken since either method was last called.
    #[inline]
    pub fn is_shrinking(&mut self, taken: u64) -> bool {
        std::mem::replace(&mut self.at_last_look, taken) != taken
    }
}
