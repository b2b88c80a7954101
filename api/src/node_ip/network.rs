//! A machine's addresses and routes, as far as the choice of node IPs needs them.

use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Network {
    pub addresses: Vec<Address>,
    /// Routes of the main table on links that have carrier.
    pub routes: Vec<Route>,
}

/// Who put an address there. Within a link, the earlier kinds are preferred.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Static,
    Dhcp,
    Slaac,
    /// Other software, such as a load balancer with a floating address.
    Foreign,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    pub net: IpNet,
    pub link: String,
    /// The kernel's name for the type of a virtual link, such as `bridge` or `wireguard`.
    pub link_kind: Option<String>,
    pub origin: Origin,
    /// Duplicate detection has not finished, or has failed.
    pub tentative: bool,
    pub deprecated: bool,
    pub temporary: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Route {
    pub to: IpNet,
    pub link: String,
    pub metric: u32,
}

const TUNNEL_KINDS: &[&str] =
    &["geneve", "gre", "gretap", "ip6gre", "ip6tnl", "ipip", "sit", "tun", "vti", "vti6", "vxlan", "wireguard", "xfrm"];
const CONTAINER_LINK_PREFIXES: &[&str] =
    &["cali", "cilium", "cni", "docker", "fan-", "flannel", "kube-", "lxc", "nodelocaldns", "podman", "virbr", "weave"];

impl Address {
    pub fn ip(&self) -> IpAddr {
        self.net.addr()
    }

    /// Why this address is unfit whatever the config says, short of naming it.
    pub(super) fn objection(&self) -> Option<String> {
        let tunnel = self.link_kind.as_deref().is_some_and(|kind| TUNNEL_KINDS.contains(&kind));
        let containers = CONTAINER_LINK_PREFIXES.iter().any(|prefix| self.link.starts_with(prefix));
        let objections = [
            (tunnel || containers, "belongs to an overlay, tunnel or container link"),
            (self.origin == Origin::Foreign, "was added by other software"),
            (self.tentative, "has not passed duplicate detection"),
            (self.deprecated, "is deprecated"),
            (self.temporary, "is temporary"),
        ];
        objections.into_iter().find(|(applies, _)| *applies).map(|(_, why)| why.into())
    }
}
