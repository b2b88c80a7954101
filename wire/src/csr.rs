//! Requests for kubelet's two certificates. Each has a fresh key, which never leaves the host.

use std::net::IpAddr;

use billet_api::enrol::message::{self, CertificateRequest, Usage};
use billet_api::name::HostName;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, SanType};

pub struct Request {
    /// The private key, in PEM.
    pub key: String,
    pub message: CertificateRequest,
}

impl Request {
    pub fn client(name: &HostName) -> Result<Self, rcgen::Error> {
        Self::new(Usage::Client, name, Vec::new())
    }

    pub fn serving(name: &HostName, ips: &[IpAddr]) -> Result<Self, rcgen::Error> {
        let names = [SanType::DnsName(name.as_str().try_into()?)];
        Self::new(Usage::Serving, name, names.into_iter().chain(ips.iter().copied().map(SanType::IpAddress)).collect())
    }

    fn new(usage: Usage, name: &HostName, alternatives: Vec<SanType>) -> Result<Self, rcgen::Error> {
        let key = KeyPair::generate()?;
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, message::NODES_GROUP);
        params.distinguished_name.push(DnType::CommonName, message::node_user(name));
        params.subject_alt_names = alternatives;
        let csr = params.serialize_request(&key)?.pem()?;
        Ok(Self { key: key.serialize_pem(), message: CertificateRequest { usage, csr } })
    }
}
