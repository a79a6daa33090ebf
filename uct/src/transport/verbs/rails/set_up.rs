//! Connects rails by notes on their link's side connection. The async thread answers, so a target makes no call for it.
//!
//! ```text
//! dialler:   DIAL  ->                                       ->  (queue pair to RTS)  (probe)
//! answerer:            (queue pair to RTS)  ANSWER, or REFUSAL
//! ```
//! A side has one `DIAL` under way at most.

use std::sync::{Arc, Mutex};

use ucs::{Error, Result, error, lock, random};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::super::adapter::Adapter;
use super::super::address::PortAddress;
use super::super::queue_pair::QueuePair;
use super::ports::RailPort;

/// Each with a [`RailOffer`].
pub(in crate::transport::verbs) const DIAL: u8 = b'D';
pub(in crate::transport::verbs) const ANSWER: u8 = b'A';
/// With the count of the answerer's ports.
pub(in crate::transport::verbs) const REFUSAL: u8 = b'N';

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RailOffer {
    address: PortAddress,
    number: U32,
    first_packet: U32,
    /// The place of the answerer's port.
    port: u8,
}

const _: () = assert!(size_of::<RailOffer>() == 44);

/// What has come of a dial.
pub(in crate::transport::verbs) enum Answer {
    Connected(PortAddress),
    /// With the count of the peer's ports.
    Refused(usize),
    Failed(Error),
}

struct Dial {
    adapter: Arc<Adapter>,
    pair: Arc<QueuePair>,
    first_packet: u32,
}

#[derive(Default)]
struct State {
    is_halted: bool,
    dial: Option<Dial>,
    is_answering: bool,
    /// The queue pairs that the peer's rails end in, with the places of their ports.
    answered: Vec<(usize, Arc<QueuePair>)>,
}

#[derive(Default)]
pub(in crate::transport::verbs) struct RailSetUp(Mutex<State>);

fn malformed() -> Error {
    error!(Protocol, "the peer sent a malformed or unexpected message about a rail")
}

/// Random, so that packets for an earlier queue pair of the same number are refused.
fn first_packet() -> Result<u32> {
    Ok(random()? as u32 & 0xFF_FFFF)
}

fn offer(adapter: &Adapter, pair: &QueuePair, first_packet: u32, port: usize) -> Vec<u8> {
    let (address, number) = (PortAddress::of(adapter), pair.number.into());
    RailOffer { address, number, first_packet: first_packet.into(), port: port as u8 }.as_bytes().to_vec()
}

impl RailSetUp {
    /// Gives the body of a [`DIAL`] from a new queue pair to the peer's port at the place `to`.
    pub fn dial(&self, from: &RailPort, pair: &Arc<QueuePair>, to: usize) -> Result<Vec<u8>> {
        let first_packet = first_packet()?;
        lock(&self.0).dial = Some(Dial { adapter: from.adapter.clone(), pair: pair.clone(), first_packet });
        Ok(offer(&from.adapter, pair, first_packet, to))
    }

    /// Takes the peer's [`DIAL`], and gives `tell` the kind and the body of the note that answers it, now or later.
    pub fn on_dial(
        self: &Arc<Self>,
        ports: &[RailPort],
        body: &[u8],
        tell: impl FnOnce(u8, &[u8]) + Send + 'static,
    ) -> Result<()> {
        let (theirs, _) = RailOffer::read_from_prefix(body).map_err(|_| malformed())?;
        if std::mem::replace(&mut lock(&self.0).is_answering, true) {
            return Err(malformed());
        }
        let (set_up, place, count) = (self.clone(), usize::from(theirs.port), ports.len() as u8);
        let conclude = move |result: Result<(Arc<QueuePair>, Vec<u8>)>| {
            let mut state = lock(&set_up.0);
            state.is_answering = false;
            match result {
                Ok(_) if state.is_halted => {}
                Ok((pair, offer)) => {
                    // The peer dials a port again only if it has given the earlier rail up.
                    state.answered.retain(|&(other, _)| other != place);
                    state.answered.push((place, pair));
                    tell(ANSWER, &offer);
                }
                Err(error) => {
                    tracing::debug!("a peer's rail is refused: {error}");
                    tell(REFUSAL, &[count]);
                }
            }
        };
        let port = ports.get(place).ok_or_else(|| error!(Unreachable, "there is no such port"));
        match port.and_then(|port| Ok((port, port.new_pair(1)?, first_packet()?))) {
            Ok((RailPort { adapter, .. }, pair, first)) => {
                let (made, first) =
                    ((pair.clone(), offer(adapter, &pair, first, place)), [first, theirs.first_packet.get()]);
                let report = move |result: Result<()>| conclude(result.map(|()| made));
                adapter.connect(pair, theirs.address.path, theirs.number.get(), first, report);
            }
            Err(error) => conclude(Err(error)),
        }
        Ok(())
    }

    /// Takes the peer's [`ANSWER`] or [`REFUSAL`], and calls `report`, now or later.
    pub fn on_answer(&self, kind: u8, body: &[u8], report: impl FnOnce(Answer) + Send + 'static) -> Result<()> {
        let Dial { adapter, pair, first_packet } = lock(&self.0).dial.take().ok_or_else(malformed)?;
        if kind == REFUSAL {
            report(Answer::Refused((*body.first().ok_or_else(malformed)?).into()));
            return Ok(());
        }
        let (theirs, _) = RailOffer::read_from_prefix(body).map_err(|_| malformed())?;
        let (address, first) = (theirs.address, [first_packet, theirs.first_packet.get()]);
        let report =
            move |result: Result<()>| report(result.map_or_else(Answer::Failed, |()| Answer::Connected(address)));
        adapter.connect(pair, address.path, theirs.number.get(), first, report);
        Ok(())
    }

    /// The places of our further ports on which the peer has rails.
    pub fn answered(&self) -> Vec<usize> {
        lock(&self.0).answered.iter().map(|&(place, _)| place).filter(|&place| place > 0).collect()
    }

    /// Ends the peer's access by its rails before it returns, and answers no more.
    pub fn halt(&self) {
        // Under the lock, so that a second caller waits too.
        let mut state = lock(&self.0);
        state.answered.iter().for_each(|(_, pair)| pair.halt());
        *state = State { is_halted: true, ..State::default() };
    }
}
