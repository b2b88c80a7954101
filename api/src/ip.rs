//! What kind of address, range or link something is.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::V4 { "IPv4" } else { "IPv6" })
    }
}

/// Whether an address can mean this machine to another one.
pub fn is_routable(ip: IpAddr) -> bool {
    let special = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unicast_link_local() || ip.to_ipv4_mapped().is_some(),
    };
    !(special || ip.is_loopback() || ip.is_multicast() || ip.is_unspecified())
}

pub fn overlap(a: &IpNet, b: &IpNet) -> bool {
    a.contains(b) || b.contains(a)
}

/// Ranges of ports with commas between them, in order, and with those that overlap made one.
pub fn port_list(mut ranges: Vec<(u16, u16)>) -> String {
    ranges.sort_unstable();
    ranges.dedup_by(|(first, last), (_, end)| {
        let overlaps = *first <= *end;
        *end = if overlaps { (*last).max(*end) } else { *end };
        overlaps
    });
    let range = |(first, last): (u16, u16)| if first == last { first.to_string() } else { format!("{first}-{last}") };
    crate::text::list(ranges.into_iter().map(range))
}

pub(crate) fn family(range: &IpNet) -> Family {
    Family::of(range.addr())
}

pub(crate) fn check_range(range: &IpNet) -> Result<(), String> {
    if *range != range.trunc() {
        Err(format!("{range} has host bits set: {}?", range.trunc()))
    } else if range.prefix_len() + 2 > range.max_prefix_len() {
        Err(format!("{range} has no room for a gateway and a pod"))
    } else if range.prefix_len() < 8 || !is_routable(range.addr()) {
        Err(format!("{range} is not a range of addresses that pods can have"))
    } else {
        Ok(())
    }
}

/// What can be told of one host's ranges by themselves.
pub fn check_shape(ranges: &[IpNet]) -> Result<(), String> {
    for (index, range) in ranges.iter().enumerate() {
        check_range(range)?;
        if let Some(other) = ranges[..index].iter().find(|other| family(other) == family(range)) {
            return Err(format!("{other} and {range} are both {}; a host has one range of a family", family(range)));
        }
    }
    Ok(())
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
