//! For memory that a higher layer serves by itself, such as a GPU's: keys to it, and a local socket to ask for it on.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::net::{self, RecvFlags};
use ucs::Result;
use zerocopy::IntoBytes;

use super::access::Access;
use super::domain::MemoryDomain;
use super::packed_key::PackedKey;
use super::table::RegionName;
use crate::acceptor::{Acceptor, Handshake, local_address, local_socket};
use crate::sys;

/// Takes requests of two words from processes of our user, until it is dropped.
pub struct LocalServer(#[expect(dead_code, reason = "it is held, not read")] Acceptor);

struct Requests(fn(Arc<OwnedFd>, [u64; 2]));

impl Handshake for Requests {
    type State = [u64; 2];

    fn advance(&self, socket: &OwnedFd, request: &mut [u64; 2]) -> io::Result<()> {
        net::recv(socket, request.as_mut_bytes(), RecvFlags::DONTWAIT)?;
        sys::trusted_peer(socket.as_fd()).map(drop)
    }

    fn admit(&self, socket: Arc<OwnedFd>, request: [u64; 2]) {
        self.0(socket, request);
    }
}

pub(crate) fn serve(domain: &MemoryDomain, id: u64, answer: fn(Arc<OwnedFd>, [u64; 2])) -> Result<LocalServer> {
    Acceptor::open_local(domain, id, Requests(answer)).map(LocalServer)
}

pub(crate) fn ask(domain: &MemoryDomain, id: u64, request: [u64; 2]) -> io::Result<OwnedFd> {
    let socket = local_socket()?;
    net::connect(&socket, &local_address(domain.settings(), id)?)?;
    sys::trusted_peer(socket.as_fd())?;
    sys::send(&socket, request.as_bytes()).map(|_| socket)
}

/// A key by which only devices can read, as `grants` lets them. It names no region.
pub(crate) fn pack_device_key(domain: &MemoryDomain, token: u64, start: u64, len: u64, grants: &[u8]) -> Vec<u8> {
    let name = RegionName { slot: u32::MAX.into(), generation: 0.into(), token: token.into() };
    let (access, location, listed) = (Access::READ, None, None);
    PackedKey { domain: domain.id(), name, access, len, start, location, listed, grants, is_foreign: false }.to_bytes()
}

pub(crate) fn pack_key(domain: &MemoryDomain, token: u64, start: u64, len: u64, access: Access) -> Vec<u8> {
    // No region has this slot, so a release that does not know the field is refused by the target.
    let name = RegionName { slot: u32::MAX.into(), generation: 0.into(), token: token.into() };
    let (location, listed, grants) = Default::default();
    PackedKey { domain: domain.id(), name, access, len, start, location, listed, grants, is_foreign: true }.to_bytes()
}
