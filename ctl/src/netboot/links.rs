//! The interfaces to answer on.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Result, ensure};
use billet_api::text;
use nix::net::if_::{InterfaceFlags, if_nametoindex};

pub struct Link {
    pub name: String,
    pub index: u32,
    pub v4: Option<Ipv4Addr>,
    pub v6: Option<Ipv6Addr>,
}

impl Link {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.v4.map(IpAddr::from).into_iter().chain(self.v6.map(IpAddr::from))
    }
}

/// Those that are named, or else all that could have a machine on them. Each has the first address of each family.
pub fn find(names: &[String]) -> Result<Vec<Link>> {
    let mut links: BTreeMap<String, Link> = BTreeMap::new();
    for entry in nix::ifaddrs::getifaddrs()?.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP)) {
        // An address may have a label, such as `eth0:1`.
        let name = entry.interface_name.split(':').next().unwrap_or_default().to_owned();
        let is_wanted =
            if names.is_empty() { entry.flags.contains(InterfaceFlags::IFF_BROADCAST) } else { names.contains(&name) };
        let v4 = entry.address.and_then(|address| Some(address.as_sockaddr_in()?.ip()));
        let v6 = entry.address.and_then(|address| Some(address.as_sockaddr_in6()?.ip()));
        let v6 = v6.filter(|ip| !ip.is_unicast_link_local() && !ip.is_loopback());
        if is_wanted && (v4.is_some() || v6.is_some()) {
            let index = if_nametoindex(name.as_str())?;
            let link = links.entry(name.clone()).or_insert(Link { name, index, v4, v6 });
            (link.v4, link.v6) = (link.v4.or(v4), link.v6.or(v6));
        }
    }
    for name in names {
        let others = || text::list(find(&[]).unwrap_or_default().iter().map(|link| &link.name));
        ensure!(links.contains_key(name), "{name} is not up with an address; these are: {}", others());
    }
    Ok(links.into_values().collect())
}

/// Every address of this machine, but the link-local ones of IPv6, which mean nothing without their interface.
pub fn own_addresses() -> Result<BTreeSet<IpAddr>> {
    let mut all = BTreeSet::new();
    for address in nix::ifaddrs::getifaddrs()?.filter_map(|entry| entry.address) {
        all.extend(address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip())));
        all.extend(
            address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::from),
        );
    }
    Ok(all)
}
