//! The host's diagnosis of itself, for its console and for `billet doctor`.

mod judge;
mod observe;
mod sets;
mod writable;

use std::convert::Infallible;
use std::time::Duration;

use billet_api::ops::{Finding, Problem, Step, Verdict};

use self::judge::{COMPONENT, is_told_elsewhere};
pub use self::observe::Observer;
use super::overview::Overview;
use crate::model::channel::Output;
use crate::model::status;

/// Between looks, while something is wrong and while nothing is.
const WATCHFUL: Duration = Duration::from_secs(12);
const AT_EASE: Duration = Duration::from_secs(60);

pub struct Doctor<'a> {
    pub overview: &'a Overview,
    pub observer: Observer,
    pub findings: Output<Vec<Finding>>,
    /// For the server. It stays as it is while only the numbers in it change.
    pub problem: Output<Option<Problem>>,
}

impl Doctor<'_> {
    /// Unless it is `thorough`, the API server is asked only if there is a sign of trouble.
    pub async fn examine(&self, thorough: bool) -> Vec<Finding> {
        // A watch takes minutes to notice that packets are dropped.
        let was_well = Finding::first_open(&self.findings.get()).is_none_or(is_told_elsewhere);
        let mut findings = judge::judge(&observe::observe(&self.observer, thorough || !was_well).await);
        let name = self.overview.name();
        findings.iter_mut().for_each(|finding| finding.fix = finding.fix.replace("NAME", &name));
        let gist = |all: &[Finding]| Finding::first_open(all).map(|first| (first.step, first.fix.clone()));
        if gist(&findings) != gist(&self.findings.get()) {
            self.problem
                .set(Finding::first_open(&findings).map(|first| Problem::new(first.step.name(), &first.detail)));
        }
        self.findings.set(findings.clone());
        findings
    }
}

pub async fn run(doctor: &Doctor<'_>) -> Infallible {
    let (mut pause, mut last, mut told) = (WATCHFUL, None, None);
    loop {
        tokio::time::sleep(WATCHFUL).await;
        let _ = tokio::time::timeout(pause - WATCHFUL, status::STIRRED.notified()).await;
        let findings = doctor.examine(false).await;
        let open = Finding::first_open(&findings);
        // What passes within one look is not worth a line, and neither are the changing numbers of what stays.
        let gist = open.map(|finding| (finding.step, finding.fix.clone()));
        if std::mem::replace(&mut last, gist.clone()) == gist && told != gist {
            told = gist;
            tell(open);
        } else if told != last {
            told = None;
            status::clear(COMPONENT);
        }
        pause = if open.is_some_and(|finding| !is_routine(finding)) { WATCHFUL } else { AT_EASE };
    }
}

/// A host can wait for its server or its approval for weeks, and says so anyway.
fn is_routine(finding: &Finding) -> bool {
    let is_waiting = finding.verdict == Verdict::Waiting && matches!(finding.step, Step::Server | Step::Approval);
    is_waiting || is_told_elsewhere(finding)
}

fn tell(open: Option<&Finding>) {
    let Some(finding) = open.filter(|finding| !is_routine(finding)) else { return status::clear(COMPONENT) };
    let line = format!("{}: {}; {}", finding.step.name(), billet_api::text::brief(&finding.detail, 400), finding.fix);
    if finding.verdict == Verdict::Broken { status::problem(COMPONENT, line) } else { status::waiting(COMPONENT, line) }
}
