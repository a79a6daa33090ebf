//! The bytes of whole messages that no receive has. They stay in place, so that a message is cheap to queue.

use ucs::{Result, ViewMut};

use crate::storage::{Bytes, Storage};

/// A message up to this long takes no block from a pool.
const INLINE: usize = 128;

#[derive(Clone, Copy)]
pub struct HeldId(u32);

pub struct Held {
    /// Those that are free own nothing.
    places: Vec<Bytes<INLINE>>,
    free: Vec<HeldId>,
    storage: Storage,
}

impl Held {
    pub fn new() -> Result<Self> {
        Ok(Self { places: Vec::new(), free: Vec::new(), storage: Storage::new()? })
    }

    #[inline(always)]
    fn vacant(&mut self) -> HeldId {
        self.free.pop().unwrap_or_else(|| self.grow())
    }

    #[cold]
    fn grow(&mut self) -> HeldId {
        self.places.push(Bytes::EMPTY);
        // So that `take_inline` finds room.
        self.free.reserve(self.places.len());
        HeldId(u32::try_from(self.places.len() - 1).expect("memory ends before the ids do"))
    }

    #[inline(always)]
    pub fn copy(&mut self, bytes: &[u8]) -> HeldId {
        let id = self.vacant();
        self.storage.store_in(&mut self.places[id.0 as usize], bytes);
        id
    }

    pub fn keep(&mut self, bytes: Vec<u8>) -> HeldId {
        let id = self.vacant();
        self.places[id.0 as usize] = Bytes::Assembled(bytes);
        id
    }

    #[inline(always)]
    pub fn get(&self, id: HeldId) -> &[u8] {
        &self.places[id.0 as usize]
    }

    #[inline(always)]
    pub fn release(&mut self, id: HeldId) {
        self.storage.clear(&mut self.places[id.0 as usize]);
        self.free.push(id);
    }

    /// Copies and releases bytes, if they take no block, are `len` many, and fit. Tells whether it did.
    #[inline(always)]
    pub fn take_inline(&mut self, id: HeldId, len: usize, mut to: ViewMut<'_>) -> bool {
        let Some(Bytes::Inline(bytes, held)) = self.places.get(id.0 as usize) else { return false };
        let Some(bytes) = bytes.get(..len).filter(|_| *held == len && len <= to.len()) else { return false };
        // Never so, but the compiler can then leave out the call that grows it.
        if self.free.len() == self.free.capacity() {
            return false;
        }
        self.free.push(id);
        to.copy_from(bytes.into());
        true
    }

    pub fn len(&self) -> usize {
        self.places.len() - self.free.len()
    }
}
