//! Keeps each Node in step with its Host.
//!
//! Every patch names the version of the Node that it was worked out for, so two leaders at once do no harm.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::Result;
use billet_api::text;
use kube::Resource;
use kube::api::{Patch, PatchParams};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use tokio::time::{Instant, timeout};

use crate::client::Cluster;
use crate::client::view::View;
use crate::crds::objects;
use crate::rules::node;

/// How long kube-controller-manager is given to allocate a new Node's ranges itself.
const DEFERENCE: Duration = Duration::from_secs(2);
/// Between looks at the names that are put off.
const TICK: Duration = Duration::from_secs(1);
/// The same for those with a fault, which a change to some other Host may have ended.
const FAULT_TICK: Duration = Duration::from_secs(10);

pub struct Controller<'a> {
    cluster: &'a Cluster,
    view: &'a View,
    reporter: Reporter,
}

/// What a leader remembers.
#[derive(Default)]
struct Term {
    /// Since when a Node has been seen without ranges.
    bare_since: HashMap<String, Instant>,
    /// The last fault that was reported of each Host.
    faults: HashMap<String, String>,
    due: HashMap<String, Instant>,
}

impl<'a> Controller<'a> {
    pub fn new(cluster: &'a Cluster, view: &'a View, reporter: Reporter) -> Self {
        Self { cluster, view, reporter }
    }

    /// Never returns.
    pub async fn run(&self) {
        let (mut term, mut changes) = (Term::default(), self.view.changed.subscribe());
        let mut names: BTreeSet<String> = self.view.hosts.lock().keys().cloned().collect();
        loop {
            changes.mark_unchanged();
            self.view.changed.send_if_modified(|changed| {
                names.append(changed);
                false
            });
            names.extend(term.due.extract_if(|_, due| *due <= Instant::now()).map(|(name, _)| name));
            for name in std::mem::take(&mut names) {
                if let Err(error) = self.reconcile(&name, &mut term).await {
                    self.warn(&name, "NodeNotUpdated", Some(format!("{error:#}")), &mut term).await;
                }
            }
            let _ = timeout(TICK, changes.changed()).await;
        }
    }

    async fn reconcile(&self, name: &str, term: &mut Term) -> Result<()> {
        let (services, bare_since) = (self.view.info.borrow().service_cidrs.clone(), term.bare_since.remove(name));
        let Some((host, node, range_fault)) = self.view.with_names(|names| {
            let host = names.hosts.get(name)?.as_ref().ok()?;
            let node = names.nodes.get(name).filter(|_| !names.foreign_node(&host.name, host.fingerprint()));
            let fault = names.check_ranges(host, |name, ranges| self.view.ranges().check(name, ranges, &services));
            Some((host.clone(), node.cloned(), fault.err()))
        }) else {
            term.faults.remove(name);
            return Ok(());
        };
        if let Some(node) = node {
            let mut give_ranges = node.pod_cidrs.is_empty() && !host.pod_cidrs.is_empty() && range_fault.is_none();
            let since = bare_since.unwrap_or_else(Instant::now);
            if give_ranges {
                term.bare_since.insert(name.into(), since);
                term.due.insert(name.into(), since + DEFERENCE);
                give_ranges = since.elapsed() >= DEFERENCE;
            }
            if let Some(patch) = node::patch(&host, &node, give_ranges) {
                match self.cluster.nodes().patch(name, &PatchParams::default(), &Patch::Merge(patch)).await {
                    // The watch brings the news, and with it another look.
                    Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => return Ok(()),
                    result => drop(result.map_err(self.cluster.failed(&format!("update the Node {name}")))?),
                }
                let (reason, note) = match give_ranges {
                    true => ("PodRangesSet", format!("gave the Node {}", text::list(&host.pod_cidrs))),
                    false => ("NodeUpdated", "gave the Node the Host's labels and taints".into()),
                };
                self.publish(name, EventType::Normal, reason, note).await;
            }
        }
        match range_fault {
            Some(cause) => self.warn(name, "PodRangesRefused", Some(cause), term).await,
            None => self.warn(name, "TaintsRefused", host.taints().err(), term).await,
        }
        Ok(())
    }

    /// Reports a fault once, and comes back to it.
    async fn warn(&self, name: &str, reason: &str, fault: Option<String>, term: &mut Term) {
        let Some(fault) = fault else { return drop(term.faults.remove(name)) };
        term.due.insert(name.into(), Instant::now() + FAULT_TICK);
        if term.faults.insert(name.into(), fault.clone()).as_ref() != Some(&fault) {
            self.publish(name, EventType::Warning, reason, fault).await;
        }
    }

    /// An event on the Host, and a line in the log.
    async fn publish(&self, name: &str, type_: EventType, reason: &str, note: String) {
        let note = text::brief(&note, 240);
        tracing::info!("{name}: {note}");
        let event =
            Event { type_, reason: reason.into(), note: Some(note), action: "Reconcile".into(), secondary: None };
        let publish = async {
            let host = self.cluster.hosts().get(name).await?;
            // A recorder that is kept holds its events for minutes, and goes through them all for each new one.
            let recorder = Recorder::new(self.cluster.client.clone(), self.reporter.clone());
            recorder.publish(&event, &host.object_ref(&objects::host_resource())).await
        };
        if let Err(error) = publish.await {
            tracing::warn!("cannot write an event for {name}: {error}");
        }
    }
}
