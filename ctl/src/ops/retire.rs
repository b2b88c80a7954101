//! `billet host retire`. Each step can be repeated, so one that was cut short is finished by the next try.

use anyhow::{Context, Result, bail, ensure};
use billet_api::ops::{Erasure, HostCommand, Status};
use billet_api::text;
use billet_server::client::review::{self, Review};
use billet_server::crds::fleet::Allowed;

use super::remote::Known;
use super::{Target, drain, with_host};
use crate::{ClusterArgs, DEADLINE, answered, io};

#[derive(clap::Args)]
pub struct Args {
    /// Also erase all of this other disk: a path, a serial number or a WWN, as `billet host show` has them
    #[arg(long, value_name = "DISK")]
    disk: Vec<String>,
    /// How long pods may take to leave
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    drain_timeout: u32,
    /// Do not evict its pods first, as when kubelet is dead. The host still gives them their grace period
    #[arg(long)]
    no_drain: bool,
    /// Also evict pods that have no controller, which nothing makes anew
    #[arg(long, conflicts_with = "no_drain")]
    force: bool,
    /// Also evict pods that have emptyDir volumes, whose data is lost
    #[arg(long, conflicts_with = "no_drain")]
    delete_emptydir_data: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(cluster: &ClusterArgs, args: Args) -> Result<()> {
    let Args { target, disk: disks, drain_timeout, no_drain, force, delete_emptydir_data, yes } = args;
    let allowed = Allowed { force, delete_empty_dir_data: delete_emptydir_data };
    with_host(cluster, target, async |remote| {
        let known @ Known { cluster, entry, .. } =
            remote.known.as_ref().context("retiring a host needs the API server")?;
        let name = text::plain(&entry.name);
        let others: Vec<String> = remote.ask(&HostCommand::PlanErase { disks: disks.clone() }).await?;
        let status: Status = remote.ask(&HostCommand::Status).await?;
        status.volumes.iter().for_each(|volume| io::remark("note", &volume.after_retiring(&others)));
        let is_drained = entry.has_host && entry.ready.is_some() && !no_drain;
        if is_drained {
            drain::check(known, allowed).await?;
        }
        if !yes {
            let all = text::list(["DATA", "STATE"].into_iter().chain(others.iter().map(String::as_str)));
            let place = cluster.name();
            io::confirm(
                &format!("This takes {name} out of {place}, powers it off, and erases for good: {all}."),
                &name,
            )?;
        }
        if is_drained {
            drain::run(known, allowed, drain_timeout)
                .await
                .context("nothing is erased, and the Node may be cordoned")?;
        }
        let erased = loop {
            match remote.ask(&HostCommand::Erase { disks: disks.clone() }).await.context("the host is not revoked")? {
                Erasure::Running(state) => io::remark("note", &format!("erasing; {state}")),
                Erasure::Failed(cause) => bail!("the erasure failed, and the host is not revoked: {cause}"),
                Erasure::Done(erased) => break erased,
            }
        };
        ensure!(others.iter().all(|disk| erased.contains(disk)), "the host confirms only {}", text::list(&erased));
        match &erased[..] {
            [] => say!("{name} has stored nothing on a disk"),
            _ => say!("{name} confirms that it has erased {}", text::brief(&text::list(erased), 400)),
        }
        let revoke = async {
            match &entry.record {
                Some(record) if !entry.has_host => review::mark_rejected(cluster, record.fingerprint(), true).await,
                _ => Review::read(cluster).await?.revoke(&entry.name).await.map(drop),
            }
        };
        answered(DEADLINE, revoke).await.with_context(|| format!("finish with `billet host revoke {name}`"))?;
        say!("{name} is revoked, and powers off");
        Ok(())
    })
}
