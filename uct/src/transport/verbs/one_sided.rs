//! Put, get and atomics as the device's own requests.

use std::sync::Arc;

use ucs::{Result, View, ViewMut};

use super::abi::ibv_sge;
use super::adapter::Adapter;
use super::buffers::FRAME;
use super::ibv::Memory;
use super::pins::Grant;
use super::queue_pair::{Local, Remote, Work};
use super::send::CompletionAction;
use super::striping::Traffic;
use super::{Verbs, loopback, pins};
use crate::memory::Block;
use crate::transport::{Dmabuf, DmabufCache, DmabufRange, Exposure, Lending, Loan, Payload, Rdma, Reading, Registered};
use crate::{Atomic, Region, RemoteKey, Span, Status, Token};

impl Rdma for Verbs {
    fn remote(&mut self, link: u32, key: &RemoteKey, offset: u64, atomic: Option<Atomic>) -> Option<Remote> {
        let adapter = self.links.get(link)?.peer.adapter;
        let grant = Grant::find(Grant::all_of(key), adapter)?;
        let address = pins::base(key.name().token.get(), key.remote_start()).wrapping_add(offset);
        let remote = Remote { address, rkey: grant.rkey.get() };
        let is_native = |atomic| grant.atomics != 0 && loopback::native(atomic, remote).is_some();
        atomic.is_none_or(is_native).then_some(remote)
    }

    fn longest_message(&self) -> usize {
        self.shared.adapter.port.longest_message
    }

    fn write(&mut self, link: u32, data: Payload<'_>, to: Remote, token: Option<Token>) -> Result<Status> {
        if data.len() == 0 {
            return data.write(&[], &mut []).map(Status::Done);
        }
        self.admit(link, false)?;
        let (local, action) = self.resources.stage(&[], data)?;
        self.submit(link, Work::Write(to), local, action, token)
    }

    fn read(&mut self, link: u32, len: usize, from: Remote, to: Option<Span>, token: Token) -> Result<()> {
        self.admit(link, false)?;
        let buffer = self.resources.buffer()?;
        let local = Local::Registered(buffer.element(len));
        let action = match to {
            Some(span) => CompletionAction::Copy(buffer, span, token),
            None => CompletionAction::Data(buffer, len, token),
        };
        self.submit_awaited(link, Work::Read(from), local, action);
        Ok(())
    }

    fn recycle(&mut self, bytes: Vec<u8>) {
        self.resources.recycle(bytes);
    }

    fn reaches(&self, span: &Span, is_filled: bool) -> bool {
        let (adapter, region) = (&self.shared.adapter, span.region());
        // Other regions are often made for one operation, and a short copy costs less than registering.
        let worthwhile = span.len() > if region.is_allocated() { adapter.inline } else { FRAME };
        worthwhile && registration_of(adapter, span, is_filled).is_some()
    }

    fn transfer(
        &mut self,
        link: u32,
        span: Span,
        (remote, key): (Remote, &RemoteKey),
        is_filled: bool,
        token: Token,
    ) -> Result<()> {
        self.admit(link, false)?;
        let memory = registration_of(&self.shared.adapter, &span, is_filled);
        let memory = memory.ok_or_else(|| ucs::error!(Unsupported, "the span is not registered"))?;
        let bytes = ibv_sge { addr: memory.base + span.offset() as u64, length: span.len() as u32, lkey: memory.lkey };
        if !self.rail_queues.ports().is_empty() {
            let (on, whole) = ((link, Traffic::OneSided), [Block { local: 0, remote: 0, len: span.len() }]);
            let (address, lkey, registration) = (bytes.addr, bytes.lkey, memory.clone());
            let mut local =
                Registered { address, lkey, is_filled, longest: span.len(), registration, further: Vec::new() };
            self.register_for_rails(on, &mut local, span.len(), |_, adapter| {
                registration_of(adapter, &span, is_filled)
            });
            if let Some(ways) = self.ways(on, &local, (remote, Grant::all_of(key)), &whole)
                && self.is_confirmed(link)?
            {
                let action = CompletionAction::InPlace { _memory: memory, _span: span, is_filled, token };
                // SAFETY: the action keeps the span.
                unsafe { self.stripe(on, &local, &ways, &whole, action) };
                return Ok(());
            }
        }
        let work = if is_filled { Work::Read(remote) } else { Work::Write(remote) };
        let action = CompletionAction::InPlace { _memory: memory, _span: span, is_filled, token };
        self.submit_awaited(link, work, Local::Registered(bytes), action);
        Ok(())
    }

    fn register(&mut self, link: u32, bytes: View<'_>, is_filled: bool, moved: usize) -> Option<Registered> {
        self.registration((link, Traffic::OneSided), bytes, is_filled, moved)
    }

    unsafe fn move_in_place(
        &mut self,
        link: u32,
        local: &Registered,
        (region, key): (Remote, &RemoteKey),
        blocks: &mut dyn Iterator<Item = Block>,
        token: Token,
    ) -> Result<Status> {
        // SAFETY: the caller's promise.
        unsafe { self.move_blocks(link, local, (region, Grant::all_of(key)), blocks, token) }
    }

    unsafe fn read_in_place(
        &mut self,
        link: u32,
        to: ViewMut<'_>,
        from: (Remote, Option<&RemoteKey>),
        token: Token,
    ) -> Result<Option<Reading>> {
        // SAFETY: the caller's promise.
        unsafe { self.fill(link, to, from, token) }
    }

    unsafe fn read_into_dmabuf(
        &mut self,
        link: u32,
        to: DmabufRange,
        len: usize,
        from: Remote,
        token: Token,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.fill_dmabuf(link, to, len, from, token) }
    }

    fn register_dmabuf(
        &mut self,
        cache: &DmabufCache,
        is_filled: bool,
        export: &dyn Fn() -> Result<Dmabuf>,
    ) -> Result<DmabufRange> {
        self.find_dmabuf(cache, is_filled, export)
    }

    fn expose_dmabuf(&mut self, link: u32, from: DmabufRange, len: usize) -> Option<Exposure> {
        self.open_exposure(link, from, len)
    }

    fn take_back(&mut self, link: u32) {
        self.end_borrowing(link);
    }

    fn can_lend(&self, bytes: View<'_>) -> bool {
        self.could_lend(bytes)
    }

    fn lend(&mut self, link: u32, bytes: View<'_>) -> Option<Box<dyn Lending>> {
        self.open_loan(link, bytes)
    }

    fn post_atomic(&mut self, link: u32, atomic: Atomic, word: Remote, token: Option<Token>) -> Result<Status> {
        self.admit(link, false)?;
        self.submit(link, native(atomic, word)?, Local::Registered(self.resources.sink()), None, token)
    }

    fn fetch_atomic(&mut self, link: u32, atomic: Atomic, word: Remote, token: Token) -> Result<()> {
        self.admit(link, false)?;
        self.fetch(link, native(atomic, word)?, token)
    }

    fn claim(&mut self, link: u32, loan: &Loan, token: Token) -> Result<()> {
        self.admit_read(link)?;
        self.fetch(link, native(loan.claim(), loan.word())?, token)
    }

    fn limit_key(&mut self, link: u32, region: &Region) {
        let further = self.further_readers(link, region.len());
        pins::choose(
            region.pins(),
            further.iter().chain([&self.shared.adapter]).map(|adapter| adapter.index).collect(),
        );
    }
}

fn registration_of(adapter: &Adapter, span: &Span, is_filled: bool) -> Option<Arc<Memory>> {
    let region = span.region();
    pins::local(region.pins(), adapter, region.view().into_view(), is_filled, usize::MAX)
}

fn native(atomic: Atomic, word: Remote) -> Result<Work> {
    loopback::native(atomic, word).ok_or_else(|| ucs::error!(Unsupported, "devices lack {atomic:?}"))
}

impl Verbs {
    fn fetch(&mut self, link: u32, work: Work, token: Token) -> Result<()> {
        let buffer = self.resources.buffer()?;
        self.submit_awaited(link, work, Local::Registered(buffer.element(8)), CompletionAction::Value(buffer, token));
        Ok(())
    }

    /// Submits a request whose completion action reports its end, so also a failure to post it.
    pub(super) fn submit_awaited(&mut self, link: u32, work: Work, local: Local, action: CompletionAction) {
        _ = self.submit(link, work, local, Some(action), Some(Token::IGNORED));
    }
}
