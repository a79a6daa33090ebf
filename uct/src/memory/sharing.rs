//! Lending the files of allocated regions to local peers, and mapping theirs.
//!
//! The borrower sends a region's name to the owner's domain socket, and the owner's async thread
//! answers with the descriptor. Any failure only means that the region is reached by messages.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::net::{self, RecvFlags};
use rustix::param::page_size;
use ucs::{Interest, Result, lock};
use zerocopy::IntoBytes;

use super::region::trailer;
use super::{Access, Mapping, MemoryDomain, RegionName, Table};
use crate::acceptor::{Acceptor, Handshake, local_address, local_socket};
use crate::sys;

/// How long unpacking a key waits for an owner whose whole process is stopped.
const PATIENCE: Duration = Duration::from_secs(5);
/// Mappings kept for later messages, beyond those that keys hold.
const KEPT: usize = 256;

/// A peer's allocated region, mapped here.
pub(crate) struct PeerRegion {
    pub(crate) mapping: Mapping,
    pub(crate) len: usize,
    pub(super) access: Access,
}

impl PeerRegion {
    fn map(file: BorrowedFd<'_>) -> io::Result<Arc<Self>> {
        let mapping = Mapping::whole(file)?;
        let data = mapping.len().checked_sub(page_size()).filter(|data| data.is_multiple_of(8));
        let data = data.ok_or(io::ErrorKind::InvalidData)?;
        // Relaxed: written before the file was lent.
        let [len, access] = [trailer::LEN, trailer::ACCESS].map(|at| mapping.word(data + at).load(Ordering::Relaxed));
        if len > data as u64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Arc::new(Self { mapping, len: len as usize, access: Access::from_bits_truncate(access as u8) }))
    }

    fn receive(socket: &OwnedFd) -> io::Result<Arc<Self>> {
        Self::map(sys::receive_descriptor(socket.as_fd(), &mut [0])?.1.as_fd())
    }

    pub(super) fn token(&self) -> &AtomicU64 {
        self.mapping.word(self.mapping.len() - page_size() + trailer::TOKEN)
    }
}

/// Peers' regions, by domain and name. `None` was asked for and has not come.
#[derive(Default)]
pub(super) struct Borrowed(Mutex<Regions>);

type Regions = HashMap<(u64, RegionName), Option<Arc<PeerRegion>>>;

impl Borrowed {
    fn get(&self, owner: u64, name: RegionName) -> Option<Option<Arc<PeerRegion>>> {
        lock(&self.0).get(&(owner, name)).cloned()
    }

    fn insert(&self, owner: u64, name: RegionName, region: Option<Arc<PeerRegion>>) {
        let mut regions = lock(&self.0);
        if regions.len() >= KEPT {
            regions.retain(|_, kept| kept.as_ref().is_some_and(|kept| kept.token().load(Ordering::Relaxed) != 0));
            let excess: Vec<_> = regions.keys().skip(KEPT / 2).copied().collect();
            excess.iter().for_each(|name| _ = regions.remove(name));
        }
        regions.insert((owner, name), region);
    }
}

struct Lender(Arc<Table>);

impl Handshake for Lender {
    type State = ();

    fn advance(&self, socket: &OwnedFd, (): &mut ()) -> io::Result<()> {
        let mut name = RegionName::default();
        net::recv(socket, name.as_mut_bytes(), RecvFlags::DONTWAIT)?;
        sys::trusted_peer(socket.as_fd())?;
        let backing = self.0.backing(name)?;
        sys::send_descriptor(socket.as_fd(), &[0], backing.file().ok_or(io::ErrorKind::Unsupported)?.as_fd())
    }

    fn admit(&self, _: Arc<OwnedFd>, (): ()) {}
}

impl MemoryDomain {
    pub(super) fn start_lending(&self) -> Result<()> {
        let mut lender = lock(&self.0.lender);
        // `self` reaches the regions of this process's other domains the same way.
        if lender.is_none() && ["shm", "self"].iter().any(|name| self.settings().transports().allows(name)) {
            *lender = Some(Acceptor::open_local(self, self.id(), Lender(self.table().clone()))?);
        }
        Ok(())
    }

    fn ask(&self, owner: u64, name: RegionName) -> io::Result<OwnedFd> {
        let socket = local_socket()?;
        net::connect(&socket, &local_address(self, owner)?)?;
        sys::trusted_peer(socket.as_fd())?;
        sys::send(&socket, name.as_bytes())?;
        Ok(socket)
    }

    fn fetch(&self, owner: u64, name: RegionName) -> io::Result<Arc<PeerRegion>> {
        if owner == self.id() {
            return PeerRegion::map(self.table().backing(name)?.file().ok_or(io::ErrorKind::Unsupported)?.as_fd());
        }
        let (socket, deadline) = (self.ask(owner, name)?, Instant::now() + PATIENCE);
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            sys::wait_readable([socket.as_fd()], Some(left));
            match PeerRegion::receive(&socket) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && !left.is_zero() => {}
                result => return result,
            }
        }
    }

    /// Maps a peer's region, waiting for its async thread if need be.
    pub(super) fn borrow_now(&self, owner: u64, name: RegionName) -> Option<Arc<PeerRegion>> {
        self.0.borrowed.get(owner, name).flatten().or_else(|| {
            let region =
                self.fetch(owner, name).inspect_err(|error| tracing::info!("a region is not mapped: {error}")).ok();
            self.0.borrowed.insert(owner, name, region.clone());
            region
        })
    }

    /// Gives a peer's region if it is mapped, and otherwise asks for it, for the next time. It never waits.
    pub(crate) fn borrow_soon(&self, owner: u64, name: RegionName) -> Option<Arc<PeerRegion>> {
        if let Some(known) = self.0.borrowed.get(owner, name) {
            return known;
        }
        if owner == self.id() {
            return self.borrow_now(owner, name);
        }
        let borrowed = self.0.borrowed.clone();
        borrowed.insert(owner, name, None);
        let socket = Arc::new(self.ask(owner, name).ok()?);
        _ = self.async_context().add_descriptor(socket.clone(), Interest::Readable, move |events, id| {
            events.remove(id);
            if borrowed.get(owner, name).is_some() {
                borrowed.insert(owner, name, PeerRegion::receive(&socket).ok());
            }
        });
        None
    }

    /// Lets go of a departed peer's memory.
    pub(crate) fn forget_regions_of(&self, owner: u64) {
        lock(&self.0.borrowed.0).retain(|(domain, _), _| *domain != owner);
    }
}
