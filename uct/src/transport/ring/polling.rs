//! Whether a round of progress looks at a link.

/// ```text
/// Cold --Woke--> Hot --FoundEmpty--> Spared
///   ^---WentQuiet-' ^-----Round------'
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Polling {
    /// It is looked at only now and then.
    Cold,
    /// Each round looks at it.
    Hot,
    /// It is hot, and has just been polled by itself, so the next round need not look.
    Spared,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum PollingEvent {
    /// It has a frame, or news of its peer.
    Woke,
    FoundEmpty,
    Round,
    WentQuiet,
}

impl Polling {
    #[inline(always)]
    pub fn after(self, event: PollingEvent) -> Self {
        match (self, event) {
            (_, PollingEvent::WentQuiet) | (Self::Cold, PollingEvent::FoundEmpty | PollingEvent::Round) => Self::Cold,
            (_, PollingEvent::FoundEmpty) => Self::Spared,
            (_, PollingEvent::Woke | PollingEvent::Round) => Self::Hot,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Polling::*;
    use super::PollingEvent::*;

    #[test]
    fn every_state_meets_every_event() {
        let table =
            [Cold, Hot, Spared].map(|state| [Woke, FoundEmpty, Round, WentQuiet].map(|event| state.after(event)));
        assert_eq!(table, [[Hot, Cold, Cold, Cold], [Hot, Spared, Hot, Cold], [Hot, Spared, Hot, Cold]]);
    }
}
