//! The owner's side of allocated regions: it carves them out of a few large files.
//!
//! An offset is never used twice, so a peer's late write cannot reach a later region. The pages of a region that has
//! gone are given back to the system. A file that is used up is closed with its last region.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::param::page_size;
use ucs::{ViewMut, lock};

use super::access::Access;
use super::file::{Description, Extent, Location, RECORD, Record, Source, WINDOW, Windows, label};
use super::mapping::{create_file, longest_file};
use super::threads;

/// The length of a file, unless `ulimit -f` is lower or one region longer. Only pages in use cost anything.
const CAPACITY: u64 = 1 << 46;

#[derive(Default)]
pub(super) struct Arena(Mutex<Files>);

#[derive(Default)]
struct Files {
    /// Where new regions go. It stays open while empty, so that peers need not find a new one.
    current: Option<Arc<File>>,
    all: Vec<Weak<File>>,
}

struct File {
    id: u64,
    stamp: u64,
    process: u32,
    descriptor: Arc<OwnedFd>,
    len: u64,
    space: Mutex<Space>,
}

#[derive(Default)]
struct Space {
    /// No offset from here on has been used.
    next: u64,
    windows: Windows,
    /// How many extents begin or end in each window.
    users: HashMap<u64, usize>,
    /// With their offsets.
    free_records: Vec<(u64, Record)>,
}

/// The record of one region. Dropping it only unmaps it, as a forked child must; see [`free`](Self::free).
pub(super) struct Entry {
    file: Arc<File>,
    offset: u64,
    record: Record,
}

/// The memory of one region. Dropping it only unmaps it, as a forked child must; see [`free`](Self::free).
pub(super) struct Allocation {
    entry: Entry,
    /// Whole pages, and their offset.
    data: (u64, Extent),
}

impl Arena {
    /// Allocates zeros that peers find by `token`, at `address` if one is given.
    pub fn allocate(&self, len: usize, access: Access, token: u64, address: Option<usize>) -> io::Result<Allocation> {
        let padded = len.max(1).checked_next_multiple_of(page_size()).filter(|&padded| (padded as u64) < 1 << 62);
        let padded = padded.ok_or(Errno::NOMEM)?;
        let allocation = lock(&self.0).take(padded, |file| file.allocate(padded, address))?;
        let description = Description { len: len as u64, access, start: allocation.data.0, source: Source::Allocated };
        allocation.entry.record.publish(token, description);
        Ok(allocation)
    }

    /// Makes the record of a region whose bytes are elsewhere.
    pub fn publish(&self, token: u64, description: Description) -> io::Result<Entry> {
        let entry = lock(&self.0).take(0, |file| file.entry(&mut lock(&file.space)))?;
        entry.record.publish(token, description);
        Ok(entry)
    }

    /// The file with this id, while it is open.
    pub fn descriptor(&self, id: u64) -> Option<Arc<OwnedFd>> {
        let files = lock(&self.0);
        files.all.iter().filter_map(Weak::upgrade).find(|file| file.id == id).map(|file| file.descriptor.clone())
    }
}

impl Files {
    /// Has `take` use a file with room for a record and `len` bytes.
    fn take<T>(&mut self, len: usize, take: impl Fn(&Arc<File>) -> io::Result<Option<T>>) -> io::Result<T> {
        if let Some(taken) = self.current.as_ref().map_or(Ok(None), &take)? {
            return Ok(taken);
        }
        let file = File::create((len + page_size()) as u64)?;
        let taken = take(&file)?.expect("the file was made long enough");
        self.all.retain(|file| file.strong_count() > 0);
        self.all.push(Arc::downgrade(&file));
        self.current = Some(file);
        Ok(taken)
    }
}

impl File {
    fn create(least: u64) -> io::Result<Arc<Self>> {
        let (id, allowed) = (ucs::random()?, longest_file().min(CAPACITY));
        let len = least.max(allowed - allowed % page_size() as u64);
        let descriptor = Arc::new(create_file(&label(id), len)?);
        Ok(Arc::new(Self {
            id,
            stamp: ucs::random()?,
            process: std::process::id(),
            descriptor,
            len,
            space: Mutex::default(),
        }))
    }

    /// Gives `None` if the file is used up.
    fn allocate(self: &Arc<Self>, len: usize, address: Option<usize>) -> io::Result<Option<Allocation>> {
        let space = &mut *lock(&self.space);
        let Some(entry) = self.entry(space)? else { return Ok(None) };
        match self.carve(space, len, address) {
            Ok(Some(data)) => Ok(Some(Allocation { entry, data })),
            failed => {
                space.free_records.push((entry.offset, entry.record));
                failed.map(|_| None)
            }
        }
    }

    fn entry(self: &Arc<Self>, space: &mut Space) -> io::Result<Option<Entry>> {
        if space.free_records.is_empty() {
            let Some((offset, page)) = self.carve(space, page_size(), None)? else { return Ok(None) };
            page.view().copy_from((&self.stamp.to_ne_bytes()).into());
            for at in (RECORD..page_size()).step_by(RECORD).rev() {
                space.free_records.push((offset + at as u64, Record::new(page.part(at, RECORD))?));
            }
        }
        Ok(space.free_records.pop().map(|(offset, record)| Entry { file: self.clone(), offset, record }))
    }

    /// Takes and maps the next `len` bytes. It begins a new window for them, if that saves a mapping.
    fn carve(&self, space: &mut Space, len: usize, address: Option<usize>) -> io::Result<Option<(u64, Extent)>> {
        let straddles = len as u64 > WINDOW - space.next % WINDOW;
        let preferred = if straddles { space.next.next_multiple_of(WINDOW) } else { space.next };
        let Some(offset) = [preferred, space.next].into_iter().find(|offset| offset + len as u64 <= self.len) else {
            return Ok(None);
        };
        let extent = match address {
            Some(_) => Extent::alone(self.descriptor.as_fd(), offset, len, address),
            None => space.windows.map(offset, len, || Ok(self.descriptor.clone())),
        }?;
        space.next = offset + len as u64;
        end_windows(offset, len).into_iter().for_each(|window| *space.users.entry(window).or_default() += 1);
        Ok(Some((offset, extent)))
    }
}

/// The offsets of the windows in which a range begins and ends.
fn end_windows(offset: u64, len: usize) -> [u64; 2] {
    [offset, offset + len as u64 - 1].map(|at| at - at % WINDOW)
}

impl Entry {
    pub fn location(&self) -> Location {
        Location {
            file: self.file.id.into(),
            record: self.offset.into(),
            process: self.file.process.into(),
            descriptor: (self.file.descriptor.as_raw_fd() as u32).into(),
        }
    }

    /// Fails the checks that peers make before they use their mappings.
    pub fn revoke(&self) {
        self.record.revoke();
    }

    /// A process that could still write through a mapping of the region, which is revoked.
    pub fn mapper(&self) -> Option<u32> {
        self.record.holders().find(threads::exists)
    }

    /// Lets the record serve another region.
    pub fn free(self) {
        self.revoke();
        lock(&self.file.space).free_records.push((self.offset, self.record));
    }
}

impl Allocation {
    /// All its pages.
    pub fn view(&self) -> ViewMut<'_> {
        self.data.1.view()
    }

    pub fn entry(&self) -> &Entry {
        &self.entry
    }

    /// Gives back its pages, which need not stay for the mappings that peers keep, and its record.
    pub fn free(self) {
        let (flags, len) = (FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, self.view().len());
        let file = self.entry.file.clone();
        self.entry.free();
        let punch = |offset, len| _ = fallocate(&file.descriptor, flags, offset, len);
        punch(self.data.0, len as u64);
        let space = &mut *lock(&file.space);
        for window in end_windows(self.data.0, len) {
            let users = space.users.entry(window).and_modify(|users| *users -= 1).or_default();
            // Under `mlockall`, mapping a window fills its holes again.
            if *users == 0 {
                space.users.remove(&window);
                punch(window, WINDOW);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allocate(arena: &Arena, len: usize) -> Allocation {
        arena.allocate(len, Access::all(), 1, None).unwrap()
    }

    #[test]
    fn a_record_is_used_again_and_an_offset_never() {
        let arena = Arena::default();
        let first = allocate(&arena, 1);
        let (location, offset) = (first.entry.location(), first.data.0);
        first.free();
        let second = allocate(&arena, 1);
        assert_eq!(second.entry.location(), location);
        assert!(second.data.0 > offset);
    }

    #[test]
    fn freeing_gives_the_pages_back() {
        let arena = Arena::default();
        let [mut freed, kept] = [(); 2].map(|()| Some(allocate(&arena, 1 << 20)));
        let file = kept.as_ref().unwrap().entry.file.clone();
        let bytes_in_use = || 512 * rustix::fs::fstat(&file.descriptor).unwrap().st_blocks as usize;
        [&freed, &kept].into_iter().flatten().for_each(|each| _ = each.view().copy_from((&vec![1; 1 << 20]).into()));
        let before = bytes_in_use();
        freed.take().unwrap().free();
        assert_eq!(before - bytes_in_use(), 1 << 20);
        assert_eq!(kept.unwrap().view().into_view().to_vec(), vec![1; 1 << 20]);
    }

    #[test]
    fn a_window_goes_whole_with_its_last_region() {
        let arena = Arena::default();
        let (kept, last) = (allocate(&arena, WINDOW as usize - page_size()), allocate(&arena, 1));
        let bytes_in_use = || 512 * rustix::fs::fstat(&kept.entry.file.descriptor).unwrap().st_blocks;
        let before = bytes_in_use();
        rustix::io::pwrite(&kept.entry.file.descriptor, &[1], last.data.0 + WINDOW / 2).unwrap();
        last.free();
        assert_eq!(bytes_in_use(), before);
    }

    #[test]
    fn a_used_up_file_closes_with_its_last_region() {
        let arena = Arena::default();
        let old = allocate(&arena, 1);
        lock(&old.entry.file.space).next = old.entry.file.len;
        let (new, id) = (allocate(&arena, 1), old.entry.file.id);
        assert!(new.entry.file.id != id && arena.descriptor(id).is_some());
        old.free();
        assert!(arena.descriptor(id).is_none());
    }
}
