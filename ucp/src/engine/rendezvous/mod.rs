//! Rendezvous: the sender sends a request to send (RTS), and keeps the data until a receive has matched it.
//! There are three ways to move the data then, and the other two fall back to the pipeline.

pub mod peer_copy;
pub mod pipeline;
#[allow(unsafe_code)]
pub mod rdma_read;

use uct::raw::{Loan, Offer};
use zerocopy::IntoBytes;

use crate::Protocol;
use crate::wire::Start;

/// What an RTS proposes.
#[derive(Clone, Copy)]
pub enum Method {
    /// With an offer, the receiver may copy what a busy sender leaves.
    Pipeline(Option<Offer>),
    PeerCopy(Offer),
    /// With a loan, the receiver needs nothing more of the sender.
    RdmaRead(Option<Loan>),
    /// A receive on a GPU may copy from the sender's. Any other asks for the pipeline.
    Gpu,
}

impl Method {
    /// The method for a protocol, with the offer or the loan that could be made.
    pub fn new(protocol: Protocol, offer: Option<Offer>, loan: Option<Loan>) -> Self {
        match (protocol, offer) {
            (Protocol::Read, _) => Self::RdmaRead(loan),
            (Protocol::Pipeline, _) | (_, None) => Self::Pipeline(offer),
            (_, Some(offer)) => Self::PeerCopy(offer),
        }
    }

    pub fn flags(self) -> u8 {
        Start::RTS
            | match self {
                Self::Pipeline(None) => 0,
                Self::Pipeline(Some(_)) => Start::HAS_OFFER | Start::PIPED,
                Self::PeerCopy(_) => Start::HAS_OFFER,
                Self::RdmaRead(None) => Start::READABLE,
                Self::RdmaRead(Some(_)) => Start::READABLE | Start::HAS_OFFER,
                Self::Gpu => Start::ON_GPU,
            }
    }

    pub fn offer(self) -> Option<Offer> {
        match self {
            Self::Pipeline(offer) => offer,
            Self::PeerCopy(offer) => Some(offer),
            Self::RdmaRead(_) | Self::Gpu => None,
        }
    }

    /// What follows the flags.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Pipeline(Some(offer)) | Self::PeerCopy(offer) => offer.as_bytes(),
            Self::RdmaRead(Some(loan)) => loan.as_bytes(),
            Self::Pipeline(None) | Self::RdmaRead(None) | Self::Gpu => &[],
        }
    }

    /// Reads the method of an RTS from its flags and the bytes that follow them, and gives the rest.
    pub fn unpack(flags: u8, bytes: &[u8]) -> Option<(Self, &[u8])> {
        if flags & (Start::HAS_OFFER | Start::ON_GPU) == Start::ON_GPU {
            return Some((Self::Gpu, bytes));
        }
        let is_readable = flags & Start::READABLE != 0;
        if flags & Start::HAS_OFFER == 0 {
            return Some((if is_readable { Self::RdmaRead(None) } else { Self::Pipeline(None) }, bytes));
        }
        if is_readable {
            return bytes.split_first_chunk().map(|(loan, rest)| (Self::RdmaRead(Some(Loan::from_bytes(*loan))), rest));
        }
        let (offer, rest) = bytes.split_first_chunk().map(|(packed, rest)| (Offer::from_bytes(*packed), rest))?;
        Some((if flags & Start::PIPED != 0 { Self::Pipeline(Some(offer)) } else { Self::PeerCopy(offer) }, rest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_method_is_read_as_it_was_proposed() {
        let both = (Some(Offer::from_bytes([7; Offer::LEN])), Some(Loan::from_bytes([9; Loan::LEN])));
        for (&protocol, (offer, loan)) in Protocol::ALL.iter().flat_map(|each| [(each, (None, None)), (each, both)]) {
            let method = Method::new(protocol, offer, loan);
            let bytes = [method.bytes(), b"rest"].concat();
            let (read, rest) = Method::unpack(method.flags(), &bytes).unwrap();
            assert_eq!((read.flags(), read.bytes(), rest), (method.flags(), method.bytes(), &b"rest"[..]));
            assert!(size_of::<Start>() + method.bytes().len() <= Start::LONGEST);
        }
    }
}
