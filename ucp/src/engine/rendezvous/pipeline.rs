//! The pipeline: data in frames, each of which carries its offset. A long eager message flows the same way, unasked.
//!
//! ```text
//! sender:    RTS  ->                 ->  DATA  DATA ...
//! receiver:          ClearToSend
//! ```

use ucs::Result;
use uct::raw::Series;
use uct::{Capabilities, Status, Token};

use crate::Buffer;
use crate::engine::connection::Channel;
use crate::ids::MessageNumber;
use crate::wire::{self, malformed};

/// How many bytes of a long eager message go in its first frame, which has `room` for more. Through a ring they are few:
/// the receiver begins to copy sooner, and less is copied twice if it probes first. Otherwise they are whole cache lines, so
/// that later frames are aligned like the buffer.
pub fn first_part(capabilities: Capabilities, room: usize) -> usize {
    if capabilities.contains(Capabilities::MAPPED) { room.min(4096) } else { room / 64 * 64 }
}

/// The sender's side.
pub struct Outflow {
    sent: usize,
    end: usize,
}

/// What came of sending a frame.
pub enum Sent {
    More,
    /// It was the last. Unless it is done, the transport reports it by the token.
    Last(Status),
}

impl Outflow {
    pub fn new(sent: usize, end: usize) -> Self {
        Self { sent, end }
    }

    pub fn end(&self) -> usize {
        self.end
    }

    /// Sends the next frame, or several if the transport writes them together. Each is at most `frame` bytes long.
    pub fn send_next(
        &mut self,
        channel: &mut Channel,
        interface: &mut uct::Operations,
        frame: usize,
        number: MessageNumber,
        buffer: &mut Buffer,
        token: Token,
    ) -> Result<Sent> {
        // Whole cache lines, so that each frame's copy is aligned like the first.
        let part = (frame - wire::WORD) / 64 * 64;
        if self.end - self.sent > part
            && interface.attributes().capabilities.contains(Capabilities::COALESCING)
            && let Some(bytes) = buffer.view()
        {
            let words: [_; Series::LONGEST] =
                std::array::from_fn(|nth| wire::data_word(number, self.sent + nth * part));
            let bytes = bytes.part(self.sent, (self.end - self.sent).min(words.len() * part));
            let token = if self.sent + bytes.len() == self.end { token } else { Token::IGNORED };
            let series = Series { id: wire::DATA, words: &words[..bytes.len().div_ceil(part)], bytes, part };
            if let Some((count, status)) = channel.send_series(interface, series, token) {
                self.sent += bytes.len().min(count * part);
                return Ok(if self.sent == self.end { Sent::Last(status) } else { Sent::More });
            }
        }
        let end = self.end.min(self.sent + part);
        let token = if end == self.end { token } else { Token::IGNORED };
        let status = channel.send_range(
            interface,
            wire::DATA,
            &[&wire::data_word(number, self.sent)],
            buffer,
            self.sent..end,
            token,
        )?;
        self.sent = end;
        Ok(if end == self.end { Sent::Last(status) } else { Sent::More })
    }
}

/// The receiver's side.
pub struct Inflow {
    received: usize,
    expected: usize,
}

impl Inflow {
    pub fn new(expected: usize) -> Self {
        Self { received: 0, expected }
    }

    /// The bytes that have yet to come.
    pub fn missing(&self) -> std::ops::Range<usize> {
        self.received..self.expected
    }

    /// The whole offset of a frame of `len` bytes, from its low half, if the frame is the next.
    pub fn place(&self, offset: u32, len: usize) -> Option<usize> {
        (offset == self.received as u32 && len <= self.missing().len()).then_some(self.received)
    }

    /// Takes such a frame, and gives its offset. A channel has one path, so a frame that is not the next is a fault.
    pub fn accept(&mut self, offset: u32, len: usize) -> Result<usize> {
        self.place(offset, len).ok_or_else(malformed).inspect(|_| self.received += len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_part_is_short_through_a_ring_and_otherwise_whole_lines() {
        assert_eq!([Capabilities::MAPPED, Capabilities::COALESCING].map(|all| first_part(all, 8227)), [4096, 8192]);
    }

    #[test]
    fn offsets_wrap_and_are_checked() {
        let mut flow = Inflow::new((1 << 32) + 10);
        assert_eq!([flow.accept(0, (1 << 32) + 4), flow.accept(4, 2)], [Ok(0), Ok((1 << 32) + 4)]);
        assert!(flow.accept(7, 1).is_err() && flow.accept(6, 5).is_err());
        assert_eq!(flow.missing().len(), 4);
    }
}
