//! Addresses.
//!
//! ```text
//! 0      2         3          4        6          38         42
//! | "rA" | version | reserved | length | identity | features | fields ... |
//! ```
//! Numbers are little-endian. The identity is four 64-bit words: host, domain, id and token. A [field](crate::fields)
//! whose kind is a transport's number is that transport's route. What this release does not know is kept, so that an
//! address can be passed on.

use std::fmt;

use ucs::{Result, error};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Transport, fields, limits};

/// The version of addresses, keys, greetings, rings and frames. Later releases keep it, and add [`Features`] and fields.
pub(crate) const VERSION: u8 = 2;

bitflags::bitflags! {
    /// What an interface says of itself in its address and greetings. Bits that the reader does not know are ignored.
    ///
    /// A frame id or a ring layout that is new may be used only towards a peer that has set the bit which stands for it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Features: u32 {
        /// [`Identity::sleeps`].
        const SLEEPS = 1;
        /// It takes TCP connections that open or join a bond.
        const BONDS = 2;
    }
}

impl Features {
    /// Those of an interface of this release.
    pub fn own(sleeps: bool) -> Self {
        if sleeps { Self::SLEEPS | Self::BONDS } else { Self::BONDS }
    }
}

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
    reserved: u8,
    len: U16,
    identity: [U64; 4],
    features: U32,
}

const _: () = assert!(size_of::<Header>() == 42);

/// How to reach an interface, or several siblings. It holds the token that admits a peer, so give it only to peers.
#[derive(Clone, PartialEq, Eq)]
pub struct Address {
    pub(crate) identity: Identity,
    features: Features,
    fields: Vec<(u8, Vec<u8>)>,
}

impl Address {
    /// How many leading bytes [`packed_len`](Self::packed_len) needs.
    pub const PREFIX: usize = 6;

    pub(crate) fn new(identity: Identity, transport: Transport, route: Vec<u8>) -> Self {
        Self { identity, features: Features::own(identity.sleeps), fields: vec![(transport as u8, route)] }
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
        self.fields.retain(|(own, _)| sibling.fields.iter().all(|(other, _)| other != own));
        self.fields.extend_from_slice(&sibling.fields);
        Ok(())
    }

    /// The same address without the routes of the transports that `keep` refuses.
    pub(crate) fn filtered(&self, keep: impl Fn(Transport) -> bool) -> Self {
        let kept = |code| Transport::ALL.iter().any(|&transport| transport as u8 == code && keep(transport));
        Self { fields: self.fields.iter().filter(|(code, _)| kept(*code)).cloned().collect(), ..*self }
    }

    pub(crate) fn features(&self) -> Features {
        self.features
    }

    pub(crate) fn route(&self, transport: Transport) -> Option<&[u8]> {
        self.fields.iter().find(|(code, _)| *code == transport as u8).map(|(_, route)| &route[..])
    }

    /// The bytes to give to a peer.
    pub fn to_bytes(&self) -> Vec<u8> {
        let Identity { host, domain, id, token, .. } = self.identity;
        let mut rest = Vec::new();
        self.fields.iter().for_each(|(kind, body)| fields::push(&mut rest, *kind, body));
        let header = Header {
            magic: *b"rA",
            version: VERSION,
            reserved: 0,
            len: U16::new((size_of::<Header>() + rest.len()) as u16),
            identity: [host, domain, id, token].map(U64::new),
            features: self.features.bits().into(),
        };
        [header.as_bytes(), &rest].concat()
    }

    /// The length of the address that begins with `prefix`, for callers that were not told it.
    pub fn packed_len(prefix: &[u8]) -> Result<usize> {
        packed_len(prefix, *b"rA", size_of::<Header>()..=limits::ADDRESS).map_err(|why| error!(InvalidAddress, "{why}"))
    }

    /// Reads an address. Padding after it is ignored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let len = Self::packed_len(bytes)?;
        let cut = || error!(InvalidAddress, "it is cut short: {} bytes of {len}", bytes.len());
        let (header, rest) = Header::read_from_prefix(bytes.get(..len).ok_or_else(cut)?).map_err(|_| cut())?;
        let fields = fields::split(rest).ok_or_else(|| error!(InvalidAddress, "a route runs past its end"))?;
        let [host, domain, id, token] = header.identity.map(U64::get);
        let features = Features::from_bits_retain(header.features.get());
        Ok(Self {
            identity: Identity { host, domain, id, token, sleeps: features.contains(Features::SLEEPS) },
            features,
            fields: fields.into_iter().map(|(kind, body)| (kind, body.to_vec())).collect(),
        })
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
        assert!(error.cause().contains("version 7") && error.cause().contains("version 2"), "{error}");
    }
}
