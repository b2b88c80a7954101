//! The values that components share, and the means by which they do. Nothing here starts any work.

pub mod attachment;
pub mod channel;
pub mod clock;
pub mod config;
pub mod credentials;
pub mod events;
pub mod kernel_log;
pub mod key_file;
pub mod kube;
pub mod link;
pub mod medium;
pub mod network;
pub mod ruleset;
pub mod signer;
pub mod state;
pub mod status;
pub mod supervise;
pub mod volumes;
