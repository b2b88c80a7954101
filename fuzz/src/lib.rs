//! Fuzzes a parser from a unit test, whose name starts with `fuzz_`.
//!
//! `cargo test` mutates blindly, for a moment and with a fixed seed. `cargo xtask fuzz` has libFuzzer do it by coverage.

mod blind;
mod guided;

use self::blind::Effort;

/// Feeds `check` damaged copies of well-formed `seeds`. It returns whether the parser took one, and panics at a fault.
pub fn run(seeds: &[Vec<u8>], mut check: impl FnMut(&[u8]) -> bool) {
    run_with(seeds, &Effort { max_bytes: 2_000_000, one_in: 200 }, &mut check);
}

/// The same for a parser of packets, which anyone on the link can reach, and which is quick.
pub fn run_on_packets(seeds: &[Vec<u8>], mut check: impl FnMut(&[u8]) -> bool) {
    run_with(seeds, &Effort { max_bytes: usize::MAX, one_in: 50 }, &mut check);
}

/// The same for a parser of text.
pub fn run_on_text(seeds: &[&str], mut check: impl FnMut(&str) -> bool) {
    run(&Vec::from_iter(seeds.iter().map(|seed| seed.as_bytes().into())), |bytes| {
        check(&String::from_utf8_lossy(bytes))
    });
}

fn run_with(seeds: &[Vec<u8>], effort: &Effort, check: &mut dyn FnMut(&[u8]) -> bool) {
    for (index, seed) in seeds.iter().enumerate() {
        assert!(check(seed), "the parser does not take seed {index}");
    }
    if cfg!(fuzzing) { guided::run(seeds, check) } else { blind::run(seeds, effort, check) }
}
