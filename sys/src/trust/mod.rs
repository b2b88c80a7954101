//! The host's side of Secure Boot and the TPM, as far as PID 1 and its child both need it.

pub mod seal;
pub mod secure_boot;

use std::fs::{self, File};

use anyhow::{Context, Result};
use billet_api::trust::{SIGNER_FILE, SIGNING_FOLDER, Signer};
use billet_tpm::Tpm;

use crate::files;

const DEVICE: &str = "/dev/tpmrm0";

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

/// Whose image this is, if it is signed.
pub fn signer() -> Option<Signer> {
    serde_json::from_slice(&signing_file(SIGNER_FILE)?).ok()
}
