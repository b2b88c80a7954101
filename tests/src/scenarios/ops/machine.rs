//! What a host may meet: the power button, and trouble while it was off.

use std::os::unix::fs::FileExt;

use anyhow::Result;
use billet_disk::layout::{Part, Table};
use billet_qemu::Lab;
use billet_qemu::vm::Machine;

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
    let behind = site.exec("probe", "echo $(( $(date +%s) - $(cat /sys/class/rtc/rtc0/since_epoch) ))")?;
    assert!(behind.parse::<i64>()?.abs() < 60, "the hardware clock is {behind} s behind");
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
