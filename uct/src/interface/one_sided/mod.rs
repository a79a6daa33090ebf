//! Put, get and atomics on memory that is not mapped: as messages, or as requests to a device.
//!
//! The target answers gets, fetching atomics and flushes in the order asked, so answers need no ids.
//! Puts and posted atomics get no answer; the next flush's answer covers them all.

mod absence;
mod initiator;
mod recall;
mod target;
mod wire;

pub(super) use self::initiator::{Initiator, Requests, misaligned};
pub(super) use self::target::{Answers, Outcome, Target};
