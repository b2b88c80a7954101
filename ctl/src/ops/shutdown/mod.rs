//! `billet reboot` and `billet poweroff`

mod rolling;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use billet_api::ops::{HostCommand, Status};
use billet_api::text;
use billet_server::client::node::{self, NodeState};
use billet_server::crds::fleet::Allowed;

use super::many::{Choice, Targets};
use super::remote::{Absent, Known, Remote};
use super::{Target, drain, with_host};
use crate::{ClusterArgs, DEADLINE, answered, io};

const POLL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct Reboot {
    #[command(flatten)]
    options: Options,
    /// For many hosts: do not ask
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    targets: Targets,
}

#[derive(clap::Args)]
struct Options {
    /// Cordon the Node and evict its pods first. A reboot then waits for the host, and uncordons the Node
    #[arg(long, conflicts_with = "rescue_key")]
    drain: bool,
    /// How long pods may take to leave
    #[arg(long, value_name = "SECONDS", default_value_t = 300, requires = "drain")]
    drain_timeout: u32,
    /// Also evict pods that have no controller, which nothing makes anew
    #[arg(long, requires = "drain")]
    force: bool,
    /// Also evict pods that have emptyDir volumes, whose data is lost
    #[arg(long, requires = "drain")]
    delete_emptydir_data: bool,
    /// Return only when the host is back from a reboot, or no longer answers after a power-off
    #[arg(long)]
    wait: bool,
    /// How long to wait for that
    #[arg(long, value_name = "SECONDS", default_value_t = 1200)]
    timeout: u32,
}

/// The host's Node, as it was before the command.
struct Node<'a> {
    known: &'a Known,
    before: NodeState,
}

pub fn reboot(cluster: &ClusterArgs, Reboot { options, yes, targets }: Reboot) -> Result<()> {
    match targets.choice()? {
        Choice::One(target) => with_host(cluster, target, async |remote| reboot_one(remote, &options).await),
        Choice::Many(many) => {
            many.with(cluster, async |remotes| rolling::run(remotes, &Options { wait: true, ..options }, yes).await)
        }
    }
}

async fn reboot_one(remote: &Remote, options: &Options) -> Result<()> {
    let node = prepare(remote, options).await?;
    let host = text::plain(&remote.host);
    let cordoned = node.as_ref().filter(|node| options.drain && !node.before.is_cordoned);
    let go = async {
        let old: Status = remote.ask(&HostCommand::Reboot).await?;
        say!("{host} is stopping its pods, and will reboot");
        if options.wait || options.drain {
            until_back(remote, node.as_ref(), &old.boot_id, options.timeout).await?;
        }
        anyhow::Ok(())
    };
    let Some(Node { known: Known { cluster, entry, .. }, .. }) = cordoned else { return go.await };
    let advice = || format!("the Node stays cordoned until `kubectl uncordon {}`", entry.name);
    go.await.with_context(advice)?;
    answered(DEADLINE, node::uncordon(cluster, &entry.name)).await.with_context(advice)?;
    say!("{host} is uncordoned");
    Ok(())
}

pub fn power_off(cluster: &ClusterArgs, Args { options, target }: Args) -> Result<()> {
    with_host(cluster, target, async |remote| {
        let node = prepare(remote, &options).await?;
        if let Some(node) = node.filter(|_| options.drain) {
            let name = &node.known.entry.name;
            io::remark("note", &format!("the Node stays cordoned until `kubectl uncordon {name}`"));
        }
        let host = text::plain(&remote.host);
        remote.ask::<Status>(&HostCommand::Poweroff).await?;
        say!("{host} is stopping its pods, and will power off");
        if options.wait {
            let is_gone = async || match remote.ask::<Status>(&HostCommand::Status).await {
                Err(error) if error.is::<Absent>() => Ok(true),
                answer => answer.map(|_| false),
            };
            wait_for(&format!("{host} to stop answering"), options.timeout, is_gone).await?;
            say!("{host} no longer answers");
        }
        Ok(())
    })
}

/// Drains the Node if that is asked for. Returns the Node if there is one, and the options have a use for it.
async fn prepare<'a>(remote: &'a Remote, options: &Options) -> Result<Option<Node<'a>>> {
    let has_use = options.drain || options.wait;
    let Some(known) = remote.known.as_ref().filter(|known| has_use && known.entry.has_host) else { return Ok(None) };
    let (cluster, name) = (&known.cluster, &known.entry.name);
    let Some(before) = answered(DEADLINE, node::read(cluster, name)).await? else { return Ok(None) };
    if options.drain {
        let allowed = Allowed { force: options.force, delete_empty_dir_data: options.delete_emptydir_data };
        drain::check(known, allowed).await?;
        // A host that cannot be given the command should keep its pods.
        remote.ask::<Status>(&HostCommand::Status).await.context("nothing was done")?;
        drain::run(known, allowed, options.drain_timeout)
            .await
            .context("the host runs on, and its Node may be cordoned")?;
    }
    Ok(Some(Node { known, before }))
}

/// A Node that was Ready must be so in a new boot. Of any other host, an answer from a new boot is enough.
async fn until_back(remote: &Remote, node: Option<&Node<'_>>, old_boot: &str, seconds: u32) -> Result<()> {
    let host = text::plain(&remote.host);
    if let Some(Node { known, before }) = node.filter(|node| node.before.is_ready) {
        let is_ready = async || {
            let now = answered(DEADLINE, node::read(&known.cluster, &known.entry.name)).await?;
            anyhow::Ok(now.is_some_and(|now| now.is_ready && now.boot_id != old_boot && now.boot_id != before.boot_id))
        };
        wait_for(&format!("{host} to be Ready in a new boot"), seconds, is_ready).await?;
        say!("{host} has rebooted, and is Ready");
    } else {
        let has_booted = async || remote.ask::<Status>(&HostCommand::Status).await.map(|now| now.boot_id != old_boot);
        wait_for(&format!("{host} to answer from a new boot"), seconds, has_booted).await?;
        say!("{host} has rebooted");
    }
    Ok(())
}

/// Errors do not end the wait, because the API server may be on this very host.
async fn wait_for(what: &str, seconds: u32, is_so: impl AsyncFn() -> Result<bool>) -> Result<()> {
    io::remark("note", &format!("waiting up to {seconds} s for {what}"));
    let mut last_error = String::new();
    let poll = async {
        loop {
            match is_so().await {
                Ok(true) => return,
                Ok(false) => last_error.clear(),
                Err(error) => last_error = format!(": {error:#}"),
            }
            tokio::time::sleep(POLL).await;
        }
    };
    let outcome = tokio::time::timeout(Duration::from_secs(seconds.into()), poll).await;
    if outcome.is_err() {
        bail!("waited {seconds} s in vain for {what}{last_error}");
    }
    Ok(())
}
