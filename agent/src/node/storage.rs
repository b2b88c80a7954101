//! Lays out the host's disk, and formats, repairs, grows and mounts its file systems.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use billet_api::control_plane::ETCD_FOLDER;
use billet_disk::layout::{Part, Table};
use billet_disk::luks::Header;
use nix::mount::MsFlags;

use super::state::{Data, State};
use super::vault::{self, Vault};
use super::{events, recover, state_volume, status};
use crate::disks::{self, partition_device};
use crate::files::{self, DATA};

const BLOCK: u64 = 4096;
const LEFT: &str = "DATA is damaged, and is left as it is";

nix::ioctl_write_ptr!(resize_ext4, b'f', 16, u64);

/// Completes the table and writes it. A new STATE starts with the files in `seed`.
pub fn lay_out(disk: &str, file: &File, mut table: Table, seed: Option<&str>) -> Result<()> {
    let mut guids = files::random::<256>()?.as_chunks::<16>().0.to_vec();
    let changed = table.complete(|| guids.pop().unwrap_or_default()).with_context(|| disk.to_owned())?;
    for part in Part::ALL.into_iter().filter(|part| changed.contains(part) || partition_device(disk, *part).is_none()) {
        disks::tell_kernel(file, disk, part, table.extent(part).context("the table lost a partition")?)?;
    }
    // STATE is formatted before the table lists it. So a listed STATE that will not mount is damaged, not new.
    if changed.contains(&Part::State) {
        status::fine("disk", format!("first boot: laying out {disk}"));
        state_volume::create(disk, seed)?;
    }
    // This also mends a copy that a power cut has torn.
    Ok(table.write(file)?)
}

/// With no disk, DATA is in memory.
pub fn prepare_data(disk: Option<&str>, state: &State) -> Result<()> {
    match disk {
        _ if files::is_mount_point(DATA) => {}
        Some(disk) => mount_data(&device(disk, Part::Data)?, state)?,
        None => files::mount("tmpfs", DATA, "tmpfs", MsFlags::empty(), "mode=755,size=50%")?,
    }
    recover::make_room();
    recover::begin_boot()?;
    ["/run/cni", "/var/log", "/var/lib/billet/opt/upper", "/var/lib/billet/opt/work"]
        .iter()
        .try_for_each(fs::create_dir_all)?;
    // CNI's notes are about pods, none of which outlives a boot, and one torn by a power cut blocks its pod for good.
    for (link, target) in [("/var/run", "/run"), ("/var/lib/cni", "/run/cni")] {
        if fs::symlink_metadata(link).is_err() {
            std::os::unix::fs::symlink(target, link)?;
        }
    }
    // kubelet serves /var/log to those whom the cluster allows.
    if !files::is_mount_point("/var/log/billet") {
        files::mount(files::LOGS, "/var/log/billet", "", MsFlags::MS_BIND, "")?;
    }
    // Other network plugins install themselves beside ours. With no index, the root below may change between boots.
    if !files::is_mount_point("/opt") {
        let layers =
            "lowerdir=/opt,upperdir=/var/lib/billet/opt/upper,workdir=/var/lib/billet/opt/work,index=off,xino=off";
        files::mount("overlay", "/opt", "overlay", MsFlags::MS_NODEV, layers)?;
    }
    Ok(())
}

/// Has the next boot erase DATA, all but etcd's data. The order is on the disk when this returns.
pub fn order_data_reset(state: &State) -> Result<()> {
    state.save(&Data { formatted: true, to_empty: true, ..state.recall() })
}

pub fn device(disk: &str, part: Part) -> Result<String> {
    partition_device(disk, part).with_context(|| format!("{disk} has no partition {}", part.label()))
}

/// Returns the device with DATA's file system. A new DATA is encrypted if STATE is, and an old one stays as it is.
fn open_data(partition: &str, state: &State) -> Result<String> {
    // A note that cannot be read is still a note.
    let (note, vault) = (state.load::<Data>(), Vault::open());
    let is_new = matches!(note, Ok(None));
    let is_plain = |vault: &Vault| match &note {
        Ok(note) => note.as_ref().is_some_and(|note| !note.encrypted),
        Err(_) => vault.disk.inherited && matches!(vault::header(partition), Ok(None)),
    };
    let (device, vault) = match vault.filter(|vault| !is_plain(vault)) {
        None => (partition.to_owned(), None),
        Some(vault) => {
            let old = if is_new { None } else { vault::header(partition).context(LEFT)? };
            let fresh = || -> Result<Header> {
                let mut header = vault.header(Part::Data)?;
                Ok(header.write(&vault::writable(partition)?).map(|()| header)?)
            };
            (vault.map(Part::Data, &old.map_or_else(fresh, Ok)?, partition).context(LEFT)?, Some(vault))
        }
    };
    if is_new {
        format(&device, Part::Data, None)?;
        state.save(&Data { formatted: true, to_empty: false, encrypted: vault.is_some() })?;
    }
    Ok(device)
}

fn mount_data(partition: &str, state: &State) -> Result<()> {
    let device = &open_data(partition, state)?;
    let mount = || mount_repaired(device, DATA, MsFlags::empty(), "errors=remount-ro");
    if let Err(error) = mount() {
        if Superblock::read(device)?.is_ext4 {
            return Err(error.context(LEFT));
        }
        status::fine("data", "DATA holds no file system any more; making a new one");
        events::warning("StateRepaired", "DATA held no file system any more, and was made anew");
        format(device, Part::Data, None)?;
        mount()?;
    }
    if state.load::<Data>().is_ok_and(|data| data.is_some_and(|data| data.to_empty)) {
        status::fine("data", "this host was reset: deleting all but etcd's data");
        empty(Path::new(DATA), Path::new(ETCD_FOLDER)).context("cannot empty DATA")?;
        nix::unistd::syncfs(File::open(DATA)?)?;
        state.save(&Data { to_empty: false, ..state.recall() })?;
    }
    let blocks = File::open(device)?.seek(SeekFrom::End(0))? / BLOCK;
    // SAFETY: the call only reads the one number that it is given.
    if let Err(error) = unsafe { resize_ext4(File::open(DATA)?.as_raw_fd(), &blocks) } {
        tracing::warn!("cannot grow DATA: {error}");
    }
    Ok(())
}

fn empty(folder: &Path, spared: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let (path, is_folder) = entry.and_then(|entry| Ok((entry.path(), entry.file_type()?.is_dir())))?;
        match is_folder {
            _ if path == spared => {}
            true if spared.starts_with(&path) => empty(&path, spared)?,
            true => fs::remove_dir_all(path)?,
            false => fs::remove_file(path)?,
        }
    }
    Ok(())
}

pub fn format(device: &str, part: Part, seed: Option<&str>) -> Result<()> {
    let mut command = Command::new("mke2fs");
    command.args(["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "1", "-L", part.label()]);
    command.args(seed.iter().flat_map(|folder| ["-d", folder]));
    // Journal checksums make it safe not to zero the journal, which would be most of the time.
    let output = command.args(["-E", "nodiscard,lazy_journal_init=1", device]).output().context("cannot run mke2fs")?;
    ensure!(output.status.success(), "cannot format {device}: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

struct Superblock {
    is_ext4: bool,
    has_errors: bool,
}

impl Superblock {
    fn read(device: &str) -> Result<Self> {
        let mut fields = [0; 4];
        File::open(device)?.read_exact_at(&mut fields, 1024 + 0x38).with_context(|| format!("cannot read {device}"))?;
        let [low, high, state, _] = fields;
        Ok(Self { is_ext4: [low, high] == [0x53, 0xef], has_errors: state & 2 != 0 })
    }
}

/// The journal covers a power cut. The checker runs only if the kernel has noted an error or refuses the mount.
pub fn mount_repaired(device: &str, target: &str, flags: MsFlags, options: &str) -> Result<()> {
    let mount = || files::mount(device, target, "ext4", flags | MsFlags::MS_NOATIME, options);
    if !Superblock::read(device)?.has_errors && mount().is_ok() {
        return Ok(());
    }
    status::waiting("repair", format!("checking the file system on {device}"));
    let output = Command::new("e2fsck").args(["-f", "-y", device]).output().context("cannot run e2fsck")?;
    status::clear("repair");
    events::warning("StateRepaired", &format!("the file system on {device} had errors, and was checked"));
    // Statuses below 4 say that nothing is left to mend.
    if output.status.code().is_none_or(|status| status >= 4) {
        bail!("e2fsck cannot repair {device}: {}", String::from_utf8_lossy(&output.stderr).trim());
    }
    mount()
}
