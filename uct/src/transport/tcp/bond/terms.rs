//! A bond's settings.

use std::time::Duration;

use ucs::{Result, Settings, random};

use crate::greeting::Opening;
use crate::limits;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    /// Names the bond, and admits further paths.
    pub(super) key: [u64; 2],
    /// Whether it waits for a new path when it has none.
    pub(super) fails_over: bool,
    /// The caller has RDMA devices for it.
    pub(super) has_devices: bool,
    /// A path that is silent for this long is lost.
    pub(super) stall: Duration,
    /// How long it may have no path.
    pub(super) timeout: Duration,
    /// The most paths that carry messages, and one-sided operations.
    pub(super) widths: [usize; 2],
    /// The most bytes that are sent and not consumed. Both sides have the same.
    pub(super) window: u64,
    /// The longest slice, while there are several paths.
    pub(super) slice: u64,
    /// In a simulation nothing is left to the send timer, which runs on the real clock.
    pub(super) is_simulated: bool,
}

impl Terms {
    /// Those of a new bond.
    pub fn propose(settings: &Settings, fails_over: bool, has_devices: bool) -> Result<Self> {
        let stall = if fails_over { *settings.failover_stall() } else { *settings.tcp_timeout() };
        Ok(Self::accept(settings, Opening { key: [random()?, random()?], stall, fails_over, has_devices }))
    }

    /// Those of a caller's bond.
    pub fn accept(settings: &Settings, Opening { key, stall, fails_over, has_devices }: Opening) -> Self {
        let timeout = *settings.tcp_timeout();
        Self {
            key,
            fails_over,
            has_devices,
            stall: stall.clamp(Duration::from_millis(100), timeout),
            timeout,
            widths: [*settings.message_rails(), *settings.rma_rails()].map(|rails| rails.min(limits::RAILS)),
            window: limits::KEPT_BYTES as u64,
            slice: 64 << 10,
            is_simulated: false,
        }
    }

    /// The same with tiny sizes, so that short programs meet every limit.
    pub fn simulated(self) -> Self {
        Self { window: 8 << 10, slice: 200, is_simulated: true, ..self }
    }

    pub fn opening(&self) -> Opening {
        Opening { key: self.key, stall: self.stall, fails_over: self.fails_over, has_devices: self.has_devices }
    }

    /// What a further path shows to the caller, or else to the callee. The two may be in one process.
    pub fn key_at(&self, is_caller: bool) -> [u64; 2] {
        if is_caller { [self.key[1], self.key[0]] } else { self.key }
    }

    pub(super) fn tick(&self) -> Duration {
        self.stall / 8
    }

    /// Frames of this length, if they come in a row, are gathered for one write.
    pub(super) fn long_frame(&self) -> u64 {
        2 * self.slice
    }

    /// That begins after so many of their bytes. Sooner, it would only keep the receiver of one transfer waiting.
    pub(super) fn gather_after(&self) -> u64 {
        16 * self.slice
    }

    /// They are written once so much waits. Each write ends in a short packet, and has the receiver answer.
    pub(super) fn burst(&self) -> u64 {
        11 * self.slice
    }

    /// The receiver says so when it has consumed this much more.
    pub(super) fn report_after(&self) -> u64 {
        self.window / 4
    }
}
