//! `billet disk`

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use billet_api::config::InstallMode;
use billet_api::disk::{self, Choice, Drive, lsblk};
use billet_api::input::MAX_DUMP;
use billet_api::text;
use serde_json::{Value, json};

use crate::io;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show which disk a host would install to, and why
    Explain(Explain),
}

#[derive(clap::Args)]
pub struct Explain {
    /// The output of `lsblk -J -O -b` (`-` reads standard input)
    #[arg(long, value_name = "FILE")]
    lsblk: PathBuf,
    /// The site config [default: none]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The disk that Billet will be started from, or `none` [default: the one that lsblk ran from]
    #[arg(long, value_name = "PATH")]
    boot_medium: Option<String>,
    /// Print `disk`, `reasons` and `disks` as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Command::Explain(args): Command) -> Result<()> {
    io::uses_standard_input(args.config.iter().chain([&args.lsblk]))?;
    let install = crate::config::load_or_default(args.config.as_deref())?.install;
    let (name, bytes) = io::read_up_to(MAX_DUMP, &args.lsblk)?;
    let mut drives = lsblk::drives(&name, &bytes)?;
    if let Some(medium) = &args.boot_medium {
        drives.iter_mut().for_each(|drive| drive.boot_medium = drive.path == *medium);
        let is_known = medium == "none" || drives.iter().any(|drive| drive.boot_medium);
        ensure!(is_known, "--boot-medium: {name} has no disk {medium}");
    }

    let Choice { disk, verdicts } = disk::choose(&install, &drives);
    let disk = if install.mode == Some(InstallMode::Ram) { Err("install.mode is \"ram\"".into()) } else { disk };
    let path = disk.as_ref().ok().map(|drive| &drive.path);
    let reasons: Vec<String> = verdicts.iter().map(|(drive, verdict)| format!("{drive}: {verdict}")).collect();
    if args.json {
        let disks: Value = verdicts.iter().map(|(drive, verdict)| describe(drive, verdict)).collect();
        say!("{:#}", json!({ "disk": path, "reasons": reasons, "disks": disks }));
    } else {
        say!("Disk: {}", text::plain(path.map_or("none", String::as_str)));
        reasons.iter().for_each(|reason| say!("  {}", text::brief(reason, 600)));
    }
    disk.map(drop).map_err(anyhow::Error::msg).context("no disk would be written to")
}

fn describe(drive: &Drive, verdict: &str) -> Value {
    let Drive { path, size, model, serial, wwn, transport, contents, .. } = drive;
    json!({
        "path": path, "sizeBytes": size, "model": model, "serial": serial, "wwn": wwn, "transport": transport,
        "contents": contents.to_string(), "verdict": verdict,
    })
}
