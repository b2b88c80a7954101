//! The enrolment service, and everything else that Billet does with a Kubernetes API.

pub mod assign;
mod cluster;
pub mod deployment;
pub mod discover;
pub mod drain;
pub mod fleet;
pub mod furnish;
pub mod install;
pub mod key;
pub mod kubeconfig;
pub mod machines;
mod objects;
pub mod provision;
mod register;
pub mod rescue;
pub mod review;
pub mod revoke;
mod rules;
pub mod serve;
pub mod ticket;

pub use cluster::Cluster;
pub use objects::Unverified;

/// The present, in Unix seconds.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
