//! kubelet's settings.

use std::fs;

use anyhow::{Context, Result};
use billet_api::config::overlay;
use billet_api::identity::record::FINGERPRINT_LABEL;
use billet_api::labels::{self, Taint};
use billet_api::net::node_ip;
use billet_api::release::Release;
use billet_sys::files;
use billet_sys::paths::{KUBELET_CLIENT, KUBELET_SERVING};
use serde_json::{Value, json};

use super::service::{CA_FILE, Inputs, Service, kubeconfig};
use crate::probe::liveness::CONTAINERD_SOCKET;

pub const PROGRAM: &str = "/usr/bin/kubelet";
pub const SETTINGS: &str = "/etc/kubernetes/kubelet.json";
pub const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const CLIENT_CA: &str = "/etc/kubernetes/pki/client-ca.crt";
const STATIC_PODS: &str = "/etc/kubernetes/manifests";
/// Tells the site config's manifests from any that something else puts there.
const OWN: &str = "billet-";
/// kubelet exits if these settings are not the ones that its checkpoints were written by.
const CHECKPOINTED: [&str; 7] = [
    "/cpuManagerPolicy",
    "/cpuManagerPolicyOptions",
    "/kubeReserved/cpu",
    "/memoryManagerPolicy",
    "/reservedMemory",
    "/reservedSystemCPUs",
    "/systemReserved/cpu",
];
const CHECKPOINTS: [&str; 2] = ["/var/lib/kubelet/cpu_manager_state", "/var/lib/kubelet/memory_manager_state"];

/// What pods cannot have: room for the agent, kubelet, containerd, kube-proxy and the kernel.
fn reserved(memory_bytes: u64) -> u64 {
    ((320 << 20) + memory_bytes / 32).min(memory_bytes / 2).min(2 << 30) >> 20 << 20
}

/// kubelet shows this file's PRETTY_NAME as the Node's OS image.
pub fn name_release(Release { name, version, .. }: &Release) -> Result<()> {
    let Some(name) = name else { return Ok(()) };
    let text = format!(
        "NAME=Billet\nID=billet\nVERSION_ID={version}\nIMAGE_VERSION={name}\nPRETTY_NAME=\"Billet {version} (release {name})\"\n"
    );
    files::write("/etc/os-release", text, files::PUBLIC)
}

/// What kubelet finds around it.
pub fn prepare(inputs: &Inputs<'_>) -> Result<()> {
    // The daemons' code must not be dropped to make room for pods. The rest of the reserve is the kernel's.
    fs::write("/sys/fs/cgroup/system/memory.min", (reserved(inputs.memory_bytes) / 5 * 3).to_string())?;
    fs::create_dir_all(STATIC_PODS)?;
    let wanted = inputs.config.static_pods.iter().filter(|(_, text)| !text.trim().is_empty());
    let wanted: Vec<(String, &String)> = wanted.map(|(name, text)| (format!("{OWN}{name}.yaml"), text)).collect();
    for (name, text) in &wanted {
        // kubelet would read a draft in its folder.
        let (draft, path) = (format!("{STATIC_PODS}.draft"), format!("{STATIC_PODS}/{name}"));
        if !fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
            files::write(&draft, text, files::SECRET)?;
            fs::rename(draft, path)?;
        }
    }
    let is_stale = |name: &String| name.starts_with(OWN) && wanted.iter().all(|(other, _)| other != name);
    let mut stale = files::names(STATIC_PODS).into_iter().filter(is_stale);
    Ok(stale.try_for_each(|name| fs::remove_file(format!("{STATIC_PODS}/{name}")))?)
}

/// To be called before the settings of `new` are written. Those of an earlier boot are gone with its checkpoints.
pub fn drop_outdated_checkpoints(new: &Service) -> Result<()> {
    let Ok(old) = files::read_json::<Value>(SETTINGS) else { return Ok(()) };
    let Some((_, text)) = new.reloaded.iter().find(|(path, _)| path == SETTINGS) else { return Ok(()) };
    if outdates_checkpoints(&old, &serde_json::from_str(text)?) {
        CHECKPOINTS.iter().for_each(|path| drop(fs::remove_file(path)));
    }
    Ok(())
}

fn outdates_checkpoints(old: &Value, new: &Value) -> bool {
    CHECKPOINTED.iter().any(|field| old.pointer(field) != new.pointer(field))
}

/// The static CPU policy does not start unless some CPU is reserved. It rounds up, and so keeps one core shared.
fn reserve_cpu(settings: &mut Value) {
    let is_set = |field: &&str| settings.pointer(field).is_some_and(|value| value != "");
    let is_reserved = ["/reservedSystemCPUs", "/kubeReserved/cpu", "/systemReserved/cpu"].iter().any(is_set);
    if settings["cpuManagerPolicy"] == "static" && !is_reserved {
        overlay(settings, &json!({ "systemReserved": { "cpu": "100m" } }));
    }
}

pub fn service(inputs: &Inputs<'_>) -> Result<Service> {
    let Inputs { config, enrolment, ips, .. } = inputs;
    let cluster = &config.cluster;
    let ca = cluster.ca.as_ref().context("neither the site config nor the server gives cluster.ca")?;
    let mut settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": { "anonymous": { "enabled": false }, "webhook": { "enabled": true }, "x509": { "clientCAFile": CLIENT_CA } },
        "authorization": { "mode": "Webhook" },
        "containerRuntimeEndpoint": format!("unix://{}", CONTAINERD_SOCKET),
        "cgroupDriver": "cgroupfs",
        "clusterDNS": cluster.dns,
        "clusterDomain": cluster.domain(),
        // The agent renews, by the host key. A node that could renew by itself could not be revoked.
        "rotateCertificates": false,
        // A kubelet that finds its Node still Ready from the last boot marks it NotReady, until the next such look.
        "nodeStatusUpdateFrequency": "2s",
        // The default, which setting the above would change.
        "nodeStatusReportFrequency": "5m",
        "staticPodPath": STATIC_PODS,
        "systemReserved": { "memory": format!("{}Mi", reserved(inputs.memory_bytes) >> 20) },
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        // kubelet's defaults, but for memory: its 100 MiB would be a fifth of a small machine.
        "evictionHard": {
            "memory.available": (inputs.memory_bytes / 32).min(100 << 20).to_string(),
            "nodefs.available": "10%",
            "nodefs.inodesFree": "5%",
            "imagefs.available": "15%",
            "imagefs.inodesFree": "5%",
        },
    });
    overlay(&mut settings, &config.kubelet.clone().into());
    reserve_cpu(&mut settings);
    let files = vec![
        (
            KUBECONFIG.into(),
            kubeconfig(cluster, json!({ "client-certificate": KUBELET_CLIENT, "client-key": KUBELET_CLIENT }))?,
        ),
        (CA_FILE.into(), ca.to_string()),
    ];
    let client_ca = cluster.client_ca.as_ref().unwrap_or(ca).to_string();
    let mut reloaded = vec![(KUBELET_CLIENT.into(), enrolment.client.pem()), (CLIENT_CA.into(), client_ca)];
    // Without one for these very addresses, kubelet signs its own.
    if let Some(serving) = enrolment.serving_for(ips) {
        overlay(&mut settings, &json!({ "tlsCertFile": KUBELET_SERVING, "tlsPrivateKeyFile": KUBELET_SERVING }));
        reloaded.push((KUBELET_SERVING.into(), serving.pem()));
    }
    // Taints count only when the Node is made, so new ones are no reason for a restart.
    let occasion = format!("{} {settings}", enrolment.restarts);
    let taints = labels::merge_taints(config.node.taints.iter().chain(&enrolment.taints));
    overlay(&mut settings, &json!({ "registerWithTaints": taints.iter().map(Taint::to_value).collect::<Value>() }));
    reloaded.push((SETTINGS.into(), format!("{settings:#}")));
    let labels: String = config.node.labels.iter().map(|(key, value)| format!(",{key}={value}")).collect();
    let command = [
        PROGRAM.into(),
        format!("--config={SETTINGS}"),
        format!("--kubeconfig={KUBECONFIG}"),
        format!("--hostname-override={}", enrolment.name),
        format!("--node-labels={FINGERPRINT_LABEL}={}{labels}", inputs.fingerprint.label()),
        "--runtime-cgroups=/system/containerd".into(),
    ];
    Ok(Service {
        command: command.into_iter().chain(node_ip::kubelet_flags(config, ips)).collect(),
        environment: Vec::new(),
        settings: files,
        reloaded,
        occasion,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn cfg_1_the_static_cpu_policy_gets_a_reserve_unless_the_site_gives_one() {
        for (mut settings, cpu) in [
            (json!({ "cpuManagerPolicy": "static" }), json!("100m")),
            (json!({ "cpuManagerPolicy": "static", "reservedSystemCPUs": "" }), json!("100m")),
            (json!({ "cpuManagerPolicy": "static", "reservedSystemCPUs": "0" }), json!(null)),
            (json!({ "cpuManagerPolicy": "static", "kubeReserved": { "cpu": "1" } }), json!(null)),
            (json!({ "cpuManagerPolicy": "static", "systemReserved": { "cpu": "2" } }), json!("2")),
            (json!({ "cpuManagerPolicy": "none" }), json!(null)),
        ] {
            settings["systemReserved"]["memory"] = "1Gi".into();
            super::reserve_cpu(&mut settings);
            assert_eq!(
                (&settings["systemReserved"]["cpu"], &settings["systemReserved"]["memory"]),
                (&cpu, &json!("1Gi"))
            );
        }
    }

    #[test]
    fn a_change_of_policy_and_its_undoing_both_outdate_the_checkpoints() {
        let plain = json!({ "maxPods": 9 });
        let pinned = json!({ "cpuManagerPolicy": "static" });
        assert!(super::outdates_checkpoints(&plain, &pinned) && super::outdates_checkpoints(&pinned, &plain));
        assert!(!super::outdates_checkpoints(&plain, &json!({ "maxPods": 8 })));
    }

    #[test]
    fn the_reserve_grows_slowly_and_leaves_half_of_a_small_machine() {
        assert_eq!([456, 1024, 16_384, 524_288].map(|mib| super::reserved(mib << 20) >> 20), [228, 352, 832, 2048]);
    }
}
