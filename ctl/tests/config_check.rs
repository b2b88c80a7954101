//! `billet config check` on manifests, as people and kubectl write them.

mod common;

use common::billet;
use serde_json::{Value, json};

const FLEET: &str = "apiVersion: billet.dev/v1\nkind: Fleet\nmetadata: {name: default, namespace: kops-system}\n\
    spec:\n  channel: stable\n  groups:\n  - {name: a, window: &w {start: '22:00', end: '04:00', timeZone: UTC}}\n  \
    - {name: b, window: *w}\n";

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({ "apiVersion": "billet.dev/v1", "kind": kind, "metadata": { "name": name, "namespace": "kops-system" }, "spec": spec })
}

fn host_config(name: &str, host: &str, config: &str) -> Value {
    object("HostConfig", name, json!({ "host": host, "config": format!("version = 1\n{config}\n") }))
}

fn documents(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{}", serde_saphyr::to_string(object).unwrap())).collect()
}

fn check(text: &str) -> (i32, String, String) {
    billet(&["config", "check", "-"], text.as_bytes())
}

#[test]
fn every_form_is_checked_and_its_faults_are_found() {
    let forms: [fn(&[Value]) -> String; 5] = [
        documents,
        |all| documents(&[json!({ "apiVersion": "v1", "kind": "List", "items": all })]),
        |all| json!({ "apiVersion": "v1", "kind": "List", "items": all }).to_string(),
        |all| all.iter().map(|object| format!("{object:#}\n")).collect(),
        |all| format!("\u{feff}# ours\n{}", documents(all)).replace('\n', "\r\n"),
    ];
    let pool = object("PodPool", "pods", json!({ "cidr": "10.244.0.0/16" }));
    for form in forms {
        let good = form(&[host_config("a", "a", ""), pool.clone(), host_config("b", "b", "kubelet.maxPods = 9")]);
        assert_eq!(check(&good), (0, "the 2 HostConfigs are valid\nthe PodPool is valid\n".into(), String::new()));
        let (status, _, errors) = check(&form(&[pool.clone(), host_config("b", "b", "node.ipz = []")]));
        assert!(status == 1 && errors.contains("node.ipz: unknown key") && errors.contains("HostConfig b"), "{errors}");
    }
}

#[test]
fn each_kind_in_a_file_is_checked_or_named() {
    let mut bare = host_config("a", "a", "");
    bare["metadata"] = json!({ "name": "a" });
    let other = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": "notes" } });
    let trust = object("TrustPolicy", "site", json!({ "attestation": "require", "machines": [] }));
    let (status, output, errors) = check(&format!("{FLEET}{}", documents(&[bare, other, trust])));
    assert_eq!((status, &*output), (0, "the HostConfig is valid\nthe Fleet is valid\nthe TrustPolicy is valid\n"));
    assert!(errors.contains("ConfigMap notes is passed over"), "{errors}");
    assert!(errors.contains("HostConfig a names no namespace, so apply it with `kubectl apply -n kops-system`"));
}

#[test]
fn a_slip_in_one_object_fails_the_file() {
    let good = documents(&[host_config("a", "a", "")]);
    let second = documents(&[host_config("b", "b", "")]);
    for (last, error) in [
        (second.replace("HostConfig", "Hostconfig"), "kind: expected one of HostConfig, "),
        (second.replace("billet.dev/v1", "billet.io/v1"), "apiVersion: expected billet.dev/v1, in HostConfig b"),
        (second.replace("kops-system", "default"), "metadata.namespace: expected kops-system"),
        (second.replace("kind: HostConfig", ""), "kind: object 2 has none"),
        (good.clone(), "the name is used twice, in HostConfig a"),
        (format!("---\n{}", FLEET.replace("channel", "chanel")), "unknown key `chanel`"),
        (format!("---\n{}", FLEET.replace("*w}", "*w")), "not valid YAML"),
        (documents(&[object("PodPool", "p", json!({ "cidr": "10.244.0.1/16" }))]), "host bits"),
        (documents(&[object("TrustPolicy", "t", json!({ "atestation": "require" }))]), "spec.atestation: unknown key"),
    ] {
        let (status, output, errors) = check(&format!("{good}{last}"));
        assert!(status == 1 && output.is_empty() && errors.contains(error), "{last}: {errors}");
    }
}

#[test]
fn the_limit_on_size_is_for_each_host_and_not_for_the_file() {
    let padding = format!("# {}", "x".repeat(120 * 1024));
    let five = |host: fn(u8) -> String| {
        documents(&Vec::from_iter((0..5).map(|n| host_config(&format!("c{n}"), &host(n), &padding))))
    };
    assert_eq!(check(&five(|n| format!("h{n}"))).0, 0);
    let (status, _, errors) = check(&five(|_| "h".into()));
    assert!(status == 1 && errors.contains("larger than the limit of 512 KiB, in HostConfig c4 (host h)"), "{errors}");
}
