//! How a transport whose devices reach memory by themselves takes part in a region's life.

use std::any::Any;
use std::sync::{Mutex, OnceLock};

use ucs::{Result, View, ViewMut, lock};

use super::access::Access;
use super::atomic::Atomic;

/// The devices that a domain has opened.
pub(crate) trait Devices: Any + Send + Sync {
    /// Whether there is just one, whose 64-bit atomics are atomic only with its own.
    fn has_private_atomics(&self) -> bool;

    /// Registers a region for peers, unless it is revoked, and gives the devices' field of its key.
    ///
    /// # Safety
    /// `bytes` are those of the region that owns `pins`.
    unsafe fn expose(&self, pins: &Pins, bytes: View<'_>, token: u64, access: Access) -> Vec<u8>;
}

/// One region's registrations with [`Devices`]. They are dropped before its memory.
pub(crate) trait Registrations: Any + Send {
    /// Ends peers' access before it returns.
    fn revoke(&mut self);

    /// Has the device apply an operation to an aligned word, if peers can reach the region through it.
    fn apply(&self, atomic: Atomic, offset: usize) -> Option<Result<u64>>;
}

/// A region's place for its [`Registrations`].
#[derive(Default)]
pub(crate) struct Pins {
    /// Set with the first key: whether 64-bit atomics are the device's alone to make.
    confined: OnceLock<bool>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_revoked: bool,
    registrations: Option<Box<dyn Registrations>>,
}

impl Pins {
    /// Whether only the device makes 64-bit atomics, so that local peers must not map the region.
    #[inline]
    pub fn is_confined(&self) -> bool {
        self.confined.get() == Some(&true)
    }

    /// Settles [`is_confined`](Self::is_confined), unless an earlier key has.
    pub(super) fn settle(&self, confines: impl FnOnce() -> bool) {
        self.confined.get_or_init(confines);
    }

    /// Gives `action` the registrations, and tells it whether the region is revoked.
    #[allow(dead_code, reason = "a build may have no transport with such devices")]
    pub fn with<R: Registrations + Default, T>(&self, action: impl FnOnce(&mut R, bool) -> T) -> T {
        let State { is_revoked, registrations } = &mut *lock(&self.state);
        let registrations: &mut dyn Any = &mut **registrations.get_or_insert_with(|| Box::new(R::default()));
        action(registrations.downcast_mut().expect("only one transport registers memory"), *is_revoked)
    }

    pub(super) fn revoke(&self) {
        let mut state = lock(&self.state);
        state.is_revoked = true;
        state.registrations.iter_mut().for_each(|registrations| registrations.revoke());
    }

    /// Applies an operation to the region `bytes`, so that it is atomic with those that peers make on the device.
    #[inline]
    pub(super) fn apply(&self, atomic: Atomic, bytes: ViewMut<'_>, offset: usize) -> Result<u64> {
        if atomic.wide && self.is_confined() {
            return self.apply_on_device(atomic, bytes, offset);
        }
        atomic.apply(bytes, offset)
    }

    #[inline(never)]
    fn apply_on_device(&self, atomic: Atomic, mut bytes: ViewMut<'_>, offset: usize) -> Result<u64> {
        bytes.reborrow().word64(offset)?;
        let state = lock(&self.state);
        let applied = state.registrations.as_ref().and_then(|registrations| registrations.apply(atomic, offset));
        applied.unwrap_or_else(|| atomic.apply(bytes, offset))
    }
}
