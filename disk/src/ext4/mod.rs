//! Reads the ext4 file systems that Billet makes, without mounting them, and says where they are damaged.
//!
//! The kernel and e2fsck act on damage as they find it. This module only looks, so that the caller can decide first.
//! It knows blocks of 4 KiB, extents and metadata checksums, and does not replay the journal. The offsets are those of
//! the kernel's `Documentation/filesystems/ext4`.

mod rebuild;

use std::io;
use std::os::unix::fs::FileExt;

pub use self::rebuild::{Backup, find_uuid, mend_torn_superblock, rebuild};

pub const BLOCK: usize = 4096;
pub const ROOT: u32 = 2;
const INODE_SIZE: usize = 256;
const DESCRIPTOR_SIZE: usize = 64;
/// Where a folder's block has its checksum, behind the entries.
const FOLDER_TAIL: usize = BLOCK - 12;
const HAS_EXTENTS: u32 = 0x8_0000;
const EXTENT_MAGIC: u16 = 0xf30a;

fn damaged(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("{what} is damaged"))
}

fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

/// CRC-32C as ext4 chains it: neither end is inverted.
fn crc32c(seed: u32, parts: &[&[u8]]) -> u32 {
    static TABLE: [u32; 256] = {
        let mut table = [0; 256];
        let mut byte = 0_u32;
        while byte < 256 {
            let mut crc = byte;
            let mut bit = 0;
            while bit < 8 {
                crc = (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
                bit += 1;
            }
            table[byte as usize] = crc;
            byte += 1;
        }
        table
    };
    let mut crc = seed;
    for part in parts {
        for byte in *part {
            crc = (crc >> 8) ^ TABLE[((crc ^ u32::from(*byte)) & 0xff) as usize];
        }
    }
    crc
}

/// A block counts as unreadable only after several tries, because the caller may then write over it.
pub fn read_block(device: &dyn FileExt, number: u64) -> io::Result<Vec<u8>> {
    let mut block = vec![0; BLOCK];
    let offset = number.saturating_mul(BLOCK as u64);
    let mut read = || device.read_exact_at(&mut block, offset);
    read().or_else(|_| read()).or_else(|_| read())?;
    Ok(block)
}

/// A superblock whose checksum is right, of a kind that this module can read.
#[derive(Clone)]
struct Superblock(Vec<u8>);

impl Superblock {
    /// The primary is in block 0, behind room for a boot sector.
    fn read(device: &dyn FileExt, block: u64) -> io::Result<Self> {
        let start = if block == 0 { 1024 } else { 0 };
        let bytes = read_block(device, block)?[start..start + 1024].to_vec();
        if u16_at(&bytes, 0x38) != 0xef53 || u32_at(&bytes, 0x3fc) != crc32c(!0, &[&bytes[..0x3fc]]) {
            return Err(damaged("the superblock"));
        }
        let has_meta_groups = u32_at(&bytes, 0x60) & 0x10 != 0;
        let sizes = (u32_at(&bytes, 0x18), usize::from(u16_at(&bytes, 0x58)), usize::from(u16_at(&bytes, 0xfe)));
        if has_meta_groups || sizes != (2, INODE_SIZE, DESCRIPTOR_SIZE) || u32_at(&bytes, 0x28) == 0 {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "the file system is not laid out as Billet's are"));
        }
        Ok(Self(bytes))
    }

    fn inodes(&self) -> u32 {
        u32_at(&self.0, 0)
    }

    fn blocks(&self) -> u64 {
        u64::from(u32_at(&self.0, 4)) | u64::from(u32_at(&self.0, 0x150)) << 32
    }

    fn inodes_per_group(&self) -> u32 {
        u32_at(&self.0, 0x28)
    }

    fn uuid(&self) -> &[u8] {
        &self.0[0x68..0x78]
    }

    /// What every other checksum starts from, so that leftovers of an earlier file system fail theirs.
    fn seed(&self) -> u32 {
        let is_stored = u32_at(&self.0, 0x60) & 0x2000 != 0;
        if is_stored { u32_at(&self.0, 0x270) } else { crc32c(!0, &[self.uuid()]) }
    }

    fn descriptor_checksum(&self, group: u32, bytes: &[u8]) -> [u8; 2] {
        let [low, high, ..] =
            crc32c(self.seed(), &[&group.to_le_bytes(), &bytes[..0x1e], &[0; 2], &bytes[0x20..]]).to_le_bytes();
        [low, high]
    }

    fn is_descriptor(&self, group: u32, bytes: &[u8]) -> bool {
        inode_table(bytes) != 0 && bytes[0x1e..0x20] == self.descriptor_checksum(group, bytes)
    }

    /// The inode with the checksum that it should have.
    fn sign_inode(&self, number: u32, bytes: &[u8]) -> Vec<u8> {
        let mut signed = bytes.to_vec();
        let has_high_half = u16_at(bytes, 0x80) >= 4;
        let places: &[usize] = if has_high_half { &[0x7c, 0x82] } else { &[0x7c] };
        for at in places {
            signed[*at..at + 2].fill(0);
        }
        let checksum = crc32c(self.seed(), &[&number.to_le_bytes(), &bytes[0x64..0x68], &signed]).to_le_bytes();
        for (at, half) in places.iter().zip(checksum.chunks(2)) {
            signed[*at..at + 2].copy_from_slice(half);
        }
        signed
    }

    /// Whether the inode is in use and whole.
    fn is_inode(&self, number: u32, bytes: &[u8]) -> bool {
        u16_at(bytes, 0) != 0 && u16_at(bytes, 0x1a) != 0 && self.sign_inode(number, bytes) == bytes
    }
}

fn inode_table(descriptor: &[u8]) -> u64 {
    u64::from(u32_at(descriptor, 8)) | u64::from(u32_at(descriptor, 0x28)) << 32
}

/// Whether the superblock is unusable, or says that errors were found and not yet repaired.
pub fn has_errors(device: &dyn FileExt) -> bool {
    match Superblock::read(device, 0) {
        Ok(superblock) => u16_at(&superblock.0, 0x3a) & 2 != 0,
        Err(error) => error.kind() != io::ErrorKind::Unsupported,
    }
}

pub struct Inode {
    pub number: u32,
    /// Differs each time that the number is given to a new file.
    pub generation: u32,
    pub mode: u32,
    pub user: u32,
    pub group: u32,
    pub size: u64,
    /// Seconds and nanoseconds, as `stat` gives them.
    pub modified: (i64, i64),
    extents: Vec<Extent>,
}

struct Extent {
    /// The first block's place in the file, and on the device.
    position: u32,
    start: u64,
    blocks: u16,
}

impl Inode {
    pub fn is_file(&self) -> bool {
        self.mode & 0o170_000 == 0o100_000
    }
}

/// A name in a folder.
pub struct Entry {
    pub name: Vec<u8>,
    pub inode: u32,
    pub is_folder: bool,
}

/// Each method fails if what it needs is damaged or unreadable.
pub struct Volume<'a> {
    device: &'a dyn FileExt,
    superblock: Superblock,
}

impl<'a> Volume<'a> {
    pub fn open(device: &'a dyn FileExt) -> io::Result<Self> {
        Ok(Self { superblock: Superblock::read(device, 0)?, device })
    }

    pub fn uuid(&self) -> &[u8] {
        self.superblock.uuid()
    }

    /// The numbers that files can have. The lower ones are the file system's own.
    pub fn inode_numbers(&self) -> std::ops::RangeInclusive<u32> {
        u32_at(&self.superblock.0, 0x54)..=self.superblock.inodes()
    }

    pub fn inode(&self, number: u32) -> io::Result<Inode> {
        let fault = || damaged(format_args!("inode {number}"));
        if !(1..=self.superblock.inodes()).contains(&number) {
            return Err(fault());
        }
        let group = (number - 1) / self.superblock.inodes_per_group();
        let index = (number - 1) % self.superblock.inodes_per_group();
        let mut descriptor = [0; DESCRIPTOR_SIZE];
        self.device.read_exact_at(&mut descriptor, BLOCK as u64 + u64::from(group) * DESCRIPTOR_SIZE as u64)?;
        if !self.superblock.is_descriptor(group, &descriptor) {
            return Err(damaged(format_args!("the descriptor of group {group}")));
        }
        let mut bytes = [0; INODE_SIZE];
        let table = inode_table(&descriptor).saturating_mul(BLOCK as u64);
        self.device.read_exact_at(&mut bytes, table.saturating_add(u64::from(index) * INODE_SIZE as u64))?;
        if !self.superblock.is_inode(number, &bytes) {
            return Err(fault());
        }
        let mut extents = Vec::new();
        if u32_at(&bytes, 0x20) & HAS_EXTENTS != 0 {
            self.collect_extents(&bytes[0x28..0x64], 5, &mut extents)?;
        } else if u16_at(&bytes, 0) & 0o170_000 == 0o040_000 {
            extents = self.mapped_blocks(&bytes[0x28..0x64])?;
        }
        let halves = |low, high| u32::from(u16_at(&bytes, low)) | u32::from(u16_at(&bytes, high)) << 16;
        let fine_time = i64::from(u32_at(&bytes, 0x88));
        Ok(Inode {
            number,
            generation: u32_at(&bytes, 0x64),
            mode: u16_at(&bytes, 0).into(),
            user: halves(2, 0x78),
            group: halves(0x18, 0x7a),
            size: u64::from(u32_at(&bytes, 4)) | u64::from(u32_at(&bytes, 0x6c)) << 32,
            modified: (i64::from(u32_at(&bytes, 0x10).cast_signed()) + ((fine_time & 3) << 32), fine_time >> 2),
            extents,
        })
    }

    /// A `lost+found` that e2fsck has made lists its blocks one by one: twelve, and then a block with the next 1,024.
    fn mapped_blocks(&self, map: &[u8]) -> io::Result<Vec<Extent>> {
        let mut numbers = map[..48].to_vec();
        if u32_at(map, 48) != 0 {
            numbers.extend(read_block(self.device, u32_at(map, 48).into())?);
        }
        let starts = numbers.chunks(4).map(|number| u64::from(u32_at(number, 0)));
        let extents = (0..).zip(starts).map(|(position, start)| Extent { position, start, blocks: 1 });
        Ok(extents.filter(|extent| extent.start != 0).collect())
    }

    /// A node's checksum is not asked for: damage behind its last entry costs nothing.
    fn collect_extents(&self, node: &[u8], max_depth: u16, extents: &mut Vec<Extent>) -> io::Result<()> {
        let fault = || damaged("an extent tree");
        let depth = u16_at(node, 6);
        let entries = node[12..].chunks_exact(12);
        let count = usize::from(u16_at(node, 2));
        if u16_at(node, 0) != EXTENT_MAGIC || depth > max_depth || count > entries.len() {
            return Err(fault());
        }
        for entry in entries.take(count) {
            if depth > 0 {
                let child = u64::from(u32_at(entry, 4)) | u64::from(u16_at(entry, 8)) << 32;
                self.collect_extents(&read_block(self.device, child)?, depth - 1, extents)?;
                continue;
            }
            let start = u64::from(u32_at(entry, 8)) | u64::from(u16_at(entry, 6)) << 32;
            if start == 0 || start >= self.superblock.blocks() {
                return Err(fault());
            }
            // A greater length marks blocks that are reserved and not yet written, which read as zeros.
            let blocks = u16_at(entry, 4);
            if blocks <= 32_768 {
                extents.push(Extent { position: u32_at(entry, 0), start, blocks });
            }
        }
        Ok(())
    }

    /// Without `.` and `..`.
    pub fn list(&self, folder: &Inode) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for number in folder.extents.iter().flat_map(|extent| extent.start..extent.start + u64::from(extent.blocks)) {
            let block = read_block(self.device, number)?;
            let mut at = 0;
            // Most of a block is unused, so the chain of entries decides and the checksum does not.
            while at < FOLDER_TAIL {
                let fault = || damaged(format_args!("the folder with inode {}", folder.number));
                let inode = u32_at(&block, at);
                let length = usize::from(u16_at(&block, at + 4));
                let entry = block.get(at..at + length).ok_or_else(fault)?;
                let name = entry.get(8..8 + usize::from(block[at + 6])).ok_or_else(fault)?;
                let is_name = !name.is_empty() && !name.contains(&0) && !name.contains(&b'/');
                if length % 4 != 0 || inode > self.superblock.inodes() || (inode != 0 && !is_name) {
                    return Err(fault());
                }
                if inode != 0 && name != b"." && name != b".." {
                    entries.push(Entry { name: name.to_vec(), inode, is_folder: block[at + 7] == 2 });
                }
                at += length;
            }
        }
        Ok(entries)
    }

    /// The contents of a file of at most `limit` bytes.
    pub fn read(&self, file: &Inode, limit: usize) -> io::Result<Vec<u8>> {
        let size = usize::try_from(file.size).ok().filter(|size| *size <= limit);
        let mut bytes = vec![0; size.ok_or(io::ErrorKind::FileTooLarge)?];
        for extent in &file.extents {
            let pieces = bytes.chunks_mut(BLOCK).skip(extent.position as usize).take(extent.blocks.into());
            for (number, piece) in (extent.start..).zip(pieces) {
                piece.copy_from_slice(&read_block(self.device, number)?[..piece.len()]);
            }
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::collections::BTreeMap;
    use std::process::Command;

    use super::*;

    /// A device in memory, which is read and written by whole blocks. The image stays as it is.
    struct InMemory<'a> {
        image: &'a [u8],
        written: RefCell<BTreeMap<usize, Vec<u8>>>,
    }

    impl<'a> InMemory<'a> {
        fn new(image: &'a [u8]) -> Self {
            Self { image, written: RefCell::default() }
        }

        fn patch(&self, at: usize, bytes: &[u8]) {
            let mut block = read_block(self, (at / BLOCK) as u64).unwrap();
            block[at % BLOCK..][..bytes.len()].copy_from_slice(bytes);
            self.written.borrow_mut().insert(at / BLOCK * BLOCK, block);
        }
    }

    impl FileExt for InMemory<'_> {
        fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
            let (offset, written) = (offset.try_into().unwrap(), self.written.borrow());
            let own = self.image.get(offset..).unwrap_or_default();
            io::Read::read(&mut written.get(&offset).map_or(own, Vec::as_slice), bytes)
        }

        fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
            let offset: usize = offset.try_into().unwrap();
            if offset >= self.image.len() {
                return Err(io::ErrorKind::StorageFull.into());
            }
            self.written.borrow_mut().insert(offset, bytes.into());
            Ok(bytes.len())
        }
    }

    fn with_one_file() -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("files")).unwrap();
        std::fs::write(folder.path().join("files/a"), "text").unwrap();
        let options = "-q -t ext4 -b 4096 -I 256 -N 16 -O ^resize_inode,64bit,metadata_csum -d files image 16M";
        let made = Command::new("/sbin/mke2fs").args(options.split(' ')).current_dir(&folder).output();
        assert!(made.expect("install the package e2fsprogs").status.success());
        std::fs::read(folder.path().join("image")).unwrap()
    }

    /// An input is the root's inode, a file's, and the start of the root folder. The inodes are given the right checksums.
    #[test]
    fn fuzz_inodes_and_folders() {
        let image = with_one_file();
        let device = InMemory::new(&image);
        let volume = Volume::open(&device).unwrap();
        let table = usize::try_from(inode_table(&image[BLOCK..])).unwrap() * BLOCK;
        let folder = usize::try_from(volume.inode(ROOT).unwrap().extents[0].start).unwrap() * BLOCK;
        let places = [(Some(ROOT), table + INODE_SIZE), (Some(12), table + 11 * INODE_SIZE), (None, folder)];
        let seed = places.map(|(_, at)| &image[at..at + INODE_SIZE]).concat();
        billet_fuzz::run(&[seed], |bytes| {
            let device = InMemory::new(&image);
            for ((number, at), piece) in places.into_iter().zip(bytes.chunks_exact(INODE_SIZE)) {
                device.patch(at, &number.map_or(piece.into(), |number| volume.superblock.sign_inode(number, piece)));
            }
            let volume = Volume::open(&device).unwrap();
            let Ok(entries) = volume.inode(ROOT).and_then(|root| volume.list(&root)) else { return false };
            let read = |entry: &Entry| volume.inode(entry.inode).and_then(|file| volume.read(&file, 1 << 20));
            entries.iter().filter_map(|entry| read(entry).ok()).count() > 0
        });
    }

    /// An input is the superblock, which is given the right checksum, and the first group's descriptor.
    #[test]
    fn fuzz_rebuild() {
        let image = with_one_file();
        let twin = InMemory::new(&image);
        let backup = Backup::primary(&twin).unwrap();
        billet_fuzz::run(&[[&image[1024..2044], &image[BLOCK..][..DESCRIPTOR_SIZE]].concat()], |bytes| {
            let Some((superblock, descriptor)) = bytes.split_at_checked(1020) else { return false };
            let device = InMemory::new(&image);
            device.patch(1024, &[superblock, &crc32c(!0, &[superblock]).to_le_bytes()].concat());
            device.patch(BLOCK, &descriptor[..descriptor.len().min(DESCRIPTOR_SIZE)]);
            rebuild(&device, &backup, 1).inspect(|()| assert!(has_errors(&device))).is_ok()
        });
    }
}
