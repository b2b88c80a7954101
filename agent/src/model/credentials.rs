//! What a host holds once it is enrolled, by either back end, and how one holding follows another.

use std::net::IpAddr;

use billet_api::config::{Certificates, Cluster, ENROL_PORT, Endpoint, Enrol};
use billet_api::enrol::control_plane::{API_PORT, endpoint};
use billet_api::enrol::message::{ClusterInfo, Credential};
use billet_api::identity::PublicKey;
use billet_api::labels::Taint;
use billet_api::name::HostName;
use serde::{Deserialize, Serialize};

use crate::model::state::Stored;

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
    #[serde(default)]
    pub taints: Vec<Taint>,
    /// Whether the certificates are from kops-controller. Its serving certificate names no address.
    #[serde(default)]
    pub from_kops: bool,
    /// kube-proxy's certificate, which kOps gives in place of a token.
    #[serde(default)]
    pub proxy: Option<Credential>,
    /// Authorities that the server once gave and no longer does. They are dropped from the site config's too.
    #[serde(default)]
    pub withdrawn: Option<Certificates>,
    /// Counts the times that the programs could not be left to pick up new credentials by themselves.
    #[serde(default)]
    pub restarts: u32,
    /// The host was revoked or given back to its pool, and runs no kubelet until it is approved again.
    #[serde(default)]
    pub revoked: bool,
    /// Its address in a control plane, if it is in one. It then signs its certificates itself.
    #[serde(default)]
    pub control_plane: Option<IpAddr>,
    /// Whose pods and volumes are on DATA, if the host is from a pool.
    #[serde(default)]
    pub claim: Option<String>,
}

impl Stored for Enrolment {
    const FILE: &str = "enrolment.json";
}

/// Whom to call and whom to believe. Once keys are latched, they count whatever the config says.
pub fn trusted(config: &Enrol, enrolment: Option<&Enrolment>) -> Enrol {
    let mut trust = config.clone();
    if let Some(held) = enrolment.filter(|held| !held.server_keys.is_empty()) {
        trust.server_keys.clone_from(&held.server_keys);
        if trust.servers.is_empty() {
            trust.servers.clone_from(&held.servers);
        }
    }
    enrolment.inspect(|held| held.put_own_first(&mut trust.servers, ENROL_PORT));
    trust
}

impl Enrolment {
    pub fn new(name: HostName, cluster: ClusterInfo, client: Credential) -> Self {
        Self {
            name,
            server_keys: Vec::new(),
            servers: Vec::new(),
            cluster,
            client,
            serving: None,
            taints: Vec::new(),
            from_kops: false,
            proxy: None,
            withdrawn: None,
            restarts: 0,
            revoked: false,
            control_plane: None,
            claim: None,
        }
    }

    /// The serving certificate, if it suits a node with these addresses.
    pub fn serving_for(&self, ips: &[IpAddr]) -> Option<&Credential> {
        self.serving.as_ref().filter(|serving| self.from_kops || serving.ips == ips)
    }

    /// Carries over what must outlast a renewal.
    pub fn after(mut self, old: Option<&Self>, now: u64) -> Self {
        let Some(old) = old else { return self };
        let is_usable =
            (old.client.issued.not_before..old.client.issued.not_after.saturating_sub(RELOAD)).contains(&now);
        self.restarts = old.restarts.wrapping_add((self.client != old.client && !is_usable).into());
        let (ca, client_ca) = (self.cluster.ca.as_ref(), self.cluster.client_ca.as_ref());
        let of_clients = Certificates::join(&[old.cluster.client_ca.as_ref()], &[client_ca]);
        let earlier = [old.cluster.ca.as_ref(), of_clients.as_ref(), old.withdrawn.as_ref()];
        let withdrawn = Certificates::join(&earlier, &[ca]);
        let newest = withdrawn.iter().flat_map(Certificates::der).take(MAX_WITHDRAWN).map(|der| der.to_vec());
        self.withdrawn = Certificates::from_der(newest.collect());
        self
    }

    /// Sets what the operator left unset. The cluster's authorities count beside those in the config, so that they
    /// can be rotated under a config that never changes.
    pub fn fill(&self, cluster: &mut Cluster) {
        let follow = |own: &Option<Certificates>, given: &Option<Certificates>| {
            let dropped = Certificates::join(&[self.withdrawn.as_ref()], &[given.as_ref()]);
            Certificates::join(&[own.as_ref(), given.as_ref()], &[dropped.as_ref()])
        };
        cluster.ca = follow(&cluster.ca, &self.cluster.ca);
        cluster.client_ca = follow(&cluster.client_ca, &self.cluster.client_ca);
        self.cluster.fill(cluster);
        self.put_own_first(&mut cluster.api_servers, API_PORT);
    }

    /// A control-plane host goes to its own servers before any other's, even if its config does not list them.
    pub fn put_own_first(&self, servers: &mut Vec<Endpoint>, port: u16) {
        if let Some(own) = self.control_plane.map(|address| endpoint(address, port)) {
            servers.retain(|server| *server != own);
            servers.insert(0, own);
        }
    }
}

#[cfg(test)]
pub mod tests {
    use billet_api::enrol::message::Issued;
    use billet_api::identity::SecretKey;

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
        let cluster = ClusterInfo { ca: bundle(authorities), ..ClusterInfo::default() };
        Enrolment::new("a".parse().unwrap(), cluster, Credential { issued, key: String::new(), ips: Vec::new() })
    }

    fn bundle(numbers: &[u8]) -> Option<Certificates> {
        Certificates::from_der(numbers.iter().map(|n| [&[0x30, 0x82, 1, 0][..], &[*n; 256]].concat()).collect())
    }

    #[test]
    fn after_enrolment_the_config_can_move_the_server_but_not_replace_its_key() {
        let enrol = |n: u8| Enrol {
            servers: vec![format!("https://192.0.2.{n}").parse().unwrap()],
            server_keys: vec![SecretKey::for_server(&[n; 32]).public()],
        };
        let Enrol { servers, server_keys } = enrol(1);
        let latched = Enrolment { server_keys, servers, ..enrolment(0, &[]) };
        assert_eq!(trusted(&enrol(2), None), enrol(2));
        assert_eq!(trusted(&enrol(2), Some(&enrolment(0, &[]))), enrol(2));
        assert_eq!(trusted(&enrol(2), Some(&latched)), Enrol { servers: enrol(2).servers, ..enrol(1) });
        assert_eq!(trusted(&Enrol::default(), Some(&latched)), enrol(1));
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
            assert_eq!(enrolment(now, &[]).after(Some(&old), now).restarts, restarts, "{now}");
        }
        assert_eq!(old.clone().after(Some(&old), 9000).restarts, 0);
    }

    #[test]
    fn an_authority_stops_vouching_for_the_api_server_while_it_still_vouches_for_clients() {
        let mut held = None;
        for (ca, client_ca) in [(&[1][..], &[1][..]), (&[1], &[1, 2]), (&[2], &[1, 2]), (&[2], &[2])] {
            let mut next = enrolment(0, ca);
            next.cluster.client_ca = bundle(client_ca);
            let next = next.after(held.as_ref(), 0);
            let mut cluster = Cluster { ca: bundle(&[1]), ..Cluster::default() };
            next.fill(&mut cluster);
            assert!(cluster.ca == bundle(ca) && cluster.client_ca == bundle(client_ca), "{ca:?} {client_ca:?}");
            held = Some(next);
        }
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
