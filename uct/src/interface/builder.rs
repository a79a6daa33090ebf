//! Opening an interface.

use ucs::{Result, error};

use super::backend::Backend;
use super::operations::Operations;
use super::progress::Interface;
use crate::address::Identity;
use crate::attributes::{Capabilities, Transport};
use crate::memory::MemoryDomain;
use crate::sys;
use crate::transport::{self, AnyDriver, Driver, dispatch};

/// Opens an [`Interface`].
#[derive(Debug)]
pub struct InterfaceBuilder {
    domain: MemoryDomain,
    transport: Transport,
    devices: Option<Vec<String>>,
    sleeps: bool,
    sibling: Option<Identity>,
}

impl InterfaceBuilder {
    /// Uses this device; call it again for more. The default is all that `UCX_NET_DEVICES` allows.
    pub fn device(mut self, name: &str) -> Self {
        self.devices.get_or_insert_default().push(name.trim().to_owned());
        self
    }

    /// Uses no device, so that nothing listens. A TCP interface can still reach listeners and accept their callers.
    pub(crate) fn no_devices(mut self) -> Self {
        self.devices = Some(Vec::new());
        self
    }

    /// Allows sleeping. On shared memory that costs peers a memory fence for each message, so it is off by default.
    pub fn wakeup(mut self, enabled: bool) -> Self {
        self.sleeps = enabled;
        self
    }

    /// Shares the id, token and wake-up choice of another transport's interface, so that their addresses can be
    /// [merged](crate::Address::merge).
    pub fn sibling(mut self, other: &Interface) -> Self {
        self.sibling = Some(other.identity());
        self
    }

    /// Opens it.
    pub fn open(self) -> Result<Interface> {
        let Self { domain, transport, devices, sleeps, sibling } = self;
        let wants_none = devices.as_ref().is_some_and(Vec::is_empty);
        let present = if wants_none { Vec::new() } else { transport::device_names(&domain, transport)? };
        let devices = match devices {
            Some(devices) => match devices.iter().find(|name| !present.contains(name)) {
                Some(name) => {
                    return Err(error!(InvalidArgument, "{transport} has no device {name:?}; it has {present:?}"));
                }
                None => devices,
            },
            None => {
                Some(present.iter().filter(|name| transport::is_allowed(&domain, name)).cloned().collect::<Vec<_>>())
                    .filter(|allowed| !allowed.is_empty())
                    .ok_or_else(|| {
                        error!(Unsupported, "{transport} has no device that UCX_NET_DEVICES allows; it has {present:?}")
                    })?
            }
        };
        let identity = match sibling {
            Some(identity) if identity.domain == domain.id() => identity,
            Some(_) => return Err(error!(InvalidArgument, "siblings must share a memory domain")),
            None => {
                Identity { host: domain.host(), domain: domain.id(), id: sys::random()?, token: sys::random()?, sleeps }
            }
        };
        let driver = AnyDriver::open(&domain, identity, transport, &devices)?;
        let mut attributes = dispatch!(&driver, driver => driver.attributes());
        attributes.capabilities.set(Capabilities::WAKEUP, identity.sleeps);
        if !devices.is_empty() && !attributes.capabilities.contains(Capabilities::DEVICE_RMA) {
            domain.note_processor_access();
        }
        Ok(Interface::new(Operations::new(Backend::new(driver)?, attributes, identity, domain)))
    }
}

impl Interface {
    /// Begins to open an interface of `transport`.
    pub fn builder(domain: &MemoryDomain, transport: Transport) -> InterfaceBuilder {
        InterfaceBuilder { domain: domain.clone(), transport, devices: None, sleeps: false, sibling: None }
    }
}
