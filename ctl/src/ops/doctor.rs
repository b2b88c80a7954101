//! `billet doctor`

use anyhow::{Result, bail, ensure};
use billet_api::ops::{Finding, HostCommand, Step, Verdict};
use billet_api::text;
use billet_server::client::review::{Entry, State};
use serde_json::{Value, json};

use super::many::{self, Choice};
use super::remote::Absent;
use super::{Remote, Survey, with_host};
use crate::{ClusterArgs, io, show};

pub fn run(cluster: &ClusterArgs, Survey { targets, json }: Survey) -> Result<()> {
    let target = match targets.choice()? {
        Choice::One(target) => target,
        Choice::Many(many) => return many.with(cluster, async |remotes| survey(&remotes, json).await),
    };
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

async fn survey(remotes: &[Remote], as_json: bool) -> Result<()> {
    let answers = many::ask_each(remotes, examine).await;
    let (mut objects, mut rows, mut unwell) =
        (Vec::new(), vec![["NAME", "STEP", "FINDING"].map(String::from).to_vec()], 0);
    for (remote, answer) in remotes.iter().zip(answers) {
        let (object, trouble) = match answer {
            Ok((findings, is_reached)) => {
                let first = Finding::first_open(&findings).map(|first| (first.step.name(), first.detail.clone()));
                (to_json(remote, &findings, is_reached), first)
            }
            Err(error) => {
                (json!({ "host": remote.host, "error": format!("{error:#}") }), Some(("-", format!("{error:#}"))))
            }
        };
        unwell += usize::from(trouble.is_some());
        let (step, detail) = trouble.unwrap_or(("-", "all is well".into()));
        objects.push(object);
        rows.push(vec![remote.host.clone(), step.into(), detail]);
    }
    if as_json {
        io::json(&objects)
    } else {
        show::table(&rows)
    }
    ensure!(unwell == 0, "{unwell} of {} hosts are held up; `billet doctor NAME` has the fix", remotes.len());
    Ok(())
}

/// Also returns whether it is the host that says so.
pub async fn examine(remote: &Remote) -> Result<(Vec<Finding>, bool)> {
    if let Some(entry) = remote.known.as_ref().map(|known| &known.entry).filter(|entry| entry.power_off.is_some()) {
        let cause = text::list(entry.first_problem(billet_server::now()).map(|problem| problem.detail));
        return Ok((from_afar(&Absent(cause), Some(entry)), false));
    }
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
    let is_off = entry.is_some_and(|entry| entry.power_off.is_some());
    let judge = |step: Step| match (step, entry.map(|entry| (entry.state, entry.ready))) {
        (Step::Server, known) => (
            Verdict::Broken,
            format!("{cause}{}", seen.as_deref().unwrap_or_default()),
            match known {
                _ if is_off => "switch it on; if it is on, its screen and serial port say why it does not call",
                Some((_, Some(true))) => "its Node is Ready, so look at `billet serve` and the way to it",
                _ => "it is off, or cut off at this step or an earlier one; its screen and serial port name the cause",
            },
        ),
        (Step::Approval, Some((State::Approved, _))) => (Verdict::Ok, "it has a Host".into(), ""),
        (Step::Approval, Some(_)) => (Verdict::Waiting, "the host is not approved".into(), "see `billet host show`"),
        (Step::Node, _) if is_off => (Verdict::Unknown, String::new(), ""),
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
