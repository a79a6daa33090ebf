//! UCX's C interface, `libucp.so.0`, on rucx. It translates, and holds no protocol.
//!
//! The crate has no Rust API: `scripts/build-capi` makes the shared library, and `docs/c-abi.md` is its manual.
//!
//! | Module | Holds | Imports |
//! |---|---|---|
//! | `api`, `config` | The exported functions, a file for each section of `ucp.h`. Every shortcut is in `api::fast` | All below |
//! | `worker` | The lock, and whatever uses several parts or runs a client's callback | All below |
//! | `state` | The parts behind C's handles. Each owns its fields, and none knows the worker's type | All below |
//! | `abi`, `convert`, `status`, `status_text` | C's layouts, strings and errors | |
//!
//! Every exported function has the contract that UCX's `ucp.h` gives it, which the `SAFETY` notes
//! call *the C contract*: handles are live, pointers lead where the header says, and buffers stay
//! until their operation has completed.

#[allow(dead_code)] // Fields that exist only to place the others.
mod abi;
#[allow(unsafe_code)]
mod api;
#[allow(unsafe_code)]
mod config;
#[allow(unsafe_code)]
mod convert;
#[allow(unsafe_code)]
mod state;
mod status;
mod status_text;
#[allow(unsafe_code)]
mod worker;
