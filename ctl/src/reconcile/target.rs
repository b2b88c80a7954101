//! Works out which release a Fleet means, from the folder of releases.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use billet_api::config::{Endpoint, Mirror};
use billet_api::identity::SecretKey;
use billet_api::input::MAX_FILE;
use billet_api::ops::Via;
use billet_api::release::signed::{self, Channel, KEYS_FILE, Keys, Manifest};
use billet_api::version::Variant;
use billet_server::crds::rollout::RolloutSpec;
use billet_server::rules::rollout::request;
use billet_wire::{Client, web};

pub enum Source {
    Folder(PathBuf),
    Web(Mirror),
    Servers(Vec<Via>),
}

/// The same servers, at the addresses that the kubeconfig gives for them, if it does.
pub fn rerouted(known: Vec<Via>, addresses: &[Endpoint]) -> Vec<Via> {
    let at_each = |Via { key, .. }: &Via| {
        Vec::from_iter(addresses.iter().map(|server| Via { server: server.clone(), key: *key }))
    };
    if addresses.is_empty() { known } else { known.iter().flat_map(at_each).collect() }
}

impl Source {
    async fn read(&self, path: &str) -> Result<Vec<u8>> {
        match self {
            Self::Folder(folder) => Ok(crate::io::read(&folder.join(path))?.1),
            Self::Web(url) => billet_image::inputs::fetch_start(
                &format!("{}/{path}", url.to_string().trim_end_matches('/')),
                MAX_FILE + 1,
            ),
            Self::Servers(servers) => {
                let (mut seed, mut failure) = ([0; 32], anyhow!("no host has called `billet serve` yet"));
                getrandom::fill(&mut seed)?;
                for Via { server, key } in servers {
                    let fetch = async {
                        let mut client = Client::connect(server, &SecretKey::for_operator(&seed), &[*key]).await?;
                        client.file(path, web::WHOLE).await?.take(MAX_FILE + 1).await
                    };
                    match fetch.await {
                        Ok(bytes) => return Ok(bytes),
                        Err(error) => failure = anyhow!("{server}: {error}"),
                    }
                }
                Err(failure.context(format!("cannot read {path}, and neither spec.url nor --releases is given")))
            }
        }
    }
}

/// Sets the spec's target, and notes the channel's serial number. Whether hosts trust the keys is for the plan.
pub async fn resolve(spec: &mut RolloutSpec, source: &Source, mut variants: BTreeSet<Variant>) -> Result<Option<Keys>> {
    if spec.fleet.release.is_none() && spec.fleet.channel.is_none() {
        spec.target = None;
        return Ok(None);
    }
    let (keys, mut release) = (Keys::parse(&source.read(KEYS_FILE).await?)?, spec.fleet.release.clone());
    if let Some(path) = spec.fleet.channel.as_ref().map(signed::channel_path) {
        let channel: Channel = signed::open(&path, &source.read(&path).await?, &[keys.signer])?;
        release = Some(request::follow_channel(spec, &path, channel)?);
    }
    let release = release.context("there is no release")?;
    if variants.is_empty() {
        variants.insert(Variant::default());
    }
    // Each image that a host runs must be there. They have the same versions, if they have Kubernetes at all.
    let mut images = Vec::new();
    for variant in variants {
        let (path, kind) =
            (signed::release_path(&release, variant), if variant.control_plane { "control-plane" } else { "worker's" });
        let missing = || format!("is there a {kind} image of {release} for {}?", variant.architecture);
        let bytes = source.read(&path).await.with_context(missing)?;
        images.push(signed::open::<Manifest>(&path, &bytes, &[keys.signer])?.versions);
    }
    spec.target = images.into_iter().min_by_key(|versions| versions.without_kubernetes);
    Ok(Some(keys))
}
