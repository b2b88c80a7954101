//! What is done without a TPM: signing a policy, making a challenge and checking a quote.

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::trust::{Approval, Bytes, Challenge, Digest, Evidence, Tpm};
use cfb_mode::cipher::KeyIvInit;
use hmac::{Hmac, KeyInit, Mac};
use p256::ecdsa::signature::{Signer, Verifier};
use p256::ecdsa::{Signature, SigningKey, VerifyingKey};
use sha2::Sha256;

use crate::codec::{Reader, selection, sized};
use crate::{measure, objects};

/// TPM_GENERATED_VALUE, and TPM_ST_ATTEST_QUOTE.
const QUOTE: &[u8] = b"\xffTCG\x80\x18";

/// The operator's key for which kernel images may unseal.
pub struct PolicyKey(SigningKey);

impl PolicyKey {
    pub fn from_seed(seed: &Digest) -> Result<Self> {
        SigningKey::from_slice(&seed.derive("policy").0).map(Self).map_err(|_| anyhow!("this seed gives no key"))
    }

    pub fn point(&self) -> Bytes {
        Bytes(self.0.verifying_key().to_sec1_point(false).as_bytes().into())
    }

    /// For the kernel image that gives this PCR 11.
    pub fn approve(&self, pcr11: Digest) -> Approval {
        let (policy_pcr, values) = ([0, 0, 1, 0x7f], Digest::of(&[&pcr11.0, &[0; 32]]));
        let policy = Digest::of(&[&[0; 32], &policy_pcr, &selection(&measure::SIGNED), &values.0]);
        let signature: Signature = self.0.sign(&policy.0);
        Approval { policy, signature: Bytes(signature.to_bytes().to_vec()), former_signature: None }
    }
}

/// What a server keeps of its challenge.
pub struct Expectation {
    pub secret: [u8; 32],
    key: VerifyingKey,
}

fn hmac(key: &[u8], parts: &[&[u8]]) -> Result<[u8; 32]> {
    Ok(Hmac::<Sha256>::new_from_slice(key)?.chain_update(parts.concat()).finalize().into_bytes().into())
}

/// `TPM2_MakeCredential` (part 1, section 24). The TPM gives up the secret only if it holds a key with this point and
/// with the attributes of an attestation key.
pub fn challenge(tpm: &Tpm, attestation_key: &Bytes) -> Result<(Challenge, Expectation)> {
    let name = objects::name(&objects::with_point(&objects::attestation_key(), &attestation_key.0)?);
    let key = VerifyingKey::from_sec1_bytes(&attestation_key.0).map_err(|_| anyhow!("not a P-256 point"))?;
    let modulus = rsa::BoxedUint::from_be_slice(tpm.modulus().context("the endorsement key is not RSA-2048")?, 2048)?;
    let endorsement = rsa::PublicKey::new(modulus, 65_537_u32.into())?;
    let mut random = [[0; 32]; 2];
    getrandom::fill(random.as_flattened_mut())?;
    let [seed, secret] = random;

    let derive =
        |label: &[u8], context: &[u8], bits: u32| hmac(&seed, &[&[0, 0, 0, 1], label, context, &bits.to_be_bytes()]);
    let mut body = sized(&secret);
    cfb_mode::Encryptor::<aes::Aes128>::new_from_slices(&derive(b"STORAGE\0", &name, 128)?[..16], &[0; 16])?
        .encrypt(&mut body);
    let check = hmac(&derive(b"INTEGRITY\0", &[], 256)?, &[&body, &name])?;
    let padding = rsa::Oaep::<Sha256>::new_with_label(&b"IDENTITY\0"[..]);
    let seed = endorsement.encrypt(&mut getrandom::SysRng, padding, &seed)?;
    Ok((
        Challenge { credential: Bytes([sized(&check), body].concat()), seed: Bytes(seed) },
        Expectation { secret, key },
    ))
}

impl Expectation {
    /// Succeeds if the TPM has vouched for the evidence's PCRs, in answer to this challenge on this connection.
    pub fn check(self, Evidence { quote, signature, boot }: &Evidence, connection: &Digest) -> Result<()> {
        let signed = Signature::from_slice(&signature.0).and_then(|signature| self.key.verify(&quote.0, &signature));
        ensure!(signed.is_ok(), "the quote is not signed by the attestation key");
        let mut quote = Reader(quote.0.strip_prefix(QUOTE).context("this is no quote")?);
        let (_signer, nonce, _clock_and_firmware) = (quote.sized()?, quote.sized()?, quote.take(25)?);
        let is_fresh = nonce == measure::nonce(&self.secret, connection).0;
        ensure!(is_fresh, "the quote was made for another challenge or another connection");
        let values = Digest::of(&[&boot.pcr7.0, &boot.pcr11.0, &boot.pcr12.0]);
        ensure!(
            quote.0 == [selection(&measure::QUOTED), sized(&values.0)].concat(),
            "the quote is of other PCR values"
        );
        Ok(())
    }
}
