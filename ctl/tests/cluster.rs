//! `billet cluster`, as far as it goes without a host.

mod common;

use std::fs;

use billet_api::record::Record;
use common::billet;

const RECORD: &str = include_str!("../../tests/fixtures/v1/host.yaml");
const HEAD: &str = "version = 1\nname = 'edge'\npod_cidrs = ['10.244.0.0/16']\nservice_cidrs = ['10.96.0.0/12']\n";

fn host(name: &str, number: u8) -> String {
    format!("[[control_plane]]\nname = '{name}'\naddress = '192.0.2.{number}'\n")
}

#[test]
fn bad_input_is_refused_before_any_host_is_called() {
    let (folder, record) = (tempfile::tempdir().unwrap(), Record::parse("f", RECORD.as_bytes()).unwrap());
    let (path, reviewed) = (folder.path().join("cluster.toml"), folder.path().join("hosts/a.yaml"));
    let run = |text: &str, verb: &str| {
        fs::write(&path, text).unwrap();
        billet(&["cluster", verb, "--cluster", path.to_str().unwrap()], b"")
    };
    let refused = |text: &str, verb: &str, cause: &str| {
        let (status, output, errors) = run(text, verb);
        assert!(status == 1 && output.is_empty() && errors.contains(cause), "{errors}");
    };
    let good = format!("{HEAD}{}", host(record.name.as_str(), 11));
    refused(&good.replace("10.96.", "10.240."), "config", "cluster.toml:4: service_cidrs[0]: 10.240.0.0/12 overlaps");
    refused(&good, "init", "cluster.json is missing");
    assert!(!folder.path().join("secrets").exists());

    let (status, site, errors) = run(&good, "config");
    assert_eq!((status, &*errors, &run(&good, "config").1), (0, "", &site));
    assert!(!site.contains("PRIVATE") && billet(&["config", "check", "-"], site.as_bytes()).0 == 0);
    let two = good.clone() + &host("other", 12);
    assert!(run(&two, "config").2.starts_with("warning: "));
    assert!(billet(&["config", "check", "-", "--json"], two.as_bytes()).1.contains("2 hosts outlast no more failures"));

    fs::create_dir(folder.path().join("hosts")).unwrap();
    fs::write(&reviewed, RECORD).unwrap();
    refused(&two, "init", "control_plane[1].name: no reviewed Host in hosts is named other");
    fs::write(&reviewed, RECORD.replace("LAB-1", "LAB-2")).unwrap();
    refused(&good, "init", "hosts/a.yaml: metadata.annotations[billet.dev/statement]");
    fs::write(&reviewed, Record { pod_cidrs: vec!["10.244.1.0/24".parse().unwrap()], ..record }.to_yaml()).unwrap();
    refused(&good, "init", "spec.podCIDRs: leave this out");
}
