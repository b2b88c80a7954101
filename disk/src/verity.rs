//! The dm-verity hash tree that follows the root file system, in the format of `veritysetup`.
//!
//! Blocks are 4096 bytes, the hash is SHA-256, and there is no salt, so equal blocks hash alike in every release.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const BLOCK: usize = 4096;

/// All that is needed to find and check a root.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verity {
    pub root_hash: String,
    pub data_blocks: u64,
}

impl Verity {
    /// Pads a file system image to whole blocks, then appends a header and the tree, top level first.
    pub fn append(image: &mut Vec<u8>) -> Self {
        // With a single data block there would be no tree, and so nothing for `is_on` to find.
        image.resize(image.len().next_multiple_of(BLOCK).max(2 * BLOCK), 0);
        let data_blocks = (image.len() / BLOCK) as u64;
        let mut levels = vec![hash_blocks(image)];
        while let Some(level) = levels.last().filter(|level| level.len() > BLOCK) {
            levels.push(hash_blocks(level));
        }
        levels.reverse();
        let root_hash = Sha256::digest(&levels[0]);

        let mut header = [0; BLOCK];
        header[..6].copy_from_slice(b"verity");
        header[8..12].copy_from_slice(&1_u32.to_le_bytes()); // header version
        header[12..16].copy_from_slice(&1_u32.to_le_bytes()); // hash format
        header[16..32].copy_from_slice(&root_hash[..16]); // UUID
        header[32..38].copy_from_slice(b"sha256");
        header[64..68].copy_from_slice(&4096_u32.to_le_bytes()); // data block size
        header[68..72].copy_from_slice(&4096_u32.to_le_bytes()); // hash block size
        header[72..80].copy_from_slice(&data_blocks.to_le_bytes());
        image.extend(header);
        image.extend(levels.concat());
        Self { root_hash: HEXLOWER.encode(&root_hash), data_blocks }
    }

    /// The size of the file system, which is also the offset of the header.
    pub fn data_size(&self) -> u64 {
        self.data_blocks * BLOCK as u64
    }

    /// The size of the file system, the header and the tree together.
    pub fn size(&self) -> u64 {
        let above = |blocks: &u64| (*blocks > 1).then(|| blocks.div_ceil(BLOCK as u64 / 32));
        (1 + std::iter::successors(Some(self.data_blocks), above).sum::<u64>()) * BLOCK as u64
    }

    /// Makes [`Self::is_on`] false for a partition that has the remains of this root behind its present one.
    pub fn erase_remains(&self, partition: &File, present: &Self) -> io::Result<()> {
        let top = self.data_size() + BLOCK as u64;
        if top >= present.size() && self.is_on(partition, 0)? {
            partition.write_all_at(&[0; BLOCK], top)?;
        }
        partition.sync_data()
    }

    /// Whether the partition that starts at `offset` holds this root, going by the top of its tree.
    pub fn is_on(&self, disk: &File, offset: u64) -> io::Result<bool> {
        let mut top = [0; BLOCK];
        disk.read_exact_at(&mut top, offset + self.data_size() + BLOCK as u64)?;
        Ok(HEXLOWER.encode(&Sha256::digest(top)) == self.root_hash)
    }

    /// The parameters of the device-mapper target for a partition that holds this root.
    pub fn target_parameters(&self, device: &str) -> String {
        let Self { root_hash, data_blocks } = self;
        format!("1 {device} {device} {BLOCK} {BLOCK} {data_blocks} {} sha256 {root_hash} -", data_blocks + 1)
    }
}

fn hash_blocks(blocks: &[u8]) -> Vec<u8> {
    let mut hashes: Vec<u8> = blocks.chunks(BLOCK).flat_map(Sha256::digest).collect();
    hashes.resize(hashes.len().next_multiple_of(BLOCK), 0);
    hashes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_smaller_root_does_not_pass_for_the_larger_one_that_it_replaced() {
        let partition = tempfile::tempfile().unwrap();
        let [large, small] = [129, 2].map(|blocks: u8| {
            let mut image = vec![blocks; usize::from(blocks) * BLOCK];
            let verity = Verity::append(&mut image);
            assert_eq!(verity.size(), image.len() as u64);
            partition.write_all_at(&image, 0).map(|()| verity).unwrap()
        });
        assert!(large.is_on(&partition, 0).unwrap());
        [&large, &small].iter().for_each(|verity| verity.erase_remains(&partition, &small).unwrap());
        assert_eq!([large, small].map(|verity| verity.is_on(&partition, 0).unwrap()), [false, true]);
    }
}
