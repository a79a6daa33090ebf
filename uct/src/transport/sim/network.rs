//! The network of `sim` with failover: bonds over Unix sockets, which a seeded generator cuts.
//!
//! Any write may be a path's last, and any part of it may get through. The path is then reset, or goes silent. Any attempt
//! to connect may be lost too, on its way there or back.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, Shutdown, SocketType};
use ucs::{Error, Result, View, error, fork, lock};

use super::Random;
use crate::address::Identity;
use crate::transport::tcp::simulated::{Connected, Dialler, Entrance, Handle, Pairing, Pipe, Terms, Way, join};
use crate::{MemoryDomain, acceptor, sys};

const RAILS: u8 = 3;
/// One write in so many cuts its path. Each bond has one of these odds.
const ODDS: [u64; 4] = [12, 40, 150, 600];

fn interfaces<T>(action: impl FnOnce(&mut BTreeMap<[u64; 2], Entrance>) -> T) -> T {
    static INTERFACES: Mutex<BTreeMap<[u64; 2], Entrance>> = Mutex::new(BTreeMap::new());
    fork::excluded(|| action(&mut lock(&INTERFACES)))
}

/// An interface's place in the table.
pub(super) struct Listing([u64; 2]);

impl Listing {
    pub fn new(identity: &Identity, entrance: Entrance) -> Self {
        interfaces(|table| table.insert([identity.id, identity.token], entrance));
        Self([identity.id, identity.token])
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        interfaces(|table| table.remove(&self.0));
    }
}

struct Cable {
    sockets: [OwnedFd; 2],
    odds: u64,
    state: Mutex<CableState>,
}

struct CableState {
    random: Random,
    silent_since: Option<Instant>,
    /// By side: whether it has written bytes that were lost.
    has_lost: [bool; 2],
}

struct End(Arc<Cable>, usize);

impl AsFd for End {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.sockets[self.1].as_fd()
    }
}

impl Pipe for End {
    fn send(&self, parts: [View<'_>; 3]) -> io::Result<usize> {
        let (state, bytes) = (&mut *lock(&self.0.state), parts.map(View::to_vec).concat());
        let part = &bytes[..1 + state.random.below(bytes.len() as u64) as usize];
        if state.silent_since.is_none() {
            if !state.random.one_in(self.0.odds) {
                return sys::send(self, if state.random.one_in(4) { part } else { &bytes });
            }
            sys::send(self, part)?;
            if state.random.one_in(2) {
                _ = net::shutdown(self, Shutdown::Both);
            } else {
                state.silent_since = Some(Instant::now());
            }
        }
        state.has_lost[self.1] = true;
        Ok(bytes.len())
    }

    fn silence(&self) -> Duration {
        let state = lock(&self.0.state);
        state.silent_since.filter(|_| state.has_lost[self.1]).map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn is_delivered(&self) -> bool {
        !lock(&self.0.state).has_lost[self.1]
    }

    fn close(&self, _orderly: bool) {
        if lock(&self.0.state).silent_since.is_none() {
            _ = net::shutdown(self, Shutdown::Both);
        }
    }
}

struct SimDialler {
    domain: MemoryDomain,
    own: Identity,
    peer: Identity,
    introduction: Vec<u8>,
    terms: Terms,
    odds: u64,
    random: Mutex<Random>,
}

/// The address of a side on a rail. No packet is ever sent to it.
fn address(rail: u8, side: u8) -> IpAddr {
    [127, 0, rail, 1 + side].into()
}

fn way(rail: u8) -> Way {
    SocketAddr::new(address(rail, 1), rail.into()).into()
}

/// Begins a bond to an interface of this process.
pub(super) fn call(
    domain: &MemoryDomain,
    [own, peer]: [Identity; 2],
    introduction: &[u8],
    mut random: Random,
) -> Result<Handle> {
    if !interfaces(|table| table.contains_key(&[peer.id, peer.token])) {
        return Err(error!(Unreachable, "no interface of this process has that address"));
    }
    let (terms, odds) = (Terms::propose(domain.settings(), true, false)?.simulated(), ODDS[random.below(4) as usize]);
    let rails = (0..1 + random.below(RAILS.into()) as u8).map(|rail| Pairing {
        local: address(rail, 0),
        way: way(rail),
        stripes: rail < 2,
    });
    let (introduction, random) = (introduction.to_vec(), Mutex::new(random));
    let dialler = SimDialler { domain: domain.clone(), own, peer, introduction, terms, odds, random };
    Ok(Handle::call(domain.async_context(), terms, rails.collect(), Box::new(dialler)))
}

impl SimDialler {
    /// Gives `None` if the attempt is lost.
    fn connect(&self, rail: u8, is_first: bool) -> Result<Option<Connected>> {
        let mut random = lock(&self.random).split();
        // A first connection takes no time here, so that a peer's end cannot come between.
        let [is_lost_there, is_lost_back] = [(); 2].map(|()| !is_first && random.one_in(8));
        if is_lost_there {
            return Ok(None);
        }
        let pair = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, acceptor::FLAGS, None);
        let sockets = pair.map_err(|error| Error::system("making a connection", error))?.into();
        let state =
            Mutex::new(CableState { random, silent_since: is_lost_back.then(Instant::now), has_lost: [false; 2] });
        let cable = Arc::new(Cable { sockets, odds: self.odds, state });
        let (far, ends) = (Arc::new(End(cable.clone(), 1)), (address(rail, 1), address(rail, 0)));
        let entrance = interfaces(|table| table.get(&[self.peer.id, self.peer.token]).cloned()).filter(|_| is_first);
        match entrance {
            Some(entrance) => {
                let bond = Handle::answer(self.domain.async_context(), self.terms, far, ends);
                bond.into_iter()
                    .for_each(|bond| entrance.admit(bond, self.own.id, self.own.domain, self.introduction.clone()));
            }
            None if join(self.terms.opening().key, far, ends) => {}
            None => return Err(error!(Unreachable, "the peer does not know the bond")),
        }
        Ok((!is_lost_back).then(|| (Arc::new(End(cable, 0)) as _, (ends.1, ends.0), way(rail), true)))
    }
}

impl Dialler for SimDialler {
    fn dial(&self, ways: Option<Vec<Way>>, patience: Duration, report: Box<dyn FnOnce(Result<Connected>) + Send>) {
        let rail = ways.as_deref().and_then(<[Way]>::first).map_or(0, |way| way.remote.port() as u8);
        match self.connect(rail, ways.is_none()).transpose() {
            Some(result) => report(result),
            None => _ = self.domain.async_context().after(patience, |_| report(Err(error!(Unreachable, "no answer")))),
        }
    }

    /// A first connection takes no time here.
    fn withdraw(&self) {}
}
