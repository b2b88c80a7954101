//! `billet status` and `billet net HOST`

use anyhow::{Result, ensure};
use billet_api::ops::{HostCommand, Level, NetState, ServiceState, Space, Status, VolumeState};
use billet_api::release::update::Report;
use billet_api::text::{list, span};
use serde_json::json;

use super::many::{self, Choice};
use super::{Reading, Remote, Survey, with_host};
use crate::ClusterArgs;
use crate::show::{row, table};

pub fn status(cluster: &ClusterArgs, Survey { targets, json }: Survey) -> Result<()> {
    let target = match targets.choice()? {
        Choice::One(target) => target,
        Choice::Many(many) => return many.with(cluster, async |remotes| survey(&remotes, json).await),
    };
    with_host(cluster, target, async |remote| {
        let status: Status = remote.ask(&HostCommand::Status).await?;
        if json {
            crate::io::json(&status)
        } else {
            show_status(&status)
        }
        Ok(())
    })
}

async fn survey(remotes: &[Remote], as_json: bool) -> Result<()> {
    let answers: Vec<Result<Status>> =
        many::ask_each(remotes, async |remote| remote.ask(&HostCommand::Status).await).await;
    let all = remotes.iter().map(|remote| &remote.host).zip(&answers);
    if as_json {
        let object = |(host, answer): (_, &Result<Status>)| match answer {
            Ok(status) => json!({ "host": host, "status": status }),
            Err(error) => json!({ "host": host, "error": format!("{error:#}") }),
        };
        crate::io::json(&all.map(object).collect::<Vec<_>>());
    } else {
        let cells = |(host, answer): (&String, &Result<Status>)| match answer {
            Ok(status) => {
                let troubled =
                    list(status.parts.iter().filter(|part| part.level >= Level::Problem).map(|part| &part.name));
                let running = list(status.update.as_ref().map(|report| &report.running.release));
                [host.clone(), running, status.phase.clone(), span(status.uptime_seconds), space(status.data), troubled]
            }
            Err(error) => [host, "", "no answer", "", "", &format!("{error:#}")].map(String::from),
        };
        let rows = [["NAME", "RELEASE", "PHASE", "UP FOR", "DATA", "PROBLEMS"].map(String::from)]
            .into_iter()
            .chain(all.map(cells));
        table(&Vec::from_iter(
            rows.map(|row| row.map(|cell| if cell.is_empty() { "-".into() } else { cell }).to_vec()),
        ));
    }
    let silent = answers.iter().filter(|answer| answer.is_err()).count();
    ensure!(silent == 0, "{silent} of {} hosts gave no answer", remotes.len());
    Ok(())
}

pub fn net(cluster: &ClusterArgs, Reading { target, json }: Reading) -> Result<()> {
    with_host(cluster, target, async |remote| {
        let net: NetState = remote.ask(&HostCommand::Net).await?;
        if json {
            crate::io::json(&net)
        } else {
            show_net(&net)
        }
        Ok(())
    })
}

/// A table with a blank line above it, unless it has no rows.
fn section(head: &[&str], rows: impl Iterator<Item = Vec<String>>) {
    let mut rows: Vec<Vec<String>> = [head.iter().map(ToString::to_string).collect()].into_iter().chain(rows).collect();
    rows.iter_mut().flatten().filter(|cell| cell.is_empty()).for_each(|cell| cell.push('-'));
    if rows.len() > 1 {
        say!("");
        table(&rows);
    }
}

fn release(report: &Report) -> String {
    let trial = if report.trial.is_some() { ", on trial" } else { "" };
    let previous = report.previous.as_ref().map(|release| format!("; {release} is in the other slot"));
    format!("{}{trial}{}", report.running.release, previous.unwrap_or_default())
}

fn space(space: Option<Space>) -> String {
    let gigabytes = |bytes: u64| bytes as f64 / 1e9;
    let describe =
        |space: Space| format!("{:.1} of {:.1} GB free", gigabytes(space.free_bytes), gigabytes(space.total_bytes));
    space.map(describe).unwrap_or_default()
}

/// What a problem is, the table of parts says.
fn volume(volume: &VolumeState) -> Vec<String> {
    let state = match (volume.open, &volume.problem) {
        (true, None) => "open",
        (true, Some(_)) => "open, with a PROBLEM",
        (false, _) => "NOT OPEN",
    };
    let kind = format!("{}{}", volume.kind, if volume.encrypted { ", encrypted" } else { "" });
    vec![volume.name.clone(), state.into(), kind, list(&volume.disks), space(volume.space)]
}

fn show_status(status: &Status) {
    let health = &status.health;
    let mut rows = vec![
        row("Name", &status.name),
        row("Fingerprint", &status.fingerprint),
        row("Version", format!("Billet {}, Kubernetes {}", status.version, status.kubernetes)),
        row("Release", status.update.as_ref().map(release).unwrap_or_default()),
        row("Phase", &status.phase),
        row("Up for", span(status.uptime_seconds)),
        row("Last shutdown", &status.last_shutdown),
        row("Node IPs", list(&status.node_ips)),
        row("DATA", space(status.data)),
        row("Temperatures", list(health.temperatures.iter().map(|one| format!("{} {} °C", one.sensor, one.celsius)))),
        row(
            "ECC errors",
            list(health.memory_errors.map(|all| format!("{} corrected, {} not", all.corrected, all.uncorrected))),
        ),
        row("Disk wear", list(health.disks.iter().map(|one| format!("{} {} %", one.disk, one.percent_used)))),
        row("Microcode", &health.microcode),
    ];
    rows.retain(|row| !row[1].is_empty());
    table(&rows);
    section(&["VOLUME", "STATE", "KIND", "DISKS", "SPACE"], status.volumes.iter().map(volume));
    let service = |service: &ServiceState| {
        let state = match service.pid {
            _ if service.is_crash_looping(status.uptime_seconds) => "crashing".into(),
            Some(_) => format!("up for {}", span(status.uptime_seconds.saturating_sub(service.started_seconds))),
            None => "stopped".into(),
        };
        vec![service.name.clone(), state, service.restarts.to_string(), service.last_exit.clone().unwrap_or_default()]
    };
    section(&["SERVICE", "STATE", "RESTARTS", "LAST EXIT"], status.services.iter().map(service));
    let mut parts = status.parts.clone();
    parts.sort_by_key(|part| std::cmp::Reverse(part.level));
    let parts = parts.into_iter().map(|part| {
        let level = json!(part.level).as_str().unwrap_or_default().to_owned();
        vec![
            part.name,
            if part.level >= Level::Problem { level.to_uppercase() } else { level },
            span(part.seconds),
            part.message,
        ]
    });
    section(&["PART", "STATE", "FOR", "MESSAGE"], parts);
}

fn show_net(net: &NetState) {
    let mut rows = vec![row("Node IPs", if net.node_ips.is_empty() { "none yet".into() } else { list(&net.node_ips) })];
    rows.extend(net.reasons.iter().map(|reason| row("", reason)));
    rows.push(row("DNS", if net.dns.is_empty() { "none".into() } else { list(&net.dns) }));
    table(&rows);
    let links = net.links.iter().map(|link| {
        let (carrier, master) = (if link.carrier { "yes" } else { "no" }.into(), list(&link.master));
        vec![
            link.name.clone(),
            link.kind.clone(),
            link.mac.clone(),
            carrier,
            link.mtu.to_string(),
            master,
            list(&link.addresses),
        ]
    });
    section(&["LINK", "KIND", "MAC", "CARRIER", "MTU", "MEMBER OF", "ADDRESSES"], links);
    let leases = net
        .leases
        .iter()
        .map(|lease| vec![lease.address.to_string(), lease.link.clone(), list(lease.server), span(lease.seconds_left)]);
    section(&["LEASE", "LINK", "SERVER", "LEFT"], leases);
    let routes = net
        .routes
        .iter()
        .map(|route| vec![route.to.to_string(), list(route.via), route.link.clone(), route.metric.to_string()]);
    section(&["ROUTE", "VIA", "LINK", "METRIC"], routes);
    let rules = net
        .firewall
        .iter()
        .map(|one| vec![one.name.clone(), one.admitted.to_string(), one.dropped.to_string(), one.rule.clone()]);
    section(&["FIREWALL", "ADMITTED", "DROPPED", "RULE"], rules);
    section(&["TUNNEL", "PUBLIC KEY"], net.tunnels.iter().map(|one| vec![one.link.clone(), one.public_key.clone()]));
    let peers = net.tunnels.iter().flat_map(|tunnel| tunnel.peers.iter().map(move |peer| (&tunnel.link, peer)));
    let peers = peers.map(|(link, peer)| vec![peer.name.clone(), link.clone(), peer.path.clone(), list(peer.endpoint)]);
    section(&["PEER", "TUNNEL", "PATH", "ENDPOINT"], peers);
}
