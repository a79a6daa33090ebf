//! Active messages: the handlers, and the data that handlers keep.

use std::collections::HashMap;
use std::ptr;

use ucp::raw::{RawWorker, SpareMessage};
use ucp::{AmMessage, Message};

use crate::abi::*;
use crate::status::{Result, invalid};

/// Above C's 16-bit ids: the sender has asked that the handler get an endpoint for replies.
pub(crate) const WANTS_REPLY: u32 = 1 << 16;
/// Descriptors that lead to no bytes are numbers from here up, where no memory is.
const FIRST_NUMBER: usize = 1 << (usize::BITS - 2);

#[derive(Clone, Copy)]
pub(crate) enum AmHandler {
    Legacy(AmCallback, Opaque),
    Nbx(AmNbxCallback, Opaque),
}

/// What a `data` pointer that a handler was given stands for.
pub(crate) struct Descriptor {
    pub data: Opaque,
    pub len: usize,
    pub rendezvous: Option<Message>,
}

/// Keeps a descriptor's bytes: the message, and the copy that alignment may have needed.
pub(crate) type Backing = (Box<AmMessage>, Vec<u8>);

pub(crate) struct ActiveMessages {
    handlers: Vec<Option<AmHandler>>,
    alignment: usize,
    /// Of the handlers that are running, unless they have fetched or released it.
    current: Vec<Option<Descriptor>>,
    kept: HashMap<Opaque, (Descriptor, Backing)>,
    numbers: usize,
    /// The box of the last message that was not kept.
    spare: Option<SpareMessage>,
}

impl ActiveMessages {
    pub(crate) fn new(alignment: usize) -> Self {
        Self { handlers: Vec::new(), alignment, current: Vec::new(), kept: HashMap::new(), numbers: 0, spare: None }
    }

    pub(crate) fn set_handler(&mut self, id: u16, handler: Option<AmHandler>) {
        let id = usize::from(id);
        self.handlers.resize(self.handlers.len().max(id + 1), None);
        self.handlers[id] = handler;
    }

    #[inline]
    pub(crate) fn handler(&self, id: u32) -> Option<AmHandler> {
        *self.handlers.get(id as usize)?
    }

    /// Takes the oldest that waits. Short data lies inside it, so it must not move once C has seen it.
    #[inline(always)]
    pub(crate) fn next(&mut self, engine: &mut ucp::Worker) -> Option<Box<AmMessage>> {
        RawWorker::has_active_messages(engine).then(|| engine.take_active_message(self.spare.take()))
    }

    /// [`next`](Self::next), straight from a ring. It gives what the engine does.
    #[inline(always)]
    pub(crate) fn next_by_shortcut<const SHORT: bool>(
        &mut self,
        engine: &mut ucp::Worker,
        taken: &mut Option<Box<AmMessage>>,
    ) -> Option<bool> {
        engine.active_by_shortcut::<SHORT>(&mut self.spare, taken)
    }

    #[inline(always)]
    pub(crate) fn recycle(&mut self, engine: &mut ucp::Worker, message: Box<AmMessage>) {
        self.spare = Some(engine.recycle_active_message(message));
    }

    /// Notes that a handler is about to run. Gives its `data` and `length`, and whether they stand for a rendezvous.
    #[inline(always)]
    pub(crate) fn enter(&mut self, message: &mut AmMessage, copy: &mut Vec<u8>) -> (Opaque, usize, bool) {
        let rendezvous = message.take_rendezvous();
        let bytes = message.data();
        let data = if bytes.is_empty() {
            self.numbers = (self.numbers + self.alignment) % FIRST_NUMBER;
            ptr::without_provenance_mut(FIRST_NUMBER + self.numbers)
        } else if bytes.as_ptr().addr() & (self.alignment - 1) == 0 {
            bytes.as_ptr().cast_mut()
        } else {
            copy.reserve_exact(bytes.len() + self.alignment);
            let padding = copy.as_ptr().align_offset(self.alignment);
            copy.resize(padding, 0);
            copy.extend_from_slice(bytes);
            copy.as_mut_ptr().wrapping_add(padding)
        };
        let len = rendezvous.as_ref().map_or(bytes.len(), |message| message.envelope().len);
        let seen = (data.cast(), len, rendezvous.is_some());
        self.current.push(Some(Descriptor { data: data.cast(), len, rendezvous }));
        seen
    }

    /// Notes that the innermost handler has returned. Gives its descriptor, unless it has fetched or released that.
    #[inline]
    pub(crate) fn leave(&mut self) -> Option<Descriptor> {
        self.current.pop().flatten()
    }

    pub(crate) fn keep(&mut self, descriptor: Descriptor, backing: Backing) {
        self.kept.insert(descriptor.data, (descriptor, backing));
    }

    pub(crate) fn is_rendezvous(&self, data: Opaque) -> bool {
        let mut known = self.current.iter().flatten().chain(self.kept.get(&data).map(|(descriptor, _)| descriptor));
        known.any(|descriptor| descriptor.data == data && descriptor.rendezvous.is_some())
    }

    /// The backing is absent while the descriptor's handler runs, which holds it.
    pub(crate) fn take(&mut self, data: Opaque) -> Result<(Descriptor, Option<Backing>)> {
        if let Some(descriptor) = self.current.iter_mut().find_map(|slot| slot.take_if(|it| it.data == data)) {
            return Ok((descriptor, None));
        }
        let kept = self.kept.remove(&data).ok_or_else(|| invalid("not the data of an active message that was kept"))?;
        Ok((kept.0, Some(kept.1)))
    }
}
