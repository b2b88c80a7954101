//! What the host says of its firmware, its TPM and its disk, and its answer to the server's challenge.

use std::sync::OnceLock;

use anyhow::{Context, Result};
use billet_api::statement::Statement;
use billet_api::trust::envelope::{Envelope, Recipient};
use billet_api::trust::{Bytes, Digest, Encryption, Facts, KEYS_ON_ESP, Tpm};
use billet_disk::layout::Part;
use billet_wire::Client;
use tokio::task::spawn_blocking;

use super::state::Data;
use super::vault::{self, Vault};
use super::{Node, esp, status, storage};
use crate::init::{Boot, Start};
use crate::trust::{self, secure_boot};
use crate::{files, services};

const PART: &str = "attestation";
const SECURITY: &str = "/sys/kernel/security";

/// The endorsement key and the attestation key, which do not change.
fn keys() -> Option<&'static (Tpm, Bytes)> {
    static KEYS: OnceLock<Option<(Tpm, Bytes)>> = OnceLock::new();
    let ask = || trust::tpm().and_then(|mut tpm| Ok((tpm.identify()?, tpm.attestation_key()?)));
    let tell = |error: &anyhow::Error| status::problem("tpm", format!("{error:#}; going on without it"));
    KEYS.get_or_init(|| trust::has_tpm().then(ask)?.inspect_err(tell).ok()).as_ref()
}

/// The seed of the key by which a locked host is sent its disk's secret.
fn unlock_seed(node: &Node) -> Digest {
    Digest::of(&[&node.key.signing().to_pkcs8()]).derive("unlock")
}

pub async fn facts(node: &Node) -> Result<Facts> {
    let tpm = spawn_blocking(keys).await?.map(|(tpm, _)| tpm.clone());
    let (vault, is_locked) = (Vault::open(), vault::locked().is_some());
    let encryption = match (&vault, node.state.load::<Data>()) {
        _ if is_locked => Encryption::Locked,
        _ if node.home.borrow().is_none() => Encryption::NoDisk,
        (None, _) => Encryption::None,
        (Some(_), Ok(Some(Data { encrypted: false, .. }))) => Encryption::State,
        (Some(_), _) => Encryption::All,
    };
    Ok(Facts {
        secure_boot: secure_boot::state(),
        signed_image: trust::signer().is_some(),
        tpm,
        encryption,
        escrow: vault.map(|vault| vault.escrow),
        unlock_key: is_locked.then(|| Recipient::of(&unlock_seed(node))),
    })
}

/// A failure is shown here, and the server draws its own conclusion.
pub async fn prove(client: &mut Client, statement: &Statement) {
    let attempt = async {
        let (_, key) = keys().context("there is no TPM")?;
        let (challenge, connection) = client.challenge(statement, key.clone()).await?;
        let answer = move || {
            if !files::is_mount_point(SECURITY) {
                files::mount("securityfs", SECURITY, "securityfs", files::HARDENED, "")?;
            }
            let log = std::fs::read(format!("{SECURITY}/tpm0/binary_bios_measurements")).unwrap_or_default();
            trust::tpm()?.attest(&challenge, &connection, &log)
        };
        anyhow::Ok(client.attest(&spawn_blocking(answer).await??).await?)
    };
    match attempt.await {
        Ok(()) => status::clear(PART),
        Err(error) => status::problem(PART, format!("{error:#}")),
    }
}

/// Carries out `billet trust unlock`, all but the reboot.
pub fn unlock(node: &Node, secret: &Envelope) -> Result<()> {
    let disk = vault::locked().context("this host is not locked")?;
    let secret = secret.open(&unlock_seed(node)).context("that was meant for an earlier boot; try again")?;
    Vault::reseal(secret, &storage::device(&disk, Part::State)?)
}

/// Does not return if the firmware has taken the keys. This comes before anything is sealed, since it changes PCR 7.
pub fn enrol_keys(boot: &Boot) {
    let read = |name: &str| match &boot.start {
        Start::Disk(disk) => esp::read(disk, &format!("{KEYS_ON_ESP}/{name}")).ok()?,
        Start::Live(_) => trust::signing_file(name),
    };
    match secure_boot::enrol(read) {
        Ok(false) => {}
        Ok(true) => {
            status::fine("secure boot", "the firmware has taken this image's keys; restarting under them");
            super::persist("secure boot", || services::shut_down(services::REBOOT, "it enrolled its Secure Boot keys"));
            loop {
                std::thread::park();
            }
        }
        Err(error) => status::problem("secure boot", format!("{error:#}; enrol {KEYS_ON_ESP}/*.auth in its setup")),
    }
}
