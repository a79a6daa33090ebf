//! The tokens of watched requests, and of raw operations, that have finished.

use crate::fifo::Fifo;
use crate::ids::RequestId;

/// A raw receive whose whole message has been copied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Filled {
    /// What it was posted with.
    pub token: u64,
    /// The message's tag.
    pub tag: u64,
    /// The message's length.
    pub len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    Watched(u64),
    Filled(Filled),
    /// A raw operation that has needed a request, which has its outcome.
    Adopted(u64, RequestId),
}

pub type Tokens = Fifo<Finish>;
