//! Which pod ranges a host may have, and the next free ones in a pool.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use crate::input::InputError;
use crate::ip::{Family, check_range, check_shape, family, overlap};
use crate::text;

pub const POOL_KIND: &str = "PodPool";

/// A range that is dealt out in equal parts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pool {
    cidr: IpNet,
    prefix_length: u8,
    instance_group: Option<String>,
}

/// A range from which `billet host approve` gives each host a part for its pods.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct PoolSpec {
    #[cfg_attr(feature = "schema", schemars(with = "String", extend("format" = "cidr")))]
    cidr: IpNet,
    /// The length of each part.
    #[cfg_attr(feature = "schema", schemars(range(min = 8, max = 126)))]
    prefix_length: Option<u8>,
    /// Only for the hosts of this group.
    #[cfg_attr(feature = "schema", schemars(length(min = 1, max = 253)))]
    instance_group: Option<String>,
}

/// Ranges, with the name of the Host or Node that has each.
#[derive(Debug, Clone, Default)]
pub struct Claims {
    all: BTreeSet<(IpNet, String)>,
    /// The prefix lengths that have occurred among them.
    lengths: BTreeSet<u8>,
}

/// The ranges that are spoken for.
#[derive(Debug, Clone, Default)]
pub struct Space {
    /// Empty if they are not known.
    services: Vec<IpNet>,
    claims: Claims,
    owners: BTreeSet<String>,
    /// For a pool's range and length, the address below which no part is free. A long list would otherwise search
    /// the pool from its start for each host.
    searched: BTreeMap<(IpNet, u8), u128>,
}

fn number(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => u128::from(ip.to_bits()),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

/// Refuses a change to ranges that are set.
pub fn check_unchanged(name: &str, set: &[IpNet], wanted: &[IpNet]) -> Result<(), String> {
    if set.is_empty() || (set.len() == wanted.len() && set.iter().all(|range| wanted.contains(range))) {
        return Ok(());
    }
    Err(format!("the pod ranges of {name} are set to {}, and cannot change to {}", text::list(set), text::list(wanted)))
}

impl Pool {
    fn new(cidr: IpNet, prefix_length: Option<u8>, instance_group: Option<String>) -> Result<Self, String> {
        check_range(&cidr)?;
        let usual = match cidr {
            IpNet::V4(_) => 24,
            IpNet::V6(_) if cidr.prefix_len() < 64 => 64,
            IpNet::V6(_) => 96,
        };
        let (prefix_length, allowed) = (prefix_length.unwrap_or(usual), cidr.prefix_len()..=cidr.max_prefix_len() - 2);
        if !allowed.contains(&prefix_length) {
            let (shortest, longest) = allowed.into_inner();
            return Err(format!("{cidr} has no parts of /{prefix_length}; give a length from {shortest} to {longest}"));
        }
        Ok(Self { cidr, prefix_length, instance_group })
    }

    /// Reads the `spec` of a PodPool. `file` names it in errors.
    pub fn from_spec(file: &str, spec: &Value) -> Result<Self, InputError> {
        let PoolSpec { cidr, prefix_length, instance_group } = crate::input::spec(file, spec)?;
        Self::new(cidr, prefix_length, instance_group).map_err(|cause| InputError::new(file, "spec", cause))
    }

    /// The first part that starts at or after an address.
    fn part_from(&self, address: u128) -> Option<IpNet> {
        let start = address.checked_next_multiple_of(1 << (self.cidr.max_prefix_len() - self.prefix_length))?;
        let ip: IpAddr = match self.cidr {
            IpNet::V4(_) => Ipv4Addr::from_bits(start.try_into().ok()?).into(),
            IpNet::V6(_) => Ipv6Addr::from_bits(start).into(),
        };
        IpNet::new(ip, self.prefix_length).ok().filter(|range| self.cidr.contains(range))
    }
}

impl FromStr for Pool {
    type Err = String;

    /// `CIDR[=LENGTH]`
    fn from_str(text: &str) -> Result<Self, String> {
        let expected = || format!("{text:?} is not a pool such as 10.244.0.0/16 or fd00:10:244::/64=96");
        let (cidr, length) = text.split_once('=').map_or((text, None), |(cidr, length)| (cidr, Some(length)));
        let length = length.map(|length| length.trim_start_matches('/').parse()).transpose().map_err(|_| expected())?;
        Self::new(cidr.parse().map_err(|_| expected())?, length, None)
    }
}

/// A group's own pools replace the others. Where there are pools, a host that none serves could run no pod.
fn pools_for<'a>(name: &str, group: Option<&str>, pools: &'a [Pool]) -> Result<Vec<&'a Pool>, String> {
    for wanted in [group, None] {
        let serving: Vec<&Pool> = pools.iter().filter(|pool| pool.instance_group.as_deref() == wanted).collect();
        if !serving.is_empty() || pools.is_empty() {
            return Ok(serving);
        }
    }
    let whom = match group {
        Some(group) => format!("the instance group {group}"),
        None => "hosts without an instance group".into(),
    };
    let served: BTreeSet<&str> = pools.iter().filter_map(|pool| pool.instance_group.as_deref()).collect();
    Err(format!(
        "no {POOL_KIND} serves {whom}, so {name} would get no pod range; there are pools for {}. Name one of those \
         groups, or add a pool; or give `billet host approve` --pod-cidr or --no-pod-cidr",
        text::list(served)
    ))
}

impl Claims {
    pub fn change(&mut self, name: &str, old: &[IpNet], new: &[IpNet]) {
        for range in old {
            self.all.remove(&(range.trunc(), name.into()));
        }
        for range in new {
            self.all.insert((range.trunc(), name.into()));
            self.lengths.insert(range.prefix_len());
        }
    }

    /// Those that overlap a range: those around it, and then those that start inside it.
    pub fn overlapping(&self, range: IpNet) -> impl Iterator<Item = (&str, &IpNet)> + Clone {
        let range = range.trunc();
        let from = move |first: IpNet| self.all.range((first, String::new())..);
        let wider =
            self.lengths.range(..range.prefix_len()).filter_map(move |length| IpNet::new(range.addr(), *length).ok());
        let around =
            wider.flat_map(move |wide| from(wide.trunc()).take_while(move |(other, _)| *other == wide.trunc()));
        let inside = from(range).take_while(move |(other, _)| range.contains(&other.addr()));
        around.chain(inside).map(|(other, owner)| (owner.as_str(), other))
    }
}

impl Space {
    pub fn new(services: Vec<IpNet>) -> Self {
        Self { services, ..Self::default() }
    }

    pub fn claim(&mut self, name: &str, ranges: &[IpNet]) {
        self.claims.change(name, &[], ranges);
        self.owners.extend(ranges.first().map(|_| name.into()));
    }

    pub fn release(&mut self, name: &str) {
        self.claims.all.retain(|(_, owner)| owner != name);
        self.owners.remove(name);
        self.searched.clear();
    }

    /// Why the host of this name cannot have these ranges, if it cannot.
    pub fn check(&self, name: &str, ranges: &[IpNet]) -> Result<(), String> {
        check(name, ranges, &self.services, ranges.iter().flat_map(|range| self.claims.overlapping(*range)))
    }

    /// The lowest part of a pool that overlaps no service range, and no claim but those of `name`.
    fn first_free(&mut self, name: &str, pool: &Pool) -> Option<IpNet> {
        let id = (pool.cidr, pool.prefix_length);
        let mut start = number(pool.cidr.network());
        // A name may have a part again that it has claimed itself, and which the searches for others have passed.
        if !self.owners.contains(name) {
            start = self.searched.get(&id).copied().unwrap_or(start);
        }
        loop {
            let part = pool.part_from(start)?;
            let others = self.claims.overlapping(part).filter(|(owner, _)| *owner != name).map(|(_, range)| range);
            let services = self.services.iter().filter(|service| overlap(service, &part));
            let Some(taken) = services.chain(others).next() else { return Some(part) };
            start = number(taken.broadcast()).checked_add(1)?;
            self.searched.insert(id, start);
        }
    }

    /// A range of each family that has a pool, the cluster's first family first.
    pub fn allocate(&mut self, name: &str, group: Option<&str>, pools: &[Pool]) -> Result<Vec<IpNet>, String> {
        let pools = pools_for(name, group, pools)?;
        let mut ranges = Vec::new();
        for wanted in [Family::V4, Family::V6] {
            let own = pools.iter().filter(|pool| family(&pool.cidr) == wanted);
            match own.clone().find_map(|pool| self.first_free(name, pool)) {
                Some(range) => ranges.push(range),
                None if own.clone().next().is_none() => {}
                None => return Err(format!("no pod range is left for {name} in {}", text::list(own.map(|p| p.cidr)))),
            }
        }
        ranges.sort_by_key(|range| self.services.first().is_some_and(|first| family(first) != family(range)));
        self.check(name, &ranges).map(|()| ranges)
    }
}

/// [`Space::check`], for claims that are kept elsewhere.
pub fn check<'a>(
    name: &str,
    ranges: &[IpNet],
    services: &[IpNet],
    claims: impl Iterator<Item = (&'a str, &'a IpNet)> + Clone,
) -> Result<(), String> {
    check_shape(ranges).map_err(|cause| format!("the pod ranges of {name}: {cause}"))?;
    for range in ranges {
        let rival = claims.clone().find(|(owner, other)| overlap(range, other) && *owner != name);
        let fault = if !services.is_empty() && services.iter().all(|service| family(service) != family(range)) {
            format!("is {}, a family that the cluster does not use", family(range))
        } else if let Some(service) = services.iter().find(|service| overlap(range, service)) {
            format!("overlaps the service range {service}")
        } else if let Some((owner, other)) = rival {
            format!("overlaps {other} of {owner}")
        } else {
            continue;
        };
        return Err(format!("the pod range {range} of {name} {fault}"));
    }
    Ok(())
}
