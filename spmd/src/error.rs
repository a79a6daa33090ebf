//! What can go wrong.

/// The result of a call to the runtime.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Ranks named here are ranks of the job.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is out of range. The call did nothing.
    #[error("bad argument: {0}")]
    BadArgument(String),
    /// The call is not allowed now, or here. It did nothing.
    #[error("misuse: {0}")]
    Misuse(&'static str),
    /// The job has finished.
    #[error("the job has finished")]
    Finished,
    /// The job was not set up with what the call needs, or has used it up.
    #[error("not available: {0}")]
    Resource(&'static str),
    /// The named barrier's ids did not agree. The phase is over, and the next one starts clean.
    #[error("the ids of the named barrier do not agree")]
    BarrierMismatch,
    /// The members of a team did not start the same collective. The team's later collectives fail
    /// too.
    #[error("the members of a team disagree on a collective's kind, root or length")]
    CollectiveMismatch,
    /// A reduction operation panicked on this rank. The team's later collectives fail too.
    #[error("a reduction operation panicked on rank {0}")]
    OperationPanicked(usize),
    /// A message does not fit the receive's buffer, or does not hold whole elements.
    #[error("a message of {sent} bytes does not fit {room} bytes of {unit}-byte elements")]
    Truncated {
        /// The message's length in bytes.
        sent: usize,
        /// The buffer's length in bytes.
        room: usize,
        /// The size of the buffer's elements.
        unit: usize,
    },
    /// A rank that the operation needs is dead, or cannot be reached. The other ranks can go on in
    /// a team without it: see [`Team::create_group`](crate::Team::create_group).
    #[error("rank {0} has failed")]
    RankFailed(usize),
    /// A rank finished the job without making the call that this one waits for.
    #[error("rank {0} finished the job without making the matching call")]
    RankLeft(usize),
    /// The launcher could not be used.
    #[error("launcher: {0}")]
    Launcher(String),
    /// The communication layer failed.
    #[error(transparent)]
    Transport(#[from] ucp::Error),
}

/// Returns [`Error::BadArgument`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::Error::BadArgument(format!($($reason)+)));
        }
    };
}
pub(crate) use require;
