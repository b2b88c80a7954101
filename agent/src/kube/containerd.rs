//! containerd's settings.

use anyhow::Result;
use billet_api::config::{Config, RemoteConfig, overlay};
use billet_init::services;
use billet_sys::files;
use serde_json::{Value, json};

use super::images::Store;
use super::registries;
use super::service::Service;
use crate::probe::liveness::{CONTAINERD, CONTAINERD_SOCKET};

pub const PROGRAM: &str = "/usr/bin/containerd";
const SETTINGS: &str = "/etc/containerd/config.toml";
/// Go programs read every file in this folder, once.
const AUTHORITIES: &str = "/etc/ssl/certs/site.pem";

/// A change of settings restarts containerd, and no container.
pub fn declare(config: &Config, logins: &RemoteConfig, store: &Store) -> Result<()> {
    let service = service(config, logins, store)?;
    for folder in files::names(registries::FOLDER) {
        let paths = ["hosts.toml", "ca.crt"].map(|file| format!("{}/{folder}/{file}", registries::FOLDER));
        let stale = paths.iter().filter(|path| service.reloaded.iter().all(|(wanted, _)| wanted != *path));
        stale.for_each(|path| drop(std::fs::remove_file(path)));
        // Even an empty folder would hide the default mirrors.
        let _ = std::fs::remove_dir(format!("{}/{folder}", registries::FOLDER));
    }
    // Whoever waits for the socket must get the new containerd, and not the one that is about to stop.
    if services::declared().get(CONTAINERD) != Some(&service.spec()?) {
        let _ = std::fs::remove_file(CONTAINERD_SOCKET);
    }
    service.declare(CONTAINERD)
}

fn settings(config: &Config, logins: &RemoteConfig, pause: &str) -> Value {
    let unused =
        ["blockfile", "btrfs", "devmapper", "erofs", "zfs"].map(|name| format!("io.containerd.snapshotter.v1.{name}"));
    let plugins = config.containerd.settings.get("plugins");
    // A snapshotter that the site has settings for is not unused.
    let unused = unused.into_iter().filter(|name| plugins.and_then(|all| all.get(name)).is_none());
    // kubelet takes its cgroup driver from here.
    let mut runtimes =
        json!({ "runc": { "runtime_type": "io.containerd.runc.v2", "options": { "SystemdCgroup": false } } });
    overlay(&mut runtimes, &json!(config.containerd.runtimes));
    let mut settings = json!({
        "version": 3,
        "oom_score": -999,
        // Otherwise it runs on, useless and unnoticed, when its database does not open.
        "required_plugins": ["io.containerd.grpc.v1.cri"],
        "disabled_plugins": unused.chain(["io.containerd.internal.v1.opt".into()]).collect::<Vec<String>>(),
        "plugins": {
            "io.containerd.cri.v1.images": {
                "pinned_images": { "sandbox": pause },
                // The transfer service takes neither the logins, nor two folders of mirrors, nor the next key.
                "use_local_image_pull": true,
                // Otherwise a power cut can leave an image that is recorded as whole, with empty files in it.
                "image_pull_with_sync_fs": true,
                "registry": {
                    "config_path": format!("{}:{}", registries::FOLDER, registries::OTHERS),
                    "configs": registries::logins(logins),
                },
            },
            "io.containerd.cri.v1.runtime": {
                // So that a pod which is not root can open the devices and raw volumes that it is given.
                "device_ownership_from_security_context": true,
                "containerd": { "runtimes": runtimes },
                "cni": { "bin_dirs": ["/opt/cni/bin"], "conf_dir": "/etc/cni/net.d", "use_internal_loopback": true },
            },
        },
    });
    overlay(&mut settings, &config.containerd.settings.clone().into());
    settings
}

fn service(config: &Config, logins: &RemoteConfig, store: &Store) -> Result<Service> {
    let mut environment = registries::proxy_environment(config, logins.proxy_login.as_ref());
    // Each pod's shim inherits this, and would otherwise round its small heap up to huge pages.
    environment.push(("GODEBUG".into(), "disablethp=1".into()));
    Ok(Service {
        command: [PROGRAM, "--config", SETTINGS].map(String::from).into(),
        environment,
        settings: vec![
            (SETTINGS.into(), toml::to_string(&settings(config, logins, &store.pause))?),
            (AUTHORITIES.into(), config.trust.ca.as_ref().map(ToString::to_string).unwrap_or_default()),
        ],
        reloaded: registries::files(config, &store.registries())?,
        ..Service::default()
    })
}
