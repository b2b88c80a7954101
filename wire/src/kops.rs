//! kops-controller's `/bootstrap`, which gives a node its config and certificates for a token that its Host's key
//! signed.

use std::net::IpAddr;
use std::time::{Duration, UNIX_EPOCH};

use billet_api::config::{Certificates, Endpoint, RemoteConfig};
use billet_api::enrol::message::Issued;
use billet_api::enrol::nodeup;
use billet_api::identity::HostKey;
use billet_api::name::HostName;
use billet_api::text;
use billet_api::version::Version;
use data_encoding::BASE64;
use hyper::header::{AUTHORIZATION, DATE};
use rcgen::{KeyPair, SigningKey};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::link::{Failure, Link};
use crate::{LinkError, authority};

pub const KUBELET: &str = "kubelet";
pub const KUBELET_SERVER: &str = "kubelet-server";
pub const KUBE_PROXY: &str = "kube-proxy";
/// How far a token's time may be from the controller's, in seconds.
pub const MAX_SKEW: u64 = 300;
/// The controller plans a whole `kops update` for each node config, which takes it many seconds.
const DEADLINE: Duration = Duration::from_secs(90);

pub struct Controller {
    link: Link,
    signer: KeyPair,
    name: HostName,
    /// The controller's clock at its last answer, in Unix seconds.
    pub time: Option<u64>,
}

impl Controller {
    /// `name` is that of the Host.
    pub async fn connect(
        server: &Endpoint,
        address: Option<IpAddr>,
        authorities: &Certificates,
        key: &HostKey,
        name: &HostName,
    ) -> Result<Self, LinkError> {
        let link = Link::open(server, address, authority::client(authorities, None)?).await?;
        let signer = KeyPair::try_from(key.kops_pkcs8()).map_err(Failure::from)?;
        Ok(Self { link, signer, name: name.clone(), time: None })
    }

    /// The instance group's config, translated for this version of kubelet.
    pub async fn config(&mut self, kubelet: Option<&Version>, now: u64) -> Result<RemoteConfig, LinkError> {
        let answer = &self.ask(json!({ "certs": {}, "includeNodeConfig": true }), now).await?["nodeConfig"];
        let config = answer["nodeupConfig"].as_str().ok_or_else(|| Failure::from("the answer has no node config"))?;
        let secret =
            answer["nodeSecrets"]["dockerconfig"].as_str().and_then(|text| BASE64.decode(text.as_bytes()).ok());
        Ok(nodeup::translate(config, secret.as_deref(), kubelet))
    }

    /// A certificate of each kind, with a fresh private key in PEM. One kind that is refused fails them all.
    pub async fn certificates(&mut self, kinds: &[&str], now: u64) -> Result<Vec<(Issued, String)>, LinkError> {
        let (mut request, mut keys) = (json!({ "includeNodeConfig": false }), Vec::new());
        for kind in kinds {
            let key = KeyPair::generate().map_err(Failure::from)?;
            // kOps takes only this label, and then reads a SubjectPublicKeyInfo of any algorithm.
            request["certs"][kind] = key.public_key_pem().replace("PUBLIC KEY", "RSA PUBLIC KEY").into();
            keys.push(key.serialize_pem());
        }
        let answer = self.ask(request, now).await?;
        let read = |(kind, key): (&&str, String)| {
            let certificate = format!("{}\n", answer["Certs"][kind].as_str().unwrap_or_default().trim());
            let (not_before, not_after) = authority::validity(&certificate)
                .ok_or_else(|| Failure::from(format!("the answer has no usable certificate for {kind}")))?;
            let renew_at = Some(now + not_after.saturating_sub(now) / 3 * 2);
            Ok((Issued { certificate, not_before, not_after, renew_at, token: None }, key))
        };
        kinds.iter().zip(keys).map(read).collect()
    }

    async fn ask(&mut self, mut request: Value, now: u64) -> Result<Value, LinkError> {
        request["apiVersion"] = "bootstrap.kops.k8s.io/v1alpha1".into();
        let body = request.to_string().into_bytes();
        let head = hyper::Request::post("/bootstrap").header(AUTHORIZATION, self.token(&body, now)?);
        let (head, body) = self.link.exchange(head, body, DEADLINE).await?.into_parts();
        let date = head.headers.get(DATE).and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        self.time = date.and_then(|date| date.duration_since(UNIX_EPOCH).ok()).map(|time| time.as_secs());
        if !head.status.is_success() {
            let cause = text::brief(String::from_utf8_lossy(&body).trim(), 200);
            return Err(LinkError::Refused { status: head.status.as_u16(), cause });
        }
        Ok(serde_json::from_slice(&body).map_err(Failure::from)?)
    }

    fn token(&self, body: &[u8], now: u64) -> Result<String, Failure> {
        let claims = json!({
            "instance": self.name,
            "keyID": self.signer.public_key_pem(),
            "requestHash": BASE64.encode(&Sha256::digest(body)),
            "timestamp": now,
            "audience": "kops.k8s.io/node-bootstrap",
        });
        let claims = claims.to_string().into_bytes();
        let envelope =
            json!({ "signature": BASE64.encode(&self.signer.sign(&claims)?), "data": BASE64.encode(&claims) });
        Ok(format!("x-pki-tpm {}", BASE64.encode(envelope.to_string().as_bytes())))
    }
}
