//! What the operator's tools refuse and a host still opens. ctl/tests/kubernetes_settings.rs asks the real programs.

use billet_api::config::{Layer, Source, check_feature_gate, parse_toml, read_toml};
use billet_api::version::Version;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// As a host reads it, which must always work.
fn source(body: &str) -> Source {
    Source::parse("f", format!("version = 1\n{body}").as_bytes()).unwrap()
}

fn check(body: &str) -> Result<(), String> {
    Source::check_strictly(&[("f", &source(body))], None).map_err(|error| error.to_string())
}

fn assert_refused(cases: &[(&str, &str)]) {
    for (body, expected) in cases {
        let error = check(body).expect_err(body);
        assert!(error.starts_with("f:2: ") && error.contains(expected), "{error}");
    }
}

#[test]
fn cfg_1_a_fault_is_named_with_its_field_and_a_way_out() {
    assert_refused(&[
        ("kubelet.maxPod = 5", "kubelet.maxPod: unknown key `maxPod`; did you mean `maxPods`?"),
        ("kubelet.max-pods = 5", "did you mean `maxPods`?"),
        ("kubelet.maxPods = '5'", "kubelet.maxPods: expected a whole number from 0 to 2147483647, not \"5\""),
        ("kubelet.evictionHard = 'memory.available<500Mi'", "kubelet.evictionHard: expected a table such as"),
        ("kubelet.evictionHard.memory.available = '1Gi'", "a key with a dot needs quotes: \"memory.available\""),
        ("kubelet.imageGCHighThresholdPercent = 70", "imageGCLowThresholdPercent, which is 80 by default"),
        ("kubelet.cpuManagerPolicy = 'Static'", "did you mean `static`?"),
        ("kubelet.featureGates.MemoryQOS = true", "has no such feature gate; did you mean `MemoryQoS`?"),
        ("kubelet.logging.vmodule = [{ verbosty = 1 }]", "kubelet.logging.vmodule[0].verbosty: unknown key"),
        ("kubelet.shutdownGracePeriod = '30s'", "shutdown.grace_seconds"),
        ("kube_proxy.conntrack.maxPerCpu = 1", "kube_proxy.conntrack.maxPerCpu: unknown key"),
        ("kube_proxy.iptables.masqueradeAll = true", "kube_proxy.iptables: it has no effect"),
    ]);
}

/// kubelet gets to these only once it has a container runtime.
#[test]
fn values_that_stop_kubelet_late_in_its_start_are_refused() {
    let reserve =
        "memoryManagerPolicy = 'Static', systemReserved.memory = '1Gi', evictionHard.'memory.available' = '100Mi'";
    let numa = |memory: &str| format!("kubelet = {{ {reserve}, reservedMemory = [{{ limits.memory = '{memory}' }}] }}");
    assert_refused(&[
        ("kubelet = { cpuManagerPolicy = 'static', systemReserved.cpu = '0' }", "needs some CPU"),
        ("kubelet.cpuManagerPolicyOptions.full-pcpus-only = 'true'", "needs kubelet.cpuManagerPolicy"),
        ("kubelet.memoryManagerPolicy = 'Static'", "needs memory in kubelet.reservedMemory"),
        (&numa("1Gi"), "must add up"),
        ("kubelet.evictionSoft.'memory.available' = '1Gi'", "evictionSoftGracePeriod"),
        ("kubelet.evictionHard.'memory.available' = '500MB'", "expected a percentage, or an amount"),
        ("kubelet.evictionHard.'nodefs.available' = '110%'", "expected a percentage, or an amount"),
        ("kubelet.evictionHard.'memory.free' = '1Gi'", "unknown key `memory.free`"),
        ("kubelet.kubeReserved.storage = '1Gi'", "Known keys: cpu, ephemeral-storage, memory, pid"),
        ("kubelet.containerLogMaxSize = '10MB'", "expected a size"),
        ("kubelet.allowedUnsafeSysctls = ['vm.swappiness']", "kubelet.allowedUnsafeSysctls[0]"),
        ("kubelet.protectKernelDefaults = true", "vm.overcommit_memory = 1"),
    ]);
    for body in [
        // The agent reserves a CPU.
        "kubelet.cpuManagerPolicy = 'static'",
        &numa("1124Mi"),
        "kubelet = { evictionSoft.'pid.available' = '10%', evictionSoftGracePeriod.'pid.available' = '1m30s' }",
        "kubelet.protectKernelDefaults = true\nsysctls = { vm.overcommit_memory = 1, kernel.panic_on_oops = 1 }",
    ] {
        assert_eq!(check(body), Ok(()));
    }
}

#[test]
fn fields_that_depend_on_each_other_are_judged_together_and_put_down_to_their_layer() {
    let low = source("kubelet.imageGCLowThresholdPercent = 60");
    let high = source("\nkubelet.imageGCHighThresholdPercent = 70");
    let other = source("kubelet.maxPods = 9");
    assert_eq!(Source::check_strictly(&[("high", &high), ("low", &low)], None), Ok(()));
    let error = Source::check_strictly(&[("a", &other), ("high", &high), ("b", &other)], None).unwrap_err();
    assert!(error.to_string().starts_with("high:3: kubelet.imageGCHighThresholdPercent: "), "{error}");
}

#[test]
fn fields_and_gates_are_those_of_the_version() {
    let version = |text: &str| text.parse::<Version>().unwrap();
    assert_eq!(check_feature_gate("NodeSwap", false, Some(&version("1.33.4"))), Ok(()));
    assert_eq!(
        check_feature_gate("NodeSwap", false, None).unwrap_err(),
        "Kubernetes 1.34 has locked this feature gate to true"
    );
    assert!(check_feature_gate("AppArmor", true, None).unwrap_err().ends_with("; 1.32 has it"));
    assert_eq!(check_feature_gate("NotYetKnown", true, Some(&version("1.40.0"))), Ok(()));
    let merge = "kubelet.mergeDefaultEvictionSettings = true";
    let older = format!("{merge}\ncluster.kubernetes_version = '1.32.3'");
    assert_eq!(check(merge), Ok(()));
    assert!(check(&older).unwrap_err().ends_with("it needs Kubernetes 1.33, and this is for 1.32"));
    assert_eq!(Source::check_strictly(&[("f", &source(&older))], Some(&version("1.33.4"))), Ok(()));
}

#[test]
fn a_host_keeps_a_config_with_faults_and_can_tell_which_are_fatal() {
    let text = "version = 1\nkubelet = { maxPod = 5, podsPerCore = -1 }\nnetwork.dns = ['192.0.2.53']".into();
    let source = Layer { origin: "stored".into(), text }.parse_remote().unwrap();
    let faults = source.config().component_faults(None);
    let found: Vec<(&str, bool)> = faults.iter().map(|fault| (&*fault.field, fault.is_fatal)).collect();
    assert_eq!(found, [("kubelet.maxPod", false), ("kubelet.podsPerCore", true)]);
}

#[test]
fn a_version_past_the_known_fields_may_have_others_but_no_typo() {
    let text = "version = 1\nkubelet = { maxPod = 5, imagePullThroughput = 1 }".into();
    let source = Layer { origin: "stored".into(), text }.parse_remote().unwrap();
    let count = |version: &str| source.config().component_faults(version.parse().ok().as_ref()).len();
    assert_eq!(["1.37", "1.38"].map(count), [2, 1]);
}

#[test]
fn other_settings_that_would_do_nothing_are_refused() {
    assert_refused(&[
        ("install.disk.transport = 'ssd'", "install.disk.transport"),
        ("image.firmware = ['intel-microcode']", "image.firmware[0]: intel-microcode would have no effect"),
        ("image.packages = ['jq', 'amd64-microcode']", "image.packages[1]: amd64-microcode would have no effect"),
        ("image.firmware = ['firmware-qlogic']", "no effect without image.modules"),
        ("image.without_firmware = ['e100']", "no effect without image.modules"),
        ("image.files = [{ path = '/etc/hosts', text = '' }]", "use network.hosts"),
        ("image.files = [{ path = '/etc/sysctl.d/9-own.conf', text = '' }]", "use [sysctls]"),
        ("image.kernel_arguments = ['quiet', 'rdinit=/bin/sh']", "image.kernel_arguments[1]: the agent is"),
        ("image.kernel_arguments = ['billet.node.nmae=a']", "did you mean `name`?"),
    ]);
    assert_eq!(check("image.files = [{ path = '/etc/hosts.allow', text = '' }]"), Ok(()));
}

#[test]
fn every_reader_of_toml_refuses_deep_nesting() {
    let key = ["a"; 70].join(".");
    let deep = format!("{}1{}", format!("{{{key}=").repeat(70), "}".repeat(70));
    let text = format!("version = 1\nkubelet.a = {deep}");
    let layer = Layer { origin: "f".into(), text: text.clone() };
    for error in [
        Source::parse("f", text.as_bytes()).unwrap_err(),
        layer.parse_remote().unwrap_err(),
        read_toml::<toml::Table>("f", text.as_bytes(), |_| Ok(())).unwrap_err(),
    ] {
        assert_eq!(error.to_string(), "f:2: keys and brackets are nested deeper than the limit of 32");
    }
    assert!(Source::from_kernel_arguments(&format!("billet.kubelet={deep}")).is_err());
    // Brackets that do not match must not hide the depth.
    assert!(parse_toml("f", &format!("a = {}", "{a.a.a=],a.a.a=".repeat(70))).unwrap_err().cause.contains("deeper"));
}

#[test]
fn a_file_that_is_only_wide_is_not_deep() {
    let lines: String = (0..100).map(|n| format!("[t{n}.a]\nb.c = \"{}\" # [[[[\n", "{.".repeat(40))).collect();
    let list = "{ a.b = [1.5, 2.5] },\n".repeat(100);
    assert_eq!(parse_toml("f", &format!("list = [{list}]\n{lines}")).unwrap().len(), 101);
    let hosts: Vec<String> = (1..=16).map(|n| format!("192.0.2.{n}")).collect();
    let source = Source::from_kernel_arguments(&format!("billet.time.servers={}", hosts.join(","))).unwrap();
    assert_eq!(source.config().time.servers.len(), 16);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..ProptestConfig::default() })]

    #[test]
    fn any_value_in_any_field_gives_a_verdict_in_one_plain_line(
        field in "(evictionSoft|reservedMemory|featureGates|logging|imageMaximumGCAge|kubeReserved|reservedSystemCPUs)(\\.cpu)?",
        value in r#"-?[1-9][0-9]{0,17}|'[-0-9.,%eEMihms\u{b5}]{0,12}'|\[\]|\[\{\}\]|\[1\]|\{\}|true|"\\u001b""#,
    ) {
        if let Err(line) = check(&format!("kubelet.memoryManagerPolicy = 'None'\nkubelet.{field} = {value}")) {
            prop_assert!(line.starts_with("f:3: kubelet.") && !line.contains(char::is_control), "{line}");
        }
    }
}
