//! What a launcher says. The input is a launcher's PMI-1 answers to a rank, ranks' requests to `rucx-run`, the record
//! that a rank has published by PMIx, and the values of the variables by which a launcher is known.
#![no_main]

#[path = "../../spmd/src/launcher/environment.rs"]
mod environment;
#[path = "../../spmd/src/launcher/pmi/mod.rs"]
#[allow(dead_code)]
mod pmi;
#[path = "../../spmd/src/bin/rucx-run/server.rs"]
#[allow(dead_code)]
mod server;
#[path = "../../spmd/src/launcher/version.rs"]
mod version;
#[path = "../../spmd/src/launcher/pmi/wire.rs"]
#[allow(dead_code, clippy::duplicate_mod)]
mod wire;

use std::io::Write;
use std::os::unix::net::UnixStream;

use server::{Action, Server};

/// What `pmi` needs of its crate.
mod error {
    #[allow(dead_code)]
    #[derive(Debug)]
    pub enum Error {
        Launcher(String),
        Misuse(&'static str),
    }

    pub type Result<T> = std::result::Result<T, Error>;
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (ours, mut launcher) = UnixStream::pair().unwrap();
    launcher.write_all(bytes).unwrap();
    launcher.shutdown(std::net::Shutdown::Write).unwrap();
    // Nobody reads the requests, so a full socket has to be an error.
    ours.set_nonblocking(true).unwrap();
    _ = pmi::Client::handshake(ours, 0, 2).and_then(|mut client| client.exchange(&[1; 40]).and(client.finalize()));

    if let Ok(address) = version::strip(0, bytes) {
        assert!(bytes.starts_with(version::VERSION.as_bytes()) && bytes.ends_with(address));
    }
    let text = String::from_utf8_lossy(bytes);
    let variable = |name: &str| text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    _ = environment::require_single_task(|name| variable(name).map(str::to_owned));

    let mut server = Server::new(2);
    for (number, line) in text.lines().enumerate() {
        if let Ok(Action::Reply(reply)) = server.serve(number % 2, line) {
            assert_eq!(reply.find('\n'), Some(reply.len() - 1), "a reply is one line");
        }
    }
});
