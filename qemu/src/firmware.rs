//! Where the system keeps its UEFI firmware for VMs.

use std::path::PathBuf;

use anyhow::{Context, Result};

/// OVMF's code, and the template of its variables.
pub(crate) fn find(secure_boot: bool) -> Result<(PathBuf, PathBuf)> {
    let places = ["/usr/share/OVMF/OVMF_*_4M.fd", "/usr/share/OVMF/OVMF_*.fd", "/usr/share/edk2/x64/OVMF_*.4m.fd"];
    let code = |place: &str| match (secure_boot, place.contains("*.")) {
        (false, _) => place.replace('*', "CODE"),
        (true, true) => place.replace('*', "CODE.secboot"),
        (true, false) => place.replace('*', "CODE").replace(".fd", ".secboot.fd"),
    };
    let pairs = places.map(|place| (PathBuf::from(code(place)), PathBuf::from(place.replace('*', "VARS"))));
    pairs
        .into_iter()
        .find(|(code, vars)| code.exists() && vars.exists())
        .context("OVMF is missing; run `sudo apt-get install ovmf`")
}

/// The same for arm64. Older packages have one build, which is capable of Secure Boot.
pub(crate) fn find_for_arm64(secure_boot: bool) -> Result<(PathBuf, PathBuf)> {
    let path = |name: &str| PathBuf::from(format!("/usr/share/AAVMF/AAVMF_{name}.fd"));
    let code = secure_boot.then(|| path("CODE.secboot")).into_iter().chain([path("CODE")]).find(|code| code.exists());
    Ok((code.context("AAVMF is missing; run `sudo apt-get install qemu-efi-aarch64`")?, path("VARS")))
}
