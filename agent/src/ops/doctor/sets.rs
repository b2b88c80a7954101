//! Finds pods that fail for want of a set that the image lacks.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use billet_api::config::Set;
use billet_sys::modules::Index;
use billet_sys::{files, paths};

use crate::ops::logs::{PODS, open_plain};
use crate::probe::access::Access;
use crate::probe::object::Object;

const KUBELET_TAIL: u64 = 1 << 20;
const POD_TAIL: u64 = 4096;
const MAX_PODS: usize = 100;

/// Each set, a module by which it is known, and what errors say of what it brings.
const SIGNS: [(Set, &str, &[&str]); 7] = [
    (Set::Nfs, "nfs", &["kubernetes.io/nfs/", "nfs.csi.k8s.io", "mount.nfs"]),
    (Set::Iscsi, "iscsi_tcp", &["kubernetes.io/iscsi/", "iscsiadm", "iscsid", "/etc/iscsi", "iscsi_tcp"]),
    (Set::Ceph, "rbd", &["rbd.csi.ceph.com", "cephfs.csi.ceph.com", "module rbd", "modprobe rbd"]),
    (Set::Lvm, "dm-thin-pool", &["bin/lvm", "dm-thin-pool", "dm_thin_pool", "dm-snapshot", "dm_snapshot"]),
    (Set::Kvm, "vhost_net", &["/dev/kvm", "/dev/vhost-net", "vfio-pci"]),
    (Set::Cni, "vrf", &["failed to find plugin"]),
    (Set::Xfs, "xfs", &["mkfs.xfs", "-t xfs"]),
];

/// The sets that `errors` speak of, each with the words in question.
fn named_in(errors: &str) -> Vec<(Set, &'static str)> {
    let errors = errors.to_lowercase().replace(['\\', '"'], "");
    // Any other plugin that is missing is an add-on's own.
    let is_of_set =
        |sign: &str| Set::CNI_PLUGINS.split(' ').any(|plugin| errors.contains(&format!("{sign} {plugin} ")));
    let find = |(set, _, signs): &(Set, &str, &[&'static str])| {
        let sign =
            signs.iter().find(|sign| if *set == Set::Cni { is_of_set(sign) } else { errors.contains(**sign) })?;
        Some((*set, *sign))
    };
    SIGNS.iter().filter_map(find).collect()
}

fn tail(path: &PathBuf, length: u64) -> String {
    let read = |mut file: File| {
        let (end, mut bytes) = (file.seek(SeekFrom::End(0)).ok()?, Vec::new());
        file.seek(SeekFrom::Start(end.saturating_sub(length))).ok()?;
        file.take(length).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    };
    open_plain(path).and_then(read).unwrap_or_default()
}

/// kubelet's errors about a pod, and the last that its containers have said.
fn errors_of(key: &str, uid: &str, kubelet_log: &str) -> String {
    // klog begins an error with an E and the date.
    let is_error = |line: &str| line.split(' ').take(3).any(|word| word.len() == 5 && word.starts_with('E'));
    let mut errors: String = kubelet_log.lines().filter(|line| line.contains(uid) && is_error(line)).collect();
    let folder = Path::new(PODS).join(format!("{}_{uid}", key.replace('/', "_")));
    for container in files::names(&folder).into_iter().map(|name| folder.join(name)) {
        errors.extend(files::names(&container).iter().map(|run| tail(&container.join(run), POD_TAIL)));
    }
    errors
}

/// A sentence for each such pod.
pub async fn lacking(access: &Access) -> Option<Vec<String>> {
    let pods = Object::read(&mut access.connect().await.ok()?, &access.own_pods_path()).await.ok()?.items;
    let failing = pods.iter().filter(|pod| pod.unready().is_some() && pod.status.phase != "Succeeded").take(MAX_PODS);
    let identify = |pod: &Object| (pod.metadata.key(), pod.metadata.running_uid().to_owned());
    let failing: Vec<(String, String)> = failing.map(identify).collect();
    let look = move || {
        let (modules, log) = (Index::open().ok()?, tail(&Path::new(paths::LOGS).join("kubelet.log"), KUBELET_TAIL));
        let is_lacking =
            |set: Set| SIGNS.iter().any(|(own, module, _)| *own == set && modules.modules_for(module).is_empty());
        let mut found = Vec::new();
        for (key, uid) in failing {
            for (set, sign) in named_in(&errors_of(&key, &uid, &log)).into_iter().filter(|(set, _)| is_lacking(*set)) {
                found.push(format!("the pod {key} fails on {sign:?}, and this image lacks the set {:?}", set.name()));
            }
        }
        Some(found)
    };
    tokio::task::spawn_blocking(look).await.ok()?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_leads_to_the_set_that_has_what_it_speaks_of() {
        for (errors, sets) in [
            (r#"Operation for "{volumeName:kubernetes.io/nfs/1f-share podName:1f}" failed"#, &[Set::Nfs][..]),
            ("hostPath type check failed: /etc/iscsi is not a directory", &[Set::Iscsi]),
            ("nsenter: failed to execute /sbin/lvm: No such file or directory", &[Set::Lvm]),
            ("modprobe: FATAL: Module rbd not found in directory /lib/modules", &[Set::Ceph]),
            ("Could not access KVM kernel module: open /dev/kvm: no such file", &[Set::Kvm]),
            (r#"err="failed (add): failed to find plugin \"macvlan\" in path [/opt/cni/bin]""#, &[Set::Cni]),
            (r#"err="failed (add): failed to find plugin \"flannel\" in path [/opt/cni/bin]""#, &[]),
            ("connection refused", &[]),
        ] {
            assert_eq!(named_in(errors).iter().map(|(set, _)| *set).collect::<Vec<Set>>(), sets, "{errors}");
        }
    }
}
