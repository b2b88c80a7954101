//! Finds settings that are well formed one by one but cannot work, or cannot work together.

use std::net::IpAddr;

use super::fault::{Fault, require, within_limit};
use super::{Cni, Config, Declared, InstallMode, Pods};
use crate::ip::{Family, overlap};

const MAX_SERVERS: usize = 16;
const MAX_SUBNETS: usize = 256;

impl Config {
    pub(super) fn check(&self) -> Result<(), Fault> {
        self.check_ranges()?;
        self.check_node_ips()?;
        self.check_subnets()?;
        self.check_network()?;
        self.check_wireguard()?;
        self.firewall.check()?;
        self.check_kubernetes()?;
        within_limit("enrol.servers", self.enrol.servers.len(), MAX_SERVERS)?;
        within_limit("enrol.server_keys", self.enrol.server_keys.len(), MAX_SERVERS)?;
        within_limit("cluster.api_servers", self.cluster.api_servers.len(), MAX_SERVERS)?;
        within_limit("cluster.operator_keys", self.cluster.operator_keys.len(), MAX_SERVERS)?;
        within_limit("time.servers", self.time.servers.len(), MAX_SERVERS)?;
        require(self.proxy.url.as_ref().is_none_or(|url| url.path().is_empty()), "proxy.url", || {
            "a proxy's address has no path".into()
        })?;
        if let Some(version) = &self.cluster.kubernetes_version {
            let valid = version.parse::<crate::version::Version>().is_ok();
            require(valid, "cluster.kubernetes_version", || format!("{version:?} is not a version such as 1.34.3"))?;
        }
        require(self.shutdown.grace_seconds <= 3600, "shutdown.grace_seconds", || "the limit is 3600".into())?;
        self.update.check()?;
        self.install.check()?;
        super::volumes::check(&self.volumes)?;
        self.netboot.check()?;
        self.containerd.check()?;
        self.kernel.check()?;
        self.image.check()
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
        let families = super::families(self);
        for (index, ip) in self.node.ips.iter().enumerate() {
            let (field, family) = (format!("node.ips[{index}]"), Family::of(*ip));
            require(crate::ip::is_routable(*ip), &field, || format!("{ip} cannot be reached from other machines"))?;
            let first = self.node.ips.iter().take(index).all(|other| Family::of(*other) != family);
            require(first, &field, || format!("a node has at most one {family} address"))?;
            let used = families.as_ref().is_none_or(|families| families.contains(&family));
            require(used, &field, || format!("node.ip_families, or else cluster.service_cidrs, leaves out {family}"))?;
            let bars = |subnet: &&super::Subnet| subnet.excluded && subnet.net.contains(ip);
            if let Some(subnet) = self.node.ip_subnets.iter().find(bars) {
                return Err((field, format!("{ip} is excluded by {subnet} in node.ip_subnets")));
            }
            if let Some(range) = super::cluster_range(self, *ip) {
                return Err((field, format!("{ip} lies in the pod or service range {range}")));
            }
        }
        Ok(())
    }

    fn check_subnets(&self) -> Result<(), Fault> {
        let (subnets, families) = (&self.node.ip_subnets, super::families(self));
        within_limit("node.ip_subnets", subnets.len(), MAX_SUBNETS)?;
        let included = || subnets.iter().enumerate().filter(|(_, subnet)| !subnet.excluded);
        for (index, subnet) in included() {
            if let Some(bar) = subnets.iter().find(|other| other.excluded && other.net.contains(&subnet.net)) {
                return Err((format!("node.ip_subnets[{index}]"), format!("all of {subnet} is excluded by {bar}")));
            }
        }
        let is_used = |ip: IpAddr| families.as_ref().is_none_or(|families| families.contains(&Family::of(ip)));
        let selects = included().next().is_none() || included().any(|(_, subnet)| is_used(subnet.net.addr()));
        require(selects, "node.ip_subnets", || "none of these is of a family that the node uses".into())?;
        let services = &self.cluster.service_cidrs;
        let served = services.is_empty() || services.iter().any(|range| is_used(range.addr()));
        require(served, "node.ip_families", || "cluster.service_cidrs has no range of this family".into())
    }

    /// What is valid but will keep a host from joining, unless another source supplies it.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if !self.enrol.servers.is_empty() && self.enrol.server_keys.is_empty() {
            warnings.push("enrol.server_keys is not set, so hosts will trust none of enrol.servers".into());
        }
        if self.kops.cluster.is_some() && self.cluster.ca.is_none() && self.enrol.servers.is_empty() {
            warnings.push("cluster.ca is not set, so hosts cannot trust kops-controller".into());
        } else if self.kops.cluster.is_none() && !self.kops.addresses.is_empty() {
            warnings.push("kops.addresses has no effect, because kops.cluster is not set".into());
        }
        let api = self.cluster.api_server.iter().map(|server| ("cluster.api_server", server));
        let api = api.chain(self.cluster.api_servers.iter().map(|server| ("cluster.api_servers", server)));
        for (field, server) in api.chain(self.enrol.servers.iter().map(|server| ("enrol.servers", server))) {
            if server.is_local() {
                warnings.push(format!("{field}: on a host, {server} means the host itself"));
            }
        }
        if let (Some(range), Some(families)) = (self.cluster.service_cidrs.first(), super::families(self))
            && !families.contains(&Family::of(range.addr()))
        {
            warnings
                .push(format!("node.ip_families leaves out the family of {range}, which has the API's own Service"));
        }
        if self.cluster.cni == Cni::None && self.pods != (Pods { announce: self.pods.announce, ..Pods::default() }) {
            warnings.push("[pods] has no effect, because cluster.cni is \"none\"".into());
        }
        if !self.cluster.runs_kube_proxy() && !self.kube_proxy.is_empty() {
            warnings.push("[kube_proxy] has no effect, because cluster.kube_proxy is false".into());
        }
        for Declared { field, link, .. } in self.network.declared() {
            let subnets = |via: &IpAddr| {
                let own = link.addresses.iter().filter(move |net| net.addr().is_ipv4() == via.is_ipv4());
                own.filter(|net| net.prefix_len() < net.max_prefix_len())
                    .map(|net| net.contains(via))
                    .collect::<Vec<bool>>()
            };
            let gateways = link.all_routes().filter_map(|route| route.via).filter(|via| crate::ip::is_routable(*via));
            let is_on_link =
                |via: &IpAddr| link.routes.iter().any(|route| route.via.is_none() && route.to.contains(via));
            for via in gateways.filter(|via| !is_on_link(via) && subnets(via).iter().max() == Some(&false)) {
                warnings.push(format!(
                    "{field}: the gateway {via} is outside the link's subnets, and is taken to be a neighbour"
                ));
            }
        }
        if self.install.mode == Some(InstallMode::Ram) && (self.install.disk.is_some() || self.install.wipe) {
            warnings.push("install.disk and install.wipe have no effect, because install.mode is \"ram\"".into());
        } else if self.install.wipe && self.install.disk.is_none() {
            warnings.push("install.wipe without install.disk erases the only disk of any machine that has one".into());
        }
        warnings
    }
}
