//! The EFI system partition: FAT32 with the boot loader, the kernel image, the site config and the record.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use fatfs::{FatType, FileSystem, FormatVolumeOptions, FsOptions};

use crate::layout::{IMAGE_SIZE, Part};

/// The site config that an operator may put on the ESP.
pub const CONFIG: &str = "billet.toml";
/// The record that the host writes there.
pub const RECORD: &str = "host.yaml";

/// The ESP of a disk or disk image that nothing has mounted.
pub struct Esp<'a> {
    disk: &'a File,
    files: FileSystem<Window<'a>>,
    writes: Writes,
}

/// The disk offsets at which writes began.
type Writes = Rc<RefCell<Vec<u64>>>;

impl<'a> Esp<'a> {
    pub fn format(disk: &'a File, volume_id: u32) -> io::Result<Self> {
        let options = FormatVolumeOptions::new().fat_type(FatType::Fat32).bytes_per_cluster(4096);
        fatfs::format_volume(
            Window { disk, position: 0, writes: Writes::default() },
            options.volume_id(volume_id).volume_label(*b"BILLET     "),
        )?;
        Self::open(disk)
    }

    pub fn open(disk: &'a File) -> io::Result<Self> {
        let writes = Writes::default();
        let files = FileSystem::new(Window { disk, position: 0, writes: writes.clone() }, FsOptions::new())?;
        Ok(Self { disk, files, writes })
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
        self.writes.take();
        self.files.root_dir().create_dir(path)?;
        for offset in self.writes.take().into_iter().filter(|offset| offset % 512 == 0) {
            let mut entries = [[0; 32]; 4];
            self.disk.read_exact_at(entries.as_flattened_mut(), offset)?;
            let [mut first, own, mut second, mut parent] = entries;
            if own.starts_with(b".  ") && parent.starts_with(b".. ") {
                const DELETED: u8 = 0xe5;
                (first[0], second[0]) = (DELETED, DELETED);
                if !path.contains('/') {
                    [20, 21, 26, 27].into_iter().for_each(|cluster_byte| parent[cluster_byte] = 0);
                }
                self.disk.write_all_at([own, parent, first, second].as_flattened(), offset)?;
            }
        }
        Ok(())
    }

    /// Finishes writing. Dropping does too, but cannot report a failure.
    pub fn close(self) -> io::Result<()> {
        self.files.unmount()
    }
}

/// The ESP's bytes of a disk, as a stream of their own.
struct Window<'a> {
    disk: &'a File,
    position: u64,
    writes: Writes,
}

impl Window<'_> {
    fn size() -> u64 {
        Part::Esp.extent(IMAGE_SIZE).end - Part::Esp.start()
    }

    fn transfer(&mut self, wanted: usize, io: impl FnOnce(usize, u64) -> io::Result<usize>) -> io::Result<usize> {
        let room = usize::try_from(Self::size() - self.position).unwrap_or(usize::MAX);
        let done = io(wanted.min(room), Part::Esp.start() + self.position)?;
        self.position += done as u64;
        Ok(done)
    }
}

impl Read for Window<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let disk = self.disk;
        self.transfer(bytes.len(), |length, offset| disk.read_at(&mut bytes[..length], offset))
    }
}

impl Write for Window<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let disk = self.disk;
        self.writes.borrow_mut().push(Part::Esp.start() + self.position);
        self.transfer(bytes.len(), |length, offset| disk.write_at(&bytes[..length], offset))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Window<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = seek_within(Self::size(), self.position, to)?;
        Ok(self.position)
    }
}

/// Where a seek ends in a stream that cannot grow.
pub(crate) fn seek_within(size: u64, position: u64, to: SeekFrom) -> io::Result<u64> {
    let target = match to {
        SeekFrom::Start(offset) => Some(offset),
        SeekFrom::End(offset) => size.checked_add_signed(offset),
        SeekFrom::Current(offset) => position.checked_add_signed(offset),
    };
    target.filter(|target| *target <= size).ok_or_else(|| io::Error::other("seek outside the partition"))
}
