//! The commands that reach a running host.

pub mod doctor;
mod drain;
pub mod logs;
pub mod many;
pub mod pcap;
pub mod power;
pub mod probe;
mod remote;
pub mod retire;
pub mod shutdown;
pub mod status;
pub mod support;

use anyhow::Result;

use self::many::Targets;
use self::remote::Remote;
pub use self::remote::{Target, Way};
use crate::ClusterArgs;

/// The arguments of a command that only reads.
#[derive(clap::Args)]
pub struct Reading {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub target: Target,
}

/// The same, for one host or for many.
#[derive(clap::Args)]
pub struct Survey {
    /// Print JSON; for many hosts, a list
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    targets: Targets,
}

fn with_host(cluster: &ClusterArgs, target: Target, work: impl AsyncFnOnce(&Remote) -> Result<()>) -> Result<()> {
    crate::runtime()?.block_on(async { work(&Remote::find(cluster, target).await?).await })
}
