//! Short reads and writes of a local peer through `/proc/PID/mem`.
//!
//! The kernel checks the right to attach only when that file is opened, and the file stays with its process whoever has
//! the id later. So a call needs no secret beside it, and a short one is faster than cross-memory attach.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{self, Mode, OFlags};
use rustix::param::page_size;
use ucs::{View, ViewMut};

use super::gates::Header;
use super::position::{self, Position};
use crate::sys::Range;

/// The descriptors that a process spends on this.
const MOST_FILES: usize = 16;

/// The kernel copies twice, through a page of its own, which makes a longer call slower than attach.
const LONGEST: usize = 8192;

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
    Open(OpenMemory),
    Unavailable,
}

pub(super) struct OpenMemory {
    file: File,
    secret: u64,
    writing: Writing,
    page_size: usize,
    _permit: Permit,
}

/// A peer that only reads gets no file that can write.
enum Writing {
    /// With the owner's descriptor of its gate.
    Untried(RawFd),
    /// The file is that gate.
    ThroughGate(Position),
    Unavailable,
}

impl ProcessMemory {
    /// The owner's file, if it serves for `len` bytes.
    #[inline]
    pub fn reach(&mut self, owner: &Header, len: usize) -> Option<&mut OpenMemory> {
        if let Self::Unopened = self {
            self.open(owner, len);
        }
        let Self::Open(memory) = self else { return None };
        (memory.secret == owner.secret && len <= LONGEST).then_some(memory)
    }

    #[inline(never)]
    fn open(&mut self, owner: &Header, len: usize) {
        let Some(_permit) = (len <= LONGEST).then(Permit::take).flatten() else { return };
        let path = format!("/proc/{}/mem", owner.process);
        // A forked child may give up its rights, and must not keep these.
        let file = ucs::fork::private_socket(|| fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()));
        *self = file.ok().map(File::from).filter(|file| holds_secret(file, owner)).map_or(Self::Unavailable, |file| {
            let writing = owner.descriptor.map_or(Writing::Unavailable, Writing::Untried);
            Self::Open(OpenMemory { file, secret: owner.secret, writing, page_size: page_size(), _permit })
        });
    }
}

fn holds_secret(file: &File, owner: &Header) -> bool {
    let mut found = [0; 8];
    file.read_exact_at(&mut found, owner.area as u64).is_ok() && u64::from_ne_bytes(found) == owner.secret
}

impl OpenMemory {
    /// The bytes from `address` to the end of its page. The kernel copies a page's length at a time from wherever a range
    /// begins, and such a piece would not stop at the end of a device's mapping.
    #[inline]
    fn room(&self, address: usize) -> usize {
        self.page_size - (address & (self.page_size - 1))
    }

    /// Tells whether it has filled `to`. A read may outlast its region, so anything may be mapped there.
    #[inline]
    pub fn read(&self, address: usize, to: ViewMut<'_>) -> bool {
        let (file, room) = (self.file.as_raw_fd(), self.room(address));
        // SAFETY: the view is writable, the parts lie in it, and the kernel checks the address. Unlike the C library's
        // functions, these are no cancellation points.
        let count = unsafe {
            if to.len() <= room {
                libc::syscall(libc::SYS_pread64, file, to.as_ptr(), to.len(), address)
            } else {
                // The kernel reads this file's parts one by one.
                let parts = [Range::new(to.as_ptr(), room), Range::new(to.as_ptr().add(room), to.len() - room)];
                libc::syscall(libc::SYS_preadv, file, parts.as_ptr(), parts.len(), address, 0_usize)
            }
        };
        count as usize == to.len()
    }

    /// A write may leave its page only if its region `is_anonymous`.
    #[inline]
    pub fn may_write(&self, Range { address, len }: Range, is_anonymous: impl FnOnce() -> bool) -> bool {
        !matches!(self.writing, Writing::Unavailable) && (len <= self.room(address) || is_anonymous())
    }

    /// Tells whether it has written `from`.
    ///
    /// # Safety
    /// The caller holds the owner's first claim, and has since found that a region which has these bytes is not revoked.
    #[inline]
    pub unsafe fn write(&mut self, owner: &Header, address: usize, from: View<'_>) -> bool {
        if let Writing::Untried(descriptor) = self.writing {
            self.share_gate(owner, descriptor);
        }
        let Writing::ThroughGate(position) = &mut self.writing else { return false };
        // SAFETY: the view is readable, and the position is the caller's `address` or else no memory.
        let write = || unsafe { libc::syscall(libc::SYS_write, self.file.as_raw_fd(), from.as_ptr(), from.len()) };
        let is_written = position.seek(&self.file, address as u64) && write() as usize == from.len();
        if is_written {
            position.advance(from.len());
        }
        is_written
    }

    /// Only a claim keeps the owner from using that descriptor for something else.
    #[cold]
    fn share_gate(&mut self, owner: &Header, descriptor: RawFd) {
        self.writing = Writing::Unavailable;
        if let Some(gate) = position::share(owner.process, descriptor).filter(|gate| holds_secret(gate, owner)) {
            (self.file, self.writing) = (gate, Writing::ThroughGate(Position::default()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_files_read_short_ranges_of_the_process_with_the_secret() {
        let (secret, page) = (std::hint::black_box(0x1234_5678_u64), page_size());
        let bytes = Vec::from_iter((0..5 * page).map(|at| (at % 251) as u8));
        let (process, area) = (std::process::id().cast_signed(), (&raw const secret).expose_provenance());
        let read = |memory: &mut ProcessMemory, secret, address, len| {
            let mut to = vec![0; len];
            let owner = Header { process, namespaces: 0, area, secret, descriptor: None };
            memory.reach(&owner, len)?.read(address, (&mut to).into()).then_some(to)
        };
        let (start, mut memory) = (bytes.as_ptr().expose_provenance().next_multiple_of(page), ProcessMemory::default());
        assert_eq!(read(&mut ProcessMemory::default(), secret + 1, start, 8), None);
        for (at, len) in [(0, 4096), (page - 7, 7), (page - 7, 8), (page - 7, LONGEST)] {
            let expected = &bytes[start + at - bytes.as_ptr().addr()..][..len];
            assert_eq!(read(&mut memory, secret, start + at, len).as_deref(), Some(expected));
        }
        assert_eq!(read(&mut memory, secret, start, LONGEST + 1), None);
        assert_eq!(read(&mut memory, secret + 1, start, 8), None);
        assert_eq!(read(&mut memory, secret, 0, 8), None);

        let ProcessMemory::Open(open) = &mut memory else { panic!("it has read") };
        open.writing = Writing::Untried(0);
        let may_write = |(len, is_anonymous)| open.may_write(Range { address: page - 7, len }, || is_anonymous);
        assert_eq!([(7, false), (8, false), (8, true)].map(may_write), [true, false, true]);

        let mut more = Vec::from_iter((0..MOST_FILES).map(|_| ProcessMemory::default()));
        let mut count_served = || more.iter_mut().filter_map(|memory| read(memory, secret, start, 8)).count();
        assert_eq!(count_served(), MOST_FILES - 1);
        drop(memory);
        assert_eq!(count_served(), MOST_FILES);
    }
}
