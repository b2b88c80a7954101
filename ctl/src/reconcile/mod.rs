//! `billet reconcile`: plans a rollout, starts it, and watches `billet serve` carry it out.

mod show;
mod target;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use billet_api::input::MAX_MANIFEST;
use billet_api::text;
use billet_server::client::Cluster;
use billet_server::crds::fleet::{Allowed, Fleet, Manifest};
use billet_server::crds::rollout::{Rollout, RolloutSpec};
use billet_server::operator::reconcile::{self, Snapshot};
use billet_server::rules::rollout::request::{self, Flags};

use self::target::Source;
use crate::{ClusterArgs, DEADLINE, answered, io};

#[derive(clap::Args)]
pub struct Args {
    /// Carry the plan out, or go on with it
    #[arg(short, long)]
    yes: bool,
    /// A Fleet to declare in place of the cluster's (`-` reads standard input)
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Plan from this folder of releases [default: where hosts fetch them]
    #[arg(long, value_name = "DIR")]
    releases: Option<PathBuf>,
    /// Let hosts move to an older release, Billet or kubelet
    #[arg(long)]
    allow_downgrade: bool,
    /// Try the release again on hosts that have gone back from it
    #[arg(long)]
    retry: bool,
    /// Let drains evict pods that have no controller, which nothing makes anew
    #[arg(long, conflicts_with = "pause")]
    force: bool,
    /// Let drains evict pods that have emptyDir volumes, whose data is lost
    #[arg(long, conflicts_with = "pause")]
    delete_emptydir_data: bool,
    /// Start no further host; those that are out of service finish
    #[arg(long, conflicts_with_all = ["yes", "file", "releases", "allow_downgrade", "retry", "json"])]
    pause: bool,
    /// Return once the rollout is started
    #[arg(long)]
    no_wait: bool,
    /// Print the plan as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(cluster: &ClusterArgs, args: Args) -> Result<()> {
    let given = args.file.as_deref().map(|path| io::read_up_to(MAX_MANIFEST, path)).transpose()?;
    let given = given.map(|(name, bytes)| Fleet::parse(&name, &bytes)).transpose()?;
    if let Some(kinds) = given.as_ref().map(|given| &given.passed_over).filter(|kinds| !kinds.is_empty()) {
        io::remark("note", &format!("only the Fleet is taken from the file, and not: {}", text::list(kinds)));
    }
    crate::runtime()?.block_on(async {
        let cluster = &cluster.connect().await?;
        let is_ordered = match args.pause {
            true => answered(DEADLINE, pause(cluster)).await.map(|()| true)?,
            false => answered(2 * DEADLINE, plan(cluster, &args, given)).await?,
        };
        if is_ordered && !args.no_wait { show::watch(cluster, args.json, args.pause).await } else { Ok(()) }
    })
}

async fn pause(cluster: &Cluster) -> Result<()> {
    let Rollout { spec, .. } = reconcile::rollout(cluster).await?.context("there is no rollout to pause")?;
    reconcile::give(cluster, &RolloutSpec { paused: true, ..spec }).await
}

/// Returns whether there is a rollout to watch.
async fn plan(cluster: &Cluster, args: &Args, given: Option<Manifest>) -> Result<bool> {
    let (declared, fleet_spec) = match given {
        Some(Manifest { fleet, spec, .. }) => (fleet, Some(spec)),
        None => {
            (reconcile::declared(cluster).await?.context("the cluster has no Fleet yet; give one with --file")?, None)
        }
    };
    let (before, mut snapshot) = tokio::try_join!(reconcile::rollout(cluster), Snapshot::read(cluster))?;
    let source = match (&args.releases, &declared.url) {
        (Some(folder), _) => Source::Folder(folder.clone()),
        (None, Some(url)) => Source::Web(url.clone()),
        (None, None) => Source::Servers(target::rerouted(snapshot.servers(), &cluster.servers)),
    };
    let before = before.unwrap_or_default();
    let Rollout { spec: old, state, is_seen } = &before;
    // A Fleet that came by kubectl has had no check. One that is being rolled out already is let through.
    if let Err(error) = declared.check_strictly("the cluster's Fleet") {
        ensure!(declared == old.fleet, error);
        io::remark("warning", &error.to_string());
    }
    let mut spec = RolloutSpec { fleet: declared, ..old.clone() };
    let keys = target::resolve(&mut spec, &source, snapshot.variants()).await?;
    let allowed = Allowed { force: args.force, delete_empty_dir_data: args.delete_emptydir_data };
    let flags = Flags { allow_downgrade: args.allow_downgrade, retry: args.retry, allowed };
    let spec = request::complete(spec, &before, flags, billet_server::now());

    snapshot.read_pods(cluster, &spec).await?;
    let plan = snapshot.plan(&spec, keys.as_ref());
    if args.json {
        io::json(&plan);
    } else if plan.refusal.is_none() || plan.is_blocked_by_pods {
        show::plan(&plan, &spec.fleet);
    }
    plan.warnings.iter().for_each(|warning| io::remark("warning", warning));
    if let Some(cause) = &plan.refusal {
        bail!("{cause}");
    }
    let has_work = plan.changes() > 0 || !plan.prune.is_empty() || !state.turns.is_empty();
    if !args.yes {
        if has_work {
            io::remark("note", "nothing was changed; --yes carries this out");
        } else {
            show::check_nobody_is_behind(&plan, None)?;
        }
        return Ok(false);
    }
    if let Some(spec) = fleet_spec {
        reconcile::declare(cluster, spec).await?;
    }
    reconcile::give(cluster, &spec).await?;
    let is_settled = spec == *old && *is_seen && state.is_at_rest() && state.stopped.is_none();
    if is_settled && has_work {
        // The controller looks only every few seconds at a rollout that is at rest.
        tokio::time::sleep(std::time::Duration::from_secs(7)).await;
    }
    let is_watched = !args.no_wait && (has_work || !is_settled);
    if !is_watched {
        show::check_nobody_is_behind(&plan, None)?;
    }
    Ok(is_watched)
}
