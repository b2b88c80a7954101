//! `billet cluster rotate`. The secrets' file says which stage is under way, and each can be repeated.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use billet_api::config::Certificates;
use billet_api::text;
use billet_server::client::review::Review;
use billet_server::client::{Cluster, discover, key};

use super::plan::Change;
use super::rewrite::{forget_authorities, rewrite_secrets};
use super::secrets::Stage;
use super::{Session, origin};
use crate::membership::Step;
use crate::protocol::{ControlPlaneConfig, ControlPlaneRequest, Health, MemberReport};

/// Fails until the cluster names these authorities, and every running host has taken them.
async fn check_followed(cluster: &Cluster, config: &ControlPlaneConfig) -> Result<()> {
    let info = discover::info(cluster).await?;
    ensure!(info.ca == config.published().parse().ok(), "the controller manager has not published the authority");
    let trusted = config.trusted().cluster.parse::<Certificates>().ok();
    let has_all = Certificates::join(&[trusted.as_ref()], &[info.client_ca.as_ref()]).is_none();
    ensure!(has_all, "the API servers have not listed the authorities of clients");
    let review = Review::read(cluster).await?;
    let lagging = text::brief(&text::list(review.lagging(info.authorities())), 400);
    ensure!(lagging.is_empty(), "these run, but have not followed; see `billet doctor`: {lagging}");
    Ok(())
}

impl Session<'_> {
    async fn check_healthy(&self) -> Result<()> {
        for remote in &self.remotes {
            let report: MemberReport = remote.ask(&ControlPlaneRequest::Report).await?;
            let name = &remote.record.name;
            ensure!(report.health == Health::Healthy, "etcd is not healthy on {name}; see `billet cluster status`");
        }
        Ok(())
    }

    /// Nothing is sent before the new secrets are on the disk.
    async fn begin_rotation(&self) -> Result<()> {
        ensure!(origin::is_founded(&self.operator.folder), "there is no cluster yet; run `billet cluster init`");
        let hosts = self.inspect().await?;
        if let Some((host, _)) = hosts.iter().find(|(_, status)| status.revision < 2) {
            bail!("{} needs a later release of Billet for a rotation; update it first", host.name);
        }
        self.check_healthy().await?;
        // A member that the file leaves out would be cut off, and still count against the majority.
        let (step, ..) = self.next_step(&hosts).await?;
        ensure!(step == Step::Done, "etcd has other members than are listed; run `billet cluster init`");
        self.agree(vec![Change::Rotate])?;
        // The server must be able to note which hosts have followed.
        super::bootstrap::define(&self.operator.cluster().await?).await?;
        self.operator.secrets.advanced()?.save(&self.operator.folder)?;
        self.tell(&format!("{} has new secrets, and its copies are out of date", self.operator.folder.display()));
        Ok(())
    }

    /// Carries out one stage, and notes the next among the secrets, which must then be read again. Returns whether
    /// the rotation is over. Pods get `grace` to read their new tokens.
    pub async fn rotate(&self, grace: Duration) -> Result<bool> {
        let Some(rotation) = &self.operator.secrets.rotation else {
            return self.begin_rotation().await.map(|()| false);
        };
        self.tell(match rotation.stage {
            Stage::Trust => "stage 1 of 4: the servers come to trust the new keys too",
            Stage::Sign => "stage 2 of 4: the servers sign and encrypt with the new keys",
            Stage::Publish => "stage 3 of 4: hosts and pods get new credentials",
            Stage::Retire => "stage 4 of 4: the old keys are retired",
        });
        let hosts = self.inspect().await?;
        self.configure_in_turn(&hosts).await?;
        if rotation.stage == Stage::Retire {
            self.until("the old authority to be forgotten", async || {
                forget_authorities(&self.operator.cluster().await?).await
            })
            .await?;
        }
        let config = self.operator.host_config(hosts[0].0, self.remotes[0].record, hosts[0].1.revision)?;
        self.until("the hosts to follow", async || check_followed(&self.operator.cluster().await?, &config).await)
            .await?;
        match rotation.stage {
            Stage::Trust | Stage::Sign => {}
            Stage::Publish => {
                let rewrite = async || rewrite_secrets(&self.operator.cluster().await?, true).await;
                for name in self.until("every Secret to be encrypted anew", rewrite).await? {
                    self.tell(&format!("the Secret {name} has a new token; whoever uses it must read it again"));
                }
                self.tell(&format!("giving pods {} s to read their new tokens", grace.as_secs()));
                tokio::time::sleep(grace).await;
            }
            Stage::Retire => self.end_rotation(rotation.server_seed.0).await?,
        }
        self.operator.secrets.advanced()?.save(&self.operator.folder)?;
        Ok(rotation.stage == Stage::Retire)
    }

    /// Every control-plane host has had the server's key, in etcd. Only now can none that has left read the next.
    async fn end_rotation(&self, server_seed: billet_api::identity::Seed) -> Result<()> {
        let rotate = |keyring: &mut key::Keyring| {
            keyring.rotate_to(server_seed);
            Ok(())
        };
        self.until("the server's key to change", async || {
            key::change(&self.operator.cluster().await?, false, rotate).await
        })
        .await?;
        self.until("the revocations to be saved", async || self.operator.save_revocations().await).await?;
        let scrub = async || {
            self.check_healthy().await?;
            for remote in &self.remotes {
                if remote.ask(&ControlPlaneRequest::Scrub).await? {
                    return Ok(());
                }
            }
            bail!("no member leads")
        };
        self.until("etcd to drop the Secrets as they were", scrub).await
    }
}
