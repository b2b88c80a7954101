//! Volumes on disks of their own: kubelet's local ones, and LVM's.

use anyhow::{Result, ensure};
use billet_qemu::wait_for;
use serde_json::{Value, json};

use crate::support::debian::Recipe;
use crate::support::jobs::{HOST, job, run_jobs};
use crate::support::{Host, Site};

pub const XFS: Recipe = Recipe { name: "xfs", packages: &["xfsprogs"], paths: &["usr/sbin/mkfs.xfs"] };

fn with_disks(site: &Site, host: &Host, name: &str, script: &str) -> Result<Value> {
    let mut pod = job(name, script);
    pod["spec"]["volumes"] = json!([
        site.local_claim(host, "files", "/dev/disk/by-id/virtio-FILES", "Filesystem")?,
        site.local_claim(host, "raw", "/dev/disk/by-id/virtio-RAW", "Block")?,
    ]);
    let container = &mut pod["spec"]["containers"][0];
    container["volumeMounts"] = json!([{ "name": "files", "mountPath": "/files" }]);
    container["volumeDevices"] = json!([{ "name": "raw", "devicePath": "/dev/raw" }]);
    Ok(pod)
}

/// kubelet formats and mounts one disk, which then has its link by UUID, and hands another over raw.
pub fn local(site: &Site, host: &Host) -> Result<()> {
    run_jobs(site, &[with_disks(site, host, "writer", "echo files > /files/note; echo raw > /dev/raw; sync")?])?;
    let by_id = "/dev/disk/by-id/virtio-FILES";
    let uuid = site.exec("probe", &format!("{HOST}; host blkid -p -s UUID -o value {by_id}"))?;
    let same = format!("test $(readlink /host/dev/disk/by-uuid/{uuid}) = $(readlink /host{by_id})");
    site.eventually("probe", &same).map(drop)
}

/// A pod with the host's devices and processes, and Debian's mkfs.xfs.
fn driver(site: &Site, script: &str) -> Result<Value> {
    let mut pod = job("driver", script);
    let spec = &mut pod["spec"];
    (spec["hostPID"], spec["volumes"]) = (json!(true), json!([{ "name": "dev", "hostPath": { "path": "/dev" } }]));
    let container = &mut spec["containers"][0];
    container["image"] = json!(XFS.push(site.kit)?);
    container["securityContext"] = json!({ "privileged": true });
    container["volumeMounts"] = json!([{ "name": "dev", "mountPath": "/at/dev" }]);
    Ok(pod)
}

/// A thin volume with xfs is active after a reboot. What the other cases have written is still there too.
pub fn kept(site: &Site, host: &Host) -> Result<()> {
    let make = "host vgcreate data /dev/disk/by-id/virtio-LVM; host lvcreate --thinpool pool --size 200m data; \
                host lvcreate --thinpool pool --virtualsize 320m --name thin data; \
                /usr/sbin/mkfs.xfs -K /at/dev/mapper/data-thin; mkdir /thin; mount -t xfs /at/dev/mapper/data-thin /thin; \
                echo thin > /thin/note; umount /thin";
    run_jobs(site, &[driver(site, make)?])?;
    wait_for("DATA to be trimmed", 330, || Ok(host.vm.find("trim: trimmed /var")))?;
    host.untroubled()?;

    site.billet(&["reboot", &host.name, "--wait", "--timeout=300"])?;
    let read = "mkdir /thin; mount -t xfs /host/dev/mapper/data-thin /thin; cat /thin/note; umount /thin";
    site.eventually("probe", "test -e /host/dev/mapper/data-thin")?;
    let found = site.exec("probe", read)?;
    ensure!(found == "thin", "the thin volume holds {found:?}");
    let folders = "home media mnt/data root srv/data usr/local/bin opt/local-path-provisioner";
    site.exec("probe", &format!("set -e; for folder in {folders}; do grep kept /host/$folder/note; done"))?;
    run_jobs(site, &[with_disks(site, host, "reader", "grep files /files/note; head -c 3 /dev/raw | grep raw")?])
}
