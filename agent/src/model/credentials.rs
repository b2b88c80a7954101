//! What a host holds once it is enrolled, by either back end, and how one holding follows another.

use std::net::IpAddr;

use billet_api::config::{Certificates, Cluster, Endpoint};
use billet_api::control_plane::{API_PORT, endpoint};
use billet_api::identity::PublicKey;
use billet_api::marks::Taint;
use billet_api::message::{ClusterInfo, Credential};
use billet_api::name::HostName;
use serde::{Deserialize, Serialize};

/// kubelet may go on using a client certificate for this long after its file has changed, in seconds.
const RELOAD: u64 = 300;
/// More than any cluster goes through.
const MAX_WITHDRAWN: usize = 32;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Enrolment {
    pub name: HostName,
    /// Latched: no config can make the host trust another server. Only one of these keys can name successors.
    pub server_keys: Vec<PublicKey>,
    /// Used if the config stops naming any.
    pub servers: Vec<Endpoint>,
    pub cluster: ClusterInfo,
    pub client: Credential,
    pub serving: Option<Credential>,
    #[serde(flatten)]
    pub more: More,
}

/// What a file may lack.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct More {
    pub taints: Vec<Taint>,
    /// Whether the certificates are from kops-controller. Its serving certificate names no address.
    pub from_kops: bool,
    /// kube-proxy's certificate, which kOps gives in place of a token.
    pub proxy: Option<Credential>,
    /// Authorities that the server once gave and no longer does. They are dropped from the site config's too.
    pub withdrawn: Option<Certificates>,
    /// Counts the times that the programs could not be left to pick up new credentials by themselves.
    pub restarts: u32,
    /// The host was revoked or given back to its pool, and runs no kubelet until it is approved again.
    pub revoked: bool,
    /// Its address in a control plane, if it is in one. It then signs its certificates itself.
    pub control_plane: Option<IpAddr>,
    /// Whose pods and volumes are on DATA, if the host is from a pool.
    pub claim: Option<String>,
}

impl Enrolment {
    /// The serving certificate, if it suits a node with these addresses.
    pub fn serving_for(&self, ips: &[IpAddr]) -> Option<&Credential> {
        self.serving.as_ref().filter(|serving| self.more.from_kops || serving.ips == ips)
    }

    /// Carries over what must outlast a renewal.
    pub fn after(mut self, old: Option<&Self>, now: u64) -> Self {
        let Some(old) = old else { return self };
        let is_usable =
            (old.client.issued.not_before..old.client.issued.not_after.saturating_sub(RELOAD)).contains(&now);
        self.more.restarts = old.more.restarts.wrapping_add((self.client != old.client && !is_usable).into());
        let earlier = [old.cluster.ca.as_ref(), old.cluster.client_ca.as_ref(), old.more.withdrawn.as_ref()];
        let withdrawn = Certificates::join(&earlier, &[self.cluster.ca.as_ref(), self.cluster.client_ca.as_ref()]);
        let newest = withdrawn.iter().flat_map(Certificates::der).take(MAX_WITHDRAWN).map(|der| der.to_vec());
        self.more.withdrawn = Certificates::from_der(newest.collect());
        self
    }

    /// Sets what the operator left unset. The cluster's authorities count beside those in the config, so that they
    /// can be rotated under a config that never changes.
    pub fn fill(&self, cluster: &mut Cluster) {
        let follow = |own: &Option<Certificates>, given: &Option<Certificates>| {
            Certificates::join(&[own.as_ref(), given.as_ref()], &[self.more.withdrawn.as_ref()])
        };
        cluster.ca = follow(&cluster.ca, &self.cluster.ca);
        cluster.client_ca = follow(&cluster.client_ca, &self.cluster.client_ca);
        self.cluster.fill(cluster);
        self.put_own_first(&mut cluster.api_servers, API_PORT);
    }

    /// A control-plane host goes to its own servers before any other's, even if its config does not list them.
    pub fn put_own_first(&self, servers: &mut Vec<Endpoint>, port: u16) {
        if let Some(own) = self.more.control_plane.map(|address| endpoint(address, port)) {
            servers.retain(|server| *server != own);
            servers.insert(0, own);
        }
    }
}

#[cfg(test)]
pub mod tests {
    use billet_api::message::Issued;

    use super::*;

    /// Valid from `from` for 6000 s.
    pub fn enrolment(from: u64, authorities: &[u8]) -> Enrolment {
        let issued = Issued {
            certificate: String::new(),
            not_before: from,
            not_after: from + 6000,
            renew_at: None,
            token: None,
        };
        Enrolment {
            name: "a".parse().unwrap(),
            server_keys: Vec::new(),
            servers: Vec::new(),
            cluster: ClusterInfo { ca: bundle(authorities), ..ClusterInfo::default() },
            client: Credential { issued, key: String::new(), ips: Vec::new() },
            serving: None,
            more: More::default(),
        }
    }

    fn bundle(numbers: &[u8]) -> Option<Certificates> {
        Certificates::from_der(numbers.iter().map(|n| [&[0x30, 0x82, 1, 0][..], &[*n; 256]].concat()).collect())
    }

    #[test]
    fn a_credential_is_replaced_when_due_early_or_for_other_addresses() {
        let mut credential = enrolment(1000, &[]).client;
        for (renew_at, now, current) in [
            (None, 999, false),
            (None, 3999, true),
            (None, 4000, false),
            (Some(2000), 1999, true),
            (Some(2000), 2000, false),
        ] {
            credential.issued.renew_at = renew_at;
            assert_eq!(credential.is_current(&[], now), current, "{now}");
        }
        assert!(!credential.is_current(&["192.0.2.5".parse().unwrap()], 1000));
    }

    #[test]
    fn programs_restart_only_if_the_old_certificate_could_fail_them() {
        let old = enrolment(1000, &[]);
        for (now, restarts) in [(500, 1), (2000, 0), (6800, 1), (9000, 1)] {
            assert_eq!(enrolment(now, &[]).after(Some(&old), now).more.restarts, restarts, "{now}");
        }
        assert_eq!(old.clone().after(Some(&old), 9000).more.restarts, 0);
    }

    #[test]
    fn a_rotated_authority_leaves_a_config_that_still_names_it() {
        let mut held = None;
        for (given, trusted) in
            [(&[1][..], &[1, 9][..]), (&[1, 2], &[1, 9, 2]), (&[2], &[9, 2]), (&[3], &[9, 3]), (&[1], &[1, 9])]
        {
            let next = enrolment(0, given).after(held.as_ref(), 0);
            let mut cluster = Cluster { ca: bundle(&[1, 9]), ..Cluster::default() };
            next.fill(&mut cluster);
            assert!(cluster.ca.is_some() && cluster.ca == bundle(trusted), "{given:?}");
            held = Some(next);
        }
    }
}
