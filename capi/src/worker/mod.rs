//! `ucp_worker_h`: its lock, and the steps from a posting call to its callback.
//!
//! Callbacks call back into the library, so none may run while a part is borrowed. The parts are reached only
//! through a [`Guard`], and whatever runs client code takes the guard itself by `&mut`.

pub(crate) mod complete;
mod lock;
#[deny(unsafe_code)]
mod mutex;
pub(crate) mod post;
pub(crate) mod progress;

pub(crate) use lock::{Guard, Parts, Worker, WorkerSettings};
