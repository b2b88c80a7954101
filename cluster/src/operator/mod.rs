//! The operator's side: a cluster file, and the secrets beside it.

mod backup;
mod bootstrap;
mod host_config;
mod init;
mod objects;
mod origin;
mod plan;
mod remote;
mod revocations;
mod rewrite;
mod rotate;
mod secrets;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use billet_api::config::{self, ENROL_PORT, Endpoint, Enrol};
use billet_api::enrol::control_plane::{API_PORT, endpoint};
use billet_api::identity::{PublicKey, SecretKey, Seed};
use billet_server::client::Cluster;
use billet_server::now;
use serde::Serialize;

pub use self::init::Session;
pub use self::plan::Change;
use self::secrets::Secrets;
use crate::file::Settings;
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
    /// Where the authority's certificate is kept beside the cluster file.
    certificate: PathBuf,
    secrets: Secrets,
}

fn secrets_folder(path: &Path, file: &ClusterFile) -> PathBuf {
    path.with_file_name("").join(file.secrets())
}

fn certificate_path(path: &Path, file: &ClusterFile) -> PathBuf {
    path.with_file_name(format!("{}-ca.crt", file.name))
}

/// What shows, beside the cluster file at `path`, that the cluster has secrets somewhere.
fn sign_of_secrets(path: &Path, file: &ClusterFile) -> Option<PathBuf> {
    let certificate = certificate_path(path, file);
    if certificate.exists() {
        return Some(certificate);
    }
    // The first release left no certificate, but hosts are reviewed only after their site config is made.
    let hosts = std::fs::read_dir(path.with_file_name("").join(file.hosts())).ok()?;
    hosts.flatten().find(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")).map(|entry| entry.path())
}

impl Operator {
    /// `file` was read from `path`.
    pub fn open(path: &Path, file: ClusterFile) -> Result<Self> {
        let folder = secrets_folder(path, &file);
        let secrets = Secrets::open(&folder, &file.name)?;
        let certificate = certificate_path(path, &file);
        Ok(Self { file, origin: path.display().to_string(), folder, certificate, secrets })
    }

    /// Makes the secrets if there are none, and then returns their folder. Where the cluster seems to have some
    /// elsewhere, it takes `is_new`.
    pub fn create_secrets(path: &Path, file: &ClusterFile, is_new: bool) -> Result<Option<PathBuf>> {
        let folder = secrets_folder(path, file);
        if Secrets::exist(&folder) {
            return Ok(None);
        }
        if !is_new && let Some(sign) = sign_of_secrets(path, file) {
            bail!(
                "{} is missing, but {} suggests that the cluster {} has secrets already. Bring them from where they \
                 are kept; or give --new to make others, which none of its present hosts will trust",
                folder.join(origin::SECRETS_FILE).display(),
                sign.display(),
                file.name
            );
        }
        files::remove(certificate_path(path, file))?;
        Secrets::create(&folder, &file.name).map(|()| Some(folder))
    }

    /// Keeps the secrets out of Git, and leaves the authority's certificate for a clone to find in their place.
    pub fn prepare_for_git(&self) -> Result<()> {
        secrets::keep_from_git(&self.folder)?;
        let authority = self.authority();
        if std::fs::read(&self.certificate).is_ok_and(|kept| kept == authority.as_bytes() || !self.secrets.is_rotated())
        {
            return Ok(());
        }
        billet_files::write(&self.certificate, authority.as_bytes(), 0o644)
            .with_context(|| format!("cannot write {}", self.certificate.display()))
    }

    /// Where the cluster's release key is kept, and what it is first made from.
    pub fn release_key(&self) -> (PathBuf, Seed) {
        (self.folder.join(secrets::RELEASE_KEY), self.secrets.release_seed())
    }

    /// The certificate of the cluster's authority, in PEM.
    pub fn authority(&self) -> String {
        self.secrets.share().authorities.cluster.certificate
    }

    pub fn is_rotating(&self) -> bool {
        self.secrets.rotation.is_some()
    }

    fn settings(&self) -> Settings {
        self.file.settings(self.secrets.has_safe_defaults)
    }

    fn has_seccomp(&self) -> bool {
        self.file.has_seccomp(self.secrets.has_safe_defaults)
    }

    fn servers(&self, port: u16) -> Vec<Endpoint> {
        self.file.control_plane.iter().map(|host| endpoint(host.address, port)).collect()
    }

    /// For every host of the cluster. It holds no secret.
    pub fn site_config(&self, release_keys: &[PublicKey]) -> Result<String> {
        #[derive(Serialize)]
        struct Site {
            version: u32,
            enrol: Enrol,
            cluster: config::Cluster,
        }

        ensure!(!self.is_rotating(), "a rotation is under way; `billet cluster rotate` finishes it");
        let (settings, server_key) = (self.settings(), SecretKey::for_server(&self.secrets.server_seed.0).public());
        let cluster = config::Cluster {
            api_servers: self.servers(API_PORT),
            operator_keys: vec![self.secrets.operator_key().public()],
            dns: settings.dns(),
            domain: settings.domain.parse().ok(),
            pod_cidrs: settings.pod_cidrs,
            service_cidrs: settings.service_cidrs,
            ca: self.authority().parse().ok(),
            ..config::Cluster::default()
        };
        let enrol = Enrol { servers: self.servers(ENROL_PORT), server_keys: vec![server_key] };
        let mut text = toml::to_string(&Site { version: config::VERSION, enrol, cluster })?;
        if !release_keys.is_empty() {
            text += &format!("\n[update]\nkeys = {}\n", toml::Value::try_from(release_keys)?);
        }
        if self.has_seccomp() {
            text += "\n[kubelet]\nseccompDefault = true\n";
        }
        Ok(text + "\n[network]\nkeep_leases = true\n")
    }

    /// With a context for each API server. The current one is that at `first`.
    fn kubeconfig_as(&self, group: &str, lifetime: Duration, first: Option<IpAddr>) -> Result<String> {
        let (share, end, cluster) = (self.secrets.share(), now() + lifetime.as_secs(), &self.file.name);
        let subject = Subject { user: "billet-admin", group: Some(group), serves: None };
        let credential = share.authorities.cluster.issue(subject, end, end)?;
        let named = self.file.control_plane.iter().map(|host| format!("{cluster}-{}", host.name));
        let mut servers: Vec<(String, Endpoint)> = named.zip(self.servers(API_PORT)).collect();
        servers.extend(self.file.floating_address.map(|address| (cluster.to_string(), endpoint(address, API_PORT))));
        servers.sort_by_key(|(_, server)| server.ip() != first);
        Ok(share.trusted().kubeconfig(&format!("{cluster}-admin"), &credential, &servers))
    }

    /// The first API server that is ready, with full rights.
    async fn cluster(&self) -> Result<Cluster> {
        Ok(self.reach(init::MASTERS).await?.0)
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

    /// An administrator's. Its current context is the floating address, or else an API server that is ready, if one is.
    pub async fn kubeconfig(&self, lifetime: Duration) -> Result<String> {
        if self.file.floating_address.is_some() {
            return self.kubeconfig_as(ADMINS, lifetime, self.file.floating_address);
        }
        self.kubeconfig_as(ADMINS, lifetime, self.reach(ADMINS).await.ok().map(|(_, address)| address))
    }

    /// Fails unless an API server is ready at the floating address, if there is one.
    async fn reach_floating(&self) -> Result<()> {
        let Some(address) = self.file.floating_address else { return Ok(()) };
        Cluster::when_ready(&self.kubeconfig_as(ADMINS, SHORT_LIFE, Some(address))?, Duration::from_secs(10))
            .await
            .map(drop)
    }

    /// Keeps one beside the secrets, and returns its path.
    pub async fn save_kubeconfig(&self, lifetime: Duration) -> Result<PathBuf> {
        let path = self.folder.join(secrets::KUBECONFIG);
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
        let operator = Operator::open(path, file).unwrap();
        let now = Source::parse("f", operator.site_config(&[]).unwrap().as_bytes()).unwrap();
        let then = Source::parse("f", &std::fs::read(path.with_file_name("site.toml")).unwrap()).unwrap();
        assert_eq!((now.config(), now.config().warnings()), (then.config(), Vec::new()));
        assert!(origin::is_founded(&operator.folder));
    }
}
