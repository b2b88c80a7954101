//! The public areas (`TPMT_PUBLIC`) of the keys that Billet uses.

use anyhow::{Context, Result};
use billet_api::trust::Digest;

use crate::codec::{ECDSA, EMPTY, NULL, SHA256, sized};

/// Made inside this TPM, and never to leave it.
const NATIVE: u32 = 0x2 | 0x10 | 0x20;
const USER_WITH_AUTH: u32 = 0x40;
const ADMIN_WITH_POLICY: u32 = 0x80;
const NO_LOCKOUT: u32 = 0x400;
/// It signs or decrypts only what the TPM has checked itself.
const RESTRICTED: u32 = 0x1_0000;
const DECRYPT: u32 = 0x2_0000;
const SIGN: u32 = 0x4_0000;

fn head(kind: u8, attributes: u32, policy: &[u8]) -> Vec<u8> {
    [&[0, kind][..], &SHA256, &attributes.to_be_bytes(), &sized(policy)].concat()
}

/// Template L-1 of the TCG's EK Credential Profile, up to the modulus.
pub fn endorsement_key() -> Vec<u8> {
    // PolicySecret of the endorsement hierarchy.
    let policy = Digest::of(&[&Digest::of(&[&[0; 32], &[0, 0, 1, 0x51], &[0x40, 0, 0, 0x0b]]).0]);
    let (aes_128_cfb, bits, exponent) = ([0, 6, 0, 0x80, 0, 0x43], [8, 0], [0; 4]);
    let head = head(0x01, NATIVE | ADMIN_WITH_POLICY | RESTRICTED | DECRYPT, &policy.0);
    [&head[..], &aes_128_cfb, &NULL, &bits, &exponent].concat()
}

fn p256(attributes: u32) -> Vec<u8> {
    [&head(0x23, attributes, &[])[..], &NULL, &ECDSA, &SHA256, &[0, 3], &NULL].concat()
}

/// Up to the point.
pub fn attestation_key() -> Vec<u8> {
    p256(NATIVE | USER_WITH_AUTH | NO_LOCKOUT | RESTRICTED | SIGN)
}

/// The operator's, up to the point.
pub fn policy_key() -> Vec<u8> {
    p256(USER_WITH_AUTH | SIGN)
}

/// Completes one of those with an uncompressed point.
pub fn with_point(head: &[u8], point: &[u8]) -> Result<Vec<u8>> {
    let both = point.strip_prefix(&[4]).filter(|both| both.len() == 64).context("not a P-256 point")?;
    let (x, y) = both.split_at(32);
    Ok([head, &sized(x), &sized(y)].concat())
}

/// An HMAC key that only `policy` can use. A TPM derives a primary key from its template, so another policy gives
/// another key.
pub fn sealed_key(policy: &[u8]) -> Vec<u8> {
    [&head(0x08, NATIVE | ADMIN_WITH_POLICY | NO_LOCKOUT | SIGN, policy)[..], &[0, 5], &SHA256, &EMPTY].concat()
}

pub fn name(public: &[u8]) -> Vec<u8> {
    [&SHA256[..], &Digest::of(&[public]).0].concat()
}
