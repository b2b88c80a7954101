//! Reads the sources of one host's config from the cluster.

use anyhow::Result;
use billet_api::config::Layer;
use billet_api::enrol::message::ConfigReport;
use billet_api::identity::record::Record;
use billet_api::input::InputError;
use kube::ResourceExt;
use kube::api::ListParams;

use super::Cluster;
use crate::crds::objects::{self, ByName, host_config};
use crate::rules::remote_config::select;

/// The sources of a host's config, as far as the cluster knows them.
pub struct Sources {
    /// What the host last said of its own, if it has.
    pub report: Option<ConfigReport>,
    pub layers: Vec<Layer>,
    pub secrets: Vec<String>,
    pub faults: Vec<InputError>,
}

pub async fn sources(cluster: &Cluster, host: &Record) -> Result<Sources> {
    let all = cluster.host_configs().list(&ListParams::default()).await.map_err(cluster.failed("list HostConfigs"))?;
    let configs: ByName<_> = all.iter().map(|object| (object.name_any(), host_config(object))).collect();
    let report =
        cluster.reports().get_opt(&host.fingerprint().label()).await.map_err(cluster.failed("read the HostReport"))?;
    let chosen = select(&configs, host);
    Ok(Sources {
        report: report.as_ref().and_then(objects::report).and_then(|report| report.config),
        layers: chosen.iter().map(|config| config.layer()).collect(),
        secrets: chosen.iter().flat_map(|config| &config.secrets).map(ToString::to_string).collect(),
        faults: configs.values().filter_map(|config| config.clone().err()).collect(),
    })
}
