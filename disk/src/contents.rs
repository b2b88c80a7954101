//! What a disk holds, as far as it matters to whoever is about to write on it.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use crate::layout::{MARGIN, Part, Table};
use crate::volumes::Entry;

/// The label of `billet.iso`.
pub const ISO_LABEL: &str = "BILLET";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Found {
    Blank,
    /// Billet's image, never booted.
    Image,
    /// Billet's whole layout, with or without a file system on the ESP.
    Host {
        bootable: bool,
    },
    /// All of its partitions, of which at least one is a declared volume's.
    Volumes(Vec<Entry>),
    /// With its label.
    Iso(String),
    /// With a few words on what it is.
    Foreign(String),
}

/// Where a format has its mark, the mark, and its name.
const SIGNATURES: [(usize, &[u8], &str); 10] = [
    (0, b"LUKS\xba\xbe", "a LUKS volume"),
    (0, b"XFSB", "an XFS file system"),
    (0, b"bluestore", "a Ceph OSD"),
    (3, b"NTFS    ", "an NTFS file system"),
    (82, b"FAT32   ", "a FAT file system"),
    (512, b"LABELONE", "an LVM volume"),
    (1080, b"\x53\xef", "an ext4 file system"),
    (4086, b"SWAPSPACE2", "swap space"),
    (4096, b"\xfc\x4e\x2b\xa9", "a RAID member"),
    (65_600, b"_BHRfS_M", "a Btrfs file system"),
];

/// Every format marks the first or the last MiB of its disk, so whatever is unknown there counts as somebody's data.
pub fn examine(mut disk: &File) -> io::Result<Found> {
    if let Some(label) = iso_label(disk) {
        return Ok(Found::Iso(label));
    }
    let size = disk.seek(SeekFrom::End(0))?;
    let read = |offset: u64| {
        let mut bytes = vec![0; usize::try_from(MARGIN.min(size)).unwrap_or(0)];
        disk.read_exact_at(&mut bytes, offset).map(|()| bytes)
    };
    let (front, back) = (read(0)?, read(size.saturating_sub(MARGIN))?);
    let has = |offset: usize, mark: &[u8]| front.get(offset..).is_some_and(|bytes| bytes.starts_with(mark));
    if let Some((.., name)) = SIGNATURES.iter().find(|(offset, mark, _)| has(*offset, mark)) {
        return Ok(Found::Foreign((*name).into()));
    }
    let slots = front.get(446..510).filter(|_| has(510, b"\x55\xaa")).unwrap_or_default();
    let in_mbr = slots.chunks(16).filter(|slot| !matches!(slot[4], 0 | 0xee)).count();
    let is_clear = is_empty(&front[if slots.is_empty() { 0 } else { 512 }..]);
    // Whatever was written over a whole disk may have left the backup of an older table in place.
    let table = Table::read(disk).ok().filter(|_| is_clear || has(512, b"EFI PART") || has(4096, b"EFI PART"));
    let entries = table.as_ref().map(Table::entries).unwrap_or_default();
    if in_mbr == 0 && entries.iter().any(|entry| entry.volume.is_some()) {
        return Ok(Found::Volumes(entries));
    }
    Ok(match (in_mbr.max(table.as_ref().map_or(0, Table::partitions)), table) {
        (1.., Some(table)) if in_mbr == 0 && table.stranger().is_none() => match table.guid(Part::State) {
            Some(_) => Found::Host { bootable: has_boot_sector(disk)? },
            None if table.guid(Part::RootA).is_some() => Found::Image,
            None => Found::Foreign("an EFI system partition".into()),
        },
        (1, _) => Found::Foreign("1 partition".into()),
        (count @ 2.., _) => Found::Foreign(format!("{count} partitions")),
        _ if is_clear && is_empty(&back) => Found::Blank,
        _ => Found::Foreign("data of an unknown kind".into()),
    })
}

/// The volume's label, if the disk is an ISO 9660 volume.
pub fn iso_label(disk: &File) -> Option<String> {
    let mut descriptor = [0; 72];
    disk.read_exact_at(&mut descriptor, 32_768).ok()?;
    descriptor.starts_with(b"\x01CD001").then(|| String::from_utf8_lossy(&descriptor[40..]).trim().into())
}

fn has_boot_sector(disk: &File) -> io::Result<bool> {
    let mut mark = [0; 2];
    disk.read_exact_at(&mut mark, Part::Esp.start() + 510).map(|()| mark == [0x55, 0xaa])
}

/// Whether there is nothing but erased bytes, an empty table, or pieces of ours that a power cut has left.
fn is_empty(bytes: &[u8]) -> bool {
    bytes.chunks(128).all(|piece| {
        let is_our_entry = piece.get(56..70) == Some(b"B\0I\0L\0L\0E\0T\0-\0");
        [0, 0xff].iter().any(|erased| piece == &[*erased; 128][..piece.len()])
            || piece.starts_with(b"EFI PART")
            || is_our_entry
    })
}

/// Makes a disk blank. At no moment on the way does it look as if it held a bootable Billet host.
pub fn erase(mut disk: &File) -> io::Result<()> {
    let zeros = vec![0; usize::try_from(MARGIN).unwrap_or(0)];
    for offset in [Part::Esp.start(), disk.seek(SeekFrom::End(0))?.saturating_sub(MARGIN), 0] {
        disk.write_all_at(&zeros, offset)?;
        disk.sync_all()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::esp::Esp;
    use crate::layout::tests::counter;

    const SIZE: u64 = 8 << 30;

    fn disk(writes: &[(u64, &[u8])]) -> File {
        let disk = tempfile::tempfile().unwrap();
        disk.set_len(SIZE).unwrap();
        writes.iter().for_each(|(offset, bytes)| disk.write_all_at(bytes, *offset).unwrap());
        disk
    }

    #[test]
    fn one_unknown_byte_at_either_end_is_somebodys_data() {
        let foreign = |what: &str| Found::Foreign(what.into());
        for (writes, found) in [
            (&[][..], Found::Blank),
            (&[(0, &[0xff; 4096][..])], Found::Blank),
            (&[(0, b"boot code"), (510, b"\x55\xaa")], Found::Blank),
            (&[(450, b"\x83"), (510, b"\x55\xaa")], foreign("1 partition")),
            (&[(0, b"XFSB")], foreign("an XFS file system")),
            (&[(0, b"x")], foreign("data of an unknown kind")),
            (&[(MARGIN - 1, b"x")], foreign("data of an unknown kind")),
            (&[(SIZE - 8192, b"x")], foreign("data of an unknown kind")),
            (&[(32_768, b"\x01CD001"), (32_808, b"BILLET                          ")], Found::Iso(ISO_LABEL.into())),
        ] {
            let disk = disk(writes);
            assert_eq!(examine(&disk).unwrap(), found);
            erase(&disk).unwrap();
            assert_eq!(examine(&disk).unwrap(), Found::Blank);
        }
    }

    #[test]
    fn a_claim_that_is_cut_short_leaves_a_blank_disk_or_ours() {
        for (sector, seed) in [512, 4096].into_iter().flat_map(|sector| (0..40_u64).map(move |seed| (sector, seed))) {
            let disk = disk(&[]);
            let mut table = Table::for_image(&disk, sector, counter(0)).unwrap();
            table.complete(counter(100)).unwrap();
            let [backup, primary] = table.copies().unwrap();
            let (whole, (offset, torn)) = if seed % 2 == 0 { (None, backup) } else { (Some(backup), primary) };
            whole.iter().for_each(|(offset, bytes)| disk.write_all_at(bytes, *offset).unwrap());
            for (index, bytes) in (0..).zip(torn.chunks(512)) {
                if (seed * 64 + index).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 63 == 0 {
                    disk.write_all_at(bytes, offset + 512 * index).unwrap();
                }
            }
            let found = examine(&disk).unwrap();
            assert!(found == Found::Host { bootable: false } || (found == Found::Blank && whole.is_none()), "{seed}");
        }
    }

    #[test]
    fn a_disk_is_bootable_only_once_its_esp_is_closed() {
        let disk = disk(&[]);
        let mut table = Table::for_image(&disk, 4096, counter(0)).unwrap();
        table.write(&disk).unwrap();
        assert_eq!(examine(&disk).unwrap(), Found::Image);
        table.complete(counter(100)).unwrap();
        table.write(&disk).unwrap();
        let esp = Esp::format(&disk, 4096, 1).unwrap();
        esp.write("EFI/a", b"a").unwrap();
        assert_eq!(examine(&disk).unwrap(), Found::Host { bootable: false });
        esp.close().unwrap();
        assert_eq!(examine(&disk).unwrap(), Found::Host { bootable: true });
    }
}
