//! Limits of the protocol layer. Those of the transports are in [`uct::limits`].

/// The longest header of an active message. [`max_am_header`](crate::Operations::max_am_header) is lower on `sim`.
pub const AM_HEADER: usize = 8192;
/// The most private data that a connection request carries.
pub const PRIVATE_DATA: usize = 4096;
/// The longest message that is sent before its receive is posted, unless `UCX_RNDV_THRESH` says otherwise.
pub const EAGER: usize = 256 * 1024;
/// What a new connection may send as tagged messages before the receiver has granted it anything.
pub const FIRST_CREDIT: usize = 64 * 1024;
/// What each unexpected message counts against the budget, besides its bytes: its place in the queue and
/// in an index, when both have just doubled.
pub const RECORD: usize = 640;
/// What may be kept of one peer's active messages, once [`am_receiver`](crate::SharedWorker::am_receiver) has been called.
pub const AM_BUDGET: usize = 16 << 20;
/// Stream bytes that may be under way on one connection. Half as many again may wait unread, and any more
/// count against the budget.
pub const STREAM_WINDOW: usize = 1 << 20;
/// The most blocks of one batch on GPU regions, after adjacent ones have merged.
pub const GPU_BLOCKS: usize = 1 << 20;
/// How long the owner of GPU memory waits for a peer to unmap it.
pub const GPU_RECALL: std::time::Duration = std::time::Duration::from_secs(1);

/// The pinned host memory through which one worker stages the memory of one GPU.
pub(crate) const GPU_STAGING: usize = 8 << 20;
/// The puts or gets on GPU regions that are under way on one connection. Later ones wait in its queue.
pub(crate) const GPU_OPERATIONS: usize = 64;
/// The mappings of peers' GPU memory that a process keeps. Each takes a descriptor on both sides.
pub(crate) const GPU_MAPPINGS: usize = 256;
/// The freed memory that a worker keeps for early tagged messages of one frame, for active ones, and for longer ones: each.
pub(crate) const SPARE_BYTES: usize = 16 << 20;
