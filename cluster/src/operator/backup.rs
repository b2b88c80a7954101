//! `billet cluster status`, `snapshot` and `restore`.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use billet_api::name::HostName;

use super::plan::{self, Change};
use super::remote::Remote;
use super::{Session, origin};
use crate::protocol::{ControlPlaneRequest, MAX_SNAPSHOT, Member, MemberReport, RESTORE, SAVED, SNAPSHOT};
use crate::{archive, files, snapshot};

const TRANSFER: Duration = Duration::from_secs(7200);
const REPORT_DEADLINE: Duration = Duration::from_secs(45);

impl Session<'_> {
    /// Checks a snapshot, and returns it as etcd has it. A scheduled one is unpacked into a file that has no name.
    fn open(&self, mut file: File) -> Result<File> {
        let mut head = Vec::new();
        file.rewind()?;
        (&file).take(archive::MAGIC.len() as u64).read_to_end(&mut head)?;
        file.rewind()?;
        if head == archive::MAGIC {
            let plain = tempfile::tempfile()?;
            archive::unpack(file, &self.operator.secrets.snapshot_keys()?, &plain)?;
            file = plain;
        }
        snapshot::verify(&file).map(|()| file)
    }

    /// A new snapshot, or the `saved` one of this name.
    async fn fetch(&self, remote: &Remote<'_>, saved: Option<&str>, path: &Path) -> Result<u64> {
        let mut draft = files::draft(path)?;
        let (route, name) = saved.map_or((SNAPSHOT, ""), |name| (SAVED, name));
        let (mut answer, _connection) = remote.transfer(route, || Ok(Vec::from(name).into()), TRANSFER).await?;
        while let piece @ [_, ..] = &answer.take(snapshot::PIECE).await?[..] {
            ensure!(answer.position <= MAX_SNAPSHOT, "the snapshot is larger than {} GiB", MAX_SNAPSHOT >> 30);
            draft.write_all(piece)?;
        }
        self.open(draft.file().try_clone()?)?;
        draft.create(files::SECRET).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(answer.position)
    }

    /// What each listed host says of its etcd, or why it says nothing.
    pub async fn reports(&self) -> Vec<(HostName, Result<MemberReport>)> {
        let mut all = Vec::new();
        for remote in &self.remotes {
            let answer = tokio::time::timeout(REPORT_DEADLINE, remote.ask(&ControlPlaneRequest::Report)).await;
            all.push((remote.record.name.clone(), answer.unwrap_or_else(|_| Err(anyhow!("it does not answer")))));
        }
        all
    }

    /// Copies a scheduled snapshot from the host that has it.
    pub async fn fetch_saved(&self, name: &str, path: &Path) -> Result<()> {
        ensure!(!path.exists(), "{} is there already", path.display());
        for (remote, (host, report)) in self.remotes.iter().zip(self.reports().await) {
            if report.is_ok_and(|report| report.snapshots.iter().any(|own| own == name)) {
                let size = self.fetch(remote, Some(name), path).await? as f64 / 1e6;
                self.tell(&format!("{size:.1} MB  {}, from {host}", path.display()));
                return Ok(());
            }
        }
        bail!("no host that answers has {name}; `billet cluster snapshots` lists them")
    }

    /// From a host that is with the majority. If there is none, from any whose etcd runs.
    pub async fn snapshot(&self, path: &Path) -> Result<()> {
        ensure!(!path.exists(), "{} is there already", path.display());
        let (mut doubtful, mut faults) = (Vec::new(), Vec::new());
        let mut attempt = async |remote: &Remote<'_>, remark: &str| match self.fetch(remote, None, path).await {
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
        let file = self.open(file).with_context(|| path.display().to_string())?;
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
        first.transfer(RESTORE, || Ok(snapshot::stream(file.try_clone()?)), TRANSFER).await?;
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
