//! When a signed image enrols its keys on a machine that does not call itself virtual.

use anyhow::Result;
use billet_qemu::Lab;
use billet_qemu::vm::{Machine, accelerator};

use crate::support::{Host, Kit, Site};

/// A card's ROM holds enrolment back, and then so does the disk that was sealed meanwhile, until the config forces it.
/// A machine whose log shows no ROM enrols unasked.
pub fn enrolment(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    site.secure("require")?;
    let image = site.sign("1.0.0", "disk")?.join("billet.img");
    let physical = |number: u8| {
        let mut machine = site.with_tpm(Machine::flashed(lab, number, &image)?)?;
        let cpu = if accelerator() == "kvm" { "host" } else { "qemu64,+rdrand,+ssse3,+sse4.1,+sse4.2,+popcnt,+aes" };
        machine.extra.extend(["-cpu".into(), format!("{cpu},+pclmulqdq,-hypervisor")]);
        anyhow::Ok(machine)
    };

    let machine = physical(1)?;
    let mut with_card = machine.clone();
    with_card.extra.extend(["-device".into(), "virtio-net-pci".into()]);
    for (machine, cause) in [(&with_card, "they may stop option ROMs"), (&machine, "the disk is sealed without them")] {
        let vm = machine.start(lab)?;
        // The firmware is still in setup mode, so systemd-boot has enrolled nothing either.
        let line = vm.expect("this image's keys are not enrolled")?.text;
        assert!(line.contains(cause) && line.contains("install.secure_boot = \"force\""), "{line}");
        vm.expect("the TPM has opened STATE")?;
        vm.expect("the record is on the ESP")?;
        vm.power_off()?;
    }
    Site::put_config(&machine, "version = 1\ninstall.secure_boot = 'force'")?;
    with_card.start(lab)?.expect("the firmware has taken this image's keys")?;

    Host::enrol_keys(&site, &physical(2)?)?.vm.expect("the TPM has opened STATE").map(drop)
}
