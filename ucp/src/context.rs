//! What a process's workers share.

use std::os::fd::AsFd;
use std::sync::Arc;

use ucs::{Result, Settings, error};
use uct::{Access, Device, MemoryDomain, Region};

use crate::gpu::{GpuBuffer, GpuDomain, GpuRegion};

/// Settings, memory that peers can reach, and one background thread for setting up connections.
///
/// It is `Send` and `Sync`, and clones are handles to the same context. Its regions can be reached
/// through any of its workers.
#[derive(Clone, Debug)]
pub struct Context {
    domain: MemoryDomain,
    devices: Vec<Device>,
    gpu: Arc<GpuDomain>,
}

impl Context {
    /// Makes a context. It fails if the settings leave no transport.
    pub fn new(settings: Settings) -> Result<Self> {
        Self::on(MemoryDomain::new(settings)?)
    }

    pub(crate) fn on(domain: MemoryDomain) -> Result<Self> {
        let (devices, settings) = (domain.devices()?, domain.settings());
        let [transports, wanted] = ["UCX_TLS", "UCX_NET_DEVICES"].map(|name| settings.get(name).unwrap_or_default());
        if devices.is_empty() {
            return Err(error!(
                InvalidSetting,
                "UCX_TLS={transports:?} and UCX_NET_DEVICES={wanted:?} leave no transport"
            ));
        }
        settings.warn_of_misspellings();
        // Verbs sets up its connections over IP devices.
        let has_verbs = devices.iter().any(|device| device.transport == uct::Transport::Verbs);
        let wants_verbs = settings.transports().named().iter().any(|name| name == "verbs");
        let networked = has_verbs || wants_verbs || settings.transports().allows("tcp");
        let serves_verbs = |name: &str| has_verbs && std::path::Path::new("/sys/class/net").join(name).exists();
        for name in settings.net_devices().named().iter().filter(|name| networked && !serves_verbs(name)) {
            if !devices.iter().any(|device| device.name.to_lowercase().starts_with(&name.to_lowercase())) {
                tracing::warn!("UCX_NET_DEVICES names {name:?}, which no allowed transport has");
            }
        }
        Ok(Self { gpu: GpuDomain::new(domain.clone()), domain, devices })
    }

    pub(crate) fn domain(&self) -> &MemoryDomain {
        &self.domain
    }

    pub(crate) fn gpu(&self) -> &Arc<GpuDomain> {
        &self.gpu
    }

    /// The settings that it was made with.
    pub fn settings(&self) -> &Settings {
        self.domain.settings()
    }

    /// The transports and devices that its workers use.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// Allocates a region of zeros. Peers on this host map it, so puts, gets, atomics and large messages
    /// are plain copies. All such regions share one descriptor.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region> {
        self.domain.allocate(len, access)
    }

    /// [`allocate`](Self::allocate), at a page-aligned address where nothing is mapped yet.
    pub fn allocate_at(&self, address: usize, len: usize, access: Access) -> Result<Region> {
        self.domain.allocate_at(address, len, access)
    }

    /// Makes a region of a vector's bytes, where they are. Peers on this host reach it by cross-memory attach where the
    /// system allows that. Their atomics, and all other peers, are served when a worker makes progress.
    pub fn register(&self, bytes: Vec<u8>, access: Access) -> Result<Region> {
        self.domain.register(bytes, access)
    }

    /// Makes a region of `len` bytes at `offset` of a file. Peers on this host map it if the file is sealed against
    /// shrinking; see [`MemoryDomain::register_file`].
    pub fn register_file(&self, file: impl AsFd, offset: u64, len: usize, access: Access) -> Result<Region> {
        self.domain.register_file(file, offset, len, access)
    }

    /// Makes a region of GPU memory. There are no atomic operations on that, so `access` may grant only reading and writing.
    pub fn register_gpu(&self, buffer: GpuBuffer, access: Access) -> Result<GpuRegion> {
        self.gpu.register(buffer, access)
    }

    /// [`register`](Self::register), for memory whose lifetime the caller manages.
    ///
    /// # Safety
    /// As for [`MemoryDomain::register_raw`].
    pub unsafe fn register_raw(&self, start: *mut u8, len: usize, access: Access) -> Result<Region> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.domain.register_raw(start, len, access) }
    }
}
