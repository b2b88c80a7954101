//! The enrolment service, and everything else that Billet does with a Kubernetes API.

mod cluster;
pub mod discover;
pub mod install;
pub mod key;
mod objects;
pub mod provision;
pub mod review;
mod rules;
pub mod serve;

pub use cluster::Cluster;

/// The present, in Unix seconds.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
