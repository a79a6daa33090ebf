//! The calls that a short message makes, with their shortcuts.
//!
//! Each tries its commonest case first, in a function that makes no call and takes no lock. What that declines goes to
//! an `in_full` function, out of line, which behaves the same.

mod free;
mod progress;
mod receive;
mod send;

/// The longest messages that fit one slot of a ring with their tags, and a pair of slots. Only hints: the ring checks.
const IN_SLOT: usize = 48;
pub(super) const IN_PAIR: usize = 112;
