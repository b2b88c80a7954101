//! A folder of Hosts in place of a cluster.

mod common;

use std::path::Path;

use billet_api::identity::HostKey;
use billet_api::record::Record;
use billet_api::statement::{Facts, Statement};
use billet_api::text;
use common::billet;

const POOL: &str = "apiVersion: billet.dev/v1\nkind: PodPool\nmetadata: {name: a}\nspec: {cidr: 10.244.0.0/16}\n";

fn record(seed: u8, name: &str) -> Record {
    Statement::sign(&HostKey::from_seed(&[seed; 32]), &name.parse().unwrap(), &Facts::default()).unwrap().into()
}

fn ranged(seed: u8, name: &str, range: &str) -> String {
    Record { pod_cidrs: vec![range.parse().unwrap()], ..record(seed, name) }.to_yaml()
}

fn folder(files: &[(&str, &str)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    folder
}

/// Runs `billet host` with `DIR` standing for the folder, in both directions.
fn host(folder: &Path, line: &str, input: &str) -> (i32, String, String) {
    let folder = folder.to_str().unwrap();
    let line = format!("host {}", line.replace("DIR", folder));
    let (status, output, errors) = billet(&line.split(' ').collect::<Vec<&str>>(), input.as_bytes());
    (status, output, errors.replace(folder, "DIR"))
}

fn approve(folder: &Path, record: &Record, options: &str) -> (i32, String, String) {
    let line = format!("approve - --fingerprint {} --beside DIR -o yaml {options}", record.fingerprint());
    host(folder, line.trim(), &record.to_yaml())
}

#[test]
fn an_approval_takes_what_the_folder_leaves_free() {
    let taken = ranged(1, "a", "10.244.0.0/24").replace('\n', "\r\n");
    let files = [("pool.yml", POOL), ("rack/a.yaml", &taken), ("b.yaml", ""), (".git/x.yaml", "{"), ("notes.md", "{")];
    let folder = folder(&files);
    let given = |record: &Record, options: &str| {
        let (_, yaml, errors) = approve(folder.path(), record, options);
        Record::parse("output", yaml.as_bytes()).map_or(errors, |record| text::list(record.pod_cidrs))
    };
    for (record, options, expected) in [
        (record(2, "b"), "", "10.244.1.0/24"),
        (record(1, "a"), "", "10.244.0.0/24"),
        (record(2, "b"), "--pod-pool fd00::/64", "fd00::/96"),
        (record(2, "b"), "--pod-cidr 10.244.0.0/25", "of b overlaps 10.244.0.0/24 of a"),
        (record(1, "a"), "--pod-cidr 10.244.5.0/24", "of a are set to 10.244.0.0/24, and cannot change"),
        (record(2, "a"), "", "the name a is approved for another key in DIR/rack/a.yaml"),
        (record(1, "b"), "", "this key is already approved as a, in DIR/rack/a.yaml"),
        (record(2, "b"), "--label kubernetes.io/arch=arm64", "the host sets this label itself"),
        (record(2, "b"), "--taint a=b", "is not KEY[=VALUE]:EFFECT"),
    ] {
        assert!(given(&record, options).contains(expected), "{options}: {}", given(&record, options));
    }
}

#[test]
fn a_check_names_each_file_that_cannot_be_applied() {
    let (a, b) = (ranged(1, "a", "10.1.0.0/24"), ranged(2, "b", "10.2.0.0/24"));
    let unsigned = "apiVersion: kops.k8s.io/v1alpha2\nkind: Host\nmetadata: {name: b}\nspec: {publicKey: x}\n";
    let check = |second: &str, options: &str| {
        host(folder(&[("1.yaml", &a), ("2.yaml", second)]).path(), &format!("check DIR{options}"), "")
    };
    let beside_others = format!("# comment\n---\nkind: Namespace\n---\n{b}---\n{POOL}");
    assert_eq!(check(&beside_others, ""), (0, "the 2 Hosts are valid\n".into(), String::new()));
    assert_eq!(check(unsigned, " --allow-unsigned").0, 0);
    for (second, cause) in [
        (ranged(2, "b", "10.1.0.0/16"), "spec.podCIDRs: the pod range 10.1.0.0/16 of b overlaps 10.1.0.0/24 of a"),
        (ranged(2, "b", "10.2.0.1/24"), "spec.podCIDRs: 10.2.0.1/24 has host bits set"),
        (record(2, "a").to_yaml(), "metadata.name: DIR/1.yaml has a Host named a too"),
        (record(1, "b").to_yaml(), "spec.publicKey: this key is already approved as a"),
        (b.replace("\"cpus\": 0", "\"cpus\": 9"), "metadata.annotations[billet.dev/statement]: "),
        (b.replace("kind: Host", "kind: host"), "kind: expected Host"),
        (
            b.replace("  annotations:\n", "  annotations:\n    billet.dev/taints: a\n"),
            "metadata.annotations[billet.dev/taints]",
        ),
        (b.replace("  annotations:\n", "  labels: {a: b c}\n  annotations:\n"), "metadata.labels[a]: the value"),
        (unsigned.into(), "metadata.annotations[billet.dev/statement]: missing"),
        (POOL.replace("PodPool", "podpool"), "kind: expected PodPool or HostConfig"),
        (POOL.replace("/16", "/26"), "spec: 10.244.0.0/26 has no parts of /24"),
    ] {
        let (status, output, errors) = check(&second, "");
        assert!(status == 1 && output.is_empty() && errors.contains(&format!("DIR/2.yaml: {cause}")), "{errors}");
    }
    assert!(host(folder(&[]).path(), "check DIR", "").2.contains("no Host was found"));
}

#[test]
fn a_replacement_changes_the_key_and_nothing_else() {
    let options = "--name edge --label rack=7 --role worker --taint a:NoSchedule --instance-group far";
    let (old, new) = (record(1, "x"), record(2, "y"));
    let reviewed = approve(folder(&[("pool.yaml", POOL)]).path(), &old, options).1;
    let folder = folder(&[("edge.yaml", &reviewed)]);
    let replace = |fingerprint| {
        host(
            folder.path(),
            &format!("replace DIR/edge.yaml --record - --fingerprint {fingerprint} -o yaml"),
            &new.to_yaml(),
        )
    };
    assert!(replace(old.fingerprint()).2.contains("does not match"));
    let mut heir = Record::parse("output", replace(new.fingerprint()).1.as_bytes()).unwrap();
    assert_eq!((heir.replaces(), heir.labels.len(), heir.pod_cidrs.len()), (Some(old.fingerprint()), 2, 1));
    heir.annotations.remove("billet.dev/replaces");
    assert_eq!(heir, Record { statement: new.statement, ..Record::parse("old", reviewed.as_bytes()).unwrap() });
}

#[test]
fn a_machine_on_a_list_cannot_give_itself_a_role_or_a_range() {
    let mut own = Record::parse("own", ranged(1, "a", "10.9.0.0/16").as_bytes()).unwrap();
    own.labels.insert("node-role.kubernetes.io/control-plane".into(), String::new());
    let folder = folder(&[("found/a.yaml", &own.to_yaml()), ("hosts/pool.yaml", POOL)]);
    let line = "approve - --records DIR/found --beside DIR/hosts --label rack=7 -o yaml";
    let yaml = host(folder.path(), line, &format!("fingerprint\n{}\n", own.fingerprint())).1;
    let approved = Record::parse("output", yaml.as_bytes()).unwrap();
    assert_eq!(
        (text::list(approved.labels.keys()), text::list(approved.pod_cidrs)),
        ("rack".into(), "10.244.0.0/24".into())
    );
}
