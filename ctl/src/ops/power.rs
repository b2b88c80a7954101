//! `billet restart`, `billet rollback`, `billet reset` and `billet trust unlock`

use anyhow::Result;
use billet_api::ops::{HostCommand, Status};
use billet_api::text;
use billet_api::version::Version;

use super::{Target, with_host};
use crate::{ClusterArgs, io};

#[derive(clap::Args)]
pub struct Reset {
    /// Also erase the host's key and credentials. It comes back as a new machine, which needs a new review
    #[arg(long)]
    identity: bool,
    /// On a control-plane host, also delete its copy of etcd's data
    #[arg(long)]
    etcd: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct Restart {
    #[command(flatten)]
    target: Target,
    /// containerd, kubelet, kube-proxy, iscsid or steward
    #[arg(help_heading = None)]
    service: String,
}

pub fn restart(cluster: &ClusterArgs, Restart { target, service }: Restart) -> Result<()> {
    with_host(cluster, target, async |remote| {
        remote.ask::<Status>(&HostCommand::Restart { service: service.clone() }).await?;
        say!("{}", text::plain(&format!("{service} has been started again on {}", remote.host)));
        Ok(())
    })
}

pub fn roll_back(cluster: &ClusterArgs, target: Target) -> Result<()> {
    with_host(cluster, target, async |remote| {
        let release: Version = remote.ask(&HostCommand::Rollback).await?;
        say!("{} is stopping its pods, and will reboot into {release}", text::plain(&remote.host));
        Ok(())
    })
}

pub fn reset(cluster: &ClusterArgs, Reset { target, identity, etcd, yes }: Reset) -> Result<()> {
    with_host(cluster, target, async |remote| {
        let (host, key) = (text::plain(&remote.host), if identity { ", and its key" } else { "" });
        let tell_fates = |status: Status| {
            status.volumes.iter().for_each(|volume| io::remark("note", &volume.after_reset(identity)));
        };
        if !yes {
            tell_fates(remote.ask(&HostCommand::Status).await?);
            let kept = if etcd { "images, logs, etcd data" } else { "images, logs" };
            io::confirm(
                &format!(
                    "This deletes the {kept} and local volumes on DATA of {host}{key}, in {}.",
                    remote.cluster_name()
                ),
                &host,
            )?;
        }
        let status: Status = remote.ask(&HostCommand::Reset { identity, etcd }).await?;
        if yes {
            tell_fates(status);
        }
        say!("{host} is stopping its pods, and will reboot with an empty DATA");
        if identity {
            io::remark(
                "note",
                &format!("it will have a new fingerprint; `billet host replace {host}` gives it its name again"),
            );
        }
        Ok(())
    })
}

pub fn unlock(cluster: &ClusterArgs, target: Target, command: &HostCommand) -> Result<()> {
    with_host(cluster, target, async |remote| remote.ask::<Status>(command).await.map(drop))
}
