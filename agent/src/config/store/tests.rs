use std::collections::BTreeMap;
use std::path::Path;

use billet_api::ops::ServiceState;
use billet_init::services::Spec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::config::trial::{Api, REACH_DEADLINE, SERVICE_DEADLINE, SETTLING, Service, Start};
use crate::model::state::State;
use crate::probe::liveness::{CONTAINERD, KUBE_PROXY, KUBELET, SERVICES};

const MOVED: &str = "network.links.a.addresses = ['192.0.2.9/24']";
const GOOD: &str = "kubelet.maxPods = 9";
/// Only a running kubelet can know that the machine has less.
const BAD: &str = "kubelet.kubeReserved.memory = '900Ti'";
const ERROR: &str = "exited with status 1; its last line: Failed to start ContainerManager";

fn provision(body: &str) -> RemoteConfig {
    let layer = Layer { origin: "HostConfig a".into(), text: format!("version = 1\n{body}") };
    RemoteConfig { layers: vec![layer], ..RemoteConfig::default() }
}

fn store(stored: RemoteConfig) -> ConfigStore {
    ConfigStore::new(Local::default(), RemoteConfig::default(), stored)
}

/// A store, and services that restart when their sections change.
struct Host {
    store: ConfigStore,
    now: Instant,
    seen: Observation,
    offered: RemoteConfig,
    is_server_up: bool,
    /// Whether a service exits at once, by the stamp of its settings.
    crashes: fn(&str) -> bool,
    hangs: bool,
}

impl Host {
    fn running(stored: &str) -> Self {
        let seen = Observation {
            uptime: 1000,
            kubelet: Start::Done,
            services: BTreeMap::new(),
            has_node_ips: true,
            api: Api::Up(None),
            runs_api_server: false,
        };
        let mut host = Self {
            store: store(provision(stored)),
            now: Instant::now(),
            seen,
            offered: provision(stored),
            is_server_up: true,
            crashes: |stamp| stamp.contains("900"),
            hangs: false,
        };
        host.run(60);
        host
    }

    fn joining() -> Self {
        let mut host = Self::running("");
        host.store = ConfigStore { is_joining: true, ..store(RemoteConfig::default()) };
        host.seen.kubelet = Start::Held;
        host.seen.services.retain(|name, _| *name == CONTAINERD);
        host
    }

    fn offer(&mut self, body: &str, seconds: u64) {
        self.offered = provision(body);
        self.run(seconds);
    }

    fn run(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            self.seen.uptime += 1;
            if self.is_server_up {
                self.store.reached(self.now);
                self.store.offer(self.offered.clone(), self.store.report(), self.now);
            }
            if let Some(on_trial) = &mut self.store.trial {
                let specs = self.seen.services.iter().map(|(name, service)| ((*name).into(), service.spec.clone()));
                let is_ready = matches!(self.seen.api, Api::Up(None));
                on_trial.trial.baseline.get_or_insert(Baseline { specs: specs.collect(), is_ready });
            }
            self.supervise();
            self.store.observe(&self.seen, self.now);
        }
    }

    fn supervise(&mut self) {
        let config = self.store.config();
        let stamps =
            [format!("{:?}", config.proxy), format!("{:?}", config.kubelet), format!("{:?}", config.kube_proxy)];
        for (name, stamp) in SERVICES.into_iter().zip(stamps) {
            if name != CONTAINERD && self.seen.kubelet != Start::Done {
                continue;
            }
            let new = Service { spec: Spec::default(), state: ServiceState::default(), health: Ok(()) };
            let Service { spec, state, health } = self.seen.services.entry(name).or_insert(new);
            if spec.stamp != stamp || state.pid.is_none() {
                state.pid = Some(self.seen.uptime.try_into().unwrap());
                state.started_seconds = self.seen.uptime;
            } else if (self.crashes)(&stamp) {
                state.pid = None;
                state.restarts += 1;
                state.last_exit = Some(ERROR.into());
            }
            spec.stamp = stamp;
            *health = if state.pid.is_none() || self.hangs { Err("does not answer".into()) } else { Ok(()) };
        }
    }

    /// What it reports, runs by and would boot from.
    fn has(&self, body: &str) -> bool {
        let digest = provision(body).digest();
        self.store.report().in_force == digest
            && self.store.lasting().digest() == digest
            && self.store.config() == store(provision(body)).config()
    }

    fn fault(&self) -> String {
        self.store.report().fault.unwrap_or_default()
    }
}

#[test]
fn a_change_is_in_force_only_once_its_service_has_stayed_healthy() {
    for body in [GOOD, "kube_proxy.oomScoreAdj = -5", "proxy.url = 'http://192.0.2.1:3128'"] {
        let mut host = Host::running("");
        host.offer(body, 29);
        assert_eq!(host.store.config(), store(provision(body)).config());
        assert_eq!(host.store.report().in_force, provision("").digest(), "{body}");
        assert_eq!(host.store.lasting().digest(), provision("").digest());
        host.run(3);
        assert!(host.has(body) && host.store.fault().is_none() && host.store.pace().is_none(), "{body}");
    }
}

#[test]
fn a_change_that_crashes_a_service_is_undone_with_its_error_and_the_next_is_taken() {
    let others = ["kube_proxy.oomScoreAdj = -900", "proxy.url = 'http://192.0.2.1:900'"];
    for (body, name) in [(BAD, KUBELET), (others[0], KUBE_PROXY), (others[1], CONTAINERD)] {
        let mut host = Host::running(GOOD);
        host.offer(&format!("{GOOD}\n{body}"), 10);
        assert!(host.has(GOOD));
        assert!(host.fault().starts_with(&format!("{name} keeps crashing with its new settings: it {ERROR}")));
        assert_eq!(host.store.report().rejected, Some(host.offered.digest()));
        let restarts = host.seen.services[name].state.restarts;
        host.run(3600);
        assert_eq!(host.seen.services[name].state.restarts, restarts, "it was tried again");
        host.offer("kubelet.maxPods = 8", 40);
        assert!(host.has("kubelet.maxPods = 8") && host.store.report().rejected.is_none());
    }
}

#[test]
fn a_change_that_leaves_a_service_hanging_or_the_node_down_is_undone_at_the_deadline() {
    type Spoil = fn(&mut Host);
    let faults: [(Spoil, &str); 5] = [
        (|host| host.hangs = true, "kubelet does not answer"),
        (|host| host.seen.api = Api::Up(Some("PLEG".into())), "the Node is not Ready: PLEG"),
        (|host| host.seen.kubelet = Start::Pending("no credential".into()), "no credential"),
        (|host| host.seen.has_node_ips = false, "has not got the node IPs"),
        (|host| (host.seen.runs_api_server, host.seen.api) = (true, Api::Silent("own".into())), "settings, own"),
    ];
    for (spoil, cause) in faults {
        let mut host = Host::running("");
        host.offer(GOOD, 1);
        spoil(&mut host);
        host.run(SERVICE_DEADLINE.as_secs() - 1);
        assert_eq!(host.fault(), "");
        host.run(1);
        assert!(host.has("") && host.fault().contains(cause), "{}", host.fault());
    }
}

#[test]
fn a_change_that_restarts_no_service_waits_for_none_however_broken_they_are() {
    for body in ["time.servers = ['a']", "# a comment", "node.taints = ['a:NoSchedule']"] {
        let mut host = Host::running(BAD);
        let both = format!("{BAD}\n{body}");
        host.offer(&both, 1);
        assert!(host.has(&both), "{body}: {}", host.fault());
    }
}

#[test]
fn a_stored_config_that_breaks_the_host_gives_way_to_a_correction() {
    let broken_proxy = "kube_proxy.oomScoreAdj = -900";
    for stored in [BAD, "kubelet.imageGCHighThresholdPercent = 70", "kubelet.maxPod = 9"] {
        let mut host = Host::running(&format!("{stored}\n{broken_proxy}"));
        assert_eq!((host.store.config().kubelet.len(), host.fault()), (1, String::new()));
        host.seen.api = Api::Up(Some("kubelet stopped posting".into()));
        host.offer(broken_proxy, 40);
        assert!(host.has(broken_proxy), "{stored}: {}", host.fault());
    }
}

#[test]
fn a_setting_that_is_known_to_stop_kubelet_is_refused_untried() {
    let mut host = Host::running(GOOD);
    let before = host.seen.services[KUBELET].state.clone();
    host.offer("kubelet.imageGCHighThresholdPercent = 70", 2);
    assert!(host.has(GOOD) && host.fault().contains("imageGC"), "{}", host.fault());
    assert_eq!(host.seen.services[KUBELET].state, before);
}

#[test]
fn a_first_config_is_stored_at_once_and_judged_when_kubelet_starts() {
    let mut host = Host::joining();
    host.offer(GOOD, 3600);
    assert_eq!(host.store.lasting().digest(), provision(GOOD).digest());
    assert_eq!((host.store.report().in_force, host.fault()), (digest(&[]), String::new()));
    assert!(!host.store.is_on_trial());
    host.seen.kubelet = Start::Done;
    host.run(32);
    assert!(host.has(GOOD));

    let mut free = Host::joining();
    free.seen.kubelet = Start::Unwanted;
    free.offer(GOOD, 1);
    assert!(free.has(GOOD));
}

#[test]
fn a_host_that_joins_without_its_config_still_gets_its_labels_and_taints() {
    let mut host = Host::joining();
    host.offer(&format!("{BAD}\nnode = {{ labels.a = 'b', taints = ['gpu:NoSchedule'] }}"), 5);
    host.seen.kubelet = Start::Done;
    host.run(10);
    let config = host.store.config();
    assert_eq!((config.kubelet.len(), config.node.labels.len(), config.node.taints.len()), (0, 1, 1));
    assert!(host.store.lasting().layers.is_empty() && host.fault().contains(ERROR));
}

#[test]
fn an_outage_of_the_api_server_neither_passes_nor_fails_a_change() {
    for outage in [Api::Down("down".into()), Api::Silent("silent".into())] {
        let mut host = Host::running("");
        host.offer(GOOD, 20);
        host.seen.api = outage;
        host.run(3600);
        host.seen.api = Api::Up(None);
        host.run(29);
        assert_eq!((host.store.report().in_force, host.fault()), (provision("").digest(), String::new()));
        host.run(3);
        assert!(host.has(GOOD));
    }
}

#[test]
fn a_change_that_was_undone_for_a_fault_elsewhere_is_tried_again_when_that_ends() {
    let mut host = Host::running("");
    host.offer(MOVED, 1);
    host.is_server_up = false;
    host.run(600);
    assert!(host.has(""));
    host.is_server_up = true;
    host.run(15);
    assert!(host.has(MOVED));

    host.crashes = |_| true;
    host.offer(GOOD, 600);
    assert!(host.has(MOVED));
    host.crashes = |_| false;
    host.run(70);
    assert!(host.has(GOOD));
}

#[test]
fn a_reboot_goes_back_to_the_good_config_and_one_that_keeps_causing_reboots_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let state = State::at(folder.path());
    let mut host = Host::running("");
    for boot in 0..=MAX_TRIALS {
        host.offer(GOOD, 5);
        assert_eq!(host.fault().contains("restarted in each of 3 trials"), boot == MAX_TRIALS);
        state.save(&host.store.unfinished).unwrap();
        host.store = ConfigStore { unfinished: state.recall(), ..store(host.store.lasting()) };
        assert!(host.has(""));
        host.supervise();
    }
}

#[test]
fn the_stored_count_of_trials_opens_whole() {
    let state = State::at(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v2/config-trial"));
    let Unfinished { digest, trials } = state.load().unwrap().unwrap();
    assert_eq!((digest.len(), trials), (32, 2));
}

#[test]
fn new_network_settings_last_only_once_the_server_is_reached_by_them() {
    let mut host = Host::running("");
    host.offer(MOVED, SETTLING.as_secs());
    assert_eq!((host.store.config().network.links.len(), host.store.lasting().digest()), (1, provision("").digest()));
    host.run(2);
    assert!(host.has(MOVED) && !host.store.is_unreported());
}

#[test]
fn settings_that_cut_the_host_off_are_undone_and_not_tried_again() {
    for body in [MOVED, "sysctls.'net.ipv4.ip_default_ttl' = 1", "static_pods.a = 'kind: Pod'", "pods.announce = true"]
    {
        let mut host = Host::running(GOOD);
        host.offer(&format!("{GOOD}\n{body}"), 1);
        host.is_server_up = false;
        host.run(REACH_DEADLINE.as_secs() + 20);
        host.is_server_up = true;
        host.run(600);
        assert!(host.has(GOOD) && host.fault().contains("did not reach the server in 120 s"), "{body}");
    }
}

#[test]
fn after_a_rollback_the_last_good_config_stands_in_only_for_one_that_cannot_be_read() {
    let last_good = provision("time.servers = ['old']");
    for (stored, expected) in [("time.servers = ['new']", "new"), ("key_of_a_later_release = 1", "old")] {
        let store = store(provision(stored)).or_last_good(&last_good);
        assert_eq!(store.config().time.servers[0].to_string(), expected);
    }
}

#[test]
fn host_configs_lie_over_kops_and_a_kops_config_that_does_not_fit_is_passed_over() {
    let mut store = store(provision("kubelet.maxPods = 1\ncluster.pod_cidrs = ['10.1.0.0/16']"));
    store.set_kops(provision("kubelet = { maxPods = 2, podPidsLimit = 3 }"));
    store.set_kops(provision("cluster.service_cidrs = ['10.0.0.0/8']"));
    assert_eq!(serde_json::to_string(&store.config().kubelet).unwrap(), r#"{"maxPods":1,"podPidsLimit":3}"#);
    assert!(store.fault().unwrap().contains("overlaps pod range"));
}

#[test]
fn a_broken_or_overreaching_layer_leaves_the_last_good_config() {
    for (body, cause) in [
        ("tiem.servers = []", "HostConfig a:2: tiem: unknown key"),
        ("network.vlans.v.id = 5", "HostConfig a:2: network.vlans.v: `parent` is missing"),
        ("node.name = 'other'", "has the name of its Host"),
        ("enrol.server_keys = ['ed25519:11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo=']", "keeps the keys"),
    ] {
        let mut host = Host::running(GOOD);
        host.offer(body, 1);
        assert!(host.fault().contains(cause), "{}", host.fault());
        assert!(host.has(GOOD) && host.store.is_unreported());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn whatever_comes_when_a_bad_config_is_never_reported_or_stored(
        story in prop::collection::vec((0..4_usize, 0..3_u8, 2..50_u64), 1..8),
    ) {
        let mut host = Host::running("");
        for (config, cluster, seconds) in story {
            host.is_server_up = cluster != 1;
            host.seen.api = if cluster == 2 { Api::Down("down".into()) } else { Api::Up(None) };
            host.offer(["", GOOD, BAD, MOVED][config], seconds);
            prop_assert_ne!(host.store.report().in_force, provision(BAD).digest());
            prop_assert_ne!(host.store.lasting().digest(), provision(BAD).digest());
        }
        host.is_server_up = true;
        host.seen.api = Api::Up(None);
        host.offer(GOOD, 60);
        prop_assert!(host.has(GOOD));
    }
}
