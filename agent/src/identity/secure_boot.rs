//! What the host says of its firmware, its TPM and its disk, and its answer to the server's challenge.

use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::statement::Statement;
use billet_api::trust::envelope::{Envelope, Recipient};
use billet_api::trust::{Bytes, Digest, Encryption, Facts, KEYS_ON_ESP, Tpm};
use billet_disk::layout::Part;
use billet_tpm::event_log::{self, DRIVER_PCR};
use billet_wire::Client;
use tokio::task::spawn_blocking;

use super::state::Data;
use super::vault::{self, Vault};
use super::{Node, esp, settings, status, storage};
use crate::init::{Boot, Start};
use crate::trust::secure_boot::{self, Machine, Verdict};
use crate::{disks, files, services, trust};

const PART: &str = "attestation";
const SECURE_BOOT: &str = "secure boot";
/// Why this boot has enrolled no keys. A later child no longer has the TPM's key, and must not judge anew.
const DECLINED: &str = "/run/billet/keys-declined";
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

fn firmware_log() -> Result<Vec<u8>> {
    if !files::is_mount_point(SECURITY) {
        files::mount("securityfs", SECURITY, "securityfs", files::HARDENED, "")?;
    }
    std::fs::read(format!("{SECURITY}/tpm0/binary_bios_measurements")).context("the firmware keeps no log")
}

/// A failure is shown here, and the server draws its own conclusion.
pub async fn prove(client: &mut Client, statement: &Statement) {
    let attempt = async {
        let (_, key) = keys().context("there is no TPM")?;
        let (challenge, connection) = client.challenge(statement, key.clone()).await?;
        let answer = move || {
            let log = firmware_log().unwrap_or_default();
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
    let Some(keys) = secure_boot::keys_to_enrol(read) else { return };
    let verdict = match std::fs::read_to_string(DECLINED) {
        Ok(message) => Verdict::Unsafe(message),
        Err(_) => secure_boot::judge(settings::peek(boot).config().install.secure_boot.unwrap_or_default(), &machine()),
    };
    let message = match verdict {
        Verdict::Off => return status::fine(SECURE_BOOT, "the firmware is left in setup mode, as the config asks"),
        Verdict::Unsafe(message) => message,
        Verdict::Enrol => match secure_boot::enrol(&keys) {
            Ok(()) => restart_under_keys(),
            Err(error) => format!("{error:#}; enrol {KEYS_ON_ESP}/*.auth in its setup"),
        },
    };
    super::persist(SECURE_BOOT, || files::write(DECLINED, &message, files::PUBLIC));
    status::problem(SECURE_BOOT, message);
}

fn restart_under_keys() -> ! {
    status::fine(SECURE_BOOT, "the firmware has taken this image's keys; restarting under them");
    super::persist(SECURE_BOOT, || services::shut_down(services::REBOOT, "it enrolled its Secure Boot keys"));
    loop {
        std::thread::park();
    }
}

fn machine() -> Machine {
    let cpus = files::attribute("/proc/cpuinfo");
    let mut flags = cpus.lines().filter(|line| line.starts_with("flags")).flat_map(str::split_whitespace);
    let is_sealed = |disk: &String| {
        let header = disks::partition_device(disk, Part::State).and_then(|state| vault::header(&state).ok()?);
        header.is_some_and(|header| Vault::unseal(&header).is_ok())
    };
    Machine {
        is_virtual: flags.any(|flag| flag == "hypervisor"),
        external_drivers: external_drivers().map_err(|error| format!("{error:#}")),
        is_sealed: files::names("/sys/block").iter().any(is_sealed),
    }
}

fn external_drivers() -> Result<usize> {
    ensure!(trust::has_tpm(), "there is no TPM 2.0");
    let pcr = files::attribute(format!("/sys/class/tpm/tpm0/pcr-sha256/{DRIVER_PCR}"));
    let pcr = pcr.parse().map_err(|_| anyhow!("the TPM has no SHA-256 bank"))?;
    event_log::external_drivers(&firmware_log()?, pcr).context("the TPM's log is of no use")
}
