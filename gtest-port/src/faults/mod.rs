//! Faults that deployments meet: containers, limits, strangers, dying peers, and a host process with its own habits.
//!
//! Counts and sizes are small unless `--full` is given.

mod addresses;
mod attach;
mod containers;
#[allow(unsafe_code)]
mod data;
mod death;
mod delivery;
mod descriptors;
#[allow(unsafe_code)]
mod exec;
mod fork;
#[allow(unsafe_code)]
mod guest;
mod handshakes;
#[allow(unsafe_code)]
pub mod host;
mod identity;
mod limits;
mod listeners;
mod outage;
mod rails;
mod recall;
mod regions;
mod revocation;
mod stopped;
mod traffic;

pub const SUITES: &[&[crate::harness::Suite]] = &[
    containers::SUITES,
    descriptors::SUITES,
    addresses::SUITES,
    listeners::SUITES,
    handshakes::SUITES,
    outage::SUITES,
    rails::SUITES,
    death::SUITES,
    delivery::SUITES,
    data::SUITES,
    guest::SUITES,
    fork::SUITES,
    exec::SUITES,
    limits::SUITES,
    regions::SUITES,
    attach::SUITES,
    recall::SUITES,
    revocation::SUITES,
    stopped::SUITES,
    identity::SUITES,
];
