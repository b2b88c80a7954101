//! `billet hardware`, and the records that `billet image --for` goes by.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use billet_api::arch::Arch;
use billet_api::hardware::{self, lspci};
use billet_api::identity::record::Record;
use billet_api::identity::statement::{Device, Facts};
use billet_api::input::MAX_DUMP;
use billet_api::{stored, text};
use billet_image::catalog::{Catalog, Needs};
use billet_image::inputs::{Inputs, Options};
use serde_json::{Value, json};

use crate::io;
use crate::show::table;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Name the driver of each PCI device of a machine, and say whether an image has it
    Explain(Explain),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("machine").required(true))]
pub struct Explain {
    /// The output of `lspci -nn` (`-` reads standard input)
    #[arg(long, value_name = "FILE", group = "machine")]
    lspci: Option<PathBuf>,
    /// A host's record
    #[arg(long, value_name = "FILE", group = "machine")]
    record: Option<PathBuf>,
    /// A folder that `billet image` has built [default: the default image]
    #[arg(long, value_name = "DIR")]
    image: Option<PathBuf>,
    /// The machine's architecture, for --lspci: `amd64` or `arm64`
    #[arg(long, default_value = "amd64", conflicts_with = "record")]
    arch: Arch,
    /// Use only what the cache holds
    #[arg(long)]
    offline: bool,
    /// Print `devices` as JSON
    #[arg(long)]
    json: bool,
}

struct Verdict<'a> {
    device: Device,
    driver: Option<&'a str>,
    is_in_image: bool,
}

fn facts(path: &Path) -> Result<Facts> {
    let (name, bytes) = io::read(path)?;
    Ok(*Record::parse(&name, &bytes)?.statement.facts)
}

fn architecture(facts: &Facts, path: &Path) -> Result<Arch> {
    facts.architecture.parse().map_err(|cause| anyhow!("{}: architecture: {cause}", path.display()))
}

fn devices(args: &Explain) -> Result<(Arch, Vec<Device>)> {
    if let Some(path) = &args.lspci {
        let (name, bytes) = io::read_up_to(MAX_DUMP, path)?;
        return Ok((args.arch, lspci::devices(&name, &bytes)?));
    }
    let path = args.record.as_deref().context("give --lspci or --record")?;
    let facts = facts(path)?;
    let advice =
        || format!("{}: it lists no devices; get it anew from a host on this release, or use --lspci", path.display());
    Ok((architecture(&facts, path)?, facts.hardware.with_context(advice)?.devices))
}

fn modules_of(image: &Path) -> Result<BTreeSet<String>> {
    let (name, bytes) = io::read(&image.join("manifest.json"))?;
    let manifest: Value = stored::read(&name, &bytes)?;
    serde_json::from_value(manifest["modules"].clone())
        .with_context(|| format!("{name} lists no modules; build it anew"))
}

pub fn run(Command::Explain(args): Command) -> Result<()> {
    let ((arch, devices), own) = (devices(&args)?, args.image.as_deref().map(modules_of).transpose()?);
    let catalog = Catalog::get(&mut Inputs::pinned(&Options { arch, offline: args.offline, ..Options::default() })?)?;
    let modules = own.as_ref().unwrap_or(&catalog.in_default_image);
    let judge = |device: Device| {
        let drivers = hardware::drivers(&catalog.aliases, &device);
        let present = drivers.iter().find(|driver| modules.contains(**driver));
        Verdict { driver: present.or(drivers.first()).copied(), is_in_image: present.is_some(), device }
    };
    let verdicts: Vec<Verdict<'_>> = devices.into_iter().map(judge).collect();
    if args.json {
        let describe = |Verdict { device, driver, is_in_image }: &Verdict<'_>| {
            let kind = Some(&device.kind).filter(|kind| !kind.is_empty());
            json!({ "address": device.address, "id": device.id, "kind": kind, "driver": driver, "inImage": is_in_image })
        };
        io::json(&json!({ "devices": verdicts.iter().map(describe).collect::<Value>() }));
    } else {
        let head = ["ADDRESS", "ID", "KIND", "DRIVER", "IN THE IMAGE"].map(String::from).to_vec();
        table(
            &[head]
                .into_iter()
                .chain(verdicts.iter().map(|verdict| row(&catalog, verdict)))
                .collect::<Vec<Vec<String>>>(),
        );
    }
    let lacking = verdicts.iter().filter(|verdict| hardware::is_vital(&verdict.device) && !verdict.is_in_image);
    let remedy = |verdict: &Verdict<'_>| match verdict.driver {
        Some(driver) => format!("{} needs {driver:?} in image.modules", verdict.device.id),
        None => format!("the kernel has no driver for {}", verdict.device.id),
    };
    let remedies: BTreeSet<String> = lacking.map(remedy).collect();
    if !remedies.is_empty() {
        bail!("the image cannot use every storage and network device: {}", text::brief(&text::list(remedies), 600));
    }
    Ok(())
}

fn row(catalog: &Catalog, Verdict { device, driver, is_in_image }: &Verdict<'_>) -> Vec<String> {
    let standing = match (driver, driver.and_then(|driver| catalog.left_out.get(driver))) {
        _ if *is_in_image => "yes".into(),
        (Some(_), Some(reason)) => format!("NO: {reason}"),
        _ if hardware::is_vital(device) => "NO".into(),
        (Some(_), None) => "no; a node does without it".into(),
        (None, _) => "-".into(),
    };
    let kind = if device.kind.is_empty() { "other" } else { &device.kind };
    vec![device.address.clone(), device.id.clone(), kind.into(), driver.unwrap_or("-").into(), standing]
}

/// What the hosts with these records need, but for those of another architecture. A folder stands for the `.yaml` files in it.
#[cfg_attr(not(linux_commands), expect(dead_code, reason = "only `billet image` asks"))]
pub fn needs(inputs: &mut Inputs, paths: &[PathBuf]) -> Result<Needs> {
    let mut files = Vec::new();
    for path in paths {
        match std::fs::read_dir(path) {
            Ok(entries) => {
                let before = files.len();
                let is_record = |file: &PathBuf| file.extension().is_some_and(|end| end == "yaml" || end == "yml");
                files.extend(entries.flatten().map(|entry| entry.path()).filter(is_record));
                ensure!(files.len() > before, "--for: {} has no .yaml file", path.display());
            }
            Err(_) => files.push(path.clone()),
        }
    }
    let mut all = Vec::new();
    for file in &files {
        let facts = facts(file)?;
        all.extend((architecture(&facts, file)? == inputs.arch()).then_some((file, facts)));
    }
    ensure!(!all.is_empty(), "--for: none of these hosts is {}; see --arch", inputs.arch());
    let (catalog, mut needs) = (Catalog::get(inputs)?, Needs::default());
    for (file, facts) in &all {
        catalog.add_needs(facts, &mut needs).with_context(|| file.display().to_string())?;
    }
    Ok(needs)
}
