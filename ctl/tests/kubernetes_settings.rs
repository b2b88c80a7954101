//! Holds Billet's check of `[kubelet]` and `[kube_proxy]` against the real programs, each in a network namespace.
//!
//! They are the pinned ones, unless `BILLET_TEST_KUBERNETES` names a folder with those of another version.

use std::path::PathBuf;
use std::process::Command;

use billet_api::config::{Source, feature_gates, overlay};
use billet_api::version::Version;
use billet_files::Scratch;
use billet_image::inputs::{Inputs, Options};
use serde_json::{Value, json};

#[derive(Debug, PartialEq)]
enum Verdict {
    Follows,
    Ignores,
    Exits,
}

/// A config on each line. A line that begins with a space goes on with the one before.
const CASES: &str = r#"
kubelet = { maxPods = 50, port = 0, hairpinMode = "", cpuCFSQuotaPeriod = "100ms", runOnce = false, imageMaximumGCAge = "0s" }
kubelet = { imageGCHighThresholdPercent = 70, imageGCLowThresholdPercent = 69, imageMaximumGCAge = "2m1s", maxParallelImagePulls = 5 }
kubelet = { evictionHard."memory.available" = "5%", kubeReserved = { cpu = "100m", pid = "100" }, reservedSystemCPUs = "0-1,4",
 reservedMemory = [{ numaNode = 0, limits.memory = "1Gi" }], memorySwap.swapBehavior = "LimitedSwap", memoryThrottlingFactor = 1,
 tracing = { endpoint = "localhost:4317", samplingRatePerMillion = 5 }, staticPodURLHeader.a = ["b"], podLogsDir = "/var/log/p",
 logging = { verbosity = 2, flushFrequency = "1s", vmodule = [{ filePattern = "a*", verbosity = 3 }] },
 tlsMinVersion = "VersionTLS12", tlsCipherSuites = ["TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"] }
kubelet = { cpuCFSQuotaPeriod = "5ms", enableSystemLogQuery = true, crashLoopBackOff.maxContainerRestartPeriod = "5s",
 featureGates = { CustomCPUCFSQuotaPeriod = true, NodeLogQuery = true, KubeletCrashLoopBackOffMax = true } }
kubelet = { cgroupsPerQOS = false, enforceNodeAllocatable = [] }
kubelet = { enforceNodeAllocatable = ["pods", "kube-reserved"], kubeReservedCgroup = "/system" }
kubelet.maxPod = 5
kubelet.maxpods = 5
kubelet.memorySwap.swapBehaviour = "NoSwap"
kubelet.mergeDefaultEvictionSettings = true
kubelet.maxPods = "5"
kubelet.maxPods = -1
kubelet.maxPods = 5.5
kubelet.maxPods = 50.0
kubelet.maxPods = 3000000000
kubelet.failSwapOn = "false"
kubelet.systemReserved.cpu = 1
kubelet.evictionHard = "memory.available<500Mi"
kubelet.evictionHard.memory.available = "500Mi"
kubelet.syncFrequency = 60
kubelet.imageMaximumGCAge = "7d"
kubelet.imageMaximumGCAge = "2m"
kubelet.imageGCHighThresholdPercent = 80
kubelet.imageGCHighThresholdPercent = 101
kubelet.imageGCLowThresholdPercent = 85
kubelet = { serializeImagePulls = true, maxParallelImagePulls = 2 }
kubelet.containerLogMaxFiles = 1
kubelet.containerLogMaxWorkers = 0
kubelet.containerLogMonitorInterval = "2s"
kubelet.cpuCFSQuotaPeriod = "5ms"
kubelet.crashLoopBackOff.maxContainerRestartPeriod = "5s"
kubelet.enableSystemLogQuery = true
kubelet.imagePullCredentialsVerificationPolicy = "AlwaysVerify"
kubelet.userNamespaces.idsPerPod = 70000
kubelet.enforceNodeAllocatable = ["system-reserved"]
kubelet.enforceNodeAllocatable = ["none", "pods"]
kubelet.enforceNodeAllocatable = ["pods", "pods"]
kubelet.cgroupsPerQOS = false
kubelet.systemCgroups = "/system"
kubelet.reservedSystemCPUs = "0 1"
kubelet = { reservedSystemCPUs = "0", kubeReservedCgroup = "/system" }
kubelet.reservedMemory = [{ numaNode = 0, limits.memory = "1GB" }]
kubelet.reservedMemory = [{ numaNode = 0, limits.cpu = "1" }]
kubelet.topologyManagerPolicy = "single-numa"
kubelet.memoryThrottlingFactor = 0
kubelet.podLogsDir = "/var/log/pods/"
kubelet.runOnce = true
kubelet.showHiddenMetricsForVersion = "1.20"
kubelet.tlsMinVersion = "TLS12"
kubelet.tlsCipherSuites = ["ECDHE-RSA-AES128-GCM-SHA256"]
kubelet.logging.format = "xml"
kubelet.logging.flushFrequency = "soon"
kubelet.logging.options.text.splitStream = true
kubelet.logging.options.json.splitStream = true
kubelet.featureGates.InTreePluginAWSUnregister = true
kubelet.featureGates.NodeSwap = false
kubelet.featureGates.MemoryQoS = "true"
kube_proxy = { metricsBindAddress = "0.0.0.0", healthzBindAddress = "[::]:10256", nodePortAddresses = ["primary"],
 nftables = { masqueradeAll = true, syncPeriod = "1s" }, conntrack = { min = 9, udpTimeout = "1m", tcpBeLiberal = true },
 detectLocalMode = "ClusterCIDR", clusterCIDR = "10.0.0.0/8,fd00::/48" }
kube_proxy.conntrack.maxPerCpu = 1
kube_proxy.conntrack.min = -1
kube_proxy.conntrackMin = 1
kube_proxy.metricsBindAddress = ":10249"
kube_proxy.nodePortAddresses = ["192.0.2.1"]
kube_proxy.nodePortAddresses = ["primary", "192.0.2.0/24"]
kube_proxy.nftables.minSyncPeriod = "31s"
kube_proxy.nftables.masqueradeBit = 32
kube_proxy.detectLocalMode = "InterfaceNamePrefix"
kube_proxy = { detectLocalMode = "ClusterCIDR", clusterCIDR = "10.0.0.0/8,11.0.0.0/8" }
kube_proxy.featureGates.NFTablesProxyMode = false
kube_proxy.featureGates.Unknown = false
"#;

struct Programs {
    folder: PathBuf,
    version: Version,
}

impl Programs {
    fn get() -> Self {
        let pinned = || {
            let tools = Inputs::pinned(&Options::default()).unwrap().tools(&["kubernetes-node".into()]).unwrap();
            tools.path("kubernetes-node").join("bin")
        };
        let folder = std::env::var_os("BILLET_TEST_KUBERNETES").map_or_else(pinned, PathBuf::from);
        let said = Command::new(folder.join("kubelet")).arg("--version").output().unwrap().stdout;
        let version = String::from_utf8(said).unwrap().trim_start_matches("Kubernetes ").parse().unwrap();
        Self { folder, version }
    }

    /// Runs a program as far as its checks go, and returns its log too. Neither gets to changing anything.
    fn ask(&self, is_kubelet: bool, fields: &Value) -> (Verdict, String) {
        let scratch = Scratch::new().unwrap();
        let (program, arguments, mut settings, passed) = if is_kubelet {
            let settings = json!({ "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration" });
            // Without an API server, it stops just after its checks.
            ("kubelet", &["--root-dir=.", "--cert-dir=."][..], settings, "no client provided")
        } else {
            let settings = json!({ "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": "nftables" });
            ("kube-proxy", &["--write-config-to=out"][..], settings, "Wrote configuration")
        };
        overlay(&mut settings, fields);
        std::fs::write(scratch.path().join("settings.json"), settings.to_string()).unwrap();
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net"]).arg(self.folder.join(program)).arg("--config=settings.json");
        let output = command.args(arguments).current_dir(scratch.path()).output().expect("install util-linux");
        let log = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(!log.starts_with("unshare:"), "{log}");
        let verdict = match (log.contains(passed), log.contains("unknown field")) {
            (false, _) => Verdict::Exits,
            (true, true) => Verdict::Ignores,
            (true, false) => Verdict::Follows,
        };
        (verdict, log)
    }
}

#[test]
fn billet_and_the_programs_agree_on_each_config() {
    let programs = Programs::get();
    let mut disagreements = Vec::new();
    for case in CASES.trim().replace("\n ", " ").lines() {
        let source = Source::parse("f", format!("version = 1\n{case}").as_bytes()).unwrap();
        let config = source.config();
        let faults = config.component_faults(Some(&programs.version));
        let ours = match faults.iter().map(|fault| fault.is_fatal).max() {
            None => Verdict::Follows,
            Some(false) => Verdict::Ignores,
            Some(true) => Verdict::Exits,
        };
        let is_kubelet = config.kube_proxy.is_empty();
        let (theirs, log) =
            programs.ask(is_kubelet, &json!(if is_kubelet { &config.kubelet } else { &config.kube_proxy }));
        if ours != theirs {
            disagreements.push(format!("{case}\nBillet: {faults:?}\nThe program: {theirs:?}\n{log}"));
        }
    }
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n"));
}

#[test]
fn the_table_of_feature_gates_is_that_of_the_programs() {
    let programs = Programs::get();
    let gates = feature_gates(&programs.version);
    assert!(!gates.is_empty(), "add {} to api/src/config/components/feature-gates.txt", programs.version);
    let may_be = |name: &str, on: bool, version| billet_api::config::check_feature_gate(name, on, version).is_ok();
    assert!(gates.iter().all(|(name, default)| may_be(name, *default, Some(&programs.version))));

    // Every gate that is not locked gets the other value, and the locked ones their own.
    let mut all = json!({});
    for (name, default) in &gates {
        let is_free = *name != "NFTablesProxyMode" && may_be(name, !default, Some(&programs.version));
        all[*name] = json!(*default != is_free);
    }
    for is_kubelet in [true, false] {
        let (verdict, log) = programs.ask(is_kubelet, &json!({ "featureGates": all }));
        assert_eq!(verdict, Verdict::Follows, "{log}");
    }

    let help = Command::new(programs.folder.join("kubelet")).arg("--help").output().unwrap().stdout;
    let help = String::from_utf8(help).unwrap();
    let listed: Vec<(&str, &str)> = help.lines().filter_map(|line| line.trim().split_once("=true|false (")).collect();
    assert!(listed.len() > 100);
    for (name, about) in listed {
        assert!(gates.contains(&(name, about.contains("default=true"))), "{name}");
    }
}

#[test]
fn a_config_with_no_version_is_checked_for_the_pinned_one() {
    let pinned = Inputs::pinned(&Options::default()).unwrap().pin("kubernetes-node").unwrap().version.parse().unwrap();
    let unknown = |version| billet_api::config::check_feature_gate("Unknown", true, version);
    assert_eq!(unknown(None), unknown(Some(&pinned)));
}
