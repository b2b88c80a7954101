//! Control planes on Billet hosts.
//!
//! The [`operator`] holds the cluster's secrets and a [`ClusterFile`]. Each control-plane host runs a [`manager`],
//! which takes the operator's requests, and from then on starts the control plane at every boot without help.

// Elsewhere there is no manager to use its half of what the two share.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

mod archive;
mod file;
mod files;
#[cfg(target_os = "linux")]
pub mod manager;
mod membership;
pub mod operator;
mod pki;
mod protocol;
mod revocations;
mod s3;
mod snapshot;
mod upkeep;

pub use file::ClusterFile;
pub use protocol::{Health, MemberReport};
