//! The first messages of a connection, with no I/O: the caller's hello and, on TCP, the callee's welcome.
//!
//! ```text
//!          0        4         5          6        8
//! both:    | "rucx" | version | reserved | length |
//!          8           16             24   32       40         44
//! hello:   | target id | target token | id | domain | features | fields ... |
//!          8    16         20
//! welcome: | id | features | fields ... |
//! ```
//! Numbers are little-endian, and the length is that of the whole message. Every version begins with the same five
//! bytes. Version 1 reads 44 bytes of a hello and 13 of a welcome before it names another version.

use std::io;
use std::time::Duration;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::address::{Features, Identity, VERSION};
use crate::{fields, limits};

const MAGIC: [u8; 4] = *b"rucx";
/// A hello's field: the size of each data ring, where there are rings.
const RING_SIZE: u8 = 1;
/// A hello's field: an [`OpeningBody`].
const OPENING: u8 = 2;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct OpeningBody {
    key: [U64; 2],
    stall_millis: U32,
    flags: u8,
}

const FAILS_OVER: u8 = 1;
const HAS_DEVICES: u8 = 2;

/// What a caller says of the bond that its connection begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Opening {
    pub key: [u64; 2],
    pub stall: Duration,
    pub fails_over: bool,
    pub has_devices: bool,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Preamble {
    magic: [u8; 4],
    version: u8,
    reserved: u8,
    len: U16,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct HelloBody {
    target: [U64; 2],
    id: U64,
    domain: U64,
    features: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct WelcomeBody {
    id: U64,
    features: U32,
}

const _: () = assert!(size_of::<Preamble>() == 8 && Hello::SHORTEST == 44 && Welcome::SHORTEST == 20);

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "its greeting is damaged")
}

/// Checks as much of a message as has come, and gives its length once that is known. Another protocol is
/// `InvalidInput`, and another version `Unsupported`.
pub(crate) fn message_len(bytes: &[u8]) -> io::Result<Option<usize>> {
    if bytes.iter().zip(MAGIC).any(|(&byte, expected)| byte != expected) {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it does not speak this protocol"));
    }
    if let Some(version) = bytes.get(MAGIC.len()).filter(|&&version| version != VERSION) {
        let cause = format!("it speaks version {version}, and this library version {VERSION}");
        return Err(io::Error::new(io::ErrorKind::Unsupported, cause));
    }
    match Preamble::read_from_prefix(bytes).ok().map(|(preamble, _)| usize::from(preamble.len.get())) {
        Some(len) if len > limits::GREETING => Err(damaged()),
        len => Ok(len),
    }
}

fn pack(body: &[u8], fields: &[u8]) -> Vec<u8> {
    let len = U16::new((size_of::<Preamble>() + body.len() + fields.len()) as u16);
    [Preamble { magic: MAGIC, version: VERSION, reserved: 0, len }.as_bytes(), body, fields].concat()
}

/// A message's fixed part, the bytes of its fields, and what follows the message.
fn unpack<T: FromBytes>(bytes: &[u8]) -> io::Result<(T, &[u8], &[u8])> {
    let (message, rest) = message_len(bytes)?.and_then(|len| bytes.split_at_checked(len)).ok_or_else(damaged)?;
    let body = message.get(size_of::<Preamble>()..).ok_or_else(damaged)?;
    T::read_from_prefix(body).map(|(fixed, fields)| (fixed, fields, rest)).map_err(|_| damaged())
}

/// Says who calls, and proves that the caller holds the callee's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    /// The id and token from the address. Both are zero towards a listener.
    target: [u64; 2],
    pub id: u64,
    pub domain: u64,
    pub sleeps: bool,
    /// Zero where there are no rings.
    pub ring_size: usize,
    pub opening: Option<Opening>,
}

impl Hello {
    pub const SHORTEST: usize = size_of::<Preamble>() + size_of::<HelloBody>();

    pub fn new(from: &Identity, to: &Identity, ring_size: usize) -> Self {
        Self {
            target: [to.id, to.token],
            id: from.id,
            domain: from.domain,
            sleeps: from.sleeps,
            ring_size,
            opening: None,
        }
    }

    /// The id and token that the caller holds, or the key of the bond that it joins.
    pub fn target(&self) -> [u64; 2] {
        self.target
    }

    /// Whether the sender holds the address of `own`.
    pub fn is_for(&self, own: &Identity) -> bool {
        self.target == [own.id, own.token]
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let body = HelloBody {
            target: self.target.map(U64::new),
            id: self.id.into(),
            domain: self.domain.into(),
            features: Features::own(self.sleeps).bits().into(),
        };
        let mut extras = Vec::new();
        if self.ring_size > 0 {
            fields::push(&mut extras, RING_SIZE, &(self.ring_size as u32).to_le_bytes());
        }
        if let Some(Opening { key, stall, fails_over, has_devices }) = self.opening {
            let flags = (u8::from(fails_over) * FAILS_OVER) | (u8::from(has_devices) * HAS_DEVICES);
            let body = OpeningBody { key: key.map(U64::new), stall_millis: U32::new(stall.as_millis() as u32), flags };
            fields::push(&mut extras, OPENING, body.as_bytes());
        }
        pack(body.as_bytes(), &extras)
    }

    /// Reads the hello that begins `bytes`, and gives what follows it too.
    pub fn from_bytes(bytes: &[u8]) -> io::Result<(Self, &[u8])> {
        let (HelloBody { target, id, domain, features }, extras, rest) = unpack(bytes)?;
        let extras = fields::split(extras).ok_or_else(damaged)?;
        let field = |wanted| extras.iter().find(|(kind, _)| *kind == wanted).map(|&(_, body)| body);
        let opening = field(OPENING).map(OpeningBody::read_from_prefix).transpose().map_err(|_| damaged())?;
        let opening = opening.map(|(OpeningBody { key, stall_millis, flags }, _)| Opening {
            key: key.map(U64::get),
            stall: Duration::from_millis(stall_millis.get().into()),
            fails_over: flags & FAILS_OVER != 0,
            has_devices: flags & HAS_DEVICES != 0,
        });
        let ring_size = match field(RING_SIZE) {
            Some(body) => u32::from_le_bytes(*body.first_chunk().ok_or_else(damaged)?) as usize,
            None => 0,
        };
        let sleeps = Features::from_bits_retain(features.get()).contains(Features::SLEEPS);
        Ok((
            Self { target: target.map(U64::get), id: id.get(), domain: domain.get(), sleeps, ring_size, opening },
            rest,
        ))
    }
}

/// Shows the caller whom it has reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Welcome {
    /// The callee's id, which is zero for a listener.
    pub id: u64,
}

impl Welcome {
    pub const SHORTEST: usize = size_of::<Preamble>() + size_of::<WelcomeBody>();
    /// Shows nothing but our version.
    pub const REFUSAL: Self = Self { id: u64::MAX };

    pub fn to_bytes(self) -> Vec<u8> {
        pack(WelcomeBody { id: self.id.into(), features: Features::own(false).bits().into() }.as_bytes(), &[])
    }

    pub fn from_bytes(bytes: &[u8]) -> io::Result<Self> {
        unpack(bytes).map(|(WelcomeBody { id, .. }, ..)| Self { id: id.get() })
    }

    pub fn features(bytes: &[u8]) -> io::Result<Features> {
        unpack(bytes).map(|(WelcomeBody { features, .. }, ..)| Features::from_bits_retain(features.get()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Hello {
        let identity = |base: u64| Identity { host: 1, domain: base + 1, id: base + 2, token: base + 3, sleeps: true };
        Hello::new(&identity(10), &identity(20), 1 << 20)
    }

    #[test]
    fn a_hello_is_read_whole_or_not_at_all() {
        let bytes = sample().to_bytes();
        assert_eq!(Hello::from_bytes(&[&bytes[..], b"rest"].concat()).unwrap(), (sample(), &b"rest"[..]));
        assert!((0..bytes.len()).all(|len| Hello::from_bytes(&bytes[..len]).is_err()));
    }

    #[test]
    fn unknown_features_and_fields_and_a_longer_field_are_passed_over() {
        let mut extras = Vec::new();
        fields::push(&mut extras, 99, b"later");
        fields::push(&mut extras, RING_SIZE, &[0, 0, 0x10, 0, 7, 7]);
        let body = [&sample().to_bytes()[8..40], &[0xFF; 4]].concat();
        assert_eq!(Hello::from_bytes(&pack(&body, &extras)).unwrap().0, sample());
    }

    #[test]
    fn five_bytes_show_another_version() {
        assert_eq!(message_len(b"rucx").unwrap(), None);
        assert_eq!(
            message_len(b"rucx\x01").unwrap_err().to_string(),
            "it speaks version 1, and this library version 2"
        );
        assert_eq!(message_len(b"G").unwrap_err().kind(), io::ErrorKind::InvalidInput);
    }

    #[test]
    fn a_false_length_is_refused() {
        for len in [0, 7, 43, limits::GREETING + 1] {
            let mut bytes = [sample().to_bytes(), vec![0; limits::GREETING]].concat();
            bytes[6..8].copy_from_slice(&(len as u16).to_le_bytes());
            assert_eq!(Hello::from_bytes(&bytes).unwrap_err().to_string(), damaged().to_string());
        }
    }
}
