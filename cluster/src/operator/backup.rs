//! `billet cluster snapshot` and `restore`.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::Session;
use super::remote::Remote;
use crate::protocol::{MAX_SNAPSHOT, Member, Order, RESTORE, SNAPSHOT};
use crate::{files, snapshot};

const TRANSFER: Duration = Duration::from_secs(7200);

async fn fetch(remote: &Remote<'_>, path: &Path) -> Result<u64> {
    let mut draft = files::draft(path)?;
    let (mut answer, _connection) = remote.transfer(SNAPSHOT, Vec::new().into(), TRANSFER).await?;
    while let piece @ [_, ..] = &answer.take(snapshot::PIECE).await?[..] {
        ensure!(answer.position <= MAX_SNAPSHOT, "the snapshot is larger than {} GiB", MAX_SNAPSHOT >> 30);
        draft.write_all(piece)?;
    }
    snapshot::verify(draft.as_file())?;
    files::commit(draft, path, false).map(|()| answer.position)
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
            if remote.ask::<Vec<Member>>(&Order::Members).await.is_err() {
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

    /// Begins a new etcd cluster from a snapshot on the first host, and has the others join it. `confirm` is asked
    /// when all has been checked, and before any host is changed.
    pub async fn restore(&self, path: &Path, confirm: impl FnOnce() -> Result<()>) -> Result<()> {
        let file = File::open(path).with_context(|| path.display().to_string())?;
        snapshot::verify(&file).with_context(|| path.display().to_string())?;
        let (hosts, first) = (self.inspect().await?, &self.remotes[0]);
        confirm()?;
        self.charter(0).await?;
        self.tell(&format!("sending the snapshot to {}", first.record.name));
        first.transfer(RESTORE, snapshot::stream(file), TRANSFER).await?;
        super::secrets::mark_founded(&self.operator.folder)?;
        for (remote, _) in self.remotes.iter().zip(&hosts).skip(1).filter(|(_, (_, survey))| survey.has_seat) {
            self.tell(&format!("{} sets its etcd data aside", remote.record.name));
            remote.order(&Order::Unseat).await?;
        }
        first.order(&Order::Adopt).await?;
        self.init().await
    }
}
