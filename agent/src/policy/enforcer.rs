//! Loads the rules whenever the lists that they are made from have changed.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use billet_sys::files;
use billet_sys::modules::Index;
use billet_sys::nft::Tables;

use super::compile::{self, Cluster};
use super::objects::{ByKey, Labels, Pod, Policy};
use crate::model::attachment::Attachment;
use crate::model::channel::{Input, Output};
use crate::model::ruleset::Ruleset;
use crate::model::status;
use crate::probe::access::ApiAccess;
use crate::probe::watch::MAX_OBJECTS;

pub const COMPONENT: &str = "network policy";

/// Each is `None` until it has been listed. Pods and namespaces are followed only while there is a policy.
#[derive(Clone)]
pub struct Copies {
    pub policies: Input<Option<ByKey<Policy>>>,
    pub namespaces: Input<Option<ByKey<Labels>>>,
    pub pods: Input<Option<ByKey<Pod>>>,
}

pub struct Enforcer<'a> {
    pub api: &'a ApiAccess,
    pub copies: Copies,
    pub ruleset: Ruleset,
}

pub fn is_wanted(api: &ApiAccess) -> bool {
    api.config.get().config.enforces_policies()
}

impl Copies {
    pub fn are_whole(&self) -> bool {
        let has_the_rest = self.namespaces.get().is_some() && self.pods.get().is_some();
        self.policies.get().iter().any(|all| all.is_empty() || has_the_rest)
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.policies.changed() => {}
            () = self.namespaces.changed() => {}
            () = self.pods.changed() => {}
        }
    }

    /// The rules for what is known at this moment, and the limit that has closed all pods, if one has.
    fn compile(&self) -> Result<(Tables, Option<String>)> {
        let (policies, namespaces, pods) = (self.policies.get(), self.namespaces.get(), self.pods.get());
        let policies = Option::as_ref(&policies).context("they have not been listed")?;
        if policies.is_empty() {
            return Ok((Tables::new(), None));
        }
        let lists = Option::as_ref(&namespaces).zip(Option::as_ref(&pods));
        let (namespaces, pods) = lists.context("the pods have not been listed")?;
        see_bridged_packets()?;
        let attachments = &Vec::from_iter(Attachment::all().into_values());
        let compiled = match [policies.len(), namespaces.len(), pods.len()].iter().any(|count| *count >= MAX_OBJECTS) {
            true => Err(format!("the cluster has {MAX_OBJECTS} pods, policies or namespaces, or more")),
            false => compile::compile(&Cluster { policies, namespaces, pods, attachments }),
        };
        Ok(compiled.map_or_else(|limit| (compile::closed(attachments), Some(limit)), |tables| (tables, None)))
    }
}

/// Otherwise what one pod sends to another on this host would pass by the rules.
fn see_bridged_packets() -> Result<()> {
    const SETTINGS: [&str; 2] = ["net/bridge/bridge-nf-call-iptables", "net/bridge/bridge-nf-call-ip6tables"];
    if SETTINGS.iter().any(|name| files::attribute(format!("/proc/sys/{name}")) != "1") {
        Index::open()?.require("br_netfilter")?;
        SETTINGS.iter().try_for_each(|name| files::sysctl(name, "1"))?;
    }
    Ok(())
}

impl Enforcer<'_> {
    pub async fn enforce(&self) -> Result<()> {
        if !is_wanted(self.api) {
            status::note(COMPONENT, "");
            return self.ruleset.load(Tables::new()).await;
        }
        let copies = self.copies.clone();
        match self.ruleset.load_with(move || copies.compile()).await? {
            Some(limit) => status::problem(COMPONENT, format!("all pods on this host are cut off, because {limit}")),
            None if self.copies.pods.get().is_some() => status::fine(COMPONENT, "enforced"),
            None => status::note(COMPONENT, ""),
        }
        Ok(())
    }

    pub async fn follow(&self, obstacle: &Output<Option<String>>) -> Result<Infallible> {
        let (mut copies, mut configs) = (self.copies.clone(), self.api.config.clone());
        loop {
            copies.policies.mark_seen();
            copies.namespaces.mark_seen();
            copies.pods.mark_seen();
            if !configs.latest().config.enforces_policies() || copies.are_whole() {
                let begun = Instant::now();
                match self.enforce().await {
                    // The cluster's first policy has come meanwhile.
                    Err(_) if !copies.are_whole() => {}
                    outcome => outcome.map(|()| obstacle.set(None))?,
                }
                // In a cluster that never rests, this takes at most half of one processor.
                tokio::time::sleep(begun.elapsed().min(Duration::from_secs(5))).await;
            }
            tokio::select! {
                () = copies.changed() => {}
                () = configs.changed() => {}
                () = self.ruleset.due() => {}
            }
        }
    }
}
