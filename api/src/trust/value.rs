//! Binary values as text.

use std::fmt;
use std::str::FromStr;

use data_encoding::{BASE64, HEXLOWER, HEXLOWER_PERMISSIVE};
use hkdf::Hkdf;
use sha2::{Digest as _, Sha256};

use crate::text::serde_as_text;

/// A SHA-256 hash, or another 32 bytes, in hexadecimal.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest(pub [u8; 32]);

/// In base64.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Bytes(pub Vec<u8>);

impl Digest {
    /// Of the parts, joined.
    pub fn of(parts: &[&[u8]]) -> Self {
        Self(parts.iter().fold(Sha256::new(), |hash, part| hash.chain_update(part)).finalize().into())
    }

    /// What a PCR with this value becomes.
    pub fn extend(self, event: Self) -> Self {
        Self::of(&[&self.0, &event.0])
    }

    /// A key for one purpose, if these bytes are a secret.
    pub fn derive(&self, purpose: &str) -> Self {
        let (mut key, hkdf) = ([0; 32], Hkdf::<Sha256>::new(Some(b"billet seal v1"), &self.0));
        hkdf.expand(purpose.as_bytes(), &mut key).expect("32 bytes are within HKDF's limit");
        Self(key)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&HEXLOWER.encode(&self.0))
    }
}

impl FromStr for Digest {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = text.trim_start_matches("sha256:").trim_start_matches("0x").replace(':', "");
        let bytes = HEXLOWER_PERMISSIVE.decode(digits.as_bytes()).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or("a SHA-256 hash has 64 hexadecimal digits")
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64.encode(&self.0))
    }
}

impl FromStr for Bytes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        BASE64.decode(text.as_bytes()).map(Self).map_err(|_| "not base64")
    }
}

serde_as_text!(Bytes);
serde_as_text!(Digest);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_reads_as_any_tool_prints_it() {
        let (digest, hex) = (Digest([0xab; 32]), "ab".repeat(32));
        for text in [format!("sha256:{hex}"), format!("0x{}", hex.to_uppercase()), ["AB"; 32].join(":"), hex] {
            assert_eq!(text.parse(), Ok(digest));
        }
        assert!("abab".parse::<Digest>().is_err());
    }
}
