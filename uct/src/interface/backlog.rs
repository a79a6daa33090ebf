//! Events that a service thread found, kept for the owner's next call of progress.

use std::collections::VecDeque;

use ucs::{Error, Result};

use crate::types::{Endpoint, Event, Reply, Token};

#[derive(Default)]
pub(super) struct Backlog {
    events: VecDeque<Stored>,
    bytes: usize,
}

impl Backlog {
    #[inline]
    pub fn len(&self) -> usize {
        self.events.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    /// The memory that the events take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn push(&mut self, event: Event<'_>) {
        let Some(stored) = Stored::new(event) else { return };
        self.bytes += stored.size();
        self.events.push_back(stored);
    }

    pub fn pop(&mut self) -> Option<Stored> {
        self.events.pop_front().inspect(|stored| self.bytes -= stored.size())
    }
}

/// An event that owns its bytes.
pub(super) enum Stored {
    Message(Endpoint, u8, Vec<u8>),
    Data(Token, Vec<u8>),
    Completed(Token, Result<Reply<'static>>),
    Accepted(Endpoint, u64, Vec<u8>),
    Ended(Endpoint, Error),
}

impl Stored {
    fn new(event: Event<'_>) -> Option<Self> {
        Some(match event {
            Event::Message { endpoint, id, bytes } => Self::Message(endpoint, id, bytes.to_vec()),
            Event::Completed { token, result } => match result {
                Ok(Reply::Data(bytes)) => Self::Data(token, bytes.to_vec()),
                Ok(Reply::Value(value)) => Self::Completed(token, Ok(Reply::Value(value))),
                other => Self::Completed(token, other.map(|_| Reply::None)),
            },
            Event::Accepted { endpoint, peer, introduction } => Self::Accepted(endpoint, peer, introduction.to_vec()),
            Event::Ended { endpoint, error } => Self::Ended(endpoint, error),
            // Its moment will have passed, and the message comes as usual.
            Event::Partial { .. } => return None,
        })
    }

    pub fn event(&self) -> Event<'_> {
        match *self {
            Self::Message(endpoint, id, ref bytes) => Event::Message { endpoint, id, bytes },
            Self::Data(token, ref bytes) => Event::Completed { token, result: Ok(Reply::Data(bytes)) },
            Self::Completed(token, ref result) => Event::Completed { token, result: result.clone() },
            Self::Accepted(endpoint, peer, ref introduction) => Event::Accepted { endpoint, peer, introduction },
            Self::Ended(endpoint, ref error) => Event::Ended { endpoint, error: error.clone() },
        }
    }

    fn size(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Message(.., bytes) | Self::Data(_, bytes) | Self::Accepted(.., bytes) => bytes.len(),
                _ => 0,
            }
    }
}
