//! A worker's counters.

#[cfg(feature = "openmetrics")]
mod openmetrics;

use std::fmt;
use std::io::Write;

use uct::Transport;

use crate::Protocol;

/// A count of operations and of their payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Messages or operations.
    pub count: u64,
    /// Their bytes.
    pub bytes: u64,
}

impl Traffic {
    #[inline]
    pub(crate) fn add(&mut self, bytes: usize) {
        self.count += 1;
        self.bytes = self.bytes.wrapping_add(bytes as u64);
    }

    #[inline]
    pub(crate) fn merge(&mut self, more: Self) {
        self.count += more.count;
        self.bytes = self.bytes.wrapping_add(more.bytes);
    }
}

/// What went over one transport.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransportStats {
    /// Which transport.
    pub transport: Transport,
    pub(crate) sent: [Traffic; Protocol::ALL.len()],
    /// Tagged and active messages that arrived.
    pub received: Traffic,
    /// Puts.
    pub puts: Traffic,
    /// Gets.
    pub gets: Traffic,
    /// Atomic operations.
    pub atomics: Traffic,
    /// Frames of streams that were sent.
    pub streamed: Traffic,
}

impl TransportStats {
    pub(crate) fn new(transport: Transport) -> Self {
        let none = Traffic::default();
        Self {
            transport,
            sent: [none; Protocol::ALL.len()],
            received: none,
            puts: none,
            gets: none,
            atomics: none,
            streamed: none,
        }
    }

    /// Each counter, with its kind, and its protocol if it has one.
    fn rows(&self) -> impl Iterator<Item = (&'static str, &'static str, Traffic)> {
        let sent = Protocol::ALL.iter().map(|&protocol| ("sent", protocol.name(), self.sent(protocol)));
        let rest = [
            ("received", self.received),
            ("put", self.puts),
            ("get", self.gets),
            ("atomic", self.atomics),
            ("stream", self.streamed),
        ];
        sent.chain(rest.map(|(kind, traffic)| (kind, "", traffic)))
    }

    /// Tagged and active messages sent by a protocol. A rendezvous counts when it is known how its data went.
    pub fn sent(&self, protocol: Protocol) -> Traffic {
        self.sent[protocol as usize]
    }
}

/// A snapshot of a worker's counters. It prints as lines of text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// For each transport that the worker has.
    pub transports: Vec<TransportStats>,
    /// Open connections.
    pub connections: usize,
    /// Requests that are unfinished, or whose outcome has not been taken.
    pub requests: usize,
    /// Receives that wait for a message.
    pub posted_receives: usize,
    /// Operations that wait for room or credit.
    pub queued_sends: usize,
    /// Messages that wait for a receive, announced ones included.
    pub unexpected_messages: usize,
    /// What they count against `RUCX_UNEXPECTED_BUDGET`, with unread stream bytes beyond their windows. Announced ones
    /// count nothing.
    pub unexpected_bytes: usize,
    /// Active messages that were dropped because their id had no handler.
    pub unhandled_messages: u64,
    /// Operations whose GPU memory here went through pinned host memory, those served for peers included.
    pub gpu_staged: Traffic,
    /// Those for which it was copied to or from a peer's GPU at once, or by RDMA on the memory itself.
    pub gpu_direct: Traffic,
}

impl Stats {
    /// The counters of GPU memory, by the way that it went.
    fn gpu_rows(&self) -> [(&'static str, Traffic); 2] {
        [("staged", self.gpu_staged), ("direct", self.gpu_direct)]
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for stats in &self.transports {
            for (kind, protocol, traffic) in stats.rows() {
                let name = format!("{kind} {protocol}");
                if traffic.count > 0 {
                    writeln!(
                        f,
                        "{:<5} {name:<24} {:>12} operations {:>16} bytes",
                        stats.transport, traffic.count, traffic.bytes
                    )?;
                }
            }
        }
        for (way, Traffic { count, bytes }) in self.gpu_rows().into_iter().filter(|(_, traffic)| traffic.count > 0) {
            writeln!(f, "gpu   {way:<24} {count:>12} operations {bytes:>16} bytes")?;
        }
        writeln!(
            f,
            "connections {}, requests {}, posted receives {}, queued sends {}, unexpected {} ({} bytes), unhandled {}",
            self.connections,
            self.requests,
            self.posted_receives,
            self.queued_sends,
            self.unexpected_messages,
            self.unexpected_bytes,
            self.unhandled_messages,
        )
    }
}

/// Prints what a setting asked for, in one write, so that the reports of several processes do not mix.
pub(crate) fn print_report(text: fmt::Arguments<'_>) {
    _ = std::io::stderr().write_all(text.to_string().as_bytes());
}
