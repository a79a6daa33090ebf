//! The protocol layer of rucx: tagged messages, active messages, put, get, atomics and streams.
//!
//! A [`Context`] holds settings and memory. A [`Worker`] does the communication for one thread at a
//! time, choosing a transport for each [`Endpoint`] and a protocol for each message. Its calls are those
//! of [`Operations`], and a buffer goes into them in one of three ways:
//!
//! | Form | Example | The buffer |
//! |---|---|---|
//! | Finished on return | [`try_tag_send`](Operations::try_tag_send) | is borrowed; the call may fail with `WouldBlock` |
//! | Request | [`tag_send`](Operations::tag_send) | is owned, and comes back in the [`Outcome`], on error too |
//! | Blocking | [`tag_send_blocking`](Worker::tag_send_blocking) | is borrowed while the call makes progress |
//!
//! [`SharedWorker`] adds threads and futures. A [`GpuBuffer`] is a buffer in CUDA memory.
//!
//! ```
//! use ucp::{Context, Settings};
//!
//! let context = Context::new(Settings::from_env()?)?;
//! let (mut sender, mut receiver) = (context.worker().build()?, context.worker().build()?);
//!
//! let endpoint = sender.connect(&receiver.address())?;
//! sender.tag_send_blocking(endpoint, 7, b"hello")?;
//!
//! let request = receiver.tag_recv(7, vec![0; 64]);
//! let outcome = receiver.wait(request).into_result()?;
//! assert_eq!(&outcome.buffer.into_vec().unwrap()[..outcome.len], b"hello");
//! # Ok::<(), ucp::Error>(())
//! ```

#[allow(unsafe_code)]
mod buffer;
#[allow(unsafe_code)]
mod context;
mod engine;
mod fifo;
#[allow(unsafe_code)]
mod gpu;
mod ids;
mod inbox;
pub mod limits;
mod matching;
mod operations;
mod protocol;
#[doc(hidden)]
#[allow(unsafe_code)]
pub mod raw;
mod request;
mod shared;
mod spares;
mod stats;
mod storage;
mod table;
mod wire;
mod worker;

pub use buffer::{Buffer, Datatype};
pub use context::Context;
pub use engine::connection::dial::EndpointInfo;
pub use engine::connection::listener::{ConnectionRequest, Listener};
pub use engine::recv::{AmMessage, Envelope, Message, Selector};
pub use engine::rma::Batch;
pub use engine::send::Delivery;
pub use gpu::{GpuBuffer, GpuRegion};
pub use ids::Endpoint;
pub use inbox::Signal;
pub use operations::Operations;
pub use protocol::{Memory, Protocol, ProtocolTable};
pub use request::{Cancel, Outcome, Request};
#[cfg(feature = "tokio")]
pub use shared::Stream;
pub use shared::{AmReceiver, Pending, ProgressThread, Role, SharedListener, SharedWorker, WorkerGuard};
pub use stats::{Stats, Traffic, TransportStats};
pub use ucs::{Error, ErrorKind, Result, Settings, View, ViewMut};
pub use uct::{
    Access, Address, Atomic, AtomicOp, Attributes, Destination, Device, Rail, RailState, Region, RemoteKey, Span,
    Transport, Word,
};
pub use worker::{WaitMode, Worker, WorkerBuilder};

/// Compiles the guide's code.
#[cfg(all(doctest, feature = "tokio", feature = "bytes"))]
#[doc = include_str!("../../docs/embedding.md")]
struct Guide;
