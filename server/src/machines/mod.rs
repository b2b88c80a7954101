//! The Cluster API provider: a Machine claims a Host from a pool, and gives it back.
//!
//! A claim is a HostConfig that is named for its host, so the API server lets only one Machine create it. The Machine
//! notes the host on itself first, so it never holds two. When the Machine is deleted, the same HostConfig becomes a
//! release that names the claim, and stays until the next claim.

mod controller;
mod files;
mod kinds;
mod step;

pub(crate) use self::controller::Provider;
pub use self::files::{components, repository};

/// The one namespace whose Machines are served. Whoever can write there can run anything on the pool's hosts.
pub const NAMESPACE: &str = "billet-machines";
