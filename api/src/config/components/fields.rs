//! The fields of KubeletConfiguration (v1beta1) and KubeProxyConfiguration (v1alpha1), and the values that each takes.
//!
//! Fields that the agent sets itself are not here, since no config may have them.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use self::Type::{Bool, Choice, Duration, Format, Ignored, Integer, List, Map, NumberOr, Since, Table, Text};
use super::Minor;
use super::units::{is_cpu_list, percentage, quantity};

pub(super) enum Type {
    Bool,
    Text,
    /// A number, or a text of this type.
    NumberOr(&'static Self),
    /// The least and the most.
    Integer(i64, i64),
    /// Above 0, and at most 1.
    Fraction,
    /// The least and the most, in seconds.
    Duration(f64, f64),
    /// One of these words, which spaces part.
    Choice(&'static str),
    /// A text that passes a test, and the description of one that does.
    Format(fn(&str) -> bool, &'static str),
    List(&'static Self),
    /// Its keys, which spaces part. With none, any key will do.
    Map(&'static str, &'static Self),
    Table(&'static [(&'static str, Self)]),
    /// The first version that has the field.
    Since(Minor, &'static Self),
    /// Why the field does nothing on a Billet host.
    Ignored(&'static str),
}

/// A later version may have more fields.
pub(super) const NEWEST: Minor = 37;

const MAX: i64 = i32::MAX as i64;
const INT32: Type = Integer(i32::MIN as i64, MAX);
const INT64: Type = Integer(i64::MIN, i64::MAX);
const COUNT: Type = Integer(0, MAX);
const PORT: Type = Integer(0, 65535);
const BIT: Type = Integer(0, 31);
const OOM_SCORE: Type = Integer(-1000, 1000);
const ANY_DURATION: Type = Duration(f64::NEG_INFINITY, f64::INFINITY);
const PERIOD: Type = Duration(0.0, f64::INFINITY);
const GATES: Type = Map("", &Bool);

const SIGNALS: &str = "allocatableMemory.available containerfs.available containerfs.inodesFree imagefs.available \
    imagefs.inodesFree memory.available nodefs.available nodefs.inodesFree pid.available";
const THRESHOLDS: Type = Map(SIGNALS, &Format(is_threshold, "a percentage, or an amount above 0 such as \"500Mi\""));
const AMOUNT: Type = Format(is_amount, "an amount in quotes, such as \"500Mi\", \"2G\" or \"100m\"");
const RESERVED: Type = Map("cpu ephemeral-storage memory pid", &AMOUNT);
const TRUTH: Type = Choice("true false True False TRUE FALSE t f T F 1 0");
const BIND_ADDRESS: Type = Format(is_bind_address, "an address, with a port or without, such as \"0.0.0.0:10249\"");

const CIPHER_SUITES: &str = "TLS_AES_128_GCM_SHA256 TLS_AES_256_GCM_SHA384 TLS_CHACHA20_POLY1305_SHA256 \
    TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA256 \
    TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256 TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA \
    TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384 TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305 \
    TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256 TLS_ECDHE_ECDSA_WITH_RC4_128_SHA \
    TLS_ECDHE_RSA_WITH_3DES_EDE_CBC_SHA TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256 \
    TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256 TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384 \
    TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305 TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256 TLS_ECDHE_RSA_WITH_RC4_128_SHA \
    TLS_RSA_WITH_3DES_EDE_CBC_SHA TLS_RSA_WITH_AES_128_CBC_SHA TLS_RSA_WITH_AES_128_CBC_SHA256 \
    TLS_RSA_WITH_AES_128_GCM_SHA256 TLS_RSA_WITH_AES_256_CBC_SHA TLS_RSA_WITH_AES_256_GCM_SHA384 \
    TLS_RSA_WITH_RC4_128_SHA";
const CPU_MANAGER_OPTIONS: &str = "align-by-socket distribute-cpus-across-cores distribute-cpus-across-numa \
    full-pcpus-only prefer-align-cpus-by-uncorecache strict-cpu-reservation";
const ENFORCEMENTS: &str =
    "pods none system-reserved system-reserved-compressible kube-reserved kube-reserved-compressible";
const VERIFICATION_POLICIES: &str = "AlwaysVerify NeverVerify NeverVerifyAllowlistedImages NeverVerifyPreloadedImages";

const LOG_OUTPUT: Type = Table(&[("infoBufferSize", NumberOr(&AMOUNT)), ("splitStream", Bool)]);
const LOGGING: Type = Table(&[
    ("flushFrequency", NumberOr(&PERIOD)),
    ("format", Choice("text json")),
    ("options", Table(&[("json", LOG_OUTPUT), ("text", LOG_OUTPUT)])),
    ("verbosity", COUNT),
    ("vmodule", List(&Table(&[("filePattern", Text), ("verbosity", COUNT)]))),
]);
const NEEDS_SYSTEMD: Type =
    Ignored("kubelet needs systemd for it; the agent stops pods, within shutdown.grace_seconds");

pub(super) const KUBELET: Type = Table(&[
    ("address", Text),
    ("allowedUnsafeSysctls", List(&Format(is_namespaced, "a sysctl that pods have their own of, such as \"net.*\""))),
    ("cgroupRoot", Text),
    ("cgroupsPerQOS", Bool),
    ("configMapAndSecretChangeDetectionStrategy", Choice("Get Cache Watch")),
    ("containerLogMaxFiles", Integer(2, MAX)),
    ("containerLogMaxSize", Format(|text| quantity(text).is_some(), "a size in quotes, such as \"10Mi\"")),
    ("containerLogMaxWorkers", Integer(1, MAX)),
    ("containerLogMonitorInterval", Duration(3.0, f64::INFINITY)),
    ("contentType", Text),
    ("cpuCFSQuota", Bool),
    ("cpuCFSQuotaPeriod", Duration(0.001, 1.0)),
    ("cpuManagerPolicy", Choice("none static")),
    ("cpuManagerPolicyOptions", Map(CPU_MANAGER_OPTIONS, &TRUTH)),
    ("cpuManagerReconcilePeriod", ANY_DURATION),
    ("crashLoopBackOff", Table(&[("maxContainerRestartPeriod", Duration(1.0, 300.0))])),
    ("defaultPodSysctls", Since(37, &Map("", &Text))),
    ("enableContentionProfiling", Bool),
    ("enableControllerAttachDetach", Bool),
    ("enableDebugFlagsHandler", Bool),
    ("enableDebuggingHandlers", Bool),
    ("enableProfilingHandler", Bool),
    ("enableServer", Bool),
    ("enableSystemLogHandler", Bool),
    ("enableSystemLogQuery", Bool),
    ("enforceNodeAllocatable", List(&Choice(ENFORCEMENTS))),
    ("eventBurst", COUNT),
    ("eventRecordQPS", COUNT),
    ("evictionHard", THRESHOLDS),
    ("evictionMaxPodGracePeriod", INT32),
    (
        "evictionMinimumReclaim",
        Map(SIGNALS, &Format(is_reclaim, "a percentage above 0, or an amount such as \"500Mi\"")),
    ),
    ("evictionPressureTransitionPeriod", ANY_DURATION),
    ("evictionSoft", THRESHOLDS),
    ("evictionSoftGracePeriod", Map(SIGNALS, &PERIOD)),
    ("failCgroupV1", Bool),
    ("failSwapOn", Bool),
    ("featureGates", GATES),
    ("fileCheckFrequency", PERIOD),
    ("hairpinMode", Choice("promiscuous-bridge hairpin-veth none")),
    ("healthzBindAddress", Text),
    ("healthzPort", PORT),
    ("httpCheckFrequency", PERIOD),
    ("imageGCHighThresholdPercent", Integer(0, 100)),
    ("imageGCLowThresholdPercent", Integer(0, 100)),
    ("imageMaximumGCAge", PERIOD),
    ("imageMinimumGCAge", PERIOD),
    ("imagePullCredentialsVerificationPolicy", Since(33, &Choice(VERIFICATION_POLICIES))),
    ("imageServiceEndpoint", Text),
    ("iptablesDropBit", BIT),
    ("iptablesMasqueradeBit", BIT),
    ("kernelMemcgNotification", Bool),
    ("kubeAPIBurst", COUNT),
    ("kubeAPIQPS", COUNT),
    ("kubeReserved", RESERVED),
    ("kubeReservedCgroup", Text),
    ("kubeletCgroups", Text),
    ("localStorageCapacityIsolation", Bool),
    ("logging", LOGGING),
    ("makeIPTablesUtilChains", Bool),
    ("maxOpenFiles", Integer(0, i64::MAX)),
    ("maxParallelImagePulls", Integer(1, MAX)),
    ("maxPods", COUNT),
    ("memoryManagerPolicy", Choice("None Static")),
    ("memoryReservationPolicy", Since(36, &Choice("None TieredReservation"))),
    ("memorySwap", Table(&[("swapBehavior", Choice("NoSwap LimitedSwap"))])),
    ("memoryThrottlingFactor", Type::Fraction),
    ("mergeDefaultEvictionSettings", Since(33, &Bool)),
    ("nodeLeaseDurationSeconds", COUNT),
    ("nodeStatusMaxImages", Integer(-1, MAX)),
    ("nodeStatusReportFrequency", ANY_DURATION),
    ("nodeStatusUpdateFrequency", PERIOD),
    ("oomScoreAdj", OOM_SCORE),
    ("podCIDR", Ignored("in a cluster, the pod range is the Node's")),
    ("podLogsDir", Format(is_clean_path, "a full path in ASCII, with no slash at its end")),
    ("podPidsLimit", INT64),
    ("podsPerCore", COUNT),
    ("port", PORT),
    ("preloadedImagesVerificationAllowlist", Since(33, &List(&Text))),
    ("protectKernelDefaults", Bool),
    ("providerID", Text),
    ("qosReserved", Map("memory", &Format(is_whole_percentage, "a percentage such as \"50%\""))),
    ("readOnlyPort", PORT),
    ("registerNode", Bool),
    ("registryBurst", COUNT),
    ("registryPullQPS", COUNT),
    (
        "reservedMemory",
        List(&Table(&[("limits", Map("hugepages-1Gi hugepages-2Mi memory", &NumberOr(&AMOUNT))), ("numaNode", COUNT)])),
    ),
    ("reservedSystemCPUs", Format(is_cpu_list, "a list of CPUs in quotes, such as \"0-1,8\"")),
    ("resolvConf", Text),
    ("runOnce", Bool),
    ("runtimeRequestTimeout", PERIOD),
    ("seccompDefault", Bool),
    ("serializeImagePulls", Bool),
    ("showHiddenMetricsForVersion", Text),
    ("shutdownGracePeriod", NEEDS_SYSTEMD),
    ("shutdownGracePeriodByPodPriority", NEEDS_SYSTEMD),
    ("shutdownGracePeriodCriticalPods", NEEDS_SYSTEMD),
    ("singleProcessOOMKill", Bool),
    ("staticPodPath", Text),
    ("staticPodURL", Text),
    ("staticPodURLHeader", Map("", &List(&Text))),
    ("streamingConnectionIdleTimeout", ANY_DURATION),
    ("syncFrequency", PERIOD),
    ("systemCgroups", Text),
    ("systemReserved", RESERVED),
    ("systemReservedCgroup", Text),
    ("tlsCipherSuites", List(&Choice(CIPHER_SUITES))),
    ("tlsCurvePreferences", Since(36, &List(&INT32))),
    ("tlsMinVersion", Choice("VersionTLS10 VersionTLS11 VersionTLS12 VersionTLS13")),
    ("topologyManagerPolicy", Choice("none best-effort restricted single-numa-node")),
    ("topologyManagerPolicyOptions", Map("max-allowable-numa-nodes prefer-closest-numa-nodes", &Text)),
    ("topologyManagerScope", Choice("container pod")),
    ("tracing", Table(&[("endpoint", Text), ("samplingRatePerMillion", Integer(0, 1_000_000))])),
    ("userNamespaces", Since(33, &Table(&[("idsPerPod", Integer(65536, u32::MAX as i64))]))),
    ("volumePluginDir", Text),
    ("volumeStatsAggPeriod", ANY_DURATION),
]);

const OTHER_MODE: Type = Ignored("kube-proxy runs in nftables mode; see kube_proxy.nftables");
const FOR_WINDOWS: Type = Ignored("it is for Windows");

pub(super) const KUBE_PROXY: Type = Table(&[
    ("bindAddressHardFail", Bool),
    ("clusterCIDR", Format(is_dual_stack, "a range, or one of each family with a comma between")),
    ("configSyncPeriod", PERIOD),
    (
        "conntrack",
        Table(&[
            ("maxPerCore", COUNT),
            ("min", COUNT),
            ("tcpBeLiberal", Bool),
            ("tcpCloseWaitTimeout", PERIOD),
            ("tcpEstablishedTimeout", PERIOD),
            ("udpStreamTimeout", PERIOD),
            ("udpTimeout", PERIOD),
        ]),
    ),
    ("detectLocal", Table(&[("bridgeInterface", Text), ("interfaceNamePrefix", Text)])),
    ("detectLocalMode", Choice("BridgeInterface ClusterCIDR InterfaceNamePrefix NodeCIDR")),
    ("enableProfiling", Bool),
    ("featureGates", GATES),
    ("healthzBindAddress", BIND_ADDRESS),
    ("iptables", OTHER_MODE),
    ("ipvs", OTHER_MODE),
    ("logging", LOGGING),
    ("metricsBindAddress", BIND_ADDRESS),
    (
        "nftables",
        Table(&[("masqueradeAll", Bool), ("masqueradeBit", BIT), ("minSyncPeriod", PERIOD), ("syncPeriod", PERIOD)]),
    ),
    ("nodePortAddresses", List(&Format(is_node_port_range, "a range such as \"192.0.2.0/24\", or \"primary\""))),
    ("oomScoreAdj", OOM_SCORE),
    ("portRange", Ignored("kube-proxy no longer reads it")),
    ("showHiddenMetricsForVersion", Text),
    ("windowsRunAsService", FOR_WINDOWS),
    ("winkernel", FOR_WINDOWS),
]);

fn is_amount(text: &str) -> bool {
    quantity(text).is_some_and(|amount| amount >= 0.0)
}

fn is_threshold(text: &str) -> bool {
    percentage(text).is_some_and(|share| (0.0..=100.0).contains(&share))
        || quantity(text).is_some_and(|amount| amount > 0.0)
}

fn is_reclaim(text: &str) -> bool {
    percentage(text).is_some_and(|share| share > 0.0) || is_amount(text)
}

fn is_whole_percentage(text: &str) -> bool {
    text.strip_suffix('%').and_then(|share| share.parse::<u8>().ok()).is_some_and(|share| share <= 100)
}

fn is_namespaced(sysctl: &str) -> bool {
    const STARTS: &str = "fs.mqueue. kernel.domainname kernel.hostname kernel.msg kernel.sem kernel.shm net. user.";
    STARTS.split(' ').any(|start| sysctl.replace('/', ".").starts_with(start))
}

fn is_clean_path(text: &str) -> bool {
    let is_clean = |rest: &str| rest.split('/').all(|part| !matches!(part, "" | "." | ".."));
    text.is_ascii() && text.strip_prefix('/').is_some_and(is_clean)
}

fn is_bind_address(text: &str) -> bool {
    text.parse::<IpAddr>().is_ok() || text.parse::<SocketAddr>().is_ok_and(|address| address.port() != 0)
}

fn is_dual_stack(text: &str) -> bool {
    let ranges: Result<Vec<IpNet>, _> = text.split(',').map(str::parse).collect();
    matches!(ranges.as_deref(), Ok([_] | [IpNet::V4(_), IpNet::V6(_)] | [IpNet::V6(_), IpNet::V4(_)]))
}

fn is_node_port_range(text: &str) -> bool {
    text == "primary" || text.parse::<IpNet>().is_ok()
}
