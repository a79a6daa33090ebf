//! Buffers that the peer copies out by itself, through a mapping or by cross-memory attach.
//!
//! A word of shared memory holds an offer's id while it is open. The taker copies first and then clears the
//! word; the owner clears it to withdraw. Whoever finds it still set has won. So the owner can take
//! its buffer back at any moment, even from a stopped peer, and a copy that raced with that is void.

use std::io;
use std::sync::atomic::Ordering;

use ucs::{Error, Result, ViewMut};
use zerocopy::IntoBytes;

use super::segment::{Half, OFFERS};
use crate::sys;
use crate::transport::Taken;

/// The kernel copies at most 2 GiB in one call.
const LONGEST_COPY: usize = 1 << 30;

pub(super) struct Offers {
    /// A random word that no other process has. A peer that finds it knows that it is copying from this one.
    /// Shared memory could prove nothing: a forked worker may have the segment at the same address.
    _secret: Option<Box<u64>>,
    /// The peer's process while cross-memory attach may work, and afterwards why it does not.
    peer_process: Option<Result<i32, Error>>,
    /// Ids whose words are free again. Each use of a word has a higher id than the last.
    free: Vec<u64>,
    issued: usize,
}

impl Offers {
    pub fn new(outbound: &Half) -> Self {
        let secret = sys::random().ok().map(Box::new);
        if let Some(secret) = secret.as_deref() {
            let proof = [std::ptr::from_ref(secret).expose_provenance() as u64, !secret];
            // Relaxed: the peer reads these after a frame of ours.
            outbound.proof().into_iter().zip(proof).for_each(|(word, value)| word.store(value, Ordering::Relaxed));
        }
        Self { _secret: secret, peer_process: None, free: Vec::new(), issued: 0 }
    }

    /// Allows cross-memory attach to the process that the system says is the peer.
    pub fn pull_from(&mut self, process: i32) {
        self.peer_process = Some(Ok(process));
    }

    pub fn refusal(&self) -> Option<&Error> {
        self.peer_process.as_ref()?.as_ref().err()
    }

    /// Opens an offer and gives its id, unless too many are open.
    pub fn open(&mut self, outbound: &Half) -> Option<u64> {
        let id = self.free.pop().or_else(|| {
            (self.issued < OFFERS).then(|| {
                self.issued += 1;
                self.issued as u64 - 1
            })
        })? + OFFERS as u64;
        // Relaxed: the frame that carries the offer publishes it.
        outbound.offer(id).store(id, Ordering::Relaxed);
        Some(id)
    }

    /// Ends an offer, and tells whether the peer had not taken it.
    pub fn withdraw(&mut self, outbound: &Half, id: u64) -> bool {
        self.free.push(id);
        // AcqRel: pairs with the exchange in `take`. If the taker won, its reads come before our next writes.
        outbound.offer(id).swap(0, Ordering::AcqRel) == id
    }

    pub fn withdraw_all(&mut self, outbound: &Half) {
        // AcqRel: as in `withdraw`.
        (0..self.issued).for_each(|id| _ = outbound.offer(id as u64).swap(0, Ordering::AcqRel));
    }

    /// Runs `copy` on an offer of the peer, and tells whether the copy counts.
    pub fn take(
        &mut self,
        inbound: &Half,
        id: u64,
        closes: bool,
        copy: impl FnOnce(&mut Self) -> Result<Taken>,
    ) -> Result<Taken> {
        let word = inbound.offer(id);
        // Relaxed: only spares the copy; the exchange below decides.
        if word.load(Ordering::Relaxed) != id {
            return Ok(Taken::Withdrawn);
        }
        let taken = copy(self)?;
        if taken == Taken::Unavailable {
            return Ok(taken);
        }
        // AcqRel: pairs with the swap in `withdraw`.
        let left = if closes { 0 } else { id };
        Ok(word.compare_exchange(id, left, Ordering::AcqRel, Ordering::Acquire).map_or(Taken::Withdrawn, |_| taken))
    }

    /// Copies by cross-memory attach. Each call also reads the peer's secret, since the process id may be wrong, or
    /// have been used again.
    pub fn pull(&mut self, inbound: &Half, address: u64, mut to: ViewMut<'_>) -> Taken {
        let Some(Ok(process)) = self.peer_process else { return Taken::Unavailable };
        let [secret_at, complement] = inbound.proof().map(|word| word.load(Ordering::Relaxed));
        let mut done = 0;
        while done < to.len() {
            let mut secret = 0u64;
            let part = (address.wrapping_add(done as u64), to.reborrow().part(done, LONGEST_COPY));
            match sys::read_process(process, [(secret_at, secret.as_mut_bytes().into()), part]) {
                Ok(count) if secret != 0 && !secret == complement => match count.saturating_sub(8) {
                    0 => return Taken::Unavailable,
                    copied => done += copied,
                },
                refused => {
                    let why =
                        sys::attach_refusal(&refused.err().unwrap_or_else(|| io::Error::other("it is not the peer")));
                    tracing::info!("cross-memory attach does not work with process {process}: {}", why.cause());
                    self.peer_process = Some(Err(why));
                    return Taken::Unavailable;
                }
            }
        }
        Taken::Pulled
    }
}
