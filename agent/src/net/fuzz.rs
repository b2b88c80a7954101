//! A mutation fuzzer for packet parsers. Its seed is fixed; `BILLET_FUZZ` sets the number of rounds.

use super::jitter::Jitter;

/// Values at which lengths, counts and lifetimes change their meaning.
const EDGES: [u8; 10] = [0, 1, 2, 3, 16, 0x3f, 0x40, 0x80, 0xc0, 0xff];

/// Feeds `check` damaged copies of well-formed packets. It returns whether the parser took one, and those breed.
pub fn run(seeds: &[Vec<u8>], mut check: impl FnMut(&[u8]) -> bool) {
    let rounds = std::env::var("BILLET_FUZZ").map_or(20_000, |text| text.parse().unwrap());
    let (mut jitter, mut corpus, mut taken) = (Jitter::new(1), seeds.to_vec(), 0);
    let mut below = |limit: usize| jitter.next() as usize % limit.max(1);
    for _ in 0..rounds {
        let mut packet = corpus[below(corpus.len())].clone();
        for _ in 0..=below(4) {
            let (at, other) = (below(packet.len()), &corpus[below(corpus.len())]);
            let end = packet.len().min(at + 1 + below(32));
            match below(8) {
                0 => packet.truncate(at),
                1 => drop(packet.drain(at..end)),
                2 => packet.extend_from_slice(&other[below(other.len()) / 8 * 8..]),
                3 => packet[at..end].fill(EDGES[below(EDGES.len())]),
                4 | 5 => packet.iter_mut().skip(at).take(1).for_each(|byte| *byte = EDGES[below(EDGES.len())]),
                _ => packet.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << below(8)),
            }
        }
        packet.truncate(9000);
        if check(&packet) {
            taken += 1;
            if corpus.len() < 256 {
                corpus.push(packet);
            } else {
                corpus[seeds.len() + below(256 - seeds.len())] = packet;
            }
        }
    }
    assert!(
        taken > rounds / 50 && taken < rounds,
        "{taken} of {rounds} were taken, so one side of the parser went untried"
    );
}
