//! What the kernel should have, and the changes that get it there.

use std::time::Duration;

use billet_api::config;
use billet_api::node_ip::Origin;

use super::dhcp::Held;
use super::model::{Address, Change, FOREVER, Link, Observed, Route};

/// Default metrics. The link's index is added, so that equal routes on two links can both exist.
const STATIC_METRIC: u32 = 512;
pub const LEARNT_METRIC: u32 = 1024;
/// By how many seconds the kernel's count of a lifetime may differ from ours.
const LIFETIME_SLACK: u32 = 5;

#[derive(Debug, Default)]
pub struct Wanted {
    /// Links to bring up, each with its MTU if that is set.
    links: Vec<(u32, Option<u32>)>,
    addresses: Vec<Address>,
    routes: Vec<Route>,
}

fn fits(entry: &config::Link, link: &Link) -> bool {
    link.is_port && entry.selector.matches(&link.name, link.mac, &link.driver)
}

/// The first entry that fits a port, or the defaults.
pub fn settings(config: &config::Network, link: &Link) -> config::Link {
    config.links.iter().find(|entry| fits(entry, link)).cloned().unwrap_or_default()
}

/// The places in the config of entries that fit no port.
pub fn unmatched(config: &config::Network, observed: &Observed) -> impl Iterator<Item = usize> {
    let unused = |(_, entry): &(usize, &config::Link)| !observed.links.iter().any(|link| fits(entry, link));
    config.links.iter().enumerate().filter(unused).map(|(index, _)| index)
}

pub fn wanted<'a>(ports: impl Iterator<Item = (u32, &'a config::Link, Option<&'a Held>)>, now: Duration) -> Wanted {
    let mut wanted = Wanted::default();
    for (link, settings, held) in ports {
        wanted.links.push((link, settings.mtu.or(held.and_then(|held| held.lease.mtu).map(u32::from))));
        let fixed =
            settings.addresses.iter().map(|net| Address { link, net: *net, origin: Origin::Static, lifetime: FOREVER });
        wanted.addresses.extend(fixed);
        wanted.routes.extend(settings.routes.iter().map(|route| {
            // IPv6 would silently turn a metric of 0 into 1024.
            let metric = route.metric.unwrap_or(STATIC_METRIC + link).max(route.to.addr().is_ipv6().into());
            Route { link, to: route.to, via: route.via, metric, ours: true }
        }));
        let Some(held) = held else { continue };
        if settings.addresses.iter().all(|net| net.addr() != held.lease.address.addr()) {
            // The kernel drops the address when the lease ends, even if the agent is not there to do so.
            let lifetime = held.expires.saturating_sub(now).as_secs().try_into().unwrap_or(FOREVER).max(1);
            wanted.addresses.push(Address { link, net: held.lease.address.into(), origin: Origin::Dhcp, lifetime });
        }
        wanted.routes.extend(held.lease.routes.iter().map(|route| Route {
            link,
            to: route.to.into(),
            via: route.via.map(Into::into),
            metric: LEARNT_METRIC + link,
            ours: true,
        }));
    }
    wanted
}

/// Touches only what is wanted and missing, or the agent's own and no longer wanted.
pub fn changes(wanted: &Wanted, observed: &Observed) -> Vec<Change> {
    let same = |a: &Address, b: &Address| (a.link, a.net) == (b.link, b.net);
    let present = || observed.addresses.iter().map(|(address, _)| address);
    let mut changes = Vec::new();

    let stale_routes = observed.routes.iter().filter(|route| route.ours && !wanted.routes.contains(route));
    changes.extend(stale_routes.copied().map(Change::RemoveRoute));
    let is_stale = |a: &&Address| {
        matches!(a.origin, Origin::Static | Origin::Dhcp) && !wanted.addresses.iter().any(|b| same(a, b))
    };
    changes.extend(present().filter(is_stale).copied().map(Change::RemoveAddress));

    for (link, mtu) in wanted.links.iter().filter_map(|(index, mtu)| Some((observed.link(*index)?, mtu))) {
        changes.extend(mtu.filter(|mtu| *mtu != link.mtu).map(|mtu| Change::SetMtu(link.index, mtu)));
        changes.extend((!link.up).then_some(Change::Raise(link.index)));
    }
    let in_place = |a: &Address| present().any(|b| same(a, b) && a.lifetime.abs_diff(b.lifetime) <= LIFETIME_SLACK);
    changes.extend(wanted.addresses.iter().filter(|address| !in_place(address)).copied().map(Change::PutAddress));
    changes
        .extend(wanted.routes.iter().filter(|route| !observed.routes.contains(route)).copied().map(Change::AddRoute));
    changes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::dhcp::{Lease, LeaseRoute};
    use super::super::model::AddressFlags;
    use super::*;

    /// What the kernel does with a change.
    fn apply(observed: &mut Observed, change: Change) {
        let without = |observed: &mut Observed, gone: Address| {
            observed.addresses.retain(|(a, _)| (a.link, a.net) != (gone.link, gone.net))
        };
        match change {
            Change::Raise(_) => observed.links[0].up = true,
            Change::SetMtu(_, mtu) => observed.links[0].mtu = mtu,
            Change::PutAddress(address) => {
                without(observed, address);
                observed.addresses.push((address, AddressFlags::default()));
            }
            Change::RemoveAddress(address) => without(observed, address),
            Change::AddRoute(route) => observed.routes.push(route),
            Change::RemoveRoute(route) => observed.routes.retain(|other| *other != route),
        }
    }

    fn port() -> Observed {
        Observed { links: vec![Link { index: 2, mtu: 1500, is_port: true, ..Link::default() }], ..Observed::default() }
    }

    fn held(host: u8, obtained: u64) -> Held {
        let routes = vec![LeaseRoute { to: "0.0.0.0/0".parse().unwrap(), via: Some([192, 0, 2, 1].into()) }];
        let lease = Lease {
            address: format!("192.0.2.{host}/24").parse().unwrap(),
            routes,
            mtu: Some(9000),
            ..Lease::example()
        };
        Held::new(lease, Duration::from_secs(obtained), Duration::ZERO)
    }

    fn step(observed: &mut Observed, held: Option<&Held>, now: u64) -> Vec<Change> {
        let changes =
            changes(&wanted([(2, &config::Link::default(), held)].into_iter(), Duration::from_secs(now)), observed);
        changes.iter().for_each(|change| apply(observed, *change));
        changes
    }

    #[test]
    fn a_renewal_only_extends_the_lifetime() {
        let mut observed = port();
        assert_eq!(step(&mut observed, Some(&held(5, 0)), 0).len(), 4);
        observed.addresses[0].0.lifetime -= 1800;
        assert_eq!(step(&mut observed, Some(&held(5, 0)), 1800), []);
        let renewal = step(&mut observed, Some(&held(5, 1800)), 1800);
        assert!(matches!(renewal[..], [Change::PutAddress(Address { lifetime: 3600, .. })]), "{renewal:?}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn one_pass_converges_and_spares_what_others_made(leases in prop::collection::vec(prop::option::of(2..6_u8), 1..8)) {
            let mut observed = port();
            let foreign = ["192.0.2.100/32", "2001:db8::5/64"].into_iter().zip([Origin::Foreign, Origin::Slaac]);
            let foreign: Vec<_> = foreign
                .map(|(net, origin)| (Address { link: 2, net: net.parse().unwrap(), origin, lifetime: 9 }, AddressFlags::default()))
                .collect();
            let route = Route { link: 2, to: "10.0.0.0/8".parse().unwrap(), via: None, metric: 0, ours: false };
            (observed.addresses, observed.routes) = (foreign.clone(), vec![route]);
            for lease in leases.into_iter().map(|host| host.map(|host| held(host, 0))) {
                step(&mut observed, lease.as_ref(), 0);
                prop_assert_eq!(step(&mut observed, lease.as_ref(), 0), []);
                prop_assert_eq!((&observed.addresses[..2], observed.routes[0]), (&foreign[..], route));
                prop_assert_eq!(observed.addresses.len(), 2 + usize::from(lease.is_some()));
            }
        }
    }
}
