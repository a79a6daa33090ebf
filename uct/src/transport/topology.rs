//! What sysfs tells of a device's place in this host.

use std::path::{Path, PathBuf};

/// A rail that is this many times slower than the best would only hold the others up.
pub(super) const TOO_SLOW: u32 = 10;

fn read_number(path: &Path) -> Option<u32> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The NUMA node of a device, given its folder under `/sys/class`.
pub(super) fn node_of(device: &Path) -> Option<u32> {
    read_number(&device.join("device/numa_node"))
}

/// Whether the calling thread now runs on another NUMA node than `node`. False where that is not known.
pub(super) fn is_far(node: Option<u32>) -> bool {
    node.is_some_and(|node| {
        let cpu = format!("/sys/devices/system/cpu/cpu{}", rustix::thread::sched_getcpu());
        !Path::new(&cpu).join(format!("node{node}")).exists()
    })
}

/// The folders of the network devices that one is stacked on, as a VLAN is on its port.
fn lower_devices(device: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(device).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| Some(device.with_file_name(entry.file_name().to_str()?.strip_prefix("lower_")?)))
        .collect()
}

/// The network devices at the bottom of one's stack, which is itself if it lies on no other.
pub(super) fn carriers_of(device: &Path) -> Vec<PathBuf> {
    let lower = lower_devices(device);
    if lower.is_empty() { vec![device.to_owned()] } else { lower.iter().flat_map(|lower| carriers_of(lower)).collect() }
}

/// Whether a network device is a bridge or a tunnel, or lies on one. Nothing tells which port carries its packets.
pub(super) fn is_overlay(device: &Path) -> bool {
    let (has, lower) = (|mark| device.join(mark).exists(), lower_devices(device));
    // Of the kernel's tunnels only this one may report a speed. The others have no mark in common but the lack of one.
    let is_vxlan = std::fs::read_to_string(device.join("uevent")).is_ok_and(|text| text.contains("DEVTYPE=vxlan"));
    let is_bare = has("uevent") && !has("device") && lower.is_empty() && read_number(&device.join("speed")).is_none();
    has("bridge") || has("tun_flags") || is_vxlan || is_bare || lower.iter().any(|lower| is_overlay(lower))
}

/// A network device's speed in Mb/s. An overlay reports one that means nothing.
pub(super) fn speed_of(device: &Path) -> Option<u32> {
    read_number(&device.join("speed")).filter(|_| !is_overlay(device))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tunnels_and_stacked_devices_are_told_from_ports() {
        // Each with what its folder holds, whether it is an overlay, and its carriers.
        let devices = [
            ("eth0", "device speed=10000", false, "eth0"),
            ("virtio0", "device speed=-1", false, "virtio0"),
            ("veth0", "speed=10000", false, "veth0"),
            ("vlan0", "lower_virtio0 speed=-1", false, "virtio0"),
            ("bond0", "lower_eth0 lower_vlan0 speed=10000", false, "eth0 virtio0"),
            ("br0", "bridge speed=10000", true, "br0"),
            ("tap0", "tun_flags speed=10000", true, "tap0"),
            ("wg0", "", true, "wg0"),
            ("vxlan0", "uevent=DEVTYPE=vxlan lower_eth0 speed=10000", true, "eth0"),
            ("vlan1", "lower_tap0 speed=10000", true, "tap0"),
        ];
        let class = std::env::temp_dir().join(format!("rucx-topology-{}", std::process::id()));
        for (name, files, ..) in devices {
            std::fs::create_dir_all(class.join(name)).unwrap();
            for file in ["uevent"].into_iter().chain(files.split_whitespace()) {
                let (file, text) = file.split_once('=').unwrap_or((file, ""));
                std::fs::write(class.join(name).join(file), text).unwrap();
            }
        }
        let found = devices.map(|(name, ..)| {
            let mut carriers = carriers_of(&class.join(name));
            carriers.sort();
            (name, is_overlay(&class.join(name)), carriers)
        });
        std::fs::remove_dir_all(&class).unwrap();
        let folders = |names: &str| Vec::from_iter(names.split(' ').map(|name| class.join(name)));
        assert_eq!(found, devices.map(|(name, _, is_overlay, carriers)| (name, is_overlay, folders(carriers))));
        assert!(!is_overlay(&class.join("unlisted")), "sysfs may be that of another namespace");
    }
}
