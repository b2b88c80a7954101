//! Site configs: what is accepted, what is refused, and in which words.

use billet_api::config::{Config, IpFamilies, Size, Source, host_config};
use billet_api::text;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const KEY: &str = "ed25519:11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo=";

fn parse(text: &str) -> Result<Config, String> {
    Source::parse("f", text.as_bytes()).map(|source| source.config().clone()).map_err(|error| error.to_string())
}

fn example() -> String {
    format!(
        r#"version = 1

[cluster]
pod_cidrs = ["10.244.0.0/16", "fd00:10:244::/48"]
service_cidrs = ["10.96.0.0/12", "fd00:10:96::/108"]

[enrol]
servers = ["https://192.0.2.1:7443", "https://[2001:db8::1]", "https://enrol.example"]
server_keys = ["{KEY}"]

[node]
ip_families = "dual-stack"
ip_subnets = ["10.0.0.0/8", "!10.0.9.0/24"]
ips = ["10.0.0.5", "2001:db8::5"]

[[network.links]]
match = {{ mac = "00:00:5e:00:53:0a" }}

[install]
disk = {{ serial = "S4EW*", min_size = "64GiB", max_size = 2000000000000 }}
"#
    )
}

#[test]
fn the_example_reads_as_written() {
    let config = parse(&example()).unwrap();
    let servers = "https://192.0.2.1:7443, https://[2001:db8::1]:443, https://enrol.example:443";
    assert_eq!(text::list(&config.enrol.servers), servers);
    assert_eq!(text::list(&config.node.ip_subnets), "10.0.0.0/8, !10.0.9.0/24");
    assert_eq!(config.node.ip_families, Some(IpFamilies::DualStack));
    assert_eq!(config.install.disk.unwrap().min_size, Some(Size(64 << 30)));
    assert_eq!(parse("version = 1"), Ok(Config { version: 1, ..Config::default() }));
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = example();
    for saved in [
        format!("\u{feff}{}", clean.replace('\n', " \r\n\r\n")),
        clean.replace("00:00:5e:00:53:0a", "00-00-5E-00-53-0A"),
        clean.replace("00:00:5e:00:53:0a", "0000.5e00.530a"),
        clean.replace("fd00", "FD00").replace("enrol.example", "Enrol.Example/"),
        clean.replace(KEY, &format!(" {KEY} ")),
    ] {
        assert_eq!(parse(&saved), parse(&clean), "{saved}");
    }
}

#[test]
fn each_mistake_is_named_with_its_line_field_and_cause() {
    let link = |body: &str| format!("[[network.links]]\n{body}");
    for (body, error) in [
        ("[nodes]", "f:2: nodes: unknown key `nodes`; did you mean `node`?"),
        ("[node]\nip_familys = 'ipv4'", "f:3: node.ip_familys: unknown key `ip_familys`; did you mean `ip_families`?"),
        (
            "[node]\nip_families = 'dualstack'",
            "f:3: node.ip_families: unknown value `dualstack`; did you mean `dual-stack`?",
        ),
        ("node = 5", "f:2: node: invalid type: integer `5`, expected a table"),
        ("node.name = ''", "f:2: node.name: the name is empty"),
        ("node.name = 'a", "f:2: node.name: not valid TOML"),
        ("node.name = 'a'\nnode.name = 'b'", "f:3: node.name: not valid TOML: duplicate key"),
        ("enrol.servers = 'https://a'", "f:2: enrol.servers: invalid type: string"),
        ("enrol.servers = [\n'https://a',\n'']", "f:4: enrol.servers[1]: the address is empty"),
        ("enrol.servers = ['a:7443']", "enrol.servers[0]: \"a:7443\" is not of the form https://HOST[:PORT]"),
        ("enrol.servers = ['http://a']", "is not of the form https://"),
        ("enrol.servers = ['https://:7443']", "enrol.servers[0]: the address is empty"),
        ("enrol.servers = ['https://a:99999']", "is not between 1 and 65535"),
        ("enrol.servers = ['https://192.0.2']", "\"192.0.2\" is not an IP address"),
        ("enrol.servers = ['https://u:p@a']", "a site config is public"),
        ("enrol.server_keys = ['abc']", "enrol.server_keys[0]: not a public key"),
        ("cluster.ca = '-----BEGIN PRIVATE KEY-----'", "cluster.ca: this holds a private key"),
        ("cluster.ca = \"-----BEGIN CERTIFICATE-----\\nMIIB\\n-----END CERTIFICATE-----\"", "cut short"),
        ("kops.adresses = []", "kops.adresses: unknown key `adresses`; did you mean `addresses`?"),
        ("node.labels = { 'node-role.kubernetes.io/a' = '' }", "kubelet may not set this label; put it on the Host"),
        ("node.labels = { 'billet.dev/fingerprint' = 'a' }", "the host sets this label itself"),
        ("node.labels.a = 'b,c=d'", "f:2: node.labels.a: the value"),
        ("node.taints = ['a=b']", "node.taints[0]: \"a=b\" is not KEY[=VALUE]:EFFECT"),
        ("kubelet.rotateCertificates = true", "f:2: kubelet.rotateCertificates: the agent sets this field itself"),
        ("kube_proxy.mode = 'ipvs'", "f:2: kube_proxy.mode: the agent sets this field itself"),
        ("cluster.kubernetes_version = 'latest'", "is not a version"),
        ("cluster.pod_cidrs = ['10.244.0.0']", "cluster.pod_cidrs[0]: \"10.244.0.0\" is not an address with a prefix"),
        ("cluster.pod_cidrs = ['010.244.0.0/16']", "is not an address with a prefix"),
        ("cluster.pod_cidrs = ['10.244.0.1/16']", "has host bits set: 10.244.0.0/16?"),
        (
            "cluster.pod_cidrs = ['10.0.0.0/8']\ncluster.service_cidrs = ['10.96.0.0/12']",
            "f:3: cluster.service_cidrs[0]: 10.96.0.0/12 overlaps",
        ),
        ("node.ips = ['192.0.2.5', '192.0.2.6']", "node.ips[1]: a node has at most one IPv4 address"),
        ("node.ips = ['fe80::1']", "cannot be reached from other machines"),
        ("node.ips = ['2001:db8::5']\nnode.ip_families = 'ipv4'", "leaves out IPv6"),
        ("node.ips = ['10.244.0.5']\ncluster.pod_cidrs = ['10.244.0.0/16']", "lies in the pod or service range"),
        ("[registries.'../x']", "is not a registry"),
        ("install.disk.min_size = 'big'", "install.disk.min_size: expected a number of bytes"),
        ("install.disk.serial = ' '", "f:2: install.disk.serial: the pattern is empty"),
        ("install.mode = 'disc'", "did you mean `disk`?"),
        ("netboot.url = 'https://a.test/'", "netboot.url: a host fetches by http:// only"),
        ("image.kernel_arguments = ['a=${b}']", "image.kernel_arguments[0]: \"a=${b}\" is not one word"),
        ("image.packages = ['../a']", "image.packages[0]: \"../a\" is not one word"),
        ("image.files = [{ path = '/etc/../a', text = '' }]", "is not the full path of a file"),
        ("image.files = [{ path = '/var/a', text = '' }]", "a host mounts over /var"),
        ("image.files = [{ path = '/etc/a' }]", "image.files[0]: give either source or text"),
        (
            "image.files = [{ path = '/sbin/a', text = '' }, { path = '/usr/bin/a', text = '' }]",
            "/usr/bin/a is given twice",
        ),
        ("sysctls.'vm/../../sysrq-trigger' = 'b'", "is not a name such as"),
        ("sysctls.vm.swappiness = 1.5", "vm.swappiness: expected a whole number"),
        (&link("match.mac = '00:00'"), "f:3: network.links[0].match.mac: \"00:00\" is not a MAC address"),
        (
            &link("addresses = ['192.0.2.0/24']"),
            "network.links[0].addresses[0]: 192.0.2.0/24 is not an address that a host",
        ),
        (&link("routes = [{ to = '::/0', via = '192.0.2.1' }]"), "routes[0].via: expected an IPv6 gateway"),
        (&link("mtu = 5"), "f:3: network.links[0].mtu: must be from 576"),
        (&"[[network.links]]\n".repeat(257), "257 entries are more than the limit of 256"),
        (&format!("a = {}", "[".repeat(50_000)), "nested deeper than the limit of 32"),
        (&format!("{} = 1", ["a"; 20_000].join(".")), "nested deeper than the limit of 32"),
        ("\"\\u001b[2J\" = 1", "unknown key `\\u{1b}[2J`"),
    ] {
        let found = parse(&format!("version = 1\n{body}")).unwrap_err();
        assert!(found.contains(error) && found.len() < 600, "{found}");
    }
}

#[test]
fn the_version_is_required_and_checked_first() {
    assert_eq!(parse("[node]").unwrap_err(), "f: version: missing: start the file with `version = 1`");
    assert_eq!(parse("version = 2\n[later]").unwrap_err(), "f:1: version: this release reads `version = 1`, not 2");
    assert!(parse("verison = 1").unwrap_err().contains("did you mean `version`?"));
}

#[test]
fn later_sources_merge_tables_and_replace_lists() {
    let line = "quiet billet.node.name=17 billet.enrol.servers=https://a,https://b billet.cluster.kube_proxy=false billet.node.ips=";
    let file = Source::parse("f", example().as_bytes()).unwrap();
    let merged =
        Source::stack(&[("file", &file), ("arguments", &Source::from_kernel_arguments(line).unwrap())]).unwrap();
    let config = merged.config();
    assert_eq!(text::list(&config.enrol.servers), "https://a:443, https://b:443");
    assert_eq!((text::list(&config.node.name), config.cluster.kube_proxy), ("17".into(), Some(false)));
    assert_eq!((config.node.ips.len(), config.node.ip_subnets.len(), config.enrol.server_keys.len()), (0, 2, 1));

    let clash = Source::from_kernel_arguments("billet.node.ip_families=ipv4").unwrap();
    assert!(
        Source::stack(&[("file", &file), ("arguments", &clash)])
            .unwrap_err()
            .to_string()
            .starts_with("arguments: node.ips[1]")
    );
    for (bad, cause) in
        [("billet.node.name=", "the name is empty"), ("billet.node", "has no value"), ("billet.=1", "unknown key")]
    {
        assert!(Source::from_kernel_arguments(bad).unwrap_err().to_string().contains(cause), "{bad}");
    }
}

#[test]
fn every_example_in_the_manual_is_valid() {
    let top = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs");
    let pages = std::fs::read_dir(top).unwrap().filter_map(|page| std::fs::read_to_string(page.unwrap().path()).ok());
    let text: String = pages.collect();
    let examples: Vec<&str> = text.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    assert!(examples.len() >= 2);
    for example in examples.into_iter().filter(|example| !example.starts_with("# In cluster.toml")) {
        assert_eq!(parse(example).map(drop), Ok(()), "{example}");
        assert_eq!(Source::check_strictly(&[("f", &Source::parse("f", example.as_bytes()).unwrap())], None), Ok(()));
    }
    let blocks = |language: &str| {
        text.split(&format!("```{language}\n"))
            .skip(1)
            .map(|rest| rest.split("```").next().unwrap())
            .collect::<Vec<_>>()
    };
    let manifests: Vec<&str> =
        blocks("yaml").into_iter().filter(|block| billet_api::input::is_manifest(block)).collect();
    assert!(!manifests.is_empty() && !blocks("cmdline").is_empty());
    for manifest in manifests {
        host_config::check_manifest("docs", manifest).unwrap();
    }
    for line in blocks("cmdline").iter().flat_map(|block| block.lines()) {
        let source = Source::stack(&[("docs", &Source::from_kernel_arguments(line).unwrap())]).unwrap();
        assert_ne!(source.config().network, Default::default(), "{line}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_file_gives_one_plain_line_or_a_config(place: prop::sample::Index, byte: u8, truncate: bool) {
        let mut bytes = example().into_bytes();
        *place.get_mut(&mut bytes) = byte;
        bytes.truncate(if truncate { place.index(bytes.len()) } else { usize::MAX });
        if let Err(error) = Source::parse("f", &bytes) {
            let line = error.to_string();
            prop_assert!(line.starts_with("f:") && !line.contains(char::is_control), "{line}");
        }
    }
}
