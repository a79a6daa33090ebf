//! Addresses, and the greeting that proves one is held.
//!
//! ```text
//! 0      2         3        4        6          38
//! | "rA" | version | sleeps | length | identity | routes: (transport, length, bytes) ... |
//! ```
//! Numbers are little-endian. The identity is four 64-bit words: host, domain, id and token.

use std::fmt;

use ucs::{Result, error};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Transport, limits};

/// The version of addresses, keys, greetings, rings and frames.
pub(crate) const VERSION: u8 = 1;

/// Who an interface is. Interfaces opened as siblings share one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Identity {
    pub host: u64,
    pub domain: u64,
    pub id: u64,
    /// The secret that a peer must show.
    pub token: u64,
    /// Whether senders must check for a sleeper after each message.
    pub sleeps: bool,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 2],
    version: u8,
    sleeps: u8,
    len: U16,
    identity: [U64; 4],
}

const _: () = assert!(size_of::<Header>() == 38);

/// How to reach an interface, or several siblings. It holds the token that admits a peer, so give it only to peers.
#[derive(Clone, PartialEq, Eq)]
pub struct Address {
    pub(crate) identity: Identity,
    routes: Vec<(u8, Vec<u8>)>,
}

impl Address {
    /// How many leading bytes [`packed_len`](Self::packed_len) needs.
    pub const PREFIX: usize = 6;

    pub(crate) fn new(identity: Identity, transport: Transport, route: Vec<u8>) -> Self {
        Self { identity, routes: vec![(transport as u8, route)] }
    }

    /// A random number that names the interface. [`Event::Accepted`](crate::Event::Accepted) gives the same one.
    pub fn id(&self) -> u64 {
        self.identity.id
    }

    /// The transports by which it can be tried.
    pub fn transports(&self) -> impl Iterator<Item = Transport> {
        Transport::ALL.iter().copied().filter(|&transport| self.route(transport).is_some())
    }

    /// Adds the routes of a [sibling](crate::InterfaceBuilder::sibling).
    pub fn merge(&mut self, sibling: &Self) -> Result<()> {
        if sibling.identity != self.identity {
            return Err(error!(InvalidArgument, "the two addresses are not of sibling interfaces"));
        }
        self.routes.retain(|(own, _)| sibling.routes.iter().all(|(other, _)| other != own));
        self.routes.extend_from_slice(&sibling.routes);
        Ok(())
    }

    /// The same address without the routes of the transports that `keep` refuses.
    pub(crate) fn filtered(&self, keep: impl Fn(Transport) -> bool) -> Self {
        let kept = |code| Transport::ALL.iter().any(|&transport| transport as u8 == code && keep(transport));
        Self { identity: self.identity, routes: self.routes.iter().filter(|(code, _)| kept(*code)).cloned().collect() }
    }

    pub(crate) fn route(&self, transport: Transport) -> Option<&[u8]> {
        self.routes.iter().find(|(code, _)| *code == transport as u8).map(|(_, route)| &route[..])
    }

    /// The bytes to give to a peer.
    pub fn to_bytes(&self) -> Vec<u8> {
        let Identity { host, domain, id, token, sleeps } = self.identity;
        let mut routes = Vec::new();
        for (transport, route) in &self.routes {
            routes.push(*transport);
            routes.extend((route.len() as u16).to_le_bytes());
            routes.extend(route);
        }
        let header = Header {
            magic: *b"rA",
            version: VERSION,
            sleeps: sleeps.into(),
            len: U16::new((size_of::<Header>() + routes.len()) as u16),
            identity: [host, domain, id, token].map(U64::new),
        };
        [header.as_bytes(), &routes].concat()
    }

    /// The length of the address that begins with `prefix`, for callers that were not told it.
    pub fn packed_len(prefix: &[u8]) -> Result<usize> {
        packed_len(prefix, *b"rA", size_of::<Header>()..=limits::ADDRESS).map_err(|why| error!(InvalidAddress, "{why}"))
    }

    /// Reads an address. Padding after it is ignored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let len = Self::packed_len(bytes)?;
        let cut = || error!(InvalidAddress, "it is cut short: {} bytes of {len}", bytes.len());
        let (header, mut rest) = Header::read_from_prefix(bytes.get(..len).ok_or_else(cut)?).map_err(|_| cut())?;
        let mut routes = Vec::new();
        while !rest.is_empty() {
            let damaged = || error!(InvalidAddress, "a route runs past its end");
            let (&[transport, low, high], after) = rest.split_first_chunk().ok_or_else(damaged)?;
            let (route, after) = after.split_at_checked(u16::from_le_bytes([low, high]).into()).ok_or_else(damaged)?;
            routes.push((transport, route.to_vec()));
            rest = after;
        }
        let [host, domain, id, token] = header.identity.map(U64::get);
        Ok(Self { identity: Identity { host, domain, id, token, sleeps: header.sleeps != 0 }, routes })
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({:016x}, {:?})", self.id(), self.transports().collect::<Vec<_>>())
    }
}

/// Checks the six bytes that begin both addresses and keys, and gives the length in them.
pub(crate) fn packed_len(
    prefix: &[u8],
    magic: [u8; 2],
    lengths: std::ops::RangeInclusive<usize>,
) -> Result<usize, String> {
    let Some(&[first, second, version, _, low, high]) = prefix.first_chunk() else {
        return Err(format!("it is cut short: {} bytes", prefix.len()));
    };
    let len = u16::from_le_bytes([low, high]).into();
    if [first, second] != magic {
        Err("rucx did not make it; do all peers use the same library?".into())
    } else if version != VERSION {
        Err(format!("it has version {version}, and this library reads version {VERSION}"))
    } else if len > *lengths.end() {
        Err(format!("it claims a length of {len} bytes; the limit is {}", lengths.end()))
    } else if len < *lengths.start() {
        Err(format!("it claims a length of only {len} bytes"))
    } else {
        Ok(len)
    }
}

/// The first bytes on a new connection, on every transport.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Hello {
    magic: [u8; 4],
    version: u8,
    pub sleeps: u8,
    pub introduction_len: U16,
    /// The id and token from the address. Both are zero towards a listener.
    target: [U64; 2],
    pub id: U64,
    pub domain: U64,
    /// The size of each data ring, where there are rings.
    pub ring_size: U32,
}

const _: () = assert!(size_of::<Hello>() == 44);

impl Hello {
    pub(crate) const MAGIC: [u8; 4] = *b"rucx";

    pub(crate) fn new(from: &Identity, to: &Identity, introduction: &[u8]) -> Self {
        Self {
            magic: Self::MAGIC,
            version: VERSION,
            sleeps: from.sleeps.into(),
            introduction_len: U16::new(introduction.len() as u16),
            target: [to.id, to.token].map(U64::new),
            id: from.id.into(),
            domain: from.domain.into(),
            ring_size: U32::ZERO,
        }
    }

    /// Whether the sender speaks our version and holds the address of `own`.
    pub(crate) fn is_for(&self, own: &Identity) -> bool {
        (self.magic, self.version) == (Self::MAGIC, VERSION)
            && self.target.map(U64::get) == [own.id, own.token]
            && usize::from(self.introduction_len.get()) <= limits::INTRODUCTION
    }
}

#[cfg(test)]
mod tests {
    use ucs::ErrorKind;

    use super::*;

    fn sample() -> Address {
        let identity = Identity { host: 1, domain: 2, id: 3, token: 4, sleeps: true };
        let mut address = Address::new(identity, Transport::Shm, Vec::new());
        address.merge(&Address::new(identity, Transport::Tcp, vec![9; 15])).unwrap();
        address
    }

    #[test]
    fn it_survives_packing_and_padding() {
        let padded = [sample().to_bytes(), vec![0xFF; 100]].concat();
        assert_eq!(Address::from_bytes(&padded), Ok(sample()));
    }

    #[test]
    fn every_prefix_is_refused() {
        let bytes = sample().to_bytes();
        for len in 0..bytes.len() {
            assert_eq!(Address::from_bytes(&bytes[..len]).unwrap_err().kind(), ErrorKind::InvalidAddress);
        }
    }

    #[test]
    fn a_later_version_is_named_beside_ours() {
        let mut bytes = sample().to_bytes();
        bytes[2] = 7;
        let error = Address::from_bytes(&bytes).unwrap_err();
        assert!(error.cause().contains("version 7") && error.cause().contains("version 1"), "{error}");
    }
}
