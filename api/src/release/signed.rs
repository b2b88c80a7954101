//! The files in a folder of releases. Whoever serves it is trusted with nothing.
//!
//! A signature covers a manifest, a manifest the hashes of its files and of their indexes, and an index each chunk.

use data_encoding::BASE64;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::identity::succession::Succession;
use crate::identity::{PublicKey, SecretKey};
use crate::input::InputError;
use crate::name::HostName;
use crate::stored::{self, VERSION};
use crate::version::{Variant, Version, Versions};

pub const KEYS_FILE: &str = "keys.json";
pub const RELEASES: &str = "releases";
pub const CHANNELS: &str = "channels";
pub const BLOBS: &str = "blobs";

/// What is signed as a file of its own.
pub trait Kind: Serialize + DeserializeOwned {
    /// What the signature of a file at this path covers, before the file.
    fn domain(path: &str) -> &'static [u8];

    /// Its place in the folder. It is refused anywhere else, so that an old file cannot stand in for a new one.
    fn path(&self) -> String;
}

/// It needs no signature: each step of the chain has its own.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keys {
    pub version: u32,
    /// The key that has signed everything in the folder.
    pub signer: PublicKey,
    pub successions: Vec<Succession>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub versions: Versions,
    pub root_hash: String,
    pub root_blocks: u64,
    pub root: Part,
    pub uki: Part,
    /// [`crate::trust::Signer::id`], if the kernel image is signed for Secure Boot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signer: Option<crate::trust::Digest>,
    /// The kernel modules that it has, with spaces between them. Older releases list none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub modules: String,
}

impl Manifest {
    /// Those of these modules that it is known to lack.
    pub fn lacks<'a>(&self, needed: impl IntoIterator<Item = &'a String>) -> Vec<&'a String> {
        let is_lacking = |name: &&String| !self.modules.is_empty() && self.modules.split(' ').all(|own| own != *name);
        needed.into_iter().filter(is_lacking).collect()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub whole: Blob,
    /// The list of its chunks.
    pub index: Blob,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub sha256: String,
    pub size: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Channel {
    pub name: HostName,
    /// Rises with each change.
    pub serial: u64,
    pub recommended: Version,
    /// Nothing older is rolled out.
    pub required: Option<Version>,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    version: u32,
    /// JSON, as the exact text that was signed.
    signed: String,
    key: PublicKey,
    signature: String,
}

/// No version has an underscore, so the images of a release cannot be taken for each other's.
pub fn release_path(release: &Version, variant: Variant) -> String {
    let ending: String = variant.words().map(|word| format!("_{}", word.replace(' ', "-"))).collect();
    format!("{RELEASES}/{release}{ending}.json")
}

pub fn channel_path(name: &HostName) -> String {
    format!("{CHANNELS}/{name}.json")
}

impl Kind for Manifest {
    /// A host of the first release reads no architecture. It must find no good signature on an image for another.
    fn domain(path: &str) -> &'static [u8] {
        if path.contains("_arm64") { b"billet arm64 release v1\0" } else { b"billet release v1\0" }
    }

    fn path(&self) -> String {
        release_path(&self.versions.release, self.versions.variant())
    }
}

impl Kind for Channel {
    fn domain(_: &str) -> &'static [u8] {
        b"billet channel v1\0"
    }

    fn path(&self) -> String {
        channel_path(&self.name)
    }
}

impl Blob {
    pub fn of(bytes: &[u8]) -> Self {
        use sha2::Digest;
        Self { sha256: data_encoding::HEXLOWER.encode(&sha2::Sha256::digest(bytes)), size: bytes.len() as u64 }
    }

    pub fn path(&self) -> String {
        format!("{BLOBS}/{}", self.sha256)
    }
}

impl Keys {
    pub fn parse(bytes: &[u8]) -> Result<Self, InputError> {
        stored::read(KEYS_FILE, bytes)
    }
}

impl Channel {
    /// Refuses a channel that contradicts itself, or names a release that is not there.
    pub fn check(&self, exists: impl Fn(&Version) -> bool) -> Result<(), InputError> {
        let fail = |field: &str, cause: String| Err(InputError::new(&self.path(), field, cause));
        match &self.required {
            Some(required) if *required > self.recommended => {
                fail("required", format!("{required} is newer than the recommended {}", self.recommended))
            }
            Some(required) if !exists(required) => fail("required", format!("there is no release {required}")),
            _ if !exists(&self.recommended) => fail("recommended", format!("there is no release {}", self.recommended)),
            _ => Ok(()),
        }
    }
}

pub fn seal<T: Kind>(body: &T, key: &SecretKey) -> String {
    let signed = serde_json::to_string(body).unwrap_or_default();
    let signature = BASE64.encode(&key.sign(&[T::domain(&body.path()), signed.as_bytes()].concat()));
    let envelope = Envelope { version: VERSION, signed, key: key.public(), signature };
    serde_json::to_string_pretty(&envelope).unwrap_or_default() + "\n"
}

/// Reads the file that was found at `path`.
pub fn open<T: Kind>(path: &str, bytes: &[u8], trusted: &[PublicKey]) -> Result<T, InputError> {
    let unsigned = |error: InputError| InputError { cause: format!("it is not signed: {}", error.cause), ..error };
    let Envelope { signed, key, signature, .. } =
        stored::read(path, bytes).map_err(|error| if error.field.is_empty() { unsigned(error) } else { error })?;
    let signature = BASE64.decode(signature.as_bytes()).ok().and_then(|bytes| bytes.try_into().ok());
    if !trusted.contains(&key) {
        return Err(InputError::new(path, "key", format!("it is signed by {key}, which is not a trusted release key")));
    } else if !signature.is_some_and(|signature| key.signed(&[T::domain(path), signed.as_bytes()].concat(), &signature))
    {
        return Err(InputError::new(path, "signature", "it does not match, so the file was altered after signing"));
    }
    let body: T = serde_json::from_str(&signed).map_err(|error| InputError::new(path, "signed", error))?;
    match body.path() {
        own if own == path => Ok(body),
        own => Err(InputError::new(path, "signed", format!("this is a copy of {own}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn channel(name: &str, recommended: &str, required: Option<&str>) -> Channel {
        let (recommended, required) = (recommended.parse().unwrap(), required.map(|text| text.parse().unwrap()));
        Channel { name: name.parse().unwrap(), serial: 1, recommended, required }
    }

    #[test]
    fn only_a_whole_file_by_a_trusted_key_in_its_own_place_opens() {
        let ([ours, other], stable) =
            ([1, 2].map(|n| SecretKey::for_release(&[n; 32])), channel("stable", "2.0", None));
        let (good, open) = (seal(&stable, &ours), |text: &str| {
            open::<Channel>("channels/stable.json", text.as_bytes(), &[ours.public()])
        });
        assert_eq!(open(&format!("\u{feff}{}", good.replace('\n', "\r\n"))), Ok(stable.clone()));
        for (text, cause) in [
            (serde_json::to_string(&stable).unwrap(), "is not signed"),
            (good.replace("2.0.0", "1.0.0"), "altered"),
            (seal(&stable, &other), "not a trusted"),
            (seal(&stable, &other).replace(&other.public().to_string(), &ours.public().to_string()), "altered"),
            (seal(&channel("old", "1.0", None), &ours), "a copy of channels/old.json"),
            (good.replace("\"version\": 1", "\"version\": 2"), "version: 2 needs a later release"),
        ] {
            let error = open(&text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        let as_release = super::open::<Manifest>("channels/stable.json", good.as_bytes(), &[ours.public()]);
        assert_eq!(as_release.unwrap_err().field, "signature");
    }

    #[test]
    fn an_image_opens_in_no_place_but_its_own_and_another_architecture_fails_at_the_signature() {
        let (key, blob) = (SecretKey::for_release(&[1; 32]), Blob::of(b""));
        let part = Part { whole: blob.clone(), index: blob };
        let manifests = ["", r#", "controlPlane": true"#, r#", "architecture": "arm64""#].map(|more| {
            let versions = format!(r#"{{"release": "1.0", "billet": "1.0"{more}}}"#);
            let (versions, root, uki) = (serde_json::from_str(&versions).unwrap(), part.clone(), part.clone());
            Manifest {
                versions,
                root_hash: String::new(),
                root_blocks: 0,
                root,
                uki,
                signer: None,
                modules: String::new(),
            }
        });
        let paths = ["releases/1.0.0.json", "releases/1.0.0_control-plane.json", "releases/1.0.0_arm64.json"];
        let refusals = manifests.map(|manifest| {
            let opened = |path| open::<Manifest>(path, seal(&manifest, &key).as_bytes(), &[key.public()]);
            paths.map(|path| opened(path).err().map(|error| error.field).unwrap_or_default())
        });
        assert_eq!(
            refusals,
            [["", "signed", "signature"], ["signed", "", "signature"], ["signature", "signature", ""]]
        );
    }

    #[test]
    fn a_channel_names_releases_that_exist_and_agree() {
        for (recommended, required, field) in [
            ("2.0", None, ""),
            ("2.0", Some("2.0"), ""),
            ("2.0.0-rc.1", Some("2.0"), "required"),
            ("2.0", Some("1.5"), "required"),
            ("1.5", Some("1.0"), "recommended"),
        ] {
            let checked = channel("a", recommended, required).check(|release| release.to_string() != "1.5.0");
            assert_eq!(checked.err().map(|error| error.field).unwrap_or_default(), field);
        }
    }
}
