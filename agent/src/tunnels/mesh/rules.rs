//! What may enter the mesh from outside it, and under which address.

use std::net::IpAddr;

use billet_api::mesh::LINK;
use billet_sys::nft::{FAMILIES, Table, Tables};
use ipnet::IpNet;

use crate::model::kube::BRIDGE;

/// `outsiders` are the API servers and the nodes that are not in the mesh. They may use this host as their router to it.
pub fn tables(own_ranges: &[IpNet], outsiders: &[IpAddr]) -> Tables {
    let mut table = Table::default();
    let mut forward = vec![
        format!("oifname != \"{LINK}\" accept"),
        "tcp flags syn / syn,rst tcp option maxseg size set rt mtu".into(),
        format!("iifname {{ \"{BRIDGE}\", \"{LINK}\" }} accept"),
        "ct direction reply accept".into(),
        "ct state related accept".into(),
        "ct status dnat accept".into(),
    ];
    // A peer takes from this host only what has one of its own addresses.
    let mut hide = vec![format!("oifname != \"{LINK}\" accept"), format!("iifname \"{LINK}\" accept")];
    for family in FAMILIES {
        let (header, set) = (family.header, format!("outsiders{}", family.version));
        table.add_set(&set, family.address, outsiders.iter().filter(|ip| family.has(ip)));
        forward.push(format!("{header} saddr @{set} accept"));
        let own = own_ranges.iter().filter(|range| family.has(&range.addr()));
        hide.extend(own.map(|range| format!("{header} saddr {range} accept")));
    }
    forward.push("drop".into());
    hide.extend(["ip6 saddr fe80::/10 accept".into(), "masquerade".into()]);
    // Otherwise a machine on the site's own network could pose as a pod elsewhere.
    let posing = format!("iifname != {{ \"{LINK}\", \"{BRIDGE}\", \"lo\" }} fib saddr oifname \"{LINK}\" drop");
    table.add_chain("prerouting", "type filter hook prerouting priority raw", [posing]);
    table.add_chain("forward", "type filter hook forward priority 0", forward);
    table.add_chain("postrouting", "type nat hook postrouting priority srcnat + 1", hide);
    Tables::from([("inet", table)])
}
