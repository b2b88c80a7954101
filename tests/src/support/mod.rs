//! The cast of every story: the built programs, a site with its cluster, hosts, and pods.

pub mod browser;
pub mod cri;
pub mod crowd;
pub mod cuts;
pub mod debian;
mod host;
pub mod jobs;
mod kit;
pub mod kops_controller;
pub mod media;
pub mod own_cluster;
pub mod package;
pub mod pods;
pub mod reach;
pub mod scripted;
mod secure;
pub mod servers;
pub mod shop;
mod simulated;
mod site;
pub mod sites;
pub mod tunnels;

use std::process::Command;

use anyhow::{Context, Result, ensure};
pub use billet_lab::registry::{self, http};

pub use self::host::{Host, is_ready};
pub use self::kit::Kit;
pub use self::simulated::Simulated;
pub use self::site::{Plan, Site};

/// Runs a command that must be refused with status 1, and checks that it says why and prints no result.
pub fn refused(command: &mut Command, cause: &str) -> Result<()> {
    let output = command.output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    let as_expected = output.status.code() == Some(1) && said.contains(cause) && output.stdout.is_empty();
    ensure!(
        as_expected,
        "{command:?} should have been refused with {cause:?}, but gave {} and {said:?}",
        output.status
    );
    Ok(())
}

/// `BILLET_SEED` picks other numbers.
pub fn seeded() -> Result<fastrand::Rng> {
    let seed = std::env::var("BILLET_SEED").map_or(Ok(1), |seed| seed.parse()).context("BILLET_SEED")?;
    Ok(fastrand::Rng::with_seed(seed))
}

/// The words of a command line that has no quoting.
pub fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

pub fn get(url: &str) -> Result<String> {
    Ok(http().get(url).call()?.body_mut().read_to_string()?)
}
