//! What `sim` needs to run this driver's bonds over a network of its own.

use std::sync::Arc;

pub(crate) use super::bond::{Connected, Dialler, Handle, Pipe, Terms, join};
use super::event::AsyncEvent;
pub(crate) use super::plan::{Pairing, Way};
use crate::inbox::Inbox;

/// Takes callers' bonds to a driver.
#[derive(Clone)]
pub(crate) struct Entrance(pub(super) Arc<Inbox<AsyncEvent>>);

impl Entrance {
    pub fn admit(&self, bond: Handle, peer: u64, domain: u64, introduction: Vec<u8>) {
        bond.start();
        self.0.post(AsyncEvent::Bonded { bond, peer, domain, introduction });
    }
}
