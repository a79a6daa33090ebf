//! Keeps a forked child from disturbing its parent's connections.
//!
//! A peer learns of our death when our sockets close, so a child that held copies would hide it. The first use of
//! this module therefore registers `pthread_atfork` handlers, which in the child put a useless descriptor in the
//! place of each [private socket](private_socket). The child may drop what it inherited, and must not use it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard};

use crate::lock;

/// The device and inode of the last private socket that had each number. They tell whether it still has.
type Sockets = BTreeMap<RawFd, (libc::dev_t, libc::ino_t)>;

/// Locked while the process forks.
static SOCKETS: Mutex<Sockets> = Mutex::new(BTreeMap::new());
/// Relaxed throughout: it changes only in a child that has one thread.
static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local!(static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Sockets>>>> = const { Cell::new(None) });

/// Remembers in which process something was made.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    pub fn here() -> Self {
        watch_forks();
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this process is a forked child of that one. It makes no system call. If so, locks may be held by
    /// threads that do not exist here, and descriptors are shared with the parent.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// Opens a socket that forked children do not get. `open` must not block.
pub fn private_socket(open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> rustix::io::Result<OwnedFd> {
    watch_forks();
    let mut known = lock(&SOCKETS);
    let socket = open()?;
    known.extend(identity(socket.as_raw_fd()).map(|identity| (socket.as_raw_fd(), identity)));
    Ok(socket)
}

/// Runs `action` while no thread forks, so that no child inherits a lock that it takes. It must be brief, and
/// must not use this module.
pub fn excluded<T>(action: impl FnOnce() -> T) -> T {
    watch_forks();
    let _known = lock(&SOCKETS);
    action()
}

fn identity(number: RawFd) -> Option<(libc::dev_t, libc::ino_t)> {
    let mut status = std::mem::MaybeUninit::uninit();
    // SAFETY: the call accepts any number, and fills `status` if it succeeds.
    let status = unsafe { (libc::fstat(number, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }?;
    Some((status.st_dev, status.st_ino))
}

fn watch_forks() {
    // Unlike `Once`, it does not leave a child waiting for a thread that the fork left behind.
    static mut REGISTERED: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    extern "C" fn register() {
        // A child that was forked just after this call has the handlers, and has counted itself.
        if FORKS.load(Ordering::Relaxed) == 0 {
            // SAFETY: the handlers do not unwind, and the child's makes only calls that are safe after a fork.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        }
    }
    // SAFETY: only this call touches the word.
    unsafe { libc::pthread_once(&raw mut REGISTERED, register) };
}

extern "C" fn before() {
    FORKING.set(Some(ManuallyDrop::new(lock(&SOCKETS))));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Some(known) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    for (&number, _) in known.iter().filter(|&(&number, &socket)| identity(number) == Some(socket)) {
        // SAFETY: the number is open again before any other code runs, so its owner can still close it. Closing
        // first leaves room for the stand-in in a full table.
        unsafe {
            libc::close(number);
            let stand_in = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
            if stand_in >= 0 && stand_in != number {
                libc::dup3(stand_in, number, libc::O_CLOEXEC);
                libc::close(stand_in);
            }
        }
    }
}
