//! `billet cluster status` and `snapshots`

use anyhow::{Result, ensure};
use billet_api::name::HostName;
use billet_api::text;
use billet_cluster::{Health, MemberReport};
use serde_json::{Value, json};

use crate::io;
use crate::show::table;

pub type Answer = (HostName, Result<MemberReport>);

fn fault((name, report): &Answer) -> Option<String> {
    match report {
        Err(error) => Some(format!("{error:#}")),
        Ok(MemberReport { health: Health::Down, .. }) => {
            Some(format!("{name}: its etcd is down, or has no majority; see `billet doctor {name}`"))
        }
        Ok(MemberReport { health: Health::Full, .. }) => Some(format!(
            "{name}: etcd is full; if this lasts, delete objects, or raise arguments.etcd.quota-backend-bytes and run \
             `billet cluster init`"
        )),
        Ok(report) => report.snapshot_fault.as_ref().map(|cause| format!("{name}: its snapshot has failed: {cause}")),
    }
}

fn row((name, report): &Answer) -> Vec<String> {
    let Ok(report) = report else { return vec![name.to_string(), "no answer".into()] };
    let health = match report.health {
        Health::Healthy if report.usage.is_some_and(|usage| usage.is_leader) => "healthy, leads",
        Health::Healthy => "healthy",
        Health::Full => "full",
        Health::Down => "down",
    };
    let age = report.last_snapshot.map(|time| text::span(billet_server::now().saturating_sub(time)));
    let snapshot = age.map_or("none".into(), |age| format!("{age} ago"));
    vec![name.to_string(), health.into(), report.usage.map_or("-".into(), |usage| usage.to_string()), snapshot]
}

/// Fails if any member has a fault.
pub fn show(answers: &[Answer], as_json: bool) -> Result<()> {
    if as_json {
        let entry = |answer: &Answer| {
            let mut entry = json!(answer.1.as_ref().cloned().unwrap_or_default());
            (entry["name"], entry["fault"]) = (json!(answer.0), json!(fault(answer)));
            entry
        };
        io::json(&json!({ "members": answers.iter().map(entry).collect::<Value>() }));
    } else {
        let head = ["HOST", "ETCD", "SIZE", "LAST SNAPSHOT"].map(String::from).into();
        table(&[head].into_iter().chain(answers.iter().map(row)).collect::<Vec<_>>());
    }
    let faults: Vec<String> = answers.iter().filter_map(fault).collect();
    ensure!(faults.is_empty(), "{}", faults.join("; "));
    Ok(())
}

pub fn list_snapshots(answers: &[Answer]) -> Result<()> {
    for (_, report) in answers {
        match report {
            Ok(report) => report.snapshots.iter().for_each(|name| say!("{}", text::plain(name))),
            Err(error) => io::remark("warning", &format!("{error:#}")),
        }
    }
    ensure!(answers.iter().any(|(_, report)| report.is_ok()), "no host answers");
    Ok(())
}
