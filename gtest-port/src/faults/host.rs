//! Changes and measures what a process gets from its host: namespaces, networks, limits and privileges.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::process::{Command, Stdio};
use std::ptr::null;

use rustix::net::{self, AddressFamily, SocketType, sockopt};
use rustix::process::{Resource, Rlimit, Signal, geteuid, getrlimit, set_parent_process_death_signal, setrlimit};

use crate::embedding::sides::LOOPBACK;
use crate::harness::{Driven, Run};

#[track_caller]
pub fn check(result: libc::c_int) -> libc::c_int {
    assert!(result >= 0, "{}", io::Error::last_os_error());
    result
}

/// Moves this thread, and what it starts later, to new namespaces. Without the right to, the case is skipped.
pub fn unshare(run: &Run, kinds: libc::c_int) {
    // SAFETY: these namespaces change nothing about memory or descriptors.
    if unsafe { libc::unshare(kinds) } != 0 {
        run.skip(format_args!("making a namespace needs root: {}", io::Error::last_os_error()));
    }
}

/// Enters a network namespace that has only loopback.
pub fn own_network(run: &Run) {
    unshare(run, libc::CLONE_NEWNET);
    ip(run, "link set lo up");
}

/// Enters a mount namespace whose changes stay in it.
pub fn own_mounts(run: &Run) {
    unshare(run, libc::CLONE_NEWNS);
    // SAFETY: the path is a C string, and the rest may be null for this request.
    check(unsafe { libc::mount(null(), c"/".as_ptr(), null(), libc::MS_REC | libc::MS_PRIVATE, null()) });
}

/// Hides a directory under an empty one that holds 1 MiB. It comes after [`own_mounts`].
pub fn cover(path: &str) {
    let (path, kind) = (CString::new(path).unwrap(), c"tmpfs".as_ptr());
    // SAFETY: all four are C strings.
    check(unsafe { libc::mount(kind, path.as_ptr(), kind, 0, c"size=1m".as_ptr().cast()) });
}

fn feed(run: &Run, program: &str, flag: &str, script: &str) {
    let started = Command::new(program).args([flag, "-"]).stdin(Stdio::piped()).spawn();
    let mut child = started.unwrap_or_else(|error| run.skip(format_args!("it needs the program {program}: {error}")));
    writeln!(child.stdin.take().unwrap(), "{script}").unwrap();
    assert!(child.wait().unwrap().success(), "{program} refused {script}");
}

/// Runs `ip` commands, one a line. It comes after [`own_network`].
pub fn ip(run: &Run, script: &str) {
    feed(run, "ip", "-batch", script);
}

/// Replaces the firewall with one rule for inbound packets. It comes after [`own_network`].
pub fn firewall(run: &Run, rule: &str) {
    let chain = format!("chain inbound {{ type filter hook input priority 0; {rule}\n}}");
    feed(run, "nft", "-f", &format!("flush ruleset\ntable inet test {{\n{chain}\n}}"));
}

/// Gives a device an address, and brings it up.
pub fn configure(run: &Run, device: &str, address: &str) {
    ip(run, &format!("address add {address} dev {device}\nlink set {device} up"));
}

/// Waits for a device's carrier, which comes a moment after both of its ends are up.
pub fn await_carrier(device: &str) {
    ().until("a device's carrier", |()| {
        let shown = Command::new("ip").args(["link", "show", "dev", device]).output().unwrap();
        String::from_utf8_lossy(&shown.stdout).contains("state UP")
    });
}

/// Adds a device that is up and leads nowhere.
pub fn add_stub(run: &Run, device: &str, address: &str) {
    ip(run, &format!("link add name {device} type veth peer name {device}-end\nlink set {device}-end up"));
    configure(run, device, address);
    await_carrier(device);
}

/// Joins this namespace to that of another process. Both ends are called `eth0`.
pub fn add_cable(run: &Run, to: u32) {
    ip(run, &format!("link add name eth0 type veth peer name eth0 netns {to}"));
}

/// Forks. The child has only this thread.
pub fn fork() -> Option<libc::pid_t> {
    // SAFETY: callers leave the child by `_exit` or `exec`, or have no other thread.
    Some(check(unsafe { libc::fork() })).filter(|&child| child != 0)
}

/// Ends a forked child at once.
pub fn leave(code: i32) -> ! {
    // SAFETY: it does not return.
    unsafe { libc::_exit(code) }
}

/// Waits for a forked child, which must end with success.
#[track_caller]
pub fn reap(child: libc::pid_t, driven: &mut impl Driven) {
    let mut status = 0;
    // SAFETY: the call writes one `int`.
    driven.until("a forked child to end", |_| check(unsafe { libc::waitpid(child, &mut status, libc::WNOHANG) }) != 0);
    assert_eq!(status, 0, "the forked child failed");
}

/// Makes this process end with its parent. A fork, and a change of user, undo that.
pub fn follow_parent() {
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
}

/// Gives up root, if this process has it, for a user that owns nothing.
pub fn become_user(id: libc::uid_t) {
    if geteuid().is_root() {
        // SAFETY: the call takes only numbers.
        check(unsafe { libc::setresuid(id, id, id) });
        follow_parent();
    }
}

/// Sets a soft limit.
pub fn limit(resource: Resource, value: u64) {
    setrlimit(resource, Rlimit { current: Some(value), ..getrlimit(resource) }).unwrap();
}

/// Sets the limit on descriptors, or skips the case if the hard limit is lower.
pub fn allow_descriptors(run: &Run, needed: usize) {
    if getrlimit(Resource::Nofile).maximum.is_some_and(|maximum| maximum < needed as u64) {
        run.skip(format_args!("it needs {needed} descriptors, and the hard limit (ulimit -Hn) is lower"));
    }
    limit(Resource::Nofile, needed as u64);
}

fn status_bytes(key: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    value.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

/// The bytes of this process that are in memory.
pub fn resident() -> usize {
    status_bytes("VmRSS:")
}

/// Those of them that are neither code nor shared.
pub fn private_resident() -> usize {
    status_bytes("RssAnon:")
}

/// Makes allocations fail once the process has `more` bytes than now.
pub fn cap_memory(more: usize) {
    limit(Resource::Data, (status_bytes("VmData:") + more) as u64);
}

/// Where this process listens for TCP.
pub fn listening() -> Vec<SocketAddr> {
    let numbers = std::fs::read_dir("/proc/self/fd").unwrap();
    let address = |entry: io::Result<std::fs::DirEntry>| {
        // SAFETY: it is only asked questions, which do no harm if it has been closed.
        let socket = unsafe { BorrowedFd::borrow_raw(entry.ok()?.file_name().to_str()?.parse().ok()?) };
        sockopt::socket_acceptconn(socket).ok().filter(|&listens| listens)?;
        net::getsockname(socket).ok()?.try_into().ok()
    };
    numbers.filter_map(address).collect()
}

/// A loopback port that the system gives to nobody else while the socket lives, and at which one can still listen.
pub fn reserve_port() -> (OwnedFd, SocketAddr) {
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, net::SocketFlags::CLOEXEC, None).unwrap();
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    net::bind(&socket, &LOOPBACK).unwrap();
    let address = net::getsockname(&socket).unwrap().try_into().unwrap();
    (socket, address)
}

/// Collects what a peer process prints.
pub struct Capture(File);

impl Capture {
    pub fn new() -> Self {
        Self(rustix::fs::memfd_create("output", rustix::fs::MemfdFlags::CLOEXEC).unwrap().into())
    }

    pub fn stream(&self) -> Stdio {
        self.0.try_clone().unwrap().into()
    }

    pub fn text(&self) -> String {
        let mut bytes = vec![0; 1 << 16];
        let len = rustix::io::pread(&self.0, &mut bytes[..], 0).unwrap();
        String::from_utf8_lossy(&bytes[..len]).into_owned()
    }
}
