//! The tests of the protocol layer.

use std::collections::VecDeque;
use std::ops::DerefMut;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use ucp::{
    Access, Address, AtomicOp, Context, Endpoint, GpuRegion, Memory, Outcome, RemoteKey, Request, Selector,
    SharedWorker, Span, Worker,
};

use crate::buffers::{Buffer, Buffers};
use crate::catalog::{Api, Operation, Pattern};
use crate::control::Control;
use crate::meter::Reading;
use crate::params::{Job, Layout, StreamMode, ThreadMode};
use crate::rounds::{Lane, Role, Traffic, Wait};
use crate::ucp_inbox::{self, Inbox};

const TAG: u64 = 0x1337_a880;
const ACKNOWLEDGEMENT: u64 = 1;

/// How a thread gets at its worker.
trait Handle {
    fn enter(&mut self) -> impl DerefMut<Target = Worker>;
}

impl Handle for Worker {
    #[inline(always)]
    fn enter(&mut self) -> impl DerefMut<Target = Worker> {
        self
    }
}

impl Handle for SharedWorker {
    #[inline(always)]
    fn enter(&mut self) -> impl DerefMut<Target = Worker> {
        self.lock()
    }
}

/// Connects to the peer's thread of the same number, and runs this side of the test.
pub fn run(context: &Context, lane: &Lane<'_>) -> Result<Option<Reading>> {
    let job = lane.job;
    let allocate = |len| {
        if job.heap { context.register(vec![0; len], Access::all()) } else { context.allocate(len, Access::all()) }
    };
    let buffers = Buffers::new(allocate, job, lane.role)?;
    let builder = context.worker().wakeup(job.wakeup || job.sleeps());
    let builder = if job.error_mode.as_deref() == Some("failover") { builder.failover(true) } else { builder };
    match (job.thread_mode == ThreadMode::Multi, job.validate) {
        (false, false) => Link::open(builder.build()?, lane, &buffers)?.run_plain(lane),
        (false, true) => Link::<_, true>::open(builder.build()?, lane, &buffers)?.run(lane),
        (true, false) => Link::<_, false>::open(builder.build_shared()?, lane, &buffers)?.run(lane),
        (true, true) => Link::<_, true>::open(builder.build_shared()?, lane, &buffers)?.run(lane),
    }
}

/// The slot of iteration `n`, as an operation takes it.
#[inline(never)]
pub fn lend<const V: bool>(buffer: &Buffer, layout: Layout, n: u64) -> ucp::Result<ucp::Buffer> {
    let start = buffer.offset::<V>(n);
    if let Some(gpu) = &buffer.gpu {
        let slices =
            buffer.pieces.iter().map(|piece| gpu.slice(start + piece.start..start + piece.end).map(Into::into));
        let mut slices = slices.collect::<ucp::Result<Vec<_>>>()?;
        return Ok(if layout == Layout::Iov { ucp::Buffer::parts(slices) } else { slices.pop().unwrap_or_default() });
    }
    let mut spans = buffer.pieces.iter().map(|piece| buffer.region.span(start + piece.start..start + piece.end));
    if layout == Layout::Iov {
        return spans.map(|span| span.map(Span::into)).collect::<ucp::Result<_>>().map(ucp::Buffer::parts);
    }
    spans.next().map_or(Ok(ucp::Buffer::empty()), |span| span.map(Span::into))
}

/// The buffers of one direction.
struct Window<'a> {
    /// Buffers that have come back, the last by itself. Without `-V` they all name the same bytes.
    last: Option<ucp::Buffer>,
    idle: Vec<ucp::Buffer>,
    memory: &'a Buffer,
    layout: Layout,
}

impl<'a> Window<'a> {
    fn new(memory: &'a Buffer, layout: Layout) -> Self {
        Self { last: None, idle: Vec::new(), memory, layout }
    }

    #[inline(always)]
    fn buffer<const V: bool>(&mut self, n: u64) -> ucp::Result<ucp::Buffer> {
        match self.last.take().or_else(|| self.idle.pop()) {
            Some(buffer) => Ok(buffer),
            None => lend::<V>(self.memory, self.layout, n),
        }
    }

    #[inline(always)]
    fn finish<const V: bool>(&mut self, outcome: Outcome, size: usize) -> Result<()> {
        outcome.result?;
        if V {
            ensure!(outcome.len == size, "validation failed: an operation moved {} bytes, not {size}", outcome.len);
        } else if let Some(earlier) = self.last.replace(outcome.buffer) {
            self.idle.push(earlier);
        }
        Ok(())
    }
}

/// A worker, and how it waits.
struct Driver<'a, W> {
    worker: W,
    control: &'a Control,
    sleeps: bool,
}

impl<W: Handle> Driver<'_, W> {
    #[inline(never)]
    fn progress(&mut self) -> Result<()> {
        if self.worker.enter().progress() == 0 && self.sleeps {
            // The control connection signals the worker after any change.
            self.control.check()?;
            self.worker.enter().sleep(None)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn wait_until<T>(&mut self, mut condition: impl FnMut(&mut Worker) -> Option<T>) -> Result<T> {
        let mut wait = Wait::new(self.control);
        loop {
            if let Some(value) = condition(&mut self.worker.enter()) {
                return Ok(value);
            }
            self.progress()?;
            wait.turn()?;
        }
    }

    #[inline(always)]
    fn wait(&mut self, mut request: Request) -> Result<Outcome> {
        self.wait_for(&mut request)
    }

    #[inline(always)]
    fn wait_for(&mut self, request: &mut Request) -> Result<Outcome> {
        self.wait_until(
            #[inline(always)]
            |worker| worker.test(request),
        )
    }

    /// Posts a tagged receive; with `unexpected`, only once its message is there.
    #[inline(always)]
    fn receive(&mut self, selector: Selector, buffer: ucp::Buffer, unexpected: bool) -> Result<Request> {
        if unexpected {
            self.wait_until(|worker| worker.tag_probe(selector))?;
        }
        Ok(self.worker.enter().tag_recv(selector, buffer))
    }

    /// Posts an operation that is not measured by itself, and waits for it.
    fn complete(&mut self, post: &dyn Fn(&mut Worker) -> Request) -> Result<()> {
        let request = post(&mut self.worker.enter());
        Ok(self.wait(request)?.result?)
    }
}

/// `V` is whether it validates.
struct Link<'a, W, const V: bool> {
    driver: Driver<'a, W>,
    endpoint: Endpoint,
    key: Option<RemoteKey>,
    /// The peer's way to our target, if that is on a GPU.
    _exposed: Option<GpuRegion>,
    job: &'a Job,
    buffers: &'a Buffers<'a>,
    sends: Window<'a>,
    receives: Window<'a>,
    /// Unfinished sends, oldest first.
    sending: VecDeque<Request>,
    /// Unfinished receives. Once the window is full, each new one takes the place of the one at `oldest`.
    posted: Vec<Request>,
    oldest: usize,
    unexpected: bool,
    inbox: Arc<Inbox>,
    header: Vec<u8>,
    selector: Selector,
    size: usize,
    window: usize,
    /// In a ping-pong of puts, where the source has the byte that the peer polls.
    mark: Option<usize>,
    /// The last iteration whose operation was started.
    sent: u64,
}

impl<'a, W: Handle, const V: bool> Link<'a, W, V> {
    fn open(mut handle: W, lane: &Lane<'a>, buffers: &'a Buffers<'a>) -> Result<Self> {
        let (job, operation) = (lane.job, lane.job.definition.operation);
        let ping_pong = job.definition.pattern == Pattern::PingPong;
        let mut worker = handle.enter();
        let inbox = Inbox::attach::<V>(&mut worker, job, &buffers.sink);
        if job.sleeps() {
            lane.control.wake_on_change(worker.signal());
        }
        let address = Address::from_bytes(&lane.exchange(worker.address().to_bytes())?)?;
        let (endpoint, mut key) = (worker.connect(&address)?, None);
        let target = buffers.target().gpu.clone().filter(|_| operation.is_one_sided());
        let exposed = target.map(|gpu| worker.context().register_gpu(gpu, Access::READ | Access::WRITE)).transpose()?;
        if operation.is_one_sided() {
            let bytes = lane
                .exchange(exposed.as_ref().map_or_else(|| buffers.target().region.pack_key(), GpuRegion::pack_key))?;
            if ping_pong || lane.role != Role::Server {
                // Unlike `is_mapped`, this waits for a mapping that is on its way.
                let mapped = key.insert(worker.unpack_key(endpoint, &bytes)?).view().is_ok();
                ensure!(!job.passive || mapped, "-o needs memory that the peer maps: shm or self, without --heap");
                ensure!(
                    !(job.sleeps() && ping_pong && mapped),
                    "-E sleep: a put to mapped memory wakes nobody; add --heap"
                );
            }
        }
        drop(worker);
        let last_byte = buffers.source.pieces.iter().rfind(|piece| !piece.is_empty()).map(|piece| piece.end - 1);
        let receives = || Window::new(&buffers.sink, job.receive_layout);
        Ok(Self {
            driver: Driver { worker: handle, control: lane.control, sleeps: job.sleeps() },
            endpoint,
            key,
            _exposed: exposed,
            job,
            buffers,
            sends: if operation == Operation::Get { receives() } else { Window::new(&buffers.source, job.send_layout) },
            receives: receives(),
            sending: VecDeque::new(),
            posted: Vec::new(),
            oldest: 0,
            unexpected: job.unexpected,
            inbox,
            header: ucp_inbox::header(job),
            selector: if job.wildcard { Selector::masked(TAG, 0) } else { TAG.into() },
            size: job.size,
            window: job.window,
            mark: last_byte.filter(|_| ping_pong && !V),
            sent: 0,
        })
    }

    fn run(self, lane: &Lane<'_>) -> Result<Option<Reading>> {
        lane.run(self.buffers, Calls::<_, ANY, V>(self))
    }

    /// Waits until no receive is outstanding.
    #[inline(always)]
    fn finish_receives(&mut self) -> Result<()> {
        while let Some(request) = self.posted.pop() {
            let outcome = self.driver.wait(request)?;
            self.receives.finish::<V>(outcome, self.size)?;
        }
        self.oldest = 0;
        Ok(())
    }

    /// Posts the receive of iteration `n`, once the window has room.
    #[inline(always)]
    fn post_receive(&mut self, n: u64) -> Result<()> {
        let Self { driver, receives, posted, oldest, selector, .. } = self;
        let full = posted.len() == self.window;
        let Some(place) = posted.get_mut(*oldest).filter(|_| full) else {
            let request = driver.receive(*selector, receives.buffer::<V>(n)?, self.unexpected)?;
            posted.push(request);
            return Ok(());
        };
        let outcome = driver.wait_for(place)?;
        let buffer = if V {
            receives.finish::<V>(outcome, self.size)?;
            receives.buffer::<V>(n)?
        } else {
            outcome.into_result()?.buffer
        };
        // It is spent, so there is nothing to drop.
        std::mem::forget(std::mem::replace(place, driver.receive(*selector, buffer, self.unexpected)?));
        *oldest = if *oldest + 1 < self.window { *oldest + 1 } else { 0 };
        Ok(())
    }

    /// Takes the stream's bytes as they come, with no request.
    fn take_stream(&mut self, n: u64) -> Result<()> {
        let (mut taken, sink, endpoint, size) = (0, &self.buffers.sink, self.endpoint, self.size);
        while taken < size {
            let count = self.driver.wait_until(|worker| {
                let result = worker.try_stream_recv(endpoint, sink.view::<V>(n, size).part(taken, size));
                (!result.as_ref().is_err_and(ucp::Error::would_block)).then_some(result)
            })??;
            ensure!(count > 0, ucp::Error::from(ucp::ErrorKind::PeerClosed));
            taken += count;
        }
        Ok(())
    }

    /// Waits until the first `count` active messages have all their data.
    #[inline(always)]
    fn await_messages(&mut self, count: u64) -> Result<()> {
        let inbox = &*self.inbox;
        self.driver.wait_until(|worker| inbox.has(worker, count))?
    }
}

impl Link<'_, Worker, false> {
    fn run_plain(self, lane: &Lane<'_>) -> Result<Option<Reading>> {
        let buffers = self.buffers;
        macro_rules! run {
            ($($operation:ident)+) => {
                match lane.job.definition.operation {
                    $(Operation::$operation => lane.run(buffers, Calls::<_, { Operation::$operation as usize }, false>(self)),)+
                }
            };
        }
        run!(Am Tag TagSync Stream Put Get Add FetchAdd Swap CompareSwap)
    }
}

const ANY: usize = usize::MAX;

/// A link that repeats one operation, given as its discriminant, or [`ANY`] for the job's.
struct Calls<'a, W, const OPERATION: usize, const V: bool>(Link<'a, W, V>);

impl<W: Handle, const OPERATION: usize, const V: bool> Calls<'_, W, OPERATION, V> {
    #[inline(always)]
    fn operation(&self) -> Operation {
        Self::FIXED.unwrap_or(self.0.job.definition.operation)
    }

    /// Deals with the end of the operation of iteration `n`.
    #[inline(always)]
    fn finish_send(&mut self, outcome: Outcome, n: u64) -> Result<()> {
        let operation = self.operation();
        let link = &mut self.0;
        if !operation.is_atomic() {
            return link.sends.finish::<V>(outcome, link.size);
        }
        outcome.result?;
        if operation != Operation::Add {
            link.buffers.source.store::<V>(n, outcome.value)?;
        }
        Ok(())
    }

    /// Waits until at most `room` sends are outstanding.
    #[inline(always)]
    fn limit_sends(&mut self, room: usize) -> Result<()> {
        while self.0.sending.len() > room
            && let Some(request) = self.0.sending.pop_front()
        {
            let outcome = self.0.driver.wait(request)?;
            self.finish_send(outcome, self.0.sent - self.0.sending.len() as u64)?;
        }
        Ok(())
    }
}

impl<W: Handle, const OPERATION: usize, const V: bool> Traffic for Calls<'_, W, OPERATION, V> {
    const API: Api = Api::Ucp;
    const FIXED: Option<Operation> =
        if OPERATION == ANY { None } else { Some(Operation::ALL[OPERATION % Operation::ALL.len()]) };

    #[inline(always)]
    fn send(&mut self, n: u64) -> Result<()> {
        let operation = self.operation();
        self.limit_sends(self.0.window - 1)?;
        let Link { driver, endpoint, key, buffers, sends, sending, header, size, mark, sent, .. } = &mut self.0;
        let (endpoint, at) = (*endpoint, buffers.source.offset::<V>(n) as u64);
        if let (Operation::Put, Some(mark)) = (operation, *mark) {
            buffers.source.byte::<V>(n, mark)?.set(n as u8);
            buffers.source.gpu.iter().try_for_each(|gpu| buffers.source.copy_byte::<V>(gpu, n, mark, true))?;
        }
        let key = || key.as_ref().context("the peer gave no key");
        let atomic = |op| buffers.atomic::<V>(op, n, *size, 0);
        let mut worker = driver.worker.enter();
        let mut request = match operation {
            Operation::Am => worker.am_send(endpoint, ucp_inbox::ID, header, sends.buffer::<V>(n)?),
            Operation::Tag => worker.tag_send(endpoint, TAG, sends.buffer::<V>(n)?),
            Operation::TagSync => worker.tag_send_sync(endpoint, TAG, sends.buffer::<V>(n)?),
            Operation::Stream => worker.stream_send(endpoint, sends.buffer::<V>(n)?),
            Operation::Put => worker.put(endpoint, sends.buffer::<V>(n)?, key()?, at),
            Operation::Get => worker.get(endpoint, sends.buffer::<V>(n)?, key()?, at),
            Operation::Add => worker.atomic_post(endpoint, atomic(AtomicOp::Add), key()?, at),
            Operation::FetchAdd => worker.atomic_fetch(endpoint, atomic(AtomicOp::Add), key()?, at),
            Operation::Swap => worker.atomic_fetch(endpoint, atomic(AtomicOp::Swap), key()?, at),
            Operation::CompareSwap => worker.atomic_fetch(endpoint, atomic(AtomicOp::CompareSwap), key()?, at),
        };
        *sent = n;
        // With `-V` a request's place in the queue tells its iteration, so none may leave early.
        let outcome = if V { None } else { worker.test(&mut request) };
        drop(worker);
        match outcome {
            Some(outcome) => {
                // It is spent, and dropping it would cost a call.
                std::mem::forget(request);
                self.finish_send(outcome, n)
            }
            None => {
                sending.push_back(request);
                Ok(())
            }
        }
    }

    #[inline(always)]
    fn expect(&mut self, n: u64) -> Result<()> {
        let operation = self.operation();
        let link = &mut self.0;
        match operation {
            Operation::Tag | Operation::TagSync => link.post_receive(n),
            Operation::Stream if link.job.stream_mode == StreamMode::RecvData => link.take_stream(n),
            Operation::Stream => {
                let request =
                    link.driver.worker.enter().stream_recv_exact(link.endpoint, link.receives.buffer::<V>(n)?);
                let outcome = link.driver.wait(request)?;
                link.receives.finish::<V>(outcome, link.size)
            }
            // UCX's receiver counts all iterations off before its first progress call, so an unlimited run
            // never begins there. Only in that case do we differ.
            Operation::Am if link.job.limit == u64::MAX => link.await_messages(n.saturating_sub(link.window as u64)),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn receive(&mut self, n: u64) -> Result<()> {
        let operation = self.operation();
        let link = &mut self.0;
        match operation {
            Operation::Tag | Operation::TagSync => link.finish_receives(),
            Operation::Am => link.await_messages(n),
            Operation::Put => {
                let (byte, mut wait) = (link.buffers.sink.byte::<V>(n, link.size - 1)?, Wait::new(link.driver.control));
                while !byte.shows::<V>(n) {
                    if !link.job.passive {
                        link.driver.progress()?;
                    }
                    let sink = &link.buffers.sink;
                    sink.gpu.iter().try_for_each(|gpu| sink.copy_byte::<V>(gpu, n, link.size - 1, false))?;
                    wait.turn()?;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn acknowledge(&mut self, _: u64) -> Result<()> {
        let endpoint = self.0.endpoint;
        self.0.driver.complete(&|worker| worker.tag_send(endpoint, ACKNOWLEDGEMENT, ucp::Buffer::empty()))
    }

    fn await_acknowledgement(&mut self, _: u64) -> Result<()> {
        // A send that has failed is the reason why none would come.
        self.limit_sends(0)?;
        self.0.driver.complete(&|worker| worker.tag_recv(ACKNOWLEDGEMENT, ucp::Buffer::empty()))
    }

    fn flush(&mut self) -> Result<()> {
        self.limit_sends(0)?;
        self.0.driver.complete(&|worker| worker.flush_all())
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        self.0.driver.progress()
    }

    fn path(&mut self) -> String {
        let operation = self.operation();
        let Link { driver, endpoint, job, key, .. } = &mut self.0;
        let Ok(info) = driver.worker.enter().endpoint_info(*endpoint) else { return String::new() };
        if job.on_gpu.contains(&true) {
            let is_direct = driver.worker.enter().stats().gpu_direct.count > 0;
            return format!(
                "{}/{} {}",
                info.transport,
                info.devices.join(","),
                if is_direct { "gpu to gpu" } else { "gpu staged" }
            );
        }
        let memory = match (job.send_layout, job.heap) {
            (Layout::Iov, _) => Memory::Scattered,
            (_, true) => Memory::Ordinary,
            (_, false) => Memory::Allocated,
        };
        let means = match (operation, key) {
            (Operation::Am, _) => info.protocols.select(memory, job.size + job.header_size).name(),
            (Operation::Tag, _) => info.protocols.select(memory, job.size).name(),
            (Operation::TagSync, _) => "synchronous",
            (Operation::Stream, _) => "stream",
            (_, Some(key)) if key.is_mapped() => "mapped memory",
            _ => "messages",
        };
        format!("{}/{} {means}", info.transport, info.devices.join(","))
    }
}
