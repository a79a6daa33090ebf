//! Synchronous messages that have come in one frame and have no receive. Their senders are owed word of the match.

use super::held::HeldId;
use crate::ids::{ChannelId, OwedId, RequestId};
use crate::table::{PerId, Table};

struct Answer {
    bytes: HeldId,
    channel: ChannelId,
    /// The channel's count of ends when the message came. Its id may serve another channel later.
    ends: u64,
    request: RequestId,
}

#[derive(Default)]
pub struct Owed {
    table: Table<OwedId, Answer>,
    ends: PerId<ChannelId, u64>,
}

impl Owed {
    #[inline]
    pub fn insert(&mut self, bytes: HeldId, channel: ChannelId, request: RequestId) -> OwedId {
        self.table.insert(Answer { bytes, channel, ends: *self.ends.at(channel), request })
    }

    #[inline]
    pub fn bytes(&self, id: OwedId) -> HeldId {
        self.table[id].bytes
    }

    /// Gives the channel and the sender's request, unless that channel has ended.
    #[inline]
    pub fn remove(&mut self, id: OwedId) -> Option<(ChannelId, RequestId)> {
        let Answer { channel, ends, request, .. } = self.table.remove(id);
        (*self.ends.at(channel) == ends).then_some((channel, request))
    }

    pub fn on_channel_end(&mut self, channel: ChannelId) {
        *self.ends.at(channel) += 1;
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use super::super::held::Held;
    use super::*;
    use crate::ids::Id;

    #[test]
    fn no_answer_goes_to_a_later_channel_with_the_same_id() {
        let (mut owed, bytes) = (Owed::default(), Held::new().unwrap().keep(Vec::new()));
        let [ended, other] = [1, 2].map(|index| ChannelId::new(NonZeroU32::new(index).unwrap()));
        let [before, beside] = [ended, other].map(|channel| owed.insert(bytes, channel, RequestId(7)));
        owed.on_channel_end(ended);
        let after = owed.insert(bytes, ended, RequestId(8));
        assert_eq!(
            [before, beside, after].map(|id| owed.remove(id)),
            [None, Some((other, RequestId(7))), Some((ended, RequestId(8)))]
        );
    }
}
