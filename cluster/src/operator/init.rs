//! `billet cluster init`: takes the hosts from whatever state they are in to that of the cluster file.

use std::cell::RefCell;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use billet_api::identity::record::Record;
use billet_api::input::InputError;
use billet_api::name::HostName;
use billet_api::stored::VERSION;
use billet_api::text;
use billet_api::version::Version;
use billet_server::client::Cluster;
use billet_server::now;
use billet_server::operator::revoke::Revocations;

use super::bootstrap::{self, Bootstrap};
use super::plan::{self, Change};
use super::remote::Remote;
use super::{Operator, objects, origin};
use crate::file::{Component, Listed};
use crate::membership::{self, Step};
use crate::protocol::{ControlPlaneRequest, EtcdBootstrap, Member, MemberStatus, digest};
use crate::revocations::Saved;

/// Needs no binding, which a new cluster lacks.
pub(super) const MASTERS: &str = "system:masters";
const PACE: Duration = Duration::from_secs(3);
/// A clock that is further from the operator's is set to it, in seconds.
const CLOCK_TOLERANCE: u64 = 60;

/// A host that is slow to answer is busy starting, and asking it again at once would slow that.
async fn rest(asked: Instant) {
    tokio::time::sleep((2 * asked.elapsed()).clamp(PACE, 5 * PACE)).await;
}

fn dismissals(leaving: &[(Record, IpAddr)]) -> Vec<Change> {
    leaving.iter().map(|(record, address)| Change::Dismiss(record.name.clone(), *address)).collect()
}

/// One command's work on the control-plane hosts.
pub struct Session<'a> {
    pub(super) operator: &'a Operator,
    records: &'a [Record],
    /// In the order of the cluster file.
    pub(super) remotes: Vec<Remote<'a>>,
    /// How long any one thing is waited for.
    patience: Duration,
    report: &'a dyn Fn(&str),
    last: RefCell<String>,
    /// Fails unless the changes are agreed to.
    confirm: &'a dyn Fn(&[Change]) -> Result<()>,
    agreed: RefCell<Vec<Change>>,
}

impl<'a> Session<'a> {
    /// Checks the verified `records` against the cluster file. It touches no host.
    pub fn new(
        operator: &'a Operator,
        records: &'a [Record],
        patience: Duration,
        report: &'a dyn Fn(&str),
        confirm: &'a dyn Fn(&[Change]) -> Result<()>,
    ) -> Result<Self> {
        if let Some(record) = records.iter().find(|record| !record.pod_cidrs.is_empty()) {
            bail!("Host {}: spec.podCIDRs: leave this out; the cluster gives each Node its ranges", record.name);
        }
        let remote = |(index, Listed { name, address }): (usize, &Listed)| {
            let (field, folder) = (format!("control_plane[{index}].name"), operator.file.hosts());
            let cause = format!("no reviewed Host in {} is named {name}; see `billet host approve`", folder.display());
            let record = records.iter().find(|record| record.name == *name);
            let record = record.ok_or_else(|| InputError::new(&operator.origin, &field, cause))?;
            Ok(Remote { record, address: *address, keys: operator.secrets.operator_keys() })
        };
        let remotes = operator.file.control_plane.iter().enumerate().map(remote).collect::<Result<_>>()?;
        Ok(Self {
            operator,
            records,
            remotes,
            patience,
            report,
            last: RefCell::default(),
            confirm,
            agreed: RefCell::default(),
        })
    }

    /// Unless it has just been said.
    pub(super) fn tell(&self, line: &str) {
        if self.last.replace(line.into()) != line {
            (self.report)(line);
        }
    }

    /// Asks about those that have not been agreed to yet.
    pub(super) fn agree(&self, mut changes: Vec<Change>) -> Result<()> {
        changes.retain(|change| !self.agreed.borrow().contains(change));
        if !changes.is_empty() {
            (self.confirm)(&changes)?;
        }
        self.agreed.borrow_mut().extend(changes);
        Ok(())
    }

    /// Tries until the step succeeds. Its last error is what a person is told at the deadline.
    pub(super) async fn until<T>(&self, what: &str, mut step: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let begun = Instant::now();
        loop {
            let asked = Instant::now();
            let attempt = tokio::time::timeout(self.patience, step()).await;
            match attempt.unwrap_or_else(|_| Err(anyhow!("there was no answer"))) {
                Ok(value) => return Ok(value),
                Err(error) if begun.elapsed() > self.patience => return Err(error.context(self.late(what))),
                Err(_) => self.tell(&format!("waiting for {what}")),
            }
            rest(asked).await;
        }
    }

    fn late(&self, what: &str) -> String {
        format!("waited {} s for {what}; running this again goes on from here", self.patience.as_secs())
    }

    pub(super) async fn status(&self) -> Result<Vec<(&'a Listed, MemberStatus)>> {
        let mut all = Vec::new();
        for (host, remote) in self.operator.file.control_plane.iter().zip(&self.remotes) {
            all.push((host, remote.ask(&ControlPlaneRequest::Status).await?));
        }
        Ok(all)
    }

    /// Asks every host how it stands, and refuses what cannot work. It changes nothing.
    pub(super) async fn inspect(&self) -> Result<Vec<(&'a Listed, MemberStatus)>> {
        let hosts =
            self.status().await.context("nothing was changed; a host that is gone must leave the cluster file")?;
        let (settings, origin) = (self.operator.settings(), &self.operator.origin);
        for (index, (host @ Listed { name, address }, status)) in hosts.iter().enumerate() {
            self.operator.host_config(host, self.remotes[index].record, status.revision)?;
            if !status.addresses.contains(address) {
                let cause = format!("{address} leads to {name}, but its own are {}", text::list(&status.addresses));
                bail!(InputError::new(origin, &format!("control_plane[{index}].address"), cause));
            }
            if let Some((_, held)) = status.config.as_ref().filter(|_| status.has_bootstrap) {
                for (field, old, new) in [
                    ("pod_cidrs", text::list(&held.pod_cidrs), text::list(&settings.pod_cidrs)),
                    ("service_cidrs", text::list(&held.service_cidrs), text::list(&settings.service_cidrs)),
                    ("domain", held.domain.clone(), settings.domain.clone()),
                ] {
                    let cause = format!("the cluster runs with {old}, and that cannot be changed");
                    ensure!(old == new, InputError::new(origin, field, cause));
                }
            }
        }
        let minor = |status: &MemberStatus| status.kubernetes.parse::<Version>().ok().map(|version| version.minor());
        let seated: Vec<_> =
            hosts.iter().filter(|(_, status)| status.has_bootstrap).map(|(_, status)| minor(status)).collect();
        for (host, status) in &hosts {
            let fits =
                if seated.is_empty() { minor(status) == minor(&hosts[0].1) } else { seated.contains(&minor(status)) };
            let (name, version) = (&host.name, text::plain(&status.kubernetes));
            ensure!(fits, "{name} has Kubernetes {version}; a new control-plane host needs the others' minor version");
        }
        Ok(hosts)
    }

    async fn set_clock(&self, remote: &Remote<'_>, status: &MemberStatus) -> Result<()> {
        if status.time.abs_diff(now()) <= CLOCK_TOLERANCE {
            return Ok(());
        }
        self.tell(&format!("{}: setting its clock, which says {}", remote.record.name, text::timestamp(status.time)));
        remote.send(&ControlPlaneRequest::Clock(now())).await
    }

    /// Gives the host the right time and its config, unless it has them.
    pub(super) async fn config(&self, index: usize) -> Result<()> {
        let remote = &self.remotes[index];
        let (name, status) = (&remote.record.name, remote.ask::<MemberStatus>(&ControlPlaneRequest::Status).await?);
        let listed = &self.operator.file.control_plane[index];
        let config = self.operator.host_config(listed, remote.record, status.revision)?;
        self.set_clock(remote, &status).await?;
        if status.config.is_some_and(|(held, _)| held == digest(&config)) {
            return Ok(());
        }
        self.tell(&format!("{name} has proved its key, and gets the cluster's secrets and settings"));
        remote.send(&ControlPlaneRequest::Configure(config.into())).await
    }

    /// The cluster, if it answers.
    pub(super) async fn live(&self, hosts: &[(&Listed, MemberStatus)]) -> Option<Cluster> {
        if hosts.iter().all(|(_, status)| status.etcd.is_none()) {
            return None;
        }
        self.operator.cluster().await.ok()
    }

    pub(super) fn readmissions(&self, saved: &Saved) -> Vec<Change> {
        let revoked = self.remotes.iter().filter(|one| saved.revocations.hosts.contains(&one.record.fingerprint()));
        revoked.map(|remote| Change::Readmit(remote.record.name.clone())).collect()
    }

    fn listed(&self) -> Vec<&HostName> {
        self.remotes.iter().map(|remote| &remote.record.name).collect()
    }

    /// Has all agreed to that can be foreseen, before any host is changed. What shows only later is asked about then.
    async fn plan(&self, hosts: &[(&'a Listed, MemberStatus)]) -> Result<()> {
        let folder = &self.operator.folder;
        let (step, mut changes, _) = self.next_step(hosts).await?;
        if let Step::Refuse(cause) = step {
            bail!(cause);
        }
        let live = self.live(hosts).await;
        let (mut saved, _) = self.gather(hosts, live.as_ref()).await?;
        changes.extend(self.readmissions(&saved));
        // Pending revocations may yet take some of these Hosts away.
        if let Some(cluster) = &live
            && !saved.is_pending
            && let Ok(leaving) = bootstrap::leaving(cluster, &self.listed()).await
        {
            changes.extend(dismissals(&leaving));
        }
        self.agree(changes)?;
        if step == Step::Found {
            origin::mark_unused(folder, true)?;
            // What an earlier cluster with these secrets had stopped trusting is not trusted again.
            saved.is_pending = saved.revocations != Revocations::default();
        }
        saved.save(folder)
    }

    pub async fn init(&self) -> Result<()> {
        let hosts = self.inspect().await?;
        self.plan(&hosts).await?;
        for (index, (_, status)) in hosts.iter().enumerate() {
            match status.etcd {
                // No host could report its servers ready, and it may take a new quota on all to end that.
                Some(_) if status.is_full => self.config(index).await?,
                // A member whose clock is behind would refuse a newcomer's certificates.
                Some(_) => self.set_clock(&self.remotes[index], status).await?,
                None => self.config(index).await?,
            }
        }
        // Each host that joins starts a `billet serve`, which must not find what a snapshot has brought back.
        if hosts.iter().any(|(_, status)| status.has_bootstrap) {
            self.apply_revocations().await?;
        }
        self.bootstrap_all().await?;
        self.configure_in_turn(&hosts).await?;
        self.apply_revocations().await?;
        self.apply_objects().await?;
        self.until("the floating address", async || self.operator.reach_floating().await).await?;
        self.until_it_runs(0, &["billet"]).await?;
        self.until("the revocations to be saved", async || self.operator.save_revocations().await).await
    }

    /// New settings restart a host's servers. So they go to one at a time, and stop at the first that they break.
    pub(super) async fn configure_in_turn(&self, hosts: &[(&Listed, MemberStatus)]) -> Result<()> {
        for index in 0..hosts.len() {
            self.config(index).await?;
            self.until_it_runs(index, &Component::ALL.map(Component::name)).await?;
        }
        Ok(())
    }

    async fn bootstrap_all(&self) -> Result<()> {
        let (mut last, mut since, mut newest) = (Step::Done, Instant::now(), None);
        loop {
            let asked = Instant::now();
            let next = match async { self.next_step(&self.status().await?).await }.await {
                Ok((Step::Refuse(cause), ..)) => bail!(cause),
                Ok((step, changes, voter)) => {
                    self.agree(changes)?;
                    Ok((step, voter))
                }
                Err(error) => Err(error),
            };
            match (&next, newest) {
                (Ok((Step::Found, _)), _) => newest = Some(0),
                (Ok((Step::Join(index, _), _)), _) => newest = Some(*index),
                // Servers that are starting give up if etcd stalls, as it may while its members change.
                (Ok((Step::Add(_), _)), Some(index)) => {
                    self.until_it_runs(index, &Component::ALL.map(Component::name)).await?;
                    newest = None;
                    continue;
                }
                _ => {}
            }
            let (step, fault) = match next {
                Ok((Step::Done, _)) => return Ok(()),
                Ok((step, voter)) => (step.clone(), self.take(step, voter).await.err()),
                Err(error) => (last.clone(), Some(error)),
            };
            if step != last {
                (last, since) = (step, Instant::now());
            } else if since.elapsed() > self.patience {
                let late = self.late("etcd; if most of its members are lost, see `billet cluster restore`");
                return Err(fault.unwrap_or_else(|| anyhow!(self.last.take())).context(late));
            }
            rest(asked).await;
        }
    }

    /// Also returns what must be agreed to first, and the host that has answered for etcd's majority.
    pub(super) async fn next_step(
        &self,
        hosts: &[(&Listed, MemberStatus)],
    ) -> Result<(Step, Vec<Change>, &Remote<'a>)> {
        let folder = &self.operator.folder;
        for (remote, _) in self.remotes.iter().zip(hosts).filter(|(_, (_, status))| status.etcd.is_some()) {
            origin::mark_founded(folder)?;
            if let Ok(members) = remote.ask::<Vec<Member>>(&ControlPlaneRequest::Members).await {
                return Ok((membership::next(hosts, Some(&members), true), plan::of_members(hosts, &members), remote));
            }
        }
        let step = membership::next(hosts, None, origin::is_founded(folder));
        let is_known = hosts.iter().any(|(_, status)| status.config.is_some());
        let is_doubtful = step == Step::Found && !origin::is_unused(folder, is_known);
        Ok((step, Vec::from_iter(is_doubtful.then_some(Change::Found)), &self.remotes[0]))
    }

    async fn take(&self, step: Step, asked: &Remote<'_>) -> Result<()> {
        let about = |index: usize, news: &str| {
            self.tell(&format!("{} {news}", self.remotes[index].record.name));
            &self.remotes[index]
        };
        match step {
            Step::Found => {
                let first = about(0, "begins a new etcd cluster");
                first
                    .send(&ControlPlaneRequest::StartEtcd(EtcdBootstrap::founding(&first.record.name, first.address)?))
                    .await
            }
            Step::Remove(ids) => {
                let mut result = Ok(());
                for id in ids {
                    result = asked.send(&ControlPlaneRequest::Remove(id)).await;
                    if result.is_ok() {
                        self.tell(&format!("the etcd member {id:x} is removed: no host in the file has its data"));
                        break;
                    }
                }
                result
            }
            Step::StopEtcd(index) => {
                about(index, "sets aside the data of a former member").send(&ControlPlaneRequest::StopEtcd).await
            }
            Step::Move(id, index) => {
                asked.send(&ControlPlaneRequest::Move(id, about(index, "has a new address").address)).await
            }
            Step::Add(index) => {
                // It may have been away during a rotation.
                self.config(index).await?;
                let new = about(index, "joins etcd as a learner");
                asked.send(&ControlPlaneRequest::AddLearner(new.record.name.clone(), new.address)).await
            }
            Step::Join(index, peers) => {
                about(index, "is starting etcd")
                    .send(&ControlPlaneRequest::StartEtcd(EtcdBootstrap { version: VERSION, peers, token: None }))
                    .await
            }
            Step::Promote(id, index) => {
                about(index, "gets its vote in etcd, once it has caught up");
                asked.send(&ControlPlaneRequest::Promote(id)).await
            }
            Step::Wait(what) => {
                self.tell(&format!("waiting for {what}"));
                Ok(())
            }
            Step::Refuse(_) | Step::Done => Ok(()),
        }
    }

    async fn until_it_runs(&self, index: usize, pods: &[&str]) -> Result<()> {
        let (remote, name) = (&self.remotes[index], &self.remotes[index].record.name);
        let check = async || {
            let cluster = self.operator.cluster().await?;
            bootstrap::check_pods(
                &cluster,
                name,
                pods,
                &remote.ask::<MemberStatus>(&ControlPlaneRequest::Status).await?.stamp,
            )
            .await
        };
        self.until(&format!("{} on {name}", text::list(pods)), check).await
    }

    async fn apply_objects(&self) -> Result<()> {
        let address =
            |record: &Record| self.remotes.iter().find(|one| one.record.name == record.name).map(|one| one.address);
        let wanted = Bootstrap {
            seed: self.operator.secrets.server_seed.0,
            hosts: self.records.iter().map(|record| (record, address(record))).collect(),
            is_dedicated: self.operator.file.is_dedicated(),
            objects: objects::all(self.operator),
        };
        let apply = async || bootstrap::apply(&self.operator.cluster().await?, &wanted, |line| self.tell(line)).await;
        self.until("the API server to take Billet's objects", apply).await?;
        let list = async || bootstrap::leaving(&self.operator.cluster().await?, &self.listed()).await;
        let leaving = self.until("the API server to list the Hosts", list).await?;
        self.agree(dismissals(&leaving))?;
        for (record, address) in leaving {
            let (name, remote) =
                (&record.name, Remote { record: &record, address, keys: self.operator.secrets.operator_keys() });
            self.tell(&match remote.ask::<Option<bool>>(&ControlPlaneRequest::Dismiss).await {
                Ok(Some(true)) => {
                    format!("{name} has deleted the cluster's secrets and its etcd data, and is now a worker")
                }
                Ok(_) => format!(
                    "{name} is now a worker, but its release leaves the cluster's deleted secrets readable on its \
                     disk; `billet host retire {name}` erases that"
                ),
                Err(error) => format!(
                    "{name} has left the control plane, but still holds the cluster's secrets ({error:#}); \
                     erase its disk, and run `billet host revoke {name}`"
                ),
            });
            let demote = async || bootstrap::demote(&self.operator.cluster().await?, record.clone()).await;
            self.until(&format!("the Host {name} to lose its role"), demote).await?;
        }
        Ok(())
    }
}
