//! The kinds of object that Billet defines, and what it reads out of them.

pub mod capi;
pub(crate) mod definitions;
pub mod fleet;
pub mod objects;
pub mod rollout;
mod schema;
pub mod ticket;
mod window;
