//! Active messages: what is sent.

use std::sync::Arc;

use ucp::{Buffer, Delivery, Endpoint, ErrorKind, Operations, Request};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::data::{Data, Release};
use crate::error::{Error, Result, require};
use crate::event::Event;
use crate::lend;
use crate::runtime::{Implicit, Peers, Purpose, Runtime, am_id, peer_error};
use crate::segment_table::{SegmentTable, Target};

/// The lowest index of a handler. The highest is 255.
pub const FIRST_HANDLER: u8 = 128;
/// The most arguments of one message.
pub const MAX_ARGUMENTS: usize = 16;
pub(crate) const MAX_MEDIUM: usize = 64 * 1024;
pub(crate) const MAX_LONG: usize = i32::MAX as usize;

/// The kinds of message that a handler accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Category {
    /// [`Message::short`].
    Short = 1,
    /// [`Message::medium`].
    Medium = 2,
    /// [`Message::long`].
    Long = 4,
    /// Either of the last two.
    MediumOrLong = 2 | 4,
}

/// On the wire it is cut after the arguments in use.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    /// Where a long message's payload was put.
    offset: u64,
    len: u32,
    index: u8,
    category: u8,
    is_reply: u8,
    count: u8,
    arguments: [i32; MAX_ARGUMENTS],
}

const _: () = assert!(size_of::<Header>() == 16 + 4 * MAX_ARGUMENTS);

impl Header {
    pub fn read(bytes: &[u8]) -> Option<Header> {
        let mut header = Header::new_zeroed();
        header.as_mut_bytes().get_mut(..bytes.len())?.copy_from_slice(bytes);
        (usize::from(header.count) <= MAX_ARGUMENTS).then_some(header)
    }

    pub fn index(&self) -> u8 {
        self.index
    }

    pub fn category(&self) -> Category {
        [Category::Short, Category::Medium]
            .into_iter()
            .find(|&known| known as u8 == self.category)
            .unwrap_or(Category::Long)
    }

    pub fn is_reply(&self) -> bool {
        self.is_reply != 0
    }

    pub fn arguments(&self) -> &[i32] {
        &self.arguments[..self.count.into()]
    }

    /// The offset and the length of a long message's payload.
    pub fn extent(&self) -> (usize, usize) {
        (self.offset as usize, self.len as usize)
    }

    fn bytes(&self) -> &[u8] {
        &self.as_bytes()[..16 + 4 * usize::from(self.count)]
    }
}

/// An active message, for [`Job::request`](crate::Job::request) or [`Token::reply`](crate::Token::reply).
#[derive(Debug)]
#[must_use = "a message does nothing until it is sent"]
pub struct Message<'a> {
    index: u8,
    category: Category,
    data: Data<'a>,
    offset: usize,
    arguments: &'a [i32],
    release: Release<'a>,
}

impl<'a> Message<'a> {
    /// A message with no payload, for the handler at `index`.
    pub fn short(index: u8) -> Message<'a> {
        Message {
            index,
            category: Category::Short,
            data: (&[0u8; 0]).into(),
            offset: 0,
            arguments: &[],
            release: Release::Now,
        }
    }

    /// A message whose payload is lent to the handler.
    pub fn medium(index: u8, data: impl Into<Data<'a>>) -> Message<'a> {
        Message { category: Category::Medium, data: data.into(), ..Message::short(index) }
    }

    /// A message whose payload is written at `offset` of the target's segment before the handler runs.
    pub fn long(index: u8, data: impl Into<Data<'a>>, offset: usize) -> Message<'a> {
        Message { category: Category::Long, data: data.into(), offset, ..Message::short(index) }
    }

    /// Sets the arguments: as many as the handler was registered with.
    pub fn arguments(self, arguments: &'a [i32]) -> Message<'a> {
        Message { arguments, ..self }
    }

    /// Sets when the payload's source may be changed again. The default is [`Release::Now`].
    pub fn release(self, release: Release<'a>) -> Message<'a> {
        Message { release, ..self }
    }

    fn header(&self, is_reply: bool) -> Result<Header> {
        let (index, count, len) = (self.index, self.arguments.len(), self.data.bytes().len());
        let limit = if self.category == Category::Long { MAX_LONG } else { MAX_MEDIUM };
        require!(index >= FIRST_HANDLER, "index {index} is below {FIRST_HANDLER}");
        require!(count <= MAX_ARGUMENTS, "{count} arguments are more than {MAX_ARGUMENTS}");
        require!(len <= limit, "a payload of {len} bytes is past the limit of {limit}");
        match self.release {
            Release::Defer => return Err(self.release.refuse("a message")),
            Release::Group if is_reply => return Err(self.release.refuse("a reply")),
            _ => {}
        }
        let mut header = Header {
            offset: self.offset as u64,
            len: len as u32,
            index,
            category: self.category as u8,
            is_reply: is_reply.into(),
            count: count as u8,
            ..Header::new_zeroed()
        };
        header.arguments[..count].copy_from_slice(self.arguments);
        Ok(header)
    }
}

/// A message that has been checked.
struct Outgoing<'a> {
    endpoint: Endpoint,
    header: Header,
    data: Data<'a>,
    /// Where the payload has yet to be put.
    target: Option<Target<'a>>,
}

impl<'a> Outgoing<'a> {
    fn new(
        worker: &mut Operations,
        peers: &Peers,
        segments: Option<&'a SegmentTable>,
        to: usize,
        message: &Message<'a>,
        is_reply: bool,
    ) -> Result<Outgoing<'a>> {
        let (header, endpoint, data) = (message.header(is_reply)?, peers.live_endpoint(to)?, message.data);
        let mut target = None;
        if message.category == Category::Long {
            let segments = segments.ok_or(Error::Misuse("a long message needs a segment"))?;
            target = Some(segments.locked_target(worker, peers, to, message.offset, data.bytes().len())?);
        }
        Ok(Outgoing { endpoint, header, data, target })
    }

    /// Writes the payload now, if it is a long one and the segment is mapped.
    fn deliver_mapped(&mut self) {
        if self.target.is_some_and(|target| target.write_mapped(self.data.bytes())) {
            (self.target, self.data) = (None, (&[0u8; 0]).into());
        }
    }

    /// Sends it whole, or tells that there is no room.
    fn try_send(&self, worker: &mut Operations) -> ucp::Result<bool> {
        if self.target.is_some() {
            return Ok(false);
        }
        match worker.try_am_send(self.endpoint, am_id::USER, self.header.bytes(), self.data.bytes()) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TooLarge) => Ok(false),
            sent => sent.map(|()| true),
        }
    }

    /// Queues it. The worker delivers a message after the puts that precede it.
    fn post(&self, worker: &mut Operations, mut payload: Buffer) -> impl Iterator<Item = Request> + use<> {
        let put = self.target.map(|target| target.put(worker, std::mem::take(&mut payload)));
        let message = worker.am_send_with(self.endpoint, am_id::USER, self.header.bytes(), payload, Delivery::Eager);
        put.into_iter().chain([message])
    }
}

/// Sends a request. Unless it may `stall`, it tells whether there was room.
pub(crate) fn request(
    runtime: &Arc<Runtime>,
    segments: Option<&SegmentTable>,
    to: usize,
    message: Message<'_>,
    stall: bool,
) -> Result<bool> {
    let span = message.data.span().filter(|_| !matches!(message.release, Release::Now));
    let mut released = None;
    let unsent = runtime.enter(|worker, state| {
        let mut outgoing = Outgoing::new(worker, runtime.peers(), segments, to, &message, false)?;
        if stall {
            outgoing.deliver_mapped();
        }
        if let Some(span) = span.filter(|_| stall && outgoing.data.span().is_some()) {
            let counter = if matches!(message.release, Release::Group) {
                state.counters().implicit(Implicit::MESSAGE)
            } else {
                *released.insert(state.counters().create())
            };
            for request in outgoing.post(worker, span.clone().into()) {
                state.track(worker, request, Purpose::OneSided, Some(to), counter);
            }
            return Ok(None);
        }
        let sent = outgoing.try_send(worker).map_err(|error| peer_error(Some(to), error))?;
        Ok((!sent).then_some(outgoing))
    })?;
    match unsent {
        Some(_) if !stall => return Ok(false),
        Some(outgoing) => lend::source(runtime, Purpose::OneSided, to, outgoing.data.bytes(), |worker, payload| {
            outgoing.post(worker, payload)
        })?,
        None => {}
    }
    if let Release::Event(event) = message.release {
        *event = Event::new(runtime, released, |_, _| Ok(()));
    }
    Ok(true)
}

/// A handler cannot wait, so a reply that finds no room is queued as a copy.
pub(super) fn reply(
    worker: &mut Operations,
    peers: &Peers,
    segments: Option<&SegmentTable>,
    to: usize,
    message: Message<'_>,
) -> Result<()> {
    let mut outgoing = Outgoing::new(worker, peers, segments, to, &message, true)?;
    outgoing.deliver_mapped();
    if !outgoing.try_send(worker).map_err(|error| peer_error(Some(to), error))? {
        outgoing.post(worker, outgoing.data.bytes().to_vec().into()).for_each(|request| worker.release(request));
    }
    if let Release::Event(event) = message.release {
        *event = Event::default();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_travels_with_only_its_arguments() {
        let sent = Message::long(200, &[0u16; 3], 64).arguments(&[-1, 2]).header(true).unwrap();
        let header = Header::read(sent.bytes()).unwrap();
        assert_eq!((sent.bytes().len(), header.index(), header.is_reply()), (24, 200, true));
        assert_eq!((header.category(), header.arguments(), header.extent()), (Category::Long, &[-1, 2][..], (64, 6)));
        assert!(Header::read(&[0; size_of::<Header>() + 1]).is_none() && Header::read(&[0xff; 16]).is_none());
    }
}
