//! The owner's side of cross-memory attach: the memory behind the protocol of [`claims`].
//!
//! ```text
//!                      0         8            16                24       32           40      64
//! The shared board:    | process | namespaces | address of area | secret | descriptor | calls | a claim for each gate |
//!                      0        8                      one page
//! The private area:    | secret | a mark for each gate | a page for each gate |
//! ```
//! The area lies at a random address and is not inherited, so a call that reaches a later process with our id faults
//! before it has written anything. The first claim also has a [`PositionGate`], whose descriptor is on the board.

use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::time::Duration;
use std::{io, thread};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
use rustix::param::page_size;
use ucs::fork::Origin;
use ucs::{ViewMut, lock};

use super::access::Access;
use super::arena::{Allocation, Arena};
use super::claims::{self, State, Writer};
use super::file::Location;
use super::position::PositionGate;
use super::threads;

/// How many calls may write to one domain at once.
const GATES: usize = 128;
const CALLS_AT: usize = 40;
const CLAIMS_AT: usize = 64;
const MARKS_AT: usize = 8;

/// A board's memory, on either side.
pub(super) struct Board<'a>(&'a [AtomicU64; CLAIMS_AT / 8 + GATES]);

impl<'a> Board<'a> {
    const LEN: usize = CLAIMS_AT + 8 * GATES;

    pub fn new(memory: ViewMut<'a>) -> Option<Self> {
        let start = memory.as_ptr();
        memory.word64(Self::LEN - 8).ok()?;
        // SAFETY: the last word is aligned and lies in the view, so all do, and the view is writable for `'a`.
        Some(Self(unsafe { &*start.cast() }))
    }

    pub fn claims(&self) -> impl Iterator<Item = &'a AtomicU64> + use<'a> {
        self.0[CLAIMS_AT / 8..].iter()
    }

    /// The owner's own calls of cross-memory attach, to any peer: above bit 32 those that have begun, and below it those
    /// that are under way. It is only a hint, so every access is relaxed.
    fn calls(&self) -> &'a AtomicU64 {
        &self.0[CALLS_AT / 8]
    }

    /// Whether the owner is in such a call, or has made one since the word was last `seen`.
    pub fn has_attached(&self, seen: &mut u64) -> bool {
        let calls = self.calls().load(Ordering::Relaxed);
        std::mem::replace(seen, calls) != calls || calls as u32 != 0
    }

    pub fn header(&self) -> Header {
        // Relaxed, as in `Gates::new`: the words are written before any key leads to them.
        let [process, namespaces, area, secret, file] = [0, 1, 2, 3, 4].map(|at| self.0[at].load(Ordering::Relaxed));
        let descriptor = (file as i32).checked_sub(1).filter(|&descriptor| descriptor >= 0);
        Header { process: process as i32, namespaces, area: area as usize, secret, descriptor }
    }
}

/// What a board says of its owner.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub process: i32,
    pub namespaces: u64,
    /// The address of the private area, and so of the secret.
    pub area: usize,
    pub secret: u64,
    /// That of its [`PositionGate`]. The board has one more, or zero.
    pub descriptor: Option<i32>,
}

impl Header {
    pub fn mark(&self, index: usize) -> usize {
        self.area.wrapping_add(MARKS_AT + index)
    }

    pub fn gate(&self, index: usize) -> usize {
        self.area.wrapping_add((1 + index) * page_size())
    }
}

/// The private area, with the first claim's other gate. It stays mapped unless it is [unmapped](Self::unmap).
struct Area {
    start: NonNull<u8>,
    position_gate: Option<PositionGate>,
}

// SAFETY: it is reached only by atomics and system calls.
unsafe impl Send for Area {}

impl Area {
    fn len() -> usize {
        (1 + GATES) * page_size()
    }

    fn map(secret: u64) -> io::Result<Self> {
        // From 17 to 49 TiB, where neither the kernel nor the sanitizers put anything by themselves.
        let hint = ((17 << 40) + ucs::random()? % (32 << 40)) as usize & !(page_size() - 1);
        let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: without MAP_FIXED, the call replaces no mapping.
        let start = unsafe { mm::mmap_anonymous(ptr::without_provenance_mut(hint), Self::len(), rights, flags) }?;
        let position_gate = PositionGate::new();
        let area = Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::InvalidInput)?, position_gate };
        // SAFETY: the range is new and ours, and a forked child never uses it.
        unsafe {
            start.cast::<u64>().write(secret);
            // The second advice makes the gates a mapping of their own, for `close`.
            mm::madvise(start, Self::len(), Advice::LinuxDontFork)
                .and_then(|()| mm::madvise(start.byte_add(page_size()), GATES * page_size(), Advice::LinuxDontDump))
                .inspect_err(|_| area.unmap())?;
        }
        Ok(area)
    }

    fn protect(&self, first: usize, count: usize, rights: MprotectFlags) -> bool {
        assert!(first + count <= GATES);
        // SAFETY: the pages are gates, which this process never reads or writes.
        unsafe { mm::mprotect(self.start.as_ptr().add((1 + first) * page_size()).cast(), count * page_size(), rights) }
            .is_ok()
    }

    fn position_gate(&self, index: usize) -> Option<&PositionGate> {
        self.position_gate.as_ref().filter(|_| index == 0)
    }

    /// # Safety
    /// It is not used again, by us or by a writer.
    unsafe fn unmap(&self) {
        // SAFETY: the caller's promise.
        _ = unsafe { mm::munmap(self.start.as_ptr().cast(), Self::len()) };
    }
}

impl claims::Gates for Area {
    fn close(&self, index: usize) -> bool {
        // Closing one splits a mapping, which `vm.max_map_count` may forbid. Closing all of them splits none.
        (self.protect(index, 1, MprotectFlags::empty()) || self.protect(0, GATES, MprotectFlags::empty()))
            && self.position_gate(index).is_none_or(PositionGate::close)
    }

    fn open(&self, index: usize) -> bool {
        assert!(index < GATES);
        // SAFETY: as in `is_marked`. Relaxed: the claim's release follows. A call that faulted has left its mark.
        unsafe { AtomicU8::from_ptr(self.start.as_ptr().add(MARKS_AT + index)) }.store(0, Ordering::Relaxed);
        self.protect(index, 1, MprotectFlags::READ | MprotectFlags::WRITE)
            && self.position_gate(index).is_none_or(PositionGate::open)
    }

    fn is_marked(&self, index: usize) -> bool {
        assert!(index < GATES);
        // SAFETY: the byte is in the first page, which stays readable and writable.
        // Acquire: pairs with the kernel's barriers between the parts of a call.
        unsafe { AtomicU8::from_ptr(self.start.as_ptr().add(MARKS_AT + index)) }.load(Ordering::Acquire) != 0
    }

    fn state(&self, writer: Writer) -> State {
        threads::state(writer)
    }

    fn pause(&self, count: usize) {
        if count < 16 { thread::yield_now() } else { thread::sleep(Duration::from_micros(50)) }
    }
}

/// A domain's gates. They outlive its regions.
pub(super) struct Gates {
    /// Present until the drop.
    board: Option<Allocation>,
    token: u64,
    area: Mutex<Area>,
    origin: Origin,
}

impl Gates {
    pub fn new(arena: &Arena) -> io::Result<Self> {
        let (namespaces, token, secret) = (threads::namespaces()?, ucs::random()?, ucs::random()?);
        let area = Area::map(secret)?;
        // With no rights, no key can be made to write it, and no region that a key can write passes for it.
        // SAFETY: no writer knows of it yet.
        let board =
            arena.allocate(Board::LEN, Access::empty(), token, None).inspect_err(|_| unsafe { area.unmap() })?;
        let file = area.position_gate.as_ref().map_or(0, |gate| gate.descriptor() as u64 + 1);
        let header =
            [std::process::id().into(), namespaces, area.start.as_ptr().expose_provenance() as u64, secret, file];
        let gates = Self { board: Some(board), token, area: Mutex::new(area), origin: Origin::here() };
        gates.board().0.iter().zip(header).for_each(|(word, value)| word.store(value, Ordering::Relaxed));
        Ok(gates)
    }

    fn allocation(&self) -> &Allocation {
        self.board.as_ref().expect("only the drop takes it")
    }

    fn board(&self) -> Board<'_> {
        Board::new(self.allocation().view()).expect("it was allocated as a board")
    }

    /// Where peers find the board, and its token.
    pub fn location(&self) -> (Location, u64) {
        (self.allocation().entry().location(), self.token)
    }

    /// Runs calls of cross-memory attach, and shows them to peers that wait for us meanwhile.
    #[inline]
    pub fn while_attaching<T>(&self, calls: impl FnOnce() -> T) -> T {
        let word = self.board().calls();
        word.fetch_add(1 << 32 | 1, Ordering::Relaxed);
        let result = calls();
        word.fetch_sub(1, Ordering::Relaxed);
        result
    }

    /// Ends all writes to a region whose record has lost `token`. It waits only for calls that are under way.
    pub fn exclude(&self, token: u64) {
        claims::exclude(self.board().claims(), token, &*lock(&self.area));
    }
}

impl Drop for Gates {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        self.board().claims().for_each(|word| claims::release_if_gone(word, threads::state));
        // A stopped writer may make its calls at any time, so its closed gates keep their address and descriptor for good.
        if claims::is_claimed(self.board().claims()) {
            std::mem::forget(lock(&self.area).position_gate.take());
        } else {
            // SAFETY: every region has been revoked, so a later claim leads to no call.
            unsafe { lock(&self.area).unmap() };
        }
        self.board.take().into_iter().for_each(Allocation::free);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_board_shows_a_call_of_attach_while_it_lasts_and_once_afterwards() {
        let (gates, seen) = (Gates::new(&Arena::default()).unwrap(), &mut 0);
        let mut look_twice = || [(); 2].map(|()| gates.board().has_attached(seen));
        assert_eq!([look_twice(), gates.while_attaching(&mut look_twice)], [[false; 2], [true; 2]]);
        assert_eq!(look_twice(), [true, false]);
        gates.while_attaching(|| ());
        assert_eq!(look_twice(), [true, false]);
    }
}
