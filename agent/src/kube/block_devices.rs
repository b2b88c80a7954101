//! What storage drivers expect udev to have done: a record of each block device, and active LVM groups.
//!
//! Only a node does this. A machine that awaits approval may hold another system's disks.

use std::path::Path;
use std::process::Command;
use std::sync::Once;

use anyhow::{Result, ensure};
use billet_sys::udev::{self, Device};

use crate::model::status;
use crate::model::supervise::retry;

const LVM: &str = "/usr/bin/lvm";

/// Starts the work on a thread of its own, because a disk may hang.
pub fn start() {
    static BEGUN: Once = Once::new();
    BEGUN.call_once(|| drop(std::thread::spawn(|| retry("block devices", || udev::follow(found)))));
}

/// A group on a network disk may be in use on another host, and one inside a volume is its guest's.
fn found(device: &Device) {
    if device.is_local && device.property("ID_FS_TYPE") == "LVM2_member" && Path::new(LVM).exists() {
        match activate(&device.name) {
            Ok(()) => status::clear("lvm"),
            Err(error) => status::problem("lvm", format!("{}: {error:#}", device.name)),
        }
    }
}

/// LVM activates a group once it has been told of all its members, and only once in a boot.
fn activate(member: &str) -> Result<()> {
    let output =
        Command::new(LVM).args(["pvscan", "--cache", "--activate", "ay", &format!("/dev/{member}")]).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
