//! Asks etcd's members how they stand. It speaks HTTPS itself, because starting etcdctl so often would load a small
//! machine.

use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::config::{Certificates, Endpoint};
use billet_api::enrol::control_plane::endpoint;
use billet_wire::{ApiServer, Proof};
use serde::Deserialize;
use tokio::time::timeout;

use crate::pki::{DAY, Subject};
use crate::protocol::{ControlPlaneConfig, Health, PEER_PORT};
use crate::upkeep::Usage;

const DEADLINE: Duration = Duration::from_secs(10);

/// As a member lists them for its peers, which it does without a majority too.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Member {
    /// Empty until it has started, like `client_urls`.
    pub name: String,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    #[serde(rename = "clientURLs")]
    pub client_urls: Vec<String>,
}

impl Member {
    pub fn server(&self) -> Option<Endpoint> {
        self.client_urls.first()?.parse().ok()
    }
}

#[derive(Clone)]
pub struct Access {
    authority: Certificates,
    proof: Proof,
    peer: Endpoint,
}

impl Access {
    pub fn new(config: &ControlPlaneConfig) -> Result<Self> {
        let end = billet_server::now() + DAY;
        let subject = Subject { user: "billet-steward", group: None, serves: None };
        let proof = Proof::Certificate(config.authorities.etcd.issue(subject, end, end)?.pem());
        let authority = config.trusted().etcd.parse().ok().context("etcd's authority is damaged")?;
        Ok(Self { authority, proof, peer: endpoint(config.address, PEER_PORT) })
    }

    async fn get(&self, server: &Endpoint, path: &str) -> Result<String> {
        let ask = async {
            let mut link = ApiServer::connect(server, &self.authority, &self.proof).await?;
            let (mut lines, mut all) = (link.get(path).await?, Vec::new());
            while let Some(line) = lines.next(DEADLINE).await? {
                all.extend(line);
            }
            Ok(String::from_utf8(all)?)
        };
        timeout(DEADLINE, ask).await?
    }

    /// As this host's member knows them.
    pub async fn members(&self) -> Result<Vec<Member>> {
        Ok(serde_json::from_str(&self.get(&self.peer, "/members").await?)?)
    }

    /// etcd calls itself healthy only if it has a leader, has no alarm, and can read with the majority.
    pub async fn health(&self, server: &Endpoint) -> Health {
        let passes = async |path: &str| self.get(server, path).await.is_ok();
        if passes("/health").await {
            Health::Healthy
        } else if !passes("/health?exclude=NOSPACE").await {
            Health::Down
        } else if passes("/health").await {
            Health::Healthy
        } else {
            Health::Full
        }
    }

    pub async fn usage(&self, server: &Endpoint) -> Option<Usage> {
        Usage::parse(&self.get(server, "/metrics").await.ok()?)
    }
}
