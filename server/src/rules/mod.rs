//! The server's decisions, as pure functions.

pub(crate) mod access;
pub(crate) mod capi;
pub(crate) mod certified;
pub(crate) mod claim;
pub mod config_state;
pub(crate) mod csr;
pub mod drain;
pub mod election;
pub(crate) mod limits;
pub(crate) mod names;
pub(crate) mod node;
pub mod reboots;
pub(crate) mod remote_config;
pub mod rollout;
pub(crate) mod trust;

#[cfg(test)]
pub(crate) fn statement(seed: u16, name: &str) -> billet_api::identity::statement::Statement {
    let key = billet_api::identity::HostKey::from_seed(&std::array::from_fn(|n| seed.to_le_bytes()[n % 2]));
    billet_api::identity::statement::Statement::sign(&key, &name.parse().unwrap(), &Default::default()).unwrap()
}
