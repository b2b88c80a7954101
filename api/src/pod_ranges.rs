//! Which pod ranges a host may have, and the next free ones in a pool.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use crate::input::InputError;
use crate::node_ip::{self, Family};
use crate::text;

pub const POOL_KIND: &str = "PodPool";

/// A range that is dealt out in equal parts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pool {
    cidr: IpNet,
    prefix_length: u8,
    instance_group: Option<String>,
}

/// The ranges that are spoken for.
#[derive(Debug, Clone, Default)]
pub struct Space {
    /// Empty if they are not known.
    services: Vec<IpNet>,
    /// With the name of the Host or Node that has each.
    claims: BTreeSet<(IpNet, String)>,
}

pub fn overlap(a: &IpNet, b: &IpNet) -> bool {
    a.contains(b) || b.contains(a)
}

fn family(range: &IpNet) -> Family {
    Family::of(range.addr())
}

fn check_range(range: &IpNet) -> Result<(), String> {
    if *range != range.trunc() {
        Err(format!("{range} has host bits set: {}?", range.trunc()))
    } else if range.prefix_len() + 2 > range.max_prefix_len() {
        Err(format!("{range} has no room for a gateway and a pod"))
    } else if range.prefix_len() < 8 || !node_ip::is_routable(range.addr()) {
        Err(format!("{range} is not a range of addresses that pods can have"))
    } else {
        Ok(())
    }
}

/// What can be told of one host's ranges by themselves.
pub fn check_shape(ranges: &[IpNet]) -> Result<(), String> {
    for (index, range) in ranges.iter().enumerate() {
        check_range(range)?;
        if let Some(other) = ranges[..index].iter().find(|other| family(other) == family(range)) {
            return Err(format!("{other} and {range} are both {}; a host has one range of a family", family(range)));
        }
    }
    Ok(())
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
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields, rename_all = "camelCase")]
        struct Spec {
            cidr: IpNet,
            prefix_length: Option<u8>,
            instance_group: Option<String>,
        }

        let Spec { cidr, prefix_length, instance_group } = crate::input::spec(file, spec)?;
        Self::new(cidr, prefix_length, instance_group).map_err(|cause| InputError::new(file, "spec", cause))
    }

    /// The lowest part that overlaps nothing in `taken`, which is in order.
    fn first_free<'a>(&self, taken: impl Iterator<Item = &'a IpNet>) -> Option<IpNet> {
        let number = |ip: IpAddr| match ip {
            IpAddr::V4(ip) => u128::from(ip.to_bits()),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        let size = 1_u128 << (self.cidr.max_prefix_len() - self.prefix_length);
        let mut start = number(self.cidr.network());
        for range in taken.filter(|range| overlap(range, &self.cidr)) {
            if number(range.network()) <= start + (size - 1) && number(range.broadcast()) >= start {
                start = number(range.broadcast()).checked_add(1)?.checked_next_multiple_of(size)?;
            }
        }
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

impl Space {
    pub fn new(services: Vec<IpNet>) -> Self {
        Self { services, claims: BTreeSet::new() }
    }

    pub fn claim(&mut self, name: &str, ranges: &[IpNet]) {
        self.claims.extend(ranges.iter().map(|range| (range.trunc(), name.into())));
    }

    pub fn release(&mut self, name: &str) {
        self.claims.retain(|(_, owner)| owner != name);
    }

    /// Why the host of this name cannot have these ranges, if it cannot.
    pub fn check(&self, name: &str, ranges: &[IpNet]) -> Result<(), String> {
        let claims = self.claims.iter().map(|(range, owner)| (owner.as_str(), range));
        check(name, ranges, &self.services, claims)
    }

    /// A range of each family that has a pool, the cluster's first family first. A group's own pools replace the others.
    pub fn allocate(&self, name: &str, group: Option<&str>, pools: &[Pool]) -> Result<Vec<IpNet>, String> {
        let meant_for = |group: Option<&str>| -> Vec<&Pool> {
            pools.iter().filter(|pool| pool.instance_group.as_deref() == group).collect()
        };
        let pools = Some(meant_for(group)).filter(|own| !own.is_empty()).unwrap_or_else(|| meant_for(None));
        let others = self.claims.iter().filter(|(_, owner)| owner != name).map(|(range, _)| range);
        let mut taken: Vec<&IpNet> = others.chain(&self.services).collect();
        taken.sort();
        let mut ranges = Vec::new();
        for wanted in [Family::V4, Family::V6] {
            let own = pools.iter().filter(|pool| family(&pool.cidr) == wanted);
            match own.clone().find_map(|pool| pool.first_free(taken.iter().copied())) {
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
