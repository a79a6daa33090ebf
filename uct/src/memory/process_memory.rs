//! Short reads of a local peer through `/proc/PID/mem`.
//!
//! The kernel checks the right to attach only when that file is opened, and the file stays with its process whoever has
//! the id later. So a read needs no secret beside it, and a short one is faster than cross-memory attach.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{self, Mode, OFlags};
use rustix::param::page_size;
use ucs::ViewMut;

use super::gates::Header;

/// The descriptors that a process spends on this.
const MOST_FILES: usize = 16;

/// The kernel copies through a page of its own, so a longer read is slower here.
const LONGEST: usize = 512;

/// Relaxed throughout: it only counts.
static FILES: AtomicUsize = AtomicUsize::new(0);

/// The right to one of those descriptors.
pub(super) struct Permit;

impl Permit {
    fn take() -> Option<Self> {
        let add = |count| (count < MOST_FILES).then_some(count + 1);
        FILES.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok().map(|_| Self)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        FILES.fetch_sub(1, Ordering::Relaxed);
    }
}

#[derive(Default)]
pub(super) enum ProcessMemory {
    #[default]
    Unopened,
    Open {
        file: File,
        secret: u64,
        _permit: Permit,
    },
    Unavailable,
}

impl ProcessMemory {
    /// Tells whether it has filled `to` from an address of the owner's.
    pub fn read(&mut self, owner: &Header, address: usize, to: ViewMut<'_>) -> bool {
        // The kernel would not stop at the end of a device's mapping.
        if to.len() > LONGEST.min(page_size() - address % page_size()) {
            return false;
        }
        if let Self::Unopened = self
            && let Some(_permit) = Permit::take()
        {
            *self = open(owner).map_or(Self::Unavailable, |file| Self::Open { file, secret: owner.secret, _permit });
        }
        match self {
            Self::Open { file, secret, .. } if *secret == owner.secret => {
                // SAFETY: the view is writable, and the kernel checks the address.
                let count = unsafe { libc::pread(file.as_raw_fd(), to.as_ptr().cast(), to.len(), address as _) };
                count == to.len().cast_signed()
            }
            _ => false,
        }
    }
}

fn open(owner: &Header) -> Option<File> {
    let (path, mut found) = (format!("/proc/{}/mem", owner.process), [0; 8]);
    // A forked child may give up its rights, and must not keep these.
    let file = ucs::fork::private_socket(|| fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())).ok()?;
    let file = File::from(file);
    file.read_exact_at(&mut found, owner.area as u64).ok()?;
    (u64::from_ne_bytes(found) == owner.secret).then_some(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_files_read_within_a_page_of_the_process_with_the_secret() {
        let (secret, page, bytes) = (std::hint::black_box(0x1234_5678_u64), page_size(), vec![7u8; 3 * page_size()]);
        let (process, area) = (std::process::id().cast_signed(), (&raw const secret).expose_provenance());
        let read = |memory: &mut ProcessMemory, secret, address, len| {
            let mut to = vec![0; len];
            memory.read(&Header { process, namespaces: 0, area, secret }, address, (&mut to).into()).then_some(to)
        };
        let (start, mut memory) = (bytes.as_ptr().expose_provenance().next_multiple_of(page), ProcessMemory::default());
        assert_eq!(read(&mut ProcessMemory::default(), secret + 1, start, 8), None);
        assert_eq!(read(&mut memory, secret, start, LONGEST).as_deref(), Some(&bytes[..LONGEST]));
        assert_eq!(read(&mut memory, secret, start, LONGEST + 1), None);
        assert_eq!(read(&mut memory, secret + 1, start, 8), None);
        assert_eq!(read(&mut memory, secret, start + page - 7, 8), None);
        assert_eq!(read(&mut memory, secret, 0, 8), None);

        let mut more = Vec::from_iter((0..MOST_FILES).map(|_| ProcessMemory::default()));
        let mut count_served = || more.iter_mut().filter_map(|memory| read(memory, secret, start, 8)).count();
        assert_eq!(count_served(), MOST_FILES - 1);
        drop(memory);
        assert_eq!(count_served(), MOST_FILES);
    }
}
