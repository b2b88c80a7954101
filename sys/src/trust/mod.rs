//! The host's side of Secure Boot and the TPM, as far as PID 1 and its child both need it.

pub mod rotation;
pub mod seal;
pub mod secure_boot;

use std::fs::{self, File};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use billet_api::release::BOOT_LOADER;
use billet_api::trust::{Bytes, LOADER_FILE, SIGNER_FILE, SIGNING_FOLDER, Signer, Tpm as Identity};
use billet_tpm::Tpm;

use crate::files;

const DEVICE: &str = "/dev/tpmrm0";
const SECURITY: &str = "/sys/kernel/security";

pub fn has_tpm() -> bool {
    std::path::Path::new(DEVICE).exists()
}

pub fn tpm() -> Result<Tpm<File>> {
    File::options().read(true).write(true).open(DEVICE).map(Tpm).context("cannot open the TPM")
}

/// Keeps what signing has put in the initramfs.
pub fn keep_signing() -> Result<()> {
    let copy = |name: &String| {
        let bytes = fs::read(format!("/{SIGNING_FOLDER}/{name}"))?;
        files::write(format!("/run/{SIGNING_FOLDER}/{name}"), bytes, files::PUBLIC)
    };
    files::names(format!("/{SIGNING_FOLDER}")).iter().try_for_each(copy)
}

pub fn signing_file(name: &str) -> Option<Vec<u8>> {
    fs::read(format!("/run/{SIGNING_FOLDER}/{name}")).ok()
}

/// The boot loader that belongs to this release.
pub fn boot_loader() -> std::io::Result<Vec<u8>> {
    signing_file(LOADER_FILE).map_or_else(|| fs::read(format!("/{BOOT_LOADER}")), Ok)
}

/// Whose image this is, if it is signed.
pub fn signer() -> Option<Signer> {
    serde_json::from_slice(&signing_file(SIGNER_FILE)?).ok()
}

/// The endorsement key and the attestation key, which do not change. `None` without a TPM.
pub fn tpm_keys() -> Option<&'static Result<(Identity, Bytes)>> {
    static KEYS: OnceLock<Option<Result<(Identity, Bytes)>>> = OnceLock::new();
    let ask = || tpm().and_then(|mut tpm| Ok((tpm.identify()?, tpm.attestation_key()?)));
    KEYS.get_or_init(|| has_tpm().then(ask)).as_ref()
}

pub fn firmware_log() -> Result<Vec<u8>> {
    if !files::is_mount_point(SECURITY) {
        files::mount("securityfs", SECURITY, "securityfs", files::HARDENED, "")?;
    }
    fs::read(format!("{SECURITY}/tpm0/binary_bios_measurements")).context("the firmware keeps no log")
}
