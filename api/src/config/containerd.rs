//! `[containerd]`: runtime handlers, and settings that are laid over the agent's own.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Fields;
use super::fault::{Fault, require, within_limit};

const MAX_RUNTIMES: usize = 32;
const RUNTIME: &str = "io.containerd.cri.v1.runtime";
const IMAGES: &str = "io.containerd.cri.v1.images";
const CRI: &str = "io.containerd.grpc.v1.cri";
/// The keys at the top of containerd's file that a site may set. containerd only logs one that it does not know.
const TOP_KEYS: [&str; 8] =
    ["debug", "imports", "metrics", "plugins", "proxy_plugins", "stream_processors", "temp", "timeouts"];
/// Keys of plugins that the agent depends on, or that only version 2 of the file had, with what to use instead.
const REFUSED: [(&str, &str, &str); 8] = [
    (IMAGES, "pinned_images", "the pause image is built in"),
    (IMAGES, "registry", "use [registries]"),
    (IMAGES, "use_local_image_pull", "logins and safe pulls need it"),
    (RUNTIME, "containerd/runtimes", "use [containerd.runtimes]"),
    (CRI, "cni", "in version 3 of containerd's file, this is in the plugin io.containerd.cri.v1.runtime"),
    (CRI, "containerd", "use [containerd.runtimes], or the plugin io.containerd.cri.v1.runtime"),
    (CRI, "registry", "use [registries]"),
    (CRI, "sandbox_image", "the pause image is built in"),
];

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Containerd {
    /// By the name that a RuntimeClass gives as its handler.
    pub runtimes: BTreeMap<String, Runtime>,
    /// Keys of containerd's config.toml, in version 3.
    pub settings: Fields,
}

/// The keys have containerd's own names.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Runtime {
    pub runtime_type: String,
    /// The shim, if it is not in /usr/bin under the name that its type gives.
    pub runtime_path: String,
    pub pod_annotations: Vec<String>,
    pub container_annotations: Vec<String>,
    pub privileged_without_host_devices: bool,
    pub cgroup_writable: bool,
    pub base_runtime_spec: String,
    pub snapshotter: String,
    /// For the shim, such as BinaryName.
    pub options: Fields,
}

impl Default for Runtime {
    fn default() -> Self {
        Self {
            runtime_type: "io.containerd.runc.v2".into(),
            runtime_path: String::new(),
            pod_annotations: Vec::new(),
            container_annotations: Vec::new(),
            privileged_without_host_devices: false,
            cgroup_writable: false,
            base_runtime_spec: String::new(),
            snapshotter: String::new(),
            options: Fields::new(),
        }
    }
}

impl Containerd {
    pub(super) fn check(&self) -> Result<(), Fault> {
        within_limit("containerd.runtimes", self.runtimes.len(), MAX_RUNTIMES)?;
        for (name, runtime) in &self.runtimes {
            let field = format!("containerd.runtimes.{name}");
            let is_plain = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
            let is_label = is_plain && (1..=63).contains(&name.len()) && name.trim_matches('-') == name;
            require(is_label, &field, || {
                "a RuntimeClass can name only a handler of up to 63 small letters, digits and inner dashes".into()
            })?;
            runtime.check(&field)?;
        }
        self.check_settings()
    }

    fn check_settings(&self) -> Result<(), Fault> {
        if let Some(key) = self.settings.keys().find(|key| !TOP_KEYS.contains(&key.as_str())) {
            return Err((format!("containerd.settings.{key}"), format!("a site may set only {}", TOP_KEYS.join(", "))));
        }
        let plugins = self.settings.get("plugins").and_then(Value::as_object);
        for (plugin, table) in plugins.into_iter().flatten() {
            let is_whole = plugin.starts_with("io.containerd.") && plugin.split('.').count() >= 5;
            require(is_whole, format!("containerd.settings.plugins.{plugin}"), || {
                format!("expected a plugin's whole name in quotes, such as \"{RUNTIME}\"")
            })?;
            let is_set = |key: &str| table.pointer(&format!("/{key}")).is_some();
            if let Some((_, key, advice)) = REFUSED.iter().find(|(name, key, _)| name == plugin && is_set(key)) {
                let field = format!("containerd.settings.plugins.{plugin}.{}", key.replace('/', "."));
                return Err((field, format!("a site may not set this: {advice}")));
            }
        }
        Ok(())
    }
}

impl Runtime {
    fn check(&self, field: &str) -> Result<(), Fault> {
        let parts: Vec<&str> = self.runtime_type.split('.').collect();
        let is_type = matches!(parts[..], [_, _, .., name, version] if !name.is_empty() && version.starts_with('v'));
        require(is_type, format!("{field}.runtime_type"), || {
            format!("{:?} is not a type such as io.containerd.runsc.v1", self.runtime_type)
        })?;
        let is_removed = ["io.containerd.runc.v1", "io.containerd.runtime.v1.linux"].contains(&&*self.runtime_type);
        require(!is_removed, format!("{field}.runtime_type"), || {
            "containerd 2 no longer has this type; use io.containerd.runc.v2".into()
        })?;
        for (key, path) in [("runtime_path", &self.runtime_path), ("base_runtime_spec", &self.base_runtime_spec)] {
            require(path.is_empty() || path.starts_with('/'), format!("{field}.{key}"), || {
                format!("{path:?} is not a full path")
            })?;
        }
        let uses_systemd = self.options.get("SystemdCgroup").is_some_and(|value| *value != false);
        require(!uses_systemd, format!("{field}.options.SystemdCgroup"), || "a host has no systemd".into())
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Source;

    #[test]
    fn a_handler_or_a_setting_that_cannot_work_is_refused_by_its_field() {
        for (line, fault) in [
            ("runtimes.nvidia.options.BinaryName = '/usr/local/nvidia/runtime'", ""),
            ("runtimes.gvisor.runtime_type = 'io.containerd.runsc.v1'", ""),
            ("settings.plugins.'io.containerd.cri.v1.images'.max_concurrent_downloads = 8", ""),
            ("settings.plugins.'io.containerd.cri.v1.runtime'.containerd.default_runtime_name = 'a'", ""),
            ("runtimes.Kata_QEMU = {}", "containerd.runtimes.Kata_QEMU"),
            ("runtimes.a.runtime_type = 'runsc'", "is not a type"),
            ("runtimes.a.runtime_type = 'io.containerd.runc.v1'", "no longer has"),
            ("runtimes.a.runtime_path = 'shim'", "is not a full path"),
            ("runtimes.a.runtime_typ = ''", "runtime_typ"),
            ("runtimes.a.options.SystemdCgroup = true", "no systemd"),
            ("settings.root = '/mnt/images'", "may set only"),
            ("settings.plugins.io.containerd.cri.v1.runtime.enable_cdi = false", "whole name in quotes"),
            ("settings.plugins.'io.containerd.grpc.v1.cri'.registry.config_path = '/a'", "use [registries]"),
            ("settings.plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.a = {}", "[containerd.runtimes]"),
        ] {
            let parsed = Source::parse("f", format!("version = 1\n[containerd]\n{line}").as_bytes());
            let said = parsed.err().map(|error| error.to_string()).unwrap_or_default();
            assert!(said.contains(fault) && said.is_empty() == fault.is_empty(), "{line}: {said}");
        }
    }
}
