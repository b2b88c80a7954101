//! The firmware's variables.

use std::fs::{self, File};
use std::os::fd::AsRawFd;

use anyhow::Result;
use nix::mount::MsFlags;

use crate::busy;
use crate::files::{self, EFI_VARIABLES};

/// The vendor of those that UEFI itself defines.
pub const GLOBAL: &str = "8be4df61-93ca-11d2-aa0d-00e098032b8c";

nix::ioctl_write_ptr!(set_attributes, b'f', 2, i64);

pub fn global(name: &str) -> Option<Vec<u8>> {
    Some(fs::read(format!("{EFI_VARIABLES}/{name}-{GLOBAL}")).ok()?.get(4..)?.into())
}

/// The kernel guards most of them against being written or removed.
pub fn make_mutable(path: &str) -> Result<()> {
    // SAFETY: the call reads the one number that it is given.
    unsafe { set_attributes(File::open(path)?.as_raw_fd(), &0) }?;
    Ok(())
}

/// The file of one of systemd-boot's.
pub fn loader_path(name: &str) -> String {
    format!("{EFI_VARIABLES}/{name}-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f")
}

pub fn loader_text(name: &str) -> Option<String> {
    // Four bytes of attributes, then UTF-16.
    let bytes = fs::read(loader_path(name)).ok()?;
    Some(bytes.iter().skip(4).filter(|byte| **byte != 0).map(|byte| char::from(*byte)).collect())
}

/// They are writable for no longer than this takes.
pub fn change(work: impl FnOnce() -> Result<()>) -> Result<()> {
    let remount =
        |access: MsFlags| files::mount("", EFI_VARIABLES, "", MsFlags::MS_REMOUNT | files::HARDENED | access, "");
    remount(MsFlags::empty())?;
    work().and(busy::outwait(|| remount(MsFlags::MS_RDONLY)))
}
