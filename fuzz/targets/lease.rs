//! The answer of a process that is asked to share its GPU memory.
#![no_main]

#[path = "../../ucp/src/gpu/lease.rs"]
#[allow(dead_code)]
mod lease;

/// What `lease` needs of its crate.
mod driver {
    #[derive(Default)]
    pub struct Shared {
        pub bytes: Vec<u8>,
        pub descriptors: Vec<std::os::fd::OwnedFd>,
    }
}

use lease::Grant;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (ours, theirs) =
        net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    net::send(&theirs, bytes, SendFlags::empty()).unwrap();
    let grant = Grant::receive(&ours).expect("a packet has come");
    if !matches!(grant, Grant::Refused(_)) {
        let mut again = vec![0; bytes.len()];
        grant.send(&ours).unwrap();
        let (len, _) = net::recv(&theirs, &mut again, RecvFlags::DONTWAIT).unwrap();
        assert!(len > 8 && bytes.starts_with(&again[..len]), "what is granted is what was said");
    }
});
