//! `billet cluster`, as far as it goes without a host.

mod common;

use std::fs;
use std::path::Path;
use std::process::Command;

use billet_api::config::Source;
use billet_api::identity::record::Record;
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
    assert!(status == 0 && errors.starts_with("note: edge has new secrets in"), "{errors}");
    assert_eq!(run(&good, "config"), (0, site.clone(), String::new()));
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

/// Runs `billet cluster config` with this text as the folder's cluster file.
fn config(folder: &Path, text: &str, options: &[&str]) -> (i32, String, String) {
    let path = folder.join("cluster.toml");
    fs::write(&path, text).unwrap();
    billet(&[&["cluster", "config", "--cluster", path.to_str().unwrap()], options].concat(), b"")
}

fn git(folder: &Path, words: &str) -> String {
    let mut git = Command::new("git");
    git.current_dir(folder).env("GIT_CONFIG_GLOBAL", "/dev/null").args(words.split(' '));
    let output = git.output().expect("this test needs git");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn git_takes_no_secret_whatever_was_in_the_folder() {
    let public = "cluster.toml edge-ca.crt";
    for (setting, earlier, added) in [
        ("", None, public.to_owned()),
        ("", Some(("secrets/notes", "mine")), format!("{public} secrets/.gitignore secrets/notes")),
        ("", Some(("secrets/.gitignore", "*.bak")), format!("{public} secrets/.gitignore")),
        ("secrets = '.'\n", None, format!(".gitignore {public}")),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        fs::create_dir(folder.join("secrets")).unwrap();
        earlier.inspect(|(name, text)| fs::write(folder.join(name), text).unwrap());
        assert_eq!(config(folder, &format!("{HEAD}{setting}{}", host("a", 11)), &[]).0, 0);
        git(folder, "init -q");
        git(folder, "add -A");
        assert_eq!(git(folder, "ls-files").replace('\n', " ").trim(), added);
    }
}

#[test]
fn a_clone_without_the_secrets_makes_others_only_on_request() {
    let text = format!("{HEAD}{}", host("a", 11));
    let original = tempfile::tempdir().unwrap();
    let site = config(original.path(), &text, &[]).1;
    let certificate = fs::read_to_string(original.path().join("edge-ca.crt")).unwrap();
    assert!(site.contains(certificate.trim()));
    // The first release left no certificate.
    for (name, contents) in [("edge-ca.crt", &*certificate), ("hosts/a.yaml", RECORD)] {
        let clone = tempfile::tempdir().unwrap();
        let clone = clone.path();
        fs::create_dir(clone.join("hosts")).unwrap();
        fs::write(clone.join(name), contents).unwrap();
        let (status, output, errors) = config(clone, &text, &[]);
        assert!(status == 1 && output.is_empty() && errors.contains(name) && errors.contains("--new"), "{errors}");
        assert!(!clone.join("secrets").exists());

        let (status, other, _) = config(clone, &text, &["--new"]);
        assert!(status == 0 && other != site);
        assert!(other.contains(fs::read_to_string(clone.join("edge-ca.crt")).unwrap().trim()));
        assert_eq!(config(clone, &text, &["--new"]).1, other);
    }
}

#[test]
fn every_copy_of_the_first_releases_secrets_gives_hosts_the_same_release_key() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v1/cluster");
    let text = fs::read_to_string(fixture.join("cluster.toml")).unwrap();
    let keys_in = |folder: &Path, text: &str| {
        let site = Source::parse("site", config(folder, text, &[]).1.as_bytes()).unwrap();
        billet_api::text::list(&site.config().update.keys)
    };
    let key_in = |path: &Path| billet(&["release", "key", path.to_str().unwrap()], b"").1.trim().to_owned();
    let copies = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let keys = copies.each_ref().map(|copy| {
        let secrets = copy.path().join("secrets");
        fs::create_dir(&secrets).unwrap();
        fs::copy(fixture.join("secrets/cluster.json"), secrets.join("cluster.json")).unwrap();
        let key = keys_in(copy.path(), &text);
        assert_eq!(key, key_in(&secrets.join("release.key")));
        assert_eq!(fs::read_to_string(secrets.join(".gitignore")).unwrap(), "*\n");
        key
    });
    assert!(keys[0].starts_with("ed25519:") && keys[0] == keys[1]);

    let folder = copies[0].path();
    let own = key_in(&folder.join("own.key"));
    assert_eq!(keys_in(folder, &format!("release_keys = ['{own}']\n{text}")), own);
    assert!(!config(folder, &format!("release_keys = []\n{text}"), &[]).1.contains("[update]"));
}
