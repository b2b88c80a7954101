//! A site on one machine: a cluster, Billet hosts in VMs, and the way to both from the user's shell.
//!
//! One process keeps the lab. It sets the site up with the `billet` commands that an operator would give.

mod cluster;
mod config;
pub mod control;
mod dns;
pub mod folder;
mod keeper;
mod machines;
mod proxy;
pub mod registry;
mod site;
pub mod tools;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::cluster::{PATIENT, address};
pub use self::keeper::{check, fetch, keep};

/// The most machines in a lab.
pub const MAX_MACHINES: u8 = 32;

/// Its paths are absolute.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub billet: PathBuf,
    /// It is removed with the lab.
    pub folder: PathBuf,
    /// The folder of releases that the lab's `billet serve` has.
    pub releases: PathBuf,
    pub config: Option<PathBuf>,
    /// A disk image, in place of one that the lab builds.
    pub image: Option<PathBuf>,
    pub workers: u8,
    /// With none, the control plane is processes beside the VMs.
    pub control_planes: u8,
    pub has_tpm: bool,
    pub memory_mib: Option<u32>,
    pub is_offline: bool,
}

/// Is given a line for each step. An error ends the lab.
pub type Tell<'a> = &'a (dyn Fn(&str) -> anyhow::Result<()> + Sync);
