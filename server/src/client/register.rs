//! A ConfigMap that is changed only whole, and only if nobody else has changed it meanwhile.

use std::time::Duration;

use anyhow::{Result, bail};
use billet_api::identity::record::NAMESPACE;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Api, PostParams};

use super::Cluster;
use crate::crds::objects::ByName;

/// The names for which a certificate is still valid. The admission policies read it.
pub const CERTIFIED: &str = "billet-nodes";
/// The keys and pod ranges of Hosts that are about to be written.
pub const RESERVED: &str = "billet-pod-ranges";
const TRIES: u32 = 200;

pub struct Register {
    name: &'static str,
    object: ConfigMap,
}

fn api(cluster: &Cluster) -> Api<ConfigMap> {
    Api::namespaced(cluster.client.clone(), NAMESPACE)
}

impl Register {
    pub async fn read(cluster: &Cluster, name: &'static str) -> Result<Self> {
        let found = api(cluster).get_opt(name).await.map_err(cluster.failed(&format!("read the ConfigMap {name}")))?;
        let mut object = found.unwrap_or_default();
        object.metadata.name = Some(name.into());
        // This ends the tracking of who wrote which entry, which would double the object's size.
        object.metadata.managed_fields = Some(vec![Default::default()]);
        Ok(Self { name, object })
    }

    pub fn entries(&mut self) -> &mut ByName<String> {
        self.object.data.get_or_insert_default()
    }

    pub fn version(&self) -> Option<&str> {
        self.object.metadata.resource_version.as_deref()
    }

    /// Returns false, after a pause, if it has to be read again. `attempt` counts from 0.
    pub async fn write(&mut self, cluster: &Cluster, attempt: u32) -> Result<bool> {
        let written = match self.object.metadata.resource_version {
            Some(_) => api(cluster).replace(self.name, &PostParams::default(), &self.object).await,
            None => api(cluster).create(&PostParams::default(), &self.object).await,
        };
        match written {
            Err(kube::Error::Api(status)) if status.code == 409 && attempt >= TRIES => {
                bail!("the ConfigMap {} keeps changing; try again", self.name)
            }
            Err(kube::Error::Api(status)) if status.code == 409 => {
                let longest = 20 * (1 + attempt.min(25));
                tokio::time::sleep(Duration::from_millis((getrandom::u32()? % longest).into())).await;
                Ok(false)
            }
            result => {
                let written = result.map_err(cluster.failed(&format!("write the ConfigMap {}", self.name)))?;
                self.object.metadata.resource_version = written.metadata.resource_version;
                Ok(true)
            }
        }
    }

    pub async fn change<T>(
        cluster: &Cluster,
        name: &'static str,
        edit: impl Fn(&mut ByName<String>) -> T,
    ) -> Result<T> {
        let mut attempt = 0;
        loop {
            let mut register = Self::read(cluster, name).await?;
            let (before, value) = (register.entries().clone(), edit(register.entries()));
            if *register.entries() == before || register.write(cluster, attempt).await? {
                return Ok(value);
            }
            attempt += 1;
        }
    }
}
