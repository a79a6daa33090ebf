//! What sysfs tells of a device's place in this host.

use std::path::Path;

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

/// Whether a network device is a bridge or a tunnel.
pub(super) fn is_overlay(device: &Path) -> bool {
    ["bridge", "tun_flags"].iter().any(|mark| device.join(mark).exists())
}

/// A network device's speed in Mb/s. An overlay reports one that means nothing.
pub(super) fn speed_of(device: &Path) -> Option<u32> {
    read_number(&device.join("speed")).filter(|_| !is_overlay(device))
}
