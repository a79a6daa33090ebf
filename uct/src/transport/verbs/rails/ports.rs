//! The ports on which an interface has rails, and their completion queues.

use std::sync::Arc;

use ucs::Result;

use super::super::abi::{ibv_sge, ibv_wc};
use super::super::adapter::Adapter;
use super::super::buffers::Chunk;
use super::super::ibv::Queues;
use super::super::queue_pair::QueuePair;
use crate::Access;

/// The most ports of one interface.
pub(in crate::transport::verbs) const MOST_PORTS: usize = 4;
/// The lengths of the queues, where the device allows them.
const COMPLETION_QUEUE: i32 = 4095;
const SEND_QUEUE: i32 = 128;

pub(in crate::transport::verbs) struct RailPort {
    pub adapter: Arc<Adapter>,
    pub queues: Arc<Queues>,
    /// Takes what probes and flushes read.
    pub(super) sink: ibv_sge,
    _chunk: Chunk,
}

impl RailPort {
    pub fn open(adapter: Arc<Adapter>) -> Result<Self> {
        // A rail receives nothing, so no buffer is ever posted.
        let queues = Queues::new(&adapter.context, Self::capacity(&adapter) as u32, 1)?;
        let (chunk, buffers) = Chunk::new(&adapter.context, 1, Access::empty())?;
        Ok(Self { adapter, queues, sink: buffers[0].element(8), _chunk: chunk })
    }

    fn capacity(adapter: &Adapter) -> usize {
        COMPLETION_QUEUE.min(adapter.context.limits.max_cqe) as usize
    }

    /// The places in a rail's send queue.
    pub(super) fn depth(&self) -> usize {
        SEND_QUEUE.min(self.adapter.context.limits.max_qp_wr) as usize
    }

    pub(super) fn new_pair(&self, depth: usize) -> Result<Arc<QueuePair>> {
        self.adapter.check_port()?;
        QueuePair::new(&self.queues, &self.adapter.port, depth as u32, 0).map(Arc::new)
    }
}

/// The owner's side of the ports' completion queues. Ports are named by their places.
pub(in crate::transport::verbs) struct RailQueues {
    ports: Arc<[RailPort]>,
    /// Requests that have not completed. The completion queue must hold them all, in case they fail.
    outstanding: [usize; MOST_PORTS],
    arrived: Vec<(usize, ibv_wc)>,
    has_been_used: bool,
}

impl RailQueues {
    pub fn new(ports: Arc<[RailPort]>) -> Self {
        Self { ports, outstanding: [0; MOST_PORTS], arrived: Vec::new(), has_been_used: false }
    }

    /// None, or else the port of the interface's links and then the further ones.
    #[inline]
    pub fn ports(&self) -> &[RailPort] {
        &self.ports
    }

    /// Whether any completion has come or may.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.has_been_used && (self.outstanding != [0; MOST_PORTS] || !self.arrived.is_empty())
    }

    pub(super) fn room(&self, port: usize) -> usize {
        RailPort::capacity(&self.ports[port].adapter) - self.outstanding[port]
    }

    pub(super) fn on_posted(&mut self, port: usize, requests: usize) {
        self.outstanding[port] += requests;
        self.has_been_used = true;
    }

    pub(super) fn on_ended(&mut self, port: usize, requests: usize) {
        self.outstanding[port] -= requests;
    }

    fn poll_dry(&mut self) {
        let mut completions = Vec::new();
        for (place, port) in self.ports.iter().enumerate().filter(|&(place, _)| self.outstanding[place] > 0) {
            while port.queues.poll(&mut completions) {}
            self.arrived.extend(completions.drain(..).map(|completion| (place, completion)));
        }
    }

    /// The completions so far, with their ports: all, or those of one link. A request's id is its link's number.
    pub fn take(&mut self, link: Option<u32>) -> Vec<(usize, ibv_wc)> {
        self.poll_dry();
        self.arrived.extract_if(.., |(_, done)| link.is_none_or(|link| done.wr_id == link.into())).collect()
    }

    /// Tells whether there is no completion, and the channels become readable with the next.
    pub fn arm(&mut self) -> bool {
        let is_armed = !self.has_been_used || self.ports.iter().all(|port| port.queues.arm());
        self.poll_dry();
        is_armed && self.arrived.is_empty()
    }
}
