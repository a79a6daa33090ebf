//! The sources of puts and messages, and when they may be changed again.

use ucp::{Span, View};
use zerocopy::IntoBytes;

use crate::error::Error;
use crate::event::Event;
use crate::op::Plain;

/// What a put or a message carries: a slice, array or vector of [`Plain`] values, or a [`Span`].
///
/// Only a span can stay in use after the call. Anything else is used up on return, whatever the
/// [`Release`].
#[derive(Clone, Copy, Debug)]
pub struct Data<'a> {
    bytes: View<'a>,
    span: Option<&'a Span>,
}

impl<'a> Data<'a> {
    pub(crate) fn bytes(self) -> View<'a> {
        self.bytes
    }

    /// The span, if the bytes are one's.
    pub(crate) fn span(self) -> Option<&'a Span> {
        self.span
    }
}

impl<'a, T: Plain> From<&'a [T]> for Data<'a> {
    fn from(values: &'a [T]) -> Data<'a> {
        Data { bytes: values.as_bytes().into(), span: None }
    }
}

impl<'a, T: Plain, const N: usize> From<&'a [T; N]> for Data<'a> {
    fn from(values: &'a [T; N]) -> Data<'a> {
        values[..].into()
    }
}

impl<'a, T: Plain> From<&'a Vec<T>> for Data<'a> {
    fn from(values: &'a Vec<T>) -> Data<'a> {
        values[..].into()
    }
}

impl<'a> From<&'a Span> for Data<'a> {
    fn from(span: &'a Span) -> Data<'a> {
        Data { bytes: span.view().into_view(), span: Some(span) }
    }
}

/// When a source may be changed again. It says nothing about arrival.
#[derive(Debug, Default)]
pub enum Release<'a> {
    /// When the call returns, which may have to wait for that.
    #[default]
    Now,
    /// When the put is finished. Not for messages.
    Defer,
    /// After an implicit wait on [`Implicit::SOURCE`](crate::Implicit::SOURCE) for a put, or
    /// [`Implicit::MESSAGE`](crate::Implicit::MESSAGE) for a request.
    /// Not for puts with an event, nor for replies.
    Group,
    /// When the event that the call stores here is done. Not for implicit puts.
    Event(&'a mut Event),
}

impl Release<'_> {
    pub(crate) fn refuse(&self, call: &str) -> Error {
        let name = match self {
            Release::Now => "Now",
            Release::Defer => "Defer",
            Release::Group => "Group",
            Release::Event(_) => "Event",
        };
        Error::BadArgument(format!("Release::{name} is not for {call}"))
    }
}
