//! A file as a list of chunks whose ends depend on their contents, so that a change moves none but its own.
//!
//! An index is, for each chunk in order, its length in four bytes, lowest first, and its SHA-256.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use fastcdc::v2020::StreamCDC;
use sha2::{Digest, Sha256};

/// The least, the usual and the greatest size. Other sizes would still give right files, but nothing to reuse.
const SIZES: [usize; 3] = [8 << 10, 32 << 10, 128 << 10];
const ENTRY: usize = 36;
/// That of a whole slot in the smallest chunks.
pub const MAX_INDEX: usize = (1 << 30) / SIZES[0] * ENTRY + ENTRY;

type Hash = [u8; 32];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Chunk {
    pub offset: u64,
    pub length: usize,
    hash: Hash,
}

fn split(source: impl Read) -> impl Iterator<Item = io::Result<(Hash, Vec<u8>)>> {
    let chunks = StreamCDC::new(source, SIZES[0], SIZES[1], SIZES[2]);
    chunks.map(|chunk| chunk.map(|chunk| (Sha256::digest(&chunk.data).into(), chunk.data)).map_err(io::Error::from))
}

pub fn index(source: impl Read) -> io::Result<Vec<u8>> {
    split(source).try_fold(Vec::new(), |mut index, chunk| {
        let (hash, bytes) = chunk?;
        index.extend(u32::try_from(bytes.len()).map_err(io::Error::other)?.to_le_bytes().into_iter().chain(hash));
        Ok(index)
    })
}

/// The chunks in an index, if it is that of a file of this size.
pub fn parse(index: &[u8], size: u64) -> Option<Vec<Chunk>> {
    let (entries, []) = index.as_chunks::<ENTRY>() else { return None };
    let (mut chunks, mut offset) = (Vec::with_capacity(entries.len()), 0);
    for entry in entries {
        let (length, hash) = entry.split_first_chunk()?;
        let length = usize::try_from(u32::from_le_bytes(*length)).ok().filter(|n| (1..=16 << 20).contains(n))?;
        chunks.push(Chunk { offset, length, hash: hash.try_into().ok()? });
        offset += length as u64;
    }
    (offset == size).then_some(chunks)
}

impl Chunk {
    pub fn is(&self, bytes: &[u8]) -> bool {
        Sha256::digest(bytes)[..] == self.hash
    }

    pub fn end(&self) -> u64 {
        self.offset + self.length as u64
    }
}

/// A file that is being put together at an offset in a device. The device itself is the only note of progress.
pub struct Target {
    pub device: File,
    pub start: u64,
}

impl Target {
    /// Those of `chunks` that are not in their places.
    pub fn lacks(&self, chunks: &[Chunk]) -> io::Result<Vec<Chunk>> {
        let (mut missing, mut bytes) = (Vec::new(), Vec::new());
        for chunk in chunks {
            bytes.resize(chunk.length, 0);
            self.device.read_exact_at(&mut bytes, self.start + chunk.offset)?;
            missing.extend((!chunk.is(&bytes)).then_some(*chunk));
        }
        Ok(missing)
    }

    pub fn put(&self, chunk: &Chunk, bytes: &[u8]) -> io::Result<()> {
        self.device.write_all_at(bytes, self.start + chunk.offset)
    }

    /// Takes from an older file what it has of `missing`, and returns the rest. A damaged source gives what it can.
    /// `wrote` is told of each write.
    pub fn reuse(
        &self,
        missing: &[Chunk],
        source: impl Read,
        mut wrote: impl FnMut(usize) -> io::Result<()>,
    ) -> io::Result<Vec<Chunk>> {
        let mut places: BTreeMap<Hash, Vec<Chunk>> = BTreeMap::new();
        missing.iter().for_each(|chunk| places.entry(chunk.hash).or_default().push(*chunk));
        let mut found = split(source).map_while(Result::ok);
        while !places.is_empty()
            && let Some((hash, bytes)) = found.next()
        {
            for chunk in places.remove(&hash).into_iter().flatten() {
                self.put(&chunk, &bytes).and_then(|()| wrote(bytes.len()))?;
            }
        }
        Ok(missing.iter().filter(|chunk| places.contains_key(&chunk.hash)).copied().collect())
    }
}

/// The bytes to ask for next: the first chunk, and those that follow it without a gap.
pub fn first_run(missing: &[Chunk]) -> Option<Range<u64>> {
    let run = missing.chunk_by(|a, b| a.end() == b.offset).next()?;
    Some(run.first()?.offset..run.last()?.end())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn noise(seed: u8, size: usize) -> Vec<u8> {
        (0_u32..).flat_map(|n| Sha256::digest([&[seed][..], &n.to_le_bytes()].concat())).take(size).collect()
    }

    #[test]
    fn chunks_end_where_every_earlier_release_ends_them() {
        let chunks = parse(&index(&noise(0, 200_000)[..]).unwrap(), 200_000).unwrap();
        assert_eq!(
            chunks.iter().map(|chunk| chunk.length).collect::<Vec<usize>>(),
            [38_329, 127_393, 10_354, 17_379, 6545]
        );
    }

    #[test]
    fn an_index_must_cover_its_file_exactly() {
        let good = index(&noise(0, 100_000)[..]).unwrap();
        for (bytes, size) in [(&good[..], 99_999), (&good[1..], 100_000), (&good[ENTRY..], 100_000), (&[0; ENTRY], 0)] {
            assert_eq!(parse(bytes, size), None);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn an_edit_costs_little_more_than_itself(at in 0..1_000_000_usize, gone in 0..50_000_usize, added in 0..50_000_usize) {
            let old = noise(1, 1_100_000);
            let new = [&old[..at], &noise(2, added), &old[at + gone..]].concat();
            let chunks = parse(&index(&new[..]).unwrap(), new.len() as u64).unwrap();
            let target = Target { device: tempfile::tempfile().unwrap(), start: 512 };
            target.device.set_len(2 << 20).unwrap();
            let missing = target.reuse(&target.lacks(&chunks).unwrap(), &old[..], |_| Ok(())).unwrap();
            prop_assert!(missing.iter().map(|chunk| chunk.length).sum::<usize>() <= added + 2 * SIZES[2]);
            // Each round starts from nothing but the device, as after a power cut.
            while let Some(run) = first_run(&target.lacks(&chunks).unwrap()) {
                let chunk = missing.iter().find(|chunk| chunk.offset == run.start).unwrap();
                target.put(chunk, &new[usize::try_from(run.start).unwrap()..][..chunk.length]).unwrap();
            }
            let mut written = vec![0; new.len()];
            target.device.read_exact_at(&mut written, 512).unwrap();
            prop_assert!(written == new);
        }
    }

    #[test]
    fn fuzz_index() {
        billet_fuzz::run(&[index(&[7; 300_000][..]).unwrap()], |bytes| {
            let length = |entry: &[u8; ENTRY]| u64::from(u32::from_le_bytes(*entry.first_chunk().unwrap()));
            let size = bytes.as_chunks().0.iter().map(length).sum();
            assert_eq!(parse(bytes, size + 1), None);
            let Some(chunks) = parse(bytes, size) else { return false };
            assert_eq!(first_run(&chunks).unwrap_or_default(), 0..size);
            true
        });
    }
}
