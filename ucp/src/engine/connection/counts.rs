//! What a channel has carried. The short paths count here, where they need no look-up of their transport.

use crate::{Protocol, Traffic, TransportStats};

#[derive(Default)]
pub struct Counts {
    /// The longest payload that counts as short.
    short: usize,
    /// The messages that short paths have sent: short ones, and others. Each took one frame.
    sent: [Traffic; 2],
    /// All other frames, but those of one-sided operations.
    frames: u64,
    received: Traffic,
}

impl Counts {
    pub(super) fn set_short(&mut self, short: usize) {
        self.short = short;
    }

    /// Counts a message and its one frame, with `len` bytes of header and data.
    #[inline(always)]
    pub fn add_whole(&mut self, len: usize, data: usize) {
        self.sent[usize::from(len > self.short)].add(data);
    }

    #[inline]
    pub fn add_frames(&mut self, count: usize) {
        self.frames += count as u64;
    }

    #[inline]
    pub fn frames_sent(&self) -> u64 {
        self.frames + self.sent[0].count + self.sent[1].count
    }

    /// Tagged and active messages that have arrived.
    #[inline]
    pub fn received(&mut self) -> &mut Traffic {
        &mut self.received
    }

    /// Adds its messages to the counters of its channel's transport.
    pub(super) fn add_to(&self, stats: &mut TransportStats) {
        for (protocol, sent) in [Protocol::Short, Protocol::Copied].into_iter().zip(self.sent) {
            stats.sent[protocol as usize].merge(sent);
        }
        stats.received.merge(self.received);
    }
}
