//! What a runtime that embeds UCP relies on: connections, failures, cancelling, back-pressure and counters.

mod active;
mod batch;
mod budget;
mod cancel;
mod close;
mod counters;
mod datatype;
mod failure;
mod footprint;
mod listener;
mod matching;
mod put_back;
mod recovery;
mod refusal;
mod scale;
mod send_first;
mod server;
pub mod sides;
mod stream;

pub const SUITES: &[&[crate::harness::Suite]] = &[
    listener::SUITES,
    close::SUITES,
    failure::SUITES,
    recovery::SUITES,
    matching::SUITES,
    cancel::SUITES,
    put_back::SUITES,
    refusal::SUITES,
    stream::SUITES,
    active::SUITES,
    datatype::SUITES,
    batch::SUITES,
    budget::SUITES,
    send_first::SUITES,
    server::SUITES,
    counters::SUITES,
    scale::SUITES,
    footprint::SUITES,
];
