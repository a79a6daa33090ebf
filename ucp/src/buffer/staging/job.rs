//! One operation's use of its memory, from its posting until the device has finished with it.

use std::sync::Arc;
use std::task::Waker;

use ucs::{Error, ErrorKind, Result, View, ViewMut, error};
use uct::raw::DmabufRange;

use super::super::Buffer;
use super::in_place::InPlace;
use super::incoming::Incoming;
use super::layout::{Blocks, Layout, Place, Segment};
use super::outgoing::Outgoing;
use crate::gpu::{Copy, Event, Export, GpuDomain, Import, Piece, Stager, Way};

/// Every call takes the stager of the job's GPU, which is `None` if all its memory is the host's.
pub struct Job {
    /// Dropped before the memory.
    in_place: InPlace,
    buffer: Buffer,
    layout: Layout,
    /// `None` if positions are the buffer's offsets.
    blocks: Option<Blocks>,
    last_read: usize,
    /// The user's work that has yet to end before the memory is touched, and whether its end wakes the worker.
    awaited: Vec<(Arc<Event>, bool)>,
    outgoing: Outgoing,
    incoming: Incoming,
    /// What a peer may be copying from.
    exports: Vec<Arc<Export>>,
    failure: Option<Error>,
    /// The bytes that have gone through pinned buffers, and those that have gone directly.
    moved: [usize; 2],
}

impl Job {
    pub fn new(buffer: Buffer, layout: Layout, blocks: Option<Blocks>) -> Self {
        let awaited = layout.owners().iter().flat_map(|owner| owner.buffer().awaited());
        let awaited = awaited.map(|event| (event.clone(), false)).collect();
        let (outgoing, incoming, exports) = Default::default();
        Self {
            in_place: InPlace::default(),
            buffer,
            layout,
            blocks,
            last_read: 0,
            awaited,
            outgoing,
            incoming,
            exports,
            failure: None,
            moved: [0; 2],
        }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn moved(&self) -> [usize; 2] {
        self.moved
    }

    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }

    pub fn status(&self, stager: Option<&Stager>) -> Result<()> {
        self.failure.as_ref().or(stager.and_then(Stager::failure)).cloned().map_or(Ok(()), Err)
    }

    fn note(&mut self, result: Result<()>) -> Result<()> {
        result.inspect_err(|error| self.failure = self.failure.take().or((!error.would_block()).then(|| error.clone())))
    }

    /// Whether it still waits for the user's work, as of the last look.
    pub fn is_waiting(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// Looks at the user's work, and tells whether the last of it has just ended.
    pub fn review_awaited(&mut self) -> bool {
        let was_waiting = self.is_waiting();
        while let Some(ended) =
            self.awaited.last().map(|(event, _)| event.has_ended()).filter(|ended| *ended != Ok(false))
        {
            _ = self.note(ended.map(drop));
            self.awaited.pop();
        }
        was_waiting && !self.is_waiting()
    }

    /// Has the waker called when that may have changed. False if that cannot be promised.
    pub fn arm(&mut self, waker: &Waker) -> bool {
        self.awaited.last_mut().is_none_or(|(event, is_watched)| {
            *is_watched = *is_watched || event.wake_after(waker).is_ok();
            *is_watched
        })
    }

    /// [`read`](Self::read), by an offset of the buffer.
    pub fn read_offset(&mut self, stager: Option<&mut Stager>, offset: usize, out: ViewMut<'_>) -> Result<()> {
        let position = match self.blocks.as_mut().filter(|_| !out.is_empty()) {
            Some(blocks) => blocks.position(offset..offset + out.len(), self.last_read),
            None => Some(offset),
        };
        self.read(stager, position.ok_or_else(|| error!(InvalidArgument, "offset {offset} is in no block"))?, out)
    }

    /// Fills `out` from a position on, or else would block.
    pub fn read(&mut self, stager: Option<&mut Stager>, position: usize, mut out: ViewMut<'_>) -> Result<()> {
        let end = position + out.len();
        let Some(stager) = stager.filter(|_| !out.is_empty()) else {
            return self.layout.segments(position..end).try_for_each(|segment| {
                let Place::Host(offset) = segment.place else { unreachable!("GPU memory has a stager") };
                self.buffer.read(offset, out.reborrow().part(segment.position - position, segment.len))
            });
        };
        self.status(Some(stager))?;
        if self.is_waiting() {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.last_read = position;
        let result = self.outgoing.read(stager, &self.layout, &mut self.buffer, position, out);
        self.note(result).and_then(|()| self.status(Some(stager))).map(|()| self.moved[0] = self.moved[0].max(end))
    }

    /// Takes the bytes from a position on. Those of a receive are `undoable`.
    pub fn write(
        &mut self,
        mut stager: Option<&mut Stager>,
        start: usize,
        bytes: View<'_>,
        undoable: bool,
    ) -> Result<()> {
        self.flush_filled();
        self.status(stager.as_deref())?;
        let result =
            self.layout.segments(start..start + bytes.len()).try_for_each(|Segment { position, len, place }| {
                let bytes = bytes.part(position - start, len);
                match (place, stager.as_deref_mut()) {
                    (Place::Host(offset), _) if undoable => self.buffer.receive(offset, bytes),
                    (Place::Host(offset), _) => self.buffer.write(offset, bytes),
                    (Place::Gpu { .. }, stager) => {
                        self.moved[0] += len;
                        let stager = stager.expect("GPU memory has a stager");
                        self.incoming.write(stager, &self.layout, position, bytes, self.awaited.is_empty())
                    }
                }
            });
        self.note(result)
    }

    /// Copies back what it has received, from position zero on. It waits for the device.
    pub fn read_back(&mut self, stager: &mut Stager, mut out: ViewMut<'_>) -> Result<()> {
        self.advance(stager);
        let (stream, mut copies) = (stager.stream(Way::ToDevice), Vec::new());
        for Segment { position, len, place } in self.layout.segments(0..out.len()) {
            let to = out.reborrow().part(position, len);
            match place {
                Place::Host(offset) => self.buffer.read_back_into(offset, to)?,
                // Until the user's work has ended, all is in the backlog.
                Place::Gpu { .. } if self.is_waiting() => {}
                Place::Gpu { address: from, owner } => {
                    copies.push((owner, Copy { to: to.as_ptr().expose_provenance() as u64, from, len }))
                }
            }
        }
        if !copies.is_empty() {
            // SAFETY: `out` is borrowed, and the copies are waited for.
            unsafe { self.layout.queue(stream, &copies) }.and(stream.synchronize())?;
        }
        self.incoming.overlay(out);
        self.status(Some(stager))
    }

    /// Names its first `len` bytes for a peer on this host. All are on the GPU.
    pub fn share(&mut self, len: usize, caches: bool) -> Result<Vec<Piece>> {
        let mut owners = Vec::new();
        for owner in self.layout.owners() {
            // A revocation recalls every id that was given out before it.
            owners.push(owner.admit(None, || {
                let exports = owner.buffer().exports(caches)?;
                self.exports.extend(exports.iter().cloned());
                exports
                    .iter()
                    .map(|export| Ok((export.start()..export.end(), export.id()?)))
                    .collect::<Result<Vec<_>>>()
            })?);
        }
        self.exports.sort_by_key(Arc::as_ptr);
        self.exports.dedup_by_key(|export| Arc::as_ptr(export));
        let mut pieces = Vec::new();
        for segment in self.layout.segments(0..len) {
            let Place::Gpu { address: mut at, owner } = segment.place else {
                unreachable!("only GPU memory is shared")
            };
            let (end, exports) = (at + segment.len as u64, &owners[owner]);
            for (range, id) in &exports[exports.partition_point(|(range, _)| range.end <= at)..] {
                let len = range.end.min(end) - at;
                pieces.push(Piece { id: *id, offset: at - range.start, len });
                at += len;
                if at == end {
                    break;
                }
            }
        }
        self.moved[1] = len;
        Ok(pieces)
    }

    /// See [`Incoming::pull`].
    pub fn pull(&mut self, stager: &mut Stager, import: &Arc<Import>, sources: &[(usize, u64, usize)]) -> Result<()> {
        self.flush_filled();
        self.moved[1] += sources.iter().map(|&(.., len)| len).sum::<usize>();
        // Earlier bytes of a message that was withdrawn must not land on top.
        self.incoming.discard(stager);
        self.incoming.pull(stager, &self.layout, import, sources)
    }

    /// See [`InPlace::register`].
    pub fn register(
        &mut self,
        interface: &mut uct::Operations,
        domain: &GpuDomain,
        is_filled: bool,
    ) -> Result<DmabufRange> {
        self.in_place.register(interface, domain, &self.layout, is_filled)
    }

    /// Tells whether an RDMA read into the memory may start now.
    pub fn begin_filling(&mut self, stager: &mut Stager) -> bool {
        // Earlier bytes of a message that was withdrawn must not land on top.
        self.incoming.discard(stager);
        let may_start = !self.is_waiting() && self.is_idle(Some(stager));
        if may_start {
            self.in_place.note_filling(self.layout.gpu());
        }
        may_start
    }

    /// It comes before anything else touches the memory, even if the read's message was lost.
    fn flush_filled(&mut self) {
        let flushed = self.in_place.flush();
        _ = self.note(flushed);
    }

    pub fn note_rdma(&mut self, len: usize) {
        self.moved[1] = len;
    }

    /// See [`InPlace::note_refusal`].
    pub fn note_refusal(&mut self) -> bool {
        self.in_place.note_refusal()
    }

    /// Queues what has gathered.
    pub fn advance(&mut self, stager: &mut Stager) {
        let result = if self.is_waiting() { Ok(()) } else { self.incoming.advance(stager, &self.layout) };
        if self.note(result).and(self.status(Some(stager))).is_err() {
            self.incoming.discard(stager);
        }
    }

    /// Its operation has ended. After a failure no peer may go on copying, and nothing more waits for the user's work.
    pub fn end(&mut self, stager: Option<&mut Stager>, has_failed: bool) {
        let Some(stager) = stager else { return };
        self.flush_filled();
        self.outgoing.clear(stager);
        if has_failed && self.is_waiting() {
            self.incoming.discard(stager);
        }
        if !self.incoming.is_active() {
            self.awaited.clear();
        }
        self.advance(stager);
        // With the last holder gone the owner may free the memory.
        self.exports.retain(|export| has_failed || Arc::strong_count(export) == 1);
        self.recall();
    }

    pub fn recall(&self) {
        self.exports.iter().for_each(|export| export.recall());
    }

    pub fn outgoing(&mut self) -> &mut Outgoing {
        &mut self.outgoing
    }

    pub fn has_backlog(&self) -> bool {
        self.incoming.has_backlog()
    }

    /// Whether it needs a pinned buffer to go on.
    pub fn is_starved(&self) -> bool {
        self.outgoing.is_starved() || (self.has_backlog() && !self.is_waiting())
    }

    /// Whether each round has to look at it.
    pub fn is_active(&self) -> bool {
        self.is_waiting() || self.outgoing.is_active() || self.incoming.is_active()
    }

    /// Whether this process's device has finished with the memory.
    pub fn is_idle(&self, stager: Option<&Stager>) -> bool {
        stager.is_none_or(|stager| self.outgoing.has_ended(stager) && self.incoming.has_ended(stager))
    }

    /// Whether a peer has yet to unmap what was recalled at its end.
    pub fn awaits_peer(&self) -> bool {
        !self.exports.iter().all(|export| export.is_returned())
    }
}
