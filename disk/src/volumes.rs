//! The partition table of a disk that holds volumes.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;

use gptman::{GPT, GPTPartitionEntry};

use crate::layout::{LayoutError, MARGIN, Table, as_guid, swap_guid};

/// What comes before the volume's name in its partition's.
pub const PREFIX: &str = "BILLET-VOL-";
/// `b111e704-6c1d-4f0a-9d52-7a3e58c4d2b6`, as GPT stores it.
const TYPE: [u8; 16] = 0x04e711b1_1d6c_0a4f_9d52_7a3e58c4d2b6_u128.to_be_bytes();
/// The first of the attributes that GPT leaves to a partition's type. Only a partition that has it is ever formatted.
const UNFINISHED: u64 = 1 << 48;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub number: u32,
    /// `None` if it is somebody else's.
    pub volume: Option<String>,
    /// Its GUID, in hexadecimal.
    pub id: String,
    pub extent: Range<u64>,
    pub is_unfinished: bool,
}

/// A few words on a disk with these partitions.
pub fn describe(entries: &[Entry]) -> String {
    let names: Vec<&str> = entries.iter().map(|entry| entry.volume.as_deref().unwrap_or("another partition")).collect();
    format!("a Billet host's volumes: {}", names.join(", "))
}

impl Table {
    pub fn empty(mut disk: &File, sector: u16, random: [u8; 16]) -> Result<Self, LayoutError> {
        let gpt = GPT::new_from(&mut disk, sector.into(), as_guid(random))?;
        Ok(Self { gpt, disk_size: disk.seek(SeekFrom::End(0))? })
    }

    pub fn entries(&self) -> Vec<Entry> {
        let read = |(number, entry): (u32, &GPTPartitionEntry)| {
            let name = entry.partition_name.as_str().strip_prefix(PREFIX);
            let mut id = entry.unique_partition_guid;
            swap_guid(&mut id);
            Entry {
                number,
                volume: name.filter(|_| entry.partition_type_guid == TYPE).map(String::from),
                id: data_encoding::HEXLOWER.encode(&id),
                extent: self.bytes_of(entry).filter(|extent| !extent.is_empty()).unwrap_or_default(),
                is_unfinished: entry.attribute_bits & UNFINISHED != 0,
            }
        };
        self.gpt.iter().filter(|(_, entry)| entry.is_used()).map(read).collect()
    }

    /// Adds an unfinished partition behind all others. `size` is in whole MiB.
    pub fn add_volume(&mut self, volume: &str, size: u64, random: [u8; 16]) -> Result<Entry, LayoutError> {
        let full = || io::Error::other("the disk has no room for another partition");
        let last = self.entries().iter().map(|entry| entry.extent.end).max().unwrap_or(0);
        let start = last.min(self.disk_size).max(MARGIN).next_multiple_of(MARGIN);
        let end =
            start.checked_add(size).filter(|end| *end <= self.disk_size.saturating_sub(MARGIN)).ok_or_else(full)?;
        let (number, _) = self.gpt.iter().find(|(_, entry)| entry.is_unused()).ok_or_else(full)?;
        self.gpt[number] = GPTPartitionEntry {
            partition_type_guid: TYPE,
            unique_partition_guid: as_guid(random),
            starting_lba: start / self.gpt.sector_size,
            ending_lba: end / self.gpt.sector_size - 1,
            attribute_bits: UNFINISHED,
            partition_name: format!("{PREFIX}{volume}").as_str().into(),
        };
        Ok(self.entries().into_iter().find(|entry| entry.number == number).ok_or_else(full)?)
    }

    pub fn finish_volume(&mut self, number: u32) {
        for (_, entry) in self.gpt.iter_mut().filter(|(own, _)| *own == number) {
            entry.attribute_bits &= !UNFINISHED;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::contents::{Found, examine};

    const MIB: u64 = 1 << 20;

    fn disk_with_two(sector: u16) -> (File, Table) {
        let disk = tempfile::tempfile().unwrap();
        disk.set_len(102 * MIB).unwrap();
        let mut table = Table::empty(&disk, sector, [1; 16]).unwrap();
        table.add_volume("db", 40 * MIB, [2; 16]).unwrap();
        table.finish_volume(1);
        assert!(table.add_volume("logs", 61 * MIB, [3; 16]).is_err());
        table.add_volume("logs", 60 * MIB, [3; 16]).unwrap();
        table.write(&disk).unwrap();
        (disk, table)
    }

    #[test]
    fn volumes_lie_one_behind_the_other_and_are_found_again() {
        for sector in [512, 4096] {
            let Found::Volumes(entries) = examine(&disk_with_two(sector).0).unwrap() else { panic!("{sector}") };
            let facts: Vec<_> =
                entries.iter().map(|e| (e.volume.as_deref(), e.extent.clone(), e.is_unfinished)).collect();
            assert_eq!(facts, [(Some("db"), MIB..41 * MIB, false), (Some("logs"), 41 * MIB..101 * MIB, true)]);
            assert_eq!(entries[0].id, "02020202020242028202020202020202");
        }
    }

    #[test]
    fn the_backup_of_the_table_serves_unless_the_disk_has_been_put_to_other_use() {
        let (disk, table) = disk_with_two(512);
        disk.write_all_at(&[0; 32 << 10], 0).unwrap();
        assert_eq!(examine(&disk).unwrap(), Found::Volumes(table.entries()));
        disk.write_all_at(b"another format", 0).unwrap();
        assert_eq!(examine(&disk).unwrap(), Found::Foreign("data of an unknown kind".into()));
    }
}
