//! `ucp_rkey_h`.

use ucp::RemoteKey;

pub(crate) struct Key {
    engine: RemoteKey,
    packed: Box<[u8]>,
}

impl Key {
    pub(crate) fn new(engine: RemoteKey, packed: &[u8]) -> Self {
        Self { engine, packed: packed.into() }
    }

    /// The engine's key, and the offset of a remote address. One below the region wraps, and so fails the engine's check.
    #[inline]
    pub(crate) fn locate(&self, address: u64) -> (&RemoteKey, u64) {
        (&self.engine, address.wrapping_sub(self.engine.remote_start()))
    }

    pub(crate) fn packed(&self) -> &[u8] {
        &self.packed
    }
}
