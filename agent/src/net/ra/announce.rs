//! When to tell a link's neighbours of the node's pod range.

use std::net::IpAddr;
use std::time::Duration;

use billet_api::config::{Config, Mac};
use billet_api::ip::is_routable;
use ipnet::{IpNet, Ipv6Net};

use super::packet;

const LIFETIME: u32 = 300;
const INTERVAL: Duration = Duration::from_secs(60);
/// The least time between two advertisements (RFC 4861, 10), and how many come that quickly at the start.
const SPACING: Duration = Duration::from_secs(3);
const FIRST: u32 = 3;

/// A static address that lies in the host's own range, and that range. Nothing can answer such an address before the
/// range is announced, so the announcement cannot wait for the cluster to tell of it.
///
/// A subnet is the host's own if it has none of the link's gateways, and the host has its first address, as in kOps's
/// layout, or it is narrower than a /64 and a gateway lies outside it.
pub fn configured_range(config: &Config) -> Option<(IpAddr, Ipv6Net)> {
    if !config.pods.announce {
        return None;
    }
    for entry in config.network.declared() {
        let gateways: Vec<IpAddr> = entry
            .link
            .all_routes()
            .filter_map(|route| route.via)
            .filter(|via| via.is_ipv6() && is_routable(*via))
            .collect();
        for net in &entry.link.addresses {
            let IpNet::V6(range) = net.trunc() else { continue };
            let is_shared = gateways.iter().any(|via| net.contains(via));
            let is_own = net.addr() == net.network() || (range.prefix_len() > 64 && !gateways.is_empty());
            if is_own && !is_shared && range.prefix_len() < 127 && is_routable(net.addr()) {
                return Some((net.addr(), range));
            }
        }
    }
    None
}

#[derive(Default)]
pub struct Announcer {
    range: Option<Ipv6Net>,
    sent: u32,
    last: Duration,
    due: Duration,
}

impl Announcer {
    /// The packet to send now, if one is due. A range that is given up is withdrawn.
    pub fn poll(&mut self, range: Option<Ipv6Net>, mac: Mac, now: Duration) -> Option<Vec<u8>> {
        if range != self.range {
            (self.sent, self.due) = (0, now);
            if let Some(old) = std::mem::replace(&mut self.range, range) {
                return Some(packet::announcement(mac, old, 0));
            }
        }
        let range = range.filter(|_| now >= self.due)?;
        self.sent = self.sent.saturating_add(1);
        (self.last, self.due) = (now, now + if self.sent < FIRST { SPACING } else { INTERVAL });
        Some(packet::announcement(mac, range, LIFETIME))
    }

    /// A neighbour has asked for routers.
    pub fn solicited(&mut self) {
        self.due = self.due.min(self.last + SPACING);
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.range.map(|_| self.due)
    }
}

#[cfg(test)]
mod tests {
    use billet_api::config::Source;

    use super::*;

    fn announced(text: &str) -> String {
        let source = Source::parse("site.toml", text.as_bytes()).unwrap();
        configured_range(source.config()).map(|(_, range)| range.to_string()).unwrap_or_default()
    }

    #[test]
    fn the_manuals_kops_recipe_announces_its_range_with_no_node() {
        let section = include_str!("../../../../docs/kops.md").split_once("## IPv6").unwrap().1;
        let recipe = section.split("```").find_map(|block| block.strip_prefix("toml")).unwrap();
        assert_eq!(announced(recipe), "fd00:10:123:45:a::/96");
        assert_eq!(announced(&recipe.replace("announce = true", "announce = false")), "");
    }

    #[test]
    fn a_subnet_that_others_share_is_not_announced() {
        for (address, gateway, range) in [
            ("fd00:1::a:0:1/96", "fd00:1::1", "fd00:1::a:0:0/96"),
            ("fd00:1:0:a::/64", "fe80::1", "fd00:1:0:a::/64"),
            ("fd00:1::5/64", "fd00:1::1", ""),
            ("fd00:1::5/64", "fe80::1", ""),
            ("fd00:1::5/112", "fe80::1", ""),
            ("fd00:1::/96", "fd00:1::1", ""),
            ("fd00:1::5/128", "fd00:1::1", ""),
        ] {
            let link = format!("network.links.a = {{ addresses = ['{address}'], gateways = ['{gateway}'] }}");
            assert_eq!(announced(&format!("version = 1\npods.announce = true\n{link}")), range, "{address}");
        }
    }
}
