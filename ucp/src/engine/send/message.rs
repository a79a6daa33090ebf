//! What is to be sent, how, and what its end waits for.

use crate::wire::{self, Start};

/// Whether an active message brings its data along.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery {
    /// As the protocol table says for its size.
    #[default]
    Auto,
    /// The handler gets the data, however long. The receiver has to hold all of it.
    Eager,
    /// The handler gets only the header, and chooses where the data goes.
    Rendezvous,
}

/// A message but for its data.
#[derive(Clone, Copy)]
pub struct Heading<'a> {
    pub is_am: bool,
    /// The tag, or the active message's word.
    pub key: u64,
    pub header: &'a [u8],
}

impl<'a> Heading<'a> {
    #[inline]
    pub fn tagged(tag: u64) -> Self {
        Self { is_am: false, key: tag, header: &[] }
    }

    #[inline]
    pub fn active(id: u32, header: &'a [u8]) -> Self {
        Self { is_am: true, key: wire::am_word(id, header.len()), header }
    }

    /// The id of the frame that carries it whole.
    #[inline]
    pub fn frame(&self) -> u8 {
        if self.is_am { wire::AM } else { wire::TAG }
    }

    pub(super) fn flags(&self) -> u8 {
        if self.is_am { Start::IS_AM } else { 0 }
    }
}

/// What a send has yet to hear of before it finishes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Awaits {
    /// The transport's report of its last frame.
    Write,
    /// The receiver's word of the match.
    Match,
    Both,
}

impl Awaits {
    /// What is left after `heard`, if anything.
    pub(super) fn after(self, heard: Self) -> Option<Self> {
        match (self, heard) {
            (Self::Both | Self::Match, Self::Write) => Some(Self::Match),
            (Self::Both | Self::Write, Self::Match) => Some(Self::Write),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Awaits::*;

    #[test]
    fn a_synchronous_send_needs_its_write_and_its_match_in_any_order() {
        let table = [Write, Match, Both].map(|state| [Write, Match].map(|heard| state.after(heard)));
        assert_eq!(table, [[None, Some(Write)], [Some(Match), None], [Some(Match), Some(Write)]]);
    }
}
