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
//! [`SharedWorker`] adds threads and futures.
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
pub mod limits;
mod matching;
mod protocol;
mod request;
mod shared;
mod stats;
mod storage;
mod wire;
mod worker;

pub use buffer::{Buffer, Datatype};
pub use context::Context;
#[doc(hidden)]
pub use engine::Number;
pub use engine::{
    AmMessage, Batch, ConnectionRequest, Delivery, Endpoint, EndpointInfo, Envelope, Listener, Message, Operations,
    Selector,
};
pub use protocol::{Memory, Protocol, ProtocolTable};
pub use request::{Cancel, Outcome, Request};
#[cfg(feature = "tokio")]
pub use shared::Stream;
pub use shared::{Pending, ProgressThread, Role, SharedWorker, WorkerGuard};
pub use stats::{Stats, Traffic, TransportStats};
pub use ucs::{Error, ErrorKind, Result, Settings, View, ViewMut};
pub use uct::{
    Access, Address, Atomic, AtomicOp, Attributes, Destination, Device, Region, RemoteKey, Span, Transport, Word,
};
pub use worker::{Signal, WaitMode, Worker, WorkerBuilder};

/// Compiles the guide's code.
#[cfg(all(doctest, feature = "tokio"))]
#[doc = include_str!("../../docs/embedding.md")]
struct Guide;
