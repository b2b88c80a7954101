//! Keeps etcd within its quota. Only the host whose member leads acts, so members are defragmented one at a time.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_api::config::Endpoint;
use billet_api::enrol::control_plane::endpoint;
use billet_api::text;
use billet_files::note;
use tokio::time::sleep;

use super::members::Access;
use super::{Manager, backups, etcd, stored_config};
use crate::protocol::{ControlPlaneConfig, Health, MemberReport};
use crate::upkeep::Usage;

const PACE: Duration = Duration::from_secs(5);
/// Between looks at an etcd that is not full.
const LEISURE: Duration = Duration::from_secs(60);

struct Measured {
    name: String,
    server: Endpoint,
    usage: Usage,
}

/// The members that answer, with the leader last, and whether those are all.
async fn measure(access: &Access) -> Result<(Vec<Measured>, bool)> {
    let (members, mut all) = (access.members().await?, Vec::new());
    for member in &members {
        if let Some(server) = member.server()
            && access.health(&server).await != Health::Down
            && let Some(usage) = access.usage(&server).await
        {
            all.push(Measured { name: member.name.clone(), server, usage });
        }
    }
    all.sort_by_key(|member| member.usage.is_leader);
    let is_whole = all.len() == members.len();
    Ok((all, is_whole))
}

async fn defragment(Measured { name, server, usage }: &Measured) -> Result<()> {
    note!("defragmenting etcd on {name}, which has {usage}");
    etcd::defragment(server).await
}

/// Drops all history, which the API server cannot do while etcd is full.
async fn shrink(access: &Access, revision: u64) -> Result<()> {
    etcd::compact(revision).await?;
    for member in measure(access).await?.0 {
        defragment(&member).await?;
    }
    Ok(())
}

async fn own_usage(access: &Access, config: &ControlPlaneConfig) -> Option<Usage> {
    access.usage(&endpoint(config.address, etcd::PORT)).await
}

pub async fn report(manager: &Manager, config: &ControlPlaneConfig) -> Result<MemberReport> {
    let (access, saved) = (Access::new(config)?, backups::saved(config));
    Ok(MemberReport {
        health: access.health(&endpoint(config.address, etcd::PORT)).await,
        usage: own_usage(&access, config).await,
        last_snapshot: saved.last().map(|(time, _)| *time),
        snapshots: saved.into_iter().map(|(_, name)| name).collect(),
        snapshot_fault: manager.upkeep().snapshot_fault,
    })
}

/// Returns whether this host's member leads, and so has done it.
pub async fn scrub(manager: &Manager, config: &ControlPlaneConfig) -> Result<bool> {
    let (_alone, access) = (manager.maintenance.lock().await, Access::new(config)?);
    match own_usage(&access, config).await.filter(|usage| usage.is_leader) {
        Some(usage) => shrink(&access, usage.revision).await.map(|()| true),
        None => Ok(false),
    }
}

/// `shrunk` is the revision at which that was last done. Again there would be nothing to gain.
async fn tend(manager: &Manager, config: &ControlPlaneConfig, shrunk: &mut Option<u64>) -> Result<()> {
    let (_alone, access) = (manager.maintenance.lock().await, Access::new(config)?);
    let Some(own) = own_usage(&access, config).await else { return Ok(()) };
    let snapshot = match backups::saved(config).last() {
        Some((time, _)) => format!("its last snapshot is from {}", text::timestamp(*time)),
        None if config.snapshots.is_some() => "it has taken no snapshot yet".into(),
        None => "it has no schedule for snapshots".into(),
    };
    manager.publish(|outcome| outcome.upkeep.summary = format!("; this one has {own}; {snapshot}"))?;
    if !own.is_leader {
        return Ok(());
    } else if !manager.upkeep().is_full {
        *shrunk = None;
        // With one down, another that answers nothing for a while could cost the majority.
        let (all, is_whole) = measure(&access).await?;
        let due = all.iter().find(|member| is_whole && member.usage.is_fragmented());
        return if let Some(member) = due { defragment(member).await } else { Ok(()) };
    }
    if *shrunk != Some(own.revision) {
        shrink(&access, own.revision).await?;
        *shrunk = Some(own.revision);
    }
    if measure(&access).await?.0.iter().all(|member| member.usage.has_room()) && etcd::clear_no_space().await? {
        note!("etcd has room again, and takes writes");
    }
    Ok(())
}

pub async fn keep(manager: &Manager) -> Infallible {
    let (mut last, mut shrunk) = (None::<Instant>, None);
    loop {
        let (begun, upkeep) = (Instant::now(), manager.upkeep());
        let is_due = upkeep.is_full || upkeep.summary.is_empty() || last.is_none_or(|last| last.elapsed() > LEISURE);
        if is_due && let Ok(Some(config)) = stored_config() {
            if let Err(error) = tend(manager, &config, &mut shrunk).await {
                note!("cannot look after etcd: {error:#}");
            }
            last = Some(Instant::now());
        }
        // A full etcd in which events keep expiring must not be rewritten without a break.
        sleep(PACE + 2 * begun.elapsed()).await;
    }
}
