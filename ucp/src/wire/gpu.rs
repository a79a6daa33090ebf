//! The frames of a *flow*: one put or get on a GPU region, or one message's copy from GPU to GPU.
//!
//! ```text
//! | kind (1) | 1 if its sender began the flow (1) | the flow's number (6) | body |
//! ```
//!
//! | Kind | Body |
//! |---|---|
//! | `Blocks`, and then `Put` or `Get` with the last of them | For each block: its region's token (8), its offset (8), its length (8) |
//! | `Ask` | The request that a message's RTS named (8), and how many of its bytes are wanted (8) |
//! | `Data` | The next bytes |
//! | `Pieces` | The id of the server of leases (8), and for each of the next pieces: its export (8), its offset (8), its length (8) |
//! | `End` | How it ended (1), an error's kind (8), and its cause as text |

use ucs::{Error, ErrorKind, Result};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::{Refusal, WORD, split_word};
use crate::ids::RequestId;

/// A block, or a piece.
pub(crate) type Entry = [U64; 3];

/// Fits every transport's frame.
const LONGEST_CAUSE: usize = 400;

/// Each side numbers the flows that it begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FlowId {
    pub number: u64,
    pub is_ours: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Ending {
    Status(Result<()>),
    /// The bytes cannot go from GPU to GPU, for this reason, and have to go in frames.
    Unshared(Error),
}

#[derive(Debug, PartialEq)]
pub(crate) enum Frame<'a> {
    Blocks(&'a [Entry]),
    Put(&'a [Entry]),
    /// With whether `Pieces` may answer it.
    Get(&'a [Entry], bool),
    Ask {
        request: RequestId,
        len: u64,
    },
    Data(&'a [u8]),
    Pieces {
        server: u64,
        pieces: &'a [Entry],
    },
    End(Ending),
}

impl<'a> Frame<'a> {
    /// How many entries fit a frame of `len` bytes.
    pub fn entries_in(len: usize) -> usize {
        (len - 2 * WORD) / size_of::<Entry>()
    }

    pub fn pack(&self, flow: FlowId) -> Vec<u8> {
        let (kind, body): (u64, _) = match self {
            Self::Blocks(blocks) => (0, blocks.as_bytes().to_vec()),
            Self::Put(blocks) => (1, blocks.as_bytes().to_vec()),
            Self::Get(blocks, may_share) => (2 + u64::from(*may_share), blocks.as_bytes().to_vec()),
            Self::Ask { request, len } => (4, [request.0, *len].map(u64::to_le_bytes).concat()),
            Self::Data(bytes) => (5, bytes.to_vec()),
            Self::Pieces { server, pieces } => (6, [&server.to_le_bytes(), pieces.as_bytes()].concat()),
            Self::End(ending) => {
                let (how, error) = match ending {
                    Ending::Status(result) => (u8::from(result.is_err()), result.as_ref().err()),
                    Ending::Unshared(error) => (2, Some(error)),
                };
                let (kind, cause) = error.map_or((ErrorKind::Rejected, ""), |error| (error.kind(), error.cause()));
                let cause = &cause.as_bytes()[..cause.len().min(LONGEST_CAUSE)];
                (7, [&[how][..], &Refusal { kind, code: 0 }.pack().to_le_bytes(), cause].concat())
            }
        };
        [&(flow.number << 16 | u64::from(flow.is_ours) << 8 | kind).to_le_bytes()[..], &body].concat()
    }

    pub fn unpack(bytes: &'a [u8]) -> Option<(FlowId, Self)> {
        let (word, body) = split_word(bytes)?;
        let entries = |bytes| <[Entry]>::ref_from_bytes(bytes).ok();
        let frame = match word as u8 {
            0 => Self::Blocks(entries(body)?),
            1 => Self::Put(entries(body)?),
            kind @ (2 | 3) => Self::Get(entries(body)?, kind == 3),
            4 => {
                let [request, len] = <[U64; 2]>::read_from_prefix(body).ok()?.0.map(U64::get);
                Self::Ask { request: RequestId(request), len }
            }
            5 => Self::Data(body),
            6 => split_word(body).and_then(|(server, rest)| Some(Self::Pieces { server, pieces: entries(rest)? }))?,
            7 => {
                let (how, (kind, cause)) = (body.first()?, split_word(&body[1..])?);
                let cause =
                    String::from_utf8_lossy(&cause[..cause.len().min(LONGEST_CAUSE)]).replace(char::is_control, " ");
                let error = Error::new(Refusal::unpack(kind).kind, cause);
                Self::End(match how {
                    0 => Ending::Status(Ok(())),
                    2 => Ending::Unshared(error),
                    _ => Ending::Status(Err(error)),
                })
            }
            _ => return None,
        };
        Some((FlowId { number: word >> 16, is_ours: word & 1 << 8 == 0 }, frame))
    }
}

#[cfg(test)]
mod tests {
    use ucs::error;

    use super::*;

    #[test]
    fn every_frame_survives_packing_and_none_that_is_cut_short_panics() {
        let entries = [[1, 2, 3].map(U64::new); 2];
        for frame in [
            Frame::Blocks(&entries),
            Frame::Put(&[]),
            Frame::Get(&entries, false),
            Frame::Get(&entries, true),
            Frame::Ask { request: RequestId(4), len: 5 },
            Frame::Data(b"bytes"),
            Frame::Pieces { server: 6, pieces: &entries },
            Frame::End(Ending::Status(Ok(()))),
            Frame::End(Ending::Status(Err(error!(InvalidKey, "revoked")))),
            Frame::End(Ending::Unshared(error!(Unsupported, "from a pool"))),
        ] {
            let bytes = frame.pack(FlowId { number: 9, is_ours: true });
            (0..bytes.len()).for_each(|len| _ = Frame::unpack(&bytes[..len]));
            assert_eq!(Frame::unpack(&bytes), Some((FlowId { number: 9, is_ours: false }, frame)));
        }
    }
}
