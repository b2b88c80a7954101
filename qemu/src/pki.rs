//! Certificate authorities for one lab.

use std::ops::Range;
use std::time::SystemTime;

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose, SubjectPublicKeyInfo,
};

use crate::{output, system_command};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// What a certificate says, beside its key.
pub struct Subject<'a> {
    pub user: &'a str,
    pub group: Option<&'a str>,
    pub names: &'a [&'a str],
    pub is_server: bool,
    pub validity: Range<SystemTime>,
}

/// An RSA-2048 key, as kOps makes them, in PEM: the private one and the public one.
pub fn rsa_key() -> Result<(String, String)> {
    let words = ["genpkey", "-algorithm", "RSA", "-pkeyopt", "rsa_keygen_bits:2048"];
    let private = output(system_command("openssl", "openssl")?.args(words))?;
    let public = KeyPair::from_pem(&private)?.public_key_pem();
    Ok((private, public))
}

impl Authority {
    pub fn new() -> Result<Self> {
        Self::with(KeyPair::generate()?)
    }

    pub fn rsa() -> Result<Self> {
        Self::with(KeyPair::from_pem(&rsa_key()?.0)?)
    }

    fn with(key: KeyPair) -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, format!("lab {}", fastrand::u32(..)));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        Ok(Self(CertifiedIssuer::self_signed(params, key)?))
    }

    pub fn certificate(&self) -> String {
        self.0.pem()
    }

    pub fn key(&self) -> String {
        self.0.key().serialize_pem()
    }

    /// A certificate and its key, in one PEM text.
    pub fn issue(&self, user: &str, group: &str, names: &[&str]) -> Result<String> {
        let key = KeyPair::generate()?;
        Ok(params(user, Some(group), names)?.signed_by(&key, &self.0)?.pem() + &key.serialize_pem())
    }

    /// A certificate for someone else's public key, in PEM.
    pub fn certify(&self, public_key: &str, subject: Subject<'_>) -> Result<String> {
        let mut params = params(subject.user, subject.group, subject.names)?;
        (params.not_before, params.not_after) = (subject.validity.start.into(), subject.validity.end.into());
        let usage =
            if subject.is_server { ExtendedKeyUsagePurpose::ServerAuth } else { ExtendedKeyUsagePurpose::ClientAuth };
        params.extended_key_usages = vec![usage];
        Ok(params.signed_by(&SubjectPublicKeyInfo::from_pem(public_key)?, &self.0)?.pem())
    }
}

fn params(user: &str, group: Option<&str>, names: &[&str]) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names.iter().map(|name| (*name).into()).collect::<Vec<String>>())?;
    params.distinguished_name.push(DnType::CommonName, user);
    if let Some(group) = group {
        params.distinguished_name.push(DnType::OrganizationName, group);
    }
    Ok(params)
}
