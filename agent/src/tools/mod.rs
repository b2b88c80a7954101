//! The programs that kubelet and the kernel expect to find, in the forms that they use.

pub mod cni;
pub mod modprobe;
pub mod mount;
mod nfs;
