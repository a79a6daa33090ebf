//! The record by which local peers check their access to a region that the library did not allocate.

use std::sync::{Arc, Mutex};

use ucs::lock;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::arena::Entry;
use super::file::Location;
use super::gates::Gates;

/// What a key says of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Listed {
    pub(super) record: Location,
    /// The owner's [board](super::gates), and its token. Zeros if the owner allows no cross-memory attach.
    pub(super) board: Location,
    pub(super) board_token: U64,
}

/// A region gets its record with its first key, so that one which is only a local buffer costs nothing.
#[derive(Default)]
pub(super) struct Listing(Mutex<State>);

#[derive(Default)]
struct State {
    is_revoked: bool,
    published: Option<Published>,
}

pub(super) struct Published {
    pub entry: Entry,
    pub token: u64,
    pub gates: Option<Arc<Gates>>,
}

impl Listing {
    /// Calls `publish` unless the region has a record, or has been revoked.
    pub fn get_or_publish(&self, publish: impl FnOnce() -> Option<Published>) -> Option<Listed> {
        let State { is_revoked, published } = &mut *lock(&self.0);
        if published.is_none() && !*is_revoked {
            *published = publish();
        }
        let Published { entry, gates, .. } = published.as_ref()?;
        let (board, token) = gates.as_deref().map(Gates::location).unwrap_or_default();
        Some(Listed { record: entry.location(), board, board_token: token.into() })
    }

    /// When it returns, no write by cross-memory attach can land. The lock makes that hold for a second caller too.
    pub fn revoke(&self) {
        let state = &mut *lock(&self.0);
        if let (false, Some(Published { entry, token, gates })) = (state.is_revoked, &state.published) {
            entry.revoke();
            gates.iter().for_each(|gates| gates.exclude(*token));
        }
        state.is_revoked = true;
    }

    pub fn mapper(&self) -> Option<u32> {
        lock(&self.0).published.as_ref()?.entry.mapper()
    }

    /// Gives back the record of a region that has been revoked.
    pub fn free(&self) {
        lock(&self.0).published.take().into_iter().for_each(|published| published.entry.free());
    }
}
