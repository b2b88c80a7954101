//! Finds and reads the cluster file.

use std::path::Path;

use anyhow::{Result, ensure};
use billet_cluster::ClusterFile;
use billet_cluster::operator::Operator;

use crate::io;

pub const DEFAULT_FILE: &str = "cluster.toml";

pub fn read(path: &Path) -> Result<ClusterFile> {
    ensure!(path != Path::new("-"), "the cluster file cannot be standard input: its secrets are kept beside it");
    let (name, bytes) = io::read(path)?;
    Ok(ClusterFile::parse(&name, &bytes)?)
}

/// For a command that has no kubeconfig.
pub fn open(path: &Path) -> Result<Operator> {
    Operator::open(path, read(path)?)
}
