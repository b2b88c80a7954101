//! `/etc/resolv.conf`, which kubelet also hands to pods.

use std::fmt;
use std::net::IpAddr;

use billet_api::config;
use billet_api::name::DnsName;

use super::dns_names::MAX_NAMES;
use super::model::Observed;

/// Neither libc nor kubelet uses more.
const MAX_SERVERS: usize = 3;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Resolver {
    pub servers: Vec<IpAddr>,
    pub search: Vec<DnsName>,
    /// The port on which each link-local server is.
    pub zones: Vec<(IpAddr, String)>,
}

impl Resolver {
    /// The config's lists where it has them, and otherwise what is offered on each port.
    pub fn gather<'a>(
        config: &config::Network,
        offers: impl Iterator<Item = (&'a str, Self)>,
        observed: &Observed,
    ) -> Self {
        let mut all = Self::default();
        for (port, offer) in offers {
            let local = offer.servers.iter().filter(|ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
            all.zones.extend(local.map(|ip| (*ip, port.into())));
            all.servers.extend(offer.servers);
            all.search.extend(offer.search);
        }
        let own: Vec<IpAddr> = observed
            .links
            .iter()
            .flat_map(|link| observed.usable(link.index))
            .map(|address| address.net.addr())
            .collect();
        let mut search = distinct(config.search.as_ref().unwrap_or(&all.search));
        search.truncate(MAX_NAMES);
        Self { servers: choose(config.dns.as_ref().unwrap_or(&all.servers), &own), search, zones: all.zones }
    }
}

fn distinct<T: Clone + PartialEq>(items: &[T]) -> Vec<T> {
    items
        .iter()
        .enumerate()
        .filter(|(at, item)| !items.iter().take(*at).any(|other| other == *item))
        .map(|(_, item)| item.clone())
        .collect()
}

/// The first three, but those of a family that the host has come first, and each such family gets one.
fn choose(servers: &[IpAddr], own: &[IpAddr]) -> Vec<IpAddr> {
    let reachable = |server: &IpAddr| own.iter().any(|ip| ip.is_ipv4() == server.is_ipv4());
    let mut servers = distinct(servers);
    servers.sort_by_key(|server| !reachable(server));
    let first_is_v4 = servers.first().map(IpAddr::is_ipv4);
    let other = servers.iter().position(|server| Some(server.is_ipv4()) != first_is_v4 && reachable(server));
    if let Some(other) = other.filter(|at| *at >= MAX_SERVERS) {
        servers.swap(MAX_SERVERS - 1, other);
    }
    servers.truncate(MAX_SERVERS);
    servers
}

impl fmt::Display for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for server in &self.servers {
            match self.zones.iter().find(|(ip, _)| ip == server) {
                Some((_, port)) => writeln!(f, "nameserver {server}%{port}")?,
                None => writeln!(f, "nameserver {server}")?,
            }
        }
        if !self.search.is_empty() {
            writeln!(f, "search {}", self.search.iter().map(DnsName::to_string).collect::<Vec<String>>().join(" "))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ips(list: &str) -> Vec<IpAddr> {
        list.split(' ').map(|ip| ip.parse().unwrap()).collect()
    }

    #[test]
    fn three_servers_cover_each_family_that_the_host_has() {
        for (servers, own, chosen) in [
            ("::a ::b 192.0.2.53 192.0.2.54", "192.0.2.5 ::5", "::a ::b 192.0.2.53"),
            ("::a ::b ::a ::c 192.0.2.53", "192.0.2.5 ::5", "::a ::b 192.0.2.53"),
            ("::a ::b ::c 192.0.2.53", "::5", "::a ::b ::c"),
            ("::a ::b ::c 192.0.2.53", "192.0.2.5", "192.0.2.53 ::a ::b"),
        ] {
            assert_eq!(choose(&ips(servers), &ips(own)), ips(chosen), "{servers} for {own}");
        }
    }

    #[test]
    fn an_empty_list_in_the_config_overrides_what_is_offered() {
        let offer =
            Resolver { servers: ips("fe80::1"), search: vec!["lan.example".parse().unwrap()], ..Resolver::default() };
        let text =
            |config| Resolver::gather(&config, [("eth0", offer.clone())].into_iter(), &Observed::default()).to_string();
        assert_eq!(text(config::Network::default()), "nameserver fe80::1%eth0\nsearch lan.example\n");
        assert_eq!(text(config::Network { search: Some(vec![]), ..Default::default() }), "nameserver fe80::1%eth0\n");
    }
}
