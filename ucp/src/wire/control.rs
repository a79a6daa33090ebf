//! Control frames: two words each, which overtake queued messages. Bytes after the two are passed over.

use ucs::ErrorKind;
use zerocopy::FromBytes;
use zerocopy::little_endian::U64;

use crate::ids::{MessageNumber, RequestId, StreamId};

/// The id of [`Control::Matched`].
pub(crate) const MATCHED: u8 = 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// Send the first `len` bytes of this request's message.
    ClearToSend {
        request: RequestId,
        len: u64,
    },
    /// Send a key to its data.
    KeyRequest {
        request: RequestId,
    },
    /// It has been matched, or its data is not wanted.
    Matched {
        request: RequestId,
    },
    /// The receiver has copied it out, through a mapping or not.
    Copied {
        request: RequestId,
        mapped: bool,
    },
    Refused {
        request: RequestId,
        refusal: Refusal,
    },
    /// The sender has withdrawn a message.
    Cancel {
        number: MessageNumber,
    },
    /// More credit for tagged messages.
    Grant {
        bytes: u64,
    },
    /// The next message needs this much credit.
    Want {
        bytes: u64,
    },
    /// The budget is used up: use rendezvous until the next grant.
    Deny,
    StreamGrant {
        bytes: u64,
    },
    /// The budget is used up, so stream bytes wait for their reader.
    StreamDeny,
    StreamEnd {
        stream: StreamId,
    },
    Release(Release),
    /// So many frames have come on the channel that the receiver dialled under this serial number.
    FramesSeen {
        serial: u64,
        frames: u64,
    },
    /// The sender has given up that channel for another.
    Merged {
        serial: u64,
    },
    /// Another channel between the two has failed: is the receiver alive?
    Ping,
    Pong,
    /// A listener's owner accepted, and traffic stays on this path.
    Welcome,
    /// A listener's owner accepted, and has called back on another transport.
    Moved,
    /// Too many active messages are kept: send none until `Resume`.
    Pause,
    Resume,
}

/// The sender has no more use for this channel. The side that hears it, and has none either, closes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Release {
    /// Its unfinished messages are void.
    pub is_forced: bool,
    /// It has an endpoint on another channel, so it is not leaving.
    pub stays: bool,
    /// How many channels it had dialled when its endpoint was closed. A later one means that it has come back.
    pub dials: u64,
}

/// Why a receiver does not want a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub kind: ErrorKind,
    /// The status that a C handler returned, or zero.
    pub code: i32,
}

/// The kinds by their numbers on the wire. Any other travels as the first: those that speak of the connection
/// would mislead the sender.
const REFUSALS: [ErrorKind; 14] = {
    use ErrorKind::*;
    [
        Rejected,
        InvalidArgument,
        InvalidSetting,
        InvalidAddress,
        InvalidKey,
        OutOfBounds,
        Misaligned,
        AccessDenied,
        TooLarge,
        Truncated,
        Unsupported,
        Cancelled,
        TimedOut,
        Exhausted,
    ]
};

impl Refusal {
    pub(super) fn pack(self) -> u64 {
        let kind = REFUSALS.iter().position(|&kind| kind == self.kind).unwrap_or(0);
        u64::from(self.code.cast_unsigned()) << 32 | kind as u64
    }

    pub(super) fn unpack(word: u64) -> Self {
        Self { kind: *REFUSALS.get(word as u32 as usize).unwrap_or(&REFUSALS[0]), code: (word >> 32) as i32 }
    }
}

impl Control {
    /// What ends a send whose data is wanted no more: with an error if there is a `refusal`.
    pub fn answer(request: RequestId, refusal: Option<Refusal>) -> Self {
        refusal.map_or(Self::Matched { request }, |refusal| Self::Refused { request, refusal })
    }

    #[inline]
    pub fn pack(self) -> (u8, [u8; 16]) {
        let (id, words) = match self {
            Self::ClearToSend { request, len } => (16, [request.0, len]),
            Self::KeyRequest { request } => (17, [request.0, 0]),
            Self::Matched { request } => (MATCHED, [request.0, 0]),
            Self::Copied { request, mapped } => (19, [request.0, mapped.into()]),
            Self::Refused { request, refusal } => (20, [request.0, refusal.pack()]),
            Self::Cancel { number } => (21, [number.0.into(), 0]),
            Self::Grant { bytes } => (22, [bytes, 0]),
            Self::Want { bytes } => (23, [bytes, 0]),
            Self::Deny => (24, [0; 2]),
            Self::StreamGrant { bytes } => (25, [bytes, 0]),
            Self::StreamDeny => (26, [0; 2]),
            Self::StreamEnd { stream } => (27, [stream.0, 0]),
            Self::Release(Release { is_forced, stays, dials }) => {
                (28, [u64::from(is_forced) << 1 | u64::from(stays), dials])
            }
            Self::FramesSeen { serial, frames } => (29, [serial, frames]),
            Self::Merged { serial } => (30, [serial, 0]),
            Self::Ping => (31, [0; 2]),
            Self::Pong => (32, [0; 2]),
            Self::Welcome => (33, [0; 2]),
            Self::Moved => (34, [0; 2]),
            Self::Pause => (35, [0; 2]),
            Self::Resume => (36, [0; 2]),
        };
        (id, zerocopy::transmute!(words.map(U64::new)))
    }

    #[inline]
    pub fn unpack(id: u8, bytes: &[u8]) -> Option<Self> {
        let [first, second] = <[U64; 2]>::read_from_prefix(bytes).ok()?.0.map(U64::get);
        let request = RequestId(first);
        Some(match id {
            16 => Self::ClearToSend { request, len: second },
            17 => Self::KeyRequest { request },
            MATCHED => Self::Matched { request },
            19 => Self::Copied { request, mapped: second != 0 },
            20 => Self::Refused { request, refusal: Refusal::unpack(second) },
            21 => Self::Cancel { number: MessageNumber(first as u32) },
            22 => Self::Grant { bytes: first },
            23 => Self::Want { bytes: first },
            24 => Self::Deny,
            25 => Self::StreamGrant { bytes: first },
            26 => Self::StreamDeny,
            27 => Self::StreamEnd { stream: StreamId(first) },
            28 => Self::Release(Release { is_forced: first & 2 != 0, stays: first & 1 != 0, dials: second }),
            29 => Self::FramesSeen { serial: first, frames: second },
            30 => Self::Merged { serial: first },
            31 => Self::Ping,
            32 => Self::Pong,
            33 => Self::Welcome,
            34 => Self::Moved,
            35 => Self::Pause,
            36 => Self::Resume,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_frame_survives_packing_and_a_longer_form() {
        let words = [3u64.to_le_bytes(), 7u64.to_le_bytes()].concat();
        let known: Vec<_> = (0..=u8::MAX).filter_map(|id| Some((id, Control::unpack(id, &words)?))).collect();
        assert_eq!(known.len(), 21);
        for (id, frame) in known {
            let (packed_id, bytes) = frame.pack();
            assert_eq!((packed_id, Control::unpack(id, &[&bytes[..], b"more"].concat())), (id, Some(frame)));
            assert_eq!(Control::unpack(id, &bytes[..15]), None);
        }
    }

    #[test]
    fn a_refusal_never_passes_for_the_end_of_the_connection() {
        let travelled = |kind| Refusal::unpack(Refusal { kind, code: -4 }.pack());
        assert_eq!(travelled(ErrorKind::Exhausted), Refusal { kind: ErrorKind::Exhausted, code: -4 });
        for kind in [ErrorKind::WouldBlock, ErrorKind::PeerFailed, ErrorKind::PeerClosed] {
            assert_eq!(travelled(kind).kind, ErrorKind::Rejected);
        }
    }
}
