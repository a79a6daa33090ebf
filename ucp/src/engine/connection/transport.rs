//! What the engine keeps for each transport: its protocols, its counters, and which channel each path carries.

use std::ops::{Index, IndexMut};

use ucs::{ErrorKind, Result, Settings};
use uct::raw::{RawAttributes, RawOperations};
use uct::{Attributes, Capabilities, Interface, InterfaceBuilder, Transport};

use super::path::Interfaces;
use crate::ids::{ChannelId, TransportId};
use crate::protocol::SingleFrameLimits;
use crate::stats::print_report;
use crate::{Context, Protocol, ProtocolTable, TransportStats, wire};

pub struct TransportState {
    table: ProtocolTable,
    capabilities: Capabilities,
    /// The longest frame, and the longest payload that counts as short.
    frame: usize,
    short: usize,
    /// By the index of their paths' UCT endpoints.
    channels: Vec<Option<ChannelId>>,
    stats: TransportStats,
    /// False for TCP if it is open only for listeners' handshakes.
    carries_data: bool,
    /// `UCX_PROTO_INFO` asks for the table, and it has not been shown.
    owes_table: bool,
    /// A peer has been found out of its reach.
    has_missed: bool,
}

impl TransportState {
    pub fn new(settings: &Settings, attributes: &Attributes, carries_data: bool) -> Self {
        Self {
            table: ProtocolTable::new(attributes, settings.rendezvous_threshold_for(attributes.is_intra_node())),
            capabilities: attributes.capabilities,
            frame: attributes.am.bcopy,
            short: attributes.am.short.saturating_sub(wire::WORD),
            channels: Vec::new(),
            stats: TransportStats::new(attributes.transport),
            carries_data,
            owes_table: *settings.protocol_info(),
            has_missed: false,
        }
    }

    pub fn table(&self) -> &ProtocolTable {
        &self.table
    }

    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    pub fn frame(&self) -> usize {
        self.frame
    }

    pub(super) fn short(&self) -> usize {
        self.short
    }

    pub fn carries_data(&self) -> bool {
        self.carries_data
    }

    /// They lack what its open channels have counted.
    pub fn stats(&self) -> &TransportStats {
        &self.stats
    }

    #[inline]
    pub fn counters(&mut self) -> &mut TransportStats {
        &mut self.stats
    }

    pub fn count_sent(&mut self, protocol: Protocol, len: usize) {
        self.stats.sent[protocol as usize].add(len);
    }

    /// Counts a message that went in one frame, and not by a short path, with `len` bytes of header and data.
    #[inline]
    pub fn count_whole(&mut self, len: usize, data: usize) {
        self.stats.sent[if len <= self.short { Protocol::Short } else { Protocol::Copied } as usize].add(data);
    }

    /// Notes that a channel is about to send, and gives the sizes below which its messages take one frame.
    pub(super) fn begin_use(&mut self) -> SingleFrameLimits {
        if std::mem::take(&mut self.owes_table) {
            let Self { stats, table, .. } = self;
            print_report(format_args!("rucx: protocols of tagged and active messages on {}\n{table}", stats.transport));
        }
        self.table.single_frame_limits()
    }

    /// Notes that a peer is out of its reach, and tells whether that is the first.
    pub(super) fn note_miss(&mut self) -> bool {
        !std::mem::replace(&mut self.has_missed, true)
    }

    pub(super) fn route(&mut self, endpoint: uct::Endpoint, channel: Option<ChannelId>) {
        self.channels.resize(self.channels.len().max(endpoint.index() + 1), None);
        self.channels[endpoint.index()] = channel;
    }

    #[inline]
    pub(super) fn channel_at(&self, endpoint: uct::Endpoint) -> Option<ChannelId> {
        *self.channels.get(endpoint.index())?
    }
}

/// Indexed like [`Interfaces`].
pub struct Transports(Vec<TransportState>);

impl Transports {
    /// Opens an interface for each of a context's transports.
    pub fn open(context: &Context, wakeup: bool) -> Result<(Self, Interfaces)> {
        let mut transports: Vec<Transport> = context.devices().iter().map(|device| device.transport).collect();
        transports.dedup();
        let (mut interfaces, mut failures) = (Vec::<Interface>::new(), Vec::new());
        for transport in transports {
            let builder = Interface::builder(context.domain(), transport).wakeup(wakeup);
            match interfaces.first().into_iter().fold(builder, InterfaceBuilder::sibling).open() {
                Ok(interface) => interfaces.push(interface),
                Err(error) => failures.push((transport, error)),
            }
        }
        for (transport, error) in failures {
            // Quietly going without a transport is no cure for a lack of descriptors.
            if interfaces.is_empty() || (error.kind() != ErrorKind::System && transport != Transport::Verbs) {
                return Err(error);
            }
            tracing::warn!("going on without {transport}: {error}");
        }
        interfaces.iter_mut().for_each(|interface| interface.announce_partials(wire::DATA));
        interfaces.sort_by(|one, other| one.attributes().latency.total_cmp(&other.attributes().latency));
        let states =
            interfaces.iter().map(|interface| TransportState::new(context.settings(), interface.attributes(), true));
        Ok((Self(states.collect()), Interfaces::new(interfaces)))
    }

    /// Those that endpoints may use, the cheapest first.
    pub fn for_data<'a>(
        &'a self,
        interfaces: &'a Interfaces,
    ) -> impl Iterator<Item = (&'a TransportState, &'a Interface)> {
        interfaces.iter().map(|(id, interface)| (&self[id], interface)).filter(|(state, _)| state.carries_data)
    }

    pub(super) fn push(&mut self, transport: TransportState) {
        self.0.push(transport);
    }

    #[inline]
    pub fn get(&self, id: TransportId) -> Option<&TransportState> {
        self.0.get(id.0)
    }

    pub fn iter(&self) -> impl Iterator<Item = &TransportState> {
        self.0.iter()
    }
}

impl Index<TransportId> for Transports {
    type Output = TransportState;

    #[inline]
    fn index(&self, id: TransportId) -> &TransportState {
        &self.0[id.0]
    }
}

impl IndexMut<TransportId> for Transports {
    #[inline]
    fn index_mut(&mut self, id: TransportId) -> &mut TransportState {
        &mut self.0[id.0]
    }
}
