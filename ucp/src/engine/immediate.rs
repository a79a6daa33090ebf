//! Messages that go in one frame as they are posted: the fast path.

use ucs::{Result, View, ViewMut};
use uct::raw::RawOperations;
use uct::{Status, Token};

use super::credit::cost;
use super::outbound::fill;
use super::{Delivery, Endpoint, Lane, Operations, State};
use crate::worker::Ticket;
use crate::{Buffer, Protocol, Request, wire};

impl Lane {
    /// Counts a message that went in one frame, with `len` bytes of header and data.
    #[inline(always)]
    pub(super) fn count_whole(&mut self, len: usize, data: usize) {
        self.stats.sent[if len <= self.short { Protocol::Short } else { Protocol::Copied } as usize].add(data);
    }
}

impl State {
    /// Sends a message in one frame of a ring, if nothing is in the way. With `SHORT` it makes no call.
    #[inline(always)]
    fn send_in_ring<const SHORT: bool>(
        &mut self,
        interfaces: &mut [uct::Interface],
        endpoint: Endpoint,
        is_am: bool,
        key: u64,
        data: View<'_>,
    ) -> bool {
        let index = self.tx(endpoint);
        let Some(link) = self.links.get_mut(index as usize) else { return false };
        let (id, due) = if is_am { (wire::AM, 0) } else { (wire::TAG, cost(data.len())) };
        let lane = link.lane;
        let sent = data.len() < link.fast_below
            && link.credit.available >= due
            && interfaces.get_mut(lane).is_some_and(
                #[inline(always)]
                |interface| interface.am_in_ring::<SHORT>(link.wire, id, key, data),
            );
        if sent {
            link.credit.available -= due;
            link.twin.sent += 1;
            if let Some(lane) = self.lanes.get_mut(lane) {
                lane.count_whole(if SHORT { 0 } else { data.len() }, data.len());
            }
        }
        sent
    }

    /// Sends a message in one frame if nothing is in the way.
    #[inline(always)]
    #[expect(clippy::too_many_arguments, reason = "it inlines, and a struct would only hide them")]
    fn send_frame(
        &mut self,
        interfaces: &mut [uct::Interface],
        index: u32,
        is_am: bool,
        key: u64,
        header: &[u8],
        data: View<'_>,
        token: Option<Token>,
    ) -> Option<Status> {
        let link = self.links.get_mut(index as usize)?;
        let len = header.len() + data.len();
        if len >= link.fast_below || (!is_am && link.credit.available < cost(len)) {
            return None;
        }
        let (interface, id) = (&mut interfaces[link.lane], if is_am { wire::AM } else { wire::TAG });
        let sent = if header.is_empty() {
            interface.am_zcopy(link.wire, id, &key.to_le_bytes(), data, token)
        } else {
            let pack = |out: &mut [u8]| {
                let rest = fill(fill(out, &key.to_le_bytes()), header);
                ViewMut::from(rest).copy_from(data);
                Ok(())
            };
            interface.am_bcopy(link.wire, id, 8 + len, pack, token)
        };
        let status = sent.ok()?;
        link.twin.sent += 1;
        if !is_am {
            link.credit.available -= cost(len);
        }
        self.lanes[link.lane].count_whole(len, data.len());
        Some(status)
    }
}

impl Operations {
    /// A part of [`try_tag_send`](Self::try_tag_send), for the C interface: it takes only what a ring does at once.
    /// With `SHORT` it makes no call, and so declines more.
    #[doc(hidden)]
    #[inline(always)]
    pub fn tag_in_ring<const SHORT: bool>(&mut self, endpoint: Endpoint, tag: u64, data: View<'_>) -> bool {
        self.state.send_in_ring::<SHORT>(&mut self.interfaces, endpoint, false, tag, data)
    }

    /// Sends a message that is finished on return.
    #[inline(always)]
    pub(super) fn try_send(
        &mut self,
        endpoint: Endpoint,
        is_am: bool,
        key: u64,
        header: &[u8],
        data: View<'_>,
    ) -> Result<()> {
        if header.is_empty() && self.state.send_in_ring::<true>(&mut self.interfaces, endpoint, is_am, key, data) {
            return Ok(());
        }
        self.try_send_frame(endpoint, is_am, key, header, data)
    }

    #[inline(never)]
    fn try_send_frame(
        &mut self,
        endpoint: Endpoint,
        is_am: bool,
        key: u64,
        header: &[u8],
        data: View<'_>,
    ) -> Result<()> {
        if header.is_empty() && self.state.send_in_ring::<false>(&mut self.interfaces, endpoint, is_am, key, data) {
            return Ok(());
        }
        // `open_link` would give the same, by a call.
        let index = match self.state.tx(endpoint) {
            index if self.state.links.get(index as usize).is_some_and(|link| link.fast_below > 0) => index,
            _ => self.open_link(endpoint)?,
        };
        if self.state.send_frame(&mut self.interfaces, index, is_am, key, header, data, None).is_some() {
            return Ok(());
        }
        let (link, len) = (self.state.link(index), header.len() + data.len());
        let (lane, short_of_credit) = (link.lane, !is_am && link.credit.available < cost(len));
        let limit = self.state.lanes[lane].table.single_frame_below();
        if len >= limit {
            return Err(ucs::error!(
                TooLarge,
                "{len} bytes cannot finish on return; on this endpoint, messages below {limit} can"
            ));
        }
        if short_of_credit {
            self.state.ask_for_credit(index, len);
        }
        Err(ucs::ErrorKind::WouldBlock.into())
    }

    /// Sends a message of any size. `delivery` is not `Rendezvous`.
    #[inline(always)]
    pub(super) fn post_send(
        &mut self,
        endpoint: Endpoint,
        is_am: bool,
        key: u64,
        header: &[u8],
        buffer: Buffer,
        delivery: Delivery,
    ) -> Request {
        if let Some(data) = buffer.short()
            && header.is_empty()
            && self.state.send_in_ring::<true>(&mut self.interfaces, endpoint, is_am, key, data)
        {
            return Request::done(buffer);
        }
        // Taken apart, it leaves the request above in registers.
        match self.post_frame(endpoint, is_am, key, header, buffer, delivery) {
            Ok(buffer) => Request::done(buffer),
            Err(ticket) => Request::pending(ticket),
        }
    }

    /// Gives the buffer back if the message is done, and else a ticket.
    #[inline(never)]
    fn post_frame(
        &mut self,
        endpoint: Endpoint,
        is_am: bool,
        key: u64,
        header: &[u8],
        buffer: Buffer,
        delivery: Delivery,
    ) -> Result<Buffer, Ticket> {
        if let Some(data) = buffer.short() {
            if header.is_empty() && self.state.send_in_ring::<false>(&mut self.interfaces, endpoint, is_am, key, data) {
                return Ok(buffer);
            }
            let (link, token, len) = (self.state.tx(endpoint), Token(self.state.slots.next_id()), data.len());
            match self.state.send_frame(&mut self.interfaces, link, is_am, key, header, data, Some(token)) {
                Some(Status::Done(())) => return Ok(buffer),
                Some(Status::InProgress) => return Err(self.awaiting(link, buffer, len)),
                None => {}
            }
        }
        Err(self.out_of_line(move |this| this.queue_send(endpoint, is_am, key, header, buffer, delivery, false)))
    }
}
