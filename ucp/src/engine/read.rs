//! Rendezvous by RDMA read.
//!
//! ```text
//! sender:    START  ->          ->  KEY  ->
//! receiver:            Lend                 reads ...  Taken
//! ```
//! The sender registers its buffer only once a receive has matched, so a send that is merely announced pins
//! nothing and can be cancelled. Both registrations end with the message. Where a read is not possible, the
//! receiver answers the key with `Pull`, and the pipeline takes over.

use ucs::{Result, error};
use uct::raw::{RawOperations, Reading};
use uct::{Access, RemoteKey, Token};

use super::inbound::{Flow, Inbound, Owner};
use super::outbound::Phase;
use super::pump::Step;
use super::slots::{Notify, Op, Slot};
use super::timers::Timer;
use super::{Operations, State};
use crate::wire::{self, Control, malformed};

/// A message whose sender has been asked for a key.
#[derive(Default)]
pub(super) struct Loan {
    key: Option<RemoteKey>,
    /// It must go before the receive gives its buffer back.
    reading: Option<Reading>,
}

impl State {
    /// The receiver asks for a key. If the send was cancelled, word of that is on its way.
    pub(super) fn on_lend(&mut self, link: u32, id: u64) -> Result<()> {
        let Some(send) = self.send_on(link, id) else { return Ok(()) };
        if !matches!(send.phase, Phase::Announced) {
            return Err(malformed());
        }
        send.phase = Phase::Lending;
        self.link(link).bulk.push_back(id);
        self.stir(link);
        Ok(())
    }

    pub(super) fn on_key(&mut self, transport: &mut uct::Operations, link: u32, bytes: &[u8]) -> Result<()> {
        let (id, key) = bytes.split_first_chunk().ok_or_else(malformed)?;
        let link = &self.links[link as usize];
        // The message may have been given up.
        let Some(&entry) = link.inbound.get(&u64::from_le_bytes(*id)) else { return Ok(()) };
        let Flow::Lent(loan) = &mut self.inbound[entry].flow else { return Err(malformed()) };
        if loan.key.replace(transport.unpack_key(link.wire, key).map_err(|_| malformed())?).is_some() {
            return Err(malformed());
        }
        self.fetches.push_back(entry);
        Ok(())
    }

    /// Takes the read that a message has under way, and notes that its next receive starts over.
    fn take_reading(&mut self, entry: usize) -> Option<Reading> {
        let inbound = &mut self.inbound[entry];
        let Flow::Lent(loan) = &mut inbound.flow else { return None };
        inbound.received = 0;
        loan.reading.take()
    }

    /// Waits for a message's read, so that its receive can end or be used for another.
    pub(super) fn stop_reading(&mut self, transport: &mut uct::Operations, entry: usize) {
        if let (Some(_reading), Owner::Request(id)) = (self.take_reading(entry), self.inbound[entry].owner) {
            transport.await_reads(self.links[self.inbound[entry].link as usize].wire, Token(id));
        }
    }

    /// Parts a dropped receive from its message. If a read is under way the slot stays, with its buffer, until
    /// that has ended; then this gives true.
    pub(super) fn orphan(&mut self, id: u64, entry: usize) -> bool {
        let Some(reading) = self.take_reading(entry) else { return false };
        self.slots.at(id).op = Op::Orphaned(Box::new(reading));
        if let Some(deadline) = self.slots.at(id).deadline.take() {
            self.timers.remove(deadline, Timer::Deadline(id));
        }
        self.set_notify(id, Notify::Detached);
        self.wait_again(entry);
        true
    }

    pub(super) fn on_read(&mut self, entry: usize, result: Result<()>) {
        let Some(Inbound { flow: Flow::Lent(loan), received, .. }) = self.inbound.get_mut(entry) else { return };
        let Some(count) = loan.reading.take().map(|reading| reading.bytes()) else { return };
        match result {
            Ok(()) => {
                *received += count;
                self.fetches.push_back(entry);
            }
            Err(error) => self.fail_inbound(entry, &error),
        }
    }
}

impl Operations {
    /// Registers a send's buffer, and sends its key.
    pub(super) fn lend(&mut self, index: u32, id: u64) -> Result<Step> {
        let link = &mut self.state.links[index as usize];
        let Slot { op: Op::Send(send), outcome, .. } = self.state.slots.at(id) else { return Ok(Step::Next) };
        let bytes = outcome.buffer.view().ok_or_else(|| error!(Protocol, "the peer asks to read scattered memory"))?;
        let region = match &send.loan {
            Some(region) => region,
            // SAFETY: the region grants only reading, and is the send's, which is dropped before the buffer
            // is given back or freed.
            None => send.loan.insert(unsafe {
                self.state.context.register_raw(bytes.as_ptr().cast_mut(), bytes.len(), Access::READ)
            }?),
        };
        self.interfaces[link.lane].am_zcopy(link.wire, wire::KEY, &id.to_le_bytes(), &region.pack_key(), None)?;
        link.twin.sent += 1;
        send.phase = Phase::Lent;
        Ok(Step::Next)
    }

    /// Takes the next step for a matched message whose sender can lend it.
    pub(super) fn read(&mut self, entry: usize) {
        let state = &mut self.state;
        let inbound = &mut state.inbound[entry];
        let Owner::Request(id) = inbound.owner else { return };
        let (index, message, done) = (inbound.link, inbound.id, inbound.received);
        let loan = match &mut inbound.flow {
            Flow::Lent(loan) if loan.reading.is_none() => loan,
            Flow::Announced(_) => {
                inbound.flow = Flow::Lent(Box::default());
                return state.notify(index, Control::Lend { id: message });
            }
            _ => return,
        };
        let Some(key) = &loan.key else { return };
        let (link, buffer) = (&state.links[index as usize], &mut state.slots.at(id).outcome.buffer);
        let wanted = inbound.len.min(buffer.len());
        if done == wanted {
            state.notify(index, Control::Taken { id: message, mapped: false });
            return state.complete(entry);
        }
        loan.reading = buffer.view_mut().and_then(|to| {
            let (interface, to) = (&mut self.interfaces[link.lane], to.part(done, wanted - done));
            // SAFETY: the slot keeps the buffer untouched, and every way of ending the receive drops the
            // reading first: with the inbound entry, by `stop_reading`, or as an orphan.
            unsafe { interface.read_in_place(link.wire, to, key, done as u64, Token(id)) }.ok()?
        });
        if loan.reading.is_none() {
            (inbound.flow, inbound.expected, inbound.received) = (Flow::Flowing, wanted, 0);
            state.notify(index, Control::Pull { id: message, len: wanted as u64 });
        }
    }

    /// [`State::stop_reading`], from outside an event.
    pub(super) fn stop_reading(&mut self, entry: usize) {
        if let Some(link) = self.state.links.get(self.state.inbound[entry].link as usize) {
            let lane = link.lane;
            self.state.stop_reading(&mut self.interfaces[lane], entry);
        }
    }
}
