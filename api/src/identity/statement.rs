//! What a host says about itself, and its signature over those exact bytes.

use data_encoding::BASE64;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::identity::{Fingerprint, HostKey, KopsKey, PublicKey};
use crate::name::HostName;
use crate::trust;

/// The largest statement, in bytes.
pub const MAX_STATEMENT: usize = 16 * 1024;
const VERSION: u32 = 1;
const DOMAIN: &[u8] = b"billet host statement v1\0";

/// A machine as it describes itself. These are hints for a reviewer: only the keys identify it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Facts {
    pub vendor: String,
    pub product: String,
    pub serial: String,
    pub board_serial: String,
    pub uuid: String,
    pub architecture: String,
    pub cpu: String,
    pub cpus: usize,
    pub memory_bytes: u64,
    pub disks: Vec<Disk>,
    pub nics: Vec<Nic>,
    pub image: Image,
    /// The host has no disk for its key, so its next boot makes another.
    pub volatile_key: bool,
    pub devices_without_driver: Vec<Device>,
    /// Older releases say nothing of this or the next.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hardware: Option<Hardware>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trust: Option<Box<trust::Facts>>,
}

impl Facts {
    /// For a person to read, each with its title. A value may be empty, and is as the host chose it.
    pub fn rows(&self) -> Vec<(&'static str, String)> {
        let words =
            |parts: &[&str]| parts.iter().copied().filter(|part| !part.is_empty()).collect::<Vec<&str>>().join("  ");
        let volatile = "in memory only: the next boot makes another, which needs a new review";
        let mut rows = vec![
            ("Key", if self.volatile_key { volatile.into() } else { String::new() }),
            ("Machine", words(&[&self.vendor, &self.product])),
            ("Serial", self.serial.clone()),
            ("Board serial", self.board_serial.clone()),
            ("UUID", self.uuid.clone()),
            ("CPU", format!("{} x {} ({})", self.cpus, self.cpu, self.architecture)),
            ("Memory", format!("{} MiB", self.memory_bytes >> 20)),
        ];
        let size = |bytes: u64| format!("{:.1} GB", bytes as f64 / 1e9);
        rows.extend(self.disks.iter().map(|d| ("Disk", words(&[&d.name, &size(d.size_bytes), &d.model, &d.serial]))));
        rows.extend(
            self.nics.iter().map(|n| ("NIC", words(&[&n.name, &n.mac, &n.driver, &crate::text::list(&n.addresses)]))),
        );
        rows.extend(self.devices_without_driver.iter().map(|d| ("No driver", words(&[&d.address, &d.id, &d.kind]))));
        rows.extend(self.trust.iter().flat_map(|trust| trust.rows()));
        rows.push(("Image", format!("Billet {}, Kubernetes {}", self.image.version, self.image.kubernetes)));
        rows.push(("Root hash", self.image.root_hash.clone()));
        rows
    }

    pub fn tpm(&self) -> Option<&trust::Tpm> {
        self.trust.as_ref()?.tpm.as_ref()
    }

    /// Whether the TPM has not opened the host's disk, so that this key only stands in for its own.
    pub fn is_locked(&self) -> bool {
        self.trust.as_ref().is_some_and(|trust| trust.encryption == trust::Encryption::Locked)
    }

    /// The machine's serial number, or its board's where the maker has left a placeholder.
    pub fn best_serial(&self) -> &str {
        let placeholders = ["default string", "not specified", "system serial number", "to be filled by o.e.m.", ""];
        let is_real = |serial: &&String| !placeholders.contains(&serial.trim().to_lowercase().as_str());
        [&self.serial, &self.board_serial].into_iter().find(is_real).map_or("", |serial| serial.trim())
    }
}

/// A PCI device.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Device {
    pub address: String,
    /// `VENDOR:DEVICE`, as `lspci -n` shows it.
    pub id: String,
    pub kind: String,
    /// Six hexadecimal digits. Older releases give none.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub class: String,
}

/// What an image needs to serve the machine.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hardware {
    /// The vendor, family, model and stepping, as in `GenuineIntel-06-55-07`. A guest, which loads no microcode, has none.
    pub processor: String,
    /// The modules that drive its devices and its processor, with spaces between them.
    pub modules: String,
    /// One of each model.
    pub devices: Vec<Device>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Disk {
    pub name: String,
    pub model: String,
    pub serial: String,
    pub size_bytes: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Nic {
    pub name: String,
    pub mac: String,
    pub driver: String,
    pub addresses: Vec<IpNet>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Image {
    pub version: String,
    pub kubernetes: String,
    pub root_hash: String,
}

/// The JSON that is signed. Unknown fields are tolerated, so that an older tool can review a newer host.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Body {
    version: u32,
    name: HostName,
    key: PublicKey,
    /// Base64 of the DER, which keeps the statement free of escaped line breaks.
    kops_key: String,
    #[serde(default)]
    facts: Facts,
}

/// A statement and its signature as they travel, not yet checked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Signed {
    #[cfg_attr(feature = "schema", schemars(length(max = 16384)))]
    pub statement: String,
    #[cfg_attr(feature = "schema", schemars(length(max = 128)))]
    pub signature: String,
}

/// A statement whose signature is good. That proves only that the key's holder wrote it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statement {
    /// The name that the host proposes.
    pub name: HostName,
    pub key: PublicKey,
    pub kops_key: KopsKey,
    pub fingerprint: Fingerprint,
    pub facts: Box<Facts>,
    pub signed: Signed,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StatementError {
    #[error("the statement is larger than the limit of {} KiB", MAX_STATEMENT / 1024)]
    TooLarge,
    #[error("the statement holds characters other than printable ASCII")]
    NotPlain,
    #[error("the statement is damaged: {0}")]
    Malformed(String),
    #[error("the statement has version {0}, and this release reads version {VERSION}")]
    Version(u32),
    #[error("the signature is not 64 bytes of base64")]
    SignatureForm,
    #[error("the signature does not match the statement: the record was edited or damaged after the host signed it")]
    Forged,
}

impl Statement {
    /// Signs the facts. Entries are dropped from the end of the longest list until the statement fits.
    pub fn sign(key: &HostKey, name: &HostName, facts: &Facts) -> Result<Self, StatementError> {
        let mut body = Body {
            version: VERSION,
            name: name.clone(),
            key: key.signing().public(),
            kops_key: BASE64.encode(&key.kops().to_der()),
            facts: facts.clone(),
        };
        loop {
            let json = serde_json::to_string_pretty(&body).map_err(|e| StatementError::Malformed(e.to_string()))?;
            let statement: String = json.chars().map(|c| if is_plain(c) { c } else { '?' }).collect();
            let Facts { disks, nics, devices_without_driver: devices, hardware, .. } = &mut body.facts;
            let models = hardware.as_mut().map(|hardware| &mut hardware.devices).filter(|models| models.len() > 16);
            if let Some(models) = models.filter(|_| statement.len() > MAX_STATEMENT) {
                models.pop();
            } else if statement.len() <= MAX_STATEMENT || disks.len() + nics.len() + devices.len() == 0 {
                let signature = BASE64.encode(&key.signing().sign(&[DOMAIN, statement.as_bytes()].concat()));
                return Signed { statement, signature }.verify();
            } else if devices.len() > disks.len().max(nics.len()) {
                devices.pop();
            } else if disks.len() > nics.len() {
                disks.pop();
            } else {
                nics.pop();
            }
        }
    }
}

fn is_plain(c: char) -> bool {
    matches!(c, ' '..='~' | '\n')
}

impl Signed {
    pub fn verify(&self) -> Result<Statement, StatementError> {
        /// All that is read before the signature has been checked.
        #[derive(Deserialize)]
        struct Head {
            version: u32,
            key: PublicKey,
        }

        if self.statement.len() > MAX_STATEMENT {
            return Err(StatementError::TooLarge);
        }
        if !self.statement.chars().all(is_plain) {
            return Err(StatementError::NotPlain);
        }
        let head: Head = self.parse()?;
        if head.version != VERSION {
            return Err(StatementError::Version(head.version));
        }
        let signature = BASE64.decode(self.signature.as_bytes()).ok().and_then(|bytes| bytes.try_into().ok());
        let signature: [u8; 64] = signature.ok_or(StatementError::SignatureForm)?;
        if !head.key.signed(&[DOMAIN, self.statement.as_bytes()].concat(), &signature) {
            return Err(StatementError::Forged);
        }
        let Body { name, key, kops_key, facts, .. } = self.parse()?;
        let kops_key = BASE64.decode(kops_key.as_bytes()).ok().and_then(|der| KopsKey::from_der(&der));
        let kops_key = kops_key.ok_or_else(|| StatementError::Malformed("kopsKey: not a P-256 public key".into()))?;
        Ok(Statement {
            name,
            key,
            kops_key,
            fingerprint: Fingerprint::of(&key, &kops_key),
            facts: facts.into(),
            signed: self.clone(),
        })
    }

    fn parse<T: serde::de::DeserializeOwned>(&self) -> Result<T, StatementError> {
        let mut json = serde_json::Deserializer::from_str(&self.statement);
        let value =
            serde_path_to_error::deserialize(&mut json).map_err(|e| StatementError::Malformed(e.to_string()))?;
        json.end().map_err(|e| StatementError::Malformed(e.to_string()))?;
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resign(key: &HostKey, edit: impl Fn(&str) -> String) -> Signed {
        let statement = edit(&Statement::sign(key, &"a".parse().unwrap(), &Facts::default()).unwrap().signed.statement);
        let signature = BASE64.encode(&key.signing().sign(&[DOMAIN, statement.as_bytes()].concat()));
        Signed { statement, signature }
    }

    #[test]
    fn a_newer_hosts_extra_fields_are_tolerated() {
        let signed = resign(&HostKey::from_seed(&[1; 32]), |text| text.replace("\"cpus\"", "\"tpm\": true, \"cpus\""));
        assert_eq!(signed.verify().unwrap().name.as_str(), "a");
    }

    #[test]
    fn a_signed_statement_that_could_mislead_is_refused() {
        let key = HostKey::from_seed(&[1; 32]);
        for (from, to, cause) in [
            ("\"name\": \"a\"", "\"name\": \"a\", \"name\": \"b\"", "duplicate field"),
            ("\"name\": \"a\"", "\"name\": \"\"", "name: the name is empty"),
            ("\"cpu\": \"\"", "\"cpu\": \"\u{202e}\"", "printable ASCII"),
            ("\"version\": 1", "\"version\": 2", "has version 2"),
            ("\n}", "\n}{}", "trailing"),
        ] {
            let error = resign(&key, |text| text.replace(from, to)).verify().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_machine_with_a_thousand_disks_still_has_a_statement() {
        let facts = Facts { disks: vec![Disk::default(); 1000], nics: vec![Nic::default(); 2], ..Facts::default() };
        let statement = Statement::sign(&HostKey::from_seed(&[1; 32]), &"a".parse().unwrap(), &facts).unwrap();
        assert!(statement.facts.disks.len() > 50);
        assert_eq!(statement.facts.nics.len(), 2);
    }
}
