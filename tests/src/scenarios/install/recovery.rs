//! Trouble on STATE and DATA, which must cost neither a visit nor a new review.

use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use billet_disk::layout::Part;
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, output, system_command, wait_for};

use super::bare_network;
use crate::support::media::build;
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

/// Torn files of containerd and kubelet (DISK-5, DISK-6), and then noise in the place of DATA and of
/// STATE, each of which is left as it is until an operator orders its erasure.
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

    garble(&machine, Part::Data.start(), 200 << 20)?;
    let again = Host { name, ..Host::boot(lab, &machine)? };
    again.vm.expect("DATA is damaged, and is left as it is")?;
    reset(&site, &again, &[])?;
    again.vm.expect("made a new DATA")?;
    again.ready_after(&site, &node)?;
    assert_eq!((&again.fingerprint, site.hosts()?.len()), (&fingerprint, 1));
    site.eventually("probe", "touch /host/var/lib/volume")?;
    again.vm.power_off()?;
    drop(again);

    garble(&machine, Part::State.start(), 128 << 20)?;
    let stand_in = Host::boot(lab, &machine)?;
    stand_in.vm.expect("the host key is neither on it nor in a backup")?;
    reset(&site, &stand_in, &["--identity"])?;
    stand_in.vm.expect("made a new DATA")?;
    stand_in.vm.expect("waiting for `billet host approve").map(drop)
}

/// The order is repeated until the host has called the server.
fn reset(site: &Site, host: &Host, flags: &[&str]) -> Result<()> {
    let arguments = [&["reset", &host.fingerprint, "--yes"], flags].concat();
    wait_for("the host to take a reset", 180, || Ok(site.billet(&arguments).ok())).map(drop)
}

fn garble(machine: &Machine, offset: u64, length: usize) -> Result<()> {
    let mut noise = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    Ok(machine.open_disk()?.write_all_at(&noise, offset)?)
}

fn debugfs(machine: &Machine, part: Part, flags: &[&str], request: &str) -> Result<String> {
    let volume = format!("{}?offset={}", machine.disk.display(), part.start());
    output(system_command("debugfs", "e2fsprogs")?.args(flags).args(["-R", request, &volume]))
}

/// The offset on the disk of a file's or a folder's first block.
fn first_block(machine: &Machine, part: Part, path: &str) -> Result<u64> {
    let block: u64 = debugfs(machine, part, &[], &format!("bmap {path} 0"))?.trim().parse().context("no block")?;
    Ok(part.start() + block * 4096)
}

/// Each boot finds another sector of STATE and of DATA torn or bad, and keeps the key and a file on DATA.
pub fn sectors(kit: &Kit, lab: &Lab) -> Result<()> {
    let _dnsmasq = bare_network(lab)?;
    let machine = Machine::flashed(lab, 1, &build(kit, lab, "disk", None)?)?;
    let boot = |lines: &[&str]| -> Result<String> {
        let host = Host::boot(lab, &machine)?;
        for line in lines.iter().chain(&["billet: phase awaiting-approval"]) {
            host.vm.expect(line)?;
        }
        host.untroubled()?;
        host.vm.power_off()?;
        Ok(host.fingerprint)
    };
    let fingerprint = boot(&["made a new DATA", "the record is on the ESP"])?;
    debugfs(&machine, Part::Data, &["-w"], &format!("write {} volume", lab.write("volume", "kept")?))?;
    let mends = |lines: &[&str]| -> Result<()> {
        assert_eq!(boot(lines)?, fingerprint);
        assert_eq!(debugfs(&machine, Part::Data, &[], "cat volume")?.trim(), "kept");
        Ok(())
    };

    // A disk from before there was a backup, with STATE's superblock torn, and DATA's gone with the note of it.
    debugfs(&machine, Part::State, &["-w"], "rm data.json")?;
    debugfs(&machine, Part::State, &["-w"], "rm backup.json")?;
    machine.open_disk()?.write_all_at(&[0; 4096], Part::StateSpare.start())?;
    machine.open_disk()?.write_all_at(b"torn", Part::State.start() + 2044)?;
    machine.open_disk()?.write_all_at(&[0; 512], Part::Data.start() + 1024)?;
    mends(&["STATE was made anew", "DATA had errors, and was repaired", "STATE has lost its note of DATA"])?;

    // The key's own sector, and DATA's group descriptors.
    garble(&machine, first_block(&machine, Part::State, "identity.json")?, 512)?;
    garble(&machine, Part::Data.start() + 4096, 512)?;
    mends(&["STATE was made anew", "DATA had errors, and was repaired"])
}
