//! A region's registrations with devices, which live no longer than the region, and their field of its key.
//!
//! ```text
//! | (adapter (1), atomics (1), remote key (4)) ... |
//! ```

use std::sync::{Arc, Once};

use ucs::{Result, View};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::adapter::{Adapter, Adapters, Atomicity};
use super::buffers::FRAME;
use super::cost::SHORTEST_STRIPED;
use super::ibv::Memory;
use super::queue_pair::Remote;
use super::quota::Quota;
use crate::memory::pins::{Devices, Pins, Registrations};
use crate::memory::{Access, Atomic, RemoteKey};

/// What one of the owner's adapters lets peers do to a region.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Grant {
    pub(super) adapter: u8,
    pub(super) atomics: u8,
    pub(super) rkey: U32,
}

const _: () = assert!(size_of::<Grant>() == 6);

impl Grant {
    /// Those in a key. Damaged ones count as none.
    pub fn all_of(key: &RemoteKey) -> &[Self] {
        <[Self]>::ref_from_bytes(key.grants()).unwrap_or_default()
    }

    pub fn find(grants: &[Self], adapter: u8) -> Option<&Self> {
        grants.iter().find(|grant| grant.adapter == adapter)
    }
}

/// The address at which devices know a region. Remote keys are short and soon reused, so the address
/// carries 32 bits of the region's token: a stale key then misses. The rest keeps huge pages aligned.
pub(super) fn base(token: u64, start: u64) -> u64 {
    ((token ^ (token >> 32)) & 0xFFFF_FFFF) << 30 | (start & ((1 << 30) - 1))
}

/// The token and the start of which `address` is the [`base`].
pub(super) fn split(address: u64) -> (u64, u64) {
    (address >> 30, address & ((1 << 30) - 1))
}

#[derive(Default)]
struct Registered {
    /// For peers. `None` failed, and is not tried again.
    remote: Vec<(Arc<Adapter>, Option<Memory>)>,
    /// The adapters that are to have such, if not all.
    chosen: Option<Vec<u8>>,
    /// For our own requests, by adapter and by whether they write. Revoking leaves these alone.
    local: Vec<(u8, bool, Option<Arc<Memory>>)>,
    /// For the receivers of messages, by adapter. Each loan holds it too, so revoking spares the sends that are under way.
    lent: Vec<(u8, Option<Arc<Memory>>)>,
    /// The bytes that our own requests would have moved in place, had it been registered for them.
    copied: usize,
    /// For `local`, `lent`, and those of `remote` that serve only rails.
    quota: Vec<Quota>,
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

impl Devices for Adapters {
    fn has_private_atomics(&self) -> bool {
        // Rails carry no atomics.
        let with_links = Vec::from_iter(self.in_use().into_iter().filter(|&(_, has_links)| has_links));
        matches!(&with_links[..], [(only, _)] if only.atomicity == Atomicity::Device)
    }

    unsafe fn expose(&self, pins: &Pins, bytes: View<'_>, token: u64, access: Access) -> Vec<u8> {
        let (adapters, confined) = (self.in_use(), pins.is_confined());
        let has_atomics =
            |adapter: &Adapter| if confined { adapter.index == 0 } else { adapter.atomicity == Atomicity::Global };
        pins.with(|state: &mut Registered, is_revoked| {
            if !(is_revoked || bytes.is_empty() || access.is_empty()) {
                for (adapter, has_links) in adapters.into_iter() {
                    let is_wanted = state.chosen.as_ref().is_none_or(|chosen| chosen.contains(&adapter.index))
                        && (has_links || bytes.len() >= SHORTEST_STRIPED);
                    if !is_wanted || state.remote.iter().any(|(known, _)| known.index == adapter.index) {
                        continue;
                    }
                    let access = if has_atomics(&adapter) { access } else { access - Access::ATOMIC };
                    let base = base(token, bytes.as_ptr().addr() as u64);
                    // SAFETY: a region lets peers do that until it is revoked, which drops the registration.
                    let register =
                        || or_warn(unsafe { Memory::register(&adapter.context, bytes, base, access, false) });
                    let memory = if has_links { register() } else { within(&mut state.quota, bytes, register) };
                    state.remote.push((adapter, memory));
                }
            }
            let grants = state.remote.iter().filter_map(|(adapter, memory)| {
                let rkey = memory.as_ref()?.rkey.into();
                Some(Grant { adapter: adapter.index, atomics: has_atomics(adapter).into(), rkey })
            });
            grants.collect::<Vec<_>>().as_bytes().to_vec()
        })
    }
}

impl Registrations for Registered {
    fn revoke(&mut self) {
        self.remote.clear();
        self.lent.clear();
    }

    fn apply(&self, atomic: Atomic, offset: usize) -> Option<Result<u64>> {
        let (adapter, Some(memory)) = self.remote.first()? else { return None };
        let word = Remote { address: memory.base + offset as u64, rkey: memory.rkey };
        (!adapter.context.is_inherited()).then(|| adapter.apply(atomic, word))
    }
}

/// The registration of the region `bytes`, which owns `pins`, for our own requests. Regions are often made for one short
/// operation, so it is made only when they have `moved` more than a bounce buffer holds.
pub(super) fn local(
    pins: &Pins,
    adapter: &Adapter,
    bytes: View<'_>,
    filled: bool,
    moved: usize,
) -> Option<Arc<Memory>> {
    pins.with(|Registered { local, copied, quota, .. }, _| {
        let serves = |(index, writes, memory): &&(u8, bool, Option<_>)| {
            *index == adapter.index && (*writes == filled || *writes && memory.is_some())
        };
        if let Some((.., memory)) = local.iter().find(serves) {
            return memory.clone();
        }
        *copied = copied.saturating_add(moved);
        if *copied <= FRAME {
            return None;
        }
        local.push((adapter.index, filled, within(quota, bytes, || register_own(adapter, bytes, filled))));
        local.last()?.2.clone()
    })
}

/// Has the keys that are packed from now on open the region that owns `pins` on these adapters alone.
pub(super) fn choose(pins: &Pins, adapters: Vec<u8>) {
    pins.with(|Registered { chosen, .. }, _| *chosen = Some(adapters));
}

/// Makes a registration that only saves time, if the share for those has room.
fn within<T>(quota: &mut Vec<Quota>, bytes: View<'_>, register: impl FnOnce() -> Option<T>) -> Option<T> {
    let taken = Quota::take(bytes.len())?;
    register().inspect(|_| quota.push(taken))
}

/// Registers bytes at their own address, for our own requests.
pub(super) fn register_own(adapter: &Adapter, bytes: View<'_>, filled: bool) -> Option<Arc<Memory>> {
    let base = bytes.as_ptr().addr() as u64;
    // SAFETY: peers may do nothing.
    or_warn(unsafe { Memory::register(&adapter.context, bytes, base, Access::empty(), filled) }).map(Arc::new)
}

/// Whether [`lent`] has not failed for a region.
pub(super) fn may_lend(pins: &Pins, adapter: &Adapter) -> bool {
    pins.with(|Registered { lent, .. }, _| {
        !lent.iter().any(|(index, memory)| *index == adapter.index && memory.is_none())
    })
}

/// The registration through which peers read messages out of the region `bytes`, which owns `pins`. Its key and its
/// address tell nothing of those that let peers write.
pub(super) fn lent(pins: &Pins, adapter: &Adapter, bytes: View<'_>) -> Option<Arc<Memory>> {
    pins.with(|Registered { lent, quota, .. }, _| {
        if let Some((_, memory)) = lent.iter().find(|(index, _)| *index == adapter.index) {
            return memory.clone();
        }
        // A loan has one address for all ports.
        let known = lent.iter().find_map(|(_, memory)| Some(memory.as_ref()?.base));
        let base = known.or_else(|| Some(base(ucs::random().ok()?, bytes.as_ptr().addr() as u64)))?;
        // SAFETY: peers may only read.
        let register = || or_warn(unsafe { Memory::register(&adapter.context, bytes, base, Access::READ, false) });
        lent.push((adapter.index, within(quota, bytes, || register().map(Arc::new))));
        lent.last()?.1.clone()
    })
}
