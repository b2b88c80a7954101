//! The firmware's variables.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use billet_disk::entries::{Entry, Side};
use nix::mount::MsFlags;

use crate::busy;
use crate::files::{self, EFI_VARIABLES};

/// The vendor of those that UEFI itself defines.
pub const GLOBAL: &str = "8be4df61-93ca-11d2-aa0d-00e098032b8c";
/// Kept without power, and visible before and after the firmware hands over.
const LASTING: [u8; 4] = [7, 0, 0, 0];

nix::ioctl_write_ptr!(set_attributes, b'f', 2, i64);

/// `variable` is a name, a dash and the vendor's GUID.
pub fn read(variable: &str) -> Option<Vec<u8>> {
    Some(fs::read(format!("{EFI_VARIABLES}/{variable}")).ok()?.get(4..)?.into())
}

pub fn global(name: &str) -> Option<Vec<u8>> {
    read(&format!("{name}-{GLOBAL}"))
}

/// Sets a variable that outlasts a power cut. Flash memory wears, so what is already right is left alone.
pub fn store(variable: &str, value: &[u8]) -> Result<()> {
    if read(variable).is_some_and(|old| old == value) {
        return Ok(());
    }
    change(|| write(variable, LASTING, value)).with_context(|| variable.to_owned())
}

/// Works only inside [`change`].
pub fn write(variable: &str, attributes: [u8; 4], value: &[u8]) -> Result<()> {
    let path = format!("{EFI_VARIABLES}/{variable}");
    if fs::exists(&path)? {
        make_mutable(&path)?;
    }
    Ok(fs::write(&path, [&attributes, value].concat())?)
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
    // One thread must not make them read-only under another.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let remount =
        |access: MsFlags| files::mount("", EFI_VARIABLES, "", MsFlags::MS_REMOUNT | files::HARDENED | access, "");
    remount(MsFlags::empty())?;
    work().and(busy::outwait(|| remount(MsFlags::MS_RDONLY)))
}

/// The boot loader sets this anew at each boot, so an earlier install cannot have left it.
pub fn booted_side() -> Option<Side> {
    Some(Entry::parse(&loader_text("LoaderEntrySelected")?)?.side)
}
