//! What the default image has drivers for, by the modules' own aliases, and `billet hardware explain`.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use billet_image::catalog::Catalog;
use billet_image::inputs::{Inputs, Options};
use billet_qemu::{Lab, output};
use serde_json::{Value, json};

use crate::support::Kit;

const FOLDERS: [&str; 4] =
    ["kernel/drivers/message/", "kernel/drivers/net/ethernet/", "kernel/drivers/net/usb/", "kernel/drivers/scsi/"];
/// Typed out after an N100 mini PC's, and a server's.
const LSPCI: &str = "\
00:00.0 Host bridge [0600]: Intel Corporation Device [8086:461c]
00:02.0 VGA compatible controller [0300]: Intel Corporation Alder Lake-N [UHD Graphics] [8086:46d1]
00:14.0 USB controller [0c03]: Intel Corporation Alder Lake-N PCH USB 3.2 xHCI Host Controller [8086:54ed]
00:17.0 SATA controller [0106]: Intel Corporation Alder Lake-N SATA AHCI Controller [8086:54d3]
00:1a.0 SD Host controller [0805]: Intel Corporation Device [8086:54c4]
01:00.0 Ethernet controller [0200]: Intel Corporation Ethernet Controller I226-V [8086:125c] (rev 04)
02:00.0 Non-Volatile memory controller [0108]: Samsung Electronics Co Ltd NVMe SSD Controller [144d:a80a]
18:00.0 RAID bus controller [0104]: Broadcom / LSI MegaRAID SAS-3 3108 [Invader] [1000:005d] (rev 02)
19:00.0 Ethernet controller [0200]: QLogic Corp. FastLinQ QL41000 Series Controller [1077:8070] (rev 02)
1a:00.0 Fibre Channel [0c04]: Emulex Corporation LPe31000/LPe32000 Series Adapter [10df:e300] (rev 01)
1b:00.0 Ethernet controller [0200]: Mellanox Technologies MT27500 Family [ConnectX-3] [15b3:1003]
1c:00.0 SCSI storage controller [0100]: Broadcom / LSI 53c1030 Fusion-MPT Dual Ultra320 SCSI [1000:0030]
";

pub fn catalog() -> Result<Catalog> {
    Catalog::get(&mut Inputs::pinned(&Options::default())?)
}

pub fn coverage(kit: &Kit, lab: &Lab) -> Result<()> {
    output(&mut kit.image_command(&lab.path("image")))?;
    let manifest: Value = serde_json::from_slice(&fs::read(lab.path("image/manifest.json"))?)?;
    let (built, catalog): (BTreeSet<String>, _) = (serde_json::from_value(manifest["modules"].clone())?, catalog()?);
    ensure!(catalog.in_default_image.is_subset(&built), "the catalog is not that of the image");
    let drivers = catalog.drivers.iter().filter(|(_, path)| FOLDERS.iter().any(|folder| path.starts_with(folder)));
    let undecided =
        drivers.map(|(name, _)| name).filter(|name| built.contains(*name) == catalog.left_out.contains_key(*name));
    assert_eq!(undecided.collect::<Vec<&String>>(), [""; 0], "each is either in the image or left out for a reason");

    let uki = fs::read(lab.path("image/billet.efi"))?;
    let place = |text: &str| memchr::memmem::find(&uki, text.as_bytes()).unwrap_or(usize::MAX);
    for vendor in ["AuthenticAMD", "GenuineIntel"] {
        ensure!(
            place(&format!("kernel/x86/microcode/{vendor}.bin")) < place("usr/lib/modules"),
            "{vendor} is not first"
        );
    }

    let explain = |text: &str| -> Result<(Option<i32>, Value, String)> {
        let mut billet = Command::new(&kit.billet);
        let run = billet.args(["hardware", "explain", "--json", "--lspci", &lab.write("lspci.txt", text)?]).output()?;
        Ok((run.status.code(), serde_json::from_slice(&run.stdout)?, String::from_utf8(run.stderr)?))
    };
    let (status, answer, _) = explain(LSPCI)?;
    let describe = |device: &Value| format!("{}={}", device["driver"].as_str().unwrap_or("-"), device["inImage"]);
    let found: Vec<String> = answer["devices"].as_array().into_iter().flatten().map(describe).collect();
    assert_eq!(
        (status, &*found.join(" ")),
        (
            Some(0),
            "igen6_edac=true i915=false xhci_pci=true ahci=true sdhci_pci=true igc=true nvme=true megaraid_sas=true \
             qede=true lpfc=true mlx4_core=true mptspi=true"
        )
    );
    let (status, answer, said) = explain("03:00.0 0200: 19ee:4000\n04:00.0 0200: dead:beef")?;
    assert_eq!(
        (status, &answer["devices"][1]["driver"], &answer["devices"][0]["id"]),
        (Some(1), &Value::Null, &json!("19ee:4000"))
    );
    ensure!(said.contains("needs \"nfp\" in image.modules") && said.contains("no driver for dead:beef"), "{said}");
    Ok(())
}
