//! What a runtime that embeds UCP relies on: connections, failures, cancelling, back-pressure and counters.

mod active;
mod batch;
mod budget;
mod cancel;
mod close;
mod counters;
mod datatype;
mod failure;
mod listener;
mod matching;
mod scale;
pub mod sides;
mod stream;

pub const SUITES: &[&[crate::harness::Suite]] = &[
    listener::SUITES,
    close::SUITES,
    failure::SUITES,
    matching::SUITES,
    cancel::SUITES,
    stream::SUITES,
    active::SUITES,
    datatype::SUITES,
    batch::SUITES,
    budget::SUITES,
    counters::SUITES,
    scale::SUITES,
];
