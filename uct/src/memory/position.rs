//! A gate for short writes that costs less than a page and a mark: the position of an open `/proc/PID/mem`.
//!
//! The owner opens that file, and writers copy its descriptor, so all share one position, which is an address. The kernel
//! holds a lock on it for the whole of a write or a seek, and stops no thread meanwhile. So once the owner has moved it
//! out of all memory, earlier writes have landed and later ones fail. The one writer whose claim lets it seek moves it only
//! by distances that are too short to bring it back.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};

use rustix::fs::{self, Mode, OFlags, SeekFrom};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use rustix::thread::{SecureComputingMode, secure_computing_mode};
use ucs::fork::private_socket;

/// No process has memory there, also if its processor ignores the high bits of an address.
const CLOSED: u64 = u64::MAX >> 1;
/// Writers keep to addresses below this.
const ADDRESSES: u64 = 1 << 57;
/// Not zero, since a seek to a little below that would look like an error.
const OPEN: u64 = ADDRESSES;

/// The owner's side.
pub(super) struct PositionGate(File);

impl PositionGate {
    pub fn new() -> Option<Self> {
        let file = private_socket(|| fs::open("/proc/self/mem", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()));
        file.ok().map(|file| Self(file.into())).filter(Self::open)
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Waits for a write that is under way. Like [`open`](Self::open), it tells whether it could.
    pub fn close(&self) -> bool {
        // The kernel takes no lock on a file with one descriptor, so the first may race with a writer that has just copied it.
        (0..2).all(|_| fs::seek(&self.0, SeekFrom::Start(CLOSED)).is_ok())
    }

    pub fn open(&self) -> bool {
        fs::seek(&self.0, SeekFrom::Start(OPEN)).is_ok()
    }
}

/// Copies the descriptor of a gate, which takes the right to attach. The caller must check whose memory it leads to.
pub(super) fn share(process: i32, descriptor: RawFd) -> Option<File> {
    // Common filters that allow attach kill a process for the call below.
    secure_computing_mode().ok().filter(|&mode| mode == SecureComputingMode::Disabled)?;
    let owner = pidfd_open(Pid::from_raw(process)?, PidfdFlags::empty()).ok()?;
    private_socket(|| pidfd_getfd(&owner, descriptor, PidfdGetfdFlags::empty())).ok().map(File::from)
}

/// Where a writer has left the position. Another may have moved it since.
pub(super) struct Position(u64);

impl Default for Position {
    fn default() -> Self {
        Self(OPEN)
    }
}

impl Position {
    /// Moves it to `address`, unless the gate is closed, and tells whether it has. The caller holds the gate's claim.
    pub fn seek(&mut self, file: &File, address: u64) -> bool {
        // The first try shows where another writer has left it.
        for _ in 0..2 {
            let distance = address.wrapping_sub(self.0).cast_signed();
            let found = (address < ADDRESSES).then(|| fs::seek(file, SeekFrom::Current(distance)).ok()).flatten();
            let Some(found) = found.filter(|found| found.cast_signed().unsigned_abs() < 2 * ADDRESSES) else { break };
            self.0 = found;
            if found == address {
                return true;
            }
        }
        false
    }

    /// Notes a write of `len` bytes.
    pub fn advance(&mut self, len: usize) {
        self.0 += len as u64;
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::atomic::{AtomicU8, Ordering};

    use super::*;

    #[test]
    fn no_writer_passes_a_closed_gate_wherever_it_was_stopped() {
        let (gate, bytes) = (PositionGate::new().unwrap(), [0, 0].map(AtomicU8::new));
        let (file, [low, high]) =
            (gate.0.try_clone().unwrap(), bytes.each_ref().map(|byte| byte.as_ptr().expose_provenance() as u64));
        let write = |value| (&file).write(&[value]).is_ok();
        let [mut one, mut other] = [(); 2].map(|()| Position::default());
        assert!(one.seek(&file, high) && write(1) && other.seek(&file, low) && write(2));
        assert!(!one.seek(&file, ADDRESSES) && one.seek(&file, high));
        assert!(gate.close() && !write(3));
        for address in [0, low, high, ADDRESSES - 1] {
            assert!(gate.close() && !one.seek(&file, address) && !Position::default().seek(&file, address));
        }
        assert_eq!(bytes.each_ref().map(|byte| byte.load(Ordering::Relaxed)), [2, 1]);
        assert!(gate.open() && other.seek(&file, high) && write(4));
        other.advance(1);
        assert!(gate.close() && gate.open() && other.seek(&file, high));
        assert_eq!(bytes[1].load(Ordering::Relaxed), 4);
    }

    #[test]
    fn closing_waits_for_a_write_that_has_begun() {
        const LEN: usize = 16 << 20;
        let (gate, bytes) = (PositionGate::new().unwrap(), Vec::from_iter((0..LEN).map(|_| AtomicU8::new(0))));
        let (file, start) = (gate.0.try_clone().unwrap(), bytes.as_ptr().expose_provenance() as u64);
        assert!(Position::default().seek(&file, start));
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (&file).write(&vec![1; LEN]).unwrap());
            while bytes[0].load(Ordering::Relaxed) == 0 && !writer.is_finished() {
                std::thread::yield_now();
            }
            assert!(gate.close());
            assert_eq!(bytes[LEN - 1].load(Ordering::Relaxed), 1);
        });
        assert_eq!(fs::tell(&file), Ok(CLOSED));
    }
}
