//! The default image with no config and no cluster, on each device that QEMU emulates and Debian's kernel drives.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use billet_api::identity::statement::Facts;
use billet_qemu::network::{self, DHCP4, SLAAC};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, output, wait_for};
use serde_json::json;

use self::Start::{Firmware, Handed};
use crate::support::{Host, Kit};

/// Who finds the kernel image.
#[derive(Clone, Copy)]
enum Start {
    Firmware,
    /// OVMF has no driver for the controller, where a real one brings its own. So QEMU hands the image over.
    Handed,
}

/// The devices down to the disk, and then the NICs. The modules are those that must drive them.
type Row = (Start, &'static [&'static str], &'static [&'static str], &'static str);

const ROWS: [Row; 15] = [
    (Firmware, &["ide-hd"], &["e1000", "e1000-82544gc", "e1000-82545em"], "ahci e1000"),
    (Firmware, &["nvme"], &["e1000e"], "nvme e1000e"),
    (Firmware, &["qemu-xhci", "usb-storage"], &["usb-net"], "xhci_pci usb_storage cdc_ether"),
    (Firmware, &["usb-ehci", "usb-storage"], &["vmxnet3"], "ehci_pci vmxnet3"),
    (Handed, &["qemu-xhci", "usb-uas", "scsi-hd,scsi-id=0,lun=0"], &["igb"], "uas igb"),
    (Firmware, &["virtio-scsi-pci", "scsi-hd"], &["virtio-net-pci-non-transitional"], "virtio_scsi virtio_net"),
    (Handed, &["pvscsi", "scsi-hd"], &["pcnet"], "vmw_pvscsi pcnet32"),
    (Handed, &["mptsas1068", "scsi-hd,wwn=0x5000c50000000001,serial=SAS"], &["rtl8139"], "mptsas 8139cp"),
    (Handed, &["lsi53c895a", "scsi-hd"], &["tulip"], "sym53c8xx tulip"),
    (Handed, &["lsi53c810", "scsi-hd"], &["i82550", "i82551", "i82562", "i82801"], "sym53c8xx e100"),
    (Handed, &["megasas", "scsi-hd"], &["i82557a", "i82557b", "i82557c"], "megaraid_sas e100"),
    (Handed, &["megasas-gen2", "scsi-hd"], &["i82558a", "i82558b"], "megaraid_sas e100"),
    (Handed, &["am53c974", "scsi-hd"], &["i82559a", "i82559b", "i82559c", "i82559er"], "am53c974 e100"),
    (Handed, &["dc390", "scsi-hd"], &["ne2k_pci"], "am53c974 ne2k_pci"),
    (Handed, &["sdhci-pci", "sd-card"], &["virtio-net-pci"], "sdhci_pci mmc_block"),
];

fn image(kit: &Kit, lab: &Lab) -> Result<PathBuf> {
    output(&mut kit.image_command(&lab.path("image")))?;
    Ok(lab.path("image/billet.img"))
}

fn machine(lab: &Lab, number: u8, image: &Path, (start, controller, nics, _): Row) -> Result<Machine> {
    let mut machine = Machine { controller, nics: nics.into(), ..Machine::flashed(lab, number, image)? };
    if let (Handed, Some((drive, adapters))) = (start, controller.split_last()) {
        machine.controller = &[];
        machine.extra.extend(adapters.iter().flat_map(|adapter| ["-device", adapter]).map(String::from));
        machine.attach(&machine.disk.clone(), drive);
        machine.extra.extend(["-kernel".into(), lab.path("image/billet.efi").display().to_string()]);
    }
    Ok(machine)
}

/// Once each NIC has a lease.
fn facts(host: &Host, nics: usize) -> Result<Facts> {
    let mut last = Facts::default();
    let found = wait_for("a lease on each NIC", 60, || {
        let Ok(record) = host.record() else { return Ok(None) };
        last = *record.statement.facts;
        let leased = last.nics.iter().filter(|nic| nic.addresses.iter().any(|net| net.addr().is_ipv4()));
        Ok((leased.count() == nics && last.hardware.is_some()).then(|| last.clone()))
    });
    found.with_context(|| format!("{:?}", last.nics))
}

/// A host boots from the disk, makes its key there, and publishes its record by the NICs, without a complaint.
pub fn devices(kit: &Kit, lab: &Lab) -> Result<()> {
    network::create_bridge()?;
    let (_dnsmasq, image) = (network::dnsmasq(lab, &[DHCP4, SLAAC])?, image(kit, lab)?);
    let try_row = |number: u8, row: Row| {
        let machine = machine(lab, number, &image, row)?;
        let vm = machine.start(lab)?;
        wait_for("its fingerprint", 90, || vm.check().map(|()| vm.find("billet: fingerprint ")))?;
        let host = Host::on(vm)?;
        let facts = facts(&host, row.2.len())?;
        let modules = facts.hardware.unwrap_or_default().modules;
        ensure!(row.3.split(' ').all(|name| modules.split(' ').any(|own| own == name)), "it runs by {modules}");
        ensure!(!facts.volatile_key && facts.devices_without_driver.is_empty(), "{:?}", facts.devices_without_driver);
        host.untroubled().and(fs::remove_file(&machine.disk).map_err(Into::into))
    };
    let fault = |(number, row): (u8, Row)| Some(format!("{:?}, {:?}: {:#}", row.1, row.2, try_row(number, row).err()?));
    let faults: Vec<String> = (1..).zip(ROWS).filter_map(fault).collect();
    ensure!(faults.is_empty(), "{}", faults.join("\n"));

    // QEMU's UFS has sectors of 4096 bytes, and the image of 512, so this one is only a second disk.
    let mut machine = Machine::flashed(lab, 20, &image)?;
    File::create(lab.path("ufs"))?.set_len(64 << 20)?;
    machine.extra.extend(["-device", "ufs,id=ufs"].map(String::from));
    machine.attach(&lab.path("ufs"), "ufs-lu,bus=ufs,lun=0");
    let disks = facts(&Host::boot(lab, &machine)?, 1)?.disks;
    ensure!(disks.iter().any(|disk| disk.size_bytes == 64 << 20), "{disks:?}");

    let small = Machine::flashed(lab, 21, &image)?;
    small.open_disk()?.set_len(2 << 30)?;
    small.start(lab)?.expect("the disk has 2048 MiB and Billet needs 3714 MiB").map(drop)
}

/// The fingerprint shows on the second serial port if the firmware or the site names it. A site's choice leaves the
/// first port free, and keys that are pressed during the boot open no menu.
pub fn consoles(kit: &Kit, lab: &Lab) -> Result<()> {
    network::create_bridge()?;
    let second_port = |machine: &mut Machine| {
        let file = lab.path(&format!("second{}", machine.number));
        machine.extra.extend(["-serial".into(), format!("file:{}", file.display())]);
        move || {
            let said = String::from_utf8_lossy(&fs::read(&file).unwrap_or_default()).into_owned();
            Ok(said.contains("billet: fingerprint ").then_some(()))
        }
    };
    let mut machine = Machine::flashed(lab, 1, &image(kit, lab)?)?;
    let has_fingerprint = second_port(&mut machine);
    // After the table's header: a 16550 at the I/O port 2f8, and at offset 58 the code for 115200 bit/s.
    let spcr = [&[0, 0, 0, 0, 1, 8, 0, 1][..], &0x2f8_u64.to_le_bytes(), &[1, 3, 0, 0, 0, 0, 7], &[0; 21]].concat();
    machine.extra.extend(["-acpitable".into(), format!("sig=SPCR,rev=2,data={}", lab.write("spcr", spcr)?)]);
    let vm = machine.start(lab)?;
    wait_for("the agent to start while keys are pressed", 120, || {
        let _ = vm.qmp("send-key", json!({ "keys": [{ "type": "qcode", "data": "spc" }] }));
        Ok(vm.find("billet: version"))
    })?;
    wait_for("the fingerprint on the firmware's console", 120, has_fingerprint)?;
    drop(vm);

    let config = lab.write("site.toml", "version = 1\nimage.kernel_arguments = ['console=ttyS1,115200']")?;
    output(kit.image_command(&lab.path("own")).args(["--config", &config]))?;
    let mut machine = Machine::flashed(lab, 2, &lab.path("own/billet.img"))?;
    let has_fingerprint = second_port(&mut machine);
    let vm = machine.start(lab)?;
    wait_for("the fingerprint on the site's console", 120, has_fingerprint)?;
    ensure!(vm.find("billet: ").is_none(), "the first port was written to");
    Ok(())
}
