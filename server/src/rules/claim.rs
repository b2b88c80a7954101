//! Which claim a host of a pool holds, and what it may be told of that claim's end.
//!
//! A host erases its DATA for a release that names its claim, and for nothing else.

use billet_api::config::HostConfig;
use billet_api::config::host_config::Scope;
use billet_api::enrol::message::{Holding, Standing, awaited_release};
use billet_api::text;

/// What the HostConfigs of one host say.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Claims {
    /// Who has it out of its pool. It is never one that is released.
    pub assigned: Option<String>,
    pub released: Vec<String>,
}

impl Claims {
    pub fn of<'a>(configs: impl Iterator<Item = &'a HostConfig>, host: &str) -> Self {
        let own: Vec<&HostConfig> =
            configs.filter(|config| matches!(&config.scope, Scope::Host(name) if name == host)).collect();
        let released: Vec<String> = own.iter().filter_map(|config| config.released.clone()).collect();
        let assigned = own.iter().filter_map(|config| config.claim.clone()).find(|claim| !released.contains(claim));
        Self { assigned, released }
    }

    /// The claim whose data is on the host. An agent that sends no `holding` is taken to hold the claim that it was
    /// last `noted` to run under, until it has reset for that claim's release.
    pub fn held(&self, holding: Option<&Holding>, is_idle: bool, noted: Option<&str>) -> Option<String> {
        match (holding, noted) {
            (Some(holding), _) => holding.claim.as_deref().map(|claim| text::brief(claim, 250)),
            (None, Some(noted)) if is_idle && self.is_released(noted) => None,
            (None, Some(noted)) => Some(noted.into()),
            (None, None) if is_idle => None,
            (None, None) => self.assigned.clone(),
        }
    }

    pub fn is_released(&self, claim: &str) -> bool {
        self.released.iter().any(|released| released == claim)
    }

    /// An agent that sends no `holding` erases its DATA on any approval but that of its own claim. So it gets a refusal
    /// in place of one, unless its claim is released.
    pub fn spare_older_agent(&self, standing: Standing, is_idle: bool, held: Option<&str>) -> Standing {
        let cause = match (&standing, held) {
            (Standing::Approved { name, .. } | Standing::Free { name }, Some(held))
                if self.assigned.as_deref() != Some(held) && !self.is_released(held) =>
            {
                awaited_release(name, held, self.assigned.as_deref())
            }
            (Standing::Free { .. }, None) if !is_idle => {
                "it is in a pool and in use, but has no claim; to free it, which may erase its DATA, revoke it and \
                 approve it again"
                    .into()
            }
            _ => return standing,
        };
        // That agent adds its remedy for a name that is taken.
        Standing::Conflict { cause: format!("{cause}. What follows applies only if its name is taken too") }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn claims(assigned: Option<&str>, released: &[&str]) -> Claims {
        Claims { assigned: assigned.map(Into::into), released: released.iter().map(|&claim| claim.into()).collect() }
    }

    /// Whether release 0.1, holding the claim `x`, erases its DATA at the server's answer.
    fn erases(claims: &Claims, is_in_pool: bool, is_idle: bool, noted: Option<&str>) -> bool {
        let name = "a".parse().unwrap();
        let standing = match claims.assigned.clone() {
            None if is_in_pool => Standing::Free { name },
            claim => Standing::Approved { name, cluster: Box::default(), taints: Vec::new(), claim },
        };
        match claims.spare_older_agent(standing, is_idle, claims.held(None, is_idle, noted).as_deref()) {
            Standing::Approved { claim, .. } => claim.as_deref() != Some("x"),
            Standing::Free { .. } => true,
            _ => false,
        }
    }

    #[test]
    fn an_older_agent_erases_only_for_the_release_of_its_own_claim() {
        for (assigned, released, is_in_pool, is_idle, noted, expected) in [
            (Some("x"), &[][..], true, false, None, false),
            (Some("x"), &[], true, false, Some("x"), false),
            (None, &[], true, false, Some("x"), false),
            (None, &[], false, false, Some("x"), false),
            (Some("y"), &[], true, false, Some("x"), false),
            (None, &["w"], true, false, Some("x"), false),
            // It was revoked, and is approved again.
            (None, &[], true, true, Some("x"), false),
            // etcd is from before the claim.
            (None, &[], true, false, None, false),
            (None, &["w"], true, false, None, false),
            (None, &["x"], true, false, Some("x"), true),
            (Some("y"), &["x"], true, false, Some("x"), true),
        ] {
            let claims = claims(assigned, released);
            assert_eq!(erases(&claims, is_in_pool, is_idle, noted), expected, "{claims:?} {is_idle} {noted:?}");
        }
    }

    #[test]
    fn an_older_agent_holds_its_claim_until_it_has_reset() {
        assert_eq!(claims(Some("x"), &[]).held(None, true, None), None);
        assert_eq!(claims(Some("x"), &[]).held(None, false, None).as_deref(), Some("x"));
        assert_eq!(claims(None, &["x"]).held(None, false, Some("x")).as_deref(), Some("x"));
        assert_eq!(claims(None, &["x"]).held(None, true, Some("x")), None);
    }

    #[test]
    fn a_release_ends_its_claim_on_its_own_host_only() {
        let specs = [
            json!({ "host": "a", "claim": "x" }),
            json!({ "host": "a", "released": "x" }),
            json!({ "host": "b", "claim": "x" }),
        ];
        let configs = specs.map(|spec| HostConfig::from_spec("f", "n", &spec).unwrap());
        assert_eq!(Claims::of(configs.iter(), "a"), claims(None, &["x"]));
        assert_eq!(Claims::of(configs.iter(), "b"), claims(Some("x"), &[]));
    }
}
