//! What only an operator does to a cluster, with the operator's own rights.

pub mod deployment;
pub mod install;
pub mod provider;
pub mod reconcile;
pub mod revoke;
