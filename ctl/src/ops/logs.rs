//! `billet logs` and `billet metrics`

use std::future::ready;

use anyhow::{Result, ensure};
use billet_api::ops::{HostCommand, KEEP_ALIVE, LogQuery};
use billet_api::text;
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::many::{Choice, Targets, WIDTH};
use super::{Reading, Remote, with_host};
use crate::{ClusterArgs, io};

#[derive(clap::Args)]
pub struct Args {
    /// Keep printing what is added
    #[arg(short, long, conflicts_with = "previous")]
    follow: bool,
    /// Of the boot before this one; for a pod, of its container's run before this one
    #[arg(short, long)]
    previous: bool,
    /// Only so many of the last lines
    #[arg(short = 'n', long, value_name = "COUNT")]
    tail: Option<usize>,
    /// Only the lines since then: a time such as 90s, 15m or 2h, or a date such as 2027-01-31T08:00:00Z
    #[arg(long, value_name = "WHEN", value_parser = age)]
    since: Option<u32>,
    /// Print an object with `line` for each line, and with `host` if there are many
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    targets: Targets,
    /// agent, kernel, containerd, kubelet, kube-proxy, steward, audit, or a pod as NAMESPACE/NAME[/CONTAINER] [default: agent]
    #[arg(value_name = "LOG", help_heading = None)]
    source: Option<String>,
}

/// In seconds, which mean the same to a host whose clock is wrong.
fn age(text: &str) -> Result<u32, String> {
    let until_now = |then: std::time::SystemTime| then.elapsed().map_err(|_| "this is in the future".to_owned());
    let age =
        humantime::parse_duration(text).ok().map(Ok).or_else(|| humantime::parse_rfc3339(text).ok().map(until_now));
    let age = age.ok_or("expected a time such as 15m, or a date in UTC such as 2027-01-31T08:00:00Z")??;
    Ok(age.as_secs().try_into().unwrap_or(u32::MAX))
}

/// Gives `each` the lines of an answer, as text that cannot act on a terminal, for as long as it returns true.
pub async fn read(remote: &Remote, command: &HostCommand, mut each: impl FnMut(&str) -> bool) -> Result<()> {
    let mut answer = remote.open(command).await?;
    while let Some(bytes) = answer.line().await? {
        let line = String::from_utf8_lossy(&bytes);
        let pieces: Vec<String> = line.trim_end_matches(['\r', '\n']).split('\t').map(text::plain).collect();
        if bytes != [KEEP_ALIVE, b'\n'] && !each(&pieces.join("\t")) {
            break;
        }
    }
    Ok(())
}

pub fn run(
    cluster: &ClusterArgs,
    Args { mut targets, mut source, follow, previous, tail, since, json }: Args,
) -> Result<()> {
    // With a selector, the first word is the log.
    if targets.are_many() && source.is_none() {
        source = targets.host.take();
    }
    let query = LogQuery { source: source.unwrap_or("agent".into()), previous, follow, lines: tail, seconds: since };
    match targets.choice()? {
        Choice::One(target) => with_host(cluster, target, async |remote| {
            print(remote, query, |line| if json { io::json_line(&json!({ "line": line })) } else { say!("{line}") })
                .await
        }),
        Choice::Many(many) => many.with(cluster, async |remotes| print_each(&remotes, &query, json).await),
    }
}

/// Lines come as they arrive, each with its host.
async fn print_each(remotes: &[Remote], query: &LogQuery, json: bool) -> Result<()> {
    ensure!(
        !query.follow || remotes.len() <= WIDTH,
        "{} hosts fit, and at most {WIDTH} can be followed",
        remotes.len()
    );
    let one = async |remote: &Remote| {
        let host = &remote.host;
        let show = |line: &str| {
            if json { io::json_line(&json!({ "host": host, "line": line })) } else { say!("{host}: {line}") }
        };
        print(remote, query.clone(), show)
            .await
            .inspect_err(|error| io::remark("warning", &format!("{host}: {error:#}")))
            .is_err()
    };
    let failed =
        stream::iter(remotes).map(one).buffer_unordered(WIDTH).filter(|has_failed| ready(*has_failed)).count().await;
    ensure!(failed == 0, "{failed} of {} hosts did not give their log", remotes.len());
    Ok(())
}

async fn print(remote: &Remote, mut query: LogQuery, show: impl Fn(&str)) -> Result<()> {
    let mut has_begun = false;
    loop {
        let begun = std::time::Instant::now();
        let print = |line: &str| {
            show(line);
            has_begun = true;
            !io::is_output_closed()
        };
        match read(remote, &HostCommand::Logs(query.clone()), print).await {
            // The server keeps no connection for good.
            Err(error) if query.follow && std::mem::take(&mut has_begun) | (begun.elapsed().as_secs() > 120) => {
                io::remark("note", &format!("{}: {error:#}; following again, and lines may be missing", remote.host));
                (query.lines, query.seconds) = (Some(0), None);
            }
            ended => return ended,
        }
    }
}

pub fn metrics(cluster: &ClusterArgs, Reading { target, json }: Reading) -> Result<()> {
    with_host(cluster, target, async |remote| {
        let mut lines = Vec::new();
        read(remote, &HostCommand::Metrics, |line| {
            lines.push(line.to_owned());
            lines.len() < 10_000
        })
        .await?;
        let samples = lines.iter().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit_once(' '));
        let samples = samples.map(|(name, value)| (name.into(), json!(value.parse::<f64>().ok())));
        if json {
            io::json(&samples.collect::<serde_json::Map<String, _>>())
        } else {
            say!("{}", lines.join("\n"))
        }
        Ok(())
    })
}
