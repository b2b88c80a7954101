//! The kinds of object that Billet defines, and what it reads out of them.

pub mod capi;
pub(crate) mod definitions;
pub mod fleet;
pub mod objects;
pub mod rollout;
mod schema;
pub mod ticket;
mod window;

use billet_api::config::host_config;
use billet_api::net::pod_ranges::POOL_KIND;
use billet_api::trust::policy;

/// The kinds of `billet.dev` that people write.
pub const DECLARED_KINDS: [&str; 4] = [host_config::KIND, fleet::KIND, POOL_KIND, policy::KIND];
/// The others, which Billet's programs write.
pub const GENERATED_KINDS: [&str; 5] = ["HostReport", "Rollout", "HostQuery", "HostProbe", "HostAction"];

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_lists_of_kinds_are_those_of_the_definitions() {
        let all = definitions::all();
        let defined: BTreeSet<_> = all.iter().map(|crd| crd["spec"]["names"]["kind"].as_str().unwrap()).collect();
        assert_eq!(defined, DECLARED_KINDS.into_iter().chain(GENERATED_KINDS).collect());
    }
}
