//! The exported functions. Each reads its arguments, and calls the worker or the engine.

mod am;
mod atomic;
mod context;
mod datatype;
mod device;
mod endpoint;
mod fast;
mod listener;
mod memory;
mod request;
mod rma;
mod stream;
mod tag;
mod ucs;
mod wakeup;
mod worker;
