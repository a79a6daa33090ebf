//! `UCX_TLS`: what UCX's names for transports mean here.

use super::names::{self, NameList};
use super::values::Parsed;

/// Each of our transports, with the names that stand for all of it and those that stand for one of UCX's variants.
const TRANSPORTS: &[(&str, &[&str], &[&str])] = &[
    ("self", &["self"], &[]),
    ("shm", &["shm", "sm", "mm"], &["posix", "sysv"]),
    ("tcp", &["tcp"], &[]),
    ("verbs", &["verbs", "rc", "rc_verbs", "rc_v", "ib"], &["rc_x", "rc_mlx5"]),
    ("sim", &["sim"], &[]),
];

/// UCX's transports that have no counterpart here. They are listed so as not to be taken for misspellings.
const FOREIGN: &str = "cma knem xpmem ud ud_v ud_x ud_verbs ud_mlx5 dc dc_x dc_mlx5 gga gga_mlx5 rc_gda srd cm ugni \
    cuda cuda_copy cuda_ipc gdr_copy rocm rocm_copy rocm_ipc ze ze_copy ze_ipc gaudi sockcm rdmacm";

#[derive(Clone, Debug)]
pub(super) struct TransportList {
    pub chosen: NameList,
    pub forbids_cma: bool,
    pub forbids_cuda: bool,
    pub forbids_cuda_ipc: bool,
    /// Unknown names, each with the known one that it is close to.
    pub misspelt: Vec<(String, &'static str)>,
}

/// The transport that a name of ours or of UCX's stands for.
pub fn transport_alias(name: &str) -> Option<&'static str> {
    let name = name.trim().to_ascii_lowercase();
    // In a list it only adds to another transport, but alone it can mean nothing else.
    if name == "cma" {
        return Some("shm");
    }
    let found = TRANSPORTS.iter().find(|(_, whole, variants)| whole.contains(&&*name) || variants.contains(&&*name));
    found.map(|&(transport, ..)| transport)
}

/// A transport's own name, and then those under which UCX lists its counterparts.
pub fn transport_names(transport: &'static str) -> impl Iterator<Item = &'static str> {
    let theirs: &[_] = match transport {
        "shm" => &["posix", "sysv"],
        "verbs" => &["rc_verbs"],
        _ => &[],
    };
    std::iter::once(transport).chain(theirs.iter().copied())
}

pub(super) fn parse(text: &str) -> Parsed<TransportList> {
    let NameList { names: typed, inverted } = names::parse(&text.to_ascii_lowercase())?;
    // `NAME:aux` is about setting up other transports' connections, and not about carrying data.
    let typed: Vec<_> =
        typed.iter().filter(|name| !name.ends_with(":aux")).map(|name| name.trim_start_matches('\\')).collect();
    let has = |name: &&str| typed.contains(name);
    let is_meant = |&&(transport, whole, variants): &&(&str, &[&str], &[&str])| match (inverted, transport) {
        (false, _) => whole.iter().chain(variants).any(has),
        // Without one kind of shared memory, UCX uses the other.
        (true, "shm") => whole.iter().any(has) || variants.iter().all(has),
        (true, _) => whole.iter().any(has),
    };
    let names: Vec<_> = TRANSPORTS.iter().filter(is_meant).map(|(transport, ..)| (*transport).to_owned()).collect();
    if names.is_empty() && !inverted {
        return Err("all, or a list of self, shm (sm, posix, sysv, mm), tcp and verbs (rc, rc_verbs, ib)".into());
    }
    Ok(TransportList {
        chosen: NameList { names, inverted },
        forbids_cma: inverted && has(&"cma"),
        // A list that does not speak of CUDA leaves it on, since a device pointer would otherwise crash the process.
        forbids_cuda: inverted && ["cuda", "cuda_copy"].iter().any(has),
        forbids_cuda_ipc: if inverted {
            has(&"cuda_ipc")
        } else {
            has(&"cuda_copy") && !["cuda", "cuda_ipc"].iter().any(has)
        },
        misspelt: typed.iter().filter_map(|&name| Some((name.to_owned(), misspelling_of(name)?))).collect(),
    })
}

fn misspelling_of(name: &str) -> Option<&'static str> {
    let ours = TRANSPORTS.iter().flat_map(|(_, whole, variants)| whole.iter().chain(*variants)).copied();
    let distances = ours.chain(FOREIGN.split(' ')).map(|known| (strsim::osa_distance(known, name), known));
    let (distance, nearest) = distances.min_by_key(|&(distance, _)| distance)?;
    (1..=1 + name.len() / 6).contains(&distance).then_some(nearest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_near_miss_is_a_misspelling() {
        let list = parse("tpc,self,cuda_cpy,srd,quantum_link").unwrap();
        assert_eq!(list.misspelt, [("tpc".to_owned(), "tcp"), ("cuda_cpy".to_owned(), "cuda_copy")]);
    }
}
