//! How far a host has come that runs a release which rotates the operator's keys.

use anyhow::{Context, Result, ensure};
use billet_api::trust::{AUTHENTICATED, Digest, Measurements, ROTATION_FILE, Rotation, SecureBoot, own_entry};
use billet_tpm::measure;

use super::secure_boot::{self, SECURITY_DATABASE};
use crate::{files, firmware, paths};

/// Whose certificate the firmware has in `db`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Firmware {
    /// The new one, or it verifies nothing.
    Ready,
    /// Just what the former keys gave it.
    Former,
    /// What someone has put there by hand, without the new one.
    Foreign,
}

/// How STATE's seal stands, if it is not to the new keys alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Seal {
    /// Only the former keys, or the firmware as it is, open it.
    Behind,
    /// It will open with the firmware's new keys too.
    Bridged,
}

pub fn of_release() -> Option<Rotation> {
    serde_json::from_slice(&super::signing_file(ROTATION_FILE)?).ok()
}

fn variable() -> String {
    format!("db-{SECURITY_DATABASE}")
}

fn judge(rotation: &Rotation, db: &[u8], secure_boot: SecureBoot) -> Firmware {
    let certificate = own_entry(&rotation.db.0).and_then(|entry| entry.get(16..)).filter(|der| !der.is_empty());
    if certificate.is_some_and(|der| db.windows(der.len()).any(|window| window == der)) {
        Firmware::Ready
    } else if db == rotation.former_db.0 {
        Firmware::Former
    } else if secure_boot == SecureBoot::On {
        Firmware::Foreign
    } else {
        Firmware::Ready
    }
}

pub fn firmware(rotation: &Rotation) -> Firmware {
    judge(rotation, &firmware::read(&variable()).unwrap_or_default(), secure_boot::state())
}

pub fn give_firmware(rotation: &Rotation) -> Result<()> {
    let written = firmware::change(|| firmware::write(&variable(), AUTHENTICATED, &rotation.update.0));
    written.context("the firmware refuses the new db")?;
    ensure!(firmware(rotation) == Firmware::Ready, "the firmware has not kept the new db");
    Ok(())
}

/// What PCR 7 is on the other side of the change of `db`.
pub(super) fn other_pcr7(rotation: &Rotation) -> Result<Digest> {
    let (settings, verifications) = measure::read_log(&super::firmware_log()?)?;
    let boot = Measurements { settings, verifications, pcr7: super::tpm()?.read(7)?, ..Measurements::default() };
    let (former, new) = (&rotation.former_db.0, &rotation.db.0);
    let (from, to) = if firmware(rotation) == Firmware::Former { (former, new) } else { (new, former) };
    measure::with_other_db(&boot, from, to)
}

pub fn note_seal(seal: Seal) -> Result<()> {
    files::write(paths::SEAL_ROTATION, if seal == Seal::Bridged { "bridged" } else { "behind" }, files::PUBLIC)
}

pub fn seal() -> Option<Seal> {
    match &*files::attribute(paths::SEAL_ROTATION) {
        "" => None,
        "bridged" => Some(Seal::Bridged),
        _ => Some(Seal::Behind),
    }
}

/// The rotation that this host has yet to finish.
pub fn unfinished() -> Option<Rotation> {
    of_release().filter(|rotation| firmware(rotation) != Firmware::Ready || seal().is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_former_keys_own_db_is_replaced() {
        let fixture = include_str!("../../../tests/fixtures/v2/key-rotation/rotation.json");
        let rotation: Rotation = serde_json::from_str(fixture).unwrap();
        assert_eq!(serde_json::json!(rotation), serde_json::from_str::<serde_json::Value>(fixture).unwrap());
        let (former, new) = (&rotation.former_db.0[..], &rotation.db.0[..]);
        for (db, secure_boot, expected) in [
            (former, SecureBoot::On, Firmware::Former),
            (former, SecureBoot::Off, Firmware::Former),
            (new, SecureBoot::On, Firmware::Ready),
            (&[former, new].concat(), SecureBoot::On, Firmware::Ready),
            (&[former, b"more"].concat(), SecureBoot::On, Firmware::Foreign),
            (b"the maker's", SecureBoot::Off, Firmware::Ready),
        ] {
            assert_eq!(judge(&rotation, db, secure_boot), expected);
        }
    }
}
