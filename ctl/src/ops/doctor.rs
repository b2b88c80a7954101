//! `billet doctor`

use anyhow::{Result, bail};
use billet_api::ops::{Finding, HostCommand, Step, Verdict};
use billet_api::text;
use billet_server::client::review::{Entry, State};
use serde_json::{Value, json};

use super::remote::Absent;
use super::{Reading, Remote, with_host};
use crate::{ClusterArgs, io, show};

pub fn run(cluster: &ClusterArgs, Reading { target, json }: Reading) -> Result<()> {
    with_host(cluster, target, async |remote| {
        let (findings, is_reached) = examine(remote).await?;
        if json {
            io::json(&to_json(remote, &findings, is_reached))
        } else {
            print(&findings)
        }
        match Finding::first_open(&findings) {
            Some(first) => bail!("{} is held up at the step {}", remote.host, first.step.name()),
            None => Ok(()),
        }
    })
}

/// Also returns whether it is the host that says so.
pub async fn examine(remote: &Remote) -> Result<(Vec<Finding>, bool)> {
    match remote.ask(&HostCommand::Doctor).await {
        Ok(findings) => Ok((findings, true)),
        Err(error) => Ok((from_afar(&error.downcast()?, remote.known.as_ref().map(|known| &known.entry)), false)),
    }
}

pub fn to_json(remote: &Remote, findings: &[Finding], is_reached: bool) -> Value {
    json!({ "host": remote.host, "reached": is_reached, "steps": findings, "first": Finding::first_open(findings) })
}

/// What the cluster knows of a host that cannot be asked.
fn from_afar(Absent(cause): &Absent, entry: Option<&Entry>) -> Vec<Finding> {
    let seen = entry.filter(|entry| entry.last_seen.is_some());
    let seen = seen.map(|entry| format!("; it was last seen {}, from {}", show::seen(entry), text::list(entry.source)));
    let judge = |step: Step| match (step, entry.map(|entry| (entry.state, entry.ready))) {
        (Step::Server, known) => (
            Verdict::Broken,
            format!("{cause}{}", seen.as_deref().unwrap_or_default()),
            match known {
                Some((_, Some(true))) => "its Node is Ready, so look at `billet serve` and the way to it",
                _ => "it is off, or cut off at this step or an earlier one; its screen and serial port name the cause",
            },
        ),
        (Step::Approval, Some((State::Approved, _))) => (Verdict::Ok, "it has a Host".into(), ""),
        (Step::Approval, Some(_)) => (Verdict::Waiting, "the host is not approved".into(), "see `billet host show`"),
        (Step::Node, Some((_, Some(true)))) => (Verdict::Ok, "Ready".into(), ""),
        (Step::Node, Some((_, Some(false)))) => (Verdict::Broken, "not Ready".into(), ""),
        _ => (Verdict::Unknown, String::new(), ""),
    };
    let finding = |step: Step| {
        let (verdict, detail, fix) = judge(step);
        Finding { step, verdict, detail, fix: fix.into() }
    };
    Step::ALL.into_iter().filter(|step| *step != Step::Etcd).map(finding).collect()
}

fn print(findings: &[Finding]) {
    for Finding { step, verdict, detail, .. } in findings {
        let (colour, word) = match verdict {
            Verdict::Ok => (32, "ok"),
            Verdict::Waiting => (33, "waiting"),
            Verdict::Broken => (31, "BROKEN"),
            Verdict::Unknown => (2, "-"),
        };
        let line =
            format!("{:12} {} {}", step.name(), io::paint(colour, &format!("{word:8}")), text::brief(detail, 700));
        say!("{}", line.trim_end());
    }
    if let Some(first) = Finding::first_open(findings) {
        say!("\n{} {}", io::paint(1, &format!("Fix {} first:", first.step.name())), text::brief(&first.fix, 400));
    }
}
