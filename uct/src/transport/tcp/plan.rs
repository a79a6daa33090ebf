//! Which pairs of devices lead to a peer, and in what order to use them.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};

use if_addrs::IfAddr;

use crate::limits;
use crate::transport::topology::{self, TOO_SLOW};

/// One of our addresses, with its device.
#[derive(Clone, Debug)]
pub(super) struct Port {
    device: String,
    ip: IpAddr,
    prefix: u8,
    /// In units of 100 Mb/s, or zero if it is not known.
    speed: u16,
    node: Option<u32>,
    is_physical: bool,
    is_overlay: bool,
    /// The devices that its packets leave by, as far as is known.
    carriers: Vec<PathBuf>,
}

/// How one socket is connected.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Way {
    pub remote: SocketAddr,
    pub local: Option<SocketAddr>,
    /// The device that it is bound to, where the routing table could not tell ours apart.
    pub device: Option<String>,
}

impl From<SocketAddr> for Way {
    fn from(remote: SocketAddr) -> Self {
        Self { remote, local: None, device: None }
    }
}

/// A pair of one of our addresses and one of the peer's.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pairing {
    pub local: IpAddr,
    pub way: Way,
    /// False if it shares a device with a better one, or is much slower. It is then for failover alone.
    pub stripes: bool,
}

impl Port {
    fn is_apart_from(&self, other: &Self) -> bool {
        !self.carriers.iter().any(|carrier| other.carriers.contains(carrier))
    }

    fn is_on_link(&self, other: IpAddr) -> bool {
        let common = match (self.ip, other) {
            (IpAddr::V4(ours), IpAddr::V4(theirs)) => (ours.to_bits() ^ theirs.to_bits()).leading_zeros(),
            (IpAddr::V6(ours), IpAddr::V6(theirs)) => (ours.to_bits() ^ theirs.to_bits()).leading_zeros(),
            _ => return false,
        };
        common >= self.prefix.into()
    }
}

/// The name of the device that has an address.
pub(super) fn device_with(ip: IpAddr) -> String {
    let found = if_addrs::get_if_addrs().unwrap_or_default().into_iter().find(|device| device.ip() == ip);
    found.map_or_else(|| ip.to_string(), |device| device.name)
}

/// The address that the routing table picks for packets to `remote`. Nothing is sent.
fn source_for(remote: SocketAddr) -> Option<IpAddr> {
    let any = if remote.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0u8; 16]) };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(remote).and_then(|()| socket.local_addr()).ok().map(|local| local.ip())
}

/// An interface's addresses that lead out of this host.
#[derive(Clone, Debug, Default)]
pub(super) struct Ports(Vec<Port>);

impl Ports {
    pub fn survey(addresses: &[IpAddr]) -> Self {
        let outward: Vec<_> = addresses.iter().filter(|ip| !ip.is_loopback()).collect();
        let all = if outward.is_empty() { Vec::new() } else { if_addrs::get_if_addrs().unwrap_or_default() };
        let describe = |&ip: &IpAddr| {
            let found = all.iter().find(|device| device.ip() == ip)?;
            let folder = Path::new("/sys/class/net").join(&found.name);
            Some(Port {
                device: found.name.clone(),
                ip,
                prefix: match &found.addr {
                    IfAddr::V4(address) => address.prefixlen,
                    IfAddr::V6(address) => address.prefixlen,
                },
                speed: topology::speed_of(&folder).map_or(0, |speed| speed.div_ceil(100).try_into().unwrap_or(0)),
                node: topology::node_of(&folder),
                is_physical: folder.join("device").exists(),
                is_overlay: topology::is_overlay(&folder),
                carriers: topology::carriers_of(&folder),
            })
        };
        Self(outward.into_iter().filter_map(describe).collect())
    }

    pub fn speed_at(&self, ip: IpAddr) -> u16 {
        self.0.iter().find(|port| port.ip == ip).map_or(0, |port| port.speed)
    }

    /// The device with this address, if another device is on its subnet.
    pub fn ambiguous_device(&self, ip: IpAddr) -> Option<&str> {
        let port = self.0.iter().find(|port| port.ip == ip)?;
        self.0.iter().any(|other| other.device != port.device && other.is_on_link(ip)).then_some(&port.device)
    }

    /// Whether two devices are fast enough to be used together, with a peer that has the like. A virtual device that
    /// reports no speed is likely a tunnel or a dummy.
    pub fn could_stripe(&self) -> bool {
        let mut ports = self.0.iter().filter(|port| !port.is_overlay && (port.speed > 0 || port.is_physical));
        let Some(best) = ports.clone().max_by_key(|port| port.speed) else { return false };
        ports.any(|port| port.is_apart_from(best) && keeps_up(port.speed, best.speed))
    }

    /// The rails to a peer's addresses, each of which is given with its speed. The best comes first.
    fn pair(&self, remotes: &[(SocketAddr, u16)]) -> Vec<Pairing> {
        self.pair_by(remotes, source_for, topology::is_far)
    }

    /// The rails to a peer's candidate addresses, and the order in which to try all those for a first connection.
    pub fn plan(&self, (remotes, is_local): (Vec<(SocketAddr, u16)>, bool)) -> (Vec<Pairing>, Vec<Way>) {
        let rails = match remotes[..] {
            [(first, _), ..] if is_local => vec![Pairing { local: first.ip(), way: first.into(), stripes: true }],
            _ => self.pair(&remotes),
        };
        let mut ways: Vec<_> = rails
            .iter()
            .filter(|rail| rail.stripes || rail.way.device.is_none())
            .map(|rail| rail.way.clone())
            .collect();
        // An address that gives no rail, or whose bound one is not answered, may still lead there.
        let rest: Vec<_> =
            remotes.into_iter().map(|(remote, _)| remote.into()).filter(|way| !ways.contains(way)).collect();
        ways.extend(rest);
        (rails, ways)
    }

    fn pair_by(
        &self,
        remotes: &[(SocketAddr, u16)],
        source_for: impl Fn(SocketAddr) -> Option<IpAddr>,
        is_far: impl Fn(Option<u32>) -> bool,
    ) -> Vec<Pairing> {
        let mut pairs = Vec::new();
        for &(remote, speed) in remotes {
            let on_link: Vec<_> = self.0.iter().filter(|port| port.is_on_link(remote.ip())).collect();
            let source = on_link.is_empty().then(|| source_for(remote)).flatten();
            let routed = self.0.iter().filter(|port| Some(port.ip) == source).map(|port| (port, true));
            let ports = on_link.into_iter().map(|port| (port, false)).chain(routed);
            pairs.extend(ports.map(|(port, is_routed)| (port, remote, port.speed.min(speed), is_routed)));
        }
        pairs.sort_by_cached_key(|&(port, _, speed, is_routed)| (Reverse(speed), is_routed, is_far(port.node)));
        let best = pairs.first().map_or(0, |&(.., speed, _)| speed);
        let (mut chosen, mut spare) = (Vec::<(&Port, Pairing)>::new(), Vec::new());
        for (port, remote, speed, is_routed) in pairs {
            let is_apart = chosen.iter().all(|(other, rail)| port.is_apart_from(other) && rail.way.remote != remote);
            // An overlay, or a route over any virtual device, likely runs on the other rail.
            let has_overlay = port.is_overlay || chosen.iter().any(|(other, _)| other.is_overlay);
            let adds = is_apart && !has_overlay && keeps_up(speed, best) && (!is_routed || port.is_physical);
            let device = self.ambiguous_device(port.ip).filter(|_| !is_routed).map(str::to_owned);
            let way = Way { remote, local: device.is_some().then_some((port.ip, 0).into()), device };
            let pairing = Pairing { local: port.ip, way, stripes: adds || chosen.is_empty() };
            if pairing.stripes { chosen.push((port, pairing)) } else { spare.push(pairing) }
        }
        chosen.into_iter().map(|(_, pairing)| pairing).chain(spare).take(limits::RAILS).collect()
    }
}

fn keeps_up(speed: u16, best: u16) -> bool {
    best == 0 || u32::from(speed) * TOO_SLOW > u32::from(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ports(rows: &[(&str, &str, u16, u32)]) -> Ports {
        let port = |&(device, ip, speed, node): &(&str, &str, u16, u32)| Port {
            device: device.into(),
            ip: ip.parse().unwrap(),
            prefix: 24,
            speed,
            node: Some(node),
            is_physical: device.starts_with("eth"),
            is_overlay: device.starts_with("docker"),
            carriers: device.split('.').take(1).map(PathBuf::from).collect(),
        };
        Ports(rows.iter().map(port).collect())
    }

    /// Each rail as `LOCAL>REMOTE`, with `@DEVICE` if it is bound, and in brackets if it is spare. We are on node 0.
    fn plan(ports: &Ports, remotes: &[(&str, u16)], source: &str) -> Vec<String> {
        let remotes: Vec<_> =
            remotes.iter().map(|&(ip, speed)| (SocketAddr::new(ip.parse().unwrap(), 1), speed)).collect();
        let show = |Pairing { local, way, stripes }| {
            let text =
                format!("{local}>{}{}", way.remote.ip(), way.device.map_or(String::new(), |name| format!("@{name}")));
            if stripes { text } else { format!("[{text}]") }
        };
        ports.pair_by(&remotes, |_| source.parse().ok(), |node| node != Some(0)).into_iter().map(show).collect()
    }

    #[test]
    fn speed_comes_first_and_then_nearness() {
        let ours = ports(&[("eth0", "10.0.0.1", 10, 0), ("eth1", "10.0.1.1", 1000, 1), ("eth2", "10.0.2.1", 1000, 0)]);
        let fast = plan(&ours, &[("10.0.0.2", 10), ("10.0.1.2", 1000), ("10.0.2.2", 1000)], "");
        assert_eq!(fast, ["10.0.2.1>10.0.2.2", "10.0.1.1>10.0.1.2", "[10.0.0.1>10.0.0.2]"]);
        let slower_peer = plan(&ours, &[("10.0.1.2", 1000), ("10.0.2.2", 250)], "");
        assert_eq!(slower_peer, ["10.0.1.1>10.0.1.2", "10.0.2.1>10.0.2.2"]);
    }

    #[test]
    fn a_bridge_or_a_slow_device_is_no_reason_to_stripe() {
        let with = |name, speed| ports(&[("eth0", "10.0.0.1", speed, 0), (name, "10.0.1.1", 0, 0)]).could_stripe();
        assert_eq!([with("eth1", 0), with("docker0", 0), with("eth1", 100)], [true, false, false]);
    }

    #[test]
    fn a_virtual_device_counts_only_if_it_has_a_speed() {
        let with = |name, speed| ports(&[("eth0", "10.0.0.1", speed, 0), (name, "10.0.1.1", speed, 0)]).could_stripe();
        assert_eq!([with("wg0", 0), with("bond0", 100)], [false, true]);
    }

    #[test]
    fn an_overlay_is_striped_with_no_other_rail() {
        let ours = ports(&[("eth0", "10.0.0.1", 0, 0), ("docker0", "10.0.1.1", 0, 0)]);
        let (direct, overlaid) = (("10.0.0.2", 0), ("10.0.1.2", 0));
        assert_eq!(plan(&ours, &[direct, overlaid], ""), ["10.0.0.1>10.0.0.2", "[10.0.1.1>10.0.1.2]"]);
        assert_eq!(plan(&ours, &[overlaid, direct], ""), ["10.0.1.1>10.0.1.2", "[10.0.0.1>10.0.0.2]"]);
    }

    #[test]
    fn vlans_of_one_port_are_one_rail() {
        let ours = ports(&[("eth0.1", "10.0.0.1", 100, 0), ("eth0.2", "10.0.1.1", 100, 0)]);
        let rails = plan(&ours, &[("10.0.0.2", 100), ("10.0.1.2", 100)], "");
        assert_eq!(
            (rails, ours.could_stripe()),
            (vec!["10.0.0.1>10.0.0.2".into(), "[10.0.1.1>10.0.1.2]".into()], false)
        );
    }

    #[test]
    fn devices_on_one_subnet_are_bound_and_paired_off() {
        let ours = ports(&[("eth0", "10.0.0.1", 100, 0), ("eth1", "10.0.0.2", 100, 0)]);
        assert_eq!(
            plan(&ours, &[("10.0.0.3", 100), ("10.0.0.4", 100)], ""),
            [
                "10.0.0.1>10.0.0.3@eth0",
                "10.0.0.2>10.0.0.4@eth1",
                "[10.0.0.2>10.0.0.3@eth1]",
                "[10.0.0.1>10.0.0.4@eth0]"
            ]
        );
    }

    #[test]
    fn a_route_adds_a_rail_only_over_a_physical_device_of_its_own() {
        let ours = ports(&[("eth0", "10.0.0.1", 100, 0), ("eth1", "10.1.0.1", 100, 0), ("vx0", "10.2.0.1", 100, 0)]);
        let second = |source| plan(&ours, &[("10.9.0.2", 100), ("10.0.0.2", 100)], source).get(1).cloned();
        let expected = ["10.1.0.1>10.9.0.2", "[10.0.0.1>10.9.0.2]", "[10.2.0.1>10.9.0.2]"];
        assert_eq!(["10.1.0.1", "10.0.0.1", "10.2.0.1"].map(|source| second(source).unwrap()), expected);
        assert_eq!(second(""), None);
    }
}
