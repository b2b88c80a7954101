//! What a config says about the addresses of its node.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Config, IpFamilies};
use crate::ip::Family;

/// The families that the node must have, primary first, if the config or the service ranges say.
pub fn families(config: &Config) -> Option<Vec<Family>> {
    Some(match config.node.ip_families {
        Some(IpFamilies::DualStack) => vec![Family::V4, Family::V6],
        Some(IpFamilies::Ipv6Primary) => vec![Family::V6, Family::V4],
        Some(IpFamilies::Ipv4) => vec![Family::V4],
        Some(IpFamilies::Ipv6) => vec![Family::V6],
        None => {
            let mut all = config.cluster.service_cidrs.iter().map(|range| Family::of(range.addr()));
            let primary = all.next()?;
            [primary].into_iter().chain(all.find(|family| *family != primary)).collect()
        }
    })
}

/// The pod or service range that holds an address. A pod range of `::/0` says nothing about any address.
pub fn cluster_range(config: &Config, ip: IpAddr) -> Option<IpNet> {
    let ranges = config.cluster.pod_cidrs.iter().chain(&config.cluster.service_cidrs);
    ranges.copied().find(|range| range.prefix_len() > 0 && range.contains(&ip))
}
