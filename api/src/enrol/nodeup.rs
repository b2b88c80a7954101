//! Turns the config that kOps makes for its nodeup into a site config.

use serde_json::{Map, Value, json};

use super::logins;
use crate::config::{Layer, RemoteConfig, Source, VERSION, check_feature_gate, overlay};
use crate::text;
use crate::version::Version;

pub const ORIGIN: &str = "kOps's node config";

/// kubelet settings that kOps and KubeletConfiguration spell alike.
const ALIKE: &str = "allowedUnsafeSysctls containerLogMaxFiles containerLogMaxSize cpuCFSQuota cpuCFSQuotaPeriod \
    cpuManagerPolicy enableDebuggingHandlers eventBurst evictionMaxPodGracePeriod \
    evictionPressureTransitionPeriod hairpinMode imageGCHighThresholdPercent imageGCLowThresholdPercent \
    imageMaximumGCAge imageMinimumGCAge kernelMemcgNotification kubeReserved maxParallelImagePulls maxPods \
    nodeStatusUpdateFrequency podPidsLimit readOnlyPort registryBurst registryPullQPS \
    runtimeRequestTimeout seccompDefault serializeImagePulls streamingConnectionIdleTimeout systemReserved \
    tlsCipherSuites tlsMinVersion topologyManagerPolicy volumeStatsAggPeriod";
/// What kOps fills in for the way that it installs and runs the programs. Billet has its own, so they go unremarked.
const PLUMBING: &str = "anonymousAuth authenticationTokenWebhook authorizationMode cgroupDriver cgroupRoot \
    cpuRequest enabled image kubeconfigPath logLevel podInfraContainerImage podManifestPath protectKernelDefaults \
    registerSchedulable runc sandboxImage shutdownGracePeriod shutdownGracePeriodCriticalPods version \
    volumePluginDirectory";

/// kOps gives this to every worker's config, and its own nodeup does not pass it to kubelet either.
const ROLE_LABEL: &str = "node-role.kubernetes.io/node";

struct Translation<'a> {
    /// That of the host's kubelet and kube-proxy.
    version: Option<&'a Version>,
    config: Value,
    left_out: Vec<String>,
}

fn is_among(list: &str, key: &str) -> bool {
    list.split(' ').any(|known| known == key)
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null())
}

fn words(list: &Value) -> impl Iterator<Item = &str> {
    list.as_str().unwrap_or_default().split(',').map(str::trim).filter(|word| !word.is_empty())
}

/// A table from a text such as `memory.available<100Mi,nodefs.available<10%`.
fn thresholds(list: &Value) -> Value {
    let mut table = Map::new();
    for (signal, amount) in words(list).filter_map(|word| word.split_once(['<', '='])) {
        table.insert(signal.into(), amount.into());
    }
    table.into()
}

impl Translation<'_> {
    /// A value that a site config may not have is left out by itself, so that it takes no other with it.
    fn set(&mut self, what: &str, path: &[&str], value: Value) {
        let mut candidate = self.config.clone();
        overlay(&mut candidate, &path.iter().rfold(value, |inner, key| json!({ *key: inner })));
        match toml::to_string(&candidate).is_ok_and(|text| Source::parse_part(ORIGIN, text.as_bytes()).is_ok()) {
            true => self.config = candidate,
            false => self.left_out.push(what.into()),
        }
    }

    fn pass_over(&mut self, part: &str, key: &str) {
        if !is_among(PLUMBING, key) {
            self.left_out.push(format!("{part}.{key}"));
        }
    }

    /// One at a time, so that a taint that cannot be read takes no other with it.
    fn taints(&mut self, taints: &Value) {
        for taint in taints.as_array().into_iter().flatten() {
            let mut all = self.config["node"]["taints"].as_array().cloned().unwrap_or_default();
            all.push(taint.clone());
            self.set(&format!("the taint {taint}"), &["node", "taints"], all.into());
        }
    }

    /// The cluster may be newer than the host, whose programs exit at a gate that they do not know.
    fn gates(&mut self, table: &str, what: &str, gates: &Value) {
        for (name, value) in fields(gates) {
            // kOps writes each truth value as text, which Go reads in all of these forms.
            let is_on = ["true", "t", "1"].contains(&value.as_str().unwrap_or_default().to_lowercase().as_str());
            let what = format!("{what}.{name}");
            match check_feature_gate(name, is_on, self.version) {
                Ok(()) => self.set(&what, &[table, "featureGates", name], is_on.into()),
                Err(_) => self.left_out.push(what),
            }
        }
    }

    fn kubelet(&mut self, key: &str, value: &Value) {
        let what = &format!("kubelet.{key}");
        match key {
            "clusterDNS" => self.set(what, &["cluster", "dns"], words(value).collect()),
            "clusterDomain" => self.set(what, &["cluster", "domain"], value.clone()),
            "taints" => self.taints(value),
            "eventQPS" => self.set(what, &["kubelet", "eventRecordQPS"], value.clone()),
            "nodeLabels" => fields(value).filter(|(label, _)| *label != ROLE_LABEL).for_each(|(label, text)| {
                self.set(&format!("the label {label}"), &["node", "labels", label], text.clone());
            }),
            "featureGates" => self.gates("kubelet", what, value),
            "evictionHard" | "evictionSoft" | "evictionSoftGracePeriod" | "evictionMinimumReclaim" => {
                self.set(what, &["kubelet", key], thresholds(value));
            }
            _ if is_among(ALIKE, key) => self.set(what, &["kubelet", key], value.clone()),
            _ => self.pass_over("kubelet", key),
        }
    }

    fn proxy(&mut self, key: &str, value: &Value) {
        let what = &format!("kubeProxy.{key}");
        match key {
            "clusterCIDR" => self.set(what, &["cluster", "pod_cidrs"], words(value).collect()),
            "featureGates" => self.gates("kube_proxy", what, value),
            "metricsBindAddress" => self.set(what, &["kube_proxy", key], value.clone()),
            "conntrackMaxPerCore" => self.set(what, &["kube_proxy", "conntrack", "maxPerCore"], value.clone()),
            "conntrackMin" => self.set(what, &["kube_proxy", "conntrack", "min"], value.clone()),
            "proxyMode" if value == "nftables" => {}
            _ => self.pass_over("kubeProxy", key),
        }
    }

    fn containerd(&mut self, key: &str, value: &Value) {
        match key {
            "registryMirrors" => fields(value).for_each(|(registry, mirrors)| {
                self.set(&format!("the mirrors of {registry}"), &["registries", registry, "mirrors"], mirrors.clone());
            }),
            _ => self.pass_over("containerd", key),
        }
    }
}

/// One layer, the logins in kOps's `dockerconfig` secret, and what has no place in either.
pub fn translate(nodeup_config: &str, docker_config: Option<&[u8]>, version: Option<&Version>) -> RemoteConfig {
    let mut all = Translation { version, config: json!({ "version": VERSION }), left_out: Vec::new() };
    let nodeup: Value = serde_json::from_str(nodeup_config).unwrap_or_default();
    if !nodeup.is_object() {
        all.left_out.push("all of it, because only a cluster whose cloud is metal sends it as JSON".into());
    } else if nodeup["KubeProxy"].is_null() {
        all.set("kubeProxy.enabled", &["cluster", "kube_proxy"], false.into());
    }
    if let Some(version) = nodeup["KubernetesVersion"].as_str() {
        all.set("kubernetesVersion", &["cluster", "kubernetes_version"], version.trim_start_matches('v').into());
    }
    if let Some(ranges) = nodeup["Networking"].get("serviceClusterIPRange") {
        all.set("serviceClusterIPRange", &["cluster", "service_cidrs"], words(ranges).collect());
    }
    fields(&nodeup["KubeletConfig"]).for_each(|(key, value)| all.kubelet(key, value));
    fields(&nodeup["KubeProxy"]).for_each(|(key, value)| all.proxy(key, value));
    fields(&nodeup["containerdConfig"]).for_each(|(key, value)| all.containerd(key, value));
    let lines = nodeup["SysctlParameters"].as_array().into_iter().flatten().filter_map(Value::as_str);
    for (name, value) in lines.filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('=')) {
        all.set(&format!("the sysctl {}", name.trim()), &["sysctls", name.trim()], value.trim().into());
    }
    let is_empty = |item: &Value| item.is_null() || item.as_array().is_some_and(Vec::is_empty);
    for key in ["FileAssets", "Hooks", "VolumeMounts", "packages"] {
        if nodeup[key].as_array().is_some_and(|items| !items.iter().all(is_empty)) {
            all.left_out.push(key.into());
        }
    }
    let registry_logins = docker_config.map(logins::from_docker_config).transpose().unwrap_or_else(|cause| {
        all.left_out.push(format!("the secret dockerconfig, because {cause}"));
        None
    });
    RemoteConfig {
        layers: vec![Layer { origin: ORIGIN.into(), text: toml::to_string(&all.config).unwrap_or_default() }],
        registry_logins: registry_logins.unwrap_or_default(),
        proxy_login: None,
        omissions: all.left_out.iter().map(|what| text::brief(what, 100)).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn read(nodeup: &str) -> (Config, String) {
        let RemoteConfig { layers, omissions, .. } = translate(nodeup, None, None);
        (layers[0].parse_remote().unwrap().config().clone(), omissions.join(", "))
    }

    #[test]
    fn kops_settings_become_those_of_kubelet_containerd_and_kube_proxy() {
        let nodeup = json!({
            "KubernetesVersion": "1.34.1",
            "Hooks": [null, []],
            "Networking": { "nonMasqueradeCIDR": "100.64.0.0/10", "serviceClusterIPRange": "100.64.0.0/13" },
            "SysctlParameters": ["# from the cluster spec", "", "vm.max_map_count = 5"],
            "KubeletConfig": {
                "cgroupDriver": "systemd",
                "clusterDNS": "100.64.0.10",
                "evictionHard": "memory.available<1Mi,nodefs.available<2%",
                "featureGates": { "ImageVolume": "true", "KubeletPSI": "false" },
                "maxPods": 50,
                "nodeLabels": { "example.org/rack": "7", "node-role.kubernetes.io/node": "" },
                "taints": ["edge=yes:NoSchedule"],
            },
            "KubeProxy": { "clusterCIDR": "100.96.0.0/11", "conntrackMin": 9, "logLevel": 2 },
            "containerdConfig": { "version": "2.1.4", "registryMirrors": { "*": ["https://mirror.test"] } },
        });
        let (config, left_out) = read(&nodeup.to_string());
        assert_eq!(left_out, "");
        let eviction = json!({ "memory.available": "1Mi", "nodefs.available": "2%" });
        let kubelet = json!({ "evictionHard": eviction, "featureGates": { "ImageVolume": true, "KubeletPSI": false }, "maxPods": 50 });
        assert_eq!((json!(config.kubelet), json!(config.kube_proxy)), (kubelet, json!({ "conntrack": { "min": 9 } })));
        let cluster = &config.cluster;
        assert_eq!(text::list([cluster.service_cidrs[0], cluster.pod_cidrs[0]]), "100.64.0.0/13, 100.96.0.0/11");
        assert_eq!((text::list(&cluster.dns), cluster.runs_kube_proxy()), ("100.64.0.10".into(), true));
        assert_eq!((&*config.node.labels["example.org/rack"], &*config.node.taints[0].key), ("7", "edge"));
        assert_eq!((config.registries.len(), &*config.sysctls.0["vm/max_map_count"]), (1, "5"));
    }

    #[test]
    fn a_gate_or_a_taint_that_the_host_cannot_take_costs_no_other() {
        let gates = json!({ "FromALaterRelease": "true", "ImageVolume": "True" });
        let nodeup = json!({
            "KubeletConfig": { "eventQPS": 7, "featureGates": gates, "taints": ["a:NoSchedule", "b:Never", "c=d:NoExecute"] },
            "KubeProxy": { "featureGates": { "FromALaterRelease": "false" } },
        });
        let (config, left_out) = read(&nodeup.to_string());
        let gates = ["kubelet", "kubeProxy"].map(|part| format!("{part}.featureGates.FromALaterRelease"));
        assert_eq!(left_out, format!("{}, the taint \"b:Never\", {}", gates[0], gates[1]));
        assert_eq!(json!(config.kubelet), json!({ "eventRecordQPS": 7, "featureGates": { "ImageVolume": true } }));
        assert_eq!(text::list(config.node.taints.iter().map(|taint| &taint.key)), "a, c");
        assert!(config.kube_proxy.is_empty());
    }

    #[test]
    fn what_cannot_be_had_is_named_and_costs_nothing_else() {
        let nodeup = json!({
            "KubeletConfig": { "clusterDNS": "nowhere", "maxPods": 5, "rootDir": "/x" },
            "Hooks": [[{ "name": "h" }]],
            "containerdConfig": { "configOverride": "x" },
        });
        let (config, left_out) = read(&nodeup.to_string());
        assert_eq!(left_out, "kubelet.clusterDNS, kubelet.rootDir, containerd.configOverride, Hooks");
        assert_eq!((config.kubelet.len(), config.cluster.runs_kube_proxy()), (1, false));
        let (config, left_out) = read("KubernetesVersion: 1.34.1\n");
        assert!(config.cluster.runs_kube_proxy() && left_out.starts_with("all of it"));
    }
}
