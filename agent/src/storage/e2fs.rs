//! Runs mke2fs and e2fsck.

use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};
use billet_disk::layout::Part;

/// They are spelt out because a twin must match a STATE that an earlier release made, whatever mke2fs's defaults
/// become.
const FEATURES: &str = "none,sparse_super,large_file,filetype,resize_inode,dir_index,ext_attr,has_journal,extent,\
                        huge_file,flex_bg,metadata_csum,metadata_csum_seed,64bit,dir_nlink,extra_isize,orphan_file";

fn run(program: &str, arguments: &[&str]) -> Result<Output> {
    let mut command = Command::new(program);
    // Debian keeps these programs outside a user's PATH.
    #[cfg(test)]
    command.env("PATH", super::images::path());
    command.args(arguments).output().with_context(|| format!("cannot run {program}, which is in e2fsprogs"))
}

fn mke2fs(device: &str, label: &str, more: &[&str]) -> Result<()> {
    let layout = ["-q", "-F", "-t", "ext4", "-O", FEATURES, "-b", "4096", "-I", "256", "-m", "1", "-L", label];
    // Journal checksums make it safe not to zero the journal, which would be most of the time.
    let output = run("mke2fs", &[&layout, more, &["-E", "nodiscard,lazy_journal_init=1", device]].concat())?;
    ensure!(output.status.success(), "cannot format {device}: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// The new file system starts with the files in `seed`.
pub fn format(device: &str, part: Part, seed: Option<&str>) -> Result<()> {
    match seed {
        Some(folder) => mke2fs(device, part.label(), &["-d", folder]),
        None => mke2fs(device, part.label(), &[]),
    }
}

/// A label that is too long is cut short.
pub fn format_volume(device: &str, name: &str) -> Result<()> {
    mke2fs(device, name, &[])
}

/// An empty STATE with the UUID of another, and so with its checksums.
pub fn format_twin(file: &str, uuid: &[u8; 16]) -> Result<()> {
    let hex = |bytes: &[u8]| data_encoding::HEXLOWER.encode(bytes);
    let text = [&uuid[..4], &uuid[4..6], &uuid[6..8], &uuid[8..10], &uuid[10..]].map(hex).join("-");
    mke2fs(file, Part::State.label(), &["-U", &text])
}

fn e2fsck(arguments: &[&str]) -> Result<()> {
    let output = run("e2fsck", arguments)?;
    // Statuses below 4 say that nothing is left to mend.
    let is_done = output.status.code().is_some_and(|status| status < 4);
    ensure!(is_done, "e2fsck has failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

pub fn replay_journal(device: &str) -> Result<()> {
    e2fsck(&["-y", "-E", "journal_only", device])
}

/// Mends only what can be mended without loss, and returns at once if the file system is clean.
pub fn preen(device: &str) -> Result<()> {
    e2fsck(&["-p", device])
}

/// Says yes to everything, so the caller must know first what that costs.
pub fn repair(device: &str) -> Result<()> {
    e2fsck(&["-f", "-y", device])
}
