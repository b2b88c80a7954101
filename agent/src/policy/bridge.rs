//! Policies go by addresses, so these rules tie each port of the bridge to those of its pod.
//!
//! Without them a pod could send under another's address, or reach a neighbour by a link-local address, by a broadcast
//! or in a tagged frame.

use std::collections::BTreeSet;

use billet_sys::nft::{FAMILIES, Table};

use crate::model::attachment::Attachment;

const DISCOVERY: &str = "ether type ip6 icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert, mld-listener-query, \
                         mld-listener-report, mld2-listener-report }";

/// `isolated` are the ports that take only what is for their own pod.
pub fn table(attachments: &[Attachment], isolated: &BTreeSet<&str>) -> Table {
    let mut table = Table::default();
    table.add_set("ports", "ifname", attachments.iter().map(|one| format!("{:?}", one.port)));
    table.add_set("isolated", "ifname", isolated.iter().map(|port| format!("{port:?}")));
    for family in FAMILIES {
        let pairs = attachments.iter().flat_map(|one| one.ips.iter().map(move |ip| (&one.port, ip)));
        let elements = pairs.filter(|(_, ip)| family.has(ip)).map(|(port, ip)| format!("{port:?} . {ip}"));
        table.add_set(&format!("own{}", family.version), &format!("ifname . {}", family.address), elements);
    }
    let from_pod = [
        "iifname != @ports accept",
        "ether type ip iifname . ip saddr @own4 accept",
        "ether type ip6 iifname . ip6 saddr @own6 accept",
        "ether type arp iifname . arp saddr ip @own4 accept",
        &format!("{DISCOVERY} ip6 saddr {{ ::, fe80::/10 }} accept"),
        "drop",
    ];
    table.add_chain("from_pod", "type filter hook prerouting priority filter", from_pod);
    let to_pod = [
        "oifname != @ports accept",
        "ether type ip oifname . ip daddr @own4 accept",
        "ether type ip6 oifname . ip6 daddr @own6 accept",
        "ether type arp accept",
        &format!("{DISCOVERY} accept"),
        "oifname != @isolated ether daddr & 01:00:00:00:00:00 == 01:00:00:00:00:00 accept",
        "drop",
    ];
    table.add_chain("to_pod", "type filter hook postrouting priority filter", to_pod);
    table
}
