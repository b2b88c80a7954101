//! Types and decisions that hosts, the server and the tools share. Nothing here does I/O.

pub mod arch;
pub mod config;
pub mod disk;
pub mod enrol;
pub mod hardware;
pub mod identity;
pub mod input;
pub mod ip;
pub mod labels;
pub mod mesh;
pub mod name;
pub mod net;
pub mod ops;
pub mod release;
pub mod stored;
pub mod text;
pub mod trust;
pub mod version;

#[cfg(test)]
mod tests;
