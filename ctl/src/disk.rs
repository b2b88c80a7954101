//! `billet disk`

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use billet_api::disk::{self, Choice, Drive, Preview, lsblk};
use billet_api::input::MAX_DUMP;
use billet_api::text;
use serde_json::{Value, json};

use crate::io;

const REMEDY: &str = "run lsblk as root where udev runs, and name the disk by serial or wwn";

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
    /// A disk that will have been flashed with Billet's ISO by then [default: none]
    #[arg(long, value_name = "PATH")]
    boot_medium: Option<String>,
    /// Print `disk`, `uncertain`, `reasons` and `disks` as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Command::Explain(args): Command) -> Result<()> {
    io::uses_standard_input(args.config.iter().chain([&args.lsblk]))?;
    let install = crate::config::load_or_default(args.config.as_deref())?.install;
    let (name, bytes) = io::read_up_to(MAX_DUMP, &args.lsblk)?;
    let mut drives = lsblk::drives(&name, &bytes)?;
    if let Some(medium) = args.boot_medium.as_deref().filter(|medium| *medium != "none") {
        let drive = drives.iter_mut().find(|drive| drive.path == medium);
        drive.with_context(|| format!("--boot-medium: {name} has no disk {medium}"))?.boot_medium = true;
    }

    let Preview { choice: Choice { disk, verdicts }, uncertain } = disk::preview(&install, &drives);
    let uncertain: Vec<&String> = uncertain.iter().map(|drive| &drive.path).collect();
    let path = disk.as_ref().ok().map(|drive| &drive.path);
    let reasons: Vec<String> = verdicts.iter().map(|(drive, verdict)| format!("{drive}: {verdict}")).collect();
    if args.json {
        let disks: Value = verdicts.iter().map(|(drive, verdict)| describe(drive, verdict)).collect();
        io::json(&json!({ "disk": path, "uncertain": uncertain, "reasons": reasons, "disks": disks }));
    } else {
        let otherwise = if uncertain.is_empty() { "none" } else { "unknown" };
        say!("Disk: {}", text::plain(path.map_or(otherwise, String::as_str)));
        reasons.iter().for_each(|reason| say!("  {}", text::brief(reason, 600)));
    }
    let doubt = format!("the host may write to {}; {REMEDY}", text::list(&uncertain));
    match disk {
        Ok(_) if uncertain.is_empty() => {}
        Ok(_) => io::remark("warning", &doubt),
        Err(cause) if uncertain.is_empty() => bail!("no disk would be written to: {cause}"),
        Err(cause) => bail!("by these facts {cause}, but {doubt}"),
    }
    Ok(())
}

fn describe(drive: &Drive, verdict: &str) -> Value {
    let Drive { path, size, model, serial, wwn, transport, contents, .. } = drive;
    json!({
        "path": path, "sizeBytes": size, "model": model, "serial": serial, "wwn": wwn, "transport": transport,
        "contents": contents.to_string(), "verdict": verdict,
    })
}
