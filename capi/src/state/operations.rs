//! The operations in progress, but for raw ones, which the engine knows by their requests.

use ucp::{Cancel, Outcome};

use super::generic::Cursor;
use super::request::Request;
use crate::abi::*;

/// What an operation is, as far as its completion cares.
#[derive(Clone, Copy)]
#[repr(u64)] // Narrower fields stall the loads that copy it.
pub(crate) enum Kind {
    Send,
    /// The only kind that can be cancelled.
    TagReceive,
    /// Of a message that has been matched already.
    MessageReceive,
    /// Of an active message's data, which C expects never to finish at once.
    DataReceive,
    StreamReceive,
    /// A put or a get. If it fails and nobody is told, the next flush is.
    Transfer(ucp::Endpoint),
    /// An atomic operation, with the place and width of its result, if it fetches one.
    Atomic(ucp::Endpoint, Opaque, usize),
    /// Of one endpoint, or of all. A close counts too.
    Flush(Option<ucp::Endpoint>),
}

/// An operation that has left the table.
pub(crate) type Ended = (Outcome, Kind, Option<Box<Cursor>>, Option<Request>);

/// Its index in the table is its token in the engine.
struct Entry {
    /// `None` while the entry is free.
    engine: Option<ucp::Request>,
    kind: Kind,
    cursor: Option<Box<Cursor>>,
    /// `None` if it is left to a flush.
    request: Option<Request>,
    /// While it is free: the next entry that is.
    next: usize,
}

/// Entries are filled and emptied in place: moving one whole costs as much as a short message.
#[derive(Default)]
pub(crate) struct OperationTable {
    entries: Vec<Entry>,
    /// Heads the list of free entries, which ends with the one to be added.
    free: usize,
}

impl OperationTable {
    #[cold]
    fn grow(&mut self) {
        let next = self.entries.len() + 1;
        self.entries.push(Entry { engine: None, kind: Kind::Send, cursor: None, request: None, next });
    }

    /// Starts an operation, and gives its outcome if it has ended and `may_finish`. Otherwise [`keep`](Self::keep) must
    /// come next.
    #[inline(always)]
    pub(crate) fn start(
        &mut self,
        engine: &mut ucp::Worker,
        may_finish: impl FnOnce(&ucp::Worker) -> bool,
        start: impl FnOnce(&mut ucp::Operations) -> ucp::Request,
    ) -> Option<Outcome> {
        if self.free >= self.entries.len() {
            self.grow();
        }
        let entry = &mut self.entries[self.free];
        // A free entry has nothing to drop, and nor has a request whose outcome was taken.
        std::mem::forget(entry.engine.replace(start(engine)));
        let request = entry.engine.as_mut().expect("it was just stored");
        if may_finish(engine)
            && let Some(outcome) = engine.test(request)
        {
            std::mem::forget(entry.engine.take());
            return Some(outcome);
        }
        engine.watch(request, self.free as u64);
        None
    }

    /// Records the operation that has just started, and gives its token.
    #[inline]
    pub(crate) fn keep(&mut self, kind: Kind, cursor: Option<Box<Cursor>>, request: Option<Request>) -> u64 {
        let entry = &mut self.entries[self.free];
        (entry.kind, entry.request) = (kind, request);
        std::mem::forget(std::mem::replace(&mut entry.cursor, cursor));
        std::mem::replace(&mut self.free, entry.next) as u64
    }

    /// Frees an entry, if its operation has finished. A cancelled one leaves a stale token behind.
    #[inline(always)]
    pub(crate) fn take_finished(&mut self, engine: &mut ucp::Worker, index: usize) -> Option<Ended> {
        let entry = &mut self.entries[index];
        let outcome = engine.test(entry.engine.as_mut()?)?;
        std::mem::forget(entry.engine.take());
        entry.next = std::mem::replace(&mut self.free, index);
        Some((outcome, entry.kind, entry.cursor.take(), entry.request))
    }

    /// Ends a tagged receive that has not matched. False for anything else.
    pub(crate) fn cancel(&self, engine: &mut ucp::Worker, token: u64) -> bool {
        matches!(self.entries.get(token as usize), Some(Entry { engine: Some(request), kind: Kind::TagReceive, .. })
            if engine.cancel(request) == Cancel::Cancelled)
    }

    /// Whether the operation is one that the engine may hold back to coalesce with others.
    pub(crate) fn is_coalescing(&self, token: u64) -> bool {
        self.entries.get(token as usize).is_some_and(|entry| matches!(entry.kind, Kind::Send | Kind::Atomic(..)))
    }
}
