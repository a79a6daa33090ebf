//! Rendezvous: the sender sends a request to send (RTS), and keeps the data until a receive has matched it.
//! There are three ways to move the data then, and the other two fall back to the pipeline.

pub mod peer_copy;
pub mod pipeline;
#[allow(unsafe_code)]
pub mod rdma_read;

use uct::raw::Offer;

use crate::Protocol;
use crate::wire::Start;

/// What an RTS proposes.
#[derive(Clone, Copy)]
pub enum Method {
    /// With an offer, the receiver may copy what a busy sender leaves.
    Pipeline(Option<Offer>),
    PeerCopy(Offer),
    RdmaRead,
}

impl Method {
    /// The method for a protocol, with the offer that could be made.
    pub fn new(protocol: Protocol, offer: Option<Offer>) -> Self {
        match (protocol, offer) {
            (Protocol::Read, _) => Self::RdmaRead,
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
                Self::RdmaRead => Start::READABLE,
            }
    }

    pub fn offer(self) -> Option<Offer> {
        match self {
            Self::Pipeline(offer) => offer,
            Self::PeerCopy(offer) => Some(offer),
            Self::RdmaRead => None,
        }
    }

    /// Reads the method of an RTS from its flags and the bytes that follow them, and gives the rest.
    pub fn unpack(flags: u8, bytes: &[u8]) -> Option<(Self, &[u8])> {
        if flags & Start::HAS_OFFER == 0 {
            return Some((if flags & Start::READABLE != 0 { Self::RdmaRead } else { Self::Pipeline(None) }, bytes));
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
        let offer = Offer::from_bytes([7; Offer::LEN]);
        for (protocol, offer) in Protocol::ALL.iter().flat_map(|&protocol| [(protocol, None), (protocol, Some(offer))])
        {
            let method = Method::new(protocol, offer);
            let bytes =
                [method.offer().map_or(Vec::new(), |offer| offer.to_bytes().to_vec()), b"rest".to_vec()].concat();
            let (read, rest) = Method::unpack(method.flags(), &bytes).unwrap();
            assert_eq!(
                (read.flags(), read.offer().map(Offer::to_bytes)),
                (method.flags(), method.offer().map(Offer::to_bytes))
            );
            assert_eq!(rest, b"rest");
        }
    }
}
