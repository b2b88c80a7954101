//! The volumes that kubelet fills itself.

use anyhow::Result;
use serde_json::{Value, json};

use super::remove;
use crate::support::jobs::{job_with, run_jobs};
use crate::support::{Host, Site};

/// A job with each of these at `/NAME`.
fn with_volumes(name: &str, context: Value, volumes: &[(&str, Value)], script: &str) -> Value {
    let named = |(name, source): &(&str, Value)| {
        let mut volume = source.clone();
        volume["name"] = json!(name);
        volume
    };
    let mounts: Value =
        volumes.iter().map(|(name, _)| json!({ "name": name, "mountPath": format!("/{name}") })).collect();
    let spec = json!({ "securityContext": context, "volumes": volumes.iter().map(named).collect::<Value>() });
    let container = json!({ "volumeMounts": mounts, "resources": { "limits": { "memory": "64Mi" } } });
    let is = r#"is() { test "$(cat $1) $(stat -Lc %a:%g $1)" = "$2 $3"; }"#;
    job_with(name, spec, container, &format!("{is}; {script}"))
}

pub fn contents(site: &Site, _: &Host) -> Result<()> {
    let mapped = json!([{ "key": "second", "path": "deep/file", "mode": 0o400 }]);
    let facts = |pod: &str| {
        json!([
            { "path": "name", "fieldRef": { "fieldPath": "metadata.name" } },
            { "path": "memory", "mode": 0o400, "resourceFieldRef": { "containerName": pod, "resource": "limits.memory" } },
        ])
    };
    let volumes = |pod: &str| {
        let sources = json!([
            { "configMap": { "name": "settings", "items": mapped } },
            { "secret": { "name": "settings" } },
            { "downwardAPI": { "items": facts(pod) } },
        ]);
        [
            ("map", json!({ "configMap": { "name": "settings" } })),
            ("map-items", json!({ "configMap": { "name": "settings", "items": mapped } })),
            ("secret", json!({ "secret": { "secretName": "settings", "defaultMode": 0o400 } })),
            ("secret-items", json!({ "secret": { "secretName": "settings", "items": mapped } })),
            ("facts", json!({ "downwardAPI": { "items": facts(pod) } })),
            ("all", json!({ "projected": { "sources": sources } })),
            ("disk", json!({ "emptyDir": {} })),
            ("memory", json!({ "emptyDir": { "medium": "Memory" } })),
        ]
    };
    // An fsGroup owns every file, and may read it.
    let script = |group: u32, private: u32| {
        format!(
            "is /map/first one 644:{group}; od -An -tx1 /map/bytes | grep 'de ad be ef'; \
             for volume in map-items secret-items all; do is /$volume/deep/file two {private}:{group}; done; \
             is /secret/first one {private}:{group}; is /all/first one 644:{group}; \
             for volume in facts all; do is /$volume/name $(hostname) 644:{group}; \
             is /$volume/memory 67108864 {private}:{group}; done; \
             grep ' /memory tmpfs ' /proc/mounts; grep ' /disk ext4 ' /proc/mounts; grep ' /secret tmpfs ro' /proc/mounts; \
             for volume in disk memory; do stat -c %a /$volume | grep '777$'; echo x > /$volume/f; \
             for mode in 644 666 777; do chmod $mode /$volume/f; is /$volume/f x $mode:{group}; done; done"
        )
    };
    let user = json!({ "runAsUser": 1000, "fsGroup": 2000 });
    let jobs = [
        with_volumes("as-root", json!({}), &volumes("as-root"), &script(0, 400)),
        with_volumes("as-user", user, &volumes("as-user"), &script(2000, 440)),
    ];
    run_jobs(site, &jobs)
}

/// Sources that change, come and go show in a running pod.
pub fn updates(site: &Site, _: &Host) -> Result<()> {
    let create = |name: &str| -> Result<()> {
        site.kubectl(&["create", "configmap", name, "--from-literal=key=old"])?;
        site.kubectl(&["create", "secret", "generic", name, "--from-literal=key=old"]).map(drop)
    };
    ["changes", "goes"].into_iter().try_for_each(create)?;
    let mut volumes = Vec::new();
    let names = ["changes", "goes", "comes"].map(|name| ["map", "secret", "all"].map(|kind| format!("{name}-{kind}")));
    for (name, [map, secret, all]) in ["changes", "goes", "comes"].into_iter().zip(&names) {
        let source = json!({ "name": name, "optional": true });
        volumes.extend([
            (&**map, json!({ "configMap": source })),
            (&**secret, json!({ "secret": { "secretName": name, "optional": true } })),
            (&**all, json!({ "projected": { "sources": [{ "configMap": source }] } })),
        ]);
    }
    let fact = |path: &str| json!({ "path": path, "fieldRef": { "fieldPath": format!("metadata.{path}") } });
    volumes.push(("facts", json!({ "downwardAPI": { "items": [fact("labels"), fact("annotations")] } })));
    site.run(&with_volumes("watcher", json!({}), &volumes, "sleep 9999"))?;
    let each = |check: &str| format!("set -e; for kind in map secret all; do {check}; done");
    site.exec("watcher", &each("grep old /changes-$kind/key; grep old /goes-$kind/key; test ! -e /comes-$kind/key"))?;

    create("comes")?;
    site.kubectl(&["delete", "configmap,secret", "goes"])?;
    site.kubectl(&["patch", "configmap", "changes", "-p", r#"{"data": {"key": "new"}}"#])?;
    site.kubectl(&["patch", "secret", "changes", "-p", r#"{"stringData": {"key": "new"}}"#])?;
    site.kubectl(&[
        "patch",
        "pod",
        "watcher",
        "-p",
        r#"{"metadata": {"labels": {"a": "new"}, "annotations": {"a": "new"}}}"#,
    ])?;
    site.eventually(
        "watcher",
        &each("grep new /changes-$kind/key; grep old /comes-$kind/key; test ! -e /goes-$kind/key"),
    )?;
    site.eventually("watcher", "grep a=.new /facts/labels && grep a=.new /facts/annotations")?;
    remove(site, &["watcher"])
}
