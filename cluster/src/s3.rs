//! An S3-compatible store. Every call blocks.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use billet_api::config::Certificates;
use billet_api::text;
use rusty_s3::{Bucket, Credentials, S3Action, UrlStyle};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use ureq::http::Response;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

/// For one transfer, and so for the signature of its request.
const DEADLINE: Duration = Duration::from_secs(7200);
/// What S3 takes in one request.
const MAX_OBJECT: u64 = 5_000_000_000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Place {
    endpoint: String,
    pub bucket: String,
    region: Option<String>,
    #[serde(default)]
    prefix: String,
    /// The operator's file of the authorities that vouch for it, in place of the public ones.
    #[serde(skip_serializing)]
    pub ca: Option<PathBuf>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Login {
    access_key_id: String,
    secret_access_key: String,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Store {
    pub place: Place,
    pub login: Login,
    pub authorities: Option<Certificates>,
}

impl Place {
    pub fn bucket(&self) -> Result<Bucket> {
        let endpoint = format!("{}/", self.endpoint.trim_end_matches('/')).parse()?;
        let region = self.region.clone().unwrap_or("us-east-1".into());
        Ok(Bucket::new(endpoint, UrlStyle::Path, self.bucket.clone(), region)?)
    }

    fn key(&self, name: &str) -> String {
        let prefix = self.prefix.trim_matches('/');
        if prefix.is_empty() { name.into() } else { format!("{prefix}/{name}") }
    }
}

fn hash(mut source: impl Read) -> Result<[u8; 32]> {
    let (mut hash, mut piece) = (Sha256::new(), vec![0; 1 << 16]);
    while let length @ 1.. = source.read(&mut piece)? {
        hash.update(&piece[..length]);
    }
    Ok(hash.finalize().into())
}

/// A refusal may quote the signed request, so only its code is passed on.
fn accepted(response: Response<Body>) -> Result<Body> {
    let (head, mut body) = response.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let said = body.with_config().limit(1 << 16).read_to_string().unwrap_or_default();
    let code = said.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map_or("", |(code, _)| code);
    bail!("it answers {} {}", head.status, text::brief(code, 80))
}

impl Store {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, and what is sent is encrypted already")]
    fn agent(&self) -> Agent {
        let own = |all: &Certificates| all.der().iter().map(|der| Certificate::from_der(der).to_owned()).collect();
        let roots = self.authorities.as_ref().map(|all| RootCerts::Specific(Arc::new(own(all))));
        let tls = TlsConfig::builder()
            .root_certs(roots.unwrap_or(RootCerts::PlatformVerifier))
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder().tls_config(tls.build()).http_status_as_error(false).max_redirects(0);
        config.timeout_connect(Some(Duration::from_secs(30))).timeout_global(Some(DEADLINE)).build().into()
    }

    fn credentials(&self) -> Credentials {
        Credentials::new(self.login.access_key_id.trim(), self.login.secret_access_key.trim())
    }

    /// Sends a file, and reads it back.
    pub fn upload(&self, path: &Path, name: &str) -> Result<()> {
        let (bucket, credentials, key) = (self.place.bucket()?, self.credentials(), self.place.key(name));
        let attempt = || {
            let mut file = File::open(path)?;
            ensure!(file.metadata()?.len() <= MAX_OBJECT, "it is larger than the limit of 5 GB");
            let url = bucket.put_object(Some(&credentials), &key).sign(DEADLINE);
            accepted(self.agent().put(url.as_str()).send(&file)?)?;
            let url = bucket.get_object(Some(&credentials), &key).sign(DEADLINE);
            let stored = hash(accepted(self.agent().get(url.as_str()).call()?)?.into_reader().take(MAX_OBJECT + 1))?;
            file.rewind()?;
            ensure!(stored == hash(file)?, "it gives back other bytes than were sent");
            Ok(())
        };
        attempt().with_context(|| format!("cannot store {key} at {}", bucket.base_url()))
    }

    pub fn delete(&self, name: &str) -> Result<()> {
        let (bucket, credentials, key) = (self.place.bucket()?, self.credentials(), self.place.key(name));
        let url = bucket.delete_object(Some(&credentials), &key).sign(DEADLINE);
        accepted(self.agent().delete(url.as_str()).call()?).map(drop)
    }
}
