//! A disk's secret on its way between a host and an operator, by HPKE (RFC 9180).

use hpke::aead::ChaCha20Poly1305;
use hpke::kdf::HkdfSha256;
use hpke::kem::X25519HkdfSha256 as Kem;
use hpke::{Deserializable, Kem as _, OpModeR, OpModeS, Serializable};
use serde::{Deserialize, Serialize};

use super::{Bytes, Digest, DiskSecret};

const INFO: &[u8] = b"billet disk secret v1";

/// An X25519 public key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recipient(Bytes);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Envelope(Bytes);

impl Recipient {
    /// Whoever has `seed` can open what is sent here.
    pub fn of(seed: &Digest) -> Self {
        Self(Bytes(Kem::derive_keypair(&seed.0).1.to_bytes().to_vec()))
    }

    /// Nothing, if this is no key.
    pub fn seal(&self, disk: &DiskSecret) -> Option<Envelope> {
        let (key, text) = (Deserializable::from_bytes(&self.0.0).ok()?, [&disk.secret.0[..], &[disk.inherited.into()]]);
        let sealed = hpke::single_shot_seal::<ChaCha20Poly1305, HkdfSha256, Kem>(
            &OpModeS::Base,
            &key,
            INFO,
            &text.concat(),
            &[],
        );
        sealed.ok().map(|(head, body)| Envelope(Bytes([&head.to_bytes()[..], &body].concat())))
    }
}

impl Envelope {
    pub fn open(&self, seed: &Digest) -> Option<DiskSecret> {
        let (head, body) = self.0.0.split_at_checked(32)?;
        let (key, head) = (Kem::derive_keypair(&seed.0).0, Deserializable::from_bytes(head).ok()?);
        let text =
            hpke::single_shot_open::<ChaCha20Poly1305, HkdfSha256, Kem>(&OpModeR::Base, &key, &head, INFO, body, &[]);
        let text = text.ok()?;
        let (secret, mark) = text.split_first_chunk()?;
        Some(DiskSecret { secret: Digest(*secret), inherited: mark != [0] })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_recipient_opens_it_and_only_whole() {
        let (seed, disk) = (Digest([1; 32]), DiskSecret { secret: Digest([2; 32]), inherited: true });
        let envelope = Recipient::of(&seed).seal(&disk).unwrap();
        assert!(envelope.open(&seed) == Some(disk) && envelope.open(&Digest([3; 32])).is_none());
        for index in [0, 40, 64, 80] {
            let mut altered = envelope.clone();
            altered.0.0[index] ^= 1;
            assert!(altered.open(&seed).is_none());
        }
    }
}
