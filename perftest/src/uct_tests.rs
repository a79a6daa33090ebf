//! The tests of the transport layer.

use anyhow::{Context, Result, ensure};
use ucs::Settings;
use uct::{
    Access, Address, AtomicOp, Endpoint, Event, Interface, MemoryDomain, RemoteKey, Reply, Span, Status, Token, View,
    ViewMut,
};

use crate::buffers::{Buffers, Byte};
use crate::catalog::{Api, Operation, Pattern};
use crate::control::Control;
use crate::meter::Reading;
use crate::params::{Job, Layout};
use crate::rounds::{Lane, Role, Traffic, Wait};

const DATA: u8 = 1;
const ACKNOWLEDGEMENT: u8 = 2;
/// As in UCX, a sender makes a progress call after this many operations that ended at once.
const SENDS_PER_PROGRESS: u64 = 16;
/// Iterations, which name their operations, begin at 1.
const FLUSH: Token = Token(0);

/// Connects to the peer, and runs this side of the test.
pub fn run(settings: Settings, lane: &Lane<'_>) -> Result<Option<Reading>> {
    let job = lane.job;
    let (transport, device) = job.transport.as_ref().zip(job.device.as_ref()).context("-x and -d are missing")?;
    let domain = MemoryDomain::new(settings)?;
    let mut interface = Interface::builder(&domain, transport.parse()?).device(device).open()?;
    let allocate =
        |len| if job.heap { domain.register(vec![0; len], Access::all()) } else { domain.allocate(len, Access::all()) };
    let buffers = Buffers::new(allocate, job, lane.role)?;
    let address = Address::from_bytes(&lane.exchange(interface.address().to_bytes())?)?;
    let endpoint = match lane.role {
        Role::Server => accept(&mut interface, lane.control)?,
        _ => interface.connect(&address, &[])?,
    };
    let key = lane.exchange(buffers.target().region.pack_key())?;
    let key = interface.unpack_key(endpoint, &key)?;
    // This waits for a mapping that is on its way.
    _ = key.view();
    check_limits(job, &interface, &key)?;

    let spanned = if job.definition.operation == Operation::Get { &buffers.sink } else { &buffers.source };
    let link = Link {
        spans: spanned.spans(job.size)?,
        interface,
        endpoint,
        key,
        buffers: &buffers,
        control: lane.control,
        size: job.size,
        window: job.window,
        flow_window: job.flow_window,
        ping_pong: job.definition.pattern == Pattern::PingPong,
        passive: job.passive,
        layout: job.send_layout,
        header: vec![0; job.header_size],
        source: buffers.source.view::<false>(0, job.size).into_view(),
        payload: buffers.source.view::<false>(0, job.size).into_view().part(8, job.size),
        marks: (job.definition.operation == Operation::Put
            && job.definition.pattern == Pattern::PingPong
            && !job.validate)
            .then(|| {
                anyhow::Ok([
                    buffers.source.byte::<false>(0, job.size - 1)?,
                    buffers.sink.byte::<false>(0, job.size - 1)?,
                ])
            })
            .transpose()?,
        tally: Tally { outstanding: 0, received: 0, acknowledged: 0, failure: None, buffers: &buffers, size: job.size },
        told: 0,
    };
    if job.validate { link.run::<true>(lane) } else { link.run::<false>(lane) }
}

fn accept(interface: &mut Interface, control: &Control) -> Result<Endpoint> {
    let (mut accepted, mut wait) = (None, Wait::new(control));
    loop {
        interface.progress(|_, event| {
            if let Event::Accepted { endpoint, .. } = event {
                accepted = Some(endpoint);
            }
        });
        match accepted {
            Some(endpoint) => return Ok(endpoint),
            None => wait.turn()?,
        }
    }
}

fn check_limits(job: &Job, interface: &Interface, key: &RemoteKey) -> Result<()> {
    let attributes = interface.attributes();
    let transport = attributes.transport;
    ensure!(!job.passive || key.is_mapped(), "-o needs memory that the peer maps: shm or self, without --heap");
    let limits = match job.definition.operation {
        Operation::Am => attributes.am,
        _ if key.is_mapped() => return Ok(()),
        _ => attributes.rma,
    };
    let (name, limit) = match job.send_layout {
        Layout::Bcopy => ("bcopy", limits.bcopy),
        Layout::Zcopy => ("zcopy", limits.zcopy),
        _ => ("short", limits.short),
    };
    ensure!(job.size <= limit, "-s {}: -D {name} carries at most {limit} bytes on {transport}", job.size);
    Ok(())
}

/// The calls that a test can repeat, as values of a const parameter.
mod call {
    pub const AM_SHORT: u8 = 0;
    pub const AM_GATHER: u8 = 1;
    pub const AM_BCOPY: u8 = 2;
    pub const AM_ZCOPY: u8 = 3;
    pub const PUT_SHORT: u8 = 4;
    pub const PUT_BCOPY: u8 = 5;
    pub const PUT_ZCOPY: u8 = 6;
    pub const GET_SHORT: u8 = 7;
    pub const GET_BCOPY: u8 = 8;
    pub const GET_ZCOPY: u8 = 9;
    pub const ADD: u8 = 10;
    pub const FETCH_ADD: u8 = 11;
    pub const SWAP: u8 = 12;
    pub const COMPARE_SWAP: u8 = 13;
}

struct Link<'a> {
    interface: Interface,
    endpoint: Endpoint,
    key: RemoteKey,
    buffers: &'a Buffers<'a>,
    /// The local side of zero-copy operations, by slot.
    spans: Vec<Span>,
    control: &'a Control,
    size: usize,
    window: usize,
    flow_window: u64,
    ping_pong: bool,
    passive: bool,
    layout: Layout,
    header: Vec<u8>,
    /// Without `-V`: the bytes of every iteration, those after a short header, and in a ping-pong of puts the byte that is set and the one polled.
    source: View<'a>,
    payload: View<'a>,
    marks: Option<[Byte<'a>; 2]>,
    tally: Tally<'a>,
    /// The last message that we acknowledged.
    told: u64,
}

/// What progress has found.
struct Tally<'a> {
    outstanding: usize,
    /// The last message that came, and the last that the peer acknowledged.
    received: u64,
    acknowledged: u64,
    failure: Option<anyhow::Error>,
    buffers: &'a Buffers<'a>,
    size: usize,
}

impl Tally<'_> {
    #[inline(never)]
    fn on_message<const V: bool>(&mut self, id: u8, bytes: &[u8]) {
        if id != DATA {
            self.acknowledged = bytes.try_into().map_or(0, u64::from_le_bytes);
            return;
        }
        self.received += 1;
        self.buffers.sink.view::<V>(self.received, self.size).copy_from(bytes.into());
        if bytes.len() != self.size {
            self.failure = Some(anyhow::anyhow!("validation failed: a message has {} bytes", bytes.len()));
        }
    }

    #[inline(never)]
    fn on_event<const V: bool>(&mut self, event: Event<'_>) {
        let result = match event {
            Event::Completed { token: Token(n), result: Ok(reply) } => {
                self.outstanding -= 1;
                match reply {
                    Reply::Data(bytes) => {
                        self.buffers.sink.view::<V>(n, self.size).copy_from(bytes.into());
                        Ok(())
                    }
                    Reply::Value(value) => self.buffers.source.store::<V>(n, value),
                    _ => Ok(()),
                }
            }
            Event::Completed { result: Err(error), .. } | Event::Ended { error, .. } => Err(error),
            _ => Ok(()),
        };
        if let Err(error) = result {
            self.failure = Some(error.into());
        }
    }
}

impl<'a> Link<'a> {
    fn run<const V: bool>(self, lane: &Lane<'_>) -> Result<Option<Reading>> {
        let buffers = self.buffers;
        macro_rules! run {
            ($call:ident) => {
                lane.run(buffers, Calls::<{ call::$call }, V>(self))
            };
        }
        match (lane.job.definition.operation, self.layout) {
            (Operation::Am, Layout::Shortiov) => run!(AM_GATHER),
            (Operation::Am, Layout::Bcopy) => run!(AM_BCOPY),
            (Operation::Am, Layout::Zcopy) => run!(AM_ZCOPY),
            (Operation::Am, _) => run!(AM_SHORT),
            (Operation::Put, Layout::Bcopy) => run!(PUT_BCOPY),
            (Operation::Put, Layout::Zcopy) => run!(PUT_ZCOPY),
            (Operation::Put, _) => run!(PUT_SHORT),
            (Operation::Get, Layout::Bcopy) => run!(GET_BCOPY),
            (Operation::Get, Layout::Zcopy) => run!(GET_ZCOPY),
            (Operation::Get, _) => run!(GET_SHORT),
            (Operation::Add, _) => run!(ADD),
            (Operation::FetchAdd, _) => run!(FETCH_ADD),
            (Operation::Swap, _) => run!(SWAP),
            (Operation::CompareSwap, _) => run!(COMPARE_SWAP),
            (Operation::Tag | Operation::TagSync | Operation::Stream, _) => unreachable!("only UCP has them"),
        }
    }

    #[inline(always)]
    fn progress<const V: bool>(&mut self) -> Result<()> {
        let tally = &mut self.tally;
        let count = self.interface.progress(
            #[inline(always)]
            move |_, event| match event {
                Event::Message { id: DATA, bytes, .. } if !V => {
                    tally.received += 1;
                    // UCX's handler reads the first byte.
                    std::hint::black_box(bytes.first().map_or(0, |&byte| byte));
                }
                Event::Message { id, bytes, .. } => tally.on_message::<V>(id, bytes),
                event => tally.on_event::<V>(event),
            },
        );
        if count == 0 || self.tally.failure.is_none() { Ok(()) } else { self.tally.failure.take().map_or(Ok(()), Err) }
    }

    #[inline(always)]
    fn wait_until<const V: bool>(&mut self, done: impl Fn(&Self) -> bool) -> Result<()> {
        if done(self) {
            return Ok(());
        }
        let mut wait = Wait::new(self.control);
        while !done(self) {
            self.progress::<V>()?;
            wait.turn()?;
        }
        Ok(())
    }

    /// Makes a call until there is room for it, and tells whether it ended at once.
    #[inline(always)]
    fn insist<const V: bool>(&mut self, mut call: impl FnMut(&mut Self) -> uct::Result<Status>) -> Result<bool> {
        let mut wait = None;
        loop {
            match call(self) {
                Ok(Status::Done(())) => return Ok(true),
                Ok(Status::InProgress) => {
                    self.tally.outstanding += 1;
                    return Ok(false);
                }
                Err(error) if error.would_block() => self.await_room::<V>(&mut wait)?,
                Err(error) => return Err(error.into()),
            }
        }
    }

    #[cold]
    fn await_room<const V: bool>(&mut self, wait: &mut Option<Wait<'a>>) -> Result<()> {
        self.progress::<V>()?;
        wait.get_or_insert(Wait::new(self.control)).turn()
    }

    #[inline(never)]
    fn acknowledge<const V: bool>(&mut self, n: u64) -> Result<()> {
        self.told = n;
        self.insist::<V>(|link| link.interface.am_short(link.endpoint, ACKNOWLEDGEMENT, link.told, &[], None)).map(drop)
    }

    /// Keeps the calls of validating runs out of line, where they are compiled once.
    #[inline(never)]
    fn validating_call<const CALL: u8>(&mut self, n: u64) -> uct::Result<Status> {
        self.call::<CALL, true>(n)
    }

    #[inline(always)]
    fn call<const CALL: u8, const V: bool>(&mut self, n: u64) -> uct::Result<Status> {
        let Self { interface, endpoint, key, buffers, size, source, payload, .. } = self;
        let (endpoint, size, token) = (*endpoint, *size, Token(n));
        let source = if V { buffers.source.view::<V>(n, size).into_view() } else { *source };
        let at = buffers.source.offset::<V>(n) as u64;
        let sink = || buffers.sink.view::<V>(n, size);
        let copy = |mut to: ViewMut<'_>| {
            to.copy_from(source);
            Ok(())
        };
        match CALL {
            call::AM_SHORT => {
                let mut header = n.to_le_bytes();
                if V {
                    copy((&mut header).into())?;
                }
                let payload = if V { source.part(8, size) } else { *payload };
                interface.am_short(endpoint, DATA, u64::from_le_bytes(header), payload, None)
            }
            call::AM_GATHER => {
                let gather = |to: &mut [u8]| {
                    buffers.source.gather::<V>(n, to.into());
                    Ok(())
                };
                interface.am_bcopy(endpoint, DATA, size, gather, None)
            }
            call::AM_BCOPY => interface.am_bcopy(endpoint, DATA, size, |to| copy(to.into()), None),
            call::AM_ZCOPY => {
                if V {
                    copy((&mut self.header).into())?;
                }
                interface.am_zcopy(endpoint, DATA, &self.header, source.part(self.header.len(), size), Some(token))
            }
            call::PUT_SHORT => interface.put_short(endpoint, source, key, at, None),
            call::PUT_BCOPY => interface.put_bcopy(endpoint, size, copy, key, at, None),
            call::PUT_ZCOPY => interface.put_zcopy(endpoint, &self.spans[buffers.source.slot::<V>(n)], key, at, token),
            call::GET_SHORT => interface.get_short(endpoint, sink(), key, at, token),
            call::GET_BCOPY => interface.get_bcopy(endpoint, size, |from| _ = sink().copy_from(from), key, at, token),
            call::GET_ZCOPY => interface.get_zcopy(endpoint, &self.spans[buffers.sink.slot::<V>(n)], key, at, token),
            call::ADD => {
                let add = buffers.atomic::<V>(AtomicOp::Add, n, size, self.ping_pong.into());
                interface.atomic_post(endpoint, add, key, at, None)
            }
            _ => {
                let op = match CALL {
                    call::FETCH_ADD => AtomicOp::Add,
                    call::SWAP => AtomicOp::Swap,
                    _ => AtomicOp::CompareSwap,
                };
                match interface.atomic_fetch(endpoint, buffers.atomic::<V>(op, n, size, 0), key, at, token)? {
                    Status::Done(value) => buffers.source.store::<V>(n, value).map(Status::Done),
                    Status::InProgress => Ok(Status::InProgress),
                }
            }
        }
    }
}

/// A link that repeats one call. `V` is whether it validates.
struct Calls<'a, const CALL: u8, const V: bool>(Link<'a>);

impl<const CALL: u8, const V: bool> Calls<'_, CALL, V> {
    const OPERATION: Operation = match CALL {
        call::AM_SHORT..=call::AM_ZCOPY => Operation::Am,
        call::PUT_SHORT..=call::PUT_ZCOPY => Operation::Put,
        call::GET_SHORT..=call::GET_ZCOPY => Operation::Get,
        call::ADD => Operation::Add,
        call::FETCH_ADD => Operation::FetchAdd,
        call::SWAP => Operation::Swap,
        _ => Operation::CompareSwap,
    };
}

impl<const CALL: u8, const V: bool> Traffic for Calls<'_, CALL, V> {
    const API: Api = Api::Uct;
    const FIXED: Option<Operation> = Some(Self::OPERATION);

    #[inline(always)]
    fn send(&mut self, n: u64) -> Result<()> {
        let link = &mut self.0;
        match Self::OPERATION {
            Operation::Am if !link.ping_pong => {
                link.wait_until::<V>(|link| n <= link.tally.acknowledged + link.flow_window)?
            }
            Operation::Put => link.marks.into_iter().for_each(|[sent, _]| sent.set(n as u8)),
            _ => {}
        }
        if !matches!(CALL, call::AM_SHORT..=call::AM_BCOPY | call::PUT_SHORT | call::PUT_BCOPY | call::ADD) {
            link.wait_until::<V>(|link| link.tally.outstanding < link.window)?;
        }
        let done = link.insist::<V>(
            #[inline(always)]
            |link| if V { link.validating_call::<CALL>(n) } else { link.call::<CALL, false>(n) },
        )?;
        if !done || n.is_multiple_of(SENDS_PER_PROGRESS) { link.progress::<V>() } else { Ok(()) }
    }

    #[inline(always)]
    fn expect(&mut self, n: u64) -> Result<()> {
        let link = &mut self.0;
        if Self::OPERATION == Operation::Am && !link.ping_pong {
            link.wait_until::<V>(|link| link.tally.received >= n)?;
            if n > link.told + link.flow_window / 2 {
                link.acknowledge::<V>(n)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn receive(&mut self, n: u64) -> Result<()> {
        let link = &mut self.0;
        if Self::OPERATION == Operation::Am {
            return link.wait_until::<V>(|link| link.tally.received >= n);
        }
        let byte = match link.marks {
            Some([_, polled]) => polled,
            None => link.buffers.sink.byte::<V>(n, if CALL == call::ADD { 0 } else { link.size - 1 })?,
        };
        let mut wait = Wait::new(link.control);
        loop {
            if !link.passive {
                link.progress::<V>()?;
            }
            if byte.shows::<V>(n) {
                return Ok(());
            }
            wait.turn()?;
        }
    }

    fn acknowledge(&mut self, n: u64) -> Result<()> {
        if self.0.told < n { self.0.acknowledge::<V>(n) } else { Ok(()) }
    }

    fn await_acknowledgement(&mut self, n: u64) -> Result<()> {
        self.0.wait_until::<V>(|link| link.tally.acknowledged >= n)
    }

    fn flush(&mut self) -> Result<()> {
        self.0.insist::<V>(|link| link.interface.flush(link.endpoint, FLUSH))?;
        self.0.wait_until::<V>(|link| link.tally.outstanding == 0)
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        self.0.progress::<V>()
    }

    fn path(&mut self) -> String {
        let attributes = self.0.interface.attributes();
        let mapped = Self::OPERATION.is_one_sided() && self.0.key.is_mapped();
        let means = if mapped { "mapped memory" } else { "messages" };
        format!("{}/{} {means}", attributes.transport, attributes.devices.join(","))
    }
}
