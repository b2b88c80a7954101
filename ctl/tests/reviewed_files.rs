//! A folder of Hosts in place of a cluster.

mod common;

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use billet_api::identity::HostKey;
use billet_api::identity::record::Record;
use billet_api::identity::statement::{Facts, Statement};
use billet_api::text;
use common::billet;
use serde_json::{Value, json};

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
    let note = "note: DIR/2.yaml: passed over what is no Host: Namespace\n";
    assert_eq!(check(&beside_others, ""), (0, "the 2 Hosts are valid\n".into(), note.into()));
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
        (POOL.replace("PodPool", "podpool"), "kind: expected one of HostConfig, Fleet, PodPool"),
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
    let own = format!("replace DIR/edge.yaml --record DIR/edge.yaml --fingerprint {} -o yaml", old.fingerprint());
    assert!(host(folder.path(), &own, "").2.contains("has the new key already"));
    let mut heir = Record::parse("output", replace(new.fingerprint()).1.as_bytes()).unwrap();
    assert_eq!((heir.replaces(), heir.labels.len(), heir.pod_cidrs.len()), (Some(old.fingerprint()), 2, 1));
    heir.annotations.remove("billet.dev/replaces");
    assert_eq!(heir, Record { statement: new.statement, ..Record::parse("old", reviewed.as_bytes()).unwrap() });
}

#[test]
fn a_record_gives_nothing_but_its_signed_statement() {
    let signed = record(1, "a");
    let doctored = Record {
        name: "cp-1".parse().unwrap(),
        labels: [("node-role.kubernetes.io/control-plane".into(), String::new())].into(),
        annotations: [("billet.dev/replaces".into(), record(2, "b").fingerprint().to_string())].into(),
        instance_group: Some("masters".into()),
        pod_cidrs: vec!["10.9.0.0/16".parse().unwrap()],
        statement: signed.statement.clone(),
    };
    let folder = folder(&[("found/a.yaml", &doctored.to_yaml()), ("hosts/pool.yaml", POOL)]);
    let collected = host(folder.path(), "collect DIR/found", "").1;
    assert_eq!(collected, format!("serial,fingerprint,name,group\n,{},a,\n", signed.fingerprint()));

    let expected = Record {
        labels: [("rack".into(), "7".into())].into(),
        pod_cidrs: vec!["10.244.0.0/24".parse().unwrap()],
        ..signed.clone()
    };
    for source in [format!("DIR/found/a.yaml --fingerprint {}", signed.fingerprint()), "- --records DIR/found".into()] {
        let line = format!("approve {source} --beside DIR/hosts --label rack=7 -o yaml");
        let (_, yaml, errors) = host(folder.path(), &line, &format!("fingerprint\n{}\n", signed.fingerprint()));
        assert_eq!(Record::parse("output", yaml.as_bytes()), Ok(expected.clone()));
        assert!(
            errors.contains("no signature covers: the name cp-1, the instance group masters, the label"),
            "{errors}"
        );
        assert!(errors.contains("approves a (no serial, no group, pod range 10.244.0.0/24)"), "{errors}");
    }
    let shown = host(folder.path(), "verify DIR/found/a.yaml", "").1;
    assert_eq!(shown.lines().filter(|line| line.starts_with("Not signed")).count(), 5, "{shown}");
}

#[test]
fn a_group_that_no_pool_in_the_folder_serves_is_refused() {
    let folder = folder(&[("pool.yaml", &POOL.replace("/16", "/16, instanceGroup: gpu"))]);
    let (status, yaml, errors) = approve(folder.path(), &record(1, "a"), "--instance-group gpus");
    assert!((status, &*yaml) == (1, "") && errors.contains("no PodPool serves the instance group gpus"), "{errors}");
    assert_eq!(approve(folder.path(), &record(1, "a"), "--instance-group gpus --no-pod-cidr").0, 0);
}

#[test]
fn a_check_passes_over_other_kinds_and_files_and_names_them() {
    let object = |api: &str, kind: &str| format!("---\n{{apiVersion: {api}, kind: {kind}, metadata: {{name: x}}}}\n");
    let others = [("billet.dev/v1", "Fleet"), ("billet.dev/v1", "TrustPolicy"), ("ingress.example/v1", "Host")];
    let others = others.map(|(api, kind)| object(api, kind)).concat();
    let a = record(1, "a").to_yaml();
    let folder = folder(&[("a.yaml", &a), ("b.yaml", &others), ("c.yaml.txt", &a), (".d.yaml", &a), ("e.yaml", "")]);
    let (status, json, errors) = host(folder.path(), "check DIR --json", "");
    let json: Value = serde_json::from_str(&json).unwrap();
    assert_eq!((status, &json["hosts"], json["passedOver"].as_array().unwrap().len()), (0, &json!(1), 4), "{errors}");
    for named in
        ["b.yaml: passed over what is no Host: Fleet x, TrustPolicy x, Host x", "c.yaml.txt", ".d.yaml", "e.yaml"]
    {
        assert!(errors.contains(named), "{named} in {errors}");
    }
}

#[test]
fn every_record_in_a_folder_is_collected_or_named() {
    let records: Vec<Record> = (1..=6).map(|seed| record(seed, &format!("h{seed}"))).collect();
    let list =
        json!({ "kind": "List", "items": [records[3].to_value(), { "kind": "Namespace" }, records[4].to_value()] });
    let folder = folder(&[
        ("a.json", &records[0].to_value().to_string()),
        ("host.yaml.txt", &records[1].to_yaml()),
        ("site/room/rack/shelf/esp/host.yaml", &records[2].to_yaml()),
        ("list.yaml", &list.to_string()),
        ("host.yaml.bak", &records[5].to_yaml()),
    ]);
    std::os::unix::fs::symlink(folder.path(), folder.path().join("site/loop")).unwrap();
    let (status, csv, errors) = host(folder.path(), "collect DIR", "");
    let names: Vec<&str> = csv.lines().skip(1).filter_map(|row| row.split(',').nth(2)).collect();
    assert_eq!((status, names), (0, vec!["h1", "h2", "h3", "h4", "h5"]), "{errors}");
    assert!(
        ["host.yaml.bak", "no Host: Namespace", "site/loop"].iter().all(|named| errors.contains(named)),
        "{errors}"
    );

    let one = format!("approve DIR/list.yaml --fingerprint {} -o yaml", records[4].fingerprint());
    assert_eq!(host(folder.path(), &one, "").1, records[4].to_yaml());
}

#[test]
fn a_folder_that_cannot_be_read_fails_the_command() {
    let folder = folder(&[("a.yaml", &record(1, "a").to_yaml()), ("locked/b.yaml", &record(2, "b").to_yaml())]);
    let locked = folder.path().join("locked");
    std::os::unix::fs::symlink("gone", folder.path().join("unmounted")).unwrap();
    std::fs::set_permissions(&locked, Permissions::from_mode(0o000)).unwrap();
    let outputs = ["collect", "check"].map(|verb| {
        // Root reads any folder, unless it gives up that right.
        let is_root = std::fs::read_dir(&locked).is_ok();
        let mut command = Command::new(if is_root { "setpriv" } else { "env" });
        if is_root {
            command.arg("--bounding-set=-dac_override,-dac_read_search");
        }
        let command = command.args([env!("CARGO_BIN_EXE_billet"), "host", verb]).arg(folder.path());
        command.output().expect("as root, this test needs setpriv from util-linux")
    });
    std::fs::set_permissions(&locked, Permissions::from_mode(0o700)).unwrap();
    for output in outputs {
        let errors = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{errors}");
        assert!(errors.contains("locked: Permission denied") && errors.contains("unmounted: No such file"), "{errors}");
    }
}

#[test]
fn a_list_with_other_titles_has_its_serials_checked_and_its_names_taken() {
    let facts = Facts { serial: "S-1".into(), ..Facts::default() };
    let own = Record::from(Statement::sign(&HostKey::from_seed(&[1; 32]), &"a".parse().unwrap(), &facts).unwrap());
    let folder = folder(&[("a.yaml", &own.to_yaml())]);
    let approve = |serial: &str| {
        let list =
            format!("Service Tag,Fingerprint,Node name,Group name,Rack\n{serial},{},db,Storage,7", own.fingerprint());
        host(folder.path(), "approve - --records DIR -o yaml", &list)
    };
    assert!(approve("S-2").2.contains(":2: serial: the host with this fingerprint has \"S-1\""));
    let errors = approve("S-1").2;
    for said in ["the column \"Rack\"", "\"Storage\" is read as \"storage\"", "approves db (serial S-1, group storage,"]
    {
        assert!(errors.contains(said), "{said} in {errors}");
    }
}

#[test]
fn json_has_no_raw_control_character() {
    let mut old = record(1, "a");
    old.annotations.insert("note".into(), "\u{9b}2J\u{7f}\u{202e}".into());
    let facts = Facts { serial: "\u{1b}[2J".into(), ..Facts::default() };
    let new = Record::from(Statement::sign(&HostKey::from_seed(&[2; 32]), &"b".parse().unwrap(), &facts).unwrap());
    let folder = folder(&[("old.json", &old.to_value().to_string()), ("new.yaml", &new.to_yaml())]);
    let replace = format!("replace DIR/old.json --record DIR/new.yaml --fingerprint {} -o json", new.fingerprint());
    for line in ["verify DIR/old.json --json", "collect DIR --json", &replace] {
        let (status, json, errors) = host(folder.path(), line, "");
        assert!(status == 0 && serde_json::from_str::<Value>(&json).is_ok(), "{line}: {errors}");
        assert!((json + &errors).chars().all(|c| matches!(c, ' '..='~' | '\n')), "{line}");
    }
}

/// More documents than a YAML reader takes by default.
#[test]
fn the_output_of_a_long_list_passes_the_check() {
    let records: Vec<Record> = (0..1100_u16)
        .map(|number| {
            let key = HostKey::from_seed(&std::array::from_fn(|index| number.to_le_bytes()[index % 2]));
            Statement::sign(&key, &format!("h{number}").parse().unwrap(), &Facts::default()).unwrap().into()
        })
        .collect();
    let list: String = records.iter().map(|record| format!("{}\n", record.fingerprint())).collect();
    let all = records.iter().map(Record::to_yaml).collect::<Vec<String>>().join("---\n");
    let folder = folder(&[("found.yaml", &all), ("list.csv", &format!("fingerprint\n{list}")), ("pool.yaml", POOL)]);
    let line = "approve DIR/list.csv --records DIR/found.yaml --beside DIR/pool.yaml --pod-pool 10.0.0.0/8 -o yaml";
    std::fs::write(folder.path().join("hosts.yaml"), host(folder.path(), line, "").1).unwrap();
    assert_eq!(host(folder.path(), "check DIR/hosts.yaml", "").1, "the 1100 Hosts are valid\n");
}
