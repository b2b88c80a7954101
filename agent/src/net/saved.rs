//! Leases as they are kept on STATE.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use billet_sys::boot_id;
use serde::{Deserialize, Serialize};

use super::{dhcp, dhcp6};
use crate::model::state::Stored;

/// By MAC address. A VLAN or a bridge shares that with other links, so its name follows after a dot.
#[derive(Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Leases {
    pub leases: BTreeMap<String, Saved<dhcp::Lease>>,
    #[serde(default)]
    pub leases6: BTreeMap<String, Saved<dhcp6::Lease>>,
}

impl Stored for Leases {
    const FILE: &str = "leases.json";
}

/// Within a boot its age goes by uptime, which no one steps. Across boots only the wall clock can tell.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Saved<L> {
    pub lease: L,
    granted: u64,
    boot_id: String,
    granted_uptime: u64,
}

impl<L> Saved<L> {
    pub fn new(lease: L, now: Duration, age: Duration) -> Self {
        let granted = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(age).as_secs();
        Self { lease, granted, boot_id: boot_id(), granted_uptime: now.saturating_sub(age).as_secs() }
    }

    pub fn is_from_this_boot(&self) -> bool {
        self.boot_id == boot_id()
    }

    pub fn age(&self, now: Duration) -> Duration {
        match self.is_from_this_boot() {
            true => now.saturating_sub(Duration::from_secs(self.granted_uptime)),
            false => UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(Duration::from_secs(self.granted)),
        }
    }
}
