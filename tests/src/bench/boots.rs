//! Boots, reboots and idle memory of Billet, its last release, the stock system and the floor, in turns on one control plane.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use billet_qemu::network::{DHCP4, SLAAC};
use billet_qemu::vm::{self, Machine, Vm};
use billet_qemu::{Lab, output};
use serde_json::json;

use super::report::{self, Runs};
use super::{Measure, floor, stock, target};
use crate::support::{Host, Kit, Plan, Site, pods};

/// Has the kernel's EFI stub speak, whose last act before it starts the kernel is to load the initramfs.
const ARGUMENTS: &str = "efi=debug";
const KERNEL_START: &str = "EFI stub: Loaded initrd";
/// The steps of a boot: their names, the console lines that end them, and their marks in the picture.
const STEPS: [(&str, &str, char); 4] = [
    ("init", "billet: version", '.'),
    ("identity", "billet: phase identity", '-'),
    ("address", "billet: eth0: ", '+'),
    ("kubelet", "billet: phase kubelet", '='),
];
const LEGEND: &str = "Until: . init   - identity   + an address   = kubelet is started   # Ready";
/// How long a node is left alone before its memory is read.
const SETTLING: Duration = Duration::from_secs(15);
/// Prints the line `$wanted` of the memory summary of each process that is neither Kubernetes's nor a pod's, in KiB.
const OWN_MEMORY: &str = "for p in /proc/[0-9]*; do read name < $p/comm; read group < $p/cgroup; \
    case $name$group in containerd*|kubelet*|kube-proxy*|*kubepods*) continue;; esac; \
    while read key size rest; do [ $key = $wanted: ] && echo $size; done < $p/smaps_rollup; done 2> /dev/null; true";

#[derive(Default)]
struct Figures {
    steps: [Runs; 4],
    ready: Runs,
    reboot: Runs,
    memory: Runs,
    anonymous: Runs,
}

impl Figures {
    /// `meanwhile` gets the machine once it is on.
    fn boot(&mut self, site: &Site, machine: &Machine, meanwhile: impl FnOnce(Vm) -> Result<Vm>) -> Result<Vm> {
        let mut machine = machine.clone();
        machine.kernel_arguments(ARGUMENTS);
        machine.loader_arguments(ARGUMENTS);
        let (vm, ready) = until_ready(site, || meanwhile(machine.start(site.lab)?))?;
        let starts = vm.console().iter().filter(|line| line.text.contains(KERNEL_START)).count();
        ensure!(starts == 1, "the kernel started {starts} times, so the timeline means nothing");
        let start = vm.expect(KERNEL_START)?.at;
        vm.expect("billet: phase kubelet")?;
        for (runs, (_, mark, _)) in self.steps.iter_mut().zip(STEPS) {
            vm.find(mark).inspect(|line| runs.add_time(line.at - start));
        }
        self.ready.add_time(ready - start);
        Ok(vm)
    }

    /// Both systems take Ctrl-Alt-Del as the command for an orderly reboot.
    fn reboot(&mut self, site: &Site, vm: &Vm) -> Result<()> {
        let keys = ["ctrl", "alt", "delete"].map(|key| json!({ "type": "qcode", "data": key }));
        let (start, ready) =
            until_ready(site, || vm.qmp("send-key", json!({ "keys": keys })).map(|()| Instant::now()))?;
        self.reboot.add_time(ready - start);
        Ok(())
    }

    fn idle(&mut self, site: &Site, node: &str) -> Result<()> {
        let mut probe = pods::probe("probe");
        probe["spec"]["nodeName"] = node.into();
        site.run(&probe)?;
        std::thread::sleep(SETTLING);
        for (runs, line) in [(&mut self.memory, "Pss"), (&mut self.anonymous, "Pss_Anon")] {
            let sizes = site.exec("probe", &format!("wanted={line}; {OWN_MEMORY}"))?;
            ensure!(sizes.lines().count() >= 2, "the probe saw no processes");
            runs.add(sizes.lines().map(str::parse::<f64>).sum::<Result<f64, _>>()? / 1024.0);
        }
        site.kubectl(&["delete", "pod", "probe"]).map(drop)
    }

    fn measures(&self, system: &str) -> Vec<Measure> {
        let steps = STEPS.iter().map(|(step, ..)| *step).zip(&self.steps);
        let times =
            steps.chain([("ready", &self.ready), ("reboot", &self.reboot)]).map(|(name, runs)| (name, runs, "s"));
        let sizes = [("idle_memory", &self.memory, "MiB"), ("idle_anonymous", &self.anonymous, "MiB")];
        let taken = times.chain(sizes).filter(|(_, runs, _)| !runs.median().is_nan());
        let limit = |name: &str| (system == "later_boot" && name == "idle_memory").then_some(9.0);
        taken.map(|(name, runs, unit)| runs.measure(&format!("{system}_{name}"), unit, limit(name))).collect()
    }

    fn bar(&self) -> Vec<(char, f64)> {
        let steps = STEPS.iter().zip(&self.steps).map(|((.., mark), runs)| (*mark, runs.median()));
        steps.chain([('#', self.ready.median())]).collect()
    }
}

/// Acts, and returns when the API server shows a Node that is Ready in a boot that it had not seen.
fn until_ready<T>(site: &Site, act: impl FnOnce() -> Result<T>) -> Result<(T, Instant)> {
    let known = site.kubectl(&["get", "nodes", "-o", "jsonpath={.items[*].status.nodeInfo.bootID}"])?;
    let form = r#"jsonpath={.status.conditions[?(@.type=="Ready")].status} {.status.nodeInfo.bootID}{"\n"}"#;
    let mut kubectl = site.cluster.kubectl();
    kubectl.args(["get", "nodes", "--watch", "--request-timeout=300s", "-o", form]);
    let mut watch = kubectl.stdout(Stdio::piped()).spawn()?;
    let lines = BufReader::new(watch.stdout.take().context("no pipe")?).lines().map_while(Result::ok);
    let is_news = move |line: &String| line.strip_prefix("True ").is_some_and(|boot| !known.contains(boot));
    let reader = std::thread::spawn(move || { lines }.find(is_news).map(|_| Instant::now()));
    let result = act().and_then(|value| Ok((value, reader.join().ok().flatten().context("no Node got Ready")?)));
    watch.kill().and_then(|()| watch.wait())?;
    result
}

/// Returns the picture too. `tree` is the stock system's.
pub fn run(kit: &Kit, lab: &Lab, tree: &Path, rounds: u8) -> Result<(Vec<Measure>, String)> {
    let site = Site::with(kit, lab, &Plan { dnsmasq: &[DHCP4, SLAAC, stock::RESERVATION], ..Plan::DUAL })?;
    let (billet, floor_machine) = (site.machine(1, "")?, floor::machine(&site, 2)?);
    let stock_machine = stock::machine(&site, tree)?;
    let host = Host::join(&site, &billet)?;
    host.vm.power_off()?;
    output(&mut kit.released().image_command(&lab.path("released")))?;
    let released_machine = site.flashed(4, &lab.path("released/billet.img"), "")?;
    Host::join(&site, &released_machine)?.vm.power_off()?;
    // Its first boot has work that no later one has.
    Figures::default().boot(&site, &stock_machine, Ok)?.power_off()?;

    let [mut first, mut later, mut released, mut floor, mut stock]: [Figures; 5] = Default::default();
    for round in 1..=rounds {
        eprintln!("Round {round} of {rounds}");
        for (figures, machine, node) in [(&mut later, &billet, &*host.name), (&mut stock, &stock_machine, stock::NAME)]
        {
            let vm = figures.boot(&site, machine, Ok)?;
            figures.idle(&site, node)?;
            figures.reboot(&site, &vm)?;
            vm.power_off()?;
        }
        released.boot(&site, &released_machine, Ok)?.power_off()?;
        floor.boot(&site, &floor_machine, Ok)?;
        let mut name = String::new();
        first.boot(&site, &site.machine(10 + round, "")?, |vm| {
            let mut new = Host::on(vm)?;
            new.approve(&site)?;
            name = new.name;
            Ok(new.vm)
        })?;
        site.billet(&["host", "revoke", &name])?;
        site.kubectl(&["delete", "node", &name, "--ignore-not-found"])?;
    }

    let ratio =
        |name: &str, ours: &Runs, theirs: &Runs, limit| target(name, ours.median() / theirs.median(), "ratio", limit);
    let systems =
        [("first_boot", &first), ("later_boot", &later), ("released", &released), ("floor", &floor), ("stock", &stock)];
    let mut measures = vec![
        ratio("kubelet_to_stock", &later.steps[3], &stock.steps[3], 0.3),
        ratio("ready_to_stock", &later.ready, &stock.ready, 0.45),
        ratio("ready_to_released", &later.ready, &released.ready, 1.0),
        ratio("ready_to_floor", &later.ready, &floor.ready, 1.08),
        ratio("reboot_to_stock", &later.reboot, &stock.reboot, 0.35),
        ratio("idle_memory_to_stock", &later.memory, &stock.memory, 0.25),
    ];
    measures.extend(systems.iter().flat_map(|(name, figures)| figures.measures(name)));
    let (bars, accelerator) =
        (report::picture(&systems.map(|(name, figures)| (name, figures.bar()))), vm::accelerator());
    Ok((measures, format!("\nFrom the kernel's start, as medians of {rounds} under {accelerator}:\n{bars}{LEGEND}\n")))
}
