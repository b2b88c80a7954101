//! What systemd-boot has left in the firmware's variables, and those that would override its choice.

use std::fs::{self, File};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use billet_disk::entries::{Entry, Side};

use crate::firmware;

/// The first two name an entry, whatever its tries. The others can hold the menu open for ever.
const OVERRIDES: [&str; 4] =
    ["LoaderEntryDefault", "LoaderEntryOneShot", "LoaderConfigTimeout", "LoaderConfigTimeoutOneShot"];

nix::ioctl_write_ptr!(set_attributes, b'f', 2, i64);

/// The boot loader sets this anew at each boot, so an earlier install cannot have left it.
pub fn booted() -> Option<Side> {
    Some(Entry::parse(&firmware::loader_text("LoaderEntrySelected")?)?.side)
}

pub fn clear_overrides() -> Result<()> {
    let paths = OVERRIDES.map(firmware::loader_path).into_iter();
    paths.filter(|path| fs::exists(path).is_ok_and(|exists| exists)).try_for_each(|path| {
        let remove = || {
            // SAFETY: the call reads the one number that it is given. With it the file is no longer immutable.
            unsafe { set_attributes(File::open(&path)?.as_raw_fd(), &0) }?;
            Ok(fs::remove_file(&path)?)
        };
        firmware::change(remove).with_context(|| format!("cannot remove {path}"))
    })
}
