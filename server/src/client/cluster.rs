//! A connection to a cluster.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use billet_api::config::{Endpoint, host_config};
use billet_api::identity::record::NAMESPACE;
use billet_api::net::pod_ranges::POOL_KIND;
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use kube::config::AuthInfo;
use kube::{Client, Config};

use super::kubeconfig::{self, Target};
use crate::crds::objects::{SECRETS, host_resource, report_resource};
use crate::crds::ticket::Kind;

#[derive(Clone)]
pub struct Cluster {
    pub(crate) client: Client,
    pub(crate) config: Config,
    name: String,
    /// Where the kubeconfig says that `billet serve` is.
    pub servers: Vec<Endpoint>,
}

impl Cluster {
    /// Runs the kubeconfig's credential plugin, if it has one, and sends nothing yet.
    pub fn connect(target: Target) -> Result<Self> {
        let Target { mut config, name, servers } = target;
        config.connect_timeout = Some(Duration::from_secs(10));
        // Longer than a watch lasts without a word.
        config.read_timeout = Some(Duration::from_secs(300));
        Ok(Self { client: kubeconfig::client(config.clone())?, config, name, servers })
    }

    /// For a caller that reads kinds of its own.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Its context and its address, for a prompt.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// By the text of a kubeconfig, once the API server is ready. It has `patience` to say so.
    pub async fn when_ready(kubeconfig: &str, patience: Duration) -> Result<Self> {
        let cluster = Self::connect(Target::from_text(kubeconfig)?)?;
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

    /// The same cluster, as whoever has this bearer token and with none of the present credentials.
    pub(crate) fn as_bearer(&self, token: &str) -> Result<Self> {
        let auth_info = AuthInfo { token: Some(token.to_owned().into()), ..AuthInfo::default() };
        let mut config = self.config.clone();
        config.auth_info = auth_info;
        Ok(Self { client: kubeconfig::client(config.clone())?, config, ..self.clone() })
    }

    /// A client that passes on a 429. The usual one asks again for minutes.
    pub(crate) fn without_retries(&self) -> Result<Client> {
        let mut config = self.config.clone();
        config.default_retry = false;
        kubeconfig::client(config)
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

    pub(crate) fn tickets(&self, kind: Kind) -> Api<DynamicObject> {
        self.custom(&kind.resource())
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
    pub fn failed(&self, what: &str) -> impl Fn(kube::Error) -> anyhow::Error {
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
