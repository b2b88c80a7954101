//! No input crashes or stalls a reader, and what one takes it also gives back.

use std::fmt::{Debug, Display};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::time::Duration;

use billet_fuzz::{run, run_on_packets, run_on_text};

use crate::config::{self, Mac, Source};
use crate::identity::SecretKey;
use crate::identity::record::Record;
use crate::net::netboot::{v4, v6};
use crate::net::node_ip::iproute;
use crate::ops::log_line::{self, Clock};
use crate::release::signed::{self, Channel, Keys, Kind, Manifest};

const MAC: Mac = Mac([0x52, 0x54, 0, 0, 0, 1]);
const CONFIG: &str = "version = 1
node = { name = 'a', labels = { 'a.test/b' = 'c' }, taints = ['a=b:NoSchedule'] }
cluster = { pod_cidrs = ['10.244.0.0/16', 'fd00::/48'], dns = ['10.96.0.10'] }
install = { disk.serial = 'D*', mirror.serial = 'E*' }
volumes.db = { disk.serial = 'DB', size = '1GiB', link = '/var/lib/db' }
kubelet = { maxPods = 9, evictionHard = { 'memory.available' = '5%' }, shutdownGracePeriod = '1m30s' }
kube_proxy.conntrack.min = 9
proxy.url = 'http://192.0.2.1:3128'
";

fn survives_writing(source: &Source) {
    assert_eq!(Source::parse_part("again", source.to_text().as_bytes()).unwrap().config(), source.config());
}

#[test]
fn fuzz_config() {
    run(&[CONFIG.into()], |bytes| {
        let Ok(source) = Source::parse("f", bytes) else { return false };
        let _ = (
            Source::check_strictly(&[("f", &source)], None),
            source.check_static_pods("f"),
            source.config().warnings(),
        );
        survives_writing(&source);
        true
    });
}

#[test]
fn fuzz_kernel_arguments() {
    let seeds = [
        "quiet billet.node.name=a billet.enrol.servers=https://[::1]:7443 billet.node.labels.a=\"b\" -- x",
        "ip=192.0.2.9::192.0.2.1:255.255.255.0:a:eth0:off:192.0.2.1 vlan=eth0.7:eth0 bond=bond0:eth1,eth2:mode=802.3ad",
    ];
    run_on_text(&seeds, |line| Source::from_kernel_arguments(line).is_ok());
}

#[test]
fn fuzz_records_and_manifests() {
    run(&[include_bytes!("../../tests/fixtures/v1/host.yaml").into()], |bytes| {
        if let Ok(record) = Record::parse("f", bytes) {
            assert_eq!(Record::parse("again", record.to_yaml().as_bytes()).unwrap(), record);
        }
        crate::input::manifest("f", bytes).is_ok()
    });
}

fn survives_signing<T: Kind + PartialEq + Debug>(json: &[u8], key: &SecretKey) -> bool {
    let Ok(body) = serde_json::from_slice::<T>(json) else { return false };
    assert_eq!(signed::open(&body.path(), signed::seal(&body, key).as_bytes(), &[key.public()]), Ok(body));
    true
}

/// The inputs are a folder's files, and the bodies that are signed in them.
#[test]
fn fuzz_releases() {
    let keys = include_str!("../../tests/fixtures/v1/update/releases/keys.json");
    let release = include_str!("../../tests/fixtures/v1/update/releases/releases/1.1.0.json");
    let channel = include_str!("../../tests/fixtures/v1/update/releases/channels/stable.json");
    let bodies =
        [release, channel].map(|file| serde_json::from_str::<serde_json::Value>(file).unwrap()["signed"].take());
    let seeds = [keys, release].into_iter().chain(bodies.iter().map(|body| body.as_str().unwrap()));
    let (trusted, key) = ([Keys::parse(keys.as_bytes()).unwrap().signer], SecretKey::for_release(&[1; 32]));
    let open = |bytes: &[u8]| signed::open::<Manifest>("releases/1.1.0.json", bytes, &trusted);
    let genuine = open(release.as_bytes()).unwrap();
    run(&Vec::from_iter(seeds.map(Vec::from)), |bytes| {
        open(bytes).inspect(|manifest| assert_eq!(*manifest, genuine)).is_ok()
            || Keys::parse(bytes).is_ok()
            || survives_signing::<Manifest>(bytes, &key)
            || survives_signing::<Channel>(bytes, &key)
    });
}

fn reads_back<T: FromStr + Display + PartialEq + Debug>(text: &str) -> bool {
    let Ok(value) = text.parse::<T>() else { return false };
    assert_eq!(value.to_string().parse::<T>().ok(), Some(value), "{text:?}");
    true
}

#[test]
fn fuzz_values() {
    let seeds =
        ["https://[2001:db8::1]:7443", "http://a.test/b", "a.test:514", "10.0.0.0/8", "v1.2.3-rc.1", "a=b:NoExecute"];
    run_on_text(&seeds, |text| {
        assert!(!crate::text::plain(text).contains(char::is_control));
        let _ = text.parse::<crate::net::pod_ranges::Pool>();
        let kinds = [
            reads_back::<config::Bypass>,
            reads_back::<config::Endpoint>,
            reads_back::<config::HostPort>,
            reads_back::<Mac>,
            reads_back::<config::Mirror>,
            reads_back::<config::Peer>,
            reads_back::<config::Registry>,
            reads_back::<config::RootPath>,
            reads_back::<config::Subnet>,
            reads_back::<crate::identity::Fingerprint>,
            reads_back::<crate::identity::PublicKey>,
            reads_back::<crate::labels::Taint>,
            reads_back::<crate::name::DnsName>,
            reads_back::<crate::version::Version>,
        ];
        kinds.map(|kind| kind(text)).contains(&true)
    });
}

#[test]
fn fuzz_lspci() {
    let seed = "00:1d.0 USB controller [0c03]: X [8086:2934] (prog-if 00 [UHCI])\n10000:e1:00.0 0108: 144d:a80a";
    run(&[seed.into()], |bytes| crate::hardware::lspci::devices("f", bytes).is_ok());
}

#[test]
fn fuzz_lsblk() {
    let seed = r#"{"blockdevices":[{"name":"sda","type":"disk","size":9000000000,"fstype":null,"tran":"usb","rm":"1",
        "children":[{"name":"sda1","type":"part","size":"9","fstype":"vfat","partlabel":"BILLET-ESP","pkname":"sda"}]}]}"#;
    run(&[seed.into()], |bytes| crate::disk::lsblk::drives("f", bytes).is_ok());
}

#[test]
fn fuzz_iproute() {
    let routes = r#"[{"dst":"default","gateway":"192.0.2.1","dev":"eth0","metric":9,"flags":[]}]"#;
    let links = r#"[{"ifname":"eth0","flags":["UP","LOWER_UP"],"operstate":"UP","addr_info":[{"local":"192.0.2.9",
        "prefixlen":24,"scope":"global","dynamic":true,"valid_life_time":9}]}]"#;
    let known = iproute::routes("f", routes.as_bytes()).unwrap();
    run(&[routes.into(), links.into()], |bytes| {
        iproute::routes("f", bytes).is_ok() | iproute::addresses("f", bytes, &known).is_ok()
    });
}

#[test]
fn fuzz_netboot_requests() {
    run_on_packets(&[v4::probe(MAC, 7).unwrap(), v6::probe(MAC, 7)], |packet| {
        let (own, own6) = (Ipv4Addr::new(192, 0, 2, 2), Ipv6Addr::new(0xfe80, 0, 0, 0, 0x5054, 0xff, 0xfe00, 1));
        let _ = (v4::probed(packet, 7), v6::probed(packet, 7));
        let four = v4::Request::read(packet).map(|request| {
            request.client.offer(request.arch, MAC, own.into(), 80).map(|offer| request.answer(own, &offer))
        });
        let six = v6::Request::read(packet, own6).map(|request| {
            request.client.offer(request.arch, MAC, own6.into(), 80).map(|offer| request.answer(own6, &offer))
        });
        four.is_some() || six.is_some()
    });
}

#[test]
fn fuzz_kops_config() {
    let seed = r#"{"KubernetesVersion":"1.34.1","KubeletConfig":{"maxPods":9,"clusterDNS":"100.64.0.10","evictionHard":"a<5%"},
        "KubeProxy":{"conntrackMin":9},"containerdConfig":{"registryMirrors":{"a.test":["https://b.test"]}}}"#;
    run_on_text(&[seed], |text| {
        let layers = crate::enrol::nodeup::translate(text, Some(text.as_bytes()), None).layers;
        layers.iter().any(|layer| layer.parse_remote().is_ok_and(|source| !source.config().kubelet.is_empty()))
    });
}

#[test]
fn fuzz_log_lines() {
    let seeds = [
        "2027-01-01T00:01:02.500000Z  WARN a",
        "[   61.250000] eth0: link up",
        "time=\"2027-01-01T00:01:02.123456789Z\" level=error msg=a",
        "E0101 00:01:02.000001     262 a.go:1] a",
    ];
    run_on_text(&seeds, |line| {
        let clock = Clock { now: Duration::from_secs(1_798_762_200), booted: Duration::from_secs(1_798_758_000) };
        log_line::severity(line);
        log_line::time(line, clock).is_some()
    });
}
