//! The firmware's variables.

use std::fs;

use anyhow::Result;
use nix::mount::MsFlags;

use crate::files::{self, EFI_VARIABLES};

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
    work().and(remount(MsFlags::MS_RDONLY))
}
