//! What the machine is made of.

use anyhow::Result;
use billet_api::release::Release;
use billet_api::statement::{Disk, Facts, Image};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::files;

/// Firmware and devices choose these strings, so they are cut to a sane length.
fn attribute(path: &str) -> String {
    files::attribute(path).chars().filter(|c| !c.is_control()).take(80).collect()
}

/// All but the NICs, which the network knows.
pub fn gather(release: &Release) -> Result<Facts> {
    let wanted =
        RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()).with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(wanted)?;
    let dmi = |name: &str| attribute(&format!("/sys/class/dmi/id/{name}"));
    Ok(Facts {
        vendor: dmi("sys_vendor"),
        product: dmi("product_name"),
        serial: dmi("product_serial"),
        board_serial: dmi("board_serial"),
        uuid: dmi("product_uuid"),
        architecture: std::env::consts::ARCH.into(),
        cpu: system.cpus().first().map(|cpu| cpu.brand().trim().into()).unwrap_or_default(),
        cpus: system.cpus().len(),
        memory_bytes: system.total_memory(),
        disks: files::names("/sys/block").into_iter().filter_map(disk).collect(),
        nics: Vec::new(),
        image: Image {
            version: release.version.clone(),
            kubernetes: release.kubernetes.clone(),
            root_hash: release.root_hash.clone(),
        },
    })
}

fn disk(name: String) -> Option<Disk> {
    let folder = format!("/sys/block/{name}");
    let first =
        |files: &[&str]| files.iter().map(|file| attribute(&format!("{folder}/{file}"))).find(|text| !text.is_empty());
    let sectors: u64 = first(&["size"])?.parse().ok()?;
    // SCSI and SATA disks give their serial number after the four-byte header of a VPD page.
    let page = std::fs::read(format!("{folder}/device/vpd_pg80")).unwrap_or_default();
    let from_page =
        page.iter().skip(4).take(80).filter(|byte| byte.is_ascii_graphic()).map(|byte| char::from(*byte)).collect();
    (sectors > 0 && std::fs::exists(format!("{folder}/device")).ok()?).then(|| Disk {
        model: first(&["device/model", "device/name"]).unwrap_or_default(),
        serial: first(&["serial", "device/serial"]).unwrap_or(from_page),
        size_bytes: sectors * 512,
        name,
    })
}
