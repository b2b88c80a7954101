//! `billet logs` and `billet metrics`

use anyhow::Result;
use billet_api::ops::{HostCommand, KEEP_ALIVE, LogQuery};
use billet_api::text;
use serde_json::json;

use super::{Reading, Remote, Target, with_host};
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
    /// Print an object with `line` for each line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
    /// agent, kernel, containerd, kubelet, kube-proxy, steward, audit, or a pod as NAMESPACE/NAME[/CONTAINER]
    #[arg(value_name = "LOG", default_value = "agent", help_heading = None)]
    source: String,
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

pub fn run(cluster: &ClusterArgs, Args { target, source, follow, previous, tail, json }: Args) -> Result<()> {
    with_host(cluster, target, async |remote| {
        let (mut query, mut has_begun) = (LogQuery { source, previous, follow, lines: tail }, false);
        loop {
            let begun = std::time::Instant::now();
            let print = |line: &str| {
                if json {
                    io::json_line(&json!({ "line": line }))
                } else {
                    say!("{line}")
                }
                has_begun = true;
                !io::is_output_closed()
            };
            match read(remote, &HostCommand::Logs(query.clone()), print).await {
                // The server keeps no connection for good.
                Err(error) if follow && std::mem::take(&mut has_begun) | (begun.elapsed().as_secs() > 120) => {
                    io::remark("note", &format!("{error:#}; following again, and lines may be missing"));
                    query.lines = Some(0);
                }
                ended => return ended,
            }
        }
    })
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
