//! Makes the host a Kubernetes node: containerd, kubelet and kube-proxy, the node IPs and the pod network.

mod block_devices;
pub mod cloud;
mod cni;
mod containerd;
pub mod daemons;
mod head_start;
pub mod hosts_file;
pub mod images;
mod iscsi;
mod kubelet;
pub mod modules;
pub mod node_ips;
pub mod nodes;
pub mod other_plugin;
pub mod pods;
mod proxy;
mod registries;
pub mod rejoin;
pub mod relay;
mod repair;
mod service;
mod serving;
pub mod shutdown;
pub mod sysctls;
pub mod version_skew;
