//! `rucx-gtest`: conformance suites, each written once and run on every transport.

mod embedding;
mod faults;
mod gpu;
mod harness;
mod protocol;
mod threads;
mod transport;

/// Every suite, by layer and then by file.
const SUITES: &[&[&[harness::Suite]]] =
    &[transport::SUITES, protocol::SUITES, embedding::SUITES, threads::SUITES, faults::SUITES, gpu::SUITES];

fn main() -> std::process::ExitCode {
    harness::main(SUITES.iter().copied().flatten().copied().flatten())
}
