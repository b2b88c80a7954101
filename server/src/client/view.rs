//! What the server knows of its cluster, kept current, and whom each change concerns.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use billet_api::config::HostConfig;
use billet_api::config::host_config::Scope;
use billet_api::enrol::message::{ClusterInfo, Keys};
use billet_api::identity::PublicKey;
use billet_api::input::InputError;
use billet_api::trust::policy::Policy;
use tokio::sync::watch::Sender;
use tokio_rustls::TlsAcceptor;

use super::key::{self, Keyring};
use super::mirror::{Mirror, Source};
use super::notifier::Notifier;
use super::{Cluster, discover};
use crate::crds::fleet;
use crate::crds::objects::{self, ConfigTally, Host, NodeFacts, Report};
use crate::crds::rollout::Rollout;
use crate::crds::ticket::{Kind, Rescuer, Ticket};
use crate::rules::limits;
use crate::rules::names::{KeyIndex, Names, RangeIndex};
use crate::rules::remote_config::{self, Logins};

/// How often the cluster's address, authorities and ranges are read.
const INFO_INTERVAL: Duration = Duration::from_secs(15);
/// How often the calls of a host whose Node is silent are noted, in seconds.
const SILENT_REFRESH: u64 = 45;

/// What the server shows to hosts.
pub struct TlsIdentity {
    pub key: PublicKey,
    pub acceptor: TlsAcceptor,
    /// [`Keys`], as JSON.
    pub successions: Vec<u8>,
}

pub struct View {
    // Where several are locked at once, it is in this order.
    pub hosts: Mirror<Host>,
    keys: Arc<Mutex<KeyIndex>>,
    pub nodes: Mirror<NodeFacts>,
    ranges: Arc<Mutex<RangeIndex>>,
    pub reports: Mirror<Option<Report>>,
    pub configs: Mirror<Result<HostConfig, InputError>>,
    pub tallies: Mirror<Option<ConfigTally>>,
    pub secrets: Mirror<Logins>,
    pub rollouts: Mirror<Result<Arc<Rollout>, String>>,
    pub policies: Mirror<Result<Policy, String>>,
    pub queries: Mirror<Option<Ticket>>,
    pub actions: Mirror<Option<Ticket>>,
    pub rescuers: Sender<Vec<Rescuer>>,
    pub info: Sender<ClusterInfo>,
    pub identity: Sender<Arc<TlsIdentity>>,
    pub news: Notifier,
    /// The names whose Host or Node has changed since the controller last looked.
    pub changed: Sender<BTreeSet<String>>,
    pub leads: AtomicBool,
    /// Whether the API server failed to answer when it was last asked.
    pub outage: Arc<AtomicBool>,
}

fn lock<T>(index: &Mutex<T>) -> MutexGuard<'_, T> {
    index.lock().unwrap_or_else(PoisonError::into_inner)
}

impl TlsIdentity {
    fn of(keyring: &Keyring) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            key: keyring.key().public(),
            acceptor: Arc::new(billet_wire::tls::server(&keyring.key())?).into(),
            successions: serde_json::to_vec(&Keys { successions: keyring.successions.clone() })?,
        }))
    }
}

impl View {
    pub async fn start(cluster: &Cluster) -> Result<Self> {
        let (news, changed) = (Notifier::default(), Sender::<BTreeSet<String>>::default());
        let rescuers = Sender::default();
        let (identity, outage) = (follow_key(cluster, rescuers.clone()).await?, Arc::<AtomicBool>::default());
        let info = follow_info(cluster, news.clone(), outage.clone()).await?;
        let note = {
            let changed = changed.clone();
            move |name: &str| _ = changed.send_if_modified(|names| names.insert(name.into()))
        };

        let (keys, ranges) = (Arc::<Mutex<KeyIndex>>::default(), Arc::<Mutex<RangeIndex>>::default());
        let (notifier, note_host, index, claims) = (news.clone(), note.clone(), keys.clone(), ranges.clone());
        let source = Source { api: cluster.hosts(), kind: "Hosts", only: None, read: objects::host };
        let hosts = Mirror::start(cluster, source, move |name, old, new| {
            lock(&index).change(name, old, new);
            lock(&claims).change_host(name, old, new);
            old.into_iter().chain(new).flatten().for_each(|record| notifier.tell(record.statement.key));
            note_host(name);
        })
        .await?;
        let tell_name = {
            let (hosts, notifier) = (hosts.clone(), news.clone());
            move |name: &str| {
                hosts.lock().get(name).into_iter().flatten().for_each(|host| notifier.tell(host.statement.key))
            }
        };

        let (tell, approved, claims) = (tell_name.clone(), hosts.clone(), ranges.clone());
        let source = Source { api: cluster.nodes(), kind: "Nodes", only: None, read: objects::node };
        let nodes = Mirror::start(cluster, source, move |name, old, new| {
            lock(&claims).change_node(name, old, new);
            // A Node that comes into being changes nothing for a host that has just registered it.
            let has_new_owner = old.is_some_and(|old| Some(old.owner) != new.map(|new| new.owner));
            // If the host calls now, a rollout knows that only its kubelet is down.
            let falls_silent = old.zip(new).is_some_and(|(old, new)| new.silent_since > old.silent_since);
            if has_new_owner || falls_silent {
                tell(name);
            }
            if approved.lock().contains_key(name) {
                note(name);
            }
        })
        .await?;

        let notifier = news.clone();
        let source = Source { api: cluster.reports(), kind: "HostReports", only: None, read: objects::report };
        let reports = Mirror::start(cluster, source, move |_, old, new| {
            if let (Some(Some(old)), Some(Some(new))) = (old, new)
                && old.rejected != new.rejected
            {
                notifier.tell(new.statement.key);
            }
        })
        .await?;

        let (notifier, tell) = (news.clone(), tell_name.clone());
        let read = |object: &_| Rollout::read(object).map(Arc::new);
        let source = Source { api: cluster.rollouts(), kind: "Rollouts", only: None, read };
        let rollouts = Mirror::start(cluster, source, move |_, old, new| match (old, new) {
            (Some(Ok(old)), Some(Ok(new))) if let Some(names) = new.concerns(old) => names.for_each(|name| tell(name)),
            _ => notifier.tell_all(),
        })
        .await?;

        let notifier = news.clone();
        let source =
            Source { api: cluster.host_configs(), kind: "HostConfigs", only: None, read: objects::host_config };
        let configs = Mirror::start(cluster, source, move |_, old, new| {
            for config in old.into_iter().chain(new) {
                match config.as_ref().map(|config| &config.scope) {
                    Ok(Scope::Host(name)) => tell_name(name),
                    _ => notifier.tell_all(),
                }
            }
        })
        .await?;

        let source =
            Source { api: cluster.host_configs(), kind: "HostConfigs", only: None, read: objects::config_tally };
        let tallies = Mirror::start(cluster, source, |_, _, _| {}).await?;

        let notifier = news.clone();
        let source =
            Source { api: cluster.secrets(), kind: "Secrets for hosts", only: None, read: remote_config::logins };
        let secrets = Mirror::start(cluster, source, move |_, _, _| notifier.tell_all()).await?;

        let (notifier, read) = (news.clone(), objects::trust_policy);
        let source = Source { api: cluster.trust_policies(), kind: "TrustPolicies", only: None, read };
        let policies = Mirror::start(cluster, source, move |_, _, new| {
            new.and_then(|new| new.as_ref().err()).inspect(|fault| tracing::warn!("{fault}; requiring attestation"));
            notifier.tell_all();
        })
        .await?;
        let tickets = async |kind: Kind| {
            let source = Source { api: cluster.tickets(kind), kind: kind.name(), only: None, read: Ticket::read };
            Mirror::start(cluster, source, |_, _, _| {}).await
        };
        let (queries, actions, leads) = (tickets(Kind::Query).await?, tickets(Kind::Action).await?, false.into());
        Ok(Self {
            hosts,
            keys,
            nodes,
            ranges,
            reports,
            configs,
            tallies,
            secrets,
            rollouts,
            policies,
            queries,
            actions,
            rescuers,
            info,
            identity,
            news,
            changed,
            leads,
            outage,
        })
    }

    pub fn rollout(&self) -> Option<Arc<Rollout>> {
        self.rollouts.lock().get(fleet::NAME)?.clone().ok()
    }

    pub fn authorities(&self) -> billet_api::trust::Digest {
        self.info.borrow().authorities()
    }

    pub fn ranges(&self) -> MutexGuard<'_, RangeIndex> {
        lock(&self.ranges)
    }

    pub fn with_names<T>(&self, read: impl FnOnce(Names<'_>) -> T) -> T {
        let (hosts, keys) = (self.hosts.lock(), lock(&self.keys));
        read(Names { hosts: &hosts, keys: &keys, nodes: &self.nodes.lock() })
    }

    /// Whether a report that says nothing new is to be written all the same. While a Node is silent, its host's calls
    /// are all that tells a dead kubelet from a machine that is off.
    pub fn is_report_due(&self, key: PublicKey, last_seen: u64, now: u64) -> bool {
        let is_in_doubt = |node: &NodeFacts| {
            node.silent_since.is_some() && !node.is_only_kubelet_down(last_seen, SILENT_REFRESH, now)
        };
        last_seen.abs_diff(now) >= limits::REFRESH
            || self.with_names(|names| {
                names.hosts_of(key).filter_map(|host| names.nodes.get(host.name.as_str())).any(is_in_doubt)
            })
    }

    /// Whether any Host holds this key.
    pub fn knows(&self, key: PublicKey) -> bool {
        self.with_names(|names| names.hosts_of(key).next().is_some())
    }
}

/// If the Secret is lost or damaged, the key in memory goes on serving.
async fn follow_key(cluster: &Cluster, rescuers: Sender<Vec<Rescuer>>) -> Result<Sender<Arc<TlsIdentity>>> {
    let identity = Sender::new(TlsIdentity::of(&key::ensure(cluster).await?)?);
    let (shown, api) = (identity.clone(), key::secrets(cluster));
    let source = Source { api, kind: "the server's key", only: Some(key::NAME), read: Keyring::decode };
    Mirror::start(cluster, source, move |_, _, new| {
        let keyring = new.cloned().unwrap_or_else(|| Err(format!("the Secret {} is gone", key::NAME)));
        keyring.iter().for_each(|keyring| drop(rescuers.send_replace(keyring.rescuers.clone())));
        match keyring.map_err(|cause| anyhow!(cause)).and_then(|keyring| TlsIdentity::of(&keyring)) {
            Ok(identity) if identity.key == shown.borrow().key => {}
            Ok(identity) => {
                tracing::info!("the server's key is now {}", identity.key);
                shown.send_replace(identity);
            }
            Err(error) => tracing::warn!("{error:#}; the last key serves until this process ends"),
        }
    })
    .await?;
    Ok(identity)
}

/// The last reading stands in while the API server is away, or while it writes an authority anew.
async fn follow_info(cluster: &Cluster, news: Notifier, outage: Arc<AtomicBool>) -> Result<Sender<ClusterInfo>> {
    let info = Sender::new(discover::info(cluster).await?);
    let (cluster, known) = (cluster.clone(), info.clone());
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(INFO_INTERVAL).await;
            let fresh = tokio::time::timeout(INFO_INTERVAL, discover::info(&cluster)).await.ok().and_then(Result::ok);
            if outage.swap(fresh.is_none(), Ordering::Relaxed) != fresh.is_none() {
                news.tell_all();
            }
            let Some(mut fresh) = fresh else { continue };
            fresh.client_ca = fresh.client_ca.or_else(|| known.borrow().client_ca.clone());
            fresh.api_server = fresh.api_server.or_else(|| known.borrow().api_server.clone());
            if known.send_replace(fresh.clone()) != fresh {
                news.tell_all();
            }
        }
    });
    Ok(info)
}
