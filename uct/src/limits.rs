//! Limits that hold on every transport. Those that differ are in [`Attributes`](crate::Attributes).

use std::time::Duration;

/// Active-message ids are below this.
pub const AM_IDS: u8 = 128;
/// The longest introduction that a connection can carry.
pub const INTRODUCTION: usize = 8192;
/// The longest address, in bytes.
pub const ADDRESS: usize = 1024;
/// The longest greeting of a peer that connects or answers, in bytes.
pub const GREETING: usize = 1024;
/// The longest packed key, in bytes.
pub const KEY: usize = 1024;
/// Network addresses on which one TCP interface listens.
pub const TCP_ADDRESSES: usize = 16;
/// Rails of one transport that one connection knows of.
pub const RAILS: usize = 16;
/// What a connection with failover, or with several rails, has sent and its peer has not consumed.
pub const KEPT_BYTES: usize = 4 << 20;
/// Unfinished handshakes at one listening socket, and never more than a quarter of `ulimit -n`. Further callers
/// wait in the kernel's queue.
pub const HANDSHAKES: usize = 1024;
/// How long a TCP handshake may take while other callers wait for its place; its caller then dials again. Otherwise
/// `RUCX_TCP_TIMEOUT` bounds it.
pub const CROWDED_HANDSHAKE: Duration = Duration::from_secs(2);
/// Gets, fetching atomics and flushes that one endpoint has waiting for the target's answer.
pub const AWAITED_REPLIES: usize = 512;
/// The bytes of those answers, past which no more are asked for.
pub const AWAITED_BYTES: usize = 1 << 20;
/// The most bytes that one system call puts or gets by cross-memory attach, and so that a revocation waits for.
pub const ATTACHED_CALL: usize = 1 << 20;
/// How long one call of progress goes on serving puts and gets while they keep arriving.
pub const SERVING_TIME: Duration = Duration::from_millis(5);
/// The bytes of events that a [served](crate::Served) interface keeps for its owner before it stops receiving.
pub const SERVED_BACKLOG: usize = 16 << 20;
/// Callers that wait at one listener for its owner's decision. A further one is rejected.
pub const WAITING_CALLERS: usize = 4096;

/// The bytes of a frame that a put needs besides its data.
pub(crate) const RMA_OVERHEAD: usize = 24;
