//! The syntax of values. Each parser's error says what it expected.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

pub(super) type Parsed<T> = Result<T, String>;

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

/// `None` leaves the choice to the cost model.
#[derive(Clone, Copy, Debug)]
pub(super) struct Thresholds {
    pub intra: Option<usize>,
    pub inter: Option<usize>,
}

pub(super) fn thresholds(text: &str) -> Parsed<Thresholds> {
    let expected = || "a size such as 512, 64k or 1MB, inf, auto, or a list such as intra:8k,inter:1m".to_owned();
    let (mut intra, mut inter, mut both) = (None, None, None);
    for entry in text.to_ascii_lowercase().split(',').filter(|entry| !entry.trim().is_empty()) {
        let (key, value) = entry.split_once(':').unwrap_or(("", entry));
        let value = if value.trim() == "auto" { None } else { Some(size(value.trim()).ok_or_else(expected)?) };
        let place = match key.trim() {
            "intra" => &mut intra,
            "inter" => &mut inter,
            "" => &mut both,
            _ => return Err(expected()),
        };
        // Two bare sizes are more likely one with a decimal comma.
        if place.replace(value).is_some() {
            return Err(expected());
        }
    }
    Ok(Thresholds { intra: intra.or(both).flatten(), inter: inter.or(both).flatten() })
}

pub(super) fn auto_or_up_to<T: TryFrom<u64>>(most: u64) -> impl Fn(&str) -> Parsed<Option<T>> {
    move |text| {
        let text = text.to_ascii_lowercase();
        if text == "auto" || text == "inf" {
            return Ok(None);
        }
        let number = text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
        let number = number.ok().filter(|&number| number <= most).and_then(|number| number.try_into().ok());
        number.map(Some).ok_or_else(|| format!("a number from 0 to {most}, or auto"))
    }
}

/// UCX takes 0 to mean no further rail.
pub(super) fn rails(text: &str) -> Parsed<usize> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(2),
        "inf" => Ok(usize::MAX),
        number => number.parse::<usize>().map(|count| count.max(1)).map_err(|_| "a whole number, inf or auto".into()),
    }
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

/// `None` leaves it to the log level. One table covers all operations, so any pattern of operations selects it.
pub(super) fn protocol_info(text: &str) -> Parsed<Option<bool>> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(None),
        other if other == "used" || other.contains(['*', '?', '[']) => Ok(Some(true)),
        other => switch(other).map(Some).map_err(|_| "y, n, auto, used, or a pattern such as *tag*".into()),
    }
}

pub(super) fn log_level(text: &str) -> Parsed<LevelFilter> {
    match text.to_ascii_lowercase().as_str() {
        "fatal" | "error" => Ok(LevelFilter::ERROR),
        "warn" | "warning" => Ok(LevelFilter::WARN),
        "diag" | "info" => Ok(LevelFilter::INFO),
        "debug" => Ok(LevelFilter::DEBUG),
        "trace" | "req" | "data" | "async" | "func" | "poll" | "print" => Ok(LevelFilter::TRACE),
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

pub(super) fn text(text: &str) -> Parsed<String> {
    Ok(text.to_owned())
}
