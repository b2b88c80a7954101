//! The partition table. An image holds the ESP and root A; a host lays out the rest on its first boot.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::{Range, RangeInclusive};
use std::os::unix::fs::FileExt;

use gptman::{GPT, GPTHeader, GPTPartitionEntry};

const MIB: u64 = 1 << 20;
/// Room at each end of the disk for the two copies of the table.
pub const MARGIN: u64 = MIB;
/// The least DATA that is worth running a node on.
const MIN_DATA: u64 = 1024 * MIB;
/// The size of a raw image.
pub const IMAGE_SIZE: u64 = Part::RootB.start() + MARGIN;
/// The size of each of the two roots' partitions.
pub const SLOT_SIZE: u64 = Part::RootB.start() - Part::RootA.start();
/// The smallest disk that a host can use.
pub const MIN_DISK: u64 = Part::Data.start() + MIN_DATA + MARGIN;

/// A GUID in the byte order that GPT stores.
pub type Guid = [u8; 16];

/// The partitions, with their numbers. Their places never change, so that any release can follow any other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Esp = 1,
    RootA,
    RootB,
    State,
    /// Unformatted. It holds the backup of STATE's files, and lets STATE be encrypted by copying.
    StateSpare,
    Data,
}

impl Part {
    pub const ALL: [Self; 6] = [Self::Esp, Self::RootA, Self::RootB, Self::State, Self::StateSpare, Self::Data];

    pub const fn number(self) -> u32 {
        self as u32
    }

    pub const fn label(self) -> &'static str {
        match self {
            Self::Esp => "BILLET-ESP",
            Self::RootA => "BILLET-ROOT-A",
            Self::RootB => "BILLET-ROOT-B",
            Self::State => "BILLET-STATE",
            Self::StateSpare => "BILLET-STATE-B",
            Self::Data => "BILLET-DATA",
        }
    }

    /// The offset of the first byte.
    pub const fn start(self) -> u64 {
        MIB * match self {
            Self::Esp => 1,
            Self::RootA => 1 + 512,
            Self::RootB => 1 + 512 + 1024,
            Self::State => 1 + 512 + 2048,
            Self::StateSpare => 1 + 512 + 2048 + 64,
            Self::Data => 1 + 512 + 2048 + 128,
        }
    }

    /// The bytes that the partition covers on a disk of this size.
    pub fn extent(self, disk_size: u64) -> Range<u64> {
        let next = Self::ALL.into_iter().find(|part| part.number() == self.number() + 1);
        self.start()..next.map_or(disk_size.saturating_sub(MARGIN) / MIB * MIB, Self::start)
    }

    /// All but the ESP have types of Billet's own, so that no other system mounts them by itself.
    fn type_guid(self) -> Guid {
        let mut guid = match self {
            Self::Esp => 0xc12a7328_f81f_11d2_ba4b_00a0c93ec93b_u128,
            Self::RootA | Self::RootB => 0xb111e701_6c1d_4f0a_9d52_7a3e58c4d2b6,
            Self::State | Self::StateSpare => 0xb111e702_6c1d_4f0a_9d52_7a3e58c4d2b6,
            Self::Data => 0xb111e703_6c1d_4f0a_9d52_7a3e58c4d2b6,
        }
        .to_be_bytes();
        swap_guid(&mut guid);
        guid
    }
}

/// Converts between the order in which a GUID is written as text and the one in which GPT stores it.
pub(crate) fn swap_guid(guid: &mut Guid) {
    guid[..4].reverse();
    guid[4..6].reverse();
    guid[6..8].reverse();
}

/// Reads a GUID from text such as `C12A7328-F81F-11D2-BA4B-00A0C93EC93B`.
pub fn parse_guid(text: &str) -> Option<Guid> {
    let bytes = data_encoding::HEXLOWER_PERMISSIVE.decode(text.replace('-', "").as_bytes()).ok()?;
    let mut guid = bytes.try_into().ok()?;
    swap_guid(&mut guid);
    Some(guid)
}

/// Where the first ESP is in any table. On the ISO it is not where [`Part::Esp`] says.
pub fn find_esp(disk: &File) -> Result<Range<u64>, LayoutError> {
    let table = Table::read(disk)?;
    let mut entries = table.gpt.iter().map(|(_, entry)| entry);
    let esp = entries.find(|entry| entry.partition_type_guid == Part::Esp.type_guid());
    Ok(esp.and_then(|entry| table.bytes_of(entry)).ok_or_else(|| io::Error::other("it has no ESP"))?)
}

/// Marks random bytes as a version 4 GUID.
pub(crate) fn as_guid(mut bytes: [u8; 16]) -> Guid {
    bytes[7] = bytes[7] & 0x0f | 0x40;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    bytes
}

#[derive(Debug, thiserror::Error)]
pub enum LayoutError {
    #[error("the disk has {} MiB and Billet needs {} MiB; use a larger disk", .0 / MIB, MIN_DISK / MIB)]
    TooSmall(u64),
    #[error("partition {0} is not part of Billet's layout; Billet needs the whole disk and will not overwrite it")]
    Foreign(u32),
    #[error("the partition table is unusable: {0}")]
    Table(#[from] gptman::Error),
    #[error("the partition table has entries of an unusual size, number or place")]
    Unusual,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Whether a table's header is in this sector, and its checksums are right. It is an error if it has a shape at which
/// gptman panics, as that of any disk in the machine may.
fn is_whole_copy(mut disk: &File, sector: u64, place: u64) -> Result<bool, LayoutError> {
    const ENTRIES: RangeInclusive<u32> = 8..=4096;
    disk.seek(SeekFrom::Start(place * sector))?;
    let Ok(header) = GPTHeader::read_from(&mut disk) else { return Ok(false) };
    let is_usual = header.size_of_partition_entry == 128 && ENTRIES.contains(&header.number_of_partition_entries);
    let first = if place == 1 { header.primary_lba } else { header.backup_lba };
    if !is_usual || first != 1 || header.partition_entry_lba >= 1 << 50 {
        return Err(LayoutError::Unusual);
    }
    let Ok(entries) = header.read_partitions(&mut disk, sector) else { return Ok(false) };
    let is_in_reach = |entry: &GPTPartitionEntry| entry.starting_lba > 0 && entry.ending_lba < u64::MAX;
    entries.iter().filter(|entry| entry.is_used()).all(is_in_reach).then_some(true).ok_or(LayoutError::Unusual)
}

/// A partition table in memory. Nothing reaches the disk before [`Table::write`].
#[derive(Debug)]
pub struct Table {
    pub(crate) gpt: GPT,
    pub(crate) disk_size: u64,
}

impl Table {
    /// The table of an image: the ESP and root A.
    pub fn for_image(mut disk: &File, sector: u16, mut random: impl FnMut() -> [u8; 16]) -> Result<Self, LayoutError> {
        let gpt = GPT::new_from(&mut disk, sector.into(), as_guid(random()))?;
        let mut table = Self { gpt, disk_size: disk.seek(SeekFrom::End(0))? };
        for part in [Part::Esp, Part::RootA] {
            table.set(part, as_guid(random()));
        }
        Ok(table)
    }

    pub fn read(mut disk: &File) -> Result<Self, LayoutError> {
        let disk_size = disk.seek(SeekFrom::End(0))?;
        for sector in [512, 4096] {
            if is_whole_copy(disk, sector, 1)? || is_whole_copy(disk, sector, (disk_size / sector).saturating_sub(1))? {
                return Ok(Self { gpt: GPT::read_from(&mut disk, sector)?, disk_size });
            }
        }
        Ok(Self { gpt: GPT::find_from(&mut disk)?, disk_size })
    }

    pub fn guid(&self, part: Part) -> Option<Guid> {
        self.entry(part).map(|entry| entry.unique_partition_guid)
    }

    pub fn extent(&self, part: Part) -> Option<Range<u64>> {
        self.bytes_of(self.entry(part)?)
    }

    /// The logical sector size that the table is laid out for.
    pub fn sector_size(&self) -> u64 {
        self.gpt.sector_size
    }

    pub fn partitions(&self) -> usize {
        self.gpt.iter().filter(|(_, entry)| entry.is_used()).count()
    }

    /// The number of a partition that is not part of the layout.
    pub fn stranger(&self) -> Option<u32> {
        let is_ours = |number: u32, part: Part| {
            part.number() == number && self.extent(part).is_some_and(|extent| extent.start == part.start())
        };
        let mut used = self.gpt.iter().filter(|(_, entry)| entry.is_used()).map(|(number, _)| number);
        used.find(|number| !Part::ALL.into_iter().any(|part| is_ours(*number, part)))
    }

    pub(crate) fn bytes_of(&self, entry: &GPTPartitionEntry) -> Option<Range<u64>> {
        let sector = self.gpt.sector_size;
        Some(entry.starting_lba.checked_mul(sector)?..entry.ending_lba.checked_add(1)?.checked_mul(sector)?)
    }

    fn entry(&self, part: Part) -> Option<&GPTPartitionEntry> {
        let (_, entry) = self.gpt.iter().find(|(number, _)| *number == part.number())?;
        (entry.partition_type_guid == part.type_guid()).then_some(entry)
    }

    fn set(&mut self, part: Part, guid: Guid) {
        let extent = part.extent(self.disk_size);
        self.gpt[part.number()] = GPTPartitionEntry {
            partition_type_guid: part.type_guid(),
            unique_partition_guid: guid,
            starting_lba: extent.start / self.gpt.sector_size,
            ending_lba: extent.end / self.gpt.sector_size - 1,
            attribute_bits: 0,
            partition_name: part.label().into(),
        };
    }

    /// Adds the partitions that are missing and grows DATA to the end of the disk. On the first boot it also
    /// replaces every GUID, which all copies of an image share. Returns the partitions that it added or grew.
    pub fn complete(&mut self, mut random: impl FnMut() -> [u8; 16]) -> Result<Vec<Part>, LayoutError> {
        if self.disk_size < MIN_DISK {
            return Err(LayoutError::TooSmall(self.disk_size));
        }
        if let Some(number) = self.stranger() {
            return Err(LayoutError::Foreign(number));
        }
        let first_boot = self.entry(Part::State).is_none();
        if first_boot {
            self.gpt.header.disk_guid = as_guid(random());
        }
        let mut changed = Vec::new();
        for part in Part::ALL {
            let short = self.extent(part).is_none_or(|extent| extent.end < part.extent(self.disk_size).end);
            if short {
                changed.push(part);
            }
            if short || first_boot {
                let guid = self.guid(part).filter(|_| !first_boot).unwrap_or_else(|| as_guid(random()));
                self.set(part, guid);
            }
        }
        Ok(changed)
    }

    /// Writes the backup copy, syncs, and only then touches the primary, so that a power cut leaves one whole.
    /// A copy that is already right is left alone.
    pub fn write(&mut self, disk: &File) -> Result<(), LayoutError> {
        for (offset, bytes) in self.copies()? {
            let mut old = vec![0; bytes.len()];
            if disk.read_exact_at(&mut old, offset).is_err() || old != bytes {
                write_pages(disk, &bytes, offset, self.disk_size)?;
                disk.sync_all()?;
            }
        }
        Ok(())
    }

    /// The two copies with their offsets, the backup first.
    pub(crate) fn copies(&mut self) -> Result<[(u64, Vec<u8>); 2], LayoutError> {
        let sector = self.gpt.sector_size;
        let mut ends = Ends { size: self.disk_size, position: 0, front: Vec::new(), back: Vec::new() };
        self.gpt.header.update_from(&mut ends, sector)?;
        self.gpt.write_into(&mut ends)?;
        GPT::write_protective_mbr_into(&mut ends, sector)?;
        let backup = (self.gpt.header.last_usable_lba + 1) * sector;
        let skip = usize::try_from(backup - (self.disk_size - MARGIN)).map_err(io::Error::other)?;
        Ok([(backup, ends.back.split_off(skip)), (0, ends.front)])
    }
}

/// Pads a copy of the table to whole pages. The kernel reads a page before it writes a part of it, and so could not
/// write over a sector that is unreadable. The padding lies in the margins, outside every partition.
fn write_pages(disk: &File, bytes: &[u8], offset: u64, disk_size: u64) -> io::Result<()> {
    let start = offset / 4096 * 4096;
    let end = (offset + bytes.len() as u64).next_multiple_of(4096).min(disk_size);
    let mut pages = io::Cursor::new(vec![0; usize::try_from(end - start).map_err(io::Error::other)?]);
    pages.set_position(offset - start);
    pages.write_all(bytes)?;
    disk.write_all_at(pages.get_ref(), start)
}

/// The first and last MiB of a disk, in memory: it takes the library's many small writes in any order.
struct Ends {
    size: u64,
    position: u64,
    front: Vec<u8>,
    back: Vec<u8>,
}

impl Write for Ends {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (end, offset) = match self.position.checked_sub(self.size - MARGIN) {
            Some(offset) => (&mut self.back, offset),
            None => (&mut self.front, self.position),
        };
        if offset >= MARGIN {
            return Err(io::Error::other("the table lies outside the first and last MiB of the disk"));
        }
        let mut cursor = io::Cursor::new(end);
        cursor.set_position(offset);
        cursor.write_all(bytes)?;
        self.position += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Ends {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = crate::seek::seek_within(self.size, self.position, to)?;
        Ok(self.position)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    const GIB: u64 = 1024 * MIB;
    const HEADER: usize = 92;

    pub fn counter(mut next: u8) -> impl FnMut() -> [u8; 16] {
        move || {
            next += 1;
            [next; 16]
        }
    }

    fn flashed(size: u64) -> File {
        let disk = tempfile::tempfile().unwrap();
        disk.set_len(IMAGE_SIZE).unwrap();
        Table::for_image(&disk, 512, counter(0)).unwrap().write(&disk).unwrap();
        disk.set_len(size).unwrap();
        disk
    }

    fn boot(disk: &File, seed: u8) -> Vec<Part> {
        let mut table = Table::read(disk).unwrap();
        let changed = table.complete(counter(seed)).unwrap();
        table.write(disk).unwrap();
        changed
    }

    #[test]
    fn the_first_boot_lays_out_the_disk_and_replaces_every_guid() {
        let disk = flashed(8 * GIB);
        let image = Table::read(&disk).unwrap();
        assert_eq!(boot(&disk, 100), [Part::RootB, Part::State, Part::StateSpare, Part::Data]);
        let table = Table::read(&disk).unwrap();
        let sizes = Part::ALL.map(|part| table.extent(part).map(|extent| (extent.end - extent.start) / MIB).unwrap());
        assert_eq!(sizes, [512, 1024, 1024, 64, 64, 5502]);
        assert!(Part::ALL.iter().all(|part| table.guid(*part) != image.guid(*part)));
        assert_ne!(table.gpt.header.disk_guid, image.gpt.header.disk_guid);
    }

    #[test]
    fn later_boots_change_nothing_until_the_disk_grows() {
        let disk = flashed(8 * GIB);
        boot(&disk, 100);
        let before = Table::read(&disk).unwrap();
        assert_eq!(boot(&disk, 200), []);
        disk.set_len(16 * GIB + 512).unwrap();
        assert_eq!(boot(&disk, 200), [Part::Data]);
        let after = Table::read(&disk).unwrap();
        assert_eq!(after.extent(Part::Data).unwrap().end, 16 * GIB - MIB);
        assert!(Part::ALL.iter().all(|part| after.guid(*part) == before.guid(*part)));
    }

    #[test]
    fn a_power_cut_after_any_sector_leaves_a_table_that_the_next_boot_finishes() {
        for cut in 0..=67 {
            let disk = flashed(8 * GIB);
            let mut table = Table::read(&disk).unwrap();
            table.complete(counter(100)).unwrap();
            let copies = table.copies().unwrap();
            let sectors = copies.iter().flat_map(|(offset, bytes)| (*offset..).step_by(512).zip(bytes.chunks(512)));
            sectors.take(cut).for_each(|(offset, bytes)| disk.write_all_at(bytes, offset).unwrap());
            boot(&disk, 200);
            assert_eq!(Table::read(&disk).unwrap().extent(Part::Data), Some(Part::Data.extent(8 * GIB)), "{cut}");
        }
    }

    #[test]
    fn no_single_sector_loses_the_table_or_makes_a_used_disk_look_new() {
        for sector in [512, 4096] {
            let disk = tempfile::tempfile().unwrap();
            disk.set_len(8 * GIB).unwrap();
            Table::for_image(&disk, sector, counter(0)).unwrap().write(&disk).unwrap();
            boot(&disk, 100);
            let whole = Table::read(&disk).unwrap().copies().unwrap();
            for (start, bytes) in &whole {
                for offset in (*start..start + bytes.len() as u64).step_by(sector.into()) {
                    disk.write_all_at(&vec![0xa5; sector.into()], offset).unwrap();
                    assert_eq!(boot(&disk, 200), [], "{offset}");
                    for (start, bytes) in &whole {
                        let mut now = vec![0; bytes.len()];
                        disk.read_exact_at(&mut now, *start).unwrap();
                        assert!(now == *bytes, "{offset}");
                    }
                }
            }
        }
    }

    #[test]
    fn a_small_disk_and_a_strangers_partition_are_refused() {
        let error = Table::read(&flashed(2 * GIB)).unwrap().complete(counter(0)).unwrap_err();
        assert_eq!(error.to_string(), "the disk has 2048 MiB and Billet needs 3714 MiB; use a larger disk");

        let mut table = Table::read(&flashed(8 * GIB)).unwrap();
        table.set(Part::RootB, [9; 16]);
        table.gpt[3].partition_type_guid = [7; 16];
        assert!(matches!(table.complete(counter(0)), Err(LayoutError::Foreign(3))));
    }

    #[test]
    fn guids_are_stored_mixed_endian() {
        let stored = *b"\x28\x73\x2a\xc1\x1f\xf8\xd2\x11\xba\x4b\x00\xa0\xc9\x3e\xc9\x3b";
        assert_eq!(parse_guid("C12A7328-F81F-11D2-BA4B-00A0C93EC93B"), Some(stored));
        assert_eq!(Part::Esp.type_guid(), stored);
    }

    /// The primary header of a host's disk, and its first entries.
    fn table_bytes() -> Vec<u8> {
        let (disk, mut front) = (flashed(8 * GIB), vec![0; 2048]);
        boot(&disk, 9);
        disk.read_exact_at(&mut front, 0).unwrap();
        [&front[512..512 + HEADER], &front[1024..]].concat()
    }

    /// A disk with those and the right checksums, and no backup.
    fn disk_with(bytes: &[u8]) -> Option<File> {
        let crc = |bytes: &[u8]| {
            let mut crc = flate2::Crc::new();
            crc.update(bytes);
            crc.sum().to_le_bytes()
        };
        let (mut header, mut entries) = (bytes.get(..HEADER)?.to_vec(), bytes[HEADER..].to_vec());
        let count = u32::from_le_bytes(*header[80..].first_chunk()?).min(256) as usize;
        entries.resize(256 * 128, 0);
        header[88..92].copy_from_slice(&crc(&entries[..count * 128]));
        header[16..20].fill(0);
        let (sum, disk) = (crc(&header), tempfile::tempfile().unwrap());
        header[16..20].copy_from_slice(&sum);
        disk.set_len(8 * GIB).and(disk.write_all_at(&header, 512)).and(disk.write_all_at(&entries, 1024)).unwrap();
        Some(disk)
    }

    #[test]
    fn a_whole_table_of_an_unusual_shape_is_refused_without_a_panic() {
        let only_one_at_sector_0 = vec![0; 1024 - 32];
        for (at, value) in [
            (84, &[0, 1][..]),
            (80, &[0xff; 4]),
            (80, &[0]),
            (24, &[9]),
            (72, &[0xff; 8]),
            (HEADER + 32, &only_one_at_sector_0),
        ] {
            let mut bytes = table_bytes();
            bytes[at..at + value.len()].copy_from_slice(value);
            assert!(matches!(Table::read(&disk_with(&bytes).unwrap()), Err(LayoutError::Unusual)), "{at}");
        }
    }

    #[test]
    fn fuzz_table() {
        billet_fuzz::run(&[table_bytes()], |bytes| {
            let Some(disk) = disk_with(bytes) else { return false };
            let Ok(mut table) = Table::read(&disk) else { return false };
            let _ = (table.entries(), find_esp(&disk), crate::mirror::Member::first(&table, [1; 16]));
            let _ = Table::read(&disk).unwrap().add_volume("a", MIB, [1; 16]);
            if table.complete(counter(20)).is_ok()
                && let Ok([(backup, back), (_, front)]) = table.copies()
            {
                assert!(front.len() as u64 <= MARGIN && backup >= 8 * GIB - MARGIN && back.len() as u64 <= MARGIN);
            }
            true
        });
    }
}
