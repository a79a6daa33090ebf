//! Bytes on their way to the GPU: gathered in pinned buffers, or copied from a peer's mapping.

use std::collections::VecDeque;
use std::sync::Arc;

use ucs::{Result, View, ViewMut, error};

use super::COPIES;
use super::layout::{Layout, Place, Segment};
use crate::gpu::{Copy, Import, Pinned, SLOT, Stager, SyncPoint, Way};

/// A pinned buffer whose copies have not been queued.
struct Filling {
    pinned: Pinned,
    used: usize,
    copies: Vec<(usize, Copy)>,
}

#[derive(Default)]
pub struct Incoming {
    filling: Option<Filling>,
    /// A frame cannot be refused, so what finds no pinned buffer, or may not land yet, waits here with its position.
    backlog: VecDeque<(usize, Vec<u8>)>,
    last: SyncPoint,
}

impl Incoming {
    /// Takes bytes that belong on the GPU. Unless they `may_land`, it only keeps them.
    pub fn write(
        &mut self,
        stager: &mut Stager,
        layout: &Layout,
        position: usize,
        bytes: View<'_>,
        may_land: bool,
    ) -> Result<()> {
        let taken = if may_land && self.backlog.is_empty() { self.gather(stager, layout, position, bytes)? } else { 0 };
        let (rest, mut copy) = (bytes.part(taken, usize::MAX), Vec::new());
        if !rest.is_empty() {
            copy.try_reserve_exact(rest.len())
                .map_err(|_| error!(Exhausted, "no memory for bytes that the GPU has yet to take"))?;
            rest.append_to(&mut copy);
            self.backlog.push_back((position + taken, copy));
        }
        Ok(())
    }

    /// Copies as many bytes to pinned buffers as there is room for, and counts them.
    fn gather(&mut self, stager: &mut Stager, layout: &Layout, start: usize, bytes: View<'_>) -> Result<usize> {
        let mut done = 0;
        while let Some(Segment { len, place: Place::Gpu { address: to, owner }, .. }) =
            layout.segments(start + done..start + bytes.len()).next()
        {
            if self.filling.is_none() {
                self.filling = stager.take_pinned()?.map(|pinned| Filling { pinned, used: 0, copies: Vec::new() });
            }
            let Some(Filling { pinned, used, copies }) = &mut self.filling else { break };
            let mut room = stager.bytes(pinned).part(*used, usize::MAX);
            let (from, len) = (room.as_ptr().expose_provenance() as u64, room.copy_from(bytes.part(done, len)));
            match copies.last_mut() {
                Some((known, last)) if *known == owner && last.to + last.len as u64 == to => last.len += len,
                _ => copies.push((owner, Copy { to, from, len })),
            }
            (*used, done) = (*used + len, done + len);
            if *used == SLOT || copies.len() == COPIES {
                self.flush(stager, layout)?;
            }
        }
        Ok(done)
    }

    fn flush(&mut self, stager: &mut Stager, layout: &Layout) -> Result<()> {
        let Some(Filling { pinned, copies, .. }) = self.filling.take() else { return Ok(()) };
        // SAFETY: the job keeps the memory, and the stager the pinned buffer, until the sync point has passed.
        let result = unsafe { layout.queue(stager.stream(Way::ToDevice), &copies) };
        self.last = stager.mark(Way::ToDevice);
        stager.give_back(pinned, self.last);
        result
    }

    /// Queues all that it can, so that it holds no pinned buffer while it waits for its peer.
    pub fn advance(&mut self, stager: &mut Stager, layout: &Layout) -> Result<()> {
        while let Some((position, mut bytes)) = self.backlog.pop_front() {
            let taken = self.gather(stager, layout, position, (&bytes).into())?;
            if taken < bytes.len() {
                bytes.drain(..taken);
                self.backlog.push_front((position + taken, bytes));
                break;
            }
        }
        self.flush(stager, layout)
    }

    /// Queues copies from a mapping: for each source its position, its address and its length.
    pub fn pull(
        &mut self,
        stager: &mut Stager,
        layout: &Layout,
        import: &Arc<Import>,
        sources: &[(usize, u64, usize)],
    ) -> Result<()> {
        let mut copies = Vec::new();
        for &(start, from, len) in sources {
            for Segment { position, len, place } in layout.segments(start..start + len) {
                let Place::Gpu { address: to, owner } = place else { unreachable!("only GPU memory pulls") };
                copies.push((owner, Copy { to, from: from + (position - start) as u64, len }));
            }
        }
        let stream = stager.stream(Way::ToDevice);
        // SAFETY: the job keeps the destination until the sync point has passed, and the import's end waits for the stream.
        let result = import.admission().admit(Some(stream), || unsafe { layout.queue(stream, &copies) });
        self.last = stager.mark(Way::ToDevice);
        result.unwrap_or_else(|| import.check_lease().and(Err(error!(Cancelled, "the mapping has ended"))))
    }

    /// Lays what has not been queued over `out`, which holds the bytes from position zero on.
    pub fn overlay(&self, mut out: ViewMut<'_>) {
        self.backlog.iter().for_each(|(at, bytes)| _ = out.reborrow().part(*at, usize::MAX).copy_from(bytes.into()));
    }

    /// Forgets what has not been queued.
    pub fn discard(&mut self, stager: &mut Stager) {
        self.backlog.clear();
        self.filling.take().into_iter().for_each(|filling| stager.give_back(filling.pinned, SyncPoint::default()));
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn is_active(&self) -> bool {
        self.has_backlog() || self.filling.is_some()
    }

    /// Whether the device has all that it was given.
    pub fn has_ended(&self, stager: &Stager) -> bool {
        !self.is_active() && stager.has_passed(self.last)
    }
}
