//! One transport connection, and its life.

use std::ops::{Index, IndexMut};

use ucs::Error;
use uct::Interface;

use crate::ids::{ChannelId, TransportId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Path {
    pub transport: TransportId,
    pub endpoint: uct::Endpoint,
}

/// A channel, with a copy of its path. The short paths keep one, so that the look-up of the ring need not wait for that
/// of the channel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ChannelPath {
    pub channel: ChannelId,
    pub path: Path,
}

/// ```text
/// Requested --Welcome--> Up --Failed--> Suspect
///     '--Moved--> Redirected --CalledBack--^
/// Trying --Established--> Up
/// ```
#[derive(Clone, Debug, PartialEq)]
pub enum PathState {
    /// A listener's owner has yet to accept.
    Requested,
    /// It has accepted, and will call back on another transport.
    Redirected,
    /// Its transport may yet find the peer out of reach, and another would then take over. So only messages are
    /// sent, and their frames are kept.
    Trying,
    Up,
    /// It has failed with this error. Whether the peer died, or left in good order, may still be read on another.
    Suspect(Error),
}

#[derive(Clone, Debug)]
pub enum PathEvent {
    Welcome,
    Moved,
    CalledBack,
    Established,
    Failed(Error),
}

impl PathState {
    pub fn after(self, event: PathEvent) -> Self {
        match (self, event) {
            // A call back may overtake the word that it is coming.
            (Self::Requested, PathEvent::Welcome) | (Self::Requested | Self::Redirected, PathEvent::CalledBack) => {
                Self::Up
            }
            (Self::Requested, PathEvent::Moved) => Self::Redirected,
            (Self::Trying, PathEvent::Established) => Self::Up,
            (Self::Requested | Self::Trying | Self::Up, PathEvent::Failed(error)) => Self::Suspect(error),
            // A redirected path has done its job, so its end is no failure.
            (unchanged, _) => unchanged,
        }
    }

    pub fn awaits_listener(&self) -> bool {
        matches!(self, Self::Requested | Self::Redirected)
    }
}

/// A worker's UCT interfaces. They are apart from the rest of the engine, which their handlers borrow.
pub struct Interfaces(Vec<Interface>);

impl Interfaces {
    pub fn new(interfaces: Vec<Interface>) -> Self {
        Self(interfaces)
    }

    pub fn push(&mut self, interface: Interface) -> TransportId {
        self.0.push(interface);
        TransportId(self.0.len() - 1)
    }

    #[inline]
    pub fn get_mut(&mut self, id: TransportId) -> Option<&mut Interface> {
        self.0.get_mut(id.0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (TransportId, &Interface)> {
        self.0.iter().enumerate().map(|(index, interface)| (TransportId(index), interface))
    }

    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (TransportId, &mut Interface)> {
        self.0.iter_mut().enumerate().map(|(index, interface)| (TransportId(index), interface))
    }
}

impl Index<TransportId> for Interfaces {
    type Output = Interface;

    #[inline]
    fn index(&self, id: TransportId) -> &Interface {
        &self.0[id.0]
    }
}

impl IndexMut<TransportId> for Interfaces {
    #[inline]
    fn index_mut(&mut self, id: TransportId) -> &mut Interface {
        &mut self.0[id.0]
    }
}

#[cfg(test)]
mod tests {
    use ucs::ErrorKind;

    use super::PathState::*;
    use super::*;

    #[test]
    fn every_state_meets_every_event() {
        let [first, second] = [ErrorKind::PeerFailed, ErrorKind::Protocol].map(Error::from);
        let events = [
            PathEvent::Welcome,
            PathEvent::Moved,
            PathEvent::CalledBack,
            PathEvent::Established,
            PathEvent::Failed(second.clone()),
        ];
        let (earlier, failed) = (|| Suspect(first.clone()), || Suspect(second.clone()));
        for (state, expected) in [
            (Requested, [Up, Redirected, Up, Requested, failed()]),
            (Redirected, [Redirected, Redirected, Up, Redirected, Redirected]),
            (Trying, [Trying, Trying, Trying, Up, failed()]),
            (Up, [Up, Up, Up, Up, failed()]),
            (earlier(), [earlier(), earlier(), earlier(), earlier(), earlier()]),
        ] {
            assert_eq!(events.clone().map(|event| state.clone().after(event)), expected, "{state:?}");
        }
    }
}
