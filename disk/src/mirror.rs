//! A member of a mirrored system disk: an ordinary Billet disk, with the header of an md RAID 1 before its ESP.
//!
//! The array begins with the ESP and ends with DATA, so firmware boots either member as it would any disk. The header is
//! md's version 1.2 (`linux/raid/md_p.h`) with a write-intent bitmap, and the kernel keeps both up to date.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::layout::{Guid, MARGIN, Part, Table};

/// Where the part of a disk begins that md takes for the member.
const START: u64 = MARGIN / 2;
const HEADER_AT: u64 = START + 4096;
const MAGIC: u32 = 0xa92b_4efc;
const BITMAP_MAGIC: u32 = 0x6d74_6962;
const BITMAP_CHUNK: u32 = 64 << 20;
/// Each disk that joins takes the next number, so that one which was replaced is not mistaken for its successor.
const NUMBERS: u32 = 128;
const SPARE: u16 = 0xffff;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Member {
    pub array: [u8; 16],
    /// The array's, in bytes.
    pub size: u64,
    /// The GUID of the disk's ESP. Flashing changes that, and so ends the membership.
    pub esp: Guid,
    pub number: u32,
    /// How often the array had changed when this was last written.
    pub events: u64,
    /// The numbers of the disks that were in the array then.
    pub active: Vec<u32>,
}

/// The bytes of a disk that md takes for a member of an array of this size.
pub fn extent(size: u64) -> Range<u64> {
    START..Part::Esp.start() + size
}

/// Where a partition is in an array of this size.
pub fn partition(part: Part, size: u64) -> Range<u64> {
    let on_disk = part.extent(extent(size).end + MARGIN);
    on_disk.start - Part::Esp.start()..on_disk.end - Part::Esp.start()
}

fn field<const N: usize>(header: &[u8], offset: usize) -> [u8; N] {
    header.get(offset..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

fn checksum(header: &[u8]) -> u32 {
    let words = header.chunks(4).enumerate().filter(|(index, _)| *index != 216 / 4);
    let sum: u64 = words.map(|(_, word)| u64::from(u32::from_le_bytes(field(&[word, &[0; 2]].concat(), 0)))).sum();
    u32::from_le_bytes(field(&((sum & 0xffff_ffff) + (sum >> 32)).to_le_bytes(), 0))
}

impl Member {
    /// The only member of a new array over a disk that is laid out.
    pub fn first(table: &Table, array: [u8; 16]) -> Option<Self> {
        let size = table.extent(Part::Data)?.end.checked_sub(Part::Esp.start())?;
        Some(Self { array, size, esp: table.guid(Part::Esp)?, number: 0, events: 1, active: vec![0] })
    }

    /// One that has no data yet, for the array that this is in.
    pub fn successor(&self, esp: Guid) -> Self {
        let number = (self.number + 1) % NUMBERS;
        Self { esp, number, events: 0, active: vec![self.number], ..self.clone() }
    }

    /// The header, even if the disk has no table.
    pub fn read_header(disk: &File) -> Option<Self> {
        let mut block = [0; 4096];
        disk.read_exact_at(&mut block, HEADER_AT).ok()?;
        let small = |offset: usize| u32::from_le_bytes(field(&block, offset));
        let large = |offset: usize| u64::from_le_bytes(field(&block, offset));
        let header = block.get(..256 + 2 * usize::try_from(small(220)).ok()?)?;
        let roles = header[256..].chunks(2).map(|role| u16::from_le_bytes(field(role, 0)));
        let size = large(80).min(1 << 50) * 512;
        let is_possible = small(160) < NUMBERS && !partition(Part::Data, size).is_empty();
        (small(0) == MAGIC && small(216) == checksum(header) && is_possible).then(|| Self {
            array: field(header, 16),
            size,
            esp: field(header, 168),
            number: small(160),
            events: large(200),
            active: (0..).zip(roles).filter(|(_, role)| *role < 2).map(|(number, _)| number).collect(),
        })
    }

    pub fn read(disk: &File) -> Option<Self> {
        let is_current = |member: &Self| Table::read(disk).is_ok_and(|table| table.guid(Part::Esp) == Some(member.esp));
        Self::read_header(disk).filter(is_current)
    }

    /// The bitmap goes first, so a disk that has the header has both.
    pub fn write(&self, disk: &File) -> io::Result<()> {
        let sectors = (self.size / 512).to_le_bytes();
        let put = |bytes: &mut [u8], fields: &[(usize, &[u8])]| {
            fields.iter().for_each(|(offset, value)| bytes[*offset..][..value.len()].copy_from_slice(value));
        };
        let mut bitmap = vec![0; usize::try_from(Part::Esp.start() - HEADER_AT - 4096).map_err(io::Error::other)?];
        put(&mut bitmap, &[(0, &BITMAP_MAGIC.to_le_bytes()), (4, &[4]), (8, &self.array), (40, &sectors)]);
        put(&mut bitmap, &[(24, &self.events.to_le_bytes()), (52, &BITMAP_CHUNK.to_le_bytes()), (56, &[5])]);

        let mut header = vec![0; 4096];
        // Version 1 with a bitmap, level 1, two disks, and the bitmap 8 sectors on.
        put(&mut header, &[(0, &MAGIC.to_le_bytes()), (4, &[1]), (8, &[1]), (72, &[1]), (92, &[2]), (96, &[8])]);
        put(&mut header, &[(16, &self.array), (32, b"billet"), (80, &sectors), (136, &sectors), (144, &[8])]);
        put(&mut header, &[(128, &((Part::Esp.start() - START) / 512).to_le_bytes()), (168, &self.esp)]);
        put(&mut header, &[(160, &self.number.to_le_bytes()), (200, &self.events.to_le_bytes())]);
        // Nothing needs a resync.
        put(&mut header, &[(208, &[0xff; 8]), (220, &NUMBERS.to_le_bytes())]);
        for number in 0..NUMBERS {
            let role = if self.active.contains(&number) { 0 } else { SPARE };
            put(&mut header, &[(256 + 2 * number as usize, &role.to_le_bytes())]);
        }
        let sum = checksum(&header[..256 + 2 * NUMBERS as usize]);
        put(&mut header, &[(216, &sum.to_le_bytes())]);

        for (bytes, offset) in [(bitmap, HEADER_AT + 4096), (header, HEADER_AT)] {
            disk.write_all_at(&bytes, offset)?;
            disk.sync_all()?;
        }
        Ok(())
    }

    /// Whether the array has run on this disk with no other, so that it may have data that no other has.
    pub fn ran_alone(&self) -> bool {
        self.active == [self.number]
    }

    pub fn counts(&self, other: &Self) -> bool {
        self.array == other.array && self.active.contains(&other.number)
    }

    /// Of the members `found`, this among them, the one whose data a boot from this one goes on with.
    ///
    /// Where two have each run alone, neither has all that was written. The boot then stays with its own.
    pub fn freshest<'a>(&'a self, found: impl IntoIterator<Item = &'a Self>) -> &'a Self {
        let follows_on = |other: &&Self| other.array == self.array && (self.counts(other) || !other.ran_alone());
        let later = found.into_iter().filter(follows_on).filter(|other| other.events > self.events);
        later.filter(|_| !self.ran_alone()).max_by_key(|other| other.events).unwrap_or(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::tests::counter;

    fn laid_out(seed: u8) -> (File, Table) {
        let disk = tempfile::tempfile().unwrap();
        disk.set_len((8 << 30) + 512).unwrap();
        let mut table = Table::for_image(&disk, 512, counter(0)).unwrap();
        table.complete(counter(seed)).unwrap();
        table.write(&disk).unwrap();
        (disk, table)
    }

    #[test]
    fn the_array_has_each_partition_where_the_disk_has_it() {
        let (disk, table) = laid_out(10);
        let member = Member::first(&table, [7; 16]).unwrap();
        member.write(&disk).unwrap();
        assert_eq!(Member::read(&disk), Some(member.clone()));
        for part in Part::ALL {
            let within = partition(part, member.size);
            assert_eq!(Some(within.start + MARGIN..within.end + MARGIN), table.extent(part));
        }
        assert_eq!(Table::read(&disk).unwrap().complete(counter(50)).unwrap(), []);
    }

    #[test]
    fn a_header_that_the_kernel_has_kept_opens_whole() {
        let disk = tempfile::tempfile().unwrap();
        disk.set_len(MARGIN).unwrap();
        disk.write_all_at(include_bytes!("../../tests/fixtures/v2/mirror/header"), HEADER_AT).unwrap();
        let member = Member::read_header(&disk).unwrap();
        assert_eq!((member.number, member.size >> 20, member.ran_alone()), (1, 3968, true));
    }

    #[test]
    fn a_header_that_is_damaged_or_of_an_earlier_install_makes_no_member() {
        let (disk, table) = laid_out(10);
        Member::first(&table, [7; 16]).unwrap().write(&disk).unwrap();
        laid_out(50).1.write(&disk).unwrap();
        assert!(Member::read(&disk).is_none() && Member::read_header(&disk).is_some());
        for offset in [0, 200, 220, 223, 300] {
            Member::first(&table, [7; 16]).unwrap().write(&disk).unwrap();
            disk.write_all_at(&[0x5a], HEADER_AT + offset).unwrap();
            assert_eq!(Member::read_header(&disk), None, "{offset}");
        }
    }

    #[test]
    fn a_boot_goes_on_with_the_latest_data_that_follows_from_its_own() {
        type Case = (u32, u64, &'static [u32]);
        let member = |(number, events, active): Case| Member {
            array: [1; 16],
            size: 0,
            esp: [0; 16],
            number,
            events,
            active: active.into(),
        };
        let cases: [(&str, &[Case], u32); 7] = [
            ("in step", &[(0, 9, &[0, 1]), (1, 9, &[0, 1])], 0),
            ("the booted one dropped out", &[(0, 9, &[0, 1]), (1, 20, &[1])], 1),
            ("the other dropped out", &[(0, 20, &[0]), (1, 9, &[0, 1])], 0),
            ("each ran alone", &[(0, 12, &[0]), (1, 20, &[1])], 0),
            ("it was replaced", &[(0, 9, &[0, 1]), (2, 30, &[1, 2])], 2),
            ("a replaced one ran alone for long", &[(1, 30, &[1, 2]), (0, 99, &[0])], 1),
            ("a new one has no data yet", &[(1, 0, &[0]), (0, 5, &[0])], 0),
        ];
        for (story, found, expected) in cases {
            let found: Vec<Member> = found.iter().copied().map(member).collect();
            assert_eq!(found[0].freshest(&found).number, expected, "{story}");
        }
        let stranger = Member { array: [2; 16], ..member((1, 99, &[0, 1])) };
        assert_eq!(member((0, 9, &[0, 1])).freshest([&stranger]).number, 0);
    }

    #[test]
    fn a_header_whose_array_has_no_room_for_the_partitions_is_none() {
        let disk = tempfile::tempfile().unwrap();
        for (size, is_member) in [(4 << 30, true), (1 << 30, false), (0, false)] {
            Member { array: [1; 16], size, esp: [2; 16], number: 0, events: 1, active: vec![0] }.write(&disk).unwrap();
            assert_eq!(Member::read_header(&disk).is_some(), is_member);
        }
    }

    /// An input is given the right checksum.
    #[test]
    fn fuzz_header() {
        let (disk, mut seed) = (tempfile::tempfile().unwrap(), vec![0; 512]);
        let member = Member { array: [1; 16], size: 4 << 30, esp: [2; 16], number: 0, events: 1, active: vec![0] };
        member.write(&disk).unwrap();
        disk.read_exact_at(&mut seed, HEADER_AT).unwrap();
        billet_fuzz::run(&[seed], |bytes| {
            let mut block = bytes.to_vec();
            block.resize(4096, 0);
            let length = (256 + 2 * u32::from_le_bytes(field(&block, 220)) as usize).min(4096);
            let sum = checksum(&block[..length]);
            block[216..220].copy_from_slice(&sum.to_le_bytes());
            disk.write_all_at(&block, HEADER_AT).unwrap();
            let Some(read) = Member::read_header(&disk) else { return false };
            let _ = (read.successor([3; 16]), read.freshest([&member]), member.freshest([&read]));
            assert!(Part::ALL.into_iter().all(|part| !partition(part, read.size).is_empty()));
            true
        });
    }
}
