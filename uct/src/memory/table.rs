//! The regions of a domain, by name: where a target checks remote access.

use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use slab::Slab;
use ucs::{Result, View, ViewMut};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::access::{Access, check, revoked};
use super::atomic::Atomic;
use super::backing::Backing;
use super::by_address::ByAddress;
use super::pins::Pins;

/// Names a region on the wire. The generation tells apart the users of a slot; the token cannot be guessed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct RegionName {
    pub slot: U32,
    pub generation: U32,
    pub token: U64,
}

const _: () = assert!(size_of::<RegionName>() == 16);

struct Entry {
    name: RegionName,
    access: Access,
    backing: Arc<Backing>,
}

/// Accesses hold the lock for reading, so none is under way once `remove` returns.
#[derive(Default)]
pub(crate) struct Table(RwLock<(Slab<Entry>, u32, ByAddress)>);

fn addresses(bytes: View<'_>) -> Range<usize> {
    bytes.as_ptr().addr()..bytes.as_ptr().addr().saturating_add(bytes.len())
}

impl Table {
    pub(super) fn insert(&self, token: u64, access: Access, backing: Arc<Backing>) -> RegionName {
        let (entries, generation, by_address) = &mut *self.0.write().unwrap_or_else(PoisonError::into_inner);
        *generation = generation.wrapping_add(1);
        let entry = entries.vacant_entry();
        let name =
            RegionName { slot: U32::new(entry.key() as u32), generation: U32::new(*generation), token: token.into() };
        by_address.insert(addresses(backing.view().into_view()), entry.key());
        entry.insert(Entry { name, access, backing });
        name
    }

    pub(super) fn remove(&self, name: RegionName) {
        let (entries, _, by_address) = &mut *self.0.write().unwrap_or_else(PoisonError::into_inner);
        let slot = name.slot.get() as usize;
        if entries.get(slot).is_some_and(|entry| entry.name == name) {
            by_address.remove(addresses(entries.remove(slot).backing.view().into_view()), slot);
        }
    }

    fn with_entry<T>(&self, name: RegionName, action: impl FnOnce(&Entry) -> Result<T>) -> Result<T> {
        let (entries, ..) = &*self.0.read().unwrap_or_else(PoisonError::into_inner);
        action(entries.get(name.slot.get() as usize).filter(|entry| entry.name == name).ok_or_else(revoked)?)
    }

    /// Shows the pins and the bytes of each region that holds `bytes` and grants `needed`, until `pick` gives something.
    pub fn find_around<T>(
        &self,
        bytes: View<'_>,
        needed: Access,
        mut pick: impl FnMut(&Pins, View<'_>) -> Option<T>,
    ) -> Option<T> {
        let (entries, _, by_address) = &*self.0.read().unwrap_or_else(PoisonError::into_inner);
        let around = by_address.around(addresses(bytes)).map(|slot| &entries[slot]);
        around
            .filter(|entry| entry.access.contains(needed))
            .find_map(|entry| pick(entry.backing.pins(), entry.backing.view().into_view()))
    }

    /// Runs `action` on a range of a region, if the name, the rights and the bounds allow it.
    pub fn access<T>(
        &self,
        name: RegionName,
        offset: u64,
        len: usize,
        needed: Access,
        action: impl FnOnce(ViewMut<'_>) -> Result<T>,
    ) -> Result<T> {
        self.with_entry(name, |entry| {
            let memory = entry.backing.view();
            check(offset, len, needed, memory.len() as u64, entry.access)?;
            action(memory.part(offset as usize, len))
        })
    }

    /// Applies an atomic operation, after the same checks.
    pub fn apply(&self, name: RegionName, offset: u64, atomic: Atomic) -> Result<u64> {
        self.with_entry(name, |entry| {
            check(offset, atomic.size(), Access::ATOMIC, entry.backing.view().len() as u64, entry.access)?;
            entry.backing.apply(atomic, offset as usize)
        })
    }
}
