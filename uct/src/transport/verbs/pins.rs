//! A region's registrations with devices, which live no longer than the region, and their part of its key.
//!
//! ```text
//! | the key of every transport | (adapter (1), atomics (1), remote key (4)) ... |
//! ```

use std::sync::{Arc, Mutex, Once, OnceLock};

use ucs::{Result, View, ViewMut, lock};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::adapter::{Adapter, Adapters, Atomicity};
use super::ibv::Memory;
use super::queue_pair::Remote;
use crate::{Access, Atomic};

/// What one of the owner's adapters lets peers do to a region.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Grant {
    pub(super) adapter: u8,
    pub(super) atomics: u8,
    pub(super) rkey: U32,
}

const _: () = assert!(size_of::<Grant>() == 6);

/// The address at which devices know a region. Remote keys are short and soon reused, so the address
/// carries 32 bits of the region's token: a stale key then misses. The rest keeps huge pages aligned.
pub(super) fn base(token: u64, start: u64) -> u64 {
    ((token ^ (token >> 32)) & 0xFFFF_FFFF) << 30 | (start & ((1 << 30) - 1))
}

#[derive(Default)]
pub(crate) struct Pins {
    /// Set with the first key: whether 64-bit atomics are the first adapter's alone to make.
    confined: OnceLock<bool>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    revoked: bool,
    /// For peers. `None` failed, and is not tried again.
    remote: Vec<(Arc<Adapter>, Option<Memory>)>,
    /// For our own requests, by adapter and by whether they write. Revoking leaves these alone.
    local: Vec<(u8, bool, Option<Arc<Memory>>)>,
}

/// Warns only once: a limit that is too low for one large message is too low for each.
pub(super) fn or_warn(registered: Result<Memory>) -> Option<Memory> {
    static WARNED: Once = Once::new();
    let report = |error: &_| {
        tracing::debug!("{error}");
        WARNED.call_once(|| tracing::warn!("memory that cannot be registered will be copied: {error}"));
    };
    registered.inspect_err(report).ok()
}

impl Pins {
    fn is_confined(&self) -> bool {
        self.confined.get() == Some(&true)
    }

    /// Registers a region with the adapters in use. Gives their part of its key, and whether peers may map it.
    ///
    /// # Safety
    /// `bytes` are those of the region that owns `self`.
    pub unsafe fn expose(&self, adapters: &Adapters, bytes: View<'_>, token: u64, access: Access) -> (Vec<u8>, bool) {
        let (adapters, alone) = adapters.in_use();
        let mut state = lock(&self.state);
        let wants_atomics = access.contains(Access::ATOMIC);
        let confined =
            *self.confined.get_or_init(|| alone && wants_atomics && adapters[0].atomicity == Atomicity::Device);
        let has_atomics =
            |adapter: &Adapter| if confined { adapter.index == 0 } else { adapter.atomicity == Atomicity::Global };
        if !(state.revoked || bytes.is_empty() || access.is_empty()) {
            for adapter in adapters.into_iter().skip(state.remote.len()) {
                let access = if has_atomics(&adapter) { access } else { access - Access::ATOMIC };
                let base = base(token, bytes.as_ptr().addr() as u64);
                // SAFETY: a region lets peers do that until it is revoked, which drops the registration.
                let memory = or_warn(unsafe { Memory::register(&adapter.context, bytes, base, access, false) });
                state.remote.push((adapter, memory));
            }
        }
        let grants = state.remote.iter().filter_map(|(adapter, memory)| {
            let rkey = memory.as_ref()?.rkey.into();
            Some(Grant { adapter: adapter.index, atomics: has_atomics(adapter).into(), rkey })
        });
        (grants.collect::<Vec<_>>().as_bytes().to_vec(), !confined)
    }

    /// Ends peers' access before it returns.
    pub fn revoke(&self) {
        let mut state = lock(&self.state);
        state.revoked = true;
        state.remote.clear();
    }

    /// The registration for our own requests.
    ///
    /// # Safety
    /// `bytes` are those of the region that owns `self`, and the result is dropped before that region.
    pub(super) unsafe fn local(&self, adapter: &Adapter, bytes: View<'_>, filled: bool) -> Option<Arc<Memory>> {
        let local = &mut lock(&self.state).local;
        if let Some((.., memory)) = local.iter().find(|(index, writes, _)| *index == adapter.index && *writes >= filled)
        {
            return memory.clone();
        }
        let base = bytes.as_ptr().addr() as u64;
        // SAFETY: the caller's promise.
        let memory = or_warn(unsafe { Memory::register(&adapter.context, bytes, base, Access::empty(), filled) });
        local.push((adapter.index, filled, memory.map(Arc::new)));
        local.last()?.2.clone()
    }

    /// Applies an operation to the region `bytes`, so that it is atomic with those that peers make on the device.
    #[inline]
    pub fn apply(&self, atomic: Atomic, bytes: ViewMut<'_>, offset: usize) -> Result<u64> {
        if atomic.wide && self.is_confined() {
            self.apply_on_device(atomic, bytes, offset)
        } else {
            atomic.apply(bytes, offset)
        }
    }

    #[inline(never)]
    fn apply_on_device(&self, atomic: Atomic, mut bytes: ViewMut<'_>, offset: usize) -> Result<u64> {
        bytes.reborrow().word64(offset)?;
        match lock(&self.state).remote.first() {
            Some((adapter, Some(memory))) if !adapter.context.is_inherited() => {
                adapter.apply(atomic, Remote { address: memory.base + offset as u64, rkey: memory.rkey })
            }
            // No peer can reach it through the device.
            _ => atomic.apply(bytes, offset),
        }
    }
}
