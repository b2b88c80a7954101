//! The TPM 2.0 commands that a host needs, and the checks that a server makes of their results.
//!
//! Names in capitals and the layouts are those of the TCG's TPM 2.0 Library, parts 2 and 3. Only SHA-256 is used.

mod codec;
mod device;
pub mod event_log;
pub mod measure;
mod objects;
#[cfg(feature = "remote")]
pub mod remote;

pub use device::Tpm;
