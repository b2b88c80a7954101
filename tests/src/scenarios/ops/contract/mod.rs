//! What add-ons and workloads expect of a host. The cases share one node, whose image has the sets that they need.

mod add_ons;
mod programs;
mod runtime;
mod volumes;

use std::fs::File;

use anyhow::Result;
use billet_qemu::Lab;
use billet_qemu::vm::Machine;

use crate::support::jobs::{Case, run_cases};
use crate::support::{Host, Kit, Site, pods};

/// Gets the packages of the sets, and those of the pods.
pub fn fetch(kit: &Kit) -> Result<()> {
    kit.packages(&["dmsetup", "libopeniscsiusr", "lvm2", "open-iscsi", "thin-provisioning-tools"])?;
    let recipes = [volumes::XFS, programs::CEPH, programs::NODE_EXPORTER, programs::QEMU];
    recipes.iter().try_for_each(|recipe| kit.packages(recipe.packages).map(drop))
}

pub fn one_node(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let additions = "[image]\nsets = ['cni', 'iscsi', 'kvm', 'lvm']\n[kernel]\nmodules = ['dm-snapshot']";
    let image = site.image(Some(&format!("{}\n{additions}", site.config)))?;
    let mut machine = Machine { memory_mib: 2048, ..Machine::flashed(lab, 1, &image)? };
    for serial in ["FILES", "RAW", "LVM", "OSD"] {
        File::create(lab.path(serial))?.set_len(if serial == "OSD" { 6 << 30 } else { 512 << 20 })?;
        machine.attach(&lab.path(serial), &format!("virtio-blk-pci,serial={serial}"));
    }
    let host = Host::join(&site, &machine)?;
    site.run(&pods::probe("probe"))?;
    let cases: [(&str, Case); 9] = [
        ("runtime", runtime::features),
        ("handlers", runtime::handlers),
        ("add-ons", add_ons::contracts),
        ("mirrors", add_ons::mirrors),
        ("local volumes", volumes::local),
        ("node-exporter", programs::node_exporter),
        ("a guest", programs::guest),
        ("an OSD", programs::osd),
        ("a reboot", volumes::kept),
    ];
    run_cases(&site, &host, &cases)
}
