//! A plan and a rollout's progress, for a person.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use billet_api::text::{brief, list, plain};
use billet_server::client::Cluster;
use billet_server::crds::fleet::{Fleet, Group};
use billet_server::crds::rollout::{Phase, Rollout, RolloutSpec, State};
use billet_server::operator::reconcile::{self, Snapshot};
use billet_server::rules::rollout::plan::{Line, Plan};

use crate::{DEADLINE, answered, io, show};

const PATIENCE: Duration = Duration::from_secs(20);

fn manner(group: &Group, is_control_plane: bool) -> String {
    let pace = match (is_control_plane, group.max_unavailable, group.canary) {
        (true, ..) | (_, 1, _) => "one at a time".into(),
        (_, most, 0) => format!("{most} at a time"),
        (_, most, canary) => format!("{canary} as canary, then {most} at a time"),
    };
    let more = [
        group.download_ahead.then(|| "downloading ahead".into()),
        (!group.drain).then(|| "without draining".into()),
        group.window.as_ref().map(ToString::to_string),
        group.check.as_ref().map(|check| format!("checking {}", check.path)),
    ];
    list([pace].into_iter().chain(more.into_iter().flatten()))
}

pub fn plan(plan: &Plan, fleet: &Fleet) {
    if let Some(target) = &plan.target {
        say!("Release {target}; the API server is {}", list(&plan.api_servers));
    }
    let is_shown = |line: &&Line| line.new_release || line.new_config || line.remark.is_some();
    let shown: Vec<&Line> = plan.hosts.iter().filter(is_shown).collect();
    for stage in shown.chunk_by(|a, b| (a.control_plane, &a.group) == (b.control_plane, &b.group)) {
        let Line { group, control_plane, .. } = stage[0];
        let title = if group.is_empty() { "Hosts without a group".into() } else { format!("Group {group}") };
        let role = if *control_plane { " (control plane)" } else { "" };
        say!("\n{}", plain(&format!("{title}{role}: {}", manner(fleet.group(group).1, *control_plane))));
        let row = |line: &&Line| {
            let moves = line.running.iter().zip(&plan.target).filter(|_| line.new_release);
            let moves = moves.map(|(from, to)| format!("{} to {}", from.release, to.release));
            let changes = list(moves.chain(line.new_config.then(|| "new config".into())));
            vec![format!("  {}", line.name), changes, line.remark.clone().unwrap_or_default()]
        };
        show::table(&stage.iter().map(row).collect::<Vec<_>>());
        for Line { name, losses, blockers, .. } in stage {
            for loss in losses {
                say!("{}", plain(&format!("  {name} evicts {loss}")));
            }
            for loss in blockers {
                say!("{}", plain(&format!("  {name} may not evict {loss}")));
            }
        }
    }
    if !plan.prune.is_empty() {
        say!("\nLast, these HostConfigs are pruned: {}", plain(&list(&plan.prune)));
    }
    say!("\n{} of {} hosts to change", plan.changes(), plan.hosts.len());
}

/// Returns when the rollout has come to rest. Ending this ends nothing else.
pub async fn watch(cluster: &Cluster, is_quiet: bool, is_pausing: bool) -> Result<()> {
    let (mut shown, mut heard, mut told) = (State::default(), Instant::now(), false);
    loop {
        let delay = match answered(PATIENCE, reconcile::rollout(cluster))
            .await
            .map(|found| found.context("the Rollout was deleted"))
        {
            Ok(rollout) if rollout.as_ref().is_ok_and(|rollout| !rollout.is_seen) => {
                "no `billet serve` has taken up the rollout".into()
            }
            Ok(rollout) => {
                let Rollout { spec, state, .. } = rollout?;
                for line in state.news_since(&shown) {
                    if is_quiet { io::remark("note", &line) } else { say!("{line}") }
                }
                if state.is_at_rest() || state.phase == Phase::Stopped {
                    return conclude(cluster, &spec, &state, is_quiet, is_pausing).await;
                }
                (shown, heard, told) = (state, Instant::now(), false);
                String::new()
            }
            // Updating the control plane takes it away for a while.
            Err(error) => format!("{error:#}"),
        };
        if heard.elapsed() > PATIENCE && !std::mem::replace(&mut told, true) {
            io::remark("note", &format!("{delay}; still waiting"));
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

async fn conclude(
    cluster: &Cluster,
    spec: &RolloutSpec,
    state: &State,
    is_quiet: bool,
    is_pausing: bool,
) -> Result<()> {
    if let Some(cause) = &state.stopped {
        bail!("the rollout has stopped: {cause}");
    }
    if state.phase == Phase::Paused {
        let rest = format!("with {} to go; `billet reconcile --yes` goes on", state.left);
        ensure!(is_pausing, "the rollout was paused, {rest}");
        say!("Paused, {rest}");
        return Ok(());
    }
    let faults = list(
        state.late.iter().filter(|(_, late)| late.is_fault).map(|(name, late)| format!("{name} ({})", late.cause)),
    );
    ensure!(faults.is_empty(), "these hosts could not be updated, and keep trying: {faults}");
    let snapshot = answered(DEADLINE, Snapshot::read(cluster)).await.context("the outcome cannot be confirmed")?;
    check_nobody_is_behind(&snapshot.plan(spec, None), Some(state))?;
    if !is_quiet {
        say!("Done");
    }
    Ok(())
}

/// Fails if the plan cannot get every host to where the Fleet wants it. Once the rollout has `ended`, it also fails for
/// hosts that have yet to change.
pub fn check_nobody_is_behind(plan: &Plan, ended: Option<&State>) -> Result<()> {
    let is_behind = |line: &&Line| line.left_behind || (ended.is_some() && (line.new_release || line.new_config));
    let describe = |line: &Line| {
        let lateness = ended.and_then(|state| state.late.get(&line.name)).map(|late| &*late.cause);
        format!("{} ({})", line.name, line.remark.as_deref().or(lateness).unwrap_or("it has not had its turn"))
    };
    let behind: Vec<String> = plan.hosts.iter().filter(is_behind).map(describe).collect();
    ensure!(
        behind.is_empty(),
        "{} of {} hosts are left behind: {}. List under `skip` those that are to stay as they are",
        behind.len(),
        plan.hosts.len(),
        brief(&list(&behind), 2000)
    );
    Ok(())
}
