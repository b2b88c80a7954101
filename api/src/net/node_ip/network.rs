//! A machine's addresses and routes, as far as the choice of node IPs needs them.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::ip::{Family, Role};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Network {
    pub addresses: Vec<Address>,
    /// Routes of the main table on links that have carrier.
    pub routes: Vec<Route>,
    /// What is being asked for and has not come. Only a live host knows.
    pub awaited: Vec<Awaited>,
}

/// Who put an address there. Within a link, the earlier kinds are preferred.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Static,
    Dhcp,
    Slaac,
    /// Not known, but it has the looks of a floating address.
    Spare,
    /// Other software, such as a load balancer with a floating address.
    Foreign,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    pub net: IpNet,
    pub link: String,
    pub role: Role,
    pub carrier: bool,
    pub origin: Origin,
    /// Duplicate detection has not finished, or has failed.
    pub tentative: bool,
    pub deprecated: bool,
    pub temporary: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Route {
    pub to: IpNet,
    pub link: String,
    pub metric: u32,
    pub via: Option<IpAddr>,
    /// The source address that the route prefers.
    pub source: Option<IpAddr>,
}

/// An address that a link should get.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Awaited {
    pub link: String,
    pub family: Family,
    pub origin: Origin,
    pub carrier: bool,
}

impl Address {
    pub fn ip(&self) -> IpAddr {
        self.net.addr()
    }

    /// Why this address is unfit whatever the config says, short of naming it.
    pub(super) fn objection(&self) -> Option<String> {
        let objections = [
            (
                self.role == Role::Overlay,
                "belongs to an overlay, tunnel or container link, and is not named in node.ips",
            ),
            (self.role == Role::Bmc, "is on the link to this machine's BMC, which no other machine reaches"),
            (self.origin == Origin::Foreign, "was added by other software"),
            (self.tentative, "has not passed duplicate detection"),
            (self.deprecated, "is deprecated"),
            (self.temporary, "is temporary"),
        ];
        objections.into_iter().find(|(applies, _)| *applies).map(|(_, why)| why.into())
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on {}", self.ip(), self.link)
    }
}
