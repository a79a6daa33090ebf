//! The syntax of values. Each parser's error says what it expected.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

type Parsed<T> = Result<T, String>;

/// A choice among names: all of them, some, or all but some.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameList {
    names: Vec<String>,
    inverted: bool,
}

impl NameList {
    /// Whether `name` is chosen. An entry such as `mlx5_0` also stands for `mlx5_0:1`.
    pub fn allows(&self, name: &str) -> bool {
        let base = name.split(':').next().unwrap_or(name);
        self.names.iter().any(|entry| entry.eq_ignore_ascii_case(name) || entry.eq_ignore_ascii_case(base))
            != self.inverted
    }

    /// The names that were asked for one by one: none for `all` or a list after `^`.
    pub fn named(&self) -> &[String] {
        if self.inverted { &[] } else { &self.names }
    }
}

/// The transport that a name of ours or of UCX's stands for.
pub fn transport_alias(name: &str) -> Option<&'static str> {
    Some(match name.trim().to_ascii_lowercase().as_str() {
        "self" => "self",
        "shm" | "sm" | "posix" | "sysv" | "mm" => "shm",
        "tcp" => "tcp",
        "verbs" | "rc" | "rc_verbs" | "rc_v" | "rc_x" | "rc_mlx5" | "ib" => "verbs",
        "sim" => "sim",
        _ => return None,
    })
}

/// UCX's transports that have no counterpart here. Site files list them beside usable ones.
const FOREIGN_TRANSPORTS: &[&str] = &[
    "cma",
    "knem",
    "xpmem",
    "ud",
    "ud_v",
    "ud_x",
    "ud_verbs",
    "ud_mlx5",
    "dc",
    "dc_x",
    "dc_mlx5",
    "ugni",
    "cuda",
    "cuda_copy",
    "cuda_ipc",
    "gdr_copy",
    "rocm",
    "rocm_copy",
    "rocm_ipc",
    "sockcm",
    "rdmacm",
];

pub(super) fn names(text: &str) -> Parsed<NameList> {
    let (inverted, list) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
    let names: Vec<_> = list.split([',', ' ', '\t']).filter(|name| !name.is_empty()).map(str::to_owned).collect();
    if names.is_empty() || names.iter().any(|name| name.contains('^')) {
        return Err("all, a list of names, or one ^ before a list".into());
    }
    if names.iter().any(|name| name.eq_ignore_ascii_case("all")) {
        return Ok(NameList { names: Vec::new(), inverted: !inverted });
    }
    Ok(NameList { names, inverted })
}

pub(super) fn transports(text: &str) -> Parsed<NameList> {
    let NameList { names: typed, inverted } = names(text)?;
    let known = typed.iter().filter(|name| !FOREIGN_TRANSPORTS.contains(&name.to_ascii_lowercase().as_str()));
    let names: Option<Vec<_>> = known.map(|name| transport_alias(name).map(str::to_owned)).collect();
    names
        .filter(|names| inverted || !names.is_empty())
        .map(|names| NameList { names, inverted })
        .ok_or_else(|| "all, or a list of self, shm (sm, posix, sysv, mm), tcp and verbs (rc, rc_verbs, ib)".into())
}

pub(super) fn families(text: &str) -> Parsed<NameList> {
    let known = |list: &NameList| !list.inverted && list.names.iter().all(|name| name == "inet" || name == "inet6");
    names(&text.to_ascii_lowercase()).ok().filter(known).ok_or_else(|| "inet, inet6, or both".into())
}

/// Splits "1.5 KB" into 1.5 and "kb".
fn quantity(text: &str) -> Option<(f64, String)> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, unit.trim().to_ascii_lowercase()))
}

fn size(text: &str) -> Option<usize> {
    if text.eq_ignore_ascii_case("inf") {
        return Some(usize::MAX);
    }
    let (number, unit) = quantity(text)?;
    let shift = match unit.as_str() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return None,
    };
    Some((number * (1u64 << shift) as f64) as usize)
}

pub(super) fn size_or_auto(text: &str) -> Parsed<Option<usize>> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    size(text).map(Some).ok_or_else(|| "a size such as 512, 64k or 1MB, inf, or auto".into())
}

pub(super) fn index_or_auto(text: &str) -> Parsed<Option<u8>> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    text.parse().map(Some).map_err(|_| "a number from 0 to 255, or auto".into())
}

pub(super) fn size_within(range: RangeInclusive<usize>) -> impl Fn(&str) -> Parsed<usize> {
    move |text| {
        size(text).filter(|size| range.contains(size)).ok_or_else(|| match *range.end() {
            usize::MAX => format!("a size of {}K or more, or inf", range.start() >> 10),
            end => format!("a size from {}K to {}M", range.start() >> 10, end >> 20),
        })
    }
}

pub(super) fn time_within(seconds: RangeInclusive<f64>) -> impl Fn(&str) -> Parsed<Duration> {
    move |text| {
        let time = quantity(text).and_then(|(number, unit)| match unit.as_str() {
            "ns" => Some(number / 1e9),
            "us" => Some(number / 1e6),
            "ms" => Some(number / 1e3),
            "" | "s" => Some(number),
            "m" | "min" => Some(number * 60.0),
            _ => None,
        });
        time.filter(|time| seconds.contains(time))
            .map(Duration::from_secs_f64)
            .ok_or_else(|| format!("a time from {}s to {}s, in ns, us, ms, s or m", seconds.start(), seconds.end()))
    }
}

pub(super) fn port_range(text: &str) -> Parsed<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("a port up to 65535, or a rising range such as 5000-5099".into()),
    }
}

pub(super) fn switch(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "y" | "yes" | "on" | "true" | "1" => Ok(true),
        "n" | "no" | "off" | "false" | "0" => Ok(false),
        _ => Err("y or n".into()),
    }
}

pub(super) fn log_level(text: &str) -> Parsed<LevelFilter> {
    match text.to_ascii_lowercase().as_str() {
        "fatal" | "error" => Ok(LevelFilter::ERROR),
        "warn" | "warning" => Ok(LevelFilter::WARN),
        "diag" | "info" => Ok(LevelFilter::INFO),
        "debug" => Ok(LevelFilter::DEBUG),
        "trace" | "req" | "data" | "async" | "func" | "poll" => Ok(LevelFilter::TRACE),
        _ => Err("error, warn, info, debug or trace".into()),
    }
}

pub(super) fn directory(text: &str) -> Parsed<Option<PathBuf>> {
    // A socket's path holds 107 bytes, and the socket's own name takes 22.
    if text.len() > 84 || !(text.is_empty() || text.starts_with('/')) {
        return Err("an absolute path of at most 84 bytes".into());
    }
    Ok((!text.is_empty()).then(|| text.into()))
}

pub(super) fn number(text: &str) -> Parsed<u64> {
    text.parse().map_err(|_| "a whole number".into())
}
