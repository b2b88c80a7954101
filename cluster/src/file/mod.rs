//! The cluster file: what an operator declares. `docs/clusters.md` describes each key.

mod snapshots;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use billet_api::config;
use billet_api::identity::PublicKey;
use billet_api::input::InputError;
use billet_api::ip::is_routable;
use billet_api::name::{DnsName, HostName};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::snapshots::Snapshots;

/// Where the servers find the cluster file's `files`.
pub const FILES: &str = "/etc/kubernetes/control-plane/files";
const MAX_FILES: usize = 16;
/// etcd gains nothing by more.
const MAX_HOSTS: usize = 7;
/// As many as `update.keys` may have.
const MAX_RELEASE_KEYS: usize = 16;
/// What the manager must be able to rely on.
const OWN_ARGUMENTS: [&str; 9] = [
    "advertise-address",
    "data-dir",
    "encryption-provider-config",
    "initial-",
    "listen-",
    "name",
    "secure-port",
    "cluster-cidr",
    "service-cluster-ip-range",
];

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterFile {
    #[serde(rename = "version")]
    _version: u32,
    pub name: HostName,
    #[serde(default)]
    pub control_plane: Vec<Listed>,
    pub floating_address: Option<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
    pub service_cidrs: Vec<IpNet>,
    domain: Option<DnsName>,
    /// Folders, from that of this file.
    hosts: Option<PathBuf>,
    secrets: Option<PathBuf>,
    /// In place of the release key among the secrets.
    pub release_keys: Option<Vec<PublicKey>>,
    workloads: Option<bool>,
    certificate_days: Option<u32>,
    #[serde(default)]
    arguments: BTreeMap<Component, BTreeMap<String, String>>,
    /// For the servers, from the folder of this file.
    #[serde(default)]
    pub(crate) files: Vec<PathBuf>,
    pod_security: Option<PodSecurity>,
    seccomp_default: Option<bool>,
    audit: Option<bool>,
    pub(crate) snapshots: Option<Snapshots>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PodSecurity {
    Privileged,
    Baseline,
    Restricted,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with a name and an address")]
pub struct Listed {
    pub name: HostName,
    pub address: IpAddr,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Component {
    Etcd,
    KubeApiserver,
    KubeControllerManager,
    KubeScheduler,
}

/// What is the same on every control-plane host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub name: HostName,
    pub pod_cidrs: Vec<IpNet>,
    pub service_cidrs: Vec<IpNet>,
    pub domain: String,
    pub certificate_days: u32,
    pub arguments: BTreeMap<Component, BTreeMap<String, String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub floating_address: Option<IpAddr>,
    /// What namespaces get that choose no level. `None` leaves Kubernetes's default, which allows all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_security: Option<PodSecurity>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub audit: bool,
}

type Fault = (String, String);

fn require(is_met: bool, field: impl Into<String>, cause: impl Into<String>) -> Result<(), Fault> {
    if is_met { Ok(()) } else { Err((field.into(), cause.into())) }
}

/// What the servers know one of the `files` by.
pub fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

impl Component {
    pub const ALL: [Self; 4] = [Self::Etcd, Self::KubeApiserver, Self::KubeControllerManager, Self::KubeScheduler];

    pub fn name(self) -> &'static str {
        ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"][self as usize]
    }
}

impl ClusterFile {
    pub fn parse(file: &str, bytes: &[u8]) -> Result<Self, InputError> {
        config::read_toml(file, bytes, |cluster: &Self| {
            cluster.check_ranges()?;
            cluster.check_hosts()?;
            cluster.check_files()?;
            cluster.snapshots.iter().try_for_each(Snapshots::check)?;
            cluster.check_settings()
        })
    }

    pub fn hosts(&self) -> PathBuf {
        self.hosts.clone().unwrap_or_else(|| "hosts".into())
    }

    pub(crate) fn secrets(&self) -> PathBuf {
        self.secrets.clone().unwrap_or_else(|| "secrets".into())
    }

    pub(crate) fn is_dedicated(&self) -> bool {
        self.workloads == Some(false)
    }

    pub fn warnings(&self) -> Vec<String> {
        let count = self.control_plane.len();
        let even = || {
            let odd = count - 1;
            format!("control_plane: {count} hosts outlast no more failures than {odd} would, and fail more often")
        };
        count.is_multiple_of(2).then(even).into_iter().collect()
    }

    pub(crate) fn has_seccomp(&self, has_safe_defaults: bool) -> bool {
        self.seccomp_default.unwrap_or(has_safe_defaults)
    }

    /// A cluster that the first release began has no safe defaults, since its pods may rely on the others.
    pub(crate) fn settings(&self, has_safe_defaults: bool) -> Settings {
        let pod_security = self.pod_security.or(has_safe_defaults.then_some(PodSecurity::Baseline));
        Settings {
            name: self.name.clone(),
            pod_cidrs: self.pod_cidrs.clone(),
            service_cidrs: self.service_cidrs.clone(),
            domain: self.domain.as_ref().map_or("cluster.local".into(), ToString::to_string),
            certificate_days: self.certificate_days.unwrap_or(365),
            arguments: self.arguments.clone(),
            floating_address: self.floating_address,
            pod_security: pod_security.filter(|level| *level != PodSecurity::Privileged),
            audit: self.audit.unwrap_or(has_safe_defaults),
        }
    }

    fn check_ranges(&self) -> Result<(), Fault> {
        let families = |ranges: &[IpNet]| ranges.iter().map(|range| range.addr().is_ipv4()).collect::<Vec<bool>>();
        // Each node gets a /24 and a /64 of the pod ranges. The other limits are Kubernetes's.
        let limits = [("pod_cidrs", [8..=24, 48..=64]), ("service_cidrs", [12..=28, 108..=124])];
        for (ranges, (key, lengths)) in [&self.pod_cidrs, &self.service_cidrs].into_iter().zip(limits) {
            let is_shaped = matches!(families(ranges)[..], [_] | [true, false] | [false, true]);
            require(is_shaped, key, "give one range, or one of each family")?;
            for (index, range) in ranges.iter().enumerate() {
                let (field, allowed) = (format!("{key}[{index}]"), &lengths[usize::from(range.addr().is_ipv6())]);
                require(*range == range.trunc(), &field, format!("{range} has host bits set: {}?", range.trunc()))?;
                let cause = format!("{range} is not from /{} to /{}", allowed.start(), allowed.end());
                require(allowed.contains(&range.prefix_len()), field, cause)?;
            }
        }
        let is_alike = families(&self.pod_cidrs) == families(&self.service_cidrs);
        require(is_alike, "service_cidrs", "give the same families as in pod_cidrs, in the same order")?;
        self.service_cidrs.iter().zip(&self.pod_cidrs).enumerate().try_for_each(|(index, (services, pods))| {
            let is_apart = !services.contains(pods) && !pods.contains(services);
            require(is_apart, format!("service_cidrs[{index}]"), format!("{services} overlaps pod range {pods}"))
        })
    }

    fn check_hosts(&self) -> Result<(), Fault> {
        let is_counted = (1..=MAX_HOSTS).contains(&self.control_plane.len());
        require(is_counted, "control_plane", format!("list from 1 to {MAX_HOSTS} hosts, each as [[control_plane]]"))?;
        for (index, Listed { name, address }) in self.control_plane.iter().enumerate() {
            let (field, earlier) = (|key: &str| format!("control_plane[{index}].{key}"), &self.control_plane[..index]);
            require(earlier.iter().all(|other| other.name != *name), field("name"), format!("{name} is there twice"))?;
            let check = |is_met: bool, cause: &str| require(is_met, field("address"), format!("{address} {cause}"));
            check(earlier.iter().all(|other| other.address != *address), "is there twice")?;
            check(is_routable(*address), "cannot be reached from other machines")?;
            let is_primary = address.is_ipv4() == self.service_cidrs[0].addr().is_ipv4();
            check(is_primary, "is not of the family of the first service range")?;
            if let Some(range) = self.pod_cidrs.iter().chain(&self.service_cidrs).find(|range| range.contains(address))
            {
                check(false, &format!("lies in the pod or service range {range}"))?;
            }
        }
        let Some(address) = self.floating_address else { return Ok(()) };
        let check = |is_met: bool, cause: &str| require(is_met, "floating_address", format!("{address} {cause}"));
        check(is_routable(address), "cannot be reached from other machines")?;
        check(self.control_plane.iter().all(|host| host.address != address), "is a host's own address")?;
        let mut ranges = self.pod_cidrs.iter().chain(&self.service_cidrs);
        check(!ranges.any(|range| range.contains(&address)), "lies in a pod or service range")
    }

    fn check_files(&self) -> Result<(), Fault> {
        require(self.files.len() <= MAX_FILES, "files", format!("give at most {MAX_FILES}"))?;
        let names: Vec<&str> = self.files.iter().map(|path| name_of(path)).collect();
        for (index, name) in names.iter().enumerate() {
            let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
            let cause = "its name must have only letters, digits, `-`, `_` and `.`, and not begin with a dot";
            require(is_plain && !name.is_empty() && !name.starts_with('.'), format!("files[{index}]"), cause)?;
            require(!names[..index].contains(name), format!("files[{index}]"), format!("two are named {name}"))?;
        }
        for (component, flags) in &self.arguments {
            for (flag, value) in flags {
                let Some(name) = value.strip_prefix(FILES) else { continue };
                let field = format!("arguments.{}.{flag}", component.name());
                require(*component != Component::Etcd, &field, "etcd is given no files")?;
                let name = name.trim_start_matches('/');
                require(names.contains(&name), field, format!("`files` has none that is named {name}"))?;
            }
        }
        Ok(())
    }

    fn check_settings(&self) -> Result<(), Fault> {
        let is_within = self.certificate_days.is_none_or(|days| (1..=3650).contains(&days));
        require(is_within, "certificate_days", "give a number from 1 to 3650")?;
        let is_few = self.release_keys.as_ref().is_none_or(|keys| keys.len() <= MAX_RELEASE_KEYS);
        require(is_few, "release_keys", format!("give at most {MAX_RELEASE_KEYS}"))?;
        for (component, flag) in self.arguments.iter().flat_map(|(one, all)| all.keys().map(move |flag| (one, flag))) {
            let field = format!("arguments.{}.{flag}", component.name());
            let is_plain = flag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
            let is_flag = is_plain && flag.starts_with(|first: char| first.is_ascii_alphabetic());
            require(is_flag, &field, "give the flag's name alone, without dashes before it")?;
            let is_own = |own: &&str| flag == own || (own.ends_with('-') && flag.starts_with(own));
            require(!OWN_ARGUMENTS.iter().any(is_own), field, "Billet sets this itself")?;
        }
        Ok(())
    }
}

impl Settings {
    /// The address with this number in each service range. The API server has the first, and DNS the tenth.
    pub fn service_ips(&self, number: u8) -> Vec<IpAddr> {
        let nth = |range: &IpNet| match range.network() {
            IpAddr::V4(base) => IpAddr::from((base.to_bits() + u32::from(number)).to_be_bytes()),
            IpAddr::V6(base) => IpAddr::from((base.to_bits() + u128::from(number)).to_be_bytes()),
        };
        self.service_cidrs.iter().map(nth).collect()
    }

    pub fn dns(&self) -> Vec<IpAddr> {
        self.service_ips(10)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = "version = 1\nname = 'edge'\npod_cidrs = ['10.244.0.0/16', 'fd00:1::/48']\n\
        service_cidrs = ['10.96.0.0/12', 'FD00:2::/108']\n[[control_plane]]\nname = 'a'\naddress = '192.0.2.1'\n";
    const SECOND: &str = "[[control_plane]]\nname = 'b'\naddress = '192.0.2.2'\n";

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = ClusterFile::parse("f", GOOD.as_bytes()).unwrap();
        let saved = format!("\u{feff}\r\n{}", GOOD.replace('\n', "\r\n\r\n"));
        assert_eq!(ClusterFile::parse("f", saved.as_bytes()).unwrap(), clean);
        assert_eq!(billet_api::text::list(clean.settings(true).dns()), "10.96.0.10, fd00:2::a");
        assert!(clean.warnings().is_empty());
        let two = ClusterFile::parse("f", format!("{GOOD}{SECOND}").as_bytes()).unwrap();
        assert!(two.warnings()[0].contains("2 hosts outlast no more failures than 1"));
    }

    #[test]
    fn fuzz_cluster_file() {
        billet_fuzz::run(&[GOOD.into(), format!("audit = true\n{GOOD}{SECOND}").into()], |bytes| {
            let Ok(file) = ClusterFile::parse("f", bytes) else { return false };
            let settings = file.settings(true);
            assert!(settings.dns().iter().zip(&settings.service_cidrs).all(|(dns, range)| range.contains(dns)));
            true
        });
    }

    #[test]
    fn only_a_new_cluster_has_the_safe_defaults_unasked() {
        for (more, is_new, expected) in [
            ("", true, (Some(PodSecurity::Baseline), true, true)),
            ("", false, (None, false, false)),
            ("pod_security = 'privileged'\naudit = false\nseccomp_default = false", true, (None, false, false)),
            ("pod_security = 'restricted'\naudit = true", false, (Some(PodSecurity::Restricted), true, false)),
        ] {
            let file = ClusterFile::parse("f", format!("{more}\n{GOOD}").as_bytes()).unwrap();
            let settings = file.settings(is_new);
            assert_eq!((settings.pod_security, settings.audit, file.has_seccomp(is_new)), expected, "{more}");
        }
    }

    #[test]
    fn the_manuals_examples_are_valid() {
        let manual =
            [include_str!("../../../docs/clusters.md"), include_str!("../../../docs/cluster-upkeep.md")].concat();
        let examples: Vec<&str> =
            manual.split("# In cluster.toml\n").skip(1).flat_map(|rest| rest.split("```").next()).collect();
        let (head, host) = examples[0].split_once("[[").unwrap();
        assert_eq!(examples.len(), 3);
        for part in [""].iter().chain(&examples[1..]) {
            ClusterFile::parse("f", format!("{head}{part}\n[[{host}").as_bytes()).unwrap();
        }
    }

    #[test]
    fn a_fault_is_named_with_its_line_and_field() {
        let with = |more: &str| format!("{GOOD}{more}");
        let top = |more: &str| GOOD.replace("version = 1", &format!("version = 1\n{more}"));
        for (text, expected) in [
            (GOOD.replace("10.96.0.0/12", "10.240.0.0/12"), "f:4: service_cidrs[0]: 10.240.0.0/12 overlaps pod range"),
            (GOOD.replace("FD00:2", "fd00:1"), "f:4: service_cidrs[1]: fd00:1::/108 overlaps"),
            (GOOD.replace("0.0/16", "0.1/16"), "f:3: pod_cidrs[0]: 10.244.0.1/16 has host bits set"),
            (GOOD.replace("/48", "/80"), "f:3: pod_cidrs[1]: fd00:1::/80 is not from /48 to /64"),
            (GOOD.replace(", 'fd00:1::/48'", ""), "f:4: service_cidrs: give the same families"),
            (GOOD.replace("fd00:1::/48", "10.1.0.0/16"), "f:3: pod_cidrs: give one range"),
            (GOOD.replace("192.0.2.1", "10.244.3.1"), "f:7: control_plane[0].address: 10.244.3.1 lies in"),
            (GOOD.replace("192.0.2.1", "127.0.0.1"), "f:7: control_plane[0].address: 127.0.0.1 cannot be reached"),
            (GOOD.replace("192.0.2.1", "2001:db8::1"), "f:7: control_plane[0].address: 2001:db8::1 is not of the"),
            (GOOD.replace("address", "adress"), "did you mean `address`?"),
            (GOOD.split("[[").next().unwrap().into(), "f: control_plane: list from 1 to 7"),
            (GOOD.replace("version = 1", "version = 2"), "f:1: version: this release reads"),
            (GOOD.replace("version = 1", "version = 1\ncertificate_days = 0"), "f:2: certificate_days"),
            (with(&SECOND.replace("'b'", "'a'")), "f:9: control_plane[1].name: a is there twice"),
            (with(&SECOND.replace("2.2", "2.1")), "f:10: control_plane[1].address: 192.0.2.1 is there twice"),
            (with("[arguments.etcd]\ninitial-cluster = ''"), "f:9: arguments.etcd.initial-cluster: Billet sets"),
            (with("[arguments.etcd]\n--debug = ''"), "f:9: arguments.etcd.--debug: give the flag's name alone"),
            (top("files = ['a/x.pem', 'b/x.pem']"), "f:2: files[1]: two are named x.pem"),
            (top("files = ['..']"), "f:2: files[0]: its name must"),
            (top("pod_security = 'base'"), "f:2: pod_security"),
            (with(&format!("[arguments.kube-apiserver]\noidc-ca-file = '{FILES}/x'")), "f:9: arguments.kube-apiserver"),
            (with("[snapshots]\nkeep = 0"), "f:9: snapshots.keep: give a number from 1"),
            (with("[snapshots]\nfolder = 'backups'"), "f:9: snapshots.folder: give a folder of the hosts"),
            (with("[snapshots]\nfolder = '/var/../run'"), "f:9: snapshots.folder"),
            (with("[snapshots.s3]\nendpoint = 's3.test'\nbucket = 'a'"), "f:9: snapshots.s3.endpoint: give a URL"),
            (with("[arguments.apiserver]"), "did you mean `kube-apiserver`?"),
        ] {
            let error = ClusterFile::parse("f", text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
