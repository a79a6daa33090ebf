//! Which addresses an interface listens on, and which of a peer's are worth trying.
//!
//! ```text
//! | network namespace (8) | fields ... |
//! ```
//! A field of kind 4 or 6 holds a port (2), an address of that IP version, and perhaps its device's speed (2).

use std::net::{IpAddr, SocketAddr};

use ucs::{Error, Result, Settings, error};

use crate::{fields, limits, sys};

/// Each usable device with its first address of each allowed family, the preferred family first.
fn local_addresses(settings: &Settings) -> Result<Vec<(String, IpAddr)>> {
    let all = if_addrs::get_if_addrs().map_err(|error| Error::system("listing network devices", error))?;
    let mut chosen: Vec<(String, IpAddr)> = Vec::new();
    for family in settings.tcp_families().named() {
        for device in all.iter().filter(|device| device.is_oper_up() && device.ip().is_ipv6() == (family == "inet6")) {
            let ip = device.ip();
            // One loopback address is enough: it reaches only peers that have the same one.
            if !chosen
                .iter()
                .any(|(name, other)| *name == device.name && (ip.is_loopback() || other.is_ipv6() == ip.is_ipv6()))
            {
                chosen.push((device.name.clone(), ip));
            }
        }
    }
    Ok(chosen)
}

pub(crate) fn device_names(settings: &Settings) -> Result<Vec<String>> {
    let mut names: Vec<String> = local_addresses(settings)?.into_iter().map(|(name, _)| name).collect();
    let mut seen = std::collections::HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    Ok(names)
}

/// The addresses to listen on for `devices`.
pub(super) fn addresses_of(settings: &Settings, devices: &[String]) -> Result<Vec<IpAddr>> {
    if devices.is_empty() {
        return Ok(Vec::new());
    }
    let mut addresses: Vec<_> =
        local_addresses(settings)?.into_iter().filter(|(name, _)| devices.contains(name)).map(|(_, ip)| ip).collect();
    if addresses.len() > limits::TCP_ADDRESSES {
        tracing::info!(
            "TCP uses {} of {} addresses; choose with UCX_NET_DEVICES",
            limits::TCP_ADDRESSES,
            addresses.len()
        );
        addresses.truncate(limits::TCP_ADDRESSES);
    }
    Ok(addresses)
}

/// Where an interface listens.
#[derive(Clone)]
pub(super) struct Route {
    network: u64,
    addresses: Vec<SocketAddr>,
    /// Of their devices, in units of 100 Mb/s. Zero stands for one that is not known.
    speeds: Vec<u16>,
}

impl Route {
    pub fn new(addresses: Vec<SocketAddr>) -> Self {
        Self { network: sys::network_id(), speeds: vec![0; addresses.len()], addresses }
    }

    pub fn with_speeds(self, speed_at: impl Fn(IpAddr) -> u16) -> Self {
        Self { speeds: self.addresses.iter().map(|address| speed_at(address.ip())).collect(), ..self }
    }

    pub fn pack(&self) -> Vec<u8> {
        let mut bytes = self.network.to_le_bytes().to_vec();
        for (address, speed) in self.addresses.iter().zip(&self.speeds) {
            let (kind, ip) = match address.ip() {
                IpAddr::V4(ip) => (4, ip.octets().to_vec()),
                IpAddr::V6(ip) => (6, ip.octets().to_vec()),
            };
            fields::push(&mut bytes, kind, &[&address.port().to_le_bytes()[..], &ip, &speed.to_le_bytes()].concat());
        }
        bytes
    }

    fn unpack(bytes: &[u8]) -> Option<Self> {
        let (network, rest) = bytes.split_first_chunk()?;
        let (mut addresses, mut speeds) = (Vec::new(), Vec::new());
        for (kind, body) in fields::split(rest)?.into_iter().filter(|(kind, _)| matches!(kind, 4 | 6)) {
            let (port, ip) = body.split_first_chunk()?;
            let ip = if kind == 4 { IpAddr::from(*ip.first_chunk::<4>()?) } else { (*ip.first_chunk::<16>()?).into() };
            addresses.push(SocketAddr::new(ip, u16::from_le_bytes(*port)));
            let speed = body[if kind == 4 { 6 } else { 18 }..].first_chunk();
            speeds.push(speed.map_or(0, |&speed| u16::from_le_bytes(speed)));
        }
        Some(Self { network: u64::from_le_bytes(*network), addresses, speeds })
    }

    /// The addresses of a peer's packed route that can lead to it from here, the likeliest first.
    pub fn candidates(&self, peer: &[u8], same_host: bool) -> Result<Vec<SocketAddr>> {
        Ok(self.survey(peer, same_host)?.0.into_iter().map(|(address, _)| address).collect())
    }

    /// The [candidates](Self::candidates) with their speeds, and whether the peer shares our network devices.
    pub fn survey(&self, peer: &[u8], same_host: bool) -> Result<(Vec<(SocketAddr, u16)>, bool)> {
        let peer = Self::unpack(peer).ok_or_else(|| error!(InvalidAddress, "its TCP route is damaged"))?;
        let mut candidates: Vec<_> = peer.addresses.iter().copied().zip(peer.speeds).collect();
        let is_local = same_host && peer.network == self.network;
        if is_local {
            candidates.sort_by_key(|(address, _)| !address.ip().is_loopback());
        } else {
            let outward: Vec<_> = self.addresses.iter().map(SocketAddr::ip).filter(|ip| !ip.is_loopback()).collect();
            // An address that we have too, such as a container bridge's, would lead back here.
            candidates.retain(|(peer, _)| {
                let ip = peer.ip();
                !ip.is_loopback() && !outward.contains(&ip) && outward.iter().any(|own| own.is_ipv4() == ip.is_ipv4())
            });
        }
        if candidates.is_empty() {
            let (theirs, ours) = (&peer.addresses, &self.addresses);
            return Err(error!(Unreachable, "none of {theirs:?} can be reached from {ours:?}; see UCX_NET_DEVICES"));
        }
        Ok((candidates, is_local))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(addresses: &[&str]) -> Route {
        Route::new(addresses.iter().map(|address| address.parse().unwrap()).collect())
    }

    #[test]
    fn loopback_comes_first_at_home_and_never_abroad() {
        let own = route(&["127.0.0.1:1", "172.17.0.1:1", "192.0.2.1:1"]);
        let peer = route(&["172.17.0.1:2", "192.0.2.2:2", "127.0.0.1:2", "[2001:db8::2]:2"]).pack();
        assert_eq!(own.candidates(&peer, true).unwrap()[0], route(&["127.0.0.1:2"]).addresses[0]);
        assert_eq!(own.candidates(&peer, false).unwrap(), route(&["192.0.2.2:2"]).addresses);
        assert_eq!(route(&["127.0.0.1:1"]).candidates(&peer, false).unwrap_err().kind(), ucs::ErrorKind::Unreachable);
    }
}
