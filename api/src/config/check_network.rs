//! Finds links that cannot work, by themselves or together.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::fault::{Fault, require, within_limit};
use super::network::Declared;
use super::{BondMode, Config, Kind, Link, LinkRef, LinkSelector};
use crate::ip::{Family, Role};

const MAX_LINKS: usize = 256;
const MAX_MEMBERS: usize = 16;
const MAX_ADDRESSES: usize = 64;
const MAX_ROUTES: usize = 256;
const USUAL_MTU: u32 = 1500;
const IPV6_MTU: u32 = 1280;

impl Config {
    pub(super) fn check_network(&self) -> Result<(), Fault> {
        let all = self.network.declared();
        within_limit("network.links", all.len(), MAX_LINKS)?;
        for entry in &all {
            let at =
                |(key, cause): Fault| (format!("{}{}{key}", entry.field, if key.is_empty() { "" } else { "." }), cause);
            check_keys(entry).and_then(|()| self.check_addresses(entry.link)).map_err(at)?;
            check_routes(entry.link).and_then(|()| check_lower(entry, &all)).map_err(at)?;
        }
        check_rivals(&all)?;
        for (index, server) in self.network.dns.iter().flatten().enumerate() {
            let usable = !server.is_unspecified() && !server.is_multicast();
            require(usable, format!("network.dns[{index}]"), || format!("{server} cannot be a resolver"))?;
        }
        self.network.hosts.iter().try_for_each(|(name, addresses)| {
            require(!addresses.is_empty(), format!("network.hosts.{name}"), || "give at least one address".into())
        })
    }

    /// What one source may leave to another, but a host must have in the end.
    pub(super) fn check_complete(&self) -> Result<(), Fault> {
        super::volumes::check_complete(&self.volumes)?;
        self.firewall.check_complete()?;
        let all = self.network.declared();
        for (index, Declared { kind, field, link, .. }) in all.iter().enumerate() {
            let missing = match kind {
                Kind::Bond if link.members.is_empty() => "members",
                Kind::Vlan if link.id.is_none() => "id",
                Kind::Vlan if link.parent.is_none() => "parent",
                _ => "",
            };
            require(missing.is_empty(), field, || format!("`{missing}` is missing"))?;
            // An entry with addresses takes one port, and leaves the others that it fits to later entries.
            let hides = |earlier: &&Declared<'_>| {
                let own = &earlier.link.selector;
                own.covers(&link.selector) && (earlier.link.addresses.is_empty() || is_one_port(own))
            };
            let is_port = *kind == Kind::Port && link.selector.only_name() != Some("lo");
            if let Some(earlier) = all.iter().take(index).filter(|_| is_port).find(hides) {
                let cause = format!("this would never apply, because {} takes the same ports first", earlier.field);
                return Err((format!("{field}.match"), cause));
            }
            for (index, member) in link.members.iter().enumerate() {
                let is_member = |other: &&Declared<'_>| refers_to(member, other);
                if let Some((other, key)) = all.iter().filter(is_member).find_map(|o| Some((o, addressing(o.link)?))) {
                    let cause = format!("{field}.members[{index}] makes this a member, and a member has no addresses");
                    return Err((format!("{}.{key}", other.field), cause));
                }
            }
            let parent = link.parent.as_ref().and_then(|parent| all.iter().find(|other| refers_to(parent, other)));
            if let (Some(mtu), Some(parent)) = (link.mtu, parent) {
                let limit = parent.link.mtu.unwrap_or(USUAL_MTU);
                require(mtu <= limit, format!("{field}.mtu"), || {
                    format!("{mtu} is above the {limit} of {}", parent.field)
                })?;
            }
        }
        Ok(())
    }

    fn check_addresses(&self, link: &Link) -> Result<(), Fault> {
        within_limit("addresses", link.addresses.len(), MAX_ADDRESSES)?;
        for (index, net) in link.addresses.iter().enumerate() {
            let (field, ip) = (format!("addresses[{index}]"), net.addr());
            let edge = ip.is_ipv4() && net.prefix_len() < 31 && (ip == net.network() || ip == net.broadcast());
            let usable =
                !(edge || ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() || net.prefix_len() == 0);
            require(usable, &field, || format!("{net} is not an address that a host can have"))?;
            if let Some(range) = super::cluster_range(self, ip) {
                return Err((field, format!("{ip} lies in the pod or service range {range}")));
            }
        }
        let Some(mtu) = link.mtu else { return Ok(()) };
        require((576..=65535).contains(&mtu), "mtu", || "must be from 576 to 65535".into())?;
        let needs_ipv6 =
            link.addresses.iter().any(|net| net.addr().is_ipv6()) || [link.dhcp6, link.slaac].contains(&Some(true));
        require(mtu >= IPV6_MTU || !needs_ipv6, "mtu", || format!("IPv6 needs at least {IPV6_MTU}"))
    }
}

/// The first key that gives a link addresses or routes.
fn addressing(link: &Link) -> Option<&'static str> {
    let keys = [
        ("addresses", !link.addresses.is_empty()),
        ("gateways", !link.gateways.is_empty()),
        ("routes", !link.routes.is_empty()),
        ("dhcp4", link.dhcp4 == Some(true)),
        ("dhcp6", link.dhcp6 == Some(true)),
        ("slaac", link.slaac == Some(true)),
    ];
    keys.into_iter().find(|(_, set)| *set).map(|(key, _)| key)
}

fn is_one_port(selector: &LinkSelector) -> bool {
    selector.mac.is_some()
        || selector.pci.is_some()
        || selector.name.as_ref().is_some_and(|name| !name.contains(['*', '?']))
}

fn refers_to(reference: &LinkRef, entry: &Declared<'_>) -> bool {
    match entry.kind {
        Kind::Port => entry.link.selector != LinkSelector::default() && reference.0.covers(&entry.link.selector),
        _ => reference.0.only_name() == Some(entry.name),
    }
}

fn check_keys(entry: &Declared<'_>) -> Result<(), Fault> {
    let (link, kind) = (entry.link, entry.kind);
    for (key, set, fits, home) in [
        ("match", link.selector != LinkSelector::default(), kind == Kind::Port, "network.links"),
        ("members", !link.members.is_empty(), matches!(kind, Kind::Bond | Kind::Bridge), "a bond or a bridge"),
        ("mode", link.mode.is_some(), kind == Kind::Bond, "network.bonds.NAME"),
        ("lacp_rate", link.lacp_rate.is_some(), kind == Kind::Bond, "network.bonds.NAME"),
        ("hash", link.hash.is_some(), kind == Kind::Bond, "network.bonds.NAME"),
        ("id", link.id.is_some(), kind == Kind::Vlan, "network.vlans.NAME"),
        ("parent", link.parent.is_some(), kind == Kind::Vlan, "network.vlans.NAME"),
        ("stp", link.stp.is_some(), kind == Kind::Bridge, "network.bridges.NAME"),
    ] {
        require(fits || !set, key, || format!("this key belongs in {home}"))?;
    }
    let lower = link.lower().map(|reference| (if kind == Kind::Vlan { "parent" } else { "members" }, &reference.0));
    for (key, selector) in lower.chain([("match", &link.selector)]) {
        let empty = [&selector.name, &selector.driver].iter().any(|pattern| pattern.as_deref() == Some(""));
        require(!empty, key, || "the pattern is empty".into())?;
    }
    let is_overlay = kind == Kind::Bridge && Role::of(entry.name, Some("bridge")) == Role::Overlay;
    require(!is_overlay, "", || "this name is that of a container bridge, from which no node IP is taken".into())?;
    require(link.id.is_none_or(|id| (1..=4094).contains(&id)), "id", || "must be from 1 to 4094".into())?;
    require(link.metric.is_none_or(|metric| metric <= 1_000_000), "metric", || "must be at most 1000000".into())?;
    for (key, set) in [("lacp_rate", link.lacp_rate.is_some()), ("hash", link.hash.is_some())] {
        let defined_here = !link.members.is_empty() || link.mode.is_some();
        require(!set || !defined_here || link.mode == Some(BondMode::Lacp), key, || "needs mode = \"802.3ad\"".into())?;
    }
    within_limit("members", link.members.len(), MAX_MEMBERS)
}

fn check_routes(link: &Link) -> Result<(), Fault> {
    within_limit("routes", link.all_routes().count(), MAX_ROUTES)?;
    for (index, route) in link.all_routes().enumerate() {
        let (to, gateway) = (route.to, index.checked_sub(link.routes.len()));
        let field =
            |key: &str| gateway.map_or_else(|| format!("routes[{index}].{key}"), |at| format!("gateways[{at}]"));
        require(to == to.trunc(), field("to"), || format!("{to} has host bits set: {}?", to.trunc()))?;
        let repeated = link.all_routes().take(index).any(|other| (other.to, other.metric) == (to, route.metric));
        require(!repeated, field("to"), || format!("the link already has a route to {to}; give one a `metric`"))?;
        let Some(via) = route.via else { continue };
        let family = Family::of(to.addr());
        let fits = Family::of(via) == family && !(via.is_unspecified() || via.is_multicast() || via.is_loopback());
        require(fits, field("via"), || format!("expected an {family} gateway"))?;
        let own = link.addresses.iter().any(|net| net.addr() == via);
        require(!own, field("via"), || format!("{via} is the link's own address"))?;
        let has_source = via.is_ipv6() || link.uses_dhcp4() || link.addresses.iter().any(|net| net.addr().is_ipv4());
        require(has_source, field("via"), || "the link has no IPv4 address, and dhcp4 is off".into())?;
    }
    Ok(())
}

/// A bond is built on ports, a VLAN on a port, bond or bridge, and a bridge on anything but a bridge.
fn check_lower(entry: &Declared<'_>, all: &[Declared<'_>]) -> Result<(), Fault> {
    let built = |reference: &LinkRef| all.iter().find(|other| other.kind != Kind::Port && refers_to(reference, other));
    for (index, reference) in entry.link.lower().enumerate() {
        let key = if entry.kind == Kind::Vlan { "parent".into() } else { format!("members[{index}]") };
        let Some(lower) = built(reference) else { continue };
        require(lower.field != entry.field, &key, || "a link cannot be built on itself".into())?;
        require(entry.kind != Kind::Bond, &key, || format!("a bond's members are ports, and {} is not", lower.name))?;
        require(entry.kind != lower.kind, &key, || {
            format!("{} is of the same kind, which cannot be stacked", lower.name)
        })?;
        // With those rules, the only circles are bridges and VLANs in turn.
        let (mut pending, mut seen) = (vec![lower], BTreeSet::new());
        while let Some(next) = pending.pop() {
            require(next.field != entry.field, &key, || format!("{} is itself built on {}", lower.name, entry.name))?;
            if seen.insert(next.name) {
                pending.extend(next.link.lower().filter_map(built));
            }
        }
    }
    Ok(())
}

/// Two entries that want the same name, address, member or tag.
fn check_rivals(all: &[Declared<'_>]) -> Result<(), Fault> {
    let mut addresses: BTreeMap<IpAddr, &str> = BTreeMap::new();
    let mut members: Vec<(&LinkSelector, &Declared<'_>)> = Vec::new();
    for (index, entry) in all.iter().enumerate() {
        let Declared { field, link, name, .. } = entry;
        for earlier in all.iter().take(index) {
            require(name.is_empty() || earlier.name != *name, field, || {
                format!("{} has this name too", earlier.field)
            })?;
            let same_tag = link.id.is_some()
                && link.parent.is_some()
                && (&earlier.link.id, &earlier.link.parent) == (&link.id, &link.parent);
            require(!same_tag, format!("{field}.id"), || format!("{} has this id on the same parent", earlier.field))?;
        }
        for (index, ip) in
            link.addresses.iter().map(|net| net.addr()).enumerate().filter(|(_, ip)| crate::ip::is_routable(*ip))
        {
            if let Some(other) = addresses.insert(ip, field) {
                return Err((format!("{field}.addresses[{index}]"), format!("{other} already has the address {ip}")));
            }
        }
        for (index, LinkRef(member)) in link.members.iter().enumerate() {
            if let Some((_, other)) = members.iter().find(|(taken, _)| *taken == member) {
                return Err((
                    format!("{field}.members[{index}]"),
                    format!("{member} is already a member of {}", other.name),
                ));
            }
            members.push((member, entry));
        }
    }
    for Declared { field, link, .. } in all {
        let in_bond = |(member, owner): &&(&LinkSelector, &Declared<'_>)| {
            owner.kind == Kind::Bond && link.parent.as_ref().is_some_and(|parent| parent.0 == **member)
        };
        if let Some((member, bond)) = members.iter().find(in_bond) {
            return Err((
                format!("{field}.parent"),
                format!("{member} is a member of {0}; put the VLAN on {0}", bond.name),
            ));
        }
    }
    Ok(())
}
