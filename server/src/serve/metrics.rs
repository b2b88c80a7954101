//! The server's metrics. Any pod can read them, so they hold only counts.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::Ordering;

use billet_api::identity::Fingerprint;
use billet_api::ops::Step;
use billet_api::ops::metrics::Page;

use super::service::Service;
use crate::client::view::View;
use crate::crds::rollout::Phase;

/// Hosts say what they run, and must not fill Prometheus with series.
const MAX_RELEASES: usize = 32;

pub fn page(service: &Service) -> String {
    let (mut page, view) = (Page::default(), &service.view);
    let approved = service.approved_fingerprints();
    let unverified = view.hosts.lock().values().filter(|host| host.is_err()).count();
    let [pending, rejected] = [false, true].map(|rejected| {
        let reports = view.reports.lock();
        reports
            .values()
            .flatten()
            .filter(|one| one.rejected == rejected && !approved.contains(&one.statement.fingerprint))
            .count()
    });
    let hosts =
        [("approved", approved.len()), ("pending", pending), ("rejected", rejected), ("unverified", unverified)];
    page.by("billet_hosts", "Hosts in the cluster.", "state", &hosts.map(|(state, count)| (state, count as f64)));
    page.one("billet_hosts_connected", "Hosts that wait at this replica.", service.router.count() as f64);
    page.one(
        "billet_leader",
        "Whether this replica runs the controllers.",
        u8::from(view.leads.load(Ordering::Relaxed)).into(),
    );
    let requests = service.requests().clone();
    let each = |read: fn(&(u64, u64)) -> u64| {
        requests.iter().map(|(route, counts)| (*route, read(counts) as f64)).collect::<Vec<_>>()
    };
    page.by("billet_requests_total", "Requests from hosts and operators.", "route", &each(|counts| counts.0));
    page.by("billet_requests_refused_total", "Those that were refused or failed.", "route", &each(|counts| counts.1));
    add_fleet(&mut page, view, &approved);
    add_rollout(&mut page, view);
    page.process(&std::fs::read_to_string("/proc/self/stat").unwrap_or_default());
    page.0
}

fn add_fleet(page: &mut Page, view: &View, approved: &HashSet<Fingerprint>) {
    let mut releases: BTreeMap<String, f64> = BTreeMap::new();
    let mut problems = Step::ALL.map(|step| (step.name(), 0.0));
    for report in view.reports.lock().values().flatten().filter(|one| approved.contains(&one.statement.fingerprint)) {
        let release = report.update.as_ref().map(|update| update.running.release.to_string());
        let release =
            release.filter(|name| name.len() <= 64 && (releases.len() < MAX_RELEASES || releases.contains_key(name)));
        *releases.entry(release.unwrap_or("unknown".into())).or_default() += 1.0;
        let own = problems
            .iter_mut()
            .filter(|(step, _)| report.problem.as_ref().is_some_and(|problem| problem.step == *step));
        own.for_each(|(_, count)| *count += 1.0);
    }
    let releases: Vec<(&str, f64)> = releases.iter().map(|(name, count)| (&**name, *count)).collect();
    page.by("billet_hosts_by_release", "Approved hosts, by what they run.", "release", &releases);
    page.by(
        "billet_hosts_with_problem",
        "Approved hosts, by the first broken step that they report.",
        "step",
        &problems,
    );

    let mut configs = [("applied", 0.0), ("pending", 0.0), ("failed", 0.0)];
    for tally in view.tallies.lock().values().flatten() {
        let place = if tally.fault.is_empty() { usize::from(tally.applied < tally.hosts) } else { 2 };
        configs[place].1 += 1.0;
    }
    page.by("billet_host_configs", "HostConfigs, by how their hosts have taken them.", "state", &configs);
}

fn add_rollout(page: &mut Page, view: &View) {
    let Some(state) = view.rollout().map(|rollout| rollout.state.clone()) else { return };
    let phases = [
        ("Rolling", Phase::Rolling),
        ("Pruning", Phase::Pruning),
        ("Done", Phase::Done),
        ("Paused", Phase::Paused),
        ("Stopped", Phase::Stopped),
    ];
    let phases = phases.map(|(name, phase)| (name, f64::from(u8::from(phase == state.phase))));
    page.by("billet_rollout_phase", "1 for the phase that the rollout is in.", "phase", &phases);
    let hosts = [
        ("done", state.done.values().sum()),
        ("left", state.left),
        ("updating", state.turns.len()),
        ("late", state.late.len()),
    ];
    page.by("billet_rollout_hosts", "The rollout's hosts.", "state", &hosts.map(|(name, count)| (name, count as f64)));
}
