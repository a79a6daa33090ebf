//! The choice between two ways of doing one thing, by timing both.

/// The timings between two trials of the other way. Each trial that changes nothing doubles that, up to the longest.
const SHORTEST_PERIOD: u32 = 16;

/// Prefers the faster way, and now and then tries the other. It begins with the first.
pub struct Tuner {
    prefers_second: bool,
    /// The last two times of the way in use. The first of a trial finds the caches cold, and any can be slow by chance,
    /// so the lesser counts.
    times: [f32; 2],
    /// The other way's time when it was last in use.
    other_time: f32,
    is_trying: bool,
    /// The timings until a trial begins or ends.
    left: u32,
    period: u32,
}

impl Default for Tuner {
    fn default() -> Self {
        let (times, other_time) = ([f32::INFINITY; 2], f32::INFINITY);
        Self { prefers_second: false, times, other_time, is_trying: false, left: 3, period: SHORTEST_PERIOD }
    }
}

impl Tuner {
    /// The most timings between two trials.
    pub const LONGEST_PERIOD: u32 = 256;

    /// Whether the second way is the one to use now.
    pub fn uses_second(&self) -> bool {
        self.prefers_second != self.is_trying
    }

    /// Takes a time of the way in use. A trial that begins now lasts for `trial_len` timings, at least one.
    pub fn record(&mut self, time: f32, trial_len: u32) {
        (self.times, self.left) = ([self.times[1], time], self.left - 1);
        let time = self.times[0].min(self.times[1]);
        if !self.is_trying && (self.left == 0 || time > 1.25 * self.other_time) {
            (self.is_trying, self.left, self.other_time) = (true, trial_len, time);
            self.times = [f32::INFINITY; 2];
        } else if self.is_trying && self.left == 0 {
            if time < self.other_time {
                (self.prefers_second, self.period) = (!self.prefers_second, SHORTEST_PERIOD);
            } else {
                self.times = [std::mem::replace(&mut self.other_time, time); 2];
                self.period = Self::LONGEST_PERIOD.min(2 * self.period);
            }
            (self.is_trying, self.left) = (false, self.period);
        }
    }
}
