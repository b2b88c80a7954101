//! The disk or file that is to be erased: whether it may be, and what it holds.

use std::fs::{self, File};
use std::io::{ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use billet_disk::contents::{self, Found};
use billet_disk::layout::MIN_DISK;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use super::image::Image;

const HOST: &str = "a Billet host. Its key and all of DATA will be lost, with its local volumes and, on a control-plane \
                    host, etcd's data. The new key needs a new review";

pub struct Target {
    path: PathBuf,
    /// Held for this program alone. A file that is yet to be made has none.
    file: Option<File>,
    size: u64,
    /// A device's folder in sysfs.
    device: Option<PathBuf>,
    pub sector_size: Option<u16>,
}

fn attribute(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// QEMU holds its disks by locks on single bytes.
#[allow(clippy::cast_possible_truncation, reason = "small constants, whose type differs between Linux and macOS")]
fn has_byte_lock(file: &File) -> bool {
    let mut lock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(file, FcntlArg::F_GETLK(&mut lock)).is_ok() && lock.l_type != libc::F_UNLCK as libc::c_short
}

impl Target {
    pub fn open(path: &Path, image: &Path) -> Result<Self> {
        let new = Self { path: path.into(), file: None, size: 0, device: None, sector_size: None };
        ensure!(path != Path::new("-"), "the target is read back, so it cannot be standard output");
        let about = match fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let folder =
                    std::path::absolute(path)?.with_file_name("").canonicalize().context("it has no folder")?;
                ensure!(!folder.starts_with("/dev") || folder.starts_with("/dev/shm"), "there is no such device");
                return Ok(new);
            }
            about => about?,
        };
        let is_image = fs::metadata(image).is_ok_and(|image| (image.dev(), image.ino()) == (about.dev(), about.ino()));
        ensure!(!is_image, "this is the image itself");
        let is_device = about.file_type().is_block_device();
        // Only there can it be told whether a disk is in use.
        ensure!(
            !is_device || cfg!(target_os = "linux"),
            "only Linux flashes a disk; flash a file, and copy that with dd"
        );
        ensure!(is_device || about.is_file(), "this is neither a disk nor a file");
        #[allow(clippy::cast_possible_truncation, reason = "only on macOS, which has been refused")]
        let number = format!("/sys/dev/block/{}:{}", libc::major(about.rdev() as _), libc::minor(about.rdev() as _));
        let device = is_device.then(|| fs::canonicalize(&number).unwrap_or(number.into()));
        device.as_deref().map_or_else(|| check_file(path), check_device)?;

        // On a device, this flag has the kernel refuse whatever else uses it, and keep others out.
        let file =
            File::options().read(true).write(true).custom_flags(if is_device { libc::O_EXCL } else { 0 }).open(path);
        let mut file = match file {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => bail!("it is in use"),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => bail!("you may not write to it; try sudo"),
            file => file?,
        };
        let is_held = matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock));
        ensure!(!has_byte_lock(&file) && !is_held, "it is in use: another program has locked it");
        let sector_size =
            device.as_ref().and_then(|device| attribute(device.join("queue/logical_block_size")).parse().ok());
        ensure!(matches!(sector_size, None | Some(512 | 4096)), "its sectors have neither 512 nor 4096 bytes");
        Ok(Self { size: file.seek(SeekFrom::End(0))?, file: Some(file), device, sector_size, ..new })
    }

    pub fn check_size(&self, image: &Image) -> Result<()> {
        // A file can still be grown, and an empty one takes the image's size.
        let needed = if image.is_iso || self.device.is_none() { image.size } else { MIN_DISK };
        let fits = self.size >= needed || (self.size == 0 && self.device.is_none());
        let wanted = if image.is_iso { image.size } else { MIN_DISK };
        ensure!(fits, "it is too small: it has {} MiB, and needs {} MiB", self.size >> 20, wanted.div_ceil(1 << 20));
        if !image.is_iso && self.size < MIN_DISK {
            crate::io::remark("note", &format!("grow the file to {} MiB or more before a VM boots it", MIN_DISK >> 20));
        }
        Ok(())
    }

    /// Nothing if there is nothing to lose.
    pub fn describe(&self) -> Result<Option<String>> {
        let Some(file) = self.file.as_ref().filter(|_| self.size > 0) else { return Ok(None) };
        let model = self.device.as_ref().map_or("a file".into(), |device| {
            let words = ["device/vendor", "device/model", "device/name"].map(|name| attribute(device.join(name)));
            let known: Vec<String> =
                words.into_iter().filter(|word| !word.is_empty() && !word.starts_with("0x")).collect();
            if known.is_empty() { "a disk with no model name".into() } else { known.join(" ") }
        });
        let contents = match contents::examine(file).context("cannot read the target")? {
            Found::Blank => "nothing".into(),
            Found::Image => "a Billet image that was never booted".into(),
            Found::Host { .. } => HOST.into(),
            Found::Volumes(entries) => billet_disk::volumes::describe(&entries),
            Found::Iso(label) => format!("the ISO {label}"),
            Found::Foreign(what) => what,
        };
        Ok(Some(format!("{model}, {:.1} GB, which holds {contents}", self.size as f64 / 1e9)))
    }

    /// A file is emptied, and keeps its size.
    pub fn into_file(self, image_size: u64) -> Result<File> {
        let create = || File::options().read(true).write(true).create_new(true).open(&self.path);
        let file = self.file.map_or_else(create, Ok)?;
        if self.device.is_none() {
            file.set_len(0)?;
            file.set_len(self.size.max(image_size))?;
        }
        Ok(file)
    }
}

fn check_file(path: &Path) -> Result<()> {
    let path = path.canonicalize()?;
    let backs = |device: &PathBuf| Path::new(&attribute(device.join("loop/backing_file"))) == path;
    let user = entries("/sys/block").find(backs);
    user.map_or(Ok(()), |device| bail!("it is in use by {}", device.file_name().unwrap_or_default().display()))
}

/// Opening it would fail too. This says why.
fn check_device(device: &Path) -> Result<()> {
    let name = |folder: &Path| folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
    if let (true, Some(disk)) = (device.join("partition").exists(), device.parent()) {
        bail!("this is a partition; give its whole disk, /dev/{}", name(disk));
    }
    ensure!(attribute(device.join("ro")) != "1", "it is read-only");
    let mounts = attribute("/proc/self/mountinfo".into());
    for part in entries(device).filter(|part| part.join("partition").exists()).chain([device.into()]) {
        let number = attribute(part.join("dev"));
        let mut rows = mounts.lines().map(|row| row.split(' ').collect::<Vec<&str>>());
        if let Some(row) = rows.find(|row| row.len() > 4 && row[2] == number) {
            bail!("{} is mounted on {}; unmount it first", name(&part), row[4]);
        } else if let Some(holder) = entries(part.join("holders")).next() {
            bail!("{} is in use by {}", name(&part), name(&holder));
        }
    }
    Ok(())
}
