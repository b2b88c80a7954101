//! What a host may meet: other hardware, the power button, and trouble while it was off.

use std::os::unix::fs::FileExt;

use anyhow::Result;
use billet_disk::layout::{Part, Table};
use billet_qemu::network::{self, DHCP4, SLAAC};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, output};

use crate::support::{Host, Kit, Site, pods};

/// Whether an ext4 file system was closed, going by its superblock's "needs recovery" flag.
fn is_clean(machine: &Machine, part: Part) -> Result<bool> {
    let mut features = [0];
    machine.open_disk()?.read_exact_at(&mut features, part.start() + 1024 + 0x60)?;
    Ok(features[0] != 0 && features[0] & 4 == 0)
}

/// The power button, and what a host may find when it wakes: a larger disk, a dead clock, a broken config, no DATA.
pub fn power(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let mut machine = site.machine(1, "")?;
    let shipped = Table::read(&machine.open_disk()?)?.guid(Part::Esp);
    let host = Host::join(&site, &machine)?;
    let mut node = host.ready(&site)?;
    site.run(&pods::probe("probe"))?;
    assert_eq!(site.exec("probe", "find /host/usr/bin /host/opt -name '*sh' -o -name 'ssh*'")?, "");
    assert!(site.exec("probe", "touch /host/usr/x").is_err());
    assert!(!is_clean(&machine, Part::Data)?);
    host.vm.power_off()?;
    assert!(is_clean(&machine, Part::State)? && is_clean(&machine, Part::Data)?);
    assert!(host.vm.find("gave up").is_none());
    assert_ne!(Table::read(&machine.open_disk()?)?.guid(Part::Esp), shipped);

    machine.open_disk()?.set_len(16 << 30)?;
    machine.extra = vec!["-rtc".into(), "base=2001-01-02T00:00:00".into()];
    Site::put_config(&machine, &site.config.replace("servers =", "severs ="))?;
    let host = Host { name: host.name, ..Host::boot(lab, &machine)? };
    host.vm.expect("did you mean `servers`?")?;
    host.vm.expect("going by the last known time")?;
    host.vm.expect("going by the enrolment server")?;
    node = host.ready_after(&site, &node)?;
    assert!(site.eventually("probe", "df -m /host/var | awk 'END { print $(NF-4) }'")?.parse::<u32>()? > 12_000);
    assert!(site.kubectl(&["logs", "--previous", "probe"])?.contains("terminated"));
    host.vm.power_off()?;

    // Every copy of DATA's superblock goes, by cutting the disk off there.
    machine.open_disk()?.set_len(Part::Data.start())?;
    machine.open_disk()?.set_len(16 << 30)?;
    let again = Host { name: host.name, ..Host::boot(lab, &machine)? };
    assert_eq!(again.fingerprint, host.fingerprint);
    again.vm.expect("DATA is damaged, and is left as it is: no file system is found on it")?;
    again.vm.expect("enrolment: approved as")?;
    site.billet(&["reset", &again.name, "--yes"])?;
    again.ready_after(&site, &node).map(drop)
}

/// With no config and no cluster, a host finds its disk and NIC, and publishes its record without a complaint.
pub fn hardware(kit: &Kit, lab: &Lab) -> Result<()> {
    network::create_bridge()?;
    let _dnsmasq = network::dnsmasq(lab, &[DHCP4, SLAAC])?;
    output(&mut kit.image_command(&lab.path("image")))?;
    let image = lab.path("image/billet.img");
    for (number, controller, nic, disk_name, driver) in [
        (1, &["ide-hd"][..], "e1000", "sda", "e1000"),
        (2, &["nvme"], "e1000e", "nvme0n1", "e1000e"),
        (3, &["qemu-xhci", "usb-storage"], "vmxnet3", "sda", "vmxnet3"),
    ] {
        let machine = Machine { controller, nics: vec![nic], ..Machine::flashed(lab, number, &image)? };
        let host = Host::boot(lab, &machine)?;
        let record = host.record()?;
        let facts = &record.statement.facts;
        assert_eq!(record.fingerprint().to_string(), host.fingerprint);
        assert_eq!((facts.disks[0].name.as_str(), facts.nics[0].driver.as_str()), (disk_name, driver));
        host.vm.expect("billet: phase awaiting-approval")?;
        host.untroubled()?;
    }

    let small = Machine::flashed(lab, 4, &image)?;
    small.open_disk()?.set_len(2 << 30)?;
    small.start(lab)?.expect("the disk has 2048 MiB and Billet needs 3714 MiB").map(drop)
}
