//! `billet-agent`: PID 1, the children that unseal, fetch a root and do the node's work, and three small tools,
//! in one static binary.

#![warn(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod busy;
mod console;
mod disk_links;
mod disks;
mod drivers;
mod files;
mod firmware;
mod init;
mod kernel_log;
mod live;
mod logs;
mod mapper;
mod modules;
mod net;
mod node;
mod services;
mod tools;
mod trust;
mod workloads;

use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

/// The present, in Unix seconds.
fn now() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

/// Time since boot, which means the same to every process.
fn uptime() -> Duration {
    nix::time::ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default()
}

fn main() -> ExitCode {
    if std::process::id() == 1 {
        init::run();
    }
    let arguments: Vec<String> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let words: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let (program, words) = words.split_first().unwrap_or((&"", &[]));
    let name = program.rsplit('/').next().unwrap_or_default();
    let result = match (name, words) {
        ("modprobe", _) => tools::modprobe::run(words),
        ("mount", _) => tools::mount::mount(words),
        ("umount", _) => tools::mount::umount(words),
        (_, ["fetch"]) => live::run(),
        (_, ["seal"]) => trust::seal::run(),
        (_, ["node"]) => node::run(),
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
