//! Encrypted STATE, DATA and declared volumes. One random secret gives all their keys. It is kept in STATE's LUKS
//! header, under a key from the TPM, and in the host's record, under the operator's recovery key.

use std::fs::File;

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::trust::envelope::Envelope;
use billet_api::trust::{Bytes, Digest, DiskSecret};
use billet_disk::layout::Part;
use billet_disk::luks::{self, Header};
use billet_sys::modules::Index;
use billet_sys::paths::{LOCKED_DISK, OPEN_VAULT, SEAL_ROTATION};
use billet_sys::trust::rotation::{self, Firmware, Seal};
use billet_sys::trust::seal::{Generation, Purpose};
use billet_sys::{disks, files, mapper, trust};
use chacha20poly1305::ChaCha20Poly1305;
use chacha20poly1305::aead::{Aead, KeyInit};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::signer::Signer;
use crate::model::{events, status};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Vault {
    pub disk: DiskSecret,
    pub escrow: Envelope,
}

pub fn writable(device: &str) -> Result<File> {
    File::options().read(true).write(true).open(device).with_context(|| format!("cannot open {device}"))
}

pub fn header(device: &str) -> Result<Option<Header>> {
    Ok(File::open(device).and_then(|file| Header::read(&file))?)
}

/// Writes a damaged copy of a header anew. The other copy serves if that fails.
pub fn repair_header(header: &Header, device: &str) {
    match writable(device).and_then(|file| Ok(header.repair(&file)?)) {
        Ok(false) => {}
        Ok(true) => events::warning("StateRepaired", &format!("a copy of the LUKS header of {device} was damaged")),
        Err(error) => status::problem("header", format!("cannot repair the LUKS header of {device}: {error:#}")),
    }
}

/// The disk whose STATE this boot could not open, because of its seal or of damage.
pub fn locked() -> Option<String> {
    Some(files::attribute(LOCKED_DISK)).filter(|disk| !disk.is_empty())
}

pub fn note_locked(disk: &str) -> Result<()> {
    files::write(LOCKED_DISK, disk, files::PUBLIC)
}

fn mapped_name(device: &str) -> String {
    device.replace("/dev/", "billet-")
}

/// The device with its plain bytes, if it is open.
pub fn mapping(device: &str) -> Option<String> {
    mapper::find(&mapped_name(device))
}

pub fn close(device: &str) {
    mapper::remove(&mapped_name(device));
}

/// A token says itself which of the TPM's keys it is for. If that is a lie, it does not open.
fn is_inherited(header: &Header) -> bool {
    header.token()["inherited"] == true
}

impl Vault {
    /// That of the STATE which is mounted.
    pub fn open() -> Option<Self> {
        files::read_json(OPEN_VAULT).ok()
    }

    pub fn note_open(&self) -> Result<()> {
        files::write(OPEN_VAULT, serde_json::to_vec(self)?, files::SECRET)
    }

    /// An error says why this boot can seal nothing.
    pub fn new(inherited: bool) -> Result<Self> {
        Purpose::of_state(inherited).key()?;
        Self::of(DiskSecret { secret: Digest(files::random()?), inherited })
    }

    fn of(disk: DiskSecret) -> Result<Self> {
        let escrow = trust::signer().and_then(|signer| signer.recovery_key.seal(&disk));
        Ok(Self { escrow: escrow.context("this image has no recovery key")?, disk })
    }

    fn token(&self, key: &Digest) -> Result<Value> {
        let nonce: [u8; 12] = files::random()?;
        let sealed = ChaCha20Poly1305::new(&key.0.into()).encrypt(&nonce.into(), &serde_json::to_vec(self)?[..]);
        let sealed = Bytes([&nonce[..], &sealed.map_err(|_| anyhow!("it is too long"))?].concat());
        Ok(json!({
            "type": "billet-tpm2", "keyslots": [], "version": VERSION, "inherited": self.disk.inherited, "sealed": sealed,
        }))
    }

    fn from_token(token: &Value, key: &Digest) -> Result<Self> {
        ensure!(token["version"] == VERSION, "its seal is damaged, or needs a later release");
        let Bytes(sealed) = Bytes::deserialize(&token["sealed"]).unwrap_or_default();
        let cipher = ChaCha20Poly1305::new(&key.0.into());
        let text =
            sealed.split_first_chunk::<12>().and_then(|(nonce, body)| cipher.decrypt(&(*nonce).into(), body).ok());
        let text = text.context("it was sealed by another TPM, to other Secure Boot settings or under other keys")?;
        Ok(serde_json::from_slice(&text)?)
    }

    fn unseal_by(header: &Header, generation: Generation) -> Option<Self> {
        let token = if generation == Generation::Bridge { header.spare_token() } else { header.token() };
        Self::from_token(token, &Purpose::of_state(is_inherited(header)).key_of(generation)?).ok()
    }

    pub fn unseal(header: &Header) -> Result<Self> {
        match Generation::ALL.into_iter().find_map(|generation| Self::unseal_by(header, generation)) {
            Some(vault) => Ok(vault),
            None => Self::from_token(header.token(), &Purpose::of_state(is_inherited(header)).key()?),
        }
    }

    /// In a release that rotates the operator's keys, takes the seal as far as the firmware has come. The former seal
    /// goes only if `give_up_former` has made sure that no release is left which needs it.
    pub fn follow_rotation(
        &self,
        header: &mut Header,
        device: &str,
        give_up_former: impl FnOnce() -> Result<bool>,
    ) -> Result<()> {
        let Some(firmware) = rotation::of_release().map(|rotation| rotation::firmware(&rotation)) else {
            return Ok(());
        };
        let purpose = Purpose::of_state(self.disk.inherited);
        let is_current = Self::unseal_by(header, Generation::Current).is_some();
        if firmware == Firmware::Ready && is_current {
            return Ok(());
        }
        rotation::note_seal(Seal::Behind)?;
        match (firmware, purpose.key_of(Generation::Bridge)) {
            (Firmware::Former, Some(key)) => {
                header.set_spare_token(Some(self.token(&key)?));
                header.write(&writable(device)?)?;
                rotation::note_seal(Seal::Bridged)
            }
            (Firmware::Ready, _) if give_up_former()? => {
                header.set_token(self.token(&purpose.key()?)?);
                header.set_spare_token(None);
                header.write(&writable(device)?)?;
                status::fine("keys", "STATE is sealed to the new keys, and no earlier release opens it");
                Ok(std::fs::remove_file(SEAL_ROTATION)?)
            }
            _ => Ok(()),
        }
    }

    fn key(&self, label: &str, uuid: &str) -> luks::Key {
        let halves = [1, 2].map(|half| self.disk.secret.derive(&format!("{label} {uuid} {half}")).0);
        std::array::from_fn(|index| halves.as_flattened().get(index).copied().unwrap_or_default())
    }

    /// A header for a new volume, not yet written.
    pub fn header(&self, label: &str) -> Result<Header> {
        let mut header = Header::new(label, files::random()?, |uuid| self.key(label, uuid));
        if label == Part::State.label() {
            header.set_token(self.token(&Purpose::of_state(self.disk.inherited).key()?)?);
        }
        Ok(header)
    }

    /// Returns the device that has the volume's plain bytes.
    pub fn map(&self, label: &str, header: &Header, device: &str) -> Result<String> {
        let key = self.key(label, &header.uuid);
        ensure!(header.is_for(&key), "{device} is encrypted with another host's key");
        let modules = Index::open()?;
        // Where the processor lacks AES, the kernel asks for what stands in.
        let _ = modules.require("aesni-intel");
        modules.require("dm-crypt")?;
        let size = std::io::Seek::seek(&mut File::open(device)?, std::io::SeekFrom::End(0))?;
        close(device);
        mapper::open(
            &mapped_name(device),
            "crypt",
            size.saturating_sub(luks::OFFSET),
            &luks::target_parameters(&key, device),
        )
    }

    /// Seals a STATE to the machine as it is now, if this is its secret. Nothing else on it changes.
    pub fn reseal(disk: DiskSecret, device: &str) -> Result<()> {
        let (vault, mut header) = (Self::of(disk)?, header(device)?.context("STATE is not encrypted")?);
        ensure!(header.is_for(&vault.key(Part::State.label(), &header.uuid)), "that is not the secret of this disk");
        header.set_token(vault.token(&Purpose::of_state(vault.disk.inherited).key()?)?);
        header.set_spare_token(None);
        Ok(header.write(&writable(device)?)?)
    }
}

/// Carries out `billet trust unlock`, all but the reboot.
pub fn unlock(signer: &Signer, secret: &Envelope) -> Result<()> {
    let disk = locked().context("this host is not locked")?;
    let secret = signer.open_disk_secret(secret).context("that was meant for an earlier boot; try again")?;
    Vault::reseal(secret, &disks::device(&disk, Part::State)?)
}

/// Whether any disk has a STATE that the TPM opens in this boot.
pub fn is_any_disk_sealed() -> bool {
    let is_sealed = |disk: &String| {
        let found = disks::partition_device(disk, Part::State).and_then(|state| header(&state).ok()?);
        found.is_some_and(|header| Vault::unseal(&header).is_ok())
    };
    files::names("/sys/block").iter().any(is_sealed)
}

/// Copies a partition over another of its size.
pub fn copy(from: &str, to: &str) -> Result<()> {
    let target = writable(to)?;
    std::io::copy(&mut std::io::BufReader::with_capacity(1 << 20, File::open(from)?), &mut &target)?;
    Ok(target.sync_all()?)
}

#[cfg(test)]
mod tests {
    use billet_api::trust::envelope::Recipient;

    use super::*;

    #[test]
    fn a_header_of_version_1_opens_whole() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/v1/trust/state-header");
        let header = header(file).unwrap().unwrap();
        let key = Purpose::of_state(is_inherited(&header)).derive(&Digest([3; 32]));
        let vault = Vault::from_token(header.token(), &key).unwrap();
        assert!(header.is_for(&vault.key(Part::State.label(), &header.uuid)));
        assert!(vault.escrow.open(&Digest([2; 32])) == Some(vault.disk));
        for (purpose, name) in [(Purpose::Identity, "identity"), (Purpose::Clean, "clean")] {
            assert_eq!(purpose.derive(&key), key.derive(name));
        }
    }

    #[test]
    fn a_token_opens_only_with_its_own_key_and_each_volume_has_another() {
        let disk = DiskSecret { secret: Digest([1; 32]), inherited: false };
        let vault = Vault { escrow: Recipient::of(&Digest([2; 32])).seal(&disk).unwrap(), disk };
        let mut token = vault.token(&Digest([3; 32])).unwrap();
        assert!(Vault::from_token(&token, &Digest([3; 32])).unwrap().disk == vault.disk);
        assert!(Vault::from_token(&token, &Digest([4; 32])).err().unwrap().to_string().contains("another TPM"));
        token["version"] = 2.into();
        assert!(Vault::from_token(&token, &Digest([3; 32])).err().unwrap().to_string().contains("later release"));

        let keys = [(Part::State, "a"), (Part::Data, "a"), (Part::Data, "b")]
            .map(|(part, uuid)| vault.key(part.label(), uuid));
        assert_eq!(keys.iter().flat_map(|key| key.chunks(32)).collect::<std::collections::HashSet<_>>().len(), 6);
    }
}
