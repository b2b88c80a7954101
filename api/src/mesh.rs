//! What a host in the mesh tells the others, in an annotation of its Node.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use data_encoding::BASE64;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::identity::{PublicKey, SecretKey};
use crate::stored;
use crate::text::serde_as_text;
use crate::trust::Bytes;

pub const ANNOTATION: &str = "billet.dev/mesh";
pub const LINK: &str = "billet-mesh";
/// Of each list in an advert.
pub const MAX_LISTED: usize = 8;
const DOMAIN: &[u8] = b"billet mesh key v1\0";

/// A public key, in base64 as `wg` shows it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WireGuardKey(pub [u8; 32]);

/// Only the host's own kubelet identity can write it, and only the host key can sign its `proof`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Advert {
    pub version: u32,
    pub key: WireGuardKey,
    pub proof: Bytes,
    /// What its node IPs would be without the mesh.
    pub addresses: Vec<IpAddr>,
    /// Where it may be reached, the likeliest first.
    pub endpoints: Vec<SocketAddr>,
    /// The best of the nodes that it reaches directly.
    pub relays: Vec<String>,
    /// The logarithm of how many it does not reach directly, so that lower is better.
    pub rank: u32,
}

impl WireGuardKey {
    fn claim(&self, name: &str) -> Vec<u8> {
        [DOMAIN, &self.0, name.as_bytes()].concat()
    }

    /// That this is the key of the host which has this name.
    pub fn prove(&self, name: &str, host_key: &SecretKey) -> Bytes {
        Bytes(host_key.sign(&self.claim(name)).into())
    }
}

impl Advert {
    /// `None` for one that is damaged, or past the limits.
    pub fn read(text: &str) -> Option<Self> {
        let advert: Self = stored::read(ANNOTATION, Some(text).filter(|text| text.len() <= 4096)?.as_bytes()).ok()?;
        let counts = [advert.addresses.len(), advert.endpoints.len(), advert.relays.len()];
        counts.iter().all(|count| *count <= MAX_LISTED).then_some(advert)
    }

    pub fn is_proved(&self, name: &str, host_key: &PublicKey) -> bool {
        self.proof.0.as_slice().try_into().is_ok_and(|proof| host_key.signed(&self.key.claim(name), proof))
    }
}

/// A node's own address in the mesh: the first of its pod range, which is also its pods' gateway.
pub fn address(range: &IpNet) -> IpAddr {
    match range.network() {
        IpAddr::V4(base) => IpAddr::V4((base.to_bits() | 1).into()),
        IpAddr::V6(base) => IpAddr::V6((base.to_bits() | 1).into()),
    }
}

impl FromStr for WireGuardKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let key = BASE64.decode(text.trim().as_bytes()).ok().and_then(|bytes| bytes.try_into().ok());
        key.map(Self).ok_or_else(|| "not a WireGuard key: expected 44 characters, as `wg pubkey` prints".into())
    }
}

impl fmt::Display for WireGuardKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64.encode(&self.0))
    }
}

serde_as_text!(WireGuardKey);
