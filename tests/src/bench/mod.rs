//! Billet's budgets and targets, each beside a baseline from the same run.

mod baseline;
mod boots;
pub mod builds;
mod carrier;
mod cluster;
mod crowd;
mod deltas;
mod fleet;
mod floor;
mod memory;
mod mesh;
mod outage;
mod pod_starts;
mod policy;
mod report;
mod rollout;
mod scale;
mod stock;
mod trust;
mod upkeep;

use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use billet_qemu::{Lab, vm};
use serde_json::{Value, json};

use self::memory::{agent_resident, capacity, peak};
use self::report::{Measure, measure, target};
use crate::support::package::Home;
use crate::support::{Kit, Site};

const MEMORY_MIB: u32 = 512;
/// The budget for PID 1 and its child. Most of it is their one program, whose pages count twice.
const RESIDENT_MIB: f64 = 15.0;
/// How long a node is left alone before its memory is read.
const IDLE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    Builds,
    Boots,
    Memory,
    Carrier,
    Cluster,
    Crowd,
    Deltas,
    Fleet,
    Lab,
    Mesh,
    Outage,
    Pods,
    Policy,
    Rollout,
    Scale,
    Tailored,
    Trust,
    Upkeep,
}

/// How long this machine's processors have worked, and how long a hypervisor has kept them from it.
fn ticks() -> Result<[f64; 2]> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let counts: Vec<f64> = stat.split_whitespace().skip(1).map_while(|word| word.parse().ok()).collect();
    let [user, nice, system, _, _, _, _, stolen, ..] = counts[..] else { bail!("/proc/stat has too few counts") };
    Ok([user + nice + system, stolen])
}

/// How often the API server has been asked for a list of all of a resource, since it started.
fn lists(site: &Site, resource: &str) -> Result<f64> {
    let (page, resource) = (site.kubectl(&["get", "--raw=/metrics"])?, format!("resource=\"{resource}\""));
    let marks = ["apiserver_request_total{", &resource, "scope=\"cluster\"", "verb=\"LIST\""];
    let counts = page.lines().filter(|line| marks.iter().all(|mark| line.contains(mark)));
    let counts: Vec<f64> = counts.filter_map(|line| line.rsplit(' ').next()?.parse().ok()).collect();
    ensure!(!counts.is_empty(), "the API server counts no lists with {resource}");
    Ok(counts.iter().sum())
}

/// Shows a part's figures as progress.
fn shown(measures: Vec<Measure>) -> Vec<Measure> {
    measures.iter().for_each(|measure| eprint!("  {}", measure.row()));
    measures
}

/// Measures the parts in `only`, or all, with the package's `billet`, which is optimised.
pub fn run(kit: &Kit, json: Option<&Path>, only: &[Part], rounds: u8) -> Result<()> {
    let home = Home::new(kit)?;
    let kit = &Kit { billet: home.billet(), ..kit.clone() };
    let is_chosen = |part: Part| only.is_empty() || only.contains(&part);
    for (part, arguments) in [
        (Part::Builds, &["--drivers=virtual"][..]),
        (Part::Deltas, &["--kubernetes", deltas::BEFORE]),
        (Part::Cluster, &["--control-plane"]),
    ] {
        is_chosen(part).then(|| kit.fetch_for(arguments)).transpose()?;
    }
    is_chosen(Part::Boots).then(|| kit.released().fetch_for(&[])).transpose()?;
    is_chosen(Part::Lab).then(|| billet_lab::tools::fetch(false)).transpose()?;
    let (mut measures, picture, [busy, stolen]) = (Vec::new(), OnceLock::new(), ticks()?);
    std::fs::create_dir_all(&kit.labs)?;
    let scratch = tempfile::tempdir_in(&kit.labs)?;
    if is_chosen(Part::Builds) {
        eprintln!("Building from an empty cache, and then in turns with mmdebstrap");
        measures.extend(shown(builds::run(kit, scratch.path(), rounds)?));
    }
    let tree = scratch.path().join(stock::NAME);
    (is_chosen(Part::Boots) || is_chosen(Part::Pods)).then(|| stock::bootstrap(&tree)).transpose()?;

    let mut failed: Vec<String> = Vec::new();
    let mut run = |part: Part, title: &str, story: &(dyn Fn(&Lab) -> Result<Vec<Measure>> + Sync)| {
        if is_chosen(part) {
            eprintln!("{title}");
            // WireGuard binds each peer's sending to one CPU, by the peer's number, so that two links would not be alike.
            vm::emulate_two_cpus(part != Part::Mesh);
            let mut result = Lab::run(&kit.labs, "bench", story);
            if result.as_ref().is_err_and(|error| error.to_string().contains("Oops: int3")) {
                eprintln!("The emulator ran code that the kernel had already patched; starting this part over");
                result = Lab::run(&kit.labs, "bench", story);
            }
            // A whole run takes hours, so neither a part's failure nor Ctrl-C may cost the others.
            match result {
                Ok(found) => measures.extend(shown(found)),
                Err(error) => {
                    eprintln!("{error:#}");
                    failed.push(title.to_owned());
                }
            }
        }
    };
    run(Part::Tailored, "Building an image for one VM", &|lab| builds::tailored(kit, lab));
    run(Part::Boots, "Booting Billet, its last release, the stock system and the floor in turns", &|lab| {
        boots::run(kit, lab, &tree, rounds).map(|(measures, bars)| {
            picture.get_or_init(|| bars);
            measures
        })
    });
    run(Part::Pods, "Starting pods on Billet and on the stock system in turns", &|lab| {
        pod_starts::run(kit, lab, &tree)
    });
    run(Part::Memory, "Keeping a pod for five minutes in a small VM", &|lab| memory::run(kit, lab));
    run(Part::Carrier, "Plugging cables into Billet and into systemd-networkd", &|lab| carrier::run(kit, lab));
    run(Part::Rollout, "Flashing beside dd, serving a crowd, and netbooting", &|lab| rollout::run(kit, lab));
    run(Part::Deltas, "Updating, beside the whole image and zstd", &|lab| deltas::run(kit, lab));
    run(Part::Cluster, "Running a whole cluster on one host of 1 GiB", &|lab| cluster::run(kit, lab));
    run(Part::Trust, "Booting with Secure Boot and a TPM, and without", &|lab| trust::run(kit, lab));
    run(Part::Upkeep, "Idling before and after 200 pod starts and 50 link flaps", &|lab| upkeep::run(kit, lab));
    run(Part::Policy, "Enforcing 500 policies among 5,000 pods", &|lab| policy::run(kit, lab));
    run(Part::Mesh, "Sending through the mesh and through plain WireGuard", &|lab| mesh::run(kit, lab));
    run(Part::Lab, "Starting `billet lab` from the package", &|_| fleet::lab_up(kit, rounds));
    run(Part::Fleet, "Asking one host among 50, and among 5,000", &|lab| fleet::large(kit, lab));
    run(Part::Outage, "Taking the API server away for a minute, twice", &|lab| outage::run(kit, lab));
    let baseline = OnceLock::new();
    run(Part::Scale, "Enrolling 100 simulated hosts", &|lab| scale::few(kit, lab, &baseline));
    run(Part::Scale, "Enrolling 1,000", &|lab| scale::many(kit, lab, *baseline.get().context("no baseline")?));
    let pace = OnceLock::new();
    run(Part::Crowd, "Approving 1,000 hosts from a list", &|lab| crowd::few(kit, lab, &pace));
    run(Part::Crowd, "Approving 10,000, and serving them", &|lab| {
        crowd::many(kit, lab, *pace.get().context("no pace")?)
    });

    let [busy, stolen] = ticks().map(|now| [now[0] - busy, now[1] - stolen])?;
    measures.push(measure("stolen_time", 100.0 * stolen / (busy + stolen), "%", None));
    let accelerator = vm::accelerator();
    let rows: String = measures.iter().map(Measure::row).collect();
    let picture = picture.into_inner().unwrap_or_default();
    let report = format!("VMs ran under {accelerator}.\n{rows}{picture}");
    let figures: Value = measures.iter().map(Measure::to_json).collect();
    let document = format!("{:#}\n", json!({ "accelerator": accelerator, "measures": figures }));
    match json {
        Some(path) if path == Path::new("-") => print!("{document}"),
        Some(path) => {
            print!("{report}");
            std::fs::write(path, document).with_context(|| format!("cannot write {}", path.display()))?;
        }
        None => print!("{report}"),
    }
    ensure!(failed.is_empty(), "these parts have failed:\n{}", failed.join("\n"));
    within_budgets(&measures)
}

pub fn within_budgets(measures: &[Measure]) -> Result<()> {
    let missed: String = measures.iter().filter(|measure| measure.fails()).map(Measure::row).collect();
    ensure!(missed.is_empty(), "over budget:\n{}", missed.trim_end());
    Ok(())
}
