//! The cluster's authorities, and the certificates that kubeadm does not make.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use billet_api::config::Endpoint;
use billet_api::enrol::message::{Credential, Issued};
use data_encoding::BASE64;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Where a control-plane host has its certificates, in memory.
/// Apart from kubelet's files, which are the agent's.
pub const CERTIFICATES: &str = "/etc/kubernetes/control-plane";
pub const DAY: u64 = 86_400;
/// When every certificate begins, so that a clock that is behind locks nobody out: the start of 2020.
const BEGINNING: u64 = 1_577_836_800;
/// The end of an authority would strand the cluster, so it has a century.
const END: u64 = BEGINNING + 36_525 * DAY;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Authority {
    name: String,
    pub certificate: String,
    key: String,
}

/// What every control-plane host must hold, and no other.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Authorities {
    pub cluster: Authority,
    front_proxy: Authority,
    pub etcd: Authority,
    service_account_key: String,
}

/// The public halves of one or several sets of [`Authorities`], in PEM.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trusted {
    pub cluster: String,
    pub front_proxy: String,
    pub etcd: String,
    pub service_account: String,
}

#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub user: &'a str,
    pub group: Option<&'a str>,
    /// The name and addresses of a server. Without them, the certificate is a client's.
    pub serves: Option<(&'a str, &'a [IpAddr])>,
}

/// P-256 is what Go is quick at.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

fn params(user: &str, group: Option<&str>, names: Vec<String>, not_after: u64) -> Result<CertificateParams> {
    let (mut params, time) =
        (CertificateParams::new(names)?, |at| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(at));
    (params.not_before, params.not_after) = (time(BEGINNING), time(not_after));
    params.distinguished_name = DistinguishedName::new();
    group.into_iter().for_each(|group| params.distinguished_name.push(DnType::OrganizationName, group));
    params.distinguished_name.push(DnType::CommonName, user);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    Ok(params)
}

impl Authority {
    fn params(name: &str) -> Result<CertificateParams> {
        let mut params = params(name, None, Vec::new(), END)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages.push(KeyUsagePurpose::KeyCertSign);
        Ok(params)
    }

    fn new(name: &str) -> Result<Self> {
        let key = new_key()?;
        Ok(Self {
            name: name.into(),
            certificate: Self::params(name)?.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
        })
    }

    fn issuer(&self) -> Result<Issuer<'static, KeyPair>> {
        Ok(Issuer::new(Self::params(&self.name)?, KeyPair::from_pem(&self.key)?))
    }

    /// A certificate by which whoever trusts only this authority accepts what its `successor` has signed.
    pub fn cross_sign(&self, successor: &Self) -> Result<String> {
        let mut params = Self::params(&successor.name)?;
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(&KeyPair::from_pem(&successor.key)?, &self.issuer()?)?.pem())
    }

    /// For a new key.
    pub fn issue(
        &self,
        Subject { user, group, serves }: Subject<'_>,
        renew_at: u64,
        not_after: u64,
    ) -> Result<Credential> {
        let ips = serves.map_or(&[][..], |(_, ips)| ips);
        let names = serves.map(|(name, _)| name.into()).into_iter().chain(ips.iter().map(IpAddr::to_string));
        let (mut params, key) = (params(user, group, names.collect(), not_after)?, new_key()?);
        let usage =
            if serves.is_some() { ExtendedKeyUsagePurpose::ServerAuth } else { ExtendedKeyUsagePurpose::ClientAuth };
        (params.extended_key_usages, params.is_ca) = (vec![usage], IsCa::ExplicitNoCa);
        params.use_authority_key_identifier_extension = true;
        let certificate = params.signed_by(&key, &self.issuer()?)?.pem();
        let issued = Issued { certificate, not_before: BEGINNING, not_after, renew_at: Some(renew_at), token: None };
        Ok(Credential { issued, key: key.serialize_pem(), ips: ips.into() })
    }
}

impl Trusted {
    pub fn and(self, other: &Self) -> Self {
        Self {
            cluster: self.cluster + &other.cluster,
            front_proxy: self.front_proxy + &other.front_proxy,
            etcd: self.etcd + &other.etcd,
            service_account: self.service_account + &other.service_account,
        }
    }

    /// Names and contents, as the servers look for them.
    pub fn files(self) -> [(&'static str, String); 4] {
        let Self { cluster, front_proxy, etcd, service_account } = self;
        [("ca.crt", cluster), ("front-proxy-ca.crt", front_proxy), ("etcd/ca.crt", etcd), ("sa.pub", service_account)]
    }

    /// With a context for each of the named `servers`. The first is the current one.
    pub fn kubeconfig(&self, user: &str, credential: &Credential, servers: &[(String, Endpoint)]) -> String {
        let data = |pem: &str| BASE64.encode(pem.as_bytes());
        let cluster = |(name, server): &(String, Endpoint)| json!({ "name": name, "cluster": { "server": server, "certificate-authority-data": data(&self.cluster) } });
        let context =
            |(name, _): &(String, Endpoint)| json!({ "name": name, "context": { "cluster": name, "user": user } });
        let proof = json!({
            "client-certificate-data": data(&credential.issued.certificate),
            "client-key-data": data(&credential.key),
        });
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": servers.first().map(|(name, _)| name),
            "contexts": servers.iter().map(context).collect::<Value>(),
            "clusters": servers.iter().map(cluster).collect::<Value>(),
            "users": [{ "name": user, "user": proof }],
        });
        format!("{config:#}\n")
    }
}

impl Authorities {
    /// Each rotation begins a `generation`, whose authorities have other names than the last.
    pub fn new(generation: usize) -> Result<Self> {
        let suffix = if generation == 1 { String::new() } else { format!("-{generation}") };
        Ok(Self {
            cluster: Authority::new(&format!("kubernetes{suffix}"))?,
            front_proxy: Authority::new(&format!("front-proxy-ca{suffix}"))?,
            etcd: Authority::new(&format!("etcd-ca{suffix}"))?,
            service_account_key: new_key()?.serialize_pem(),
        })
    }

    /// [`Self::files`] tells of a damaged key, which has no public half here.
    pub fn public(&self) -> Trusted {
        let key = KeyPair::from_pem(&self.service_account_key);
        Trusted {
            cluster: self.cluster.certificate.clone(),
            front_proxy: self.front_proxy.certificate.clone(),
            etcd: self.etcd.certificate.clone(),
            service_account: key.map(|key| key.public_key_pem()).unwrap_or_default(),
        }
    }

    /// Names and contents, as kubeadm looks for them. It fails if a key is damaged.
    pub fn files(&self) -> Result<Vec<(String, String)>> {
        let public = KeyPair::from_pem(&self.service_account_key)?.public_key_pem();
        let mut files = vec![("sa.key".into(), self.service_account_key.clone()), ("sa.pub".into(), public)];
        for (stem, authority) in [("ca", &self.cluster), ("front-proxy-ca", &self.front_proxy), ("etcd/ca", &self.etcd)]
        {
            KeyPair::from_pem(&authority.key)?;
            files.push((format!("{stem}.crt"), authority.certificate.clone()));
            files.push((format!("{stem}.key"), authority.key.clone()));
        }
        Ok(files)
    }
}
