//! Tagged messages between two members.

use zerocopy::IntoBytes;

use super::Team;
use super::roster::{Lane, Roster};
use crate::op::Plain;
use crate::runtime::{Outcome, Pattern};
use crate::{Error, Event, Result};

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

fn status<T>(roster: &Roster, outcome: Outcome, room: &[T]) -> Result<Status> {
    let (sent, room, unit) = (outcome.len, size_of_val(room), size_of::<T>().max(1));
    if sent > room || !sent.is_multiple_of(unit) {
        return Err(Error::Truncated { sent, room, unit });
    }
    let mut peers = roster.side(roster.place.peers()).iter();
    let source = peers.position(|member| member.rank as usize == outcome.source);
    let source = source.ok_or(Error::Misuse("a message came from outside the team"))?;
    Ok(Status { source, tag: outcome.value as u32, count: sent / unit })
}

impl Team {
    /// Sends `data` to the member `to`, and returns once `data` may be reused. That can be as late
    /// as the matching receive. Messages to one member match in the order sent.
    pub fn send<T: Plain>(&self, to: usize, tag: u32, data: &[T]) -> Result<()> {
        let to = self.peer(to)?;
        self.runtime.send(to.rank as usize, to.tag(Lane::Tagged, tag), data.as_bytes())
    }

    /// Starts a [`send`](Self::send), which gives `data` back.
    pub fn start_send<T: Plain>(&self, to: usize, tag: u32, data: Vec<T>) -> Result<Event<Vec<T>>> {
        let to = self.peer(to)?;
        self.runtime.start_send(to.rank as usize, to.tag(Lane::Tagged, tag), data)
    }

    /// Receives a message into the start of `data`. `None` for `from` or `tag` matches any, but
    /// never the traffic of collectives or of other teams.
    pub fn receive<T: Plain>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        data: &mut [T],
    ) -> Result<Status> {
        let outcome = self.runtime.receive(self.pattern(from.into(), tag.into())?, data.as_mut_bytes())?;
        status(&self.roster, outcome, data)
    }

    /// Starts a [`receive`](Self::receive). It gives `data` back, cut to the message's length.
    pub fn start_receive<T: Plain>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        data: Vec<T>,
    ) -> Result<Event<(Vec<T>, Status)>> {
        let roster = self.roster.clone();
        self.runtime.start_receive(self.pattern(from.into(), tag.into())?, data, move |outcome, mut data| {
            let status = status(&roster, outcome, &data)?;
            data.truncate(status.count);
            Ok((data, status))
        })
    }

    fn pattern(&self, from: Option<usize>, tag: Option<u32>) -> Result<Pattern> {
        Ok(Pattern {
            from: from.map(|rank| self.peer(rank)).transpose()?.map(|member| member.rank as usize),
            tag: self.roster.me().tag(Lane::Tagged, tag.unwrap_or(0)),
            mask: if tag.is_some() { u64::MAX } else { u64::MAX << 32 },
        })
    }
}
