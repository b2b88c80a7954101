//! containerd's settings.

use anyhow::Result;
use billet_api::config::{Cni, Config};
use serde_json::json;

use super::{Service, cni, pause};

pub const SOCKET: &str = "/run/containerd/containerd.sock";
const SETTINGS: &str = "/etc/containerd/config.toml";
const REGISTRIES: &str = "/etc/containerd/certs.d";
const CNI_TEMPLATE: &str = "/etc/containerd/cni.template";

pub fn service(config: &Config, pause_image: &str) -> Result<Service> {
    let unused =
        ["aufs", "blockfile", "btrfs", "devmapper", "zfs"].map(|name| format!("io.containerd.snapshotter.v1.{name}"));
    let settings = json!({
        "version": 2,
        "oom_score": -999,
        "disabled_plugins": unused.into_iter().chain(["io.containerd.internal.v1.opt".into()]).collect::<Vec<String>>(),
        "plugins": { "io.containerd.grpc.v1.cri": {
            "sandbox_image": pause_image,
            // The image has no apparmor_parser to load profiles with.
            "disable_apparmor": true,
            // Otherwise a power cut can leave an image that is recorded as whole, with empty files in it.
            "image_pull_with_sync_fs": true,
            "registry": { "config_path": REGISTRIES },
            "cni": {
                "bin_dir": "/opt/cni/bin",
                "conf_dir": "/etc/cni/net.d",
                "conf_template": if config.cluster.cni == Cni::Builtin { CNI_TEMPLATE } else { "" },
            },
        } },
    });
    let pause = format!("server = \"http://{0}\"\n[host.\"http://{0}\"]\n", pause::ADDRESS);
    let mut reloaded = vec![
        (CNI_TEMPLATE.into(), cni::TEMPLATE.into()),
        (format!("{REGISTRIES}/{}/hosts.toml", pause::REGISTRY), pause),
    ];
    for (registry, settings) in &config.registries {
        // containerd tries mirrors in the order of their tables.
        let table = |mirror| {
            toml::to_string(&json!({ "host": { format!("{mirror}"): { "capabilities": ["pull", "resolve"] } } }))
        };
        let tables = settings.mirrors.iter().map(table).collect::<Result<String, _>>()?;
        reloaded.push((format!("{REGISTRIES}/{registry}/hosts.toml"), tables));
    }
    Ok(Service {
        command: ["/usr/bin/containerd", "--config", SETTINGS].map(String::from).into(),
        settings: vec![(SETTINGS.into(), toml::to_string(&settings)?)],
        reloaded,
    })
}
