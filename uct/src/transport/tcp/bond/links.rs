//! The bonds of one interface, by the numbers of their links.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use ucs::{Error, Result};

use super::super::frame::{HURRY, PADDING};
use super::super::plan;
use super::super::read_queue::Turn;
use super::super::receive::Received;
use super::super::send::{Flushed, Resources};
use super::super::socket;
use super::devices::{DeviceEvent, OpenDevices, Ports};
use super::link::Link;
use super::path::Devices;
use super::rails::{Condition, Medium};
use super::record::{Header, PORT_ADDRESS, ROUTES, TCP_ROUTE};
use super::shared::{Handle, Pair};
use super::splice::Splicer;
use crate::address::Identity;
use crate::transport::{Notices, Payload};
use crate::{Address, MemoryDomain, Rail, RailState, Status, Token, Transport, fields, limits};

pub(in crate::transport::tcp) struct Bonds {
    links: Vec<Option<Link>>,
    /// The numbers of accepted bonds that may get paths on devices, by key.
    keys: HashMap<Vec<u8>, u32>,
    /// Opened for the first bond that could use them.
    ports: Option<Ports>,
    open_devices: OpenDevices,
    pair: Pair,
    splicer: Arc<Splicer>,
}

fn key_of(bond: &Handle) -> Vec<u8> {
    bond.terms().key.map(u64::to_le_bytes).concat()
}

fn senders(ports: &mut Option<Ports>) -> Devices<'_, 'static> {
    ports.as_mut().map(|ports| ports as _)
}

impl Bonds {
    pub fn new(open_devices: OpenDevices, pair: Pair) -> Self {
        Self { links: Vec::new(), keys: HashMap::new(), ports: None, open_devices, pair, splicer: Arc::default() }
    }

    fn get(&mut self, number: u32) -> Option<&mut Link> {
        self.links.get_mut(number as usize)?.as_mut()
    }

    #[inline]
    pub fn contains(&self, number: u32) -> bool {
        self.links.get(number as usize).is_some_and(Option::is_some)
    }

    pub fn numbers(&self) -> impl Iterator<Item = u32> {
        (0..self.links.len() as u32).filter(|&number| self.contains(number))
    }

    /// Opens the RDMA ports, unless that has been done, and tells whether there are any. `watch` gets their descriptors.
    pub fn open_ports(&mut self, domain: &MemoryDomain, identity: Identity, watch: impl FnMut(BorrowedFd<'_>)) -> bool {
        if self.ports.is_none() {
            self.ports = Ports::open(self.open_devices, domain, identity).ok();
            self.ports.iter().flat_map(Ports::descriptors).for_each(watch);
        }
        self.ports.as_ref().is_some_and(|ports| ports.count() > 0)
    }

    /// Whether the ports need each round.
    #[inline]
    pub fn uses_ports(&self) -> bool {
        self.ports.as_ref().is_some_and(|ports| ports.has_links() || !self.keys.is_empty())
    }

    /// Takes up a bond. `notify` asks for a call of [`review`](Self::review), and one is due now. The peer is sent our
    /// packed `route`, if it does not have it.
    pub fn insert(
        &mut self,
        number: u32,
        bond: Handle,
        route: Option<Vec<u8>>,
        notify: impl Fn() + Send + Sync + 'static,
    ) {
        let mut routes = Vec::new();
        route.iter().for_each(|route| fields::push(&mut routes, TCP_ROUTE, route));
        if let Some(ports) = self.ports.as_ref().filter(|ports| ports.count() > 0 && bond.wants_devices()) {
            ports.push_addresses(&mut routes, PORT_ADDRESS);
            self.keys.insert(key_of(&bond), number);
        }
        if !routes.is_empty() {
            _ = bond
                .with(|state| state.append(ROUTES, &[], Payload::Bytes((&routes).into())).map(|_| state.pump(None)));
        }
        bond.with(|state| state.set_splicer(self.splicer.clone()));
        notify();
        bond.set_owner(notify, self.pair.clone());
        if !bond.is_caller() {
            bond.start();
        }
        self.links.resize_with(self.links.len().max(number as usize + 1), || None);
        self.links[number as usize] = Some(Link::new(bond));
    }

    /// Catches up with what the async thread has done: gives new sockets to `watch`, and sees to the devices' paths.
    pub fn review(&mut self, number: u32, mut watch: impl FnMut(BorrowedFd<'_>) -> std::io::Result<()>) {
        let Some(link) = self.links.get_mut(number as usize).and_then(Option::as_mut) else { return };
        link.unblock();
        let (key, now) = (link.bond().terms().key, Instant::now());
        link.bond().with(|state| {
            let watched =
                state.sockets().filter_map(|socket| socket.take_unwatched()).try_for_each(|pipe| watch(pipe.as_fd()));
            watched.err().into_iter().for_each(|error| state.finish(Error::system("watching a socket", error)));
            let Some(ports) = &mut self.ports else { return };
            for (rail, medium) in state.take_due(false, now) {
                let Medium::Device(port, peers) = medium else { continue };
                let header = Header::new(0, state.rails()[rail].rank(), &(0..0), 0);
                match ports.connect(port, &peers, key, number, rail) {
                    Ok(link) => _ = ports.confirm(link, &header),
                    Err(error) => state.on_missed(rail, &error, false, now),
                }
            }
            for (link, rank) in state.doubted() {
                if ports.confirm(link, &Header::new(0, rank, &(0..0), 0)) {
                    state.on_confirmed(link);
                }
            }
        });
    }

    /// Makes a round of the ports, and gives `touched` each bond that has something new.
    pub fn poll_ports(&mut self, mut touched: impl FnMut(u32)) {
        let (Some(ports), links) = (&mut self.ports, &mut self.links) else { return };
        let on_event = |number: u32, path, event: DeviceEvent<'_>| {
            let Some(link) = &mut links[number as usize] else { return false };
            touched(number);
            let has_ended = matches!(event, DeviceEvent::Ended(..));
            link.bond().with(|state| {
                match event {
                    DeviceEvent::Record(header, slice) => state.on_record(path, header, slice),
                    DeviceEvent::Confirmed(true) => return state.add_device(path, Instant::now()),
                    DeviceEvent::Confirmed(false) => state.on_confirmed(path),
                    DeviceEvent::Ended(Some(rail), error) => state.on_missed(rail, &error, false, Instant::now()),
                    DeviceEvent::Ended(None, error) => state.lose_device(path, error),
                }
                !has_ended
            })
        };
        ports.poll(|key| self.keys.get(key).copied(), on_event);
    }

    pub fn arm_ports(&mut self) -> bool {
        self.ports.as_mut().is_none_or(Ports::arm)
    }

    /// `None` if there is no such bond.
    pub fn is_blocked(&mut self, number: u32) -> Option<bool> {
        self.get(number).map(|link| link.is_blocked())
    }

    pub fn unblock(&mut self, number: u32) {
        self.get(number).into_iter().for_each(Link::unblock);
    }

    pub fn is_established(&mut self, number: u32) -> bool {
        self.get(number).is_none_or(|link| link.bond().with(|state| state.is_established()))
    }

    pub fn fails_over(&mut self, number: u32) -> bool {
        self.get(number).is_some_and(|link| link.bond().terms().fails_over)
    }

    pub fn socket_addresses(&mut self, number: u32) -> Option<(SocketAddr, SocketAddr)> {
        self.get(number)?.bond().with(|state| socket::addresses(state.sockets().next()?.pipe()))
    }

    /// `None` if there is no such bond.
    #[inline]
    pub fn send(
        &mut self,
        number: u32,
        resources: &mut Resources,
        frame: (u8, &[u8], Payload<'_>),
        token: Option<Token>,
    ) -> Option<Result<Status>> {
        Some(self.links.get_mut(number as usize)?.as_mut()?.send(resources, senders(&mut self.ports), frame, token))
    }

    #[inline(never)]
    pub fn flush(&mut self, number: u32, resources: &mut Resources, notices: &mut Notices) -> Option<Flushed> {
        Some(self.links.get_mut(number as usize)?.as_mut()?.flush(resources, senders(&mut self.ports), notices))
    }

    pub fn drain(&mut self, number: u32, delivered: bool, token: Token) -> Status {
        self.get(number).map_or(Status::Done(()), |link| link.drain(delivered, token))
    }

    pub fn check_delivery(&mut self, number: u32, notices: &mut Notices) -> bool {
        self.get(number).is_none_or(|link| link.check_delivery(notices))
    }

    /// See [`Link::next`].
    #[inline]
    pub fn next(&mut self, number: u32, turn: &mut Turn, mut on_read: impl FnMut(bool)) -> Result<Received> {
        loop {
            let Some(link) = self.get(number) else { return Ok(Received::Drained) };
            match link.next(turn, &mut on_read) {
                // SAFETY: the link has just given the bytes, and is not asked for more meanwhile.
                Ok(Received::Frame(ROUTES, bytes)) => self.on_routes(number, unsafe { bytes.as_ref() }),
                // The peer of a plain bond sends these two.
                Ok(Received::Frame(PADDING, _)) => {}
                Ok(Received::Frame(HURRY, _)) => {
                    link.bond().with(|state| state.sockets().for_each(|socket| socket.hurry()))
                }
                other => return other,
            }
        }
    }

    #[cold]
    fn on_routes(&self, number: u32, bytes: &[u8]) {
        let Some(bond) = self.links[number as usize].as_ref().map(Link::bond) else { return };
        bond.plan_sockets(bytes);
        if !bond.is_caller() {
            return;
        }
        let addresses = fields::split(bytes).unwrap_or_default().into_iter().filter(|&(kind, _)| kind == PORT_ADDRESS);
        let peers: Vec<_> =
            addresses.filter_map(|(_, bytes)| Address::from_bytes(bytes).ok()).take(limits::RAILS).collect();
        let ports =
            self.ports.as_ref().filter(|_| bond.terms().has_devices && !peers.is_empty()).map_or(0, Ports::count);
        bond.with(|state| {
            state.plan(|rails| rails.add_ports(ports, &peers));
            state.note_news();
        });
    }

    fn remove(&mut self, number: u32) -> Option<Link> {
        let link = self.links.get_mut(number as usize)?.take()?;
        self.keys.retain(|_, owner| *owner != number);
        self.ports.iter_mut().for_each(|ports| ports.close_all_of(number));
        Some(link)
    }

    /// See [`Link::close`]. Gives what holds its last frame.
    pub fn close(
        &mut self,
        number: u32,
        notices: &mut Notices,
        on_written: impl FnOnce(Vec<Token>, Result<()>) + Send + 'static,
    ) -> Option<Box<dyn Send>> {
        Some(Box::new(self.remove(number)?.close(notices, on_written)))
    }

    /// See [`Link::abort`]. Gives what holds its last frame.
    pub fn abort(&mut self, number: u32, error: &Error, notices: &mut Notices) -> Option<Box<dyn Send>> {
        Some(Box::new(self.remove(number)?.abort(error, notices)))
    }

    /// A bond's rails, the best first.
    pub fn rails(&self, number: u32) -> Vec<Rail> {
        let Some(Some(link)) = self.links.get(number as usize) else { return Vec::new() };
        let mut rails: Vec<_> = link.bond().with(|state| {
            let describe = |(index, rail): (usize, &super::rails::Rail)| {
                let state = match rail.condition() {
                    Condition::Up(_) if !state.is_in_doubt(index) => RailState::Up,
                    Condition::Idle | Condition::Dialling(false) => RailState::Idle,
                    _ => RailState::Down,
                };
                (rail.rank(), rail.medium().clone(), state, rail.traffic())
            };
            state.rails().iter().enumerate().map(describe).collect()
        });
        rails.sort_by_key(|&(rank, ..)| rank);
        let name = |(_, medium, state, (sent, received))| {
            let (transport, device) = match medium {
                Medium::Sockets((local, _), _) => (Transport::Tcp, plan::device_with(local)),
                Medium::Device(port, _) => self.ports.as_ref()?.describe(port),
            };
            Some(Rail { transport, device, state, sent: Some(sent), received: Some(received) })
        };
        rails.into_iter().filter_map(name).collect()
    }
}
