//! The memory domain.

use std::fmt;
use std::sync::Arc;

use ucs::{AsyncContext, Error, Result, Settings, error};

use super::access::Access;
use super::backing::Backing;
use super::exports::Exports;
use super::file::Location;
use super::peers::{Owner, PeerRegion, Peers};
use super::pins::Devices;
use super::region::Region;
use super::table::Table;
use crate::acceptor::{Acceptor, Host, local_address};
use crate::sys;

/// Holds regions for the interfaces opened on it, whatever their transports, and runs their async thread.
///
/// Clones are handles to the same domain. Regions and interfaces keep it alive.
#[derive(Clone)]
pub struct MemoryDomain(Arc<Domain>);

struct Domain {
    host: u64,
    settings: Settings,
    exports: Arc<Exports>,
    peers: Peers,
}

impl MemoryDomain {
    /// Makes a domain and starts its async thread.
    pub fn new(settings: Settings) -> Result<Self> {
        Self::with_async_context(settings, AsyncContext::threaded()?)
    }

    pub(crate) fn with_async_context(settings: Settings, events: AsyncContext) -> Result<Self> {
        let exports = Exports::new(events)?;
        Ok(Self(Arc::new(Domain { host: sys::host_id(), settings, exports, peers: Peers::default() })))
    }

    /// The settings that it was made with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// The context that sets up connections. Handlers added to it must not block.
    pub fn async_context(&self) -> &AsyncContext {
        self.0.exports.events()
    }

    /// Allocates a region of zeros, aligned to a page. Local peers map it, which is the fastest way
    /// to reach it. All of a domain's regions share one descriptor, unless `ulimit -f` is lower than their sum.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region> {
        self.allocate_region(len, access, None)
    }

    /// [`allocate`](Self::allocate), at a page-aligned address where nothing is mapped yet.
    pub fn allocate_at(&self, address: usize, len: usize, access: Access) -> Result<Region> {
        self.allocate_region(len, access, Some(address))
    }

    fn allocate_region(&self, len: usize, access: Access, address: Option<usize>) -> Result<Region> {
        let (exports, token) = (&self.0.exports, sys::random()?);
        // `self` reaches the regions of this process's other domains the same way.
        if ["shm", "self"].iter().any(|name| self.settings().transports().allows(name)) {
            exports.serve_files(|server| Acceptor::open_local(self, self.id(), server))?;
        }
        let allocation = exports.arena().allocate(len, access, token, address);
        let allocation = allocation.map_err(|error| Error::system(format_args!("allocating {len} bytes"), error))?;
        Ok(Region::new(exports.clone(), Backing::allocated(allocation, len), access, token))
    }

    /// Makes a region of a vector's bytes, where they are. [`Region::into_vec`] gives the vector back.
    ///
    /// Peers reach it through the owner's interface, which must make progress or be
    /// [served](crate::Interface::serve).
    pub fn register(&self, bytes: Vec<u8>, access: Access) -> Result<Region> {
        Ok(Region::new(self.0.exports.clone(), Backing::vector(bytes), access, sys::random()?))
    }

    /// [`register`](Self::register), for memory whose lifetime the caller manages.
    ///
    /// # Safety
    /// `len` bytes at `start` must stay valid for whatever is done through the region, its spans and
    /// its keys, and no Rust reference may cover bytes that are being changed that way. Peers' access
    /// ends when [`Region::revoke`] returns, or the last handle is dropped.
    pub unsafe fn register_raw(&self, start: *mut u8, len: usize, access: Access) -> Result<Region> {
        if start.is_null() && len > 0 {
            return Err(error!(InvalidArgument, "{len} bytes at a null address"));
        }
        // SAFETY: the caller's promise, and the check above.
        let backing = unsafe { Backing::borrowed(start, len) };
        Ok(Region::new(self.0.exports.clone(), backing, access, sys::random()?))
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.exports.id()
    }

    pub(crate) fn host(&self) -> u64 {
        self.0.host
    }

    pub(crate) fn table(&self) -> &Table {
        self.0.exports.table()
    }

    /// The state of the transport whose devices register this domain's regions.
    #[allow(dead_code, reason = "a build may have no such transport")]
    pub(crate) fn registering_devices<D: Devices + Default>(&self) -> &D {
        self.0.exports.devices_or_default()
    }

    /// Records that peers may reach its regions by way of a processor.
    pub(crate) fn note_processor_access(&self) {
        self.0.exports.note_processor_access();
    }

    /// Maps a region of the local domain `owner`, or starts to. It never waits. Only with `retries` does it try one
    /// again that it could not map lately.
    pub(crate) fn attach(&self, owner: u64, location: Location, token: u64, retries: bool) -> Arc<PeerRegion> {
        let Domain { exports, peers, .. } = &*self.0;
        peers.find(owner, location, token).filter(|known| !(retries && known.is_useless())).unwrap_or_else(|| {
            let file = (owner == self.id()).then(|| exports.arena().descriptor(location.file.get())).flatten();
            let owner = Owner {
                id: owner,
                file,
                address: local_address(self.settings(), owner).ok(),
                events: exports.events(),
            };
            peers.attach(&owner, location, token)
        })
    }

    /// Lets go of a departed peer's memory.
    pub(crate) fn forget_regions_of(&self, owner: u64) {
        self.0.peers.forget(owner);
    }
}

impl Host for MemoryDomain {
    fn settings(&self) -> &Settings {
        self.settings()
    }

    fn async_context(&self) -> &AsyncContext {
        self.async_context()
    }
}

impl fmt::Debug for MemoryDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MemoryDomain({:016x})", self.id())
    }
}
