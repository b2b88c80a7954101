//! The contract of `billet`, as far as it needs no cluster: exit statuses, streams, and files of version 1.

use std::io::Write;
use std::process::{Command, Stdio};

use billet_api::identity::HostKey;
use billet_api::record::Record;
use billet_api::statement::{Facts, Statement};
use serde_json::Value;

const RECORD: &str = "../tests/fixtures/v1/host.yaml";
const CONFIG: &str = "../tests/fixtures/v1/billet.toml";
/// As the console of the host that wrote the record showed it.
const FINGERPRINT: &str = "XSDS-RV64-QAMD-37XR-C1CK-FNAH-XZ65-SE02";
const OTHER: &str = "0000-0000-0000-0000-0000-0000-0000-0000";

fn billet(arguments: &[&str], input: &[u8]) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_billet"));
    command.args(arguments).env_clear().env("HOME", "/nonexistent");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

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
        (&["config", "check", RECORD], 1, "host.yaml:1: not valid TOML"),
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
