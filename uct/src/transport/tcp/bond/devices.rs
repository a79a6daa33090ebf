//! An interface's RDMA ports, as paths of its bonds. Each record is one frame of a port's own driver.
//!
//! The callee sends the addresses of its ports in the stream, and the caller connects with the bond's key as its
//! introduction.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;

use ucs::{Error, Result, error, random};
use zerocopy::{FromBytes, IntoBytes};

use super::path::{DeviceLink, DeviceSender};
use super::record::{HEADER, Header};
use crate::address::Identity;
use crate::transport::{Driver, Frame, Notice, Notices, Payload};
use crate::{Address, Attributes, MemoryDomain, Status, Token, Transport, fields};

/// Opens a driver for each usable port, the best first.
pub(crate) type OpenDevices = fn(&MemoryDomain, Identity) -> Vec<Box<dyn Driver + Send>>;

struct Port {
    driver: Box<dyn Driver + Send>,
    attributes: Attributes,
}

/// What a link is for.
#[derive(Clone, Copy)]
struct Use {
    /// The number of its bond's link.
    owner: u32,
    /// The rail that it was dialled for, until the device has confirmed its first record.
    dialled: Option<usize>,
    is_being_confirmed: bool,
}

/// What a round of the ports brings for a bond.
pub(super) enum DeviceEvent<'a> {
    Record(&'a Header, &'a [u8]),
    /// With whether the link is new.
    Confirmed(bool),
    /// With its rail, if it never came up.
    Ended(Option<usize>, Error),
}

pub(super) struct Ports {
    ports: Vec<Port>,
    identity: Identity,
    uses: HashMap<DeviceLink, Use>,
}

impl Ports {
    pub fn open(open: OpenDevices, domain: &MemoryDomain, sibling: Identity) -> Result<Self> {
        // Its addresses go to a listener's clients, who must not learn the worker's token.
        let identity = Identity { id: random()?, token: random()?, ..sibling };
        let ports = open(domain, identity).into_iter().map(|driver| Port { attributes: driver.attributes(), driver });
        Ok(Self { ports: ports.collect(), identity, uses: HashMap::new() })
    }

    pub fn count(&self) -> usize {
        self.ports.len()
    }

    pub fn describe(&self, port: usize) -> (Transport, String) {
        (self.ports[port].attributes.transport, self.ports[port].attributes.devices.concat())
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.ports.iter().filter_map(|port| port.driver.descriptor())
    }

    /// Adds a field of this kind for each port's address.
    pub fn push_addresses(&self, out: &mut Vec<u8>, kind: u8) {
        for Port { driver, attributes } in &self.ports {
            fields::push(out, kind, &Address::new(self.identity, attributes.transport, driver.route()).to_bytes());
        }
    }

    /// Connects a port to the first of `peers` that it is not known to miss. [`DeviceEvent::Confirmed`] follows if it does
    /// reach it.
    pub fn connect(
        &mut self,
        port: usize,
        peers: &[Address],
        key: [u64; 2],
        owner: u32,
        rail: usize,
    ) -> Result<DeviceLink> {
        let Port { driver, attributes } = &mut self.ports[port];
        let mut result = Err(error!(Unreachable, "the peer has no port for it"));
        for (peer, route) in peers.iter().filter_map(|peer| Some((peer, peer.route(attributes.transport)?))) {
            result = result.or_else(|_| driver.connect(peer, route, key.map(u64::to_le_bytes).as_flattened()));
        }
        let link = DeviceLink { port, link: result? };
        self.uses.insert(link, Use { owner, dialled: Some(rail), is_being_confirmed: false });
        Ok(link)
    }

    /// Asks a device to confirm what a link was given, and `header` too if there is room. True if it does so at once.
    pub fn confirm(&mut self, link: DeviceLink, header: &Header) -> bool {
        if self.uses.get(&link).is_none_or(|usage| usage.is_being_confirmed) {
            return false;
        }
        self.send(link, header, &[]);
        let is_done = self.ports[link.port].driver.drain(link.link, true, Token(link.link.into())) == Status::Done(());
        self.uses.entry(link).and_modify(|usage| usage.is_being_confirmed = !is_done);
        is_done
    }

    fn close(&mut self, link: DeviceLink) {
        self.uses.remove(&link);
        self.ports[link.port].driver.close(link.link, false, &mut Notices::new());
    }

    pub fn close_all_of(&mut self, owner: u32) {
        let links: Vec<_> = self.uses.iter().filter(|(_, usage)| usage.owner == owner).map(|(&link, _)| link).collect();
        links.into_iter().for_each(|link| self.close(link));
    }

    pub fn has_links(&self) -> bool {
        !self.uses.is_empty()
    }

    pub fn arm(&mut self) -> bool {
        self.ports.iter_mut().all(|port| port.driver.arm())
    }

    /// Makes a round of each port. `owner_of` finds the bond that has a key, and `on_event` tells whether the bond keeps
    /// the link.
    pub fn poll(
        &mut self,
        owner_of: impl Fn(&[u8]) -> Option<u32>,
        mut on_event: impl FnMut(u32, DeviceLink, DeviceEvent<'_>) -> bool,
    ) {
        let notices = &mut Notices::new();
        for port in 0..self.ports.len() {
            self.ports[port].driver.poll(notices);
            self.take_notices(port, notices, &owner_of, &mut on_event);
            while let Some(Frame { link, bytes, .. }) = self.ports[port].driver.next_frame(notices) {
                let link = DeviceLink { port, link };
                // SAFETY: the driver keeps them until it is next asked for a frame.
                let record = Header::ref_from_prefix(unsafe { bytes.as_ref() });
                if let (Some(usage), Ok((header, slice))) = (self.uses.get_mut(&link), record) {
                    // The peer may use a new link before our own first record is confirmed.
                    if usage.dialled.take().is_some() {
                        on_event(usage.owner, link, DeviceEvent::Confirmed(true));
                    }
                    on_event(usage.owner, link, DeviceEvent::Record(header, slice));
                }
            }
            self.ports[port].driver.transmit(notices);
            self.take_notices(port, notices, &owner_of, &mut on_event);
        }
    }

    fn take_notices(
        &mut self,
        port: usize,
        notices: &mut Notices,
        owner_of: &impl Fn(&[u8]) -> Option<u32>,
        on_event: &mut impl FnMut(u32, DeviceLink, DeviceEvent<'_>) -> bool,
    ) {
        while let Some(notice) = notices.pop_front() {
            let (link, event) = match notice {
                Notice::Accepted { link, introduction, .. } => {
                    let link = DeviceLink { port, link };
                    let Some(owner) = owner_of(&introduction) else {
                        self.close(link);
                        continue;
                    };
                    self.uses.insert(link, Use { owner, dialled: None, is_being_confirmed: false });
                    (link, DeviceEvent::Confirmed(true))
                }
                Notice::Completed(token, Ok(())) => {
                    let link = DeviceLink { port, link: token.0 as u32 };
                    let Some(usage) = self.uses.get_mut(&link).filter(|usage| usage.is_being_confirmed) else {
                        continue;
                    };
                    usage.is_being_confirmed = false;
                    (link, DeviceEvent::Confirmed(usage.dialled.take().is_some()))
                }
                Notice::Ended(link, error) => {
                    let link = DeviceLink { port, link };
                    (link, DeviceEvent::Ended(self.uses.get(&link).and_then(|usage| usage.dialled), error))
                }
                _ => continue,
            };
            if self.uses.get(&link).is_some_and(|usage| !on_event(usage.owner, link, event)) {
                self.close(link);
            }
        }
    }
}

impl DeviceSender for Ports {
    fn longest_slice(&self, link: DeviceLink) -> usize {
        self.ports[link.port].attributes.am.bcopy - HEADER
    }

    fn send(&mut self, link: DeviceLink, header: &Header, slice: &[u8]) -> bool {
        self.ports[link.port].driver.send(link.link, 0, header.as_bytes(), Payload::Bytes(slice.into()), None).is_ok()
    }
}
