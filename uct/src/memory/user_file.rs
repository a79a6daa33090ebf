//! Regions in files of the user's: a memory file, a file in `/dev/shm`, or huge pages.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::param::page_size;
use ucs::{Error, Result, ViewMut, error};

use super::file::{Extent, FileName, Source};
use super::mapping::sealed_len;

/// `f_type` of the file system of huge pages.
const HUGETLBFS: u32 = 0x9584_58f6;

/// The owner's mapping of one.
pub(super) struct UserFile {
    extent: Extent,
    source: Source,
    /// Kept for peers to open, if they may map it.
    _descriptor: Option<OwnedFd>,
}

impl UserFile {
    pub fn map(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let system = |error: io::Error| Error::system("mapping the file", error);
        // The seal comes first: once it is there, the length holds.
        let is_sealed = sealed_len(file).is_ok();
        let status = fs::fstat(file).map_err(|error| system(error.into()))?;
        if FileType::from_raw_mode(status.st_mode) != FileType::RegularFile {
            return Err(error!(InvalidArgument, "the descriptor is not that of a regular file"));
        }
        let size = status.st_size as u64;
        if size.checked_sub(offset).is_none_or(|left| left < len as u64) {
            return Err(error!(OutOfBounds, "{len} bytes at offset {offset} of a file of {size} bytes"));
        }
        let extent = map_pages(file, offset, len).map_err(system)?;
        let descriptor = is_sealed.then(|| file.try_clone_to_owned()).transpose().map_err(system)?;
        let source = descriptor.as_ref().map_or(Source::Unsealed, |descriptor| {
            let [device, inode] = identity(&status);
            Source::Sealed(FileName { descriptor: descriptor.as_raw_fd() as u32, device, inode, offset })
        });
        Ok(Self { extent, source, _descriptor: descriptor })
    }

    pub fn view(&self) -> ViewMut<'_> {
        self.extent.view()
    }

    pub fn source(&self) -> Source {
        self.source
    }
}

/// Maps a peer's region. Only a sealed file is mapped, since no check could keep another from raising SIGBUS.
pub(super) fn map_peers(process: u32, name: FileName, len: usize) -> io::Result<Extent> {
    // As in `open_through_proc`, nothing is opened before it is known.
    let pinned =
        fs::open(format!("/proc/{process}/fd/{}", name.descriptor), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    if identity(&fs::fstat(&pinned)?) != [name.device, name.inode] {
        return Err(io::Error::other("the descriptor is not the region's file"));
    }
    let ours = format!("/proc/thread-self/fd/{}", pinned.as_raw_fd());
    let file = fs::open(ours, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    if sealed_len(file.as_fd())?.checked_sub(name.offset).is_none_or(|left| left < len as u64) {
        return Err(io::Error::other("the range is not in the file"));
    }
    map_pages(file.as_fd(), name.offset, len)
}

#[allow(clippy::useless_conversion, reason = "the types differ between processors")]
fn identity(status: &fs::Stat) -> [u64; 2] {
    [status.st_dev.into(), status.st_ino.into()]
}

/// Maps the whole pages around a range, and gives the range.
fn map_pages(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Extent> {
    let system = fs::fstatfs(file)?;
    let page = if system.f_type as u32 == HUGETLBFS { system.f_bsize as usize } else { page_size() };
    let before = (offset % page as u64) as usize;
    let pages = Extent::unchecked(file, offset - before as u64, (before + len).max(1).next_multiple_of(page), None)?;
    Ok(pages.part(before, len))
}
