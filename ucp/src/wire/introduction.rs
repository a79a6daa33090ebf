//! What the dialler of a connection says first.
//!
//! ```text
//! | version (1) | feature bits (8) | fields: (type (1), length (2), bytes) ... |
//! ```
//! Unknown feature bits and fields are passed over, so that a later release can add either and still be understood.

use std::net::SocketAddr;

use uct::raw::{push_field, split_fields};

const VERSION: u8 = 2;
/// What this release can do beyond version 2 as first released.
const FEATURES: u64 = 0;

const SERIAL: u8 = 1;
const LOST: u8 = 2;
const COOKIE: u8 = 3;
const ADDRESS: u8 = 4;
const USES_TCP: u8 = 5;
const PRIVATE_DATA: u8 = 6;
const SOCKETS: u8 = 7;

/// Who made a channel, as one side sees it, with the serial number that its dialler gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Dialled(u64),
    Accepted(u64),
    Listener,
}

impl Origin {
    fn pack(self) -> Option<[u8; 8]> {
        match self {
            Self::Dialled(serial) => Some((serial << 1).to_le_bytes()),
            Self::Accepted(serial) => Some((serial << 1 | 1).to_le_bytes()),
            Self::Listener => None,
        }
    }

    /// The same channel, as the other side sees it.
    fn unpack(bytes: [u8; 8]) -> Self {
        let word = u64::from_le_bytes(bytes);
        if word & 1 == 0 { Self::Accepted(word >> 1) } else { Self::Dialled(word >> 1) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Introduction<'a> {
    /// From a worker that holds our address. It names the channels between the two that have failed on its side.
    Worker { serial: u64, lost: Vec<Origin> },
    /// From a listener's client. A call back to its `address` is known by the `cookie`.
    Client { cookie: u64, address: &'a [u8], uses_tcp: bool, private_data: &'a [u8] },
    /// From a listener's owner, with the client's socket address and its own.
    CallBack { cookie: u64, sockets: Option<(SocketAddr, SocketAddr)> },
}

impl<'a> Introduction<'a> {
    pub fn pack(&self) -> Vec<u8> {
        let mut bytes = [&[VERSION][..], &FEATURES.to_le_bytes()].concat();
        let mut add = |field: u8, value: &[u8]| push_field(&mut bytes, field, value);
        match self {
            Self::Worker { serial, lost } => {
                add(SERIAL, &serial.to_le_bytes());
                lost.iter().filter_map(|origin| origin.pack()).for_each(|name| add(LOST, &name));
            }
            Self::Client { cookie, address, uses_tcp, private_data } => {
                add(COOKIE, &cookie.to_le_bytes());
                add(ADDRESS, address);
                add(USES_TCP, &[(*uses_tcp).into()]);
                add(PRIVATE_DATA, private_data);
            }
            Self::CallBack { cookie, sockets } => {
                add(COOKIE, &cookie.to_le_bytes());
                sockets.iter().for_each(|(client, server)| add(SOCKETS, format!("{client} {server}").as_bytes()));
            }
        }
        bytes
    }

    pub fn unpack(bytes: &'a [u8]) -> Option<Self> {
        let (_features, rest) = bytes.strip_prefix(&[VERSION])?.split_first_chunk::<8>()?;
        let fields = split_fields(rest)?;
        let all = |wanted| fields.iter().filter(move |(field, _)| *field == wanted).map(|&(_, value)| value);
        let words = |wanted| all(wanted).filter_map(|value| value.first_chunk::<8>().copied());
        if let Some(serial) = words(SERIAL).next() {
            return Some(Self::Worker {
                serial: u64::from_le_bytes(serial),
                lost: words(LOST).map(Origin::unpack).collect(),
            });
        }
        let cookie = u64::from_le_bytes(words(COOKIE).next()?);
        Some(match all(ADDRESS).next() {
            Some(address) => Self::Client {
                cookie,
                address,
                uses_tcp: all(USES_TCP).any(|value| value.starts_with(&[1])),
                private_data: all(PRIVATE_DATA).next().unwrap_or_default(),
            },
            None => {
                let pair = all(SOCKETS).find_map(|value| str::from_utf8(value).ok()?.split_once(' '));
                Self::CallBack {
                    cookie,
                    sockets: pair.and_then(|(one, other)| one.parse().ok().zip(other.parse().ok())),
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples() -> [Introduction<'static>; 3] {
        let socket = |text: &str| text.parse().unwrap();
        [
            Introduction::Worker { serial: 7, lost: Vec::new() },
            Introduction::Client { cookie: 9, address: b"address", uses_tcp: true, private_data: b"private" },
            Introduction::CallBack { cookie: 9, sockets: Some((socket("127.0.0.1:1"), socket("[::1]:2"))) },
        ]
    }

    #[test]
    fn unknown_features_and_fields_are_passed_over() {
        for sample in samples() {
            let mut bytes = sample.pack();
            bytes[1..9].fill(0xFF);
            bytes.splice(9..9, [200, 2, 0, 1, 2]);
            bytes.extend([201, 0, 0]);
            assert_eq!(Introduction::unpack(&bytes), Some(sample));
        }
    }

    #[test]
    fn another_version_and_a_field_that_is_cut_short_are_refused() {
        for mut bytes in samples().iter().map(Introduction::pack) {
            assert_eq!(Introduction::unpack(&bytes[..bytes.len() - 1]), None);
            bytes[0] = 1;
            assert_eq!(Introduction::unpack(&bytes), None);
        }
    }

    #[test]
    fn lost_channels_are_named_as_the_reader_sees_them() {
        let said = Introduction::Worker { serial: 7, lost: vec![Origin::Dialled(1), Origin::Accepted(2)] };
        let heard = Introduction::Worker { serial: 7, lost: vec![Origin::Accepted(1), Origin::Dialled(2)] };
        assert_eq!(Introduction::unpack(&said.pack()), Some(heard));
    }
}
