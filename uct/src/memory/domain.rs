//! The memory domain.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::{fmt, io};

use ucs::{AsyncContext, Error, Result, Settings, error};

use super::access::Access;
use super::attached::Attached;
use super::backing::Backing;
use super::exports::Exports;
use super::file::{Location, Source};
use super::key::Reach;
use super::listing::Listed;
use super::peers::{Owner, PeerRegion, Peers};
use super::pins::Devices;
use super::region::Region;
use super::table::Table;
use super::user_file::UserFile;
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
    is_simulated: bool,
}

impl MemoryDomain {
    /// Makes a domain and starts its async thread.
    pub fn new(settings: Settings) -> Result<Self> {
        Self::open(settings, AsyncContext::threaded()?, false)
    }

    pub(crate) fn with_async_context(settings: Settings, events: AsyncContext) -> Result<Self> {
        Self::open(settings, events, true)
    }

    fn open(settings: Settings, events: AsyncContext, is_simulated: bool) -> Result<Self> {
        let exports = Exports::new(&settings, events)?;
        if exports.allows_attach() && *settings.shm_ptracer() {
            sys::admit_tracers();
        }
        Ok(Self(Arc::new(Domain { host: sys::host_id(), settings, exports, peers: Peers::default(), is_simulated })))
    }

    /// Whether one thread plays all its workers and its async thread.
    pub(crate) fn is_simulated(&self) -> bool {
        self.0.is_simulated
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
        exports.serve_files(|server| Acceptor::open_local(self, self.id(), server))?;
        let allocation = exports.arena().allocate(len, access, token, address);
        let allocation = allocation.map_err(|error| Error::system(format_args!("allocating {len} bytes"), error))?;
        Ok(Region::new(exports.clone(), Backing::allocated(allocation, len), access, token))
    }

    /// Makes a region of a vector's bytes, where they are. [`Region::into_vec`] gives the vector back.
    ///
    /// Peers reach it through the owner's interface, which must make progress or be
    /// [served](crate::Interface::serve). On shared memory, zcopy operations go by cross-memory attach where the system
    /// allows it, and need neither.
    pub fn register(&self, bytes: Vec<u8>, access: Access) -> Result<Region> {
        Ok(Region::new(self.0.exports.clone(), Backing::vector(bytes), access, sys::random()?))
    }

    /// [`register`](Self::register), for memory whose lifetime the caller manages.
    ///
    /// # Safety
    /// `len` bytes at `start` must stay valid for whatever is done through the region, its spans and
    /// its keys, and no Rust reference may cover bytes that are being changed that way. Peers' access
    /// ends when [`Region::revoke`] returns, or the last handle is dropped. Until then an RDMA device may use the
    /// region's pages for any buffer at these addresses, so they must not be mapped anew. Page protection does not keep
    /// such a device out, nor a short put or get from this host: `access` does.
    pub unsafe fn register_raw(&self, start: *mut u8, len: usize, access: Access) -> Result<Region> {
        if start.is_null() && len > 0 {
            return Err(error!(InvalidArgument, "{len} bytes at a null address"));
        }
        // SAFETY: the caller's promise, and the check above.
        let backing = unsafe { Backing::borrowed(start, len) };
        Ok(Region::new(self.0.exports.clone(), backing, access, sys::random()?))
    }

    /// Makes a region of `len` bytes at `offset` of a file that is open for reading and writing: a memory file, a file
    /// in `/dev/shm`, or huge pages. It maps the file itself, and so shares the bytes with the caller's own mappings.
    ///
    /// If the file is sealed with `F_SEAL_SHRINK`, local peers map it as they do an allocated region. Otherwise they
    /// reach it as they do a [registered](Self::register) one, so that they survive its shrinking; this process, as
    /// with any mapping, gets SIGBUS if it touches a page that has gone.
    pub fn register_file(&self, file: impl AsFd, offset: u64, len: usize, access: Access) -> Result<Region> {
        let backing = Backing::file(UserFile::map(file.as_fd(), offset, len)?);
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

    /// Runs calls of cross-memory attach, so that peers know why their requests wait.
    #[inline]
    pub(crate) fn while_attaching<T>(&self, calls: impl FnOnce() -> T) -> T {
        match self.0.exports.gates() {
            Some(gates) => gates.while_attaching(calls),
            None => calls(),
        }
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
        let peers = &self.0.peers;
        let known = peers.find(owner, location, token).filter(|known| !(retries && known.is_useless()));
        known.unwrap_or_else(|| peers.attach(&self.owner(owner, location), location, token))
    }

    /// Finds the best way to a region of the local domain `owner` that was not allocated. It asks the owner for
    /// nothing. Unless it `attaches`, it only maps. An error says why attaching is not possible.
    pub(crate) fn reach(&self, owner: u64, listed: Listed, token: u64, attaches: bool) -> io::Result<Reach> {
        let (peers, attaches) = (&self.0.peers, attaches && self.0.exports.allows_attach());
        let found = self.owner(owner, listed.record);
        let opened = peers.open_record(&found, listed.record, token);
        let Some((record, description)) = (if attaches { opened? } else { opened.ok().flatten() }) else {
            return Ok(Reach::Messages);
        };
        if let Source::Sealed(_) = description.source
            && let Some(region) = peers.map_at_once(&found, listed.record, token)
        {
            return Ok(Reach::Mapping(region));
        }
        if !attaches || description.source == Source::Allocated {
            return Ok(Reach::Messages);
        }
        if listed.board.file != listed.record.file {
            return Err(io::Error::other("the region's record is not in its board's file"));
        }
        let board = peers.board(&self.owner(owner, listed.board), listed.board, listed.board_token.get());
        let board = board.ok_or_else(|| io::Error::other("the owner does not allow it"))?;
        Ok(Reach::Attach(Arc::new(Attached::new(record, token, description, board)?)))
    }

    fn owner(&self, id: u64, location: Location) -> Owner<'_> {
        let exports = &self.0.exports;
        let file = (id == self.id()).then(|| exports.arena().descriptor(location.file.get())).flatten();
        Owner { id, file, address: local_address(self.settings(), id).ok(), events: exports.events() }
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
