//! The server's key. It lives in a Secret, so that every replica has the same one.

use anyhow::{Context, Result};
use billet_api::identity::{SecretKey, Seed};
use billet_api::record::NAMESPACE;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, ObjectMeta, PostParams};

use crate::Cluster;

const NAME: &str = "billet-server-key";
/// The name of the entry is the format's version.
const ENTRY: &str = "seed-v1";

fn secrets(cluster: &Cluster) -> Api<Secret> {
    Api::namespaced(cluster.client.clone(), NAMESPACE)
}

pub async fn read(cluster: &Cluster) -> Result<Option<SecretKey>> {
    let secret = secrets(cluster).get_opt(NAME).await.map_err(cluster.failed("read the server's key"))?;
    secret.as_ref().map(decode).transpose()
}

/// Makes the key if there is none. A damaged one is never replaced: every host has it pinned.
pub async fn ensure(cluster: &Cluster) -> Result<SecretKey> {
    if let Some(key) = read(cluster).await? {
        return Ok(key);
    }
    let mut seed = Seed::default();
    getrandom::fill(&mut seed)?;
    let secret = Secret {
        metadata: ObjectMeta { name: Some(NAME.into()), ..ObjectMeta::default() },
        data: Some([(ENTRY.into(), ByteString(seed.into()))].into()),
        ..Secret::default()
    };
    match secrets(cluster).create(&PostParams::default(), &secret).await {
        Err(kube::Error::Api(status)) if status.code == 409 => read(cluster).await?.context("the key was deleted"),
        result => decode(&result.map_err(cluster.failed("store the server's key"))?),
    }
}

fn decode(secret: &Secret) -> Result<SecretKey> {
    let seed = secret.data.as_ref().and_then(|data| Seed::try_from(&data.get(ENTRY)?.0[..]).ok());
    let seed =
        seed.with_context(|| format!("Secret {NAMESPACE}/{NAME}: {ENTRY} is not 32 bytes; restore it from a backup"))?;
    Ok(SecretKey::for_server(&seed))
}
