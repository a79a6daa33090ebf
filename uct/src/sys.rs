//! System calls that rustix lacks, and small wrappers of those it has.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryMessage, RecvFlags, SendAncillaryMessage, SendFlags};
use ucs::{Error, View, ViewMut, error};
pub use ucs::{random, wait_readable};

/// The same for all processes under one running kernel, or zero if that is hidden. A mere hint: every connection
/// is proved by its greeting.
pub fn host_id() -> u64 {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    u64::from_str_radix(&boot.chars().filter(char::is_ascii_hexdigit).take(16).collect::<String>(), 16).unwrap_or(0)
}

/// Tells this host's network namespaces apart.
pub fn network_id() -> u64 {
    std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino())
}

/// The same only within one process, and not in its forks.
pub fn process_id() -> u64 {
    static SALT: std::sync::OnceLock<u64> = std::sync::OnceLock::new();
    let mut hasher = DefaultHasher::new();
    (ucs::fork::excluded(|| *SALT.get_or_init(|| random().unwrap_or(0))), std::process::id()).hash(&mut hasher);
    hasher.finish()
}

/// # Safety
/// `T` must be the option's C type, for which zeros are valid.
unsafe fn socket_option<T>(socket: BorrowedFd<'_>, level: i32, name: i32) -> io::Result<T> {
    let (mut value, mut len) = (MaybeUninit::<T>::zeroed(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, over zeros.
    unsafe {
        check(libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut len) as isize)?;
        Ok(value.assume_init())
    }
}

fn check(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// The id of the process behind a Unix socket (zero if it is outside our namespace), if it is our user's.
pub fn trusted_peer(socket: BorrowedFd<'_>) -> io::Result<i32> {
    // SAFETY: `ucred` is that option's type. rustix's version cannot hold a zero id.
    let peer: libc::ucred = unsafe { socket_option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED) }?;
    if peer.uid != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other(format!("the peer runs as another user ({})", peer.uid)));
    }
    Ok(peer.pid)
}

/// For how long the peer's host has left our packets unanswered. A peer that is only slow to read still answers.
pub fn tcp_silence(socket: BorrowedFd<'_>) -> Duration {
    // SAFETY: `tcp_info` is that option's type.
    match unsafe { socket_option::<libc::tcp_info>(socket, libc::IPPROTO_TCP, libc::TCP_INFO) } {
        Ok(info) if info.tcpi_retransmits > 0 || info.tcpi_probes > 1 => {
            Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into())
        }
        _ => Duration::ZERO,
    }
}

/// Caps the time between retransmissions and between probes of a closed window. Kernels before 6.15 refuse.
pub fn tcp_limit_backoff(socket: BorrowedFd<'_>, longest: Duration) {
    const TCP_RTO_MAX_MS: i32 = 44;
    set_tcp_option(socket, TCP_RTO_MAX_MS, longest.as_millis().clamp(1000, 120_000) as libc::c_int);
}

/// Makes a socket refuse writes while it holds so many bytes that are not on the wire.
pub fn tcp_limit_unsent(socket: BorrowedFd<'_>, bytes: usize) {
    set_tcp_option(socket, libc::TCP_NOTSENT_LOWAT, bytes as libc::c_int);
}

/// The bytes that the peer's host has acknowledged, and those that it has sent us.
pub fn tcp_traffic(socket: BorrowedFd<'_>) -> Option<(u64, u64)> {
    // SAFETY: these words cover the start of `tcp_info`, whose two counts are at the offsets 120 and 128.
    let [.., acknowledged, received]: [u64; 17] =
        unsafe { socket_option(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }.ok()?;
    Some((acknowledged, received))
}

fn set_tcp_option(socket: BorrowedFd<'_>, name: i32, number: libc::c_int) {
    let (value, len) = ((&raw const number).cast(), size_of_val(&number) as libc::socklen_t);
    // SAFETY: the kernel reads one `int`.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, name, value, len) };
}

/// The data of up to 64 ready descriptors of an epoll set. It does not wait.
///
/// rustix leaves an unused argument of its call undefined, which Valgrind reports in the user's program.
pub fn ready_in(set: BorrowedFd<'_>) -> impl Iterator<Item = u64> + use<> {
    let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
    // SAFETY: the kernel writes at most so many events.
    let count = unsafe { libc::epoll_wait(set.as_raw_fd(), events.as_mut_ptr(), events.len() as _, 0) };
    events.into_iter().take(count.max(0) as usize).map(|event| event.u64)
}

/// Has a socket use one network device alone.
pub fn bind_to_device(socket: BorrowedFd<'_>, device: &str) -> io::Result<()> {
    let (name, len) = (device.as_ptr().cast(), device.len() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name, len) } as isize)
        .map(drop)
}

/// The bytes that we wrote and the peer's host has not acknowledged.
pub fn tcp_unacknowledged(socket: BorrowedFd<'_>) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    bytes as usize
}

/// One gathering write that neither blocks nor raises SIGPIPE.
pub fn send_views<const N: usize>(socket: BorrowedFd<'_>, parts: [View<'_>; N]) -> io::Result<usize> {
    let count = parts.iter().rposition(|part| !part.is_empty()).map_or(0, |last| last + 1);
    let mut parts = parts.map(|part| libc::iovec { iov_base: part.as_ptr().cast_mut().cast(), iov_len: part.len() });
    // SAFETY: zeros are a valid `msghdr`, and the kernel only reads the views.
    check(unsafe {
        let mut message: libc::msghdr = std::mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), count as _);
        libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT)
    })
}

/// One scattering read that does not block.
pub fn receive_views<const N: usize>(socket: BorrowedFd<'_>, parts: [ViewMut<'_>; N]) -> Result<usize, Errno> {
    let mut parts = parts.map(|part| libc::iovec { iov_base: part.as_ptr().cast(), iov_len: part.len() });
    // SAFETY: zeros are a valid `msghdr`, and the kernel writes only the views.
    check(unsafe {
        let mut message: libc::msghdr = std::mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), N as _);
        libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_DONTWAIT)
    })
    .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
}

/// One write that neither blocks nor raises SIGPIPE.
#[inline]
pub fn send(socket: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
    Ok(net::send(socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?)
}

/// Copies from addresses in another process, and counts the bytes. The count may be short.
pub fn read_process<const N: usize>(process: i32, parts: [(u64, ViewMut<'_>); N]) -> io::Result<usize> {
    let local = parts.each_ref().map(|(_, to)| libc::iovec { iov_base: to.as_ptr().cast(), iov_len: to.len() });
    let remote = parts.each_ref().map(|(from, to)| libc::iovec { iov_base: *from as *mut _, iov_len: to.len() });
    // SAFETY: the kernel writes only the views, and checks the remote addresses.
    check(unsafe { libc::process_vm_readv(process, local.as_ptr(), N as _, remote.as_ptr(), N as _, 0) })
}

/// Addresses in this process or another, laid out as an `iovec`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Range {
    pub address: usize,
    pub len: usize,
}

const _: () = assert!(size_of::<Range>() == size_of::<libc::iovec>());

impl Range {
    pub fn new(start: *const u8, len: usize) -> Self {
        Self { address: start.expose_provenance(), len }
    }
}

/// Copies from another process, in order and up to the first fault, and counts the bytes.
///
/// # Safety
/// The local ranges may be written.
pub unsafe fn read_ranges(process: i32, local: &[Range], remote: &[Range]) -> io::Result<usize> {
    let (ours, theirs) = (local.as_ptr().cast(), remote.as_ptr().cast());
    // SAFETY: the caller's promise. The kernel checks the remote ranges.
    check(unsafe { libc::process_vm_readv(process, ours, local.len() as _, theirs, remote.len() as _, 0) })
}

/// Copies to another process, in order and up to the first fault, and counts the bytes.
///
/// # Safety
/// That process, which may be this one, expects the remote ranges to be written.
pub unsafe fn write_ranges(process: i32, local: &[Range], remote: &[Range]) -> io::Result<usize> {
    let (ours, theirs) = (local.as_ptr().cast(), remote.as_ptr().cast());
    // SAFETY: the caller's promise. The kernel checks the local ranges.
    check(unsafe { libc::process_vm_writev(process, ours, local.len() as _, theirs, remote.len() as _, 0) })
}

/// Lets any process of this user attach to this one, where Yama would allow only its ancestors.
pub fn admit_tracers() {
    // A kernel without Yama refuses the call, and needs none.
    _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
}

/// Says why cross-memory attach has failed.
pub fn attach_refusal(error: &io::Error) -> Error {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    explain_refusal(error, scope.trim())
}

fn explain_refusal(error: &io::Error, yama_scope: &str) -> Error {
    match (error.kind(), yama_scope) {
        (io::ErrorKind::PermissionDenied, "1") => {
            error!(AccessDenied, "{error}; Yama's ptrace_scope is 1, so the peer needs RUCX_SHM_PTRACER=y")
        }
        (io::ErrorKind::PermissionDenied, "2" | "3") => {
            error!(AccessDenied, "{error}; Yama's ptrace_scope is {yama_scope}")
        }
        (io::ErrorKind::PermissionDenied, _) => {
            error!(AccessDenied, "{error}; a seccomp filter forbids it, or the peer may not be traced")
        }
        _ => error!(Unreachable, "{error}"),
    }
}

/// Sends one packet with a descriptor attached.
pub fn send_descriptor(socket: BorrowedFd<'_>, bytes: &[u8], descriptor: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, descriptors) = (net::SendAncillaryBuffer::new(&mut space), [descriptor]);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
    Ok(())
}

/// Receives what [`send_descriptor`] sent. If we have no room for the descriptor, the packet stays for a later call.
pub fn receive_descriptor(socket: BorrowedFd<'_>, bytes: &mut [u8]) -> io::Result<(usize, OwnedFd)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = net::RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT | RecvFlags::PEEK;
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    match descriptor {
        // This second read takes the packet, and drops its own copy of the descriptor.
        Some(descriptor) => {
            Ok(net::recv(socket, &mut [0; 1], RecvFlags::DONTWAIT).map(|_| (received.bytes, descriptor))?)
        }
        None if received.flags.contains(net::ReturnFlags::CTRUNC) => Err(rustix::io::Errno::MFILE.into()),
        None => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

/// Reads a file on a thread that has an empty table of descriptors. It needs Linux 5.9.
pub(crate) fn read_with_own_descriptors(path: String) -> io::Result<Vec<u8>> {
    let (sender, receiver) = std::sync::mpsc::channel();
    let read = move || {
        // SAFETY: the flag gives this thread a table of its own before anything is closed, and it uses no older descriptor.
        let result = unsafe { libc::syscall(libc::SYS_close_range, 0u32, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
        _ = sender.send(if result == 0 { std::fs::read(path) } else { Err(io::Error::last_os_error()) });
    };
    _ = ucs::spawn_thread("rucx-proc", read).map_err(io::Error::other)?.join();
    receiver.recv().map_err(io::Error::other)?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_yama_only_where_that_may_be_the_cause() {
        let cause = |errno, scope| explain_refusal(&io::Error::from_raw_os_error(errno), scope).cause().to_owned();
        assert!(cause(libc::EPERM, "1").contains("RUCX_SHM_PTRACER=y"));
        assert!(cause(libc::EPERM, "3").ends_with("ptrace_scope is 3"));
        assert!(!cause(libc::EPERM, "0").contains("Yama") && !cause(libc::ESRCH, "1").contains("Yama"));
    }
}
