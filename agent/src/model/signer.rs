//! The host key, as other components have it: they can prove it and sign with it, and cannot read it.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use billet_api::config::{Certificates, Endpoint};
use billet_api::identity::statement::{Facts, Statement};
use billet_api::identity::{Fingerprint, HostKey, PublicKey};
use billet_api::mesh::WireGuardKey;
use billet_api::name::HostName;
use billet_api::trust::envelope::{Envelope, Recipient};
use billet_api::trust::{Bytes, Digest, DiskSecret};
use billet_wire::kops::Controller;
use billet_wire::{Client, ConnectError, LinkError};

#[derive(Clone)]
pub struct Signer(Arc<HostKey>);

impl Signer {
    pub fn new(key: HostKey) -> Self {
        Self(Arc::new(key))
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.0.fingerprint()
    }

    pub fn sign(&self, name: &HostName, facts: &Facts) -> Result<Statement> {
        Ok(Statement::sign(&self.0, name, facts)?)
    }

    pub async fn connect(&self, server: &Endpoint, pinned: &[PublicKey]) -> Result<Client, ConnectError> {
        Client::connect(server, self.0.signing(), pinned).await
    }

    pub async fn connect_to_kops(
        &self,
        server: &Endpoint,
        address: Option<IpAddr>,
        authorities: &Certificates,
        name: &HostName,
    ) -> Result<Controller, LinkError> {
        Controller::connect(server, address, authorities, &self.0, name).await
    }

    /// The key by which a locked host is sent its disk's secret.
    pub fn unlock_key(&self) -> Recipient {
        Recipient::of(&self.unlock_seed())
    }

    pub fn open_disk_secret(&self, secret: &Envelope) -> Option<DiskSecret> {
        secret.open(&self.unlock_seed())
    }

    fn unlock_seed(&self) -> Digest {
        Digest::of(&[&self.0.signing().to_pkcs8()]).derive("unlock")
    }

    /// The private key of a WireGuard link. It lasts as long as the host key, and tells nothing of that.
    pub fn tunnel_key(&self, link: &str) -> [u8; 32] {
        Digest::of(&[&self.0.signing().to_pkcs8()]).derive(&format!("wireguard {link}")).0
    }

    pub fn vouch_for(&self, key: &WireGuardKey, name: &HostName) -> Bytes {
        key.prove(name.as_str(), self.0.signing())
    }

    /// The one way out. The control-plane manager is another process, and serves the operator under this key.
    pub fn export_for_control_plane(&self) -> Vec<u8> {
        self.0.signing().to_pkcs8()
    }
}
