//! The firmware's variables that would override systemd-boot's choice.

use std::fs;

use anyhow::{Context, Result};
use billet_sys::firmware;

/// The first two name an entry, whatever its tries. The others can hold the menu open for ever.
const OVERRIDES: [&str; 4] =
    ["LoaderEntryDefault", "LoaderEntryOneShot", "LoaderConfigTimeout", "LoaderConfigTimeoutOneShot"];

pub fn clear_overrides() -> Result<()> {
    let paths = OVERRIDES.map(firmware::loader_path).into_iter();
    paths.filter(|path| fs::exists(path).is_ok_and(|exists| exists)).try_for_each(|path| {
        let remove = || firmware::make_mutable(&path).and_then(|()| Ok(fs::remove_file(&path)?));
        firmware::change(remove).with_context(|| format!("cannot remove {path}"))
    })
}
