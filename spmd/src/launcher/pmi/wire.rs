//! The PMI-1 wire format: one line per message, of `key=value` fields parted by spaces.
//!
//! `rucx-run` compiles this file too, for the server's side.

/// The longest line that either side reads.
pub const MAX_LINE: usize = 64 * 1024;

/// The value of the field `key` in `line`.
pub fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_ascii_whitespace().find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
}
