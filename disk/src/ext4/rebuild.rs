//! Writes anew the few structures whose loss makes e2fsck give up, drop the journal, or empty the root folder.
//!
//! Each is made from what the file system holds elsewhere, and only if it fails its check. Whole blocks are written,
//! because the kernel would read before it wrote a part of one, and a disk replaces a bad sector when it is written.

use std::io;
use std::os::unix::fs::FileExt;

use super::{
    BLOCK, DESCRIPTOR_SIZE, EXTENT_MAGIC, FOLDER_TAIL, HAS_EXTENTS, INODE_SIZE, ROOT, Superblock, Volume, crc32c,
    damaged, inode_table, read_block, u16_at, u32_at,
};

const BLOCKS_PER_GROUP: u64 = 8 * BLOCK as u64;
const JOURNAL: u32 = 8;
/// The magic number and the type of the journal's superblock.
const JOURNAL_MAGIC: [u8; 8] = [0xc0, 0x3b, 0x39, 0x98, 0, 0, 0, 4];
const NEEDS_RECOVERY: u32 = 4;

/// A second superblock, and the group descriptors that follow it.
pub struct Backup<'a> {
    device: &'a dyn FileExt,
    block: u64,
    superblock: Superblock,
}

impl<'a> Backup<'a> {
    /// The file system's own. One of a single group has none.
    pub fn within(device: &'a dyn FileExt) -> Option<Self> {
        [1, 3, 5, 7].into_iter().find_map(|group| Self::at(device, group * BLOCKS_PER_GROUP).ok())
    }

    /// The primary of the file system itself, or of another that was made with the same size, options and UUID.
    pub fn primary(device: &'a dyn FileExt) -> io::Result<Self> {
        Self::at(device, 0)
    }

    fn at(device: &'a dyn FileExt, block: u64) -> io::Result<Self> {
        Ok(Self { superblock: Superblock::read(device, block)?, device, block })
    }
}

/// The file system's UUID, from its superblock or else from its journal's.
pub fn find_uuid(device: &dyn FileExt, blocks: u64) -> Option<[u8; 16]> {
    if let Ok(superblock) = Superblock::read(device, 0) {
        return superblock.uuid().try_into().ok();
    }
    let mut readable = (0..blocks).filter_map(|number| read_block(device, number).ok());
    readable.find(|block| block.starts_with(&JOURNAL_MAGIC))?[0x30..0x40].try_into().ok()
}

/// Also marks the file system as having errors, so that a repair which is cut short is taken up again. The caller
/// syncs. `random` numbers the transactions of a journal whose superblock is lost, so that no old one can follow them.
pub fn rebuild(device: &dyn FileExt, backup: &Backup<'_>, random: u32) -> io::Result<()> {
    let mut superblock = match Superblock::read(device, 0) {
        Ok(primary) => primary,
        // The descriptors show that the backup is of this file system, and not left from an earlier one.
        Err(_) if backup.superblock.is_descriptor(0, &read_block(device, 1)?[..DESCRIPTOR_SIZE]) => {
            backup.superblock.clone()
        }
        Err(error) => return Err(error),
    };
    rebuild_descriptors(device, &superblock, backup)?;
    rebuild_reserved_inodes(device, &superblock)?;
    drop_damaged_orphan_file(device, &mut superblock);
    let has_transactions = rebuild_journal(device, &superblock, random)?;

    let bytes = &mut superblock.0;
    let features = u32_at(bytes, 0x60) | if has_transactions { NEEDS_RECOVERY } else { 0 };
    put(bytes, 0x60, &features.to_le_bytes());
    // A backup has the number of its group here.
    put(bytes, 0x5a, &[0; 2]);
    sign_with_errors(bytes);
    let mut block = vec![0; BLOCK];
    put(&mut block, 1024, bytes);
    write_block(device, 0, &block)
}

/// The superblock is two sectors, and ext4 writes it in place, so a power cut may leave one old and one new. The kernel
/// and `e2fsck -p` then refuse it, though the first has all that such a write changes but for the checksum.
///
/// Gives it its checksum, marks the file system as having errors, and returns whether it did. The caller syncs.
pub fn mend_torn_superblock(device: &dyn FileExt) -> io::Result<bool> {
    let mut block = read_block(device, 0)?;
    let bytes = &mut block[1024..2048];
    // The seed in the second sector derives from the UUID in the first, so neither is garbled or of another.
    let is_of_one = u16_at(bytes, 0x38) == 0xef53 && u32_at(bytes, 0x270) == crc32c(!0, &[&bytes[0x68..0x78]]);
    if !is_of_one || u32_at(bytes, 0x3fc) == crc32c(!0, &[&bytes[..0x3fc]]) {
        return Ok(false);
    }
    sign_with_errors(bytes);
    write_block(device, 0, &block).map(|()| true)
}

fn sign_with_errors(superblock: &mut [u8]) {
    superblock[0x3a] |= 2;
    let checksum = crc32c(!0, &[&superblock[..0x3fc]]);
    put(superblock, 0x3fc, &checksum.to_le_bytes());
}

fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..at + value.len()].copy_from_slice(value);
}

fn write_block(device: &dyn FileExt, number: u64, block: &[u8]) -> io::Result<()> {
    device.write_all_at(block, number.saturating_mul(BLOCK as u64))
}

/// Lets `edit` change a block, and writes it if it has. One that cannot be read starts as zeros.
fn edit_block(device: &dyn FileExt, number: u64, edit: impl FnOnce(&mut [u8]) -> io::Result<()>) -> io::Result<()> {
    let old = read_block(device, number).ok();
    let mut new = old.clone().unwrap_or_else(|| vec![0; BLOCK]);
    edit(&mut new)?;
    if old.as_ref() == Some(&new) { Ok(()) } else { write_block(device, number, &new) }
}

/// A backup's counts are stale, and e2fsck corrects them. It does not look behind the last inode in use, though.
fn rebuild_descriptors(device: &dyn FileExt, superblock: &Superblock, backup: &Backup<'_>) -> io::Result<()> {
    let groups = superblock.inodes() / superblock.inodes_per_group();
    for (index, first) in (1..).zip((0..groups).step_by(BLOCK / DESCRIPTOR_SIZE)) {
        edit_block(device, index, |block| {
            for (group, descriptor) in (first..groups).zip(block.chunks_mut(DESCRIPTOR_SIZE)) {
                if superblock.is_descriptor(group, descriptor) {
                    continue;
                }
                let copies = read_block(backup.device, backup.block + index)?;
                descriptor.copy_from_slice(&copies[(group - first) as usize * DESCRIPTOR_SIZE..][..DESCRIPTOR_SIZE]);
                if !superblock.is_descriptor(group, descriptor) {
                    return Err(damaged(format_args!("each descriptor of group {group}")));
                }
                let unused = unused_inodes(device, superblock, group, inode_table(descriptor))?.to_le_bytes();
                // The counts of free inodes and of those never used, each in two halves.
                for (low, high) in [(0x0e, 0x2e), (0x1c, 0x32)] {
                    put(descriptor, low, &unused[..2]);
                    put(descriptor, high, &unused[2..]);
                }
                // The flags that call the group's bitmaps uninitialised.
                put(descriptor, 0x12, &[0; 2]);
                let checksum = superblock.descriptor_checksum(group, descriptor);
                put(descriptor, 0x1e, &checksum);
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// How many inodes follow the last that is in use. They may hold anything, since mke2fs does not clear them.
fn unused_inodes(device: &dyn FileExt, superblock: &Superblock, group: u32, table: u64) -> io::Result<u32> {
    let count = superblock.inodes_per_group();
    // The reserved inodes and lost+found are in the first group, in use or not.
    let mut used = if group == 0 { u32_at(&superblock.0, 0x54) } else { 0 };
    for (number, first) in (table..).zip((1..=count).step_by(BLOCK / INODE_SIZE)) {
        for (index, inode) in (first..=count).zip(read_block(device, number)?.chunks(INODE_SIZE)) {
            if superblock.is_inode(group * count + index, inode) {
                used = used.max(index);
            }
        }
    }
    Ok(count.saturating_sub(used))
}

/// Inodes 1 to 10. Those that e2fsck can make anew are cleared.
fn rebuild_reserved_inodes(device: &dyn FileExt, superblock: &Superblock) -> io::Result<()> {
    edit_block(device, inode_table(&read_block(device, 1)?), |block| {
        for (number, inode) in (1..=10).zip(block.chunks_mut(INODE_SIZE)) {
            if superblock.sign_inode(number, inode) == inode {
                continue;
            }
            let rebuilt = match number {
                ROOT => find_root_folder(device, superblock).map(root_inode),
                JOURNAL => Some(journal_inode(superblock)),
                _ => None,
            };
            match rebuilt {
                Some(rebuilt) => inode.copy_from_slice(&superblock.sign_inode(number, &rebuilt)),
                None => inode.fill(0),
            }
        }
        Ok(())
    })
}

/// e2fsck would free its inode and leave the superblock pointing there, at whatever file gets that inode next. ext4
/// works without one, and keeps its list of deleted files that are still open in the superblock.
fn drop_damaged_orphan_file(device: &dyn FileExt, superblock: &mut Superblock) {
    let number = u32_at(&superblock.0, 0x280);
    if number == 0 || (Volume { device, superblock: superblock.clone() }).inode(number).is_ok() {
        return;
    }
    // The feature, the flag that says it is in use, and the inode's number.
    for (at, bits) in [(0x5c, 0x1000), (0x64, 0x1_0000), (0x280, u32::MAX)] {
        let rest = u32_at(&superblock.0, at) & !bits;
        put(&mut superblock.0, at, &rest.to_le_bytes());
    }
}

/// mke2fs puts the root folder's block in the first group, and its checksum covers the inode's number.
fn find_root_folder(device: &dyn FileExt, superblock: &Superblock) -> Option<u32> {
    let is_root = |block: Vec<u8>| {
        let checksum = || crc32c(superblock.seed(), &[&ROOT.to_le_bytes(), &[0; 4], &block[..FOLDER_TAIL]]);
        u32_at(&block, 0) == ROOT && u32_at(&block, BLOCK - 4) == checksum()
    };
    let found = (1..BLOCKS_PER_GROUP).find(|number| read_block(device, *number).is_ok_and(is_root))?;
    found.try_into().ok()
}

/// e2fsck corrects the counts of links and blocks.
fn new_inode(mode: u16, size: u32, extents: &[u8]) -> Vec<u8> {
    let mut inode = vec![0; INODE_SIZE];
    put(&mut inode, 0, &mode.to_le_bytes());
    put(&mut inode, 4, &size.to_le_bytes());
    put(&mut inode, 0x1a, &1_u16.to_le_bytes());
    put(&mut inode, 0x1c, &(size / 512).to_le_bytes());
    put(&mut inode, 0x20, &HAS_EXTENTS.to_le_bytes());
    put(&mut inode, 0x28, extents);
    // The size of the fields behind the first 128 bytes.
    put(&mut inode, 0x80, &32_u16.to_le_bytes());
    inode
}

fn root_inode(block: u32) -> Vec<u8> {
    // A header for one of at most four extents, and an extent of one block.
    let mut extents: Vec<u8> = [EXTENT_MAGIC, 1, 4, 0, 0, 0, 0, 0, 1, 0].map(u16::to_le_bytes).concat();
    extents.extend(block.to_le_bytes());
    new_inode(0o040_755, 4096, &extents)
}

/// The superblock keeps a copy of the journal's extents and size.
fn journal_inode(superblock: &Superblock) -> Vec<u8> {
    new_inode(0o100_600, u32_at(&superblock.0, 0x14c), &superblock.0[0x10c..0x148])
}

/// Returns whether the journal has transactions to replay. Its fields are big-endian.
fn rebuild_journal(device: &dyn FileExt, superblock: &Superblock, random: u32) -> io::Result<bool> {
    let mut node = superblock.0[0x10c..0x148].to_vec();
    if u16_at(&node, 6) == 1 {
        node = read_block(device, u64::from(u32_at(&node, 16)) | u64::from(u16_at(&node, 20)) << 32)?;
    }
    if u16_at(&node, 0) != EXTENT_MAGIC || u16_at(&node, 6) != 0 {
        return Err(damaged("the journal's extent tree"));
    }
    let mut has_transactions = false;
    edit_block(device, u64::from(u32_at(&node, 20)) | u64::from(u16_at(&node, 18)) << 32, |block| {
        // All that an internal journal notes is in the first sector.
        block[512..].fill(0);
        if !block.starts_with(&JOURNAL_MAGIC) || block[0x30..0x40] != *superblock.uuid() {
            block.fill(0);
            put(block, 0, &JOURNAL_MAGIC);
            put(block, 0x30, superblock.uuid());
            // The size of a block, the number of blocks, the first block, the next transaction, the number of users.
            let blocks = u32_at(&superblock.0, 0x14c) / 4096;
            for (at, value) in [(0x0c, 4096), (0x10, blocks), (0x14, 1), (0x18, random >> 2 | 1 << 30), (0x40, 1)] {
                put(block, at, &u32::to_be_bytes(value));
            }
        }
        has_transactions = u32_at(block, 0x1c) != 0;
        Ok(())
    })?;
    Ok(has_transactions)
}
