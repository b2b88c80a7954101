//! A machine's addresses and routes, as far as the choice of node IPs needs them.

use std::net::IpAddr;

use ipnet::IpNet;

use super::Family;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Network {
    pub addresses: Vec<Address>,
    /// Routes of the main table on links that have carrier.
    pub routes: Vec<Route>,
    /// What is being asked for and has not come. Only a live host knows.
    pub awaited: Vec<Awaited>,
}

/// Who put an address there. Within a link, the earlier kinds are preferred.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Static,
    Dhcp,
    Slaac,
    /// Not known, but it has the looks of a floating address.
    Spare,
    /// Other software, such as a load balancer with a floating address.
    Foreign,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Uplink,
    /// `lo` or a dummy link, whose addresses are reached by routing.
    Loopback,
    Overlay,
    /// It leads only to the machine's own BMC.
    Bmc,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    pub net: IpNet,
    pub link: String,
    pub role: Role,
    pub carrier: bool,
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
    pub via: Option<IpAddr>,
    /// The source address that the route prefers.
    pub source: Option<IpAddr>,
}

/// An address that a link should get.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Awaited {
    pub link: String,
    pub family: Family,
    pub origin: Origin,
    pub carrier: bool,
}

const TUNNEL_KINDS: &[&str] = &[
    "bareudp",
    "erspan",
    "geneve",
    "gre",
    "gre6",
    "gretap",
    "ip6erspan",
    "ip6gre",
    "ip6gretap",
    "ip6tnl",
    "ipip",
    "none",
    "ovpn",
    "ovpn-dco",
    "sit",
    "tun",
    "tunnel6",
    "vti",
    "vti6",
    "vxlan",
    "wireguard",
    "xfrm",
];
const OVERLAY_PREFIXES: &[&str] = &[
    "antrea-",
    "cali",
    "cbr",
    "cilium",
    "cni",
    "docker",
    "fan",
    "flannel",
    "ftun",
    "genev_sys",
    "incusbr",
    "kindnet",
    "kube-",
    "lxc",
    "lxdbr",
    "lxdfan",
    "mpqemubr",
    "nebula",
    "nerdctl",
    "nodelocaldns",
    "ovn",
    "podman",
    "tailscale",
    "tun",
    "vboxnet",
    "veth",
    "virbr",
    "vmnet",
    "vxlan",
    "weave",
    "wg",
    "wireguard",
    "zt",
];

impl Role {
    /// `kind` is the kernel's name for the type of a virtual link, such as `bridge` or `wireguard`.
    pub fn of(name: &str, kind: Option<&str>) -> Self {
        // Docker and nerdctl name a network's bridge after its id.
        let is_network_id = |id: &str| id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let by_name = OVERLAY_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            || name.strip_prefix("br-").is_some_and(is_network_id);
        match kind {
            Some("bond" | "vlan") => Self::Uplink,
            _ if by_name || kind.is_some_and(|kind| TUNNEL_KINDS.contains(&kind)) => Self::Overlay,
            _ if name == "lo" || kind == Some("dummy") => Self::Loopback,
            _ => Self::Uplink,
        }
    }
}

impl Address {
    pub fn ip(&self) -> IpAddr {
        self.net.addr()
    }

    /// Why this address is unfit whatever the config says, short of naming it.
    pub(super) fn objection(&self) -> Option<String> {
        let objections = [
            (
                self.role == Role::Overlay,
                "belongs to an overlay, tunnel or container link, and is not named in node.ips",
            ),
            (self.role == Role::Bmc, "is on the link to this machine's BMC, which no other machine reaches"),
            (self.origin == Origin::Foreign, "was added by other software"),
            (self.tentative, "has not passed duplicate detection"),
            (self.deprecated, "is deprecated"),
            (self.temporary, "is temporary"),
        ];
        objections.into_iter().find(|(applies, _)| *applies).map(|(_, why)| why.into())
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on {}", self.ip(), self.link)
    }
}
