//! Billet's budgets and its boot timeline, beside the least that could boot the same kubelet.

mod carrier;
mod cluster;
mod deltas;
mod floor;
mod rollout;
mod scale;
mod trust;
mod upkeep;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use billet_qemu::vm::{self, Machine, Vm};
use billet_qemu::{Lab, Process, output};
use serde_json::{Value, json};

use crate::support::{Host, Kit, Site, pods};

pub const IMAGE_BUDGET: u64 = 120_000_000;
pub const AGENT_BUDGET: u64 = 6_000_000;
const MEMORY_MIB: u32 = 512;
/// How long the node is left alone before its memory is read.
const IDLE: Duration = Duration::from_secs(60);

/// The steps of a boot, and the console lines that mark them. The last comes from the API server.
const STEPS: [(&str, &str); 6] = [
    ("init", "billet: version"),
    ("identity", "billet: phase identity"),
    ("address", "billet: eth0: "),
    ("enrolled", "billet: phase enrolled"),
    ("kubelet", "billet: phase kubelet"),
    ("ready", ""),
];
const BOOTS: [&str; 3] = ["first_boot", "later_boot", "floor"];

/// Seconds from the firmware's hand-over to each step.
type Timeline = [Option<f64>; 6];

struct Measure {
    name: String,
    value: f64,
    unit: &'static str,
    limit: Option<f64>,
}

fn measure(name: &str, value: f64, unit: &'static str, limit: Option<f64>) -> Measure {
    Measure { name: name.into(), value: (value * 1000.0).round() / 1000.0, unit, limit }
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    Builds,
    Boots,
    Carrier,
    Cluster,
    Deltas,
    Rollout,
    Scale,
    Trust,
    Upkeep,
}

/// Measures the parts in `only`, or all.
pub fn run(kit: &Kit, json: Option<&Path>, only: &[Part]) -> Result<()> {
    if only.is_empty() || only.contains(&Part::Deltas) {
        kit.fetch_for(&["--kubernetes", deltas::BEFORE])?;
    }
    if only.is_empty() || only.contains(&Part::Cluster) {
        kit.fetch_for(&["--control-plane"])?;
    }
    let (mut measures, mut timelines) = (Vec::new(), None);
    let mut run = |part: Part, title: &str, story: &mut (dyn FnMut(&Lab) -> Result<Vec<Measure>> + Send)| {
        if only.is_empty() || only.contains(&part) {
            eprintln!("{title}");
            measures.extend(Lab::run(&kit.labs, "bench", story)?);
        }
        anyhow::Ok(())
    };
    run(Part::Builds, "Building from an empty cache, and again with a config", &mut |lab| builds(kit, lab))?;
    run(Part::Boots, &format!("Booting Billet twice and the floor once, in {MEMORY_MIB} MiB"), &mut |lab| {
        let (memory, times) = boots(kit, lab)?;
        timelines = Some(times);
        Ok(memory)
    })?;
    run(Part::Carrier, "Plugging cables into Billet and into systemd-networkd", &mut |lab| carrier::run(kit, lab))?;
    run(Part::Rollout, "Flashing beside dd, serving a crowd, and netbooting", &mut |lab| rollout::run(kit, lab))?;
    run(Part::Deltas, "Updating, beside the whole image and zstd", &mut |lab| deltas::run(kit, lab))?;
    run(Part::Cluster, "Running a whole cluster on one host of 1 GiB", &mut |lab| cluster::run(kit, lab))?;
    run(Part::Trust, "Booting with Secure Boot and a TPM, and without", &mut |lab| trust::run(kit, lab))?;
    run(Part::Upkeep, "Idling before and after 200 pod starts and 50 link flaps", &mut |lab| upkeep::run(kit, lab))?;
    let mut baseline = 0.0;
    run(Part::Scale, "Enrolling 100 simulated hosts", &mut |lab| scale::few(kit, lab, &mut baseline))?;
    run(Part::Scale, "Enrolling 1,000", &mut |lab| scale::many(kit, lab, baseline))?;

    let report = table(&measures) + &timelines.as_ref().map(timeline_table).unwrap_or_default();
    for (boot, timeline) in BOOTS.iter().zip(timelines.into_iter().flatten()) {
        let reached = STEPS.iter().zip(timeline).filter_map(|((step, _), time)| Some((step, time?)));
        measures.extend(reached.map(|(step, time)| measure(&format!("{boot}_{step}"), time, "s", None)));
    }
    let document = format!(
        "{:#}\n",
        json!({ "accelerator": vm::accelerator(), "measures": measures.iter().map(to_json).collect::<Value>() })
    );
    match json {
        Some(path) if path == Path::new("-") => print!("{document}"),
        Some(path) => {
            print!("{report}");
            std::fs::write(path, document).with_context(|| format!("cannot write {}", path.display()))?;
        }
        None => print!("{report}"),
    }
    let missed: Vec<&str> =
        measures.iter().filter(|m| m.limit.is_some_and(|limit| m.value > limit)).map(|m| &*m.name).collect();
    ensure!(missed.is_empty(), "over budget: {}", missed.join(", "));
    Ok(())
}

/// Neither build downloads or compiles anything, which would flatter the ratio.
fn builds(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    let (cache, out) = (lab.path("cache"), lab.path("image"));
    std::fs::create_dir(&cache)?;
    for folder in ["downloads", "successors"] {
        std::os::unix::fs::symlink(kit.cache.join(folder), cache.join(folder))?;
    }
    let build = |arguments: &[&str]| {
        let start = Instant::now();
        output(kit.build_command(&out).arg("--cache").arg(&cache).args(arguments))
            .map(|_| start.elapsed().as_secs_f64())
    };
    let cold = build(&[])?;
    let again = build(&["--config", &lab.write("site.toml", "version = 1\nnode.name = 'changed'\n")?])?;
    let size = |name: &str| anyhow::Ok(out.join(name).metadata()?.len() as f64 / 1e6);
    Ok(vec![
        measure("image_size", size("billet.efi")? + size("root.erofs")?, "MB", Some(IMAGE_BUDGET as f64 / 1e6)),
        measure("agent_size", size("billet-agent")?, "MB", Some(AGENT_BUDGET as f64 / 1e6)),
        measure("cold_build", cold, "s", None),
        measure("config_rebuild", again, "s", None),
        measure("config_rebuild_share", again / cold, "ratio", Some(0.1)),
    ])
}

fn boots(kit: &Kit, lab: &Lab) -> Result<(Vec<Measure>, [Timeline; 3])> {
    let site = Site::start(kit, lab)?;
    let machine = Machine { memory_mib: MEMORY_MIB, ..site.machine(1, "")? };
    let mut host = Host::boot(lab, &machine)?;
    host.approve(&site)?;
    let first = timeline(&site, &host.vm, &host.name)?;
    host.vm.power_off()?;

    // With the Node gone, Ready is news again.
    site.kubectl(&["delete", "node", &host.name])?;
    let vm = machine.start(lab)?;
    let later = timeline(&site, &vm, &host.name)?;
    site.run(&pods::probe("probe"))?;
    std::thread::sleep(IDLE);
    let memory = vec![
        measure("agent_resident", agent_resident(&site)?, "MiB", Some(12.0)),
        measure("kubelet_resident", resident(&site, "/usr/bin/kubelet")?, "MiB", None),
        measure("ready_node_memory", capacity(&site.get("node", &host.name)?)?, "MiB", Some(MEMORY_MIB.into())),
    ];
    drop(vm);

    let vm = Machine { memory_mib: MEMORY_MIB, ..floor::machine(&site, 2)? }.start(lab)?;
    Ok((memory, [first, later, timeline(&site, &vm, floor::NAME)?]))
}

/// In MiB, as the probe sees it.
fn resident(site: &Site, command: &str) -> Result<f64> {
    let pid = *site.pids("probe", command)?.first().with_context(|| format!("no process is {command}"))?;
    Ok(site.exec("probe", &format!("awk '/VmRSS/ {{ print $2 }}' /proc/{pid}/status"))?.parse::<f64>()? / 1024.0)
}

fn agent_resident(site: &Site) -> Result<f64> {
    Ok(resident(site, "/init")? + resident(site, "/usr/bin/billet-agent node")?)
}

/// The most that a process has held resident, in MiB.
fn peak(process: &Process) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.id()))?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
    Ok(kib.context("no VmHWM")?.parse::<f64>()? / 1024.0)
}

/// A Node's memory, in MiB.
fn capacity(node: &Value) -> Result<f64> {
    let kib = node["status"]["capacity"]["memory"].as_str().and_then(|text| text.strip_suffix("Ki"));
    Ok(kib.context("the Node shows no memory")?.parse::<f64>()? / 1024.0)
}

fn timeline(site: &Site, vm: &Vm, node: &str) -> Result<Timeline> {
    vm.expect("billet: phase kubelet")?;
    for condition in ["--for=create", "--for=condition=Ready"] {
        output(site.cluster.kubectl().args(["wait", "--timeout=300s", condition, "node", node]))?;
    }
    let (ready, start) = (Instant::now(), vm.expect("BdsDxe: starting")?.at);
    let boots = vm.console().iter().filter(|line| line.text.starts_with("BdsDxe: starting")).count();
    ensure!(boots == 1, "the VM booted {boots} times, so its timeline means nothing");
    let time = |mark: &str| if mark.is_empty() { Some(ready) } else { vm.find(mark).map(|line| line.at) };
    Ok(STEPS.map(|(_, mark)| Some((time(mark)? - start).as_secs_f64())))
}

fn to_json(measure: &Measure) -> Value {
    let mut value = json!({ "name": measure.name, "value": measure.value, "unit": measure.unit });
    if let Some(limit) = measure.limit {
        value["limit"] = limit.into();
    }
    value
}

fn table(measures: &[Measure]) -> String {
    let row = |Measure { name, value, unit, limit }: &Measure| {
        let verdict = limit.map(|limit| format!("at most {limit}: {}", if *value <= limit { "met" } else { "MISSED" }));
        format!("{}\n", format!("{name:24} {value:8.3} {unit:6} {}", verdict.unwrap_or_default()).trim_end())
    };
    measures.iter().map(row).collect()
}

fn timeline_table(timelines: &[Timeline; 3]) -> String {
    let mut text =
        format!("\nSeconds from the boot loader's start, one run each, under {}:\n{:12}", vm::accelerator(), "");
    text.extend(STEPS.map(|(step, _)| format!("{step:>10}")));
    for (boot, timeline) in BOOTS.iter().zip(timelines) {
        text += &format!("\n{boot:12}");
        text.extend(timeline.map(|time| format!("{:>10}", time.map_or("-".into(), |time| format!("{time:.1}")))));
    }
    text + "\n"
}
