//! The lender's side of a [`Loan`]. Only devices change its word, ours through the queue pair that is connected to itself.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ucs::{View, error};

use super::adapter::{Adapter, Atomicity};
use super::ibv::Memory;
use super::pins::Grant;
use super::queue_pair::Remote;
use super::rails::RegionKeys;
use super::wire::SideConnection;
use super::words::Word;
use super::{Verbs, pins};
use crate::Access;
use crate::transport::{Lending, Loan};

struct Lent {
    loan: Loan,
    /// The peer may yet claim it, or read.
    is_open: bool,
    word: Word,
    wire: Arc<SideConnection>,
    adapter: Arc<Adapter>,
    _memory: Arc<Memory>,
    _further: Vec<(u8, Arc<Memory>)>,
}

impl Lending for Lent {
    fn loan(&self) -> Loan {
        self.loan
    }

    fn is_claimed(&self) -> bool {
        // Relaxed: see `Word::value`.
        self.is_open && self.word.value().load(Ordering::Relaxed) != self.loan.open()
    }

    fn withdraw(&mut self) -> bool {
        if self.is_open && !self.is_claimed() {
            // With no connection, no claim can come.
            self.is_open = self.wire.has_queue_pair()
                && self.adapter.apply(self.loan.withdrawal(), self.loan.word()) != Ok(self.loan.open());
        }
        !self.is_open
    }

    fn settle(&mut self) {
        self.is_open = false;
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        // The registration is the region's and may stay, so only the queue pair's end stops a read.
        if self.is_open && !self.adapter.context.is_inherited() && self.wire.has_queue_pair() && !self.withdraw() {
            self.wire.halt(error!(PeerFailed, "a send was ended while the peer's device could read its buffer"));
        }
    }
}

impl Verbs {
    pub(super) fn could_lend(&self, bytes: View<'_>) -> bool {
        let adapter = &self.shared.adapter;
        let may_lend = |pins: &_, _: View<'_>| pins::may_lend(pins, adapter).then_some(());
        adapter.atomicity != Atomicity::None && self.domain.table().find_around(bytes, Access::READ, may_lend).is_some()
    }

    pub(super) fn open_loan(&mut self, link: u32, bytes: View<'_>) -> Option<Box<dyn Lending>> {
        let adapter = Some(&self.shared.adapter).filter(|adapter| adapter.atomicity != Atomicity::None)?.clone();
        let further = self.further_readers(link, bytes.len());
        let (memory, region, further) = self.domain.table().find_around(bytes, Access::READ, |pins, region| {
            let memory = pins::lent(pins, &adapter, region)?;
            let further = further.iter().filter_map(|other| Some((other.index, pins::lent(pins, other, region)?)));
            let further = Vec::from_iter(further.filter(|(_, other)| other.base == memory.base));
            Some((memory, region.as_ptr().addr()..region.as_ptr().addr() + region.len(), further))
        })?;
        let (wire, word) = (self.links.get(link)?.line.wire.clone(), self.loan_words.take().ok()?);
        if !further.is_empty() {
            let grants =
                further.iter().map(|(adapter, other)| Grant { adapter: *adapter, atomics: 0, rkey: other.rkey.into() });
            let start = Remote { address: memory.base, rkey: memory.rkey };
            self.send_loan_keys(link, RegionKeys::new(start, region.len(), grants.collect()));
        }
        let offset = bytes.as_ptr().addr() - region.start;
        let bytes = Remote { address: memory.base + offset as u64, rkey: memory.rkey };
        // Relaxed: see `Word::value`.
        let loan = Loan::new(bytes, word.remote(), word.value().load(Ordering::Relaxed));
        Some(Box::new(Lent { loan, is_open: true, word, wire, adapter, _memory: memory, _further: further }))
    }
}
