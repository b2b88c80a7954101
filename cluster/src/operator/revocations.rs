//! Carries revoked hosts and retired keys over a restore: from the running cluster, its hosts and the secrets' folder.

use anyhow::Result;
use billet_api::text;
use billet_server::client::Cluster;
use billet_server::now;
use billet_server::operator::revoke::Revocations;

use super::{Operator, Session, bootstrap, origin, rewrite};
use crate::file::Listed;
use crate::protocol::{ControlPlaneRequest, MemberStatus};
use crate::revocations::Saved;

impl Saved {
    async fn catch_up(&mut self, cluster: &Cluster) -> Result<()> {
        if self.is_pending {
            // The cluster may be as a snapshot had it, so its approvals undo no revocation.
            let mut live = Revocations::default();
            live.refresh(cluster).await?;
            self.revocations.merge(live);
        } else {
            self.revocations.refresh(cluster).await?;
            self.read_at = Some(now());
        }
        Ok(())
    }
}

impl Operator {
    /// Brings the folder's record up to date, for a restore after every control-plane host is lost.
    pub async fn save_revocations(&self) -> Result<()> {
        let cluster = self.cluster().await?;
        // Another copy of the secrets may have begun it.
        origin::mark_founded(&self.folder)?;
        let mut saved = Saved::load(&self.folder)?;
        saved.catch_up(&cluster).await?;
        saved.save(&self.folder)
    }
}

impl Session<'_> {
    /// All that is known, and words for how recent that is. `live` is the cluster, if it answers.
    pub(super) async fn gather(
        &self,
        hosts: &[(&Listed, MemberStatus)],
        live: Option<&Cluster>,
    ) -> Result<(Saved, String)> {
        let mut saved = Saved::load(&self.operator.folder)?;
        saved.is_pending |= hosts.iter().any(|(_, status)| status.is_held);
        let mut witnesses = Vec::new();
        for (remote, (host, _)) in self.remotes.iter().zip(hosts).filter(|(_, (_, status))| status.revision > 0) {
            if let Some(copy) = remote.ask::<Option<Revocations>>(&ControlPlaneRequest::Revocations).await? {
                saved.revocations.merge(copy);
                witnesses.push(&host.name);
            }
        }
        let is_read = match live {
            Some(cluster) => saved.catch_up(cluster).await.is_ok() && !saved.is_pending,
            None => false,
        };
        let kept = "revoked hosts and retired keys stay so";
        let known = if is_read {
            kept.into()
        } else if !witnesses.is_empty() {
            format!("{kept}, as {} last saw them", text::list(witnesses))
        } else if let Some(time) = saved.read_at {
            format!("{kept} up to {}, but nothing is known of later ones: revoke those again", text::timestamp(time))
        } else {
            "no record of later revocations is left: revoke those hosts and keys again".into()
        };
        Ok((saved, known))
    }

    /// Applies a pending record, and only then lets `billet serve` start.
    pub(super) async fn apply_revocations(&self) -> Result<()> {
        let mut saved = Saved::load(&self.operator.folder)?;
        if !saved.is_pending {
            return Ok(());
        }
        // The plan has asked about these.
        for remote in &self.remotes {
            saved.revocations.hosts.remove(&remote.record.fingerprint());
        }
        let apply = async || {
            let cluster = self.operator.cluster().await?;
            bootstrap::define(&cluster).await?;
            // The snapshot may be from before a rotation.
            rewrite::forget_authorities(&cluster).await?;
            rewrite::rewrite_secrets(&cluster, false).await?;
            saved.revocations.apply(&cluster, |line| self.tell(line)).await
        };
        self.until("the API server to take the revocations", apply).await?;
        for (remote, _) in self.remotes.iter().zip(self.status().await?).filter(|(_, (_, status))| status.is_held) {
            remote.send(&ControlPlaneRequest::Release).await?;
        }
        saved.is_pending = false;
        saved.save(&self.operator.folder)
    }
}
