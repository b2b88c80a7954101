//! Decisions about the network: node IPs, pod ranges and netboot offers.

pub mod dhcp;
pub mod netboot;
pub mod node_ip;
pub mod pod_ranges;
