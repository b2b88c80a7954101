//! The folders outside `/var` that pods and add-ons write to. What they write is kept on DATA.

use std::fs;

use anyhow::Result;
use billet_api::config::KEPT_FOLDERS;
use billet_sys::files;
use nix::mount::MsFlags;

pub fn mount() -> Result<()> {
    for folder in KEPT_FOLDERS.into_iter().filter(|folder| !files::is_mount_point(folder)) {
        let (upper, work) = (format!("/var/lib/billet{folder}/upper"), format!("/var/lib/billet{folder}/work"));
        [&upper, &work].into_iter().try_for_each(fs::create_dir_all)?;
        // A database or a nested runtime needs a real file system, so an overlay is only for where the image has files.
        if files::names(folder).is_empty() {
            files::mount(&upper, folder, "", MsFlags::MS_BIND, "")?;
            files::stop_mirroring(folder)?;
        } else {
            // With no index, the root below may change between boots.
            let layers = format!("lowerdir={folder},upperdir={upper},workdir={work},index=off,xino=off");
            files::mount("overlay", folder, "overlay", MsFlags::MS_NODEV, &layers)?;
        }
    }
    Ok(())
}
