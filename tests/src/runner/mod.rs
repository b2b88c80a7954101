//! `cargo xtask qemu-e2e`: chooses scenarios, and runs them.

mod queue;

use std::sync::Arc;

use anyhow::{Result, ensure};
use billet_qemu::Lab;
use libtest_mimic::{Arguments, Trial};

use self::queue::Queue;
use crate::container;
use crate::scenarios::{Level, SCENARIOS, Scenario, Suite};
use crate::support::Kit;

/// The VMs decide how long a run takes, so the scenarios beside them get less of the processors.
const BESIDE_VMS_NICENESS: i32 = 6;
/// This one runs only by its whole name.
const NEEDS_INPUT: &str = "arm64-ready";

#[derive(clap::Args)]
pub struct Selection {
    /// Print the names instead
    #[arg(long)]
    list: bool,
    /// Print the names of those that would run, so that `cargo xtask` can prepare for them
    #[arg(long, hide = true)]
    plan: bool,
    /// Include the long ones
    #[arg(long)]
    all: bool,
    /// Include those and the tests of endurance, with every power cut, and with VMs in place of containers
    #[arg(long)]
    soak: bool,
    /// Run only the I-th of N shares, counting from 1
    #[arg(long, value_name = "I/N", value_parser = parse_shard, default_value = "1/1")]
    shard: (usize, usize),
    /// For `arm64-ready`: kubelet and kube-proxy for arm64, as `billet image` takes them
    #[arg(long, value_name = "kubernetes-node=PATH@sha256:HASH")]
    input: Vec<String>,
    /// Run only these, or those whose names start with NAME and a hyphen
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

fn parse_shard(text: &str) -> Result<(usize, usize), &'static str> {
    let numbers = text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
    match numbers {
        Some((index, count)) if (1..=count).contains(&index) => Ok((index, count)),
        _ => Err("expected I/N with I from 1 to N, such as 2/4"),
    }
}

impl Selection {
    fn choose(&self) -> Result<Vec<&'static Scenario>> {
        let suite = match self {
            Self { soak: true, .. } | Self { list: true, .. } => Suite::Soak,
            Self { all: true, .. } => Suite::All,
            _ => Suite::Default,
        };
        let has = |name: &str, scenario: &Scenario| {
            if SCENARIOS.iter().any(|other| other.name == name) {
                return scenario.name == name;
            }
            scenario.name.starts_with(&format!("{name}-"))
        };
        for name in &self.names {
            let is_known = SCENARIOS.iter().any(|scenario| has(name, scenario));
            ensure!(is_known, "there is no scenario {name:?}; --list shows them");
        }
        let chosen = SCENARIOS.iter().filter(|scenario| match &self.names[..] {
            [] => scenario.suite <= suite,
            names => names.iter().any(|name| has(name, scenario)),
        });
        let can_run = |scenario: &&Scenario| {
            scenario.name != NEEDS_INPUT || self.list || self.names.iter().any(|name| name == NEEDS_INPUT)
        };
        let (chosen, (index, count)) = (chosen.filter(can_run), self.shard);
        Ok(chosen.skip(index - 1).step_by(count).collect())
    }
}

pub fn run(selection: &Selection) -> Result<()> {
    let chosen = selection.choose()?;
    let lacks_input = !selection.list && selection.input.is_empty() && chosen.iter().any(|one| one.name == NEEDS_INPUT);
    ensure!(
        !lacks_input,
        "{NEEDS_INPUT} needs a kubelet for arm64; give Kubernetes's kubernetes-node-linux-arm64.tar.gz as \
         --input kubernetes-node=PATH@sha256:HASH"
    );
    if selection.list || selection.plan {
        chosen.iter().for_each(|scenario| println!("{}", scenario.name));
        return Ok(());
    }
    billet_qemu::vm::prefer_lean_machines();
    let kit = Kit { soaks: selection.soak, inputs: selection.input.clone(), ..Kit::prepare()? };
    chosen.iter().try_for_each(|scenario| scenario.fetch(&kit))?;
    println!("VMs run under {}", billet_qemu::vm::accelerator());
    let has_containers = !selection.soak
        && container::check_support().inspect_err(|cause| println!("{cause}, so VMs take their place")).is_ok();
    let has_vms = |scenario: &Scenario| match scenario.level {
        Level::Processes => false,
        Level::Containers => !has_containers,
        Level::Vms => true,
    };
    let queue = Arc::new(Queue::new(chosen.iter().map(|scenario| has_vms(scenario))));
    let trial = |(place, scenario): (usize, &&'static Scenario)| {
        trial(scenario, Kit { has_containers: !has_vms(scenario), ..kit.clone() }, queue.clone(), place)
    };
    // Each has a thread, on which it waits for its place in the queue.
    let arguments = Arguments { test_threads: Some(chosen.len().max(2)), ..Arguments::default() };
    let conclusion = libtest_mimic::run(&arguments, chosen.iter().enumerate().map(trial).collect());
    ensure!(!conclusion.has_failed(), "{} scenarios failed", conclusion.num_failed);
    Ok(())
}

fn trial(scenario: &'static Scenario, kit: Kit, queue: Arc<Queue>, place: usize) -> Trial {
    Trial::test(scenario.name, move || {
        let _running = queue.wait(place);
        if kit.has_containers {
            // SAFETY: the call takes a number, and no memory. On Linux it is for this thread and what that starts.
            unsafe { nix::libc::nice(BESIDE_VMS_NICENESS) };
        }
        let result = Lab::run(&kit.labs, scenario.name, |lab| {
            let result = (scenario.story)(&kit, lab);
            println!("{}: {}", scenario.name, lab.timing());
            result
        });
        // The runner keeps a failure's cause for the end, which can be hours away.
        if let Err(error) = &result {
            println!("{error:#}");
        }
        result.map_err(|error| format!("{error:#}").into())
    })
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    fn chosen(words: &str) -> Result<Vec<&'static str>> {
        let matches =
            Selection::augment_args(Command::new("x")).try_get_matches_from(format!("x {words}").split_whitespace())?;
        Ok(Selection::from_arg_matches(&matches)?.choose()?.iter().map(|scenario| scenario.name).collect())
    }

    #[test]
    fn a_name_is_one_scenario_and_a_theme_is_its_long_ones_too() {
        assert_eq!(chosen("enrol-kops cluster-three").unwrap(), ["enrol-kops", "cluster-three"]);
        assert_eq!(chosen("install-two").unwrap(), ["install-two-disks", "install-two-paths"]);
        let has_three = |words| chosen(words).unwrap().contains(&"cluster-three");
        assert_eq!(["", "--all", "cluster", "--soak", "--list"].map(has_three), [false, true, true, true, true]);
        let has_crowd = |words| chosen(words).unwrap().contains(&"update-crowd");
        assert_eq!(["--all", "--soak", "update-crowd"].map(has_crowd), [false, true, true]);
        let has_ready = |words| chosen(words).unwrap().contains(&NEEDS_INPUT);
        assert_eq!(
            ["--all", "--soak", "arm64", NEEDS_INPUT, "--list"].map(has_ready),
            [false, false, false, true, true]
        );
        for wrong in ["main-jo", "--shard 0/2", "--shard 3/2", "--shard 2"] {
            assert!(chosen(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn the_shards_have_each_scenario_once() {
        let mut shards: Vec<&str> = (1..=3).flat_map(|n| chosen(&format!("--all --shard {n}/3")).unwrap()).collect();
        let mut all = chosen("--all").unwrap();
        shards.sort_unstable();
        all.sort_unstable();
        assert_eq!(shards, all);
    }
}
