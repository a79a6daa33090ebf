//! Ring contents: two workers talk, while the memory that they share is scribbled on.
#![no_main]

use std::sync::atomic::{AtomicU64, Ordering};

use arbitrary::Arbitrary;
use fuzz::calls::{Call, User};

#[derive(Arbitrary, Debug)]
enum Step {
    Call(bool, Call),
    Scribble(Place, Change),
}

#[derive(Arbitrary, Debug)]
enum Place {
    Anywhere(u16),
    /// Some words after one of the first words in use, in the first or second half.
    NearUsed(bool, u8, u8),
}

#[derive(Arbitrary, Debug)]
enum Change {
    Set(u64),
    Flip(u8, u8),
    /// Stores the word that lies this many before, with its high half counted up: the header of a next frame.
    Follow(u8),
}

/// The words of the one connection that this process has.
///
/// # Safety
/// They may be used only while its memory is mapped.
unsafe fn shared_words<'a>() -> &'a [AtomicU64] {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let line = maps.lines().find(|line| line.contains("rucx-rings")).expect("a connection has rings");
    let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
    let [start, end] = [start, end].map(|text| usize::from_str_radix(text, 16).unwrap());
    // SAFETY: the range is mapped and writable, and the caller's promise covers how long.
    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(start), (end - start) / 8) }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let [mut one, mut other] = [User::default(), User::default()];
    one.connect(&other.worker.address(), &other.region.pack_key());
    other.worker.progress();
    other.connect(&one.worker.address(), &one.region.pack_key());
    // SAFETY: the loop ends once neither worker has the connection.
    let words = unsafe { shared_words() };
    let mut users = [one, other];
    for step in steps.iter().take(200) {
        let (place, change) = match step {
            Step::Call(who, call) => {
                users[usize::from(*who)].call(call);
                if users.iter().any(|user| user.worker.stats().connections != 1) {
                    break;
                }
                continue;
            }
            Step::Scribble(place, change) => (place, change),
        };
        let index = match *place {
            Place::Anywhere(index) => index.into(),
            Place::NearUsed(second, nth, after) => {
                let start = usize::from(second) * words.len() / 2;
                let mut used = (start..start + 8192).filter(|&index| words[index].load(Ordering::Relaxed) != 0);
                used.nth(usize::from(nth % 32)).unwrap_or(start) + usize::from(after % 16)
            }
        } % words.len();
        let value = match *change {
            Change::Set(value) => value,
            Change::Flip(byte, bits) => words[index].load(Ordering::Relaxed) ^ u64::from(bits) << (byte % 8 * 8),
            Change::Follow(back) => {
                words[index.saturating_sub(back.into())].load(Ordering::Relaxed).wrapping_add(1 << 32)
            }
        };
        words[index].store(value, Ordering::Relaxed);
    }
    users.into_iter().for_each(User::finish);
});
