//! What things cost, in nanoseconds. The figures are typical of adapters, and not measured.

use super::buffers::FRAME;
use crate::Cost;

pub(super) const LATENCY: f64 = 1500.0;
const REQUEST: f64 = 100.0;
/// For each byte, on one side.
const COPY: f64 = 0.1;
/// To make a registration and to end it.
const REGISTRATION: Cost = Cost::new(15_000.0, 0.025);

/// A frame, whose bytes are copied on each side. `wire` is the time for a byte there.
pub(super) fn message(wire: f64) -> Cost {
    Cost::new(REQUEST, wire + 2.0 * COPY)
}

/// A read between two buffers that are registered for it.
pub(super) fn read(wire: f64) -> Cost {
    Cost::new(2.0 * REGISTRATION.fixed, wire + 2.0 * REGISTRATION.per_byte)
}

/// Whether to register `len` bytes for one operation costs less than to pass `moved` through bounce buffers.
pub(super) fn registering_pays(len: usize, moved: usize) -> bool {
    REGISTRATION.of(len) < moved as f64 * (COPY + REQUEST / FRAME as f64)
}

/// Below this length, halving the time on the wire saves less than a second request and completion cost.
pub(super) const SHORTEST_STRIPED: usize = 128 << 10;

/// Whether to stripe a put or a get on ports of this speed. Its link then stands still for a round trip or two.
pub(super) fn striping_in_order_pays(len: usize, gigabits: f64) -> bool {
    len >= SHORTEST_STRIPED && len as f64 * 8.0 / gigabits >= 10.0 * LATENCY
}
