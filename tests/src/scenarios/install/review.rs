//! Many hosts from one image, reviewed as a list.

use anyhow::Result;
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, wait_for};

use crate::support::{Host, Kit, Site, refused};

/// Machines with one SMBIOS UUID get their own keys and names (DISK-1), and each keeps to its own disk (DISK-2).
pub fn clones(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let clone = |number: u8| {
        let extra = vec!["-uuid".into(), "ffffffff-ffff-ffff-ffff-fffffffffffe".into()];
        anyhow::Ok(Machine { extra, memory_mib: 512, ..site.machine(number, "")? })
    };
    let machines = [clone(1)?, clone(2)?];
    let vms = [machines[0].start(lab)?, machines[1].start(lab)?];
    let hosts = vms.into_iter().map(Host::on).collect::<Result<Vec<Host>>>()?;
    let (first, second) = (hosts[0].listed(&site)?, hosts[1].listed(&site)?);
    assert_eq!(first["facts"]["uuid"], second["facts"]["uuid"]);
    assert!(first["name"] != second["name"] && hosts[0].fingerprint != hosts[1].fingerprint);

    let list = site.billet(&["host", "collect", "192.0.2.0/24"])?;
    let row = |number: usize, entry: &serde_json::Value| {
        format!("LAB-{number},{},{},", hosts[number - 1].fingerprint, entry["name"].as_str().unwrap_or_default())
    };
    assert_eq!(list, format!("serial,fingerprint,name,group\n{}\n{}\n", row(1, &first), row(2, &second)));
    hosts.iter().try_for_each(|host| host.vm.expect("the record is on the ESP").map(drop))?;
    let disks = machines.each_ref().map(|machine| machine.disk.to_string_lossy());
    assert_eq!(site.billet(&["host", "collect", &disks[1], &disks[0]])?, list);

    // As a spreadsheet saves it where the comma is the decimal mark.
    let edited = |serials: [u8; 2]| {
        let rows = hosts.iter().zip(serials).map(|(host, n)| format!("LAB-{n};{};Edge-{n};edge\r\n", host.fingerprint));
        lab.write("hosts.csv", format!("\u{feff}Serial;Fingerprint;Name;Group\r\n{};;;\r\n", rows.collect::<String>()))
    };
    refused(&mut site.command(&["host", "approve", &edited([2, 1])?]), "hosts.csv:2: serial: the host with this")?;
    let said = [1, 2].map(|n| format!("edge-{n} approved (serial LAB-{n}, group edge, no pod range)\n")).concat();
    assert_eq!(site.billet(&["host", "approve", &edited([1, 2])?])?, said);
    hosts[1].vm.expect("approved as edge-2")?;
    hosts[0].vm.expect("approved as edge-1")?;
    let wide = site.billet(&["host", "list", "-o", "wide"])?;
    assert!(
        wide.lines().any(|line| ["edge-2 ", " edge ", " LAB-2 ", " on disk "].iter().all(|cell| line.contains(cell))),
        "{wide}"
    );
    assert!(site.billet(&["host", "list", "-o", "yaml"])?.contains("instanceGroup: edge\n"));
    wait_for("both Nodes", 300, || {
        Ok((site.kubectl(&["get", "nodes", "-o", "name"])?.lines().count() == 2).then_some(()))
    })?;

    // The other host's disk comes first for the kernel, and has partitions with the same labels.
    let fingerprint = hosts[1].fingerprint.clone();
    drop(hosts);
    let mut both = machines[1].clone();
    both.attach(&machines[0].disk, "ide-hd");
    assert_eq!(Host::boot(lab, &both)?.fingerprint, fingerprint);
    Ok(())
}
