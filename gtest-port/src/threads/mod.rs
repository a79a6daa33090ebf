//! Suites of UCP's sleeping, threads and futures. No wait here has a timer, so a lost wake-up hangs its case.

mod abandon;
mod arming;
pub mod fixture;
mod futures;
mod progress;
mod runtime;
mod service;
mod shared;
mod wakeup;

use crate::harness::Suite;

pub const SUITES: &[&[Suite]] = &[
    wakeup::SUITES,
    arming::SUITES,
    shared::SUITES,
    progress::SUITES,
    futures::SUITES,
    abandon::SUITES,
    runtime::SUITES,
    service::SUITES,
];
