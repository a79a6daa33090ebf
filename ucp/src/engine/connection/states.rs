//! The life cycles of a channel besides its path's: each side's use of it, a graceful close, and a merge.

use crate::ids::ChannelId;

/// One side's use of a channel. It is closed once neither has any.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Usage {
    Active,
    /// The peer has moved to another channel, but we have sent on this one since. It goes with the peer's leave.
    Merged,
    Released,
    /// Released by force.
    Aborted,
}

impl Usage {
    pub fn is_released(self) -> bool {
        self >= Self::Released
    }

    /// A channel never comes back into use.
    pub fn after(self, said: Self) -> Self {
        if said > self { said } else { self }
    }
}

/// The steps of a graceful close. None needs a call by the peer unless operations are outstanding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CloseStep {
    /// The channel's requests have yet to finish. Then the transport is asked to flush.
    Finishing,
    Flushing,
    /// The peer is to be told.
    Flushed,
    /// The transport is to be asked when all has left this host.
    Released,
    Draining,
    Done,
}

#[derive(Clone, Copy, Debug)]
pub enum CloseEvent {
    /// The step's own action has been taken.
    Taken,
    /// The transport has reported.
    Reported,
}

impl CloseStep {
    pub fn after(self, event: CloseEvent) -> Self {
        match (self, event) {
            (Self::Finishing, CloseEvent::Taken) => Self::Flushing,
            (Self::Flushing, CloseEvent::Reported) => Self::Flushed,
            (Self::Flushed, CloseEvent::Taken) => Self::Released,
            (Self::Released, CloseEvent::Taken) => Self::Draining,
            (Self::Draining, CloseEvent::Reported) => Self::Done,
            (unchanged, _) => unchanged,
        }
    }

    pub fn awaits_transport(self) -> bool {
        matches!(self, Self::Flushing | Self::Draining)
    }
}

/// A channel's part in a simultaneous connect. See [`merge`](super::merge).
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Merge {
    Apart,
    /// The peer dialled it and should give it up. Arrivals are counted, and take no fast path.
    Reporting {
        seen: u64,
    },
    /// We dialled it, and the peer has said on `into` that it has seen so many frames.
    Invited {
        into: ChannelId,
        frames: u64,
    },
    /// An operation has timed out on it, and may be under way though nothing counts it.
    Pinned,
}

#[derive(Clone, Copy, Debug)]
pub enum MergeEvent {
    Report,
    FrameCame,
    Invited {
        into: ChannelId,
        frames: u64,
    },
    /// The other channel has gone, more frames have been sent, or enough have been reported.
    Lapsed,
    TimedOut,
}

impl Merge {
    pub fn after(self, event: MergeEvent) -> Self {
        match (self, event) {
            (Self::Pinned, _) | (_, MergeEvent::TimedOut) => Self::Pinned,
            (_, MergeEvent::Lapsed) => Self::Apart,
            (Self::Apart, MergeEvent::Report) => Self::Reporting { seen: 0 },
            (Self::Reporting { seen }, MergeEvent::FrameCame) => Self::Reporting { seen: seen + 1 },
            (Self::Apart | Self::Invited { .. }, MergeEvent::Invited { into, frames }) => {
                Self::Invited { into, frames }
            }
            (unchanged, _) => unchanged,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use super::*;
    use crate::ids::Id;

    #[test]
    fn usage_only_falls() {
        use Usage::*;
        let all = [Active, Merged, Released, Aborted];
        let expected =
            [all, [Merged, Merged, Released, Aborted], [Released, Released, Released, Aborted], [Aborted; 4]];
        assert_eq!(all.map(|state| all.map(|said| state.after(said))), expected);
    }

    #[test]
    fn every_close_step_meets_every_event() {
        use CloseStep::*;
        for (step, expected) in [
            (Finishing, [Flushing, Finishing]),
            (Flushing, [Flushing, Flushed]),
            (Flushed, [Released, Flushed]),
            (Released, [Draining, Released]),
            (Draining, [Draining, Done]),
            (Done, [Done, Done]),
        ] {
            assert_eq!([CloseEvent::Taken, CloseEvent::Reported].map(|event| step.after(event)), expected, "{step:?}");
        }
    }

    #[test]
    fn every_merge_state_meets_every_event() {
        use Merge::*;
        let into = ChannelId::new(NonZeroU32::MIN);
        let (reporting, invited) = (|seen| Reporting { seen }, |frames| Invited { into, frames });
        let events = {
            use MergeEvent::*;
            [Report, FrameCame, Invited { into, frames: 2 }, Lapsed, TimedOut]
        };
        for (state, expected) in [
            (Apart, [reporting(0), Apart, invited(2), Apart, Pinned]),
            (reporting(5), [reporting(5), reporting(6), reporting(5), Apart, Pinned]),
            (invited(1), [invited(1), invited(1), invited(2), Apart, Pinned]),
            (Pinned, [Pinned; 5]),
        ] {
            assert_eq!(events.map(|event| state.after(event)), expected, "{state:?}");
        }
    }
}
