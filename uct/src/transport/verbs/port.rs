//! Which ports this machine has, which GID each uses, and whether two can reach each other.

use std::net::Ipv6Addr;

use ucs::{Result, error};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::abi::{IBV_GID_TYPE_IB, IBV_GID_TYPE_ROCE_V2, IBV_PORT_ACTIVE, ibv_port_attr};
use super::ibv::Context;

/// What a peer needs to aim a queue pair at a port.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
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
}

/// An active port.
#[derive(Clone)]
pub(super) struct Port {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub device: String,
    pub number: u8,
    pub gid_index: u8,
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

    pub fn check_reach(&self, peer: &Self) -> Result<()> {
        let (ours, theirs) = (self.network(), peer.network());
        if ours != theirs {
            return Err(error!(Unreachable, "the peer's port is on {theirs}, and ours on {ours}"));
        }
        Ok(())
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

fn ports_of(context: &Context, chosen: Option<u8>) -> Result<Vec<Port>> {
    let limits = &context.limits;
    let reads = limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(0, 16) as u8;
    if limits.max_srq == 0 || reads == 0 {
        return Err(error!(Unsupported, "{} lacks shared receive queues or RDMA read", context.name));
    }
    let ports = (1..=limits.phys_port_cnt).map(|number| context.port(number)).collect::<Result<Vec<_>>>()?;
    let gids = context.gids(ports.iter().map(|port| port.gid_tbl_len as usize).sum())?;
    let active = (1..=u8::MAX).zip(&ports).filter(|(_, port)| port.state == IBV_PORT_ACTIVE);
    let usable = active.filter_map(|(number, port)| {
        // An address vector has eight bits for the index.
        let own = gids.iter().filter(|&&(owner, index, ..)| owner == number && index < 256);
        let own = own.filter(|&&(_, index, ..)| chosen.is_none_or(|chosen| index == chosen.into()));
        let Some(&(_, index, kind, gid)) = own.min_by_key(|&&(_, index, kind, gid)| (rank(kind, gid), index)) else {
            tracing::warn!("{}:{number} is left out: it has no GID that UCX_IB_GID_INDEX allows", context.name);
            return None;
        };
        Some(Port {
            name: format!("{}:{number}", context.name),
            device: context.name.clone(),
            number,
            gid_index: index as u8,
            path: Path { gid, lid: port.lid.into(), kind, mtu: port.active_mtu as u8, reads },
            gigabits: gigabits(port),
            longest_message: port.max_msg_sz.min(1 << 30) as usize,
        })
    });
    Ok(usable.collect())
}

/// Every usable port, the fastest first.
pub(super) fn discover(gid_index: Option<u8>) -> Vec<Port> {
    let found = Context::open_all(|_| true).into_iter().map(|context| ports_of(&context?, gid_index));
    let mut ports: Vec<_> = found
        .filter_map(|ports| ports.inspect_err(|error| tracing::info!("a verbs device is left out: {error}")).ok())
        .flatten()
        .collect();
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
    fn ports_meet_only_on_one_kind_of_network() {
        let kinds = [(0, "fe80::"), (0, "fec0::"), (1, "fe80::"), (2, "fe80::"), (2, "2001:db8::"), (2, "::ffff:0:")];
        for one in kinds {
            for other in kinds {
                let reach = path(one.0, &format!("{}1", one.1)).check_reach(&path(other.0, &format!("{}2", other.1)));
                assert_eq!(reach.is_ok(), one == other, "{one:?} to {other:?}");
            }
        }
    }
}
