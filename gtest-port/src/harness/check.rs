//! Payloads, and assertions with useful failure messages.

use std::fmt::{Debug, Display};

use uct::{ErrorKind, Result};

/// `len` bytes that depend on `seed`. They have no period, so misplaced bytes show.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed ^ ((len as u64) << 32)).fill(&mut bytes);
    bytes
}

/// Compares bytes, and names the first difference in place of printing them all.
#[track_caller]
pub fn assert_bytes(actual: &[u8], expected: &[u8], what: impl Display) {
    assert_eq!(actual.len(), expected.len(), "{what}: wrong length");
    if actual != expected {
        let at = actual.iter().zip(expected).take_while(|(one, other)| one == other).count();
        panic!("{what}: byte {at} of {} is {:#04x}, not {:#04x}", actual.len(), actual[at], expected[at]);
    }
}

/// Requires an error of `kind` whose message contains `cause`.
#[track_caller]
pub fn assert_error<T: Debug>(result: Result<T>, kind: ErrorKind, cause: &str) {
    match result {
        Err(error) if error.kind() == kind && error.to_string().contains(cause) => {}
        Err(error) => panic!("expected {kind:?} naming {cause:?}, but got {error:?}"),
        Ok(value) => panic!("expected {kind:?}, but got {:.200}", format!("{value:?}")),
    }
}

/// Small sizes, and those just below, at and just above each of `thresholds`, in order and up to `limit`.
pub fn sizes_around(thresholds: impl IntoIterator<Item = usize>, limit: usize) -> Vec<usize> {
    let around = |size: usize| [size.saturating_sub(1), size, size.saturating_add(1)];
    let mut sizes: Vec<_> = [1, 8].into_iter().chain(thresholds).flat_map(around).filter(|&n| n <= limit).collect();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}
