//! Trust in the machine: what a host says of its firmware, its TPM and its disk, and how it proves that.

pub mod envelope;
pub mod policy;
mod value;

use serde::{Deserialize, Serialize};

use self::envelope::{Envelope, Recipient};
pub use self::value::{Bytes, Digest};

/// Takes a `message::Claim`, gives a [`Challenge`].
pub const CHALLENGE: &str = "/v1/challenge";
/// Takes the [`Evidence`] for the last challenge on this connection. The next announcement is judged by it.
pub const ATTEST: &str = "/v1/attest";

/// In the initramfs of a signed image: the [`Signer`] and any [`Rotation`] as JSON, the signed boot loader, and for an
/// install the [`VARIABLES`].
pub const SIGNING_FOLDER: &str = "billet/signing";
pub const SIGNER_FILE: &str = "signer.json";
pub const ROTATION_FILE: &str = "rotation.json";
pub const LOADER_FILE: &str = "boot-loader.efi";
/// What enrols the operator's keys, each as `NAME.auth`, in the order of writing: the last ends setup mode.
pub const VARIABLES: [&str; 3] = ["db", "KEK", "PK"];
/// Their attributes: kept without power, always visible, and written with a signature and a time.
pub const AUTHENTICATED: [u8; 4] = [0x27, 0, 0, 0];
/// Where a disk has those files. They are there only if its boot loader is signed. This must not be `loader/keys`,
/// from where systemd-boot would enrol them by itself.
pub const KEYS_ON_ESP: &str = "EFI/billet/keys";

/// The fixed DER around the modulus of an RSA-2048 key with the exponent 65537 (RFC 8017, A.1.1, and RFC 5280).
const SPKI: [&[u8]; 2] = [
    b"\x30\x82\x01\x22\x30\x0d\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01\x05\x00\x03\x82\x01\x0f\x00\
      \x30\x82\x01\x0a\x02\x82\x01\x01\x00",
    b"\x02\x03\x01\x00\x01",
];

/// When a signed image gives its keys to firmware in setup mode.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum KeyEnrolment {
    /// In a VM, or where the TPM's log shows that the machine needs no option ROM.
    #[default]
    IfSafe,
    /// Even though the machine may then lack its screen or its disks.
    Force,
    Off,
}

/// The public half of the operator's keys.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Signer {
    pub version: u32,
    /// The hashes of the certificates in `db`, the operator's own first.
    pub authorities: Vec<Digest>,
    /// The P-256 point that signs which kernel images may unseal.
    pub policy_key: Bytes,
    pub recovery_key: Recipient,
}

/// What a release has that takes hosts from former keys to those of its [`Signer`]. Both have signed it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rotation {
    pub version: u32,
    pub former: Signer,
    /// The value of `db` under the former keys and under the new ones. It may be the same.
    pub former_db: Bytes,
    pub db: Bytes,
    /// What gives the firmware the new one.
    pub update: Bytes,
}

/// The first entry in a value of `db`, which is the operator's own: its owner's GUID, and a certificate.
pub fn own_entry(db: &[u8]) -> Option<&[u8]> {
    let length = u32::from_le_bytes(*db.get(16..)?.first_chunk()?);
    db.get(28..usize::try_from(length).ok()?)
}

/// The `.pcrsig` section of a kernel image.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Approval {
    /// The digest of a TPM policy over PCR 11 and 12.
    pub policy: Digest,
    pub signature: Bytes,
    /// By the former key, in a [`Rotation`].
    #[serde(default, rename = "formerSignature", skip_serializing_if = "Option::is_none")]
    pub former_signature: Option<Bytes>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Facts {
    pub secure_boot: SecureBoot,
    pub signed_image: bool,
    pub tpm: Option<Tpm>,
    pub encryption: Encryption,
    /// The [`DiskSecret`], for the recovery key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub escrow: Option<Envelope>,
    /// Of a host that is locked: the key to send that secret to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unlock_key: Option<Recipient>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SecureBoot {
    On,
    /// The firmware has no keys, and takes anyone's.
    SetupMode,
    #[default]
    #[serde(other)]
    Off,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Encryption {
    NoDisk,
    /// DATA is from before STATE was encrypted.
    State,
    All,
    Locked,
    #[default]
    #[serde(other)]
    None,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Tpm {
    /// A SubjectPublicKeyInfo in DER.
    pub endorsement_key: Bytes,
    /// Its maker's, in DER.
    pub certificate: Option<Bytes>,
}

/// What the keys of STATE and DATA derive from.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskSecret {
    pub secret: Digest,
    /// Whether STATE began unencrypted, when anyone could have written to it.
    pub inherited: bool,
}

/// A secret that only the TPM with both keys can read.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Challenge {
    pub credential: Bytes,
    pub seed: Bytes,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Evidence {
    /// A `TPMS_ATTEST`, and its signature as `r` and `s`.
    pub quote: Bytes,
    pub signature: Bytes,
    pub boot: Measurements,
}

/// How a machine has booted.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Measurements {
    /// What the firmware has put in PCR 7 before it ran anything, and then its reasons for running what it did.
    pub settings: Vec<Digest>,
    pub verifications: Vec<Bytes>,
    pub pcr7: Digest,
    pub pcr11: Digest,
    pub pcr12: Digest,
}

/// What the server has made of a host's last attestation.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase")]
pub struct Attestation {
    /// None, if it has passed.
    pub faults: Vec<String>,
    /// The hash of the endorsement key that it has proved.
    pub endorsement_key: Option<Digest>,
    pub release: Option<String>,
    pub inherited: bool,
    pub pcr7: Option<Digest>,
}

impl Signer {
    /// Stands for what a machine needs to boot an image and to unseal under it.
    pub fn id(&self) -> Digest {
        Digest::of(&[&self.authorities.first().copied().unwrap_or_default().0, &self.policy_key.0])
    }
}

impl Tpm {
    pub fn new(modulus: &[u8], certificate: Option<Vec<u8>>) -> Self {
        Self { endorsement_key: Bytes([SPKI[0], modulus, SPKI[1]].concat()), certificate: certificate.map(Bytes) }
    }

    pub fn modulus(&self) -> Option<&[u8]> {
        self.endorsement_key.0.strip_prefix(SPKI[0])?.strip_suffix(SPKI[1]).filter(|modulus| modulus.len() == 256)
    }

    pub fn hash(&self) -> Digest {
        Digest::of(&[&self.endorsement_key.0])
    }
}

impl Facts {
    pub fn rows(&self) -> [(&'static str, String); 3] {
        let secure_boot = match self.secure_boot {
            SecureBoot::On => "on",
            SecureBoot::SetupMode => "off: the firmware is in setup mode",
            SecureBoot::Off => "off",
        };
        let tpm = self.tpm.as_ref().map_or("none".into(), |tpm| {
            let certificate = if tpm.certificate.is_some() { "a" } else { "no" };
            format!("endorsement key {}, with {certificate} certificate", tpm.hash())
        });
        let encryption = match self.encryption {
            Encryption::NoDisk => "",
            Encryption::All => "STATE and DATA",
            Encryption::State => "STATE only; `billet reset` makes a new, encrypted DATA",
            Encryption::Locked => "LOCKED: this key is a stand-in; see `billet trust unlock`",
            Encryption::None if !self.signed_image => "none: the image is not signed",
            Encryption::None if self.tpm.is_none() => "none: there is no TPM",
            Encryption::None => "none yet",
        };
        [("Secure Boot", secure_boot.into()), ("TPM", tpm), ("Encryption", encryption.into())]
    }
}

impl Attestation {
    pub fn failed(fault: &str) -> Self {
        Self { faults: vec![fault.into()], ..Self::default() }
    }
}
