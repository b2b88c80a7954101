//! `billet-agent`: PID 1, the children that unseal, fetch a root, do the node's work and stop its pods, and a few small
//! tools, in one static binary.

#![warn(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod config;
mod enrol;
mod fetch;
mod firewall;
mod identity;
mod kube;
mod model;
mod net;
mod ops;
mod policy;
mod probe;
mod storage;
mod time;
mod tools;
mod tunnels;
mod update;
mod wiring;

use std::process::ExitCode;

use billet_init::services;
use billet_sys::trust::seal;

fn main() -> ExitCode {
    if std::process::id() == 1 {
        billet_init::run();
    }
    let arguments: Vec<String> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let words: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let (program, words) = words.split_first().unwrap_or((&"", &[]));
    let name = program.rsplit('/').next().unwrap_or_default();
    let result = match (name, words) {
        (model::attachment::PLUGIN, _) => tools::cni::run(),
        ("modprobe", _) => tools::modprobe::run(words),
        ("mount", _) => tools::mount::mount(words),
        ("umount", _) => tools::mount::umount(words),
        // The kernel runs these for a thermal trip, and when a hypervisor asks.
        ("poweroff", []) => {
            services::shut_down(services::POWER_OFF, "the kernel or a privileged pod asked for a power-off")
        }
        ("reboot", []) => services::shut_down(services::REBOOT, "the kernel or a privileged pod asked for a reboot"),
        (_, ["fetch"]) => fetch::run(),
        (_, ["seal"]) => seal::run(),
        (_, ["node"]) => wiring::run(),
        (_, ["spool-logs"]) => ops::shipping::spool_the_rest(),
        (_, ["stop-pods"]) => kube::shutdown::run(),
        (_, ["--version" | "-V"]) => {
            println!("billet-agent {}", env!("CARGO_PKG_VERSION"));
            Ok(())
        }
        _ => {
            eprintln!("billet-agent runs as PID 1 of a Billet host; by hand it takes only --version");
            return ExitCode::from(2);
        }
    };
    result.map_or_else(
        |error| {
            eprintln!("{name}: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
