//! PID 1's own deadline for a release on trial, in case its child is too broken to come to a verdict.
//!
//! The reboot costs the release one of its tries, and the boot loader does the rest.

use std::time::Duration;

use anyhow::Result;
use billet_sys::paths::RELEASE_TRIAL;
use billet_sys::{files, firmware, uptime};

const UNTIL_THE_CHILD_SPEAKS: Duration = Duration::from_secs(180);
/// For the child's last look, and its check of the whole root.
const MARGIN: Duration = Duration::from_secs(300);

fn read() -> Option<(u64, u64)> {
    serde_json::from_slice(&std::fs::read(RELEASE_TRIAL).ok()?).ok()
}

/// Sets it, if the boot loader has counted this boot.
pub(super) fn begin() -> Result<()> {
    let (is_counted, now) = (firmware::loader_text("LoaderBootCountPath").is_some(), uptime());
    if is_counted { postpone(now, now + UNTIL_THE_CHILD_SPEAKS) } else { Ok(()) }
}

pub(super) fn is_due() -> bool {
    read().is_some_and(|(_, end)| uptime() > Duration::from_secs(end) + MARGIN)
}

pub fn trial_began() -> Duration {
    read().map_or_else(uptime, |(began, _)| Duration::from_secs(began))
}

pub fn postpone(began: Duration, end: Duration) -> Result<()> {
    files::write(RELEASE_TRIAL, serde_json::to_vec(&(began.as_secs(), end.as_secs()))?, files::PUBLIC)
}

pub fn lift() {
    let _ = std::fs::remove_file(RELEASE_TRIAL);
}
