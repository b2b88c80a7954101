//! The contract of `billet`, as far as it needs no cluster: exit statuses, streams, and files of version 1.

mod common;

use billet_api::identity::HostKey;
use billet_api::identity::record::Record;
use billet_api::identity::statement::{Facts, Statement};
use common::billet;
use serde_json::Value;

const RECORD: &str = "../tests/fixtures/v1/host.yaml";
const CONFIG: &str = "../tests/fixtures/v1/billet.toml";
/// As the console of the host that wrote the record showed it.
const FINGERPRINT: &str = "XSDS-RV64-QAMD-37XR-C1CK-FNAH-XZ65-SE02";
const OTHER: &str = "0000-0000-0000-0000-0000-0000-0000-0000";

#[test]
fn a_record_of_version_1_verifies_from_a_file_or_standard_input() {
    let (status, json, errors) =
        billet(&["host", "verify", RECORD, "--json", "--fingerprint", &FINGERPRINT.to_lowercase()], b"");
    assert_eq!((status, errors.as_str()), (0, ""));
    assert_eq!(billet(&["host", "verify", "-", "--json"], &std::fs::read(RECORD).unwrap()).1, json);
    let json: Value = serde_json::from_str(&json).unwrap();
    assert_eq!((&json["fingerprint"], &json["facts"]["serial"]), (&FINGERPRINT.into(), &"LAB-1".into()));
    assert_eq!(json["name"], format!("billet-{}", FINGERPRINT[..9].replace('-', "").to_lowercase()));
}

#[test]
fn a_config_of_version_1_is_valid() {
    assert_eq!(billet(&["config", "check", CONFIG], b""), (0, "the config is valid\n".into(), String::new()));
}

#[test]
fn approving_into_yaml_needs_no_cluster_and_keeps_the_signature() {
    let approve = [
        "host",
        "approve",
        RECORD,
        "--fingerprint",
        FINGERPRINT,
        "--output",
        "yaml",
        "--name",
        "rack-7",
        "--instance-group",
        "edge",
    ];
    let (status, yaml, _) = billet(&approve, b"");
    let record = Record::parse("output", yaml.as_bytes()).unwrap();
    assert_eq!((status, record.name.as_str(), record.instance_group.as_deref()), (0, "rack-7", Some("edge")));
    assert_eq!(record.fingerprint().to_string(), FINGERPRINT);
}

#[test]
fn refusals_exit_with_1_and_wrong_usage_with_2() {
    for (arguments, expected, cause) in [
        (&["host", "verify", RECORD, "--fingerprint", OTHER][..], 1, "does not match"),
        (&["host", "verify", RECORD, "--fingerprint", &FINGERPRINT[..9]], 1, "this has 8"),
        (&["host", "verify", RECORD, "--fingerprint", ""], 1, "this has 0"),
        (&["host", "approve", RECORD, "--fingerprint", OTHER, "-o", "yaml"], 1, "does not match"),
        (&["host", "approve", "missing.yaml", "--fingerprint", OTHER], 1, "missing.yaml: No such file"),
        (&["host", "verify", CONFIG], 1, "billet.toml: "),
        (&["host", "verify", "/dev/zero"], 1, "/dev/zero: the file is larger than the limit"),
        (&["host", "verify", "."], 1, "Is a directory"),
        (&["config", "check", "-"], 1, "standard input: the file is empty"),
        (&["config", "check", RECORD], 1, "`billet host check` checks Hosts"),
        (&["image", "--config", RECORD], 1, "host.yaml:1: not valid TOML"),
        (&["host", "list"], 1, "no cluster is set"),
        (&["host", "list", "--kubeconfig", "missing"], 1, "missing: "),
        (&["host", "approve", RECORD], 2, "--fingerprint"),
        (&["host", "approve", "", "--fingerprint", OTHER], 2, "a value is required"),
        (&["host", "approve", RECORD, "--fingerprint", FINGERPRINT, "--name", ""], 2, "the name is empty"),
        (&["config", "init", "--server", ""], 2, "the address is empty"),
        (&["serve", "--certificate-lifetime", "1m"], 2, "from 10m to 365d"),
        (&["nonsense"], 2, "unrecognized"),
    ] {
        let (status, output, errors) = billet(arguments, b"");
        assert!(status == expected && output.is_empty() && errors.contains(cause), "{arguments:?}: {status} {errors}");
        assert!(!errors.contains(FINGERPRINT), "a refusal must not offer the fingerprint for pasting");
    }
}

#[test]
fn a_hosts_text_cannot_drive_the_terminal() {
    let facts = Facts { serial: "\x1b[2J\nFingerprint  0000".into(), ..Facts::default() };
    let record = Record::from(Statement::sign(&HostKey::from_seed(&[1; 32]), &"a".parse().unwrap(), &facts).unwrap());
    let (_, shown, _) = billet(&["host", "verify", "-"], record.to_yaml().as_bytes());
    assert!(shown.contains("\\u{1b}[2J\\nFingerprint") && !shown.contains('\x1b'), "{shown}");
    assert_eq!(shown.lines().filter(|line| line.starts_with("Fingerprint")).count(), 1);
}

#[test]
fn a_list_is_collected_and_approved_with_no_cluster() {
    let folder = tempfile::tempdir().unwrap();
    let facts = Facts { serial: "=HYPERLINK(\"a\",1)".into(), ..Facts::default() };
    let other = Record::from(Statement::sign(&HostKey::from_seed(&[1; 32]), &"b".parse().unwrap(), &facts).unwrap());
    std::fs::create_dir(folder.path().join("esp")).unwrap();
    std::fs::write(folder.path().join("esp/HOST.YAML"), other.to_yaml()).unwrap();
    let top = folder.path().to_str().unwrap();

    let (status, list, _) = billet(&["host", "collect", RECORD, top, RECORD, "--group", "edge"], b"");
    let first = format!("\"'=HYPERLINK(\"\"a\"\",1)\",{},b,edge", other.fingerprint());
    assert_eq!(list, format!("serial,fingerprint,name,group\n{first}\nLAB-1,{FINGERPRINT},billet-xsdsrv64,edge\n"));
    assert_eq!((status, billet(&["host", "collect", RECORD, CONFIG], b"").0), (0, 1));

    let approve = |list: &str| {
        billet(&["host", "approve", "-", "--records", top, "--records", RECORD, "-o", "yaml"], list.as_bytes())
    };
    let (status, yaml, _) = approve(&list.replace("billet-xsdsrv64", "a"));
    let hosts: Vec<Record> = yaml.split("\n---\n").map(|host| Record::parse("", host.as_bytes()).unwrap()).collect();
    assert_eq!(
        (status, hosts.len(), hosts[1].name.as_str(), hosts[0].instance_group.as_deref()),
        (0, 2, "a", Some("edge"))
    );
    for (from, to, cause) in
        [(FINGERPRINT, OTHER, ":3: fingerprint: no host has it"), ("LAB-1", "LAB-2", ":3: serial: ")]
    {
        let (status, yaml, errors) = approve(&list.replace(from, to));
        assert!((status, &*yaml) == (1, "") && errors.contains(cause), "{errors}");
    }
}

#[test]
fn disk_explain_prints_the_disk_or_exits_with_1() {
    let disk = |name: &str| serde_json::json!({ "name": name, "type": "disk", "size": 1_u64 << 40, "fstype": null, "model": "a\u{1b}[2J" });
    let list = serde_json::json!({ "blockdevices": [disk("sda"), disk("sdb")] }).to_string();
    let explain = |more: &[&str]| billet(&[&["disk", "explain", "--lsblk", "-"], more].concat(), list.as_bytes());
    for (more, status, chosen) in
        [(&["--json"][..], 1, Value::Null), (&["--json", "--boot-medium=/dev/sda"], 0, "/dev/sdb".into())]
    {
        let (found, json, _) = explain(more);
        assert_eq!((found, &serde_json::from_str::<Value>(&json).unwrap()["disk"]), (status, &chosen));
    }
    let (_, table, errors) = explain(&[]);
    assert!(
        table.contains("/dev/sdb (1099.5 GB, a\\u{1b}[2J; blank): it fits") && errors.contains("several disks fit")
    );
}
