//! Enforces NetworkPolicies for the pods on the built-in network.
//!
//! The rules are in the kernel, and are replaced only from whole lists. So they hold through an outage and a restart.

mod bridge;
mod compile;
mod enforcer;
mod gate;
mod objects;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use billet_sys::nft::Tables;

use self::enforcer::{COMPONENT, Copies, Enforcer, is_wanted};
use self::objects::{ByKey, Policy};
use crate::model::channel::{Input, Output};
use crate::model::kube::KubeStatus;
use crate::model::ruleset::Ruleset;
use crate::model::status;
use crate::probe::access::{Access, ApiAccess};
use crate::probe::watch::Watch;

/// The first obstacle.
pub const UNLISTED: &str = "waiting for the cluster's NetworkPolicies";
const TABLE: &str = "billet-policy";
/// An outage that is shorter is not worth a line.
const TOLERANCE: Duration = Duration::from_secs(60);

pub struct Policies {
    pub api: ApiAccess,
    pub kube: Input<KubeStatus>,
    /// Why no pod can be given the built-in network yet, if that is so.
    pub obstacle: Output<Option<String>>,
}

fn source(api: &ApiAccess, path: &str) -> Option<(Access, String)> {
    Some((api.as_proxy().filter(|_| is_wanted(api))?, format!("{path}?")))
}

/// Another network plugin brings its own enforcement.
pub async fn run(component: &Policies) -> Result<Infallible> {
    loop {
        component.kube.wait_for(|kube| !kube.has_other_plugin).await;
        tokio::select! {
            failed = enforce(component) => return failed,
            _ = component.kube.wait_for(|kube| kube.has_other_plugin) => {}
        }
        component.obstacle.set(Some(UNLISTED.into()));
        Ruleset::new(TABLE).load(Tables::new()).await?;
        status::note(COMPONENT, "");
    }
}

async fn enforce(component: &Policies) -> Result<Infallible> {
    let (policies, namespaces, pods) = (Output::default(), Output::default(), Output::default());
    let copies = Copies { policies: policies.input(), namespaces: namespaces.input(), pods: pods.input() };
    let api = &component.api;
    let enforcer = Enforcer { api, copies, ruleset: Ruleset::new(TABLE) };
    let outage = |failure: Option<(String, Duration)>| {
        let Some((cause, length)) = failure else { return status::clear("policy lists") };
        let remedy = if cause.contains("forbidden") { "; run `billet install` again" } else { "" };
        let message = format!("cannot follow NetworkPolicies at {cause}{remedy}");
        if policies.get().is_none() {
            component.obstacle.set(Some(message.clone()));
        }
        if length > TOLERANCE {
            status::problem("policy lists", format!("{message}; the rules stay as they are"));
        }
    };
    let of_policies = Watch {
        api,
        source: |api| source(api, "/apis/networking.k8s.io/v1/networkpolicies"),
        digest: objects::policy,
        copy: &policies,
        outage: &outage,
    };
    let of_namespaces = Watch {
        api,
        source: |api| source(api, "/api/v1/namespaces"),
        digest: objects::namespace,
        copy: &namespaces,
        outage: &outage,
    };
    let of_pods =
        Watch { api, source: |api| source(api, "/api/v1/pods"), digest: objects::pod, copy: &pods, outage: &outage };
    let of_the_rest = async {
        let (input, has_any) = (policies.input(), |all: &Option<ByKey<Policy>>| all.iter().any(|all| !all.is_empty()));
        loop {
            input.wait_for(has_any).await;
            tokio::select! {
                never = of_namespaces.run() => break never,
                never = of_pods.run() => break never,
                _ = input.wait_for(|all| !has_any(all)) => {}
            }
            namespaces.set(None);
            pods.set(None);
        }
    };
    // What was listed before the host stopped following says nothing of now.
    let forget = async {
        loop {
            api.config.wait_for(|effective| !effective.config.enforces_policies()).await;
            policies.set(None);
            api.config.wait_for(|effective| effective.config.enforces_policies()).await;
        }
    };
    tokio::select! {
        never = of_policies.run() => Ok(never),
        never = of_the_rest => Ok(never),
        never = forget => never,
        failed = gate::serve(&enforcer) => failed,
        failed = enforcer.follow(&component.obstacle) => failed,
    }
}
