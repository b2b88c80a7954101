//! md arrays, by way of mdadm.

use anyhow::{Context, Result};
use billet_sys::modules::Index;
use billet_sys::{disks, files, volumes};

use super::program;

/// A value that changes whenever an array gains or loses a disk.
pub fn health() -> Vec<String> {
    let arrays = files::names("/sys/block").into_iter().filter(|name| name.starts_with("md"));
    arrays.map(|array| files::attribute(format!("/sys/block/{array}/md/degraded"))).collect()
}

fn attribute(array: &str, name: &str) -> String {
    files::attribute(format!("/sys/block/{}/md/{name}", array.trim_start_matches("/dev/")))
}

/// The running array that any of these devices is in.
pub fn find(members: &[&str]) -> Option<String> {
    let mut holders = members.iter().flat_map(|member| disks::holders(member));
    let runs = |name: &String| !["", "clear", "inactive"].contains(&&*attribute(name, "array_state"));
    holders.find(runs).map(|name| format!("/dev/{name}"))
}

pub fn create(name: &str, level: u8, members: &[&str]) -> Result<String> {
    let (level_flag, count) = (format!("--level={level}"), format!("--raid-devices={}", members.len()));
    // With a bitmap, only what was being written is copied again after a power cut.
    let bitmap = if level == 0 { "--bitmap=none" } else { "--bitmap=internal" };
    start("--create", name, &["--metadata=1.2", "--homehost=any", &level_flag, &count, bitmap], members)
}

/// Starts it even if disks are missing, as long as all its data is there.
pub fn assemble(name: &str, members: &[&str]) -> Result<String> {
    // A try that has failed leaves an inactive array, which holds the members.
    members.iter().for_each(|member| volumes::take_down(member));
    start("--assemble", name, &[], members)
}

fn start(mode: &str, name: &str, flags: &[&str], members: &[&str]) -> Result<String> {
    Index::open()?.require("md-mod")?;
    program::run("mdadm", &[&[mode, &format!("/dev/md/{name}"), "--run"], flags, members].concat())?;
    find(members).context("its array has not started")
}

/// Puts a device in, unless it is. One that is not `new` gets in only if it has been a part of this very array.
pub fn include(array: &str, member: &str, is_new: bool) -> Result<()> {
    if state(array, member).is_empty() {
        program::run("mdadm", &["--manage", array, if is_new { "--add" } else { "--re-add" }, member])?;
    }
    Ok(())
}

fn state(array: &str, member: &str) -> String {
    attribute(array, &format!("dev-{}/state", member.trim_start_matches("/dev/")))
}

pub fn is_in_sync(array: &str, member: &str) -> bool {
    state(array, member).split(',').any(|word| word == "in_sync")
}

/// What is amiss with it, if anything is.
pub fn shortfall(array: &str) -> Option<String> {
    let lacking = Some(attribute(array, "degraded")).filter(|count| !["", "0"].contains(&&**count))?;
    let rebuilding = if attribute(array, "sync_action") == "recover" { ", and is being rebuilt" } else { "" };
    Some(format!("its array lacks {lacking} of {} disks{rebuilding}", attribute(array, "raid_disks")))
}
