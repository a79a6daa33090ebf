//! What transports exist, and what each can do at what cost.

use std::fmt;
use std::str::FromStr;

use ucs::{Error, Result, error};

use crate::limits;

/// A way to reach peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Transport {
    /// `self`: interfaces of this process.
    InProcess = 1,
    /// `shm`: processes of this user on this host, through shared memory.
    Shm = 2,
    /// `tcp`: anything that IPv4 or IPv6 reaches.
    Tcp = 3,
    /// `verbs`: InfiniBand and RoCE.
    Verbs = 4,
    /// `sim`: for tests. It reaches this process only, with seeded delays, refusals and tiny limits.
    Sim = 5,
}

impl Transport {
    /// Every transport that has a name, whether or not this build and machine have it.
    pub const ALL: &[Self] = &[Self::InProcess, Self::Shm, Self::Tcp, Self::Verbs, Self::Sim];

    /// The name in settings and on command lines.
    pub fn name(self) -> &'static str {
        match self {
            Self::InProcess => "self",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
            Self::Sim => "sim",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = Error;

    /// Takes UCX's names too, such as `posix`.
    fn from_str(name: &str) -> Result<Self> {
        let known = ucs::settings::transport_alias(name);
        Self::ALL.iter().copied().find(|transport| Some(transport.name()) == known).ok_or_else(|| {
            error!(InvalidArgument, "there is no transport {name:?}; the choices are self, shm (posix), tcp and verbs")
        })
    }
}

/// Something on which an interface can be opened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// Its transport.
    pub transport: Transport,
    /// `memory`, or a network device's name.
    pub name: String,
}

/// A pair of network devices, one of ours and one of the peer's, that can carry a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rail {
    /// Its transport.
    pub transport: Transport,
    /// Our device.
    pub device: String,
    /// Whether it is in use.
    pub state: RailState,
    /// The bytes that the connection has sent on it, headers and repeats included, if the transport counts them.
    pub sent: Option<u64>,
    /// The same for those received.
    pub received: Option<u64>,
}

/// Whether a [`Rail`] is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RailState {
    /// It has not been needed, or is being opened.
    Idle,
    /// It is connected.
    Up,
    /// It has failed, and is tried again from time to time.
    Down,
}

impl fmt::Display for Rail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}: {}", self.transport, self.device, format!("{:?}", self.state).to_lowercase())?;
        self.sent
            .zip(self.received)
            .map_or(Ok(()), |(sent, received)| write!(f, ", {sent} bytes sent, {received} received"))
    }
}

bitflags::bitflags! {
    /// What an interface can do.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Capabilities: u64 {
        /// Active messages, in all three forms.
        const AM = 1;
        /// Put, in all three forms.
        const PUT = 1 << 1;
        /// Get, in all three forms.
        const GET = 1 << 2;
        /// Every 32-bit atomic operation.
        const ATOMIC32 = 1 << 3;
        /// Every 64-bit atomic operation.
        const ATOMIC64 = 1 << 4;
        /// Allocated regions of peers are mapped, so operations on them need nothing of the target.
        const MAPPED = 1 << 5;
        /// A peer can copy a buffer out by itself, which UCP uses for long messages.
        const OFFERS = 1 << 6;
        /// Sends that carry a token may be held back and written together.
        const COALESCING = 1 << 7;
        /// The interface was opened for sleeping: see [`Interface::arm`](crate::Interface::arm).
        const WAKEUP = 1 << 8;
        /// Puts and gets are the device's RDMA writes and reads, which need nothing of the target.
        const DEVICE_RMA = 1 << 16;
        /// So are 64-bit add and compare-and-swap, on regions where that keeps them atomic with all others.
        const DEVICE_ATOMIC64 = 1 << 17;
    }
}

impl Capabilities {
    /// What every transport has, by itself or by messages.
    pub(crate) const BASIC: Self =
        Self::AM.union(Self::PUT).union(Self::GET).union(Self::ATOMIC32).union(Self::ATOMIC64);
}

/// The most bytes that one operation carries, in each form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Copied from the caller's bytes, by the cheapest path.
    pub short: usize,
    /// Packed by the caller into the transport's buffer.
    pub bcopy: usize,
    /// Taken from where the caller has it.
    pub zcopy: usize,
}

/// An estimate of time, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Cost {
    /// For each operation.
    pub fixed: f64,
    /// For each byte.
    pub per_byte: f64,
}

impl Cost {
    /// A cost of `fixed + per_byte * bytes`.
    pub const fn new(fixed: f64, per_byte: f64) -> Self {
        Self { fixed, per_byte }
    }

    /// The time for `bytes` bytes.
    pub fn of(self, bytes: usize) -> f64 {
        self.fixed + self.per_byte * bytes as f64
    }
}

/// An interface's capabilities, limits and costs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attributes {
    /// Its transport.
    pub transport: Transport,
    /// The devices that it uses.
    pub devices: Vec<String>,
    /// What it can do.
    pub capabilities: Capabilities,
    /// Active messages, header included.
    pub am: Limits,
    /// Puts and gets. They do not apply to a key that is [mapped](crate::RemoteKey::is_mapped).
    pub rma: Limits,
    /// Nanoseconds from sending a short message to its arrival.
    pub latency: f64,
    /// What one message costs each side.
    pub message: Cost,
    /// A peer's copying out of ordinary memory, where that can work.
    pub pull: Option<Cost>,
    /// The same for an allocated region.
    pub mapped: Option<Cost>,
    /// Registering ordinary memory on both sides and getting it by RDMA read.
    pub read: Option<Cost>,
}

/// What an interface has asked of its RDMA device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceCounters {
    /// SEND requests: messages, and grants of credit.
    pub sends: u64,
    /// RDMA writes.
    pub writes: u64,
    /// RDMA reads, those of flushes included.
    pub reads: u64,
    /// Fetch-and-add and compare-and-swap requests.
    pub atomics: u64,
    /// Requests whose bytes went inline.
    pub inline: u64,
    /// Requests that asked for a completion.
    pub signalled: u64,
    /// Calls that posted requests.
    pub doorbells: u64,
    /// Bytes of messages, puts and gets that the processor has had to copy: inline, or through a buffer of the transport.
    pub copied: u64,
    /// Registrations of memory with the device, by any interface or region of the domain.
    pub registrations: u64,
}

impl Attributes {
    /// The attributes of a transport that carries frames of up to `frame` bytes, and nothing else.
    pub(crate) fn of_messages(transport: Transport, short: usize, frame: usize, latency: f64, message: Cost) -> Self {
        let rma = frame - limits::RMA_OVERHEAD;
        Self {
            transport,
            devices: vec![Self::MEMORY.to_owned()],
            capabilities: Capabilities::BASIC,
            am: Limits { short, bcopy: frame, zcopy: frame },
            rma: Limits { short: rma, bcopy: rma, zcopy: isize::MAX as usize },
            latency,
            message,
            pull: None,
            mapped: None,
            read: None,
        }
    }

    /// The device of the transports that need none.
    pub(crate) const MEMORY: &str = "memory";
}
