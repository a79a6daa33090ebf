//! What files and the environment say, merged. Only the value that wins is ever parsed.

use std::collections::BTreeMap;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::Path;
use std::{env, fs};

use super::file::{self, Line};
use super::host::Host;
use crate::{Error, Result, error};

pub(super) struct Entry {
    pub value: String,
    /// `PATH:LINE: ` for a message to begin with, or nothing for a variable.
    pub place: String,
}

/// Each source that is added overrides those before it.
#[derive(Default)]
pub(super) struct Sources {
    entries: BTreeMap<String, Entry>,
    warnings: Vec<String>,
    host: Host,
}

impl Sources {
    /// Nobody asked for these files, and UCX passes over their faults, so a fault is only a warning.
    pub fn add_usual_files(&mut self) {
        for path in file::usual_paths() {
            let faults = self.add_file(&path);
            self.warnings.extend(faults.iter().map(|fault| format!("{}; it is passed over", fault.cause())));
        }
    }

    pub fn add_named_file(&mut self, path: &Path) -> Result<()> {
        self.add_file(path).into_iter().next().map_or(Ok(()), Err)
    }

    /// Returns the faults of the file. Its absence is none.
    fn add_file(&mut self, path: &Path) -> Vec<Error> {
        let bytes = match fs::read(path) {
            Ok(bytes) => bytes,
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Vec::new(),
            Err(error) => return vec![Error::system(format_args!("reading {}", path.display()), error)],
        };
        let mut faults = Vec::new();
        for (number, line) in file::parse(&String::from_utf8_lossy(&bytes), &self.host) {
            let place = format!("{}:{number}: ", path.display());
            match line {
                Line::Setting { name, value } => {
                    let name = super::full_name(name).map_or_else(|| name.to_ascii_uppercase(), str::to_owned);
                    self.entries.insert(name, Entry { value: value.to_owned(), place });
                }
                Line::Malformed(text) => {
                    faults.push(error!(InvalidSetting, "{place}expected NAME=value, not {text:?}"))
                }
            }
        }
        faults
    }

    pub fn add_environment(&mut self) {
        for (name, value) in env::vars_os() {
            if let Some(name) = name.to_str().filter(|name| name.contains("UCX_") && !name.contains(' ')) {
                let entry = Entry { value: value.to_string_lossy().into_owned(), place: String::new() };
                self.entries.insert(name.to_owned(), entry);
            }
        }
    }

    /// Lets `PREFIX_UCX_NAME` override `UCX_NAME`, whatever their sources.
    pub fn apply_prefix(&mut self, prefix: &str) {
        let plain = |name: &str| {
            let rest = name.strip_prefix(prefix)?.strip_prefix('_')?;
            (rest.starts_with("UCX_") || rest.starts_with("RUCX_")).then(|| rest.to_owned())
        };
        let renamed: Vec<_> = self.entries.keys().filter_map(|name| Some((name.clone(), plain(name)?))).collect();
        for (prefixed, plain) in renamed {
            let entry = self.entries.remove(&prefixed);
            self.entries.extend(entry.map(|entry| (plain, entry)));
        }
    }

    /// The entries by name, and the warnings.
    pub fn finish(self) -> (BTreeMap<String, Entry>, Vec<String>) {
        (self.entries, self.warnings)
    }
}
