//! Fields that depend on each other. A field that is not set has the default of Kubernetes or of the agent.

use serde_json::Value;

use super::{Component, gates, units};
use crate::config::Sysctls;

/// With `protectKernelDefaults`, kubelet exits unless the kernel has these. The others that it wants are the host's
/// own.
const KERNEL_DEFAULTS: [&str; 2] = ["kernel/panic_on_oops", "vm/overcommit_memory"];

impl Component {
    /// The value at a path whose keys have slashes between them.
    fn get(&self, path: &str) -> &Value {
        path.split('/').fold(&self.settings, |value, key| &value[key])
    }

    fn text(&self, path: &str) -> &str {
        self.get(path).as_str().unwrap_or_default()
    }

    fn words(&self, path: &str) -> Vec<String> {
        self.get(path).as_array().into_iter().flatten().filter_map(Value::as_str).map(String::from).collect()
    }

    /// Kubernetes puts its default in the place of a duration of zero.
    fn seconds(&self, path: &str, default: f64) -> f64 {
        units::duration(self.text(path)).filter(|seconds| *seconds != 0.0).unwrap_or(default)
    }

    fn amount(&self, path: &str) -> Option<f64> {
        amount(self.get(path))
    }

    /// Whether it has a value other than its type's zero.
    fn is_set(&self, path: &str) -> bool {
        match self.get(path) {
            Value::Null => false,
            Value::Bool(on) => *on,
            Value::Number(number) => number.as_f64() != Some(0.0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(entries) => !entries.is_empty(),
        }
    }

    fn refuse(&mut self, path: &str, cause: impl Into<String>) {
        self.fatal(&path.replace('/', "."), cause);
    }

    /// Refuses a field if a feature gate is known to be off.
    fn needs_gate(&mut self, path: &str, gate: &str) {
        let by_default = gates::find(gate, self.minor).map(|gate| gate.default);
        let is_on = match self.settings["featureGates"][gate].as_bool() {
            // These may turn it on, by a stage that the table does not have.
            None if self.is_set("featureGates/AllAlpha") || self.is_set("featureGates/AllBeta") => None,
            given => given.or(by_default),
        };
        if self.is_set(path) && is_on == Some(false) {
            self.refuse(path, format!("it needs {}.featureGates.{gate} = true", self.table));
        }
    }

    fn needs(&mut self, path: &str, other: &str) {
        if self.is_set(path) && !self.is_set(other) {
            self.refuse(path, format!("it needs {}.{other} too", self.table));
        }
    }
}

fn amount(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| units::quantity(value.as_str()?))
}

pub(super) fn kubelet(kubelet: &mut Component, sysctls: &Sysctls) {
    images(kubelet);
    eviction(kubelet);
    cpu_manager(kubelet);
    memory_manager(kubelet);
    allocatable(kubelet);
    logs_and_metrics(kubelet);
    kubelet.needs("systemCgroups", "cgroupRoot");
    kubelet.needs_gate("crashLoopBackOff/maxContainerRestartPeriod", "KubeletCrashLoopBackOffMax");
    kubelet.needs_gate("enableSystemLogQuery", "NodeLogQuery");
    kubelet.needs_gate("memorySwap/swapBehavior", "NodeSwap");
    kubelet.needs_gate("tracing", "KubeletTracing");
    if kubelet.seconds("cpuCFSQuotaPeriod", 0.1) != 0.1 {
        kubelet.needs_gate("cpuCFSQuotaPeriod", "CustomCPUCFSQuotaPeriod");
    }
    if kubelet.is_set("enableSystemLogQuery") && *kubelet.get("enableSystemLogHandler") == false {
        kubelet.refuse("enableSystemLogQuery", "it needs kubelet.enableSystemLogHandler = true");
    }
    if kubelet.is_set("runOnce") {
        kubelet.refuse("runOnce", "kubelet no longer has this mode");
    }
    if kubelet.minor >= 33 && kubelet.amount("userNamespaces/idsPerPod").is_some_and(|count| count % 65536.0 != 0.0) {
        kubelet.refuse("userNamespaces/idsPerPod", "it must be a multiple of 65536");
    }
    let is_on = |name: &&str| sysctls.0.get(*name).is_some_and(|value| value == "1");
    if kubelet.is_set("protectKernelDefaults") && !KERNEL_DEFAULTS.iter().all(is_on) {
        let cause =
            "kubelet exits after a reboot unless [sysctls] has kernel.panic_on_oops = 1 and vm.overcommit_memory = 1";
        kubelet.refuse("protectKernelDefaults", cause);
    }
}

fn images(kubelet: &mut Component) {
    const HIGH: &str = "imageGCHighThresholdPercent";
    const LOW: &str = "imageGCLowThresholdPercent";
    match (kubelet.get(LOW).as_f64(), kubelet.get(HIGH).as_f64()) {
        (None, Some(high)) if high <= 80.0 => {
            kubelet.refuse(HIGH, format!("it must be above {LOW}, which is 80 by default; set that too"));
        }
        (Some(low), None) if low >= 85.0 => {
            kubelet.refuse(LOW, format!("it must be below {HIGH}, which is 85 by default; set that too"));
        }
        (Some(low), Some(high)) if low >= high => {
            kubelet.refuse(HIGH, format!("it must be above {LOW}, which is {low}"))
        }
        _ => {}
    }
    let least_age = kubelet.seconds("imageMinimumGCAge", 120.0);
    if kubelet.seconds("imageMaximumGCAge", f64::INFINITY) <= least_age {
        kubelet.refuse("imageMaximumGCAge", format!("it must be above imageMinimumGCAge, which is {least_age}s"));
    }
    if kubelet.seconds("imageMaximumGCAge", 0.0) != 0.0 {
        kubelet.needs_gate("imageMaximumGCAge", "ImageMaximumGCAge");
    }
    if kubelet.is_set("serializeImagePulls") && kubelet.amount("maxParallelImagePulls").is_some_and(|most| most > 1.0) {
        kubelet.refuse("maxParallelImagePulls", "it needs kubelet.serializeImagePulls = false");
    }
    const POLICY: &str = "imagePullCredentialsVerificationPolicy";
    const ALLOWLIST: &str = "preloadedImagesVerificationAllowlist";
    kubelet.needs_gate(POLICY, "KubeletEnsureSecretPulledImages");
    if kubelet.minor >= 33 && kubelet.is_set(ALLOWLIST) && kubelet.text(POLICY) != "NeverVerifyAllowlistedImages" {
        kubelet.refuse(ALLOWLIST, format!("it needs kubelet.{POLICY} = \"NeverVerifyAllowlistedImages\""));
    }
}

fn eviction(kubelet: &mut Component) {
    let soft = kubelet.get("evictionSoft").as_object().cloned().unwrap_or_default();
    for (signal, threshold) in soft {
        // These two switch a threshold off.
        let is_used = threshold.as_str().is_some_and(|threshold| !["0%", "100%"].contains(&threshold));
        if is_used && kubelet.get("evictionSoftGracePeriod")[&signal].is_null() {
            kubelet
                .fatal(&format!("evictionSoft.{signal}"), "it needs the same key in kubelet.evictionSoftGracePeriod");
        }
    }
}

fn cpu_manager(kubelet: &mut Component) {
    let is_static = kubelet.text("cpuManagerPolicy") == "static";
    // Where the config gives no amount, the agent reserves some.
    let amounts: Vec<f64> =
        ["systemReserved/cpu", "kubeReserved/cpu"].iter().filter_map(|path| kubelet.amount(path)).collect();
    if is_static && !kubelet.is_set("reservedSystemCPUs") && !amounts.is_empty() && amounts.iter().sum::<f64>() == 0.0 {
        kubelet
            .refuse("cpuManagerPolicy", "\"static\" needs some CPU in systemReserved or kubeReserved, which reserve 0");
    }
    if !is_static && kubelet.is_set("cpuManagerPolicyOptions") {
        kubelet.refuse("cpuManagerPolicyOptions", "it needs kubelet.cpuManagerPolicy = \"static\"");
    }
    for option in ["align-by-socket", "distribute-cpus-across-cores"] {
        kubelet.needs_gate(&format!("cpuManagerPolicyOptions/{option}"), "CPUManagerPolicyAlphaOptions");
    }
    if kubelet.is_set("reservedSystemCPUs")
        && (kubelet.is_set("systemReservedCgroup") || kubelet.is_set("kubeReservedCgroup"))
    {
        kubelet.refuse("reservedSystemCPUs", "it cannot go with systemReservedCgroup or kubeReservedCgroup");
    }
}

/// The static memory manager wants all reserved memory assigned to NUMA nodes, to the byte.
fn memory_manager(kubelet: &mut Component) {
    if kubelet.text("memoryManagerPolicy") != "Static" {
        return;
    }
    let nodes = kubelet.get("reservedMemory").as_array().into_iter().flatten();
    let assigned: f64 = nodes.filter_map(|node| amount(&node["limits"]["memory"])).sum();
    if assigned == 0.0 {
        return kubelet.refuse("memoryManagerPolicy", "\"Static\" needs memory in kubelet.reservedMemory");
    }
    // The agent's defaults for these depend on the machine, so only a host can tell whether the sum is right.
    let Some(system) = kubelet.amount("systemReserved/memory") else { return };
    let Some(threshold) = kubelet.amount("evictionHard/memory.available") else { return };
    let reserved = system + threshold + kubelet.amount("kubeReserved/memory").unwrap_or_default();
    if assigned != reserved {
        let cause = format!(
            "its memory must add up to that of systemReserved, kubeReserved and evictionHard, which is {reserved} bytes, \
             not {assigned}"
        );
        kubelet.refuse("reservedMemory", cause);
    }
}

fn allocatable(kubelet: &mut Component) {
    const FIELD: &str = "enforceNodeAllocatable";
    let enforced = if kubelet.get(FIELD).is_null() { vec!["pods".into()] } else { kubelet.words(FIELD) };
    for (kind, cgroup) in [("system-reserved", "systemReservedCgroup"), ("kube-reserved", "kubeReservedCgroup")] {
        match enforced.iter().filter(|word| word.starts_with(kind)).count() {
            0 => {}
            1 => kubelet.needs(FIELD, cgroup),
            _ => kubelet.refuse(FIELD, format!("it may have only one of {kind} and {kind}-compressible")),
        }
    }
    let has_none = enforced.iter().any(|word| word == "none");
    if has_none && enforced.len() > 1 {
        kubelet.refuse(FIELD, "\"none\" must stand alone");
    }
    if enforced.iter().filter(|word| *word == "pods").count() > 1 {
        kubelet.refuse(FIELD, "it has \"pods\" twice");
    }
    if *kubelet.get("cgroupsPerQOS") == false && !has_none && !enforced.is_empty() {
        kubelet.refuse("cgroupsPerQOS", format!("false needs kubelet.{FIELD} = []"));
    }
}

fn logs_and_metrics(component: &mut Component) {
    const HIDDEN: &str = "showHiddenMetricsForVersion";
    let previous = format!("1.{}", component.minor.saturating_sub(1));
    if component.is_set(HIDDEN) && component.text(HIDDEN) != previous {
        component.refuse(HIDDEN, format!("Kubernetes 1.{} takes only \"{previous}\"", component.minor));
    }
    if component.text("logging/format") == "json" {
        component.needs_gate("logging/format", "LoggingBetaOptions");
        if component.is_set("logging/vmodule") {
            component.refuse("logging/vmodule", "it works only with the format \"text\"");
        }
    }
}

pub(super) fn kube_proxy(proxy: &mut Component) {
    logs_and_metrics(proxy);
    let period = proxy.seconds("nftables/syncPeriod", 30.0);
    let least = proxy.seconds("nftables/minSyncPeriod", 1.0);
    if least > period {
        let field = if proxy.is_set("nftables/minSyncPeriod") { "minSyncPeriod" } else { "syncPeriod" };
        let cause = format!("minSyncPeriod, {least}s, may not be above syncPeriod, {period}s");
        proxy.refuse(&format!("nftables/{field}"), cause);
    }
    let addresses = proxy.words("nodePortAddresses");
    if addresses.len() > 1 && addresses.iter().any(|word| word == "primary") {
        proxy.refuse("nodePortAddresses", "\"primary\" must stand alone");
    }
    if proxy.text("detectLocalMode") == "InterfaceNamePrefix" && !proxy.is_set("detectLocal/interfaceNamePrefix") {
        proxy.refuse("detectLocalMode", "it needs kube_proxy.detectLocal.interfaceNamePrefix too");
    }
    // Later versions have locked it, which is found with the other gates.
    if proxy.minor < 33 && *proxy.get("featureGates/NFTablesProxyMode") == false {
        proxy.refuse("featureGates/NFTablesProxyMode", "kube-proxy runs in nftables mode");
    }
}
