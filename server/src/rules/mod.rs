//! The server's decisions, as pure functions.

pub mod access;
pub mod certified;
pub mod claim;
pub mod csr;
pub mod limits;
pub mod names;
pub mod node;
pub mod trust;

#[cfg(test)]
pub(crate) fn statement(seed: u16, name: &str) -> billet_api::statement::Statement {
    let key = billet_api::identity::HostKey::from_seed(&std::array::from_fn(|n| seed.to_le_bytes()[n % 2]));
    billet_api::statement::Statement::sign(&key, &name.parse().unwrap(), &Default::default()).unwrap()
}
