//! The tests that the command line and its batch files make.
//!
//! A test is made when its turn comes. Memory then grows with the files' lengths, and not with their product.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, CommandFactory, FromArgMatches, Parser};

use crate::options::{Options, spell};
use crate::params::{Params, Sizes};

const MAX_FILES: usize = 32;
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_TESTS: usize = 10_000;
/// The time for each size of a sweep that has neither `-n` nor `--seconds`.
const SWEEP_SECONDS: f64 = 0.5;

/// What follows the name on a line of a batch file.
#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true, disable_help_flag = true)]
struct TestFlags {
    #[command(flatten)]
    params: Params,
}

/// A line of a batch file, or the test flags of the command line.
struct Line {
    name: String,
    /// The last use of each flag, as typed: `-s 1:65536` is 50,000 times larger once it is parsed.
    flags: String,
    has_test: bool,
}

impl Line {
    fn new(name: &str, parser: &Command, matches: &ArgMatches) -> Self {
        let is_given = |flag: &&Arg| matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
        let mut flags = String::new();
        for flag in parser.get_arguments().filter(is_given) {
            flags.extend(
                flag.get_short().map(|short| format!("-{short}")).or(flag.get_long().map(|long| format!("--{long}"))),
            );
            if flag.get_action().takes_values() {
                let values = matches.get_raw(flag.get_id().as_str()).into_iter().flatten();
                flags += "=";
                flags += &values.map(|value| value.to_string_lossy()).collect::<Vec<_>>().join(",");
            }
            flags.push(Self::END);
        }
        Self { name: name.to_owned(), flags, has_test: matches.contains_id("test") }
    }

    /// Follows each flag. No word of a command line can hold it, and `read_batch` refuses it.
    const END: char = '\0';
}

/// One test to run.
pub struct Entry {
    /// Its name in each batch file, and its size in a sweep.
    pub names: Vec<String>,
    pub params: Params,
}

/// Every test to run.
pub struct Plan {
    columns: Vec<String>,
    command_line: Line,
    files: Vec<Vec<Line>>,
    sweep: Option<Sizes>,
    count: usize,
}

fn parse(parser: &mut Command, words: impl Iterator<Item = String>) -> Result<ArgMatches> {
    parser.try_get_matches_from_mut(words).map_err(|error| {
        let text = error.to_string();
        anyhow!("{}", text.lines().next().unwrap_or_default().trim_start_matches("error: "))
    })
}

/// Reads test flags alone.
pub fn parse_params<'a>(words: impl IntoIterator<Item = &'a str>) -> Result<Params> {
    let mut matches = parse(&mut TestFlags::command(), words.into_iter().map(str::to_owned))?;
    Ok(TestFlags::from_arg_matches_mut(&mut matches)?.params)
}

/// The lines that have a test.
fn read_batch(path: &Path, parser: &mut Command) -> Result<Vec<Line>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is longer than 1 MiB");
    let text = String::from_utf8(bytes).ok().context("it is not UTF-8 text")?;
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").split(['\n', '\r'])) {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        let Some(name) = words.next() else { continue };
        ensure!(!name.starts_with('-'), "line {number} begins with {name}; the test's name comes first");
        ensure!(lines.len() < MAX_TESTS, "it has more than {MAX_TESTS} tests");
        ensure!(!words.clone().any(|word| word.contains(Line::END)), "line {number} has a NUL byte");
        let matches = parse(parser, words.map(spell))
            .map_err(|error| anyhow!("line {number}: {error}; a line is a name and then test flags"))?;
        lines.push(Line::new(name, parser, &matches));
    }
    ensure!(!lines.is_empty(), "it has no tests");
    Ok(lines)
}

impl Plan {
    /// Reads the batch files. `words` is the command line that `options` was read from.
    pub fn new(options: &Options, words: &[String]) -> Result<Self> {
        let Options { batches, sweep, .. } = options;
        ensure!(batches.len() <= MAX_FILES, "{} batch files; the limit is {MAX_FILES}", batches.len());
        let mut parser = TestFlags::command();
        let command_line = Line::new("", &parser, &Options::command().try_get_matches_from(words)?);
        let (mut files, mut count) = (Vec::new(), sweep.as_ref().map_or(1, |sizes| sizes.0.len()));
        for path in batches {
            let lines = read_batch(path, &mut parser).with_context(|| format!("batch file {}", path.display()))?;
            count *= lines.len();
            ensure!(
                count <= MAX_TESTS,
                "the batch files up to {} make {count} tests; the limit is {MAX_TESTS}",
                path.display()
            );
            files.push(lines);
        }
        let lacking = files.iter().map(|lines| Some(&*lines.iter().find(|line| !line.has_test)?.name));
        if let Some(names) = lacking.collect::<Option<Vec<_>>>().filter(|_| !command_line.has_test && !files.is_empty())
        {
            bail!("{} has no -t, nor has the command line", names.join("/"));
        }
        let heading = |path: &PathBuf| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let columns = batches.iter().map(heading).chain(sweep.as_ref().map(|_| "size".to_owned())).collect();
        Ok(Self { columns, command_line, files, sweep: sweep.clone(), count })
    }

    /// The heading of each of an entry's names.
    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    /// The number of tests, which is at least 1.
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn entries(&self) -> impl Iterator<Item = Result<Entry>> {
        (0..self.count).map(|index| self.entry(index))
    }

    /// Test number `index`. The first file varies slowest, and the size of a sweep fastest.
    pub fn entry(&self, index: usize) -> Result<Entry> {
        let mut stride = self.count;
        let mut pick = |choices: usize| {
            stride /= choices;
            index / stride % choices
        };
        let lines: Vec<_> = self.files.iter().map(|lines| &lines[pick(lines.len())]).collect();
        let mut names: Vec<_> = lines.iter().map(|line| line.name.clone()).collect();
        // A later flag overrides an earlier one, so each line inherits from all before it.
        let lines = std::iter::once(&self.command_line).chain(lines);
        let mut params = parse_params(lines.flat_map(|line| line.flags.split_terminator(Line::END)))?;
        if let Some(Sizes(sizes)) = &self.sweep {
            let size = sizes[pick(sizes.len())];
            params.seconds = params.seconds.or(params.iterations.is_none().then_some(SWEEP_SECONDS));
            params.sizes = Sizes(vec![size]);
            names.push(size.to_string());
        }
        Ok(Entry { names, params })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kept_line_means_what_was_typed() {
        for typed in [
            "-t tag_lat -ttag_bw -VV -s 1,2 -s=3:2 --heap -D iov,contig -e -O 2 --seconds 100",
            "-d==x -x= -e=none -m host,host -CUIzyBo -H 1k -E sleep --corrupt 3 --receive-rate=0.5",
            "--daemon-local a -G b -a c -R 99.9 -T 3 -M multi -r recv_data -A signal -W 5 -i 64 -n 0 -w 0",
        ] {
            let mut parser = TestFlags::command();
            let matches = parse(&mut parser, typed.split(' ').map(str::to_owned)).unwrap();
            let line = Line::new("", &parser, &matches);
            let kept = parse_params(line.flags.split_terminator(Line::END)).unwrap();
            assert_eq!(format!("{kept:?}"), format!("{:?}", parse_params(typed.split(' ')).unwrap()));
        }
    }
}
