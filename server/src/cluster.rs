//! A connection to a cluster, found as kubectl finds it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use billet_api::config::host_config;
use billet_api::pod_ranges::POOL_KIND;
use billet_api::record::{self, NAMESPACE};
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use kube::config::{AuthInfo, KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

/// The namespace of the Secrets that hosts may be given. The server can read no others but its own key.
pub(crate) const SECRETS: &str = "billet-secrets";

#[derive(Clone)]
pub struct Cluster {
    pub(crate) client: Client,
    pub(crate) config: Config,
}

impl Cluster {
    /// Uses `kubeconfig`, else KUBECONFIG, else `~/.kube/config`, else the ServiceAccount of the pod that this runs in.
    pub async fn connect(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<Self> {
        Self::by(load(kubeconfig)?, context).await
    }

    /// Whether [`Self::connect`] has anything to go by.
    pub fn is_set(kubeconfig: Option<&Path>) -> bool {
        !matches!(load(kubeconfig), Ok(None)) || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
    }

    /// By the text of a kubeconfig, once the API server is ready. It has `patience` to say so.
    pub async fn when_ready(kubeconfig: &str, patience: Duration) -> Result<Self> {
        let cluster = Self::by(Some(Kubeconfig::from_yaml(kubeconfig)?), None).await?;
        let ask = cluster.client.request_text(hyper::Request::get("/readyz").body(Vec::new())?);
        match tokio::time::timeout(patience, ask).await {
            Ok(Ok(_)) => Ok(cluster),
            Ok(Err(kube::Error::Api(status))) if status.code != 401 => {
                bail!("{} is not ready", cluster.config.cluster_url)
            }
            Ok(Err(error)) => Err(cluster.failed("reach the API server")(error)),
            Err(_) => bail!("{} does not answer", cluster.config.cluster_url),
        }
    }

    async fn by(file: Option<Kubeconfig>, context: Option<&str>) -> Result<Self> {
        // This fails only if a provider is already installed, which is as good.
        let _ = billet_wire::tls::provider().install_default();
        let options = KubeConfigOptions { context: context.map(String::from), ..KubeConfigOptions::default() };
        let mut config = match file {
            Some(file) => Config::from_custom_kubeconfig(file, &options).await.context("the kubeconfig is unusable")?,
            None if context.is_none() && std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() => Config::incluster()?,
            None => bail!("no cluster is set: give --kubeconfig, set KUBECONFIG or create ~/.kube/config"),
        };
        config.connect_timeout = Some(Duration::from_secs(10));
        // Longer than a watch lasts without a word.
        config.read_timeout = Some(Duration::from_secs(300));
        Ok(Self { client: Client::try_from(config.clone())?, config })
    }

    /// The same cluster, as whoever has this bearer token and with none of the present credentials.
    pub(crate) fn as_bearer(&self, token: &str) -> Result<Self> {
        let auth_info = AuthInfo { token: Some(token.to_owned().into()), ..AuthInfo::default() };
        let mut config = self.config.clone();
        config.auth_info = auth_info;
        Ok(Self { client: Client::try_from(config.clone())?, config })
    }

    /// A client that passes on a 429. The usual one asks again for minutes.
    pub(crate) fn without_retries(&self) -> Result<Client> {
        let mut config = self.config.clone();
        config.default_retry = false;
        Ok(Client::try_from(config)?)
    }

    pub(crate) fn hosts(&self) -> Api<DynamicObject> {
        self.custom(&host_resource())
    }

    pub(crate) fn reports(&self) -> Api<DynamicObject> {
        self.custom(&report_resource())
    }

    pub(crate) fn host_configs(&self) -> Api<DynamicObject> {
        self.custom(&ApiResource::from_gvk(&GroupVersionKind::gvk("billet.dev", "v1", host_config::KIND)))
    }

    pub(crate) fn pod_pools(&self) -> Api<DynamicObject> {
        self.custom(&ApiResource::from_gvk(&GroupVersionKind::gvk("billet.dev", "v1", POOL_KIND)))
    }

    pub(crate) fn fleets(&self) -> Api<DynamicObject> {
        self.custom(&ApiResource::from_gvk(&GroupVersionKind::gvk("billet.dev", "v1", "Fleet")))
    }

    pub(crate) fn rollouts(&self) -> Api<DynamicObject> {
        self.custom(&ApiResource::from_gvk(&GroupVersionKind::gvk("billet.dev", "v1", "Rollout")))
    }

    pub(crate) fn trust_policies(&self) -> Api<DynamicObject> {
        self.custom(&ApiResource::from_gvk(&GroupVersionKind::gvk("billet.dev", "v1", billet_api::trust::policy::KIND)))
    }

    pub(crate) fn secrets(&self) -> Api<Secret> {
        Api::namespaced(self.client.clone(), SECRETS)
    }

    pub(crate) fn nodes(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }

    pub(crate) fn custom(&self, resource: &ApiResource) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), NAMESPACE, resource)
    }

    /// Words a failed request for an operator. `what` completes "cannot ...".
    pub(crate) fn failed(&self, what: &str) -> impl Fn(kube::Error) -> anyhow::Error {
        move |error| match error {
            kube::Error::Api(status) if status.code == 404 => {
                anyhow!("cannot {what}: not found; has `billet install` been run on this cluster?")
            }
            kube::Error::Api(status) => anyhow!("cannot {what}: {}", status.message),
            error => {
                let cause = anyhow::Error::from(error).root_cause().to_string();
                anyhow!("cannot {what} at {}: {cause}", self.config.cluster_url)
            }
        }
    }
}

fn load(explicit: Option<&Path>) -> Result<Option<Kubeconfig>> {
    let read = |path: &Path| Kubeconfig::read_from(path).map_err(|error| anyhow!("{}: {error}", path.display()));
    if let Some(path) = explicit {
        return read(path).map(Some);
    }
    let paths: Vec<_> = match std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => std::env::split_paths(&list).collect(),
        None => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    // As for kubectl, files that do not exist are passed over, and the first to set a value wins.
    paths.iter().filter(|path| path.exists()).try_fold(None, |merged: Option<Kubeconfig>, path| {
        Ok(Some(match merged {
            Some(merged) => merged.merge(read(path)?)?,
            None => read(path)?,
        }))
    })
}

pub(crate) fn host_resource() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("kops.k8s.io", "v1alpha2", record::KIND))
}

pub(crate) fn report_resource() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("billet.dev", "v1", "HostReport"))
}
