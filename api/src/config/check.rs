//! Finds settings that are well formed one by one but cannot work, or cannot work together.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Config, Link};
use crate::node_ip::{self, Family};

/// The field at fault, and the cause.
type Fault = (String, String);

const MAX_LINKS: usize = 256;
const MAX_SERVERS: usize = 16;

fn require(holds: bool, field: impl Into<String>, cause: impl FnOnce() -> String) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err((field.into(), cause())) }
}

fn overlap(a: &IpNet, b: &IpNet) -> bool {
    a.contains(b) || b.contains(a)
}

impl Config {
    pub(super) fn check(&self) -> Result<(), Fault> {
        self.check_ranges()?;
        self.check_node_ips()?;
        for (field, count, limit) in [
            ("enrol.servers", self.enrol.servers.len(), MAX_SERVERS),
            ("enrol.server_keys", self.enrol.server_keys.len(), MAX_SERVERS),
            ("time.servers", self.time.servers.len(), MAX_SERVERS),
            ("network.links", self.network.links.len(), MAX_LINKS),
        ] {
            require(count <= limit, field, || format!("{count} entries are more than the limit of {limit}"))?;
        }
        for (index, link) in self.network.links.iter().enumerate() {
            check_link(link).map_err(|(field, cause)| (format!("network.links[{index}].{field}"), cause))?;
        }
        if let Some(version) = &self.cluster.kubernetes_version {
            let valid = crate::release::minor_version(version).is_some();
            require(valid, "cluster.kubernetes_version", || format!("{version:?} is not a version such as 1.34.3"))?;
        }
        if let Some((Some(min), Some(max))) = self.install.disk.as_ref().map(|disk| (disk.min_size, disk.max_size)) {
            require(min <= max, "install.disk.min_size", || "is larger than max_size".into())?;
        }
        Ok(())
    }

    fn check_ranges(&self) -> Result<(), Fault> {
        let (pods, services) = (&self.cluster.pod_cidrs, &self.cluster.service_cidrs);
        for (key, ranges) in [("pod_cidrs", pods), ("service_cidrs", services)] {
            for (index, range) in ranges.iter().enumerate() {
                let field = format!("cluster.{key}[{index}]");
                require(*range == range.trunc(), field, || format!("{range} has host bits set: {}?", range.trunc()))?;
            }
        }
        for (index, range) in services.iter().enumerate() {
            // kOps writes ::/0 for "pods have public addresses", which rightly contains the service range.
            if let Some(pod) = pods.iter().find(|pod| pod.prefix_len() > 0 && overlap(pod, range)) {
                return Err((format!("cluster.service_cidrs[{index}]"), format!("{range} overlaps pod range {pod}")));
            }
        }
        Ok(())
    }

    fn check_node_ips(&self) -> Result<(), Fault> {
        let families = node_ip::families(self);
        for (index, ip) in self.node.ips.iter().enumerate() {
            let (field, family) = (format!("node.ips[{index}]"), Family::of(*ip));
            require(node_ip::is_routable(*ip), &field, || format!("{ip} cannot be reached from other machines"))?;
            let first = self.node.ips.iter().take(index).all(|other| Family::of(*other) != family);
            require(first, &field, || format!("a node has at most one {family} address"))?;
            let used = families.as_ref().is_none_or(|families| families.contains(&family));
            require(used, &field, || format!("node.ip_families, or else cluster.service_cidrs, leaves out {family}"))?;
            if let Some(range) = node_ip::cluster_range(self, *ip) {
                return Err((field, format!("{ip} lies in the pod or service range {range}")));
            }
        }
        Ok(())
    }

    /// What is valid but will keep a host from joining, unless another source supplies it.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if !self.enrol.servers.is_empty() && self.enrol.server_keys.is_empty() {
            warnings.push("enrol.server_keys is not set, so hosts will trust none of enrol.servers".into());
        }
        let api = self.cluster.api_server.iter().map(|server| ("cluster.api_server", server));
        for (field, server) in api.chain(self.enrol.servers.iter().map(|server| ("enrol.servers", server))) {
            if server.is_local() {
                warnings.push(format!("{field}: on a host, {server} means the host itself"));
            }
        }
        if self.install.disk.is_some() {
            warnings.push("install.disk has no effect in this release: a host runs from the disk it boots".into());
        }
        warnings
    }
}

fn check_link(link: &Link) -> Result<(), Fault> {
    for (key, pattern) in [("match.name", &link.selector.name), ("match.driver", &link.selector.driver)] {
        require(pattern.as_deref() != Some(""), key, || "the pattern is empty".into())?;
    }
    for (index, net) in link.addresses.iter().enumerate() {
        let (field, ip) = (format!("addresses[{index}]"), net.addr());
        let edge = ip.is_ipv4() && net.prefix_len() < 31 && (ip == net.network() || ip == net.broadcast());
        let usable = !(edge || ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() || net.prefix_len() == 0);
        require(usable, field, || format!("{net} is not an address that a host can have"))?;
    }
    for (index, route) in link.routes.iter().enumerate() {
        let to = route.to;
        require(to == to.trunc(), format!("routes[{index}].to"), || {
            format!("{to} has host bits set: {}?", to.trunc())
        })?;
        let fits = route.via.is_none_or(|via: IpAddr| via.is_ipv4() == to.addr().is_ipv4() && !via.is_unspecified());
        require(fits, format!("routes[{index}].via"), || format!("expected an {} gateway", Family::of(to.addr())))?;
    }
    require(link.mtu.is_none_or(|mtu| (576..=65535).contains(&mtu)), "mtu", || "must be from 576 to 65535".into())
}
