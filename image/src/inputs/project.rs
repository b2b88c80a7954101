//! The projects whose own releases can be inputs, and where each publishes its files and their checksums.

use std::fmt;

use billet_api::arch::Arch;
use billet_api::trust::Digest;
use billet_api::version::Version;
use serde::{Deserialize, Serialize};

use super::Archive;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Project {
    Kubernetes,
    Containerd,
    Runc,
    CniPlugins,
    Etcd,
    Coredns,
}

/// One file of a release.
pub struct Asset {
    /// Below the top of the archive.
    pub folder: String,
    pub file: String,
    /// The file beside it that has its checksum.
    pub sums: String,
}

impl Project {
    pub const ALL: [Self; 6] =
        [Self::Kubernetes, Self::Containerd, Self::Runc, Self::CniPlugins, Self::Etcd, Self::Coredns];

    pub fn name(self) -> &'static str {
        if self == Self::Kubernetes { "kubernetes" } else { self.inputs(true)[0] }
    }

    /// Those that it supplies to an image of this kind.
    pub fn inputs(self, is_control_plane: bool) -> &'static [&'static str] {
        match (self, is_control_plane) {
            (Self::Kubernetes, true) => &["kubernetes-node", "kubernetes-server"],
            (Self::Kubernetes, false) => &["kubernetes-node"],
            (Self::Containerd, _) => &["containerd"],
            (Self::Runc, _) => &["runc"],
            (Self::CniPlugins, _) => &["cni-plugins"],
            (Self::Etcd, true) => &["etcd", "etcdctl"],
            (Self::Coredns, true) => &["coredns"],
            (Self::Etcd | Self::Coredns, false) => &[],
        }
    }

    pub fn of_input(input: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|project| project.inputs(true).contains(&input))
    }

    /// On GitHub.
    pub fn repository(self) -> &'static str {
        match self {
            Self::Kubernetes => "kubernetes/kubernetes",
            Self::Containerd => "containerd/containerd",
            Self::Runc => "opencontainers/runc",
            Self::CniPlugins => "containernetworking/plugins",
            Self::Etcd => "etcd-io/etcd",
            Self::Coredns => "coredns/coredns",
        }
    }

    pub fn archive(self) -> Archive {
        if self == Self::Kubernetes { Archive::Kubernetes } else { Archive::Github }
    }

    pub fn asset(self, input: &str, version: &Version, arch: Arch) -> Asset {
        let file = match self {
            Self::Kubernetes => format!("{input}-linux-{arch}.tar.gz"),
            Self::Containerd => format!("containerd-{version}-linux-{arch}.tar.gz"),
            Self::Runc => format!("runc.{arch}"),
            Self::CniPlugins => format!("cni-plugins-linux-{arch}-v{version}.tgz"),
            Self::Etcd => format!("etcd-v{version}-linux-{arch}.tar.gz"),
            Self::Coredns => format!("coredns_{version}_linux_{arch}.tgz"),
        };
        let sums = match self {
            Self::Kubernetes | Self::CniPlugins | Self::Coredns => format!("{file}.sha256"),
            Self::Containerd => format!("{file}.sha256sum"),
            Self::Runc => "runc.sha256sum".into(),
            Self::Etcd => "SHA256SUMS".into(),
        };
        let above = match self {
            Self::Kubernetes => "release".into(),
            _ => format!("{}/releases/download", self.repository()),
        };
        Asset { folder: format!("{above}/v{version}"), file, sums }
    }
}

impl fmt::Display for Project {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Kubernetes { "Kubernetes" } else { self.name() })
    }
}

impl Asset {
    /// From what `sha256sum` prints, perhaps inside a signature, or from a file that has a hash alone.
    pub fn sum_in(&self, sums: &str) -> Option<Digest> {
        let of_line = |line: &str| {
            let (sum, name) = line.trim().split_once(' ')?;
            (name.rsplit([' ', '*', '/']).next()? == self.file).then_some(sum)?.parse().ok()
        };
        sums.trim().parse().ok().or_else(|| sums.lines().find_map(of_line))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_is_found_in_each_form_and_never_that_of_another_file() {
        let (asset, [ours, other]) = (
            Project::Runc.asset("runc", &"1.4.3".parse().unwrap(), Arch::Amd64),
            ["ab", "cd"].map(|byte| byte.repeat(32)),
        );
        for (sums, is_found) in [
            (ours.clone(), true),
            (format!("{ours}  runc.amd64\r\n"), true),
            (format!("{other} *runc.arm64\n{ours} *release/runc.amd64\n"), true),
            (
                format!(
                    "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA512\n\n{other}  runc.amd64.asc\n{ours}  runc.amd64\n"
                ),
                true,
            ),
            (format!("{other}  runc.arm64\n"), false),
            ("<html>Sign in</html>".into(), false),
            (String::new(), false),
        ] {
            assert_eq!(asset.sum_in(&sums).map(|sum| sum.to_string()), is_found.then(|| ours.clone()), "{sums}");
        }
    }
}
