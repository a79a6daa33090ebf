//! Lists of names: `a,b`, `^a,b` and `all`.

use super::values::Parsed;

/// More than any host has devices.
const LONGEST_RANGE: u32 = 1024;

/// A choice among names: all of them, some, or all but some.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameList {
    pub(super) names: Vec<String>,
    pub(super) inverted: bool,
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

pub(super) fn parse(text: &str) -> Parsed<NameList> {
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

pub(super) fn devices(text: &str) -> Parsed<NameList> {
    let NameList { names, inverted } = parse(text)?;
    let ranges: Option<Vec<_>> = names.iter().map(|name| expand(name)).collect();
    let ranges =
        ranges.ok_or_else(|| format!("a rising range of at most {LONGEST_RANGE} numbers, such as eth[0-3]"))?;
    Ok(NameList { names: ranges.concat(), inverted })
}

/// The names that `prefix[first-last]suffix` stands for. Any other name stands for itself.
fn expand(name: &str) -> Option<Vec<String>> {
    let Some((prefix, rest)) = name.split_once('[') else { return Some(vec![name.to_owned()]) };
    let (range, suffix) = rest.split_once(']')?;
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
    (last.checked_sub(first)? < LONGEST_RANGE)
        .then(|| (first..=last).map(|number| format!("{prefix}{number}{suffix}")).collect())
}

pub(super) fn families(text: &str) -> Parsed<NameList> {
    let known = |list: &NameList| !list.inverted && list.names.iter().all(|name| name == "inet" || name == "inet6");
    parse(&text.to_ascii_lowercase()).ok().filter(known).ok_or_else(|| "inet, inet6, or both".into())
}
