//! Short reads of a local peer through `/proc/PID/mem`.
//!
//! The kernel checks the right to attach only when that file is opened, and the file stays with its process whoever has
//! the id later. So a read needs no secret beside it, and takes less than half the time of cross-memory attach.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};

use ucs::ViewMut;

/// The kernel copies each page twice, which loses above this length.
const LONGEST_READ: usize = 8192;
/// The descriptors that a process spends on this.
const MOST_FILES: usize = 16;

/// Relaxed throughout: it only counts.
static FILES: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
pub(super) enum ProcessMemory {
    #[default]
    Untried,
    Open(File),
    Unavailable,
}

impl ProcessMemory {
    /// Tells whether it has filled `to`. The peer is the process that has the word `secret.1` at `secret.0`.
    pub fn read(&mut self, process: i32, secret: (u64, u64), address: u64, to: ViewMut<'_>) -> bool {
        if to.len() > LONGEST_READ {
            return false;
        }
        if let Self::Untried = self {
            *self = Self::open(process, secret).unwrap_or(Self::Unavailable);
        }
        let Self::Open(file) = self else { return false };
        // SAFETY: the view is writable, and the kernel checks the address.
        let count = unsafe { libc::pread(file.as_raw_fd(), to.as_ptr().cast(), to.len(), address.cast_signed()) };
        count == to.len().cast_signed()
    }

    fn open(process: i32, (address, secret): (u64, u64)) -> Option<Self> {
        let (file, mut found) = (File::open(format!("/proc/{process}/mem")).ok()?, [0; 8]);
        file.read_exact_at(&mut found, address).ok().filter(|()| u64::from_ne_bytes(found) == secret)?;
        let add = |count| (count < MOST_FILES).then_some(count + 1);
        FILES.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok().map(|_| Self::Open(file))
    }
}

impl Drop for ProcessMemory {
    fn drop(&mut self) {
        if let Self::Open(_) = self {
            FILES.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_files_read_short_ranges_of_the_process_with_the_secret() {
        let (secret, bytes) = (std::hint::black_box(0x1234_5678_u64), vec![7u8; LONGEST_READ + 1]);
        let (process, at) = (std::process::id().cast_signed(), (&raw const secret).expose_provenance() as u64);
        let read = |memory: &mut ProcessMemory, secret, address, len| {
            let mut to = vec![0; len];
            memory.read(process, (at, secret), address, (&mut to).into()).then_some(to)
        };
        let (start, mut memory) = (bytes.as_ptr().expose_provenance() as u64, ProcessMemory::default());
        assert_eq!(read(&mut ProcessMemory::default(), secret + 1, start, 8), None);
        assert_eq!(read(&mut memory, secret, start, LONGEST_READ).as_deref(), Some(&bytes[1..]));
        assert_eq!(read(&mut memory, secret, start, LONGEST_READ + 1), None);
        assert_eq!(read(&mut memory, secret, 0, 8), None);
        for _ in 0..2 {
            let mut more = Vec::from_iter((0..MOST_FILES).map(|_| ProcessMemory::default()));
            assert_eq!(more.iter_mut().filter_map(|memory| read(memory, secret, start, 8)).count(), MOST_FILES - 1);
        }
    }
}
