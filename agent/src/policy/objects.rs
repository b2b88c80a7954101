//! What is kept of each pod, namespace and policy. A large cluster has many, so each is small and shared.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use crate::probe::network_policy::{Protocol, Requirement, Rule, Selector};
use crate::probe::object::Object;

/// By `NAMESPACE/NAME`, or for namespaces by name.
pub type ByKey<T> = BTreeMap<String, Arc<T>>;

/// `KEY=VALUE`, one to a line. Kubernetes allows neither `=` nor a line break in either.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Labels(Box<str>);

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub uid: Box<str>,
    pub labels: Labels,
    /// None for one that has ended, or that is on its host's network.
    pub ips: Box<[IpAddr]>,
    pub named_ports: Box<[(Box<str>, Protocol, u16)]>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub selector: Selector,
    /// `None` if it does not isolate its pods in this direction.
    pub ingress: Option<Vec<Rule>>,
    pub egress: Option<Vec<Rule>>,
}

impl Labels {
    fn of(object: &Object) -> Self {
        Self(object.metadata.labels.iter().map(|(key, value)| format!("{key}={value}\n")).collect())
    }

    /// Each as `KEY=VALUE`.
    pub fn pairs(&self) -> impl Iterator<Item = &str> {
        self.0.split_terminator('\n')
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.split('\n').find_map(|line| line.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn fit(&self, selector: &Selector) -> bool {
        let is_met = |Requirement { key, operator, values }: &Requirement| {
            let own = self.get(key);
            let is_listed = values.iter().any(|value| Some(&**value) == own);
            match &**operator {
                "In" => is_listed,
                "NotIn" => !is_listed,
                "Exists" => own.is_some(),
                "DoesNotExist" => own.is_none(),
                _ => false,
            }
        };
        selector.match_labels.iter().all(|(key, value)| self.get(key) == Some(value))
            && selector.match_expressions.iter().all(is_met)
    }
}

pub fn namespace(object: &Object) -> Arc<Labels> {
    Labels::of(object).into()
}

pub fn pod(object: &Object) -> Arc<Pod> {
    let (spec, status) = (&object.spec, &object.status);
    let has_own_ips = !spec.host_network && !["Succeeded", "Failed"].contains(&&*status.phase);
    let sidecars = spec.init_containers.iter().filter(|container| container.restart_policy == "Always");
    let ports = spec.containers.iter().chain(sidecars).flat_map(|container| &container.ports);
    let named = ports.filter(|port| !port.name.is_empty());
    Arc::new(Pod {
        uid: object.metadata.running_uid().into(),
        labels: Labels::of(object),
        ips: status.pod_ips.iter().filter(|_| has_own_ips).filter_map(|one| one.ip.parse().ok()).collect(),
        named_ports: named.map(|port| (port.name.as_str().into(), port.protocol, port.container_port)).collect(),
    })
}

/// The API server fills in `policyTypes`.
pub fn policy(object: &Object) -> Arc<Policy> {
    let spec = &object.spec;
    let rules = |kind: &str, rules: &Vec<Rule>| spec.policy_types.iter().any(|own| own == kind).then(|| rules.clone());
    let (ingress, egress) = (rules("Ingress", &spec.ingress), rules("Egress", &spec.egress));
    Arc::new(Policy { selector: spec.pod_selector.clone(), ingress, egress })
}

/// The objects of one namespace.
pub fn within<'a, T>(
    all: &'a BTreeMap<String, T>,
    namespace: &str,
) -> impl Iterator<Item = (&'a String, &'a T)> + use<'a, T> {
    // `0` follows `/`.
    all.range(format!("{namespace}/")..format!("{namespace}0"))
}
