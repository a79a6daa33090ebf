//! What a tagged receive matches, and what it reports.

use ucp::Selector;

use crate::error::{Error, Result};
use crate::membership::{Membership, Traffic};
use crate::runtime::{Outcome, Peers};

/// What a receive got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender's rank in the team.
    pub source: usize,
    /// The sender's tag.
    pub tag: u32,
    /// The number of elements received.
    pub count: usize,
}

pub(super) fn status<T>(membership: &Membership, outcome: Outcome, room: &[T]) -> Result<Status> {
    let (sent, room, unit) = (outcome.len, size_of_val(room), size_of::<T>().max(1));
    if sent > room || !sent.is_multiple_of(unit) {
        return Err(Error::Truncated { sent, room, unit });
    }
    let mut peers = membership.peers().iter();
    let source = peers.position(|member| member.rank as usize == outcome.source);
    let source = source.ok_or(Error::Misuse("a message came from outside the team"))?;
    Ok(Status { source, tag: outcome.value as u32, count: sent / unit })
}

/// What a receive matches, and the job's rank of its source if it names one.
pub(super) fn selector(
    membership: &Membership,
    peers: &Peers,
    from: Option<usize>,
    tag: Option<u32>,
) -> Result<(Selector, Option<usize>)> {
    let from = from.map(|rank| membership.peer(rank)).transpose()?.map(|member| member.rank as usize);
    let mask = if tag.is_some() { u64::MAX } else { u64::MAX << 32 };
    let selector = Selector::masked(membership.me().tag(Traffic::Tagged, tag.unwrap_or(0)), mask);
    Ok((from.map_or(selector, |rank| selector.sent_by(peers.endpoint(rank))), from))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::membership::example;

    #[test]
    fn a_status_counts_whole_elements_and_names_the_teams_rank() {
        let team = example(5, [&[7, 5], &[]]);
        let of = |len, source| status(&team, Outcome { len, source, value: 1 << 32 | 9 }, &[0u32; 3]);
        assert_eq!(of(8, 7).unwrap(), Status { source: 0, tag: 9, count: 2 });
        assert!([of(6, 7), of(16, 7)].iter().all(|status| matches!(status, Err(Error::Truncated { .. }))));
        assert!(matches!(of(8, 0), Err(Error::Misuse(_))));
    }
}
