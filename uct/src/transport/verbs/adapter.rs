//! An open port, which the interfaces of a memory domain share so that one key serves them all.

use std::sync::{Arc, Mutex, OnceLock};

use ucs::{Interest, Result, Settings, error, lock};

use super::super::topology::TOO_SLOW;
use super::abi::{IBV_ATOMIC_GLOB, IBV_ATOMIC_HCA};
use super::buffers::Chunk;
use super::connector::Connector;
use super::ibv::{Context, Memory, Queues};
use super::library::{kernel_devices, kernel_ports};
use super::loopback::Loopback;
use super::port::{self, Path, Port};
use super::queue_pair::{INLINE, QueuePair, Remote};
use crate::{Access, Atomic, MemoryDomain};

/// With what the device's atomic operations are atomic.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Atomicity {
    /// It has none that we can use.
    None,
    /// With its own only.
    Device,
    /// With the processor's too.
    Global,
}

pub(super) struct Adapter {
    /// Its place among the domain's. Keys and routes name it so.
    pub index: u8,
    pub port: Port,
    pub context: Arc<Context>,
    pub inline: usize,
    pub atomicity: Atomicity,
    /// Zeros, which peers read to learn that their writes have landed.
    pub flush_target: Chunk,
    /// All memory, for our own requests, if the device pages on demand: as a source, and as a destination.
    pub on_demand: Option<[Arc<Memory>; 2]>,
    pub connector: Arc<Connector>,
    loopback: Mutex<Option<Loopback>>,
    settings: Settings,
}

/// A memory domain's ports.
#[derive(Default)]
pub(super) struct Adapters {
    /// Those of the devices that `UCX_NET_DEVICES` allows.
    ports: OnceLock<Vec<Port>>,
    /// Each with whether an interface has its links there. The others have only [rails](super::rails).
    opened: Mutex<Vec<(Arc<Adapter>, bool)>>,
}

/// Whether `UCX_NET_DEVICES` leaves out all of a device's ports. It is then opened only if it is asked for by name.
fn is_left_out(settings: &Settings, device: &str) -> bool {
    let ports = kernel_ports(device);
    !ports.is_empty() && !ports.iter().any(|port| settings.net_devices().allows(port))
}

impl Adapters {
    fn ports(&self, settings: &Settings) -> &[Port] {
        self.ports.get_or_init(|| port::discover(settings, |device| !is_left_out(settings, device)))
    }

    /// The usable ports, and all of those devices that are left out.
    pub fn names(&self, settings: &Settings) -> Vec<String> {
        let left_out = kernel_devices().into_iter().filter(|device| is_left_out(settings, device));
        let usable = self.ports(settings).iter().map(|port| port.name.clone());
        usable.chain(left_out.flat_map(|device| kernel_ports(&device))).collect()
    }

    /// Each with whether an interface has its links there.
    pub fn in_use(&self) -> Vec<(Arc<Adapter>, bool)> {
        lock(&self.opened).clone()
    }

    /// Opens up to `most` of the ports named: the fastest, and then those that can add to it.
    pub(super) fn open(&self, domain: &MemoryDomain, names: &[String], most: usize) -> Result<Vec<Arc<Adapter>>> {
        let settings = domain.settings();
        let is_named = |device: &str| names.iter().any(|name| name.split(':').next() == Some(device));
        let left_out = port::discover(settings, |device| is_named(device) && is_left_out(settings, device));
        let mut named =
            Vec::from_iter(self.ports(settings).iter().chain(&left_out).filter(|port| names.contains(&port.name)));
        named.sort_by(|one, other| other.gigabits.total_cmp(&one.gigabits));
        let (first, others) = named.split_first().ok_or_else(|| {
            error!(
                InvalidArgument,
                "a verbs interface needs a usable port, and was given {names:?}; see rucx-info --check"
            )
        })?;
        let first = self.open_port(domain, first, true)?;
        let fast = others.iter().filter(|port| port.gigabits * f64::from(TOO_SLOW) > first.port.gigabits);
        let further = fast.filter_map(|port| {
            self.open_port(domain, port, false)
                .inspect_err(|error| tracing::info!("{} is no rail: {error}", port.name))
                .ok()
        });
        Ok(std::iter::once(first.clone()).chain(further).take(most).collect())
    }

    fn open_port(&self, domain: &MemoryDomain, port: &Port, has_links: bool) -> Result<Arc<Adapter>> {
        let mut opened = lock(&self.opened);
        if let Some((adapter, had_links)) = opened.iter_mut().find(|(adapter, _)| adapter.port.name == port.name) {
            *had_links |= has_links;
            return Ok(adapter.clone());
        }
        let adapter = Arc::new(Adapter::open(domain, port, opened.len() as u8)?);
        opened.push((adapter.clone(), has_links));
        Ok(adapter)
    }
}

impl Adapter {
    fn open(domain: &MemoryDomain, port: &Port, index: u8) -> Result<Self> {
        let context = Context::open_all(|name| name == port.device).pop();
        let context = Arc::new(context.ok_or_else(|| error!(Unsupported, "{} has gone", port.device))?.1?);
        let (flush_target, _) = Chunk::new(&context, 1, Access::READ)?;

        // No attribute gives the inline size: the only way to learn it is to ask for a queue pair.
        let queues = Queues::new(&context, 1, 1)?;
        let granted = |&inline: &usize| QueuePair::new(&queues, port, 1, inline).is_ok();
        let inline = [INLINE, INLINE / 2, INLINE / 4].into_iter().find(granted).unwrap_or(0);

        let claimed = match context.limits.atomic_cap {
            IBV_ATOMIC_GLOB => Atomicity::Global,
            IBV_ATOMIC_HCA => Atomicity::Device,
            _ => Atomicity::None,
        };
        let loopback = (claimed != Atomicity::None).then(|| Loopback::new(&context, port)).and_then(|made| {
            made.inspect_err(|error| tracing::info!("the atomics of {} are not used: {error}", port.name)).ok()
        });

        let on_demand = domain.settings().on_demand_paging().then(|| Memory::on_demand(&context)).flatten();
        let report = |error: &_| tracing::info!("{} does not page on demand: {error}", port.name);
        let on_demand = on_demand.and_then(|made| made.inspect_err(report).ok());

        let device = context.clone();
        let read_events = move |_: &_, _| _ = device.events.read(&*device);
        domain.async_context().add_descriptor(context.clone(), Interest::Readable, read_events)?;
        Ok(Self {
            index,
            port: port.clone(),
            context,
            inline,
            atomicity: if loopback.is_some() { claimed } else { Atomicity::None },
            flush_target,
            on_demand,
            connector: Arc::default(),
            loopback: Mutex::new(loopback),
            settings: domain.settings().clone(),
        })
    }

    /// Fails if the port has gone down, or has changed its address.
    pub fn check_port(&self) -> Result<()> {
        let may_have_changed = self.context.events.read(&*self.context);
        if may_have_changed { self.port.check_unchanged(&self.context, &self.settings) } else { Ok(()) }
    }

    /// Refuses a peer that is known to be out of reach.
    pub fn check_reach(&self, peer: &Path) -> Result<()> {
        self.port.check_reach(peer).and_then(|()| self.connector.check(&peer.gid))
    }

    /// Takes a queue pair to RTS, and calls `report`: on RoCE later, from another thread. See [`QueuePair::connect`].
    pub fn connect(
        self: &Arc<Self>,
        pair: Arc<QueuePair>,
        to: Path,
        number: u32,
        first: [u32; 2],
        report: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let adapter = self.clone();
        // Nothing has been posted, so it is harmless that the queue pair may outlive its link.
        let connect = move || pair.connect(&adapter.port, &to, number, first);
        match self.check_reach(&to) {
            Ok(()) if to.is_roce() => self.connector.start(to.gid, connect, report),
            reach => report(reach.and_then(move |()| connect())),
        }
    }

    /// Has the device apply a 64-bit operation to a word of our own, and gives the previous value.
    pub fn apply(&self, atomic: Atomic, word: Remote) -> Result<u64> {
        let mut kept = lock(&self.loopback);
        // One that has failed is not put back.
        let mut loopback = kept.take().map_or_else(|| Loopback::new(&self.context, &self.port), Ok)?;
        loopback.apply(atomic, word).inspect(|_| *kept = Some(loopback))
    }
}
