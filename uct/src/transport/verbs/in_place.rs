//! Reads and writes on buffers that their callers keep: which registration serves, and when the device has finished.

use std::sync::Arc;

use ucs::{Result, View, ViewMut, error};

use super::abi::{IBV_WC_SUCCESS, ibv_sge, ibv_wc};
use super::adapter::Adapter;
use super::buffers::FRAME;
use super::ibv::Memory;
use super::pins::Grant;
use super::queue_pair::{Local, Remote, Work};
use super::send::{CompletionAction, Destination, REQUEST};
use super::striping::{Striping, Traffic};
use super::{Verbs, cost, pins};
use crate::memory::Block;
use crate::transport::{Notice, Notices, Reading, Registered};
use crate::{Access, RemoteKey, Status, Token};

fn moved(local: &Registered, token: Token) -> CompletionAction {
    CompletionAction::Moved { _registration: local.registration.clone(), is_filled: local.is_filled, token }
}

impl Verbs {
    /// Each kind of registration has the bytes at their own address.
    fn find_memory(&self, adapter: &Adapter, bytes: View<'_>, is_filled: bool, moved: usize) -> Option<Arc<Memory>> {
        let of_region = |pins: &_, region: View<'_>| pins::local(pins, adapter, region, is_filled, moved);
        let own = || pins::register_own(adapter, bytes, is_filled);
        (self.domain.table().find_around(bytes, Access::empty(), of_region))
            // A page fault of the device costs more than a short copy.
            .or_else(|| Some(adapter.on_demand.as_ref().filter(|_| moved > FRAME)?[usize::from(is_filled)].clone()))
            .or_else(|| cost::registering_pays(bytes.len(), moved).then(own)?)
    }

    pub(super) fn registration(
        &mut self,
        on: (u32, Traffic),
        bytes: View<'_>,
        is_filled: bool,
        moved: usize,
    ) -> Option<Registered> {
        let find = |own: &Self, adapter: &Adapter| own.find_memory(adapter, bytes, is_filled, moved);
        let (memory, longest) = (find(self, &self.shared.adapter)?, self.shared.adapter.port.longest_message);
        let (address, lkey) = (bytes.as_ptr().expose_provenance() as u64, memory.lkey);
        let mut local = Registered { address, lkey, is_filled, longest, registration: memory, further: Vec::new() };
        self.register_for_rails(on, &mut local, moved, find);
        Some(local)
    }

    /// # Safety
    /// As for [`Rdma::move_in_place`](crate::transport::Rdma::move_in_place).
    pub(super) unsafe fn move_blocks(
        &mut self,
        number: u32,
        local: &Registered,
        (region, grants): (Remote, &[Grant]),
        blocks: &mut dyn Iterator<Item = Block>,
        token: Token,
    ) -> Result<Status> {
        self.admit(number, false)?;
        let Some(link) = self.links.get(number).filter(|_| !local.further.is_empty()) else {
            // SAFETY: the caller's promise.
            return unsafe { self.push_blocks(number, local, region, blocks, token) };
        };
        let blocks = Vec::from_iter(blocks.filter(|block| block.len > 0).take(link.out.room(&self.resources)));
        let on = (number, Traffic::OneSided);
        if let Some(ways) = self.ways(on, local, (region, grants), &blocks)
            && self.is_confirmed(number)?
        {
            // SAFETY: the caller's promise.
            unsafe { self.stripe(on, local, &ways, &blocks, moved(local, token)) };
            return Ok(Status::InProgress);
        }
        // SAFETY: the caller's promise.
        unsafe { self.push_blocks(number, local, region, &mut blocks.into_iter(), token) }
    }

    /// Gives a link's own queue pair, which has admitted a request, as many blocks as it has room for.
    ///
    /// # Safety
    /// As for [`move_blocks`](Self::move_blocks).
    pub(super) unsafe fn push_blocks(
        &mut self,
        number: u32,
        local: &Registered,
        region: Remote,
        blocks: &mut dyn Iterator<Item = Block>,
        token: Token,
    ) -> Result<Status> {
        let Some(link) = self.links.get(number) else { return Err(self.resources.refuse()) };
        let mut requests = blocks.filter(|block| block.len > 0).take(link.out.room(&self.resources)).map(|block| {
            let remote = Remote { address: region.address.wrapping_add(block.remote), ..region };
            let bytes =
                ibv_sge { addr: local.address + block.local as u64, length: block.len as u32, lkey: local.lkey };
            (if local.is_filled { Work::Read(remote) } else { Work::Write(remote) }, Local::Registered(bytes))
        });
        let Some(mut last) = requests.next() else { return Ok(Status::Done(())) };
        for next in requests {
            let (work, bytes) = std::mem::replace(&mut last, next);
            link.out.push(&mut self.resources, work, bytes, None);
        }
        self.submit_awaited(number, last.0, last.1, moved(local, token));
        Ok(Status::InProgress)
    }

    /// # Safety
    /// As for [`Rdma::read_in_place`](crate::transport::Rdma::read_in_place).
    pub(super) unsafe fn fill(
        &mut self,
        link: u32,
        to: ViewMut<'_>,
        (from, key): (Remote, Option<&RemoteKey>),
        token: Token,
    ) -> Result<Option<Reading>> {
        self.admit_read(link)?;
        let mut to = to.part(0, self.shared.adapter.port.longest_message);
        let (len, on) = (to.len(), (link, Traffic::Message));
        let len = match self.registration(on, to.reborrow().into_view(), true, len) {
            Some(local) => {
                let whole = [Block { local: 0, remote: 0, len }];
                if !local.further.is_empty() {
                    let grants = key.map_or_else(|| self.loan_grants(link, from), |key| Grant::all_of(key).to_vec());
                    if let Some(ways) = self.ways(on, &local, (from, &grants), &whole) {
                        // SAFETY: the caller's promise.
                        let is_awaited = unsafe { self.stripe(on, &local, &ways, &whole, moved(&local, token)) };
                        return Ok(Some(Reading::unordered(len, is_awaited)));
                    }
                }
                // SAFETY: the caller's promise.
                unsafe { self.push_blocks(link, &local, from, &mut whole.into_iter(), token) }.map(|_| len)?
            }
            None if cost::registering_pays(len, len) => return Ok(None),
            // SAFETY: the caller's promise.
            None => unsafe { self.fill_through_buffers(link, to, from, token) }?,
        };
        // A message is waited for, and no other read need follow.
        _ = self.ring(link);
        Ok(Some(Reading::new(len)))
    }

    /// Reads as much as there are bounce buffers and room for, and gives how much that is.
    ///
    /// # Safety
    /// As for [`fill`](Self::fill).
    unsafe fn fill_through_buffers(
        &mut self,
        number: u32,
        mut to: ViewMut<'_>,
        from: Remote,
        token: Token,
    ) -> Result<usize> {
        let Some(link) = self.links.get(number) else { return Err(self.resources.refuse()) };
        let (mut next, mut done) = (Some(self.resources.buffer()?), 0);
        while let Some(buffer) = next.take() {
            let (part, remote) =
                (to.reborrow().part(done, FRAME), Remote { address: from.address.wrapping_add(done as u64), ..from });
            let bytes = Local::Registered(buffer.element(part.len()));
            done += part.len();
            // SAFETY: the caller's promise, which lasts until the last part is reported.
            let part = unsafe { Destination::new(part) };
            if done < to.len() && link.out.room(&self.resources) > 1 {
                next = self.resources.buffer().ok();
            }
            let action = CompletionAction::CopyOut(buffer, part, if next.is_some() { Token::IGNORED } else { token });
            link.out.push(&mut self.resources, Work::Read(remote), bytes, Some(action));
        }
        Ok(done)
    }

    /// Whether a link has requests on callers' buffers of which no completion has been read.
    pub(super) fn borrows(&mut self, number: u32) -> bool {
        self.links.get(number).is_some_and(|link| {
            link.out.last_borrowing().is_some() || link.striping.as_deref().is_some_and(Striping::borrows)
        })
    }

    /// Ends those requests if the device has finished them, and else the link.
    pub(super) fn end_borrowing(&mut self, number: u32) {
        self.collect_requests(number);
        if self.borrows(number) {
            let error = error!(PeerFailed, "an operation was ended by force while the device worked on its buffer");
            let mut notices = Notices::new();
            self.destroy_link(number, &error, &mut notices);
            notices.push_back(Notice::Ended(number, error));
            self.resources.report_all(notices);
        }
    }

    /// Ends a link's requests that have succeeded, and leaves all other completions for the next round.
    pub(super) fn collect_requests(&mut self, number: u32) {
        self.poll_dry();
        self.poll_rails(Some(number));
        let Some(link) = self.links.get(number) else { return };
        let pair = link.line.pair.number;
        let is_wanted =
            |done: &mut ibv_wc| done.qp_num == pair && done.wr_id & REQUEST != 0 && done.status == IBV_WC_SUCCESS;
        self.completions.extract_if(.., is_wanted).for_each(|done| link.out.complete(&mut self.resources, done.wr_id));
    }

    /// Waits until the device has finished with callers' memory, and with slices. Only a driver that is being dropped may wait.
    pub(super) fn await_borrowed(&mut self, number: u32) {
        _ = self.ring(number);
        while self
            .links
            .get(number)
            .is_some_and(|link| link.has_slices() && link.failure.is_none() && link.line.wire.is_open())
        {
            self.poll_rails(Some(number));
            std::thread::yield_now();
        }
        let Some(link) = self.links.get(number) else { return };
        let Some(last) = link.out.last_unsafe_to_leave().filter(|_| link.failure.is_none()) else { return };
        let (pair, mut seen) = (link.line.pair.number, 0);
        let ends_it = |completion: &ibv_wc| {
            let is_last = completion.wr_id & REQUEST != 0 && completion.wr_id >= last;
            completion.qp_num == pair && (is_last || completion.status != IBV_WC_SUCCESS)
        };
        while !self.completions[seen..].iter().any(ends_it) && link.line.wire.is_open() {
            seen = self.completions.len();
            self.shared.queues.poll(&mut self.completions);
            std::thread::yield_now();
        }
    }
}
