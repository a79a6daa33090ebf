//! Where a port is, as its peers see it.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::adapter::Adapter;
use super::buffers::ZEROS;
use super::port::Path;
use super::queue_pair::Remote;

/// It begins an interface's route.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct PortAddress {
    pub path: Path,
    pub adapter: u8,
    flush_target: U64,
    flush_key: U32,
}

const _: () = assert!(size_of::<PortAddress>() == 35);

impl PortAddress {
    pub fn of(adapter: &Adapter) -> Self {
        let flush_target = &adapter.flush_target.memory;
        let (path, adapter) = (adapter.port.path, adapter.index);
        Self { path, adapter, flush_target: (flush_target.base + ZEROS).into(), flush_key: flush_target.rkey.into() }
    }

    pub fn flush_target(&self) -> Remote {
        Remote { address: self.flush_target.get(), rkey: self.flush_key.get() }
    }
}
