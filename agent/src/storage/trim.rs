//! Tells flash memory and thin disks which blocks are free.

use std::process::Command;
use std::time::Duration;

use billet_api::config::VOLUMES_FOLDER;
use billet_sys::{files, uptime, volumes};

use crate::model::status;

/// Until then, pods are starting.
const FIRST: Duration = Duration::from_secs(300);
const INTERVAL: Duration = Duration::from_secs(7 * 86_400);

/// Never returns.
pub fn run() {
    std::thread::sleep(FIRST.saturating_sub(uptime()));
    loop {
        let declared = files::names(VOLUMES_FOLDER).into_iter().map(|name| volumes::path(&name));
        // It fails where the disk takes no such command.
        let is_trimmed =
            |path: &String| Command::new("/usr/bin/fstrim").arg(path).output().is_ok_and(|run| run.status.success());
        let trimmed: Vec<String> = [files::DATA.into()].into_iter().chain(declared).filter(is_trimmed).collect();
        if !trimmed.is_empty() {
            status::note("trim", "");
            status::fine("trim", format!("trimmed {}", billet_api::text::list(trimmed)));
        }
        std::thread::sleep(INTERVAL);
    }
}
