//! `billet host list`

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use billet_server::client::Cluster;
use billet_server::client::review::Entry;
use billet_server::client::review::selector::Selector;
use billet_server::now;
use serde_json::json;

use crate::ops::many::select;
use crate::show::{self, ListFormat};
use crate::{ClusterArgs, DEADLINE, answered, io};

const LEAST_PAUSE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Only these hosts, such as `group=shops,release!=1.1.0`
    #[arg(short = 'l', long, value_name = "TERMS")]
    selector: Option<Selector>,
    /// Go on, and print each host again when it changes. JSON then has an object on each line
    #[arg(short, long)]
    watch: bool,
    /// How to print them
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: ListFormat,
    /// The same as `--output json`
    #[arg(long, conflicts_with = "output")]
    json: bool,
}

pub fn run(cluster: &ClusterArgs, args: Args) -> Result<()> {
    let (format, is_narrowed) = (if args.json { ListFormat::Json } else { args.output }, args.selector.is_some());
    let selector = args.selector.unwrap_or_default();
    if args.watch {
        ensure!(format != ListFormat::Yaml, "--watch prints a table or JSON");
        return crate::runtime()?.block_on(async { watch(&cluster.connect().await?, &selector, format).await });
    }
    let entries = cluster.with(async |cluster| select(cluster, &selector).await)?;
    if entries.is_empty() && is_narrowed && matches!(format, ListFormat::Table | ListFormat::Wide) {
        io::remark("note", "no host fits the selector");
        return Ok(());
    }
    show::list(&entries, format)
}

/// What counts as a change. Times would change by themselves.
fn gist(entry: &Entry) -> String {
    let problem = entry.first_problem(now()).map(|problem| problem.step);
    format!(
        "{:?}",
        (entry.state, entry.ready, entry.source, entry.group(), &entry.release, &entry.config, problem, &entry.problem)
    )
}

async fn watch(cluster: &Cluster, selector: &Selector, format: ListFormat) -> Result<()> {
    let id = |entry: &Entry| (entry.name.clone(), entry.record.as_ref().map(|record| record.fingerprint()));
    let mut shown: Option<HashMap<_, String>> = None;
    while !io::is_output_closed() {
        let begun = Instant::now();
        match answered(DEADLINE, select(cluster, selector)).await {
            Ok(entries) => {
                let mut lines = show::lines(&show::rows(&entries, format)).into_iter();
                lines
                    .next()
                    .filter(|_| shown.is_none() && format != ListFormat::Json)
                    .inspect(|titles| say!("{titles}"));
                let mut before =
                    shown.replace(entries.iter().map(|entry| (id(entry), gist(entry))).collect()).unwrap_or_default();
                for (entry, line) in
                    entries.iter().zip(lines).filter(|(entry, _)| before.remove(&id(entry)) != Some(gist(entry)))
                {
                    if format == ListFormat::Json { io::json_line(&show::entry_json(entry)) } else { say!("{line}") }
                }
                for (name, fingerprint) in before.into_keys() {
                    let gone = json!({ "name": name, "fingerprint": fingerprint, "state": "gone" });
                    if format == ListFormat::Json { io::json_line(&gone) } else { say!("{name}  gone") }
                }
            }
            Err(error) if shown.is_none() => return Err(error),
            Err(error) => io::remark("warning", &format!("{error:#}; trying again")),
        }
        // A large cluster is asked less often.
        tokio::time::sleep(LEAST_PAUSE.max(4 * begun.elapsed().min(5 * LEAST_PAUSE))).await;
    }
    Ok(())
}
