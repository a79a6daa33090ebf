//! Room for bytes that arrive before their reader.

use std::ops::Deref;

use ucs::{Block, Pool, Result, ViewMut, release_pages};

use crate::limits::SPARE_BYTES;
use crate::spares::Spares;

/// The block sizes. What a pool wastes on rounding is bounded by its cap, so the budget can ignore it.
const CLASSES: [usize; 5] = [128, 512, 2048, 8192, 16 * 1024 + 64];
const BYTES_PER_POOL: usize = 1 << 20;
/// Until a worker has needed more than this beyond its pools, it keeps none of that: a host has many such workers.
const LITTLE_OVERFLOW: usize = 2 << 20;
/// The allocator may keep what is freed. From this length on, most of that is whole pages, which the system can take.
const RELEASED_FROM: usize = 12 * 1024;

/// Up to `INLINE` bytes need no memory. By default those are what a ring's slot brings.
#[repr(u64)] // Whole words, which move without stalls.
pub(crate) enum Bytes<const INLINE: usize = 48> {
    Inline([u8; INLINE], usize),
    Pooled(Block, usize),
    Heap(Vec<u8>),
    /// Put together elsewhere, in memory that is not the storage's.
    Assembled(Vec<u8>),
}

impl<const INLINE: usize> Bytes<INLINE> {
    pub const EMPTY: Self = Self::Inline([0; INLINE], 0);

    /// Stores bytes in place of [`EMPTY`](Self::EMPTY), if they are few enough to need no memory.
    #[inline(always)]
    pub fn try_store(&mut self, bytes: &[u8]) -> bool {
        let (Self::Inline(inline, len), true) = (self, bytes.len() <= INLINE) else { return false };
        *len = ViewMut::from(inline).copy_from(bytes.into());
        true
    }

    /// Leaves behind what owns nothing, and so is as good as [`EMPTY`](Self::EMPTY) to store in.
    #[inline(always)]
    pub fn take(&mut self) -> Self {
        match *self {
            Self::Inline(bytes, len) => Self::Inline(bytes, len),
            _ => std::mem::replace(self, Self::EMPTY),
        }
    }
}

impl<const INLINE: usize> Deref for Bytes<INLINE> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(bytes, len) => &bytes[..*len],
            Self::Pooled(block, len) => &block[..*len],
            Self::Heap(bytes) | Self::Assembled(bytes) => bytes,
        }
    }
}

pub(crate) struct Storage {
    pools: Vec<Pool>,
    /// For what the pools have no room for.
    spares: Spares<SPARE_BYTES>,
    /// How many such bytes are out, until that passes [`LITTLE_OVERFLOW`].
    overflow: Option<usize>,
}

impl Storage {
    pub fn new() -> Result<Self> {
        CLASSES
            .iter()
            .map(|&size| Ok(Pool::new(size, 64)?.max_blocks(BYTES_PER_POOL / size)))
            .collect::<Result<_>>()
            .map(|pools| Self { pools, spares: Spares::default(), overflow: Some(0) })
    }

    #[inline]
    fn pool(&mut self, len: usize) -> Option<&mut Pool> {
        self.pools.get_mut(CLASSES.iter().position(|&size| len <= size)?)
    }

    /// Stores bytes where they will stay, in place of [`Bytes::EMPTY`]. To move them just after would stall.
    #[inline(always)]
    pub fn store_in<const INLINE: usize>(&mut self, place: &mut Bytes<INLINE>, bytes: &[u8]) {
        if !place.try_store(bytes) {
            self.store_long(place, bytes);
        }
    }

    #[inline(never)]
    fn store_long<const INLINE: usize>(&mut self, place: &mut Bytes<INLINE>, bytes: &[u8]) {
        *place = match self.pool(bytes.len()).and_then(Pool::try_get) {
            Some(mut block) => {
                block[..bytes.len()].copy_from_slice(bytes);
                Bytes::Pooled(block, bytes.len())
            }
            None => {
                let mut room = self.spares.take(bytes.len()).unwrap_or_default();
                room.extend_from_slice(bytes);
                self.overflow = self.overflow.map(|out| out + bytes.len()).filter(|&out| out <= LITTLE_OVERFLOW);
                Bytes::Heap(room)
            }
        };
    }

    /// Frees bytes without the lock that dropping them would take, and leaves what is as good as [`Bytes::EMPTY`].
    #[inline(always)]
    pub fn clear<const INLINE: usize>(&mut self, place: &mut Bytes<INLINE>) {
        if !matches!(place, Bytes::Inline(..)) {
            self.clear_long(place);
        }
    }

    #[inline(never)]
    fn clear_long<const INLINE: usize>(&mut self, place: &mut Bytes<INLINE>) {
        match std::mem::replace(place, Bytes::EMPTY) {
            Bytes::Pooled(block, len) => _ = self.pool(len).map(|pool| pool.put(block)),
            Bytes::Heap(mut bytes) => match &mut self.overflow {
                Some(out) => {
                    *out = out.saturating_sub(bytes.len());
                    if bytes.len() >= RELEASED_FROM {
                        release_pages(&mut bytes);
                    }
                }
                None => self.spares.put(bytes),
            },
            Bytes::Inline(..) | Bytes::Assembled(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pages_of_a_long_message_that_is_not_kept_go_back_to_the_system() {
        use std::os::unix::fs::FileExt;

        let (page, map) = (rustix::param::page_size(), std::fs::File::open("/proc/self/pagemap").unwrap());
        let (mut storage, mut places) = (Storage::new().unwrap(), [Bytes::<0>::EMPTY, Bytes::EMPTY]);
        // The second keeps the allocator from shrinking its heap.
        places.iter_mut().for_each(|place| storage.store_in(place, &vec![7; 20_000 + 2 * page]));
        let entry = 8 * (places[0].as_ptr().addr() / page + 2) as u64;
        let is_present = || {
            let mut bits = [0; 8];
            map.read_exact_at(&mut bits, entry).unwrap();
            u64::from_ne_bytes(bits) >> 63 == 1
        };
        assert!(is_present());
        storage.clear(&mut places[0]);
        assert!(!is_present());
    }

    #[test]
    fn memory_beyond_the_pools_is_kept_only_after_much_was_needed() {
        const LEN: usize = 8192;
        let mut storage = Storage::new().unwrap();
        let mut keeps_after = |overflow: usize| {
            let mut places = Vec::from_iter((0..(BYTES_PER_POOL + overflow) / LEN).map(|_| Bytes::<0>::EMPTY));
            places.iter_mut().for_each(|place| storage.store_in(place, &[7; LEN]));
            places.iter_mut().for_each(|place| storage.clear(place));
            storage.spares.reuse(LEN).is_some()
        };
        assert_eq!([0, 0, LEN].map(|more| keeps_after(LITTLE_OVERFLOW + more)), [false, false, true]);
    }
}
