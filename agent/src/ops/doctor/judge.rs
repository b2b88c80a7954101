//! From what a host sees to what is wrong with it, step by step.

use std::net::IpAddr;

use billet_api::enrol::control_plane::Upkeep;
use billet_api::ops::{Finding, ServiceState, Space, Step, Verdict};
use billet_api::release::update::EtcdHealth;
use billet_api::text::{list, span};

use crate::model::link::Standing;

pub const COMPONENT: &str = "doctor";
/// Beyond this many seconds, certificates and tokens begin to be refused.
const CLOCK_TOLERANCE: u64 = 120;
/// The seconds that a service may take to pass its health check.
const START_TOLERANCE: u64 = 120;
const ON_CONSOLE: &str = "see the host's console, or `kubectl get --raw /api/v1/nodes/NAME/proxy/logs/billet/`";

#[derive(Debug, Clone, Default)]
pub struct Observations {
    pub now: u64,
    pub uptime: u64,
    /// Each with whether it has carrier.
    pub ports: Vec<(String, bool)>,
    pub addresses: Vec<IpAddr>,
    /// What links with carrier are asking for.
    pub awaited: Vec<String>,
    /// Each with whether it answers.
    pub resolvers: Vec<(IpAddr, bool)>,
    /// Those of enrolment, of which one is enough, and the API server.
    pub servers: Vec<Remote>,
    pub api_server: Option<Remote>,
    /// How far the clock is ahead of the enrolment server's, in seconds, and what the agent last did about it.
    pub clock: (Option<i64>, String),
    pub standing: Standing,
    /// Whether the host joins by kOps alone, so that no `billet` command can reach it.
    pub is_kops_only: bool,
    /// What the host last said of kops-controller.
    pub kops: String,
    /// When the client certificate is valid, if there is one.
    pub validity: Option<(u64, u64)>,
    pub api: Api,
    /// What keeps DATA from being mounted.
    pub data_fault: Option<String>,
    /// Why DATA takes no writes, though it is mounted.
    pub write_fault: Option<String>,
    pub space: Option<Space>,
    pub services: Vec<ServiceState>,
    /// The services that should run and fail their health checks, each with the cause.
    pub unhealthy: Vec<(ServiceState, String)>,
    pub has_no_kubelet: bool,
    /// What kubelet waits for, while it has not been started.
    pub kubelet_awaits: String,
    /// The files in /etc/cni/net.d.
    pub networks: Vec<String>,
    /// What the built-in pod network says of itself, if it is used.
    pub built_in: Option<String>,
    /// `None` unless the host is in a control plane.
    pub etcd: Option<EtcdHealth>,
    pub upkeep: Upkeep,
    pub config: ConfigState,
    /// Each part of the agent that has a problem, with its message.
    pub problems: Vec<(String, String)>,
    /// A sentence on each pod that fails for want of a set.
    pub lacking_sets: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub struct ConfigState {
    /// Why the host does not run by all that the cluster has sent.
    pub fault: Option<String>,
    /// What a trial waits for.
    pub trial: Option<String>,
    /// Why a source on the host itself is passed over.
    pub local_faults: Vec<String>,
    /// Settings in force that kubelet or kube-proxy ignores or refuses.
    pub bad_settings: Vec<String>,
    /// Whether the host is of a kOps cluster, and has no config from it.
    pub lacks_kops: bool,
}

#[derive(Debug, Clone)]
pub struct Remote {
    pub name: String,
    /// `None` if the name does not resolve.
    pub is_routed: Option<bool>,
}

#[derive(Debug, Clone, Default)]
pub enum Api {
    #[default]
    Unasked,
    Silent(String),
    Refuses(String),
    NoNode,
    Unready(String),
    Ready,
}

/// These steps gather what other parts have put on the console, and can stay open on a Node that works.
pub fn is_told_elsewhere(finding: &Finding) -> bool {
    matches!(finding.step, Step::Config | Step::Agent)
}

type Judgement = (Verdict, String, &'static str);

fn ok(detail: impl Into<String>) -> Judgement {
    (Verdict::Ok, detail.into(), "")
}

fn waiting(detail: impl Into<String>, fix: &'static str) -> Judgement {
    (Verdict::Waiting, detail.into(), fix)
}

fn broken(detail: impl Into<String>, fix: &'static str) -> Judgement {
    (Verdict::Broken, detail.into(), fix)
}

fn unknown() -> Judgement {
    (Verdict::Unknown, String::new(), "")
}

pub fn judge(seen: &Observations) -> Vec<Finding> {
    let steps =
        [link, address, route, dns, clock, server, approval, credentials, runtime, cni, node, etcd, config, agent];
    let finding = |(step, judge): (Step, fn(&Observations) -> Judgement)| {
        let (verdict, detail, fix) = judge(seen);
        Finding { step, verdict, detail, fix: fix.into() }
    };
    let all = Step::ALL.into_iter().zip(steps).map(finding);
    all.filter(|finding| finding.step != Step::Etcd || seen.etcd.is_some()).collect()
}

fn link(seen: &Observations) -> Judgement {
    let ports = |carrier: bool| list(seen.ports.iter().filter(|port| port.1 == carrier).map(|port| &port.0));
    match (ports(true), ports(false)) {
        (up, _) if !up.is_empty() => ok(format!("{up}: carrier")),
        (_, down) if !down.is_empty() => {
            broken(format!("no carrier on {down}"), "check the cable and the switch's port")
        }
        _ => broken("there is no Ethernet port", "add its driver with image.modules"),
    }
}

fn address(seen: &Observations) -> Judgement {
    let fix = "check the DHCP server and the port's VLAN, or set a static address in [network]";
    match (&seen.addresses[..], &seen.awaited[..]) {
        ([], []) => broken("no link has an address", fix),
        ([], awaited) => broken(format!("no answer from {}", list(awaited)), fix),
        (addresses, _) => ok(list(addresses)),
    }
}

impl Observations {
    /// For a remedy that needs `billet serve`.
    fn by_server(&self, fix: &'static str) -> &'static str {
        if self.is_kops_only { ON_CONSOLE } else { fix }
    }

    /// The names of those that the host cannot do without and that are in this state.
    fn lost(&self, is_routed: Option<bool>) -> Vec<&str> {
        let is_served = self.servers.iter().any(|server| server.is_routed == Some(true));
        let needed = self.servers.iter().filter(|_| !is_served).chain(&self.api_server);
        needed.filter(|remote| remote.is_routed == is_routed).map(|remote| remote.name.as_str()).collect()
    }
}

fn route(seen: &Observations) -> Judgement {
    let routed = seen.servers.iter().chain(&seen.api_server).filter(|remote| remote.is_routed == Some(true));
    let mut routed: Vec<&str> = routed.map(|remote| remote.name.as_str()).collect();
    routed.dedup();
    match (&seen.lost(Some(false))[..], &routed[..]) {
        ([], []) => unknown(),
        ([], _) => ok(format!("to {}", list(routed))),
        (lost, _) => {
            broken(format!("no route to {}", list(lost)), "have DHCP name a router, or set the link's gateways")
        }
    }
}

fn dns(seen: &Observations) -> Judgement {
    let resolvers = |answers: bool| list(seen.resolvers.iter().filter(|one| one.1 == answers).map(|one| one.0));
    let (good, bad, lost) = (resolvers(true), resolvers(false), list(seen.lost(None)));
    let fix = "mend the resolver, or name another by DHCP or in network.dns";
    match (good.is_empty(), bad.is_empty(), lost.is_empty()) {
        (true, false, _) => broken(format!("no answer from the resolver {bad}"), fix),
        (true, true, false) => broken(format!("there is no resolver to look up {lost}"), fix),
        (true, true, true) => ok("there is no resolver, and none is needed to reach the cluster"),
        (false, _, false) => broken(format!("{good} does not know {lost}"), "add the name to DNS, or to network.hosts"),
        (false, _, true) => ok(format!("{good} answers")),
    }
}

fn clock(seen: &Observations) -> Judgement {
    match &seen.clock {
        (Some(offset), source) if offset.unsigned_abs() > CLOCK_TOLERANCE => {
            let way = if *offset > 0 { "ahead of" } else { "behind" };
            let source = if source.is_empty() { "no NTP server has set it" } else { source };
            let detail =
                format!("the clock is {} {way} the enrolment server's ({source})", span(offset.unsigned_abs()));
            broken(detail, "mend the NTP server from time.servers or DHCP, or else the enrolment server's clock")
        }
        (Some(_), _) => ok("it agrees with the enrolment server's"),
        (None, _) => unknown(),
    }
}

fn server(seen: &Observations) -> Judgement {
    match (&seen.standing, &seen.api) {
        (Standing::NoServer, _) => waiting("no server is named", "put the output of `billet config init` on the ESP"),
        (Standing::NoCluster, _) => waiting("no server answers yet", "review this host, and run `billet cluster init`"),
        (Standing::Unanswered(_), _) if seen.is_kops_only => {
            broken(&seen.kops, "check kops-controller, the way to its port 3988, and kops.addresses")
        }
        (Standing::UnknownKey(cause), _) => broken(
            cause,
            "compare enrol.server_keys with `billet key show`; if the key was lost, see `billet key recover`",
        ),
        (Standing::Unanswered(cause), _) => broken(cause, "start `billet serve`, and open its port in any firewall"),
        (_, Api::Silent(cause)) => broken(
            format!("cannot reach the API server {cause}"),
            "check the control plane, any firewall before it, and cluster.api_server",
        ),
        (_, Api::Unasked) if seen.is_kops_only => ok("kops-controller answers"),
        _ if seen.is_kops_only => ok("the API server answers"),
        (_, Api::Unasked) => ok("the enrolment server answers"),
        _ => ok("the enrolment server and the API server answer"),
    }
}

fn approval(seen: &Observations) -> Judgement {
    match &seen.standing {
        Standing::Pending if seen.is_kops_only => {
            waiting(&seen.kops, "approve its record with `billet host approve FILE --instance-group GROUP`")
        }
        Standing::Refused(_) if seen.is_kops_only => broken(&seen.kops, "the log of kops-controller says why"),
        Standing::Pending => waiting("the host is not approved", "`billet host approve NAME --fingerprint FP`"),
        Standing::Free => waiting("the host is free in its pool", "nothing, until a Machine claims it"),
        Standing::Refused(cause) => broken(cause, "see `billet host show NAME`"),
        Standing::Approved(name) => ok(format!("as {name}")),
        _ => unknown(),
    }
}

fn credentials(seen: &Observations) -> Judgement {
    let renewal = match seen.is_kops_only {
        true => "the log of kops-controller says why",
        false => "the log of `billet serve` says why; kube-controller-manager must sign certificates",
    };
    match (seen.validity, &seen.api) {
        (None, _) if matches!(seen.standing, Standing::Approved(_)) && seen.config.lacks_kops => waiting(
            format!("no certificate is asked for before kOps has given the host its config: {}", seen.kops),
            "the log of kops-controller says why",
        ),
        (None, _) if matches!(seen.standing, Standing::Approved(_)) => waiting("no certificate has come yet", renewal),
        (None, _) => unknown(),
        (Some((_, until)), _) if until <= seen.now => {
            broken(format!("the certificate expired {} ago", span(seen.now - until)), renewal)
        }
        (Some((from, _)), _) if from > seen.now + CLOCK_TOLERANCE => {
            broken(format!("the certificate is not valid for another {}", span(from - seen.now)), "check the clocks")
        }
        (_, Api::Refuses(cause)) => broken(
            format!("the API server refuses them: {cause}"),
            "the API server must trust the authority that signs kubelets' certificates, and use the Node authoriser",
        ),
        (Some((_, until)), _) => ok(format!("valid for {}", span(until - seen.now))),
    }
}

fn runtime(seen: &Observations) -> Judgement {
    let runs = |name: &str| seen.services.iter().any(|service| service.name == name && service.pid.is_some());
    let looping = seen.services.iter().find(|service| service.name != "agent" && service.is_crash_looping(seen.uptime));
    // One that has just ended is started again within seconds, and is a crash loop if that goes on.
    let is_late = |(service, _): &&(ServiceState, String)| {
        service.pid.is_some() && seen.uptime > service.started_seconds + START_TOLERANCE
    };
    if let Some(fault) = &seen.data_fault {
        broken(fault, seen.by_server("`billet reset NAME` makes DATA anew, and keeps the host's identity"))
    // This is where kubelet begins to evict pods.
    } else if let Some(space) = seen.space.filter(|space| space.free_bytes < space.total_bytes / 10) {
        let detail = format!("DATA is full: {} of {} MiB are free", space.free_bytes >> 20, space.total_bytes >> 20);
        match seen.is_kops_only {
            true => broken(detail, "delete the pods or host paths that fill it"),
            false => broken(detail, "delete the pods or host paths that fill it, or empty it with `billet reset NAME`"),
        }
    } else if let Some(cause) = &seen.write_fault {
        let fix = "look for disk errors in `billet logs NAME kernel`; `billet reboot NAME` has DATA checked";
        broken(format!("DATA takes no writes: {cause}"), seen.by_server(fix))
    } else if let Some(ServiceState { name, last_exit, .. }) = looping {
        let detail = format!("{name} keeps crashing: it {}", last_exit.as_deref().unwrap_or_default());
        broken(
            detail,
            seen.by_server("read its log with `billet logs NAME SERVICE`, and undo the setting that it names"),
        )
    } else if !runs("containerd") {
        waiting("containerd is not running", seen.by_server("see `billet logs NAME containerd`"))
    } else if !runs("kubelet") && seen.validity.is_some() && !seen.has_no_kubelet {
        waiting(
            format!("kubelet is not running; {}", seen.kubelet_awaits),
            seen.by_server("see `billet net NAME` and `billet status NAME`"),
        )
    } else if let Some((service, cause)) = seen.unhealthy.iter().find(is_late) {
        broken(format!("{} {cause}", service.name), seen.by_server("read its log with `billet logs NAME SERVICE`"))
    } else {
        ok(if runs("kubelet") { "containerd and kubelet run" } else { "containerd runs" })
    }
}

fn cni(seen: &Observations) -> Judgement {
    match (&seen.networks[..], &seen.built_in) {
        _ if seen.has_no_kubelet => ok("none is needed"),
        ([first, ..], _) => ok(first),
        _ if !matches!(seen.api, Api::Ready | Api::Unready(_)) => unknown(),
        (_, None) => {
            waiting("no network plugin is installed", "install one in the cluster, or set cluster.cni = \"builtin\"")
        }
        (_, Some(state)) => waiting(
            format!("the built-in network is not set up: {state}"),
            "give the host a range with `billet host approve --pod-cidr`, or have the controller manager allocate one",
        ),
    }
}

fn node(seen: &Observations) -> Judgement {
    match &seen.api {
        _ if seen.has_no_kubelet => ok("none is due: this image has no kubelet"),
        Api::Ready => ok("Ready"),
        Api::NoNode => waiting("kubelet has not registered it", seen.by_server("see `billet logs NAME kubelet`")),
        Api::Unready(cause) => waiting(format!("not Ready: {cause}"), seen.by_server("see `billet logs NAME kubelet`")),
        _ => unknown(),
    }
}

fn etcd(seen: &Observations) -> Judgement {
    let Upkeep { summary, is_full, snapshot_fault } = &seen.upkeep;
    match &seen.etcd {
        None => unknown(),
        Some(_) if *is_full => broken(
            format!("etcd is full, and takes no writes{summary}"),
            "if this lasts, delete objects, or raise arguments.etcd.quota-backend-bytes and run `billet cluster init`",
        ),
        Some(EtcdHealth { members, unhealthy }) if unhealthy.is_empty() => match snapshot_fault {
            Some(fault) => broken(format!("its snapshot has failed: {fault}{summary}"), "it is tried again by itself"),
            None => ok(format!("{members} of {members} members are up{summary}")),
        },
        Some(EtcdHealth { members, unhealthy }) => broken(
            format!(
                "{} of {members} members are up; down: {}",
                members.saturating_sub(unhealthy.len()),
                list(unhealthy)
            ),
            "see `billet logs HOST steward` for each that is down, and take no other control-plane host out meanwhile",
        ),
    }
}

fn config(seen: &Observations) -> Judgement {
    let ConfigState { fault, trial, local_faults, bad_settings, lacks_kops } = &seen.config;
    if let Some(fault) = fault {
        broken(
            fault,
            seen.by_server("correct the HostConfig or the Fleet; `billet config show NAME` has each setting's source"),
        )
    } else if !local_faults.is_empty() {
        broken(local_faults.join("; "), "correct that source, and restart the host")
    } else if !bad_settings.is_empty() {
        broken(bad_settings.join("; "), "correct that setting; `billet config check` finds such mistakes")
    } else if *lacks_kops && seen.validity.is_some() {
        broken(
            format!("the Node runs without its instance group's config from kOps: {}", seen.kops),
            "drain the Node, `billet host revoke NAME`, and approve it again: kOps gives a Ready Node no config",
        )
    } else if let Some(trial) = trial {
        waiting(trial, "nothing: the host keeps them or undoes them by itself")
    } else {
        ok("all of it is in force")
    }
}

fn agent(seen: &Observations) -> Judgement {
    let mut problems: Vec<String> = seen.problems.iter().map(|(part, message)| format!("{part}: {message}")).collect();
    for own in seen.services.iter().filter(|service| service.name == "agent" && service.is_crash_looping(seen.uptime)) {
        problems.push(format!("it keeps crashing: it {}", own.last_exit.as_deref().unwrap_or_default()));
    }
    if problems.is_empty() && seen.lacking_sets.is_empty() {
        return ok("it reports no other problem");
    } else if problems.is_empty() {
        return broken(seen.lacking_sets.join("; "), "add it to image.sets, and roll that image out as a release");
    }
    problems.extend_from_slice(&seen.lacking_sets);
    broken(problems.join("; "), seen.by_server("see `billet status NAME` and `billet logs NAME agent`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service(name: &str, failures: u32) -> ServiceState {
        ServiceState { name: name.into(), pid: Some(9), failures, started_seconds: 990, ..ServiceState::default() }
    }

    fn healthy() -> Observations {
        let (ip, remote) = ("192.0.2.1".parse().unwrap(), Remote { name: "a.test".into(), is_routed: Some(true) });
        Observations {
            now: 5000,
            uptime: 1000,
            ports: vec![("eth0".into(), true), ("eth1".into(), false)],
            addresses: vec![ip],
            resolvers: vec![(ip, true)],
            servers: vec![remote.clone(), Remote { name: "spare".into(), is_routed: None }],
            api_server: Some(remote),
            clock: (Some(3), String::new()),
            standing: Standing::Approved("a".into()),
            validity: Some((4000, 9000)),
            api: Api::Ready,
            space: Some(Space { free_bytes: 50, total_bytes: 100 }),
            services: vec![service("containerd", 2), service("kubelet", 0)],
            etcd: Some(EtcdHealth { members: 3, unhealthy: Vec::new() }),
            networks: vec!["10-a.conflist".into()],
            ..Observations::default()
        }
    }

    type Fault = (fn(&mut Observations), Step, &'static str);

    /// In the order of their steps, each with a word of its cause.
    const FAULTS: [Fault; 30] = [
        (|seen| seen.ports[0].1 = false, Step::Link, "no carrier on eth0, eth1"),
        (|seen| (seen.addresses, seen.awaited) = (vec![], vec!["DHCP".into()]), Step::Address, "no answer from DHCP"),
        (|seen| seen.api_server.as_mut().unwrap().is_routed = Some(false), Step::Route, "no route to a.test"),
        (|seen| seen.resolvers[0].1 = false, Step::Dns, "no answer from the resolver"),
        (|seen| seen.servers[0].is_routed = None, Step::Dns, "does not know a.test, spare"),
        (|seen| seen.clock.0 = Some(-7200), Step::Clock, "2 h behind the enrolment server's (no NTP"),
        (|seen| seen.standing = Standing::Unanswered("refused".into()), Step::Server, "refused"),
        (|seen| seen.api = Api::Silent("x".into()), Step::Server, "cannot reach the API server"),
        (|seen| seen.standing = Standing::Pending, Step::Approval, "not approved"),
        (|seen| seen.now = 9600, Step::Credentials, "expired 10 min ago"),
        (|seen| seen.api = Api::Refuses("401".into()), Step::Credentials, "refuses them"),
        (|seen| seen.space = Some(Space { free_bytes: 9, total_bytes: 100 }), Step::Runtime, "DATA is full"),
        (|seen| seen.write_fault = Some("Read-only".into()), Step::Runtime, "DATA takes no writes: Read-only"),
        (|seen| seen.services[1].failures = 3, Step::Runtime, "kubelet keeps crashing"),
        (|seen| seen.services.push(service("kube-proxy", 3)), Step::Runtime, "kube-proxy keeps crashing"),
        (|seen| seen.services[1].pid = None, Step::Runtime, "kubelet is not running"),
        (|seen| seen.unhealthy.push((old_service(), "hangs".into())), Step::Runtime, "kube-proxy hangs"),
        (|seen| seen.networks.clear(), Step::Cni, "no network plugin"),
        (|seen| seen.api = Api::Unready("PLEG".into()), Step::Node, "PLEG"),
        (|seen| seen.upkeep.is_full = true, Step::Etcd, "etcd is full"),
        (|seen| seen.upkeep.snapshot_fault = Some("403".into()), Step::Etcd, "snapshot has failed: 403"),
        (|seen| seen.etcd = etcd_without(1, "a"), Step::Etcd, "0 of 1 members are up; down: a"),
        (|seen| seen.etcd = etcd_without(3, "c"), Step::Etcd, "2 of 3 members are up; down: c"),
        (|seen| seen.config.fault = Some("undone".into()), Step::Config, "undone"),
        (|seen| seen.config.local_faults = vec!["billet.toml:2".into()], Step::Config, "billet.toml:2"),
        (|seen| seen.config.bad_settings = vec!["kubelet.maxPod".into()], Step::Config, "kubelet.maxPod"),
        (|seen| seen.config.lacks_kops = true, Step::Config, "without its instance group's config"),
        (|seen| seen.config.trial = Some("trying".into()), Step::Config, "trying"),
        (|seen| seen.problems.push(("sysctls".into(), "no such".into())), Step::Agent, "sysctls: no such"),
        (|seen| seen.services.push(service("agent", 3)), Step::Agent, "keeps crashing"),
    ];

    fn old_service() -> ServiceState {
        ServiceState { started_seconds: 10, ..service("kube-proxy", 0) }
    }

    fn etcd_without(members: usize, down: &str) -> Option<EtcdHealth> {
        Some(EtcdHealth { members, unhealthy: vec![down.into()] })
    }

    #[test]
    fn a_host_that_joins_by_kops_alone_gives_that_cause_and_no_remedy_that_needs_a_server() {
        let kops = || Observations { is_kops_only: true, kops: "cannot reach kops-controller".into(), ..healthy() };
        for standing in [Standing::Unanswered(String::new()), Standing::Refused(String::new()), Standing::Pending] {
            let findings = judge(&Observations { standing, ..kops() });
            assert_eq!(Finding::first_open(&findings).unwrap().detail, "cannot reach kops-controller");
        }
        // A host of kOps is in no control plane of Billet's.
        for (spoil, ..) in FAULTS.iter().filter(|(_, step, _)| *step != Step::Etcd) {
            let mut seen = kops();
            spoil(&mut seen);
            for Finding { fix, .. } in judge(&seen) {
                let verbs = ["serve", "logs", "status", "net", "reset", "reboot", "config show", "host show"];
                assert!(!verbs.iter().any(|verb| fix.contains(&format!("billet {verb}"))), "{fix}");
            }
        }
    }

    #[test]
    fn each_fault_is_named_at_its_step_with_a_fix() {
        assert!(judge(&healthy()).iter().all(|finding| finding.verdict == Verdict::Ok));
        for (spoil, step, cause) in FAULTS {
            let mut seen = healthy();
            spoil(&mut seen);
            let found = Finding::first_open(&judge(&seen)).unwrap().clone();
            assert!(found.step == step && found.detail.contains(cause) && !found.fix.is_empty(), "{found:?}");
        }
    }

    #[test]
    fn of_any_faults_together_the_earliest_step_is_named() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..1000 {
            let (chosen, mut seen) = (FAULTS.iter().filter(|_| random.u8(..4) == 0).collect::<Vec<_>>(), healthy());
            chosen.iter().rev().for_each(|(spoil, ..)| spoil(&mut seen));
            assert_eq!(Finding::first_open(&judge(&seen)).map(|found| found.step), chosen.first().map(|fault| fault.1));
        }
    }
}
