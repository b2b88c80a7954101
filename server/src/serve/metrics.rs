//! The server's metrics. Any pod can read them, so they hold only counts.

use std::sync::atomic::Ordering;

use billet_api::ops::metrics::Page;

use super::service::Service;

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
    page.process(&std::fs::read_to_string("/proc/self/stat").unwrap_or_default());
    page.0
}
