//! Keys and fingerprints.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use data_encoding::{BASE64, Encoding, Specification};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use hkdf::Hkdf;
use p256::pkcs8::{DecodePublicKey, EncodePrivateKey, EncodePublicKey, LineEnding};
use sha2::{Digest, Sha256};

use crate::text::serde_as_text;

/// The secret that a host's keys, or the server's key, derive from.
pub type Seed = [u8; 32];

/// An Ed25519 private key.
#[derive(Clone)]
pub struct SecretKey(SigningKey);

/// An Ed25519 public key, written `ed25519:<base64>`.
///
/// It stays compressed. Unpacked it has six times the size, and the server keeps each host's in many tables.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PublicKey([u8; 32]);

/// The P-256 public key that kOps verifies, written as PEM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KopsKey(p256::PublicKey);

/// Both keys of a host.
#[derive(Clone)]
pub struct HostKey {
    signing: SecretKey,
    kops: p256::SecretKey,
}

/// 160 bits that stand for both public keys of a host, for a person to compare.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint([u8; 20]);

// The fixed DER before an Ed25519 key's 32 bytes (RFC 8410, sections 4 and 7).
const SPKI_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Crockford's base 32: no two symbols look alike, and those that people mix up read as the same.
static BASE32: LazyLock<Encoding> = LazyLock::new(|| {
    let mut spec = Specification::new();
    spec.symbols.push_str("0123456789ABCDEFGHJKMNPQRSTVWXYZ");
    spec.translate.from.push_str("abcdefghjkmnpqrstvwxyzOoIiLl");
    spec.translate.to.push_str("ABCDEFGHJKMNPQRSTVWXYZ001111");
    spec.encoding().expect("the alphabet has 32 distinct symbols")
});

fn derive(seed: &Seed, purpose: &str) -> [u8; 32] {
    let mut key = [0; 32];
    let hkdf = Hkdf::<Sha256>::new(Some(b"billet key v1"), seed);
    hkdf.expand(purpose.as_bytes(), &mut key).expect("32 bytes are within HKDF's limit");
    key
}

impl SecretKey {
    /// The key of an enrolment server.
    pub fn for_server(seed: &Seed) -> Self {
        Self(SigningKey::from_bytes(&derive(seed, "server ed25519")))
    }

    /// The key by which an operator calls on a server.
    pub fn for_operator(seed: &Seed) -> Self {
        Self(SigningKey::from_bytes(&derive(seed, "operator ed25519")))
    }

    /// The key by which an operator signs releases.
    pub fn for_release(seed: &Seed) -> Self {
        Self(SigningKey::from_bytes(&derive(seed, "release ed25519")))
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.verifying_key().to_bytes())
    }

    pub fn to_pkcs8(&self) -> Vec<u8> {
        [PKCS8_PREFIX, self.0.as_bytes()].concat()
    }

    pub fn from_pkcs8(der: &[u8]) -> Option<Self> {
        Some(Self(SigningKey::from_bytes(der.strip_prefix(PKCS8_PREFIX)?.try_into().ok()?)))
    }

    pub(crate) fn sign(&self, message: &[u8]) -> [u8; 64] {
        self.0.sign(message).to_bytes()
    }
}

impl PublicKey {
    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let key = VerifyingKey::try_from(bytes).ok()?;
        (!key.is_weak()).then(|| Self(key.to_bytes()))
    }

    /// Reads a DER SubjectPublicKeyInfo, as TLS carries it.
    pub fn from_spki(der: &[u8]) -> Option<Self> {
        Self::from_bytes(der.strip_prefix(SPKI_PREFIX)?)
    }

    pub fn to_spki(&self) -> Vec<u8> {
        [SPKI_PREFIX, &self.0].concat()
    }

    pub(crate) fn signed(&self, message: &[u8], signature: &[u8; 64]) -> bool {
        let signature = Signature::from_bytes(signature);
        VerifyingKey::from_bytes(&self.0).is_ok_and(|key| key.verify_strict(message, &signature).is_ok())
    }
}

impl HostKey {
    pub fn from_seed(seed: &Seed) -> Self {
        // About one candidate in 2^32 is not below the group order; the next one is then taken.
        let candidate = |n: u32| p256::SecretKey::from_slice(&derive(seed, &format!("host p256 {n}"))).ok();
        let kops = (0..u32::MAX).find_map(candidate).expect("nearly every candidate is a valid scalar");
        Self { signing: SecretKey(SigningKey::from_bytes(&derive(seed, "host ed25519"))), kops }
    }

    pub fn signing(&self) -> &SecretKey {
        &self.signing
    }

    pub fn kops(&self) -> KopsKey {
        KopsKey(self.kops.public_key())
    }

    /// The private half of [`Self::kops`].
    pub fn kops_pkcs8(&self) -> Vec<u8> {
        self.kops.to_pkcs8_der().expect("a P-256 key always encodes").as_bytes().into()
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.signing.public(), &self.kops())
    }
}

impl KopsKey {
    pub fn to_der(&self) -> Vec<u8> {
        self.0.to_public_key_der().expect("a P-256 point always encodes").into_vec()
    }

    pub fn from_der(der: &[u8]) -> Option<Self> {
        p256::PublicKey::from_public_key_der(der).ok().map(Self)
    }
}

impl Fingerprint {
    pub fn of(key: &PublicKey, kops: &KopsKey) -> Self {
        let digest = Sha256::digest([b"billet fingerprint v1\0".to_vec(), key.to_spki(), kops.to_der()].concat());
        Self(std::array::from_fn(|index| digest[index]))
    }

    /// The form for object names and label values: lower case, with no dashes.
    pub fn label(&self) -> String {
        BASE32.encode(&self.0).to_ascii_lowercase()
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = BASE32.encode(&self.0);
        f.pad(&(0..8).map(|group| &text[group * 4..][..4]).collect::<Vec<&str>>().join("-"))
    }
}

/// Word processors, mail and chat turn a hyphen into any of Unicode's dashes, and add invisible marks.
fn is_separator(c: char) -> bool {
    let is_dash = matches!(c, '-' | '\u{2010}'..='\u{2015}' | '\u{2212}' | '\u{fe58}' | '\u{fe63}' | '\u{ff0d}');
    let is_invisible = matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}');
    c.is_whitespace() || c == ':' || is_dash || is_invisible
}

impl FromStr for Fingerprint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let symbols: String = text.chars().filter(|c| !is_separator(*c)).collect();
        if let Some(odd) = symbols.chars().find(|c| !c.is_ascii_alphanumeric()) {
            return Err(format!("a fingerprint has 32 letters and digits, in eight groups; this holds {odd:?}"));
        }
        let count = symbols.len();
        if count != 32 {
            return Err(format!("a fingerprint has 32 letters and digits, in eight groups; this has {count}"));
        }
        let bytes = BASE32.decode(symbols.as_bytes()).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or_else(|| "a fingerprint holds only digits and letters other than U".into())
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ed25519:{}", BASE64.encode(&self.0))
    }
}

impl FromStr for PublicKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = text.strip_prefix("ed25519:").and_then(|body| BASE64.decode(body.as_bytes()).ok());
        bytes
            .and_then(|bytes| Self::from_bytes(&bytes))
            .ok_or_else(|| "not a public key: expected `ed25519:` and 44 characters, as `billet` prints".into())
    }
}

impl fmt::Display for KopsKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.to_public_key_pem(LineEnding::LF).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for KopsKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lines: Vec<&str> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let key = p256::PublicKey::from_public_key_pem(&lines.join("\n"));
        key.map(Self).map_err(|_| "not a P-256 public key in PEM form".into())
    }
}

serde_as_text!(Fingerprint);
serde_as_text!(KopsKey);
serde_as_text!(PublicKey);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_reads_however_it_is_typed() {
        let fingerprint: Fingerprint = "0123-4567-89AB-CDEF-GHJK-MNPQ-RSTV-WXYZ".parse().unwrap();
        for typed in ["0123456789abcdefghjkmnpqrstvwxyz", " Ol23 4567 89AB CDEF:GHJK-MNPQ-RSTV-WXYZ\r\n"] {
            assert_eq!(typed.parse(), Ok(fingerprint));
        }
        for dash in ["\u{2013}", " \u{2014} ", "\u{2011}", "\u{2212}", "-\u{200b}", "\u{ad}", "\u{a0}"] {
            assert_eq!(fingerprint.to_string().replace('-', dash).parse(), Ok(fingerprint), "{dash:?}");
        }
        assert!(format!("{fingerprint}.").parse::<Fingerprint>().unwrap_err().ends_with("this holds '.'"));
        assert_eq!(fingerprint.to_string(), "0123-4567-89AB-CDEF-GHJK-MNPQ-RSTV-WXYZ");
        assert!("0123-4567".parse::<Fingerprint>().unwrap_err().contains("this has 8"));
        assert!("é".repeat(32).parse::<Fingerprint>().is_err());
    }

    #[test]
    fn a_fingerprint_covers_both_keys() {
        let (a, b) = (HostKey::from_seed(&[1; 32]), HostKey::from_seed(&[2; 32]));
        assert_ne!(Fingerprint::of(&a.signing().public(), &b.kops()), a.fingerprint());
        assert_ne!(Fingerprint::of(&b.signing().public(), &a.kops()), a.fingerprint());
    }

    #[test]
    fn keys_survive_their_text_and_der_forms() {
        let key = HostKey::from_seed(&[1; 32]);
        let public = key.signing().public();
        assert_eq!(public.to_string().parse(), Ok(public));
        assert_eq!(PublicKey::from_spki(&public.to_spki()), Some(public));
        assert_eq!(key.kops().to_string().trim_end().parse(), Ok(key.kops()));
    }

    #[test]
    fn a_key_that_anyone_can_sign_for_is_refused() {
        let mut neutral_point = [0; 32];
        neutral_point[0] = 1;
        assert!(format!("ed25519:{}", BASE64.encode(&neutral_point)).parse::<PublicKey>().is_err());
    }
}
