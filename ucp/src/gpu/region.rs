//! GPU memory that peers reach with a key, and what a context keeps for GPUs.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use ucs::{Error, Result, error, lock};
use uct::raw::{LocalServer, RawMemoryDomain, RawRemoteKey};
use uct::{Access, MemoryDomain, RemoteKey};

use super::admission::Admission;
use super::export::{self, Export};
use super::memory::GpuBuffer;

/// A region, as those who serve its peers see it.
pub struct Exposed {
    pub buffer: GpuBuffer,
    pub access: Access,
    /// Closed when it is revoked.
    pub admission: Admission,
}

/// One for each context. It costs nothing until it is used.
pub struct GpuDomain {
    domain: MemoryDomain,
    /// By their tokens, which are random.
    regions: Mutex<HashMap<u64, Arc<Exposed>>>,
    /// Where importers ask for leases, with its id.
    server: Mutex<Option<(u64, LocalServer)>>,
}

impl GpuDomain {
    pub fn new(domain: MemoryDomain) -> Arc<Self> {
        Arc::new(Self { domain, regions: Mutex::default(), server: Mutex::default() })
    }

    /// Fails if the settings turn GPU memory off.
    pub fn check_allowed(&self) -> Result<()> {
        if self.domain.settings().cuda() { Ok(()) } else { Err(error!(Unsupported, "UCX_TLS leaves out cuda")) }
    }

    pub fn register(self: &Arc<Self>, buffer: GpuBuffer, access: Access) -> Result<GpuRegion> {
        self.check_allowed()?;
        if access.contains(Access::ATOMIC) {
            return Err(error!(Unsupported, "there are no atomic operations on GPU memory; grant only READ and WRITE"));
        }
        // Held from now on, so that peers' mappings also outlast the operations that name its memory by address.
        let exports = buffer.exports(false).unwrap_or_default();
        let (token, exposed) = (ucs::random()?, Arc::new(Exposed { buffer, access, admission: Admission::default() }));
        lock(&self.regions).insert(token, exposed.clone());
        Ok(GpuRegion { domain: self.clone(), token, exposed, exports })
    }

    pub fn region(&self, token: u64) -> Option<Arc<Exposed>> {
        lock(&self.regions).get(&token).cloned()
    }

    /// The memory of a region that grants `access` and has all of `part`.
    pub fn around(&self, part: &GpuBuffer, access: Access) -> Option<GpuBuffer> {
        let end = |buffer: &GpuBuffer| buffer.address() + buffer.len() as u64;
        let covers = |whole: &GpuBuffer| whole.address() <= part.address() && end(part) <= end(whole);
        let regions = lock(&self.regions);
        let found = regions.values().find(|region| region.access.contains(access) && covers(&region.buffer));
        found.map(|region| region.buffer.clone())
    }

    /// The id by which importers find this context. It starts to listen for them.
    pub fn server(&self) -> Result<u64> {
        let mut server = lock(&self.server);
        if let Some((id, _)) = *server {
            return Ok(id);
        }
        let id = ucs::random()?;
        Ok(server.insert((id, self.domain.serve_locally(id, export::serve)?)).0)
    }

    /// Sends a request to another context's [`server`](Self::server).
    pub fn ask(&self, server: u64, request: [u64; 2]) -> Result<OwnedFd> {
        self.domain
            .ask_locally(server, request)
            .map_err(|error| Error::system("asking the owner for its memory", error))
    }
}

/// The token of a key to a [`GpuRegion`].
pub fn token_of(key: &RemoteKey) -> Option<u64> {
    key.foreign_token()
}

/// GPU memory that peers reach with a key, by puts, gets and batches. A worker of its context serves them when it makes
/// progress. Dropping it revokes it.
pub struct GpuRegion {
    domain: Arc<GpuDomain>,
    token: u64,
    exposed: Arc<Exposed>,
    exports: Vec<Arc<Export>>,
}

impl GpuRegion {
    /// The bytes that a peer passes to [`unpack_key`](crate::Operations::unpack_key).
    pub fn pack_key(&self) -> Vec<u8> {
        let Exposed { buffer, access, .. } = &*self.exposed;
        self.domain.domain.pack_foreign_key(self.token, buffer.address(), buffer.len() as u64, *access)
    }

    /// Makes its key fail from now on. When it returns no write can land any more, and no get sees later contents.
    ///
    /// It waits for the copies that this process has queued. If the memory is from [`GpuBuffer::from_raw`], it also waits
    /// for peers on this host to unmap it, for up to [`GPU_RECALL`](crate::limits::GPU_RECALL).
    pub fn revoke(&self) {
        if !self.exposed.buffer.gpu().is_inherited() {
            lock(&self.domain.regions).remove(&self.token);
            self.exposed.admission.close();
            self.exports.iter().for_each(|export| export.recall());
            self.exports.iter().for_each(|export| export.await_return());
        }
    }
}

impl Drop for GpuRegion {
    fn drop(&mut self) {
        self.revoke();
    }
}

impl fmt::Debug for GpuRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuRegion({} bytes, {:?})", self.exposed.buffer.len(), self.exposed.access)
    }
}

impl fmt::Debug for GpuDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GpuDomain")
    }
}
