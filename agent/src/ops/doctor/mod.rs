//! The host's diagnosis of itself, for its console and for `billet doctor`.

mod judge;
mod observe;
mod writable;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use billet_api::ops::{Finding, Step, Verdict};

pub use self::judge::Standing;
use super::{Node, manage, status, update};

const PART: &str = "doctor";
/// Between looks, while something is wrong and while nothing is.
const WATCHFUL: Duration = Duration::from_secs(12);
const AT_EASE: Duration = Duration::from_secs(60);

pub async fn examine(node: &Node, thorough: bool) -> Vec<Finding> {
    let mut findings = judge::judge(&observe::observe(node, thorough).await);
    let name = manage::name(node);
    findings.iter_mut().for_each(|finding| finding.fix = finding.fix.replace("NAME", &name));
    update(&node.findings, findings.clone());
    findings
}

pub async fn run(node: &Node) -> Result<Infallible> {
    let (mut pause, mut last, mut told) = (WATCHFUL, None, None);
    loop {
        tokio::time::sleep(WATCHFUL).await;
        let _ = tokio::time::timeout(pause - WATCHFUL, status::STIRRED.notified()).await;
        let findings = examine(node, false).await;
        let open = Finding::first_open(&findings);
        // What passes within one look is not worth a line, and neither are the changing numbers of what stays.
        let gist = open.map(|finding| (finding.step, finding.fix.clone()));
        if std::mem::replace(&mut last, gist.clone()) == gist && told != gist {
            told = gist;
            tell(open);
        } else if told != last {
            told = None;
            status::clear(PART);
        }
        pause = if open.is_some_and(|finding| !is_routine(finding)) { WATCHFUL } else { AT_EASE };
    }
}

/// A host can wait for its server or its approval for weeks, and says so anyway.
fn is_routine(finding: &Finding) -> bool {
    let is_waiting = finding.verdict == Verdict::Waiting && matches!(finding.step, Step::Server | Step::Approval);
    is_waiting || is_told_elsewhere(finding)
}

/// These steps gather what other parts have put on the console, and can stay open on a Node that works.
fn is_told_elsewhere(finding: &Finding) -> bool {
    matches!(finding.step, Step::Config | Step::Agent)
}

fn tell(open: Option<&Finding>) {
    let Some(finding) = open.filter(|finding| !is_routine(finding)) else { return status::clear(PART) };
    let line = format!("{}: {}; {}", finding.step.name(), billet_api::text::brief(&finding.detail, 400), finding.fix);
    if finding.verdict == Verdict::Broken { status::problem(PART, line) } else { status::waiting(PART, line) }
}
