//! How much of its data ring one link uses, within its interface's [`Allowance`].

use super::allowance::{Allowance, Review};
use super::queue::{LEAST_REACH, Memory, Producer, ReplyBuffer};
use super::segment::Half;
use crate::transport::frame_id::ANSWER;

/// A link asks for its whole data ring each time that this much has gone through it.
const BUSY_AFTER: usize = 256 * 1024;

/// The traffic by which a link's reach grows and shrinks.
#[derive(Default)]
pub(super) struct Demand {
    /// The bytes that have gone through the data ring since the link last asked for all of that.
    carried: usize,
    /// The producer's count of data bytes at the last review.
    reviewed_at: u32,
}

impl Demand {
    /// Tells whether a frame fits in the data ring, after extending the reach if that is due and allowed.
    #[inline(never)]
    pub fn make_room(&mut self, producer: &mut Producer<Half>, allowance: &mut Allowance, id: u8, len: usize) -> bool {
        let size = producer.memory().data_size();
        if !producer.is_in_reach(len) {
            let wanted = size.min(2 * producer.reach());
            // The peer asks for no more answers than the whole ring holds, and counts on room for those.
            extend(producer, allowance, if id == ANSWER { wanted } else { allowance.offer(producer.reach(), wanted) });
        }
        if !producer.fits(len) {
            return false;
        }
        self.carried += len;
        if self.carried >= BUSY_AFTER {
            extend(producer, allowance, allowance.offer(producer.reach(), size));
            let carried = std::mem::take(&mut self.carried);
            if producer.reach() == LEAST_REACH {
                allowance.note_refusal(carried);
            }
        }
        true
    }

    /// Gives up the pages beyond the least reach, if the review asks for that and they hold no frame.
    pub fn review(
        &mut self,
        producer: &mut Producer<Half>,
        reply_buffer: ReplyBuffer,
        allowance: &mut Allowance,
        review: Review,
    ) {
        let (reach, (_, sent)) = (producer.reach(), producer.counts());
        let is_idle = std::mem::replace(&mut self.reviewed_at, sent) == sent;
        if reach > LEAST_REACH && (is_idle || review == Review::All) && producer.reset_reach() {
            allowance.note_reach(reach, LEAST_REACH);
            producer.memory().free_pages(reply_buffer == ReplyBuffer::Held);
        }
    }
}

fn extend(producer: &mut Producer<Half>, allowance: &mut Allowance, reach: u32) {
    if reach > producer.reach() {
        allowance.note_reach(producer.reach(), reach);
        producer.extend_reach(reach);
        producer.memory().populate(reach);
    }
}
