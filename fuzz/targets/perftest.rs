//! perftest's batch files, and what its peer says on the control connection. The first byte tells which.
#![no_main]

#[path = "../../perftest/src/catalog.rs"]
#[allow(dead_code)]
mod catalog;
#[path = "../../perftest/src/control.rs"]
#[allow(dead_code)]
mod control;
#[path = "../../perftest/src/options.rs"]
#[allow(dead_code)]
mod options;
#[path = "../../perftest/src/params.rs"]
#[allow(dead_code)]
mod params;
#[path = "../../perftest/src/plan.rs"]
#[allow(dead_code)]
mod plan;

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use clap::Parser;
use control::{Control, Message};
use options::Options;
use params::Params;
use rustix::fs::{MemfdFlags, memfd_create};

fn check(params: Params) {
    if let Ok(job) = params.check() {
        for layout in [job.send_layout, job.receive_layout] {
            assert_eq!(job.pieces(layout).iter().map(|piece| piece.len()).sum::<usize>(), job.size);
        }
    }
}

fn batch(bytes: &[u8]) {
    let mut file = File::from(memfd_create("batch", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    let words = ["rucx-perftest", "-l", "-b", &format!("/proc/self/fd/{}", file.as_raw_fd())].map(str::to_owned);
    if let Ok(plan) = plan::Plan::new(&Options::parse_from(&words), &words) {
        plan.entries().for_each(|entry| check(entry.expect("each line has been parsed once").params));
    }
}

fn peer(bytes: &[u8]) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(bytes).unwrap();
    theirs.shutdown(std::net::Shutdown::Write).unwrap();
    let Ok(control) = Control::over(ours.into(), "client") else { return };
    while let Ok(message) = control.receive() {
        if let Message::Run(params) = message {
            check(*params);
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| if bytes.starts_with(b"r") { peer(bytes) } else { batch(bytes) });
