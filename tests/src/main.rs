//! Everything that needs a lab: the VM scenarios, the demo and the benchmark. `cargo xtask` builds and runs this.

mod bench;
mod container;
mod demo;
mod runner;
mod scenarios;
mod support;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use self::support::Kit;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Verb {
    /// Run VM scenarios
    #[command(name = "qemu-e2e")]
    Run(runner::Selection),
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
    /// Run a flashed disk as a container, for a lab
    #[command(hide = true)]
    Container(container::Hardware),
    /// Be its PID 1
    #[command(hide = true)]
    ContainerInit,
}

fn main() -> ExitCode {
    let result = match Verb::parse() {
        Verb::Run(selection) => runner::run(&selection),
        Verb::Container(hardware) => container::launch(&hardware),
        Verb::ContainerInit => container::init(),
        Verb::Demo { exit } => demo::run(exit),
        Verb::Bench { json, only, rounds } => {
            Kit::prepare().and_then(|kit| bench::run(&kit, json.as_deref(), &only, rounds))
        }
    };
    result.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
