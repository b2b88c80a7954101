//! Observes the host for a config's trial.

use std::collections::BTreeMap;

use billet_api::config::Config;
use billet_api::net::node_ip;
use billet_init::services;
use billet_sys::uptime;

use super::trial::{Api, Baseline, Observation, Service, Start};
use crate::model::channel::Input;
use crate::model::kube::{self, Applied, KubeStatus, Kubelet, NodeFacts, Nodes};
use crate::model::link::{LinkStatus, Standing};
use crate::model::network::View;
use crate::model::volumes::Volumes;
use crate::probe::access::ApiAccess;
use crate::probe::contact::{NoContact, contact};
use crate::probe::liveness::{self, CONTAINERD};

pub struct Observer {
    pub api: ApiAccess,
    pub link: Input<LinkStatus>,
    pub kube: Input<KubeStatus>,
    pub nodes: Input<Option<Nodes>>,
    pub network: Input<View>,
    pub volumes: Input<Volumes>,
}

fn is_written(name: &str, applied: Option<&Applied>) -> bool {
    applied.is_some_and(|applied| name == CONTAINERD || applied.kubelet == Kubelet::Declared)
}

impl Observer {
    pub(super) fn own_node(&self) -> Option<NodeFacts> {
        kube::own_node(&self.nodes.get(), &self.api.config.get()).cloned()
    }

    /// What has been written for the effective `config`, if anything.
    fn applied(&self, config: &Config) -> Option<Applied> {
        self.kube.get().applied.clone().filter(|applied| applied.config == *config)
    }

    pub(super) fn baseline(&self, good: &Config) -> Baseline {
        let applied = self.applied(good);
        let mut specs = services::declared();
        specs.retain(|name, _| is_written(name, applied.as_ref()));
        Baseline { specs, is_ready: self.own_node().is_some_and(|own| own.unready.is_none()) }
    }

    pub(super) async fn observe(&self, config: &Config) -> Observation {
        // This can take long, so it comes before what must be fresh.
        let api = self.ask_api().await;
        let applied = self.applied(config);
        let mut specs = services::declared();
        let states = services::states();
        let mut services = BTreeMap::new();
        for name in liveness::SERVICES.into_iter().filter(|name| is_written(name, applied.as_ref())) {
            let Some(spec) = specs.remove(name) else { continue };
            let state = states.iter().find(|state| state.name == name).cloned().unwrap_or_default();
            let health = liveness::check(&state, config).await;
            services.insert(name, Service { spec, state, health });
        }
        Observation {
            uptime: uptime().as_secs(),
            kubelet: self.start(applied.as_ref()),
            services,
            has_node_ips: applied.is_some_and(|applied| {
                let choice = node_ip::choose(config, &self.network.get().network, &applied.ips);
                choice.patience().is_some() && choice.ips() == applied.ips
            }),
            api,
            runs_api_server: self.api.config.get().control_plane().is_some(),
        }
    }

    fn start(&self, applied: Option<&Applied>) -> Start {
        let link = self.link.get();
        // The standing changes only after the round that brings a claim's config.
        let is_free = link.standing == Standing::Free && link.last_approval.is_none();
        match applied.map(|applied| applied.kubelet) {
            Some(Kubelet::Declared) => Start::Done,
            Some(Kubelet::Absent) => Start::Unwanted,
            Some(Kubelet::Held) if is_free => Start::Unwanted,
            Some(Kubelet::Held) => Start::Held,
            None if !self.volumes.get().has_data() => Start::Held,
            Some(Kubelet::Starting) | None => match &self.kube.get().obstacle {
                None => Start::Pending("the services have not been started".into()),
                Some(cause) => Start::Pending(format!("the services have not been started: {cause}")),
            },
        }
    }

    async fn ask_api(&self) -> Api {
        // kube-proxy does not begin to serve before its Node has addresses.
        if self.own_node().is_some_and(|own| own.uninitialized && own.ips.is_empty()) {
            return Api::Down("no cloud controller has given the Node its addresses".into());
        }
        match contact(&self.api, &self.link).await {
            Ok(contact) => Api::Up(contact.unready),
            Err(outage @ NoContact::Outage) => Api::Down(outage.to_string()),
            Err(other) => Api::Silent(other.to_string()),
        }
    }
}
