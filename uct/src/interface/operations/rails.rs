//! An endpoint's rails, and failover. [`RawOperations`](crate::raw::RawOperations) describes the calls.

use super::Operations;
use crate::attributes::{Attributes, Rail, RailState};
use crate::types::Endpoint;

impl Operations {
    pub(crate) fn set_failover(&mut self, enabled: bool) {
        self.backend.bonding().into_iter().for_each(|bonding| bonding.set_failover(enabled));
    }

    pub(crate) fn fails_over(&mut self, endpoint: Endpoint) -> bool {
        self.connections.find(endpoint).is_ok()
            && self.backend.bonding().is_some_and(|bonding| bonding.fails_over(endpoint.link))
    }

    pub(crate) fn rails(&mut self, endpoint: Endpoint) -> Vec<Rail> {
        if self.status(endpoint).is_err() {
            return Vec::new();
        }
        let state = if self.is_established(endpoint) { RailState::Up } else { RailState::Idle };
        let Attributes { transport, devices, .. } = &self.attributes;
        let only =
            |device: &String| Rail { transport: *transport, device: device.clone(), state, sent: None, received: None };
        match self.backend.bonding() {
            Some(bonding) => bonding.rails(endpoint.link),
            None => devices.iter().filter(|&device| device != Attributes::MEMORY).map(only).collect(),
        }
    }
}
