//! What a link expects next, and so which cache lines it fetches.
//!
//! A *burst* is the slots that one side fills before it takes a frame of the other's. Programs repeat themselves, so
//! each burst is taken to be as long as the last in its direction. Unless they are fetched together, its slots cross
//! one after the other.

/// A burst of up to this many slots may be one frame.
const ANSWER: u32 = 2;
/// A longer burst is a stream, whose slots would be taken back before they are written.
const LONGEST_SENT: u32 = 136;
/// The longest that a reader fetches: if it has waited for it, and so would take slots that are still to be written, and
/// if it comes late or the frames are pairs, whose lines would cross one by one.
const LONGEST_AWAITED: u32 = 16;
const LONGEST_TAKEN: u32 = 64;
/// A longer burst is better taken in a run than frame by frame.
const LONGEST_SINGLY: u32 = 7;
/// What a reader fetches after a burst of its own, if the last one taken tells nothing: the peer may have sent one too.
const AFTER_BURST: u32 = 4;

/// Where a frame lies.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Shape {
    #[default]
    Slot,
    Pair,
    /// In the data ring or the reply buffer, behind a header.
    Long,
}

impl Shape {
    #[inline(always)]
    pub fn slots(self) -> u32 {
        1 + u32::from(self == Self::Pair)
    }
}

#[derive(Default)]
pub(super) struct Bursts {
    /// That of our last frame.
    shape: Shape,
    /// The slots of our burst so far. It wraps.
    sent: u32,
    last_sent: u32,
    /// The consumer's count of slots when our burst began, and how far that had come since the one before.
    taken: u32,
    last_taken: u32,
    looks: Looks,
}

/// The looks for a frame since our burst began.
#[derive(Clone, Copy, Default, PartialEq)]
enum Looks {
    None,
    One,
    #[default]
    More,
}

impl Bursts {
    /// Whether the last frame was ours, so that the next one to come may answer it.
    #[inline]
    pub fn awaits_answer(&self) -> bool {
        self.sent != 0
    }

    /// The slots of our burst so far.
    #[inline]
    pub fn sent(&self) -> u32 {
        self.sent
    }

    /// Whether our next frame begins a burst, and the last one was a single frame.
    #[inline]
    pub fn expects_lone(&self) -> bool {
        self.sent == 0 && self.last_sent <= ANSWER
    }

    /// Whether our burst is too long to be fetched as a whole.
    #[inline]
    pub fn is_endless(&self) -> bool {
        self.sent > LONGEST_SENT
    }

    /// Notes a frame, at the consumer's count `taken`. Gives how many more slots to fetch now.
    #[inline(always)]
    pub fn on_sent(&mut self, shape: Shape, taken: u32) -> u32 {
        let (is_first, slots) = (!self.awaits_answer(), shape.slots());
        (self.sent, self.shape) = (self.sent.wrapping_add(slots), shape);
        if !is_first {
            return 0;
        }
        self.looks = Looks::None;
        self.last_taken = taken.wrapping_sub(std::mem::replace(&mut self.taken, taken));
        if (ANSWER + 1..=LONGEST_SENT).contains(&self.last_sent) { self.last_sent - slots } else { 0 }
    }

    /// Whether the peer's last burst was too long to be taken frame by frame.
    #[inline]
    pub fn expects_long(&self) -> bool {
        self.last_taken > LONGEST_SINGLY
    }

    /// How many slots to fetch when a frame has come, which may be `after_pair`, from a core that `is_far` or not.
    #[inline]
    pub fn expected(&self, after_pair: bool, is_far: bool) -> u32 {
        let longest = if self.looks == Looks::One || after_pair { LONGEST_TAKEN } else { LONGEST_AWAITED };
        match self.sent {
            0 => 0,
            // A near writer is still at work then, and its lines come soon enough unasked.
            _ if self.looks != Looks::One && !is_far => 0,
            _ if (ANSWER + 1..=longest).contains(&self.last_taken) => self.last_taken,
            1..=ANSWER => 0,
            _ => AFTER_BURST,
        }
    }

    /// How many slots to fetch when one frame has been taken by itself, which may be a `pair`.
    #[inline]
    pub fn following(&self, pair: bool) -> u32 {
        (self.last_taken > 1 && !pair).into()
    }

    /// The slots of the frame that we have sent, if it was the only one, and otherwise zero.
    #[inline]
    pub fn lone(&self) -> u32 {
        if self.sent <= ANSWER { self.sent } else { 0 }
    }

    /// The slots that a reply would take, if it is like our [`lone`](Self::lone) frame. A long one counts as none: the peer
    /// would take its header's line back while its data is being written.
    #[inline]
    pub fn reply_slots(&self) -> u32 {
        if self.shape == Shape::Long { 0 } else { self.lone() }
    }

    #[inline]
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Notes a look for a frame, and tells whether it is the first for the answer to a [`lone`](Self::lone) one.
    #[inline(always)]
    pub fn on_look(&mut self) -> bool {
        self.looks != Looks::More && {
            self.looks = if self.looks == Looks::None { Looks::One } else { Looks::More };
            self.looks == Looks::One && self.lone() > 0
        }
    }

    /// Ends our burst, since frames have been taken.
    #[inline]
    pub fn on_taken(&mut self) {
        if self.awaits_answer() {
            self.last_sent = std::mem::take(&mut self.sent);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is fetched in the third of three equal turns: with each frame sent, and with the first two that come.
    fn fetched(sent: u32, shape: Shape, taken: u32) -> (Vec<u32>, [u32; 2]) {
        let mut bursts = Bursts::default();
        let turns = (0..3).map(|turn| {
            let ahead = (0..sent).map(|_| bursts.on_sent(shape, turn * taken)).collect();
            (ahead, [(); 2].map(|()| (bursts.expected(shape == Shape::Pair, true), bursts.on_taken()).0))
        });
        turns.collect::<Vec<_>>().remove(2)
    }

    #[test]
    fn only_the_first_look_after_a_lone_frame_is_for_its_answer() {
        let looks = |frames| {
            let mut bursts = Bursts::default();
            (0..frames).for_each(|_| _ = bursts.on_sent(Shape::Slot, 0));
            [bursts.on_look(), bursts.on_look()]
        };
        assert_eq!([0, 1, ANSWER + 1].map(looks), [[false; 2], [true, false], [false; 2]]);
    }

    #[test]
    fn no_slot_is_fetched_for_a_reply_to_a_long_frame() {
        let slots = [Shape::Slot, Shape::Pair, Shape::Long].map(|shape| {
            let mut bursts = Bursts::default();
            bursts.on_sent(shape, 0);
            bursts.reply_slots()
        });
        assert_eq!(slots, [1, 2, 0]);
    }

    #[test]
    fn a_burst_is_fetched_once_and_whole_unless_it_is_an_answer_or_a_stream() {
        assert_eq!(fetched(4, Shape::Slot, 6), (vec![3, 0, 0, 0], [6, 0]));
        assert_eq!(fetched(2, Shape::Pair, LONGEST_TAKEN), (vec![2, 0], [LONGEST_TAKEN, 0]));
        assert_eq!(fetched(1, Shape::Pair, ANSWER), (vec![0], [0, 0]));
        assert_eq!(fetched(69, Shape::Pair, LONGEST_TAKEN + 1), (vec![0; 69], [AFTER_BURST, 0]));
        assert_eq!(fetched(3, Shape::Slot, 1), (vec![2, 0, 0], [AFTER_BURST, 0]));
    }

    #[test]
    fn the_slot_after_a_frame_is_fetched_only_if_the_last_burst_went_on() {
        let following = |(taken, pair)| {
            let mut bursts = Bursts::default();
            bursts.on_sent(Shape::Slot, taken);
            bursts.following(pair)
        };
        assert_eq!([(1, false), (2, true), (2, false)].map(following), [0, 0, 1]);
    }

    #[test]
    fn a_reader_that_has_waited_fetches_only_a_short_burst_of_slots_and_only_from_afar() {
        let expected = |(taken, is_far)| {
            let mut bursts = Bursts::default();
            bursts.on_sent(Shape::Slot, taken);
            [(); 2].map(|()| (bursts.on_look(), bursts.expected(false, is_far)).1)
        };
        assert_eq!(
            [(16, true), (17, true), (65, true), (16, false)].map(expected),
            [[16, 16], [17, 0], [0, 0], [16, 0]]
        );
    }
}
