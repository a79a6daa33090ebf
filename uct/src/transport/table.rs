//! The transports of this build, and their devices.

use ucs::{ErrorKind, Result, error};

use super::{ring, self_, shm, sim, tcp, verbs};
use crate::address::Identity;
use crate::attributes::{Attributes, Device, Transport};
use crate::memory::MemoryDomain;

/// Declares [`AnyDriver`], `dispatch!` and [`device_names`] from a row for each driver. The first token is a `$`, which
/// a macro cannot write by itself.
macro_rules! drivers {
    ($d:tt $(
        $(#[$condition:meta])? $variant:ident($driver:ty): $($transport:ident => ($open:expr, $names:expr)),+;
    )+) => {
        /// A closed set, so that the ring's send inlines into its caller.
        #[allow(clippy::large_enum_variant, reason = "the rings are the short path, and spare it a pointer")]
        #[repr(u8)]
        pub(crate) enum AnyDriver {
            $($(#[$condition])? $variant($driver),)+
        }

        /// Evaluates an expression with a name bound to the concrete driver.
        macro_rules! dispatch {
            ($d any:expr, $d name:ident => $d call:expr) => {
                match $d any {
                    $($(#[$condition])? $crate::transport::AnyDriver::$variant($d name) => $d call,)+
                }
            };
        }
        pub(crate) use dispatch;

        impl AnyDriver {
            pub fn open(
                domain: &MemoryDomain,
                identity: Identity,
                transport: Transport,
                devices: &[String],
            ) -> Result<Self> {
                $($(#[$condition])? {
                    $(if transport == Transport::$transport {
                        return $open(domain, identity, devices).map(|driver| Self::$variant(driver.into()));
                    })+
                })+
                Err(error!(Unsupported, "this build lacks the cargo feature {transport}"))
            }
        }

        /// The devices that a transport has on this machine.
        pub(crate) fn device_names(domain: &MemoryDomain, transport: Transport) -> Result<Vec<String>> {
            $($(#[$condition])? {
                $(if transport == Transport::$transport {
                    return $names(domain);
                })+
            })+
            Ok(Vec::new())
        }
    };
}

// A row: the driver's type, and for each of its transports the functions that open it and name its devices.
drivers! { $
    Rings(ring::Rings): InProcess => (self_::open, memory), Shm => (shm::open, memory);
    Tcp(Box<tcp::Tcp>): Tcp => (open_tcp, network);
    Sim(Box<sim::Sim>): Sim => (sim::Sim::open, memory);
    Verbs(Box<verbs::Verbs>): Verbs => (verbs::Verbs::open, verbs::device_names);
}

impl AnyDriver {
    /// Present if it connects by socket address. Listeners are TCP's, so the contract has no word of them.
    pub fn sockets(&mut self) -> Option<&mut dyn tcp::Sockets> {
        if let Self::Tcp(tcp) = self { Some(&mut **tcp) } else { None }
    }
}

/// TCP, whose links with failover also use the RDMA ports that the settings allow.
fn open_tcp(domain: &MemoryDomain, identity: Identity, devices: &[String]) -> Result<tcp::Tcp> {
    tcp::Tcp::open(domain, identity, devices, |domain, identity| {
        let ports =
            domain.devices().unwrap_or_default().into_iter().filter(|device| device.transport == Transport::Verbs);
        let open = |Device { name, .. }| {
            let opened = verbs::Verbs::open(domain, identity, std::slice::from_ref(&name));
            Some(Box::new(opened.inspect_err(|error| tracing::warn!("failover goes on without {name}: {error}")).ok()?)
                as _)
        };
        ports.filter_map(open).collect()
    })
}

/// The one device of a transport that needs none.
fn memory(_: &MemoryDomain) -> Result<Vec<String>> {
    Ok(vec![Attributes::MEMORY.to_owned()])
}

/// The devices that have IP addresses.
fn network(domain: &MemoryDomain) -> Result<Vec<String>> {
    tcp::device_names(domain.settings())
}

/// Whether `UCX_NET_DEVICES` allows a device.
pub(crate) fn is_allowed(domain: &MemoryDomain, device: &str) -> bool {
    device == Attributes::MEMORY || domain.settings().net_devices().allows(device)
}

impl MemoryDomain {
    /// The transports and devices that this machine has and the settings allow.
    /// It fails only if descriptors or memory are too few to list them.
    pub fn devices(&self) -> Result<Vec<Device>> {
        let chosen = self.settings().transports();
        let wanted = |transport: &&Transport| match transport {
            Transport::Sim => chosen.named().iter().any(|name| name == transport.name()),
            // Its side connections would take half of a range that has a port for each worker.
            Transport::Verbs if chosen.named().is_empty() && *self.settings().tcp_port_range().end() != 0 => false,
            _ => chosen.allows(transport.name()),
        };
        let mut devices = Vec::new();
        for &transport in Transport::ALL.iter().filter(wanted) {
            match device_names(self, transport) {
                Ok(names) => devices.extend(names.into_iter().map(|name| Device { transport, name })),
                Err(error) if error.kind() == ErrorKind::Exhausted => return Err(error),
                Err(error) => tracing::warn!("going on without {transport}: {error}"),
            }
        }
        devices.retain(|device| is_allowed(self, &device.name));
        Ok(devices)
    }
}
