//! Trouble on DATA, which must cost neither a visit nor a new review.

use std::os::unix::fs::FileExt;

use anyhow::Result;
use billet_disk::layout::Part;
use billet_qemu::{Lab, wait_for};

use crate::support::{Host, Kit, Site, pods};

/// A host whose DATA is full to the last block boots, says so, and can be cleaned up through Kubernetes.
pub fn full(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    let node = host.ready(&site)?;
    site.run(&pods::critical_probe())?;
    // The agent is stopped, so that it cannot give up the reserve before the reset.
    let agent = site.pids("probe", "/usr/bin/billet-agent node")?[0];
    let fill = "for size in 1024 256 64 16 4 1; do while fallocate -l ${size}M $(mktemp); do :; done; done; \
                cat /dev/zero > rest; sync; stat -f -c %a .";
    let script =
        format!("kill -STOP {agent}; mkdir /host/var/hog; cd /host/var/hog; export TMPDIR=$PWD; ({fill}) 2>/dev/null");
    assert_eq!(site.exec("probe", &script)?, "0");

    host.vm.reset()?;
    assert_eq!(Host::read_fingerprint(&host.vm)?, host.fingerprint);
    host.vm.expect("DATA is full")?;
    wait_for("the Node to report DiskPressure", 300, || {
        let now = site.get("node", &host.name)?;
        let is_new = now["status"]["nodeInfo"]["bootID"] != node["status"]["nodeInfo"]["bootID"];
        Ok((is_new && now["spec"]["taints"].to_string().contains("disk-pressure")).then_some(()))
    })?;
    site.eventually("probe", "rm -r /host/var/hog")?;
    site.eventually("probe", "test -s /host/var/lib/billet/reserve").map(drop)
}

/// Torn files of containerd and kubelet (DISK-5, DISK-6), and then noise in the place of the file system.
pub fn damaged(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let machine = site.machine(1, "")?;
    let host = Host::join(&site, &machine)?;
    let node = host.ready(&site)?;
    site.run(&pods::probe("probe"))?;
    // New files take the names, so that the programs which have the old ones open mend nothing.
    let script = "cd /host/var/lib; echo kept > volume; tear() { head -c $2 /dev/urandom > $1.x; mv $1.x $1; }; \
                  tear containerd/io.containerd.metadata.v1.bolt/meta.db 65536; tear kubelet/cpu_manager_state 40; \
                  tear kubelet/pod_status_manager_state 40; tear kubelet/memory_manager_state 0; sync";
    site.exec("probe", script)?;
    host.vm.reset()?;
    host.vm.expect("its database is damaged")?;
    let node = host.ready_after(&site, &node)?;
    assert_eq!(site.eventually("probe", "cat /host/var/lib/volume")?, "kept");
    assert!(host.vm.find("kubelet exited").is_none());
    let Host { name, fingerprint, .. } = host;
    host.vm.power_off()?;

    let (disk, mut noise) = (machine.open_disk()?, vec![0; 200 << 20]);
    fastrand::Rng::with_seed(1).fill(&mut noise);
    disk.write_all_at(&noise, Part::Data.start())?;
    let again = Host { name, ..Host::boot(lab, &machine)? };
    again.ready_after(&site, &node)?;
    assert_eq!((&again.fingerprint, site.hosts()?.len()), (&fingerprint, 1));
    site.eventually("probe", "touch /host/var/lib/volume").map(drop)
}
