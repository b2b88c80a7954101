//! `billet cluster snapshot` and `restore`.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::plan::{self, Change};
use super::remote::Remote;
use super::{Session, origin};
use crate::protocol::{ControlPlaneRequest, MAX_SNAPSHOT, Member, RESTORE, SNAPSHOT};
use crate::{files, snapshot};

const TRANSFER: Duration = Duration::from_secs(7200);

async fn fetch(remote: &Remote<'_>, path: &Path) -> Result<u64> {
    let mut draft = files::draft(path)?;
    let (mut answer, _connection) = remote.transfer(SNAPSHOT, Vec::new().into(), TRANSFER).await?;
    while let piece @ [_, ..] = &answer.take(snapshot::PIECE).await?[..] {
        ensure!(answer.position <= MAX_SNAPSHOT, "the snapshot is larger than {} GiB", MAX_SNAPSHOT >> 30);
        draft.write_all(piece)?;
    }
    snapshot::verify(draft.file())?;
    draft.create(files::SECRET).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(answer.position)
}

impl Session<'_> {
    /// From a host that is with the majority. If there is none, from any whose etcd runs.
    pub async fn snapshot(&self, path: &Path) -> Result<()> {
        ensure!(!path.exists(), "{} is there already", path.display());
        let (mut doubtful, mut faults) = (Vec::new(), Vec::new());
        let mut attempt = async |remote: &Remote<'_>, remark: &str| match fetch(remote, path).await {
            Ok(size) => {
                let (name, size) = (&remote.record.name, size as f64 / 1e6);
                self.tell(&format!("{size:.1} MB  {}, from {name}{remark}", path.display()));
                true
            }
            Err(error) => {
                faults.push(format!("{error:#}"));
                false
            }
        };
        for remote in &self.remotes {
            if remote.ask::<Vec<Member>>(&ControlPlaneRequest::Members).await.is_err() {
                doubtful.push(remote);
            } else if attempt(remote, "").await {
                return Ok(());
            }
        }
        for remote in doubtful {
            if attempt(remote, ", which has no majority and may lack the last changes").await {
                return Ok(());
            }
        }
        Err(anyhow!(faults.join("; ")))
    }

    /// Begins a new etcd cluster from a snapshot on the first host, and has the others join it. The plan is put when
    /// all has been checked, and before any host is changed.
    pub async fn restore(&self, path: &Path) -> Result<()> {
        let file = File::open(path).with_context(|| path.display().to_string())?;
        snapshot::verify(&file).with_context(|| path.display().to_string())?;
        let hosts = self.inspect().await?;
        let (saved, known) = self.gather(&hosts, self.live(&hosts).await.as_ref()).await?;
        let mut changes = vec![Change::Restore(path.display().to_string(), known)];
        // A cluster file that is out of date would leave members behind.
        let (_, of_members, _) = self.next_step(&hosts).await?;
        changes.extend(of_members.into_iter().filter(|change| matches!(change, Change::Remove(..))));
        changes.extend(hosts.iter().filter_map(plan::setting_aside));
        changes.extend(self.readmissions(&saved));
        self.agree(changes)?;

        let first = &self.remotes[0];
        self.config(0).await?;
        self.tell(&format!("sending the snapshot to {}", first.record.name));
        first.transfer(RESTORE, snapshot::stream(file), TRANSFER).await?;
        if hosts[0].1.revision > 0 {
            first.send(&ControlPlaneRequest::Hold).await?;
        }
        // Hosts may have been revoked during the prompt and the transfer.
        saved.save(&self.operator.folder)?;
        let (mut saved, _) = self.gather(&hosts, self.live(&hosts).await.as_ref()).await?;
        saved.is_pending = true;
        saved.save(&self.operator.folder)?;
        origin::mark_founded(&self.operator.folder)?;
        for (remote, _) in self.remotes.iter().zip(&hosts).skip(1).filter(|(_, (_, status))| status.has_bootstrap) {
            self.tell(&format!("{} sets its etcd data aside", remote.record.name));
            remote.send(&ControlPlaneRequest::StopEtcd).await?;
        }
        first.send(&ControlPlaneRequest::Adopt).await?;
        self.init().await
    }
}
