//! What the console says of the network.

use std::collections::BTreeMap;
use std::time::Duration;

use billet_api::text;
use billet_sys::uptime;

use super::model::{Link, Observed};
use super::resolver::Resolver;
use crate::model::network::View;
use crate::model::status;

/// Drivers and cables take a moment after the boot, and that is not worth a line.
const SETTLING: Duration = Duration::from_secs(30);
/// The same for an address, after a cable was plugged in.
const ASKING: Duration = Duration::from_secs(10);

/// Since when each link has had carrier.
#[derive(Default)]
pub struct Reporter(BTreeMap<u32, Duration>);

impl Reporter {
    /// `missing` is what the config asks for and the machine lacks.
    pub fn show(
        &mut self,
        observed: &Observed,
        view: &View,
        resolver: &Resolver,
        missing: &[String],
        mut faults: Vec<String>,
    ) {
        let (now, earlier) = (uptime(), std::mem::take(&mut self.0));
        let overdue = now > SETTLING;
        for link in observed.links.iter().filter(|link| link.is_managed()) {
            let since = earlier.get(&link.index).copied().unwrap_or(now);
            self.0.extend(link.carrier.then_some((link.index, since)));
            let is_late = overdue && (!link.carrier || now > since + ASKING);
            describe(link, observed, is_late).into_iter().for_each(|line| status::fine(&link.name, line));
        }
        if !resolver.servers.is_empty() {
            status::fine("dns", text::list(&resolver.servers));
        }
        let duplicates = observed.addresses.iter().filter(|(_, flags)| flags.duplicate);
        let duplicates = duplicates
            .filter_map(|(address, _)| Some((address, observed.link(address.link).filter(|link| link.is_managed())?)));
        faults.extend(
            duplicates.map(|(address, link)| format!("another machine on {} has {}", link.name, address.net.addr())),
        );
        faults.extend(missing.iter().filter(|_| overdue).cloned());
        faults.truncate(8);
        if !faults.is_empty() {
            status::problem("network", faults.join("; "));
        } else if overdue && view.nics.is_empty() {
            status::problem("network", "there is no Ethernet port; this image may lack its driver");
        } else if overdue && !view.is_online() && self.0.values().all(|since| now > *since + ASKING) {
            status::waiting("network", format!("no address yet; waiting for {}", text::list(awaited(view))));
        } else {
            status::clear("network");
        }
    }
}

fn awaited(view: &View) -> Vec<String> {
    let mut all: Vec<String> = view.network.awaited.iter().map(ToString::to_string).collect();
    all.dedup();
    all
}

fn describe(link: &Link, observed: &Observed, overdue: bool) -> Option<String> {
    let mac = link.permanent_mac();
    let mut addresses: Vec<_> = observed.usable(link.index).map(|address| address.net).collect();
    addresses.sort();
    let master = link.master.and_then(|master| observed.link(master));
    Some(match (link.carrier, master) {
        (false, _) if overdue => format!("{mac} has no carrier"),
        (true, Some(master)) => format!("{mac} is a member of {}", master.name),
        (true, None) if !addresses.is_empty() => text::list(addresses),
        (true, None) if overdue => format!("{mac} has carrier but no address"),
        _ => return None,
    })
}
