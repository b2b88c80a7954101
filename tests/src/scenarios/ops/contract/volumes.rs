//! Volumes on disks of their own: kubelet's local ones, and LVM's.

use anyhow::{Result, ensure};
use billet_image::container;
use billet_qemu::network::DOMAIN;
use serde_json::{Value, json};

use super::{HOST, PACKAGES, job, run_jobs};
use crate::support::{Host, Site, registry};

/// Makes a local volume of a whole disk and a claim on it, and returns the pod's entry for that.
fn claim(site: &Site, host: &Host, serial: &str, mode: &str) -> Result<Value> {
    let name = serial.to_lowercase();
    let node = json!({ "key": "kubernetes.io/hostname", "operator": "In", "values": [host.name] });
    let volume = json!({
        "accessModes": ["ReadWriteOnce"],
        "volumeMode": mode,
        "capacity": { "storage": "500Mi" },
        "local": { "path": format!("/dev/disk/by-id/virtio-{serial}") },
        "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [node] }] } },
    });
    let claim = json!({
        "accessModes": ["ReadWriteOnce"],
        "volumeMode": mode,
        "volumeName": name,
        "resources": { "requests": { "storage": "500Mi" } },
    });
    for (kind, spec) in [("PersistentVolume", volume), ("PersistentVolumeClaim", claim)] {
        site.apply(&json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": name }, "spec": spec }))?;
    }
    Ok(json!({ "name": name, "persistentVolumeClaim": { "claimName": name } }))
}

fn with_disks(site: &Site, host: &Host, name: &str, script: &str) -> Result<Value> {
    let mut pod = job(name, script);
    pod["spec"]["volumes"] = json!([claim(site, host, "FILES", "Filesystem")?, claim(site, host, "RAW", "Block")?]);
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
    let tools = site.kit.packages(&PACKAGES)?;
    let files = [
        ("bin/busybox".into(), site.kit.tools.program("busybox", "busybox")?),
        ("bin/mkfs.xfs".into(), tools.program("site-xfsprogs", "mkfs.xfs")?),
    ];
    let image = container::bundle(&tools, &files, &[("bin/sh", "busybox")], &["/bin/sh", "-c"], "0:0")?;
    registry::push("xfs", "1", &image)?;
    let mut pod = job("driver", script);
    let spec = &mut pod["spec"];
    (spec["hostPID"], spec["volumes"]) = (json!(true), json!([{ "name": "dev", "hostPath": { "path": "/dev" } }]));
    let container = &mut spec["containers"][0];
    container["image"] = json!(format!("{DOMAIN}/xfs:1"));
    container["securityContext"] = json!({ "privileged": true });
    container["volumeMounts"] = json!([{ "name": "dev", "mountPath": "/at/dev" }]);
    Ok(pod)
}

/// A thin volume with xfs is active after a reboot. What the other cases have written is still there too.
pub fn kept(site: &Site, host: &Host) -> Result<()> {
    let make = "host vgcreate data /dev/disk/by-id/virtio-LVM; host lvcreate --thinpool pool --size 200m data; \
                host lvcreate --thinpool pool --virtualsize 320m --name thin data; \
                mkfs.xfs -K /at/dev/mapper/data-thin; mkdir /thin; mount -t xfs /at/dev/mapper/data-thin /thin; \
                echo thin > /thin/note; umount /thin";
    run_jobs(site, &[driver(site, make)?])?;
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
