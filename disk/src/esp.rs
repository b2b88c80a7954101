//! The EFI system partition: FAT32 with the boot loader, the kernel image, the site config and the record.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use fatfs::{Date, DateTime, FatType, FileSystem, FormatVolumeOptions, FsOptions, Time, TimeProvider};

use crate::layout::{self, IMAGE_SIZE, Part};
use crate::seek::seek_within;

/// The site config that an operator may put on the ESP.
pub const CONFIG: &str = "billet.toml";
/// The record that the host writes there.
pub const RECORD: &str = "host.yaml";
/// What firmware starts.
pub const LOADER: &str = if cfg!(target_arch = "aarch64") { ARM64_LOADER } else { AMD64_LOADER };
const AMD64_LOADER: &str = "EFI/BOOT/BOOTX64.EFI";
const ARM64_LOADER: &str = "EFI/BOOT/BOOTAA64.EFI";
/// A boot loader that is on trial, or the one before the present.
pub const NEXT_LOADER: &str = "EFI/BOOT/NEXT.EFI";

/// Where the firmware that can run this program looks for it. The PE header names the processor.
pub fn loader_path(program: &[u8]) -> &'static str {
    let header = || program.get(u32::from_le_bytes(*program.get(0x3c..)?.first_chunk()?) as usize..);
    if header().is_some_and(|header| header.starts_with(b"PE\0\0\x64\xaa")) { ARM64_LOADER } else { AMD64_LOADER }
}

/// The ESP of a disk or disk image that nothing has mounted.
pub struct Esp<'a> {
    files: FileSystem<Window<'a>>,
    window: Window<'a>,
}

impl<'a> Esp<'a> {
    /// Until [`Esp::close`] the partition has no boot sector. So it is whole, or it is no file system at all.
    pub fn format(disk: &'a File, sector: u16, volume_id: u32) -> io::Result<Self> {
        let options = FormatVolumeOptions::new().fat_type(FatType::Fat32).bytes_per_sector(sector);
        Self::format_at(disk, Part::Esp.extent(IMAGE_SIZE), options.bytes_per_cluster(4096).volume_id(volume_id))
    }

    /// The same for a file that is nothing but a small ESP.
    pub fn format_whole(file: &'a File, volume_id: u32) -> io::Result<Self> {
        Self::format_at(file, 0..file.metadata()?.len(), FormatVolumeOptions::new().volume_id(volume_id))
    }

    fn format_at(disk: &'a File, extent: Range<u64>, options: FormatVolumeOptions) -> io::Result<Self> {
        disk.write_all_at(&[0; 512], extent.start)?;
        disk.sync_all()?;
        let window = Window { disk, extent, position: 0, notes: Rc::default() };
        window.notes.borrow_mut().boot_sector = vec![0; 512];
        fatfs::format_volume(window.clone(), options.volume_label(*b"BILLET     "))?;
        Ok(Self { files: FileSystem::new(window.clone(), FsOptions::new().time_provider(&OneDay))?, window })
    }

    pub fn open(disk: &'a File) -> io::Result<Self> {
        Self::open_at(disk, layout::find_esp(disk).map_err(io::Error::other)?)
    }

    /// Opens the device of an ESP.
    pub fn open_partition(mut partition: &'a File) -> io::Result<Self> {
        Self::open_at(partition, 0..partition.seek(SeekFrom::End(0))?)
    }

    fn open_at(disk: &'a File, extent: Range<u64>) -> io::Result<Self> {
        let window = Window { disk, extent, position: 0, notes: Rc::default() };
        Ok(Self { files: FileSystem::new(window.clone(), FsOptions::new().time_provider(&OneDay))?, window })
    }

    /// Opens the device of an ESP for changes that a power cut can stop anywhere, though FAT has no journal: each
    /// sector is synced before the next is touched, so clusters are taken before an entry names them.
    pub fn in_order(partition: &'a File) -> io::Result<Self> {
        let esp = Self::open_partition(partition)?;
        esp.window.notes.borrow_mut().order = WriteOrdering::Sectors;
        Ok(esp)
    }

    /// Creates or overwrites a small file on the device of an ESP, so that a power cut can tear only its text.
    /// No cluster is freed: shorter text is filled up with blank lines.
    pub fn rewrite(partition: &'a File, name: &str, text: &str) -> io::Result<()> {
        let esp = Self::in_order(partition)?;
        let mut file = esp.files.root_dir().create_file(name)?;
        let old = file.seek(SeekFrom::End(0))?;
        file.rewind()?;
        io::copy(&mut text.as_bytes().chain(io::repeat(b'\n')).take(old.max(text.len() as u64)), &mut file)?;
        file.flush()?;
        drop(file);
        esp.close()
    }

    /// Fills a file that nothing relies on, in the clusters that it has. One that was cut short, and so has more of
    /// them than its size says, uses those too. It is on the disk when this returns.
    pub fn overwrite(&self, path: &str, source: &mut dyn Read) -> io::Result<()> {
        let (mut file, notes) = (self.files.root_dir().create_file(path)?, &self.window.notes);
        // With its first cluster on record, a cut loses none of those that follow.
        io::copy(&mut (&mut *source).take(1), &mut file).and_then(|_| file.flush())?;
        let usual =
            std::mem::replace(&mut notes.borrow_mut().order, WriteOrdering::Table(self.window.first_table()?, None));
        let copied = io::copy(source, &mut file).and_then(|_| self.window.disk.sync_data());
        notes.borrow_mut().order = usual;
        copied.and_then(|()| file.truncate()).and_then(|()| file.flush()).and_then(|()| self.window.disk.sync_data())
    }

    pub fn reader(&self, path: &str) -> io::Result<impl Read> {
        self.files.root_dir().open_file(path)
    }

    pub fn names(&self, folder: &str) -> io::Result<Vec<String>> {
        let entries = self.files.root_dir().open_dir(folder)?.iter().collect::<io::Result<Vec<_>>>()?;
        Ok(entries.iter().filter(|entry| entry.is_file()).map(|entry| entry.file_name()).collect())
    }

    pub fn rename(&self, folder: &str, from: &str, to: &str) -> io::Result<()> {
        let folder = self.files.root_dir().open_dir(folder)?;
        folder.rename(from, &folder, to).and_then(|()| self.window.disk.sync_data())
    }

    /// Gives each of two files the other's contents. It writes one sector, so a power cut leaves both as they were, or
    /// both exchanged. Their names must be short ones, in capitals.
    pub fn exchange(&self, paths: [&str; 2]) -> io::Result<()> {
        const ENTRY: usize = 32;
        let mut places = [0; 2];
        for (path, place) in paths.iter().zip(&mut places) {
            // The search for a file ends with reading its entry.
            self.files.root_dir().open_file(path)?;
            *place = self.window.notes.borrow().last_read;
        }
        let (start, mut sector) = (places[0] / 512 * 512, [0; 512]);
        self.window.disk.read_exact_at(&mut sector, start)?;
        let [first, second] = places.map(|place| usize::try_from(place % 512).unwrap_or(0) / ENTRY * ENTRY);
        let has_name = |at: usize, path: &str| {
            let (stem, ending) = path.rsplit('/').next().and_then(|name| name.split_once('.')).unwrap_or_default();
            sector[at..].starts_with(format!("{stem:8}{ending:3}").as_bytes())
        };
        if places[1] / 512 * 512 != start || !has_name(first, paths[0]) || !has_name(second, paths[1]) {
            return Err(io::Error::other(format!("{} and {} are not listed side by side", paths[0], paths[1])));
        }
        // The two halves of the first cluster's number, and the size.
        (20..22).chain(26..ENTRY).for_each(|byte| sector.swap(first + byte, second + byte));
        self.window.disk.write_all_at(&sector, start).and_then(|()| self.window.disk.sync_data())
    }

    /// The path of every file, down to eight folders deep.
    pub fn paths(&self) -> io::Result<Vec<String>> {
        let (mut paths, mut pending) = (Vec::new(), vec![(String::new(), self.files.root_dir())]);
        while let Some((above, folder)) = pending.pop() {
            for entry in folder.iter() {
                let entry = entry?;
                let path = format!("{above}{}", entry.file_name());
                if entry.is_file() {
                    paths.push(path);
                } else if !path.ends_with('.') && path.matches('/').count() < 8 {
                    pending.push((path + "/", entry.to_dir()));
                }
            }
        }
        Ok(paths)
    }

    /// A file, if it is there, to just past `limit`.
    pub fn read_up_to(&self, limit: usize, path: &str) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        match self.files.root_dir().open_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => file?.take(limit as u64 + 1).read_to_end(&mut bytes).map(|_| Some(bytes)),
        }
    }

    pub fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.files.root_dir().open_file(path)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Creates or replaces a file, and the folders above it.
    pub fn write(&self, path: &str, bytes: &[u8]) -> io::Result<()> {
        for (end, _) in path.match_indices('/') {
            self.create_folder(&path[..end])?;
        }
        let mut file = self.files.root_dir().create_file(path)?;
        file.truncate()?;
        file.write_all(bytes)?;
        file.flush()
    }

    /// fatfs gives a new folder's `.` and `..` long names, and lets `..` name the root by its cluster. FAT allows
    /// neither, and fsck would "repair" the folder. So its first four entries are rewritten.
    fn create_folder(&self, path: &str) -> io::Result<()> {
        let Window { disk, notes, .. } = &self.window;
        notes.borrow_mut().writes.clear();
        self.files.root_dir().create_dir(path)?;
        for offset in notes.borrow().writes.iter().copied().filter(|offset| offset % 512 == 0) {
            let mut entries = [[0; 32]; 4];
            disk.read_exact_at(entries.as_flattened_mut(), offset)?;
            let [mut first, own, mut second, mut parent] = entries;
            if own.starts_with(b".  ") && parent.starts_with(b".. ") {
                const DELETED: u8 = 0xe5;
                (first[0], second[0]) = (DELETED, DELETED);
                if !path.contains('/') {
                    [20, 21, 26, 27].into_iter().for_each(|cluster_byte| parent[cluster_byte] = 0);
                }
                disk.write_all_at([own, parent, first, second].as_flattened(), offset)?;
            }
        }
        Ok(())
    }

    /// Finishes writing.
    pub fn close(self) -> io::Result<()> {
        self.files.unmount()?;
        let Window { disk, extent, notes, .. } = self.window;
        disk.sync_all()?;
        disk.write_all_at(&notes.borrow().boot_sector, extent.start)?;
        disk.sync_all()
    }
}

/// The date of every file: fixed, so that builds repeat, and a real one. Left alone, fatfs writes day 0 of month 0.
/// Firmware refuses to rename such a file, and renaming is how the boot loader counts tries.
#[derive(Debug)]
struct OneDay;

impl TimeProvider for OneDay {
    fn get_current_date(&self) -> Date {
        Date { year: 2026, month: 1, day: 1 }
    }

    fn get_current_date_time(&self) -> DateTime {
        DateTime { date: self.get_current_date(), time: Time { hour: 0, min: 0, sec: 0, millis: 0 } }
    }
}

/// The ESP's bytes of a disk, as a stream of their own.
#[derive(Clone)]
struct Window<'a> {
    disk: &'a File,
    extent: Range<u64>,
    position: u64,
    notes: Rc<RefCell<Notes>>,
}

#[derive(Default)]
struct Notes {
    /// The disk offsets at which writes began.
    writes: Vec<u64>,
    last_read: u64,
    /// That of a new file system, while it is held back.
    boot_sector: Vec<u8>,
    order: WriteOrdering,
}

/// Which writes must reach the disk in the order in which they are made.
#[derive(Default)]
enum WriteOrdering {
    #[default]
    None,
    Sectors,
    /// Those to the bytes of the first allocation table, whose sector that was written last is noted.
    Table(Range<u64>, Option<u64>),
}

impl Window<'_> {
    fn size(&self) -> u64 {
        self.extent.end.saturating_sub(self.extent.start)
    }

    /// Where on the disk the first allocation table is, by the boot sector.
    fn first_table(&self) -> io::Result<Range<u64>> {
        let mut head = [0; 40];
        self.disk.read_exact_at(&mut head, self.extent.start)?;
        let number = |at: Range<usize>| head[at].iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte));
        let (sector, length) = (number(11..13), Some(number(22..24)).filter(|n| *n > 0).unwrap_or(number(36..40)));
        let start = self.extent.start + sector * number(14..16);
        Ok(start..start + sector * length)
    }

    /// How many of `wanted` bytes the partition has left, and their offset on the disk.
    fn next(&self, wanted: usize) -> (usize, u64) {
        let room = usize::try_from(self.size() - self.position).unwrap_or(usize::MAX);
        (wanted.min(room), self.extent.start + self.position)
    }
}

impl Notes {
    fn held_from(&mut self, position: u64) -> Option<&mut [u8]> {
        self.boot_sector.get_mut(usize::try_from(position).ok()?..).filter(|rest| !rest.is_empty())
    }
}

impl Read for Window<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let (length, offset) = self.next(bytes.len());
        self.notes.borrow_mut().last_read = offset;
        let done = match self.notes.borrow_mut().held_from(self.position) {
            Some(held) => (&*held).read(bytes)?,
            None => self.disk.read_at(&mut bytes[..length], offset)?,
        };
        self.position += done as u64;
        Ok(done)
    }
}

impl Write for Window<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let ((length, offset), mut notes) = (self.next(bytes.len()), self.notes.borrow_mut());
        let before = notes.writes.last().copied();
        let before = match &mut notes.order {
            WriteOrdering::Sectors => before,
            WriteOrdering::Table(table, last) if table.contains(&offset) => last.replace(offset).or(before),
            _ => None,
        };
        if before.is_some_and(|before| before / 512 != offset / 512) {
            self.disk.sync_data()?;
        }
        notes.writes.push(offset);
        let done = match notes.held_from(self.position) {
            Some(mut held) => held.write(bytes)?,
            None => self.disk.write_at(&bytes[..length], offset)?,
        };
        self.position += done as u64;
        Ok(done)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Window<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = seek_within(self.size(), self.position, to)?;
        Ok(self.position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exchange_of_the_loaders_changes_one_sector_and_leaves_a_sound_file_system() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(4 << 20).unwrap();
        let (old, new) = (vec![1; 90_000], vec![2; 130_000]);
        let esp = Esp::format_whole(file.as_file(), 1).unwrap();
        esp.write(LOADER, &old).and_then(|()| esp.close()).unwrap();
        let esp = Esp::in_order(file.as_file()).unwrap();
        esp.overwrite(NEXT_LOADER, &mut &new[..]).unwrap();
        let before = std::fs::read(file.path()).unwrap();
        esp.exchange([LOADER, NEXT_LOADER]).unwrap();
        let after = std::fs::read(file.path()).unwrap();
        assert_eq!(before.chunks(512).zip(after.chunks(512)).filter(|(one, other)| one != other).count(), 1);
        assert!(esp.read(LOADER).unwrap() == new && esp.read(NEXT_LOADER).unwrap() == old);
        esp.close().unwrap();
        let check = std::process::Command::new("/usr/sbin/fsck.fat").arg("-n").arg(file.path()).output();
        assert!(check.expect("install the package dosfstools").status.success());
    }

    #[test]
    fn files_have_dates_that_firmware_takes() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(4 << 20).unwrap();
        let esp = Esp::format_whole(&file, 1).unwrap();
        esp.write("made", b"with the image").unwrap();
        esp.close().unwrap();
        let esp = Esp::in_order(&file).unwrap();
        esp.overwrite("added", &mut &b"by a host"[..]).unwrap();
        let entries: Vec<_> = esp.files.root_dir().iter().map(Result::unwrap).collect();
        let dates = entries.iter().flat_map(|entry| [entry.created().date, entry.modified().date, entry.accessed()]);
        assert_eq!(dates.map(|date| (date.month, date.day)).collect::<Vec<_>>(), [(1, 1); 6]);
    }
}
