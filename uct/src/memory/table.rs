//! The regions of a domain, by name: where a target checks remote access.

use std::sync::{Arc, PoisonError, RwLock};

use slab::Slab;
use ucs::{Result, ViewMut};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::access::{Access, check, revoked};
use super::atomic::Atomic;
use super::backing::Backing;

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
pub(crate) struct Table(RwLock<(Slab<Entry>, u32)>);

impl Table {
    pub(super) fn insert(&self, token: u64, access: Access, backing: Arc<Backing>) -> RegionName {
        let (entries, generation) = &mut *self.0.write().unwrap_or_else(PoisonError::into_inner);
        *generation = generation.wrapping_add(1);
        let entry = entries.vacant_entry();
        let name =
            RegionName { slot: U32::new(entry.key() as u32), generation: U32::new(*generation), token: token.into() };
        entry.insert(Entry { name, access, backing });
        name
    }

    pub(super) fn remove(&self, name: RegionName) {
        let (entries, _) = &mut *self.0.write().unwrap_or_else(PoisonError::into_inner);
        let slot = name.slot.get() as usize;
        if entries.get(slot).is_some_and(|entry| entry.name == name) {
            entries.remove(slot);
        }
    }

    fn with_entry<T>(&self, name: RegionName, action: impl FnOnce(&Entry) -> Result<T>) -> Result<T> {
        let (entries, _) = &*self.0.read().unwrap_or_else(PoisonError::into_inner);
        action(entries.get(name.slot.get() as usize).filter(|entry| entry.name == name).ok_or_else(revoked)?)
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
