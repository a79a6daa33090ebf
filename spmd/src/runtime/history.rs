//! What a rank remembers of collectives: the last that it started, and those that are revoked.

use std::collections::HashMap;

use super::control::CollectiveId;
use crate::error::Error;

/// How many collectives a rank remembers after they have ended.
const RECENT: usize = 256;

#[derive(Default)]
pub(super) struct History {
    recent: Vec<CollectiveId>,
    started: usize,
    /// By channel.
    revoked: HashMap<u32, Vec<(CollectiveId, Error)>>,
}

impl History {
    /// Remembers a collective, and says why it must fail if it is revoked already.
    #[inline]
    pub fn start(&mut self, id: CollectiveId) -> Option<Error> {
        match self.recent.get_mut(self.started % RECENT) {
            Some(oldest) => *oldest = id,
            None => self.recent.push(id),
        }
        self.started += 1;
        let revoked = self.revoked.get(&id.channel)?;
        revoked.iter().find(|(from, _)| from.covers(id)).map(|(_, reason)| reason.clone())
    }

    pub fn recent(&self) -> impl Iterator<Item = CollectiveId> {
        self.recent.iter().copied()
    }

    pub fn revoke(&mut self, id: CollectiveId, reason: &Error) {
        let known = self.revoked.entry(id.channel).or_default();
        if !known.iter().any(|(from, _)| from.covers(id)) {
            known.push((id, reason.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::membership::{Member, Traffic};

    fn id(context: u32, traffic: Traffic, sequence: u64) -> CollectiveId {
        CollectiveId { sequence, channel: Member { rank: 0, context }.channel(traffic), signature: 0 }
    }

    #[test]
    fn a_revocation_fails_a_teams_later_collectives_and_one_of_a_subset() {
        let mut history = History::default();
        for (traffic, expected) in [(Traffic::Collective, [false, true, true]), (Traffic::Subset, [false, true, false])]
        {
            history.revoke(id(1, traffic, 5), &Error::CollectiveMismatch);
            assert_eq!([4, 5, 6].map(|sequence| history.start(id(1, traffic, sequence)).is_some()), expected);
            assert!(history.start(id(2, traffic, 5)).is_none(), "another team goes on");
        }
    }

    #[test]
    fn only_the_last_collectives_are_kept() {
        let mut history = History::default();
        (0..RECENT as u64 + 10).for_each(|sequence| _ = history.start(id(0, Traffic::Collective, sequence)));
        assert_eq!((history.recent().count(), history.recent().map(|id| id.sequence).min()), (RECENT, Some(10)));
    }
}
