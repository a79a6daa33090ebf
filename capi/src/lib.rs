//! UCX's C interface, `libucp.so.0`, on rucx. It translates, and holds no protocol.
//!
//! The crate has no Rust API: `scripts/build-capi` makes the shared library, and `docs/c-abi.md` is its manual.
//!
//! Every exported function has the contract that UCX's `ucp.h` gives it, which the `SAFETY` notes
//! call *the C contract*: handles are live, pointers lead where the header says, and buffers stay
//! until their operation has completed.

#[allow(dead_code)] // Fields that exist only to place the others.
mod abi;
#[allow(unsafe_code)]
mod am;
#[allow(unsafe_code)]
mod atomic;
#[allow(unsafe_code)]
mod config;
#[allow(unsafe_code)]
mod context;
#[allow(unsafe_code)]
mod convert;
#[allow(unsafe_code)]
mod datatype;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod endpoint;
#[allow(unsafe_code)]
mod listener;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod operation;
#[allow(unsafe_code)]
mod options;
mod polling;
#[allow(unsafe_code)]
mod request;
#[allow(unsafe_code)]
mod rma;
mod status;
#[allow(unsafe_code)]
mod stream;
#[allow(unsafe_code)]
mod tag;
#[allow(unsafe_code)]
mod wakeup;
#[allow(unsafe_code)]
mod worker;
