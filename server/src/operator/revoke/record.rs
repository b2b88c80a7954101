//! What a cluster has stopped trusting: revoked hosts, retired server keys and removed rescue keys.
//!
//! A snapshot trusts all that was trusted when it was taken. So this record is kept outside etcd, and is applied
//! after a restore.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use billet_api::identity::Fingerprint;
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use kube::runtime::{WatchStreamExt, watcher};
use serde::{Deserialize, Serialize};

use crate::client::Cluster;
use crate::client::key::{self, Keyring};
use crate::client::kubeconfig::Target;
use crate::client::review::{Review, list_if_defined};
use crate::crds::objects;

/// Keyrings that do not descend from each other arise only when the server's Secret is lost.
const MAX_KEYRINGS: usize = 8;

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocations {
    /// Revoked, replaced or rejected, and not approved since.
    pub hosts: BTreeSet<Fingerprint>,
    /// The latest of each line of descent, in the order in which they were seen.
    keyrings: Vec<Keyring>,
}

fn is_rejected(report: &DynamicObject) -> bool {
    report.data["spec"]["rejected"] == true
}

/// The machines whose HostReports are marked as rejected, whether or not they have ever announced themselves.
pub async fn rejected(cluster: &Cluster) -> Result<BTreeSet<Fingerprint>> {
    let reports = list_if_defined(cluster, cluster.reports(), None, "list HostReports").await?;
    Ok(reports
        .iter()
        .filter(|report| is_rejected(report))
        .filter_map(|report| report.name_any().parse().ok())
        .collect())
}

impl Cluster {
    /// Whether this is the cluster of the authority whose certificate is `pem`.
    pub fn has_authority(&self, pem: &str) -> bool {
        Target { config: self.config.clone(), name: self.name().into(), servers: Vec::new() }.has_authority(pem)
    }
}

impl Revocations {
    /// Adds a record that may be older or newer. Whatever either has stopped trusting stays so.
    pub fn merge(&mut self, other: Self) {
        self.hosts.extend(other.hosts);
        for mut keyring in other.keyrings {
            if let Some(held) = self.keyrings.iter().find(|held| held.has_key_of(&keyring)) {
                keyring.rescuers.retain(|rescuer| held.rescuers.contains(rescuer));
            }
            self.note_keyring(keyring);
        }
    }

    fn note_keyring(&mut self, fresh: Keyring) {
        if self.keyrings.iter().any(|held| held.succeeds(&fresh)) {
            return;
        }
        self.keyrings.retain(|held| !fresh.succeeds(held) && !fresh.has_key_of(held));
        self.keyrings.push(fresh);
        self.keyrings.drain(..self.keyrings.len().saturating_sub(MAX_KEYRINGS));
    }

    fn note_secret(&mut self, secret: &Secret) {
        if let Ok(keyring) = Keyring::decode(secret) {
            self.note_keyring(keyring);
        }
    }

    fn note_report(&mut self, report: &DynamicObject) {
        let Ok(fingerprint) = report.name_any().parse() else { return };
        if is_rejected(report) {
            self.hosts.insert(fingerprint);
        } else {
            self.hosts.remove(&fingerprint);
        }
    }

    /// What a restored cluster must have in place of its `restored` keyring, which is `None` if lost or damaged.
    fn keyring_after(&self, restored: Option<Keyring>) -> Option<Keyring> {
        let Some(mut restored) = restored else { return self.keyrings.last().cloned() };
        if let Some(later) = self.keyrings.iter().rfind(|held| held.succeeds(&restored)) {
            return Some(later.clone());
        }
        if let Some(same) = self.keyrings.iter().find(|held| held.has_key_of(&restored)) {
            restored.rescuers.retain(|rescuer| same.rescuers.contains(rescuer));
        }
        Some(restored)
    }

    /// Catches up with a running cluster. A host that is approved there again is no longer revoked.
    pub async fn refresh(&mut self, cluster: &Cluster) -> Result<()> {
        self.hosts.extend(rejected(cluster).await?);
        let hosts = cluster.hosts().list(&ListParams::default()).await.map_err(cluster.failed("list Hosts"))?;
        for record in hosts.iter().flat_map(objects::host) {
            self.hosts.remove(&record.fingerprint());
        }
        if let Some(secret) = key::fetch(cluster).await? {
            self.note_secret(&secret);
        }
        Ok(())
    }

    /// Follows a cluster until `save` fails. An object that is deleted takes nothing out of the record.
    pub async fn follow(mut self, cluster: &Cluster, save: impl Fn(&Self) -> Result<()>) -> Result<()> {
        let all = watcher::Config::default().page_size(100);
        let only_key = watcher::Config::default().fields(&format!("metadata.name={}", key::NAME));
        let mut reports = std::pin::pin!(watcher(cluster.reports(), all).default_backoff().applied_objects());
        let mut secrets = std::pin::pin!(watcher(key::secrets(cluster), only_key).default_backoff().applied_objects());
        loop {
            let before = self.clone();
            // After an error a watch begins again by itself.
            tokio::select! {
                Some(report) = reports.next() => report.iter().for_each(|report| self.note_report(report)),
                Some(secret) = secrets.next() => secret.iter().for_each(|secret| self.note_secret(secret)),
                else => bail!("the watches have ended"),
            }
            if self != before {
                save(&self)?;
            }
        }
    }

    /// Has a cluster stop trusting all this again. It can be repeated.
    pub async fn apply(&self, cluster: &Cluster, mut tell: impl FnMut(&str)) -> Result<()> {
        let restored = key::fetch(cluster).await?.and_then(|secret| Keyring::decode(&secret).ok());
        if let Some(wanted) = self.keyring_after(restored.clone())
            && restored.as_ref() != Some(&wanted)
        {
            let set = |keyring: &mut Keyring| {
                *keyring = wanted;
                Ok(())
            };
            let keyring = key::change(cluster, true, set).await?;
            tell(&format!("retired server and rescue keys stay retired; the server key is {}", keyring.key().public()));
        }
        let review = Review::read(cluster).await?;
        for entry in review.entries().iter().filter(|entry| entry.has_host) {
            if entry.record.as_ref().is_some_and(|record| self.hosts.contains(&record.fingerprint())) {
                review.remove(&entry.name).await?;
                tell(&format!("{} stays revoked", entry.name));
            }
        }
        for fingerprint in self.hosts.difference(&rejected(cluster).await?) {
            super::reject(cluster, *fingerprint).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::client::rescue::RescueKey;
    use crate::rules::statement;

    fn knowing(keyrings: &[&Keyring]) -> Revocations {
        let mut record = Revocations::default();
        keyrings.iter().for_each(|keyring| record.note_keyring((*keyring).clone()));
        record
    }

    fn rotated(keyring: &Keyring) -> Keyring {
        let mut next = keyring.clone();
        next.rotate().unwrap();
        next
    }

    #[test]
    fn a_restore_ends_with_the_latest_key_that_its_hosts_can_follow_to() {
        let first = Keyring::new().unwrap();
        let mut second = first.clone();
        let spare = second.make_spare().unwrap();
        let third = rotated(&second);
        // What `billet serve` makes when its Secret is gone. No host trusts it until the spare is spent.
        let unrelated = Keyring::new().unwrap();
        let mut recovered = unrelated.clone();
        recovered.recover(&spare).unwrap();
        for (case, (known, restored, expected)) in [
            (&[&third][..], Some(&first), &third),
            (&[&third, &first], Some(&first), &third),
            (&[&first], Some(&third), &third),
            (&[], Some(&first), &first),
            (&[&unrelated], Some(&first), &first),
            (&[&third, &unrelated], Some(&first), &third),
            (&[&recovered], Some(&third), &recovered),
            (&[&recovered], Some(&first), &recovered),
            (&[&first, &third], None, &third),
        ]
        .into_iter()
        .enumerate()
        {
            assert!(knowing(known).keyring_after(restored.cloned()).as_ref() == Some(expected), "case {case}");
        }
    }

    #[test]
    fn a_removed_rescue_key_stays_removed_whichever_record_knows_of_it() {
        let mut both = Keyring::new().unwrap();
        RescueKey::issue(&mut both, "stays", false, Vec::new()).unwrap();
        let one = both.clone();
        RescueKey::issue(&mut both, "left", false, Vec::new()).unwrap();
        for [a, b] in [[&one, &both], [&both, &one]] {
            let mut record = knowing(&[a]);
            record.merge(knowing(&[b]));
            assert_eq!(record.keyring_after(Some(both.clone())).unwrap().rescuers, one.rescuers);
        }
        assert_eq!(knowing(&[&one, &both]).keyring_after(Some(both.clone())).unwrap().rescuers, both.rescuers);
    }

    #[test]
    fn a_host_is_revoked_for_as_long_as_its_report_says_so() {
        let fingerprint = statement(1, "a").fingerprint;
        let mut record = Revocations::default();
        for rejected in [true, false] {
            let report = DynamicObject::new(&fingerprint.label(), &objects::report_resource());
            record.note_report(&report.data(json!({ "spec": { "rejected": rejected } })));
            assert_eq!(record.hosts.contains(&fingerprint), rejected);
        }
    }
}
