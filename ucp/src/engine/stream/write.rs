//! The sending side of streams. All streams of a channel share its window.

use ucs::{ErrorKind, Result, View};
use uct::{Status, Token};

use crate::engine::connection::{Connections, Queue, Step};
use crate::engine::request::{Op, Requests};
use crate::ids::{ChannelId, RequestId, StreamId};
use crate::wire::{self, Control};

/// Sends as many bytes as can be finished on return, and counts them.
pub fn try_write(
    net: &mut Connections,
    interface: &mut uct::Operations,
    id: ChannelId,
    data: View<'_>,
) -> Result<usize> {
    let channel = &mut net.channels[id];
    let transport = &mut net.transports[channel.path().transport];
    if !channel.is_up() || channel.head(Queue::Stream).is_some() || (channel.stream_room() == 0 && !data.is_empty()) {
        return Err(ErrorKind::WouldBlock.into());
    }
    let data = data.part(0, channel.stream_room().min(transport.frame() - wire::WORD));
    channel.send_bytes(interface, wire::STREAM, &StreamId::FIRST.0.to_le_bytes(), data, None)?;
    channel.stream_window().spend(data.len());
    transport.counters().streamed.add(data.len());
    Ok(data.len())
}

/// Moves the request at the head of a channel's stream queue on by one frame. Its outcome counts the bytes sent.
pub fn step(
    requests: &mut Requests,
    net: &mut Connections,
    interface: &mut uct::Operations,
    id: ChannelId,
    request: RequestId,
) -> Result<Step> {
    let (channel, slot) = (&mut net.channels[id], &mut requests[request]);
    let transport = &mut net.transports[channel.path().transport];
    let status = match slot.op() {
        Op::StreamEnding(stream) => {
            let (frame, bytes) = Control::StreamEnd { stream }.pack();
            channel.send_bytes(interface, frame, &bytes, View::EMPTY, Some(request.token()))?
        }
        Op::StreamWriting(stream) => {
            let outcome = slot.outcome();
            let (start, len) = (outcome.len, outcome.buffer.len());
            let end = len.min(start + channel.stream_room().min(transport.frame() - wire::WORD));
            if end == start && end < len {
                return Ok(Step::Wait);
            }
            let token = if end == len { request.token() } else { Token::IGNORED };
            let status = channel.send_range(
                interface,
                wire::STREAM,
                &[&stream.0.to_le_bytes()],
                &mut outcome.buffer,
                start..end,
                token,
            )?;
            outcome.len = end;
            channel.stream_window().spend(end - start);
            transport.counters().streamed.add(end - start);
            if end < len {
                return Ok(Step::Again);
            }
            status
        }
        _ => return Ok(Step::Next),
    };
    slot.set_op(Op::Awaiting);
    if status == Status::Done(()) {
        requests.finish(request, Ok(()));
    }
    Ok(Step::Next)
}
