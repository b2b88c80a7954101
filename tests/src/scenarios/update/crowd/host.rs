//! A simulated host with a power switch, an agent that does as it is told, and a kubelet that keeps its Node Ready.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use billet_api::enrol::message::{Announce, ConfigReport};
use billet_api::release::update::{EtcdHealth, Failure, Progress, Report, Wanted, Work};
use billet_api::text;
use serde_json::{Value, json};
use tokio::sync::watch::Receiver;
use tokio::time::sleep;

use super::witness::{CONTROL_PLANE, Witness};
use crate::support::Simulated;

/// It fails its trial on every host.
pub const BAD: &str = "2.0.0";

pub struct Member {
    pub host: Simulated,
    pub number: u16,
    /// What is on its disk.
    pub report: Report,
    /// Whether its first trial of a good release fails too.
    pub is_fragile: bool,
    /// That of the release on trial.
    pub retry: u64,
    pub random: fastrand::Rng,
    pub witness: Arc<Witness>,
}

enum Next {
    Tell,
    Wait,
    Restart,
}

async fn kubelet(name: &str, witness: &Witness) -> Result<Infallible> {
    let mut api = witness.connect().await?;
    for beat in 0_u32.. {
        let now = text::timestamp(UNIX_EPOCH.elapsed()?.as_secs());
        let lease = json!({ "spec": { "renewTime": now.replace('Z', ".000000Z") } });
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{name}");
        api.patch(&path, lease.to_string().into()).await?;
        if beat % 12 == 0 {
            let ready = json!({ "type": "Ready", "status": "True", "lastHeartbeatTime": now });
            let status: Value = json!({ "status": { "conditions": [ready] } });
            api.patch(&format!("/api/v1/nodes/{name}/status"), status.to_string().into()).await?;
        }
        sleep(Duration::from_secs(10)).await;
    }
    unreachable!("no scenario lasts so long")
}

impl Member {
    pub async fn live(mut self, mut power: Receiver<bool>) {
        let (name, witness) = (self.host.statement.name.to_string(), self.witness.clone());
        loop {
            self.pause(3..12).await;
            if power.wait_for(|is_on| *is_on).await.is_err() {
                return;
            }
            witness.note_up(&name, true);
            let kubelet = async {
                loop {
                    let _ = kubelet(&name, &witness).await;
                    sleep(Duration::from_secs(1)).await;
                }
            };
            let agent = async {
                while self.call(&name).await.is_err() {
                    self.pause(1..8).await;
                }
            };
            tokio::select! {
                _ = power.wait_for(|is_on| !is_on) => {}
                () = agent => {}
                () = kubelet => {}
            }
            witness.note_up(&name, false);
        }
    }

    async fn pause(&mut self, seconds: std::ops::Range<u64>) {
        sleep(Duration::from_millis(self.random.u64(seconds.start * 1000..seconds.end * 1000))).await;
    }

    /// Succeeds when the machine is to restart.
    async fn call(&mut self, name: &str) -> Result<()> {
        let (mut client, mut down) = (self.host.connect_as(self.number).await?, self.witness.members_down());
        loop {
            let unhealthy = Vec::from_iter(down.borrow_and_update().keys().cloned());
            self.report.etcd = name.starts_with(CONTROL_PLANE).then_some(EtcdHealth { members: 3, unhealthy });
            let announce = Announce { update: Some(self.report.clone()), ..self.host.statement.signed.clone().into() };
            let wanted = client.announce_with(&announce).await?.update;
            client.config(&ConfigReport { checks_services: true, ..ConfigReport::default() }).await?;
            match self.work(name, wanted).await? {
                Next::Tell => self.pause(1..3).await,
                Next::Restart => return Ok(()),
                Next::Wait => tokio::select! {
                    news = client.wait() => drop(news?),
                    _ = down.changed(), if self.report.etcd.is_some() => client = self.host.connect_as(self.number).await?,
                },
            }
        }
    }

    async fn work(&mut self, name: &str, wanted: Option<Wanted>) -> Result<Next> {
        let report = &mut self.report;
        if report.trial.take().is_some() {
            let release = report.running.release.clone();
            if release.to_string() != BAD && !std::mem::take(&mut self.is_fragile) {
                self.witness.note_kept(name, &release.to_string());
                return Ok(Next::Tell);
            }
            report.running.release = report.previous.take().unwrap_or(release.clone());
            report.failed = vec![Failure { release, retry: self.retry, cause: "it is ill".into() }];
            self.witness.note_kept(name, &report.running.release.to_string());
            return Ok(Next::Restart);
        }
        let is_due = |wanted: &Wanted| {
            wanted.release != report.running.release
                && Failure::find(&report.failed, &wanted.release, wanted.retry).is_none()
        };
        let Some(wanted) = wanted.filter(is_due) else { return Ok(Next::Wait) };
        let progress = match report.progress(wanted.rollout) {
            None => Progress::Fetching { percent: 0 },
            Some(Progress::Staged) if wanted.restart => {
                self.witness.note_restart(name).await?;
                report.previous = Some(std::mem::replace(&mut report.running.release, wanted.release));
                (report.trial, report.work, self.retry) = (Some("its pods".into()), None, wanted.retry);
                return Ok(Next::Restart);
            }
            Some(Progress::Staged) => return Ok(Next::Wait),
            Some(_) => Progress::Staged,
        };
        report.work = Some(Work { rollout: wanted.rollout, progress });
        Ok(Next::Tell)
    }
}
