//! Which bonds, VLANs and bridges should exist, what their members are, and which settings each link takes.
//!
//! A link is created in one pass, gets its members in the next, and its addresses after that.

use std::collections::BTreeMap;

use billet_api::config::{self, BondMode, Declared, Kind, LinkRef};
use billet_api::net::node_ip::Origin;

use super::model::{Change, Link, Observed, Shape};

#[derive(Debug, Default)]
pub struct Topology {
    /// The links that may have addresses, by index.
    pub addressed: BTreeMap<u32, config::Link>,
    /// The members of bonds and bridges.
    pub members: Vec<u32>,
    pub changes: Vec<Change>,
    /// What the config asks for and the machine lacks.
    pub missing: Vec<String>,
}

struct Planner<'a> {
    declared: Vec<Declared<'a>>,
    observed: &'a Observed,
    /// In the order of the PCI bus, which unlike that of their names does not depend on which driver was quicker.
    ports: Vec<&'a Link>,
    out: Topology,
}

pub fn arrange(config: &config::Network, observed: &Observed) -> Topology {
    let mut ports: Vec<&Link> = observed.links.iter().filter(|link| link.port.is_some()).collect();
    // On Hyper-V, the kernel puts a fast port below the synthetic one, whose MAC address it shares.
    ports
        .retain(|link| link.master.and_then(|master| observed.link(master)).is_none_or(|master| master.port.is_none()));
    ports.sort_by_key(|link| link.port.as_ref().map(|port| (port.pci.is_none(), port.pci, port.mac)));
    let mut planner = Planner { declared: config.declared(), observed, ports, out: Topology::default() };
    let mut standing = Vec::new();
    for kind in [Kind::Bond, Kind::Vlan, Kind::Bridge] {
        for entry in planner.declared.clone().iter().filter(|entry| entry.kind == kind) {
            standing.extend(planner.build(entry).map(|link| (link.index, entry.link)));
        }
    }
    for link in observed.links.iter().filter(|link| link.is_managed()) {
        let in_ours = link.master.and_then(|master| observed.link(master)).is_some_and(|master| master.shape.is_some());
        if link.shape.is_some() && standing.iter().all(|(index, _)| *index != link.index) {
            planner.out.changes.push(Change::Delete(link.index));
        } else if in_ours && !planner.out.members.contains(&link.index) {
            planner.out.changes.push(Change::SetMaster(link.index, None));
        }
    }
    // A bond with no member yet has an address by chance, which no DHCP server should see.
    let is_ready = |index: &u32, settings: &config::Link| {
        let has_members = settings.members.is_empty() || observed.links.iter().any(|link| link.master == Some(*index));
        has_members
            && observed.link(*index).and_then(|link| link.shape).is_some_and(|shape| has_footing(shape, observed))
    };
    let free = standing
        .into_iter()
        .filter(|(index, settings)| !planner.out.members.contains(index) && is_ready(index, settings));
    planner.out.addressed = free.map(|(index, settings)| (index, settings.clone())).collect();
    planner.assign_ports();
    planner.out
}

impl<'a> Planner<'a> {
    /// A declared link of that name, or else the ports that fit and are not yet taken. Never a bond by its MAC address.
    fn resolve(&mut self, LinkRef(selector): &LinkRef, field: &str) -> Vec<&'a Link> {
        let name = selector.only_name().filter(|name| self.declared.iter().any(|entry| entry.name == *name));
        let mut found: Vec<&Link> = match name {
            Some(name) => self.observed.links.iter().filter(|link| link.name == name && link.shape.is_some()).collect(),
            None => self.ports.iter().copied().filter(|link| fits(selector, link)).collect(),
        };
        found.retain(|link| !self.out.members.contains(&link.index));
        if found.is_empty() && name.is_none() {
            self.out.missing.push(format!("{field}: {selector} fits no free port"));
        }
        found
    }

    /// The link, if it exists as it should.
    fn build(&mut self, entry: &Declared<'a>) -> Option<&'a Link> {
        let settings = entry.link;
        let mode = settings.mode.unwrap_or_default();
        let shape = match (entry.kind, &settings.parent) {
            (Kind::Bond, _) if mode == BondMode::Lacp => Shape::Bond {
                mode,
                rate: settings.lacp_rate.unwrap_or_default(),
                hash: settings.hash.unwrap_or_default(),
            },
            (Kind::Bond, _) => Shape::Bond { mode, rate: Default::default(), hash: Default::default() },
            (Kind::Vlan, Some(parent)) => Shape::Vlan {
                id: settings.id?,
                parent: self.resolve(parent, &format!("{}.parent", entry.field)).first()?.index,
            },
            _ => Shape::Bridge { stp: settings.stp.unwrap_or(false) },
        };
        let existing = self.observed.links.iter().find(|link| link.name == entry.name);
        if existing.is_some_and(|link| link.shape.is_none()) {
            self.out.missing.push(format!("{}: other software has made a link of this name", entry.field));
            return None;
        }
        let mut members = Vec::new();
        for (index, reference) in settings.members.iter().enumerate() {
            let found = self.resolve(reference, &format!("{}.members[{index}]", entry.field));
            self.out.members.extend(found.iter().map(|link| link.index));
            members.extend(found);
        }
        self.out.changes.extend(
            (existing.is_none() && has_footing(shape, self.observed)).then(|| Change::Create(entry.name.into(), shape)),
        );
        let link = existing.filter(|link| link.shape == Some(shape))?;
        self.enlist(entry, link, &members);
        Some(link)
    }

    fn enlist(&mut self, entry: &Declared<'a>, link: &Link, members: &[&Link]) {
        // The first member's address, whichever port comes up first. It is kept if that member is later taken out.
        let named = entry.link.members.first().and_then(|first| first.0.mac);
        let joining = members.first().filter(|first| first.master != Some(link.index) || first.port.is_none());
        let mac = named.or(joining.map(|first| first.permanent_mac()));
        self.out.changes.extend(mac.filter(|mac| *mac != link.mac).map(|mac| Change::SetMac(link.index, mac)));
        for member in members {
            // A bond gives its members its own MTU, and brings them up as they join.
            let (in_bond, joined) = (entry.kind == Kind::Bond, member.master == Some(link.index));
            let is_own = |other: &&Declared<'_>| {
                other.name == member.name || (other.kind == Kind::Port && fits(&other.link.selector, member))
            };
            let mtu = self.declared.iter().find(is_own).and_then(|own| own.link.mtu).or(entry.link.mtu);
            let changes = [
                mtu.filter(|mtu| !in_bond && *mtu != member.mtu).map(|mtu| Change::SetMtu(member.index, mtu)),
                (in_bond && !joined && member.up).then_some(Change::SetUp(member.index, false)),
                (!joined).then_some(Change::SetMaster(member.index, Some(link.index))),
                (!member.up && (joined || !in_bond)).then_some(Change::SetUp(member.index, true)),
            ];
            self.out.changes.extend(changes.into_iter().flatten());
        }
    }

    /// Each free port takes the first entry that fits it. An entry with static addresses takes one port only.
    fn assign_ports(&mut self) {
        let mut free: Vec<&Link> =
            self.ports.iter().copied().filter(|link| !self.out.members.contains(&link.index)).collect();
        for Declared { field, link: settings, .. } in self.declared.iter().filter(|entry| entry.kind == Kind::Port) {
            if settings.selector.only_name() == Some("lo") {
                let fixed =
                    config::Link { dhcp4: Some(false), dhcp6: Some(false), slaac: Some(false), ..(*settings).clone() };
                self.out
                    .addressed
                    .extend(self.observed.links.iter().find(|link| link.name == "lo").map(|lo| (lo.index, fixed)));
                continue;
            }
            if !self.ports.iter().any(|link| fits(&settings.selector, link)) {
                self.out.missing.push(format!("{field}.match: {} fits no port", settings.selector));
            }
            let mut taken: Vec<&Link> = free.iter().copied().filter(|link| fits(&settings.selector, link)).collect();
            if !settings.addresses.is_empty() {
                let holds = |link: &Link| {
                    let mut own = self
                        .observed
                        .addresses
                        .iter()
                        .filter(|(a, _)| a.link == link.index && a.origin == Origin::Static);
                    own.any(|(address, _)| settings.addresses.contains(&address.net))
                };
                taken.sort_by_key(|link| (!link.carrier, !holds(link)));
                taken.truncate(1);
            }
            free.retain(|link| !taken.contains(link));
            self.out.addressed.extend(taken.iter().map(|link| (link.index, (*settings).clone())));
        }
        free.retain(|link| !link.is_reserved);
        self.out.addressed.extend(free.iter().map(|link| (link.index, config::Link::default())));
    }
}

/// A VLAN waits until its parent is up, by when that has the MTU which the VLAN inherits.
fn has_footing(shape: Shape, observed: &Observed) -> bool {
    let Shape::Vlan { parent, .. } = shape else { return true };
    observed.link(parent).is_some_and(|parent| parent.up)
}

fn fits(selector: &config::LinkSelector, link: &Link) -> bool {
    link.port.as_ref().is_some_and(|port| selector.matches(port))
}

#[cfg(test)]
pub mod tests;
