//! Reads and writes a cluster, for the server and for the command line alike.

mod cluster;
pub mod config_sources;
pub mod discover;
pub mod drain;
pub mod key;
pub mod kubeconfig;
pub(crate) mod mirror;
pub mod node;
pub(crate) mod notifier;
pub(crate) mod register;
pub mod rescue;
pub mod review;
pub mod tickets;
pub(crate) mod token;
pub(crate) mod view;

pub use self::cluster::Cluster;
