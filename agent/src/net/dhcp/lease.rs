//! A lease: as granted, and as held.

use std::net::Ipv4Addr;
use std::time::Duration;

use billet_api::name::DnsName;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lease {
    pub address: Ipv4Net,
    pub server: Ipv4Addr,
    pub routes: Vec<LeaseRoute>,
    pub dns: Vec<Ipv4Addr>,
    pub search: Vec<DnsName>,
    pub time_servers: Vec<Ipv4Addr>,
    pub host_name: Option<String>,
    pub mtu: Option<u16>,
    /// The lease time, T1 and T2.
    pub seconds: u32,
    pub renew_seconds: u32,
    pub rebind_seconds: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseRoute {
    pub to: Ipv4Net,
    /// `None` for a range that is on the link itself.
    pub via: Option<Ipv4Addr>,
}

/// A lease with its times as uptimes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Held {
    pub lease: Lease,
    pub renews: Duration,
    pub rebinds: Duration,
    pub expires: Duration,
}

impl Held {
    /// For a lease that was granted `age` before `now`.
    pub fn new(lease: Lease, now: Duration, age: Duration) -> Self {
        let after = |seconds: u32| (now + Duration::from_secs(seconds.into())).saturating_sub(age);
        Self {
            renews: after(lease.renew_seconds),
            rebinds: after(lease.rebind_seconds),
            expires: after(lease.seconds),
            lease,
        }
    }

    pub fn age(&self, now: Duration) -> Duration {
        (now + Duration::from_secs(self.lease.seconds.into())).saturating_sub(self.expires)
    }
}

#[cfg(test)]
impl Lease {
    pub fn example() -> Self {
        Self {
            address: "192.0.2.5/24".parse().unwrap(),
            server: [192, 0, 2, 1].into(),
            routes: Vec::new(),
            dns: Vec::new(),
            search: Vec::new(),
            time_servers: Vec::new(),
            host_name: None,
            mtu: None,
            seconds: 3600,
            renew_seconds: 1800,
            rebind_seconds: 3150,
        }
    }
}
