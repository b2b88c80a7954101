//! From what a host sees to what is wrong with it, step by step.

use std::net::IpAddr;

use billet_api::ops::{Finding, ServiceState, Space, Step, Verdict};
use billet_api::text::{list, span};

/// Beyond this many seconds, certificates and tokens begin to be refused.
const CLOCK_TOLERANCE: u64 = 120;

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
    /// When the client certificate is valid, if there is one.
    pub validity: Option<(u64, u64)>,
    pub api: Api,
    /// What keeps DATA from being mounted.
    pub data_fault: Option<String>,
    pub space: Option<Space>,
    pub services: Vec<ServiceState>,
    /// What kubelet waits for, while it has not been started.
    pub kubelet_awaits: String,
    /// The files in /etc/cni/net.d.
    pub networks: Vec<String>,
    /// What the built-in pod network says of itself, if it is used.
    pub built_in: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Remote {
    pub name: String,
    /// `None` if the name does not resolve.
    pub is_routed: Option<bool>,
}

#[derive(Debug, Clone, Default)]
pub enum Standing {
    #[default]
    NoServer,
    NoCluster,
    Unanswered(String),
    Pending,
    Free,
    Refused(String),
    Approved(String),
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
    let steps = [link, address, route, dns, clock, server, approval, credentials, runtime, cni, node];
    let finding = |(step, judge): (Step, fn(&Observations) -> Judgement)| {
        let (verdict, detail, fix) = judge(seen);
        Finding { step, verdict, detail, fix: fix.into() }
    };
    Step::ALL.into_iter().zip(steps).map(finding).collect()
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
        (Standing::Unanswered(cause), _) if cause.contains("not one that this host trusts") => broken(
            cause,
            "compare enrol.server_keys with `billet key show`; if the key was lost, see `billet key recover`",
        ),
        (Standing::Unanswered(cause), _) => broken(cause, "start `billet serve`, and open its port in any firewall"),
        (_, Api::Silent(cause)) => broken(
            format!("cannot reach the API server {cause}"),
            "check the control plane, any firewall before it, and cluster.api_server",
        ),
        (_, Api::Unasked) => ok("the enrolment server answers"),
        _ => ok("the enrolment server and the API server answer"),
    }
}

fn approval(seen: &Observations) -> Judgement {
    match &seen.standing {
        Standing::Pending => waiting("the host is not approved", "`billet host approve NAME --fingerprint FP`"),
        Standing::Free => waiting("the host is free in its pool", "nothing, until a Machine claims it"),
        Standing::Refused(cause) => broken(cause, "see `billet host show NAME`"),
        Standing::Approved(name) => ok(format!("as {name}")),
        _ => unknown(),
    }
}

fn credentials(seen: &Observations) -> Judgement {
    let renewal = "the log of `billet serve` says why; kube-controller-manager must sign certificates";
    match (seen.validity, &seen.api) {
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
    if let Some(fault) = &seen.data_fault {
        broken(fault, "`billet reset NAME` makes DATA anew, and keeps the host's identity")
    // This is where kubelet begins to evict pods.
    } else if let Some(space) = seen.space.filter(|space| space.free_bytes < space.total_bytes / 10) {
        let detail = format!("DATA is full: {} of {} MiB are free", space.free_bytes >> 20, space.total_bytes >> 20);
        broken(detail, "delete the pods or host paths that fill it, or empty it with `billet reset NAME`")
    } else if let Some(ServiceState { name, last_exit, .. }) = looping {
        let detail = format!("{name} keeps crashing: it {}", last_exit.as_deref().unwrap_or_default());
        broken(detail, "read its log with `billet logs NAME SERVICE`, and undo the setting that it names")
    } else if !runs("containerd") {
        waiting("containerd is not running", "see `billet logs NAME containerd`")
    } else if !runs("kubelet") && seen.validity.is_some() {
        waiting(
            format!("kubelet is not running; {}", seen.kubelet_awaits),
            "see `billet net NAME` and `billet status NAME`",
        )
    } else {
        ok(if runs("kubelet") { "containerd and kubelet run" } else { "containerd runs" })
    }
}

fn cni(seen: &Observations) -> Judgement {
    match (&seen.networks[..], &seen.built_in) {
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
        Api::Ready => ok("Ready"),
        Api::NoNode => waiting("kubelet has not registered it", "see `billet logs NAME kubelet`"),
        Api::Unready(cause) => waiting(format!("not Ready: {cause}"), "see `billet logs NAME kubelet`"),
        _ => unknown(),
    }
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
            networks: vec!["10-a.conflist".into()],
            ..Observations::default()
        }
    }

    type Fault = (fn(&mut Observations), Step, &'static str);

    /// In the order of their steps, each with a word of its cause.
    const FAULTS: [Fault; 16] = [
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
        (|seen| seen.services[1].failures = 3, Step::Runtime, "kubelet keeps crashing"),
        (|seen| seen.services[1].pid = None, Step::Runtime, "kubelet is not running"),
        (|seen| seen.networks.clear(), Step::Cni, "no network plugin"),
        (|seen| seen.api = Api::Unready("PLEG".into()), Step::Node, "PLEG"),
    ];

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
