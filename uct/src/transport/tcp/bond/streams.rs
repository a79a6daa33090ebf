//! A bond's two streams, and what each side tells the other of how much it has consumed.

use std::ops::Range;

use ucs::Result;

use super::incoming::Incoming;
use super::outgoing::Outgoing;
use super::record::Header;
use super::terms::Terms;

#[derive(Default)]
pub(super) struct Streams {
    pub outgoing: Outgoing,
    pub incoming: Incoming,
    /// What the peer was last told has been consumed, and whether that word may have been lost.
    reported: u64,
    must_report: bool,
    /// The lengths of both when it last looked whether their memory is needed.
    lengths: [u64; 2],
}

impl Streams {
    #[inline]
    pub fn header(&self, flags: u8, rank: u8, slice: &Range<u64>) -> Header {
        Header::new(flags, rank, slice, self.incoming.consumed())
    }

    /// Notes that a path has taken a record with a new [`header`](Self::header).
    #[inline]
    pub fn on_sent(&mut self, slice: &Range<u64>) {
        (self.reported, self.must_report) = (self.incoming.consumed(), false);
        if !slice.is_empty() {
            self.outgoing.take(slice.end);
        }
    }

    /// Queues what a path may not have delivered: its slices, and our count.
    pub fn send_again(&mut self, slices: impl IntoIterator<Item = Range<u64>>) {
        self.outgoing.send_again(slices);
        self.must_report = true;
    }

    #[inline]
    pub fn is_report_due(&self, terms: &Terms) -> bool {
        self.must_report || self.incoming.consumed() - self.reported >= terms.report_after()
    }

    /// Takes a whole record.
    pub fn on_record(&mut self, header: &Header, bytes: &[u8], terms: &Terms) -> Result<()> {
        let start = header.slice().start;
        self.incoming.admit(&(start..start.saturating_add(bytes.len() as u64)), terms.window)?;
        self.outgoing.on_consumed(header.consumed.get())?;
        self.incoming.write(start, bytes);
        Ok(())
    }

    /// Frees the memory of those that have stood still since the last call, unless a path `is_writing` from it. Tells
    /// whether sending has ceased so.
    pub fn shrink(&mut self, is_writing: bool) -> bool {
        let lengths = [self.outgoing.end(), self.incoming.received()];
        let earlier = std::mem::replace(&mut self.lengths, lengths);
        let has_ceased = earlier[0] == lengths[0] && !is_writing;
        if has_ceased {
            self.outgoing.shrink();
        }
        if earlier[1] == lengths[1] {
            self.incoming.shrink();
        }
        has_ceased
    }
}
