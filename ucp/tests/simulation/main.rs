//! Seeded random programs on several workers, checked against a model. See `docs/testing.md`.
//!
//! One thread plays every worker and the background thread, and the clock is virtual, so a seed repeats exactly.
//! `SEEDS=17` replays one seed with its story, and `SEEDS=0..100000` runs a range. `TRANSPORT=shm` or
//! `TRANSPORT=tcp` runs the programs there; on TCP they do not repeat exactly. `FAILOVER=y` has every seed on
//! `sim` cut its paths, where otherwise one in three does.

#[allow(unsafe_code)]
mod clock;
mod findings;
#[allow(unsafe_code)]
mod memory;
mod model;
mod program;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use world::World;

/// Runs one seed. Gives its story if that was asked for, and whether the model was satisfied.
fn run(seed: u64, tell: bool) -> (Vec<String>, bool) {
    clock::start();
    let mut world = World::new(seed, tell);
    let passed = catch_unwind(AssertUnwindSafe(|| world.run())).is_ok();
    (std::mem::take(&mut world.story.lines), passed)
}

fn chosen_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return 0..300 };
    let number = |text: &str| text.trim().parse::<u64>().expect("SEEDS is a number, or FIRST..END");
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

#[test]
fn random_programs_keep_the_promises() {
    memory::keep_freed_pages();
    let seeds = chosen_seeds();
    let alone = seeds.end == seeds.start + 1;
    let fails = |&seed: &u64| {
        let (story, passed) = run(seed, alone);
        story.iter().for_each(|line| println!("{line}"));
        !passed
    };
    let failed: Vec<_> = seeds.filter(fails).take(10).collect();
    assert!(failed.is_empty(), "the seeds {failed:?} failed; replay one with SEEDS={}", failed[0]);
}

#[test]
fn a_seed_repeats_exactly() {
    for seed in 0..16 {
        let (story, _) = run(seed, true);
        assert!(story.len() > 20 && story == run(seed, true).0, "seed {seed} told two stories");
    }
}
