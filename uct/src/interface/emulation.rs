//! Put, get and atomics as messages, for memory that is not mapped: both the asking and the answering side.
//!
//! The target answers gets, fetching atomics and flushes in the order asked, so answers need no ids.
//! Puts and posted atomics get no answer; the next flush's answer covers them all.

use ucs::{Error, ErrorKind, Result, View, error};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Core, Endpoint, Reply, Status, Token};
use crate::memory::RegionName;
use crate::transport::Payload;
use crate::{Access, Atomic, AtomicOp, RemoteKey, Span, limits};

const PUT: u8 = limits::AM_IDS;
const GET: u8 = PUT + 1;
const POST: u8 = PUT + 2;
const FETCH: u8 = PUT + 3;
pub(crate) const FLUSH: u8 = PUT + 4;
const ANSWER: u8 = PUT + 5;
/// In place of an answer: one byte, an index into `REFUSALS`.
const REFUSAL: u8 = PUT + 6;

const REFUSALS: [ErrorKind; 4] =
    [ErrorKind::InvalidKey, ErrorKind::OutOfBounds, ErrorKind::AccessDenied, ErrorKind::Misaligned];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Target {
    region: RegionName,
    offset: U64,
}

/// The bytes of a frame that a put needs besides its data.
pub(crate) const RMA_OVERHEAD: usize = size_of::<Target>();

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Get {
    target: Target,
    len: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Modify {
    target: Target,
    operand: U64,
    expected: U64,
    op: u8,
    wide: u8,
}

const _: () = assert!(size_of::<Target>() == 24 && size_of::<Get>() == 28 && size_of::<Modify>() == 42);

/// A request that the target will answer.
pub(super) struct Awaited {
    pub token: Token,
    len: usize,
    purpose: Purpose,
}

pub(super) enum Purpose {
    /// The handler gets the data.
    Get,
    /// The data goes to this offset of a span. All but the last part of a long get have an ignored token.
    GetInto(Span, usize),
    Fetch,
    Flush,
    Fence,
}

fn target(key: &RemoteKey, offset: u64) -> Target {
    Target { region: key.name(), offset: offset.into() }
}

fn modify(atomic: Atomic, key: &RemoteKey, offset: u64) -> Result<Modify> {
    if !key.remote_start().wrapping_add(offset).is_multiple_of(atomic.size() as u64) {
        return Err(super::rma::misaligned(atomic, offset));
    }
    let Atomic { op, wide, operand, expected } = atomic;
    Ok(Modify {
        target: target(key, offset),
        operand: operand.into(),
        expected: expected.into(),
        op: op as u8,
        wide: wide.into(),
    })
}

fn malformed() -> Error {
    error!(Protocol, "the peer sent a malformed or unexpected one-sided message")
}

/// The asking side. The caller has admitted the endpoint and checked the key.
impl Core {
    fn check_size(&self, len: usize) -> Result<()> {
        let limit = self.attributes.rma.bcopy;
        if len > limit {
            return Err(error!(TooLarge, "{len} bytes; on memory that is not mapped, this form carries {limit}"));
        }
        Ok(())
    }

    fn post(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: &[u8],
        data: Payload<'_>,
        token: Option<Token>,
    ) -> Result<Status> {
        let status = self.send(endpoint.link, id, header, data, token)?;
        self.connections[endpoint.index()].unflushed = true;
        Ok(status)
    }

    fn ask(&mut self, endpoint: Endpoint, id: u8, request: &[u8], awaited: Awaited) -> Result<()> {
        let connection = &self.connections[endpoint.index()];
        if connection.awaited.len() >= limits::AWAITED_REPLIES || connection.awaited_bytes >= limits::AWAITED_BYTES {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.send(endpoint.link, id, request, Payload::Bytes(View::EMPTY), Some(Token::IGNORED))?;
        let connection = &mut self.connections[endpoint.index()];
        connection.awaited_bytes += awaited.len;
        connection.awaited.push_back(awaited);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn send_put(
        &mut self,
        endpoint: Endpoint,
        data: Payload<'_>,
        key: &RemoteKey,
        offset: u64,
        token: Option<Token>,
    ) -> Result<Status> {
        self.check_size(data.len())?;
        #[cfg(feature = "verbs")]
        if let Some((verbs, to)) = self.device(endpoint, key, offset, None) {
            return verbs.write(endpoint.link, data, to, token);
        }
        self.post(endpoint, PUT, target(key, offset).as_bytes(), data, token)
    }

    #[inline(never)]
    pub(super) fn send_get(
        &mut self,
        endpoint: Endpoint,
        len: usize,
        key: &RemoteKey,
        offset: u64,
        purpose: Purpose,
        token: Token,
    ) -> Result<()> {
        self.check_size(len)?;
        #[cfg(feature = "verbs")]
        if let Some((verbs, from)) = self.device(endpoint, key, offset, None) {
            let to = if let Purpose::GetInto(span, at) = purpose { Some(span.part(at, len)?) } else { None };
            return verbs.read(endpoint.link, len, from, to, token);
        }
        let request = Get { target: target(key, offset), len: U32::new(len as u32) };
        self.ask(endpoint, GET, request.as_bytes(), Awaited { token, len, purpose })
    }

    #[inline(never)]
    pub(super) fn send_post(
        &mut self,
        endpoint: Endpoint,
        atomic: Atomic,
        key: &RemoteKey,
        offset: u64,
        token: Option<Token>,
    ) -> Result<Status> {
        let request = modify(atomic, key, offset)?;
        #[cfg(feature = "verbs")]
        if let Some((verbs, word)) = self.device(endpoint, key, offset, Some(atomic)) {
            return verbs.post_atomic(endpoint.link, atomic, word, token);
        }
        self.post(endpoint, POST, request.as_bytes(), Payload::Bytes(View::EMPTY), token)
    }

    #[inline(never)]
    pub(super) fn send_fetch(
        &mut self,
        endpoint: Endpoint,
        atomic: Atomic,
        key: &RemoteKey,
        offset: u64,
        token: Token,
    ) -> Result<()> {
        let request = modify(atomic, key, offset)?;
        #[cfg(feature = "verbs")]
        if let Some((verbs, word)) = self.device(endpoint, key, offset, Some(atomic)) {
            return verbs.fetch_atomic(endpoint.link, atomic, word, token);
        }
        self.ask(endpoint, FETCH, request.as_bytes(), Awaited { token, len: 8, purpose: Purpose::Fetch })
    }

    pub(super) fn send_flush(&mut self, endpoint: Endpoint, purpose: Purpose, token: Token) -> Result<()> {
        self.admit(endpoint)?;
        self.ask(endpoint, FLUSH, &[], Awaited { token, len: 0, purpose })?;
        self.connections[endpoint.index()].unflushed = false;
        Ok(())
    }

    fn on_answer<'a>(&mut self, link: u32, answer: Result<&'a [u8]>) -> Result<(Token, Result<Reply<'a>>)> {
        let connection = &mut self.connections[link as usize];
        let fits = |awaited: &Awaited| answer.as_ref().map_or(true, |bytes| bytes.len() == awaited.len);
        if !connection.awaited.front().is_some_and(fits) {
            return Err(malformed());
        }
        let Awaited { token, len, purpose } = connection.awaited.pop_front().ok_or_else(malformed)?;
        connection.awaited_bytes -= len;
        #[cfg(feature = "verbs")]
        let is_flush = matches!(purpose, Purpose::Flush);
        let result = match purpose {
            Purpose::Get => answer.map(Reply::Data),
            Purpose::GetInto(span, offset) => answer.map(|bytes| {
                span.view().part(offset, len).copy_from(bytes.into());
                Reply::None
            }),
            Purpose::Fetch => answer.map(|bytes| Reply::Value(U64::read_from_bytes(bytes).unwrap_or_default().get())),
            Purpose::Flush => connection.unreported.take().map_or(answer, Err).map(|_| Reply::None),
            Purpose::Fence => {
                connection.fences -= 1;
                answer.map(|_| Reply::None)
            }
        };
        if let (Token::IGNORED, Err(error)) = (token, &result) {
            connection.unreported.get_or_insert_with(|| error.clone());
        }
        self.refresh(link);
        #[cfg(feature = "verbs")]
        let token = if is_flush && result.is_ok() { self.after_device(link, token) } else { token };
        Ok((token, result))
    }
}

/// The answering side.
impl Core {
    /// Handles a frame that is not an active message, and gives the operation that it ends, if any.
    #[inline(never)]
    pub(super) fn on_one_sided<'a>(
        &mut self,
        link: u32,
        id: u8,
        bytes: &'a [u8],
    ) -> Result<Option<(Token, Result<Reply<'a>>)>> {
        let table = self.domain.table();
        let served = match id {
            ANSWER => return self.on_answer(link, Ok(bytes)).map(Some),
            REFUSAL => {
                let kind = bytes.first().and_then(|&code| REFUSALS.get(usize::from(code))).ok_or_else(malformed)?;
                return self.on_answer(link, Err(Error::new(*kind, "the target refused the operation"))).map(Some);
            }
            PUT => {
                let (Target { region, offset }, data) = Target::read_from_prefix(bytes).map_err(|_| malformed())?;
                table
                    .access(region, offset.get(), data.len(), Access::WRITE, |mut to| Ok(to.copy_from(data.into())))
                    .map(drop)
            }
            GET => {
                let Get { target, len } = Get::read_from_bytes(bytes).map_err(|_| malformed())?;
                self.check_size(len.get() as usize).map_err(|_| malformed())?;
                let table = table.clone();
                let answer = |from: ucs::ViewMut<'_>| {
                    self.answer(link, ANSWER, from.into_view());
                    Ok(())
                };
                table.access(target.region, target.offset.get(), len.get() as usize, Access::READ, answer)
            }
            POST | FETCH => {
                let Modify { target, operand, expected, op, wide } =
                    Modify::read_from_bytes(bytes).map_err(|_| malformed())?;
                let op = AtomicOp::from_code(op).ok_or_else(malformed)?;
                let atomic = Atomic { op, wide: wide != 0, operand: operand.get(), expected: expected.get() };
                table.apply(target.region, target.offset.get(), atomic).map(|value| {
                    if id == FETCH {
                        self.answer(link, ANSWER, (&value.to_le_bytes()).into());
                    }
                })
            }
            FLUSH => match self.connections[link as usize].refusal.take() {
                Some(kind) => Err(kind.into()),
                None => {
                    self.answer(link, ANSWER, View::EMPTY);
                    Ok(())
                }
            },
            _ => return Err(malformed()),
        };
        match (served, id) {
            (Ok(()), _) => {}
            (Err(error), PUT | POST) => _ = self.connections[link as usize].refusal.get_or_insert(error.kind()),
            (Err(error), _) => {
                let code = REFUSALS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
                self.answer(link, REFUSAL, (&[code as u8]).into());
            }
        }
        let connection = &self.connections[link as usize];
        if connection.answers.len() > limits::AWAITED_REPLIES || connection.answer_bytes > 2 * limits::AWAITED_BYTES {
            return Err(error!(Protocol, "the peer asks for more than it may have outstanding"));
        }
        Ok(None)
    }

    /// Sends an answer, or keeps a copy: a later put must not change what a get saw.
    fn answer(&mut self, link: u32, id: u8, bytes: View<'_>) {
        let first = self.connections[link as usize].answers.is_empty();
        if !(first && self.send(link, id, &[], Payload::Bytes(bytes), Some(Token::IGNORED)).is_ok()) {
            let connection = &mut self.connections[link as usize];
            connection.answers.push_back((id, bytes.to_vec()));
            connection.answer_bytes += bytes.len();
            self.refresh(link);
        }
    }

    pub(super) fn send_answers(&mut self, link: u32) -> usize {
        let mut sent = 0;
        while let Some((id, bytes)) = self.connections[link as usize].answers.pop_front() {
            if self.send(link, id, &[], Payload::Bytes((&bytes).into()), Some(Token::IGNORED)).is_err() {
                self.connections[link as usize].answers.push_front((id, bytes));
                break;
            }
            self.connections[link as usize].answer_bytes -= bytes.len();
            sent += 1;
        }
        sent
    }
}
