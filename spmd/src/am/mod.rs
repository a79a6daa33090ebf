//! Active messages.

mod handler;
mod message;

pub(crate) use handler::Handlers;
pub use handler::{Handler, Payload, Token};
pub use message::{Category, FIRST_HANDLER, MAX_ARGUMENTS, Message};
pub(crate) use message::{MAX_LONG, MAX_MEDIUM, request};
