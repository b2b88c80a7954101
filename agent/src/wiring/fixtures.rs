//! What earlier releases left on STATE opens whole, in each component that reads it.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use billet_api::config::RemoteConfig;

use crate::config::KopsConfig;
use crate::identity::load_or_create;
use crate::kube::node_ips::NodeIps;
use crate::kube::other_plugin::OtherPlugin;
use crate::kube::version_skew::Joined;
use crate::model::credentials::Enrolment;
use crate::model::key_file::KeyFile;
use crate::model::state::{LastGood, State};
use crate::net::Leases;
use crate::storage::Data;
use crate::storage::install::HandOver;
use crate::time::SavedTime;
use crate::update::Ledger;

#[test]
fn dhcpv6_leases_and_host_configs_of_version_1_open_whole() {
    let state = State::at(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v1/closed-ipv6"));
    let leases = state.load::<Leases>().unwrap().unwrap().leases6;
    assert_eq!(leases["52:54:00:00:00:01"].lease.addresses[0].ip.to_string(), "2001:db8:0:1:f14c::1");
    let provision = state.load::<RemoteConfig>().unwrap().unwrap();
    assert!(provision.layers[0].parse_remote().unwrap().config().proxy.url.is_some());
    assert_eq!(provision.registry_logins["mirror.closed.test:5443"].username, "puller");
    assert_eq!((provision.layers.len(), &*provision.proxy_login.unwrap().password), (2, "wave"));
}

#[test]
fn what_kops_gave_in_version_1_opens_whole() {
    let state = State::at(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v1/kops"));
    let enrolment = state.load::<Enrolment>().unwrap().unwrap();
    assert!(enrolment.serving_for(&["192.0.2.9".parse().unwrap()]).is_some() && enrolment.proxy.is_some());
    assert!(enrolment.client.issued.renew_at.is_some() && enrolment.server_keys.is_empty());
    let source = state.load::<KopsConfig>().unwrap().unwrap().provision.layers[0].parse_remote().unwrap();
    assert_eq!((source.config().kubelet["maxPods"].as_u64(), source.config().node.taints.len()), (Some(42), 1));
}

#[test]
fn what_an_update_left_in_version_1_opens_whole() {
    let state = State::at(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v1/update/state"));
    let ledger = state.load::<Ledger>().unwrap().unwrap();
    let releases = billet_api::text::list(ledger.sides.values().map(|side| &side.release));
    assert_eq!((ledger.keys.len(), &*releases), (1, "1.0.0, 1.1.0"));
    assert_eq!(state.load::<Joined>().unwrap().unwrap().kubelet, "1.34.3".parse().ok());
    assert!(state.load::<LastGood>().unwrap().unwrap().provision == RemoteConfig::default());
}

#[test]
fn an_install_that_version_1_began_is_known_as_one() {
    let state = State::at(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v1/install"));
    assert!(state.load::<HandOver>().unwrap().unwrap().pending);
}

#[test]
fn state_of_version_1_opens_whole() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v1");
    let state = State::at(&fixtures.join("state"));
    let record =
        billet_api::identity::record::Record::parse("host.yaml", &fs::read(fixtures.join("host.yaml")).unwrap())
            .unwrap();
    assert!(state.load::<KeyFile>().unwrap().is_some());
    assert_eq!(load_or_create(&state, None).unwrap().fingerprint(), record.fingerprint());

    let site =
        billet_api::config::Source::parse("billet.toml", &fs::read(fixtures.join("billet.toml")).unwrap()).unwrap();
    let enrolment = state.load::<Enrolment>().unwrap().unwrap();
    let ips = state.load::<NodeIps>().unwrap().unwrap().ips;
    assert_eq!((enrolment.name, &enrolment.server_keys), (record.name, &site.config().enrol.server_keys));
    assert_eq!(enrolment.cluster.service_cidrs, site.config().cluster.service_cidrs);
    assert!(enrolment.client.issued.token.is_some() && enrolment.client.key.contains("PRIVATE KEY"));
    assert_eq!((ips.len(), &enrolment.serving.unwrap().ips), (2, &ips));

    let leases = state.load::<Leases>().unwrap().unwrap().leases;
    assert_eq!(leases.values().map(|saved| IpAddr::from(saved.lease.address.addr())).collect::<Vec<_>>(), ips[..1]);
    assert!(state.load::<SavedTime>().unwrap().unwrap().time > 1_790_000_000);
    assert!(state.load::<Data>().unwrap().unwrap().formatted);
}

#[test]
fn the_note_of_another_network_plugin_opens_whole() {
    let state = State::at(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v2/other-plugin"));
    assert_eq!(state.load::<OtherPlugin>().unwrap().unwrap().file.as_deref(), Some("10-calico.conflist"));
}
