//! Debian's own builds of programs that reach into the host.

use anyhow::Result;
use serde_json::{Value, json};

use crate::support::debian::Recipe;
use crate::support::jobs::{job_with, run_jobs};
use crate::support::{Host, Site};

pub const NODE_EXPORTER: Recipe = Recipe {
    name: "node-exporter",
    packages: &["prometheus-node-exporter"],
    paths: &["usr/bin/prometheus-node-exporter"],
};
pub const QEMU: Recipe =
    Recipe { name: "qemu", packages: &["qemu-system-x86"], paths: &["usr/bin/qemu-system-x86_64"] };
pub const CEPH: Recipe = Recipe {
    name: "ceph",
    packages: &[
        "ceph-base",
        "ceph-common",
        "ceph-mon",
        "ceph-osd",
        "ceph-volume",
        "libpython3.13-minimal",
        "libpython3.13-stdlib",
        "python3-ceph-argparse",
        "python3-ceph-common",
        "python3-packaging",
        "python3-prettytable",
        "python3-rados",
        "python3-wcwidth",
        "python3-yaml",
        "python3.13-minimal",
        "udev",
        "util-linux",
    ],
    paths: &[
        "usr/bin/ceph-authtool",
        "usr/bin/ceph-bluestore-tool",
        "usr/bin/ceph-mon",
        "usr/bin/ceph-osd",
        "usr/bin/ceph",
        "usr/bin/lsblk",
        "usr/bin/nsenter",
        "usr/bin/python3.13",
        "usr/bin/udevadm",
        "usr/sbin/blkid",
        "usr/sbin/ceph-volume",
        "usr/lib/python3/",
        "usr/lib/python3.13/",
        "usr/lib/x86_64-linux-gnu/ceph/",
    ],
};

/// A pod with the host's folders at the paths that are given with them.
fn pod(site: &Site, recipe: &Recipe, mounts: &[(&str, &str)], is_privileged: bool, script: &str) -> Result<Value> {
    let volume = |(index, (from, _)): (usize, &(&str, &str))| json!({ "name": format!("v{index}"), "hostPath": { "path": from } });
    let mount = |(index, (_, to)): (usize, &(&str, &str))| json!({ "name": format!("v{index}"), "mountPath": to });
    let volumes: Value = mounts.iter().enumerate().map(volume).collect();
    let container = json!({
        "image": recipe.push(site.kit)?,
        "volumeMounts": mounts.iter().enumerate().map(mount).collect::<Value>(),
        "securityContext": { "privileged": is_privileged },
    });
    Ok(job_with(recipe.name, json!({ "hostPID": true, "volumes": volumes }), container, script))
}

/// With its chart's mounts and flags, it reports the host's file systems, udev's view of its disks, and its release.
pub fn node_exporter(site: &Site, _: &Host) -> Result<()> {
    let script = "/usr/bin/prometheus-node-exporter --path.procfs=/host/proc --path.sysfs=/host/sys \
                  --path.rootfs=/host/root --path.udev.data=/host/root/run/udev/data --log.level=error & \
                  until wget -qO /tmp/page http://127.0.0.1:9100/metrics; do kill -0 $!; sleep 1; done; \
                  grep '^node_filesystem_avail_bytes.*fstype=\"ext4\",mountpoint=\"/var\"' /tmp/page; \
                  grep '^node_disk_info.*serial=\"RAW\"' /tmp/page; \
                  grep '^node_disk_filesystem_info.*type=\"ext4\"' /tmp/page; grep '^node_os_info.*billet' /tmp/page";
    let mounts = [("/proc", "/host/proc"), ("/sys", "/host/sys"), ("/", "/host/root")];
    run_jobs(site, &[pod(site, &NODE_EXPORTER, &mounts, false, script)?])
}

/// QEMU runs a guest on KVM. Its firmware is a few instructions at the reset vector, which print a K and end QEMU.
pub fn guest(site: &Site, _: &Host) -> Result<()> {
    let script = r"{ head -c 65520 /dev/zero; printf '\260K\346\351\346\364\364'; head -c 9 /dev/zero; } > /tmp/firmware; \
                  /usr/bin/qemu-system-x86_64 -accel kvm -machine pc -m 16 -nodefaults -display none -bios /tmp/firmware \
                  -debugcon file:/tmp/said -device isa-debug-exit,iobase=0xf4 || test $? = 151; grep -x K /tmp/said";
    run_jobs(site, &[pod(site, &QEMU, &[], true, script)?])
}

/// ceph-volume prepares a disk as Rook has it do, and the OSD comes up.
pub fn osd(site: &Site, _: &Host) -> Result<()> {
    let script = format!("DISK=$(realpath /dev/disk/by-id/virtio-OSD)\n{}", include_str!("osd.sh"));
    let mounts = [("/dev", "/dev"), ("/run/udev", "/run/udev"), ("/", "/rootfs")];
    run_jobs(site, &[pod(site, &CEPH, &mounts, true, &script)?])
}
