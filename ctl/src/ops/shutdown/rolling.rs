//! Reboots many hosts, never more at once than the Fleet allows.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use billet_api::ops::{HostCommand, Status};
use billet_api::text;
use billet_server::client::Cluster;
use billet_server::client::review::{Entry, Review};
use billet_server::crds::fleet::Fleet;
use billet_server::now;
use billet_server::operator::reconcile;
use billet_server::rules::reboots::{self, Candidate};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::{Options, reboot_one, wait_for};
use crate::ops::remote::Remote;
use crate::{DEADLINE, answered, io};

const PAUSE: Duration = Duration::from_secs(5);

/// The cluster as it is now. A rollout would take hosts out too, by a count of its own.
async fn look(cluster: &Cluster) -> Result<Vec<Entry>> {
    let rollout = reconcile::rollout(cluster).await?;
    let is_rolling = rollout.is_some_and(|rollout| !rollout.is_seen || !rollout.state.is_at_rest());
    ensure!(!is_rolling, "a rollout is under way; wait for its end, or `billet reconcile --pause`");
    Ok(Review::read(cluster).await?.entries())
}

/// A Ready Node does not show that its etcd has caught up.
async fn take_turn(remote: &Remote, options: &Options) -> Result<()> {
    let is_etcd_whole = async || {
        let status: Status = remote.ask(&HostCommand::Status).await?;
        let down = status.update.context("it has not said yet")?.etcd.unwrap_or_default().unhealthy;
        ensure!(down.is_empty(), "these members are down: {}", text::list(&down));
        Ok(true)
    };
    let is_control_plane = remote.known.as_ref().is_some_and(|known| known.entry.is_control_plane);
    let what = format!("etcd to be whole, as {} sees it", remote.host);
    if is_control_plane {
        wait_for(&what, options.timeout, is_etcd_whole).await?;
    }
    reboot_one(remote, options).await?;
    if is_control_plane {
        wait_for(&what, options.timeout, is_etcd_whole).await?;
    }
    Ok(())
}

pub async fn run(mut remotes: Vec<Remote>, options: &Options, yes: bool) -> Result<()> {
    let cluster =
        remotes.iter().find_map(|remote| remote.known.as_ref()).context("there is no cluster")?.cluster.clone();
    let fleet = answered(DEADLINE, reconcile::declared(&cluster)).await?.unwrap_or_default();
    for skipped in remotes.extract_if(.., |remote| fleet.skips(&remote.host)) {
        io::remark("note", &format!("{} is left out, because the Fleet skips it", skipped.host));
    }
    if !yes {
        let names = text::brief(&text::list(remotes.iter().map(|remote| &remote.host)), 300);
        io::confirm(&format!("This reboots {} hosts of {}: {names}.", remotes.len(), cluster.name()), "reboot")?;
    }
    let mut due: BTreeSet<&str> = remotes.iter().map(|remote| &*remote.host).collect();
    let outcome = roll(&cluster, &fleet, &remotes, &mut due, options).await;
    let rest = if due.is_empty() { "none".into() } else { text::brief(&text::list(&due), 300) };
    outcome.with_context(|| format!("stopped; not begun: {rest}"))
}

/// After a failure no other host begins, and those that have are seen through.
async fn roll(
    cluster: &Cluster,
    fleet: &Fleet,
    remotes: &[Remote],
    due: &mut BTreeSet<&str>,
    options: &Options,
) -> Result<()> {
    let (mut turns, mut rebooting, mut failure) = (FuturesUnordered::new(), BTreeSet::new(), None);
    let (mut done, mut stuck_since) = (0, None);
    loop {
        if failure.is_none() && !due.is_empty() {
            match answered(DEADLINE, look(cluster)).await {
                Ok(entries) => {
                    let candidate = |entry| candidate(entry, &rebooting, due);
                    let hosts: Vec<Candidate<'_>> =
                        entries.iter().filter(|entry| entry.has_host).map(candidate).collect();
                    let going = reboots::next(fleet, &hosts, now());
                    for remote in remotes.iter().filter(|remote| going.contains(&&*remote.host)) {
                        due.remove(&*remote.host);
                        rebooting.insert(&*remote.host);
                        turns.push(async move { (&*remote.host, take_turn(remote, options).await) });
                    }
                    if turns.is_empty() {
                        let out = text::list(hosts.iter().filter(|host| host.is_out).map(|host| host.name));
                        let cause = if out.is_empty() {
                            "their windows are closed".into()
                        } else {
                            format!("out of service: {}", text::brief(&out, 300))
                        };
                        let since = stuck_since.get_or_insert_with(|| {
                            io::remark(
                                "note",
                                &format!(
                                    "waiting up to {} s, as the Fleet lets no host go now; {cause}",
                                    options.timeout
                                ),
                            );
                            Instant::now()
                        });
                        ensure!(
                            since.elapsed().as_secs() < options.timeout.into(),
                            "the Fleet lets no host go; {cause}"
                        );
                        tokio::time::sleep(PAUSE).await;
                        continue;
                    }
                }
                Err(error) => failure = Some(error),
            }
        }
        let Some((name, outcome)) = turns.next().await else { return failure.map_or(Ok(()), Err) };
        rebooting.remove(name);
        stuck_since = None;
        match outcome {
            Ok(()) => {
                done += 1;
                say!("{done} of {} hosts have rebooted", remotes.len());
            }
            Err(error) if failure.is_some() => io::remark("warning", &format!("{name}: {error:#}")),
            Err(error) => failure = Some(error.context(name.to_owned())),
        }
    }
}

fn candidate<'a>(entry: &'a Entry, rebooting: &BTreeSet<&str>, due: &BTreeSet<&str>) -> Candidate<'a> {
    Candidate {
        name: &entry.name,
        group: entry.group(),
        is_control_plane: entry.is_control_plane,
        is_out: entry.ready == Some(false) || entry.power_off.is_some() || rebooting.contains(&*entry.name),
        is_due: due.contains(&*entry.name),
    }
}
