//! What the machine is made of.

use anyhow::Result;
use billet_api::disk::Drive;
use billet_api::identity::statement::{Disk, Facts, Image};
use billet_api::release::Release;
use billet_sys::{disks, files, trust};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::model::signer::Signer;
use crate::model::status;
use crate::model::volumes::Volumes;

/// What is known from the start. NICs and drivers come later.
pub fn gather(release: &Release) -> Result<Facts> {
    let wanted =
        RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()).with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(wanted)?;
    let dmi = |name: &str| files::label(&format!("/sys/class/dmi/id/{name}"));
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
        disks: disks::list().into_iter().map(disk).collect(),
        image: Image {
            version: release.version.clone(),
            kubernetes: release.kubernetes.clone(),
            root_hash: release.root_hash.clone(),
        },
        ..Facts::default()
    })
}

/// What the host says of its firmware, its TPM and its disk.
pub async fn of_trust(volumes: &Volumes, signer: &Signer) -> Result<billet_api::trust::Facts> {
    let tpm = match tokio::task::spawn_blocking(trust::tpm_keys).await? {
        Some(Ok((tpm, _))) => Some(tpm.clone()),
        Some(Err(error)) => {
            status::problem("tpm", format!("{error:#}; going on without it"));
            None
        }
        None => None,
    };
    Ok(billet_api::trust::Facts {
        secure_boot: trust::secure_boot::state(),
        signed_image: trust::signer().is_some(),
        tpm,
        encryption: volumes.encryption,
        escrow: volumes.escrow.clone(),
        unlock_key: volumes.locked_disk.is_some().then(|| signer.unlock_key()),
    })
}

fn disk(drive: Drive) -> Disk {
    Disk { name: disks::name(&drive).into(), model: drive.model, serial: drive.serial, size_bytes: drive.size }
}
