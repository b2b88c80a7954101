//! What a host and the enrolment server say to each other: JSON, posted over mutual TLS.
//!
//! The route carries the version. Both ends ignore fields that they do not know.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::config::{Certificates, Cluster, Endpoint, Layer};
use crate::identity::statement::Signed;
use crate::identity::succession::Succession;
use crate::labels::Taint;
use crate::name::HostName;
use crate::ops::Problem;
use crate::release::update;
use crate::trust::{Bytes, Digest};

/// Takes an [`Announce`], gives a [`Welcome`].
pub const ANNOUNCE: &str = "/v1/announce";
/// Takes a [`CertificateRequest`], gives an [`Issued`]. Status 202 means that others come first: ask again.
pub const CERTIFICATE: &str = "/v1/certificate";
/// Takes a [`ConfigReport`], gives a [`crate::config::RemoteConfig`]. Only for approved hosts.
pub const CONFIG: &str = "/v1/config";
/// Takes nothing, and answers once there is news for the host since its last [`Announce`], or after [`HOLD`] seconds.
/// The answer is `null`, or an operator's [`crate::ops::Delivery`].
pub const WAIT: &str = "/v1/wait";
pub const HOLD: u64 = 70;
/// Takes nothing, gives [`Keys`]. A host asks for these before it trusts a server whose key is new to it.
pub const KEYS: &str = "/v1/keys";
/// The largest request body, in bytes, and the largest [`ConfigReport`].
pub const MAX_REQUEST: usize = 48 * 1024;
pub const MAX_CONFIG_REPORT: usize = 512 * 1024;

/// "This is who I am; where do I stand?"
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Announce {
    pub record: Signed,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub update: Option<update::Report>,
    /// Whether it holds neither credentials nor a claim, and so runs no pod.
    #[serde(default)]
    pub idle: bool,
    /// Absent from an agent that takes any change of its claim for a release.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holding: Option<Holding>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<Problem>,
    /// The kernel's id for this boot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot: Option<String>,
}

impl From<Signed> for Announce {
    fn from(record: Signed) -> Self {
        Self { record, update: None, idle: false, holding: None, problem: None, boot: None }
    }
}

/// Whose pods and volumes are on a host's DATA.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holding {
    pub claim: Option<String>,
}

/// What a host waits for if the cluster has `assigned` it no claim, or another than the one that it `holds`.
pub fn awaited_release(name: &HostName, holds: &str, assigned: Option<&str>) -> String {
    let cluster = match assigned {
        Some(other) => format!("the cluster gives it to the claim {other}, which it does not take"),
        None => "the cluster has no claim on it".into(),
    };
    format!(
        "its DATA belongs to the claim {holds}, but {cluster}; it waits for a HostConfig with `host: {name}` and \
         either `claim: {holds}`, to keep DATA, or `released: {holds}`, to erase it"
    )
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Welcome {
    /// The server's clock in Unix seconds, for hosts that have no other source of time.
    pub time: u64,
    pub standing: Standing,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub update: Option<update::Wanted>,
    /// Whether the server itself cannot reach the API server.
    #[serde(default)]
    pub outage: bool,
    /// Whether the host is to attest now, and announce itself again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub attest: bool,
    /// The claim that the host holds, if that has been released. The host then erases its DATA.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub released: Option<String>,
    /// How many seconds the host is to let others go first, if new authorities have it restart kubelet.
    #[serde(default)]
    pub turn: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "kebab-case")]
pub enum Standing {
    Approved {
        name: HostName,
        cluster: Box<ClusterInfo>,
        /// For its Node to be made with.
        #[serde(default)]
        taints: Vec<Taint>,
        /// Who has taken it out of its pool.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        claim: Option<String>,
    },
    /// It is approved, but waits in a pool until something claims it.
    Free {
        name: HostName,
    },
    Pending,
    Rejected,
    Conflict {
        cause: String,
    },
    /// It is approved, but has not passed the attestation that the site requires.
    Untrusted {
        cause: String,
    },
    /// A state from a newer server. It grants nothing.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Keys {
    pub successions: Vec<Succession>,
}

/// What the server knows of its cluster. It fills the gaps in a host's `[cluster]` config.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterInfo {
    pub api_server: Option<Endpoint>,
    pub ca: Option<Certificates>,
    pub client_ca: Option<Certificates>,
    pub dns: Vec<IpAddr>,
    pub service_cidrs: Vec<IpNet>,
}

impl ClusterInfo {
    pub fn authorities(&self) -> Digest {
        let [ca, client_ca] = [&self.ca, &self.client_ca].map(|pem| pem.as_ref().map(ToString::to_string));
        Digest::of(&[ca.unwrap_or_default().as_bytes(), &[0], client_ca.unwrap_or_default().as_bytes()])
    }

    /// Sets in `cluster` whatever the operator left unset.
    pub fn fill(&self, cluster: &mut Cluster) {
        cluster.api_server = cluster.api_server.take().or_else(|| self.api_server.clone());
        cluster.ca = cluster.ca.take().or_else(|| self.ca.clone());
        cluster.client_ca = cluster.client_ca.take().or_else(|| self.client_ca.clone());
        if cluster.dns.is_empty() {
            cluster.dns.clone_from(&self.dns);
        }
        if cluster.service_cidrs.is_empty() {
            cluster.service_cidrs.clone_from(&self.service_cidrs);
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Usage {
    /// kubelet's identity at the API server.
    Client,
    /// What kubelet shows to those who connect to it.
    Serving,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CertificateRequest {
    pub usage: Usage,
    /// PKCS #10, in PEM.
    pub csr: String,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Issued {
    pub certificate: String,
    /// When certificate and token are both valid, in Unix seconds, so that a host needs no X.509 parser.
    pub not_before: u64,
    pub not_after: u64,
    /// When to ask for the next. Halfway, if this is absent.
    #[serde(default)]
    pub renew_at: Option<u64>,
    /// kube-proxy's ServiceAccount token. It comes with a client certificate.
    #[serde(default)]
    pub token: Option<String>,
}

impl Issued {
    /// Whether it needs no replacing yet. One that is not valid yet does.
    pub fn is_fresh(&self, now: u64) -> bool {
        (self.not_before..self.renew_at.unwrap_or(self.not_before.midpoint(self.not_after))).contains(&now)
    }
}

/// A certificate with its key, as a host holds it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    #[serde(flatten)]
    pub issued: Issued,
    pub key: String,
    /// The addresses that a serving certificate names.
    #[serde(default)]
    pub ips: Vec<IpAddr>,
}

impl Credential {
    pub fn is_current(&self, ips: &[IpAddr], now: u64) -> bool {
        self.ips == ips && self.issued.is_fresh(now)
    }

    pub fn pem(&self) -> String {
        format!("{}{}", self.issued.certificate, self.key)
    }
}

/// What a host has made of its config, for `billet config show`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase")]
pub struct ConfigReport {
    /// From its image, its ESP and its command line.
    pub local: Vec<Layer>,
    /// The digest of the remote config that it runs by.
    pub in_force: String,
    /// Why that is not the last that it was sent.
    pub fault: Option<String>,
    /// The digest of the layers that it has refused, or tried and undone. `fault` says why.
    pub rejected: Option<String>,
    /// Whether `in_force` waits until the services run well by a change. Earlier agents report a config at once.
    pub checks_services: bool,
}

/// The body of every response that is not a success.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Refusal {
    pub cause: String,
}

/// The organisation in the subject of both kubelet certificates.
pub const NODES_GROUP: &str = "system:nodes";

/// The common name in the subject of both kubelet certificates.
pub fn node_user(name: &HostName) -> String {
    format!("system:node:{name}")
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub record: Signed,
    /// A P-256 point.
    pub attestation_key: Bytes,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_servers_answer_is_understood_as_no_approval() {
        let welcome: Welcome =
            serde_json::from_str(r#"{"time": 5, "extra": 1, "standing": {"state": "attest", "nonce": "x"}}"#).unwrap();
        assert_eq!(welcome.standing, Standing::Unknown);
    }

    #[test]
    fn the_operators_settings_win_over_the_servers() {
        let info = ClusterInfo {
            api_server: Some("https://192.0.2.1:6443".parse().unwrap()),
            dns: vec!["10.96.0.10".parse().unwrap()],
            ..ClusterInfo::default()
        };
        let mut cluster = Cluster { api_server: Some("https://api.example".parse().unwrap()), ..Cluster::default() };
        info.fill(&mut cluster);
        assert_eq!(cluster.api_server.unwrap().host(), "api.example");
        assert_eq!(cluster.dns, info.dns);
    }
}
