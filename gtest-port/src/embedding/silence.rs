//! `RUCX_TCP_TIMEOUT`, in a network namespace of the case's own whose only link goes down.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use ucp::{Delivery, ErrorKind, Selector};

use super::sides::*;
use crate::harness::{Driven, Run, assert_error, suites};

suites! {
    ucp_keepalive_test {
        #[on(TCP)] silent_host_fails_and_busy_one_does_not,
    }
}

const TIMEOUT: Duration = Duration::from_secs(1);

/// A network namespace that this thread, and those it starts later, are in.
struct Namespace(std::os::unix::net::UnixDatagram);

impl Namespace {
    fn enter(run: &Run) -> Self {
        // SAFETY: a new network namespace changes nothing about memory or descriptors.
        if unsafe { libc::unshare(libc::CLONE_NEWNET) } != 0 {
            run.skip(format_args!("making a network namespace needs root: {}", std::io::Error::last_os_error()));
        }
        Self(std::os::unix::net::UnixDatagram::unbound().unwrap())
    }

    fn set_loopback(&self, up: bool) {
        let mut ifr_name = [0; libc::IFNAMSIZ];
        ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as libc::c_char));
        let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: if up { libc::IFF_UP as _ } else { 0 } };
        // SAFETY: this request reads one `ifreq`, which lives until it returns.
        let result =
            unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SIOCSIFFLAGS as _, &libc::ifreq { ifr_name, ifr_ifru }) };
        assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
    }
}

/// Three connections: one idle, one whose peer has stopped reading, and one that sends into the silence.
fn silent_host_fails_and_busy_one_does_not(run: &Run) {
    let namespace = Namespace::enter(run);
    namespace.set_loopback(true);
    let run = run.with("RUCX_TCP_TIMEOUT", &format!("{}s", TIMEOUT.as_secs()));
    let mut pairs = [Sides::new(&run), Sides::new(&run), Sides::at_listener(&run)];
    let [idle, full, sending] = &mut pairs;
    let waiting = idle.near.tag_recv(Selector::ANY.sent_by(idle.forth), vec![0; 8]);
    full.far.set_am_handler(1, |_, _| {});
    let fill = |full: &mut Sides| full.near.am_send_with(full.forth, 1, &[], vec![0; 64 << 20], Delivery::Eager);
    let unread = fill(full);
    let mut workers = [idle, full, sending].map(|sides| &mut sides.near);
    let start = Instant::now();
    ().until("more than the timeout to pass", |()| {
        for near in &mut workers {
            near.progress();
            assert_eq!(near.next_ended(), None, "a peer that makes no calls is not dead");
        }
        start.elapsed() > TIMEOUT * 2
    });
    assert!(!pairs[1].near.is_finished(&unread), "the socket never filled");
    pairs[1].finish([unread]);
    pairs[2].assert_works();
    // Filled anew, because the kernel probes a closed window ever less often.
    let stuck = fill(&mut pairs[1]);
    pairs[1].near.settle();

    namespace.set_loopback(false);
    let (cut, lost) = (Instant::now(), pairs[2].send(1, LARGE));
    for (sides, request) in pairs.iter_mut().zip([waiting, stuck, lost]) {
        assert_error(alone(&mut sides.near, request).result, ErrorKind::PeerFailed, "RUCX_TCP_TIMEOUT");
    }
    // Far below the default timeout, and the kernel's own.
    assert!(cut.elapsed() < 20 * TIMEOUT, "it took {:?}", cut.elapsed());
}
