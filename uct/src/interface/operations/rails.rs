//! An endpoint's rails, and failover.

use super::Connections;
use crate::attributes::{Attributes, Rail, RailState};
use crate::interface::backend::Backend;
use crate::types::Endpoint;

/// An interface's rails.
pub struct RailOperations<'a> {
    pub(super) connections: &'a mut Connections,
    pub(super) backend: &'a mut Backend,
    pub(super) attributes: &'a Attributes,
}

impl RailOperations<'_> {
    /// Whether the connections that it makes from now on fail over, if its transport can. It begins as `RUCX_FAILOVER`.
    pub fn set_failover(&mut self, enabled: bool) {
        self.backend.bonding().into_iter().for_each(|bonding| bonding.set_failover(enabled));
    }

    /// Whether the endpoint's connection outlasts a failed rail. The side that connected has decided that.
    pub fn fails_over(&mut self, endpoint: Endpoint) -> bool {
        self.connections.find(endpoint).is_ok()
            && self.backend.bonding().is_some_and(|bonding| bonding.fails_over(endpoint.link))
    }

    /// The endpoint's rails, the best first.
    pub fn list(&mut self, endpoint: Endpoint) -> Vec<Rail> {
        if self.connections.status(endpoint).is_err() {
            return Vec::new();
        }
        let state = if self.backend.is_established(endpoint.link) { RailState::Up } else { RailState::Idle };
        let Attributes { transport, devices, .. } = self.attributes;
        let only =
            |device: &String| Rail { transport: *transport, device: device.clone(), state, sent: None, received: None };
        match self.backend.bonding() {
            Some(bonding) => bonding.rails(endpoint.link),
            None => devices.iter().filter(|&device| device != Attributes::MEMORY).map(only).collect(),
        }
    }
}

impl std::fmt::Debug for RailOperations<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("RailOperations")
    }
}
