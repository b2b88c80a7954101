//! `billet disk`

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use billet_api::config::{InstallMode, Volume};
use billet_api::disk::volumes::{Machine, Member, Plan};
use billet_api::disk::{self, Choice, Drive, Preview, lsblk};
use billet_api::input::MAX_DUMP;
use billet_api::text;
use serde_json::{Value, json};

use crate::io;

const REMEDY: &str = "run lsblk as root where udev runs, and name the disk by serial or wwn";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show which disk a host would install to and where its volumes would go, and why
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
    /// Print `disk`, `mirror`, `uncertain`, `reasons`, `disks` and `volumes` as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Command::Explain(args): Command) -> Result<()> {
    io::uses_standard_input(args.config.iter().chain([&args.lsblk]))?;
    let config = crate::config::load_or_default(args.config.as_deref())?;
    let (name, bytes) = io::read_up_to(MAX_DUMP, &args.lsblk)?;
    let mut drives = lsblk::drives(&name, &bytes)?;
    if let Some(medium) = args.boot_medium.as_deref().filter(|medium| *medium != "none") {
        let drive = drives.iter_mut().find(|drive| drive.path == medium);
        drive.with_context(|| format!("--boot-medium: {name} has no disk {medium}"))?.boot_medium = true;
    }

    let Preview { choice: Choice { disk, verdicts }, uncertain } = disk::preview(&config.install, &drives);
    let mirror = disk.as_ref().ok().filter(|_| config.install.mirror.is_some());
    let mirror = mirror.map(|own| disk::mirror::choose(&config, &drives, &[own], own.size >> 20 << 20));
    let mirror_path = mirror.iter().flatten().next().map(|drive| &drive.path);
    let machine = Machine { drives: &drives, system_disk: disk.as_ref().ok().copied(), known: &BTreeMap::new() };
    let plans = machine.plan(&config.volumes);
    let uncertain: Vec<&String> = uncertain.iter().map(|drive| &drive.path).collect();
    let path = disk.as_ref().ok().map(|drive| &drive.path);
    let reasons: Vec<String> = verdicts.iter().map(|(drive, verdict)| format!("{drive}: {verdict}")).collect();
    if args.json {
        let disks: Value = verdicts.iter().map(|(drive, verdict)| describe(drive, verdict)).collect();
        let volumes: Value =
            plans.iter().map(|(name, plan)| describe_volume(name, &config.volumes[name], plan)).collect();
        io::json(&json!({
            "disk": path,
            "mirror": mirror_path,
            "uncertain": uncertain,
            "reasons": reasons,
            "disks": disks,
            "volumes": volumes,
        }));
    } else {
        let otherwise = if uncertain.is_empty() { "none" } else { "unknown" };
        say!("Disk: {}", text::plain(path.map_or(otherwise, String::as_str)));
        reasons.iter().for_each(|reason| say!("  {}", text::brief(reason, 600)));
        if let Some(Ok(drive)) = mirror {
            say!(
                "Mirror: {}{}",
                text::plain(&drive.path),
                if drive.is_foreign() { ", which will be ERASED" } else { "" }
            );
        }
        for (name, plan) in &plans {
            say!("Volume {name}: {}", config.volumes[name].kind());
            steps(plan).iter().for_each(|step| say!("  {}", text::brief(step, 600)));
        }
    }
    let doubt = format!("the host may write to {}; {REMEDY}", text::list(&uncertain));
    let has_data_disks = config.volumes.values().any(|volume| !volume.is_share());
    match disk {
        Err(_) if has_data_disks && config.install.mode == Some(InstallMode::Ram) => {}
        Err(cause) if has_data_disks && config.install.disk.is_none() => {
            bail!("{cause}; the volumes depend on which is the system disk, so give install.disk even if you flash it")
        }
        Ok(_) if uncertain.is_empty() => {}
        Ok(_) => io::remark("warning", &doubt),
        Err(cause) if uncertain.is_empty() => bail!("no disk would be written to: {cause}"),
        Err(cause) => bail!("by these facts {cause}, but {doubt}"),
    }
    if let Some(Err(cause)) = mirror {
        bail!("there would be no mirror: {}", text::brief(&cause, 600));
    }
    match plans.iter().find_map(|(name, plan)| Some((name, plan.as_ref().err()?))) {
        Some((name, cause)) => bail!("volumes.{name}: {}", text::brief(cause, 600)),
        None => Ok(()),
    }
}

fn steps(plan: &Plan<'_>) -> Vec<String> {
    let step = |member: &Member<'_>| match member {
        Member::Found(drive, _) => format!("{}: it is there already, and is kept", drive.path),
        Member::New { drive, size, erases } => {
            let first = if *erases { "ERASED, and then " } else { "" };
            format!("{}: {first}given a partition of {:.1} GB", drive.path, *size as f64 / 1e9)
        }
        Member::Missing(cause) => cause.clone(),
    };
    match plan {
        Ok(members) if members.is_empty() => vec!["a file on DATA, if that can spare the room".into()],
        Ok(members) => members.iter().map(step).collect(),
        Err(cause) => vec![format!("nothing is written: {cause}")],
    }
}

fn describe_volume(name: &str, volume: &Volume, plan: &Plan<'_>) -> Value {
    let members = plan.as_deref().unwrap_or_default();
    let paths = |members: Vec<&Member<'_>>| -> Value {
        members.into_iter().filter_map(Member::drive).map(|drive| drive.path.clone()).collect()
    };
    let erased = members.iter().filter(|member| matches!(member, Member::New { erases: true, .. }));
    json!({
        "name": name, "kind": volume.kind(), "disks": paths(members.iter().collect()), "erases": paths(erased.collect()),
        "error": plan.as_ref().err(), "steps": steps(plan),
    })
}

fn describe(drive: &Drive, verdict: &str) -> Value {
    let Drive { path, size, model, serial, wwn, transport, contents, .. } = drive;
    json!({
        "path": path, "sizeBytes": size, "model": model, "serial": serial, "wwn": wwn, "transport": transport,
        "contents": contents.to_string(), "verdict": verdict,
    })
}
