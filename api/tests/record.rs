//! Host records: what survives the way to a reviewer, and what must not.

use billet_api::identity::HostKey;
use billet_api::identity::record::Record;
use billet_api::identity::statement::{Facts, Statement};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn record(name: &str, serial: &str) -> Record {
    let facts = Facts { serial: serial.into(), cpus: 4, ..Facts::default() };
    Statement::sign(&HostKey::from_seed(&[1; 32]), &name.parse().unwrap(), &facts).unwrap().into()
}

fn parse(text: &str) -> Result<Record, String> {
    Record::parse("f", text.as_bytes()).map_err(|error| error.to_string())
}

#[test]
fn a_reviewer_reads_the_signed_facts_line_by_line() {
    let yaml = record("edge-1", "S-1").to_yaml();
    assert!(yaml.starts_with("apiVersion: kops.k8s.io/v1alpha2\nkind: Host\nmetadata:\n  name: edge-1\n"), "{yaml}");
    for line in ["\"serial\": \"S-1\",", "-----BEGIN PUBLIC KEY-----", "namespace: kops-system"] {
        assert!(yaml.lines().any(|found| found.trim() == line), "{line} in {yaml}");
    }
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let original = record("edge-1", "S-1");
    let yaml = original.to_yaml();
    for saved in [
        format!("\u{feff}{}", yaml.replace('\n', "\r\n")),
        yaml.replace('\n', "  \n\n"),
        format!("# rack 7\n---\n{}", yaml.trim_end()),
        format!("{yaml}---\n"),
        yaml.replace("metadata:\n", "status: {}\nmetadata:\n  uid: abc\n"),
        format!("{:#}", original.to_value()),
        serde_json::json!({ "apiVersion": "v1", "kind": "List", "items": [original.to_value()] }).to_string(),
        yaml.replace("  namespace: kops-system\n", ""),
    ] {
        assert_eq!(parse(&saved), Ok(original.clone()), "{saved}");
    }
}

#[test]
fn the_name_group_labels_and_ranges_are_the_operators() {
    let yaml = record("edge-1", "S-1").to_yaml().replace("  name: edge-1\n", "  name: rack-7\n  labels: {row: b}\n");
    let edited =
        parse(&yaml.replace("spec:\n", "spec:\n  instanceGroup: edge\n  podCIDRs: [10.244.7.0/24]\n")).unwrap();
    assert_eq!((edited.name.as_str(), edited.statement.name.as_str()), ("rack-7", "edge-1"));
    assert_eq!((edited.instance_group.as_deref(), edited.pod_cidrs.len(), edited.labels.len()), (Some("edge"), 1, 1));
    assert_eq!(parse(&edited.to_yaml()), Ok(edited));
}

#[test]
fn a_serial_number_cannot_pass_for_the_rest_of_an_approvals_line() {
    assert_eq!(record("a", "").summary(), "no serial, no group, no pod range");
    let pod_cidrs = vec!["10.1.0.0/24".parse().unwrap()];
    let given = Record { instance_group: Some("edge".into()), pod_cidrs, ..record("a", "S-1, group gpu") };
    assert_eq!(given.summary(), "serial \"S-1, group gpu\", group edge, pod range 10.1.0.0/24");
}

#[test]
fn names_that_yaml_could_take_for_something_else_are_quoted() {
    for name in ["no", "on", "y", "null", "true", "123", "1e3", "0x1f", "0o7", "012", "1.5", "2026-01-01"] {
        let yaml = record(name, "").to_yaml();
        assert!(
            [format!("  name: \"{name}\"\n"), format!("  name: '{name}'\n")].iter().any(|line| yaml.contains(line)),
            "{name}"
        );
    }
}

#[test]
fn each_fault_is_named_with_its_field_and_cause() {
    let original = record("edge-1", "S-1");
    let yaml = original.to_yaml();
    let mut swapped = original.to_value();
    swapped["spec"]["publicKey"] = HostKey::from_seed(&[2; 32]).kops().to_string().into();
    for (text, error) in [
        (String::new(), "f: the file is empty"),
        ("# nothing".into(), "f: expected one record, found 0"),
        ("hello".into(), "expected a Host with apiVersion, kind, metadata and spec"),
        (yaml[..yaml.len() / 2].into(), "f: missing field `spec`"),
        (yaml[..yaml.len() - 30].into(), "f: spec.publicKey: not a P-256 public key"),
        (yaml.repeat(1000), "larger than the limit of 128 KiB"),
        (format!("{yaml}---\n{yaml}"), "f: expected one record, found 2"),
        (format!("{yaml}kind: Host\n"), "duplicate"),
        ("[".repeat(50_000), "not valid YAML"),
        (yaml.replace("kind: Host", "kind: Node"), "f: kind: expected Host, found \"Node\""),
        (yaml.replace("name: edge-1", "name: ''"), "f: metadata.name: the name is empty"),
        (yaml.replace("name: edge-1", "name: [a]"), "f: metadata.name: invalid type: sequence"),
        (yaml.replace("kops-system", "default"), "f: metadata.namespace: Hosts belong in kops-system"),
        (yaml.replace("spec:\n", "spec:\n  podCidrs: []\n"), "did you mean `podCIDRs`?"),
        (yaml.replace("dev/signature", "dev/other"), "f: metadata.annotations[billet.dev/signature]: missing"),
        (yaml.replace("S-1", "S-2"), "[billet.dev/statement]: the signature does not match the statement"),
        (swapped.to_string(), "f: spec.publicKey: this is not the key that the host signed"),
    ] {
        let found = parse(&text).unwrap_err();
        assert!(found.contains(error), "{found}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn whatever_firmware_says_stays_inside_its_field(serial in "(\\PC|[\n\r\t\x1b\"':#| -]){0,80}") {
        let original = record("a", &serial);
        let yaml = original.to_yaml();
        prop_assert!(yaml.chars().all(|c| matches!(c, ' '..='~' | '\n')));
        prop_assert_eq!(parse(&yaml), Ok(original));
    }

    #[test]
    fn no_changed_byte_changes_what_verifies(place: prop::sample::Index, byte: u8) {
        let original = record("a", "S-1");
        let mut bytes = original.to_yaml().into_bytes();
        *place.get_mut(&mut bytes) = byte;
        if let Ok(read) = Record::parse("f", &bytes) {
            prop_assert_eq!(read.statement, original.statement);
        }
    }
}
