//! Tagged messages that take one frame and have a request, but need no other state.

use ucs::{Result, View, ViewMut};
use uct::Status;
use uct::raw::RawOperations;
use zerocopy::IntoBytes;

use crate::engine::connection::{Channel, Connections, Step, fill};
use crate::engine::request::{Op, Requests};
use crate::ids::{ChannelId, RequestId};
use crate::wire::{self, Start};

/// The longest frame that a ring takes by its short path. Only a hint: the ring checks.
const SHORT_FRAME: usize = 120;

/// Sends an [`Op::Whole`], or gives `None` if it lacks credit, and so has to become a send with a state.
#[inline]
pub fn step(
    requests: &mut Requests,
    net: &mut Connections,
    interface: &mut uct::Operations,
    id: ChannelId,
    (request, tag): (RequestId, u64),
) -> Option<Result<Step>> {
    let channel = &mut net.channels[id];
    let data = requests[request].buffer().short().filter(|data| channel.admits(false, data.len()))?;
    let (len, transport) = (data.len(), channel.path().transport);
    let sent = if interface.am_in_ring::<true>(channel.path().endpoint, wire::TAG, tag, data) {
        channel.count_frame();
        Ok(Status::Done(()))
    } else {
        channel.send_bytes(interface, wire::TAG, &tag.to_le_bytes(), data, Some(request.token()))
    };
    Some(sent.map(|status| {
        channel.spend(false, len);
        net.transports[transport].count_whole(len, len);
        requests[request].set_op(Op::Awaiting);
        if status == Status::Done(()) {
            requests.finish_awaiting(request);
        }
        Step::Next
    }))
}

/// Sends the one frame of a synchronous message.
#[inline]
pub(super) fn send_synchronous(
    channel: &mut Channel,
    interface: &mut uct::Operations,
    start: &Start,
    data: View<'_>,
) -> Result<Status> {
    let mut room = [0; SHORT_FRAME];
    if let Some(frame) = room.get_mut(..size_of::<Start>() + data.len()) {
        ViewMut::from(fill(frame, start.as_bytes())).copy_from(data);
        if channel.send_in_ring(interface, wire::START, frame) {
            return Ok(Status::Done(()));
        }
    }
    channel.send_bytes(interface, wire::START, start.as_bytes(), data, Some(RequestId(start.request.get()).token()))
}
