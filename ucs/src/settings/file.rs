//! `ucx.conf`: where it is looked for, and what its lines say.

use std::path::{Path, PathBuf};
use std::{env, fs};

use glob::{MatchOptions, Pattern};
use ini_roundtrip::{Item, Parser};

use super::host::Host;

/// A line that counts on this host.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Line<'a> {
    Setting { name: &'a str, value: &'a str },
    Malformed(&'a str),
}

/// The files that UCX reads. A later one overrides an earlier one.
pub(super) fn usual_paths() -> impl Iterator<Item = PathBuf> {
    let variable = |name| env::var_os(name).filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let folders = [
        Some("/etc/ucx".into()),
        installation().map(|prefix| prefix.join("etc/ucx")),
        variable("HOME"),
        variable("UCX_CONFIG_DIR"),
        Some(".".into()),
    ];
    folders.into_iter().flatten().map(|folder| folder.join("ucx.conf"))
}

/// The folder above that of the libucs which the process has loaded, or else above that of the program.
fn installation() -> Option<PathBuf> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    // Python wheels rename it to libucs-HASH.so.
    let is_libucs = |name: &str| name.starts_with("libucs.so") || name.starts_with("libucs-");
    let mut files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let library = files.find(|path| path.rsplit('/').next().is_some_and(is_libucs));
    let file = library.map(PathBuf::from).or_else(|| env::current_exe().ok())?;
    file.ancestors().nth(2).map(Path::to_owned)
}

/// Each line with its number. A condition that `host` does not meet ends its section.
pub(super) fn parse<'a>(text: &'a str, host: &Host) -> Vec<(usize, Line<'a>)> {
    let (mut lines, mut section, mut skipping) = (Vec::new(), "", false);
    let numbered = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r')).zip(1..);
    let items = numbered.flat_map(|(line, number)| Parser::new(without_remark(line)).map(move |item| (number, item)));
    for (number, item) in items {
        match item {
            Item::Section { name, .. } | Item::Error(name) if name != section => (section, skipping) = (name, false),
            Item::Property { key, val, raw } if !skipping => {
                // UCX takes `NAME: value` too.
                let pair = val.map(|value| (key, value)).or_else(|| key.split_once(':'));
                let pair = pair.map(|(name, value)| (name.trim(), without_quotes(value.trim())));
                match pair.filter(|(name, _)| !name.is_empty()) {
                    None => lines.push((number, Line::Malformed(raw))),
                    Some((name, value)) => match host.property(name) {
                        Some(actual) => skipping = !matches(value, actual),
                        None => lines.push((number, Line::Setting { name, value })),
                    },
                }
            }
            _ => {}
        }
    }
    lines
}

/// A remark after a value has a blank before it, so that a path may hold `;` and `#`.
fn without_remark(line: &str) -> &str {
    let remark = line.match_indices([';', '#']).find(|&(at, _)| line[..at].ends_with(char::is_whitespace));
    line[..remark.map_or(line.len(), |(at, _)| at)].trim()
}

fn without_quotes(value: &str) -> &str {
    ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(value)
}

fn matches(pattern: &str, text: &str) -> bool {
    let any_case = MatchOptions { case_sensitive: false, ..MatchOptions::new() };
    Pattern::new(pattern).is_ok_and(|pattern| pattern.matches_with(text, any_case))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> String {
        let show = |(number, line)| match line {
            Line::Setting { name, value } => format!("{number}:{name}={value}"),
            Line::Malformed(text) => format!("{number}:?{text}"),
        };
        parse(text, &Host::described("AMD", "Milan", "Server 9/2")).into_iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn lines_are_read_as_typed() {
        for (text, meaning) in [
            ("\u{feff}A=1\r\n\r\n  B = 2 \r\n", "1:A=1 3:B=2"),
            ("# A=1\n\t; B=2\nC=3 ; why\nD=4\t# why\nE= ; unset", "3:C=3 4:D=4 5:E="),
            ("A=/a#b;c\nB=\\tcp\nC=eth[0-1]", "1:A=/a#b;c 2:B=\\tcp 3:C=eth[0-1]"),
            ("A: intra:8k\nB=\"x, y\"\nC='z'\nD=\"", "1:A=intra:8k 2:B=x, y 3:C=z 4:D=\""),
            ("A=1 ; why\rB=2\u{a0}; why\r", "1:A=1 2:B=2"),
            ("A 1\n=2\nB=3", "1:?A 1 2:?=2 3:B=3"),
        ] {
            assert_eq!(read(text), meaning, "{text:?}");
        }
    }

    #[test]
    fn a_section_counts_as_far_as_its_conditions_hold() {
        for (text, meaning) in [
            ("[any] ; why\nA=1", "2:A=1"),
            ("[a]\nCPU model=Grace\nA=1\njunk\n[b]\nB=2", "6:B=2"),
            ("[a]\nCPU vendor=amd\ncpu model = M?l[a-c]*\nProduct name=Server*\nA=1", "5:A=1"),
            ("[a]\nCPU vendor=Intel\nCPU model=Milan\nA=1", ""),
            ("[a]\nA=1\nProduct name=Server\nB=2\n[a]\nC=3\n[unclosed\nD=4", "2:A=1 8:D=4"),
        ] {
            assert_eq!(read(text), meaning, "{text:?}");
        }
    }
}
