//! This host under UCX's names, which the conditions in `ucx.conf` test.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};

const UNKNOWN: &str = "unknown";

/// Each property is found out when a condition first asks for it.
#[derive(Default)]
pub(super) struct Host {
    /// The vendor and the model.
    processor: OnceCell<(&'static str, &'static str)>,
    product: OnceCell<String>,
}

impl Host {
    /// `None` if `key` is not that of a condition.
    pub fn property(&self, key: &str) -> Option<&str> {
        let processor = || self.processor.get_or_init(|| name_processor(&first_processor()));
        match key.to_ascii_lowercase().as_str() {
            "cpu vendor" => Some(processor().0),
            "cpu model" => Some(processor().1),
            "product name" => Some(self.product.get_or_init(product).trim()),
            _ => None,
        }
    }

    #[cfg(test)]
    pub fn described(vendor: &'static str, model: &'static str, product: &str) -> Self {
        Self { processor: (vendor, model).into(), product: product.to_owned().into() }
    }
}

fn product() -> String {
    fs::read_to_string("/sys/devices/virtual/dmi/id/product_name").unwrap_or_else(|_| UNKNOWN.to_owned())
}

/// The first paragraph of `/proc/cpuinfo`. The whole is slow to read on a large machine.
fn first_processor() -> String {
    let lines = File::open("/proc/cpuinfo").into_iter().flat_map(|file| BufReader::new(file).lines());
    lines.map_while(Result::ok).take_while(|line| !line.is_empty()).map(|line| line + "\n").collect()
}

fn name_processor(cpuinfo: &str) -> (&'static str, &'static str) {
    let fields = || cpuinfo.lines().filter_map(|line| line.split_once(':'));
    let field = |key| fields().find(|(name, _)| name.trim() == key).map_or("", |(_, value)| value.trim());
    let vendor = match (field("vendor_id"), field("CPU implementer"), field("CPU part")) {
        ("GenuineIntel", ..) => "Intel",
        ("AuthenticAMD", ..) => "AMD",
        ("CentaurHauls" | "Shanghai", ..) => "Zhaoxin",
        (_, "0x41", "0xd4f") => return ("Nvidia", "Grace"),
        (_, "0x4e", "0x010") => return ("Nvidia", "Vera"),
        (_, "0x46", "0x001") => return ("Fujitsu ARM", "FUJITSU-A64FX"),
        (_, "0x46", "0x003") => return ("Fujitsu ARM", "FUJITSU-MONAKA"),
        _ if cfg!(target_arch = "aarch64") => return ("Generic ARM", "ARM 64-bit"),
        _ if cfg!(target_arch = "riscv64") => return ("Generic RV64G", "RV64G"),
        _ if cfg!(target_arch = "powerpc64") => "Generic PPC",
        _ => UNKNOWN,
    };
    let [family, model] = ["cpu family", "model"].map(|key| field(key).parse().unwrap_or(0u32));
    let model = match (vendor, family, model) {
        ("Intel", 6, 0x1a | 0x1e | 0x1f | 0x2e) => "Nehalem",
        ("Intel", 6, 0x25 | 0x2c | 0x2f) => "Westmere",
        ("Intel", 6, 0x2a | 0x2d) => "SandyBridge",
        ("Intel", 6, 0x3a | 0x3e) => "IvyBridge",
        ("Intel", 6, 0x3c | 0x3f | 0x45 | 0x46) => "Haswell",
        ("Intel", 6, 0x3d | 0x47 | 0x4f | 0x56) => "Broadwell",
        ("Intel", 6, 0x4e | 0x55 | 0x5e) => "Skylake",
        ("Intel", 6, 0x6a | 0x6c | 0x7e) => "Icelake",
        ("Intel", 6, 0xcf) => "Emerald Rapids",
        ("AMD", 0x17, 0x01 | 0x29) => "Naples",
        ("AMD", 0x17, 0x31) => "Rome",
        ("AMD", 0x19, 0x00 | 0x01) => "Milan",
        ("AMD", 0x19, 0x11 | 0x90) => "Genoa",
        ("AMD", 0x1a, _) => "Turin",
        ("Zhaoxin", 6, 0x0f) => "Zhangjiang",
        ("Zhaoxin", 7, 0x1b) => "Wudaokou",
        ("Zhaoxin", 7, 0x3b) => "Lujiazui",
        _ => UNKNOWN,
    };
    (vendor, model)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processors_have_the_names_that_ucx_prints() {
        for (cpuinfo, names) in [
            ("vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel name\t: AMD EPYC\nmodel\t\t: 1\n", ("AMD", "Milan")),
            ("vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 106\n", ("Intel", "Icelake")),
            ("vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 143\n", ("Intel", "unknown")),
            ("CPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd4f\n", ("Nvidia", "Grace")),
        ] {
            assert_eq!(name_processor(cpuinfo), names);
        }
    }
}
