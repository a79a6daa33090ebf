//! A sender's side of back-pressure on active messages.
//!
//! A receiver that keeps too many says `Pause`. A sender whose sends all finish at once might never make progress and so
//! never hear that. So it must make a round of progress for each window that it sends, which needs nothing of the peer.

/// What may be sent between two rounds of progress is one to two times this.
const WINDOW: usize = 512 << 10;
/// What a message counts besides its bytes.
const OVERHEAD: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Open,
    /// A window has been sent, and a round of progress is due before another has.
    RoundDue,
    Paused,
}

#[derive(Clone, Copy, Debug)]
pub enum PacingEvent {
    WindowSent,
    Round,
    Pause,
    Resume,
}

impl State {
    fn after(self, event: PacingEvent) -> Self {
        match (self, event) {
            (_, PacingEvent::Pause) => Self::Paused,
            (Self::Open, PacingEvent::WindowSent) => Self::RoundDue,
            (Self::RoundDue, PacingEvent::Round) | (Self::Paused, PacingEvent::Resume) => Self::Open,
            (unchanged, _) => unchanged,
        }
    }
}

pub struct Pacing {
    /// What is left of the window. The message that ends it may be of any length.
    left: isize,
    state: State,
    was_paused: bool,
}

impl Default for Pacing {
    fn default() -> Self {
        Self { left: WINDOW as isize, state: State::Open, was_paused: false }
    }
}

impl Pacing {
    #[inline]
    pub fn has_room(&self) -> bool {
        self.left > 0
    }

    /// Counts a message, for which there was room.
    #[inline]
    pub fn spend(&mut self, len: usize) {
        self.left = self.left.wrapping_sub_unsigned(len + OVERHEAD);
    }

    pub fn was_paused(&self) -> bool {
        self.was_paused
    }

    pub fn is_round_due(&self) -> bool {
        self.state == State::RoundDue
    }

    pub fn on(&mut self, event: PacingEvent) {
        let next = self.state.after(event);
        self.was_paused |= next == State::Paused;
        if std::mem::replace(&mut self.state, next) != next {
            self.left = if next == State::Paused { 0 } else { WINDOW as isize };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::PacingEvent::*;
    use super::State::*;
    use super::*;

    #[test]
    fn every_state_meets_every_event() {
        for (state, expected) in [
            (Open, [RoundDue, Open, Paused, Open]),
            (RoundDue, [RoundDue, Open, Paused, RoundDue]),
            (Paused, [Paused, Paused, Paused, Open]),
        ] {
            assert_eq!([WindowSent, Round, Pause, Resume].map(|event| state.after(event)), expected, "{state:?}");
        }
    }

    #[test]
    fn two_windows_go_without_a_round_and_no_third() {
        let mut pacing = Pacing::default();
        let mut goes = |event| {
            pacing.spend(WINDOW);
            pacing.on(event);
            pacing.has_room()
        };
        assert_eq!([WindowSent, WindowSent, Round].map(&mut goes), [true, false, true]);
    }
}
