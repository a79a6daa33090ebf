//! Buffers that the peer copies out by itself, through a mapping or by cross-memory attach.
//!
//! A ticket in shared memory decides each offer's fate. The taker copies first and then clears the
//! ticket; the owner clears it to withdraw. Whoever finds it still set has won. So the owner can take
//! its buffer back at any moment, even from a stopped peer, and a copy that raced with that is void.

use std::sync::atomic::Ordering;

use ucs::{Result, View, ViewMut, error};
use zerocopy::IntoBytes;

use super::Rings;
use super::segment::{Half, TICKETS};
use crate::interface::{Offer, Taken};
use crate::memory::RegionName;
use crate::{Span, sys};

/// The kernel copies at most 2 GiB in one call.
const LONGEST_COPY: usize = 1 << 30;

pub(super) struct Offers {
    /// The peer's process, while cross-memory attach may work.
    pub peer_process: Option<i32>,
    /// Tickets that were used and are free again. Each use of a word has a higher number than the last.
    free: Vec<u64>,
    issued: usize,
}

impl Offers {
    pub fn new(outbound: &Half) -> Self {
        // Relaxed: the peer reads these after a frame of ours, or after our hang-up.
        outbound.nonce().store(sys::random().unwrap_or(1), Ordering::Relaxed);
        outbound.address().store(outbound.nonce().as_ptr().addr() as u64, Ordering::Relaxed);
        Self { peer_process: None, free: Vec::new(), issued: 0 }
    }

    pub fn withdraw_all(&mut self, outbound: &Half) {
        // AcqRel: as in `withdraw`.
        (0..self.issued).for_each(|ticket| _ = outbound.ticket(ticket as u64).swap(0, Ordering::AcqRel));
    }

    /// Copies by cross-memory attach. Each call also reads the peer's nonce, in case its process id was reused.
    fn pull(&mut self, inbound: &Half, address: u64, to: ViewMut<'_>) -> bool {
        let Some(process) = self.peer_process else { return false };
        let mut to = to;
        let mut done = 0;
        while done < to.len() {
            let mut nonce = 0u64;
            let part = to.reborrow().part(done, LONGEST_COPY);
            let proof = (inbound.address().load(Ordering::Relaxed), nonce.as_mut_bytes().into());
            match sys::read_process(process, [proof, (address.wrapping_add(done as u64), part)]) {
                Ok(count) if nonce == inbound.nonce().load(Ordering::Relaxed) => match count.saturating_sub(8) {
                    0 => return false,
                    copied => done += copied,
                },
                refused => {
                    tracing::info!("cross-memory attach does not work with process {process}: {refused:?}");
                    self.peer_process = None;
                    return false;
                }
            }
        }
        true
    }
}

impl Rings {
    pub fn offer(&mut self, link: u32, bytes: View<'_>, span: Option<&Span>) -> Option<Offer> {
        let link = self.links.get(link)?;
        let offers = &mut link.offers;
        let ticket = offers.free.pop().or_else(|| {
            (offers.issued < TICKETS).then(|| {
                offers.issued += 1;
                offers.issued as u64 - 1
            })
        })? + TICKETS as u64;
        // Relaxed: the frame that carries the offer publishes it.
        link.producer.memory.ticket(ticket).store(ticket, Ordering::Relaxed);
        let span = span.filter(|span| span.region().is_allocated() && span.region().domain_id() == self.domain.id());
        Some(Offer {
            ticket: ticket.into(),
            address: (bytes.as_ptr().addr() as u64).into(),
            region: span.map(|span| span.region().name()).unwrap_or_default(),
            offset: span.map_or(0, |span| span.offset() as u64).into(),
        })
    }

    pub fn withdraw(&mut self, link: u32, offer: &Offer) -> bool {
        let Some(link) = self.links.get(link) else { return true };
        let ticket = offer.ticket.get();
        link.offers.free.push(ticket);
        // AcqRel: pairs with the exchange in `take`. If the taker won, its reads come before our next writes.
        link.producer.memory.ticket(ticket).swap(0, Ordering::AcqRel) == ticket
    }

    pub fn take(&mut self, link: u32, offer: &Offer, mut to: ViewMut<'_>, closes: bool) -> Result<Taken> {
        let Some(link) = self.links.get(link) else { return Ok(Taken::Unavailable) };
        let ticket = offer.ticket.get();
        let word = link.consumer.memory.ticket(ticket);
        // Relaxed: only spares the copy; the exchange below decides.
        if word.load(Ordering::Relaxed) != ticket {
            return Ok(Taken::Withdrawn);
        }
        let mappable = offer.region != RegionName::default();
        let taken = match mappable.then(|| self.domain.borrow_soon(link.peer_domain, offer.region)).flatten() {
            Some(region) => {
                let from =
                    region.mapping.view().into_view().part(0, region.len).part(offer.offset.get() as usize, to.len());
                if to.copy_from(from) != to.len() {
                    return Err(error!(Protocol, "the peer offered more than its region holds"));
                }
                Taken::Mapped
            }
            None if link.offers.pull(&link.consumer.memory, offer.address.get(), to) => Taken::Pulled,
            None => return Ok(Taken::Unavailable),
        };
        // AcqRel: pairs with the swap in `withdraw`.
        let left = if closes { 0 } else { ticket };
        Ok(word.compare_exchange(ticket, left, Ordering::AcqRel, Ordering::Acquire).map_or(Taken::Withdrawn, |_| taken))
    }
}
