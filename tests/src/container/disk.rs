//! A container's disk: a loop device for each partition.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use billet_disk::layout::Part;
use billet_disk::verity::Verity;
use billet_qemu::{output, system_command};

use super::FIRST_ID;

/// It goes by itself once nothing has it open or mounted.
pub struct Loop {
    pub path: PathBuf,
    _open: File,
}

impl Loop {
    pub fn attach(file: &Path, extent: Range<u64>) -> Result<Self> {
        let place = [format!("--offset={}", extent.start), format!("--sizelimit={}", extent.end - extent.start)];
        let found = output(system_command("losetup", "mount")?.args(["--find", "--show"]).args(place).arg(file))?;
        let path = PathBuf::from(found.trim());
        let open = File::open(&path)?;
        output(system_command("losetup", "mount")?.arg("--detach").arg(&path))?;
        Ok(Self { path, _open: open })
    }
}

pub struct Disk(File, Vec<(Part, Loop)>);

impl Disk {
    /// Formats STATE and DATA if they are blank.
    pub fn attach(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        let attach = |part: Part| Ok((part, Loop::attach(path, part.extent(size))?));
        let parts = [Part::Esp, Part::RootA, Part::RootB, Part::State, Part::Data];
        let disk = Self(file, parts.into_iter().map(attach).collect::<Result<_>>()?);
        for part in [Part::State, Part::Data] {
            let mut superblock = [0; 1024];
            disk.0.read_exact_at(&mut superblock, part.start() + 1024)?;
            if superblock == [0; 1024] {
                let options = format!("root_owner={FIRST_ID}:{FIRST_ID},nodiscard,lazy_itable_init");
                let mut mke2fs = system_command("mke2fs", "e2fsprogs")?;
                mke2fs.args(["-q", "-t", "ext4", "-b", "4096", "-m", "0", "-O", "^has_journal", "-E", &options]);
                output(mke2fs.arg(disk.device(part)?))?;
            }
        }
        Ok(disk)
    }

    pub fn device(&self, part: Part) -> Result<&Path> {
        self.1.iter().find(|(own, _)| *own == part).map(|(_, device)| &*device.path).context("no such partition")
    }

    pub fn slot_with(&self, verity: &Verity) -> Result<Part> {
        let has_it = |slot: &Part| verity.is_on(&self.0, slot.start()).unwrap_or(false);
        [Part::RootA, Part::RootB].into_iter().find(has_it).context("no slot holds the root")
    }
}
