//! Takes in config from the cluster. One that changes the way to the server is kept only if the server is reached by it.

use std::time::{Duration, Instant};

use billet_api::config::{Config, Layer, Source};
use billet_api::input::InputError;
use billet_api::message::{ConfigReport, Provision};

use super::settings::Local;
use super::{Node, events, status, update};

/// How often the server is called while something is on trial or not yet reported.
pub const PACE: Duration = Duration::from_secs(3);
/// A call that begins sooner may still have gone the old way.
const SETTLING: Duration = Duration::from_secs(10);
/// Longer than a switch takes to give up on LACP or to trust a port again.
const DEADLINE: Duration = Duration::from_secs(120);

/// Layers, and the config that they give over the local sources.
#[derive(Clone, Default)]
struct Resolved {
    layers: Vec<Layer>,
    config: Config,
}

#[derive(Default)]
pub struct Keeper {
    local: Local,
    /// It lies between the local sources and the HostConfigs.
    kops: Provision,
    /// Why the last one from kOps is not in force.
    kops_fault: Option<String>,
    good: Resolved,
    trial: Option<(Resolved, Instant)>,
    /// Not tried again until they change, or the agent starts anew.
    refused: Option<(Vec<Layer>, String)>,
    /// The last that was sent, for its secrets and omissions.
    latest: Provision,
    /// Why the server sent nothing.
    withheld: Option<String>,
    reported: Option<ConfigReport>,
}

impl Keeper {
    pub fn new(local: Local, kops: Provision, stored: Provision) -> Self {
        let good = Resolved { layers: Vec::new(), config: local.config() };
        let mut keeper = Self { local, good, latest: stored.clone(), ..Self::default() };
        keeper.set_kops(kops);
        match keeper.resolve(&stored.layers) {
            Ok(resolved) => keeper.good = resolved,
            Err(error) => keeper.refused = Some((stored.layers, error.to_string())),
        }
        keeper
    }

    /// After a rollback, the stored HostConfigs may have keys that only the newer release knew.
    pub fn or_last_good(mut self, last_good: &Provision) -> Self {
        if let (Some(_), Ok(resolved)) = (&self.refused, self.resolve(&last_good.layers)) {
            self.good = resolved;
        }
        self
    }

    pub fn set_kops(&mut self, offered: Provision) {
        let earlier = std::mem::replace(&mut self.kops, offered);
        let trial = self.trial.as_ref().map(|(trial, began)| self.resolve(&trial.layers).map(|trial| (trial, *began)));
        match self.resolve(&self.good.layers).and_then(|good| Ok((good, trial.transpose()?))) {
            Ok(resolved) => ((self.good, self.trial), self.kops_fault) = (resolved, None),
            Err(error) => (self.kops, self.kops_fault) = (earlier, Some(format!("{error}; going on without it"))),
        }
    }

    fn resolve(&self, layers: &[Layer]) -> Result<Resolved, InputError> {
        let remote = self.kops.layers.iter().chain(layers);
        let sources = remote.clone().map(Layer::parse_remote).collect::<Result<Vec<Source>, InputError>>()?;
        let all = self.local.with(&remote.map(|layer| &*layer.origin).zip(&sources).collect::<Vec<_>>())?;
        Ok(Resolved { layers: layers.into(), config: all.config().clone() })
    }

    fn in_force(&self) -> &Resolved {
        self.trial.as_ref().map_or(&self.good, |(trial, _)| trial)
    }

    pub fn config(&self) -> &Config {
        &self.in_force().config
    }

    pub fn local(&self) -> &Local {
        &self.local
    }

    pub fn logins(&self) -> Provision {
        let mut logins = Provision { proxy_login: self.latest.proxy_login.clone(), ..Provision::default() };
        logins
            .registry_logins
            .extend(self.kops.registry_logins.clone().into_iter().chain(self.latest.registry_logins.clone()));
        logins
    }

    /// What a reboot may start from: never a config that is on trial.
    fn lasting(&self) -> Provision {
        Provision { layers: self.good.layers.clone(), omissions: Vec::new(), ..self.latest.clone() }
    }

    fn fault(&self) -> Option<String> {
        let refused = self.refused.iter().map(|(_, cause)| format!("{cause}; the last good config stays in force"));
        let all: Vec<String> = refused
            .chain(self.kops_fault.clone())
            .chain(self.withheld.clone())
            .chain(self.latest.omissions.iter().cloned())
            .collect();
        (!all.is_empty()).then(|| all.join("; "))
    }

    pub fn report(&self) -> ConfigReport {
        let local = [self.local.layers(), self.kops.layers.clone()].concat();
        ConfigReport { local, in_force: self.lasting().digest(), fault: self.fault(), ..ConfigReport::default() }
    }

    pub fn is_on_trial(&self) -> bool {
        self.trial.is_some()
    }

    pub fn is_unreported(&self) -> bool {
        self.reported.as_ref().is_some_and(|reported| *reported != self.report())
    }

    /// The server has answered a call that began at `dialled`.
    pub fn reached(&mut self, dialled: Instant) {
        if let Some((proven, _)) = self.trial.take_if(|(_, began)| dialled >= *began + SETTLING) {
            self.good = proven;
        }
    }

    pub fn expire(&mut self, now: Instant) {
        if let Some((failed, _)) = self.trial.take_if(|(_, began)| now >= *began + DEADLINE) {
            let cause = format!("with its new settings the host did not reach the server in {} s", DEADLINE.as_secs());
            events::warning("ConfigUndone", &cause);
            self.refused = Some((failed.layers, cause));
        }
    }

    /// The server's answer to `report`.
    pub fn offer(&mut self, offered: Provision, report: ConfigReport, now: Instant) {
        let layers = offered.layers.clone();
        (self.latest, self.withheld, self.reported) = (offered, None, Some(report));
        self.refused.take_if(|(refused, _)| *refused != layers);
        if self.refused.is_some() || layers == self.in_force().layers {
            return;
        }
        self.trial = None;
        match self.resolve(&layers) {
            Err(error) => self.refused = Some((layers, error.to_string())),
            Ok(new) if !could_cut_off(&self.good.config, &new.config) => self.good = new,
            Ok(new) => self.trial = Some((new, now)),
        }
    }

    pub fn withheld(&mut self, cause: String, report: ConfigReport) {
        (self.withheld, self.reported) = (Some(cause), Some(report));
    }
}

fn moves_addresses(old: &Config, new: &Config) -> bool {
    (&old.network, &old.enrol) != (&new.network, &new.enrol)
}

/// Kernel settings, routes to pods, the rules for Services and privileged pods can all come between host and server.
fn could_cut_off(old: &Config, new: &Config) -> bool {
    moves_addresses(old, new)
        || (&old.sysctls, &old.static_pods, &old.kube_proxy) != (&new.sysctls, &new.static_pods, &new.kube_proxy)
        || (&old.cluster, &old.pods, &old.kops) != (&new.cluster, &new.pods, &new.kops)
}

/// Hands what is in force to the other parts, and stores what has proved itself.
pub fn publish(node: &Node) {
    const PART: &str = "cluster config";
    let keeper = node.provision.borrow();
    let is_new = *node.site_config.borrow() != *keeper.config();
    update(&node.site_config, keeper.config().clone());
    update(&node.on_trial, moves_addresses(&keeper.good.config, keeper.config()));
    update(&node.logins, keeper.logins());
    if keeper.reported.is_some() {
        node.state.remember(&keeper.lasting());
    }
    let origins = billet_api::text::list(keeper.in_force().layers.iter().map(|layer| &layer.origin));
    if is_new && keeper.reported.is_some() {
        events::normal("ConfigApplied", &format!("the config has changed; its HostConfigs are: {origins}"));
    }
    match (keeper.fault(), &keeper.trial) {
        (_, Some(_)) => status::waiting(PART, "trying new settings until the server is reached by them"),
        (Some(fault), _) => status::problem(PART, fault),
        (None, None) if origins.is_empty() => status::clear(PART),
        (None, None) => status::fine(PART, origins),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOVED: &str = "network.links.a.addresses = ['192.0.2.9/24']";

    fn provision(body: &str) -> Provision {
        Provision {
            layers: vec![Layer { origin: "HostConfig a".into(), text: format!("version = 1\n{body}") }],
            ..Provision::default()
        }
    }

    fn keeper(stored: Provision) -> Keeper {
        Keeper::new(Local::default(), Provision::default(), stored)
    }

    fn offer(keeper: &mut Keeper, body: &str, now: Instant) {
        keeper.reached(now);
        keeper.offer(provision(body), keeper.report(), now);
    }

    #[test]
    fn new_network_settings_last_only_once_the_server_is_reached_by_them() {
        let (mut keeper, start) = (keeper(Provision::default()), Instant::now());
        offer(&mut keeper, MOVED, start);
        offer(&mut keeper, MOVED, start + SETTLING / 2);
        assert_eq!((keeper.config().network.links.len(), keeper.lasting().layers.len()), (1, 0));
        offer(&mut keeper, MOVED, start + SETTLING);
        keeper.expire(start + DEADLINE);
        assert_eq!((keeper.config().network.links.len(), keeper.report().in_force), (1, provision(MOVED).digest()));
        assert_eq!(self::keeper(keeper.lasting()).config(), keeper.config());
        assert!(!keeper.is_unreported());
    }

    #[test]
    fn settings_that_cut_the_host_off_are_undone_and_not_tried_again() {
        let (mut keeper, start) = (keeper(provision("time.servers = ['a']")), Instant::now());
        let before = keeper.config().clone();
        offer(&mut keeper, MOVED, start);
        keeper.expire(start + DEADLINE);
        offer(&mut keeper, MOVED, start + 2 * DEADLINE);
        assert_eq!(*keeper.config(), before);
        assert!(keeper.report().fault.unwrap().contains("did not reach the server in 120 s"));
        offer(&mut keeper, "time.servers = ['b']", start + 3 * DEADLINE);
        assert_eq!((keeper.config().time.servers[0].to_string(), keeper.report().fault), ("b".into(), None));
    }

    #[test]
    fn after_a_rollback_the_last_good_config_stands_in_only_for_one_that_cannot_be_read() {
        let last_good = provision("time.servers = ['old']");
        for (stored, expected) in [("time.servers = ['new']", "new"), ("key_of_a_later_release = 1", "old")] {
            let keeper = keeper(provision(stored)).or_last_good(&last_good);
            assert_eq!(keeper.config().time.servers[0].to_string(), expected);
        }
    }

    #[test]
    fn whatever_can_come_between_host_and_server_is_on_trial() {
        for (body, is_tried) in [
            (MOVED, true),
            ("sysctls.'net.ipv4.conf.all.arp_ignore' = 8", true),
            ("static_pods.a = 'kind: Pod'", true),
            ("cluster.pod_cidrs = ['192.0.2.0/24']", true),
            ("kubelet.maxPods = 9", false),
        ] {
            let mut keeper = keeper(Provision::default());
            offer(&mut keeper, body, Instant::now());
            assert_eq!((keeper.is_on_trial(), keeper.fault()), (is_tried, None), "{body}");
        }
    }

    #[test]
    fn host_configs_lie_over_kops_and_a_kops_config_that_does_not_fit_is_passed_over() {
        let mut keeper = keeper(provision("kubelet.maxPods = 1\ncluster.pod_cidrs = ['10.1.0.0/16']"));
        keeper.set_kops(provision("kubelet = { maxPods = 2, podPidsLimit = 3 }"));
        keeper.set_kops(provision("cluster.service_cidrs = ['10.0.0.0/8']"));
        assert_eq!(serde_json::to_string(&keeper.config().kubelet).unwrap(), r#"{"maxPods":1,"podPidsLimit":3}"#);
        assert!(keeper.fault().unwrap().contains("overlaps pod range"));
    }

    #[test]
    fn a_broken_or_overreaching_layer_leaves_the_last_good_config() {
        for (body, cause) in [
            ("tiem.servers = []", "HostConfig a:2: tiem: unknown key"),
            ("network.vlans.v.id = 5", "HostConfig a:2: network.vlans.v: `parent` is missing"),
            ("node.name = 'other'", "has the name of its Host"),
            ("enrol.server_keys = ['ed25519:11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo=']", "keeps the keys"),
        ] {
            let mut keeper = keeper(provision("time.servers = ['a']"));
            offer(&mut keeper, body, Instant::now());
            assert!(keeper.fault().unwrap().contains(cause), "{:?}", keeper.fault());
            assert_eq!((keeper.config().time.servers.len(), keeper.is_unreported()), (1, true));
        }
    }
}
