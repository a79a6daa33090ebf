//! Active messages: what receives them.

use std::fmt;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};

use ucp::{AmMessage, Operations};
use zerocopy::IntoBytes;

use super::message::{self, Category, FIRST_HANDLER, Header, MAX_ARGUMENTS, Message};
use crate::error::{Error, Result, require};
use crate::launcher::Launcher;
use crate::runtime::{Peers, Runtime, am_id};
use crate::segment_table::SegmentTable;
use crate::sync::{Callback, lock};

/// What a message carries besides its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload<'a> {
    /// It is a short message.
    None,
    /// The bytes, aligned to 16.
    Medium(&'a [u8]),
    /// Where the bytes lie in this rank's segment. The next message may be overwriting them.
    Long {
        /// As the sender gave it.
        offset: usize,
        /// In bytes.
        len: usize,
    },
}

/// A function that runs when a message arrives, inside any call that waits or polls, on any thread.
///
/// It may reply and exit through its [`Token`]. Other communication gives [`Error::Misuse`]. It
/// holds up the whole rank, so it should be short, and take no lock that is held around a call to
/// the runtime. A panic in it ends the job.
pub struct Handler {
    index: Option<u8>,
    category: Category,
    /// Whether it takes requests, and replies.
    takes: [bool; 2],
    arguments: usize,
    name: String,
    function: Box<dyn FnMut(&mut Token<'_>) + Send>,
}

impl Handler {
    /// A handler of both requests and replies that have this many arguments.
    pub fn either(
        category: Category,
        arguments: usize,
        function: impl FnMut(&mut Token<'_>) + Send + 'static,
    ) -> Handler {
        Handler {
            index: None,
            category,
            takes: [true; 2],
            arguments,
            name: String::new(),
            function: Box::new(function),
        }
    }

    /// A handler of requests.
    pub fn request(
        category: Category,
        arguments: usize,
        function: impl FnMut(&mut Token<'_>) + Send + 'static,
    ) -> Handler {
        Handler { takes: [true, false], ..Handler::either(category, arguments, function) }
    }

    /// A handler of replies.
    pub fn reply(
        category: Category,
        arguments: usize,
        function: impl FnMut(&mut Token<'_>) + Send + 'static,
    ) -> Handler {
        Handler { takes: [false, true], ..Handler::either(category, arguments, function) }
    }

    /// Fixes its index. Otherwise [`Job::register`](crate::Job::register) chooses one.
    #[must_use]
    pub fn at(self, index: u8) -> Handler {
        Handler { index: Some(index), ..self }
    }

    /// Names it in diagnostics.
    #[must_use]
    pub fn named(self, name: &str) -> Handler {
        Handler { name: name.into(), ..self }
    }
}

impl fmt::Debug for Handler {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direction = match self.takes {
            [true, true] => "requests and replies",
            [true, false] => "requests",
            _ => "replies",
        };
        write!(
            formatter,
            "handler {:?} of {:?} {direction} with {} arguments",
            self.name, self.category, self.arguments
        )
    }
}

/// The message that a handler is running for.
pub struct Token<'a> {
    worker: &'a mut Operations,
    handlers: &'a Handlers,
    header: &'a Header,
    payload: Payload<'a>,
    source: usize,
    replied: bool,
}

impl<'a> Token<'a> {
    /// The sender's rank in the job.
    pub fn source(&self) -> usize {
        self.source
    }

    /// The handler's own index.
    pub fn index(&self) -> u8 {
        self.header.index()
    }

    /// Whether the message is a reply.
    pub fn is_reply(&self) -> bool {
        self.header.is_reply()
    }

    /// The arguments.
    pub fn arguments(&self) -> &'a [i32] {
        self.header.arguments()
    }

    /// The payload.
    pub fn payload(&self) -> Payload<'a> {
        self.payload
    }

    /// Answers a request, once at most. The payload's source is free on return.
    pub fn reply(&mut self, message: Message<'_>) -> Result<()> {
        if self.is_reply() {
            return Err(Error::Misuse("a reply handler may not send"));
        }
        if self.replied {
            return Err(Error::Misuse("a request has only one reply"));
        }
        message::reply(self.worker, &self.handlers.peers, self.handlers.segments(), self.source, message)?;
        self.replied = true;
        Ok(())
    }

    /// Ends the whole job with this code.
    pub fn exit(&self, code: u8) -> ! {
        self.handlers.launcher.abort(code)
    }
}

impl fmt::Debug for Token<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Token(index {} from rank {})", self.index(), self.source)
    }
}

/// A rank's handlers, and what they need.
pub(crate) struct Handlers {
    /// By index.
    table: Mutex<Vec<Option<Handler>>>,
    segments: OnceLock<Arc<SegmentTable>>,
    peers: Arc<Peers>,
    launcher: Arc<Launcher>,
}

impl Handlers {
    pub fn install(runtime: &Runtime) -> Arc<Handlers> {
        let handlers = Arc::new(Handlers {
            table: Mutex::new((0..=u8::MAX).map(|_| None).collect()),
            segments: OnceLock::new(),
            peers: runtime.peers().clone(),
            launcher: runtime.launcher().clone(),
        });
        let (own, mut aligned) = (handlers.clone(), Vec::new());
        runtime.worker().lock().set_am_handler(am_id::USER, move |worker, message| {
            if let Err(reason) = own.dispatch(worker, &message, &mut aligned) {
                // Nobody is there to take an error, and the sender may be waiting for the effect.
                _ = writeln!(io::stderr(), "rank {}: ERROR: {reason}", own.peers.rank());
                own.launcher.abort(1);
            }
        });
        handlers
    }

    /// The job's segments, once it has attached them.
    pub fn segments(&self) -> Option<&SegmentTable> {
        self.segments.get().map(Arc::as_ref)
    }

    /// False if the job has segments already.
    pub fn attach(&self, segments: Arc<SegmentTable>) -> bool {
        self.segments.set(segments).is_ok()
    }

    pub fn register<const N: usize>(&self, handlers: [Handler; N]) -> Result<[u8; N]> {
        let mut table = lock(&self.table);
        let mut indices = [0; N];
        let fixed = (0..N).filter(|&at| handlers[at].index.is_some());
        for at in fixed.chain((0..N).filter(|&at| handlers[at].index.is_none())) {
            let is_free = |index: &u8| table[usize::from(*index)].is_none() && !indices.contains(index);
            let index = handlers[at].index.or_else(|| (FIRST_HANDLER..=u8::MAX).rfind(is_free));
            let (index, count) =
                (index.ok_or(Error::Resource("every handler index is taken"))?, handlers[at].arguments);
            require!(index >= FIRST_HANDLER, "index {index} is below {FIRST_HANDLER}");
            require!(is_free(&index), "index {index} is taken");
            require!(count <= MAX_ARGUMENTS, "{count} arguments are more than {MAX_ARGUMENTS}");
            indices[at] = index;
        }
        for (index, handler) in indices.into_iter().zip(handlers) {
            table[usize::from(index)] = Some(handler);
        }
        Ok(indices)
    }

    /// Drops the handlers, which may hold teams and so keep the worker, and themselves, alive.
    pub fn clear(&self, runtime: &Runtime) {
        runtime.worker().lock().set_am_handler(am_id::USER, |_, _| ());
        let table = std::mem::take(&mut *lock(&self.table));
        drop(table);
    }

    fn dispatch(&self, worker: &mut Operations, message: &AmMessage, aligned: &mut Vec<u128>) -> Result<(), String> {
        let header = Header::read(message.header()).ok_or("a message is malformed")?;
        let source = self.peers.rank_of(message.source()).ok_or("a message came from outside the job")?;
        let (index, category, count) = (header.index(), header.category(), header.arguments().len());

        let mut table = lock(&self.table);
        let handler = table[usize::from(index)].as_mut();
        let handler = handler.ok_or_else(|| format!("no handler has index {index}, which rank {source} sent to"))?;
        let is_reply = header.is_reply();
        if handler.category as u8 & category as u8 == 0
            || !handler.takes[usize::from(is_reply)]
            || handler.arguments != count
        {
            let direction = if is_reply { "reply" } else { "request" };
            return Err(format!(
                "rank {source} sent a {category:?} {direction} with {count} arguments to index {index}, the {handler:?}"
            ));
        }
        let bytes = message.data();
        let payload = match category {
            Category::Short => Payload::None,
            Category::Long => {
                let (offset, len) = header.extent();
                Payload::Long { offset, len }
            }
            _ if bytes.as_ptr().cast::<u128>().is_aligned() => Payload::Medium(bytes),
            _ => {
                aligned.resize(aligned.len().max(bytes.len().div_ceil(16)), 0);
                let copy = &mut aligned.as_mut_bytes()[..bytes.len()];
                copy.copy_from_slice(bytes);
                Payload::Medium(copy)
            }
        };
        let mut token = Token { worker, handlers: self, header: &header, payload, source, replied: false };
        let _inside = Callback::enter();
        let outcome = catch_unwind(AssertUnwindSafe(|| (handler.function)(&mut token)));
        self.peers.note_activity();
        outcome.map_err(|_| format!("the {handler:?} panicked"))
    }
}
