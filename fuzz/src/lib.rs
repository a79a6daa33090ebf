//! What the targets share.
//!
//! Binary formats begin with magic numbers and random tokens, which a fuzzer cannot guess. So a target records what
//! the library really says, and its input is the damage to do to that.

use std::sync::OnceLock;

use arbitrary::Arbitrary;
use ucp::{Context, Settings};

/// Changes to valid bytes. With none, they stay valid.
#[derive(Arbitrary, Debug)]
pub struct Damage(Vec<Edit>);

#[derive(Arbitrary, Debug)]
enum Edit {
    Flip(u16, u8),
    Overwrite(u16, Vec<u8>),
    Insert(u16, Vec<u8>),
    Remove(u16, u8),
    Cut(u16),
    Repeat(u16, u8, u8),
    Pad(u16, u8),
}

impl Damage {
    pub fn done_to(&self, valid: &[u8]) -> Vec<u8> {
        let mut bytes = valid.to_vec();
        for edit in self.0.iter().take(64) {
            let end = bytes.len();
            let range = |at: u16, len: usize| {
                let start = usize::from(at) % (end + 1);
                start..end.min(start + len)
            };
            match *edit {
                Edit::Flip(at, bits) => bytes[range(at, 1)].iter_mut().for_each(|byte| *byte ^= bits),
                Edit::Overwrite(at, ref new) => drop(bytes.splice(range(at, new.len()), new.iter().copied())),
                Edit::Insert(at, ref new) => drop(bytes.splice(range(at, 0), new.iter().copied())),
                Edit::Remove(at, len) => drop(bytes.drain(range(at, len.into()))),
                Edit::Cut(at) => bytes.truncate(range(at, 0).start),
                Edit::Repeat(at, len, times) => bytes.extend(bytes[range(at, len.into())].repeat(times.into())),
                Edit::Pad(len, byte) => bytes.extend(vec![byte; len.into()]),
            }
        }
        bytes
    }
}

/// Settings under which no input can lead to a socket, or to memory that is not the library's.
pub fn closed_world() -> Settings {
    let chosen =
        [("UCX_TLS", "self"), ("RUCX_SHM_CMA", "n"), ("RUCX_SHM_RING_SIZE", "64k"), ("RUCX_UNEXPECTED_BUDGET", "1M")];
    chosen.iter().fold(Settings::default(), |settings, (name, value)| settings.with(name, value).unwrap())
}

/// The process's context, with the settings of [`closed_world`].
pub fn context() -> &'static Context {
    static CONTEXT: OnceLock<Context> = OnceLock::new();
    CONTEXT.get_or_init(|| Context::new(closed_world()).unwrap())
}

/// For a target whose input may name an IP address, which the library would dial.
pub fn require_own_network() {
    assert!(
        std::env::var_os("FUZZ_OWN_NETWORK").is_some(),
        "this target needs a network namespace of its own; run it with scripts/fuzz"
    );
}

/// A length that is mostly short, and reaches every protocol.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Len(u8);

impl Len {
    pub fn get(self) -> usize {
        usize::from(self.0 & 31) << [0, 0, 1, 2, 4, 7, 10, 12][usize::from(self.0 >> 5)]
    }
}

pub mod calls;
pub mod handshake;
