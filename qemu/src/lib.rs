//! Labs: VMs with real firmware, a private network with DHCP and RAs, and a throwaway Kubernetes control plane.
//!
//! A lab lives on one thread, in a network namespace that has no name and no way out. So any number can run at once,
//! and nothing of one is left when its thread ends, however it ends.

pub mod control_plane;
mod firmware;
mod lab;
pub mod network;
pub mod pki;
pub mod power_cut;
mod process;
pub mod tpm;
mod turn;
pub mod vm;

pub use lab::{Lab, check_programs, prepare, wait_for};
pub use process::{Process, output, system_command};
