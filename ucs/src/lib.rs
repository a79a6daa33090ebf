//! Services under rucx: what the transports and protocols share.
//!
//! | Item | Job |
//! |---|---|
//! | [`Pool`] | Aligned blocks of one size, reused without a lock |
//! | [`Completion`] | Counts operations, keeps the first error, calls back at zero |
//! | [`AsyncContext`] | Descriptor events and timers, served by a thread or by polling |
//! | [`Error`] | A kind to match on, and the cause in words |
//! | [`Settings`] | `UCX_*` and `RUCX_*` settings, from the environment, from files or from code |
//! | [`Ticks`] | A clock that is cheap enough to read for every message |
//! | [`View`], [`ViewMut`] | Bytes that a peer may change at any time |

mod async_context;
#[allow(unsafe_code)]
mod clock;
mod completion;
#[allow(unsafe_code)]
mod copy;
mod error;
#[allow(unsafe_code)]
#[doc(hidden)]
pub mod fork;
#[allow(unsafe_code)]
mod pool;
#[allow(unsafe_code)]
mod processor;
mod range;
pub mod settings;
mod sys;
#[allow(unsafe_code)]
mod thread;
#[allow(unsafe_code)]
mod view;

pub use async_context::{AsyncContext, HandlerId, Interest};
pub use clock::Ticks;
pub use completion::Completion;
pub use error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use pool::release_pages;
pub use pool::{Block, Pool};
#[doc(hidden)]
pub use processor::{PAST_CACHES, Processor};
#[doc(hidden)]
pub use range::offset_and_len;
pub use settings::Settings;
#[doc(hidden)]
pub use sys::{Bell, random, wait_readable};
#[doc(hidden)]
pub use thread::{lock, spawn_thread};
pub use view::{View, ViewMut};
