//! `billet support`: what a host says of itself, in one archive.
//!
//! It takes no config, no pod's log and nothing from STATE. The host blanks its own secrets in what it sends.

use std::path::PathBuf;

use anyhow::{Context, Result};
use billet_api::enrol::control_plane::MANAGER;
use billet_api::ops::{HostCommand, LOGS, LogQuery, NetState, Status};
use billet_api::text;
use billet_files::Draft;
use flate2::Compression;
use flate2::write::GzEncoder;

use super::{Remote, Target, doctor, logs, with_host};
use crate::{ClusterArgs, io, show};

/// A host's own limit is less.
const MAX_LOG: usize = 4 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The new file to write [default: billet-support-HOST-TIME.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    target: Target,
}

pub fn run(cluster: &ClusterArgs, Args { target, out }: Args) -> Result<()> {
    with_host(cluster, target, async |remote| {
        let now = billet_server::now();
        let folder = format!("billet-support-{}-{}", remote.host, text::timestamp(now).replace([':', '-'], ""));
        let folder = folder.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        let path = out.unwrap_or_else(|| format!("{folder}.tar.gz").into());
        anyhow::ensure!(!path.exists(), "{} is there already", path.display());
        let files = gather(remote).await?;
        let write = || {
            let mut archive = tar::Builder::new(GzEncoder::new(Draft::beside(&path)?, Compression::default()));
            for (name, contents) in &files {
                let (mut header, contents) = (tar::Header::new_gnu(), blank(contents));
                header.set_size(contents.len() as u64);
                header.set_mode(0o644);
                header.set_mtime(now);
                archive.append_data(&mut header, format!("{folder}/{name}"), contents.as_bytes())?;
            }
            archive.into_inner()?.finish()?.create(0o600)
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        say!("{}", path.display());
        Ok(())
    })
}

async fn gather(remote: &Remote) -> Result<Vec<(String, String)>> {
    let status: Status = remote.ask(&HostCommand::Status).await?;
    let (net, (findings, is_reached)) =
        (remote.ask::<NetState>(&HostCommand::Net).await?, doctor::examine(remote).await?);
    let mut files = vec![
        ("status.json".into(), io::pretty_json(&status)),
        ("net.json".into(), io::pretty_json(&net)),
        ("doctor.json".into(), io::pretty_json(&doctor::to_json(remote, &findings, is_reached))),
    ];
    files.extend(
        remote.known.as_ref().map(|known| ("host.json".into(), io::pretty_json(&show::entry_json(&known.entry)))),
    );
    let mut commands = vec![("metrics.txt".into(), HostCommand::Metrics)];
    let has_manager = status.services.iter().any(|service| service.name == MANAGER);
    for (folder, previous) in [("logs", false), ("logs/previous", true)] {
        let query = |name: &str| LogQuery { source: name.into(), previous, ..LogQuery::default() };
        let names = LOGS
            .iter()
            .chain(has_manager.then_some(&MANAGER))
            .filter(|_| !previous || !status.last_shutdown.is_empty());
        commands.extend(names.map(|name| (format!("{folder}/{name}.log"), HostCommand::Logs(query(name)))));
    }
    for (name, command) in commands {
        let mut contents = String::new();
        let keep = |line: &str| {
            contents.extend([line, "\n"]);
            contents.len() < MAX_LOG
        };
        if let Err(error) = logs::read(remote, &command, keep).await {
            io::remark("warning", &format!("{name} is not whole: {error:#}"));
        }
        files.push((name, contents));
    }
    Ok(files)
}

/// Takes out what looks like a secret, whoever's it is: private keys, JSON web tokens, and the logins in URLs.
fn blank(contents: &str) -> String {
    let secrets =
        r"(?s)-----BEGIN[A-Z ]* PRIVATE KEY-----.*?(?:KEY-----|\z)|eyJ[\w-]+\.[\w-]+\.[\w-]+|(://)[^/\s@]+(@)";
    regex_lite::Regex::new(secrets).expect("the pattern is valid").replace_all(contents, "${1}[secret]${2}").into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn keys_tokens_and_logins_are_blanked() {
        let log =
            "a -----BEGIN EC PRIVATE KEY-----\nMHc\n-----END EC PRIVATE KEY----- b eyJh.eyJp.c-_2 http://u:p@h/x@y";
        assert_eq!(super::blank(log), "a [secret] b [secret] http://[secret]@h/x@y");
    }
}
