//! A container's cgroup. It lies below the launcher's own, and has no controllers.

use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, Pid, access};

use super::FIRST_ID;

pub struct Cgroup(PathBuf);

pub fn own_folder() -> Result<PathBuf> {
    let (mounts, groups) = (fs::read_to_string("/proc/self/mounts")?, fs::read_to_string("/proc/self/cgroup")?);
    let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some("cgroup2"));
    let top = mount.and_then(|line| line.split(' ').nth(1));
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"));
    let folder = top.zip(own).map(|(top, own)| Path::new(top).join(own));
    folder.filter(|folder| access(folder, AccessFlags::W_OK).is_ok()).context("containers need a writable cgroup v2")
}

impl Cgroup {
    pub fn create() -> Result<Self> {
        let folder = own_folder()?.join(format!("billet-container-{}", std::process::id()));
        fs::create_dir_all(folder.join("system"))?;
        for name in ["", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"] {
            chown(folder.join(name), Some(FIRST_ID), Some(FIRST_ID))?;
        }
        Ok(Self(folder))
    }

    pub fn add(&self, process: Pid) -> Result<()> {
        Ok(fs::write(self.0.join("cgroup.procs"), process.to_string())?)
    }
}

fn remove(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.path().is_dir() {
            remove(&entry.path());
        }
    }
    let _ = fs::remove_dir(folder);
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        remove(&self.0);
    }
}
