//! The transport layer of rucx: active messages, put, get and atomics, alike on every transport.
//!
//! A [`MemoryDomain`] holds [`Region`]s that peers may reach. An [`Interface`] is one transport's
//! attachment to it, and an [`Endpoint`] is a two-way connection to another interface. Calls on
//! [`Operations`] never block: each finishes at once, reports its end later as an [`Event`] of
//! [`Interface::progress`], or fails with `WouldBlock` having done nothing.
//!
//! ```
//! use uct::{Access, Atomic, Interface, MemoryDomain, Settings, Status, Token, Transport};
//!
//! let domain = MemoryDomain::new(Settings::default())?;
//! let target = Interface::builder(&domain, Transport::Shm).open()?;
//! let counter = domain.allocate(8, Access::all())?;
//!
//! // Another process would get these bytes from the target, by any means.
//! let (address, key) = (target.address().to_bytes(), counter.pack_key());
//!
//! let mut initiator = Interface::builder(&domain, Transport::Shm).open()?;
//! let endpoint = initiator.connect(&uct::Address::from_bytes(&address)?, &[])?;
//! let key = initiator.unpack_key(endpoint, &key)?;
//! initiator.atomic_post(endpoint, Atomic::add(5u64), &key, 0, None)?;
//! assert_eq!(initiator.atomic_fetch(endpoint, Atomic::swap(0u64), &key, 0, Token(1))?, Status::Done(5));
//! # Ok::<(), uct::Error>(())
//! ```

mod acceptor;
mod address;
mod attributes;
mod fields;
mod greeting;
mod inbox;
mod interface;
pub mod limits;
mod memory;
#[doc(hidden)]
#[allow(unsafe_code)]
pub mod raw;
#[allow(unsafe_code)]
mod sys;
mod transport;
mod tuner;
mod types;

pub use address::Address;
pub use attributes::{Attributes, Capabilities, Cost, Device, DeviceCounters, Limits, Rail, RailState, Transport};
pub use interface::{Interface, InterfaceBuilder, Operations, Served, ServedGuard};
pub use memory::{Access, Atomic, AtomicOp, MemoryDomain, Region, RemoteKey, Span, Word};
pub use transport::tcp::{ConnectionRequest, Destination, Listener};
pub use types::{Endpoint, Event, Reply, Status, Token};
pub use ucs::{Error, ErrorKind, Result, Settings, View, ViewMut};
