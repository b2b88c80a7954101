//! The checks that the operator's tools make beyond a host's.
//!
//! A host must open every config that an earlier release accepted, or an update would strand it. So a setting that does
//! nothing, or that stops kubelet, is refused where it is written, and not where it is read.

use super::fault::{Fault, require};
use super::{Config, Image, Source};
use crate::input::InputError;
use crate::version::Version;

/// Files and folders that would do nothing in an image, and what to do instead.
const UNREAD: [(&str, &str); 18] = [
    ("etc/cni/net.d/10-billet.conflist", "the agent writes it; set cluster.cni = \"none\" and use another name"),
    ("etc/containerd/billet.d", "the agent writes that folder, from [registries]"),
    ("etc/containerd/config.toml", "the agent writes it; use [containerd]"),
    ("etc/fstab", "nothing on a host reads it"),
    ("etc/hostname", "nothing on a host reads it; use node.name"),
    ("etc/hosts", "the agent writes it; use network.hosts"),
    ("etc/iscsi/initiatorname.iscsi", "the agent writes it"),
    ("etc/kubernetes/kube-proxy.json", "the agent writes it; use [kube_proxy]"),
    ("etc/kubernetes/kubelet.json", "the agent writes it; use [kubelet]"),
    ("etc/machine-id", "the agent writes it"),
    ("etc/modprobe.d", "nothing on a host reads it; put MODULE.OPTION=VALUE in image.kernel_arguments"),
    ("etc/modules-load.d", "nothing on a host reads it; use kernel.modules"),
    ("etc/resolv.conf", "the agent writes it; use network.dns"),
    ("etc/sysctl.conf", "nothing on a host reads it; use [sysctls]"),
    ("etc/sysctl.d", "nothing on a host reads it; use [sysctls]"),
    ("etc/systemd/system", "a host has no systemd; use [static_pods]"),
    ("etc/udev/rules.d", "a host has no udev"),
    ("usr/local/share/ca-certificates", "nothing on a host reads it; use trust.ca"),
];

impl Source {
    /// Refuses settings that would do nothing, or on which kubelet or kube-proxy would exit. The sources are laid over
    /// each other, and what they leave out is taken to have its default. `kubernetes` is as for
    /// [`Config::component_faults`].
    pub fn check_strictly(sources: &[(&str, &Self)], kubernetes: Option<&Version>) -> Result<(), InputError> {
        let check = |config: &Config| {
            config.install.check_selector()?;
            config.image.check_effect()?;
            match config.component_faults(kubernetes).into_iter().next() {
                Some(fault) => Err((fault.field, fault.cause)),
                None => Ok(()),
            }
        };
        Self::stack_checked(sources, check).map(drop)
    }
}

impl Image {
    /// What can be told without the packages. The builder checks the rest.
    fn check_effect(&self) -> Result<(), Fault> {
        for (key, packages) in [("firmware", &self.firmware), ("packages", &self.packages)] {
            for (index, package) in packages.iter().enumerate() {
                require(!package.ends_with("-microcode"), format!("image.{key}[{index}]"), || {
                    format!("{package} would have no effect: the image has its own; `--input` replaces that")
                })?;
            }
        }
        let has_modules = !self.modules.is_empty() || !self.sets.is_empty();
        require(has_modules || self.firmware.is_empty(), "image.firmware", || {
            "it has no effect without image.modules; to add all of a package, name it in image.packages".into()
        })?;
        require(has_modules || self.without_firmware.is_empty(), "image.without_firmware", || {
            "it has no effect without image.modules".into()
        })?;
        for (index, file) in self.files.iter().enumerate() {
            let path = std::path::Path::new(file.path.relative());
            if let Some((_, advice)) = UNREAD.iter().find(|(unread, _)| path.starts_with(unread)) {
                return Err((
                    format!("image.files[{index}].path"),
                    format!("{} would have no effect: {advice}", file.path),
                ));
            }
        }
        self.check_kernel_arguments()
    }

    fn check_kernel_arguments(&self) -> Result<(), Fault> {
        for (index, word) in self.kernel_arguments.iter().enumerate() {
            let cause = match word.split_once('=').map(|(key, _)| key) {
                Some("init" | "rdinit" | "root") => "the agent is a host's init, and finds the root itself",
                Some("modprobe.blacklist" | "rd.driver.blacklist") => "it has no effect; use module_blacklist=",
                _ => continue,
            };
            return Err((format!("image.kernel_arguments[{index}]"), cause.into()));
        }
        // A host that cannot read one of its settings there passes over them all.
        match Source::from_kernel_arguments(&self.kernel_arguments.join(" ")) {
            Ok(_) => Ok(()),
            Err(error) => Err(("image.kernel_arguments".into(), format!("{}: {}", error.field, error.cause))),
        }
    }
}
