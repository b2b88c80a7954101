//! Where things are on a host, and how files are written.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::MsFlags;
use serde::de::DeserializeOwned;

pub const AGENT: &str = "/usr/bin/billet-agent";
pub const STATE: &str = "/state";
pub const DATA: &str = "/var";
/// containerd's state, once it has been set aside. It is the first to go when DATA is full.
pub const DAMAGED_IMAGES: &str = "/var/lib/containerd.damaged";
pub const EFI_VARIABLES: &str = "/sys/firmware/efi/efivars";

pub const HARDENED: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV).union(MsFlags::MS_NOEXEC);

pub const PUBLIC: u32 = 0o644;
pub const SECRET: u32 = 0o600;

/// Replaces a file whole, so that neither a reader nor a power cut sees half of it. Equal contents are left alone.
pub fn write(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    update(path.as_ref(), bytes.as_ref(), mode).map(drop)
}

/// Like [`write()`], and returns whether the contents have changed.
pub fn update(path: &Path, bytes: &[u8], mode: u32) -> Result<bool> {
    let attempt = || -> Result<bool> {
        let folder = path.parent().context("it has no folder")?;
        let differs = !fs::read(path).is_ok_and(|old| old == bytes);
        if differs {
            fs::create_dir_all(folder)?;
            // Each file has one writer. With a fixed name, what a power cut leaves behind is used up by the next write.
            let draft = path.with_added_extension("new");
            let mut file = File::options().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
            file.write_all(bytes)?;
            file.sync_all()?;
            fs::rename(draft, path)?;
        }
        // Even if nothing differs: the last try may have ended between its rename and its sync.
        File::open(folder)?.sync_all()?;
        Ok(differs)
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

pub fn read_json<T: DeserializeOwned>(path: impl AsRef<Path>) -> Result<T> {
    let path = path.as_ref();
    let attempt = || -> Result<T> { Ok(serde_json::from_slice(&fs::read(path)?)?) };
    attempt().with_context(|| format!("cannot read {}", path.display()))
}

/// A value from sysfs or procfs, or nothing.
pub fn attribute(path: impl AsRef<Path>) -> String {
    let bytes = fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes).trim_matches(|c: char| c.is_whitespace() || c == '\0').into()
}

/// The same for text that firmware or a device chooses, cut to a sane length.
pub fn label(path: &str) -> String {
    attribute(path).chars().filter(|c| !c.is_control()).take(80).collect()
}

/// The sorted names in a folder; none if it cannot be read.
pub fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// Sets a value below `/proc/sys`.
pub fn sysctl(name: &str, value: &str) -> Result<()> {
    fs::write(format!("/proc/sys/{name}"), value).with_context(|| format!("cannot set {name}"))
}

/// Mounts, creating the mount point if that is needed and possible.
pub fn mount(source: &str, target: &str, kind: &str, flags: MsFlags, options: &str) -> Result<()> {
    let _ = fs::create_dir_all(target);
    nix::mount::mount(Some(source), target, Some(kind), flags, Some(options))
        .with_context(|| format!("cannot mount {source} on {target}"))
}

/// For a new bind mount. Otherwise each mount that is made below it would show at its source too.
pub fn stop_mirroring(target: &str) -> Result<()> {
    mount("", target, "", MsFlags::MS_PRIVATE, "")?;
    mount("", target, "", MsFlags::MS_SHARED, "")
}

pub fn is_mount_point(path: &str) -> bool {
    let device = |path: &str| fs::metadata(path).map(|metadata| metadata.dev()).ok();
    device(path).is_some_and(|own| Some(own) != device(&format!("{path}/..")))
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).context("the kernel gave no random bytes")?;
    Ok(bytes)
}
