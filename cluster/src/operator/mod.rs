//! The operator's side: a cluster file, and the secrets beside it.

mod backup;
mod init;
mod objects;
mod remote;
mod secrets;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use billet_api::config::{self, ENROL_PORT, Endpoint, Enrol};
use billet_api::control_plane::{API_PORT, endpoint};
use billet_api::identity::SecretKey;
use billet_server::{Cluster, now};
use serde::Serialize;

pub use self::init::Session;
use self::secrets::Secrets;
use crate::pki::Subject;
use crate::{ClusterFile, files};

/// Bound to `cluster-admin`, under the name that kubeadm gives it.
const ADMINS: &str = "kubeadm:cluster-admins";
/// Of the certificate that one command makes for itself. A rollout is watched for hours.
const SHORT_LIFE: Duration = Duration::from_secs(12 * 3600);

pub struct Operator {
    pub file: ClusterFile,
    /// Names the cluster file in errors.
    origin: String,
    folder: PathBuf,
    secrets: Secrets,
}

impl Operator {
    /// `file` was read from `path`. Only with `may_create` are secrets made, if there are none.
    pub fn open(path: &Path, file: ClusterFile, may_create: bool) -> Result<Self> {
        let folder = path.with_file_name("").join(file.secrets());
        let secrets = Secrets::open(&folder, &file.name, may_create)?;
        Ok(Self { file, origin: path.display().to_string(), folder, secrets })
    }

    /// The certificate of the cluster's authority, in PEM.
    pub fn authority(&self) -> &str {
        &self.secrets.authorities.cluster.certificate
    }

    fn key(&self) -> SecretKey {
        SecretKey::for_operator(&self.secrets.operator_seed.0)
    }

    fn servers(&self, port: u16) -> Vec<Endpoint> {
        self.file.control_plane.iter().map(|host| endpoint(host.address, port)).collect()
    }

    /// For every host of the cluster. It holds no secret.
    pub fn site_config(&self) -> Result<String> {
        #[derive(Serialize)]
        struct Site {
            version: u32,
            enrol: Enrol,
            cluster: config::Cluster,
        }

        let (settings, server_key) =
            (self.file.settings(), SecretKey::for_server(&self.secrets.server_seed.0).public());
        let cluster = config::Cluster {
            api_servers: self.servers(API_PORT),
            operator_keys: vec![self.key().public()],
            dns: settings.dns(),
            domain: settings.domain.parse().ok(),
            pod_cidrs: settings.pod_cidrs,
            service_cidrs: settings.service_cidrs,
            ca: self.secrets.authorities.cluster.certificate.parse().ok(),
            ..config::Cluster::default()
        };
        let enrol = Enrol { servers: self.servers(ENROL_PORT), server_keys: vec![server_key] };
        Ok(toml::to_string(&Site { version: config::VERSION, enrol, cluster })? + "\n[network]\nkeep_leases = true\n")
    }

    /// With a context for each API server. The current one is that at `first`.
    fn kubeconfig_as(&self, group: &str, lifetime: Duration, first: Option<IpAddr>) -> Result<String> {
        let (authority, end, cluster) =
            (&self.secrets.authorities.cluster, now() + lifetime.as_secs(), &self.file.name);
        let credential =
            authority.issue(Subject { user: "billet-admin", group: Some(group), serves: None }, end, end)?;
        let named = self.file.control_plane.iter().map(|host| format!("{cluster}-{}", host.name));
        let mut servers: Vec<(String, Endpoint)> = named.zip(self.servers(API_PORT)).collect();
        servers.sort_by_key(|(_, server)| server.ip() != first);
        Ok(authority.kubeconfig(&format!("{cluster}-admin"), &credential, &servers))
    }

    /// The first API server that is ready, and its address.
    async fn reach(&self, group: &str) -> Result<(Cluster, IpAddr)> {
        let mut faults = Vec::new();
        for address in self.file.control_plane.iter().map(|host| host.address) {
            let kubeconfig = self.kubeconfig_as(group, SHORT_LIFE, Some(address))?;
            match Cluster::when_ready(&kubeconfig, Duration::from_secs(10)).await {
                Ok(cluster) => return Ok((cluster, address)),
                Err(error) => faults.push(format!("{error:#}")),
            }
        }
        Err(anyhow!(faults.join("; ")))
    }

    /// For a command that has no kubeconfig. Nothing is written.
    pub async fn connect(&self) -> Result<Cluster> {
        Ok(self.reach(ADMINS).await?.0)
    }

    /// An administrator's. Its current context is an API server that is ready, if one is.
    pub async fn kubeconfig(&self, lifetime: Duration) -> Result<String> {
        self.kubeconfig_as(ADMINS, lifetime, self.reach(ADMINS).await.ok().map(|(_, address)| address))
    }

    /// Keeps one beside the secrets, and returns its path.
    pub async fn save_kubeconfig(&self, lifetime: Duration) -> Result<PathBuf> {
        let path = self.folder.join("kubeconfig");
        files::write(&path, self.kubeconfig(lifetime).await?).map(|()| path)
    }
}

#[cfg(test)]
mod tests {
    use billet_api::config::Source;

    use super::*;

    #[test]
    fn the_files_of_version_1_give_the_site_config_that_hosts_were_given() {
        let path = Path::new("../tests/fixtures/v1/cluster/cluster.toml");
        let file = ClusterFile::parse("f", &std::fs::read(path).unwrap()).unwrap();
        let operator = Operator::open(path, file, false).unwrap();
        let now = Source::parse("f", operator.site_config().unwrap().as_bytes()).unwrap();
        let then = Source::parse("f", &std::fs::read(path.with_file_name("site.toml")).unwrap()).unwrap();
        assert_eq!((now.config(), now.config().warnings()), (then.config(), Vec::new()));
        assert!(secrets::is_founded(&operator.folder));
    }
}
