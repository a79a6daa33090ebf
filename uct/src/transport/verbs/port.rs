//! Which ports this machine has, which GID each uses, and whether two can reach each other.

use std::net::Ipv6Addr;

use ucs::{Result, Settings, error};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::super::topology::{is_far, node_of};
use super::abi::*;
use super::ibv::Context;
use super::route;

/// Set in the partition key of a full member. Two limited members cannot talk to each other.
const FULL_MEMBER: u16 = 0x8000;
/// UCX's: DSCP 26, which lossless networks are commonly set up for, with ECN.
const ROCE_V2_CLASS: u8 = 106;

/// What a peer needs to aim a queue pair at a port.
#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Path {
    pub gid: [u8; 16],
    pub lid: U16,
    /// An `ibv_gid_type`.
    kind: u8,
    /// An `ibv_mtu`.
    pub mtu: u8,
    /// Reads and atomics that a queue pair may have outstanding, in each direction.
    pub reads: u8,
    /// Not zero if packets to and from it need a global route header.
    pub is_global: u8,
}

/// An active port.
#[derive(Clone, PartialEq)]
pub(super) struct Port {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub device: String,
    pub number: u8,
    pub gid_index: u8,
    pub partition_index: u16,
    pub service_level: u8,
    pub traffic_class: u8,
    /// On RoCE, the index of the GID's network device.
    network_device: u32,
    pub path: Path,
    pub gigabits: f64,
    pub longest_message: usize,
}

impl Path {
    pub fn is_roce(&self) -> bool {
        u32::from(self.kind) != IBV_GID_TYPE_IB
    }

    /// Ports can meet only if this is the same for both.
    fn network(&self) -> String {
        match (u32::from(self.kind), Ipv6Addr::from(self.gid)) {
            (IBV_GID_TYPE_IB, gid) => format!("InfiniBand subnet {:#x}", gid.to_bits() >> 64),
            (IBV_GID_TYPE_ROCE_V2, gid) if gid.to_ipv4_mapped().is_some() => "RoCE v2 over IPv4".into(),
            (IBV_GID_TYPE_ROCE_V2, gid) if gid.is_unicast_link_local() => "RoCE v2 over link-local IPv6".into(),
            (IBV_GID_TYPE_ROCE_V2, _) => "RoCE v2 over IPv6".into(),
            _ => "RoCE v1".into(),
        }
    }

    fn check_network(&self, peer: &Self) -> Result<()> {
        let (ours, theirs) = (self.network(), peer.network());
        if ours != theirs {
            return Err(error!(Unreachable, "the peer's port is on {theirs}, and ours on {ours}"));
        }
        Ok(())
    }
}

impl Port {
    /// Refuses a peer that is known to be out of reach.
    pub fn check_reach(&self, peer: &Path) -> Result<()> {
        self.path.check_network(peer)?;
        let [from, to] = [self.path.gid, peer.gid].map(|gid| Ipv6Addr::from(gid).to_ipv4_mapped());
        match from.zip(to).filter(|_| u32::from(peer.kind) == IBV_GID_TYPE_ROCE_V2) {
            Some((from, to)) if from != to && route::is_missing(from, to, self.network_device) => {
                Err(error!(Unreachable, "the network device of {} ({from}) has no route to {to}", self.name))
            }
            _ => Ok(()),
        }
    }

    /// The network that it is on, and its rate.
    pub fn describe(&self) -> String {
        format!(
            "{}, GID {} at index {}, {} Gb/s",
            self.path.network(),
            Ipv6Addr::from(self.path.gid),
            self.gid_index,
            self.gigabits
        )
    }

    /// Fails if the port is down, or is no longer where its interfaces' addresses say.
    pub fn check_unchanged(&self, context: &Context, settings: &Settings) -> Result<()> {
        let now = Self::query(context, self.number, settings, Some(self.gid_index))
            .map_err(|error| error!(Unreachable, "{}: {}", self.name, error.cause()))?;
        if (now.path, now.partition_index) != (self.path, self.partition_index) {
            return Err(error!(Unreachable, "the address of {} has changed since it was opened", self.name));
        }
        Ok(())
    }

    /// An error says what a user can do about it.
    fn query(context: &Context, number: u8, settings: &Settings, gid_index: Option<u8>) -> Result<Self> {
        let (limits, port) = (&context.limits, context.port(number)?);
        let reads = limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(0, 16) as u8;
        if limits.max_srq == 0 || reads == 0 {
            return Err(error!(Unsupported, "the device lacks shared receive queues or RDMA read; use tcp"));
        }
        match port.state {
            IBV_PORT_ACTIVE => {}
            IBV_PORT_INIT | IBV_PORT_ARMED => {
                return Err(error!(Unsupported, "no subnet manager has set it up; start one, such as opensm"));
            }
            _ => return Err(error!(Unsupported, "the link is down; check the cable, the switch and `ip link`")),
        }
        let gid = choose_gid(context, number, gid_index)?;
        let keys = (0..port.pkey_tbl_len).map(|index| context.partition_key(number, index).unwrap_or(0));
        let partition_index = choose_partition(keys, *settings.partition_key()).ok_or_else(|| {
            error!(Unsupported, "it has no partition key that UCX_IB_PKEY allows; see the subnet manager's partitions")
        })?;
        let is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET || port.flags & IBV_QPF_GRH_REQUIRED != 0;
        let (kind, mtu, is_global) = (gid.gid_type as u8, port.active_mtu as u8, is_global.into());
        let usual_class = if gid.gid_type == IBV_GID_TYPE_ROCE_V2 { ROCE_V2_CLASS } else { 0 };
        Ok(Self {
            name: format!("{}:{number}", context.name),
            device: context.name.clone(),
            number,
            gid_index: gid.gid_index as u8,
            partition_index,
            service_level: settings.service_level().unwrap_or(0),
            traffic_class: settings.traffic_class().unwrap_or(usual_class),
            network_device: gid.ndev_ifindex,
            path: Path { gid: gid.gid.raw, lid: port.lid.into(), kind, mtu, reads, is_global },
            gigabits: gigabits(&port),
            longest_message: port.max_msg_sz.min(1 << 30) as usize,
        })
    }
}

/// Lower is better: what can be routed comes first, and IPv4 before IPv6, as in UCX.
fn rank(kind: u8, gid: [u8; 16]) -> (bool, bool, bool) {
    let gid = Ipv6Addr::from(gid);
    (u32::from(kind) != IBV_GID_TYPE_ROCE_V2, gid.to_ipv4_mapped().is_none(), gid.is_unicast_link_local())
}

/// The data rate. Both codes are single bits; the tables are in their order.
fn gigabits(port: &ibv_port_attr) -> f64 {
    let lanes = [1.0, 4.0, 8.0, 12.0, 2.0].get(port.active_width.trailing_zeros() as usize);
    let each = [2.0, 4.0, 8.0, 10.0, 13.6, 25.0, 50.0, 100.0].get(port.active_speed.trailing_zeros() as usize);
    lanes.unwrap_or(&1.0) * each.unwrap_or(&100.0)
}

fn choose_gid(context: &Context, port: u8, chosen: Option<u8>) -> Result<ibv_gid_entry> {
    let lengths = (1..=context.limits.phys_port_cnt).map(|number| Ok(context.port(number)?.gid_tbl_len as usize));
    let mut gids = context.gids(lengths.sum::<Result<_>>()?)?;
    // An address vector has eight bits for the index.
    gids.retain(|gid| {
        gid.port_num == port.into() && chosen.map_or(gid.gid_index < 256, |index| gid.gid_index == index.into())
    });
    let best = gids.into_iter().min_by_key(|gid| (rank(gid.gid_type as u8, gid.gid.raw), gid.gid_index));
    best.ok_or_else(|| match chosen {
        Some(index) => error!(Unsupported, "it has no GID at index {index}; see UCX_IB_GID_INDEX"),
        None => error!(Unsupported, "it has no GID; give its network device an IP address"),
    })
}

/// The index of the first full member's key that `chosen` allows, or else of the first limited member's.
fn choose_partition(keys: impl Iterator<Item = u16>, chosen: Option<u16>) -> Option<u16> {
    let is_allowed =
        |key: u16| key & !FULL_MEMBER != 0 && chosen.is_none_or(|chosen| (chosen ^ key) & !FULL_MEMBER == 0);
    let mut limited = None;
    for (key, index) in keys.zip(0..=u16::MAX).filter(|&(key, _)| is_allowed(key)) {
        if key & FULL_MEMBER != 0 {
            return Some(index);
        }
        limited.get_or_insert(index);
    }
    limited
}

/// Every port of the `wanted` devices by its name, or why it cannot be used. A device that cannot be opened stands for its ports.
pub(super) fn survey(settings: &Settings, wanted: impl Fn(&str) -> bool) -> Vec<(String, Result<Port>)> {
    let ports_of = |(name, context): (String, Result<Context>)| match context {
        Ok(context) => (1..=context.limits.phys_port_cnt)
            .map(|number| (format!("{name}:{number}"), Port::query(&context, number, settings, *settings.gid_index())))
            .collect(),
        Err(error) => vec![(name, Err(error))],
    };
    Context::open_all(wanted).into_iter().flat_map(ports_of).collect()
}

/// Every usable port of the `wanted` devices, the fastest first.
pub(super) fn discover(settings: &Settings, wanted: impl Fn(&str) -> bool) -> Vec<Port> {
    // Many hosts have ports that nobody means to use, so only a choice that has left none is worth a warning.
    let (mut ports, mut refusals) = (Vec::new(), Vec::new());
    for (name, port) in survey(settings, wanted) {
        match port {
            Ok(port) => ports.push(port),
            Err(error) => refusals.push(format!("{name} is left out: {}", error.cause())),
        }
    }
    if ports.is_empty() && (settings.gid_index().is_some() || settings.partition_key().is_some()) {
        refusals.iter().for_each(|refusal| tracing::warn!("{refusal}"));
    } else {
        refusals.iter().for_each(|refusal| tracing::info!("{refusal}"));
    }
    ports.sort_by_cached_key(|port| is_far(node_of(format!("/sys/class/infiniband/{}", port.device).as_ref())));
    ports.sort_by(|one, other| other.gigabits.total_cmp(&one.gigabits));
    ports
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(kind: u8, gid: &str) -> Path {
        Path { kind, gid: gid.parse::<Ipv6Addr>().unwrap().octets(), ..Path::default() }
    }

    #[test]
    fn routable_gids_are_preferred() {
        let best_first =
            [path(2, "::ffff:192.0.2.1"), path(2, "2001:db8::1"), path(2, "fe80::1"), path(1, "::ffff:192.0.2.1")];
        assert!(best_first.map(|path| rank(path.kind, path.gid)).is_sorted_by(|one, other| one < other));
    }

    #[test]
    fn full_members_come_first_and_empty_entries_never() {
        let choose = |keys: &[u16], chosen| choose_partition(keys.iter().copied(), chosen);
        let keys = [0x8000, 0x7FFF, 0x0002, 0x8001, 0x8002];
        let chosen = [None, Some(2), Some(0x8002), Some(0xFFFF), Some(0), Some(3)];
        assert_eq!(chosen.map(|chosen| choose(&keys, chosen)), [Some(3), Some(4), Some(4), Some(1), None, None]);
        assert_eq!(choose(&keys[..3], None), Some(1));
    }

    #[test]
    fn ports_meet_only_on_one_kind_of_network() {
        let kinds = [(0, "fe80::"), (0, "fec0::"), (1, "fe80::"), (2, "fe80::"), (2, "2001:db8::"), (2, "::ffff:0:")];
        for one in kinds {
            for other in kinds {
                let reach = path(one.0, &format!("{}1", one.1)).check_network(&path(other.0, &format!("{}2", other.1)));
                assert_eq!(reach.is_ok(), one == other, "{one:?} to {other:?}");
            }
        }
    }
}
