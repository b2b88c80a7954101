//! Reads what `ip -d -j addr` and `ip -j [-6] route` print on any Linux machine.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::bmc::Evidence;
use super::{Address, Origin, Route};
use crate::input::{self, InputError, MAX_DUMP};
use crate::ip::Role;

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a link, as `ip -d -j addr` prints it")]
struct Link {
    ifname: Option<String>,
    /// Only a route has this.
    dst: Value,
    flags: Vec<String>,
    operstate: String,
    link_type: Option<String>,
    master: Option<String>,
    parentbus: Option<String>,
    linkinfo: Value,
    addr_info: Option<Vec<Entry>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    local: Option<IpAddr>,
    prefixlen: Option<u8>,
    scope: Option<String>,
    protocol: Value,
    label: String,
    dynamic: bool,
    mngtmpaddr: bool,
    secondary: bool,
    nodad: bool,
    tentative: bool,
    dadfailed: bool,
    deprecated: bool,
    temporary: bool,
    valid_life_time: Option<u64>,
    preferred_life_time: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a route, as `ip -j route` prints it")]
struct Hop {
    dst: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
    table: Value,
    dev: Option<String>,
    gateway: Option<IpAddr>,
    /// A gateway of the other family, which only IPv4 routes can have.
    via: Value,
    /// Only IPv6 routes have this.
    pref: Value,
    prefsrc: Option<IpAddr>,
    metric: u32,
    flags: Vec<String>,
    nexthops: Vec<Hop>,
}

fn read<T: DeserializeOwned>(file: &str, bytes: &[u8], command: &str) -> Result<Vec<T>, InputError> {
    let text = input::decode_up_to(MAX_DUMP, file, bytes)?;
    let mut json = serde_json::Deserializer::from_str(&text);
    let mut all = Vec::new();
    // The output of several commands may have been put in one file.
    while json.end().is_err() {
        let list: Vec<T> = serde_path_to_error::deserialize(&mut json).map_err(|error| {
            let (line, cause) = (error.inner().line(), error.inner().to_string());
            let cause = format!(
                "{}; expected the output of `{command}`",
                cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause)
            );
            InputError { line: Some(line), ..InputError::from_serde(file, error.path(), &cause) }
        })?;
        all.push(list);
    }
    Ok(all.into_iter().flatten().collect())
}

impl Link {
    fn kind(&self) -> Option<&str> {
        self.linkinfo["info_kind"].as_str().or(self.link_type.as_deref())
    }

    fn has_carrier(&self) -> bool {
        self.operstate != "DOWN"
            && self.operstate != "LOWERLAYERDOWN"
            && !self.flags.iter().any(|flag| flag == "NO-CARRIER")
    }
}

/// `routes` tell a bridge that is the machine's way out from one that only joins containers.
pub fn addresses(file: &str, bytes: &[u8], routes: &[Route]) -> Result<Vec<Address>, InputError> {
    const COMMAND: &str = "ip -d -j addr";
    let links: Vec<Link> = read(file, bytes, COMMAND)?;
    let mut only_guests: BTreeMap<&str, bool> = BTreeMap::new();
    for link in &links {
        let is_guest = link.kind() == Some("veth")
            || Role::of(link.ifname.as_deref().unwrap_or_default(), link.kind()) == Role::Overlay;
        link.master.iter().for_each(|master| *only_guests.entry(master).or_insert(true) &= is_guest);
    }
    let gateways: BTreeSet<&str> =
        routes.iter().filter(|route| route.to.prefix_len() == 0).map(|route| &*route.link).collect();
    let mut all = Vec::new();
    for (index, link) in links.iter().enumerate() {
        let missing = |key: &str| {
            InputError::new(file, &format!("[{index}].{key}"), format!("missing; expected the output of `{COMMAND}`"))
        };
        let (name, entries) = match (&link.ifname, &link.addr_info) {
            (Some(name), Some(entries)) => (name, entries),
            // `ip` prints what its filter has left out as an empty object.
            (None, entries)
                if link.flags.is_empty()
                    && entries.iter().flatten().all(|entry| entry.local.is_none())
                    && link.link_type.is_none()
                    && link.dst.is_null() =>
            {
                continue;
            }
            (None, _) => return Err(missing("ifname")),
            (Some(_), None) if links.iter().any(|other| other.addr_info.is_some()) => continue,
            (Some(_), None) => return Err(missing("addr_info")),
        };
        let is_internal =
            link.kind() == Some("bridge") && only_guests.get(&**name) == Some(&true) && !gateways.contains(&**name);
        let evidence = Evidence {
            name,
            is_virtual: link.linkinfo["info_kind"].is_string(),
            is_usb: link.parentbus.as_deref() == Some("usb"),
            usb_id: None,
            addresses: entries.iter().filter_map(|entry| entry.local).collect(),
            has_default_route: gateways.contains(&**name),
        };
        let role = match Role::of(name, link.kind()) {
            _ if is_internal => Role::Overlay,
            Role::Uplink if evidence.is_bmc_link() => Role::Bmc,
            role => role,
        };
        for (place, entry) in entries.iter().enumerate() {
            let Some(ip) = entry.local.filter(|_| !matches!(entry.scope.as_deref(), Some("host" | "link"))) else {
                continue;
            };
            let key = format!("addr_info[{place}].prefixlen");
            let net = IpNet::new(ip, entry.prefixlen.ok_or_else(|| missing(&key))?);
            let net =
                net.map_err(|_| InputError::new(file, &format!("[{index}].{key}"), format!("too long for {ip}")))?;
            all.push(Address {
                net,
                link: name.clone(),
                role,
                carrier: link.has_carrier(),
                origin: entry.origin(&net),
                tentative: entry.tentative || entry.dadfailed,
                deprecated: entry.deprecated || entry.preferred_life_time == Some(0),
                temporary: entry.temporary,
            });
        }
    }
    mark_floating(&mut all, routes);
    Ok(all)
}

fn is_single(net: &IpNet) -> bool {
    net.prefix_len() == net.max_prefix_len()
}

impl Entry {
    /// The output does not say who added an address, so this goes by its looks.
    fn origin(&self, net: &IpNet) -> Origin {
        let is_leased = self.dynamic || self.valid_life_time.is_some_and(|left| left < u32::MAX.into());
        let is_from_mac = matches!(net.addr(), IpAddr::V6(ip) if ip.octets()[11..13] == [0xff, 0xfe]);
        match (net.addr().is_ipv6(), is_single(net)) {
            (true, false) if is_leased || is_from_mac || self.mngtmpaddr || self.protocol == "kernel_ra" => {
                Origin::Slaac
            }
            _ if is_leased => Origin::Dhcp,
            (true, true) if self.nodad => Origin::Spare,
            _ if self.secondary || self.label.contains(':') => Origin::Spare,
            _ => Origin::Static,
        }
    }
}

/// A fixed address floats if it lies in a leased subnet. One without a subnet does if it lies in any IPv4 subnet, or
/// if its link has another address that was leased or set by hand. Beside SLAAC alone, it is taken to be DHCPv6's.
fn mark_floating(all: &mut [Address], routes: &[Route]) {
    let is_own = |address: &&Address| {
        let is_anchor =
            address.origin == Origin::Dhcp || (address.origin == Origin::Static && !is_single(&address.net));
        is_anchor && address.role == Role::Uplink && crate::ip::is_routable(address.ip())
    };
    let links: BTreeSet<(String, bool)> =
        all.iter().filter(is_own).map(|address| (address.link.clone(), address.ip().is_ipv4())).collect();
    let subnets: BTreeSet<(IpNet, Origin)> =
        all.iter().filter(is_own).map(|address| (address.net.trunc(), address.origin)).collect();
    let sources: BTreeSet<IpAddr> =
        routes.iter().filter(|route| route.to.prefix_len() == 0).filter_map(|route| route.source).collect();
    for address in all.iter_mut().filter(|address| address.origin == Origin::Static && !sources.contains(&address.ip()))
    {
        let ip = address.ip();
        let is_inside = |origin: Origin| {
            ip.is_ipv4() && (1..32).any(|length| subnets.contains(&(IpNet::new_assert(ip, length).trunc(), origin)))
        };
        let has_company = is_inside(Origin::Static) || links.contains(&(address.link.clone(), ip.is_ipv4()));
        if is_inside(Origin::Dhcp) || (is_single(&address.net) && has_company) {
            address.origin = Origin::Spare;
        }
    }
}

/// The usable routes of the main table.
pub fn routes(file: &str, bytes: &[u8]) -> Result<Vec<Route>, InputError> {
    // Some versions print nothing at all for an empty table.
    if bytes.trim_ascii().is_empty() {
        return Ok(Vec::new());
    }
    let entries: Vec<Hop> = read(file, bytes, "ip -j route")?;
    let destination = |text: &str| text.parse::<IpNet>().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
    // Both families call their default route "default".
    let is_ipv6 = |entry: &Hop| {
        let hops = || std::iter::once(entry).chain(&entry.nexthops);
        let known = entry.dst.as_deref().and_then(destination).map(|net| net.addr()).or(entry.prefsrc);
        let by_address = known.or_else(|| hops().find_map(|hop| hop.gateway)).map(|ip| ip.is_ipv6());
        by_address.or(hops().any(|hop| !hop.via.is_null()).then_some(false)).or((!entry.pref.is_null()).then_some(true))
    };
    let mixed = entries.iter().any(|entry| !entry.pref.is_null());
    let rest_is_ipv6 = !mixed && entries.iter().find_map(is_ipv6).unwrap_or(false);
    let mut all = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let fail = |cause: String| InputError::new(file, &format!("[{index}].dst"), cause);
        let to =
            match entry.dst.as_deref().ok_or_else(|| fail("missing; expected the output of `ip -j route`".into()))? {
                "default" if is_ipv6(entry).unwrap_or(rest_is_ipv6) => {
                    IpNet::new_assert(Ipv6Addr::UNSPECIFIED.into(), 0)
                }
                "default" => IpNet::new_assert(Ipv4Addr::UNSPECIFIED.into(), 0),
                text => destination(text).ok_or_else(|| fail(format!("{text:?} is not an address or a range")))?,
            };
        let in_main = entry.table.is_null() || entry.table == "main" || entry.table == "254" || entry.table == 254;
        if !in_main || entry.kind.as_deref().is_some_and(|kind| kind != "unicast") {
            continue;
        }
        let hops = std::iter::once(entry).chain(&entry.nexthops);
        let alive = hops.filter(|hop| !hop.flags.iter().any(|flag| flag == "linkdown" || flag == "dead"));
        all.extend(alive.filter_map(|hop| {
            Some(Route { to, link: hop.dev.clone()?, metric: entry.metric, via: hop.gateway, source: entry.prefsrc })
        }));
    }
    Ok(all)
}
