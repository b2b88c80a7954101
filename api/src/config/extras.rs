//! What a site adds to the system: `[image]` when it is built, and `[kernel]` and `[sysctls]` when it runs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use serde::de::{self, Deserialize, Deserializer};
use toml::{Table, Value};

use super::fault::{Fault, require, within_limit};
use crate::text::serde_as_text;

const MAX_ENTRIES: usize = 256;
/// The kernel's limit is 2048 bytes, and the image has words of its own.
const MAX_ARGUMENTS: usize = 1500;
/// A host runs none of the daemons that LVM would otherwise wait for.
const LVM_SETTINGS: &str = "activation {\n\tmonitoring = 0\n\tudev_rules = 0\n\tudev_sync = 0\n}\n\
                            global {\n\tuse_lvmpolld = 0\n}\n";

#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Image {
    /// Ready-made additions for storage drivers, network plugins and virtual machines.
    pub sets: Vec<Set>,
    pub modules: Vec<String>,
    /// Debian packages in which to look for the firmware that modules ask for.
    pub firmware: Vec<String>,
    /// Added modules whose firmware is left out.
    pub without_firmware: Vec<String>,
    pub packages: Vec<String>,
    pub kernel_arguments: Vec<String>,
    pub files: Vec<ImageFile>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Set {
    Nfs,
    Iscsi,
    Ceph,
    Lvm,
    Kvm,
    Cni,
    Xfs,
    Raid,
}

impl Set {
    /// The reference plugins that the root lacks.
    pub const CNI_PLUGINS: &str =
        "bandwidth dhcp dummy firewall host-device ipvlan macvlan ptp sbr static tap tuning vlan vrf";

    /// As a config writes it.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct ImageFile {
    pub path: RootPath,
    /// A file on the machine that builds, relative to the config.
    pub source: Option<String>,
    pub text: Option<String>,
    #[serde(default)]
    pub executable: bool,
}

/// A place in the root where a file would be seen, with the root's links followed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RootPath(String);

impl RootPath {
    /// Without the first slash.
    pub fn relative(&self) -> &str {
        &self.0
    }
}

impl FromStr for RootPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = |part: &&str| !matches!(*part, "" | "." | "..") && part.len() < 256 && !part.contains('\0');
        let parts: Option<Vec<&str>> = text.strip_prefix('/').map(|rest| rest.split('/').collect());
        let Some(mut parts) = parts.filter(|parts| parts.iter().all(is_name) && text.len() <= 1024) else {
            return Err(format!("{text:?} is not the full path of a file, such as /etc/example.conf"));
        };
        match parts[..] {
            [top @ ("dev" | "proc" | "run" | "state" | "sys" | "tmp" | "var"), ..] => {
                return Err(format!("a host mounts over /{top}, which would hide the file"));
            }
            ["bin" | "sbin" | "lib" | "lib64", ..] => parts.insert(0, "usr"),
            _ => {}
        }
        if let ["usr", folder @ "sbin", ..] = &mut parts[..] {
            *folder = "bin";
        }
        match parts[..] {
            ["etc" | "opt" | "usr"] | ["usr", "bin" | "lib" | "lib64" | "share"] => Err(format!("{text} is a folder")),
            _ => Ok(Self(parts.join("/"))),
        }
    }
}

impl fmt::Display for RootPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/{}", self.0)
    }
}

serde_as_text!(RootPath);

impl Image {
    /// With the modules, packages and files that its sets stand for.
    pub(super) fn expanded(&self) -> Self {
        let mut all = self.clone();
        for set in &self.sets {
            let (modules, packages): (&[&str], &[&str]) = match set {
                Set::Nfs => (&["nfs", "nfsv3", "nfsv4"], &[]),
                Set::Iscsi => (&["iscsi_tcp"], &["open-iscsi", "libopeniscsiusr"]),
                Set::Ceph => (&["ceph", "nbd", "rbd"], &[]),
                Set::Lvm => (&["dm-snapshot", "dm-thin-pool", "xfs"], &["dmsetup", "lvm2", "thin-provisioning-tools"]),
                Set::Kvm => {
                    (&["kvm-amd", "kvm-intel", "vfio-pci", "vfio_iommu_type1", "vhost_net", "vhost_vsock"], &[])
                }
                Set::Cni => (&["cls_u32", "ifb", "macvtap", "sch_htb", "vrf"], &[]),
                Set::Xfs => (&["xfs"], &[]),
                Set::Raid => (&["raid0", "raid1", "raid10", "raid456"], &[]),
            };
            for (list, names) in [(&mut all.modules, modules), (&mut all.packages, packages)] {
                list.retain(|own| !names.contains(&own.as_str()));
                list.extend(names.iter().map(ToString::to_string));
            }
        }
        if self.sets.contains(&Set::Kvm) {
            // kvm-amd needs this driver, whose firmware only serves encrypted guests.
            all.without_firmware.push("ccp".into());
        }
        if self.sets.contains(&Set::Lvm) {
            let (path, text) = (RootPath("etc/lvm/lvmlocal.conf".into()), Some(LVM_SETTINGS.into()));
            // The site's own file of this name comes later, and so wins.
            all.files.insert(0, ImageFile { path, source: None, text, executable: false });
        }
        all
    }

    pub(super) fn check(&self) -> Result<(), Fault> {
        for (key, words, signs) in [
            ("modules", &self.modules, "_-/*"),
            ("without_firmware", &self.without_firmware, "_-"),
            ("firmware", &self.firmware, "+-."),
            ("packages", &self.packages, "+-."),
            // Nothing that an iPXE script would act on.
            ("kernel_arguments", &self.kernel_arguments, "_-+=.,:/@[]!*%"),
        ] {
            check_words(&format!("image.{key}"), words, signs)?;
        }
        require(self.kernel_arguments.join(" ").len() <= MAX_ARGUMENTS, "image.kernel_arguments", || {
            format!("together they are longer than the limit of {MAX_ARGUMENTS} characters")
        })?;
        within_limit("image.files", self.files.len(), MAX_ENTRIES)?;
        let mut paths = BTreeSet::new();
        for (index, file) in self.files.iter().enumerate() {
            let field = format!("image.files[{index}]");
            require(file.source.is_some() != file.text.is_some(), &field, || "give either source or text".into())?;
            require(paths.insert(&file.path), format!("{field}.path"), || format!("{} is given twice", file.path))?;
        }
        Ok(())
    }
}

fn check_words(field: &str, words: &[String], signs: &str) -> Result<(), Fault> {
    within_limit(field, words.len(), MAX_ENTRIES)?;
    for (index, word) in words.iter().enumerate() {
        let plain = word.chars().all(|c| c.is_ascii_alphanumeric() || signs.contains(c));
        require(plain && !word.is_empty() && !word.starts_with('-'), format!("{field}[{index}]"), || {
            format!("{word:?} is not one word of letters, digits and {signs}")
        })?;
    }
    Ok(())
}

#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Kernel {
    /// Modules to load at each boot. The image must have them.
    pub modules: Vec<String>,
}

impl Kernel {
    pub(super) fn check(&self) -> Result<(), Fault> {
        check_words("kernel.modules", &self.modules, "_-")
    }
}

/// Values by their paths below `/proc/sys`. A name reads the same in quotes and, as nested tables, without.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Sysctls(pub BTreeMap<String, String>);

impl Sysctls {
    fn add(&mut self, name: &str, value: &Value) -> Result<(), String> {
        let text = match value {
            Value::Table(table) => {
                return table.iter().try_for_each(|(key, inner)| self.add(&format!("{name}.{key}"), inner));
            }
            Value::String(text) if !text.contains(char::is_control) && !text.is_empty() => text.clone(),
            Value::Integer(number) => number.to_string(),
            Value::Boolean(on) => u8::from(*on).to_string(),
            _ => return Err(format!("{name}: expected a whole number or a line of text")),
        };
        // As sysctl(8) has it, a name with slashes may have dots within its parts.
        let parts: Vec<&str> = name.split(if name.contains('/') { '/' } else { '.' }).collect();
        let is_plain = |part: &&str| {
            part.starts_with(|c| c != '.') && part.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
        };
        if parts.len() < 2 || !parts.iter().all(is_plain) {
            return Err(format!("{name:?} is not a name such as vm.max_map_count"));
        }
        self.0.insert(parts.join("/"), text);
        within_limit("", self.0.len(), MAX_ENTRIES).map_err(|(_, cause)| cause)
    }
}

impl<'de> Deserialize<'de> for Sysctls {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut all = Self::default();
        for (name, value) in &Table::deserialize(deserializer)? {
            all.add(name, value).map_err(de::Error::custom)?;
        }
        Ok(all)
    }
}
