//! Tagged messages that take one frame and have a request, but need no other state.

use ucs::{Result, View, ViewMut};
use uct::Status;
use uct::raw::RawOperations;
use zerocopy::{FromBytes, IntoBytes};

use crate::engine::connection::{Connections, Step};
use crate::engine::request::{Op, Requests};
use crate::ids::{ChannelId, RequestId};
use crate::wire::{self, Start};

/// Up to this much data, a frame is written in place. To copy a header that has just been built would stall.
const PACKED: usize = 1024;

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

/// Sends the one frame of a synchronous message, on a channel that is up.
#[inline(always)]
pub(super) fn send_synchronous(
    interface: &mut uct::Operations,
    endpoint: uct::Endpoint,
    start: &Start,
    data: View<'_>,
) -> Result<Status> {
    let token = Some(RequestId(start.request.get()).token());
    if data.len() > PACKED {
        return interface.am_zcopy(endpoint, wire::START, start.as_bytes(), data, token);
    }
    let pack = std::convert::identity(
        #[inline(always)]
        |out: &mut [u8]| {
            let (head, rest) = Start::mut_from_prefix(out).expect("the frame has room for it");
            *head = Start { ..*start };
            ViewMut::from(rest).copy_from(data);
            Ok(())
        },
    );
    let len = size_of::<Start>() + data.len();
    interface.am_bcopy(endpoint, wire::START, len, pack, token)
}
