//! The lock-free structures under the model checker, each compiled from its real source file.
//!
//! Within this program the names `std` and `ucs` stand for the program itself, which passes on all of those crates
//! but their locks and atomics. So the files need no `cfg` of their own. The ring's queue is checked beside its source,
//! and the barrier's board in `spmd/tests/board_model.rs`.

extern crate self as std;
extern crate self as ucs;
extern crate std as real_std;
extern crate ucs as real_ucs;

mod bell;
mod claims;
mod mail;
mod request_lock;
mod ring;
mod words;

pub use real_std::prelude;
use real_std::{fmt, io, mem, os, ptr, time};
use real_ucs::{Error, Result, ViewMut, error, fork};

use self::bell::Bell;
use self::ring::crate_root::*;

mod sync {
    pub use loom::sync::{Mutex, atomic};
    pub use real_std::sync::Arc;
}

fn lock<T>(mutex: &sync::Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

/// Runs `model` in every order that has at most three preemptions. A lost wake-up shows as a deadlock.
fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(3);
    checker.check(model);
}
