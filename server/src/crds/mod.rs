//! The kinds of object that Billet defines, and what it reads out of them.

pub mod capi;
pub mod fleet;
pub mod objects;
pub mod rollout;
pub mod ticket;
mod window;
