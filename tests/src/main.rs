//! Everything that needs a lab: the VM scenarios, the demo and the benchmark. `cargo xtask` builds and runs this.

mod bench;
mod demo;
mod scenarios;
mod support;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use billet_qemu::Lab;
use clap::Parser;

use self::scenarios::{SCENARIOS, Scenario};
use self::support::Kit;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Verb {
    /// Run VM scenarios
    #[command(name = "qemu-e2e")]
    Run {
        /// Print the names instead
        #[arg(long)]
        list: bool,
        /// Include the long ones
        #[arg(long)]
        all: bool,
        /// Run only these
        names: Vec<String>,
    },
    /// Build an image, boot it, approve it and run a pod on it
    Demo {
        /// Take the lab down after success, instead of on Ctrl-C
        #[arg(long)]
        exit: bool,
    },
    /// Measure sizes, memory and boot against their budgets
    Bench {
        /// Also write the figures as JSON (`-` for standard output)
        #[arg(long, value_name = "FILE")]
        json: Option<PathBuf>,
        /// Measure only these parts
        #[arg(long, value_name = "PART", value_delimiter = ',')]
        only: Vec<bench::Part>,
        /// How often to repeat each boot and build
        #[arg(long, value_name = "COUNT", default_value_t = 7, value_parser = clap::value_parser!(u8).range(1..100))]
        rounds: u8,
    },
}

fn main() -> ExitCode {
    let result = match Verb::parse() {
        Verb::Run { list, all, names } => run(list, all, &names),
        Verb::Demo { exit } => Kit::prepare().and_then(|kit| demo::run(&kit, exit)),
        Verb::Bench { json, only, rounds } => {
            Kit::prepare().and_then(|kit| bench::run(&kit, json.as_deref(), &only, rounds))
        }
    };
    result.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(list: bool, all: bool, names: &[String]) -> Result<()> {
    for name in names {
        ensure!(
            SCENARIOS.iter().any(|scenario| scenario.name == name),
            "there is no scenario {name:?}; --list shows them"
        );
    }
    let is_chosen =
        |s: &&Scenario| if names.is_empty() { all || list || !s.long } else { names.iter().any(|name| name == s.name) };
    let chosen: Vec<&Scenario> = SCENARIOS.iter().filter(is_chosen).collect();
    if list {
        chosen.iter().for_each(|scenario| println!("{}", scenario.name));
        return Ok(());
    }
    billet_qemu::vm::prefer_lean_machines();
    let kit = Kit::prepare()?;
    chosen.iter().try_for_each(|scenario| scenario.fetch(&kit))?;
    println!("Running {} scenarios under {}", chosen.len(), billet_qemu::vm::accelerator());
    let mut failed = Vec::new();
    for scenario in &chosen {
        let start = Instant::now();
        println!("{} ...", scenario.name);
        match Lab::run(&kit.labs, scenario.name, |lab| (scenario.story)(&kit, lab)) {
            Ok(()) => println!("{} passed in {} s", scenario.name, start.elapsed().as_secs()),
            Err(error) => {
                println!("{} FAILED: {error:#}", scenario.name);
                failed.push(scenario.name);
            }
        }
    }
    println!("{} passed, {} failed", chosen.len() - failed.len(), failed.len());
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}
