//! Runs the programs that the image's sets bring.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use billet_api::config::{Set, Volume};
use billet_api::text;

/// A volume is not begun if it cannot be finished.
pub fn check_sets(volume: &Volume) -> Result<()> {
    for (set, program) in [(Set::Lvm, "lvm"), (Set::Raid, "mdadm"), (Set::Xfs, "mkfs.xfs")] {
        let is_lacking = volume.sets().contains(&set) && !Path::new("/usr/bin").join(program).exists();
        ensure!(!is_lacking, "this image lacks the set {:?}; add it to image.sets", set.name());
    }
    Ok(())
}

/// Returns what it has printed.
pub fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(format!("/usr/bin/{program}"));
    command.args(arguments).env("MDADM_NO_UDEV", "1").env("LVM_SUPPRESS_FD_WARNINGS", "1").stdin(Stdio::null());
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr).split_whitespace().collect::<Vec<&str>>().join(" ");
    ensure!(output.status.success(), "{program} has failed: {}", text::brief(&complaint, 400));
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
