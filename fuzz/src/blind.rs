//! Random mutations. What the parser takes breeds.

/// Values at which lengths, counts and lifetimes change their meaning.
const EDGES: [u8; 10] = [0, 1, 2, 3, 16, 0x3f, 0x40, 0x80, 0xc0, 0xff];
const MAX_ROUNDS: usize = 20_000;

pub struct Effort {
    /// Of all rounds together, so that larger inputs get fewer.
    pub max_bytes: usize,
    /// The parser must take more than one input in so many.
    pub one_in: usize,
}

pub fn run(seeds: &[Vec<u8>], effort: &Effort, check: &mut dyn FnMut(&[u8]) -> bool) {
    let longest = seeds.iter().map(Vec::len).max().unwrap_or(1);
    let rounds = MAX_ROUNDS.min(effort.max_bytes / longest);
    let (mut random, mut corpus, mut taken) = (fastrand::Rng::with_seed(1), seeds.to_vec(), 0);
    let mut below = |limit: usize| random.usize(..limit.max(1));
    for _ in 0..rounds {
        let mut input = corpus[below(corpus.len())].clone();
        for _ in 0..=below(4) {
            let (at, other) = (below(input.len()), &corpus[below(corpus.len())]);
            let end = input.len().min(at + 1 + below(32));
            match below(8) {
                0 => input.truncate(at),
                1 => drop(input.drain(at..end)),
                2 => input.extend_from_slice(&other[below(other.len()) / 8 * 8..]),
                3 => input[at..end].fill(EDGES[below(EDGES.len())]),
                4 | 5 => input.iter_mut().skip(at).take(1).for_each(|byte| *byte = EDGES[below(EDGES.len())]),
                _ => input.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << below(8)),
            }
        }
        input.truncate(2 * longest + 9000);
        if check(&input) {
            taken += 1;
            if corpus.len() < 256 {
                corpus.push(input);
            } else {
                corpus[seeds.len() + below(256 - seeds.len())] = input;
            }
        }
    }
    assert!(
        taken > rounds / effort.one_in && taken < rounds,
        "{taken} of {rounds} were taken, so one side of the parser went untried"
    );
}
