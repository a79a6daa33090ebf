//! A settings file, with its sections, conditions and remarks, and the name of the log file that it gives.
#![no_main]

#[path = "../../ucs/src/settings/log_path.rs"]
mod log_path;

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};
use ucs::{ErrorKind, Settings};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = File::from(memfd_create("ucx.conf", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    match Settings::gather(Some(Path::new(&path)), Some("OMPI")) {
        Ok(settings) => {
            let template = settings.get("UCX_LOG_FILE").unwrap();
            assert!(log_path::fill(template) == template || template.contains('%'));
        }
        Err(error) => assert!(error.kind() == ErrorKind::InvalidSetting && error.cause().contains(&path), "{error}"),
    }
});
